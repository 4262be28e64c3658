"""What the kernels ask of LLVM directly."""

from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic


@cache
def targets(feature: str) -> bool:
    """Whether numba compiles for this feature, as LLVM names it. NUMBA_CPU_NAME can turn off what the processor has."""
    features = numba.config.CPU_FEATURES
    return f"+{feature}" in (get_host_cpu_features() if features is None else features).split(",")


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any, flags: tuple[str, ...] = ()) -> Any:
    """Emit a call to one of LLVM's own functions, whose result has that type. `flags` are for fast maths."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, fastmath=flags)


def emit_prefetch(builder: Any, address: Any, *, to_write: bool = False) -> None:
    """A line that will be written goes to the first-level cache, and any other to the second."""
    word, pointer = ir.IntType(32), builder.inttoptr(address, cgutils.voidptr_t)
    hints = (1, 3, 1) if to_write else (0, 2, 1)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *map(word, hints))


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Start loading the line at an address into the cache. The address need not be valid."""
    return types.void(types.uintp), lambda _, builder, __, arguments: emit_prefetch(builder, *arguments)
