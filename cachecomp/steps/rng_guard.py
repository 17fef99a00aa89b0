"""Making sure that code whose result is stored draws no random numbers."""

from collections.abc import Sequence
from typing import Any

from cachecomp.errors import CacheError
from cachecomp.steps import rng

_WAY_OUT = (
    "Storing that would freeze it for all epochs. Take random steps out of cached(), and move random parts of a "
    "dataset to build(..., transform=...), where they stay live."
)


class RngGuard:
    def __init__(self, code: Sequence[Any]) -> None:
        from cachecomp.steps.fingerprint import held_generators

        self._generators = held_generators(code) + rng.global_generators()
        self._states = self._read()

    def _read(self) -> list[Any]:
        return [rng.get_state(generator) for generator in self._generators]

    def saw_a_draw(self) -> bool:
        """Since it was last asked."""
        before, self._states = self._states, self._read()
        return before != self._states


class IsRandom(CacheError):
    pass


def drew(where: str) -> CacheError:
    return IsRandom(f"The code to be cached draws random numbers on {where}. {_WAY_OUT}")


def differs(where: str) -> CacheError:
    return CacheError(
        f"The code to be cached is not deterministic: run again on {where}, it gave another result. {_WAY_OUT}"
    )
