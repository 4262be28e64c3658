"""How the numba kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# Everything that lets a loop vectorise, except the assumption that no NaN or infinity occurs.
_SAFE_FASTMATH = {"reassoc", "contract", "nsz", "arcp"}


def kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile serial code that allocates nothing: without the runtime, a row view costs no reference count."""
    options = {"fastmath": _SAFE_FASTMATH, "error_model": "numpy", "nogil": True, "_nrt": False} | options
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # Neither the package nor the home folder is writable, as in many containers.
        return numba.njit(function, **options)


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a kernel, always inlined so that the loop around it can vectorise."""
    return kernel(function, forceinline=True)


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Start loading the line at an address into the second-level cache. The address need not be valid."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word, pointer = ir.IntType(32), cgutils.voidptr_t
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], pointer), word(0), word(2), word(1)])

    return types.void(types.uintp), generate
