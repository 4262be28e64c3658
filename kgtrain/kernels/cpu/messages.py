"""Fused numba kernels for message passing. None builds a value per edge and column."""

import math
from functools import lru_cache

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from kgtrain.jit import helper, kernel
from kgtrain.kernels.cpu.llvm import prefetch
from kgtrain.kernels.messages import OPERATORS, MessageKernels, Operand

_EDGES_AHEAD = 6
_ADD, _SUB, _MUL, _DIV = range(len(OPERATORS))


@lru_cache(maxsize=256)
def _layout(*shapes: tuple[int, ...]) -> tuple[ndarray, int, tuple[bool, ...]]:
    """Cut the broadcast of an output's and two inputs' shapes into runs that an inner loop can take at once.

    Gives (runs, 3) offsets, a run's length, and whether each operand advances along it or stays at one value.
    """
    full = np.broadcast_shapes(*shapes)
    start = len(full)
    while start and _is_run(full[start - 1 :], [shape[start - 1 :] for shape in shapes]):
        start -= 1
    length = math.prod(full[start:])
    offsets = [np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), full).ravel()[::length] for shape in shapes]
    return np.stack(offsets, axis=1), length, tuple(shape[start:] == full[start:] for shape in shapes)


def _is_run(full: tuple[int, ...], shapes: list[tuple[int, ...]]) -> bool:
    return full in shapes[1:] and all(shape == full or math.prod(shape) == 1 for shape in shapes)


@helper
def _prefetch_row(values: ndarray, row: int) -> None:
    address = values[row].ctypes.data
    for offset in range(0, min(values.shape[1] * values.itemsize, 512), 64):
        prefetch(address + np.uintp(offset))


@kernel
def _add_products(
    out: ndarray,
    out_rows: ndarray,
    left: ndarray,
    left_rows: ndarray,
    right: ndarray,
    right_rows: ndarray,
    offsets: ndarray,
    length: int,
    out_advances: bool,
    right_advances: bool,
) -> None:
    """`left` advances along a run. Without `right_rows`, every edge takes row 0 of `right`."""
    zero = out.dtype.type(0)
    for edge in range(len(out_rows)):
        if length > 16 and edge + _EDGES_AHEAD < len(out_rows):
            _prefetch_row(left, left_rows[edge + _EDGES_AHEAD])
        for run in range(len(offsets)):
            target, x = out[out_rows[edge], offsets[run, 0] :], left[left_rows[edge], offsets[run, 1] :]
            y = right[right_rows[edge] if len(right_rows) else 0, offsets[run, 2] :]
            scale, total = y[0], zero
            if out_advances and right_advances:
                for k in range(length):
                    target[k] += x[k] * y[k]
            elif out_advances:
                for k in range(length):
                    target[k] += x[k] * scale
            elif right_advances:
                for k in range(length):
                    total += x[k] * y[k]
                target[0] += total
            else:
                for k in range(length):
                    total += x[k]
                target[0] += total * scale


@kernel
def _find_winners(
    winners: ndarray,
    out_rows: ndarray,
    left: ndarray,
    left_rows: ndarray,
    right: ndarray,
    right_rows: ndarray,
    offsets: ndarray,
    length: int,
    left_stride: int,
    right_stride: int,
    op: int,
    sign: int,
    best: ndarray,
) -> None:
    for edge in range(len(out_rows)):
        won, record = winners[out_rows[edge]], best[out_rows[edge]]
        xs, ys = left[left_rows[edge]], right[right_rows[edge] if len(right_rows) else 0]
        for run in range(len(offsets)):
            for k in range(length):
                at, x, y = (
                    offsets[run, 0] + k,
                    xs[offsets[run, 1] + k * left_stride],
                    ys[offsets[run, 2] + k * right_stride],
                )
                value = x + y if op == _ADD else x - y if op == _SUB else x * y if op == _MUL else x / y
                value = value if sign > 0 else -value
                if won[at] < 0 or (not value <= record[at] and not np.isnan(record[at])):
                    won[at], record[at] = edge, value


@kernel
def _softmax(scores: ndarray, nodes: ndarray, largest: ndarray, totals: ndarray, out: ndarray) -> None:
    edges, heads = scores.shape
    for edge in range(edges):
        for head in range(heads):
            largest[nodes[edge], head] = max(largest[nodes[edge], head], scores[edge, head])
    for edge in range(edges):
        for head in range(heads):
            out[edge, head] = np.exp(scores[edge, head] - largest[nodes[edge], head])
            totals[nodes[edge], head] += out[edge, head]
    for edge in range(edges):
        for head in range(heads):
            out[edge, head] /= totals[nodes[edge], head]


def _flat(*operands: Operand) -> list[ndarray]:
    return [part.numpy() for values, rows in operands for part in (values.detach().view(len(values), -1), rows)]


def _shapes(*operands: Operand) -> list[tuple[int, ...]]:
    return [tuple(operand.values.shape[1:]) for operand in operands]


def _one(like: Operand) -> Operand:
    return Operand(like.values.new_ones([1] * like.values.dim()), like.rows[:0])


class CpuMessageKernels(MessageKernels):
    """For float32 and float64. The reference class documents each operation."""

    def add_products(self, out: Operand, left: Operand, right: Operand | None) -> None:
        right = right or _one(left)
        if len(out.rows) and all(operand.values.numel() for operand in (out, left, right)):
            if not _layout(*_shapes(out, left, right))[2][1]:
                left, right = right, left
            offsets, length, advances = _layout(*_shapes(out, left, right))
            _add_products(*_flat(out, left, right), offsets, length, advances[0], advances[2])

    def find_winners(self, winners: Operand, op: str, left: Operand, right: Operand | None, sign: int) -> None:
        code, right = list(OPERATORS).index(op) if right else _MUL, right or _one(left)
        if winners.values.fill_(-1).numel() and len(winners.rows):
            offsets, length, (_, *strides) = _layout(*_shapes(winners, left, right))
            best = left.values.new_empty(winners.values.shape).view(len(winners.values), -1).numpy()
            _find_winners(*_flat(winners, left, right), offsets, length, *map(int, strides), code, sign, best)

    def softmax(self, scores: Tensor, nodes: Tensor, count: int) -> Tensor:
        largest, out = scores.new_full((count, scores.shape[1]), -math.inf), torch.empty_like(scores)
        _softmax(*(part.detach().numpy() for part in (scores, nodes, largest, torch.zeros_like(largest), out)))
        return out
