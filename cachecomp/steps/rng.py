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
    """Hash several integers into one well-spread 64-bit seed."""
    state = 0
    for number in numbers:
        state = (state + number + 0x9E3779B97F4A7C15) & _MASK
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
        state ^= state >> 31
    return state


def global_generators() -> list[Any]:
    """List the global generators of Python, numpy and, if it is imported, torch."""
    generators: list[Any] = [random, np.random]
    if torch := sys.modules.get("torch"):
        generators.append(torch.default_generator)
    return generators


def is_generator(value: Any) -> bool:
    """Tell whether a value is a random generator whose state can be saved."""
    import torch

    kinds = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def global_instances() -> list[Any]:
    """List the objects behind the global generators, which code may hold as it holds any other."""
    import torch

    python, numpy = random.random.__self__, np.random.random.__self__  # type: ignore[attr-defined]
    return [python, numpy, np.random.mtrand.get_bit_generator(), torch.default_generator]


def has_state(value: Any) -> bool:
    """Tell whether a value is a generator, or one of the parts that numpy makes its generators from."""
    kinds = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence)
    if issubclass(type(value), kinds):
        return not isinstance(value, random.SystemRandom)
    return type(value) is type(sys.modules["torch"].default_generator)


def get_state(generator: Any) -> Any:
    """Return a generator's state as plain data, which can be compared and which `torch.load` accepts."""
    if isinstance(generator, np.random.BitGenerator | np.random.SeedSequence):
        return _listed(generator.state)
    if isinstance(generator, np.random.Generator):
        return _listed(generator.bit_generator.state)
    if generator is np.random and type(bits := np.random.get_bit_generator()) is np.random.MT19937:
        return _numpy_state(bits)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _listed(generator.get_state(legacy=False))
    if hasattr(generator, "getstate"):  # Python's.
        return generator.getstate()
    return generator.get_state().numpy().tobytes()


def _numpy_state(bits: np.random.MT19937) -> dict[str, Any]:
    """Read numpy's global state from memory, in a third of the time of `np.random.get_state`.

    A loader saves this state around every call of the user's `collate_fn`. On batches of 32 table rows, numpy's own
    function makes an epoch a fifth longer.
    """
    address, size = bits.ctypes.state_address, 625 * 4  # The key, then the position.
    raw = ctypes.string_at(address, size)
    # numpy makes normal numbers in pairs, and keeps the second elsewhere. If it has one, this leaves the key as it was.
    gauss = np.random.standard_normal()
    has_gauss = ctypes.string_at(address, size) == raw
    key = np.frombuffer(raw, np.uint32).tolist()
    position = key.pop()
    state: dict[str, Any] = {
        "bit_generator": "MT19937",
        "state": {"key": key, "pos": position},
        "has_gauss": int(has_gauss),
        "gauss": gauss * has_gauss,
    }
    np.random.set_state(state)  # Undo the draw.
    return state


def set_state(generator: Any, state: Any) -> None:
    """Put a generator back in a state that `get_state` returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, np.random.SeedSequence):
        type(generator).__init__(generator, **state)  # Its count of children is read-only.
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(state, bytes):
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    else:
        generator.set_state(state)


def _listed(state: Any) -> Any:
    """Replace the arrays in a generator's state with lists."""
    if isinstance(state, dict):
        return {key: _listed(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


@contextlib.contextmanager
def kept(others: Sequence[Any] = ()) -> Iterator[None]:
    """Restore the global generators, and these others, when the block ends, whatever was drawn inside it."""
    states = [(generator, get_state(generator)) for generator in (*global_generators(), *others)]
    try:
        yield
    finally:
        for generator, state in states:
            set_state(generator, state)


def seed_globals(seed: int, others: Sequence[Any] = ()) -> None:
    """Seed the global generators, and these others, each with a stream of its own."""
    for number, generator in enumerate(others):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(mix(seed, number)).state
        else:
            getattr(generator, "manual_seed", generator.seed)(mix(seed, number) >> 32)
    random.seed(seed)
    np.random.seed(seed >> 32)
    sys.modules["torch"].default_generator.manual_seed(seed)
