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


class _Cache(FunctionCache):  # type: ignore[misc]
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
    """Compile on first call. Serial on purpose: numba's own threads do not survive a fork."""
    return _kept(function, nogil=True)


def no_alloc_kernel(function: Function) -> Function:
    """A kernel that makes no arrays, and so is spared the atomic counting of references to them."""
    return _kept(function, nogil=True, _nrt=False)


def gil_kernel(function: Function) -> Function:
    """A kernel that keeps the GIL, because winning it back could take far longer than the work."""
    return _kept(function)


def helper(function: Function) -> Function:
    """A function that only kernels call; it is compiled into them."""
    return cast(Function, _compiled(function, nogil=True, forceinline=True))


def subroutine(function: Function) -> Function:
    """A function that only lean kernels call, and that is too long to repeat at each call."""
    return cast(Function, _compiled(function, no_cpython_wrapper=True, _nrt=False))


def _compiled(function: Callable[..., Any], **options: bool) -> Any:
    compiled = numba.njit(error_model="numpy", no_cfunc_wrapper=True, **options)(function)
    # numba would compile the function anew for each constant that another one passes to it.
    resolve = compiled.get_call_template
    compiled.get_call_template = lambda types, named: resolve(tuple(map(numba.types.unliteral, types)), named)
    return compiled


def _kept(function: Function, **options: bool) -> Function:
    compiled = _compiled(function, **options)
    users_folder = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = os.path.join(users_folder or local_folder() / "kernels", _stamp(function.__module__))
    try:
        with contextlib.suppress(RuntimeError):  # Nowhere is writable: compile in every process.
            compiled._cache = _Cache(function)
    finally:
        numba.config.CACHE_DIR = users_folder
    return cast(Function, compiled)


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
