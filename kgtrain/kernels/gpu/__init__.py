"""The tuned CUDA path: Triton kernels for all of a step but its dot products, which are cuBLAS's."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from kgtrain.kernels.gpu import distances, l2, losses, queries, rows
from kgtrain.kernels.gpu.halves import TALLY_CELLS
from kgtrain.kernels.gpu.lookup import Blocks, TritonLookup, sum_runs
from kgtrain.kernels.gpu.matrices import TritonMatrixKernels
from kgtrain.kernels.lookup import Lookup
from kgtrain.kernels.reference import Kernels
from kgtrain.kernels.types import (
    Comparator,
    Contrast,
    Loss,
    MergedGradients,
    QueryRule,
    QueryVectors,
    Runs,
    ValueAndGrad,
)

# They take a span's entries in turn. This many fill a large card.
_SPAN_PROGRAMS = 2048


def _tiles(queries: Tensor, candidates: Tensor, block: int) -> tuple[int]:
    """A program for each square of scores. They have one axis, because CUDA allows the others only 65,535."""
    return (len(queries) * cdiv(queries.shape[1], block) * cdiv(candidates.shape[1], block),)


def _both_sides(queries: Tensor, candidates: Tensor, block: int) -> int:
    """A program for each block of a chunk's queries, and for each block of its candidates."""
    return len(queries) * (cdiv(queries.shape[1], block) + cdiv(candidates.shape[1], block))


