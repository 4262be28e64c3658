"""The tuned CPU path: numba loops around the fastest matrix product that the processor has."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kgtrain.kernels.cpu import comparators, distances, losses, products, queries, rows
from kgtrain.kernels.cpu.lanes import LANES
from kgtrain.kernels.processor import has_bf16, is_amd
from kgtrain.kernels.reference import Kernels
from kgtrain.kernels.types import Comparator, Contrast, Flow, Loss, MergedGradients, QueryForm

_QUERY_KERNELS = queries.FORWARD_AND_BACKWARD


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.numpy() for tensor in tensors]


def _padded(rows: Tensor, parts: int) -> Tensor:
    """(C, n, width) with each part of a row filled up to whole vectors. Columns of zeros change no distance."""
    padding = -(rows.shape[2] // parts) % LANES
    return pad(rows.unflatten(2, (parts, -1)), (0, padding)).flatten(2) if padding else rows


class CpuKernels(Kernels):
    """numba checks no bounds, so callers validate ids. The reference class documents each operation."""

    name = "numba"
    fused_queries = frozenset(_QUERY_KERNELS)

    def gather(self, table: Tensor, ids: Tensor, out: Tensor) -> None:
        rows.gather(*_arrays(table, ids, out))

    def merge(self, ids: Tensor, grads: Tensor, square_width: int) -> MergedGradients:
        count = len(ids)
        slots = self.buffers.get("hash slots", 2 << count.bit_length(), dtype=torch.int32)
        distinct = self.buffers.get("distinct ids", count, dtype=torch.int64)
        squares = self.buffers.get("squares", count, square_width)
        rows.merge(*_arrays(ids, grads, slots, distinct, squares))
        return MergedGradients(distinct, grads, squares)

    def adagrad(self, weights: Tensor, accumulators: Tensor, gradients: MergedGradients, lr: float | Tensor) -> None:
        rows.adagrad(*_arrays(weights, accumulators, *gradients), float(lr))

    def dropout(self, values: Tensor, rate: float, key: Tensor, out: Tensor) -> None:
        rows.dropout(values.view(-1).numpy(), rate, int(key), out.view(-1).numpy())

    def penalise(self, flow: Flow, weights: Tensor, power: float, is_complex: bool) -> Tensor | float:
        if not is_complex:
            return rows.penalise(*_arrays(*flow, weights), float(power))
        if power == 3:
            return rows.penalise_cubed_moduli(*_arrays(*flow, weights))
        return super().penalise(flow, weights, power, is_complex)

    def query(self, form: QueryForm, entities: Tensor, relations: Tensor, reverse: Tensor, out: Tensor) -> None:
        _QUERY_KERNELS[form][0](*_arrays(entities, relations, reverse, out))

    def query_backward(self, form: QueryForm, entities: Flow, relations: Flow, reverse: Tensor, grad: Tensor) -> None:
        _QUERY_KERNELS[form][1](*_arrays(entities.value, relations.value, reverse, grad, entities.grad, relations.grad))

    def matmul(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        # torch's MKL is the fastest on Intel, but leaves AMD's wide vector units unused.
        if is_amd() and has_bf16(self.device) and torch.get_num_threads() == 1:
            products.multiply(left, right, out, self.buffers, bf16=self.bf16)
        elif self.bf16 or not is_amd():
            super().matmul(left, right, out)
        else:
            with np.errstate(all="ignore"):  # Callers test for non-finite values, and say what to do about them.
                np.matmul(left.numpy(), right.numpy(), out=out.numpy())

    def _products_to_distances(self, queries: Tensor, candidates: Tensor, out: Tensor) -> None:
        squares = self.buffers.get("candidate squares", candidates.shape[1])
        comparators.products_to_distances(*_arrays(queries, candidates, squares, out))

    def _divide_by_distances(self, scores: Flow) -> tuple[Tensor, Tensor]:
        chunks, size, count = scores.value.shape
        totals = self.buffers.get("query totals", chunks, size), self.buffers.get("candidate totals", chunks, count)
        comparators.divide_by_distances(*_arrays(*scores, *totals))
        return totals

    def _distances(self, comparator: Comparator, queries: Tensor, candidates: Tensor, out: Tensor) -> None:
        if comparator is Comparator.L1:
            distances.l1(*_arrays(queries, candidates, out))
        else:
            distances.modulus(*_arrays(_padded(queries, 2), _padded(candidates, 2), out))

    def _distances_backward(self, comparator: Comparator, queries: Flow, candidates: Flow, grad: Tensor) -> None:
        parts, flows = 1 if comparator is Comparator.L1 else 2, (queries, candidates)
        values = [_padded(flow.value, parts) for flow in flows]
        is_padded = values[0] is not queries.value
        grads = list(map(torch.zeros_like, values)) if is_padded else [flow.grad.zero_() for flow in flows]
        for chunk in zip(*_arrays(*values, grad, *grads), strict=True):
            if comparator is Comparator.L1:
                distances.l1_backward(*chunk[:2], chunk[2] / 2, np.zeros_like(chunk[2][0]), *chunk[3:])
            else:
                distances.modulus_backward(*chunk)
        for flow, padded in zip(flows, grads, strict=True) if is_padded else ():
            target = flow.grad.unflatten(2, (parts, -1))
            target.copy_(padded.unflatten(2, (parts, -1))[..., : target.shape[3]])

    def compare_pairs(self, comparator: Comparator, queries: Tensor, answers: Tensor, out: Tensor) -> None:
        comparators.pairs(comparator.value, *_arrays(queries, answers, out))

    def compare_pairs_backward(self, comparator: Comparator, queries: Flow, answers: Flow, scores: Flow) -> None:
        tensors = queries.value, answers.value, *scores, queries.grad, answers.grad
        comparators.pairs_backward(comparator.value, *_arrays(*tensors))

    def loss(self, kind: Loss, positive: Flow, negative: Flow, contrast: Contrast) -> Tensor | float:
        if kind.is_softmax:
            return losses.softmax(*_arrays(positive.value, negative.value, *contrast, positive.grad, negative.grad))
        return losses.per_negative(
            kind.name == "hinge",
            kind.pairwise,
            float(kind.margin),
            float(kind.temperature),
            *_arrays(positive.value, negative.value, contrast.answer_ids, contrast.candidate_ids, contrast.weights),
            *_arrays(positive.grad, negative.grad),
        )

    def count_rivals(self, scores: Tensor, first: int, thresholds: Tensor) -> Tensor:
        counts = torch.empty(len(scores), 3, dtype=torch.int64)
        comparators.count_rivals(scores.numpy(), first, thresholds.contiguous().numpy(), counts.numpy())
        return counts
