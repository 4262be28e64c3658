"""Every operation of a step and of ranking, in plain torch. It runs on any device and is the oracle of the others.

Shapes are fixed and no value is read back, so a step never waits for a GPU. C is the number of chunks, S the queries in
a chunk and N the candidates that they share. Results go into the caller's buffers, which are contiguous.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from kgtrain.devices.choosing import bus_for
from kgtrain.kernels import formulas
from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.formulas import differentiate
from kgtrain.kernels.lookup import Lookup, runs_of
from kgtrain.kernels.types import (
    ADAGRAD_EPSILON,
    TINY_SQUARE,
    Band,
    Comparator,
    Contrast,
    Loss,
    MergedGradients,
    QueryRule,
    QueryVectors,
    Runs,
    ValueAndGrad,
)

# Bounds the queries x candidates x width temporary of a distance that no matrix product gives.
_PIECE_FLOATS = 2**23


def _squared(grads: Tensor, width: int) -> Tensor:
    """For accumulators of this width: each square, or the mean of a row's."""
    return grads.square() if width > 1 else grads.square().mean(1, keepdim=True)


class Kernels:
    """The reference implementation. Tuned subclasses replace single operations."""

    name = "reference"
    lookup: type[Lookup] = Lookup
    fuses_queries = False

    def __init__(self, device: torch.device, *, bf16: bool = False) -> None:
        self.device = device
        self.bf16 = bf16
        self.buffers = Buffers(device)
        self.bus = bus_for(device)
        # Losses and penalties add up here, so that no step waits for its own. Only the total has a meaning.
        self.tally = torch.zeros(1, dtype=torch.float64, device=device)

    def add_to_tally(self, value: Tensor | float) -> None:
        self.tally[:1].add_(value)

    # Table rows

    def gather(self, table: Tensor, ids: Tensor, out: Tensor) -> None:
        """Copy rows (n,) of a (rows, width) table into (n, width). Off the CPU, id -1 leaves its row undefined."""
        torch.index_select(table, 0, ids.clamp(min=0), out=out)

    def merge(self, ids: Tensor, grads: Tensor, square_width: int) -> MergedGradients:
        """Sum the (n, width) gradients of repeated (n,) ids. May overwrite `grads`.

        Their squares are summed too, unless `square_width` is 0.
        """
        runs = runs_of(ids, len(ids))
        merged = MergedGradients(runs.ids, torch.empty_like(grads), grads.new_empty(len(ids), square_width))
        self.sum_runs(runs, grads, merged.sums, merged.squares)
        return merged

    def sum_runs(self, runs: Runs, grads: Tensor, sums: Tensor, squares: Tensor) -> None:
        """Fill in the `sums` and `squares` of `MergedGradients` for m runs, from their uses' (n, width) gradients."""
        sums.zero_().index_add_(0, runs.of_use, grads)
        if squares.shape[1]:
            squares.zero_().index_add_(0, runs.of_use, _squared(grads, squares.shape[1]))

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

    def adagrad_span(
        self, weights: Tensor, accumulators: Tensor, gradients: MergedGradients, span: Tensor, lr: Tensor
    ) -> None:
        """`adagrad` for the entries from `span[0]` up to `span[1]`. Only the device knows those two."""
        entries = torch.arange(len(gradients.ids), device=self.device)
        ids = torch.where((entries >= span[0]) & (entries < span[1]), gradients.ids, -1)
        self.adagrad(weights, accumulators, gradients._replace(ids=ids), lr)

    # Queries. The reference is the models' own torch code under autograd, so only subclasses set `fuses_queries`.

    def queries(
        self,
        rule: QueryRule,
        entities: Lookup,
        relations: Lookup,
        head_side: Tensor,
        examples: range,
        out: QueryVectors,
    ) -> None:
        """Look up the rows of some of a batch's B examples, drop values out, and fill in what the examples ask.

        Example i has uses i and B + i of the entities, as its anchor and its answer, and use i of the relations.
        (B,) `head_side` marks those that ask for a head.
        """
        raise NotImplementedError

    def queries_backward(
        self,
        rule: QueryRule,
        entities: Lookup,
        relations: Lookup,
        head_side: Tensor,
        examples: range,
        out: QueryVectors,
    ) -> None:
        """Give those uses their gradients, as `Lookup.give` does. May overwrite the gradients in `out`."""
        raise NotImplementedError

    # Comparators

    def operand_type(self, comparator: Comparator) -> torch.dtype:
        """In which `compare` is fastest to take its inputs, and `compare_backward` the scores' gradient."""
        return torch.float32

    def scores(self, comparator: Comparator, name: str, *shape: int) -> ValueAndGrad:
        """Buffers for the output of `compare` and for its gradient."""
        return self.buffers.with_grad(name, *shape, grad_dtype=self.operand_type(comparator))

    def matmul(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        """A batch of matrix products, in the chosen precision. The inputs may be transposed views."""
        if self.bf16 and self.device.type == "cuda":
            torch.bmm(left.bfloat16(), right.bfloat16(), out_dtype=torch.float32, out=out)
        elif self.bf16:
            out.copy_(torch.bmm(left.bfloat16(), right.bfloat16()))
        else:
            torch.bmm(left, right, out=out)

    def compare(self, comparator: Comparator, queries: Tensor, candidates: Tensor, out: Tensor) -> None:
        """Score (C, S, width) queries against (C, N, width) candidates into (C, S, N)."""
        if comparator is Comparator.DOT:
            self.matmul(queries, candidates.mT, out)
        elif comparator is Comparator.L2:
            self._l2(queries, candidates, out)
        else:
            self._distances(comparator, queries, candidates, out)

    def compare_backward(
        self, comparator: Comparator, queries: ValueAndGrad, candidates: ValueAndGrad, scores: ValueAndGrad
    ) -> None:
        """Set the gradients of both inputs of `compare`. May overwrite that of the scores."""
        if comparator is Comparator.DOT:
            self._product_backward(queries, candidates, scores.grad)
        elif comparator is Comparator.L2:
            self._l2_backward(queries, candidates, scores)
        else:
            self._distances_backward(comparator, queries, candidates, scores.grad)

    def _product_backward(self, queries: ValueAndGrad, candidates: ValueAndGrad, grad: Tensor) -> None:
        self.matmul(grad, candidates.value, queries.grad)
        self.matmul(grad.mT, queries.value, candidates.grad)

    def _l2(self, queries: Tensor, candidates: Tensor, out: Tensor) -> None:
        self.matmul(queries, candidates.mT, out)
        out.mul_(-2).add_(queries.square().sum(-1)[:, :, None]).add_(candidates.square().sum(-1)[:, None, :])
        out.clamp_(min=TINY_SQUARE).sqrt_().neg_()

    def _l2_backward(self, queries: ValueAndGrad, candidates: ValueAndGrad, scores: ValueAndGrad) -> None:
        """With w = gradient / distance, a query's gradient is the sum of w x (candidate - query)."""
        ratios = torch.where(scores.value.square() > 2 * TINY_SQUARE, scores.grad / -scores.value, 0)
        self._product_backward(queries, candidates, ratios)
        queries.grad.addcmul_(queries.value, ratios.sum(2)[..., None], value=-1)
        candidates.grad.addcmul_(candidates.value, ratios.sum(1)[..., None], value=-1)

    @staticmethod
    def _pieces(queries: Tensor, candidates: Tensor) -> Iterator[slice]:
        size = max(1, _PIECE_FLOATS // queries.numel())
        return (slice(start, start + size) for start in range(0, candidates.shape[1], size))

    def _distances(self, comparator: Comparator, queries: Tensor, candidates: Tensor, out: Tensor) -> None:
        for piece in self._pieces(queries, candidates):
            out[:, :, piece] = formulas.compare(comparator, queries[:, :, None], candidates[:, None, piece])

    def _distances_backward(
        self, comparator: Comparator, queries: ValueAndGrad, candidates: ValueAndGrad, grad: Tensor
    ) -> None:
        queries.grad.zero_()
        for piece in self._pieces(queries.value, candidates.value):
            _, backward = differentiate(
                lambda q, c: formulas.compare(comparator, q[:, :, None], c[:, None]),
                queries.value,
                candidates.value[:, piece],
            )
            query_grad, candidates.grad[:, piece] = backward(grad[:, :, piece])
            queries.grad.add_(query_grad)

    def compare_pairs(self, comparator: Comparator, queries: Tensor, answers: Tensor, out: Tensor) -> None:
        """Score each of (n, width) queries against its own answer into (n,)."""
        out.copy_(formulas.compare(comparator, queries, answers))

    def compare_pairs_backward(
        self, comparator: Comparator, queries: ValueAndGrad, answers: ValueAndGrad, scores: ValueAndGrad
    ) -> None:
        """Add to the queries' gradient, and set the answers'."""
        _, backward = differentiate(lambda q, a: formulas.compare(comparator, q, a), queries.value, answers.value)
        query_grad, answer_grad = backward(scores.grad)
        queries.grad.add_(query_grad)
        answers.grad.copy_(answer_grad)

    # Losses and ranks

    def loss(
        self, kind: Loss, positive: ValueAndGrad | None, negative: ValueAndGrad, contrast: Contrast, first: int
    ) -> None:
        """Tally the loss of a batch's examples from `first` on, and set the gradients of the comparator's outputs.

        Those are (C, S) for the answers and (C, S, N) for the candidates. For a softmax, `positive` may be None: an
        answer's id is then its column among the candidates.
        """
        scores = negative.value.flatten(0, 1)
        examples = torch.arange(first, first + len(scores), device=self.device)
        groups = examples // (len(contrast.weights) // len(contrast.candidate_ids))
        parts = zip(contrast, (examples, groups, groups, examples), strict=True)
        of_examples = Contrast(*(part.index_select(0, rows) if len(part) > 1 else part for part, rows in parts))
        operands = [negative, positive] if positive else [negative]
        value, backward = differentiate(
            lambda n, p=None: formulas.loss(kind, p, n, of_examples),
            *(operand.value.flatten(0, 1) for operand in operands),
        )
        for operand, grad in zip(operands, backward(), strict=True):
            operand.grad.copy_(grad.view_as(operand.grad))
        self.add_to_tally(value)

    def count_ahead(self, scores: Tensor, band: Band) -> tuple[Tensor, Tensor]:
        """Set (n, m) scores against each row's band. Unlike a step's operations, this waits for the device.

        Gives (n, 3) counts of the scores that are above it, level with its centre, and not finite. Also gives the
        (k, 2) cells that are within it, and may be on either side.
        """
        gaps, widths = scores - band.centres[:, None], band.fixed[:, None] + band.slopes[:, None] * band.norms
        is_within = gaps.abs() <= widths
        is_level = is_within & ((band.row_keys[:, None] == band.column_keys) | (widths == 0))
        counts = torch.stack([test.sum(1) for test in (gaps > widths, is_level, ~scores.isfinite())], dim=1)
        return counts, (is_within & ~is_level).nonzero()
