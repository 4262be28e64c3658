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
def _loss(costs: losses.Costs, contrast: tuple[ndarray, ...], first: int, own: Scratch) -> float:
    scores = own.answer_scores, own.d_answer_scores, own.scores, own.d_scores
    if costs.is_softmax:
        return losses.softmax(costs, *scores, contrast, first, own.for_loss)
    return losses.per_negative(costs, *scores, contrast, first, own.for_loss)


@kernel
def differentiate(
    rule: queries.Rule,
    costs: losses.Costs,
    entities: uses.Trace,
    relations: uses.Trace,
    head_side: ndarray,
    contrast: tuple[ndarray, ...],
    penalises_candidates: bool,
    own: Scratch,
) -> float:
    """Give every use its gradient, for a dot product or an L2 distance. Gives the loss with the penalty."""
    (_, size, count), batch, total = own.scores.shape, len(head_side), 0.0
    examples, no_relation_queries = (rule, entities, relations, head_side, own.for_queries), own.queries[:0]
    is_l2, table, positions = rule.comparator == _L2, entities.source, entities.positions
    for chunk in range(batch // size):
        first, first_candidate = chunk * size, 2 * batch + chunk * count
        next_anchors = table, positions[first + size : batch][:size]
        next_answers = table, positions[batch + first + size : 2 * batch][:size]
        next_candidates = table, positions[first_candidate + count :][:count]

        queries.forward(*examples, first, own.queries, own.answer_scores, no_relation_queries)
        uses.take(entities, first_candidate, own.candidates)
        product(_FP32, own.queries, _AS_STORED, own.candidates, _FLIPPED, own.panel, own.scores, next_answers)
        if is_l2:
            comparators.products_to_distances(own.queries, own.candidates, own.candidate_totals[0], own.scores)
        total += _loss(costs, contrast, first, own)
        if is_l2:
            comparators.divide_by_distances(own.scores, own.d_scores, own.query_totals, own.candidate_totals)

        product(_FP32, own.d_scores, _FLIPPED, own.queries, _AS_STORED, own.panel, own.d_candidates, next_candidates)
        if is_l2:
            comparators.subtract_multiples(own.candidates, own.d_candidates, own.candidate_totals)
        total += uses.give(entities, first_candidate, own.d_candidates, penalises_candidates)

        product(_FP32, own.d_scores, _AS_STORED, own.candidates, _AS_STORED, own.panel, own.d_queries, next_anchors)
        if is_l2:
            comparators.subtract_multiples(own.queries, own.d_queries, own.query_totals)
        total += queries.backward(*examples, first, own.d_queries, own.d_answer_scores, no_relation_queries)
    return total
