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

    @classmethod
    def none(cls) -> "Hits":
        return cls(*(np.empty(0, kind) for kind in (np.int64, np.int64, np.int64, np.float32)))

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


class TypeFilter(NamedTuple):
    """The types that each relation may have in a search."""

    of_entity: np.ndarray  # (entities,) type ids
    anchors: np.ndarray  # (relations, types) bool
    candidates: np.ndarray  # (relations, types) bool

    def admits(self, queries: Queries) -> np.ndarray:
        """(n,) whether each query's anchor fits its relation."""
        return self.anchors[queries.relations, self.of_entity[queries.anchors]]

    def misfits(self, relations: np.ndarray, candidates: np.ndarray | slice) -> np.ndarray:
        """(n, m) whether each of m candidates has a type that the relation of each of n queries does not."""
        return (~self.candidates[relations]).take(self.of_entity[candidates], axis=1)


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
    types: TypeFilter | None = None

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
        pending = [Hits.none()]
        with progress("scoring", total, " queries", delay=1) as bar:
            for start in range(0, total, size):
                asked = np.arange(start, stop := min(total, start + size))
                if self.types:
                    asked = asked[self.types.admits(self.queries(asked))]
                    bar.update(stop - start - len(asked))
                queries = self.queries(asked)
                excluded = self.excluded(queries) if self.excluded else None
                excluded = excluded.among(ascending) if excluded and ascending is not None else excluded
                limit, held = _MOST_PENDING, 0
                for block in scorer.blocks(queries, ascending):
                    self._rule_out(scorer, block, queries, ascending, excluded)
                    numbers, columns, scores = self._shortlist(scorer, block, asked[block.batch.queries], run)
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

    def _rule_out(
        self,
        scorer: Scorer,
        block: ScoreBlock,
        queries: Queries,
        candidates: np.ndarray | None,
        excluded: KnownAnswers | None,
    ) -> None:
        """Give known triples, and candidates of the wrong type, a score that is never a hit."""
        batch, piece, _, scores = block
        if not (scores.sum().isfinite() or scores.isfinite().all()):
            raise NonFiniteScoreError
        if bound := scorer.model.config.score_clamp:
            scores.clamp_(-bound - scorer.model.offset, bound - scorer.model.offset)
        if excluded:
            which, columns = excluded.pairs(batch.queries, piece.start, piece.stop)
            scores.view(-1).index_fill_(0, scorer.tensor(which * scores.shape[1] + columns), -torch.inf)
        if self.types:
            entities = piece if candidates is None else candidates[piece]
            if (misfits := self.types.misfits(queries.relations[batch.queries], entities)).any():
                scores.masked_fill_(scorer.tensor(misfits), -torch.inf)

    def _shortlist(self, scorer: Scorer, block: ScoreBlock, numbers: np.ndarray, run: int) -> list[np.ndarray]:
        """The cells of a block that could be hits: their queries' numbers, their candidates' positions, and scores."""
        batch, piece, rows, scores = block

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
