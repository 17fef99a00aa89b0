"""Records the files, folders and environment variables that the user's code reads."""

import collections
import contextlib
import contextvars
import functools
import glob
import importlib.util
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from cachecomp.compiler.dependencies import (
    ALL_VARIABLES,
    MISSING,
    PIPE,
    SOCKET,
    SUBPROCESS,
    Dependency,
    Kind,
    observe,
    of_variable,
)
from cachecomp.compiler.folders import is_within_cache
from cachecomp.sources.identity.readers import NATIVE_READERS
from cachecomp.steps.packages import is_installed

Result = TypeVar("Result")
_MOST_PATTERNS = 2  # In one folder. With one for each sample, it is quicker to check the folder's listing.
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")
# These read to print a warning, to log, to find a module or to identify code, not to make a sample.
_INCIDENTAL: tuple[str, ...] = (
    "inspect.",
    "importlib.metadata",
    "logging.",
    "platform.",
    "ctypes.util",
    "numba.core.caching",
)
_INCIDENTAL += ("cachecomp.sources.identity.object_graph", "cachecomp.steps.fingerprint", "cachecomp.steps.packages")
# These go through the environment to find a proxy or a program, or to hand it on.
_PASSING_VARIABLES = ("subprocess.", "urllib.request.", "requests.")
_UNSEEN_EVENTS = dict.fromkeys(("socket.connect", "socket.sendto", "socket.sendmsg", "http.client.send"), SOCKET)
_UNSEEN_EVENTS |= dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn", "os.fork"), SUBPROCESS)
_EVENTS = {"open", "os.listdir", "os.scandir", "sqlite3.connect", *_UNSEEN_EVENTS}
_EVENTS |= {"glob.glob/2", "pathlib.Path.glob", "pathlib.Path.rglob"}
_active: contextvars.ContextVar["Recorder | None"] = contextvars.ContextVar("recorder", default=None)


class Recorder:
    """Collects what the functions given to `call` read. It is used within `with hooks`."""

    def __init__(self, variables: Mapping[str, str | None] | None = None) -> None:
        """`variables` take the place of this process's: in a worker, they are the caller's."""
        self.variables = variables or {}
        self._found: dict[tuple[Kind, str], Dependency] = {}
        self._written: set[str] = set()
        self._globs: collections.Counter[str] = collections.Counter()  # The patterns in each folder.
        self.is_recording = False
        self._item: Any = None

    def call(self, function: Callable[..., Result], *args: Any, own_path: Any = None) -> Result:
        """Call a function and record its reads.

        `own_path` is the row that it loads: a file, which has a key already, or the index of a dataset's sample.
        """
        self._item = own_path
        token, was_recording, self.is_recording = _active.set(self), self.is_recording, True
        try:
            return function(*args)
        finally:
            self.is_recording = was_recording
            _active.reset(token)

    def iterate(self, partitions: Iterator[Result]) -> Iterator[Result]:
        """Go through an iterable dataset's partitions, and record what it reads for each."""
        while True:
            with hooks:
                partition = self.call(next, partitions, None, own_path=0)
            if partition is None:
                return
            yield partition

    @property
    def dependencies(self) -> set[Dependency]:
        """All that was read, without the code's own logs and temporary files."""
        return {dependency for dependency in list(self._found.values()) if self._counts(dependency)}

    @property
    def written(self) -> frozenset[str]:
        """The absolute paths of the files that were written."""
        return frozenset(self._written)

    def _counts(self, dependency: Dependency) -> bool:
        kind, name, digest, _ = dependency
        if kind in ("variable", "unseen", "glob"):
            return True
        if kind == "entry" and ("file", name) in self._found:
            return False
        is_gone = digest != MISSING and not os.path.exists(name)
        return not is_gone and not (self._written and os.path.abspath(name) in self._written)

    def note_unseen(self, way: str) -> None:
        """Record that a dataset uses a socket or a subprocess. A loader or a step is known by the row that it gets."""
        name = f"it uses a {way}"
        if isinstance(self._item, int) and ("unseen", name) not in self._found and not _is_incidental("unseen"):
            self._found["unseen", name] = observe("unseen", name, way)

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
        if not isinstance(path, str | bytes | os.PathLike):  # It may be a descriptor.
            return
        name, asked = os.fsdecode(path), kind
        if writes:
            self._written.add(os.path.abspath(name))
            return
        if kind == "glob" and (kind, name) not in self._found and not glob.has_magic(folder := os.path.dirname(name)):
            self._globs[folder] += 1
            if self._globs[folder] > _MOST_PATTERNS and "**" not in name:
                kind, name = "folder", folder or os.curdir
        if name.endswith(".pyc"):
            with contextlib.suppress(ValueError):
                name = importlib.util.source_from_cache(name)
        if name == self._item or (kind, name) in self._found or name.startswith(_SYSTEM_FOLDERS):
            return
        if is_installed(name) and (kind != "file" or name.endswith(".py")):  # A package's version stands for its code.
            return
        with _paused():
            if kind == "folder" and is_within_cache(name):
                return
            if not self._is_own_path(kind, name) and not _is_incidental(asked):
                self._found[kind, name] = found = observe(kind, name)
                if kind == "file" and found.digest == PIPE:
                    self.note_unseen("pipe")

    def _is_own_path(self, kind: Kind, name: str) -> bool:
        """Whether it is another spelling of the row's own file, or a folder that resolving its path looks at."""
        if not isinstance(self._item, str):
            return False
        own, other = os.path.realpath(self._item), os.path.realpath(name)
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
        module = f"{frame.f_globals.get('__name__')}."
        if module.startswith(_INCIDENTAL) or (module.startswith("importlib._bootstrap") and kind == "folder"):
            return True
        if module == "linecache." and frame.f_back and frame.f_back.f_globals is not frame.f_globals:
            return is_installed(frame.f_back.f_code.co_filename)  # A dataset may take its lines from there too.
        if kind == "variable" and module.startswith(_PASSING_VARIABLES):
            return True
        # The matches of a pattern are recorded instead, so that other files in its folders do not count.
        is_glob = module == "glob." or (module.startswith("pathlib.") and frame.f_code.co_name in ("glob", "rglob"))
        if is_glob and kind in ("folder", "entry"):
            return True
        if frame.f_code.co_name == "<module>":
            return is_installed(frame.f_code.co_filename) or module.startswith("cachecomp.")
    return False


