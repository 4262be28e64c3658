"""What each owner of a shard holds and does. All of them call the same method of their `Shard` at the same time."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kgtrain.devices.choosing import using
from kgtrain.errors import RunError, describe_failure
from kgtrain.kernels import Kernels
from kgtrain.models import Model
from kgtrain.models.tables import ENTITY
from kgtrain.parallel.jobs import Link, WorkerJob
from kgtrain.ranking.scorer import Scorer
from kgtrain.ranking.task import Task
from kgtrain.runs.arrays import Descriptions, shard_suffix, write_arrays
from kgtrain.runs.snapshots import arrays_of, weights_of
from kgtrain.tables.store import TableData
from kgtrain.training.recipe import fp32_kernels
from kgtrain.training.worker import Totals


class _ShardScorer(Scorer):
    """Candidates are the shard's own. Any other row comes through the link."""

    def __init__(self, model: Model, link: Link, shards: int, kernels: Kernels) -> None:
        super().__init__(model, weights_of(link.tables), kernels)
        self._link, self._shards = link, shards
        self._projections: dict[int, Tensor] = {}

    def rows(self, table: str, ids: np.ndarray | slice) -> Tensor:
        if not isinstance(ids, slice):
            return self._link.fetch(table, ids).to(self.device)
        # A projection is needed again for each block of candidates, and shards differ in their number of those.
        if ids.start not in self._projections:
            self._projections[ids.start] = self.rows(table, np.array([ids.start]))
        return self._projections[ids.start]

    def candidate_rows(self, ids: np.ndarray | slice) -> Tensor:
        assert isinstance(ids, np.ndarray)
        return super().rows(ENTITY, ids // self._shards)


class Shard(ExitStack):
    """Its methods take and give no tensors, since those would travel between processes through /dev/shm."""

    def __init__(self, job: WorkerJob, link: Link, device: torch.device) -> None:
        super().__init__()
        self._job, self._link, self._device = replace(job, tables=link.tables, link=link), link, device
        self._rank, self._shards = job.rank, job.config.parallel.shards

    def write(self, array: str, rows: slice, block: np.ndarray) -> None:
        """Set consecutive rows of the shard. The array is named as in a checkpoint."""
        arrays_of(self._link.tables)[array][rows].copy_(torch.from_numpy(block))

    def read(self, array: str, rows: slice) -> np.ndarray:
        return arrays_of(self._link.tables)[array][rows].cpu().numpy()

    def start(self, frozen: Mapping[str, np.ndarray]) -> None:
        masks = {name: torch.from_numpy(mask) for name, mask in frozen.items()}
        self._worker = self.enter_context(replace(self._job, frozen=masks).started(self._device))
        self.callback(self._worker.drop_graphs)  # NCCL cannot shut down while a graph holds one of its exchanges.

    def train(self, steps: range) -> Totals:
        return self._worker.run(steps)[0]

    def count_ahead(self, task: Task) -> np.ndarray:
        """Among this shard's entities."""
        with using(self._device):
            scorer = _ShardScorer(
                self._job.model, self._link, self._shards, fp32_kernels(self._job.config, self._device)
            )
            return task.of_shard(self._rank, self._shards).count_ahead(scorer, self._job.heartbeat).astype(np.int32)

    def write_checkpoint(self, folder: Path) -> Descriptions | Exception:
        """What it has written, or why it could not."""
        tables = {
            name: TableData(*(part[: len(range(self._rank, rows, self._shards))] for part in self._link.tables[name]))
            for name, rows in self._job.table_rows.items()
        }
        try:
            return write_arrays(arrays_of(tables), folder, shard_suffix(self._rank, self._shards))
        except (OSError, RunError) as error:
            return RunError(f"shard {self._rank} cannot be saved: {describe_failure(error) or error}")
