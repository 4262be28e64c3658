"""A trained model, opened from its run folder alone."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from kgtrain.api import asking
from kgtrain.api.asking import Names
from kgtrain.config.schema import Config, DataConfig
from kgtrain.console import log
from kgtrain.data.graph import KnowledgeGraph
from kgtrain.data.index import GraphIndex, GraphScan
from kgtrain.data.labels import Labels
from kgtrain.data.lookup import NameLookup, warn_of_untrained
from kgtrain.data.readers.columns import ROLES
from kgtrain.data.readers.triples import Triples
from kgtrain.data.writing import write_tables
from kgtrain.errors import InputError, check_choice
from kgtrain.files import PathLike, new_output
from kgtrain.kernels import Kernels
from kgtrain.kernels.devices import CPU, accelerator, device_named, using
from kgtrain.kernels.processor import threads
from kgtrain.machine import usable_cores
from kgtrain.ranking.evaluation import Evaluation, Protocol, warn_if_no_better
from kgtrain.ranking.given import GivenCandidates
from kgtrain.ranking.scorer import Scorer
from kgtrain.ranking.similarity import SimilarityScorer
from kgtrain.runs.arrays import as_tensor
from kgtrain.runs.export import export, vector_sets
from kgtrain.runs.folder import CHECKPOINTS, RunFolder
from kgtrain.runs.snapshots import saved_model
from kgtrain.training.neighbours import encode_all
from kgtrain.training.recipe import build_model, fp32_kernels


@contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    with using(device), threads(usable_cores()):
        yield


@contextmanager
def scoring_kernels(device: str | int, config: Config) -> Iterator[Kernels]:
    with computing_on(chosen := device_named(device)):
        yield fp32_kernels(config, chosen)


class TrainedModel:
    """What `kgtrain.load` gives. It keeps what its first question has built or copied, so later ones are quick."""

    def __init__(
        self,
        config: Config,
        graph: KnowledgeGraph,
        tables: Mapping[str, Tensor],
        device: str | int,
        *,
        is_asked_once: bool = False,
    ) -> None:
        """Internal: use `kgtrain.load`."""
        self.config, self._graph, self._tables, self._device = config, graph, tables, device_named(device)
        self._model, self._is_asked_once = build_model(config), is_asked_once
        self._index = (GraphScan if is_asked_once else GraphIndex)(graph)

    @property
    def entities(self) -> list[str]:
        """The names, in the order of the rows."""
        return self._graph.entities.to_pylist()

    @property
    def relations(self) -> list[str]:
        """The names, in the order of the rows."""
        return self._graph.relations.to_pylist()

    @property
    def labels(self) -> list[str] | None:
        """Each entity's label, or its name if it has none. None for a run without labels."""
        graph = self._graph
        return None if graph.labels is None else graph.labels_of(np.arange(len(graph.entities))).to_pylist()

    @property
    def types(self) -> list[str] | None:
        """Each entity's type. None for a run without types."""
        types = self._graph.types
        return None if types is None else [types.names[kind] for kind in types.ids.tolist()]

    def entity_vectors(self, names: Names = None) -> np.ndarray:
        """(width,) for one name, and (n, width) for a list. With none, the whole table, read-only and mapped."""
        return self._vectors("entities", "entity", names)

    def relation_vectors(self, names: Names = None, *, inverse: bool = False) -> np.ndarray:
        """Like `entity_vectors`. `inverse` gives the rows that a reciprocal model uses for head queries."""
        return self._vectors("inverse_relations" if inverse else "relations", "relation", names)

    def _vectors(self, table: str, kind: str, names: Names) -> np.ndarray:
        sets = vector_sets(self._model, self._graph, self._tables)
        check_choice("the table", table, sets)
        if names is None:
            return sets[table].values
        lookup = NameLookup(self._index)
        ids = lookup.ids(kind, [names] if isinstance(names, str) else names)
        lookup.check()
        self._warn_of_untrained(kind, ids)
        return np.array(sets[table].values[ids[0] if isinstance(names, str) else ids])

    def _warn_of_untrained(self, kind: str, ids: np.ndarray) -> None:
        warn_of_untrained(self._graph, *((ids, ids[:0]) if kind == "entity" else (ids[:0], ids)))

    @cached_property
    def _scorer(self) -> Scorer:
        """With the tables on the device, unless they would crowd it. They then pass through it in blocks."""
        tables, device = self._tables, self._device
        with using(device):
            size = sum(table.nbytes for table in tables.values())
            if device != CPU and not self._is_asked_once and 2 * size < accelerator().card(device.index).free_bytes:
                tables = {name: table.to(device) for name, table in tables.items()}
            return Scorer(self._model, tables, fp32_kernels(self.config, device))

    def evaluate(
        self,
        split: str = "test",
        *,
        triples: Triples | None = None,
        raw: bool = False,
        ties: str = "mean",
        by: Sequence[str] = (),
        typed: bool | None = None,
        relation: Names = None,
        side: str | None = None,
        among: PathLike | Iterable[str] | None = None,
        everything: bool = False,
        sample: int = 0,
        sample_candidates: int = 0,
        tail_candidates: PathLike | None = None,
        head_candidates: PathLike | None = None,
        baseline: bool = True,
        ranks: PathLike | None = None,
        skip_unknown: bool = False,
        reading: Config | None = None,
    ) -> dict[str, Any]:
        """Rank a split, or else `triples`, and give what `kgtrain eval --json` prints. Arguments are as its flags.

        `triples` is a file, a table or a list of (head, relation, tail) names. `reading` has its `data` settings.
        """
        check_choice("the split", split, self._graph.splits)
        graph, lookup = self._graph, NameLookup(self._index, skip_unknown=skip_unknown)
        ids = graph.splits[split] if triples is None else lookup.triples(triples, _data(reading)).ids
        label = split if triples is None else "given"
        files = {end: Path(file) for end, file in (("tail", tail_candidates), ("head", head_candidates)) if file}
        if files and (sample or sample_candidates or typed or relation or side or among is not None):
            raise InputError(
                "given candidates cannot go with --sample, --sample-candidates, --typed, --relation, --side or --among."
            )
        if files:
            lists = {end: lookup.candidates(file, end) for end, file in files.items()}
            evaluation: Evaluation = GivenCandidates(graph, ids, label, ties, lists)
        else:
            own = Protocol(typed=self.config.eval.typed) if everything else Protocol.of_run(self.config.eval, graph)
            protocol = Protocol(
                filtered=not raw,
                ties=ties,
                typed=own.typed if typed is None else typed,
                sample=sample,
                sample_candidates=sample_candidates,
                relations=lookup.distinct_ids("relation", relation) if relation else own.relations,
                side=side or own.side,
                among=own.among if among is None else lookup.listed(among),
            )
            lookup.check()
            evaluation = Evaluation(graph, ids, label, protocol)
        with computing_on(self._device), new_output(Path(ranks)) if ranks else nullcontext() as ranks_file:
            started = time.perf_counter()
            counts = evaluation.count_ahead(self._scorer)
            timing = {"seconds": time.perf_counter() - started}
            result = evaluation.report(counts, [by] if isinstance(by, str) else by, baselines=baseline) | timing
            if ranks_file:
                _write_ranks(ranks_file, evaluation, evaluation.ranks_from(counts))
        warn_if_no_better(result)
        return result

    def predict(self, head: Names = None, relation: Names = None, tail: Names = None, **options: Any) -> pa.Table:
        """The best triples, as the columns head, relation, tail, score and rank. `predict_batches` has the options."""
        return pa.concat_tables(self.predict_batches(head, relation, tail, **options))

    def predict_batches(
        self,
        head: Names = None,
        relation: Names = None,
        tail: Names = None,
        *,
        top: int = 10,
        known: str = "exclude",
        ask: str | None = None,
        per: Sequence[str] | None = None,
        type: str | None = None,
        untyped: bool = False,
        best_per_candidate: bool = False,
        labels: Mapping[str, str] | None = None,
        skip_unknown: bool = False,
    ) -> Iterator[pa.Table]:
        """`kgtrain predict`, a part at a time. A slot is a name, a list, or None for any. `per=()` is `--overall`."""
        slots = dict(zip(ROLES, (head, relation, tail), strict=True))
        question = asking.Question(slots, ask, per, top, known, type, best_per_candidate, skip_unknown, untyped)
        parts = asking.predictions(question, self._index, self._scorer, Labels(self._graph, labels))
        while True:
            with computing_on(self._device):  # Not around the yield, where the caller's own code runs.
                part = next(parts, None)
            if part is None:
                return
            yield part

    def score(
        self,
        triples: Triples,
        *,
        side: str = "tail",
        labels: Mapping[str, str] | None = None,
        skip_unknown: bool = False,
        reading: Config | None = None,
    ) -> pa.Table:
        """The columns head, relation, tail and score, and then any others of `triples`, which is as in `evaluate`."""
        graph = self._graph
        ids, others = NameLookup(self._index, skip_unknown=skip_unknown).triples(
            triples, _data(reading), keep_others=True
        )
        warn_of_untrained(graph, ids[:, ::2], ids[:, 1])
        if side == "tail" and self.config.model.reciprocal and {"score", "side"} & set(others.column_names):
            log.warning("these are scores of tail queries. For rows that asked for a head, pass --side head.")
        with computing_on(self._device):
            table = asking.scored_triples(graph, ids, asking.score_triples(self._scorer, ids, side))
        return asking.with_other_columns(Labels(graph, labels).of_triples(table, ids), others)

    def similar(
        self,
        names: str | Sequence[str],
        *,
        top: int = 10,
        metric: str = "cosine",
        among: Sequence[str] | None = None,
        type: str | None = None,
        relations: bool = False,
        labels: Mapping[str, str] | None = None,
        skip_unknown: bool = False,
    ) -> pa.Table:
        """The nearest entities, or `relations`, as the columns name, neighbour, score and rank."""
        graph, lookup = self._graph, NameLookup(self._index, skip_unknown=skip_unknown)
        if type and relations:
            raise InputError("--type selects entities, so it cannot go with --relations.")
        kind = "relation" if relations else "entity"
        ids, candidates = lookup.distinct_ids(kind, names), None if among is None else lookup.distinct_ids(kind, among)
        lookup.check()
        self._warn_of_untrained(kind, ids)
        if type:
            typed = graph.entities_of_type(type)
            candidates = typed if candidates is None else np.intersect1d(candidates, typed)
        chosen = vector_sets(self._model, graph, self._tables)["relations" if relations else "entities"]
        with computing_on(self._device):
            scorer = SimilarityScorer(as_tensor(chosen.values), metric, fp32_kernels(self.config, self._device))
            return pa.concat_tables(asking.neighbours(scorer, ids, candidates, top, kind, Labels(graph, labels)))

    def export(self, out: PathLike, format: str, *, table: str | None = None, type: str | None = None) -> None:
        """Write the vectors to a new file or folder, as `kgtrain export` does."""
        entities = self._graph.entities_of_type(type) if type else None
        export(self._model, self._graph, self._tables, Path(out), format, table, entities)
        if table in (None, "entities"):
            self._warn_of_untrained("entity", np.arange(len(self._graph.entities)) if entities is None else entities)


