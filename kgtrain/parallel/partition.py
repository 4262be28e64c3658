"""Relation partitions: each worker trains the triples of its own relations, and keeps those rows on its device."""

import torch
from torch import Tensor

from kgtrain.kernels import Kernels
from kgtrain.kernels.types import MergedGradients, Rows, Runs
from kgtrain.tables.store import RowStore, StoreInFront, TableData
from kgtrain.training.shares import CROSS


class PartitionedStore(StoreInFront):
    """A private copy of a relation table on the worker's device, in front of the shared table.

    A cross-partition row is refreshed from the shared table at lookup, and its gradient updates both. An owned row is
    written back, with its accumulator, at a flush.
    """

    in_place = False

    def __init__(self, shared: RowStore, owners: Tensor, rank: int, kernels: Kernels) -> None:
        """(rows,) `owners` is on the host, as are the ids of lookups."""
        super().__init__(shared, kernels)
        self.local = RowStore(TableData(*(part.to(kernels.device, copy=True) for part in shared.data)), kernels)
        self.is_cross = owners == CROSS
        self._owned = torch.nonzero(owners == rank).flatten()
        self._owned_on_device = self._owned.to(kernels.device)
        self._cross = self._owned_on_device[:0]

    def prefetch(self, ids: Tensor) -> None:
        self.inner.prefetch(self._cross_among(ids))

    def lookup(self, ids: Tensor, runs: Runs | None = None) -> Rows:
        cross = self._cross_among(ids)
        device_ids, self._cross = self.kernels.bus.upload(ids, cross)()
        fresh = self.kernels.buffers.get("cross-partition rows", len(cross), self.data.weights.shape[1])
        self.kernels.gather(*self.inner.lookup(cross), fresh)
        self.local.data.weights.index_copy_(0, self._cross, fresh)
        return self.local.lookup(device_ids)

    def apply(self, gradients: MergedGradients, lr: float | Tensor) -> None:
        # Found through a table, since a mask would make the host wait for the device. Id -1 lands in the spare entry.
        ids, rows = gradients.ids, len(self.is_cross)
        entry_of_row = ids.new_zeros(rows + 1).scatter_(0, ids % (rows + 1), torch.arange(len(ids), device=ids.device))
        cross = MergedGradients(*(part.index_select(0, entry_of_row[self._cross]) for part in gradients))
        # A frozen row has no entry of its own.
        self.inner.apply(cross._replace(ids=torch.where(cross.ids == self._cross, cross.ids, -1)), lr)
        self.local.apply(gradients, lr)

    def flush(self) -> None:
        owned = self.kernels.bus.download(*(part.index_select(0, self._owned_on_device) for part in self.local.data))
        for target, rows in zip(self.data, owned(), strict=True):
            target.index_copy_(0, self._owned, rows)
        self.inner.flush()

    def _cross_among(self, ids: Tensor) -> Tensor:
        return ids[self.is_cross[ids]].unique()
