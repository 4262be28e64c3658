"""`kgtrain rerank`: fitting a re-ranker to a run, and storing it there."""

import time
from typing import Any

import numpy as np

from kgtrain.api.model_parts import ModelParts, computing_on, first_device
from kgtrain.api.trained_model import load_for_command
from kgtrain.config.schema import Config, RerankConfig
from kgtrain.console import counted, log
from kgtrain.errors import InputError, RunError
from kgtrain.evidence.fitting import Clock, mine_rules, with_combiner
from kgtrain.evidence.reranker import Reranker
from kgtrain.evidence.scope import Scope
from kgtrain.files import PathLike
from kgtrain.kg.alignment import Alignment
from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.ranking.evaluation import Protocol
from kgtrain.runs.attachments import RERANKER, attaching
from kgtrain.runs.folder import RunFolder

NO_VALIDATION = (
    "a re-ranker is fitted on validation triples, and this run has none. Train and re-rank a run of this graph that "
    "has some. Then take its combiner, with: kgtrain rerank THIS_RUN --combiner-from THAT_RUN"
)


def rerank(
    run: PathLike, config: Config | None = None, *, combiner_from: PathLike | None = None, device: str | int = "auto"
) -> dict[str, Any]:
    """Give a run a re-ranker, and give what `kgtrain rerank --json` prints.

    The `rerank` settings that are given in `config` replace those of the run.
    """
    started, given = time.monotonic(), (config or Config()).flat(given_only=True)
    changes = {key: value for key, value in given.items() if key.startswith("rerank.")}
    with attaching(run) as folder:
        parts = ModelParts.read(folder, device)
        settings, graph = parts.config.updated(changes).rerank, parts.graph
        clock = Clock(started, settings.time_limit_seconds)
        with computing_on(parts.device):
            if combiner_from is None:
                reranker = _fitted(parts, settings, clock)
            else:
                if others := sorted(set(changes) - {"rerank.time_limit_seconds"}):
                    raise InputError(
                        f"{others[0]} cannot go with --combiner-from, whose combiner needs its own settings."
                    )
                reranker = _borrowed(parts, ModelParts.open(combiner_from, "cpu"), clock)
        if clock.limit and not reranker.combiner and _has_a_working_reranker(parts):
            raise RunError(
                "within the time limit, no re-ranker beat the vectors. The run keeps the one that it has. "
                "Allow more time to replace it."
            )
        RERANKER.save(folder, parts.fingerprint, reranker.as_arrays())
    if not reranker.combiner:
        log.warning(
            "the re-ranker does not beat the vectors on held-out validation triples by more than luck would, "
            "so their order is kept."
        )
    elif not len(graph.valid):
        log.info("Without validation triples, the gain on this run is not measured.")
    return {"run": str(run), **reranker_as_json(reranker), "seconds": time.monotonic() - started}


def _has_a_working_reranker(parts: ModelParts) -> bool:
    return parts.stored.arrays is not None and Reranker.from_arrays(parts.stored.arrays).combiner is not None


def with_reranker(result: dict[str, Any], config: Config) -> dict[str, Any]:
    """A finished training's result, once its run is re-ranked. A re-ranker that it has already is kept."""
    run, device = result["run"], first_device(RunFolder.open(result["run"]).config())
    parts = ModelParts.open(run, device)
    if parts.stored.arrays is not None and not config.rerank.model_fields_set:
        fitted = reranker_as_json(Reranker.from_arrays(parts.stored.arrays))
    else:
        fitted = rerank(run, config, device=device)
    held_out = {split: result[split] for split in ("valid", "test") if result[split]}
    model = load_for_command(run, device)
    again = {
        split: model.evaluate(split, sample=model.config.eval.final_sample) for split in held_out if fitted["used"]
    }
    return result | again | {"rerank": fitted | {"vectors": held_out}}


def reranker_as_json(reranker: Reranker) -> dict[str, Any]:
    return {"used": reranker.combiner is not None, "settings": reranker.scope._asdict(), **reranker.summary}


def _fitted(parts: ModelParts, settings: RerankConfig, clock: Clock) -> Reranker:
    graph, adjacency = parts.graph, parts.evidence.adjacency
    if not len(graph.valid):
        raise InputError(NO_VALIDATION)
    protocol = Protocol.of_run(parts.config.eval, graph)
    if not protocol.asks(graph.valid).any():
        protocol = Protocol(typed=protocol.typed)
    mined = mine_rules(graph, adjacency, Scope.of(settings, graph), clock)
    return with_combiner(mined, parts.evidence.finder(mined), parts.scorer, protocol, settings.hidden, clock)


def _borrowed(parts: ModelParts, source: ModelParts, clock: Clock) -> Reranker:
    """The rules are this run's own, and are mined as the source's were."""
    graph, theirs, adjacency = parts.graph, source.graph, parts.evidence.adjacency
    if (original := source.evidence.reranker) is None:
        raise InputError("the run after --combiner-from has no re-ranker that fits its model. Re-rank that run first.")
    alignment = Alignment.between(graph, theirs)
    if min(np.mean(alignment.entities >= 0), np.mean(alignment.relations >= 0)) < 0.5:
        raise InputError("the run after --combiner-from is of another graph: it lacks most of this run's names.")
    if source.config.model.name != parts.config.model.name:
        raise InputError(
            f"the combiner was fitted to the scores of {source.config.model.name}, and this run's model is "
            f"{parts.config.model.name}. Take it from a run of the same model."
        )
    _warn_of_overlap(graph, Alignment.between(theirs, graph).translate(theirs.valid))
    combiner = original.combiner and original.combiner.with_steps(
        alignment.directed_relations[: 2 * np.flatnonzero(graph.relation_counts)[-1] + 2]
    )
    mined = mine_rules(graph, adjacency, original.scope, clock)
    return mined._replace(
        combiner=combiner, summary=mined.summary | {"hidden": original.summary["hidden"], "valid": None}
    )


def _warn_of_overlap(graph: KnowledgeGraph, fitted_on: np.ndarray) -> None:
    for split in ("valid", "test"):
        if count := int(occur_in(graph.splits[split], fitted_on).sum()):
            log.warning(
                "the combiner was fitted on %s of this run, so the metrics on those may be too high.",
                counted(count, f"{split} triple"),
            )
