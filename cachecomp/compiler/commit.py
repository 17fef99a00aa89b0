"""The last phase of a build: link the shards into a new generation, and write its manifest.

Readers see it only once `store.commit` has published it, together with a recipe's other splits.
"""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cachecomp.compiler import dependencies
from cachecomp.compiler.execute import BuildResult, FieldResult
from cachecomp.compiler.identity import StaleReason, keys_identity, lacks_image_info
from cachecomp.compiler.plan import refuse_loss
from cachecomp.compiler.probe import is_skipped
from cachecomp.compiler.reuse import empty_rows, keys_name
from cachecomp.compiler.rows import name_of
from cachecomp.compiler.scan import Snapshot
from cachecomp.compiler.shard_group import ShardGroup
from cachecomp.compiler.streamed import WrittenField
from cachecomp.errors import CacheError
from cachecomp.store import checksummed
from cachecomp.store.assembly import Assembly
from cachecomp.store.block import Block
from cachecomp.store.generation import Generation
from cachecomp.store.image_info import INFO
from cachecomp.store.irregular import PATCHES, patches_name
from cachecomp.store.leaf import Leaf
from cachecomp.store.manifest import FORMAT_VERSION, FieldRecord, Manifest, Provenance, Skipped
from cachecomp.store.shards import FieldWriter, ShardFile, ShardWriter
from cachecomp.store.structure import Node, field_names, key_of_field, member_node, substitute
from cachecomp.store.zarr import write_metadata
from cachecomp.text import counted

_LABEL_KEYS = (1, "label", "labels", "target", "y")
_LONGEST_REASON = 1000
_TEXT = Leaf("text", "uint8")


def add_generation(snapshot: Snapshot, result: BuildResult, published: Manifest | None) -> Generation:
    """Put the result in the output as a generation that is to replace the `published` one."""
    output, previous = snapshot.output, snapshot.previous
    assembly = Assembly(output.scratch("generation"), snapshot.options.format, _intact_shards(snapshot, result))
    # The previous generation may be one that a stopped build never committed.
    manifest = _assemble(snapshot, result, assembly, published or (previous.manifest if previous else None))
    refuse_loss(snapshot, manifest.rows)
    if what := checksummed.excess(manifest.to_json()):
        raise CacheError(
            f"The manifest of {snapshot.where} would be one that {what}, with "
            f"{counted(len(manifest.skipped), 'skipped sample')} and {counted(len(manifest.shards), 'shard')}. Take "
            "the bad samples out of the source, or use smaller vocabularies or less nesting, then build again: the "
            "finished shards are kept."
        )
    if manifest.format == "zarr":
        write_metadata(manifest, assembly.folder, assembly.folder)
    generation = output.add(assembly.folder, manifest)
    if previous:
        previous.close()
    output.remove_unread(manifest.generation, manifest.replaces or "")
    return generation


def _intact_shards(snapshot: Snapshot, result: BuildResult) -> dict[tuple[str, str], str]:
    """The file of each intact shard of the previous generation, by its path there and its checksum."""
    if snapshot.previous is None:
        return {}
    corrupt = {file.path for field in result.indexed.values() for group in field.corrupt for file in group.files}
    intact = {}
    for shard in snapshot.previous.manifest.shards:
        path = str(snapshot.previous.folder / shard.path)
        if shard.path not in snapshot.damaged and path not in corrupt:
            intact[shard.path, shard.checksum] = path
    return intact


def _assemble(snapshot: Snapshot, result: BuildResult, assembly: Assembly, replaced: Manifest | None) -> Manifest:
    """Link all shards into the assembly's folder, and return their manifest."""
    written = {**result.streamed, **{name: _join(field.groups) for name, field in result.indexed.items()}}
    sample = substitute(snapshot.source.schema.sample, {name: field.node for name, field in written.items()})
    stored = {name: field.files[name] for field in written.values() for name in field_names(field.node)}
    if not stored:
        raise CacheError("The samples hold nothing to store.")
    fields = {name: assembly.add(name, *stored[name]) for name in field_names(sample)}
    extras = _add_extras(snapshot, result, written.values(), assembly)
    patches = {}
    for name, part in written.items():
        if part.patches:
            files = [_on_disk(snapshot, file) for file in part.patches]
            extras[patches_name(name)] = assembly.add(patches_name(name), PATCHES, files)
            patches[patches_name(name)] = key_of_field(snapshot.source.schema.sample, name)
    provenance = {}
    for name, field in result.indexed.items():
        warned = sum(sum(group.warned) for group in field.groups)
        fingerprint = snapshot.fields[name].fingerprint
        provenance[name] = Provenance(fingerprint=fingerprint, node=written[name].node, warned=warned)
    metadata: dict[str, Any] = {"targets": _targets(sample, fields), **snapshot.source.metadata()}
    generation = uuid.uuid4().hex[:12]
    return Manifest(
        format_version=FORMAT_VERSION,
        generation=generation,
        replaces=replaced.generation if replaced else None,
        origin=(replaced.origin or replaced.generation) if replaced else generation,
        format=snapshot.options.format,
        rows=sum(file.rows for file in next(iter(stored.values()))[1]),
        sample=sample,
        nesting=snapshot.source.schema.nesting,
        patches=patches,
        fields=fields,
        extras=extras,
        pipelines=[pipeline.record() for pipeline in snapshot.pipelines],
        identity=_identity(snapshot, result),
        provenance=provenance,
        skipped=_skipped(snapshot, result.indexed),
        **metadata,
    )


