"""A pinned host table, whose rows a GPU reads over the bus by itself. The host then copies none of them."""

from torch import Tensor

from kgtrain.kernels import Kernels
from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.types import MergedGradients, Rows, Runs
from kgtrain.tables.store import RowStore


class PinnedStore:
    """In front of a store whose `data` is the GPU's view of host memory. Each distinct row is fetched once a step."""

    def __init__(self, store: RowStore, kernels: Kernels) -> None:
        self._store, self._kernels = store, kernels
        self.data, self.in_place = store.data, store.in_place
        self._buffers = Buffers(kernels.device)

    def prefetch(self, ids: Tensor) -> None:
        pass

    def lookup(self, ids: Tensor, runs: Runs | None = None) -> Rows:
        assert runs is not None
        fetched = self._buffers.get("rows", len(runs.ids), self.data.weights.shape[1])
        self._kernels.gather(self.data.weights, runs.ids, fetched)
        return Rows(fetched, runs.of_use)

    def apply(self, gradients: MergedGradients, lr: float | Tensor) -> None:
        self._store.apply(gradients, lr)

    def flush(self) -> None:
        self._store.flush()
