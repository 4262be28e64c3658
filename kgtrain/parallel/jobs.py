"""What a worker and an updater do. Every worker is assembled here: in the main process, in a child, or in a rank."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import torch
from torch import Tensor

from kgtrain.config.schema import Config
from kgtrain.console import log
from kgtrain.kernels import Kernels
from kgtrain.kernels.bus import PinningError
from kgtrain.kernels.devices import CPU, using
from kgtrain.kernels.trees import map_tensors, moved
from kgtrain.models import Model
from kgtrain.models.tables import ENTITY
from kgtrain.parallel.cluster.store import ShardedStore, Sharding
from kgtrain.parallel.dealing import claimed
from kgtrain.parallel.partition import PartitionedStore
from kgtrain.parallel.queue import DeviceQueue, GradientQueue, Mailbox, QueuedStore, Ring, receive
from kgtrain.tables.disk import DiskStore
from kgtrain.tables.store import RowStore, TableData
from kgtrain.tables.transfer import PinnedStore, TransferStore
from kgtrain.training.examples import Share
from kgtrain.training.placement import TablePlacement, worker_device
from kgtrain.training.plan import Plan
from kgtrain.training.recipe import fp32_kernels, training_kernels
from kgtrain.training.sampler import Sampler
from kgtrain.training.worker import Worker, nothing


@dataclass
class WorkerJob:
    config: Config
    model: Model
    placements: dict[str, TablePlacement]
    total_steps: int
    rank: int
    share: Share
    # The rest comes from whoever starts the job.
    tables: dict[str, TableData] = field(default_factory=dict)
    frozen: Mapping[str, Tensor] = field(default_factory=dict)
    sharding: Sharding | None = None
    ring: Ring | None = None
    mailbox: Mailbox | None = None
    dealer: int | None = None  # the descriptor from which to claim steps, where they are not dealt in advance
    heartbeat: Callable[[], None] = nothing

    @classmethod
    def each_of(cls, plan: Plan) -> Iterator["WorkerJob"]:
        for rank, share in enumerate(plan.division.shares(plan.graph)):
            yield cls(plan.config, plan.model, plan.placements, plan.total_steps, rank, share)

    def rows_per_step(self) -> dict[str, int]:
        """By table, the most distinct rows of the first step. Only an encoder's steps vary in size."""
        batch = next(Sampler(self.share, self.config, self.model).batches(range(1)))
        return {name: min(len(batch.ids(name)), table.rows) for name, table in self.placements.items()}

    @contextmanager
    def started(self, device: torch.device) -> Iterator[Worker]:
        """A worker on `device` that is ready for its first step."""
        with using(device), ExitStack() as pins:
            kernels = training_kernels(self.config, self.model, device)
            tables = self._pinned_tables(kernels, pins) if self.placements[ENTITY].is_pinned else self.tables
            home, queue = tables[ENTITY].weights.device, self._queue(kernels)
            at_home = kernels if home == device else fp32_kernels(self.config, CPU)
            worker = Worker(
                self.config,
                self.model,
                Sampler(moved(self.share, home), self.config, self.model),
                {name: self._store(name, data, kernels, at_home, queue) for name, data in tables.items()},
                kernels,
                self.total_steps,
                frozen={} if self.sharding else self.frozen,  # A row's owner decides whether it moves.
                rank=self.rank,
                on_progress=self.heartbeat,
                sender=queue.sender if isinstance(queue, DeviceQueue) else None,
                # With few workers, the next share that one claims is likely among the steps just after its last.
                draws_ahead=0 if self.dealer is None else 32 // self.config.parallel.workers,
            )
            worker.warm_up()
            yield worker

    def _pinned_tables(self, kernels: Kernels, pins: ExitStack) -> dict[str, TableData]:
        """The GPU's view of the tables. If the driver refuses, this job goes on without."""
        try:
            if self.ring:
                pins.enter_context(kernels.bus.pinned(self.ring.memory))
            return map_tensors(lambda array: pins.enter_context(kernels.bus.pinned(array)), self.tables)
        except PinningError as error:
            log.warning("the tables cannot be pinned (%s), so the host copies their rows, which is slower.", error)
            pins.close()
            self.config = self.config.updated({"parallel.pin_table": False, "parallel.cuda_graph": False})
            self.placements = {name: table._replace(is_pinned=False) for name, table in self.placements.items()}
            return self.tables

    def _queue(self, kernels: Kernels) -> GradientQueue | None:
        if not (self.ring and self.mailbox):
            return None
        arguments = self.ring, self.mailbox, self.config.parallel.queue_depth, self.heartbeat
        return DeviceQueue(*arguments, kernels.bus) if self.placements[ENTITY].is_pinned else GradientQueue(*arguments)

    def _store(
        self, name: str, data: TableData, kernels: Kernels, at_home: Kernels, queue: GradientQueue | None
    ) -> RowStore:
        """From the table outwards. `at_home` has the kernels of the device that `data` is on."""
        placement, overlap, store = self.placements[name], self.config.parallel.queue_depth > 0, RowStore(data, at_home)
        if self.sharding:
            memory, frozen = self.sharding.memory[name], self.frozen.get(name)
            separate = self.config.train.repeats == "separate"
            store = ShardedStore(data, memory, self.sharding.group, at_home, overlap, separate, frozen)
        elif queue:
            store = QueuedStore(data, at_home, queue, list(self.placements).index(name))
        if placement.is_on_disk:
            store = DiskStore(store, at_home)
        if placement.is_pinned:
            store = PinnedStore(store, kernels)
        if at_home is not kernels:
            store = TransferStore(store, kernels, at_home, overlap=overlap and not self.sharding)
        if placement.is_partitioned:
            assert self.share.row_owners is not None
            store = PartitionedStore(store, self.share.row_owners, self.rank, kernels)
        return store

    def serve(self, control: Connection) -> None:
        with self.started(worker_device(self.config, self.rank)) as worker:
            control.send(None)
            while True:
                steps = control.recv()
                control.send(worker.train([worker.share(steps)] if self.dealer is None else claimed(self.dealer)))


@dataclass
class UpdaterJob:
    config: Config
    tables: dict[str, TableData]
    mailbox: Mailbox
    rings: list[Ring]  # one for each worker
    heartbeat: Callable[[], None]

    def serve(self, control: Connection) -> None:
        kernels = fp32_kernels(self.config, CPU)
        stores = [RowStore(data, kernels) for data in self.tables.values()]
        control.send(None)
        for table, gradients, lr in receive(self.rings, self.mailbox, self.config.parallel.updaters, self.heartbeat):
            stores[table].apply(gradients, lr)
