"""Makes sure that code whose result is stored draws no random numbers."""

from collections.abc import Sequence
from typing import Any

from cachecomp.errors import CacheError
from cachecomp.steps import rng

_WAY_OUT = (
    "Storing that would freeze it for all epochs. Take random steps out of cached(), and move random parts of a "
    "dataset to build(..., transform=...), where they stay live."
)


class RngGuard:
    """Watches the global random generators, and those that the user's code holds."""

    def __init__(self, held: Sequence[Any]) -> None:
        self._generators = [*held, *rng.global_generators()]
        self._states = self._read()

    def _read(self) -> list[Any]:
        return [rng.get_state(generator) for generator in self._generators]

    def saw_a_draw(self) -> bool:
        """Whether any generator has changed since this was last asked."""
        before, self._states = self._states, self._read()
        return before != self._states


class IsRandom(CacheError):
    """Code that was to be cached drew a random number."""


def drew(where: str) -> CacheError:
    """The error for code that was seen to draw."""
    return IsRandom(f"The code to be cached draws random numbers on {where}. {_WAY_OUT}")


def differs(where: str) -> CacheError:
    """The error for code that gave two results for one sample."""
    return CacheError(
        f"The code to be cached is not deterministic: run again on {where}, it gave another result. {_WAY_OUT}"
    )
