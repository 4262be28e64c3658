"""Sharded tables as the process that leads the run sees them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from kgtrain.parallel.backend import Arrays
from kgtrain.ranking.task import Poll, Task
from kgtrain.runs.arrays import Descriptions
from kgtrain.runs.snapshots import Snapshot, arrays_of, weights_of
from kgtrain.tables.store import TableData
from kgtrain.training.plan import Plan
from kgtrain.training.worker import Totals, WorkerGroup


class Owners(Protocol):
    """The processes that hold the shards: children of this one, or torchrun's ranks."""

    def call(self, method: str, arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
        """A method of each one's `Shard`, with its own arguments."""

    def process_ids(self) -> dict[str, int]:
        """Of those other than this one, by name."""

    def check(self) -> None:
        """Raise if one has failed."""


class _ShardedArray:
    """Stands in for a tensor, as far as slices of rows go. They pass through this process, a block at a time."""

    device = "cpu"

    def __init__(self, owners: Owners, shards: int, name: str, shape: tuple[int, int]) -> None:
        self._owners, self._shards, self._name, self.shape = owners, shards, name, shape

    def __getitem__(self, rows: slice) -> Tensor:
        block, parts = np.empty((rows.stop - rows.start, self.shape[1]), np.float32), list(self._parts(rows))
        answers = self._owners.call("read", ((self._name, in_shard) for _, in_shard in parts))
        for (in_block, _), values in zip(parts, answers, strict=True):
            block[in_block] = values
        return torch.from_numpy(block)

    def __setitem__(self, rows: slice, block: Tensor) -> None:
        parts = self._parts(rows)
        self._owners.call("write", ((self._name, in_shard, block.numpy()[in_block]) for in_block, in_shard in parts))

    def _parts(self, rows: slice) -> Iterator[tuple[slice, slice]]:
        """Each shard's among consecutive rows: as positions from the first of those, and in the shard."""
        for shard in range(self._shards):
            first, stop = (-((shard - end) // self._shards) for end in (rows.start, rows.stop))
            yield slice(first * self._shards + shard - rows.start, None, self._shards), slice(first, stop)


class ShardedTables:
    """A `Backend`, and its own `WorkerGroup`."""

    def __init__(self, plan: Plan, owners: Owners) -> None:
        self._owners, self.size, self.check = owners, plan.config.parallel.shards, owners.check
        self.tables = {}
        for name, table in plan.placements.items():
            arrays = map(partial(_ShardedArray, owners, self.size), (name, f"{name}.accumulators"), table.shapes)
            self.tables[name] = TableData(*cast(Iterator[Tensor], arrays))

    def _call_all(self, method: str, *arguments: Any) -> list[Any]:
        return self._owners.call(method, repeat(arguments, self.size))

    @contextmanager
    def start_workers(self, frozen: Arrays) -> Iterator[tuple[WorkerGroup, dict[str, int]]]:
        self._call_all("start", {name: mask.numpy() for name, mask in frozen.items()})
        yield self, self._owners.process_ids()

    def run(self, steps: range) -> list[Totals]:
        totals = self._call_all("train", steps)
        self.check()
        return totals

    @contextmanager
    def whole_model(self, saved: Snapshot | None = None) -> Iterator[Arrays]:
        if saved:
            saved.fill_weights(self.tables)
        yield weights_of(self.tables)

    def count_ahead(self, model: Arrays, task: Task, poll: Poll) -> np.ndarray:
        """All shards count to the end, so `poll` is called only before they begin."""
        poll()
        return sum(self._call_all("count_ahead", task), np.zeros((len(task.answers), 3), np.int64))

    def write_checkpoint(self, folder: Path) -> Descriptions:
        written = self._call_all("write_checkpoint", folder.absolute())
        if failures := [outcome for outcome in written if isinstance(outcome, Exception)]:
            raise failures[0]
        return {
            name: {"shape": list(array.shape), "shards": [arrays[name]["crc32"] for arrays in written]}
            for name, array in arrays_of(self.tables).items()
        }
