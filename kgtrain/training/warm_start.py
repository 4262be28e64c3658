"""Taking over, by name, the rows of an earlier run or of a file of vectors. Neither is ever changed."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from kgtrain.config.schema import Config
from kgtrain.console import counted, log
from kgtrain.data.duplicates import occur_in
from kgtrain.data.graph import EntityTypes, KnowledgeGraph, find_ids, names_array
from kgtrain.data.loading import SPLIT_SETTINGS
from kgtrain.data.readers.vectors import read_vectors
from kgtrain.data.reading import entity_types
from kgtrain.errors import InputError
from kgtrain.models.tables import ENTITY, Index
from kgtrain.runs.arrays import as_tensor
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.integrity import DamagedRunError
from kgtrain.runs.snapshots import Snapshot, checkpoints, saved_model
from kgtrain.tables.store import TableData, row_blocks
from kgtrain.training.plan import Plan
from kgtrain.training.recipe import build_model

# What an old row means depends on these.
_LAYOUT = (
    *(f"model.{key}" for key in ("name", "dim", "relation_dim", "reciprocal", "phase_scale")),
    *(f"encoder.{key}" for key in ("name", "layers", "bases", "composition", "heads")),
)
_RECIPE = ("model.", "encoder.", "loss.", "penalty.", "negatives.")
_OPTIMISER = tuple(
    f"train.{key}" for key in ("batch_size", "lr", "matrix_lr_share", "optimizer", "repeats", "schedule")
)
_SHARE_OF_EPOCHS = 0.25


class Source(NamedTuple):
    """Where one table's rows come from."""

    rows: np.ndarray  # (rows,) for each, its row in `weights`, or -1 for a new one
    weights: Tensor
    accumulators: Tensor | None = None

    def taken(self, rows: slice) -> tuple[Tensor, Tensor]:
        """Which of these rows are taken over, as positions from the slice's start, and their old rows."""
        positions = np.flatnonzero(self.rows[rows] >= 0)
        return torch.from_numpy(positions), torch.from_numpy(self.rows[rows][positions])


class OldRun(NamedTuple):
    config: Config
    graph: KnowledgeGraph
    is_imported: bool
    weights: dict[str, Tensor]
    accumulators: dict[str, Tensor]  # none without a checkpoint

    @classmethod
    def of(cls, folder: RunFolder) -> "OldRun":
        config, graph, is_imported = folder.config(), folder.graph(), "imported" in folder.manifest
        names = list((model := build_model(config)).tables)
        snapshot, sums = saved_model(folder, model, graph), {}
        weights = dict(zip(names, snapshot.load(map(snapshot.trained_name, names)).values(), strict=True))
        try:
            if last := checkpoints(folder).newest():
                last.check_shapes(model, graph)
                sums = dict(zip(names, last.load(f"{name}.accumulators" for name in names).values(), strict=True))
            elif not is_imported:
                log.warning("%s has no checkpoint, so its rows start with fresh accumulators.", folder.path)
        except DamagedRunError as error:
            raise InputError(f"{error.problem} Restore that checkpoint, or remove it to start without it.") from None
        return cls(config, graph, is_imported, weights, sums)


