"""Putting the written shards together as a generation, with its manifest."""

import uuid
from typing import Any

import numpy as np

from cachecomp.compiler.dependencies import DEPENDENCIES, as_block
from cachecomp.compiler.encode import name_of
from cachecomp.compiler.plan import Plan
from cachecomp.compiler.reuse import keys_name
from cachecomp.compiler.streamed import WrittenField, write_extra
from cachecomp.compiler.task import ShardGroup
from cachecomp.errors import CacheError
from cachecomp.sources.files import Decoder
from cachecomp.store.assembly import Assembly
from cachecomp.store.block import Block
from cachecomp.store.image_info import INFO
from cachecomp.store.leaf import Leaf
from cachecomp.store.manifest import FORMAT_VERSION, FieldRecord, Manifest, Provenance, Skipped
from cachecomp.store.shards import ShardFile, ShardWriter
from cachecomp.store.structure import Node, field_names, member_node, substitute
from cachecomp.store.zarr import write_metadata

_LABEL_KEYS = (1, "label", "labels", "target", "y")


def assemble(
    plan: Plan, pieces: dict[str, list[ShardGroup]], columns: dict[str, WrittenField]
) -> tuple[Assembly, Manifest]:
    shards = plan.previous.manifest.shards if plan.previous else []
    folder = plan.previous.folder if plan.previous else plan.output.root
    sound = {(each.path, each.checksum): str(folder / each.path) for each in shards if each.path not in plan.damaged}
    sound = {key: path for key, path in sound.items() if all(path not in work.rotten for work in plan.work.values())}
    assembly = Assembly(plan.output.scratch("generation"), plan.options.format, sound)
    written = columns | {name: _joined(plan, name, each) for name, each in pieces.items()}
    sample = substitute(plan.source.sample, {name: each.node for name, each in written.items()})
    parts = {name: field for each in written.values() for name, field in each.fields.items()}
    if not parts:
        raise CacheError("The samples hold nothing to store.")
    fields = {name: assembly.add(name, *parts[name]) for name in field_names(sample)}
    extras = {name: assembly.add(name, *each) for name, each in _extras(plan, pieces).items()}
    for name in [name for name in parts if name not in fields]:
        if any(part.size for part in parts[name][1]):
            extras[name] = assembly.add(name, INFO, [_on_disk(plan, part) for part in parts[name][1]])
    if read := plan.dependencies(piece for each in pieces.values() for piece in each):
        listed = write_extra(plan, Leaf("text", "uint8"), [as_block(read)])
        extras[DEPENDENCIES] = assembly.add(DEPENDENCIES, *listed, own_length=True)
    made = {}
    for name, work in plan.work.items():
        ignored = isinstance(work.rowset.load, Decoder) and not work.rowset.load.exif
        rotated = sum(sum(piece.rotated) for piece in pieces[name]) if ignored else 0
        made[name] = Provenance(fingerprint=work.method, node=written[name].node, warned=rotated)
    facts: dict[str, Any] = {"targets": _targets(sample, fields), **plan.source.facts()}
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        generation=uuid.uuid4().hex[:12],
        format=plan.options.format,
        rows=sum(part.rows for part in next(iter(parts.values()))[1]),
        sample=sample,
        fields=fields,
        extras=extras,
        pipelines=[pipeline.record() for pipeline in plan.pipelines],
        identity=plan.identity,
        replaces=plan.previous.manifest.generation if plan.previous else None,
        provenance=made,
        skipped=_skipped(plan),
        **facts,
    )
    if manifest.format == "zarr":
        write_metadata(manifest, assembly.folder, assembly.folder)
    return assembly, manifest


def _on_disk(plan: Plan, part: ShardFile) -> ShardFile:
    """A shard of `info`, written now if its images had none and so it was never stored."""
    if part.path:
        return part
    writer = ShardWriter(plan.output.scratch(), plan.options.format, INFO.stored)
    writer.add(Block(np.empty((part.rows, 0), np.uint8)))
    return writer.finish(part.rows)


def _joined(plan: Plan, name: str, pieces: list[ShardGroup]) -> WrittenField:
    producer, start = plan.work[name].producer, 0
    for piece in pieces:
        assert piece.layout is not None
        producer.expect(piece.layout, f"sample {start}")
        start += len(piece.rotated)
    assert producer.layout is not None
    leaves = enumerate(producer.layout.leaves.items())
    return WrittenField(
        producer.layout.node, {f: (leaf, [piece.parts[n] for piece in pieces]) for n, (f, leaf) in leaves}
    )


def _extras(plan: Plan, pieces: dict[str, list[ShardGroup]]) -> dict[str, tuple[Leaf, list[ShardFile]]]:
    extras = {}
    for name, each in pieces.items():
        keys = [[np.frombuffer(p.keys, np.uint8).reshape(-1, 16), np.frombuffer(p.rotated, np.uint8)] for p in each]
        extras[keys_name(name)] = write_extra(plan, Leaf("array", "uint8"), (Block(np.column_stack(k)) for k in keys))
    if files := next((work.rowset.items for work in plan.work.values() if work.inventory), None):
        paths = Block.of_text([files[row] for row in plan.wanted.tolist()])
        extras["paths"] = write_extra(plan, Leaf("text", "uint8"), [paths])
    if plan.source.indices:
        blocks = plan.source.indices()
        if plan.work:  # Some rows may have been skipped.
            blocks = [np.concatenate(list(blocks))[plan.wanted]]
        extras["source_indices"] = write_extra(plan, Leaf("number", "int64"), map(Block, blocks))
    return extras


def _skipped(plan: Plan) -> list[Skipped]:
    skipped: dict[int, Skipped] = {}
    for name, work in plan.work.items():
        for row in np.flatnonzero(work.is_faulty).tolist():
            key, reason = work.fault_of(row)
            item = name_of(work.rowset.items[row]).encode("utf-8", "backslashreplace").decode()
            skipped.setdefault(row, Skipped(index=row, name=item, reason=reason or "", field=name, key=key))
    return [skipped[row] for row in sorted(skipped)]


def _targets(sample: Node, fields: dict[str, FieldRecord]) -> str | None:
    """The field where samples usually keep their label, if it holds one number."""
    names = (member_node(sample, key) for key in _LABEL_KEYS)
    return next((name for name in names if isinstance(name, str) and fields[name].shape == ()), None)
