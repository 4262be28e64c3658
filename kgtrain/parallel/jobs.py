"""What a worker and an updater do. A lone worker runs the same job in the main process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

from kgtrain.config import Config
from kgtrain.kernels import Kernels, select_kernels
from kgtrain.kernels.devices import CPU, using
from kgtrain.kernels.processor import has_bf16
from kgtrain.kernels.types import Comparator
from kgtrain.models import Model
from kgtrain.parallel.partition import PartitionedStore
from kgtrain.parallel.queue import GradientQueue, QueuedStore, RingEnd, receive
from kgtrain.tables.disk import DiskStore
from kgtrain.tables.store import LocalStore, RowStore, TableData
from kgtrain.tables.transfer import TransferStore
from kgtrain.training.examples import Groups, TrainingSet
from kgtrain.training.placement import worker_device
from kgtrain.training.sampler import Sampler
from kgtrain.training.worker import Worker


def _nothing() -> None:
    pass


def training_kernels(config: Config, model: Model, device: torch.device) -> Kernels:
    # Dot products keep their accuracy in bf16. An L2 distance does not: it is a small difference of large products.
    is_safe = model.comparator is Comparator.DOT
    bf16 = config.train.precision == "bf16" or (config.train.precision == "auto" and is_safe and has_bf16(device))
    return select_kernels(device, reference=config.train.kernels == "reference", bf16=bf16)


def _host_kernels(config: Config) -> Kernels:
    return select_kernels(CPU, reference=config.train.kernels == "reference")


def home_kernels(config: Config, worker_kernels: Kernels, home: torch.device) -> Kernels:
    """For the device that the tables are on."""
    return worker_kernels if home == worker_kernels.device else _host_kernels(config)


def moved(value: Any, device: torch.device) -> Any:
    """A tensor, or named tuples of tensors, on `device`."""
    if isinstance(value, tuple):
        return type(value)(*(moved(item, device) for item in value))
    return value.to(device) if isinstance(value, Tensor) else value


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
    rings: Sequence[RingEnd] = ()
    heartbeat: Callable[[], None] = _nothing

    def build(self, device: torch.device) -> tuple[Worker, GradientQueue | None]:
        """A worker on `device` that is ready for its first step."""
        config, kernels = self.config, training_kernels(self.config, self.model, device)
        home = self.tables["entity"].weights.device
        at_home = home_kernels(config, kernels, home)
        depth = config.parallel.queue_depth
        queue = GradientQueue(self.rings, depth, at_home, self.heartbeat) if self.rings else None
        stores: dict[str, RowStore] = {}
        for number, (name, data) in enumerate(self.tables.items()):
            stores[name] = QueuedStore(data, at_home, queue, number) if queue else LocalStore(data, at_home)
            if config.parallel.table == "disk":
                stores[name] = DiskStore(stores[name])
            if home != device:
                stores[name] = TransferStore(stores[name], kernels, overlap=depth > 0)
            if self.row_owners is not None and name in ("relation", "projection"):
                stores[name] = PartitionedStore(stores[name], self.row_owners, self.rank, kernels)
        partitioned = self.row_owners is not None
        sampler = Sampler(moved(self.data, home), moved(self.groups, home), config, self.model, self.rank * partitioned)
        worker = Worker(
            config,
            self.model,
            sampler,
            stores,
            kernels,
            self.total_steps,
            frozen=self.frozen,
            rank=self.rank,
            size=config.parallel.workers,
            own_examples=partitioned,
            on_step=self.heartbeat,
        )
        worker.warm_up()
        return worker, queue

    def serve(self, control: Connection) -> None:
        with using(device := worker_device(self.config, self.rank)):
            worker, queue = self.build(device)
            counters = queue.take_counters if queue else dict
            control.send(counters())
            while True:
                (totals,) = worker.run(control.recv())
                totals.counters = counters()
                control.send(totals)


@dataclass
class UpdaterJob:
    config: Config
    tables: dict[str, TableData]
    rings: Sequence[RingEnd]
    heartbeat: Callable[[], None]

    def serve(self, control: Connection) -> None:
        kernels = _host_kernels(self.config)
        stores = [LocalStore(data, kernels) for data in self.tables.values()]
        control.send(None)
        for table, gradients, lr in receive(self.rings, self.heartbeat):
            stores[table].apply(gradients, lr)
