"""Every operation of a step and of ranking, in plain torch. It runs on any device and is the oracle of the others.

Shapes are fixed and no value is read back, so a step never waits for a GPU. C is the number of chunks, S the queries in
a chunk and N the candidates that they share. Results go into the caller's buffers, which are contiguous.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from kgtrain.kernels import formulas
from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.devices import bus_for
from kgtrain.kernels.hashing import random_words
from kgtrain.kernels.types import (
    ADAGRAD_EPSILON,
    TINY_SQUARE,
    Comparator,
    Contrast,
    Flow,
    Loss,
    MergedGradients,
    QueryForm,
)

# Bounds the queries x candidates x width temporary of a distance that no matrix product gives.
_PIECE_FLOATS = 2**23


def _differentiate(
    function: Callable[..., Tensor], *inputs: Tensor
) -> tuple[Tensor, Callable[..., tuple[Tensor, ...]]]:
    """The function's value, and its backward pass: from the value's gradient to one gradient per input."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        value = function(*leaves)
    return value.detach(), lambda grad=None: torch.autograd.grad(value, leaves, grad, materialize_grads=True)


def _squared(grads: Tensor, width: int) -> Tensor:
    """For accumulators of this width: each square, or the mean of a row's."""
    return grads.square() if width > 1 else grads.square().mean(1, keepdim=True)


