"""Pinning memory through CUDA's driver.

torch's binding of the runtime cannot ask for a device address, and a refusal there stays behind as the thread's last
error, which the model's next kernel would then raise. The driver only returns it.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

_MAPPED, _READ_ONLY = 2, 8


class DriverError(Exception):
    """The cache cannot be pinned or placed on the GPU. The message says why."""


def register(device: int, address: int, size: int) -> int:
    """Pin whole pages, and tell where the device sees them."""
    seen = c_uint64()
    with _context(device):
        _call("cuMemHostRegister_v2", c_void_p(address), c_size_t(size), _MAPPED | _READ_ONLY)
        try:
            _call("cuMemHostGetDevicePointer_v2", byref(seen), c_void_p(address), 0)
        except DriverError:
            _call("cuMemHostUnregister", c_void_p(address))
            raise
    return seen.value


def unregister(device: int, address: int) -> None:
    """Unpin the pages that `register` pinned at this address."""
    with _context(device):
        _call("cuMemHostUnregister", c_void_p(address))


@contextlib.contextmanager
def _context(device: int) -> Iterator[None]:
    """Make the CUDA context that torch uses the current one, on any thread."""
    handle, context = c_int(), c_void_p()
    _call("cuDeviceGet", byref(handle), device)
    _call("cuDevicePrimaryCtxRetain", byref(context), handle)
    try:
        _call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent_v2", byref(context))
    finally:
        _call("cuDevicePrimaryCtxRelease_v2", handle)


def _call(name: str, *arguments: Any) -> None:
    """Call a function of the driver, and raise if it fails."""
    if code := getattr(_library(), name)(*arguments):
        text = c_char_p()
        _library().cuGetErrorName(code, byref(text))
        reason = text.value.decode() if text.value else code
        raise DriverError(f"the driver refused to pin the cache ({name}: {reason})")


@functools.cache
def _library() -> Any:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise DriverError(f"pinning the cache needs NVIDIA's driver for Linux ({error})") from None
