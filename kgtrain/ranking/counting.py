"""Counting the candidates that outscore each query's answer, exactly, although the products are in fp32.

A *piece* of the candidates is on the device at one time. Each batch of queries meets it in *blocks*, which take one
product and one count each. The cells that rounding leaves in doubt are then scored again, for all those blocks at once.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.kernels import select_rank_counter
from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.hashing import random_bits
from kgtrain.kernels.types import Band
from kgtrain.kg.known import KnownAnswers, Queries
from kgtrain.ranking.scorer import FLOAT64_GAIN, QueryBatch, Scorer
from kgtrain.tables.store import row_blocks

# A progress callback. It gets the number of scores in each block, and may raise to give up.
Advance = Callable[[int], object]
_CELLS_AT_ONCE = 2**22


class Thresholds:
    """Each answer's exact output, which the candidates of its query are compared with."""

    def __init__(self, scorer: Scorer, batch: QueryBatch) -> None:
        outputs, offset, bound = scorer.exact_answers(batch), scorer.model.offset, scorer.model.config.score_clamp
        self._is_finite = outputs.float().isfinite()
        lowest, highest = (sign * (bound or torch.inf) - offset for sign in (-1, 1))
        self._is_lowest, self._is_highest = outputs <= lowest, outputs >= highest
        self.centres = outputs.clamp(lowest, highest)
        self.fixed, self.slopes = scorer.rounding(batch, self.centres)
        assert batch.answers is not None
        self._keys, self._is_bounded = _row_keys(batch.answers), bound is not None

    def band(self, norms: Tensor, keys: Tensor) -> Band:
        return Band(self.centres.float(), self.fixed.float(), self.slopes.float(), norms, self._keys, keys)

    def count_exact(self, which: Tensor, outputs: Tensor, norms: Tensor) -> Tensor:
        """(n, 3) counts, for (k,) exact outputs of the queries `which` with rows of these norms."""
        gaps = outputs - self.centres[which]
        widths = FLOAT64_GAIN * (self.fixed[which] + self.slopes[which] * norms)
        tests = torch.stack([gaps > widths, gaps.abs() <= widths, ~outputs.float().isfinite()], dim=1)
        return which.new_zeros(len(self.centres), 3).index_add_(0, which, tests.long())

    def clamped(self, counts: Tensor, competitors: Callable[[], Tensor]) -> np.ndarray:
        """The final (n, 3) counts. An answer whose score is clamped is level with every candidate past that bound."""
        above, level, not_finite = counts.unbind(1)
        if self._is_bounded:
            level = torch.where(self._is_lowest, competitors() - above, level + above * self._is_highest)
            above = above * ~self._is_highest
        return torch.stack([above, level, not_finite + ~self._is_finite], dim=1).cpu().numpy()


@lru_cache(maxsize=32)
def _key_factors(width: int, device: torch.device) -> Tensor:
    return (random_bits(0, torch.arange(width)).int() | 1).to(device)


