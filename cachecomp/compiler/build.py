"""Bringing one cache up to date with its source."""

import errno
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cachecomp.cache import Cache
from cachecomp.compiler.columns import Written, write_columns
from cachecomp.compiler.plan import LIVE_STEPS, Options, Plan, working_output
from cachecomp.compiler.publish import assemble
from cachecomp.compiler.report import plan_lines, result_lines
from cachecomp.compiler.rounds import make_pieces, progress_bar
from cachecomp.compiler.stock import parts_of
from cachecomp.compiler.task import name_of
from cachecomp.errors import CacheError
from cachecomp.sources.source import UNVOUCHED, Source
from cachecomp.steps.restore import restore
from cachecomp.store import integrity
from cachecomp.store.generation import Generation
from cachecomp.store.location import Location
from cachecomp.store.output import Output
from cachecomp.store.push import Destination
from cachecomp.store.remote import Remote
from cachecomp.store.structure import field_names
from cachecomp.text import counted, duration, size_text

Say = Callable[[str], None]
_SMALLER = "free some space, choose another output, or store less with max_short_side or an earlier Resize"


def build_source(source: Source, where: Location, options: Options, say: Say) -> Cache:
    started = time.perf_counter()
    try:
        output = working_output(where, options)
        is_copy = options.compression or not isinstance(where, Path)
        destination = Destination(Remote(where), options.compression) if is_copy else None
        seen = _current_name(output)
        with output.lock(lambda: say(f"{where}: waiting for another build")):
            # Every rank of a job may call this at once. What one has just built needs no vouching for the others.
            just_built = _current_name(output) != seen
            if destination:
                destination.bring(output)
            plan = Plan(source, where, output, options)
            if plan.previous and (plan.is_current or (just_built and plan.changes == [UNVOUCHED] and not plan.damaged)):
                generation = plan.previous
            else:
                generation = _rebuild(plan, say)
            if output.writable:
                _keep_house(plan, generation)
            if destination:
                destination.publish(generation)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise CacheError(
                f"The disk is full at {where} ({error.strerror}). Any previous cache is intact and the finished shards "
                f"are kept: {_SMALLER}, then build again."
            ) from error
        raise CacheError(f"Cannot build {where}: {error}.") from error
    manifest = generation.manifest
    outcome = "up to date" if generation is plan.previous else f"built in {duration(time.perf_counter() - started)}"
    size = size_text(sum(shard.size for shard in manifest.shards))
    say("\n".join([f"{where}: {outcome}, {counted(manifest.rows, 'sample')}, {size}", *result_lines(manifest)]))
    return Cache(generation, plan.pipelines)


def _keep_house(plan: Plan, generation: Generation) -> None:
    for work in plan.work.values():
        if work.inventory:
            work.inventory.save()
    integrity.note_intact(generation)
    plan.output.tidy(keep=generation.manifest.generation)


def _current_name(output: Output) -> str | None:
    current = output.current()
    return current.manifest.generation if current else None


def _rebuild(plan: Plan, say: Say) -> Generation:
    output = plan.output
    if not output.writable:
        raise CacheError(f"{output.root} needs building, but cannot be written to. Choose another output.")
    _clear_staging(plan)
    say("\n".join(plan_lines(plan)))
    check(plan)
    pieces = make_pieces(plan, say)
    assembly, manifest = assemble(plan, pieces, _columns(plan))
    _refuse_loss(plan, manifest.rows)
    output.publish(assembly.folder, manifest)
    if plan.previous:
        plan.previous.close()
    return Generation(output.root)


def _clear_staging(plan: Plan) -> None:
    """All but the pieces that this build can resume from."""
    plan.output.staging.mkdir(exist_ok=True)
    useful = {folder for work in plan.work.values() for folder in work.staged}
    for entry in set(plan.output.staging.iterdir()) - useful:
        shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else entry.unlink(missing_ok=True)


def _columns(plan: Plan) -> dict[str, Written]:
    previous = plan.previous
    if previous and plan.changes == [LIVE_STEPS] and not plan.damaged:
        return _streamed(plan, previous)
    keep = np.isin(np.arange(len(next(iter(plan.work.values())).keys)), plan.wanted) if plan.work else None
    if plan.work:
        return write_columns(plan, keep, lambda rows: None)
    with progress_bar(plan.label, plan.estimate[0]) as bar:
        return write_columns(plan, keep, bar.update)


def _streamed(plan: Plan, previous: Generation) -> dict[str, Written]:
    """The columns as the previous build wrote them."""
    fields, written = previous.manifest.fields, {}
    pairs = [(plan.source.sample, previous.manifest.sample)]
    while pairs:
        template, node = pairs.pop()
        if not isinstance(template, str):
            pairs += zip(template.members, getattr(node, "members", ()), strict=True)
        elif template not in plan.work:
            parts = {name: (fields[name].leaf, parts_of(previous, fields[name])) for name in field_names(node)}
            written[template] = Written(node, parts)
    return written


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
    if plan.previous and not plan.options.force and rows < plan.previous.manifest.rows / 2:
        raise CacheError(
            f"Rebuilding {plan.where} would leave {rows:,} of its {plan.previous.manifest.rows:,} samples. "
            "Is all of the source mounted? If this is meant, use --force (force=True in Python)."
        )
