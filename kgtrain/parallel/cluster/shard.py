"""What each rank holds and does. All ranks call the same method of their `Shard` at the same time."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from kgtrain.errors import RunError, describe_failure
from kgtrain.kernels import Kernels
from kgtrain.kernels.buffers import zeros
from kgtrain.kernels.devices import CPU, using
from kgtrain.machine import launch
from kgtrain.models import Model
from kgtrain.models.tables import ENTITY
from kgtrain.parallel.cluster.ranks import Ranks
from kgtrain.parallel.cluster.store import Sharding
from kgtrain.parallel.jobs import WorkerJob
from kgtrain.ranking.scorer import Scorer
from kgtrain.ranking.task import RankingTask
from kgtrain.runs.arrays import Descriptions, shard_suffix, write_arrays
from kgtrain.runs.snapshots import arrays_of, weights_of
from kgtrain.tables.store import TableData
from kgtrain.training.placement import worker_device
from kgtrain.training.recipe import fp32_kernels
from kgtrain.training.worker import Totals


class _ShardScorer(Scorer):
    """Candidates are this rank's own. Any other row is fetched by all ranks together."""

    def __init__(self, model: Model, tables: Mapping[str, Tensor], kernels: Kernels, group: dist.ProcessGroup) -> None:
        super().__init__(model, tables, kernels)
        self._group = group
        self._projections: dict[int, Tensor] = {}

    def rows(self, table: str, ids: np.ndarray | slice) -> Tensor:
        if not isinstance(ids, slice):
            return self._fetch(table, ids)
        # A projection is needed again for each block of candidates, and ranks differ in their number of those.
        if ids.start not in self._projections:
            self._projections[ids.start] = self._fetch(table, np.array([ids.start]))
        return self._projections[ids.start]

    def _fetch(self, table: str, wanted: np.ndarray) -> Tensor:
        positions, owners = np.divmod(wanted, self._group.size())
        shard, own = self.tables[table], np.flatnonzero(owners == self._group.rank())
        rows = shard.new_zeros(len(wanted), shard.shape[1])
        rows[self.tensor(own, shard.device)] = shard.index_select(0, self.tensor(positions[own], shard.device))
        dist.all_reduce(rows, group=self._group)  # Adding the others' zeros is exact.
        return rows.to(self.device)

    def candidate_rows(self, ids: np.ndarray | slice) -> Tensor:
        assert isinstance(ids, np.ndarray)
        return super().rows("entity", ids // self._group.size())


class Shard(ExitStack):
    def __init__(self, ranks: Ranks, jobs: Iterable[WorkerJob] = ()) -> None:
        """Rank 0 alone has the `jobs`, and sends each rank its own."""
        super().__init__()
        self._ranks, job = ranks, ranks.scatter(jobs)
        self._device = worker_device(job.config, launch().local_rank)
        home = self._device if job.placements[ENTITY].is_on_device else CPU
        self._host_group = ranks.fast_group(CPU)
        self._group = self._host_group if home == CPU else ranks.fast_group(home)
        memory, self._tables, spare_rows = {}, {}, job.rows_per_step()
        for name, table in job.placements.items():
            # Rounded up, so that even a table of one row has a shard on every rank.
            most = -(-table.rows // ranks.size)
            memory[name] = zeros((most + spare_rows[name], table.width), home)
            self._tables[name] = TableData(memory[name][:most], zeros((most, table.accumulator_width), home))
        self._job: WorkerJob = replace(job, tables=self._tables, sharding=Sharding(self._group, memory))

    def _own(self, rows: slice, rank: int) -> tuple[slice, slice]:
        """Those of a table's rows that a rank owns: as positions from the slice's start, and in its shard."""
        size = self._ranks.size
        first, stop = (-((rank - end) // size) for end in (rows.start, rows.stop))
        return slice(first * size + rank - rows.start, None, size), slice(first, stop)

    def write(self, array: str, rows: slice, block: Tensor | None = None) -> None:
        """Set consecutive rows of an array, named as in a checkpoint, to rank 0's `block`."""
        parts = () if block is None else (block.numpy()[self._own(rows, n)[0]] for n in range(self._ranks.size))
        own = arrays_of(self._tables)[array][self._own(rows, self._ranks.rank)[1]]
        own.copy_(torch.from_numpy(self._ranks.scatter(parts)))

    def read(self, array: str, rows: slice) -> Tensor | None:
        """Consecutive rows of an array, on rank 0."""
        own = arrays_of(self._tables)[array][self._own(rows, self._ranks.rank)[1]].cpu().numpy()
        if not (parts := self._ranks.collect(own)):
            return None
        block = np.empty((rows.stop - rows.start, own.shape[1]), np.float32)
        for rank, part in enumerate(parts):
            block[self._own(rows, rank)[0]] = part
        return torch.from_numpy(block)

    def start(self, frozen: Mapping[str, Tensor]) -> None:
        self._worker = self.enter_context(replace(self._job, frozen=frozen).started(self._device))

    def train(self, steps: range) -> list[Totals]:
        return self._ranks.gather(self._worker.run(steps)[0], self._host_group)

    def count_ahead(self, task: RankingTask) -> np.ndarray:
        with using(self._device):
            kernels = fp32_kernels(self._job.config, self._device)
            scorer = _ShardScorer(self._job.model, weights_of(self._tables), kernels, self._group)
            counts = torch.from_numpy(task.of_shard(self._ranks.rank, self._ranks.size).count_ahead(scorer))
        dist.all_reduce(counts)
        return counts.numpy()

    def write_checkpoint(self, folder: Path) -> list[Descriptions | Exception]:
        """What each rank has written, or why it could not."""
        rank, size = self._ranks.rank, self._ranks.size
        tables = {
            name: TableData(*(part[: len(range(rank, self._job.placements[name].rows, size))] for part in data))
            for name, data in self._tables.items()
        }
        try:
            outcome: Descriptions | Exception = write_arrays(arrays_of(tables), folder, shard_suffix(rank, size))
        except (OSError, RunError) as error:
            outcome = RunError(f"rank {rank} cannot save its shard: {describe_failure(error) or error}")
        return self._ranks.gather(outcome)
