"""Ranking's one kernel beside the product: it counts a block of scores, and lists the cells in doubt on the card."""

from typing import cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from kgtrain.kernels.gpu.lookup import Launcher
from kgtrain.kernels.rank_counter import MASKED_SCORE, RankCounter

_MASKED_SCORE = tl.constexpr(MASKED_SCORE)
_INFINITY = tl.constexpr(float("inf"))
_BLOCK = 1024


@triton.jit
def _first_at_least(ordered: tl.tensor, low: tl.tensor, high: tl.tensor, value: tl.tensor) -> tl.tensor:
    while low < high:
        middle = (low + high) >> 1
        is_below = tl.load(ordered + middle) < value
        low, high = tl.where(is_below, middle + 1, low), tl.where(is_below, high, middle)
    return low


# These differ from block to block, and a variant for each that is 1 or a multiple of 16 would gain nothing.
@triton.jit(do_not_specialize=["known_count", "capacity", "first_row"])
def count(
    scores: tl.tensor,
    centres: tl.tensor,
    fixed: tl.tensor,
    slopes: tl.tensor,
    norms: tl.tensor,
    row_keys: tl.tensor,
    column_keys: tl.tensor,
    known: tl.tensor,
    origins: tl.tensor,
    counts: tl.tensor,
    cells: tl.tensor,
    listed: tl.tensor,
    known_count: tl.tensor,
    capacity: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`RankCounter.add`. Each row of scores has a program to itself, so only the list needs atomic additions."""
    program, lanes, zero = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.zeros([], tl.int64)
    row, row_scores = first_row + program, scores + program * width
    origin, end = tl.load(origins + row) + first_column, zero + known_count
    entry = _first_at_least(known, zero, end, origin)
    stop = _first_at_least(known, entry, end, origin + width)
    while entry < stop:
        is_known = entry + lanes < stop
        targets = row_scores + (tl.load(known + entry + lanes, mask=is_known, other=0) - origin)
        tl.store(targets, tl.load(targets, mask=is_known, other=0.0) + _MASKED_SCORE, mask=is_known)
        entry += BLOCK
    tl.debug_barrier()  # Other threads of this program read those cells next.

    centre, least, slope = tl.load(centres + row), tl.load(fixed + row), tl.load(slopes + row)
    key = tl.load(row_keys + row)
    above, level, not_finite = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    start = tl.zeros([], tl.int32)
    while start < width:
        inside, columns = start + lanes < width, first_column + start + lanes
        values = tl.load(row_scores + start + lanes, mask=inside, other=0.0)
        gaps, reach = values - centre, least + slope * tl.load(norms + columns, mask=inside, other=0.0)
        is_within = inside & (tl.abs(gaps) <= reach)
        is_level = is_within & ((tl.load(column_keys + columns, mask=inside, other=0) == key) | (reach == 0))
        above += (inside & (gaps > reach)).to(tl.int32)
        level += is_level.to(tl.int32)
        not_finite += tl.where(tl.abs(values) < _INFINITY, 0, 1)
        in_doubt = is_within & ~is_level
        places = tl.atomic_add(listed + tl.zeros([BLOCK], tl.int32), 1, mask=in_doubt, sem="relaxed")
        fits = in_doubt & (places < capacity)
        tl.store(cells + 2 * places, row.to(tl.int32), mask=fits)
        tl.store(cells + 2 * places + 1, columns, mask=fits)
        start += BLOCK
    totals = counts + 3 * row
    tl.store(totals, tl.load(totals) + tl.sum(above))
    tl.store(totals + 1, tl.load(totals + 1) + tl.sum(level))
    tl.store(totals + 2, tl.load(totals + 2) + tl.sum(not_finite))


class TritonRankCounter(RankCounter):
    """One launch for each block, and no wait until the cells in doubt are asked for."""

    _cells: Tensor | None = None

    def _clear_cells(self) -> None:
        if self._cells is None or len(self._cells) < self.capacity:
            self._cells = self.counts.new_empty(self.capacity, 2, dtype=torch.int32)
        self._cell_count = self.counts.new_zeros(1)  # It goes on past the capacity.

    def add(self, scores: Tensor, row: int, column: int) -> None:
        tensors = scores, *self.band, self.known, self.origins, self.counts, self._cells, self._cell_count
        numbers = len(self.known), self.capacity, row, column, scores.shape[1]
        cast(Launcher, self.kernels).launch(count, (len(scores),), *tensors, *numbers, BLOCK=_BLOCK)

    def cells_in_doubt(self) -> Tensor | None:
        assert self._cells is not None
        return self._cells[:listed] if (listed := int(self._cell_count)) <= self.capacity else None
