"""Where a run's tables live and its workers run. This is one machine; `cluster` has the same for several."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Protocol

import numpy as np
from torch import Tensor

from kgtrain.console import log
from kgtrain.kernels import select_kernels
from kgtrain.kernels.devices import CPU, accelerator, using
from kgtrain.kernels.processor import threads
from kgtrain.machine import usable_cores
from kgtrain.parallel.memory import SharedMemory
from kgtrain.parallel.pool import allocate_tables, has_children, start_workers
from kgtrain.ranking.scorer import Scorer
from kgtrain.ranking.task import Poll, RankingTask
from kgtrain.runs.arrays import Descriptions, write_arrays
from kgtrain.runs.snapshots import INPUT_PREFIX, Snapshot, arrays_of, weights_of
from kgtrain.tables.disk import read_in_order
from kgtrain.tables.store import TableData
from kgtrain.training.loop import Tables
from kgtrain.training.neighbours import encode_all
from kgtrain.training.placement import worker_device
from kgtrain.training.plan import Plan
from kgtrain.training.worker import WorkerGroup


class Backend(Tables, Protocol):
    # Zeroed at first. Callers only read and write slices of rows, so these need not be in this process.
    tables: dict[str, TableData]

    def start_workers(self, frozen: Mapping[str, Tensor]) -> AbstractContextManager[tuple[WorkerGroup, dict[str, int]]]:
        """Workers that are ready for their first step, and the id of each other process by name."""

    def load_model(self, model: Snapshot) -> None:
        """Put a saved model's rows in the place of the tables' weights."""

    def count_ahead(self, task: RankingTask, poll: Poll) -> np.ndarray:
        """`RankingTask.count_ahead`, with the tables as they are."""


class Machine(ExitStack):
    def __init__(self, plan: Plan, folder: Path) -> None:
        super().__init__()
        self._plan, self._folder, self._device = plan, folder, worker_device(plan.config, 0)
        self._memory = self.enter_context(SharedMemory())
        self._kernels = cache(partial(select_kernels, reference=plan.config.train.kernels == "reference"))
        self.tables = allocate_tables(plan, self._memory, folder)

    @contextmanager
    def start_workers(self, frozen: Mapping[str, Tensor]) -> Iterator[tuple[WorkerGroup, dict[str, int]]]:
        device = self._device
        if device != CPU and has_children(self._plan) and accelerator().card(device.index).is_exclusive:
            log.info("GPU %d is in exclusive-process mode, so validation runs on the CPU.", device.index)
            self._device = CPU
        with start_workers(self._plan, self.tables, self._memory, frozen) as started:
            yield started
        self._device = device

    def load_model(self, model: Snapshot) -> None:
        with self._whole_pass():
            model.fill_weights(self.tables)

    def count_ahead(self, task: RankingTask, poll: Poll) -> np.ndarray:
        with self._whole_pass():
            return task.count_ahead(Scorer(self._plan.model, self._model(), self._kernels(self._device)), poll)

    def write_checkpoint(self, folder: Path) -> Descriptions:
        with self._whole_pass():
            return write_arrays(arrays_of(self.tables), folder)

    def write_model(self, folder: Path) -> Descriptions:
        with self._whole_pass():
            return write_arrays(self._model(), folder)

    @contextmanager
    def _whole_pass(self) -> Iterator[None]:
        """On the first worker's device, and with every core, since no worker runs meanwhile."""
        on_disk = self.tables.values() if self._plan.config.parallel.table == "disk" else ()
        with using(self._device), threads(usable_cores()), read_in_order(on_disk):
            yield

    def _model(self) -> dict[str, Tensor]:
        """The tables, where an encoder's vectors take the names of the rows that it reads."""
        plan, weights = self._plan, weights_of(self.tables)
        if plan.model.encoder is None:
            return weights
        disk = self._folder if plan.config.parallel.table == "disk" else None
        vectors = encode_all(plan.model, plan.graph, weights, self._device, disk)
        return weights | {INPUT_PREFIX + name: weights[name] for name in vectors} | vectors
