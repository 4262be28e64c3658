"""Traced lookups: a table notes a step's uses of its rows and their gradients, and its update consumes that trace."""

import torch
from torch import Tensor

from kgtrain.kernels import Kernels
from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.lookup import Lookup
from kgtrain.kernels.types import MergedGradients, RowRules, Uses
from kgtrain.tables.store import RowStore


def without_frozen(gradients: MergedGradients, frozen: Tensor | None) -> MergedGradients:
    """(rows,) `frozen` marks the rows that never move."""
    if frozen is None:
        return gradients
    return gradients._replace(ids=torch.where(frozen[gradients.ids], -1, gradients.ids))


class TracedTable:
    """Sparse Adagrad over any `RowStore`. Nothing here costs more for a larger table."""

    def __init__(self, store: RowStore, kernels: Kernels, rules: RowRules, frozen: Tensor | None = None) -> None:
        """`frozen` is on the kernels' device."""
        self.store, self.kernels, self.rules, self.frozen = store, kernels, rules, frozen
        self._buffers = Buffers(kernels.device)

    def lookup(self, uses: Uses, stored: Uses) -> Lookup:
        """`stored` is the same as `uses`, on the store's side of the bus. The last step's buffers are reused."""
        table = self.store.data if self.store.in_place and self.frozen is None else None
        rows = self.store.lookup(stored.ids, stored.runs)
        return self.kernels.lookup(self.kernels, self._buffers, self.rules, rows, uses, table)

    def update(self, lookup: Lookup, stored: Uses) -> None:
        """Once every use has been given its gradient."""
        if lookup.table:
            lookup.update()
        else:
            destination = self.store.destination()
            gradients = lookup.merged_into(*destination) if destination else lookup.merged()
            self.store.apply(without_frozen(gradients, self.frozen), stored.lr)
