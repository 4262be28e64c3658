"""A trained model, opened from its run folder alone."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from kgtrain.config.schema import Config, DataConfig
from kgtrain.console import counted, log
from kgtrain.data.formats.triples import Triples
from kgtrain.errors import InputError, check_choice
from kgtrain.evidence.neighbour_features import rows_of
from kgtrain.exporting.vectors import export, vector_sets
from kgtrain.files import PathLike
from kgtrain.inference.evaluating import evaluate
from kgtrain.inference.excluding import Exclusions
from kgtrain.inference.explaining import explanation
from kgtrain.inference.extending import Details, extended
from kgtrain.inference.listing_rules import strongest_rules
from kgtrain.inference.loaded_run import LoadedRun, computing_on
from kgtrain.inference.options import EvalOptions
from kgtrain.inference.predicting import Names, Question, predictions
from kgtrain.inference.scoring import scores
from kgtrain.inference.serving import index_metric, query_vectors
from kgtrain.inference.similar import nearest_in_meaning, nearest_neighbours
from kgtrain.kg.graph import KINDS, ROLES, KnowledgeGraph
from kgtrain.kg.labels import Labels
from kgtrain.ranking.similarity import SimilarityScorer
from kgtrain.runs.arrays import as_tensor
from kgtrain.training.recipe import fp32_kernels


class TrainedModel:
    """What `kgtrain.load` gives. It keeps what its first question has built or copied, so later ones are quick."""

    def __init__(self, run: LoadedRun) -> None:
        """Internal: use `kgtrain.load`."""
        self._run, self.config = run, run.config

    @property
    def _graph(self) -> KnowledgeGraph:
        return self._run.graph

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

    @property
    def index_metric(self) -> str:
        """`dot`, `l2` or `l1`. A model that no vector index can serve raises an `InputError`, which says why."""
        return index_metric(self._run.model)

    def query_vectors(self, head: Names = None, relation: Names = None, tail: Names = None) -> np.ndarray:
        """(queries, width) float32, for each head with each relation, or else for each tail with each.

        A search of `entity_vectors()` by `index_metric` gives the order of `predict` with `rerank=False`.
        """
        with computing_on(self._run.device):
            return query_vectors(self._run, head, relation, tail)

    def _vector_set(self, table: str) -> np.ndarray:
        sets = vector_sets(self._run.model, self._graph, self._run.tables)
        check_choice("the table", table, sets)
        return sets[table].values

    def _vectors(self, table: str, kind: str, names: Names) -> np.ndarray:
        if names is None:
            return self._vector_set(table)
        lookup = self._run.lookup()
        ids = lookup.ids(kind, [names] if isinstance(names, str) else names)
        lookup.check()
        self._warn_of_untrained(kind, ids)
        values = rows_of(self._run.entity_rows, ids) if kind == "entity" else self._vector_set(table)[ids]
        return np.array(values[0] if isinstance(names, str) else values)

    def _warn_of_untrained(self, kind: str, ids: np.ndarray) -> None:
        """Vectors are given whether trained or not, so that the rows stay in step with the names."""
        if len(untrained := np.unique(ids[~self._run.trained.of_kind(kind)[ids]])):
            names = (self._graph.entities if kind == "entity" else self._graph.relations).take(untrained[:3])
            log.warning(
                "%s had no training triple in this run, such as %s. Such a vector is random.",
                *(counted(len(untrained), "name"), ", ".join(map(repr, names.to_pylist()))),
            )

    @property
    def reranked(self) -> bool:
        """Whether the run has a re-ranker that is in use."""
        return self._run.ranker().reranked

    def extended(
        self,
        triples: Triples = (),
        *,
        features: Mapping[str, ArrayLike] | None = None,
        text: Mapping[str, str] | None = None,
        types: Mapping[str, str] | None = None,
        reading: Config | None = None,
    ) -> "TrainedModel":
        """A model in memory that also knows these triples. Their new entities are folded in, and no old row changes.

        `triples` and `reading` are as in `evaluate`. The others go by an entity's name: its vector of `features`, its
        `text`, and its type where its triples do not tell that. An entity with features or text needs no triple.
        """
        details = Details.of(features=features, text=text, types=types)
        data = reading.data if reading else DataConfig(weight=self._run.config.data.weight)
        return TrainedModel(extended(self._run, triples, data, details))

    def evaluate(self, split: str = "test", *, ranks: PathLike | None = None, **options: Any) -> dict[str, Any]:
        """Rank a split, or else `triples`, and give what `kgtrain eval --json` prints. The keywords are its flags.

        `triples` and `negatives` are files, tables or lists of (head, relation, tail) names. `reading` is a `Config`
        with their `data` settings.
        """
        return evaluate(self._run, EvalOptions(split, **options), ranks)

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
        exclude: Exclusions | None = None,
        ask: str | None = None,
        per: Sequence[str] | None = None,
        type: str | None = None,
        untyped: bool = False,
        best_per_candidate: bool = False,
        rerank: bool = True,
        evidence: bool = False,
        labels: Mapping[str, str] | None = None,
        skip_unknown: bool = False,
    ) -> Iterator[pa.Table]:
        """`kgtrain predict`, a part at a time. A slot is a name, a list, or None for any. `per=()` is `--overall`.

        `exclude` is a file, a table, or a list of entities' names, of triples and of `Path`s.
        """
        slots = dict(zip(ROLES, (head, relation, tail), strict=True))
        question = Question(
            slots, ask, per, top, known, type, best_per_candidate, skip_unknown, untyped, evidence, exclude
        )
        parts = predictions(self._run, self._run.ranker(rerank), question, Labels(self._graph, labels))
        while True:
            with computing_on(self._run.device):  # Not around the yield, where the caller's own code runs.
                part = next(parts, None)
            if part is None:
                return
            yield part

    def score(
        self,
        triples: Triples,
        *,
        side: str = "tail",
        probability: bool = False,
        rerank: bool = True,
        labels: Mapping[str, str] | None = None,
        skip_unknown: bool = False,
        reading: Config | None = None,
    ) -> pa.Table:
        """The columns head, relation, tail and score, and then any others of `triples`, which is as in `evaluate`."""
        run, data = self._run, (reading or Config()).data
        ids, others = run.query_lookup(skip_unknown, run.ranker(rerank)).triples(triples, data, keep_others=True)
        with computing_on(run.device):
            return scores(
                run, run.ranker(rerank), ids, others, side, Labels(run.graph, labels), probability=probability
            )

    def explain(
        self, head: str, relation: str, tail: str, *, top: int = 5, side: str = "tail", rerank: bool = True
    ) -> dict[str, Any]:
        """A triple's score and rank, and its strongest paths, as `kgtrain explain --json` prints them."""
        lookup = self._run.query_lookup(ranker=self._run.ranker(rerank))
        triple = np.concatenate(
            [lookup.ids(kind, [name]) for kind, name in zip(KINDS, (head, relation, tail), strict=True)]
        )
        lookup.check("Correct the spelling.")
        with computing_on(self._run.device):
            return explanation(self._run, self._run.ranker(rerank), triple, top, side)

    def rules(self, relation: Names = None, *, top: int = 10) -> dict[str, Any]:
        """The strongest rules of each of these relations, or else of all, as `kgtrain rules --json` prints them."""
        return strongest_rules(self._run, relation, top)

    def similar(
        self,
        names: str | Sequence[str] = (),
        *,
        text: str | Sequence[str] = (),
        encoder: str | None = None,
        top: int = 10,
        metric: str = "cosine",
        among: Sequence[str] | None = None,
        type: str | None = None,
        relations: bool = False,
        labels: Mapping[str, str] | None = None,
        skip_unknown: bool = False,
    ) -> pa.Table:
        """The nearest entities, or `relations`, as the columns name, neighbour, score and rank.

        With `text` in place of names, they are the entities whose descriptions are nearest in meaning to those words.
        `encoder` then names another copy of the run's `text.model`.
        """
        if text and (names or relations):
            raise InputError("--text finds entities by their descriptions, so it cannot go with names or --relations.")
        graph, lookup = self._graph, (self._run.lookup if text else self._run.query_lookup)(skip_unknown)
        if type and relations:
            raise InputError("--type selects entities, so it cannot go with --relations.")
        kind = "relation" if relations else "entity"
        ids, candidates = lookup.distinct_ids(kind, names), None if among is None else lookup.candidate_ids(kind, among)
        lookup.check()
        if type:
            typed = graph.entities_of_type(type)
            candidates = typed if candidates is None else np.intersect1d(candidates, typed)
        if text:
            texts, model = [text] if isinstance(text, str) else list(text), encoder or self.config.text.model
            return nearest_in_meaning(self._run, texts, model, candidates, top, metric, Labels(graph, labels))
        chosen = self._vector_set("relations" if relations else "entities")
        with computing_on(self._run.device):
            scorer = SimilarityScorer(as_tensor(chosen), metric, fp32_kernels(self.config, self._run.device))
            is_trained = self._run.trained.of_kind(kind)
            return pa.concat_tables(
                nearest_neighbours(scorer, ids, candidates, is_trained, top, kind, Labels(graph, labels))
            )

    def export(self, out: PathLike, format: str, *, table: str | None = None, type: str | None = None) -> None:
        """Write the vectors to a new file or folder, as `kgtrain export` does."""
        entities = self._graph.entities_of_type(type) if type else None
        export(self._run.model, self._graph, self._run.tables, Path(out), format, table, entities)
        if table in (None, "entities"):
            self._warn_of_untrained("entity", np.arange(len(self._graph.entities)) if entities is None else entities)


def load(run: PathLike, device: str | int = "auto") -> TrainedModel:
    """Open a run folder's best model. `device` is "auto", "cpu" or a GPU's number.

    With "auto", a large evaluation uses every idle GPU.
    """
    return TrainedModel(LoadedRun.open(run, device, is_asked_once=False))


def load_for_command(run: PathLike, device: str | int) -> TrainedModel:
    """Like `load`, for one question."""
    return TrainedModel(LoadedRun.open(run, device))
