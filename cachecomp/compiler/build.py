"""Bringing a cache, or a recipe's set of splits, up to date: lock, plan, stage, commit."""

import contextlib
import errno
import functools
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from cachecomp.cache import Cache
from cachecomp.compiler.commit import assemble
from cachecomp.compiler.encode import name_of
from cachecomp.compiler.execute import make_pieces, progress_bar
from cachecomp.compiler.plan import LIVE_STEPS, Options, Plan, working_output
from cachecomp.compiler.report import plan_lines, result_lines
from cachecomp.compiler.reuse import stored_nodes, stored_parts
from cachecomp.compiler.streamed import WrittenField, write_columns
from cachecomp.errors import CacheError
from cachecomp.sources.source import Source
from cachecomp.sources.splitting import CannotSplit
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.restore import restore
from cachecomp.steps.rng_guard import IsRandom
from cachecomp.store import integrity, sealed
from cachecomp.store.commit import commit
from cachecomp.store.generation import Generation
from cachecomp.store.location import Location
from cachecomp.store.manifest import Manifest
from cachecomp.store.output import Output
from cachecomp.store.push import Destination
from cachecomp.store.target import Target
from cachecomp.text import counted, duration, size_text

Say = Callable[[str], None]
_SMALLER = "free some space, choose another output, or store less with max_short_side or an earlier Resize"
_LONGEST_REASON = 1000


class Request(NamedTuple):
    """One split to build."""

    source: Source
    unsplit: Callable[[], Source]  # The same with its transform left in, should taking it out prove unsound.
    where: Location
    options: Options


class Built(NamedTuple):
    cache: Cache
    seconds: float


class _Staged(NamedTuple):
    generation: Generation
    stored: Manifest  # As readers will find it, which differs from a local copy's.
    pipelines: Sequence[Pipeline]
    is_new: bool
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
        others = _commit(staged, is_recipe)
    for target, each in staged.items():
        manifest = each.generation.manifest
        outcome = f"built in {duration(each.seconds)}" if each.is_new else "up to date"
        size = size_text(sum(shard.size for shard in manifest.shards))
        headline = f"{target.where}: {outcome}, {counted(manifest.rows, 'sample')}, {size}"
        say("\n".join([headline, *result_lines(manifest)]))
    for name in others:
        place = targets[0].files.relative(f"../{name}").place()
        say(f"{place}: not in this recipe, and left as it was; it is refused if the labels that it shared have changed")
    return [Built(Cache(each.generation, each.pipelines), each.seconds) for each in staged.values()]


