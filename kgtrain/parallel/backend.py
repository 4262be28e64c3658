"""Where a run's tables live and its workers run. These are whole tables; `shards` has the same for divided ones."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from kgtrain.console import log
from kgtrain.devices.choosing import CPU, accelerator, using
from kgtrain.devices.processor import threads
from kgtrain.kernels.buffers import zeros
from kgtrain.machine import usable_cores
from kgtrain.models.tables import ENTITY
from kgtrain.parallel.jobs import WorkerJob
from kgtrain.parallel.memory import SharedMemory
from kgtrain.parallel.pool import start_pool
from kgtrain.ranking.spreading import count_on_devices
from kgtrain.ranking.task import Poll, Task
from kgtrain.runs.arrays import Descriptions, write_arrays
from kgtrain.runs.snapshots import INPUT_PREFIX, Snapshot, arrays_of, weights_of
from kgtrain.tables.disk import read_in_order
from kgtrain.tables.store import TableData
from kgtrain.training.neighbours import encode_all
from kgtrain.training.placement import Place, TablePlacement, worker_device
from kgtrain.training.plan import Plan
from kgtrain.training.recipe import fp32_kernels
from kgtrain.training.worker import WorkerGroup

Arrays = Mapping[str, Tensor]


class Backend(Protocol):
    # Zeroed at first. Callers only read and write slices of rows, so these need not be in this process.
    tables: dict[str, TableData]

    def start_workers(self, frozen: Arrays) -> AbstractContextManager[tuple[WorkerGroup, dict[str, int]]]:
        """Workers that are ready for their first step, and the id of each other process by name."""

    def whole_model(self, saved: Snapshot | None = None) -> AbstractContextManager[Arrays]:
        """The arrays to rank with and to save, while no worker runs. `saved` first takes the place of the weights."""

    def count_ahead(self, model: Arrays, task: Task, poll: Poll) -> np.ndarray:
        """The task's `count_ahead`, inside `whole_model`."""

    def write_checkpoint(self, folder: Path) -> Descriptions: ...


class Machine(ExitStack):
    def __init__(self, plan: Plan, folder: Path) -> None:
        """Tables on a disk are nameless files in `folder`."""
        super().__init__()
        self._plan = plan
        self._ranking_devices = [worker_device(plan.config, rank) for rank in range(plan.config.parallel.workers)]
        self._disk = folder if plan.placements[ENTITY].place is Place.DISK else None
        self._has_children = plan.config.parallel.workers + plan.config.parallel.updaters > 1
        self._memory = self.enter_context(SharedMemory())
        self._kernels = cache(partial(fp32_kernels, plan.config))
        self.tables = {name: self._allocate(placement) for name, placement in plan.placements.items()}

    @property
    def _device(self) -> torch.device:
        return self._ranking_devices[0]

    def _allocate(self, table: TablePlacement) -> TableData:
        if table.place in (Place.DISK, Place.PINNED) or self._has_children:
            return TableData(*(self._memory.zeros(shape, disk=self._disk) for shape in table.shapes))
        return TableData(
            *(zeros(shape, self._device if table.place is Place.DEVICE else CPU) for shape in table.shapes)
        )

    @contextmanager
    def start_workers(self, frozen: Arrays) -> Iterator[tuple[WorkerGroup, dict[str, int]]]:
        plan, devices = self._plan, self._ranking_devices
        if self._has_children:
            # The parent swaps its triples for the shared ones, so that there is one copy in all.
            plan.graph = plan.graph.with_train(self._memory.share(torch.from_numpy(plan.graph.train)).numpy())
        jobs = [replace(job, tables=self.tables, frozen=frozen) for job in WorkerJob.each_of(plan)]
        if not self._has_children:
            with jobs[0].started(self._device) as worker:
                yield worker, {}
            return
        shareable = [device for device in devices if device == CPU or not accelerator().card(device.index).is_exclusive]
        if not shareable:
            log.info("GPU %d is in exclusive-process mode, so validation runs on the CPU.", self._device.index)
        self._ranking_devices = shareable or [CPU]
        with start_pool(jobs, self._memory) as started:
            yield started
        self._ranking_devices = devices

    @contextmanager
    def whole_model(self, saved: Snapshot | None = None) -> Iterator[Arrays]:
        """An encoder's vectors take the names of the rows that it reads."""
        model, graph, weights = self._plan.model, self._plan.graph, weights_of(self.tables)
        with using(self._device), self._reading_all():
            if saved:
                saved.fill_weights(self.tables)
            vectors = encode_all(model, graph, weights, self._device, self._disk) if model.encoder else {}
            yield weights | {INPUT_PREFIX + name: weights[name] for name in vectors} | vectors

    def count_ahead(self, model: Arrays, task: Task, poll: Poll) -> np.ndarray:
        return count_on_devices(task, self._plan.model, model, self._ranking_devices, self._kernels, poll)

    def write_checkpoint(self, folder: Path) -> Descriptions:
        with self._reading_all():
            return write_arrays(arrays_of(self.tables), folder)

    @contextmanager
    def _reading_all(self) -> Iterator[None]:
        """With every core, since no worker runs meanwhile."""
        with threads(usable_cores()), read_in_order(self.tables.values() if self._disk else ()):
            yield
