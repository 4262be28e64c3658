"""Counting the candidates that outscore each answer. Counts over parts of the entities add up to those over all."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.console import progress
from kgtrain.data.known import KnownAnswers, Queries
from kgtrain.ranking.scorer import Scorer

Poll = Callable[[], None]


class CandidateSet(NamedTuple):
    """Queries that share their candidates."""

    queries: np.ndarray  # positions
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

    def count_ahead(self, scorer: Scorer, poll: Poll = lambda: None) -> np.ndarray:
        """(n, 3) candidates above and level with each answer, and scores that are not finite.

        `poll` is called often, and may raise to give up.
        """
        counts = np.zeros((len(self.answers), 3), np.int64)
        with progress("ranking", len(self.answers), " queries") as bar:
            for which, candidates in self.candidate_sets:
                total = self.entities if candidates is None else len(candidates)
                excluded = self.excluded if candidates is None else self.excluded.among(candidates)
                for block in scorer.blocks(self.queries.take(which), candidates, self.answers[which]):
                    queries, piece = which[block.queries], block.candidates
                    known = map(scorer.tensor, excluded.pairs(queries, piece.start, piece.stop))
                    counts[queries] += _count_ahead(scorer, block.scores, block.lead, *known)
                    bar.update(len(queries) * (piece.stop - piece.start) / total)
                    poll()
        return counts


def _count_ahead(scorer: Scorer, scores: Tensor, lead: int, known_rows: Tensor, known_columns: Tensor) -> np.ndarray:
    answer_scores = scores[:, :lead].diagonal().clone()
    known_cells = known_rows * scores.shape[1] + known_columns + lead
    # Zero times a known score keeps a NaN or an infinity visible, and the lowest float puts any other out of the race.
    lowest = scores.view(-1).index_select(0, known_cells) * 0 + torch.finfo(torch.float32).min
    scores.view(-1).index_copy_(0, known_cells, lowest)
    counts = scorer.kernels.count_ahead(scores, lead, answer_scores)
    counts[:, 2] += ~answer_scores.isfinite()
    return counts.cpu().numpy()
