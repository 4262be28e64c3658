"""The exact best few of anchors x relations x candidates, in memory that does not grow with that product."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.console import progress
from kgtrain.data.known import KnownAnswers, Queries
from kgtrain.ranking.scorer import NonFiniteScoreError, ScoreBlock, Scorer

ANCHOR, RELATION, CANDIDATE = "anchor", "relation", "candidate"
_MOST_QUERIES = 2**15
_MOST_PENDING = 2**21


class Hits(NamedTuple):
    """n scored cells. The best comes first in its group; ties go by the order of the queries, then by entity id."""

    groups: np.ndarray
    queries: np.ndarray  # numbers in a `Search`
    candidates: np.ndarray  # entity ids
    scores: np.ndarray

    def take(self, which: np.ndarray) -> "Hits":
        return Hits(*(part[which] for part in self))

    @property
    def ranks(self) -> np.ndarray:
        return 1 + np.arange(len(self.groups)) - np.searchsorted(self.groups, self.groups)

    @classmethod
    def best(cls, parts: list["Hits"], top: int) -> "Hits":
        hits = cls(*map(np.concatenate, zip(*parts, strict=True)))
        hits = hits.take(np.lexsort((hits.candidates, hits.queries, -hits.scores, hits.groups)))
        return hits.take(hits.ranks <= top)


def _contenders(scores: Tensor, top: int, margins: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The (k, 2) cells that could be among the best `top` of their rows, if it were not for rounding.

    `margins` says how far below each row's last hit another may lie, given its (n,) scores and columns.
    """
    best, columns = scores.topk(min(top + 1, scores.shape[1]))
    rows = torch.arange(len(scores), device=scores.device)
    is_kept, close = best[:, :top] > -torch.inf, rows.new_empty(0, 2)
    if best.shape[1] > top:
        floors = (best[:, top - 1] - margins(best[:, top - 1], columns[:, top - 1])).float()
        is_close = (best[:, top] >= floors) & (best[:, top] > -torch.inf)
        is_kept, crowded = is_kept & ~is_close[:, None], is_close.nonzero()[:, 0]
        close = (scores[crowded] >= floors[crowded, None]).nonzero()
        close[:, 0] = crowded[close[:, 0]]
    return torch.cat([torch.stack([rows[:, None].expand_as(is_kept), columns[:, :top]], dim=2)[is_kept], close])


@dataclass
class Search:
    """Each anchor with each relation is a query. Every combination of the slots in `per` has its own `top` hits."""

    anchors: np.ndarray
    relations: np.ndarray
    candidates: np.ndarray | None  # distinct; None for all entities
    head_side: bool
    per: Collection[str]
    top: int
    excluded: Callable[[Queries], KnownAnswers] | None = None

    def queries(self, numbers: np.ndarray) -> Queries:
        """They are numbered so that those of one group are consecutive."""
        if RELATION in self.per and ANCHOR not in self.per:
            relations, anchors = np.divmod(numbers, len(self.anchors))
        else:
            anchors, relations = np.divmod(numbers, len(self.relations))
        return Queries(self.anchors[anchors], self.relations[relations], np.full(len(numbers), self.head_side))

    def run(self, scorer: Scorer) -> Iterator[Hits]:
        """Whole groups, in the order of the lists."""
        total = len(self.anchors) * len(self.relations)
        order = None if self.candidates is None else np.argsort(self.candidates)
        ascending = None if self.candidates is None else self.candidates[order]
        count = len(scorer.tables["entity"]) if ascending is None else len(ascending)
        # Queries in a group, and groups that the same queries fill.
        run = (1 if ANCHOR in self.per else len(self.anchors)) * (1 if RELATION in self.per else len(self.relations))
        width = count if CANDIDATE in self.per else 1
        size = min(_MOST_QUERIES, run * max(1, _MOST_PENDING // (width * min(self.top, run * count // width))))
        pending: list[Hits] = []
        with progress("scoring", total, " queries", delay=1) as bar:
            for start in range(0, total, size):
                queries = self.queries(np.arange(start, stop := min(total, start + size)))
                excluded = self.excluded(queries) if self.excluded else None
                excluded = excluded.among(ascending) if excluded and ascending is not None else excluded
                limit, held = _MOST_PENDING, 0
                for block in scorer.blocks(queries, ascending):
                    numbers, columns, scores = self._shortlist(scorer, block, start, run, excluded)
                    groups = numbers // run * width + (width > 1) * (columns if order is None else order[columns])
                    pending.append(Hits(groups, numbers, columns if ascending is None else ascending[columns], scores))
                    if (held := held + len(scores)) > limit:
                        pending, held = [Hits.best(pending, self.top)], 0
                        limit = max(limit, len(pending[0].groups))
                    bar.update(block.scores.numel() / count)
                hits = Hits.best(pending, self.top)
                is_whole = hits.groups < stop // run * width
                pending = [hits.take(~is_whole)]
                yield hits.take(is_whole)

    def _shortlist(
        self, scorer: Scorer, block: ScoreBlock, first: int, run: int, excluded: KnownAnswers | None
    ) -> list[np.ndarray]:
        """The cells of a block that could be hits: their queries' numbers, their candidates' positions, and scores."""
        (batch, piece, rows, scores), numbers = block, first + block.batch.queries
        if not (scores.sum().isfinite() or scores.isfinite().all()):
            raise NonFiniteScoreError
        if bound := scorer.model.config.score_clamp:
            scores.clamp_(-bound - scorer.model.offset, bound - scorer.model.offset)
        if excluded:
            which, columns = excluded.pairs(batch.queries, piece.start, piece.stop)
            scores.view(-1).index_fill_(0, scorer.tensor(which * scores.shape[1] + columns), -torch.inf)

        def margins(outputs: Tensor, which: Tensor | slice, columns: Tensor | slice) -> Tensor:
            fixed, slopes = scorer.rounding(batch._replace(vectors=batch.vectors[which]), outputs.double())
            return 4 * (fixed + slopes * rows[columns].norm(dim=1))

        def of_each_candidate(start: int, stop: int) -> Tensor:
            found = _contenders(scores[start:stop].T, self.top, lambda last, at: margins(last, start + at, slice(None)))
            return torch.stack([start + found[:, 1], found[:, 0]], dim=1)

        if CANDIDATE in self.per:
            edges = [0, *(np.flatnonzero(np.diff(numbers // run)) + 1).tolist(), len(numbers)]
            cells = torch.cat([of_each_candidate(*group) for group in pairwise(edges)])
        else:
            cells = _contenders(scores, self.top, lambda last, at: margins(last, slice(None), at))
        exact = scorer.finished(scorer.exact(batch, cells[:, 0], rows, cells[:, 1]))
        which, columns = cells.cpu().numpy().T
        return [numbers[which], piece.start + columns, exact]
