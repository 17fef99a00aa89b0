"""Brings a cache, or a recipe's set of splits, up to date: lock, scan, probe, plan, execute, commit."""

import contextlib
import errno
import functools
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cachecomp.attributes import SourceAttributes
from cachecomp.cache import Cache
from cachecomp.compiler.commit import add_generation
from cachecomp.compiler.execute import BuildResult, Say, execute
from cachecomp.compiler.identity import StaleReason, agrees_with_version_1, keys_identity
from cachecomp.compiler.options import BuildOptions
from cachecomp.compiler.plan import WAYS_TO_FIT, check_plan, plan
from cachecomp.compiler.probe import Probe, probe
from cachecomp.compiler.report import plan_lines, result_lines, settled_lines
from cachecomp.compiler.scan import Snapshot, scan
from cachecomp.errors import CacheError
from cachecomp.live_cache import LiveCache
from cachecomp.sources.source import Source
from cachecomp.steps.randomness.guard import IsRandom
from cachecomp.steps.tracing.trace import CannotSplit
from cachecomp.store import integrity
from cachecomp.store.commit import commit
from cachecomp.store.generation import Generation
from cachecomp.store.location import Location, copy_of
from cachecomp.store.manifest import Manifest
from cachecomp.store.output import OutputFolder
from cachecomp.store.push import Destination
from cachecomp.store.target import Target


class Request(NamedTuple):
    """One split to build."""

    source: Source
    where: Location
    options: BuildOptions


class Built(NamedTuple):
    """One split that is up to date."""

    cache: Cache
    seconds: float
    result: BuildResult | None  # None if it was up to date before.


class _Staged(NamedTuple):
    """A split whose up-to-date generation is in place, though readers may not see it yet."""

    snapshot: Snapshot
    result: BuildResult | None
    generation: Generation
    stored: Manifest  # As readers will find it, which differs from a local copy's.
    seconds: float


def build_splits(requests: Sequence[Request], say: Say, is_recipe: bool = False) -> list[Built]:
    """Bring the splits up to date. Readers see all of the new generations, or none."""
    targets = [_target(request) for request in requests]
    with contextlib.ExitStack() as stack:
        just_built = _lock(targets, stack, say)
        staged = {}
        for request, target in zip(requests, targets, strict=True):
            with _failing_clearly(target.where):
                staged[target] = _stage(request, target, just_built[target], say)
        others = _publish(staged, is_recipe)
    built = []
    for snapshot, result, generation, _, seconds in staged.values():
        say("\n".join(result_lines(snapshot, generation.manifest, seconds if result else None)))
        built.append(Built(_stand_in(snapshot, generation), seconds, result))
    for name in others:
        place = targets[0].files.relative(f"../{name}").place()
        say(f"{place}: not in this recipe, and left as it was; it is refused if the labels that it shared have changed")
    return built


def _stand_in(snapshot: Snapshot, generation: Generation) -> Cache:
    """Give a generation the live steps and the attributes of the dataset that it was built from."""
    source = snapshot.source
    if source.cached_methods:
        return LiveCache(Cache(generation, snapshot.pipelines), source.dataset, source.cached_methods)
    return Cache(generation, snapshot.pipelines, SourceAttributes.of(source.dataset, generation.manifest))


def working_output(where: Location, options: BuildOptions) -> OutputFolder:
    """The folder that a build writes to. A remote or compressed cache is built in its local copy."""
    return OutputFolder(where if isinstance(where, Path) and not options.compression else copy_of(where))


def _target(request: Request) -> Target:
    where, options = request.where, request.options
    with _failing_clearly(where):
        output = working_output(where, options)
        if options.compression or not isinstance(where, Path):
            return Destination(where, output, options.compression)
        return Target(where, output)


