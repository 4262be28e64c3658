"""The exact best few of anchors x relations x candidates, in memory that does not grow with that product."""

from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.console import progress
from kgtrain.devices.processor import threads
from kgtrain.kernels.cpu.leaders import Allowed
from kgtrain.kg.known import KnownAnswers, Queries, positions_in
from kgtrain.ranking.scorer import NonFiniteScoreError, ScoreBlock, Scorer
from kgtrain.ranking.sweeping import Sweep, Swept, can_sweep, rounding_margins

ANCHOR, RELATION, CANDIDATE = "anchor", "relation", "candidate"
_MOST_QUERIES = 2**15
_MOST_PENDING = 2**21
_STRETCH = 256
# For fewer scores than this, waking torch's threads costs more than they save.
_MOST_SCORES_FOR_ONE_THREAD = 2**22
# Some scored candidates: the numbers of their queries, their columns and their scores.
Cells = tuple[np.ndarray, np.ndarray, np.ndarray]
# Is given the number of queries that have been scored since its last call.
OnProgress = Callable[[float], object]
# From the numbers of some queries and the answers that they exclude, all the cells that could be hits.
Contenders = Callable[[np.ndarray, KnownAnswers | None, OnProgress], Iterator[Cells]]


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
        places = np.arange(len(self.groups))
        return 1 + places - np.maximum.accumulate(places * (np.diff(self.groups, prepend=-1) != 0))

    @classmethod
    def best(cls, parts: list["Hits"], top: int) -> "Hits":
        hits = cls(*map(np.concatenate, zip(*parts, strict=True)))
        keys = hits.candidates, hits.queries, -hits.scores, hits.groups
        hits = hits if _is_sorted(keys) else hits.take(np.lexsort(keys))
        return hits if (is_kept := hits.ranks <= top).all() else hits.take(is_kept)