def _join(groups: Sequence[ShardGroup]) -> WrittenField:
    """Sort an indexed field's shards by stored field."""
    layout = groups[0].layout
    assert layout is not None and all(group.layout == layout for group in groups)
    files = {}
    for place, (name, leaf) in enumerate(layout.leaves.items()):
        files[name] = leaf, [group.files[place] for group in groups]
    if not any(group.patches for group in groups):
        return WrittenField(layout.node, files)
    return WrittenField(layout.node, files, [group.patches or empty_rows(group.rows) for group in groups])


def _add_extras(
    snapshot: Snapshot, result: BuildResult, written: Iterable[WrittenField], assembly: Assembly
) -> dict[str, FieldRecord]:
    """Write the fields that are no part of the sample."""
    extras = {}

    def add(name: str, leaf: Leaf, blocks: Iterable[Block], own_length: bool = False) -> None:
        writer = FieldWriter(snapshot.output.scratch(), snapshot.options.format, leaf.stored)
        try:
            for block in blocks:
                writer.add(block)
            extras[name] = assembly.add(name, leaf, writer.finish(), own_length)
        finally:
            writer.abandon()

    for name, field in result.indexed.items():
        add(keys_name(name), Leaf("array", "uint8"), map(_keys_block, field.groups))
    paths = next((field.paths for field in snapshot.source.indexed.values() if field.paths), None)
    if paths and result.wanted is not None:
        add("paths", _TEXT, [Block.of_text([paths[row] for row in result.wanted.tolist()])])
    if (indices := snapshot.source.indices()) is not None:
        if result.wanted is not None:
            indices = [np.concatenate(list(indices))[result.wanted]]
        add("source_indices", Leaf("number", "int64"), map(Block, indices))
    if result.dependencies:
        add(dependencies.DEPENDENCIES, _TEXT, [dependencies.as_block(result.dependencies)], own_length=True)
    for node, stored, _ in written:
        for name, (_, files) in stored.items():
            is_info = name not in field_names(node)
            if is_info and any(file.size for file in files):
                extras[name] = assembly.add(name, INFO, [_on_disk(snapshot, file) for file in files])
    return extras


def _keys_block(group: ShardGroup) -> Block:
    keys = np.frombuffer(group.keys, np.uint8).reshape(-1, 16)
    return Block(np.column_stack([keys, np.frombuffer(group.warned, np.uint8)]))


def _on_disk(snapshot: Snapshot, file: ShardFile) -> ShardFile:
    """A shard of `info` or of patches, written now if all of its rows are empty and so it was never stored."""
    if file.path:
        return file
    writer = ShardWriter(snapshot.output.scratch(), snapshot.options.format, "uint8")
    writer.add(Block(np.empty((file.rows, 0), np.uint8)))
    return writer.finish(file.rows)


def _identity(snapshot: Snapshot, result: BuildResult) -> dict[str, str]:
    keys = {name: field.keys.keys for name, field in result.indexed.items()}
    identity = {**snapshot.identity, **keys_identity(snapshot.source, keys)}
    reuses_rows = any(group.has_published_rows for field in result.indexed.values() for group in field.groups)
    if snapshot.previous and reuses_rows and lacks_image_info(snapshot.previous.manifest):
        identity[StaleReason.NO_INFO.value] = ""
    return identity


def _skipped(snapshot: Snapshot, indexed: Mapping[str, FieldResult]) -> list[Skipped]:
    skipped: dict[int, Skipped] = {}
    for name, field in indexed.items():
        keys = field.keys.keys
        for row in np.flatnonzero(is_skipped(keys, field.faults)).tolist():
            key = keys[row : row + 1].tobytes().hex()
            item = name_of(snapshot.source.indexed[name].items[row]).encode("utf-8", "backslashreplace").decode()
            reason = field.faults[key][:_LONGEST_REASON]
            skipped.setdefault(row, Skipped(index=row, name=item, reason=reason, field=name, key=key))
    return [skipped[row] for row in sorted(skipped)]


def _targets(sample: Node, fields: Mapping[str, FieldRecord]) -> str | None:
    """The field where samples usually keep their label, if it holds one number."""
    for key in _LABEL_KEYS:
        name = member_node(sample, key)
        if isinstance(name, str) and fields[name].shape == ():
            return name
    return None
