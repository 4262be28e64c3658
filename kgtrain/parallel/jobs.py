"""What a worker and an updater do. Every worker is assembled here: in the main process, in a child, or in a rank."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.schema import Config
from kgtrain.console import log
from kgtrain.devices.bus import PinningError
from kgtrain.devices.choosing import CPU, using
from kgtrain.kernels import Kernels
from kgtrain.kernels.trees import moved
from kgtrain.models import Model
from kgtrain.models.tables import ENTITY
from kgtrain.parallel.dealing import claimed
from kgtrain.parallel.outbox import HostOutbox
from kgtrain.parallel.partition import PartitionedStore
from kgtrain.parallel.queue import GradientQueue, Mailbox, receive
from kgtrain.parallel.ring import Ring, RingFormat, RowFormat
from kgtrain.tables.disk import DiskStore
from kgtrain.tables.store import RowStore, TableData
from kgtrain.tables.transfer import MappedStore, TransferStore
from kgtrain.training.examples import Share
from kgtrain.training.placement import Place, TablePlacement, worker_device
from kgtrain.training.plan import Plan
from kgtrain.training.recipe import fp32_kernels, training_kernels
from kgtrain.training.sampler import Sampler
from kgtrain.training.transport import Transport
from kgtrain.training.worker import Worker, nothing


class Link(Protocol):
    """How the owner of a shard reaches the other shards."""

    tables: dict[str, TableData]  # its own, zeroed at first

    def transport(self, job: "WorkerJob", sampler: Sampler, kernels: Kernels) -> Transport: ...

    def fetch(self, table: str, ids: np.ndarray) -> Tensor:
        """(n, width) any rows, while nobody trains. All owners ask for the same ones at the same time."""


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
    link: Link | None = None
    ring: Ring | None = None
    mailbox: Mailbox | None = None
    dealer: int | None = None  # the descriptor from which to claim steps, where they are not dealt in advance
    heartbeat: Callable[[], None] = nothing

    @classmethod
    def each_of(cls, plan: Plan) -> Iterator["WorkerJob"]:
        for rank, share in enumerate(plan.division.shares(plan.graph)):
            yield cls(plan.config, plan.model, plan.placements, plan.total_steps, rank, share)

    @property
    def table_rows(self) -> dict[str, int]:
        return {name: table.rows for name, table in self.placements.items()}

    def ring_format(self, owners: int) -> RingFormat:
        """A record fits the first step. Only an encoder's steps vary in size, and a larger one takes several."""
        batch = next(Sampler(self.share, self.config, self.model).batches(range(1)))
        separate = self.config.train.repeats == "separate"
        tables = [
            RowFormat(table.width, table.accumulator_width * separate, min(len(batch.ids(name)), table.rows))
            for name, table in self.placements.items()
        ]
        return RingFormat(tables, owners)

    @contextmanager
    def started(self, device: torch.device) -> Iterator[Worker]:
        """A worker on `device` that is ready for its first step."""
        with using(device), ExitStack() as pins:
            kernels = training_kernels(self.config, self.model, device)
            tables = self._pinned_tables(kernels, pins) if self._is_pinned else self.tables
            home = tables[ENTITY].weights.device
            at_home = kernels if home == device else fp32_kernels(self.config, CPU)
            sampler = Sampler(moved(self.share, home), self.config, self.model)
            transport = self._transport(sampler, at_home)
            worker = Worker(
                self.config,
                self.model,
                sampler,
                {
                    name: self._store(name, transport.store(name, data, at_home), kernels)
                    for name, data in tables.items()
                },
                kernels,
                self.total_steps,
                frozen={} if transport.skips_frozen_rows else self.frozen,
                rank=self.rank,
                on_progress=self.heartbeat,
                transport=transport,
                # With few workers, the next share that one claims is likely among the steps just after its last.
                draws_ahead=0 if self.dealer is None else 32 // self.config.parallel.workers,
            )
            worker.warm_up()
            yield worker

    @property
    def _is_pinned(self) -> bool:
        return self.placements[ENTITY].place is Place.PINNED

    def _pinned_tables(self, kernels: Kernels, pins: ExitStack) -> dict[str, TableData]:
        """The GPU's view of the tables. If the driver refuses, this job goes on without."""

        def pinned(array: Tensor) -> Tensor:
            return pins.enter_context(kernels.bus.pinned(array))

        try:
            if not self.ring:
                return {name: TableData(*map(pinned, data)) for name, data in self.tables.items()}
            pinned(self.ring.memory)  # Only the updaters need the accumulators.
            return {name: data._replace(weights=pinned(data.weights)) for name, data in self.tables.items()}
        except PinningError as error:
            log.warning("the tables cannot be pinned (%s), so the host copies their rows, which is slower.", error)
            pins.close()
            self.config = self.config.updated({"parallel.pin_table": False, "parallel.cuda_graph": False})
            self.placements = {name: table._replace(place=Place.HOST) for name, table in self.placements.items()}
            return self.tables

    def _transport(self, sampler: Sampler, at_home: Kernels) -> Transport:
        if self.link:
            return self.link.transport(self, sampler, at_home)
        if not (self.ring and self.mailbox):
            return Transport()
        queue = GradientQueue(
            self.ring, list(self.placements), self.mailbox, self.config.parallel.queue_depth, self.heartbeat
        )
        if not self._is_pinned:
            return queue
        return HostOutbox(queue, self.table_rows, self.frozen, sampler.steps_per_block, at_home.device)

    def _store(self, name: str, store: RowStore, kernels: Kernels) -> RowStore:
        """What stands between the transport's store and the worker's `kernels`, from the table outwards."""
        placement, at_home = self.placements[name], store.kernels
        if placement.place is Place.DISK:
            store = DiskStore(store, at_home)
        if placement.place is Place.PINNED and not self.ring:
            store = MappedStore(store, kernels)
        if at_home is not kernels:
            store = TransferStore(
                store, kernels, at_home, overlap=self.config.parallel.queue_depth > 0 and not self.link
            )
        if placement.is_partitioned:
            assert self.share.row_owners is not None
            store = PartitionedStore(store, self.share.row_owners, self.rank, kernels)
        return store

    def serve(self, control: Connection) -> None:
        with self.started(worker_device(self.config, self.rank)) as worker:
            control.send(None)
            while True:
                steps = control.recv()
                control.send(worker.run(steps)[0] if self.dealer is None else worker.train(claimed(self.dealer)))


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
        for table, gradients, lr in receive(self.rings, self.mailbox, self.heartbeat):
            stores[table].apply(gradients, lr)