def _is_sorted(keys: tuple[np.ndarray, ...]) -> bool:
    """As by `np.lexsort`, which is slow even then. A sweep's hits mostly are."""
    follows: np.ndarray | np.bool_ = np.True_
    for key in keys:
        follows = (key[1:] > key[:-1]) | ((key[1:] == key[:-1]) & follows)
    return bool(follows.all())


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` of (n, m) scores. Maxima are many times faster, so a long row is first narrowed to its best stretches."""
    if scores.shape[1] < 8 * count * _STRETCH:
        return scores.topk(min(count, scores.shape[1]))
    numbers = partial(torch.arange, device=scores.device)
    stretches = scores.unfold(1, _STRETCH, _STRETCH).amax(2)
    columns = (_STRETCH * stretches.topk(count).indices[:, :, None] + numbers(_STRETCH)).flatten(1)
    left_over = numbers(_STRETCH * stretches.shape[1], scores.shape[1]).expand(len(scores), -1)
    columns = torch.cat([columns, left_over], dim=1)
    best, places = scores.gather(1, columns).topk(count)
    return best, columns.gather(1, places)


def _contenders(scores: Tensor, top: int, margins: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The (k, 2) cells that could be among the best `top` of their rows, if it were not for rounding.

    `margins` says how far below each row's last hit another may lie, given its (n,) scores and columns.
    """
    best, columns = _top(scores, top + 1)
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
    anchors: np.ndarray | None  # (relations, types) bool; None for any
    candidates: np.ndarray  # (relations, types) bool

    def admits(self, queries: Queries) -> np.ndarray:
        """(n,) whether each query's anchor fits its relation."""
        if self.anchors is None:
            return np.ones(len(queries.anchors), bool)
        return self.anchors[queries.relations, self.of_entity[queries.anchors]]

    def misfits(self, relations: np.ndarray, candidates: np.ndarray | slice) -> np.ndarray:
        """(n, m) whether each of m candidates has a type that the relation of each of n queries does not."""
        return (~self.candidates[relations]).take(self.of_entity[candidates], axis=1)


class Nonsense(NamedTuple):
    """The answers that are never listed, whatever their scores."""

    entities: np.ndarray  # ascending ids of those whose rows were never trained, or that the user hides
    loopless: np.ndarray  # (relations,) bool: those under which no entity is its own answer

    def contains(self, queries: Queries, answers: np.ndarray) -> np.ndarray:
        """(n,) for an answer to each query."""
        is_loop = self.loopless[queries.relations] & (answers == queries.anchors)
        return is_loop | (positions_in(self.entities, answers) >= 0)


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
    nonsense: Nonsense | None = None
    most_queries: int | None = None  # in one of the parts that the hits come in

    def queries(self, numbers: np.ndarray) -> Queries:
        """They are numbered so that those of one group are consecutive."""
        if RELATION in self.per and ANCHOR not in self.per:
            relations, anchors = np.divmod(numbers, len(self.anchors))
        else:
            anchors, relations = np.divmod(numbers, len(self.relations))
        return Queries(self.anchors[anchors], self.relations[relations], np.full(len(numbers), self.head_side))

    def run(self, scorer: Scorer) -> Iterator[Hits]:
        """The hits by the scorer's own scores."""
        return self.best(partial(self.contenders, scorer), scorer, np.float32)

    def best(self, contenders: Contenders, scorer: Scorer, score_type: type) -> Iterator[Hits]:
        """The best of the contenders, in whole groups and in the order of the lists."""
        total, run = len(self.anchors) * len(self.relations), self.queries_in_group
        # With a group for each candidate, the same queries fill this many groups.
        width = max(1, self._count(scorer)) if CANDIDATE in self.per else 1
        hits_of_group = min(self.top, run * self._count(scorer) // width)
        size = min(self.most_queries or _MOST_QUERIES, run * max(1, _MOST_PENDING // max(1, width * hits_of_group)))
        pending = [Hits.none()]
        with progress("scoring", total, " queries", delay=1) as bar:
            for start in range(0, total, size):
                stop, limit, held = min(total, start + size), _MOST_PENDING, 0
                for numbers, columns, scores in self._cells(contenders, np.arange(start, stop), bar.update):
                    groups = numbers // run * width + (width > 1) * self._places(columns)
                    pending.append(Hits(groups, numbers, self._entities(columns), scores))
                    if (held := held + len(scores)) > limit:
                        pending, held = [Hits.best(pending, self.top)], 0
                        limit = max(limit, len(pending[0].groups))
                bar.update(stop - bar.n)
                hits = Hits.best(pending, self.top)
                is_whole = hits.groups < stop // run * width
                pending = [hits.take(~is_whole)]
                yield hits.take(is_whole)._replace(scores=hits.scores[is_whole].astype(score_type))

    @property
    def queries_in_group(self) -> int:
        return (1 if ANCHOR in self.per else len(self.anchors)) * (1 if RELATION in self.per else len(self.relations))

    def _count(self, scorer: Scorer) -> int:
        return scorer.entities if self.candidates is None else len(self.candidates)

    def _cells(self, contenders: Contenders, asked: np.ndarray, advance: OnProgress) -> Iterator[Cells]:
        if self.types:
            asked = asked[self.types.admits(self.queries(asked))]
        if len(asked):
            yield from contenders(asked, self.excluded(self.queries(asked)) if self.excluded else None, advance)

    # Candidates are scored in the order of their ids. A *column* is a position in that order.

    @cached_property
    def _order(self) -> np.ndarray | None:
        return None if self.candidates is None else np.argsort(self.candidates)

    @cached_property
    def _ascending(self) -> np.ndarray | None:
        return None if self.candidates is None else self.candidates[self._order]

    def _places(self, columns: np.ndarray) -> np.ndarray:
        """In the user's list."""
        return columns if self._order is None else self._order[columns]

    def _entities(self, columns: np.ndarray) -> np.ndarray:
        return columns if self._ascending is None else self._ascending[columns]

    def _columns(self, entities: np.ndarray) -> np.ndarray:
        """With -1 for one that is no candidate."""
        return entities if self._ascending is None else positions_in(self._ascending, entities)

    def contenders(
        self, scorer: Scorer, asked: np.ndarray, excluded: KnownAnswers | None, advance: OnProgress
    ) -> Iterator[Cells]:
        """The cells of the queries with these numbers that could be hits, by the scorer's own scores."""
        queries = self.queries(asked)
        if excluded and self._ascending is not None:
            excluded = excluded.among(self._ascending)
        if CANDIDATE not in self.per and can_sweep(scorer, len(asked), self._count(scorer), self.top):
            sweep = Sweep(scorer, self._ascending, self.top, self._allowed(scorer, queries, excluded), advance)
            parts = (sweep.run(list(scorer.batches(queries, held, None))) for held in scorer.held_queries(len(asked)))
            swept = Swept(*map(np.concatenate, zip(*chain.from_iterable(parts), strict=True)))
            crowded = np.unique(swept.crowded)
            is_kept = positions_in(crowded, swept.queries) < 0
            yield asked[swept.queries[is_kept]], swept.columns[is_kept], swept.scores[is_kept]
            asked, queries, advance = asked[crowded], queries.take(crowded), lambda _: None
            excluded = excluded and excluded.with_cells(crowded, np.empty(0, np.int64))
        for block in scorer.blocks(queries, self._ascending):
            with threads(1) if block.scores.numel() <= _MOST_SCORES_FOR_ONE_THREAD else nullcontext():
                self._rule_out(scorer, block, queries, excluded)
                cells = self._best_cells(scorer, block, asked[block.batch.queries], self.queries_in_group)
            yield cells
            advance(block.scores.numel() / self._count(scorer))

    def allowed_cells(
        self,
        asked: np.ndarray,
        which: np.ndarray,
        entities: np.ndarray,
        scores: np.ndarray,
        excluded: KnownAnswers | None,
    ) -> Cells:
        """Those of (k,) scored entities that the search allows, as answers to the queries `asked[which]`."""
        columns, queries = self._columns(entities), self.queries(asked[which])
        is_kept = columns >= 0
        if excluded:
            is_kept &= ~excluded.contains(which, entities)
        if self.types:
            is_kept &= self.types.candidates[queries.relations, self.types.of_entity[entities]]
        if self.nonsense:
            is_kept &= ~self.nonsense.contains(queries, entities)
        return asked[which[is_kept]], columns[is_kept], scores[is_kept]

    def _allowed(
        self, scorer: Scorer, queries: Queries, excluded: KnownAnswers | None
    ) -> Callable[[np.ndarray], Allowed]:
        """What `_rule_out` leaves, for the queries at some positions. Hidden entities get a type that none takes."""
        types, nonsense, known = self.types, self.nonsense, excluded or KnownAnswers.none(len(queries.anchors))
        kinds, loops = np.zeros(self._count(scorer), np.int32), np.full(len(queries.anchors), -1)
        if types:
            kinds[:] = types.of_entity if self._ascending is None else types.of_entity[self._ascending]
        if nonsense:
            hidden = self._columns(nonsense.entities)
            kinds[hidden[hidden >= 0]] = types.candidates.shape[1] if types else 1
            loops = np.where(nonsense.loopless[queries.relations], self._columns(queries.anchors), loops)

        def allowed(which: np.ndarray) -> Allowed:
            takes = types.candidates[queries.relations[which]] if types else np.ones((len(which), 1), bool)
            ranges = np.searchsorted(known.members, known.shifted_sets(which)[:, None] + [0, 2**32])
            return Allowed(kinds, np.pad(takes, ((0, 0), (0, 1))), loops[which], known.members, ranges)

        return allowed

    def _rule_out(self, scorer: Scorer, block: ScoreBlock, queries: Queries, excluded: KnownAnswers | None) -> None:
        """Give known triples, nonsense and candidates of the wrong type, a score that is never a hit."""
        batch, piece, _, scores = block
        if not (scores.sum().isfinite() or scores.isfinite().all()):
            raise NonFiniteScoreError
        if bound := scorer.model.config.score_clamp:
            scores.clamp_(-bound - scorer.model.offset, bound - scorer.model.offset)
        if excluded:
            which, columns = excluded.pairs(batch.queries, piece.start, piece.stop)
            scores.view(-1).index_fill_(0, scorer.tensor(which * scores.shape[1] + columns), -torch.inf)
        if self.nonsense:
            untrained, loops = self._columns(self.nonsense.entities), self._columns(queries.anchors[batch.queries])
            if len(untrained := untrained[(untrained >= piece.start) & (untrained < piece.stop)]):
                scores.index_fill_(1, scorer.tensor(untrained - piece.start), -torch.inf)
            is_loopless = self.nonsense.loopless[queries.relations[batch.queries]]
            which = np.flatnonzero(is_loopless & (loops >= piece.start) & (loops < piece.stop))
            cells = which * scores.shape[1] + loops[which] - piece.start
            scores.view(-1).index_fill_(0, scorer.tensor(cells), -torch.inf)
        if self.types:
            entities = piece if self._ascending is None else self._ascending[piece]
            if (misfits := self.types.misfits(queries.relations[batch.queries], entities)).any():
                scores.masked_fill_(torch.from_numpy(misfits).to(scores.device), -torch.inf)

    def _best_cells(self, scorer: Scorer, block: ScoreBlock, numbers: np.ndarray, run: int) -> Cells:
        """The cells of a block that could be hits."""
        batch, piece, rows, scores = block

        def margins(outputs: Tensor, which: Tensor | slice, columns: Tensor | slice) -> Tensor:
            return rounding_margins(scorer, batch.of_queries(which), outputs, rows[columns])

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
        return numbers[which], piece.start + columns, exact


def search_of_each(
    queries: Queries, top: int, excluded: Callable[[Queries], KnownAnswers], types: TypeFilter | None
) -> Search:
    """For any list of queries of one side, in place of a product of anchors and relations."""

    class Listed(Search):
        def queries(self, numbers: np.ndarray) -> Queries:
            return queries.take(numbers)

    return Listed(queries.anchors, np.zeros(1, int), None, False, {ANCHOR}, top, excluded, types)


def best_of_each(
    scorer: Scorer, queries: Queries, top: int, excluded: Callable[[Queries], KnownAnswers], types: TypeFilter
) -> Iterator[Hits]:
    return search_of_each(queries, top, excluded, types).run(scorer)
