"""Filling a new run's tables with the rows that it takes over, and measuring how far they then move."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.kg.trained_rows import TrainedRows
from kgtrain.models.tables import ENTITY
from kgtrain.runs.snapshots import Snapshot
from kgtrain.tables.store import TableData, row_blocks
from kgtrain.training.plan import Plan


class Source(NamedTuple):
    """Where one table's rows come from."""

    rows: np.ndarray  # (rows,) for each, its row in `weights`, or -1 for a new one
    weights: Tensor
    accumulators: Tensor | None = None

    def taken(self, rows: slice) -> tuple[Tensor, Tensor]:
        """Which of these rows are taken over, as positions from the slice's start, and their old rows."""
        positions = np.flatnonzero(self.rows[rows] >= 0)
        return torch.from_numpy(positions), torch.from_numpy(self.rows[rows][positions])


class Inheritance:
    """The old rows of a planned run."""

    def __init__(
        self, plan: Plan, sources: Mapping[str, Source], counts: dict[str, dict[str, int]], trained: TrainedRows
    ) -> None:
        """`trained` are the rows that were trained before they were taken over."""
        self._plan, self._sources, self.counts = plan, sources, counts
        self.trained = trained.union(TrainedRows.of(plan.graph))

    def frozen(self) -> dict[str, np.ndarray]:
        """By table, a (rows,) mask of the rows that `init.freeze` keeps from changing."""
        names = {"none": (), "entities": ("entity",), "all": self._sources}[self._plan.config.init.freeze]
        return {name: self._sources[name].rows >= 0 for name in names}

    def weights(self, table: str, fresh: Iterable[Tensor]) -> Iterator[Tensor]:
        """Consecutive blocks of fresh values, with the old rows put in."""
        source, start = self._sources.get(table), 0
        for block in fresh:
            if source:
                positions, old = source.taken(slice(start, start := start + len(block)))
                block[positions] = source.weights.index_select(0, old)
            yield block

    def accumulators(self, table: str) -> Iterator[Tensor]:
        """Blocks of Adagrad's sums. From zero, its first step would move each value by the whole rate, erasing it."""
        if (source := self._sources.get(table)) is None:
            return
        count, width, sums, *_ = self._plan.placements[table]
        for rows in row_blocks(count, width):
            block, (positions, old) = torch.zeros(rows.stop - rows.start, sums), source.taken(rows)
            if source.accumulators is None:
                block[positions] = self._plan.config.train.batch_size**-2
            else:
                history = source.accumulators.index_select(0, old)
                block[positions] = history.mean(1, keepdim=True) if block.shape[1] == 1 else history
            yield block

    def origin(self, tables: Mapping[str, TableData]) -> dict[str, Tensor]:
        """What `report_drift` needs of the filled tables."""
        is_kept = torch.from_numpy(self._sources[ENTITY].rows >= 0)
        return {ENTITY: tables[ENTITY].weights, "kept": is_kept.float()[:, None]}


def report_drift(origin: Snapshot, model: Snapshot) -> dict[str, Any]:
    """The counts of what was taken over, and how far those entities' rows have moved."""
    is_kept, start, cosines, moved, size = origin.load(["kept"])["kept"][:, 0] > 0, 0, [], 0.0, 0.0
    for blocks in zip(model.blocks(model.trained_name(ENTITY)), origin.blocks(ENTITY), strict=True):
        now, before = (torch.from_numpy(block)[is_kept[start : start + len(block)]] for block in blocks)
        cosines.append(torch.cosine_similarity(now, before))
        moved, size = moved + float((now - before).square().sum()), size + float(before.square().sum())
        start += len(blocks[0])
    all_cosines, distance = torch.cat(cosines), (moved / size) ** 0.5 if size else 0.0
    drift = {
        "mean_cosine": float(all_cosines.mean()),
        "least_cosine": float(all_cosines.min()),
        "relative_distance": distance,
    }
    return {**origin.state, "drift": drift}
