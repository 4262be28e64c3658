"""Each query's best candidates so far, kept up to date in one pass over each block of scores.

After the first few columns, hardly any score beats its row's last leader. So the pass only compares whole vectors with
that, and asks whether a candidate is allowed when its score would place it.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import ndarray

from kgtrain.jit import helper, kernel
from kgtrain.kernels.cpu.lanes import LANES, load, splat
from kgtrain.kernels.cpu.llvm import call_llvm
from kgtrain.kernels.cpu.products import _pack
from kgtrain.kernels.cpu.tiles import ROWS, VECTORS, multiply_tile

_COLUMNS = LANES * VECTORS  # of a tile. Each has a bit in one word.


class Leaders(NamedTuple):
    scores: ndarray  # (n, places) float32, descending, with -inf for an empty place
    columns: ndarray  # (n, places) int32

    @classmethod
    def none(cls, queries: int, places: int) -> "Leaders":
        return cls(np.full((queries, places), -np.inf, np.float32), np.zeros((queries, places), np.int32))


class Allowed(NamedTuple):
    """Which columns may lead in each of n rows."""

    kinds: ndarray  # (columns,) int32
    takes_kind: ndarray  # (n, kinds) bool
    loops: ndarray  # (n,) one more column to pass over, or -1
    known: ndarray  # ascending `set << 32 | column`, to pass over too
    known_ranges: ndarray  # (n, 2) where each row's set lies in `known`


@intrinsic
def _notable_lanes(typing_context: Any, scores: Any, floors: Any) -> Any:
    """A bit for each lane whose score is above the floor, or is not finite."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_lowest = builder.fcmp_ordered("==", arguments[0], arguments[0].type([-np.inf] * LANES))
        lanes = builder.or_(builder.fcmp_unordered(">", *arguments), is_lowest)
        return builder.zext(builder.bitcast(lanes, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(scores, floors), generate


@intrinsic
def _lowest_bit(typing_context: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, arguments: call_llvm(
        builder, "llvm.cttz.i64", ir.IntType(64), arguments[0], ir.IntType(1)(1)
    )


@helper
def _is_allowed(allowed: Allowed, row: int, column: int) -> bool:
    low, high, stop = allowed.known_ranges[row, 0], allowed.known_ranges[row, 1], allowed.known_ranges[row, 1]
    while low < high:
        middle = (low + high) >> 1
        is_before = allowed.known[middle] & 0xFFFFFFFF < column
        low, high = middle + 1 if is_before else low, high if is_before else middle
    is_known = low < stop and allowed.known[low] & 0xFFFFFFFF == column
    return not is_known and column != allowed.loops[row] and allowed.takes_kind[row, allowed.kinds[column]]


@helper
def _update_row(row: ndarray, width: int, first_column: int, allowed: Allowed, leaders: Leaders, i: int) -> bool:
    """With the first `width` scores of a row for query i, which are at most `_COLUMNS`. False if one is not finite."""
    last, notable = leaders.scores.shape[1] - 1, 0
    if width == _COLUMNS:
        floors = splat(leaders.scores[i, last])
        for lane in range(0, _COLUMNS, LANES):
            notable |= _notable_lanes(load(row, lane), floors) << lane
    else:
        notable = (1 << width) - 1
    while notable:
        j, best, columns = _lowest_bit(notable), leaders.scores[i], leaders.columns[i]
        score, notable = row[j], notable & (notable - 1)
        if not abs(score) < np.inf:
            return False
        if score > best[last] and _is_allowed(allowed, i, first_column + j):
            place, one = np.uint64(last), np.uint64(1)  # Unsigned, an index needs no test for its sign.
            while place and best[place - one] < score:
                best[place], columns[place] = best[place - one], columns[place - one]
                place -= one
            best[place], columns[place] = score, first_column + j
    return True


@kernel
def update_by_scores(scores: ndarray, first_column: int, allowed: Allowed, leaders: Leaders) -> bool:
    """With a contiguous (n, m) block. False if a score is not finite."""
    for i in range(len(scores)):
        for j in range(0, scores.shape[1], _COLUMNS):
            if not _update_row(
                scores[i, j:], min(_COLUMNS, scores.shape[1] - j), first_column + j, allowed, leaders, i
            ):
                return False
    return True


def scratch_for_products(width: int) -> tuple[int, int]:
    """The shape of what `update_by_products` needs: a tile of scores, and a panel of candidates."""
    return ROWS + width + LANES, _COLUMNS  # Packing writes whole squares.


@kernel
def update_by_products(
    queries: ndarray, candidates: ndarray, scratch: ndarray, first_column: int, allowed: Allowed, leaders: Leaders
) -> bool:
    """The same for the dot products of (n, width) and (m, width) rows, which never leave the first-level cache."""
    count, width = queries.shape
    panel, tile = scratch[ROWS:], scratch[:ROWS]
    target, ahead = (np.int64(tile.ctypes.data), tile.strides[0], 0), (np.int64(panel.ctypes.data), 0)
    for j in range(0, len(candidates), _COLUMNS):
        wide = min(_COLUMNS, len(candidates) - j)
        _pack(candidates, True, range(width), range(j, j + wide), panel)
        for i in range(0, count, ROWS):
            source = np.int64(queries[i].ctypes.data), queries.strides[0], 4
            multiply_tile(False, source, panel.ctypes.data, target, (count - i, width, wide), ahead)
            for row in range(min(ROWS, count - i)):
                if not _update_row(tile[row], wide, first_column + j, allowed, leaders, i + row):
                    return False
    return True
