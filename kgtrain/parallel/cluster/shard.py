"""What each rank holds and does. All ranks call the same method of their `Shard` at the same time."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from kgtrain.config.schema import Config
from kgtrain.errors import RunError, describe_failure
from kgtrain.kernels import Kernels, select_kernels
from kgtrain.kernels.buffers import zeros
from kgtrain.kernels.devices import CPU, using
from kgtrain.kernels.trees import moved
from kgtrain.models import Model
from kgtrain.parallel.cluster.ranks import Ranks
from kgtrain.parallel.cluster.store import ShardedStore
from kgtrain.parallel.jobs import home_kernels, training_kernels
from kgtrain.ranking.scorer import Scorer
from kgtrain.ranking.task import RankingTask
from kgtrain.runs.arrays import Descriptions, shard_suffix, write_arrays
from kgtrain.runs.snapshots import arrays_of, weights_of
from kgtrain.tables.store import RowStore, TableData
from kgtrain.tables.transfer import TransferStore
from kgtrain.training.examples import Groups, TrainingSet
from kgtrain.training.placement import worker_device
from kgtrain.training.sampler import Batch, Sampler
from kgtrain.training.worker import Totals, Worker


class _AnnouncingSampler(Sampler):
    """Tells the stores of each block of batches before the first of them is used."""

    stores: Mapping[str, ShardedStore]
    distinct = False  # The stores stand behind a bus, over which only distinct ids are looked up.
    stop = 0  # From this step on, the batches are padding, with which this rank only serves the others.

    def block(self, steps: Tensor) -> Batch:
        block = super().block(steps).padded(steps < self.stop)
        for name, store in self.stores.items():
            store.announce([ids.unique() if self.distinct else ids for ids in block.ids(name)])
        return block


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


class Shard:
    def __init__(
        self, ranks: Ranks, config: Config, model: Model, shapes: Mapping[str, tuple[int, int]], total_steps: int
    ) -> None:
        self._ranks, self._config, self._model = ranks, config, model
        self._shapes, self._total_steps = shapes, total_steps
        self._device = worker_device(config, ranks.launch.local_rank)
        self._home = self._device if config.parallel.table == "device" else CPU
        self._host_group = ranks.fast_group(CPU)
        self._group = ranks.fast_group(self._home) if self._home != CPU else self._host_group

    def allocate(self, shares: Iterable[tuple[TrainingSet, Groups]] | None = None) -> None:
        """Receive this rank's share of the triples from rank 0, which alone has `shares`, and create its rows."""
        config, box = self._config, [None]
        for rank, share in enumerate(shares or ()):
            if rank:
                dist.send_object_list([share], rank, device=CPU)
            else:
                own = share
        if shares is None:
            dist.recv_object_list(box, 0, device=CPU)
        data, groups = box[0] or own
        data, groups = moved(data, self._home), moved(groups, self._home)
        first = next(Sampler(data, groups, config, self._model, self._ranks.rank).batches(range(1)))
        self._sampler = _AnnouncingSampler(data, groups, config, self._model, self._ranks.rank)
        self._memory, self._tables = {}, {}
        for name, (rows, width) in self._shapes.items():
            # Rounded up, so that even a table of one row has a shard on every rank.
            most = -(-rows // self._ranks.size)
            self._memory[name] = zeros((most + min(rows, len(first.ids(name))), width), self._home)
            accumulators = zeros((most, width if self._model.tables[name].is_per_coordinate else 1), self._home)
            self._tables[name] = TableData(self._memory[name][:most], accumulators)

    def _own(self, rows: slice, rank: int) -> tuple[slice, slice]:
        """Those of a table's rows that a rank owns: as positions from the slice's start, and in its shard."""
        size = self._ranks.size
        first, stop = (-((rank - end) // size) for end in (rows.start, rows.stop))
        return slice(first * size + rank - rows.start, None, size), slice(first, stop)

    def write(self, array: str, rows: slice, block: Tensor | None = None) -> None:
        """Set consecutive rows of an array, named as in a checkpoint, to rank 0's `block`."""
        for rank in range(self._ranks.size) if block is not None else [self._ranks.rank]:
            positions, own = self._own(rows, rank)
            if own.start == own.stop:
                continue
            if block is not None and rank:
                dist.send(block[positions].contiguous(), rank)
                continue
            target = arrays_of(self._tables)[array][own]
            if block is None:
                dist.recv(part := torch.empty(target.shape), 0)
            target.copy_(part if block is None else block[positions])

    def read(self, array: str, rows: slice) -> Tensor | None:
        """Consecutive rows of an array, on rank 0."""
        shard = arrays_of(self._tables)[array]
        if self._ranks.rank:
            if len(part := shard[self._own(rows, self._ranks.rank)[1]]):
                dist.send(part.cpu(), 0)
            return None
        block = torch.empty(rows.stop - rows.start, shard.shape[1])
        for rank in range(self._ranks.size):
            positions, own = self._own(rows, rank)
            part = torch.empty(block[positions].shape) if rank else shard[own].cpu()
            if rank and len(part):
                dist.recv(part, rank)
            block[positions] = part
        return block

    def start(self, frozen: Mapping[str, Tensor]) -> None:
        """Build this rank's worker, and take an idle step."""
        config, rank, size = self._config, self._ranks.rank, self._ranks.size
        with using(self._device):
            kernels = training_kernels(config, self._model, self._device)
            at_home = home_kernels(config, kernels, self._home)
            masks = {name: torch.cat([mask, mask[:1].expand(size)])[rank::size] for name, mask in frozen.items()}
            self._sampler.distinct = self._home != self._device
            self._sampler.stores = {
                name: ShardedStore(
                    data,
                    self._memory[name],
                    self._group,
                    at_home,
                    overlap=config.parallel.queue_depth > 0,
                    separate=config.train.repeats == "separate",
                    frozen=masks[name].to(self._home) if name in masks else None,
                )
                for name, data in self._tables.items()
            }
            stores: dict[str, RowStore] = {
                name: TransferStore(store, kernels, at_home, overlap=False) if self._sampler.distinct else store
                for name, store in self._sampler.stores.items()
            }
            self._worker = Worker(
                config,
                self._model,
                self._sampler,
                stores,
                kernels,
                self._total_steps,
                rank=rank,
                size=size,
                own_examples=True,
            )
            self._worker.warm_up()
        self._take_counters()

    def train(self, steps: range) -> list[Totals]:
        own = self._worker.share(steps)
        self._sampler.stop = own.stop
        with using(self._device):
            totals = self._worker.train([range(own.start, own.start - len(steps) // -self._ranks.size)])
        totals.steps, totals.counters = len(own), self._take_counters()
        return self._ranks.gather(totals, self._host_group)

    def _take_counters(self) -> dict[str, float]:
        total: Counter[str] = Counter()
        for store in self._sampler.stores.values():
            total.update(store.counters)
            store.counters.clear()
        return dict(total)

    def count_ahead(self, task: RankingTask) -> np.ndarray:
        with using(self._device):
            kernels = select_kernels(self._device, reference=self._config.train.kernels == "reference")
            scorer = _ShardScorer(self._model, weights_of(self._tables), kernels, self._group)
            counts = torch.from_numpy(task.of_shard(self._ranks.rank, self._ranks.size).count_ahead(scorer))
        dist.all_reduce(counts)
        return counts.numpy()

    def write_checkpoint(self, folder: Path) -> list[Descriptions | Exception]:
        """What each rank has written, or why it could not."""
        rank, size = self._ranks.rank, self._ranks.size
        tables = {
            name: TableData(*(part[: len(range(rank, self._shapes[name][0], size))] for part in data))
            for name, data in self._tables.items()
        }
        try:
            outcome: Descriptions | Exception = write_arrays(arrays_of(tables), folder, shard_suffix(rank, size))
        except (OSError, RunError) as error:
            outcome = RunError(f"rank {rank} cannot save its shard: {describe_failure(error) or error}")
        return self._ranks.gather(outcome)