def _current() -> Recorder | None:
    recorder = _active.get()
    return recorder if recorder and recorder.is_recording else None


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _EVENTS and (recorder := _current()):
        if event == "open":
            recorder.note_path("file", args[0], writes=bool(args[2] & (os.O_WRONLY | os.O_CREAT)))
        elif event == "sqlite3.connect":
            database = os.fsdecode(args[0]).removeprefix("file:").partition("?")[0]
            for path in (database, f"{database}-wal"):
                recorder.note_path("file", path)
        elif event in _UNSEEN_EVENTS:
            recorder.note_unseen(_UNSEEN_EVENTS[event])
        elif event.startswith("os."):
            recorder.note_path("folder", args[0] or ".")
        else:
            recorder.note_path("glob", _pattern(event, args))


def _pattern(event: str, args: tuple[Any, ...]) -> str:
    """The pattern of a call of `glob` or `rglob`, with the folder that it starts from."""
    folder, pattern = (args[2] or "", args[0]) if event == "glob.glob/2" else args[:2]
    depth = "**" if event.endswith("rglob") else ""
    return os.path.join(glob.escape(os.fsdecode(folder)), depth, os.fsdecode(pattern))


def _recording_reader(read: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a library's function that opens a file natively. The path comes first, and any mode next."""

    def recording(*args: Any, **options: Any) -> Any:
        if recorder := _current():
            texts = [value for value in (*args, *options.values()) if isinstance(value, str | os.PathLike)]
            if texts:
                recorder.note_path("file", texts[0], writes=any(mode in ("w", "w-", "x") for mode in texts[1:]))
        return read(*args, **options)

    return recording


def _recording_stat(stat: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that looks at a path without opening it."""

    def recording(path: Any, *args: Any, **options: Any) -> Any:
        # Formatting a stack, as `torch.manual_seed` does, has linecache look at each of its files.
        if (recorder := _current()) and sys._getframe(1).f_globals.get("__name__") != "linecache":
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


def _native_readers() -> Iterator[tuple[Any, str, Callable[[Any], Any]]]:
    """Those of the libraries that are imported, in the form of `_WRAPPED`."""
    for module, paths in NATIVE_READERS.items():
        for path in paths if module in sys.modules else ():
            *way, name = path.split(".")
            with contextlib.suppress(AttributeError):  # Not every release has each.
                holder = functools.reduce(getattr, way, sys.modules[module])
                getattr(holder, name)
                yield holder, name, _recording_reader


class _Hooks:
    """Lets recorders see reads, for as long as any thread is inside it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._audits = False
        self._originals: list[tuple[Any, str, Any]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._audits:  # An audit hook cannot be removed, so it is added once, and only when needed.
                sys.addaudithook(_audit)
                self._audits = True
            if not self._users:
                for holder, name, wrap in (*_WRAPPED, *_native_readers()):
                    self._originals.append((holder, name, original := getattr(holder, name)))
                    setattr(holder, name, functools.wraps(original)(wrap(original)))
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            while self._originals and not self._users:
                setattr(*self._originals.pop())


hooks = _Hooks()
