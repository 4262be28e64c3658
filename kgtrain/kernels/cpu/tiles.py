"""The register-sized pieces of a matrix product, as LLVM code that numba inlines.

Addresses and strides are in bytes. An element is a 32-bit word: a float, or two bf16 values that are summed over.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kgtrain.kernels.cpu.lanes import LANES
from kgtrain.kernels.cpu.llvm import call_llvm, emit_prefetch, targets

# The sums, a line of the right factor and one value of the left fill 29 of AVX-512's 32 registers, or AVX2's 16.
ROWS, VECTORS = (6, 4) if LANES == 16 else (4, 3)
_INDEX, _WORD, _FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
_FLOATS, _WORDS, _MASK = (ir.VectorType(kind, LANES) for kind in (_FLOAT, _WORD, ir.IntType(1)))
_ZEROS = _FLOATS(None)


def _pointer(builder: Any, address: Any, offset: int = 0, kind: Any = _FLOATS) -> Any:
    return builder.inttoptr(builder.add(address, _INDEX(offset)), kind.as_pointer())


def _splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _WORD(0))
    return builder.shuffle_vector(first, first, _WORDS(None))


def _below(builder: Any, count: Any, start: int = 0) -> Any:
    """The lanes whose number, counted from `start`, is below `count`."""
    numbers = _WORDS(list(range(start, start + LANES)))
    return builder.icmp_signed("<", numbers, _splat(builder, builder.trunc(count, _WORD)))


def _masked_load(builder: Any, pointer: Any, mask: Any) -> Any:
    return call_llvm(builder, f"llvm.masked.load.v{LANES}f32.p0", _FLOATS, pointer, _WORD(4), mask, _ZEROS)


def _masked_store(builder: Any, values: Any, pointer: Any, mask: Any) -> None:
    call_llvm(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), values, pointer, _WORD(4), mask)


def _row_addresses(builder: Any, start: Any, stride: Any, count: Any, wanted: int) -> list[Any]:
    """Past `count` rows, the last is repeated."""
    last = builder.sub(count, _INDEX(1))
    rows = (call_llvm(builder, "llvm.smin.i64", _INDEX, _INDEX(row), last) for row in range(wanted))
    return [builder.add(start, builder.mul(row, stride)) for row in rows]


def _multiply_add(builder: Any, left: Any, right: Any, total: Any, is_bf16: bool) -> Any:
    if not (is_bf16 and targets("avx512bf16")):
        return call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, left, right, total)
    pairs = (builder.bitcast(factor, _WORDS) for factor in (left, right))
    return call_llvm(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, total, *pairs)


def _emit_tile(
    builder: Any, vectors: int, is_bf16: bool, left: Any, panel: Any, out: Any, sizes: Any, ahead: Any
) -> None:
    (source, row_stride, depth_stride), (target, target_stride, adds), (rows, depth, columns) = (
        cgutils.unpack_tuple(builder, triple) for triple in (left, out, sizes)
    )
    sources = _row_addresses(builder, source, row_stride, rows, ROWS)
    targets = _row_addresses(builder, target, target_stride, rows, ROWS)
    cells = [(row, vector) for row in range(ROWS) for vector in range(vectors)]
    pointers = [_pointer(builder, targets[row], 4 * LANES * vector) for row, vector in cells]
    masks = [_below(builder, columns, LANES * vector) for _, vector in cells]
    sums = [cgutils.alloca_once_value(builder, _ZEROS) for _ in cells]
    for pointer in pointers:
        emit_prefetch(builder, builder.ptrtoint(pointer, _INDEX), to_write=True)
    wanted, pace = cgutils.unpack_tuple(builder, ahead)
    with cgutils.for_range(builder, depth) as loop:
        emit_prefetch(builder, builder.add(wanted, builder.mul(loop.index, pace)))
        line = builder.add(panel, builder.mul(loop.index, _INDEX(4 * LANES * VECTORS)))
        rights = [builder.load(_pointer(builder, line, 4 * LANES * vector), align=4) for vector in range(vectors)]
        step = builder.mul(loop.index, depth_stride)
        for (row, vector), total in zip(cells, sums, strict=True):
            word = _splat(builder, builder.load(_pointer(builder, builder.add(sources[row], step), kind=_FLOAT)))
            builder.store(_multiply_add(builder, word, rights[vector], builder.load(total), is_bf16), total)
    with builder.if_then(builder.trunc(adds, ir.IntType(1))):
        for total, pointer, mask in zip(sums, pointers, masks, strict=True):
            builder.store(builder.fadd(builder.load(total), _masked_load(builder, pointer, mask)), total)
    # Without AVX-512, a masked store costs many plain ones.
    with builder.if_else(builder.icmp_signed("==", columns, _INDEX(LANES * vectors))) as (whole, partial):
        with whole:
            for total, pointer in zip(sums, pointers, strict=True):
                builder.store(builder.load(total), pointer, align=4)
        with partial:
            for total, pointer, mask in zip(sums, pointers, masks, strict=True):
                _masked_store(builder, builder.load(total), pointer, mask)


@intrinsic
def multiply_tile(typing_context: Any, is_bf16: Any, left: Any, panel: Any, out: Any, sizes: Any, ahead: Any) -> Any:
    """Up to ROWS rows times a packed panel.

    `left` is (address, row stride, depth stride), `out` is (address, row stride, 1 to add to it or else 0), and
    `sizes` is (rows, depth, columns). `ahead` is (address, depth stride) of other memory, to prefetch on the way.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        columns = builder.extract_value(arguments[4], 2)
        needed = builder.udiv(builder.add(columns, _INDEX(LANES - 1)), _INDEX(LANES))
        for vectors in range(1, VECTORS + 1):
            fits = builder.icmp_signed("==", needed, _INDEX(vectors))
            with builder.if_then(fits), builder.if_else(arguments[0]) as branches:
                for branch, in_bf16 in zip(branches, (True, False), strict=True):
                    with branch:
                        _emit_tile(builder, vectors, in_bf16, *arguments[1:])

    pair, triple = (types.UniTuple(types.int64, count) for count in (2, 3))
    return types.void(types.boolean, triple, types.int64, triple, triple, pair), generate


@intrinsic
def transpose(typing_context: Any, source: Any, stride: Any, rows: Any, columns: Any, panel: Any) -> Any:
    """Write a square of up to LANES rows and columns, transposed, to LANES lines of a panel."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, stride, rows, columns, panel = arguments
        addresses, mask = _row_addresses(builder, source, stride, rows, LANES), _below(builder, columns)
        half = LANES // 2
        lines = [_masked_load(builder, _pointer(builder, address), mask) for address in addresses]
        zips = [_WORDS([start + lane // 2 + LANES * (lane % 2) for lane in range(LANES)]) for start in (0, half)]
        for _ in range(half.bit_length()):  # Each perfect shuffle moves a bit of the row number into the column number.
            lines = [builder.shuffle_vector(lines[n], lines[n + half], order) for n in range(half) for order in zips]
        for number, line in enumerate(lines):
            builder.store(line, _pointer(builder, panel, 4 * LANES * VECTORS * number), align=4)

    return types.void(*[types.int64] * 5), generate