def _row_keys(rows: Tensor) -> Tensor:
    """(n,) a hash of each of (n, width) rows."""
    factors, floats = _key_factors(rows.shape[1], rows.device), 2**18 if rows.device.type == "cpu" else 2**25
    parts = (part.contiguous().view(torch.int32) for part in rows.split(max(1, floats // rows.shape[1])))
    return torch.cat([(bits >> 16).bitwise_xor_(bits).mul_(factors).sum(1, dtype=torch.int32) for bits in parts])


class _Tally(NamedTuple):
    """A batch of n queries, and its counts so far."""

    batch: QueryBatch
    in_fp32: QueryBatch
    thresholds: Thresholds
    sets: Tensor  # (n,) each query's set of known answers, shifted as in their members
    counts: Tensor  # (n, 3)


class _Piece(NamedTuple):
    start: int  # among all candidates
    rows: Tensor  # (m, dim)
    norms: Tensor  # (m,)
    keys: Tensor  # (m,)


class Counting:
    """For queries with the same ascending `candidates`, which are None for all `total` entities."""

    def __init__(
        self,
        scorer: Scorer,
        candidates: np.ndarray | None,
        total: int,
        excluded: KnownAnswers,
        buffers: Buffers,
        advance: Advance,
    ) -> None:
        self._scorer, self._candidates, self._total = scorer, candidates, total
        self._buffers, self._advance = buffers, advance
        self._excluded = excluded if candidates is None else excluded.among(candidates)
        self._counter = select_rank_counter(scorer.kernels, scorer.tensor(self._excluded.members))
        self._has_overflowed = False

    def counts(self, queries: Queries, answers: np.ndarray, which: np.ndarray) -> np.ndarray:
        """(n, 3) as `RankingTask.count_ahead` gives them, for the queries at the (n,) positions `which`."""
        scorer, counts = self._scorer, np.zeros((len(which), 3), np.int64)
        queries, answers = queries.take(which), answers[which]
        for held in scorer.held_queries(len(which)):
            batches = scorer.joined(scorer.batches(queries, held, answers))
            tallies = [self._tally(batch, which[batch.queries]) for batch in batches]
            columns = scorer.columns_to_count(max(len(each.counts) for each in tallies))
            for piece in self._pieces(columns):
                for tally in tallies:
                    self._count_piece(tally, piece, columns)
            for batch, _, thresholds, _, found in tallies:
                competitors = self._total - self._excluded.sizes(which[batch.queries])
                counts[batch.queries] = thresholds.clamped(found, partial(scorer.tensor, competitors))
        return counts

    def _tally(self, batch: QueryBatch, queries: np.ndarray) -> _Tally:
        sets = self._scorer.tensor(self._excluded.shifted_sets(queries))
        return _Tally(batch, batch.in_fp32(), Thresholds(self._scorer, batch), sets, sets.new_zeros(len(sets), 3))

    def _pieces(self, columns: int) -> Iterator[_Piece]:
        scorer, sizes = self._scorer, self._scorer.sizes
        blocks = max(1, min(sizes.blocks_in_piece, sizes.floats // (scorer.model.dim * columns)))
        for part in row_blocks(self._total, 1, blocks * columns):
            rows = scorer.candidate_rows(part if self._candidates is None else self._candidates[part])
            yield _Piece(part.start, rows, rows.norm(dim=1), _row_keys(rows))

    def _count_piece(self, tally: _Tally, piece: _Piece, columns: int) -> None:
        queries, candidates = len(tally.counts), len(piece.rows)
        blocks = list(product(row_blocks(queries, 1, self._scorer.sizes.queries), row_blocks(candidates, 1, columns)))
        if not self._has_overflowed and self._count(tally, piece, blocks, self._advance):
            return
        # So many rows are nearly alike that only a single block's cells in doubt are sure to fit.
        advance = self._advance if self._has_overflowed else lambda _: self._advance(0)
        self._has_overflowed = True
        for block in blocks:
            self._count(tally, piece, [block], advance)

    def _count(self, tally: _Tally, piece: _Piece, blocks: list[tuple[slice, slice]], advance: Advance) -> bool:
        """Adds nothing, and gives False, if the cells in doubt are more than the first and largest block holds."""
        scorer, counter, thresholds = self._scorer, self._counter, tally.thresholds
        shapes = [(rows.stop - rows.start, columns.stop - columns.start) for rows, columns in blocks]
        counter.start(thresholds.band(piece.norms, piece.keys), tally.sets + piece.start, math.prod(shapes[0]))
        for (rows, columns), shape in zip(blocks, shapes, strict=True):
            scores = self._buffers.get("scores", 1, *shape)
            scorer.compare_block(tally.in_fp32.of_queries(rows), piece.rows[columns], scores)
            counter.add(scores[0], rows.start, columns.start)
            advance(math.prod(shape))
        if (cells := counter.cells_in_doubt()) is None:
            return False
        tally.counts.add_(counter.counts)
        for part in row_blocks(len(cells), 1, _CELLS_AT_ONCE):
            which, chosen = cells[part].long().unbind(1)
            outputs = scorer.exact(tally.batch, which, piece.rows, chosen)
            tally.counts.add_(thresholds.count_exact(which, outputs, piece.norms[chosen]))
        return True
