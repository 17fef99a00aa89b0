"""Records the files, folders and environment variables that the user's code reads in Python."""

import contextlib
import contextvars
import functools
import importlib.util
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from cachecomp.compiler.dependencies import ALL_VARIABLES, MISSING, Dependency, Kind, observe, of_variable
from cachecomp.steps.packages import is_installed

Result = TypeVar("Result")
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")
# Python reads source files and lists folders here to print a warning or to find a module, not to make a sample.
_PYTHONS_OWN = ("linecache", "inspect", "importlib.metadata")
_active: contextvars.ContextVar["Recorder | None"] = contextvars.ContextVar("recorder", default=None)


class Recorder:
    """Collects what the functions given to `call` read. It is used within `with hooks`."""

    def __init__(self, variables: Mapping[str, str | None] | None = None) -> None:
        """`variables` take the place of this process's: in a worker, they are the caller's."""
        self.variables = variables or {}
        self._found: dict[tuple[Kind, str], Dependency] = {}
        self._written: set[str] = set()
        self.is_recording = False
        self._files = False
        self._own_path: Any = None

    def call(self, function: Callable[..., Result], *args: Any, files: bool = True, own_path: Any = None) -> Result:
        """Call a function and record its reads. `own_path` is the row's own file, which has a key already."""
        self._files, self._own_path = files, own_path
        token, self.is_recording = _active.set(self), True
        try:
            return function(*args)
        finally:
            self.is_recording = False
            _active.reset(token)

    @property
    def dependencies(self) -> set[Dependency]:
        """All that was read, without the code's own logs and temporary files."""
        return {dependency for dependency in self._found.values() if not self._is_own_output(dependency)}

    def _is_own_output(self, dependency: Dependency) -> bool:
        if dependency.kind == "variable":
            return False
        is_gone = dependency.digest != MISSING and not os.path.exists(dependency.name)
        return is_gone or os.path.abspath(dependency.name) in self._written

    def note_variable(self, name: str) -> None:
        """Record that an environment variable was looked up."""
        if ("variable", name) in self._found or _is_incidental("variable"):
            return
        with _paused():
            sent = name in self.variables
            self._found["variable", name] = (
                of_variable(name, self.variables[name]) if sent else observe("variable", name)
            )

    def note_path(self, kind: Kind, path: Any, writes: bool = False) -> None:
        """Record that a path was read, listed, looked at or written."""
        if not self._files or not isinstance(path, str | bytes | os.PathLike):  # It may be a descriptor.
            return
        name = os.fsdecode(path)
        if writes:
            self._written.add(os.path.abspath(name))
            return
        if name.endswith(".pyc"):
            with contextlib.suppress(ValueError):
                name = importlib.util.source_from_cache(name)
        if name == self._own_path or (kind, name) in self._found or name.startswith(_SYSTEM_FOLDERS):
            return
        if is_installed(name) and (kind != "file" or name.endswith(".py")):  # A package's version stands for its code.
            return
        with _paused():
            if not self._is_own_path(kind, name) and not _is_incidental(kind):
                self._found[kind, name] = observe(kind, name)

    def _is_own_path(self, kind: Kind, name: str) -> bool:
        """Whether it is another spelling of the row's own file, or a folder that resolving its path looks at."""
        if not isinstance(self._own_path, str):
            return False
        own, other = os.path.realpath(self._own_path), os.path.realpath(name)
        return own == other or (kind == "entry" and own.startswith(os.path.join(other, "")))


@contextlib.contextmanager
def _paused() -> Iterator[None]:
    """What a recorder itself looks at is no read of the user's."""
    token = _active.set(None)
    try:
        yield
    finally:
        _active.reset(token)


def _is_incidental(kind: Kind) -> bool:
    """Whether the read is part of importing a library or of printing a warning, which happen only now and then."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is Recorder.call.__code__:
            break
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_PYTHONS_OWN) or (module.startswith("importlib._bootstrap") and kind == "folder"):
            return True
        if frame.f_code.co_name == "<module>":
            return is_installed(frame.f_code.co_filename) or module.startswith("cachecomp.")
    return False


def _current() -> Recorder | None:
    recorder = _active.get()
    return recorder if recorder and recorder.is_recording else None


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in ("open", "os.listdir", "os.scandir", "sqlite3.connect") and (recorder := _current()):
        if event == "open":
            recorder.note_path("file", args[0], writes=bool(args[2] & (os.O_WRONLY | os.O_CREAT)))
        elif event == "sqlite3.connect":
            database = os.fsdecode(args[0]).removeprefix("file:").partition("?")[0]
            for path in (database, f"{database}-wal"):
                recorder.note_path("file", path)
        else:
            recorder.note_path("folder", args[0] or ".")


def _recording_stat(stat: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that looks at a path without opening it."""

    def recording(path: Any, *args: Any, **options: Any) -> Any:
        if recorder := _current():
            recorder.note_path("entry", path)
        return stat(path, *args, **options)

    return recording


def _recording_getitem(getitem: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the lookup of an environment variable."""

    def recording(environ: Any, name: Any) -> Any:
        if (recorder := _current()) and isinstance(name, str):
            recorder.note_variable(name)
            if name in recorder.variables:
                if recorder.variables[name] is None:
                    raise KeyError(name)
                return recorder.variables[name]
        return getitem(environ, name)

    return recording


def _recording_iter(iterate: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the listing of the environment's variables."""

    def recording(environ: Any) -> Any:
        if recorder := _current():
            recorder.note_variable(ALL_VARIABLES)
        return iterate(environ)

    return recording


def _inheriting_start(start: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `Thread.start`, so that a thread which the user's code starts is recorded too."""

    def inheriting(thread: Any) -> Any:
        if _current():
            thread.run = functools.partial(contextvars.copy_context().run, thread.run)
        return start(thread)

    return inheriting


def _inheriting_submit(submit: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `ThreadPoolExecutor.submit` likewise, since a pool's threads may be older than the call."""

    def inheriting(pool: Any, function: Any, /, *args: Any, **options: Any) -> Any:
        if _current():
            function = functools.partial(contextvars.copy_context().run, function)
        return submit(pool, function, *args, **options)

    return inheriting


# Python raises no audit event for these, so they are wrapped while the user's code is recorded.
_WRAPPED: tuple[tuple[Any, str, Callable[[Any], Any]], ...] = (
    (os, "stat", _recording_stat),
    (os, "lstat", _recording_stat),
    (os, "access", _recording_stat),
    (type(os.environ), "__getitem__", _recording_getitem),
    (type(os.environ), "__iter__", _recording_iter),
    (threading.Thread, "start", _inheriting_start),
    (ThreadPoolExecutor, "submit", _inheriting_submit),
)


class _Hooks:
    """Lets recorders see reads, for as long as any thread is inside it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._originals: list[Any] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._originals:  # An audit hook cannot be removed, so it is added once, and only when needed.
                sys.addaudithook(_audit)
            if not self._users:
                self._originals = [getattr(holder, name) for holder, name, _ in _WRAPPED]
                for (holder, name, wrap), original in zip(_WRAPPED, self._originals, strict=True):
                    setattr(holder, name, functools.wraps(original)(wrap(original)))
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for (holder, name, _), original in zip(_WRAPPED, self._originals, strict=True):
                    setattr(holder, name, original)


hooks = _Hooks()
