"""A cluster as rank 0 sees it, and the other ranks' wait for its orders."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch import Tensor

from kgtrain.parallel.backend import Arrays
from kgtrain.parallel.cluster.agreement import sees
from kgtrain.parallel.cluster.ranks import CREATE, END, LOOK, SEE, Order, Ranks
from kgtrain.parallel.cluster.shard import Shard
from kgtrain.parallel.jobs import WorkerJob
from kgtrain.ranking.task import Poll, RankingTask
from kgtrain.runs.arrays import Descriptions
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
        with ranks.in_step():
            ranks.broadcast(Order(CREATE))
            self._shard = self.enter_context(Shard(ranks, WorkerJob.each_of(plan)))
        self.tables = {}
        for name, table in plan.placements.items():
            arrays = map(partial(_ShardedArray, self), (name, f"{name}.accumulators"), table.shapes)
            self.tables[name] = TableData(*cast(Iterator[Tensor], arrays))

    def order(self, method: str, *arguments: Any, **own_arguments: Any) -> Any:
        """Call a method of every rank's shard, and give rank 0's result."""
        with self._ranks.in_step():
            self._ranks.broadcast(Order(method, arguments))
            return getattr(self._shard, method)(*arguments, **own_arguments)

    @contextmanager
    def start_workers(self, frozen: Arrays) -> Iterator[tuple[WorkerGroup, dict[str, int]]]:
        self.order("start", frozen)
        yield self, {f"rank {rank}": process for rank, (process, _) in enumerate(self._look()) if rank}

    def run(self, steps: range) -> list[Totals]:
        totals = self.order("train", steps)
        self.check()
        return totals

    def check(self) -> None:
        """A signal to any rank stops them all, with a checkpoint."""
        for _, number in self._look():
            self._stop.signal = self._stop.signal or number

    def _look(self) -> list[tuple[int, int | None]]:
        with self._ranks.in_step():
            self._ranks.broadcast(Order(LOOK))
            return self._ranks.gather((os.getpid(), None))

    @contextmanager
    def whole_model(self, saved: Snapshot | None = None) -> Iterator[Arrays]:
        if saved:
            saved.fill_weights(self.tables)
        yield weights_of(self.tables)

    def count_ahead(self, model: Arrays, task: RankingTask, poll: Poll) -> np.ndarray:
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


def follow(ranks: Ranks) -> Any:
    """Obey rank 0 until it ends the run, and give what it says then."""
    with StopRequest() as stop, ranks.in_step(), ExitStack() as stack:
        while (order := ranks.broadcast()).name != END:
            if order.name == SEE:
                ranks.gather(sees(*order.arguments))
            elif order.name == CREATE:
                shard = stack.enter_context(Shard(ranks))
            elif order.name == LOOK:
                ranks.gather((os.getpid(), stop.signal))
            else:
                getattr(shard, order.name)(*order.arguments)
    return order.arguments[0]
