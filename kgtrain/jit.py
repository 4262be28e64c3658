"""How the numba kernels are compiled."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

# Everything that lets a loop vectorise, except the assumption that no NaN or infinity occurs.
_SAFE_FASTMATH = {"reassoc", "contract", "nsz", "arcp"}


@cache
def targets(feature: str) -> bool:
    """Whether numba compiles for this feature, as LLVM names it. NUMBA_CPU_NAME can turn off what the processor has."""
    features = numba.config.CPU_FEATURES
    return f"+{feature}" in (get_host_cpu_features() if features is None else features).split(",")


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


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any, flags: tuple[str, ...] = ()) -> Any:
    """Emit a call to one of LLVM's own functions, whose result has that type. `flags` are for fast maths."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, fastmath=flags)


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Start loading the line at an address into the second-level cache. The address need not be valid."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word, pointer = ir.IntType(32), builder.inttoptr(arguments[0], cgutils.voidptr_t)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, word(0), word(2), word(1))

    return types.void(types.uintp), generate
