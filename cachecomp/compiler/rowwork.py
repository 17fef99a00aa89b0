"""What it takes to bring one row set up to date: which shards are linked, which rows copied, which made."""

import math
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cachecomp.compiler import spot_check
from cachecomp.compiler.encode import LoadFailed, Row, SampleEncoder, name_of
from cachecomp.compiler.inventory import FileHashCache, Keys, find
from cachecomp.compiler.recorder import Recorder
from cachecomp.compiler.task import KEY, Donor, ShardGroup, ShardTask
from cachecomp.kernels.ops import Ints
from cachecomp.machine import cores
from cachecomp.sources.source import IndexedSource, digest
from cachecomp.store.integrity import checksum_holds
from cachecomp.store.manifest import Format
from cachecomp.store.shards import SHARD_BYTES, power_of_two
from cachecomp.store.structure import field_names

MOST_SHARDS = 4096
LEAST_SHARDS = 32  # So that a small build still spreads over the cores.
LEAST_SHARD_ROWS = 16
_PROBED_ROWS, _PROBED_FURTHER = 3, 24
_MANY_ROWS, _QUICK_ROW = 2000, 2e-3


class Probe(NamedTuple):
    rows: list[Row]
    items: list[object]  # Those that gave the rows.
    seconds: float  # For one row.


class Schedule(NamedTuple):
    pieces: list[ShardGroup | None]  # One for each shard; None where a task has to write it.
    tasks: dict[int, ShardTask]
    rows: dict[int, Ints]  # The source's rows in each task.


