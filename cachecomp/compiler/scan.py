"""The first phase of a build: look at the source and what earlier builds left. It loads and writes no row."""

import dataclasses
import json
import os
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cachecomp.compiler import dependencies
from cachecomp.compiler.declared import digest_of_declared, unaccounted
from cachecomp.compiler.dependencies import MISSING, STAGED_NOTE, Dependency, FileHashes
from cachecomp.compiler.encode import SampleEncoder
from cachecomp.compiler.identity import (
    Change,
    StaleReason,
    build_identity,
    identity_changes,
    keys_identity,
    lacks_image_info,
    steps_fingerprint,
)
from cachecomp.compiler.options import BuildOptions
from cachecomp.compiler.pipelines import cut_pipelines, pipelines_of
from cachecomp.compiler.reuse import published_groups
from cachecomp.compiler.shard_group import ShardGroup, staged_groups
from cachecomp.compiler.toolchain import Toolchain, combined, is_as_lenient, toolchain_of
from cachecomp.sources.identity.object_graph import ObjectGraph
from cachecomp.sources.keys import KnownKeys, RowKeys, as_keys, digest
from cachecomp.sources.source import IndexedSource, Source
from cachecomp.steps.pipeline import Pipeline
from cachecomp.store import integrity
from cachecomp.store.generation import Generation
from cachecomp.store.location import Location
from cachecomp.store.manifest import FORMAT_VERSION
from cachecomp.store.output import OutputFolder
from cachecomp.store.structure import field_names


@dataclass(frozen=True)
class FieldSnapshot:
    """An indexed field, and the rows of it that exist and have the right fingerprint."""

    source: IndexedSource
    encoder: SampleEncoder
    fingerprint: str  # Of how its rows are made.
    keys: RowKeys
    memo: Path  # The source's file for its keys.
    published: Sequence[ShardGroup]
    staged: Sequence[ShardGroup]
    faults: Mapping[str, str]  # Why rows were skipped, by their keys in hex.
    faults_hold: bool  # Whether those rows are sure to fail again.
    lacks_files: bool  # The published rows hold only if the dataset cannot be read at all, which a `version` allows.


@dataclass(frozen=True)
class Snapshot:
    """The source and the output as a build finds them."""

    source: Source
    where: Location
    output: OutputFolder
    options: BuildOptions
    pipelines: Sequence[Pipeline]  # Cut into cached and live steps.
    toolchain: Toolchain
    identity: Mapping[str, str]  # Without the keys of the rows.
    previous: Generation | None
    damaged: frozenset[str]  # Shards of the previous generation.
    dependencies: frozenset[Dependency]  # What the previous generation's rows rest on, if all of that still holds.
    fields: Mapping[str, FieldSnapshot]
    changes: Sequence[Change]
    graph: ObjectGraph | None  # Of a dataset that runs code of its own.
    staged_dependencies: Sequence[Dependency]  # What the fields' staged groups rest on, besides what each lists.


@dataclass(frozen=True)
class _Previous:
    """The previous generation, and which of its rows can still be right."""

    generation: Generation
    damaged: frozenset[str]
    dependencies: frozenset[Dependency]
    changes: Sequence[Change]  # Of what its rows rest on but their fingerprint leaves out.
    lacks_files: bool


