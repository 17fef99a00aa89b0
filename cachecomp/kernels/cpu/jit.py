"""How CPU kernels are compiled, kept between runs, and given raw memory."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import numba
import xxhash
from numba.extending import intrinsic

from cachecomp.machine import local_folder

Function = TypeVar("Function", bound=Callable[..., Any])
_PACKAGE = "cachecomp.kernels"


def kernel(function: Function) -> Function:
    """Compile on first call. Serial on purpose: numba's own threads do not survive a fork."""
    return _kept(function, nogil=True)


def brief_kernel(function: Function) -> Function:
    """A kernel that keeps the GIL, because winning it back could take far longer than the work."""
    return _kept(function, nogil=False)


def _kept(function: Function, nogil: bool) -> Function:
    compiled = numba.njit(nogil=nogil, error_model="numpy", no_cfunc_wrapper=True)(function)
    users_folder = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = os.path.join(users_folder or local_folder() / "kernels", _stamp(function.__module__))
    try:
        with contextlib.suppress(RuntimeError):  # Nowhere is writable: compile in every process.
            compiled.enable_caching()
    finally:
        numba.config.CACHE_DIR = users_folder
    return cast(Function, compiled)


def helper(function: Function) -> Function:
    """A function that only kernels call; it is compiled into them."""
    return cast(Function, numba.njit(nogil=True, error_model="numpy", forceinline=True)(function))


def subroutine(function: Function) -> Function:
    """A function that only kernels call, and that is too long to repeat at each call."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(**options)(function))


@functools.cache
def _stamp(name: str) -> str:
    """A digest of a module and the kernel modules that it uses: numba alone overlooks changes in those."""
    module = sys.modules[name]
    used = {v.__name__ if isinstance(v, ModuleType) else getattr(v, "__module__", None) for v in vars(module).values()}
    stamps = [_stamp(other) for other in sorted(filter(None, used)) if other.startswith(_PACKAGE) and other != name]
    return xxhash.xxh3_64_hexdigest(Path(str(module.__file__)).read_bytes() + "".join(stamps).encode())


def _pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(address), generate


# In a kernel, `numba.carray(pointer(address), shape, dtype)` is the array at an address.
pointer = intrinsic(_pointer)