def _data(reading: Config | None) -> DataConfig:
    return (reading or Config()).data


def _write_ranks(path: Path, evaluation: Evaluation, ranks: np.ndarray) -> None:
    graph, triples = evaluation.graph, evaluation.queries.triples(evaluation.answers)
    sides = np.where(evaluation.queries.head_side, "head", "tail")
    table = pa.table([*graph.names_of(triples), sides, ranks], [*ROLES, "side", "rank"])
    with path.open("wb") as stream:
        write_tables(stream, [Labels(graph).of_triples(table, triples)])


def load(run: PathLike, device: str | int = "auto") -> TrainedModel:
    """Open a run folder's best model. `device` is "auto", "cpu" or a GPU's number."""
    return RunFolder.read(run, lambda folder: model_in(folder, folder.graph(), device, is_asked_once=False))


def load_for_command(run: PathLike, device: str | int) -> TrainedModel:
    """Like `load`, for one question. No index or copy of the tables would pay for itself."""
    return RunFolder.read(run, lambda folder: model_in(folder, folder.graph(), device))


def model_in(
    folder: RunFolder, graph: KnowledgeGraph, device: str | int, *, is_asked_once: bool = True
) -> TrainedModel:
    chosen, config = device_named(device), folder.config()
    snapshot = saved_model(folder, model := build_model(config), graph)
    if model.encoder and snapshot.path.parent.name == CHECKPOINTS:
        tables = snapshot.load(model.tables)
        with using(chosen):
            tables |= encode_all(model, graph, tables, chosen)
    else:
        tables = snapshot.load(model.scoring_tables)
    return TrainedModel(config, graph, tables, device, is_asked_once=is_asked_once)