class TritonKernels(Kernels, TritonMatrixKernels):
    """The reference documents each method."""

    name = "triton"
    lookup = TritonLookup
    fuses_queries = True

    def __init__(self, device: torch.device, *, bf16: bool = False) -> None:
        super().__init__(device, bf16=bf16)
        self.tally = self.tally.new_zeros(TALLY_CELLS)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        # Triton launches on the current device, whatever the tensors' is. Its interpreter takes CPU tensors.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            kernel[grid](*arguments, **constants)

    def probe(self) -> None:
        """Raise now if no kernel can be built."""
        row = torch.zeros(1, 1, device=self.device)
        self.gather(row, row[0].long(), torch.empty_like(row))

    def gather(self, table: Tensor, ids: Tensor, out: Tensor) -> None:
        if out.numel():
            blocks = Blocks.of(table.shape[1], 1024)
            self.launch(rows.gather, (len(ids), blocks.count), table, ids, out, WIDTH=table.shape[1], **blocks.options)

    def sum_runs(self, runs: Runs, grads: Tensor, sums: Tensor, squares: Tensor) -> None:
        sum_runs(self, runs, grads, sums, squares)

    def adagrad(self, weights: Tensor, accumulators: Tensor, gradients: MergedGradients, lr: float | Tensor) -> None:
        is_here = isinstance(lr, Tensor) and lr.device == weights.device
        rate = lr if is_here else self.buffers.get("lr", 1).fill_(float(lr))
        constants = self._adagrad_constants(weights, accumulators, gradients)
        self.launch(rows.adagrad, (len(gradients.ids),), weights, accumulators, *gradients, rate, **constants)

    def adagrad_span(
        self, weights: Tensor, accumulators: Tensor, gradients: MergedGradients, span: Tensor, lr: Tensor
    ) -> None:
        grid, constants = (
            min(len(gradients.ids), _SPAN_PROGRAMS),
            self._adagrad_constants(weights, accumulators, gradients),
        )
        self.launch(rows.adagrad_span, (grid,), weights, accumulators, *gradients, span, lr, **constants)

    @staticmethod
    def _adagrad_constants(weights: Tensor, accumulators: Tensor, gradients: MergedGradients) -> dict[str, Any]:
        constants = Blocks.of(weights.shape[1], 2048).options | {"WIDTH": weights.shape[1]}
        return constants | {"PER_COORDINATE": accumulators.shape[1] > 1, "SQUARED": gradients.squares.shape[1] > 0}

    def queries(
        self,
        rule: QueryRule,
        entities: Lookup,
        relations: Lookup,
        head_side: Tensor,
        examples: range,
        out: QueryVectors,
    ) -> None:
        assert isinstance(entities, TritonLookup)
        arguments, constants = self._query_arguments(rule, entities, relations, head_side, examples)
        values = (operand and operand.value for operand in out)
        self.launch(queries.forward, (len(examples),), *arguments, *values, **constants, **entities.taking)

    def queries_backward(
        self,
        rule: QueryRule,
        entities: Lookup,
        relations: Lookup,
        head_side: Tensor,
        examples: range,
        out: QueryVectors,
    ) -> None:
        assert isinstance(entities, TritonLookup)
        assert isinstance(relations, TritonLookup)
        arguments, constants = self._query_arguments(rule, entities, relations, head_side, examples)
        constants["RELATION_POWER"] = relations.giving(True)["POWER"]
        arguments += *(operand and operand.grad for operand in out), out.answer_scores.value
        arguments += entities.uses.penalties, relations.uses.penalties, entities.grads, relations.grads, self.tally
        self.launch(queries.backward, entities.grid(examples), *arguments, **constants, **entities.giving(True))

    @staticmethod
    def _query_arguments(
        rule: QueryRule, entities: TritonLookup, relations: Lookup, head_side: Tensor, examples: range
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        assert isinstance(relations, TritonLookup)
        numbers = examples.start, len(head_side), float(rule.phase_scale)
        constants = {"FORM": rule.form.value, "COMPARATOR": rule.comparator.value, "RECIPROCAL": rule.reciprocal}
        constants["RELATION_DROPOUT"] = relations.taking["DROPOUT"]
        return (*entities.arguments, *relations.arguments, head_side, *numbers), constants

    def operand_type(self, comparator: Comparator) -> torch.dtype:
        return torch.bfloat16 if self.bf16 and comparator is Comparator.DOT else torch.float32

    def _l2(self, queries: Tensor, candidates: Tensor, out: Tensor) -> None:
        block, shape = 32, {"WIDTH": queries.shape[2], "COLUMNS": 32}
        grid = _tiles(queries, candidates, block)
        self.launch(l2.forward, grid, queries, candidates, out, *out.shape[1:], BLOCK=block, **shape)

    def _l2_backward(self, queries: ValueAndGrad, candidates: ValueAndGrad, scores: ValueAndGrad) -> None:
        block, columns, width = 32, 64, queries.value.shape[2]
        grid = _both_sides(queries.value, candidates.value, block), cdiv(width, columns)
        arguments = *queries, *candidates, *scores, *scores.value.shape[1:]
        self.launch(l2.backward, grid, *arguments, WIDTH=width, BLOCK=block, COLUMNS=columns)

    def _distances(self, comparator: Comparator, queries: Tensor, candidates: Tensor, out: Tensor) -> None:
        block, shape = 32, {"WIDTH": queries.shape[2], "MODULUS": comparator is Comparator.MODULUS, "COLUMNS": 8}
        grid = _tiles(queries, candidates, block)
        self.launch(distances.forward, grid, queries, candidates, out, *out.shape[1:], BLOCK=block, **shape)

    def _distances_backward(
        self, comparator: Comparator, queries: ValueAndGrad, candidates: ValueAndGrad, grad: Tensor
    ) -> None:
        modulus, block, columns, width = comparator is Comparator.MODULUS, 16, 32, queries.value.shape[2]
        grid = _both_sides(queries.value, candidates.value, block), cdiv(width // 2 if modulus else width, columns)
        # With more of the other side at once, the two sums of a modulus would not fit in the registers.
        shape = {"WIDTH": width, "MODULUS": modulus, "BLOCK": block, "OTHERS": 8, "COLUMNS": columns}
        self.launch(distances.backward, grid, *queries, *candidates, grad, *grad.shape[1:], **shape)

    def loss(
        self, kind: Loss, positive: ValueAndGrad | None, negative: ValueAndGrad, contrast: Contrast, first: int
    ) -> None:
        chunks, size, count = negative.value.shape
        numbers = first, len(contrast.weights) // len(contrast.candidate_ids), float(kind.offset), float(kind.bound)
        arguments = *(positive or (None, None)), *negative, *contrast, self.tally, *numbers
        constants = Blocks.of(count, 2048).options | {"COUNT": count}
        if kind.is_softmax:
            self.launch(losses.softmax, (chunks * size,), *arguments, **constants)
        else:
            constants |= {"HINGE": kind.name == "hinge", "PAIRWISE": kind.pairwise}
            shape = float(kind.margin), float(kind.temperature)
            self.launch(losses.per_negative, (chunks * size,), *arguments, *shape, **constants)
