"""A vector register's worth of floats as a numba value, for loops that the compiler cannot vectorise well by itself.

The operations are LLVM's generic ones, so they compile on any processor.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from kgtrain.kernels.processor import vector_lanes

LANES = vector_lanes()
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _LanesType(types.Type):
    pass


_lanes = _LanesType(f"float32x{LANES}")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), _VECTOR.as_pointer())


@intrinsic
def load(typing_context: Any, row: Any, column: Any) -> Any:
    """`row[column : column + LANES]` of a contiguous float32 row."""
    return _lanes(row, types.intp), lambda *code: code[1].load(_pointer(*code), align=4)


@intrinsic
def store(typing_context: Any, row: Any, column: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _pointer(context, builder, signature, arguments), align=4)

    return types.void(row, types.intp, _lanes), generate


@intrinsic
def splat(typing_context: Any, value: Any) -> Any:
    """One number in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

    return _lanes(types.float32), generate


@intrinsic
def times_sign_of_difference(typing_context: Any, values: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value, *pair = arguments
        above, below = (builder.select(builder.fcmp_ordered(test, *pair), value, _VECTOR(None)) for test in "><")
        return builder.fsub(above, below)

    return _lanes(_lanes, _lanes, _lanes), generate


@intrinsic
def over_root(typing_context: Any, values: Any, squares: Any) -> Any:
    """`values / sqrt(squares)`. It may use the processor's estimate, refined to within rounding."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind, flags = ir.FunctionType(_VECTOR, [_VECTOR]), ("afn", "arcp", "contract", "reassoc")
        root = cgutils.get_or_insert_function(builder.module, kind, f"llvm.sqrt.v{LANES}f32")
        return builder.fdiv(arguments[0], builder.call(root, [arguments[1]], fastmath=flags), flags=flags)

    return _lanes(_lanes, _lanes), generate


def _define(symbol: Callable[[Any, Any], Any], instruction: str) -> None:
    @intrinsic
    def operate(typing_context: Any, left: Any, right: Any) -> Any:
        return _lanes(left, right), lambda _, builder, __, pair: getattr(builder, instruction)(
            *pair, flags=["contract"]
        )

    @overload(symbol)
    def implement(left, right):  # type: ignore[no-untyped-def] # numba wants both signatures alike.
        return (lambda left, right: operate(left, right)) if left == right == _lanes else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
