"""The stages of a step. Each computes its output now and leaves its backward pass on a tape."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from kgtrain.kernels import Kernels
from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.lookup import Lookup
from kgtrain.kernels.matrices import MatrixKernels
from kgtrain.kernels.types import Contrast, Loss, QueryForm, QueryRule, QueryVectors, RowRules, Rows, Uses, ValueAndGrad
from kgtrain.models import Model


class Stages:
    """A stage's backward pass sets the gradients of its inputs, so no buffer needs zeroing first."""

    def __init__(self, model: Model, kernels: Kernels) -> None:
        self.model = model
        self.kernels = kernels
        self.buffers = Buffers(kernels.device)
        self._tape: list[Callable[[], None]] = []
        self._lookup_buffers: dict[str, Buffers] = defaultdict(lambda: Buffers(kernels.device))
        self._in_order = cache(lambda count: torch.arange(count, device=kernels.device))

    def backward(self) -> None:
        while self._tape:
            self._tape.pop()()

    def autograd(self, name: str, function: Callable[..., Tensor], *inputs: ValueAndGrad) -> ValueAndGrad:
        """Any torch code as a stage."""
        return self.autograd_outputs(name, lambda *values: [function(*values)], *inputs)[0]

    def autograd_outputs(
        self, name: str, function: Callable[..., Sequence[Tensor]], *inputs: ValueAndGrad
    ) -> list[ValueAndGrad]:
        leaves = [operand.value.detach().requires_grad_() for operand in inputs]
        with torch.enable_grad():
            values = function(*leaves)
        grads = [self.buffers.get(f"{name} gradient {number}", *value.shape) for number, value in enumerate(values)]

        def fill() -> None:
            for operand, grad in zip(
                inputs, torch.autograd.grad(values, leaves, grads, materialize_grads=True), strict=True
            ):
                operand.grad.copy_(grad)

        self._tape.append(fill)
        return [ValueAndGrad(value.detach().contiguous(), grad) for value, grad in zip(values, grads, strict=True)]

    def branch(self, name: str, operand: ValueAndGrad) -> ValueAndGrad:
        """The same values for a second use. Branch before the first use, whose gradient this then adds to."""
        second = ValueAndGrad(operand.value, self.buffers.get(f"{name} gradient", *operand.value.shape))

        def add() -> None:
            operand.grad.add_(second.grad)

        self._tape.append(add)
        return second

    def take(
        self,
        name: str,
        lookup: Lookup,
        part: range,
        chunks: int,
        *,
        penalised: bool = True,
        dtype: torch.dtype = torch.float32,
    ) -> ValueAndGrad:
        """The (chunks, n / chunks, width) rows of n uses, after dropout. The backward pass adds their penalty."""
        rows = lookup.take(name, part, chunks, dtype)
        self._tape.append(lambda: lookup.give(part, rows.grad, penalised))
        return rows

    def take_all(self, lookup: Lookup) -> ValueAndGrad:
        """(n, width)"""
        return self.take("all", lookup, range(len(lookup.uses.ids)), 1).view(-1, lookup.width)

    def look_up(self, name: str, vectors: ValueAndGrad, uses: Uses, rules: RowRules) -> Lookup:
        """(n, width) vectors as a table whose rows are each used once, in order."""
        rows = Rows(vectors.value, uses.ids)
        lookup = self.kernels.lookup(self.kernels, self._lookup_buffers[name], rules, rows, uses)

        def fill() -> None:
            vectors.grad.copy_(lookup.merged().sums)

        self._tape.append(fill)
        return lookup

    def fused_queries(
        self,
        form: QueryForm,
        entities: Lookup,
        relations: Lookup,
        head_side: Tensor,
        examples: range,
        chunks: int,
        predicts: bool,
    ) -> QueryVectors:
        """`take`, `queries`, `compare_answers` and, if it `predicts` relations, `relation_queries`, in one kernel."""
        model, kernels = self.model, self.kernels
        rule = QueryRule(form, model.comparator, model.config.reciprocal, model.config.phase_scale)
        out = self._query_buffers(examples, chunks, entities.width, predicts)
        kernels.queries(rule, entities, relations, head_side, examples, out)
        self._tape.append(lambda: kernels.queries_backward(rule, entities, relations, head_side, examples, out))
        return out

    def matrix_queries(
        self, entities: Lookup, matrices: ValueAndGrad, head_side: Tensor, examples: range
    ) -> QueryVectors:
        """`take`, `queries` and `compare_answers` in one kernel, for h M t and (C, 1, dim * dim) matrices."""
        kernels, asked = self._matrix_kernels, (head_side, self.model.config.reciprocal, examples)
        out = self._query_buffers(examples, len(matrices.value), entities.width, predicts=False)
        kernels.matrix_queries(entities, matrices.value, *asked, out)
        self._tape.append(lambda: kernels.matrix_queries_backward(entities, matrices, *asked, out))
        return out

    def _query_buffers(self, examples: range, chunks: int, width: int, predicts: bool) -> QueryVectors:
        shape, dtype = (chunks, len(examples) // chunks), self.kernels.operand_type(self.model.comparator)
        return QueryVectors(
            self.buffers.with_grad("queries", *shape, width, dtype=dtype),
            self.buffers.with_grad("answer scores", *shape),
            self.buffers.with_grad("relation queries", *shape, width, dtype=dtype) if predicts else None,
        )

    def mix(self, weights: ValueAndGrad, rows: ValueAndGrad) -> ValueAndGrad:
        """(C, 1, width) sums of (n, width) rows, with (C, 1, n) weights."""
        weights = weights.view(-1, len(rows.value))
        mixed = self.buffers.with_grad("mixed", len(weights.value), rows.value.shape[1])
        torch.mm(weights.value, rows.value, out=mixed.value)

        def fill() -> None:
            torch.mm(mixed.grad, rows.value.T, out=weights.grad)
            torch.mm(weights.value.T, mixed.grad, out=rows.grad)

        self._tape.append(fill)
        return mixed.view(len(weights.value), 1, -1)

    def fused_projection(self, entities: Lookup, projections: Lookup, batch: int, chunks: range) -> Lookup:
        """`take` and `project` for all uses of these chunks, in one kernel.

        It gives a lookup with the same uses, of which use i is row i. Their dropout and penalty are seen to here.
        """
        kernels, buffers, uses = self._matrix_kernels, self._lookup_buffers["projected"], entities.uses
        vectors = buffers.get("vectors", len(uses.ids), projections.width // entities.width)
        rows = Rows(vectors, self._in_order(len(vectors)))
        projected = self.kernels.lookup(
            self.kernels, buffers, RowRules(), rows, Uses(rows.positions, uses.lr, uses.dropout_key)
        )
        kernels.project(entities, projections, batch, chunks, vectors)
        self._tape.append(lambda: kernels.project_backward(entities, projections, batch, chunks, projected.grads))
        return projected

    @property
    def _matrix_kernels(self) -> MatrixKernels:
        assert isinstance(self.kernels, MatrixKernels)
        return self.kernels

    def project(self, name: str, entities: ValueAndGrad, projections: ValueAndGrad) -> ValueAndGrad:
        """(C or 1, n, dim) entities in the space of each of C chunks' relation."""

        def project(rows: Tensor, matrices: Tensor) -> Tensor:
            return self.model.project(rows.expand(len(matrices), -1, -1), matrices)

        return self.autograd(name, project, entities, projections)

    def queries(
        self, anchors: ValueAndGrad, relations: ValueAndGrad, shared: list[ValueAndGrad], head_side: Tensor
    ) -> ValueAndGrad:
        """(C, S, width)"""

        def build(entities: Tensor, *rows: Tensor) -> Tensor:
            return self.model.query(entities, self.model.relation_operand(*rows), head_side)

        return self.autograd("queries", build, anchors, relations, *shared)

    def relation_queries(self, anchors: ValueAndGrad, answers: ValueAndGrad, head_side: Tensor) -> ValueAndGrad:
        """(C, S, relation width) queries that ask for each example's relation row. It comes before any other use."""

        def build(anchor: Tensor, answer: Tensor) -> Tensor:
            if not self.model.config.reciprocal:
                swap = head_side[..., None]
                anchor, answer = torch.where(swap, answer, anchor), torch.where(swap, anchor, answer)
            return self.model.relation_query(anchor, answer)

        return self.autograd(
            "relation queries", build, self.branch("anchors", anchors), self.branch("answers", answers)
        )

    def compare_answers(self, queries: ValueAndGrad, answers: ValueAndGrad) -> ValueAndGrad:
        """(C, S) outputs of the comparator. Its backward pass adds to the queries' gradient, which `contrast` sets."""
        comparator = self.model.comparator
        scores = self.buffers.with_grad("answer scores", *queries.value.shape[:2])
        flat = scores.view(-1)
        queries, answers = queries.view(len(flat.value), -1), answers.view(len(flat.value), -1)
        self.kernels.compare_pairs(comparator, queries.value, answers.value, flat.value)
        self._tape.append(lambda: self.kernels.compare_pairs_backward(comparator, queries, answers, flat))
        return scores

    def contrast(
        self,
        name: str,
        loss: Loss,
        queries: ValueAndGrad,
        candidates: ValueAndGrad,
        contrast: Contrast,
        first: int,
        answer_scores: ValueAndGrad | None = None,
    ) -> None:
        """The loss of (C, S, width) queries against (C or 1, N, width) candidates. Sets the inputs' gradients at once.

        The queries are those of a batch's examples from `first` on. Without (C, S) `answer_scores`, each answer is
        among the candidates.
        """
        kernels, comparator, (lists, count, width) = self.kernels, self.model.comparator, candidates.value.shape
        if queries.value.shape[0] != lists:
            queries, answer_scores = queries.view(lists, -1, width), answer_scores and answer_scores.view(lists, -1)
        scores = kernels.scores(comparator, f"scores of {name}", lists, queries.value.shape[1], count)
        kernels.compare(comparator, queries.value, candidates.value, scores.value)
        kernels.loss(loss, answer_scores, scores, contrast, first)
        kernels.compare_backward(comparator, queries, candidates, scores)
