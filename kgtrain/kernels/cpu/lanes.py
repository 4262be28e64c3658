"""A vector register's worth of floats as a numba value, for loops that the compiler cannot vectorise well by itself.

Each operation has a generic form in LLVM, so it compiles on any processor.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from kgtrain.kernels.cpu.llvm import call_llvm, targets

# Floats in a vector register. Narrower processors split the eight.
LANES = 16 if targets("avx512f") else 8
_VECTOR, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
# Such a value exists only in compiled code.
Lanes = Any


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
        return builder.shuffle_vector(first, first, _WORDS(None))

    return _lanes(types.float32), generate


@intrinsic
def twice_sign(typing_context: Any, values: Any) -> Any:
    """-2, 0 or 2."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        twos, zeros = _VECTOR([2.0] * LANES), _VECTOR(None)
        if LANES == 8 and targets("avx2"):
            # Negating the bits of 2.0 as an integer gives those of -2.0, so one instruction does it all.
            words = (builder.bitcast(vector, _WORDS) for vector in (twos, arguments[0]))
            return builder.bitcast(call_llvm(builder, "llvm.x86.avx2.psign.d", _WORDS, *words), _VECTOR)
        signed = call_llvm(builder, f"llvm.copysign.v{LANES}f32", _VECTOR, twos, arguments[0])
        return builder.select(builder.fcmp_ordered("==", arguments[0], zeros), zeros, signed)

    return _lanes(_lanes), generate


def _root(builder: Any, squares: Any, flags: tuple[str, ...] = ()) -> Any:
    return call_llvm(builder, f"llvm.sqrt.v{LANES}f32", _VECTOR, squares, flags=flags)


@intrinsic
def root(typing_context: Any, squares: Any) -> Any:
    return _lanes(_lanes), lambda _, builder, __, arguments: _root(builder, *arguments)


@intrinsic
def over_root(typing_context: Any, values: Any, squares: Any) -> Any:
    """`values / sqrt(squares)`. It may use the processor's estimate, refined to within rounding."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        flags = "afn", "arcp", "contract", "reassoc"
        return builder.fdiv(arguments[0], _root(builder, arguments[1], flags), flags=flags)

    return _lanes(_lanes, _lanes), generate


@intrinsic
def multiply_add(typing_context: Any, left: Any, right: Any, addend: Any) -> Any:
    """One instruction, even where the same product is needed twice."""
    return _lanes(left, right, addend), lambda _, builder, __, three: call_llvm(
        builder, f"llvm.fmuladd.v{LANES}f32", _VECTOR, *three
    )


@intrinsic
def total(typing_context: Any, values: Any) -> Any:
    """The sum of the lanes, always in the same order."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (sums,), count = arguments, LANES
        while count := count // 2:
            kind = ir.VectorType(ir.IntType(32), count)
            halves = (builder.shuffle_vector(sums, sums, kind([*range(start, start + count)])) for start in (0, count))
            sums = builder.fadd(*halves)
        return builder.extract_element(sums, ir.IntType(32)(0))

    return types.float32(_lanes), generate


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
_define(operator.iadd, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