def scan(
    source: Source, where: Location, output: OutputFolder, options: BuildOptions, just_built: bool = False
) -> Snapshot:
    """Compare the source with the previous build.

    `just_built` says that another process made that build while this one waited, so no data has changed since.
    """
    pipelines = cut_pipelines(source, options.transform, options.max_short_side)
    fingerprint = source.fingerprint()
    graph = fingerprint.graph
    toolchains = _toolchains(source, graph, pipelines)
    toolchain = combined(list(toolchains.values()))
    generation = output.current()
    before = generation.manifest.identity if generation else {}
    identity = fingerprint.digests | build_identity(source, pipelines, toolchain, options)
    hashes = FileHashes(output.work / "file-hashes")
    if options.depends_on:
        identity[StaleReason.DEPENDS_ON.value] = digest_of_declared(options.depends_on, hashes)
    if unaccounted(graph, (), options):
        identity[StaleReason.NONCE.value] = (just_built and before.get(StaleReason.NONCE)) or uuid.uuid4().hex

    previous = None
    if generation:
        may_lack_files = options.version is not None and graph is not None and bool(source.indexed)
        previous = _scan_previous(generation, identity, toolchain, options, hashes, just_built, may_lack_files)
    if graph and previous and not previous.changes and (unread := _never_read(graph.lazy_files, previous.dependencies)):
        change = Change(StaleReason.DEPENDENCIES, unread)
        previous = dataclasses.replace(previous, dependencies=frozenset(), changes=[change])
    if graph and graph.memo_id and previous:
        files_changed = any(change.reason == StaleReason.DEPENDENCIES for change in previous.changes)
        if files_changed or before.get(StaleReason.MEMO) == graph.memo_id:
            identity[StaleReason.MEMO.value] = graph.memo_id
    staged, staged_dependencies = _scan_staging(output, options, hashes)
    if output.writable:
        hashes.save()
    fields = {}
    for name, field in source.indexed.items():
        own = pipelines_of(name, source.schema, pipelines)
        encoder = SampleEncoder(name, field.reader, own, skip=options.on_error == "skip")
        steps = steps_fingerprint(name, field, source.schema, own, options)
        fields[name] = _scan_field(field, encoder, steps, toolchains[name], identity, previous, staged, output.work)

    changes: list[Change] = []
    if previous and previous.generation.manifest.format_version < FORMAT_VERSION:
        changes = [Change(StaleReason.FORMAT_VERSION)]
    elif previous:
        now = identity | keys_identity(source, {name: field.keys.keys for name, field in fields.items()})
        changes = [*identity_changes(before, now), *previous.changes]
        if toolchain.opaque:
            changes.append(Change(StaleReason.OPAQUE_CODE, f"it holds a {toolchain.opaque}"))
    return Snapshot(
        source=source,
        where=where,
        output=output,
        options=options,
        pipelines=pipelines,
        toolchain=toolchain,
        identity=identity,
        previous=generation,
        damaged=previous.damaged if previous else frozenset(),
        dependencies=previous.dependencies if previous else frozenset(),
        fields=fields,
        changes=changes,
        graph=graph,
        staged_dependencies=staged_dependencies if any(field.staged for field in fields.values()) else (),
    )


def _toolchains(source: Source, graph: ObjectGraph | None, pipelines: Sequence[Pipeline]) -> dict[str, Toolchain]:
    toolchains = {}
    for name in field_names(source.schema.sample):
        field = source.indexed.get(name)
        opens_files = bool(field and field.paths)
        loaders = field.reader.own_code if field and opens_files else ()
        own = pipelines_of(name, source.schema, pipelines)
        toolchains[name] = toolchain_of(loaders, own, opens_files, graph.reach if graph else None)
    return toolchains


def _scan_previous(
    generation: Generation,
    identity: Mapping[str, str],
    toolchain: Toolchain,
    options: BuildOptions,
    hashes: FileHashes,
    just_built: bool,
    may_lack_files: bool,
) -> _Previous:
    damaged = frozenset(shard.path for shard in integrity.damaged(generation, integrity.touched(generation)))
    before, changes = generation.manifest.identity, []
    if not is_as_lenient(toolchain.leniency, json.loads(before.get(StaleReason.PILLOW_LIMITS, "{}"))):
        changes.append(Change(StaleReason.PILLOW_LIMITS))
    read = dependencies.stored_in(generation, damaged)
    has_moved = before.get(StaleReason.ROOT) != identity.get(StaleReason.ROOT)
    lacks_files = False
    if read is None:
        changes.append(Change(StaleReason.DEPENDENCIES, "their list is damaged"))
    elif not just_built and (unseen := unaccounted(None, read, options)):
        changes.append(Change(StaleReason.UNSEEN, unseen))
    elif others := dependencies.changed(read, hashes):
        lacks_files = may_lack_files and _are_out_of_reach(read, others)
        if not lacks_files:
            changes.append(Change(StaleReason.DEPENDENCIES, str(min(others))))
    elif has_moved and any(dependency.kind != "variable" for dependency in read):
        # A loader finds such files beside the rows' own, and the list names those in the old place.
        changes.append(Change(StaleReason.DEPENDENCIES, "the files have moved"))
    return _Previous(generation, damaged, frozenset(() if changes or read is None else read), changes, lacks_files)


def _never_read(files: Collection[str], read: Collection[Dependency]) -> str | None:
    """An open file that the previous build did not read. The user has put it where the dataset would open its own."""
    if not files:
        return None
    known = {os.path.abspath(dependency.name) for dependency in read if dependency.kind == "file"}
    return min((file for file in files if os.path.abspath(file) not in known), default=None)


def _are_out_of_reach(read: Collection[Dependency], changed: Sequence[Dependency]) -> bool:
    """Whether at least half of the files are gone, as on a machine without the data, and none differs."""
    files = [dependency for dependency in changed if dependency.kind in ("file", "variable")]
    if not files or any(dependency.kind != "file" or dependency.digest != MISSING for dependency in files):
        return False
    return 2 * len(files) >= sum(dependency.kind == "file" and dependency.digest != MISSING for dependency in read)


