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
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from cachecomp.machine import local_folder

Function = TypeVar("Function", bound=Callable[..., Any])
_PACKAGE = "cachecomp.kernels"


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """numba's cache on disk, made quicker to load, and safe to share between processes."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        # numba would first load its whole compiler, and SciPy. Compiled code needs only the runtime.
        rtsys.initialize(context)
        with contextlib.suppress(OSError):
            found = self._load_overload(signature, context)
            # Processes that save at the same moment can leave an index that names another signature's code.
            if found is not None and found.signature.args == tuple(signature):
                return found
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # A full disk costs only the time to compile again.
            super().save_overload(signature, compiled)


def kernel(function: Function) -> Function:
    """Compile a function on its first call, to run without the GIL.

    Kernels are serial on purpose: numba's own threads do not survive a fork.
    """
    return _cached_on_disk(function, nogil=True)


def no_alloc_kernel(function: Function) -> Function:
    """Compile a kernel that makes no arrays, and so is spared the atomic counting of references to them."""
    return _cached_on_disk(function, nogil=True, _nrt=False)


def gil_kernel(function: Function) -> Function:
    """Compile a short kernel that keeps the GIL, because winning it back could take far longer than the work."""
    return _cached_on_disk(function)


def helper(function: Function) -> Function:
    """Compile a function that only kernels call. It is inlined into them."""
    return cast(Function, _compiled(function, nogil=True, forceinline=True))


def subroutine(function: Function) -> Function:
    """Compile a function that only a `no_alloc_kernel` calls, and that is too long to inline."""
    return cast(Function, _compiled(function, no_cpython_wrapper=True, _nrt=False))


def _compiled(function: Callable[..., Any], **options: bool) -> Any:
    compiled = numba.njit(error_model="numpy", no_cfunc_wrapper=True, **options)(function)
    # numba would compile the function anew for each constant that another one passes to it.
    resolve = compiled.get_call_template
    compiled.get_call_template = lambda types, named: resolve(tuple(map(numba.types.unliteral, types)), named)
    return compiled


def _cached_on_disk(function: Function, **options: bool) -> Function:
    """Compile a function, and keep its machine code in a folder that is named after the source."""
    compiled = _compiled(function, **options)
    users_folder = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = os.path.join(
        users_folder or local_folder() / "kernels", _source_digest(function.__module__)
    )
    try:
        with contextlib.suppress(RuntimeError):  # Nowhere is writable: compile in every process.
            compiled._cache = _KernelCache(function)
    finally:
        numba.config.CACHE_DIR = users_folder
    return cast(Function, compiled)


@functools.cache
def _source_digest(name: str) -> str:
    """Hash a module and the kernel modules that it uses. numba alone overlooks changes in those."""
    module = sys.modules[name]
    used = set()
    for value in vars(module).values():
        used.add(value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None))
    digests = [
        _source_digest(other) for other in sorted(filter(None, used)) if other.startswith(_PACKAGE) and other != name
    ]
    return xxhash.xxh3_64_hexdigest(Path(str(module.__file__)).read_bytes() + "".join(digests).encode())


def _pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(address), generate


# In a kernel, `numba.carray(pointer(address), shape, dtype)` is the array at an address.
pointer = intrinsic(_pointer)
