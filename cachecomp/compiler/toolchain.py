"""Identifies the code that makes a cache's rows: the user's own, installed packages, and Pillow's set-up."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from cachecomp.sources.images.pillow_setup import PillowSetup
from cachecomp.sources.keys import digest
from cachecomp.steps.packages import package_versions
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.reach import Reach, trace

_WITHOUT_PILLOW = {"cachecomp", "cv2", "h5py", "numpy", "pandas", "pyarrow", "torch"}


@dataclass(frozen=True)
class Toolchain:
    """What one field, or a whole cache, is made with. Rows that were made with another are stale."""

    own_code: str  # A digest of the user's loaders and stored steps, and all that they reach. Empty if there are none.
    versions: dict[str, str]  # Of installed distributions.
    pillow_setup: str  # A digest of its plug-ins, switches and patches.
    leniency: dict[str, float]  # Pillow's limits. Rows stay valid when these are raised.
    memoised: tuple[Any, ...]  # The user's functions under `functools.cache`.
    imported: tuple[ModuleType, ...]  # The user's modules that their code imports as it runs.
    opaque: str | None  # A part of their code that cannot be looked into, for which `own_code` is random.

    @property
    def digest(self) -> str:
        return digest(self.own_code, self.versions, self.pillow_setup)


def toolchain_of(
    loaders: Sequence[Any], pipelines: Sequence[Pipeline], opens_files: bool, dataset: Reach | None
) -> Toolchain:
    """Find what a field's loaders, its dataset and its cached steps rest on, without running them."""
    steps = [step for pipeline in pipelines for step in pipeline.cached]
    code = [*loaders, *(step.call for step in steps if step.is_user)]
    reach = trace(code)
    packages = set(reach.packages)
    if code or steps or any(pipeline.max_short_side for pipeline in pipelines):
        packages |= {"PIL", "torch", "torchvision"}
    memoised, imported, may_decode = reach.memoised, reach.imported, opens_files or bool(code)
    if dataset:
        packages |= {"numpy", "torch", *dataset.packages}
        memoised, imported = memoised + dataset.memoised, imported + dataset.imported
        may_decode |= not packages - sys.stdlib_module_names <= _WITHOUT_PILLOW
    if code:
        packages.add("numpy")  # Code can call the methods of an array without naming numpy.
    pillow_setup, leniency = "", {}
    if may_decode:
        setup = PillowSetup.current()
        plugins = trace([setup.openers, setup.decoders, setup.switches, setup.patches])
        packages |= {"PIL", *plugins.packages}
        pillow_setup, leniency = plugins.digest, setup.leniency
    own_code, versions = reach.digest if code else "", package_versions(packages)
    return Toolchain(own_code, versions, pillow_setup, leniency, memoised, imported, reach.opaque)


def combined(toolchains: Sequence[Toolchain]) -> Toolchain:
    """The toolchain of a cache, from those of its fields."""
    return Toolchain(
        own_code="".join(toolchain.own_code for toolchain in toolchains),
        versions={name: version for toolchain in toolchains for name, version in toolchain.versions.items()},
        pillow_setup=max(toolchain.pillow_setup for toolchain in toolchains),  # All that have one have the same.
        leniency={name: limit for toolchain in toolchains for name, limit in toolchain.leniency.items()},
        memoised=tuple(function for toolchain in toolchains for function in toolchain.memoised),
        imported=tuple(module for toolchain in toolchains for module in toolchain.imported),
        opaque=next((toolchain.opaque for toolchain in toolchains if toolchain.opaque), None),
    )


def is_as_lenient(now: dict[str, float], before: dict[str, float]) -> bool:
    """Whether every file that Pillow opened under the earlier limits opens under today's."""
    return all(now.get(name, limit) >= limit for name, limit in before.items())
