"""Identifies a dataset, or any other object, by its code and attributes, without reading a sample."""

import dataclasses
import os
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from cachecomp.sources.identity import bulk, own_state
from cachecomp.sources.identity.accesses import Accesses, accesses_of
from cachecomp.sources.identity.readers import SERVICE_CLIENTS, may_read_unseen
from cachecomp.sources.identity.walk import MANY_HOLDERS, Glance, GraphWalk
from cachecomp.sources.identity.walk import Part as Part
from cachecomp.steps.reach import Reach, trace

_PROCESS = uuid.uuid4().hex


@dataclass(frozen=True)
class ObjectGraph:
    """What an object and all that it reaches tell of the samples that it gives."""

    reach: Reach
    files: frozenset[str]  # Those that it holds open.
    lazy_files: frozenset[str]  # Those among them that `reach` leaves out, since reading may have opened them.
    # Whether it may read files unseen, or has read some already. The files and folders that it names then count.
    reads_unseen: bool
    service: str | None  # A library through which it may call a service unseen.
    # Set if it still holds what it read for an earlier build, whatever the files say now. No other object has the same.
    memo_id: str
    _texts: Sequence[Any] = field(repr=False)
    _root: Any = field(repr=False)
    _may_have_memos: bool

    def texts(self) -> Iterator[str]:
        """Its strings and paths, any of which may name a file or a folder."""
        return bulk.texts_in(self._texts)

    def note_read(self) -> None:
        """Call this when a build has read its last sample. What else is written to a memo then counts as data."""
        if not self._may_have_memos:
            return
        trace(self._root, glance := Glance())
        for holder, values in glance.holders[:MANY_HOLDERS]:
            own_state.note_left(holder, values, _digest_of)


def _digest_of(memo: Any) -> str:
    return trace(memo, GraphWalk((), None, {})).digest


def note_unread(root: Any) -> None:
    """Call this before reading samples ahead of `graph_of`, which can then tell what that reading has left behind."""
    trace(root, glance := Glance())
    for holder, values in glance.holders[:MANY_HOLDERS]:
        own_state.note_unread(holder, values, _digest_of)


def graph_of(root: Any, masked: Sequence[Any] = ()) -> ObjectGraph:
    """Walk all that `root` reaches, but for the `masked` objects."""
    hashed: dict[int, tuple[Any, bytes]] = {}
    walk = first = GraphWalk(masked, None, hashed)
    reach = trace(root, walk)
    # Only now is it known which attributes reading changes, and those must be left out.
    state = own_state.OwnState(first.reading, first.others)
    if any(state.concerns(holder, values) for holder, values in first.holders):
        walk = GraphWalk(masked, state, hashed)
        reach = trace(root, walk)
    earlier = [(holder, name) for holder, name in walk.memos if own_state.was_filled_before(holder, name)]
    if earlier and any(own_state.has_changed(holder, walk.digests[id(holder)]) for holder, _ in walk.holders):
        for holder, name in earlier:  # It was filled under other settings.
            own_state.distrust(holder, name)
        walk = GraphWalk(masked, state, hashed)
        reach = trace(root, walk)

    memos = [holder for holder, name in walk.memos if own_state.was_filled_before(holder, name)]
    # A file that has been replaced is still read through the handles that were open on it.
    keepers = memos or [holder for holder, _ in walk.holders[:1] if walk.files]
    memo_id = f"{_PROCESS} {os.getpid()} {id(keepers[0])}" if keepers and own_state.was_built(keepers[0]) else ""
    for holder, values in walk.holders[:MANY_HOLDERS]:
        own_state.note_built(holder, values, walk.digests[id(holder)])

    reading = Accesses()
    for code in walk.reading:
        reading.update(accesses_of(code))
    packages = reach.packages | first.packages | (walk.own.imported & {"ctypes", "dbm", "shelve"})
    reads_unseen = may_read_unseen(packages, walk.own.named | (reading.named - {"jit"}), walk.own.imported)
    return ObjectGraph(
        reach=dataclasses.replace(reach, packages=packages),
        files=frozenset(first.files),
        lazy_files=frozenset(walk.lazy_files),
        reads_unseen=reads_unseen or walk.reads_unseen or bool(memos),
        service=min(SERVICE_CLIENTS & packages, default=None),
        memo_id=memo_id,
        _texts=[first.texts, reading.strings, *first.containers],
        _root=root,
        _may_have_memos=state.is_kept or walk is not first,
    )
