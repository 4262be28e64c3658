"""The layout of a worker's gradients in a queue, on the host or on a card. Each owner's rows are side by side."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kgtrain.kernels.types import MergedGradients

_ALIGNMENT = 64


class RowFormat(NamedTuple):
    """One table's part of a step."""

    width: int
    squares: int
    rows: int


class Parcel(NamedTuple):
    """One table's gradients of one step. Row i belongs to owner `i % owners`."""

    gradients: MergedGradients  # owner after owner
    starts: Tensor  # (owners + 1,) where each one's entries begin
    lr: Tensor  # ()


class Header(NamedTuple):
    """The fields of a `Parcel` that are known before the step is taken, with a leading axis of steps."""

    ids: Tensor
    starts: Tensor
    lr: Tensor


class RingFormat(NamedTuple):
    """A step's record has the headers of all tables, and then their sums and squares."""

    tables: Sequence[RowFormat]
    owners: int

    @property
    def header_bytes(self) -> int:
        return sum(_aligned(8 * table.rows) + _aligned(8 * (self.owners + 1)) + _ALIGNMENT for table in self.tables)

    @property
    def step_bytes(self) -> int:
        values = (_aligned(4 * table.rows * width) for table in self.tables for width in (table.width, table.squares))
        return self.header_bytes + sum(values)

    def headers(self, memory: Tensor) -> list[Header]:
        """By table, as views of (steps, at least header_bytes) uint8."""
        take = _Fields(memory)
        return [
            Header(take(torch.int64, table.rows), take(torch.int64, self.owners + 1), take(torch.float32, 1)[:, 0])
            for table in self.tables
        ]

    def parcels(self, memory: Tensor) -> list[list[Parcel]]:
        """By step and table, as views of (steps, step_bytes) uint8."""
        take, steps = _Fields(memory[:, self.header_bytes :]), range(len(memory))
        by_table = []
        for table, (ids, starts, lr) in zip(self.tables, self.headers(memory), strict=True):
            sums, squares = (
                take(torch.float32, table.rows * width).view(len(memory), table.rows, width)
                for width in (table.width, table.squares)
            )
            by_table.append([Parcel(MergedGradients(ids[n], sums[n], squares[n]), starts[n], lr[n]) for n in steps])
        return [[parcels[step] for parcels in by_table] for step in steps]


class Ring(NamedTuple):
    """One worker's records. It fills one while the others wait."""

    memory: Tensor  # (steps, step_bytes) uint8
    format: RingFormat

    def parcels(self) -> list[list[Parcel]]:
        return self.format.parcels(self.memory)


class _Fields:
    """Cuts one field after another from (steps, bytes) memory."""

    def __init__(self, memory: Tensor) -> None:
        self._memory, self._start = memory, 0

    def __call__(self, dtype: torch.dtype, count: int) -> Tensor:
        start, size = self._start, count * dtype.itemsize
        self._start += _aligned(size)
        return self._memory[:, start : start + size].view(dtype)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
