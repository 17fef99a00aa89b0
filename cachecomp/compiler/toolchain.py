"""Identifies the code that makes a cache's rows: the user's own, installed packages, and Pillow's set-up."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cachecomp.sources.pillow_setup import PillowSetup
from cachecomp.sources.source import Source, digest
from cachecomp.steps.packages import package_versions
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.reach import trace


@dataclass(frozen=True)
class Toolchain:
    """Rows that were made with another toolchain are stale."""

    identity: dict[str, str]
    versions: dict[str, str]  # Of installed distributions.
    leniency: dict[str, float]  # Pillow's limits. Rows stay valid when these are raised.
    has_own_code: bool  # Whether a loader or a stored step is the user's.
    memoised: tuple[Any, ...]


def toolchain_of(source: Source, pipelines: Sequence[Pipeline]) -> Toolchain:
    """Find what the source's loaders and the cached steps rest on, without running them."""
    steps = [step for pipeline in pipelines for step in pipeline.cached]
    files = [rowset for rowset in source.rowsets.values() if rowset.are_files]
    own_code = [*source.code, *(loader for rowset in files for loader in rowset.load.own_code)]
    own_code += [step.call for step in steps if step.api == "user"]
    reach = trace(own_code)
    packages = set(reach.packages)
    if own_code or steps or any(pipeline.max_short_side for pipeline in pipelines):
        packages |= {"PIL", "torch", "torchvision"}
    if own_code:
        packages.add("numpy")  # Code can call the methods of an array without naming numpy.
    identity, leniency = {"own_code": reach.digest}, {}
    if files or own_code:
        setup = PillowSetup.current()
        plugins = trace([setup.openers, setup.decoders, setup.switches, setup.patches])
        packages |= {"PIL", *plugins.packages}
        identity["pillow_setup"], leniency = plugins.digest, setup.leniency
    versions = package_versions(packages)
    return Toolchain(identity | {"packages": digest(versions)}, versions, leniency, bool(own_code), reach.memoised)


def is_as_lenient(now: dict[str, float], before: dict[str, float]) -> bool:
    """Whether every file that Pillow opened under the earlier limits opens under today's."""
    return all(now.get(name, value) >= value for name, value in before.items())
