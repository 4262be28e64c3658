"""A table sharded over ranks. Row i is on rank i modulo their number, as row i // ranks of that rank's shard."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from kgtrain.kernels import Kernels
from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.types import MergedGradients, Rows, Runs
from kgtrain.tables.store import RowStore, TableData
from kgtrain.tables.traced import without_frozen


class Sharding(NamedTuple):
    group: dist.ProcessGroup
    memory: Mapping[str, Tensor]  # by table: this rank's weights, and then room for one step's remote rows


class Route(NamedTuple):
    """How one step's rows travel. Its gradients take the same way back."""

    sources: Tensor  # (n,) where each looked-up row stands in the shard, or in the spare rows after it
    remote: Tensor  # (m,) the distinct ids that other ranks own, ascending
    order: Tensor  # (m,) positions in `remote`, rank after rank
    wanted: list[int]  # how many of those each rank owns
    served: Tensor  # the rows of this shard that the other ranks want, rank after rank
    serving: list[int]


class ShardedStore(RowStore):
    """Every rank makes the same calls in the same order. Own rows are read and updated in place.

    With `overlap`, the rows of step n + 1 and the gradients of step n - 1 travel while step n is computed.
    """

    in_place = False

    def __init__(
        self,
        data: TableData,
        memory: Tensor,
        group: dist.ProcessGroup,
        kernels: Kernels,
        overlap: bool,
        separate: bool,
        frozen: Tensor | None,
    ) -> None:
        """`memory` is as in `Sharding`. `frozen` is a mask over the whole table."""
        # Kernels of its own, since merging what arrives would overwrite the scratch with the step's merged gradients.
        super().__init__(data, type(kernels)(kernels.device))
        self._memory, self._group, self._overlap = memory, group, overlap
        self._rank, self._size = group.rank(), group.size()
        self._frozen = None
        if frozen is not None:  # Padded, since a table may have fewer rows than there are ranks.
            self._frozen = pad(frozen, (0, self._size))[self._rank :: self._size].to(memory.device)
        self._square_width = data.accumulators.shape[1] if separate else 0
        self._buffers = Buffers(memory.device)
        self._routes: deque[Route] = deque()
        self._rows_arrive: dist.Work | None = None
        self._returning: list[dist.Work] = []
        self._received: tuple[MergedGradients, float | Tensor] | None = None
        self._bytes_sent = 0

    def announce(self, steps: Iterable[Tensor]) -> None:
        """The routes of all these steps are agreed in two exchanges."""
        size, shard_rows, device = self._size, len(self.data.weights), self._memory.device
        plans, requests = [], []
        for ids in (ids.cpu().numpy() for ids in steps):
            sources, owners = np.divmod(ids, size)
            remote, entries = np.unique(ids[owners != self._rank], return_inverse=True)
            order = np.argsort(remote % size, kind="stable")
            sources[owners != self._rank] = shard_rows + np.argsort(order)[entries]
            wanted = np.bincount(remote % size, minlength=size)
            plans.append((sources, remote, order, wanted))
            requests.append(np.split(remote[order] // size, wanted.cumsum()[:-1]))
        counts = torch.tensor(np.stack([plan[3] for plan in plans], axis=1)).to(device)
        self._exchange(serving := torch.empty_like(counts), counts, [1] * size, [1] * size).wait()
        asked = np.concatenate([request[rank] for rank in range(size) for request in requests])
        served = torch.empty(int(serving.sum()), dtype=torch.int64, device=device)
        self._exchange(served, torch.tensor(asked).to(device), serving.sum(1).tolist(), counts.sum(1).tolist()).wait()
        parts = served.split_with_sizes(serving.flatten().tolist())
        for step, ((*arrays, wanted), amounts) in enumerate(zip(plans, serving.T.tolist(), strict=True)):
            own, others, by_rank = (torch.from_numpy(array).to(device) for array in arrays)
            self._routes.append(
                Route(own, others, by_rank, wanted.tolist(), torch.cat(parts[step :: len(plans)]), amounts)
            )

    def lookup(self, ids: Tensor, runs: Runs | None = None) -> Rows:
        route = self._routes[0]
        (self._rows_arrive or self._send_rows(route)).wait()
        self._rows_arrive = None
        if not (self._overlap and len(self._routes) > 1):
            return Rows(self._memory, route.sources)
        # The next step's rows are about to take the place of this one's.
        rows = self._buffers.get("rows", len(ids), self._memory.shape[1])
        self.kernels.gather(self._memory, route.sources, rows)
        self._rows_arrive = self._send_rows(self._routes[1])
        return Rows(rows, torch.arange(len(ids), device=ids.device))

    def apply(self, gradients: MergedGradients, lr: float | Tensor) -> None:
        route, ids = self._routes.popleft(), gradients.ids
        self._apply_received()
        is_own = ids % self._size == self._rank
        self._update(gradients._replace(ids=torch.where(is_own, ids // self._size, -1)), lr)  # -1 // size is -1.
        # Found through a table, since a mask would make the host wait for a GPU. Own ids land in its first entry.
        slots = torch.searchsorted(route.remote, torch.where(is_own, -1, ids), right=True)
        table = ids.new_zeros(len(route.remote) + 1).scatter_(0, slots, torch.arange(len(ids), device=ids.device))
        entries = table[1:].index_select(0, route.order)
        arriving = []
        for name, values in (("sums", gradients.sums), ("squares", gradients.squares)):
            arriving.append(self._buffers.get(f"arriving {name}", len(route.served), values.shape[1]))
            if values.shape[1]:
                leaving = self._buffers.get(f"leaving {name}", len(entries), values.shape[1])
                self.kernels.gather(values, entries, leaving)
                self._returning.append(self._exchange(arriving[-1], leaving, route.serving, route.wanted))
        self._received = MergedGradients(route.served, *arriving), lr
        if not self._overlap:
            self._apply_received()

    def flush(self) -> dict[str, float]:
        self._apply_received()
        sent, self._bytes_sent = self._bytes_sent, 0
        return {"bytes_sent": sent}

    def _send_rows(self, route: Route) -> dist.Work:
        leaving = self._buffers.get("leaving rows", len(route.served), self._memory.shape[1])
        self.kernels.gather(self.data.weights, route.served, leaving)
        spare = self._memory[len(self.data.weights) :][: len(route.remote)]
        return self._exchange(spare, leaving, route.wanted, route.serving)

    def _exchange(self, arriving: Tensor, leaving: Tensor, arrivals: list[int], departures: list[int]) -> dist.Work:
        self._bytes_sent += leaving.nbytes
        return dist.all_to_all_single(arriving, leaving, arrivals, departures, self._group, async_op=True)

    def _apply_received(self) -> None:
        while self._returning:
            self._returning.pop().wait()
        if self._received and len(self._received[0].ids):
            gradients, lr = self._received
            if self._size > 2:  # Several ranks may have sent the same row.
                ids, sums, squares = gradients
                squares = self.kernels.merge(ids, squares, 0).sums if self._square_width else squares
                gradients = self.kernels.merge(ids, sums, 0)._replace(squares=squares)
            self._update(gradients, lr)
        self._received = None

    def _update(self, gradients: MergedGradients, lr: float | Tensor) -> None:
        if len(gradients.ids):
            self.kernels.adagrad(*self.data, without_frozen(gradients, self._frozen), lr)