class Kernels:
    """The reference implementation. Tuned subclasses replace single operations."""

    name = "reference"
    fused_queries: frozenset[QueryForm] = frozenset()

    def __init__(self, device: torch.device, *, bf16: bool = False) -> None:
        self.device = device
        self.bf16 = bf16
        self.buffers = Buffers(device)
        self.bus = bus_for(device)

    # Table rows

    def gather(self, table: Tensor, ids: Tensor, out: Tensor) -> None:
        """Copy rows (n,) of a (rows, width) table into (n, width)."""
        torch.index_select(table, 0, ids, out=out)

    def merge(self, ids: Tensor, grads: Tensor, square_width: int) -> MergedGradients:
        """Sum the (n, width) gradients of repeated (n,) ids. May overwrite `grads`.

        Their squares are summed too, unless `square_width` is 0. Off the CPU, the distinct ids come first and in
        ascending order, so that only those need cross the bus.
        """
        ordered, order, segment = self._segments(ids)
        grads = grads.index_select(0, order)
        sums = torch.zeros_like(grads).index_add_(0, segment, grads)
        squares = grads.new_zeros(len(ids), square_width)
        if square_width:
            squares.index_add_(0, segment, _squared(grads, square_width))
        return MergedGradients(torch.full_like(ids, -1).scatter_(0, segment, ordered), sums, squares)

    @staticmethod
    def _segments(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The sorted ids, their former positions, and the number of the run of equal ids that each is in."""
        ordered, order = ids.sort(stable=True)
        return ordered, order, (ordered != torch.cat([ordered[:1], ordered[:-1]])).cumsum(0)

    def adagrad(self, weights: Tensor, accumulators: Tensor, gradients: MergedGradients, lr: float | Tensor) -> None:
        """Update (rows, width) weights and their (rows, 1) or (rows, width) accumulators in place."""
        if weights.device.type == "cpu":
            # Even adding zero to a row could undo another process's write to it.
            live_entries = gradients.ids >= 0
            gradients = MergedGradients(*(part[live_entries] for part in gradients))
        live, ids = gradients.ids[:, None] >= 0, gradients.ids.clamp(min=0)
        squares = gradients.squares if gradients.squares.shape[1] else _squared(gradients.sums, accumulators.shape[1])
        squares = torch.where(live, squares, 0)
        # Dividing by a private copy means that a lost concurrent write cannot cause an oversized step.
        totals = accumulators.index_select(0, ids) + squares
        accumulators.index_add_(0, ids, squares)
        weights.index_add_(0, ids, torch.where(live, -lr * gradients.sums / (totals.sqrt() + ADAGRAD_EPSILON), 0))

    def dropout(self, values: Tensor, rate: float, key: Tensor, out: Tensor) -> None:
        """Zero a share of the values and scale up the rest. The same key gives the same mask, for the backward pass."""
        kept = random_words(key, values.numel()).view(values.shape) >= int(rate * 2**32)
        torch.mul(values, kept / (1 - rate), out=out)

    def penalise(self, flow: Flow, weights: Tensor, power: float, is_complex: bool) -> Tensor | float:
        """The penalty of (n, width) rows with (n,) weights. Its gradient is added to the rows'."""
        value, backward = _differentiate(lambda x: formulas.penalty(x, weights, power, is_complex), flow.value)
        flow.grad.add_(backward()[0])
        return value

    # Queries. The models' own torch code is the reference, so only subclasses list `fused_queries`.

    def query(self, form: QueryForm, entities: Tensor, relations: Tensor, reverse: Tensor, out: Tensor) -> None:
        """Combine (n, width) entity and relation rows; (n,) `reverse` marks the queries that ask for a head."""
        raise NotImplementedError(form)

    def query_backward(self, form: QueryForm, entities: Flow, relations: Flow, reverse: Tensor, grad: Tensor) -> None:
        """Set the gradients of both inputs of `query`."""
        raise NotImplementedError(form)

    # Comparators

    def matmul(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        """A batch of matrix products, in the chosen precision. The inputs may be transposed views."""
        if self.bf16 and self.device.type == "cuda":
            out.copy_(torch.bmm(left.bfloat16(), right.bfloat16(), out_dtype=torch.float32))
        elif self.bf16:
            out.copy_(torch.bmm(left.bfloat16(), right.bfloat16()))
        else:
            torch.bmm(left, right, out=out)

    def compare(self, comparator: Comparator, queries: Tensor, candidates: Tensor, out: Tensor) -> None:
        """Score (C, S, width) queries against (C, N, width) candidates into (C, S, N)."""
        if comparator in (Comparator.DOT, Comparator.L2):
            self.matmul(queries, candidates.mT, out)
            if comparator is Comparator.L2:
                self._products_to_distances(queries, candidates, out)
        else:
            self._distances(comparator, queries, candidates, out)

    def compare_backward(self, comparator: Comparator, queries: Flow, candidates: Flow, scores: Flow) -> None:
        """Set the gradients of both inputs of `compare`. May overwrite that of the scores."""
        if comparator is Comparator.DOT:
            self._product_backward(queries, candidates, scores.grad)
        elif comparator is Comparator.L2:
            # With w = gradient / distance, a query's gradient is the sum of w x (candidate - query).
            query_totals, candidate_totals = self._divide_by_distances(scores)
            self._product_backward(queries, candidates, scores.grad)
            queries.grad.addcmul_(queries.value, query_totals[..., None], value=-1)
            candidates.grad.addcmul_(candidates.value, candidate_totals[..., None], value=-1)
        else:
            self._distances_backward(comparator, queries, candidates, scores.grad)

    def _product_backward(self, queries: Flow, candidates: Flow, grad: Tensor) -> None:
        self.matmul(grad, candidates.value, queries.grad)
        self.matmul(grad.mT, queries.value, candidates.grad)

    def _products_to_distances(self, queries: Tensor, candidates: Tensor, out: Tensor) -> None:
        out.mul_(-2).add_(queries.square().sum(-1)[:, :, None]).add_(candidates.square().sum(-1)[:, None, :])
        out.clamp_(min=TINY_SQUARE).sqrt_().neg_()

    def _divide_by_distances(self, scores: Flow) -> tuple[Tensor, Tensor]:
        """Divide the gradient in place, and give its sums per query (C, S) and per candidate (C, N)."""
        scores.grad.copy_(torch.where(scores.value.square() > 2 * TINY_SQUARE, scores.grad / -scores.value, 0))
        return scores.grad.sum(2), scores.grad.sum(1)

    @staticmethod
    def _pieces(queries: Tensor, candidates: Tensor) -> Iterator[slice]:
        size = max(1, _PIECE_FLOATS // queries.numel())
        return (slice(start, start + size) for start in range(0, candidates.shape[1], size))

    def _distances(self, comparator: Comparator, queries: Tensor, candidates: Tensor, out: Tensor) -> None:
        for piece in self._pieces(queries, candidates):
            out[:, :, piece] = formulas.compare(comparator, queries[:, :, None], candidates[:, None, piece])

    def _distances_backward(self, comparator: Comparator, queries: Flow, candidates: Flow, grad: Tensor) -> None:
        queries.grad.zero_()
        for piece in self._pieces(queries.value, candidates.value):
            _, backward = _differentiate(
                lambda q, c: formulas.compare(comparator, q[:, :, None], c[:, None]),
                queries.value,
                candidates.value[:, piece],
            )
            query_grad, candidates.grad[:, piece] = backward(grad[:, :, piece])
            queries.grad.add_(query_grad)

    def compare_pairs(self, comparator: Comparator, queries: Tensor, answers: Tensor, out: Tensor) -> None:
        """Score each of (n, width) queries against its own answer into (n,)."""
        out.copy_(formulas.compare(comparator, queries, answers))

    def compare_pairs_backward(self, comparator: Comparator, queries: Flow, answers: Flow, scores: Flow) -> None:
        """Add to the queries' gradient, and set the answers'."""
        _, backward = _differentiate(lambda q, a: formulas.compare(comparator, q, a), queries.value, answers.value)
        query_grad, answer_grad = backward(scores.grad)
        queries.grad.add_(query_grad)
        answers.grad.copy_(answer_grad)

    # Losses and ranks

    def loss(self, kind: Loss, positive: Flow, negative: Flow, contrast: Contrast) -> Tensor | float:
        """The total loss of answer scores (C, S) and candidate scores (C, S, N). Sets the gradients of both."""
        value, backward = _differentiate(
            lambda p, n: formulas.loss(kind, p, n, contrast), positive.value, negative.value
        )
        for scores, grad in zip((positive, negative), backward(), strict=True):
            scores.grad.copy_(grad)
        return value

    def count_rivals(self, scores: Tensor, first: int, thresholds: Tensor) -> Tensor:
        """For (n, N) scores from column `first` on: (n, 3) counts above and at a row's threshold, and not finite."""
        scores, thresholds = scores[:, first:], thresholds[:, None]
        tests = (scores > thresholds, scores == thresholds, ~scores.isfinite())
        return torch.stack([test.sum(1) for test in tests], dim=1)
