"""Fold-in: rows for new entities from their triples, while all that the model has stays as it is.

Each triple gives a query from the side of the known neighbour, and those queries point at where the new row belongs.
From there, a few steps lower a softmax loss on the same triples. The work follows the triples, and never the size of
the table: a fixed sample of rows stands in for all the negatives.
"""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from kgtrain.console import progress
from kgtrain.devices.processor import threads
from kgtrain.evidence.optimiser import AdamW
from kgtrain.kernels import formulas
from kgtrain.kernels.types import MASKED, Comparator
from kgtrain.kg.graph import HEAD, TAIL
from kgtrain.kg.known import Queries
from kgtrain.kg.routes import hops_from_known
from kgtrain.kg.twins import Twins
from kgtrain.models.tables import ENTITY
from kgtrain.ranking.scorer import QueryBatch, Scorer

_RIVALS, _NEGATIVES = 2048, 8
_STEPS, _STEPS_PER_DRAW = 8, 4
# Adam's rate, as a share of the size of a value in a typical row.
_RATE = 0.3
# For a dot product, a new row's length is capped at this quantile of the trained rows' lengths.
_LONGEST = 0.75
_EXAMPLES_AT_ONCE = 1024
_TRIPLES_PER_THREAD = 50_000  # With fewer, threads spend longer on waiting for each other than they save.
_LEAST_LOG_SHARE = -60.0  # Far below this, `exp` takes a slow path.
_LEAST_WEIGHT = 1e-6  # An entity whose triples all weigh nothing still needs a row.


# Gives the types of some entities, old or new.
TypesOf = Callable[[ndarray], ndarray]


