"""Where a table's rows live. Every mode of training offers the same `RowStore` protocol to the same step."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kgtrain.kernels import Kernels
from kgtrain.kernels.buffers import zeros
from kgtrain.kernels.types import MergedGradients, Rows, Runs

BLOCK_FLOATS = 2**22


def row_blocks(rows: int, width: int, floats: int = BLOCK_FLOATS) -> Iterator[slice]:
    """Consecutive slices of a table, each of bounded size."""
    size = max(1, floats // width)
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


class TableData(NamedTuple):
    """A table's memory, on any device, shared or mapped."""

    weights: Tensor  # (rows, width)
    accumulators: Tensor  # (rows, 1) for row-wise Adagrad, or (rows, width)

    @classmethod
    def zeros(cls, rows: int, width: int, per_coordinate: bool, device: torch.device) -> "TableData":
        return cls(zeros((rows, width), device), zeros((rows, width if per_coordinate else 1), device))


class RowStore(Protocol):
    """A step makes one lookup and one update. Ids are (n,) int64, on the device that `data` is on."""

    data: TableData
    in_place: bool  # The worker's kernels may update `data` themselves, instead of calling `apply`.

    def prefetch(self, ids: Tensor) -> None:
        """A hint that the next lookup is of these ids. May do nothing."""

    def lookup(self, ids: Tensor, runs: Runs | None = None) -> Rows:
        """The rows on the worker's device, valid until the update. A worker on a GPU also has the ids' `runs`."""

    def apply(self, gradients: MergedGradients, lr: float | Tensor) -> None:
        """Take an Adagrad step. May return before it is done, but not before `gradients` is free for reuse."""

    def flush(self) -> None:
        """Return once everything applied is visible to every process in `data`."""


class LocalStore:
    """Rows that the worker's device can address, updated in place. Other processes may share them, without locks."""

    in_place = True

    def __init__(self, data: TableData, kernels: Kernels) -> None:
        self.data = data
        self.kernels = kernels

    def prefetch(self, ids: Tensor) -> None:
        pass

    def lookup(self, ids: Tensor, runs: Runs | None = None) -> Rows:
        return Rows(self.data.weights, ids)

    def apply(self, gradients: MergedGradients, lr: float | Tensor) -> None:
        self.kernels.adagrad(*self.data, gradients, lr)

    def flush(self) -> None:
        pass