class FieldBuildPlan:
    def __init__(
        self,
        rowset: IndexedSource,
        producer: SampleEncoder,
        method: str,
        format: Format,
        work: Path,
        published: list[ShardGroup],
        staged: dict[Path, ShardGroup],
        recorder: Recorder,
    ) -> None:
        self.rowset, self.producer, self.method, self.format = rowset, producer, method, format
        self.staged, self.published, self._recorder = staged, published, recorder
        self.reuse = published + [piece for piece in staged.values() if piece.parts]
        self.faults: dict[str, str] = {}
        self._sound: set[int] = set()
        self.inventory = None
        if rowset.are_files:
            memo = digest(producer.name, type(rowset.load).__name__)[:16]
            self.inventory = FileHashCache(rowset, work / f"files-{memo}")
            seen = [(piece.seen_signatures, piece.seen_keys) for piece in self.staged.values()]
            self.inventory.learn(*(np.frombuffer(b"".join(each[side] for each in seen), KEY) for side in (0, 1)))
            self.keys: Keys = self.inventory.keys
        else:
            numbers = np.arange(1, len(rowset.items) + 1, dtype="<u8")
            self.keys = np.column_stack([numbers, np.zeros_like(numbers)]).view(KEY).ravel()
        self.shard_rows = 0
        self.rotten: set[str] = set()  # The shards that failed their checksum.
        self.probe = Probe([], [], 0.0)

    def identify(self) -> None:
        if self.inventory:
            self.inventory.identify(np.concatenate([self.stocked, self._faulty]))

    def retry_faults(self) -> bool:
        """Load the skipped rows again, and forget the faults of those that load now. True if there are any."""
        before = len(self.faults)
        for row in np.flatnonzero(self.is_faulty).tolist():
            key, _ = self.fault_of(row)
            if (made := self._remake(row)) and made.fault is None:
                self.faults.pop(key, None)
        return len(self.faults) < before

    def spot_check(self, pieces: list[ShardGroup], ignore_info: bool) -> str | None:
        """Make a few rows of these pieces again. Returns the name of one that comes out otherwise, if there is one."""
        ends = np.cumsum([0] + [len(piece.rotated) for piece in pieces])
        found = find(self.keys, np.frombuffer(b"".join(piece.keys for piece in pieces), KEY))
        for row in spot_check.choose(np.flatnonzero(found >= 0)):
            owner = int(np.searchsorted(ends, found[row], side="right")) - 1
            piece = pieces[owner]
            made, layout = self._remake(row), self.producer.layout
            self.producer.layout = None
            if made is None or (made.fault and not self.inventory):
                continue
            if made.fault or layout is None or layout != piece.layout:
                return name_of(self.rowset.items[row])
            try:
                stored = Donor(piece).row(int(found[row] - ends[owner]))
            except (OSError, ValueError):  # A staged shard that a power cut emptied. Scheduling drops it.
                continue
            sample = field_names(layout.node)
            compared = [place for place, name in enumerate(layout.leaves) if name in sample or not ignore_info]
            same = spot_check.are_same(*([each.arrays[place] for place in compared] for each in (made, stored)))
            if not same and not self._drop_unsound([piece]):  # Else the disk is at fault, and only for this piece.
                return name_of(self.rowset.items[row])
        return None

    def _remake(self, row: int) -> Row | None:
        """None where a dataset's own data is out of reach, which its `version` allows."""
        try:
            (made,) = self.producer.rows([self.rowset.items[row]], self._recorder)
        except LoadFailed:
            if self.inventory:
                raise
            return None
        return made

    def discard_published(self) -> None:
        """Give up the previous build's rows, and the staged copies of them."""
        self.published = []
        self.staged = {folder: piece for folder, piece in self.staged.items() if not piece.was_published}
        self.reuse = [piece for piece in self.staged.values() if piece.parts]

    def discard_staged(self) -> None:
        """Give up the rows of the build that did not finish."""
        self.staged, self.reuse = {}, list(self.published)

    @property
    def stocked(self) -> Keys:
        return np.frombuffer(b"".join(piece.keys for piece in self.reuse), KEY)

    @property
    def _faulty(self) -> Keys:
        return np.frombuffer(bytes.fromhex("".join(self.faults)), KEY)

    @property
    def is_faulty(self) -> np.typing.NDArray[np.bool_]:
        return find(self.keys, self._faulty) >= 0

    def fault_of(self, row: int) -> tuple[str, str | None]:
        key = self.keys[row : row + 1].tobytes().hex()
        return key, self.faults.get(key)

    def measure(self, wanted: Ints) -> None:
        """Make a few of the rows that are not in stock, to learn their size and cost, and choose the shards' size."""
        missing = wanted[find(self.keys[wanted], self.stocked) < 0]
        if len(missing):
            self.producer.enable_fusing()
        self.probe = self._probe(missing, _PROBED_ROWS)
        is_quick = len(missing) > _MANY_ROWS and self.probe.seconds < _QUICK_ROW  # Then a closer look costs nothing.
        if is_quick or (not self.reuse and len({row.arrays[0].shape for row in self.probe.rows}) > 1):
            self.probe = self._probe(missing, _PROBED_FURTHER)
        rows = min(power_of_two(SHARD_BYTES / self.row_bytes), power_of_two(len(wanted) / LEAST_SHARDS))
        self.shard_rows = max(rows, LEAST_SHARD_ROWS, 1 << math.ceil(math.log2(max(len(wanted) / MOST_SHARDS, 1))))
        if self.reuse and 1 / 4 <= self.reuse[-1].chunk_rows / self.shard_rows <= 4:
            self.shard_rows = self.reuse[-1].chunk_rows  # Unchanged shards can then be linked.

    def _probe(self, rows: Ints, count: int) -> Probe:
        places = np.unique(np.linspace(0, len(rows) - 1, min(count, len(rows)), dtype=int))
        items = [self.rowset.items[row] for row in rows[places].tolist()]
        made, seconds, started = [], [], time.perf_counter()
        for row in self.producer.rows(items, self._recorder):
            made.append(row)
            seconds.append(time.perf_counter() - started)
            started = time.perf_counter()
        good = [place for place, row in enumerate(made) if row.fault is None]
        # The first also pays for imports, and any may meet a pause.
        cost = statistics.median_low(seconds) if len(seconds) > _PROBED_ROWS else min(seconds, default=0.0)
        return Probe([made[place] for place in good], [items[place] for place in good], cost)

    @property
    def row_bytes(self) -> float:
        size = sum(part.size for piece in self.reuse for part in piece.parts)
        size += sum(array.nbytes for row in self.probe.rows for array in row.arrays)
        return max(1.0, size / max(1, sum(len(piece.rotated) for piece in self.reuse) + len(self.probe.rows)))

    def schedule(self, wanted: Ints) -> Schedule:
        size = min(self.shard_rows, len(wanted))
        chunks = [wanted[start : start + size] for start in range(0, len(wanted), size)]
        fitting = {
            p.keys: p for p in self.reuse if p.format == self.format and (p.format == "npy" or p.chunk_rows == size)
        }
        pieces = [fitting.get(self.keys[chunk].tobytes()) for chunk in chunks]
        rows = {number: chunk for number, chunk in enumerate(chunks) if pieces[number] is None}
        found = find(self.keys, self.stocked)
        ends = np.cumsum([0] + [len(piece.rotated) for piece in self.reuse])
        tasks = {number: self._task(chunk, found[chunk], ends, size) for number, chunk in rows.items()}
        # Rows that are copied get a new checksum, which must not vouch for bytes that rotted unnoticed.
        published = set(map(id, self.published))
        linked = [piece for piece in pieces if piece and id(piece) not in published]
        if self._drop_unsound(linked + [donor for task in tasks.values() for donor in task.donors]):
            return self.schedule(wanted)
        return Schedule(pieces, tasks, rows)

    def _task(self, rows: Ints, found: Ints, ends: Ints, chunk_rows: int) -> ShardTask:
        held = np.flatnonzero(found >= 0)
        owners = np.searchsorted(ends, found[held], side="right") - 1
        donors, numbers = np.unique(owners, return_inverse=True)
        copies = dict(
            zip(held.tolist(), zip(numbers.tolist(), (found[held] - ends[owners]).tolist(), strict=True), strict=True)
        )
        signatures = self.inventory.signatures[rows].tobytes() if self.inventory else b""
        items = [self.rowset.items[row] for row in rows.tolist()]
        return ShardTask(items, signatures, copies, [self.reuse[owner] for owner in donors.tolist()], chunk_rows)

    def _drop_unsound(self, pieces: Sequence[ShardGroup]) -> bool:
        def is_sound(piece: ShardGroup) -> bool:
            return all(checksum_holds(part.path, part.offset, part.size, part.checksum) for part in piece.parts)

        unchecked = {id(piece): piece for piece in pieces if id(piece) not in self._sound}
        with ThreadPoolExecutor(cores()) as threads:
            verdicts = dict(zip(unchecked, threads.map(is_sound, unchecked.values()), strict=True))
        self._sound |= {each for each, sound in verdicts.items() if sound}
        self.rotten |= {part.path for each, piece in unchecked.items() if not verdicts[each] for part in piece.parts}
        self.reuse = [piece for piece in self.reuse if verdicts.get(id(piece), True)]
        return not all(verdicts.values())

    def add(self, rows: Ints, piece: ShardGroup) -> None:
        """Take in a piece that a task wrote for these rows."""
        self.keys[rows] = np.frombuffer(piece.seen_keys, KEY)
        self.faults |= piece.faults
        if piece.parts:
            self.reuse.append(piece)
            self.staged[Path(piece.parts[0].path).parent] = piece
            self._sound.add(id(piece))
