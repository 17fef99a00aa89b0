"""Watches an iterable dataset for randomness, which can be run again only from its start."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from cachecomp.steps.fingerprint import fingerprint
from cachecomp.steps.randomness.guard import Finding, RngGuard, StoredCode, certain_finding, check_code, differs, draws
from cachecomp.steps.randomness.remedies import FOR_ITERABLE

Result = TypeVar("Result")
_MOST_KEPT = 256  # Generators without a seed that are yet to be drawn from. Code may make one for each sample.


class StreamGuard:
    """Watches one pass over an iterable, and then runs as much of it again as has seeded or read something."""

    def __init__(self, entry_points: Sequence[Any], held: Sequence[Any]) -> None:
        check_code(entry_points, FOR_ITERABLE)
        self._code = StoredCode(entry_points, held)
        self._guard = RngGuard(self._code, is_stream=True)
        self._sites: set[Any] = set()
        self._unseeded: list[Any] = []
        self._has_moved_held = False
        self._taken = 0
        self._to_repeat = 1  # Samples from the start.

    def start(self, dataset: Iterable[Any]) -> Iterator[Any]:
        """Return the dataset's iterator. It is made as the first sample is taken, since that may shuffle."""
        yield from dataset

    def take(self, read: Callable[[], list[Result]]) -> list[Result]:
        """Call a function that reads the next samples."""
        guard = self._guard
        with guard.watching():  # What was drawn since the last call is not the dataset's doing.
            guard.seen.unseeded = self._unseeded
            samples = guard.call(read)
            self._taken += len(samples)
            if finding := certain_finding(guard.seen):
                raise self._refusal(finding)
            # The stream goes on from whatever the training loop has drawn since, even if it has seeded the generator.
            if guard.drew_from_globals() or guard.seen.seeded:
                raise self._refusal(draws("a global generator"))
            if not guard.seen.sites <= self._sites or (guard.moved_held() and not self._has_moved_held):
                self._to_repeat = self._taken + (not samples)
                self._has_moved_held = self._has_moved_held or guard.moved_held()
                self._sites |= guard.seen.sites
                guard.look_again()
            del self._unseeded[:-_MOST_KEPT]
        return samples

    def finish(self, restart: Callable[[], Iterator[Any]] | None, first: Any) -> None:
        """Check the pass against new ones.

        `restart` begins one, and gives something to compare for each sample. It is None if there can be no second pass.
        `first` is that for the first sample of the pass that was watched.
        """
        if restart is None:
            if self._has_moved_held:
                raise self._refusal(draws("a generator that it holds"))
            return

        def again(count: int, is_made_up: bool) -> list[str]:
            return [fingerprint(sample) for sample in itertools.islice(restart(), count)]

        guard, repeat = self._guard, functools.partial(again, self._to_repeat)
        self._taken = self._to_repeat
        try:
            with guard.watching():
                content = guard.call(functools.partial(repeat, False))
                guard.check(content, repeat)
            if content and content[0] != fingerprint(first):
                raise differs()
        except Finding as finding:
            raise self._refusal(finding) from None

    def _refusal(self, finding: Finding) -> Exception:
        where = "its first sample" if self._taken <= 1 else f"its first {self._taken} samples"
        return finding.refusal(where, FOR_ITERABLE)
