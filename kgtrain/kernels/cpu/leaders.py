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

_STRETCH = 64  # columns, with a bit each in one word


class Leaders(NamedTuple):
    scores: ndarray  # (n, places) float32, descending, with -inf for an empty place
    columns: ndarray  # (n, places)

    @classmethod
    def none(cls, queries: int, places: int) -> "Leaders":
        return cls(np.full((queries, places), -np.inf, np.float32), np.zeros((queries, places), np.int64))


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


@kernel
def update_leaders(scores: ndarray, first_column: int, allowed: Allowed, leaders: Leaders) -> bool:
    """With a contiguous (n, m) block. False if a score is not finite."""
    width, last = scores.shape[1], leaders.scores.shape[1] - 1
    for i in range(len(scores)):
        row, best, columns = scores[i], leaders.scores[i], leaders.columns[i]
        for start in range(0, width, _STRETCH):
            if start + _STRETCH <= width:
                floors, notable = splat(best[last]), 0
                for lane in range(0, _STRETCH, LANES):
                    notable |= _notable_lanes(load(row, start + lane), floors) << lane
            else:
                notable = (1 << (width - start)) - 1
            while notable:
                j = start + _lowest_bit(notable)
                score, notable = row[j], notable & (notable - 1)
                if not abs(score) < np.inf:
                    return False
                if score > best[last] and _is_allowed(allowed, i, first_column + j):
                    place = last
                    while place and best[place - 1] < score:
                        best[place], columns[place] = best[place - 1], columns[place - 1]
                        place -= 1
                    best[place], columns[place] = score, first_column + j
    return True
