"""Shards that trade rows and gradients by all-to-all: across machines, or among cards without peer access.

Every message has a fixed size and no value reaches the host, so a whole block of steps can be recorded. A step's
distinct rows stand in *segments* of a fixed capacity, one for each owner, and the rest of a segment is padding. A block
that needs more room is taken as idle steps by all workers. They then enlarge the segments, and take it again.
"""

import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from kgtrain.kernels import Kernels
from kgtrain.kernels.buffers import Buffers, zeros
from kgtrain.kernels.lookup import runs_of, starts_of
from kgtrain.kernels.trees import unstacked
from kgtrain.kernels.types import MergedGradients, Rows, Runs
from kgtrain.parallel.jobs import WorkerJob
from kgtrain.tables.store import RowStore, TableData
from kgtrain.training.sampler import Sampler
from kgtrain.training.transport import Transport

_NO_STEP = 2**62


class Route(NamedTuple):
    """The rows of this worker's shard that one step uses, with -1 for padding."""

    local: Tensor  # for its own batch
    served: Tensor  # for the others' batches, worker after worker
    local_moved: Tensor  # `local` without the frozen ones
    served_moved: Tensor  # the same for `served`, or for the ids of `served_runs`
    served_runs: Runs | None  # where several others may want one row


class ExchangeStore(RowStore):
    """Every worker makes the same calls in the same order.

    From a `depth` of 1, the gradients of step n - 1 travel while step n is computed. From 2, so do the rows of
    step n + 1.
    """

    in_place = False

    def __init__(
        self,
        data: TableData,
        kernels: Kernels,
        group: dist.ProcessGroup,
        depth: int,
        separate: bool,
        frozen: Tensor | None,
    ) -> None:
        """`data` is this worker's shard, padded to the size of the largest. `frozen` is a mask over the whole table."""
        super().__init__(data, kernels)
        self._group, self._rank, self._size, self._depth = group, group.rank(), group.size(), depth
        self._square_width, device = data.accumulators.shape[1] * separate, data.weights.device
        self._frozen = None if frozen is None else pad(frozen, (0, self._size))[self._rank :: self._size].to(device)
        self.capacities = [1, 1]  # of another worker's segment, and of this one's
        self.needs = torch.zeros(2, dtype=torch.int64, device=device)  # the same two, for the last block
        self._buffers = Buffers(device)
        self._routes: deque[Route] = deque()
        self._rows_arrive: dist.Work | None = None
        self._returning: list[dist.Work] = []
        self._received: tuple[Route, float | Tensor] | None = None

    @property
    def _remote(self) -> int:
        """The entries of the others' segments, which come before this worker's own."""
        return (self._size - 1) * self.capacities[0]

    @property
    def bytes_per_step(self) -> int:
        return self._remote * (8 + 4 * (2 * self.data.weights.shape[1] + self._square_width))

    def segmented(self, ids: Tensor) -> Runs:
        """Of (K, n) ids, with a run for each entry of the segments. Its id is the row's position in its shard."""
        size, shard_rows, (capacity, own_capacity) = self._size, len(self.data.weights), self.capacities
        owners = ids % size
        segments = torch.where(owners == self._rank, size - 1, owners - (owners > self._rank).long())
        ordered, order = (segments * shard_rows + ids // size).sort(stable=True)
        segments, numbers = ordered // shard_rows, (ordered.diff(prepend=ordered[:, :1]) != 0).cumsum(1)
        places, is_own = numbers - numbers.gather(1, torch.searchsorted(segments, segments)), segments == size - 1
        self.needs = torch.stack([(places * ~is_own).max(), (places * is_own).max()]) + 1
        # The clamp only keeps a block that does not fit within the buffers.
        entries = segments * capacity + places.clamp(max=capacity - 1 + is_own * (own_capacity - capacity))
        count = self._remote + own_capacity
        rows = ids.new_full((len(ids), count), -1).scatter_(1, entries, ordered % shard_rows)
        return Runs(rows, order, starts_of(entries, count), torch.empty_like(ids).scatter_(1, order, entries))

    def announce(self, ids: Tensor, lr: Tensor) -> Runs:
        """One exchange tells each owner what the others will want in all of these steps."""
        runs = self.segmented(ids)
        wanted = runs.ids[:, : self._remote].T.contiguous()
        self._exchange(arriving := torch.empty_like(wanted), wanted).wait()
        local, served = runs.ids[:, self._remote :].clone(), arriving.T.contiguous()
        served_runs = runs_of(served, len(self.data.weights) + 1) if self._size > 2 else None
        moved = (self._unfrozen(rows) for rows in (local, served_runs.ids if served_runs else served))
        self._routes = deque(unstacked(Route(local, served, next(moved), next(moved), served_runs)))
        return runs

    def lookup(self, ids: Tensor, runs: Runs | None = None) -> Rows:
        assert runs is not None
        rows = self._rows(0)
        (self._rows_arrive or self._send_rows(0)).wait()
        self.kernels.gather(self.data.weights, self._routes[0].local, rows[self._remote :])
        self._rows_arrive = self._send_rows(1) if self._depth > 1 and len(self._routes) > 1 else None
        return Rows(rows, runs.of_use)

    def destination(self) -> tuple[Tensor, Tensor]:
        self._apply_received()  # The last step's gradients were sent from here.
        return self._gradient_buffers("leaving", self._remote + self.capacities[1])

    def apply(self, gradients: MergedGradients, lr: float | Tensor) -> None:
        """They are sent from where they are, so they must be in `destination` or in memory that nobody reuses."""
        self._apply_received()
        route, values, remote = self._routes.popleft(), gradients[1:], self._remote
        arriving = self._gradient_buffers("arriving", remote)
        pairs = (pair for pair in zip(arriving, values, strict=True) if pair[0].numel())
        self._returning = [self._exchange(target, source[:remote]) for target, source in pairs]
        self._received = route, lr
        self.kernels.adagrad(*self.data, MergedGradients(route.local_moved, *(part[remote:] for part in values)), lr)
        if not (self._depth and self._routes):  # Nothing may be under way when a recorded block ends.
            self._apply_received()

    def _unfrozen(self, rows: Tensor) -> Tensor:
        return rows if self._frozen is None else torch.where(self._frozen[rows], -1, rows)

    def _rows(self, ahead: int) -> Tensor:
        """The buffer of this step's rows or of the next one's. Two take turns."""
        count, width = self._remote + self.capacities[1], self.data.weights.shape[1]
        return self._buffers.get("rows", 2, count, width)[(len(self._routes) - ahead) % 2]

    def _gradient_buffers(self, name: str, count: int) -> tuple[Tensor, Tensor]:
        get = self._buffers.get
        return get(f"{name} sums", count, self.data.weights.shape[1]), get(f"{name} squares", count, self._square_width)

    def _send_rows(self, ahead: int) -> dist.Work:
        leaving = self._buffers.get("leaving rows", self._remote, self.data.weights.shape[1])
        self.kernels.gather(self.data.weights, self._routes[ahead].served, leaving)
        return self._exchange(self._rows(ahead)[: self._remote], leaving)

    def _exchange(self, arriving: Tensor, leaving: Tensor) -> dist.Work:
        sizes = [self.capacities[0] * (rank != self._rank) for rank in range(self._size)]
        return dist.all_to_all_single(arriving, leaving, sizes, sizes, self._group, async_op=True)

    def _apply_received(self) -> None:
        if not self._received:
            return
        while self._returning:
            self._returning.pop().wait()
        (route, lr), self._received = self._received, None
        values = self._gradient_buffers("arriving", self._remote)
        if runs := route.served_runs:
            arrived, values = values, self._gradient_buffers("summed", len(runs.ids))
            for source, target in zip(arrived, values, strict=True):
                if source.numel():
                    self.kernels.sum_runs(runs, source, target, target[:, :0])
        self.kernels.adagrad(*self.data, MergedGradients(route.served_moved, *values), lr)


class Exchange(Transport):
    takes_idle_steps = skips_frozen_rows = True

    def __init__(
        self, stores: Mapping[str, ExchangeStore], group: dist.ProcessGroup, ids: Mapping[str, Tensor]
    ) -> None:
        """The segments start large enough for a block with these (K, n) ids of each table."""
        self._stores, self._group = stores, group
        self._most = {name: min(ids[name].shape[1], len(store.data.weights)) for name, store in stores.items()}
        for name, store in stores.items():
            store.segmented(ids[name])
        self._needs = self._agreed_needs()  # (tables, 2) the most so far
        self._capacities = torch.zeros_like(self._needs)
        self._first_refused, self._bytes_sent = self._needs.new_zeros(()), self._needs.new_zeros(())
        self._enlarge()

    def store(self, table: str, data: TableData, kernels: Kernels) -> RowStore:
        return self._stores[table]

    def carried(self, steps: Tensor, is_real: Tensor) -> Tensor:
        """Once a block is refused, so are all after it."""
        torch.maximum(self._needs, self._agreed_needs(), out=self._needs)
        fits = (self._needs <= self._capacities).all()
        torch.minimum(self._first_refused, torch.where(fits, _NO_STEP, steps[0]), out=self._first_refused)
        self._bytes_sent += len(steps) * sum(store.bytes_per_step for store in self._stores.values())
        return is_real & fits

    def make_room(self, steps: range) -> range:
        if refused := range(max(steps.start, int(self._first_refused)), steps.stop):
            self._enlarge()
        return refused

    def flush(self) -> dict[str, float]:
        sent = int(self._bytes_sent)
        self._bytes_sent.zero_()
        return {"bytes_sent": sent}

    def _agreed_needs(self) -> Tensor:
        needs = torch.stack([store.needs for store in self._stores.values()])
        dist.all_reduce(needs, dist.ReduceOp.MAX, self._group)
        return needs

    def _enlarge(self) -> None:
        """With a margin of about two standard deviations, and a twentieth, so that it is seldom needed again.

        Multiples of four keep every segment on the boundary that Triton's kernels were built for.
        """
        for (name, store), needs in zip(self._stores.items(), self._needs.tolist(), strict=True):
            store.capacities = [4 * math.ceil(min(self._most[name], 1.05 * need + 2 * need**0.5) / 4) for need in needs]
        self._capacities.copy_(torch.tensor([store.capacities for store in self._stores.values()]))
        self._first_refused.fill_(_NO_STEP)


class ExchangeLink:
    """A `Link` through a process group, whose backend suits the device that the shards are on."""

    def __init__(self, job: WorkerJob, group: dist.ProcessGroup, home: torch.device) -> None:
        self._group = group
        self.tables = {
            name: TableData(*(zeros(shape, home) for shape in table.shard_shapes(group.size())))
            for name, table in job.placements.items()
        }

    def transport(self, job: WorkerJob, sampler: Sampler, kernels: Kernels) -> Transport:
        options = self._group, job.config.parallel.queue_depth, job.config.train.repeats == "separate"
        stores = {
            name: ExchangeStore(data, kernels, *options, job.frozen.get(name)) for name, data in self.tables.items()
        }
        block = sampler.block(torch.arange(sampler.steps_per_block, device=sampler.device))
        return Exchange(stores, self._group, block.table_ids)

    def fetch(self, table: str, ids: np.ndarray) -> Tensor:
        positions, owners = np.divmod(ids, self._group.size())
        shard, local = self.tables[table].weights, np.flatnonzero(owners == self._group.rank())
        targets, sources = (torch.tensor(array).to(shard.device) for array in (local, positions[local]))
        rows = shard.new_zeros(len(ids), shard.shape[1]).index_copy_(0, targets, shard.index_select(0, sources))
        dist.all_reduce(rows, group=self._group)  # Adding the others' zeros is exact.
        return rows
