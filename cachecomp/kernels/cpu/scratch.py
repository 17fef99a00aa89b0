"""Working memory that each thread keeps between calls, since fresh memory costs page faults."""

import threading

import numpy as np
from numpy.typing import NDArray

_per_thread = threading.local()


def thread_scratch(purpose: str, size: int) -> NDArray[np.uint8]:
    """Return at least `size` bytes, which are valid until this thread asks for the same purpose again."""
    memory: NDArray[np.uint8] | None = getattr(_per_thread, purpose, None)
    if memory is None or len(memory) < size:
        memory = np.empty(size + size // 4, np.uint8)
        setattr(_per_thread, purpose, memory)
    return memory