class FoldIn:
    """For the rows of a scorer, or of any that extends it."""

    def __init__(self, scorer: Scorer, is_trained: ndarray, twins: Twins) -> None:
        """`is_trained` is an (entities,) mask, and `twins` are those of the trained graph."""
        trained = np.flatnonzero(is_trained)
        # The *rivals* are the sample that stands for all entities.
        self.rivals = np.sort(np.random.default_rng(0).choice(trained, min(len(trained), _RIVALS), replace=False))
        self.rival_rows, self.entities_per_rival = scorer.rows(ENTITY, self.rivals), len(trained) / len(self.rivals)
        self._twins = twins
        self.norm, self.longest = np.quantile(self.rival_rows.norm(dim=1).cpu().numpy(), [0.5, _LONGEST]).tolist()
        self._members = [FoldIn(member, is_trained, twins) for member in scorer.members]

    def rows(
        self,
        scorer: Scorer,
        triples: ndarray,
        count: int,
        types_of: TypesOf | None,
        weights: ndarray | None = None,
        *,
        is_refined: bool = True,
    ) -> Tensor:
        """(count, dim) on the host, for the entities whose ids follow the scorer's. One without a route gets zeros.

        `triples` are (n, 3), and `weights` (n,). With `types_of`, an answer only competes within its own type.
        """
        if self._members:
            pairs = zip(self._members, scorer.members, strict=True)
            return torch.cat([each.rows(member, triples, count, types_of, weights) for each, member in pairs], dim=1)
        # The model has learned from a graph that stores some facts twice, and expects the same of a new entity.
        triples, sources = self._twins.completed(triples)
        weights = np.ones(len(triples), np.float32) if weights is None else weights[sources]
        hops = np.append(0, hops_from_known(triples, scorer.entities, count))
        of_ends = hops[(triples[:, [HEAD, TAIL]] - scorer.entities + 1).clip(0)]
        if not (is_useful := of_ends.max(1) > 0).any():
            return torch.zeros(count, scorer.model.dim)
        with threads(min(torch.get_num_threads(), 1 + len(triples) // _TRIPLES_PER_THREAD)):
            problem = _Problem(self, scorer, triples[is_useful], weights[is_useful], count, types_of)
            rows = problem.first_rows(of_ends[is_useful])
            return (problem.refined(rows) if is_refined else rows).cpu()


def types_after(old: ndarray, new: ndarray) -> TypesOf:
    """From the types of the old entities, and of the new ones that follow them."""
    beyond = np.append(new, 0)
    return lambda ids: np.where(ids < len(old), old[ids.clip(max=len(old) - 1)], beyond[(ids - len(old)).clip(0)])


class _Examples(NamedTuple):
    """n examples, which have one relation row if the model needs that. Entities are rows of the problem's table."""

    positions: ndarray  # (n,) among all examples
    anchors: Tensor  # (n,)
    answers: Tensor  # (n,)
    weights: Tensor  # (n,)
    head_side: Tensor  # (1, n)
    operands: Tensor  # as `Model.query` takes them
    relation_row: int


class _Negatives(NamedTuple):
    rivals: Tensor  # (n, K) positions among them
    log_weights: Tensor  # (n, K) so that the K stand for all entities


class _Problem:
    """Its table has the triples' known entities, and then the new ones. Example i + n is triple i's head query."""

    def __init__(
        self, fold_in: FoldIn, scorer: Scorer, triples: ndarray, weights: ndarray, count: int, types_of: TypesOf | None
    ) -> None:
        self._fold_in, self._scorer, self._model, self._count = fold_in, scorer, scorer.model, count
        self._queries, self._answers = Queries.both_sides(triples)
        self._weights = np.tile(weights.clip(_LEAST_WEIGHT), 2)
        self._known = np.unique(self._answers[self._answers < scorer.entities])
        self._known_rows = scorer.rows(ENTITY, self._known)
        self._types = (types_of(self._answers), types_of(fold_in.rivals)) if types_of else None

    def first_rows(self, hops: ndarray) -> Tensor:
        """(count, dim) outwards from the known entities. `hops` has the (n, 2) distances of the triples' ends."""
        of_anchors, of_answers = hops.T.ravel(), hops[:, ::-1].T.ravel()
        # The examples that point away from the known entities, in waves by how far their answers are from those.
        outwards = np.flatnonzero(of_anchors < of_answers)
        outwards = outwards[np.argsort(of_answers[outwards], kind="stable")]
        table = torch.cat([self._known_rows, self._known_rows.new_zeros(self._count, self._model.dim)])
        for wave in np.split(outwards, np.flatnonzero(np.diff(of_answers[outwards])) + 1):
            for examples in self._examples(wave):
                # A projected query is in the space of its relation, so there the neighbour itself is the best guess.
                guesses = table[examples.anchors] if self._scorer.projects else self._vectors(examples, table)
                table.index_add_(0, examples.answers, guesses * examples.weights[:, None])
            distinct, positions = np.unique(self._local(self._answers[wave]), return_inverse=True)
            reached, totals = map(self._scorer.tensor, (distinct, np.bincount(positions, self._weights[wave])))
            if self._model.comparator is Comparator.DOT:
                table[reached] = torch.nn.functional.normalize(table[reached], eps=1e-30) * self._fold_in.norm
            else:
                table[reached] /= totals[:, None].float()
        return table[len(self._known) :]

    def refined(self, rows: Tensor) -> Tensor:
        """Adam treats each value by itself, so entities that share no triple do not affect each other."""
        parts = list(self._examples(np.argsort(self._queries.anchors >= self._scorer.entities, kind="stable")))
        # The query of a new anchor moves with its row, so its negatives are drawn again. A known one's stands still.
        are_moving = [bool((examples.anchors >= len(self._known)).any()) for examples in parts]
        table, negatives = torch.cat([self._known_rows, rows]), {}
        rows, grads = table[len(self._known) :], torch.empty_like(table)
        optimiser, rate = AdamW([rows.detach()]), _RATE * self._fold_in.norm / self._model.dim**0.5
        with progress("folding in", _STEPS, " steps", delay=1) as bar:
            for step in range(_STEPS):
                grads.zero_()
                for number, (examples, is_moving) in enumerate(zip(parts, are_moving, strict=True)):
                    if not step or (is_moving and not step % _STEPS_PER_DRAW):
                        negatives[number] = self._draw(examples, table, _NEGATIVES if is_moving else 1)
                    self._add_gradients(examples, negatives[number], table, grads)
                optimiser.apply([grads[len(self._known) :]], rate * (1 - step / _STEPS))
                if self._model.comparator is Comparator.DOT:  # A longer row would answer every query.
                    rows.renorm_(2, 0, self._fold_in.longest)
                bar.update()
        return rows

    def _local(self, entities: ndarray) -> ndarray:
        beyond = entities - self._scorer.entities
        return np.where(beyond < 0, np.searchsorted(self._known, entities), len(self._known) + beyond)

    def _examples(self, positions: ndarray) -> Iterator[_Examples]:
        scorer, edges = self._scorer, [0, len(positions)]
        relation_rows = scorer.relation_rows(self._queries.take(positions))
        if self._model.one_relation_per_chunk:
            order = np.argsort(relation_rows, kind="stable")
            positions, relation_rows = positions[order], relation_rows[order]
            edges[1:1] = np.flatnonzero(np.diff(relation_rows)) + 1
        for first, last in pairwise(edges):
            for start in range(first, last, _EXAMPLES_AT_ONCE):
                part = slice(start, min(last, start + _EXAMPLES_AT_ONCE))
                queries, answers = self._queries.take(positions[part]), self._answers[positions[part]]
                ids = (scorer.tensor(self._local(entities)) for entities in (queries.anchors, answers))
                sides, operands = scorer.tensor(queries.head_side)[None], scorer.operands(relation_rows[part]).float()
                weights = scorer.tensor(self._weights[positions[part]])
                yield _Examples(
                    positions[part], next(ids), next(ids), weights, sides, operands, int(relation_rows[start])
                )

    def _vectors(self, examples: _Examples, table: Tensor) -> Tensor:
        """(n, width) their queries."""
        return self._query(examples, table[examples.anchors])

    def _query(self, examples: _Examples, anchors: Tensor) -> Tensor:
        projected = self._scorer.projected(anchors[None], examples.relation_row)
        return self._model.query(projected, examples.operands, examples.head_side)[0]

    def _draw(self, examples: _Examples, table: Tensor, count: int) -> _Negatives:
        """At even steps through each query's softmax over the rivals. So a few stand for all, with little noise."""
        scorer, rivals, rows = self._scorer, self._fold_in.rivals, self._fold_in.rival_rows
        batch = QueryBatch(examples.positions, self._vectors(examples, table), examples.relation_row, None)
        scorer.compare_block(batch, rows, scores := rows.new_empty(1, len(examples.positions), len(rows)))
        scores, answers = scores[0], self._answers[examples.positions]
        own = np.searchsorted(rivals, answers).clip(max=len(rivals) - 1)
        has_own = np.flatnonzero(rivals[own] == answers)
        scores[scorer.tensor(has_own), scorer.tensor(own[has_own])] = MASKED
        if self._types:
            scores.masked_fill_(scorer.tensor(self._types[0][examples.positions, None] != self._types[1]), MASKED)
        best = scores.amax(1, keepdim=True)
        sums = (scores - best).clamp_(min=_LEAST_LOG_SHARE).exp_().cumsum_(1)
        places = (torch.arange(count, device=scorer.device) + 0.5) / count * sums[:, -1:]
        drawn, log_totals = torch.searchsorted(sums, places).clamp_(max=len(rows) - 1), best + sums[:, -1:].log()
        # Where every rival is masked, the total is too, and the negatives get no weight.
        drawn_scores = scores.gather(1, drawn).masked_fill_(best < MASKED / 2, 0)
        return _Negatives(drawn, log_totals - drawn_scores + math.log(self._fold_in.entities_per_rival / count))

    def _add_gradients(self, examples: _Examples, negatives: _Negatives, table: Tensor, grads: Tensor) -> None:
        model, count = self._model, len(examples.positions)
        ids, rivals = torch.cat([examples.anchors, examples.answers]), self._fold_in.rival_rows[negatives.rivals]

        def compared(queries: Tensor, candidates: Tensor) -> Tensor:
            projected = self._scorer.projected(candidates.reshape(1, -1, model.dim), examples.relation_row)
            return formulas.compare(model.comparator, queries[:, None], projected.view(count, -1, queries.shape[1]))

        def loss(rows: Tensor) -> Tensor:
            queries = self._query(examples, rows[:count])
            gaps = compared(queries, rivals) + negatives.log_weights - compared(queries, rows[count:])
            return torch.nn.functional.softplus(gaps.logsumexp(1)) @ examples.weights

        grads.index_add_(0, ids, formulas.differentiate(loss, table[ids])[1]()[0])
