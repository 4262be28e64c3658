"""Counting the candidates that outscore each answer. Counts over parts of the entities add up to those over all."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.console import progress
from kgtrain.data.known import KnownAnswers, Queries, positions_in
from kgtrain.kernels.hashing import random_bits
from kgtrain.kernels.types import Band
from kgtrain.ranking.scorer import FLOAT64_GAIN, QueryBatch, ScoreBlock, Scorer

Poll = Callable[[], None]
_OUT_OF_THE_RACE = -2e38


class CandidateSet(NamedTuple):
    """Queries that share their candidates."""

    queries: np.ndarray  # ascending positions
    candidates: np.ndarray | None  # ascending, or None for all entities


class RankingTask(NamedTuple):
    queries: Queries
    answers: np.ndarray  # (n,)
    excluded: KnownAnswers  # each query's answer, and whatever else must not compete with it
    candidate_sets: list[CandidateSet]
    entities: int

    def of_shard(self, shard: int, shards: int) -> "RankingTask":
        """The same queries, against the entities whose id modulo `shards` is `shard`."""
        candidate_sets = [
            CandidateSet(
                queries, np.arange(shard, self.entities, shards) if ids is None else ids[ids % shards == shard]
            )
            for queries, ids in self.candidate_sets
        ]
        return self._replace(candidate_sets=candidate_sets)

    def of_queries(self, which: np.ndarray, left_out: np.ndarray) -> "RankingTask":
        """Some of the queries, with further cells that do not compete, as `position in which << 32 | entity`."""
        sets = (CandidateSet(np.flatnonzero(np.isin(which, queries)), ids) for queries, ids in self.candidate_sets)
        excluded, used = self.excluded.with_cells(which, left_out), [each for each in sets if len(each.queries)]
        return RankingTask(self.queries.take(which), self.answers[which], excluded, used, self.entities)

    def competes(self, queries: np.ndarray, entities: np.ndarray) -> np.ndarray:
        """(k,) whether each entity is set against the answer of its query."""
        competes = ~self.excluded.contains(queries, entities)
        for which, candidates in self.candidate_sets:
            if candidates is not None:
                own = np.flatnonzero(positions_in(which, queries) >= 0)
                competes[own] &= positions_in(candidates, entities[own]) >= 0
        return competes

    def count_ahead(self, scorer: Scorer, poll: Poll = lambda: None) -> np.ndarray:
        """(n, 3) candidates above and level with each answer, and scores that are not finite.

        `poll` is called often, and may raise to give up.
        """
        counts = np.zeros((len(self.answers), 3), np.int64)
        with progress("ranking", len(self.answers), " queries", delay=1) as bar:
            for which, candidates in self.candidate_sets:
                total = self.entities if candidates is None else len(candidates)
                excluded = self.excluded if candidates is None else self.excluded.among(candidates)
                described, thresholds = None, {}
                for block in scorer.blocks(self.queries.take(which), candidates, self.answers[which]):
                    queries, piece = which[block.batch.queries], block.candidates
                    if piece != described:
                        described, norms, keys = piece, block.rows.norm(dim=1), _row_keys(block.rows)
                    known = map(scorer.tensor, excluded.pairs(queries, piece.start, piece.stop))
                    if (first := queries[0]) not in thresholds:
                        thresholds[first] = Thresholds(scorer, block.batch)
                    counts[queries] += _count_ahead(scorer, block, thresholds[first], norms, keys, known)
                    bar.update(len(queries) * (piece.stop - piece.start) / total)
                    poll()
        return counts


class Thresholds:
    """What the candidates of a batch's queries are set against: each answer's exact output."""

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


def _row_keys(rows: Tensor) -> Tensor:
    """(n,) a hash of each of (n, width) rows."""
    factors = random_bits(0, torch.arange(rows.shape[1], device=rows.device)).int() | 1
    parts = (part.contiguous().view(torch.int32) for part in rows.split(max(1, 2**18 // rows.shape[1])))
    return torch.cat([(bits >> 16).bitwise_xor_(bits).mul_(factors).sum(1, dtype=torch.int32) for bits in parts])


def _count_ahead(
    scorer: Scorer, block: ScoreBlock, thresholds: Thresholds, norms: Tensor, keys: Tensor, known: Iterable[Tensor]
) -> np.ndarray:
    (batch, _, rows, scores), (known_rows, known_columns) = block, known
    # This puts a known answer out of the race, and keeps a NaN or an infinity visible.
    cells = known_rows * scores.shape[1] + known_columns
    scores.view(-1).index_add_(0, cells, scores.new_full((1,), _OUT_OF_THE_RACE).expand(len(cells)))
    counts, in_doubt = scorer.kernels.count_ahead(scores, thresholds.band(norms, keys))
    which, columns = in_doubt.unbind(1)
    counts = counts + thresholds.count_exact(which, scorer.exact(batch, which, rows, columns), norms[columns])
    return thresholds.clamped(counts, lambda: len(rows) - known_rows.bincount(minlength=len(scores)))