def _scan_staging(
    output: OutputFolder, options: BuildOptions, hashes: FileHashes
) -> tuple[list[ShardGroup], list[Dependency]]:
    """The groups that an unfinished build left and what they share, unless anything that they rest on has changed."""
    groups = list(staged_groups(output.staging))
    shared = dependencies.read_note(output.staging / STAGED_NOTE) if groups else None
    if shared is None:
        return [], []
    read = {*shared, *(dependency for group in groups for dependency in group.dependencies)}
    if unaccounted(None, read, options) or dependencies.changed(read, hashes):
        return [], []
    return groups, shared


def _scan_field(
    field: IndexedSource,
    encoder: SampleEncoder,
    steps: str,
    toolchain: Toolchain,
    identity: Mapping[str, str],
    previous: _Previous | None,
    all_staged: Sequence[ShardGroup],
    work: Path,
) -> FieldSnapshot:
    reasons = [StaleReason.NONCE, StaleReason.MEMO, StaleReason.ARGUMENTS]
    reasons += [StaleReason.DEPENDS_ON] if encoder.own_code else []
    besides = "".join(identity.get(reason, "") for reason in reasons)
    fingerprint = digest(steps, toolchain.digest, besides)
    # Format version 1 did not record what the user's code reads, so only rows made without any are taken over.
    version_1_fingerprint = None if toolchain.own_code or besides else steps
    published = _published(previous, encoder, fingerprint, version_1_fingerprint) if previous else []
    staged = _staged([group for group in all_staged if group.fingerprint == fingerprint], toolchain, bool(published))

    faults: dict[str, str] = {}
    faults_hold = False
    if encoder.skip:
        faults = {key: fault for group in staged for key, fault in group.faults.items()}
        if previous and published:
            manifest = previous.generation.manifest
            # Pillow gives the same verdict under the same settings. What the user's code goes by, nobody can tell.
            same_settings = manifest.identity.get(StaleReason.SKIPPING) == identity[StaleReason.SKIPPING]
            faults_hold = same_settings and not faults and not encoder.own_code
            faults |= {row.key: row.reason for row in manifest.skipped if row.field == encoder.name}

    seen = [group for group in staged if group.seen_signatures]
    known = KnownKeys(
        stored=as_keys(b"".join(group.keys for group in (*published, *staged)) + bytes.fromhex("".join(faults))),
        signatures=as_keys(b"".join(group.seen_signatures for group in seen)),
        keys=as_keys(b"".join(group.seen_keys for group in seen)),
    )
    memo = work / f"keys-{digest(encoder.name)[:16]}"
    keys = field.keys(memo, known)
    lacks_files = bool(previous and previous.lacks_files)
    return FieldSnapshot(field, encoder, fingerprint, keys, memo, published, staged, faults, faults_hold, lacks_files)


def _published(
    previous: _Previous, encoder: SampleEncoder, fingerprint: str, version_1_fingerprint: str | None
) -> list[ShardGroup]:
    """The previous generation's groups of a field, if they were made in the same way."""
    manifest = previous.generation.manifest
    provenance = manifest.provenance.get(encoder.name)
    expected = version_1_fingerprint if manifest.format_version == 1 else fingerprint
    if provenance is None or provenance.fingerprint != expected:
        return []
    if any(encoder.own_code or change.reason != StaleReason.DEPENDENCIES for change in previous.changes):
        return []
    has_pil_images = any(manifest.fields[name].leaf.kind == "pil" for name in field_names(provenance.node))
    if has_pil_images and lacks_image_info(manifest) and _shows_image_info(encoder.pipelines):
        return []
    return published_groups(previous.generation, encoder.name, previous.damaged)


def _staged(groups: Sequence[ShardGroup], toolchain: Toolchain, published_holds: bool) -> list[ShardGroup]:
    """Those groups of an unfinished build whose rows can still be right."""
    return [
        group
        for group in groups
        if is_as_lenient(toolchain.leniency, group.leniency) and (published_holds or not group.has_published_rows)
    ]


def _shows_image_info(pipelines: Sequence[Pipeline]) -> bool:
    """Whether a PIL image reaches the user or a step of theirs, which may then read its `info`."""
    for pipeline in pipelines:
        first = next((step for step in pipeline.live if step.is_user or step.makes_tensor), None)
        if pipeline.primary and (first is None or first.is_user):
            return True
    return False
