"""`kgtrain compare`: several runs on the same queries, and whether their differences are more than noise."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.api.calibrating import classified, false_triples
from kgtrain.api.ensembling import check_warm_starts
from kgtrain.api.evaluating import Request, ranked
from kgtrain.api.model_parts import ModelParts
from kgtrain.config.schema import KEYS, Config
from kgtrain.config.tags import Tag
from kgtrain.console import counted, log
from kgtrain.data.formats.triples import Triples
from kgtrain.data.lookup import NameLookup
from kgtrain.errors import InputError
from kgtrain.files import PathLike
from kgtrain.kg.alignment import Alignment
from kgtrain.kg.duplicates import occur_in
from kgtrain.ranking.evaluation import Evaluation
from kgtrain.ranking.intervals import interval

# A run's own protocol may differ from another's in these. Each has the flag that makes it the same.
_OWN_CHOICES = {"typed": "--untyped", "sides": "--everything", "relations": "--everything", "among": "--everything"}


def compare(
    runs: Sequence[PathLike],
    *,
    by: Sequence[str] = (),
    rerank: bool = True,
    baseline: bool = True,
    negatives: Triples | None = None,
    tail_candidates: PathLike | None = None,
    head_candidates: PathLike | None = None,
    reading: Config | None = None,
    device: str | int = "auto",
    **protocol: Any,
) -> dict[str, Any]:
    """What `kgtrain compare --json` prints. The keywords are those of `TrainedModel.evaluate`, apart from `ranks`."""
    if isinstance(runs, str | Path) or len(runs) < 2:
        raise InputError("give two or more runs to compare. `kgtrain eval` measures one.")
    candidates = {end: Path(file) for end, file in (("tail", tail_candidates), ("head", head_candidates)) if file}
    request = Request(**protocol, candidates=candidates, reading=(reading or Config()).data)
    names, models = list(map(str, runs)), [ModelParts.open(run, device) for run in runs]
    if request.among is not None and not isinstance(request.among, str | os.PathLike):
        request = replace(request, among=list(request.among))
    evaluations = _on_the_same_queries(names, models, request)
    lookup = NameLookup(models[0].graph, skip_unknown=request.skip_unknown)
    false = None if negatives is None else false_triples(lookup, negatives, request.reading)
    results, reciprocals = [], []
    for name, parts, evaluation in zip(names, models, evaluations, strict=True):
        reranking = parts.evidence.reranking(out_of_fold=evaluation.split == "valid") if rerank else None
        result, ranks = ranked(parts, evaluation, reranking, [by] if isinstance(by, str) else by, baseline, None)
        if false is not None:
            result |= classified(parts, evaluation, _in_run(false, models[0], parts, name), reranking)
        results.append({"run": name, **result})
        reciprocals.append(1 / ranks)
    differences = []
    for first, second in combinations(range(len(runs)), 2):
        gains = reciprocals[second] - reciprocals[first]
        low, high = interval(gains, evaluations[0].triple_of_query, (-1.0, 1.0))
        pair = {"run": names[second], "against": names[first], "mrr": float(gains.mean())}
        differences.append(pair | {"interval": [low, high], "within_noise": low <= 0 <= high})
    return {"runs": results, "settings": _differing_settings(models), "differences": differences}


def _in_run(triples: np.ndarray, first: ModelParts, parts: ModelParts, name: str) -> np.ndarray:
    if ((own := Alignment.between(first.graph, parts.graph).translate(triples)) < 0).any():
        raise InputError(f"{name} lacks some of the names in the given triples. Give triples that all runs know.")
    return own


def _on_the_same_queries(names: list[str], models: list[ModelParts], request: Request) -> list[Evaluation]:
    """Every run gets the first one's triples, in that order. So their ranks pair up."""
    triples, evaluations, leaks = request.triples_of(models[0]), [], []
    for name, parts in zip(names, models, strict=True):
        if request.triples is None:
            own = Alignment.between(models[0].graph, parts.graph).translate(triples)
            theirs = parts.graph.splits[request.split]
            if not (occur_in(own, theirs).all() and occur_in(theirs, own).all()):
                leaked = int(occur_in(own, parts.graph.train).sum())
                raise InputError(
                    f"{names[0]} and {name} have different {request.split} triples, so they cannot be compared."
                    + (f" {name} was trained on {leaked:,} of those of {names[0]}." if leaked else "")
                    + " Train both on one split, with the same files or the same data.seed."
                )
        else:
            own = _in_run(triples, models[0], parts, name)
        evaluations.append(request.evaluation(parts, own))
        leaks.append(occur_in(own, parts.graph.train))
    _check_leaks(names, leaks, request.split)
    if request.triples is None:
        check_warm_starts(models, [request.split])
    _check_drawn_candidates(models, request)
    _check_protocols(names, evaluations)
    return evaluations


def _check_leaks(names: list[str], leaks: list[np.ndarray], split: str) -> None:
    in_all = np.all(leaks, axis=0)
    for name, own in zip(names, leaks, strict=True):
        if count := int((own & ~in_all).sum()):
            raise InputError(
                f"{name} was trained on {count:,} of the triples to rank, which another run holds out. That leak makes "
                "the comparison unfair. Train it without them."
            )
    if in_all.any() and split != "train":
        log.warning(
            "all runs were trained on %s to rank, so the metrics are too high.", counted(in_all.sum(), "triple")
        )


def _check_drawn_candidates(models: list[ModelParts], request: Request) -> None:
    by_number = request.sample_candidates or any(
        path.suffix in (".npy", ".npz") for path in request.candidates.values()
    )
    if by_number and not all(parts.graph.entities.equals(models[0].graph.entities) for parts in models):
        raise InputError(
            "the runs number their entities differently, so they would meet different candidates. Rank against all "
            "entities, or name the candidates with --among."
        )


def _check_protocols(names: list[str], evaluations: list[Evaluation]) -> None:
    first = _choices(evaluations[0])
    for name, evaluation in zip(names, evaluations, strict=True):
        if key := next((key for key, value in _choices(evaluation).items() if value != first[key]), None):
            raise InputError(
                f"{names[0]} and {name} are judged by different questions, which differ in `{key}`. "
                f"Choose one for all, as with {_OWN_CHOICES[key]}."
            )
    if len(sizes := {len(evaluation.graph.entities) for evaluation in evaluations}) > 1:
        counts = f"{min(sizes):,}", f"{max(sizes):,}"
        log.warning("the runs have from %s to %s entities. More candidates make ranking harder.", *counts)


def _choices(evaluation: Evaluation) -> dict[str, Any]:
    protocol, graph = evaluation.protocol, evaluation.graph
    listed = {"relations": (graph.relations, protocol.relations), "among": (graph.entities, protocol.among)}
    by_name = {key: None if ids is None else set(names.take(ids).to_pylist()) for key, (names, ids) in listed.items()}
    return {"typed": protocol.typed, "sides": protocol.side, **by_name}


def _differing_settings(models: list[ModelParts]) -> dict[str, list[Any]]:
    """By key, the value in each run. An ensemble has None for those of training."""
    flats = [
        parts.config.settings_tagged(Tag.KEPT_BY_ENSEMBLE) if parts.ensemble else parts.config.flat()
        for parts in models
    ]
    for parts, flat in zip(models, flats, strict=True):
        flat |= {"model.name": parts.config.model.name, "model.dim": parts.model.dim}
    values = {key: [flat[key] for flat in flats if key in flat] for key in KEYS}
    return {key: [flat.get(key) for flat in flats] for key, own in values.items() if own != own[:1] * len(own)}
