"""The tuned CUDA path: Triton kernels where plain torch would build a huge temporary or launch many small kernels."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from kgtrain.kernels.gpu import distances, losses, rows
from kgtrain.kernels.reference import Kernels
from kgtrain.kernels.types import Comparator, Contrast, Flow, Loss, MergedGradients


class TritonKernels(Kernels):
    """Block sizes are fixed: autotuning would rerun updates that work in place. The reference documents each method."""

    name = "triton"

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        # Triton launches on the current device, whatever the tensors' is. Its interpreter takes CPU tensors.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            kernel[grid](*arguments, **constants)

    def probe(self) -> None:
        """Raise now if no kernel can be built."""
        point = torch.zeros(1, 1, 2, device=self.device)
        self.compare(Comparator.L1, point, point, torch.empty(1, 1, 1, device=self.device))

    def merge(self, ids: Tensor, grads: Tensor, square_width: int) -> MergedGradients:
        count, width = grads.shape
        ordered, order, segment = self._segments(ids)
        starts = torch.searchsorted(segment, torch.arange(count + 1, device=self.device))
        merged = MergedGradients(torch.empty_like(ids), torch.empty_like(grads), grads.new_empty(count, square_width))
        options = {"PER_COORDINATE": square_width > 1, "PER_ROW": square_width == 1, "BLOCK": 512}
        self.launch(rows.merge, (count,), ordered, order, starts, grads, *merged, width, **options)
        return merged

    def adagrad(self, weights: Tensor, accumulators: Tensor, gradients: MergedGradients, lr: float | Tensor) -> None:
        rate = lr if isinstance(lr, Tensor) else self.buffers.get("lr", 1).fill_(lr)
        arguments = weights, accumulators, *gradients, rate, weights.shape[1]
        options = {"PER_COORDINATE": accumulators.shape[1] > 1, "SQUARED": gradients.squares.shape[1] > 0, "BLOCK": 512}
        self.launch(rows.adagrad, (len(gradients.ids),), *arguments, **options)

    def _distances(self, comparator: Comparator, queries: Tensor, candidates: Tensor, out: Tensor) -> None:
        (chunks, size, width), count, block = queries.shape, candidates.shape[1], 32
        # One axis, because CUDA allows the others only 65,535 programs.
        grid = (chunks * cdiv(size, block) * cdiv(count, block),)
        options = {"MODULUS": comparator is Comparator.MODULUS, "BLOCK": block, "COLUMNS": 8}
        self.launch(distances.forward, grid, queries, candidates, out, size, count, width, **options)

    def _distances_backward(self, comparator: Comparator, queries: Flow, candidates: Flow, grad: Tensor) -> None:
        modulus, block, columns = comparator is Comparator.MODULUS, 16, 32
        # A distance is symmetric, so one kernel gives either side's gradient, and needs no atomic additions.
        for own, other, grads in ((queries, candidates, grad), (candidates, queries, grad.mT)):
            (chunks, size, width), count = own.value.shape, other.value.shape[1]
            grid = (chunks * cdiv(size, block), cdiv(width // 2 if modulus else width, columns))
            arguments = own.value, other.value, grads, own.grad, size, count, width, grads.stride(1), grads.stride(2)
            self.launch(distances.backward, grid, *arguments, MODULUS=modulus, BLOCK=block, COLUMNS=columns)

    def loss(self, kind: Loss, positive: Flow, negative: Flow, contrast: Contrast) -> Tensor | float:
        chunks, size, count = negative.value.shape
        each = self.buffers.get("losses", chunks * size)
        arguments = *positive, *negative, *(part.contiguous() for part in contrast), each, size, count
        if kind.is_softmax:
            self.launch(losses.softmax, (len(each),), *arguments, BLOCK=512)
        else:
            options = {"HINGE": kind.name == "hinge", "PAIRWISE": kind.pairwise, "BLOCK": 512}
            numbers = float(kind.margin), float(kind.temperature)
            self.launch(losses.per_negative, (len(each),), *arguments, *numbers, **options)
        return each.sum()