def _lock(targets: Sequence[Target], stack: contextlib.ExitStack, say: Say) -> dict[Target, bool]:
    """Lock each target. Returns for each whether another build has published to it while this one waited."""
    seen = {}
    for target in targets:
        with _failing_clearly(target.where):
            seen[target] = _current_name(target.output)
    just_built = {}
    # In one order, so that two builds never each hold a lock that the other waits for.
    for target in sorted(targets, key=lambda target: os.fspath(target.output.root)):
        with _failing_clearly(target.where):
            stack.enter_context(target.lock(functools.partial(say, f"{target.where}: waiting for another build")))
            just_built[target] = _current_name(target.output) != seen[target]
    return just_built


def _current_name(output: OutputFolder) -> str | None:
    current = output.published()
    return current.generation if current else None


def _stage(request: Request, target: Target, just_built: bool, say: Say) -> _Staged:
    """Put an up-to-date generation in the target, where readers do not see it yet."""
    started = time.perf_counter()
    target.prepare()
    source = request.source
    while True:
        try:
            snapshot, result, generation = _update(source, request, target, just_built, say)
            break
        except CannotSplit as error:  # The samples that were traced beforehand did not show it.
            say(f"  starting again, with less taken out of the dataset: {error}")
            source = source.fallback(str(error))
        except IsRandom as error:
            if because := source.schema.unsplit_because:
                raise IsRandom(f"{error} Its transform could not be taken out: {because}.") from None
            raise
    if snapshot.graph:
        snapshot.graph.note_read()
    if target.output.writable:
        for name, field in snapshot.fields.items():
            field.source.remember(field.memo, result.indexed[name].keys if result else field.keys)
        integrity.note_intact(generation)
    return _Staged(snapshot, result, generation, target.store(generation), time.perf_counter() - started)


def _update(
    source: Source, request: Request, target: Target, just_built: bool, say: Say
) -> tuple[Snapshot, BuildResult | None, Generation]:
    """Run the steps of a build, as far as they are needed."""
    snapshot = scan(source, request.where, target.output, request.options, just_built)
    probed = probe(snapshot)
    will_do = probed.is_current or (_has_only_an_old_format(snapshot, probed) and not target.is_writable())
    if snapshot.previous and will_do:
        return snapshot, None, snapshot.previous
    target.require_writable()
    build_plan = plan(snapshot, probed)
    say("\n".join(plan_lines(build_plan)))
    check_plan(build_plan)
    result = execute(build_plan, say)
    generation = add_generation(snapshot, result, target.published())
    for line in settled_lines(build_plan, generation.manifest):
        say(line)
    return snapshot, result, generation


def _has_only_an_old_format(snapshot: Snapshot, probed: Probe) -> bool:
    """Whether the previous build has format version 1, and is up to date by all that this records."""
    if snapshot.previous is None or snapshot.damaged:
        return False
    if [change.reason for change in probed.changes] != [StaleReason.FORMAT_VERSION]:
        return False
    keys = keys_identity(snapshot.source, {name: field.keys.keys for name, field in snapshot.fields.items()})
    has_all_rows = all(field.published for field in snapshot.fields.values())
    return has_all_rows and agrees_with_version_1(snapshot.previous.manifest.identity, {**snapshot.identity, **keys})


def _publish(staged: Mapping[Target, _Staged], is_recipe: bool) -> list[str]:
    """Publish all splits, then clear out what they replace. Returns the caches beside them that were not built."""
    with _failing_clearly(next(iter(staged)).where):
        others = commit({target: split.stored for target, split in staged.items()}, is_recipe)
    for target, split in staged.items():
        with _failing_clearly(target.where):
            target.finish(split.generation)
    return others


@contextlib.contextmanager
def _failing_clearly(where: Location) -> Iterator[None]:
    """Turn an error of the file system into one that names the output and a remedy."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise CacheError(
                f"The disk is full at {where} ({error.strerror}). Any previous cache is intact and the finished shards "
                f"are kept: {WAYS_TO_FIT}, then build again."
            ) from error
        raise CacheError(f"Cannot build {where}: {error}.") from error
