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
from typing import Any, TypeVar

from cachecomp.compiler.dependencies import MISSING, Dependency, Kind, observe, of_variable
from cachecomp.steps.packages import is_installed

Result = TypeVar("Result")
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")
# Python reads source files and lists folders here to print a warning or to find a module, not to make a sample.
_PYTHONS_OWN = ("linecache", "inspect", "importlib.metadata")
_active: contextvars.ContextVar["Recorder | None"] = contextvars.ContextVar("recorder", default=None)


class Recorder:
    """Collects what the functions given to `call` read. It is used on one thread, within `hooks_installed`."""

    def __init__(self, variables: Mapping[str, str | None] | None = None) -> None:
        """`variables` take the place of this process's: in a worker, they are the caller's."""
        self.variables = variables or {}
        self._found: dict[tuple[Kind, str], Dependency] = {}
        self._written: set[str] = set()
        self._files = False
        self._own_path: Any = None

    def call(self, function: Callable[..., Result], *args: Any, files: bool = True, own_path: Any = None) -> Result:
        """Call a function and record its reads. `own_path` is the row's own file, which has a key already."""
        self._files, self._own_path = files, own_path
        token = _active.set(self)
        try:
            return function(*args)
        finally:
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
        if ("variable", name) not in self._found and not _is_incidental("variable"):
            if name in self.variables:
                self._found["variable", name] = of_variable(name, self.variables[name])
            else:
                self._observe("variable", name)

    def note_path(self, kind: Kind, path: Any, writes: bool = False) -> None:
        if not self._files or not isinstance(path, str | bytes | os.PathLike):  # It may be a descriptor.
            return
        name = os.fsdecode(path)
        if writes:
            self._written.add(os.path.abspath(name))
            return
        if name.endswith(".pyc"):
            with contextlib.suppress(ValueError):
                name = importlib.util.source_from_cache(name)
        if name == self._own_path or (kind, name) in self._found:
            return
        if isinstance(self._own_path, str) and os.path.realpath(name) == os.path.realpath(self._own_path):
            return
        if not (name.startswith(_SYSTEM_FOLDERS) or is_installed(name) or _is_incidental(kind)):
            self._observe(kind, name)

    def _observe(self, kind: Kind, name: str) -> None:
        token = _active.set(None)  # Looking at it is no read of the user's.
        try:
            self._found[kind, name] = observe(kind, name)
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


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in ("open", "os.listdir", "os.scandir") and (recorder := _active.get()):
        if event == "open":
            flags = args[2]
            recorder.note_path("file", args[0], writes=bool(flags & (os.O_WRONLY | os.O_CREAT)))
        else:
            recorder.note_path("folder", args[0] or ".")


def _recording_stat(stat: Callable[..., os.stat_result]) -> Callable[..., os.stat_result]:
    @functools.wraps(stat)
    def recording(path: Any, *args: Any, **options: Any) -> os.stat_result:
        if recorder := _active.get():
            recorder.note_path("entry", path)
        return stat(path, *args, **options)

    return recording


def _recording_getitem(getitem: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def recording(environ: Any, name: Any) -> Any:
        if (recorder := _active.get()) and isinstance(name, str):
            recorder.note_variable(name)
            if name in recorder.variables:
                if recorder.variables[name] is None:
                    raise KeyError(name)
                return recorder.variables[name]
        return getitem(environ, name)

    return recording


@functools.cache
def _add_audit_hook() -> None:
    """An audit hook cannot be removed, so it is added once, and only if some code is to be recorded."""
    sys.addaudithook(_audit)


_lock = threading.Lock()
_users = 0
_stat, _getitem = os.stat, type(os.environ).__getitem__


@contextlib.contextmanager
def hooks_installed() -> Iterator[None]:
    """Let recorders see reads. Python raises no audit event for `os.stat` or `os.environ`, so those are wrapped."""
    global _users, _stat, _getitem
    environ: Any = type(os.environ)
    with _lock:
        _add_audit_hook()
        if not _users:
            _stat, _getitem = os.stat, environ.__getitem__
            os.stat, environ.__getitem__ = _recording_stat(_stat), _recording_getitem(_getitem)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                os.stat, environ.__getitem__ = _stat, _getitem
