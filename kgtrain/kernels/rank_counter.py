"""Counting, block by block, the scores that are above and level with each answer's."""

import torch
from torch import Tensor

from kgtrain.kernels.reference import Kernels
from kgtrain.kernels.types import Band

# Added to a known answer's score. Unlike overwriting it, that keeps a NaN or an infinity visible.
MASKED_SCORE = -2e38


class RankCounter:
    """Adds up `Kernels.count_ahead` over the blocks of an (n, m) grid of scores. This is the reference."""

    def __init__(self, kernels: Kernels, known: Tensor) -> None:
        """`known` has the candidates that do not compete, as ascending `set << 32 | candidate`."""
        self.kernels, self.known = kernels, known

    def start(self, band: Band, origins: Tensor, capacity: int) -> None:
        """A new grid, with room for `capacity` cells in doubt. In `known`, cell (i, j) would be `origins[i] + j`."""
        self.band, self.origins, self.capacity = band, origins, capacity
        self.counts = origins.new_zeros(len(origins), 3)
        self._clear_cells()

    def _clear_cells(self) -> None:
        self._lists: list[Tensor] = []
        self._listed = 0

    def add(self, scores: Tensor, row: int, column: int) -> None:
        """Count a contiguous block of scores, whose first cell is at (row, column). May overwrite them."""
        rows, columns = slice(row, row + scores.shape[0]), slice(column, column + scores.shape[1])
        known = self._known_cells(self.origins[rows] + column, scores.shape[1])
        scores.view(-1).index_add_(0, known, scores.new_full((1,), MASKED_SCORE).expand(len(known)))
        parts = zip(self.band, (rows, rows, rows, columns, rows, columns), strict=True)
        counts, cells = self.kernels.count_ahead(scores, Band(*(part[which] for part, which in parts)))
        self.counts[rows].add_(counts)
        self._listed += len(cells)
        if self._listed <= self.capacity:
            self._lists.append(torch.stack([cells[:, 0] + row, cells[:, 1] + column], 1) if row or column else cells)

    def _known_cells(self, origins: Tensor, width: int) -> Tensor:
        """Their positions in a flattened block, whose rows begin at the (n,) `origins`."""
        first, stop = (torch.searchsorted(self.known, origins + end) for end in (0, width))
        rows = torch.repeat_interleave(sizes := stop - first)
        places = torch.arange(len(rows), device=rows.device) + (stop - sizes.cumsum(0)).index_select(0, rows)
        return rows * width + self.known.index_select(0, places) - origins.index_select(0, rows)

    def cells_in_doubt(self) -> Tensor | None:
        """The (k, 2) cells that `counts` leaves out, in any order, or None if they did not fit. This waits."""
        if self._listed > self.capacity:
            return None
        return self._lists[0] if len(self._lists) == 1 else torch.cat(self._lists)
