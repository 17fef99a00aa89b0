"""All that the loader asks of CUDA. Without a GPU, the tests put a stand-in in the place of `Cuda`."""

import contextlib
import functools
import importlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cachecomp.kernels.cuda import driver
from cachecomp.kernels.cuda.jobs import Call, copy_jobs


class Cuda:
    """One GPU, and the side stream on which all loaders work for it.

    torch's allocators keep buffers safe. They reuse pinned memory only after the copies from it, and device memory
    only on the stream that it was made on, and after the work of any stream that it was handed over to.
    """

    def __init__(self, index: int) -> None:
        torch.cuda.init()
        self.index, self.device = index, torch.device("cuda", index)
        self._side = torch.cuda.Stream(self.device)
        self.generator = torch.cuda.default_generators[index]

    # For any thread.

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Allocate a tensor in pinned host memory."""
        with torch.cuda.device(self.index):
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def pin(self, array: NDArray[Any]) -> torch.Tensor:
        """Copy an array into pinned host memory."""
        tensor = self.pinned(array.shape, getattr(torch, array.dtype.name))
        tensor.numpy()[...] = array
        return tensor

    def memory(self) -> tuple[int, int]:
        """Return the GPU's free bytes, and the most that this process may have."""
        free, total = torch.cuda.mem_get_info(self.index)
        with contextlib.suppress(RuntimeError):  # An allocator that was plugged in may not tell.
            total = int(total * min(1.0, torch.cuda.get_per_process_memory_fraction(self.index)))
        return free, total

    def register(self, address: int, size: int) -> int:
        """Pin mapped pages, and return the address at which the GPU sees them."""
        return driver.register(self.index, address, size)

    def unregister(self, address: int) -> None:
        """Unpin the pages that `register` pinned."""
        driver.unregister(self.index, address)

    def drain(self) -> None:
        """Wait until the side stream has finished its work."""
        self._side.synchronize()

    # For the consumer's thread.

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[None]:
        """Make the device and its side stream the current ones, within the block."""
        with torch.cuda.device(self.index):  # `torch.cuda.stream` alone would start a context on the device before.
            before = torch.cuda.current_stream(self.index)
            torch.cuda.set_stream(self._side)
            try:
                yield
            finally:
                torch.cuda.set_stream(before)

    def consumer(self) -> int:
        """Return the id of the current stream, quickly enough to be asked for every batch."""
        return torch.accelerator.current_stream(self.index).stream_id

    def record_event(self) -> Any:
        """Record an event after all the work that the side stream has been given."""
        return self._side.record_event()

    def hand_over(self, done: Any, tensors: Iterable[torch.Tensor]) -> Any:
        """Let the current stream use tensors of the side stream's, which are finished at the event `done`.

        Return an event for when it gets there, whose `synchronize` sleeps and does not spin.
        """
        stream = torch.cuda.current_stream(self.index)
        stream.wait_event(done)
        for tensor in tensors:
            tensor.record_stream(stream)
        return stream.record_event(torch.cuda.Event(blocking=True))

    def holds(self, tensor: torch.Tensor) -> bool:
        """Tell whether a tensor is on this GPU."""
        return tensor.device == self.device

    # Only within `side_stream`.

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Allocate a tensor on the GPU."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def copy(self, target: torch.Tensor, pinned: torch.Tensor) -> None:
        """Queue a copy from pinned memory to the GPU."""
        target.copy_(pinned, non_blocking=True)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Queue a tensor's transfer to the GPU, by way of pinned memory."""
        if not tensor.is_pinned():
            tensor = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)
        return tensor.to(self.device, non_blocking=True)

    def launch(self, call: Call, count: int, *arguments: Any) -> None:
        """Queue a Triton kernel for `count` samples."""
        if count:
            getattr(self._programs, call.name)[(call.grid(count),)](*arguments, **call.constants)

    @functools.cached_property
    def _programs(self) -> Any:
        programs = importlib.import_module("cachecomp.kernels.cuda.programs")
        if not isinstance(programs.copy, programs.triton.JITFunction):
            raise RuntimeError("TRITON_INTERPRET is set, and the interpreter cannot read a GPU's memory")
        return programs

    @functools.cached_property
    def no_kernels(self) -> str | None:
        """Why Triton cannot run here, or None if it can.

        It needs a C compiler, Python's headers and a recent GPU, so a small kernel is tried.
        """
        call, jobs = copy_jobs(np.zeros(1, np.int64), 16)
        with self.side_stream():
            out, base = self.empty((16,), torch.uint8), self.empty((16,), torch.uint8)
            uploaded = self.upload(self.pin(jobs))
            try:
                self.launch(call, 1, out, base, uploaded, 0, 1)
            except Exception as error:
                return f"Triton cannot run here ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
        return None


def count() -> int:
    """Count the GPUs, without starting a CUDA context."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def cuda_for(device: torch.device) -> Cuda:
    """Return the process's one `Cuda` for a device."""
    return _shared(torch.cuda.current_device() if device.index is None else device.index)


_shared = functools.cache(Cuda)
