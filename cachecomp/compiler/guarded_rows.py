"""Makes a partition's rows under an RngGuard, and finds the row on which the user's code is random."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cachecomp.compiler.recorder import Recorder
from cachecomp.compiler.rows import Row, name_of
from cachecomp.sources.source import RowReader
from cachecomp.steps.fingerprint import fingerprint
from cachecomp.steps.randomness.guard import RANK_VARIABLES, Finding, IsRandom, RngGuard, StoredCode, Unlocated, differs
from cachecomp.steps.randomness.observation import observed

RUN_AGAIN_EVERY = 64  # Rows. That may catch what no hook sees, such as the generator of a compiled library.


@dataclass(frozen=True)
class GuardedRows:
    """One way of making rows, with what it takes to check them."""

    guard: RngGuard
    make: Callable[[Sequence[Any]], Iterator[Row]]
    remake: Callable[[Any, bool], Row]  # One item's. The flag says that what the code reads is made up.
    content: Callable[[Row], Any]  # Equal for two that are the same.
    remedy: Callable[[Sequence[Any]], str]  # For randomness on one of these items.
    run_again_every: int = RUN_AGAIN_EVERY  # Of the rows that `make` yields. It may write those between them itself.

    def of(self, items: Sequence[Any]) -> Iterator[Row]:
        """Yield what is made of each item, and raise IsRandom if the code that makes it is not deterministic."""
        if not items:
            return
        guard, made, item = self.guard, self.make(items), None

        def each_again() -> Iterator[Callable[[bool], Any]]:
            nonlocal item
            for item in items:
                yield functools.partial(self._again, item)

        try:
            with guard.watching():
                for number in itertools.count():
                    seen = guard.seen
                    token = observed.set(seen)  # As `guard.call` does, which would add to the time of a small row.
                    try:
                        row = next(made, None)
                    finally:
                        observed.reset(token)
                    if row is None:
                        break
                    item = row.item
                    if seen.sites:
                        guard.review(functools.partial(self.content, row), functools.partial(self._again, item))
                    elif number % self.run_again_every == 0 or guard.is_checking_counts:
                        self._run_again(item, row)
                    yield row
                # Reading the generators' states after each row would cost far more than a small row does.
                if guard.drew_from_globals() or guard.moved_held():
                    guard.find_draws(each_again())
        except Finding as finding:
            raise self._refusal(finding, items if isinstance(finding, Unlocated) else [item]) from None

    def _run_again(self, item: Any, row: Row) -> None:
        content, again = self.content(row), functools.partial(self._again, item)
        if content is None:  # A bad sample.
            return
        if self.guard.is_new_path(()):
            self.guard.check(content, again)
        elif self.guard.call(functools.partial(again, False)) != content:
            self.guard.check(content, again)  # It may be able to say why.
            raise differs()

    def _again(self, item: Any, is_made_up: bool) -> Any:
        return self.content(self.remake(item, is_made_up))

    def _refusal(self, finding: Finding, items: Sequence[Any]) -> IsRandom:
        where = name_of(items[0])
        if len(items) > 1:
            where = f"some sample from {where} to {name_of(items[-1])}"
        return finding.refusal(where, self.remedy(items))


def is_random(reader: RowReader, items: Sequence[Any], shares_process: bool) -> bool:
    """Tell whether a reader is random on some items by itself, without the steps that follow it."""

    def make(items: Sequence[Any]) -> Iterator[Row]:
        for item, loaded in zip(items, reader.read(items), strict=True):
            yield Row(loaded.key, item, loaded.value)

    def remake(item: Any, is_made_up: bool) -> Row:
        return next(make([item]))

    guard = RngGuard(StoredCode(reader.entry_points, reader.own_code), shares_process)
    loading = GuardedRows(guard, make, remake, lambda row: fingerprint(row.value), lambda items: "")
    try:
        for _ in loading.of(items):
            pass
    except IsRandom:
        return True
    return False


def recorder_for_made_up_run(recorder: Recorder) -> Recorder:
    """Return a recorder to throw away, since no row rests on what such a run reads. It lets the rank be made up."""
    return Recorder({name: value for name, value in recorder.variables.items() if name not in RANK_VARIABLES})
