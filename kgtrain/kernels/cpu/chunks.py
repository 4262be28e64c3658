"""The whole way from the tables to the loss and back, for one chunk of a batch after another.

Stage by stage, a batch's rows, scores and gradients leave the cache before the next stage reads them. One chunk's stay
there. Its three products also fetch the anchors, the answers and the candidates of the next chunk.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from kgtrain.jit import kernel
from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.cpu import comparators, losses, queries, uses
from kgtrain.kernels.cpu.products import PANEL, product
from kgtrain.kernels.types import Comparator

_L2 = Comparator.L2.value
# For literals, numba would compile the product once for each mix of them.
_FP32, _AS_STORED, _FLIPPED = np.False_, np.False_, np.True_


class Scratch(NamedTuple):
    """The memory for one chunk of S examples and N candidates."""

    queries: ndarray  # (1, S, width)
    d_queries: ndarray
    candidates: ndarray  # (1, N, width)
    d_candidates: ndarray
    answer_scores: ndarray  # (1, S)
    d_answer_scores: ndarray
    scores: ndarray  # (1, S, N)
    d_scores: ndarray
    query_totals: ndarray  # (1, S)
    candidate_totals: ndarray  # (1, N)
    for_queries: ndarray
    for_loss: ndarray
    panel: ndarray

    @classmethod
    def of(cls, buffers: Buffers, comparator: Comparator, size: int, count: int, width: int) -> "Scratch":
        """Arrays that are never needed together share their memory, so that less of the cache goes to them."""
        grads, scores = buffers.array("gradients", 1, max(size, count), width), buffers.array("scores", 1, size, count)
        return cls(
            queries=buffers.array("queries", 1, size, width),
            d_queries=grads[:, :size],
            candidates=buffers.array("candidates", 1, count, width),
            d_candidates=grads[:, :count],
            answer_scores=buffers.array("answer scores", 1, size),
            d_answer_scores=buffers.array("answer scores gradient", 1, size),
            scores=scores,
            d_scores=buffers.array("scores gradient", 1, size, count) if comparator is Comparator.L2 else scores,
            query_totals=buffers.array("query totals", 1, size),
            candidate_totals=buffers.array("candidate totals", 1, count),
            for_queries=buffers.array("query scratch", queries.SCRATCH_ROWS, width),
            for_loss=buffers.array("loss scratch", losses.SCRATCH_ROWS, count),
            panel=buffers.array("panel", *PANEL),
        )


@kernel
def _loss(costs: losses.Costs, contrast: tuple[ndarray, ...], first: int, scratch: Scratch) -> float:
    scores = scratch.answer_scores, scratch.d_answer_scores, scratch.scores, scratch.d_scores
    if costs.is_softmax:
        return losses.softmax(costs, *scores, contrast, first, scratch.for_loss)
    return losses.per_negative(costs, *scores, contrast, first, scratch.for_loss)


@kernel
def differentiate(
    rule: queries.Rule,
    costs: losses.Costs,
    entities: uses.Trace,
    relations: uses.Trace,
    head_side: ndarray,
    contrast: tuple[ndarray, ...],
    penalises_candidates: bool,
    scratch: Scratch,
) -> float:
    """Give every use its gradient, for a dot product or an L2 distance. Gives the loss with the penalty."""
    (_, size, count), batch, total = scratch.scores.shape, len(head_side), 0.0
    examples, no_relation_queries = (rule, entities, relations, head_side, scratch.for_queries), scratch.queries[:0]
    is_l2, table, positions = rule.comparator == _L2, entities.source, entities.positions
    for chunk in range(batch // size):
        first, first_candidate = chunk * size, 2 * batch + chunk * count
        next_anchors = table, positions[first + size : batch][:size]
        next_answers = table, positions[batch + first + size : 2 * batch][:size]
        next_candidates = table, positions[first_candidate + count :][:count]

        queries.forward(*examples, first, scratch.queries, scratch.answer_scores, no_relation_queries)
        uses.take(entities, first_candidate, scratch.candidates)
        product(
            _FP32,
            scratch.queries,
            _AS_STORED,
            scratch.candidates,
            _FLIPPED,
            scratch.panel,
            scratch.scores,
            next_answers,
        )
        if is_l2:
            comparators.products_to_distances(
                scratch.queries, scratch.candidates, scratch.candidate_totals[0], scratch.scores
            )
        total += _loss(costs, contrast, first, scratch)
        if is_l2:
            comparators.divide_by_distances(
                scratch.scores, scratch.d_scores, scratch.query_totals, scratch.candidate_totals
            )

        product(
            _FP32,
            scratch.d_scores,
            _FLIPPED,
            scratch.queries,
            _AS_STORED,
            scratch.panel,
            scratch.d_candidates,
            next_candidates,
        )
        if is_l2:
            comparators.subtract_multiples(scratch.candidates, scratch.d_candidates, scratch.candidate_totals)
        total += uses.give(entities, first_candidate, scratch.d_candidates, penalises_candidates)

        product(
            _FP32,
            scratch.d_scores,
            _AS_STORED,
            scratch.candidates,
            _AS_STORED,
            scratch.panel,
            scratch.d_queries,
            next_anchors,
        )
        if is_l2:
            comparators.subtract_multiples(scratch.queries, scratch.d_queries, scratch.query_totals)
        total += queries.backward(*examples, first, scratch.d_queries, scratch.d_answer_scores, no_relation_queries)
    return total
