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


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Start loading the line at an address into the second-level cache. The address need not be valid."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word, pointer = ir.IntType(32), builder.inttoptr(arguments[0], cgutils.voidptr_t)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, word(0), word(2), word(1))

    return types.void(types.uintp), generate
