"""A host table that is not pinned, for a worker on a GPU. The host copies a step's distinct rows over the bus."""

from typing import NamedTuple

import torch
from torch import Tensor

from kgtrain.kernels import Kernels
from kgtrain.kernels.bus import Arrival
from kgtrain.kernels.types import MergedGradients, Rows, Runs
from kgtrain.tables.store import RowStore


class _Fetch(NamedTuple):
    ids: Tensor
    distinct: int
    arrival: Arrival  # the distinct rows, and each id's position among them


class TransferStore:
    """With `overlap`, the host sends step n - 1's gradients on and gathers step n + 1's rows during step n.

    A row is then one step staler than the inner store makes it.
    """

    in_place = False

    def __init__(self, inner: RowStore, kernels: Kernels, host_kernels: Kernels, *, overlap: bool) -> None:
        self.inner, self.kernels, self.host_kernels, self.overlap = inner, kernels, host_kernels, overlap
        self.data = inner.data
        self._hint: Tensor | None = None
        self._ahead: _Fetch | None = None
        self._distinct = 0
        self._returning: tuple[Arrival, float | Tensor] | None = None

    def prefetch(self, ids: Tensor) -> None:
        self._hint = ids if self.overlap else None

    def lookup(self, ids: Tensor, runs: Runs | None = None) -> Rows:
        fetch = self._ahead if self._ahead and torch.equal(self._ahead.ids, ids) else self._fetch(ids)
        self._ahead, self._distinct = None, fetch.distinct
        return Rows(*fetch.arrival())

    def apply(self, gradients: MergedGradients, lr: float | Tensor) -> None:
        """The distinct ids come first, and the host knows their number from the lookup without asking the device."""
        leaving = self.kernels.bus.download(*(part[: self._distinct] for part in gradients))
        self._deliver()
        self._returning = leaving, lr
        if not self.overlap:
            self._deliver()
        if self._hint is not None:
            self._ahead, self._hint = self._fetch(self._hint), None

    def flush(self) -> None:
        self._deliver()
        self._ahead = self._hint = None
        self.inner.flush()

    def _fetch(self, ids: Tensor) -> _Fetch:
        distinct, positions = ids.unique(return_inverse=True)
        rows = self.kernels.bus.staging(len(distinct), self.data.weights.shape[1])
        self.host_kernels.gather(*self.inner.lookup(distinct), rows)
        return _Fetch(ids, len(distinct), self.kernels.bus.upload(rows, positions))

    def _deliver(self) -> None:
        if self._returning:
            (arrival, lr), self._returning = self._returning, None
            self.inner.apply(MergedGradients(*arrival()), lr)
