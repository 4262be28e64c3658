"""A trained model, opened from its run folder alone."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from kgtrain.api import asking
from kgtrain.api.asking import Names
from kgtrain.api.calibrating import classified, false_triples
from kgtrain.api.evaluating import Request, ranked
from kgtrain.api.evidence import warn_of_fitted_triples
from kgtrain.api.explaining import explanation
from kgtrain.api.model_parts import ModelParts, computing_on
from kgtrain.config.schema import Config, DataConfig
from kgtrain.console import log
from kgtrain.data.formats.triples import Triples
from kgtrain.data.lookup import NameLookup, warn_of_untrained
from kgtrain.errors import InputError, check_choice
from kgtrain.files import PathLike
from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.graph import KINDS, ROLES
from kgtrain.kg.known import Queries
from kgtrain.kg.labels import Labels
from kgtrain.ranking.similarity import SimilarityScorer
from kgtrain.runs.arrays import as_tensor
from kgtrain.runs.export import export, vector_sets
from kgtrain.runs.folder import RunFolder
from kgtrain.training.recipe import fp32_kernels


class TrainedModel:
    """What `kgtrain.load` gives. It keeps what its first question has built or copied, so later ones are quick."""

    def __init__(self, parts: ModelParts) -> None:
        """Internal: use `kgtrain.load`."""
        self._parts, self.config, self._graph = parts, parts.config, parts.graph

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

    def _vector_set(self, table: str) -> np.ndarray:
        sets = vector_sets(self._parts.model, self._graph, self._parts.tables)
        check_choice("the table", table, sets)
        return sets[table].values

    def _vectors(self, table: str, kind: str, names: Names) -> np.ndarray:
        values = self._vector_set(table)
        if names is None:
            return values
        lookup = self._lookup()
        ids = lookup.ids(kind, [names] if isinstance(names, str) else names)
        lookup.check()
        self._warn_of_untrained(kind, ids)
        return np.array(values[ids[0] if isinstance(names, str) else ids])

    def _warn_of_untrained(self, kind: str, ids: np.ndarray) -> None:
        warn_of_untrained(self._graph, *((ids, ids[:0]) if kind == "entity" else (ids[:0], ids)))

    def _lookup(self, skip_unknown: bool = False) -> NameLookup:
        return NameLookup(self._parts.index, skip_unknown=skip_unknown)

    @property
    def reranked(self) -> bool:
        """Whether the run has a re-ranker that is in use."""
        return self._parts.evidence.reranking() is not None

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
        negatives: Triples | None = None,
        baseline: bool = True,
        rerank: bool = True,
        ranks: PathLike | None = None,
        skip_unknown: bool = False,
        reading: Config | None = None,
    ) -> dict[str, Any]:
        """Rank a split, or else `triples`, and give what `kgtrain eval --json` prints. Arguments are as its flags.

        `triples` and `negatives` are files, tables or lists of (head, relation, tail) names. `reading` has their
        `data` settings.
        """
        candidates = {end: Path(file) for end, file in (("tail", tail_candidates), ("head", head_candidates)) if file}
        choice = raw, ties, typed, relation, side, among, everything, sample, sample_candidates
        request = Request(split, triples, *choice, candidates, skip_unknown, _data(reading))
        evaluation = request.evaluation(self._parts, request.triples_of(self._parts))
        false = None if negatives is None else false_triples(self._lookup(skip_unknown), negatives, _data(reading))
        reranking = self._parts.evidence.reranking(out_of_fold=evaluation.split == "valid") if rerank else None
        of_classes = {} if false is None else classified(self._parts, evaluation, false, reranking)
        by = [by] if isinstance(by, str) else by
        return ranked(self._parts, evaluation, reranking, by, baseline, ranks)[0] | of_classes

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
        rerank: bool = True,
        evidence: bool = False,
        labels: Mapping[str, str] | None = None,
        skip_unknown: bool = False,
    ) -> Iterator[pa.Table]:
        """`kgtrain predict`, a part at a time. A slot is a name, a list, or None for any. `per=()` is `--overall`."""
        slots = dict(zip(ROLES, (head, relation, tail), strict=True))
        question = asking.Question(
            slots, ask, per, top, known, type, best_per_candidate, skip_unknown, untyped, rerank, evidence
        )
        parts = asking.predictions(question, self._parts, Labels(self._graph, labels))
        while True:
            with computing_on(self._parts.device):  # Not around the yield, where the caller's own code runs.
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
        graph = self._graph
        ids, others = self._lookup(skip_unknown).triples(triples, _data(reading), keep_others=True)
        warn_of_untrained(graph, ids[:, ::2], ids[:, 1])
        reranking = self._parts.evidence.reranking() if rerank else None
        if reranking:
            warn_of_fitted_triples(int(occur_in(ids, graph.valid).sum()))
        has_two_scores = reranking or self._parts.model.config.reciprocal
        if side == "tail" and has_two_scores and {"score", "side"} & set(others.column_names):
            log.warning("these are scores of tail queries. For rows that asked for a head, pass --side head.")
        with computing_on(self._parts.device):
            scores = asking.score_triples(self._parts.scorer, ids, side, reranking)
            table = Labels(graph, labels).of_triples(asking.scored_triples(graph, ids, scores), ids)
            if probability:
                table = asking.with_probabilities(table, self._parts, Queries.one_side(ids, side)[0], side, reranking)
        return asking.with_other_columns(table, others)

    def explain(
        self, head: str, relation: str, tail: str, *, top: int = 5, side: str = "tail", rerank: bool = True
    ) -> dict[str, Any]:
        """A triple's score and rank, and its strongest paths, as `kgtrain explain --json` prints them."""
        lookup = self._lookup()
        triple = np.concatenate(
            [lookup.ids(kind, [name]) for kind, name in zip(KINDS, (head, relation, tail), strict=True)]
        )
        lookup.check("Correct the spelling.")
        with computing_on(self._parts.device):
            return explanation(self._parts, triple, top, side, rerank=rerank)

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
        graph, lookup = self._graph, self._lookup(skip_unknown)
        if type and relations:
            raise InputError("--type selects entities, so it cannot go with --relations.")
        kind = "relation" if relations else "entity"
        ids, candidates = lookup.distinct_ids(kind, names), None if among is None else lookup.distinct_ids(kind, among)
        lookup.check()
        self._warn_of_untrained(kind, ids)
        if type:
            typed = graph.entities_of_type(type)
            candidates = typed if candidates is None else np.intersect1d(candidates, typed)
        chosen = self._vector_set("relations" if relations else "entities")
        with computing_on(self._parts.device):
            scorer = SimilarityScorer(as_tensor(chosen), metric, fp32_kernels(self.config, self._parts.device))
            return pa.concat_tables(asking.neighbours(scorer, ids, candidates, top, kind, Labels(graph, labels)))

    def export(self, out: PathLike, format: str, *, table: str | None = None, type: str | None = None) -> None:
        """Write the vectors to a new file or folder, as `kgtrain export` does."""
        entities = self._graph.entities_of_type(type) if type else None
        export(self._parts.model, self._graph, self._parts.tables, Path(out), format, table, entities)
        if table in (None, "entities"):
            self._warn_of_untrained("entity", np.arange(len(self._graph.entities)) if entities is None else entities)


def _data(reading: Config | None) -> DataConfig:
    return (reading or Config()).data


def load(run: PathLike, device: str | int = "auto") -> TrainedModel:
    """Open a run folder's best model. `device` is "auto", "cpu" or a GPU's number.

    With "auto", a large evaluation uses every idle GPU.
    """
    return TrainedModel(RunFolder.read(run, lambda folder: ModelParts.read(folder, device, is_asked_once=False)))


def load_for_command(run: PathLike, device: str | int) -> TrainedModel:
    """Like `load`, for one question."""
    return TrainedModel(ModelParts.open(run, device))
