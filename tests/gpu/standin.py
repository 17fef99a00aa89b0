"""A GPU made of host memory and Triton's interpreter, as unforgiving as CUDA is allowed to be.

Streams run as late as they may, freed memory is overwritten as early as torch's allocator may reuse it, pinned maps
are seen at other addresses than the host's, and a kernel that touches anything but the device's memory fails.
"""

import collections
import contextlib
import ctypes
import functools
import importlib.util
import math
import mmap
import os
import threading
import weakref
from unittest import mock

import numpy as np
import torch

from cachecomp.kernels.cuda.driver import DriverError
from cachecomp.kernels.cuda.runtime import Cuda

RUBBISH = 0xA5


@functools.cache
def interpreted():
    """A second copy of the kernels' module, so that the first can still be compiled."""
    spec = importlib.util.find_spec("cachecomp.kernels.cuda.programs")
    module = importlib.util.module_from_spec(spec)
    importlib.import_module("triton.language")
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        spec.loader.exec_module(module)
    for name, helper in list(vars(module).items()):
        if name.startswith("_") and hasattr(helper, "rewrite"):  # Or each call would set the interpreter up again.
            setattr(module, name, helper.rewrite())
    return module


def is_mapped(address):
    with open("/proc/self/maps") as maps:
        return any(int(line.split("-")[0], 16) == address and "generations" in line for line in maps)


class Stream:
    def __init__(self, prompt):
        self.prompt, self.queue, self.queued, self.busy = prompt, collections.deque(), 0, False

    def add(self, work):
        self.queue.append(work)
        self.queued += 1
        if self.prompt:
            self.run(self.queued)

    def run(self, until):
        if not self.busy:  # The garbage collector may come by in the middle of a kernel.
            self.busy = True
            try:
                while self.queued - len(self.queue) < until:
                    self.queue.popleft()()
            finally:
                self.busy = False


class Mark:
    def __init__(self, stream):
        self.synchronize = functools.partial(stream.run, stream.queued)


class StandIn(Cuda):
    def __init__(self):
        self.index, self.device, self.generator = 0, torch.device("cpu"), torch.Generator()
        self.side, self.current = Stream(prompt=False), Stream(prompt=True)
        self.total = self.free = 80 << 30
        self.registrations_left = math.inf
        self.registered, self.faults, self.uploads, self.launches = {}, [], [], []
        self._blocks, self._users, self._freed = {}, {}, collections.deque()
        self._owner = os.getpid(), threading.get_ident()

    def _check(self, side_stream=None):
        assert os.getpid() == self._owner[0], "CUDA was used in a forked child"
        if side_stream is not None:
            assert threading.get_ident() == self._owner[1], "work was queued by a prefetch thread"
            assert side_stream == (self.current is self.side), "the wrong stream is current"
            self._reuse()

    def _block(self, size):
        memory = np.full(size + 2 * mmap.PAGESIZE, RUBBISH, np.uint8)
        block = memory[-memory.ctypes.data % mmap.PAGESIZE :][:size]
        self._blocks[block.ctypes.data] = block
        return block

    def _reuse(self):
        """A freed block goes back to the side stream, once the streams that it was handed to have come this far."""
        for _ in range(len(self._freed)):
            block, waits = entry = self._freed.popleft()
            if all(stream.queued - len(stream.queue) >= until for stream, until in waits):
                self.side.add(functools.partial(block.fill, RUBBISH))
            else:
                self._freed.append(entry)

    def _on_free(self, block):
        self.free += block.size
        self._freed.append((block, [(stream, stream.queued) for stream in self._users.pop(block.ctypes.data)]))

    def borrowed(self, tensor):
        """The same memory, without keeping it allocated, as a queued kernel has it."""
        block = self._blocks[tensor.untyped_storage().data_ptr()] if tensor.numel() else None
        if block is None:
            return tensor.clone()
        flat = torch.from_numpy(block).view(tensor.dtype)
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def pinned(self, shape, dtype):
        self._check()
        return torch.empty(shape, dtype=dtype)

    def memory(self):
        return self.free, self.total

    def register(self, address, size):
        self._check()
        assert address % mmap.PAGESIZE == size % mmap.PAGESIZE == 0 < size and address not in self.registered
        self.registrations_left -= 1
        if self.registrations_left < 0:
            raise DriverError("the driver refused to pin the cache")
        self.registered[address] = block = self._block(size)
        ctypes.memmove(block.ctypes.data, address, size)
        return block.ctypes.data

    def unregister(self, address):
        self.faults += ["unregistered after it was unmapped"] * (not is_mapped(address))
        self.faults += ["unregistered while kernels were queued"] * bool(self.side.queue and not self.side.busy)
        del self._blocks[self.registered.pop(address).ctypes.data]

    def drain(self):
        self._check()
        self.side.run(self.side.queued)

    @contextlib.contextmanager
    def on(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def side_stream(self):
        return self.on(self.side)

    def consumer(self):
        return id(self.current)

    def hand_over(self, done, tensors):
        self._check(side_stream=False)
        self.current.add(done.synchronize)
        for tensor in tensors:
            if tensor.numel():
                self._users[tensor.untyped_storage().data_ptr()].add(self.current)
        return Mark(self.current)

    def record_event(self):
        return Mark(self.side)

    def holds(self, tensor):
        return tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() in self._blocks

    def empty(self, shape, dtype):
        self._check(side_stream=True)
        if (size := math.prod(shape) * dtype.itemsize) > self.free:
            raise torch.OutOfMemoryError("CUDA out of memory")
        block = self._block(size or 16)
        self.free -= block.size
        self._users[block.ctypes.data] = set()
        weakref.finalize(lent := block[:], self._on_free, block).atexit = False
        return torch.from_numpy(lent).view(dtype)[: math.prod(shape)].view(shape).detach()

    def copy(self, target, pinned):
        self._check(side_stream=True)
        if self.holds(pinned):
            pinned = self.borrowed(pinned)
        else:
            self.uploads.append((pinned.dtype, pinned.nbytes))
        self.side.add(functools.partial(self.borrowed(target).copy_, pinned))

    def upload(self, tensor):
        strides = torch.empty_like(tensor, device="meta").stride()
        target = self.empty((tensor.numel(),), tensor.dtype).as_strided(tensor.shape, strides).detach()
        self.copy(target, tensor)
        return target

    def launch(self, call, count, *arguments):
        self._check(side_stream=True)
        self.launches.append(call.name)
        assert all(each.is_contiguous() for each in arguments if torch.is_tensor(each))
        arguments = [self.borrowed(each) if torch.is_tensor(each) else each for each in arguments]
        self._programs  # noqa: B018 (a missing Triton shows at the launch)
        self.side.add(functools.partial(self._interpret, call, count, arguments))

    @property
    def _programs(self):
        return interpreted()

    def _interpret(self, call, count, arguments):
        from triton.runtime.interpreter import interpreter_builder as builder

        starts, sizes = np.array(sorted((start, block.size) for start, block in list(self._blocks.items()))).T

        def watched(access, mask_at):
            def checked(pointers, *rest, **options):
                at = pointers.data[rest[mask_at].data.astype(bool)].astype(np.int64)
                block = np.searchsorted(starts, at, side="right") - 1
                assert ((at >= starts[block]) & (at < starts[block] + sizes[block])).all(), "illegal memory access"
                return access(pointers, *rest, **options)

            return checked

        load, store = watched(builder.create_masked_load, 0), watched(builder.create_masked_store, 1)
        with mock.patch.multiple(builder, create_masked_load=load, create_masked_store=store):
            Cuda.launch(self, call, count, *arguments)
