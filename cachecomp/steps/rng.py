"""Random generators that the user's code may draw from: saving, seeding and restoring them."""

import contextlib
import ctypes
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_MASK = 2**64 - 1


def mix(*numbers: int) -> int:
    """One well-spread 64-bit seed from several."""
    state = 0
    for number in numbers:
        state = (state + number + 0x9E3779B97F4A7C15) & _MASK
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
        state ^= state >> 31
    return state


def global_generators() -> list[Any]:
    torch = sys.modules.get("torch")
    return [random, np.random, *([torch.default_generator] if torch else [])]


def is_generator(value: Any) -> bool:
    import torch

    kinds = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def get_state(generator: Any) -> Any:
    """As plain data, which can be compared and which `torch.load` accepts."""
    if isinstance(generator, np.random.Generator):
        return _listed(generator.bit_generator.state)
    if generator is np.random and type(bits := np.random.get_bit_generator()) is np.random.MT19937:
        return _numpy_state(bits)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _listed(generator.get_state(legacy=False))
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state().numpy().tobytes()


def _numpy_state(bits: np.random.MT19937) -> dict[str, Any]:
    """`np.random.get_state()` in a third of its time, which would be most of what a small batch costs."""
    address, size = bits.ctypes.state_address, 625 * 4  # The key, then the position.
    raw = ctypes.string_at(address, size)
    gauss = np.random.standard_normal()  # If one is held in reserve, it comes without a draw.
    held, words = ctypes.string_at(address, size) == raw, np.frombuffer(raw, np.uint32).tolist()
    position = words.pop()
    state: dict[str, Any] = {"bit_generator": "MT19937", "state": {"key": words, "pos": position}}
    np.random.set_state(state := state | {"has_gauss": int(held), "gauss": gauss * held})
    return state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(state, bytes):
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    else:
        generator.set_state(state)


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(each) for key, each in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


@contextlib.contextmanager
def kept(others: Sequence[Any] = ()) -> Iterator[None]:
    """Whatever is drawn inside, the global generators and the others are afterwards as they were."""
    states = [(generator, get_state(generator)) for generator in (*global_generators(), *others)]
    try:
        yield
    finally:
        for generator, state in states:
            set_state(generator, state)


def seed_globals(seed: int, others: Sequence[Any] = ()) -> None:
    for number, generator in enumerate(others):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(mix(seed, number)).state
        else:
            getattr(generator, "manual_seed", generator.seed)(mix(seed, number) >> 32)
    random.seed(seed)
    np.random.seed(seed >> 32)
    sys.modules["torch"].default_generator.manual_seed(seed)