@contextlib.contextmanager
def _failing_clearly(where: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise CacheError(
                f"The disk is full at {where} ({error.strerror}). Any previous cache is intact and the finished shards "
                f"are kept: {_SMALLER}, then build again."
            ) from error
        raise CacheError(f"Cannot build {where}: {error}.") from error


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


def _current_name(output: Output) -> str | None:
    current = output.published()
    return current.generation if current else None


def _stage(request: Request, target: Target, just_built: bool, say: Say) -> _Staged:
    """Put an up-to-date generation in the target, where readers do not see it yet."""
    started = time.perf_counter()
    target.prepare()
    try:
        plan, generation = _update(request.source, request, target, just_built, say)
    except CannotSplit as error:  # The samples that were checked beforehand did not show it.
        say(f"  {error}, so its transform is stored with the rest")
        plan, generation = _update(request.unsplit(), request, target, just_built, say)
    except IsRandom as error:
        if because := request.source.unsplit_because:
            raise CacheError(f"{error} Its transform could not be taken out: {because}.") from None
        raise
    if target.output.writable:
        _keep_notes(plan, generation)
    stored = target.store(generation)
    return _Staged(generation, stored, plan.pipelines, generation is not plan.previous, time.perf_counter() - started)


def _update(source: Source, request: Request, target: Target, just_built: bool, say: Say) -> tuple[Plan, Generation]:
    plan = Plan(source, request.where, target.output, request.options, just_built)
    if plan.previous and plan.is_current:
        return plan, plan.previous
    if plan.previous and not target.is_writable() and plan.is_current_but_for_format:
        return plan, plan.previous
    target.require_writable()
    return plan, _rebuild(plan, target.published(), say)


def _commit(staged: dict[Target, _Staged], is_recipe: bool) -> list[str]:
    """Publish all splits, then clear out what they replace. Returns the caches beside them that were not built."""
    with _failing_clearly(next(iter(staged)).where):
        others = commit({target: each.stored for target, each in staged.items()}, is_recipe)
    for target, each in staged.items():
        with _failing_clearly(target.where):
            target.finish(each.generation)
    return others


def _keep_notes(plan: Plan, generation: Generation) -> None:
    for work in plan.work.values():
        if work.inventory:
            work.inventory.save()
    integrity.note_intact(generation)


def _rebuild(plan: Plan, published: Manifest | None, say: Say) -> Generation:
    _clear_staging(plan)
    say("\n".join(plan_lines(plan)))
    check(plan)
    pieces = make_pieces(plan, say)
    assembly, manifest = assemble(plan, pieces, _columns(plan))
    _refuse_loss(plan, manifest.rows)
    # The previous generation may be one that a stopped build never committed.
    replaced = published or (plan.previous.manifest if plan.previous else None)
    origin = (replaced.origin or replaced.generation) if replaced else manifest.generation
    manifest = msgspec.structs.replace(manifest, replaces=replaced.generation if replaced else None, origin=origin)
    generation = plan.output.add(assembly.folder, _within_limits(manifest, plan.where))
    if plan.previous:
        plan.previous.close()
    plan.output.remove_unread(manifest.generation, manifest.replaces or "")
    return generation


def _within_limits(manifest: Manifest, where: Location) -> Manifest:
    """The manifest as one that readers accept."""
    skipped = [msgspec.structs.replace(each, reason=each.reason[:_LONGEST_REASON]) for each in manifest.skipped]
    manifest = msgspec.structs.replace(manifest, skipped=skipped)
    if what := sealed.excess(manifest.to_json()):
        raise CacheError(
            f"The manifest of {where} would be one that {what}, with {counted(len(skipped), 'skipped sample')} and "
            f"{counted(len(manifest.shards), 'shard')}. Take the bad samples out of the source, or use smaller "
            "vocabularies or less nesting, then build again: the finished shards are kept."
        )
    return manifest


def _clear_staging(plan: Plan) -> None:
    """All but the pieces that this build can resume from."""
    plan.output.staging.mkdir(exist_ok=True)
    useful = {folder for work in plan.work.values() for folder in work.staged}
    for entry in set(plan.output.staging.iterdir()) - useful:
        shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else entry.unlink(missing_ok=True)


def _columns(plan: Plan) -> dict[str, WrittenField]:
    previous = plan.previous
    if previous and plan.changes == [LIVE_STEPS] and not plan.damaged:
        return _streamed(plan, previous)
    keep = np.isin(np.arange(len(next(iter(plan.work.values())).keys)), plan.wanted) if plan.work else None
    if plan.work:
        return write_columns(plan, keep, lambda rows: None)
    with progress_bar(plan.label, plan.estimate[0]) as bar:
        return write_columns(plan, keep, bar.update)


def _streamed(plan: Plan, previous: Generation) -> dict[str, WrittenField]:
    """The columns as the previous build wrote them."""
    nodes = stored_nodes(plan.source.sample, previous.manifest.sample)
    return {
        name: WrittenField(node, stored_parts(previous, node)) for name, node in nodes.items() if name not in plan.work
    }


def check(plan: Plan) -> None:
    """Refuse, before any work, what would fail or do harm later."""
    needed, free = plan.size(new_only=True), plan.output.free_space()
    if needed > free:
        raise CacheError(
            f"The cache needs about {size_text(needed)} more on disk, but {plan.output.root} has {size_text(free)} "
            f"free. Remedies: {_SMALLER}."
        )
    if plan.work:
        _refuse_loss(plan, len(plan.wanted))
    for work in plan.work.values() if plan.options.try_live_steps else ():
        for item in work.probe.items[:1]:
            value = work.producer.transformed(work.rowset.load(item)[0], name_of(item))
            for pipeline, step in ((each, step) for each in work.producer.pipelines for step in each.live):
                try:
                    value = pipeline.apply([restore(step)], value)
                except Exception as error:
                    raise CacheError(
                        f"The step {step} fails on {name_of(item)}: {error}. Check its arguments, and its place: "
                        "Normalize, for one, comes after ToTensor."
                    ) from error


def _refuse_loss(plan: Plan, rows: int) -> None:
    if plan.previous is None or plan.options.force:
        return
    before = (plan.output.published() or plan.previous.manifest).rows
    if rows < before / 2:
        raise CacheError(
            f"Rebuilding {plan.where} would leave {rows:,} of its {before:,} samples. "
            "Is all of the source mounted? If this is meant, use --force (force=True in Python)."
        )
