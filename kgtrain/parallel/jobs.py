"""What a worker and an updater do. A lone worker runs the same job in the main process."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import torch
from torch import Tensor

from kgtrain.config.schema import Config
from kgtrain.console import log
from kgtrain.kernels import Kernels, select_kernels
from kgtrain.kernels.bus import PinningError
from kgtrain.kernels.devices import CPU, accelerator, using
from kgtrain.kernels.processor import bf16_pays
from kgtrain.kernels.trees import map_tensors, moved
from kgtrain.kernels.types import Comparator
from kgtrain.models import Model
from kgtrain.parallel.dealing import claimed, steps_worth_drawing
from kgtrain.parallel.partition import PartitionedStore
from kgtrain.parallel.queue import DeviceQueue, GradientQueue, QueuedStore, Ring, receive
from kgtrain.tables.disk import DiskStore
from kgtrain.tables.pinned import PinnedStore
from kgtrain.tables.store import LocalStore, RowStore, TableData
from kgtrain.tables.transfer import TransferStore
from kgtrain.training.examples import Groups, TrainingSet
from kgtrain.training.placement import worker_device
from kgtrain.training.sampler import Sampler
from kgtrain.training.worker import Worker, nothing


def training_kernels(config: Config, model: Model, device: torch.device) -> Kernels:
    bf16 = config.train.precision == "bf16"
    # Dot products keep their accuracy in bf16. An L2 distance does not: it is a small difference of large products.
    if config.train.precision == "auto" and model.comparator is Comparator.DOT:
        bf16 = bf16_pays() if device == CPU else accelerator().card(device.index).has_bf16
    return select_kernels(device, reference=config.train.kernels == "reference", bf16=bf16)


def _host_kernels(config: Config) -> Kernels:
    return select_kernels(CPU, reference=config.train.kernels == "reference")


def home_kernels(config: Config, worker_kernels: Kernels, home: torch.device) -> Kernels:
    """For the device that the tables are on."""
    return worker_kernels if home == worker_kernels.device else _host_kernels(config)


@dataclass
class WorkerJob:
    config: Config
    model: Model
    data: TrainingSet
    groups: Groups
    tables: dict[str, TableData]
    total_steps: int
    frozen: dict[str, Tensor] = field(default_factory=dict)
    rank: int = 0
    row_owners: Tensor | None = None  # (relation rows,) with relation partitions
    ring: Ring | None = None
    shares: int | None = None  # the descriptor from which to claim steps, where they are not dealt in advance
    heartbeat: Callable[[], None] = nothing

    @contextmanager
    def started(self, device: torch.device) -> Iterator[tuple[Worker, GradientQueue | None]]:
        """A worker on `device` that is ready for its first step."""
        with using(device), ExitStack() as pins:
            kernels = training_kernels(self.config, self.model, device)
            tables = self._pinned_tables(kernels, pins) if self.config.parallel.pin_table else self.tables
            config, home, queue = self.config, tables["entity"].weights.device, self._queue(kernels)
            partitioned = self.row_owners is not None
            data, groups = moved(self.data, home), moved(self.groups, home)
            worker = Worker(
                config,
                self.model,
                Sampler(data, groups, config, self.model, self.rank * partitioned),
                self._stores(tables, kernels, queue),
                kernels,
                self.total_steps,
                frozen=self.frozen,
                rank=self.rank,
                size=config.parallel.workers,
                own_examples=partitioned,
                on_progress=self.heartbeat,
                sender=queue.sender if isinstance(queue, DeviceQueue) else None,
            )
            worker.warm_up()
            yield worker, queue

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
            return self.tables

    def _queue(self, kernels: Kernels) -> GradientQueue | None:
        parallel = self.config.parallel
        if self.ring and parallel.pin_table:
            return DeviceQueue(self.ring, parallel.queue_depth, self.heartbeat, kernels.bus)
        return self.ring and GradientQueue(self.ring, parallel.queue_depth, self.heartbeat)

    def _stores(
        self, tables: dict[str, TableData], kernels: Kernels, queue: GradientQueue | None
    ) -> dict[str, RowStore]:
        parallel, home = self.config.parallel, tables["entity"].weights.device
        at_home, scoring = home_kernels(self.config, kernels, home), self.model.scoring_tables
        stores: dict[str, RowStore] = {}
        for number, (name, data) in enumerate(tables.items()):
            stores[name] = QueuedStore(data, at_home, queue, number) if queue else LocalStore(data, at_home)
            if parallel.table == "disk":
                stores[name] = DiskStore(stores[name])
            if parallel.pin_table:
                stores[name] = PinnedStore(stores[name], kernels)
            if home != kernels.device:
                stores[name] = TransferStore(stores[name], kernels, at_home, overlap=parallel.queue_depth > 0)
            if self.row_owners is not None and name in scoring and scoring[name].is_of_relations:
                stores[name] = PartitionedStore(stores[name], self.row_owners, self.rank, kernels)
        return stores

    def serve(self, control: Connection) -> None:
        with self.started(worker_device(self.config, self.rank)) as (worker, queue):
            counters = queue.take_counters if queue else dict
            if self.shares is not None:
                worker.draws_ahead = steps_worth_drawing(self.config.parallel.workers)
            control.send(counters())
            while True:
                steps = control.recv()
                totals = worker.train([worker.share(steps)] if self.shares is None else claimed(self.shares))
                totals.counters = counters()
                control.send(totals)


@dataclass
class UpdaterJob:
    config: Config
    tables: dict[str, TableData]
    number: int
    rings: list[Ring]  # one for each worker
    heartbeat: Callable[[], None]

    def serve(self, control: Connection) -> None:
        kernels = _host_kernels(self.config)
        stores = [LocalStore(data, kernels) for data in self.tables.values()]
        control.send(None)
        for table, gradients, lr in receive(self.rings, self.number, self.config.parallel.updaters, self.heartbeat):
            stores[table].apply(gradients, lr)
