"""A cluster as rank 0 sees it, and the other ranks' wait for its orders."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch import Tensor

from kgtrain.parallel.cluster.agreement import sees
from kgtrain.parallel.cluster.ranks import CREATE, END, LOOK, SEE, Order, Ranks
from kgtrain.parallel.cluster.shard import Shard
from kgtrain.parallel.cluster.shares import shares
from kgtrain.ranking.task import Poll, RankingTask
from kgtrain.runs.arrays import Descriptions, write_arrays
from kgtrain.runs.snapshots import Snapshot, arrays_of, weights_of
from kgtrain.tables.store import TableData
from kgtrain.training.plan import Plan
from kgtrain.training.stopping import StopRequest
from kgtrain.training.worker import Totals, WorkerGroup


class _ShardedArray:
    """Stands in for a tensor, as far as slices of rows go. They pass through rank 0, a block at a time."""

    device = "cpu"

    def __init__(self, cluster: "Cluster", name: str, shape: tuple[int, int]) -> None:
        self._cluster, self._name, self.shape = cluster, name, shape

    def __getitem__(self, rows: slice) -> Tensor:
        return self._cluster.order("read", self._name, rows)

    def __setitem__(self, rows: slice, block: Tensor) -> None:
        self._cluster.order("write", self._name, rows, block=block)


class Cluster(ExitStack):
    """A `Backend`, and its own `WorkerGroup`."""

    def __init__(self, plan: Plan, ranks: Ranks, stop: StopRequest) -> None:
        super().__init__()
        self._ranks, self._stop, self.size = ranks, stop, ranks.size
        arguments = plan.config, plan.model, plan.table_shapes, plan.total_steps
        with ranks.in_step():
            ranks.broadcast(Order(CREATE, arguments))
            self._shard = Shard(ranks, *arguments)
        self.order("allocate", shares=shares(plan))
        self.tables = {}
        for name, (rows, width) in plan.table_shapes.items():
            weights = _ShardedArray(self, name, (rows, width))
            sums = _ShardedArray(
                self, f"{name}.accumulators", (rows, width if plan.model.tables[name].is_per_coordinate else 1)
            )
            self.tables[name] = TableData(cast(Tensor, weights), cast(Tensor, sums))

    def order(self, method: str, *arguments: Any, **own_arguments: Any) -> Any:
        """Call a method of every rank's shard, and give rank 0's result."""
        with self._ranks.in_step():
            self._ranks.broadcast(Order(method, arguments))
            return getattr(self._shard, method)(*arguments, **own_arguments)

    @contextmanager
    def start_workers(self, frozen: Mapping[str, Tensor]) -> Iterator[tuple[WorkerGroup, dict[str, int]]]:
        self.order("start", frozen)
        yield self, {f"rank {rank}": process for rank, (process, _) in enumerate(self._look()) if rank}

    def run(self, steps: range) -> list[Totals]:
        totals = self.order("train", steps)
        self.check()
        return totals

    def check(self) -> None:
        """A signal to any rank stops them all, with a checkpoint."""
        for _, number in self._look():
            self._stop.relay(number)

    def _look(self) -> list[tuple[int, int | None]]:
        with self._ranks.in_step():
            self._ranks.broadcast(Order(LOOK))
            return self._ranks.gather((os.getpid(), None))

    def load_model(self, model: Snapshot) -> None:
        model.fill_weights(self.tables)

    def count_ahead(self, task: RankingTask, poll: Poll) -> np.ndarray:
        """All ranks count to the end, so `poll` is called only before they begin."""
        poll()
        return self.order("count_ahead", task)

    def write_checkpoint(self, folder: Path) -> Descriptions:
        written = self.order("write_checkpoint", folder.absolute())
        if failures := [outcome for outcome in written if isinstance(outcome, Exception)]:
            raise failures[0]
        return {
            name: {"shape": list(array.shape), "shards": [arrays[name]["crc32"] for arrays in written]}
            for name, array in arrays_of(self.tables).items()
        }

    def write_model(self, folder: Path) -> Descriptions:
        """As whole arrays, so that every command can map them."""
        return write_arrays(weights_of(self.tables), folder)


def follow(ranks: Ranks) -> Any:
    """Obey rank 0 until it ends the run, and give what it says then."""
    with StopRequest(None, 0) as stop, ranks.in_step():
        while (order := ranks.broadcast()).name != END:
            if order.name == SEE:
                ranks.gather(sees(*order.arguments))
            elif order.name == CREATE:
                shard = Shard(ranks, *order.arguments)
            elif order.name == LOOK:
                ranks.gather((os.getpid(), stop.signal_number))
            else:
                getattr(shard, order.name)(*order.arguments)
    return order.arguments[0]