class WarmStart:
    def __init__(self, given: Config, out: Path | None) -> None:
        init = given.init
        if init.run and init.vectors:
            raise InputError("--init-from and --init-vectors cannot go together. Keep one.")
        if init.run and out and out.resolve().is_relative_to(Path(init.run).resolve()):
            raise InputError(f"--out {out} would change the run that --init-from reads. Choose another folder.")
        self._run = RunFolder.read(init.run, OldRun.of) if init.run else None
        self._vectors = read_vectors(Path(init.vectors)) if init.vectors else None

    def inherit(self, given: Config) -> Config:
        """The given settings over the old run's recipe, or over the width of the vectors."""
        now, recipe = given.flat(given_only=True), {}
        if self._vectors:
            recipe["model.dim"] = self._vectors.values.shape[1]
        if self._run:
            old, is_imported = self._run.config.flat(), self._run.is_imported
            # An imported model says what its rows mean, but nothing of how to train them here.
            keys = ("model.", "encoder.name") if is_imported else (*_RECIPE, *_OPTIMISER)
            recipe = {key: value for key, value in old.items() if key.startswith(keys) and key != "negatives.typed"}
            for key in (f"data.{name}" for name in SPLIT_SETTINGS):
                if key not in now and old[key] != Config().flat()[key]:
                    log.warning("the old run had %s=%s. To split in the same way, give it again.", key, old[key])
            if old["negatives.count"] == "all":  # Which may not suit the new graph, or the new machine.
                recipe = {key: value for key, value in recipe.items() if not key.startswith("negatives.")}
            gains_types = self._run.graph.types is None and (given.data.types or given.data.type_separator)
            if gains_types or given.negatives.typed:
                recipe.pop("negatives.anchors", None)
            if old["train.epochs"] and not is_imported:
                is_warm = old["init.run"] is not None
                recipe["train.epochs"] = old["train.epochs"] * (1 if is_warm else _SHARE_OF_EPOCHS)
        for key in _LAYOUT:
            if key in now and key in recipe and now[key] != recipe[key]:
                raise InputError(
                    f"{key} is {now[key]}, but the rows of {given.init.run or given.init.vectors} have {recipe[key]}. "
                    "Leave it unset, or start afresh."
                )
        return Config().updated(recipe).updated({key: value for key, value in now.items() if value is not None})

    def keep_types(self, settings: Config, graph: KnowledgeGraph) -> tuple[Config, KnowledgeGraph]:
        """With the old run's types and the ways in which it used them, unless the settings name types of their own."""
        if self._run is None or (old_types := self._run.graph.types) is None or graph.types is not None:
            return settings, graph
        old, rows = self._run.config, find_ids(graph.entities, self._run.graph.entities)
        kept: dict[str, Any] = {}
        if (rows >= 0).all() and not old.data.type_separator:
            types = EntityTypes.of(names_array(old_types.names).take(old_types.ids[rows]))
        else:
            kept = {"data.type_separator": old.data.type_separator, "data.types": old.data.types}
            try:
                if (found := entity_types(graph.entities, settings.updated(kept).data)) is None:
                    raise InputError("it has none for the new entities. Set data.types.")
            except InputError as error:
                log.warning("the old run's types are not kept, so metrics are against all entities: %s", error)
                return settings, graph
            types = found
        if not (self._run.is_imported or settings.negatives.anchors):
            kept |= {"negatives.typed": old.negatives.typed}
        kept |= {} if self._run.is_imported else {"eval.typed": old.eval.typed}
        given = settings.flat(given_only=True)
        return settings.updated({key: kept[key] for key in kept if key not in given}), replace(graph, types=types)

    def match(self, plan: Plan) -> "Inheritance":
        graph, run, vectors = plan.graph, self._run, self._vectors
        old_names: pa.Array = run.graph.entities if run else vectors and vectors.names_for(graph.entities)
        entities = find_ids(graph.entities, old_names)
        if not (entities >= 0).any():
            raise InputError(
                f"no entity has a name in {plan.config.init.run or plan.config.init.vectors}. The graph has names such "
                f"as {graph.entities[0].as_py()!r}, and that has {old_names[0].as_py()!r}."
            )
        counts = {"entities": _counts(entities, old_names)}
        if run is None:
            assert vectors is not None
            return Inheritance(plan, {ENTITY: Source(entities, as_tensor(vectors.values))}, counts)
        relations = find_ids(graph.relations, run.graph.relations)
        counts["relations"] = _counts(relations, run.graph.relations)
        _warn_of_leaks(graph, run.graph.train, entities, relations)
        return Inheritance(plan, _sources(plan, run, entities, relations), counts)


def _sources(plan: Plan, run: OldRun, entities: np.ndarray, relations: np.ndarray) -> dict[str, Source]:
    both_ways = np.where(relations[:, None] >= 0, 2 * relations[:, None] + [0, 1], -1).ravel()
    old_rows = {Index.ENTITY: entities, Index.RELATION: relations, Index.DIRECTED_RELATION: both_ways}
    # A gradient is a mean over the batch, so its square goes with the batch's size.
    scale = (run.config.train.batch_size / plan.config.train.batch_size) ** 2
    sums = {name: each if scale == 1 else each * scale for name, each in run.accumulators.items()}
    return {
        name: Source(old_rows.get(table.indexed_by, np.arange(table.fixed_rows)), run.weights[name], sums.get(name))
        for name, table in plan.model.tables.items()
    }


def _warn_of_leaks(graph: KnowledgeGraph, trained: np.ndarray, entities: np.ndarray, relations: np.ndarray) -> None:
    for split in ("valid", "test"):
        heads, kinds, tails = graph.splits[split].T
        old = np.stack([entities[heads], relations[kinds], entities[tails]], axis=1)
        old = old[(old >= 0).all(1)].astype(np.int32)
        if len(old) and len(trained) and (leaks := int(occur_in(old, trained).sum())):
            log.warning(
                "the old run trained on %s of the %s, so the metrics on those are too high.",
                *(f"{leaks:,}", counted(len(heads), f"{split} triple")),
            )


def _counts(ids: np.ndarray, old_names: pa.Array) -> dict[str, int]:
    kept = int((ids >= 0).sum())
    return {"kept": kept, "added": len(ids) - kept, "dropped": len(old_names) - kept}


class Inheritance:
    """The old rows of a planned run."""

    def __init__(self, plan: Plan, sources: Mapping[str, Source], counts: dict[str, dict[str, int]]) -> None:
        self._plan, self._sources, self.counts = plan, sources, counts

    def frozen(self) -> dict[str, np.ndarray]:
        """(rows,) masks by table."""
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
        """Without a history, Adagrad's first step would move each value by the whole rate, and so erase it."""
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
    every, distance = torch.cat(cosines), (moved / size) ** 0.5 if size else 0.0
    drift = {"mean_cosine": float(every.mean()), "least_cosine": float(every.min()), "relative_distance": distance}
    return {**origin.state, "drift": drift}
