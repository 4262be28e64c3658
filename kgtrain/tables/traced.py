"""Traced lookups: a table notes the ids and a buffer for their gradients, and its update consumes that trace."""

import torch
from torch import Tensor

from kgtrain.kernels import Kernels
from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.types import Flow, MergedGradients
from kgtrain.tables.store import RowStore


class TracedTable:
    """Sparse Adagrad over any `RowStore`. Nothing here costs more for a larger table."""

    def __init__(self, store: RowStore, kernels: Kernels, *, separate: bool, frozen: Tensor | None = None) -> None:
        """`separate` is the rule for repeats; (rows,) `frozen`, on the kernels' device, marks rows that never move."""
        self.store = store
        self.kernels = kernels
        self.square_width = store.data.accumulators.shape[1] if separate else 0
        self.frozen = frozen
        self.width = store.data.weights.shape[1]
        self.trace: list[tuple[Tensor, Tensor]] = []
        self._buffers = Buffers(kernels.device)

    def lookup(self, ids: Tensor, device_ids: Tensor) -> Flow:
        """The (n, width) rows, and a buffer that the caller must fill with their gradients.

        `ids` is on the store's side of the bus and `device_ids` is its copy on the worker's. Both buffers are reused
        after the next update.
        """
        rows = self._buffers.flow(f"lookup {len(self.trace)}", len(ids), self.width)
        self.store.lookup(ids, rows.value)
        self.trace.append((device_ids, rows.grad))
        return rows

    def update(self, lr: float | Tensor) -> None:
        """Apply the traced gradients and clear the trace."""
        if self.trace:
            self.store.apply(self.merged(keep=False), lr)
            self.trace = []

    def merged(self, *, keep: bool) -> MergedGradients:
        """The trace with repeats summed. Merging works in place, unless told to `keep` the trace intact."""
        if len(self.trace) == 1 and not keep:
            ids, grads = self.trace[0]
        else:
            ids, grads = (torch.cat(parts) for parts in zip(*self.trace, strict=True))
        merged = self.kernels.merge(ids, grads, self.square_width)
        if self.frozen is None:
            return merged
        return merged._replace(ids=torch.where(self.frozen[merged.ids], -1, merged.ids))
