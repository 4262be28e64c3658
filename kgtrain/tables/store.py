"""Where a table's rows live. Every mode of training offers the same `RowStore` methods to the same step."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from kgtrain.kernels import Kernels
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


class RowStore:
    """Rows that the worker's device can address, updated in place. Other processes may share them, without locks.

    A step makes one lookup and one update. Ids are (n,) int64, on the device that `data` is on.
    """

    in_place = True  # The worker's kernels may update `data` themselves, instead of calling `apply`.

    def __init__(self, data: TableData, kernels: Kernels) -> None:
        self.data, self.kernels = data, kernels

    def announce(self, ids: Tensor, lr: Tensor) -> Runs | None:
        """The (K, n) ids and (K,) rates of the next steps. Gives their runs, if the store needs an order of its own."""
        return None

    def prefetch(self, ids: Tensor) -> None:
        """A hint that the next lookup is of these ids."""

    def lookup(self, ids: Tensor, runs: Runs | None = None) -> Rows:
        """The rows on the worker's device, valid until the update. A worker on a GPU also has the ids' `runs`."""
        return Rows(self.data.weights, ids)

    def destination(self) -> tuple[Tensor, Tensor] | None:
        """Where this step's sums and squares should be written, with an entry for each run, to spare a copy."""
        return None

    def apply(self, gradients: MergedGradients, lr: float | Tensor) -> None:
        """Take an Adagrad step. May return before it is done, but not before `gradients` is free for reuse."""
        self.kernels.adagrad(*self.data, gradients, lr)

    def flush(self) -> None:
        """Pass on whatever the store still holds."""


class StoreInFront(RowStore):
    """A store that changes how the rows of another one travel."""

    def __init__(self, inner: RowStore, kernels: Kernels) -> None:
        super().__init__(inner.data, kernels)
        self.inner, self.in_place = inner, self.in_place and inner.in_place

    def announce(self, ids: Tensor, lr: Tensor) -> Runs | None:
        return self.inner.announce(ids, lr)

    def apply(self, gradients: MergedGradients, lr: float | Tensor) -> None:
        self.inner.apply(gradients, lr)

    def flush(self) -> None:
        self.inner.flush()
