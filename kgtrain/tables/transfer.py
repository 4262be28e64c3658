"""The two ways in which rows that lie elsewhere reach a worker on a GPU. Each distinct row crosses once a step."""

from typing import NamedTuple

import torch
from torch import Tensor

from kgtrain.devices.bus import Arrival
from kgtrain.kernels import Kernels
from kgtrain.kernels.types import MergedGradients, Rows, Runs
from kgtrain.tables.store import RowStore, StoreInFront


class MappedStore(StoreInFront):
    """`data` is the GPU's view of pinned host memory or of other cards' shards, so it reads the rows by itself."""

    def lookup(self, ids: Tensor, runs: Runs | None = None) -> Rows:
        assert runs is not None
        fetched = self.kernels.buffers.get(f"mapped rows {id(self)}", len(runs.ids), self.data.weights.shape[1])
        self.kernels.gather(self.data.weights, runs.ids, fetched)
        return Rows(fetched, runs.of_use)

    def destination(self) -> tuple[Tensor, Tensor] | None:
        return self.inner.destination()


class _Fetch(NamedTuple):
    ids: Tensor
    distinct: int
    arrival: Arrival  # the distinct rows, and each id's position among them


class TransferStore(StoreInFront):
    """The host copies the rows, since they are not pinned.

    With `overlap`, it sends step n - 1's gradients on and gathers step n + 1's rows during step n. A row is then one
    step staler than the inner store makes it.
    """

    in_place = False

    def __init__(self, inner: RowStore, kernels: Kernels, host_kernels: Kernels, *, overlap: bool) -> None:
        super().__init__(inner, kernels)
        self.host_kernels, self.overlap = host_kernels, overlap
        self._hint: Tensor | None = None
        self._ahead: _Fetch | None = None
        self._distinct = 0
        self._returning: tuple[Arrival, float | Tensor] | None = None

    def prefetch(self, ids: Tensor) -> None:
        self._hint = ids if self.overlap else None

    def lookup(self, ids: Tensor, runs: Runs | None = None) -> Rows:
        fetch = self._ahead if self._ahead and torch.equal(self._ahead.ids, ids) else self._fetch(ids, runs)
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

    def _fetch(self, ids: Tensor, runs: Runs | None = None) -> _Fetch:
        if runs:  # The inner store has laid the distinct rows out in its own way.
            source, positions = self.inner.lookup(ids, runs)
            rows = self.kernels.bus.staging(*source.shape).copy_(source)
            return _Fetch(ids, len(rows), self.kernels.bus.upload(rows, positions))
        distinct, positions = ids.unique(return_inverse=True)
        rows = self.kernels.bus.staging(len(distinct), self.data.weights.shape[1])
        self.host_kernels.gather(*self.inner.lookup(distinct), rows)
        return _Fetch(ids, len(distinct), self.kernels.bus.upload(rows, positions))

    def _deliver(self) -> None:
        if self._returning:
            (arrival, lr), self._returning = self._returning, None
            self.inner.apply(MergedGradients(*arrival()), lr)
