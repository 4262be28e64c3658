"""`kgtrain eval`: ranking prepared triples with a loaded model."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from kgtrain.api.evidence import warn_of_fitted_triples
from kgtrain.api.model_parts import ModelParts, computing_on
from kgtrain.config.schema import DataConfig
from kgtrain.console import log
from kgtrain.data.formats.triples import Triples
from kgtrain.data.lookup import NameLookup
from kgtrain.data.writing import write_tables
from kgtrain.errors import InputError, check_choice
from kgtrain.files import PathLike, new_output
from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.graph import ROLES
from kgtrain.kg.labels import Labels
from kgtrain.ranking.evaluation import Evaluation, Protocol, warn_if_no_better
from kgtrain.ranking.given import GivenCandidates
from kgtrain.ranking.reranking import Reranking
from kgtrain.runs.folder import RunFolder


@dataclass
class Request:
    """Which triples are ranked, and how. These are arguments of `TrainedModel.evaluate`."""

    split: str = "test"
    triples: Triples | None = None
    raw: bool = False
    ties: str = "mean"
    typed: bool | None = None
    relation: str | Sequence[str] | None = None
    side: str | None = None
    among: PathLike | Iterable[str] | None = None
    everything: bool = False
    sample: int = 0
    sample_candidates: int = 0
    candidates: Mapping[str, Path] = field(default_factory=dict)  # by side
    skip_unknown: bool = False
    reading: DataConfig = field(default_factory=DataConfig)

    def triples_of(self, parts: ModelParts) -> np.ndarray:
        check_choice("the split", self.split, parts.graph.splits)
        if self.triples is None:
            return parts.graph.splits[self.split]
        return NameLookup(parts.index, skip_unknown=self.skip_unknown).triples(self.triples, self.reading).ids

    def evaluation(self, parts: ModelParts, triples: np.ndarray) -> Evaluation:
        graph, lookup = parts.graph, NameLookup(parts.index, skip_unknown=self.skip_unknown)
        label = self.split if self.triples is None else "given"
        if not self.candidates:
            return Evaluation(graph, triples, label, self._protocol(parts, lookup))
        if self.sample or self.sample_candidates or self.typed or self.relation or self.side or self.among is not None:
            raise InputError(
                "given candidates cannot go with --sample, --sample-candidates, --typed, --relation, --side or --among."
            )
        lists = {end: lookup.candidates(file, end) for end, file in self.candidates.items()}
        return GivenCandidates(graph, triples, label, self.ties, lists)

    def _protocol(self, parts: ModelParts, lookup: NameLookup) -> Protocol:
        settings = parts.config.eval
        own = Protocol(typed=settings.typed) if self.everything else Protocol.of_run(settings, parts.graph)
        protocol = Protocol(
            filtered=not self.raw,
            ties=self.ties,
            typed=own.typed if self.typed is None else self.typed,
            sample=self.sample,
            sample_candidates=self.sample_candidates,
            relations=lookup.distinct_ids("relation", self.relation) if self.relation else own.relations,
            side=self.side or own.side,
            among=own.among if self.among is None else lookup.listed(self.among),
        )
        lookup.check()
        return protocol


def ranked(
    parts: ModelParts,
    evaluation: Evaluation,
    reranking: Reranking | None,
    by: Sequence[str],
    baselines: bool,
    ranks: PathLike | None,
) -> tuple[dict[str, Any], np.ndarray]:
    """The result, and the rank of each query."""
    if reranking:
        _warn_of_seen_triples(evaluation)
    with computing_on(parts.device), new_output(Path(ranks)) if ranks else nullcontext() as ranks_file:
        started = time.perf_counter()
        counts = evaluation.count_reranked(parts.scorer, reranking) if reranking else parts.count_ahead(evaluation)
        how = {"reranked": reranking is not None, "seconds": time.perf_counter() - started}
        result = evaluation.report(counts, by, baselines=baselines) | how
        if ranks_file:
            _write_ranks(ranks_file, evaluation, evaluation.ranks_from(counts))
    warn_if_no_better(result)
    return result, evaluation.ranks_from(counts)


def _warn_of_seen_triples(evaluation: Evaluation) -> None:
    graph, triples = evaluation.graph, evaluation.triples
    if evaluation.split == "valid":
        log.info("Each validation triple is ranked by a part of the re-ranker that was not fitted on it.")
    elif evaluation.split == "given":
        warn_of_fitted_triples(int(occur_in(triples, graph.valid).sum()))
    if evaluation.split in ("train", "given") and (count := int(occur_in(triples, graph.train).sum())):
        log.warning("the re-ranker puts training triples first, and these have %s. Try --no-rerank.", f"{count:,}")


def _write_ranks(path: Path, evaluation: Evaluation, ranks: np.ndarray) -> None:
    graph, triples = evaluation.graph, evaluation.queries.triples(evaluation.answers)
    sides = np.where(evaluation.queries.head_side, "head", "tail")
    table = pa.table([*graph.names_of(triples), sides, ranks], [*ROLES, "side", "rank"])
    with path.open("wb") as stream:
        write_tables(stream, [Labels(graph).of_triples(table, triples)])


def with_final_ranking(results: dict[str, Any], device: str | int) -> dict[str, Any]:
    """Rank a finished run's held-out triples, and add that to its results. Nobody else may be writing there."""
    parts = ModelParts.read(folder := RunFolder.open(results["run"]), device)
    settings, graph = parts.config.eval, parts.graph
    protocol = Protocol.of_run(settings, graph, settings.final_sample)
    for split in (split for split in ("valid", "test") if settings.final and protocol.asks(graph.splits[split]).any()):
        result = ranked(parts, Evaluation(graph, graph.splits[split], split, protocol), None, (), True, None)[0]
        folder.log("final", **result)
        results = results | {split: result}
    folder.finish(results)
    return results
