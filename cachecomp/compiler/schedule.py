"""Decides, for each shard of an indexed field, whether it is linked as it is or written by a task."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from cachecomp.compiler.reuse import ReuseIndex
from cachecomp.compiler.shard_group import ShardGroup
from cachecomp.compiler.task import ShardTask
from cachecomp.kernels.ops import Ints
from cachecomp.machine import cores
from cachecomp.sources.keys import RowKeys
from cachecomp.store.manifest import Format


@dataclass(frozen=True)
class Schedule:
    """The shards of a field, by their numbers."""

    linked: Mapping[int, ShardGroup]
    tasks: Sequence[ShardTask]
    reusable: ReuseIndex  # Without the corrupt groups.
    corrupt: Sequence[ShardGroup]
    verified: frozenset[str]  # The ids of the groups whose checksums are known to hold.

    @property
    def rows_to_write(self) -> int:
        return sum(len(task.items) for task in self.tasks)

    @property
    def rows_to_make(self) -> int:
        return sum(len(task.items) - len(task.copies) for task in self.tasks)


def schedule(
    items: Sequence[Any],
    keys: RowKeys,
    wanted: Ints,
    shard_rows: int,
    format: Format,
    reusable: ReuseIndex,
    verified: Collection[str] = (),
) -> Schedule:
    """Cut the wanted rows into shards, and reuse what exists of each.

    Copied rows get a new checksum, which must not cover bytes that were corrupted unnoticed. So each group that is
    copied from is read and checked, as is each staged one, which may not have reached the disk.
    """
    checked = set(verified)
    corrupt: list[ShardGroup] = []
    while True:
        linked, tasks = _assign(items, keys, wanted, min(shard_rows, len(wanted)), format, reusable)
        used = [group for group in linked.values() if group.is_staged]
        used += [group for task in tasks for group in task.sources]
        unchecked = list({group.id: group for group in used if group.id not in checked}.values())
        with ThreadPoolExecutor(cores()) as threads:
            verdicts = list(threads.map(ShardGroup.is_intact, unchecked))
        failed = [group for group, is_intact in zip(unchecked, verdicts, strict=True) if not is_intact]
        checked |= {group.id for group in unchecked} - {group.id for group in failed}
        if not failed:
            return Schedule(linked, tasks, reusable, corrupt, frozenset(checked))
        corrupt += failed
        reusable = reusable.without({group.id for group in failed})


def _assign(
    items: Sequence[Any], keys: RowKeys, wanted: Ints, size: int, format: Format, reusable: ReuseIndex
) -> tuple[dict[int, ShardGroup], list[ShardTask]]:
    linkable = {
        group.keys: group
        for group in reusable.groups
        if group.format == format and (format == "npy" or group.chunk_rows == size)
    }
    numbers, places = reusable.locate(keys.keys)
    linked, tasks = {}, []
    for shard, start in enumerate(range(0, len(wanted), size)):
        rows = wanted[start : start + size]
        if group := linkable.get(keys.keys[rows].tobytes()):
            linked[shard] = group
            continue
        existing = np.flatnonzero(numbers[rows] >= 0)
        sources, source_of = np.unique(numbers[rows[existing]], return_inverse=True)
        origins = zip(source_of.tolist(), places[rows[existing]].tolist(), strict=True)
        task = ShardTask(
            shard=shard,
            rows=rows,
            items=[items[row] for row in rows.tolist()],
            signatures=b"" if keys.signatures is None else keys.signatures[rows].tobytes(),
            copies=dict(zip(existing.tolist(), origins, strict=True)),
            sources=[reusable.groups[number] for number in sources.tolist()],
            chunk_rows=size,
        )
        tasks.append(task)
    return linked, tasks
