"""Filling a new run's tables with the rows that it takes over, and measuring how far they then move."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from kgtrain.data.formats.vectors import NamedVectors
from kgtrain.devices.choosing import CPU
from kgtrain.devices.processor import threads
from kgtrain.errors import InputError
from kgtrain.kg.alignment import Alignment
from kgtrain.kg.graph import HEAD, RELATION, TAIL, find_ids, names_array, pieces
from kgtrain.kg.routes import NO_ROUTE, hops_from_known
from kgtrain.kg.trained_rows import TrainedRows
from kgtrain.kg.twins import Twins
from kgtrain.machine import usable_cores
from kgtrain.models.tables import ENTITY, Index
from kgtrain.ranking.scorer import Scorer
from kgtrain.runs.arrays import as_tensor
from kgtrain.runs.snapshots import Snapshot
from kgtrain.tables.store import TableData, row_blocks
from kgtrain.training.folding import FoldIn, types_after
from kgtrain.training.old_run import OldRun
from kgtrain.training.plan import Plan
from kgtrain.training.recipe import fp32_kernels

# Where training follows, it improves the rows of more triples than this at less cost than fold-in's own steps.
_MOST_TRIPLES_TO_REFINE = 20_000
_SAMPLED_SUMS = 1000


class Source(NamedTuple):
    """Where one table's rows come from."""

    rows: np.ndarray  # (rows,) for each, its row in `weights`, or -1 for a new one
    weights: Tensor
    accumulators: Tensor | None = None
    scale: float = 1.0  # of those

    def taken(self, rows: slice) -> tuple[Tensor, Tensor]:
        """Which of these rows are taken over, as positions from the slice's start, and their old rows."""
        positions = np.flatnonzero(self.rows[rows] >= 0)
        return torch.from_numpy(positions), torch.from_numpy(self.rows[rows][positions])


class Fading(NamedTuple):
    """The factors by which an update scales what it takes over."""

    sums: float = 1.0
    rows: float = 1.0


class Folded(NamedTuple):
    ids: np.ndarray  # (n,) ascending, of entities
    rows: Tensor  # (n, dim)


