"""The stages of a step. Each computes its output now and leaves its backward pass on a tape."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kgtrain.kernels import Kernels
from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.types import Flow, QueryForm
from kgtrain.models import Model


class Stages:
    """A stage's backward pass sets the gradients of its inputs, so no buffer needs zeroing first."""

    def __init__(self, model: Model, kernels: Kernels) -> None:
        self.model = model
        self.kernels = kernels
        self.buffers = Buffers(kernels.device)
        self._tape: list[Callable[[], None]] = []

    def backward(self) -> None:
        while self._tape:
            self._tape.pop()()

    def autograd(self, name: str, function: Callable[..., Tensor], *inputs: Flow) -> Flow:
        """Any torch code as a stage."""
        return self.autograd_outputs(name, lambda *values: [function(*values)], *inputs)[0]

    def autograd_outputs(self, name: str, function: Callable[..., Sequence[Tensor]], *inputs: Flow) -> list[Flow]:
        leaves = [flow.value.detach().requires_grad_() for flow in inputs]
        with torch.enable_grad():
            values = function(*leaves)
        grads = [self.buffers.get(f"{name} gradient {number}", *value.shape) for number, value in enumerate(values)]

        def fill() -> None:
            for flow, grad in zip(
                inputs, torch.autograd.grad(values, leaves, grads, materialize_grads=True), strict=True
            ):
                flow.grad.copy_(grad)

        self._tape.append(fill)
        return [Flow(value.detach().contiguous(), grad) for value, grad in zip(values, grads, strict=True)]

    def branch(self, name: str, flow: Flow) -> Flow:
        """The same values for a second use. Branch before the first use, whose gradient this then adds to."""
        second = Flow(flow.value, self.buffers.get(f"{name} gradient", *flow.value.shape))

        def add() -> None:
            flow.grad.add_(second.grad)

        self._tape.append(add)
        return second

    def dropout(self, name: str, rows: Flow, key: Tensor) -> Flow:
        rate = self.model.config.dropout
        dropped = self.buffers.flow(name, *rows.value.shape)
        self.kernels.dropout(rows.value, rate, key, dropped.value)
        self._tape.append(lambda: self.kernels.dropout(dropped.grad, rate, key, rows.grad))
        return dropped

    def project(self, projections: Flow, *entities: Flow) -> list[Flow]:
        """Each (C, n, dim) flow in the space of its chunk's relation."""
        uses = [projections, *(self.branch(f"projection {use}", projections) for use in range(1, len(entities)))]
        pairs = enumerate(zip(entities, uses, strict=True))
        return [self.autograd(f"projected {use}", self.model.project, *pair) for use, pair in pairs]

    def query(self, anchors: Flow, relations: Flow, head_side: Tensor) -> Flow:
        """(C, S, width) queries."""
        model, form = self.model, self.model.fused_query
        if model.overrides("relation_operand"):
            relations = self.autograd("operands", model.relation_operand, relations)
        if form is None or form not in self.kernels.fused_queries:
            return self.autograd("queries", lambda *rows: model.query(rows[0], rows[1], head_side), anchors, relations)
        reverse = torch.zeros_like(head_side) if model.config.reciprocal else head_side
        return self._fused_query("queries", form, anchors, relations, reverse)

    def _fused_query(self, name: str, form: QueryForm, left: Flow, right: Flow, reverse: Tensor) -> Flow:
        queries = self.buffers.flow(name, *left.value.shape)
        left, right, flat = (flow.view(reverse.numel(), -1) for flow in (left, right, queries))
        self.kernels.query(form, left.value, right.value, reverse.view(-1), flat.value)
        self._tape.append(lambda: self.kernels.query_backward(form, left, right, reverse.view(-1), flat.grad))
        return queries

    def relation_query(self, anchors: Flow, answers: Flow, head_side: Tensor) -> Flow:
        """(C, S, relation width) queries that ask for each example's relation row."""
        form = self.model.fused_query
        if form is not None and form in self.kernels.fused_queries and self.model.config.reciprocal:
            # In each fused form, a relation query is the head query with the head in the relation's place.
            return self._fused_query("relation queries", form, answers, anchors, torch.ones_like(head_side))

        def build(anchor: Tensor, answer: Tensor) -> Tensor:
            if not self.model.config.reciprocal:
                swap = head_side[..., None]
                anchor, answer = torch.where(swap, answer, anchor), torch.where(swap, anchor, answer)
            return self.model.relation_query(anchor, answer)

        return self.autograd("relation queries", build, anchors, answers)

    def compare(self, name: str, queries: Flow, candidates: Flow) -> Flow:
        """(C, S, N) outputs of the comparator."""
        comparator = self.model.comparator
        scores = self.buffers.flow(name, *queries.value.shape[:2], candidates.value.shape[1])
        self.kernels.compare(comparator, queries.value, candidates.value, scores.value)
        self._tape.append(lambda: self.kernels.compare_backward(comparator, queries, candidates, scores))
        return scores

    def compare_answers(self, queries: Flow, answers: Flow) -> Flow:
        """(C, S) outputs of the comparator. It adds to the queries' gradient, so it comes before `compare`."""
        comparator = self.model.comparator
        scores = self.buffers.flow("answer scores", *queries.value.shape[:2])
        flat = scores.view(-1)
        queries, answers = queries.view(len(flat.value), -1), answers.view(len(flat.value), -1)
        self.kernels.compare_pairs(comparator, queries.value, answers.value, flat.value)
        self._tape.append(lambda: self.kernels.compare_pairs_backward(comparator, queries, answers, flat))
        return scores

    def pick(self, scores: Flow, columns: Tensor) -> Flow:
        """One of (C, S, N) scores for each of (C, S) columns. It adds to their gradient."""
        columns = columns[..., None]
        picked = Flow(scores.value.gather(2, columns)[..., 0], self.buffers.get("picked gradient", *columns.shape[:2]))

        def add() -> None:
            scores.grad.scatter_add_(2, columns, picked.grad[..., None])

        self._tape.append(add)
        return picked

    def finish(self, name: str, raw: Flow) -> Flow:
        """The model's offset and clamp. The raw values stay as they are, for the comparator's backward pass."""
        bound = self.model.config.score_clamp
        if not (self.model.offset or bound):
            return raw
        scores = self.buffers.get(f"finished {name}", *raw.value.shape).copy_(raw.value)
        self.model.finish(scores)
        if bound:

            def mask() -> None:
                raw.grad.mul_(scores.abs() < bound)

            self._tape.append(mask)
        return Flow(scores, raw.grad)
