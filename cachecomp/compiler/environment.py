"""The state of the calling process that decides a row's bytes, and how a worker takes it on."""

import contextlib
import os
import sys
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from cachecomp.errors import CacheError
from cachecomp.sources.images.pillow_setup import PillowSetup
from cachecomp.steps.packages import version_of

if TYPE_CHECKING:  # It imports torch, which would cost each worker a second.
    from cachecomp.compiler.toolchain import Toolchain


class UnfitWorker(CacheError):
    """A worker cannot do the build's tasks at all."""


@dataclass(frozen=True)
class Environment:
    """What a worker process must share with the caller, so that it makes the same bytes."""

    folder: str  # The working folder.
    pillow: PillowSetup
    versions: dict[str, str]  # Of the distributions that make the rows.
    modules: dict[str, ModuleType]  # The user's own that their code imports as it runs, as the script left them.
    torch_settings: tuple[str, int] | None  # The default dtype and the number of threads; None if torch has no part.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @staticmethod
    def current(toolchain: "Toolchain", uses_torch: bool) -> "Environment":
        """Read the state of this process."""
        torch = sys.modules["torch"]
        settings = str(torch.get_default_dtype()).removeprefix("torch."), torch.get_num_threads()
        modules = {module.__name__: module for module in toolchain.imported}
        pillow = PillowSetup.current()
        return Environment(os.getcwd(), pillow, toolchain.versions, modules, settings if uses_torch else None)

    def check_versions(self) -> None:
        """Refuse to work with other releases than the caller's, whose pixels may differ."""
        for name, version in self.versions.items():
            if (here := version_of(name)) and here != version:  # If it is absent, no row is made with it.
                raise UnfitWorker(
                    f"A worker has {name} {here}, but the build was started with {version}, so their rows could "
                    "differ. Install the same releases on the workers."
                )

    @contextlib.contextmanager
    def _applied(self, empty_folder: Path) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            # A node that lacks the caller's folder can still read absolute paths. Relative ones must fail there.
            undo.enter_context(contextlib.chdir(self.folder if os.path.isdir(self.folder) else empty_folder))
            undo.enter_context(self.pillow.applied())
            for name, module in self.modules.items():
                if name in sys.modules:
                    undo.callback(sys.modules.__setitem__, name, sys.modules[name])
                else:
                    undo.callback(sys.modules.pop, name)
                sys.modules[name] = module
            if self.torch_settings:
                import torch

                undo.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(getattr(torch, self.torch_settings[0]))
            yield


class _Adopted:
    """The environment that this worker process has taken on. Its threads share it, so other builds wait their turn."""

    def __init__(self) -> None:
        self._turn = threading.Condition()
        self._id, self._tasks = "", 0
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def __call__(self, environment: Environment, empty_folder: Path) -> Iterator[None]:
        with self._turn:
            self._turn.wait_for(lambda: not self._tasks or self._id == environment.id)
            if not self._tasks:
                self._undo.enter_context(environment._applied(empty_folder))
            self._id = environment.id
            self._tasks += 1
        try:
            with _torch_threads(environment):
                yield
        finally:
            with self._turn:
                self._tasks -= 1
                if not self._tasks:
                    self._undo.close()
                    self._turn.notify_all()


@contextlib.contextmanager
def _torch_threads(environment: Environment) -> Iterator[None]:
    """torch splits a sum among its threads, so their number decides the last bits. Each thread has its own setting."""
    if environment.torch_settings is None:
        yield
        return
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(environment.torch_settings[1])
    try:
        yield
    finally:
        torch.set_num_threads(before)


adopted = _Adopted()