class Inheritance:
    """The old rows of a planned run, and the rows that fold-in finds for its new entities."""

    def __init__(
        self,
        plan: Plan,
        sources: Mapping[str, Source],
        counts: dict[str, Any],
        taken: TrainedRows,
        fold_in: Callable[[], Folded] | None = None,
    ) -> None:
        """`taken` are the rows that were trained before they were taken over."""
        self._plan, self._sources, self.counts, self._taken, self._fold_in = plan, sources, counts, taken, fold_in

    @classmethod
    def from_vectors(cls, plan: Plan, vectors: NamedVectors) -> "Inheritance":
        rows = _old_rows(plan, names := vectors.names_for(plan.graph.entities))
        given = TrainedRows(rows >= 0, np.zeros(len(plan.graph.relations), bool))
        return cls(plan, {ENTITY: Source(rows, as_tensor(vectors.values))}, {"entities": _counts(rows, names)}, given)

    @classmethod
    def of_nothing(cls, plan: Plan, changes: Mapping[str, Any]) -> "Inheritance":
        entities, relations = (np.zeros(len(names), bool) for names in (plan.graph.entities, plan.graph.relations))
        no_rows = Source(np.full(len(entities), -1), torch.empty(0, plan.model.dim))
        return cls(plan, {ENTITY: no_rows}, dict(changes), TrainedRows(entities, relations))

    @classmethod
    def from_run(
        cls,
        plan: Plan,
        run: OldRun,
        changes: Mapping[str, Any],
        stale: TrainedRows | None = None,
        fading: Fading | None = None,
    ) -> "Inheritance":
        """`stale` rows are not taken over.

        In a transfer, equal names need not be the same entity, so no entity's row is taken over.
        """
        graph, is_transfer, fading = plan.graph, plan.config.init.is_transfer, fading or Fading()
        entities = np.full(len(graph.entities), -1) if is_transfer else _old_rows(plan, run.graph.entities)
        by_name = Alignment(entities, find_ids(graph.relations, run.graph.relations))
        counts: dict[str, Any] = {
            kind: _counts(ids, getattr(run.graph, kind)) for kind, ids in by_name._asdict().items()
        }
        if stale:
            by_name = Alignment(*(np.where(rows, -1, ids) for rows, ids in zip(stale, by_name, strict=True)))
        # A row that was never trained is as good as new, once it has triples.
        taken = run.trained.taken_over(by_name)
        is_new = (used & ~trained for used, trained in zip(TrainedRows.of(graph), taken, strict=True))
        alignment = Alignment(*(np.where(new, -1, ids) for new, ids in zip(is_new, by_name, strict=True)))
        # An encoder's rows are only its input, and not what scores a triple.
        fold_in = None if is_transfer or plan.model.encoder else partial(_folded, plan, run, alignment)
        counts |= {} if fading.rows == 1 else {"scale": fading.rows}
        return cls(plan, _sources(plan, run, alignment, fading.sums), counts | dict(changes), taken, fold_in)

    @cached_property
    def _folded(self) -> Folded:
        return self._fold_in() if self._fold_in else Folded(np.empty(0, np.int64), torch.empty(0, self._plan.model.dim))

    @property
    def trained(self) -> TrainedRows:
        """Those of the new run."""
        if self._plan.total_steps:
            return self._taken.union(TrainedRows.of(self._plan.graph))
        entities = self._taken.entities.copy()
        entities[self._folded.ids] = True
        return self._taken._replace(entities=entities)

    def frozen(self) -> dict[str, np.ndarray]:
        """By table, a (rows,) mask of the rows that `init.freeze` keeps from changing."""
        every = set(self._sources)
        names = {"none": set(), "entities": {ENTITY}, "relations": every - {ENTITY}, "all": every}
        return {name: self._sources[name].rows >= 0 for name in sorted(names[self._plan.config.init.freeze])}

    def weights(self, table: str, fresh: Iterable[Tensor]) -> Iterator[Tensor]:
        """Consecutive blocks of fresh values, with the old and the folded rows put in."""
        source, start = self._sources.get(table), 0
        for block in fresh:
            rows = slice(start, start := start + len(block))
            if source:
                positions, old = source.taken(rows)
                block[positions] = source.weights.index_select(0, old)
            if table == ENTITY:
                positions, which = self._folded_among(rows)
                block[positions] = self._folded.rows[which]
            yield block.mul_(self.counts.get("scale", 1))

    def _folded_among(self, rows: slice) -> tuple[Tensor, slice]:
        """Their positions from the slice's start, and among all folded rows."""
        which = slice(*np.searchsorted(self._folded.ids, [rows.start, rows.stop]))
        return torch.from_numpy(self._folded.ids[which] - rows.start), which

    def accumulators(self, table: str) -> Iterator[Tensor]:
        """Blocks of Adagrad's sums. From zero, its first step would move each value by the whole rate, erasing it."""
        if (source := self._sources.get(table)) is None:
            return
        count, width, sums, *_ = self._plan.placements[table]
        usual, old_sums = self._plan.config.train.batch_size**-2, source.accumulators
        if old_sums is not None and table == ENTITY:
            usual = float(old_sums[:: 1 + len(old_sums) // _SAMPLED_SUMS].mean(1).median()) * source.scale or usual
        for rows in row_blocks(count, width):
            block, (positions, old) = torch.zeros(rows.stop - rows.start, sums), source.taken(rows)
            if old_sums is None:
                block[positions] = usual
            else:
                history = old_sums.index_select(0, old) * source.scale
                block[positions] = history.mean(1, keepdim=True) if block.shape[1] == 1 else history
            if table == ENTITY:
                block[self._folded_among(rows)[0]] = usual
            yield block

    def origin(self, tables: Mapping[str, TableData]) -> dict[str, Tensor]:
        """What `report_drift` needs of the filled tables."""
        is_kept = torch.from_numpy(self._sources[ENTITY].rows >= 0)
        return {ENTITY: tables[ENTITY].weights, "kept": is_kept.float()[:, None]}


def _old_rows(plan: Plan, old_names: pa.Array) -> np.ndarray:
    """(entities,) each one's position among the old names, or -1."""
    if not ((rows := find_ids(plan.graph.entities, old_names)) >= 0).any():
        init = plan.config.init
        hint = " For a whole new graph with the same relations, add --freeze relations." if init.run else ""
        raise InputError(
            f"no entity has a name in {init.run or init.vectors}. The graph has names such as "
            f"{plan.graph.entities[0].as_py()!r}, and that has {old_names[0].as_py()!r}.{hint}"
        )
    return rows


def _counts(ids: np.ndarray, old_names: pa.Array) -> dict[str, int]:
    kept = int((ids >= 0).sum())
    return {"kept": kept, "added": len(ids) - kept, "dropped": len(old_names) - kept}


def _sources(plan: Plan, run: OldRun, alignment: Alignment, memory: float) -> dict[str, Source]:
    old_rows = {
        Index.ENTITY: alignment.entities,
        Index.RELATION: alignment.relations,
        Index.DIRECTED_RELATION: alignment.directed_relations,
    }
    # A gradient is a mean over the batch, so its square goes with the inverse square of the batch size.
    scale = memory * (run.config.train.batch_size / plan.config.train.batch_size) ** 2
    return {
        name: Source(
            old_rows.get(table.indexed_by, np.arange(table.fixed_rows)),
            run.weights[name],
            run.accumulators.get(name),
            scale,
        )
        for name, table in plan.model.tables.items()
    }


def _folded(plan: Plan, run: OldRun, alignment: Alignment) -> Folded:
    """For the new entities that the old run's relations link to an old one."""
    graph, known, is_new = plan.graph, len(run.graph.entities), alignment.entities < 0
    new = np.flatnonzero(is_new)
    is_useful = np.concatenate(
        [
            is_new[piece[:, [HEAD, TAIL]]].any(1) & (alignment.relations[piece[:, RELATION]] >= 0)
            for piece in pieces(graph.train)
        ]
    )
    triples, weights = graph.train[is_useful], None if graph.weights is None else graph.weights[is_useful]
    ids = alignment._replace(entities=np.where(is_new, known + is_new.cumsum() - 1, alignment.entities))
    has_route = hops_from_known(translated := ids.translate(triples), known, len(new)) != NO_ROUTE
    if not has_route.any():
        return Folded(new[:0], torch.empty(0, plan.model.dim))
    scorer = Scorer(plan.model, run.weights, fp32_kernels(plan.config, CPU))
    fold_in, types_of = FoldIn(scorer, run.trained.entities, Twins.of(run.graph.train)), None
    if graph.types is not None and run.graph.types is not None and plan.config.eval.typed:
        types_of = types_after(
            run.graph.types.ids, find_ids(graph.types.of_each.take(new), names_array(run.graph.types.names))
        )
    is_refined = not plan.total_steps or len(triples) <= _MOST_TRIPLES_TO_REFINE
    with threads(usable_cores()):
        rows = fold_in.rows(scorer, translated, len(new), types_of, weights, is_refined=is_refined)
    return Folded(new[has_route], rows[torch.from_numpy(has_route)])


def report_drift(origin: Snapshot, model: Snapshot) -> dict[str, Any]:
    """The counts of what was taken over, and how far those entities' rows have moved."""
    is_kept, start, cosines, moved, size = origin.load(["kept"])["kept"][:, 0] > 0, 0, [], 0.0, 0.0
    if not is_kept.any():
        return origin.state | {"drift": None}
    for blocks in zip(model.blocks(model.trained_name(ENTITY)), origin.blocks(ENTITY), strict=True):
        now, before = (torch.from_numpy(block)[is_kept[start : start + len(block)]] for block in blocks)
        before = before / origin.state.get("scale", 1)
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
