"""The tuned CPU path: numba loops around the fastest matrix product that the processor has."""

from collections.abc import Callable
from functools import cache, cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kgtrain.devices.processor import is_amd, threads
from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.cpu import chunks, comparators, distances, losses, products, queries, rows
from kgtrain.kernels.cpu.lanes import LANES
from kgtrain.kernels.cpu.llvm import targets
from kgtrain.kernels.cpu.lookup import NO_ROWS, NumbaLookup, arrays
from kgtrain.kernels.lookup import Lookup
from kgtrain.kernels.reference import Kernels
from kgtrain.kernels.types import (
    Band,
    Comparator,
    Contrast,
    Loss,
    MergedGradients,
    QueryRule,
    QueryVectors,
    ValueAndGrad,
)

# NumPy's threads spin for a while after a product, and hold up torch's. That costs more than a small product gains.
_FLOATS_FOR_THREADS = 2**24
# A larger chunk fits no core's cache, and its products are large enough for a library to be at its best.
_MOST_CHUNK_FLOATS = 2**20


def _padded(rows: Tensor, parts: int) -> Tensor:
    """(C, n, width) with each part of a row filled up to whole vectors. Columns of zeros change no distance."""
    padding = -(rows.shape[2] // parts) % LANES
    return pad(rows.unflatten(2, (parts, -1)), (0, padding)).flatten(2) if padding else rows


class CpuKernels(Kernels):
    """numba checks no bounds, so callers validate ids. The reference and `ChunkKernels` document each operation."""

    name = "numba"
    lookup = NumbaLookup
    fuses_queries = True

    def add_to_tally(self, value: Tensor | float) -> None:
        self.tally.numpy()[0] += value

    def gather(self, table: Tensor, ids: Tensor, out: Tensor) -> None:
        rows.gather(*arrays(table, ids, out))

    def merge(self, ids: Tensor, grads: Tensor, square_width: int) -> MergedGradients:
        count = len(ids)
        hashed = self.buffers.get("hash table", rows.hash_table_size(count), dtype=torch.int32)
        distinct = self.buffers.get("distinct ids", count, dtype=torch.int64)
        squares = self.buffers.get("squares", count, square_width)
        rows.merge(*arrays(ids, grads, hashed, distinct, squares))
        return MergedGradients(distinct, grads, squares)

    def adagrad(self, weights: Tensor, accumulators: Tensor, gradients: MergedGradients, lr: float | Tensor) -> None:
        rows.adagrad(*arrays(weights, accumulators, *gradients), float(lr))

    def queries(
        self,
        rule: QueryRule,
        entities: Lookup,
        relations: Lookup,
        head_side: Tensor,
        examples: range,
        out: QueryVectors,
    ) -> None:
        values = [operand.value for operand in out if operand]
        queries.forward(*self._query_arguments(rule, entities, relations, head_side, examples, values))

    def queries_backward(
        self,
        rule: QueryRule,
        entities: Lookup,
        relations: Lookup,
        head_side: Tensor,
        examples: range,
        out: QueryVectors,
    ) -> None:
        grads = [operand.grad for operand in out if operand]
        self.add_to_tally(
            queries.backward(*self._query_arguments(rule, entities, relations, head_side, examples, grads))
        )

    def _query_arguments(
        self,
        rule: QueryRule,
        entities: Lookup,
        relations: Lookup,
        head_side: Tensor,
        examples: range,
        out: list[Tensor],
    ) -> tuple[object, ...]:
        assert isinstance(entities, NumbaLookup)
        assert isinstance(relations, NumbaLookup)
        scratch = self.buffers.array("query scratch", queries.SCRATCH_ROWS, entities.width)
        traces, outputs = (entities.trace, relations.trace), (*arrays(*out), NO_ROWS[None])[:3]
        return queries.Rule.of(rule), *traces, head_side.numpy(), scratch, examples.start, *outputs

    def fuses_chunks(self, comparator: Comparator, size: int, count: int, width: int) -> bool:
        has_product = targets("avx2") and targets("fma") and not self.bf16 and torch.get_num_threads() == 1
        is_small = (size + count) * width + size * count <= _MOST_CHUNK_FLOATS
        return has_product and is_small and comparator in (Comparator.DOT, Comparator.L2)

    def differentiate_chunks(
        self,
        rule: QueryRule,
        kind: Loss,
        entities: Lookup,
        relations: Lookup,
        head_side: Tensor,
        contrast: Contrast,
        penalises_candidates: bool,
    ) -> None:
        assert isinstance(entities, NumbaLookup)
        assert isinstance(relations, NumbaLookup)
        sides, parts = head_side.numpy(), tuple(arrays(*contrast))
        groups, count = parts[1].shape
        scratch = self._chunk_scratch(rule.comparator, len(sides) // groups, count, entities.width)
        recipe, traces = (queries.Rule.of(rule), losses.Costs.of(kind)), (entities.trace, relations.trace)
        self.add_to_tally(chunks.differentiate(*recipe, *traces, sides, parts, penalises_candidates, scratch))

    @cached_property
    def _chunk_scratch(self) -> Callable[..., chunks.Scratch]:
        return cache(partial(chunks.Scratch.of, Buffers(self.device)))

    def scores(self, comparator: Comparator, name: str, *shape: int) -> ValueAndGrad:
        if comparator is Comparator.L2:
            return super().scores(comparator, name, *shape)
        # No other backward pass reads the scores, so their gradient takes their place in the cache.
        scores = self.buffers.get(name, *shape)
        return ValueAndGrad(scores, scores)

    def matmul(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        # torch's MKL is the fastest on Intel, but leaves AMD's wide vector units unused.
        if left.shape[:2] == (1, 1) and not self.bf16:  # One query, for which NumPy has a kernel of its own.
            with threads(1 if right.numel() < _FLOATS_FOR_THREADS else torch.get_num_threads()):
                self._numpy_product(left, right, out)
        elif is_amd() and targets("avx512bf16") and torch.get_num_threads() == 1:
            products.multiply(left, right, out, self.buffers, bf16=self.bf16)
        elif self.bf16 or not is_amd():
            super().matmul(left, right, out)
        else:
            self._numpy_product(left, right, out)

    @staticmethod
    def _numpy_product(left: Tensor, right: Tensor, out: Tensor) -> None:
        with np.errstate(all="ignore"):  # Callers test for non-finite values, and say what to do about them.
            np.matmul(left.numpy(), right.numpy(), out=out.numpy())

    def _l2(self, queries: Tensor, candidates: Tensor, out: Tensor) -> None:
        self.matmul(queries, candidates.mT, out)
        squares = self.buffers.get("candidate squares", candidates.shape[1])
        comparators.products_to_distances(*arrays(queries, candidates, squares, out))

    def _l2_backward(self, queries: ValueAndGrad, candidates: ValueAndGrad, scores: ValueAndGrad) -> None:
        lists, size, count = scores.value.shape
        totals = self.buffers.get("query totals", lists, size), self.buffers.get("candidate totals", lists, count)
        comparators.divide_by_distances(*arrays(*scores, *totals))
        self._product_backward(queries, candidates, scores.grad)
        for operand, factors in zip((queries, candidates), totals, strict=True):
            comparators.subtract_multiples(*arrays(*operand, factors))

    def _distances(self, comparator: Comparator, queries: Tensor, candidates: Tensor, out: Tensor) -> None:
        if comparator is Comparator.L1:
            distances.l1(*arrays(queries, candidates, out))
        else:
            distances.modulus(*arrays(_padded(queries, 2), _padded(candidates, 2), out))

    def _distances_backward(
        self, comparator: Comparator, queries: ValueAndGrad, candidates: ValueAndGrad, grad: Tensor
    ) -> None:
        parts, operands = 1 if comparator is Comparator.L1 else 2, (queries, candidates)
        values = [_padded(operand.value, parts) for operand in operands]
        is_padded = values[0] is not queries.value
        grads = list(map(torch.zeros_like, values)) if is_padded else [operand.grad.zero_() for operand in operands]
        for chunk in zip(*arrays(*values, grad, *grads), strict=True):
            if comparator is Comparator.L1:
                distances.l1_backward(*chunk[:2], chunk[2] / 2, np.zeros_like(chunk[2][0]), *chunk[3:])
            else:
                distances.modulus_backward(*chunk)
        if not is_padded:
            return
        for operand, padded in zip(operands, grads, strict=True):
            target = operand.grad.unflatten(2, (parts, -1))
            target.copy_(padded.unflatten(2, (parts, -1))[..., : target.shape[3]])

    def compare_pairs(self, comparator: Comparator, queries: Tensor, answers: Tensor, out: Tensor) -> None:
        comparators.pairs(comparator.value, *arrays(queries, answers, out))

    def compare_pairs_backward(
        self, comparator: Comparator, queries: ValueAndGrad, answers: ValueAndGrad, scores: ValueAndGrad
    ) -> None:
        tensors = queries.value, answers.value, scores.grad, queries.grad, answers.grad
        comparators.pairs_backward(comparator.value, *arrays(*tensors))

    def loss(
        self, kind: Loss, positive: ValueAndGrad | None, negative: ValueAndGrad, contrast: Contrast, first: int
    ) -> None:
        scratch = self.buffers.array("loss scratch", losses.SCRATCH_ROWS, negative.value.shape[2])
        scores = *(arrays(*positive) if positive else (NO_ROWS, NO_ROWS)), *arrays(*negative)
        kernel = losses.softmax if kind.is_softmax else losses.per_negative
        self.add_to_tally(kernel(losses.Costs.of(kind), *scores, tuple(arrays(*contrast)), first, scratch))

    def count_ahead(self, scores: Tensor, band: Band) -> tuple[Tensor, Tensor]:
        counts = np.empty((len(scores), 4), np.int64)
        comparators.count_ahead(*(arguments := (scores.numpy(), tuple(arrays(*band)), counts)))
        comparators.cells_in_doubt(*arguments, cells := np.empty((counts[:, 3].sum(), 2), np.int64))
        return torch.from_numpy(counts[:, :3]), torch.from_numpy(cells)
