"""Taking over, by name, the rows of an earlier run or of a file of vectors. Neither is ever changed."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from kgtrain.config.schema import Config
from kgtrain.console import counted, log
from kgtrain.data.duplicates import occur_in
from kgtrain.data.graph import KnowledgeGraph, find_ids
from kgtrain.data.readers.vectors import read_vectors
from kgtrain.errors import InputError
from kgtrain.models.tables import Index
from kgtrain.runs.arrays import as_tensor
from kgtrain.runs.folder import DamagedRunError, RunFolder
from kgtrain.runs.snapshots import Snapshot, checkpoints, saved_model
from kgtrain.tables.store import row_blocks
from kgtrain.training.plan import Plan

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


class WarmStart:
    def __init__(self, given: Config, out: Path | None) -> None:
        init = given.init
        self._run = RunFolder.open(init.run) if init.run else None
        if self._run and out and out.resolve().is_relative_to(self._run.path.resolve()):
            raise InputError(f"--out {out} would change the run that --init-from reads. Choose another folder.")
        self._vectors = read_vectors(Path(init.vectors)) if init.vectors else None
        if self._run and self._vectors:
            raise InputError("--init-from and --init-vectors cannot go together. Keep one.")

    def inherit(self, given: Config) -> Config:
        """The given settings over the old run's recipe, or over the width of the vectors."""
        now, recipe = given.flat(given_only=True), {}
        if self._vectors:
            recipe["model.dim"] = self._vectors.values.shape[1]
        if self._run:
            old, manifest = self._run.config().flat(), self._run.manifest
            # An imported model says what its rows mean, but nothing of how to train them here.
            keys = ("model.", "encoder.name") if "imported" in manifest else (*_RECIPE, *_OPTIMISER)
            recipe = {key: value for key, value in old.items() if key.startswith(keys) and key != "negatives.typed"}
            if old["negatives.count"] == "all":  # Which may not suit the new graph, or the new machine.
                recipe = {key: value for key, value in recipe.items() if not key.startswith("negatives.")}
            if given.data.types or given.data.type_separator:
                recipe.pop("negatives.anchors", None)
            if old["train.epochs"] and "imported" not in manifest:
                is_warm = old["init.run"] is not None
                recipe["train.epochs"] = old["train.epochs"] * (1 if is_warm else _SHARE_OF_EPOCHS)
        for key in _LAYOUT:
            if key in now and key in recipe and now[key] != recipe[key]:
                raise InputError(
                    f"{key} is {now[key]}, but the rows of {given.init.run or given.init.vectors} have {recipe[key]}. "
                    "Leave it unset, or start afresh."
                )
        return Config().updated(recipe).updated({key: value for key, value in now.items() if value is not None})

    @cached_property
    def _old_graph(self) -> KnowledgeGraph:
        assert self._run is not None
        return self._run.graph()

    def match(self, plan: Plan) -> "Inheritance":
        graph = plan.graph
        old_names = self._vectors.names if self._vectors else self._old_graph.entities
        entities = find_ids(graph.entities, old_names)
        if not (entities >= 0).any():
            raise InputError(
                f"no entity has a name in {plan.config.init.run or plan.config.init.vectors}. The graph has names such "
                f"as {graph.entities[0].as_py()!r}, and that has {old_names[0].as_py()!r}."
            )
        counts = {"entities": _counts(entities, old_names)}
        if self._vectors:
            return Inheritance(plan, {"entity": Source(entities, as_tensor(self._vectors.values))}, counts)
        relations = find_ids(graph.relations, self._old_graph.relations)
        counts["relations"] = _counts(relations, self._old_graph.relations)
        self._warn_of_leaks(graph, entities, relations)
        return Inheritance(plan, self._sources(plan, entities, relations), counts)

    def _sources(self, plan: Plan, entities: np.ndarray, relations: np.ndarray) -> dict[str, Source]:
        assert self._run is not None
        config, snapshot = self._run.config(), saved_model(self._run)
        both_ways = np.where(relations[:, None] >= 0, 2 * relations[:, None] + [0, 1], -1).ravel()
        old_rows = {Index.ENTITY: entities, Index.RELATION: relations, Index.DIRECTED_RELATION: both_ways}
        # A gradient is a mean over the batch, so its square goes with the batch's size.
        scale = (config.train.batch_size / plan.config.train.batch_size) ** 2
        sources = {}
        for name, table in plan.model.tables.items():
            (weights,) = snapshot.load([snapshot.trained_name(name)]).values()
            accumulators = self._accumulators(name)
            if accumulators is not None and scale != 1:
                accumulators = accumulators * scale
            sources[name] = Source(old_rows.get(table.indexed_by, np.arange(table.fixed_rows)), weights, accumulators)
        return sources

    def _accumulators(self, table: str) -> Tensor | None:
        assert self._run is not None
        try:
            last = checkpoints(self._run).newest()
            return last.load([f"{table}.accumulators"]).popitem()[1] if last else None
        except DamagedRunError as error:
            log.warning("%s Its rows start with fresh accumulators.", error)
            return None

    def _warn_of_leaks(self, graph: KnowledgeGraph, entities: np.ndarray, relations: np.ndarray) -> None:
        for split in ("valid", "test"):
            heads, kinds, tails = graph.splits[split].T
            old = np.stack([entities[heads], relations[kinds], entities[tails]], axis=1)
            old = old[(old >= 0).all(1)].astype(np.int32)
            if len(old) and len(self._old_graph.train) and (leaks := int(occur_in(old, self._old_graph.train).sum())):
                log.warning(
                    "the old run trained on %s of the %s, so the metrics on those are too high.",
                    f"{leaks:,}",
                    counted(len(heads), f"{split} triple"),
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

    def report(self, model: Snapshot) -> dict[str, Any]:
        """The counts, and how far the entities' rows have moved from their old selves."""
        source, start, cosines, moved, size = self._sources["entity"], 0, [], 0.0, 0.0
        for block in map(torch.from_numpy, model.blocks(model.trained_name("entity"))):
            positions, old = source.taken(slice(start, start := start + len(block)))
            now, before = block[positions], source.weights.index_select(0, old)
            cosines.append(torch.cosine_similarity(now, before))
            moved, size = moved + float((now - before).square().sum()), size + float(before.square().sum())
        every, distance = torch.cat(cosines), (moved / size) ** 0.5 if size else 0.0
        drift = {"mean_cosine": float(every.mean()), "least_cosine": float(every.min()), "relative_distance": distance}
        return {**self.counts, "drift": drift}
