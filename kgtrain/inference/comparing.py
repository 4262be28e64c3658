"""`kgtrain compare`: several runs on the same queries, and whether their differences are more than noise."""

from itertools import combinations
from typing import Any

import numpy as np

from kgtrain.config.schema import KEYS
from kgtrain.config.tags import Tag
from kgtrain.console import counted, log
from kgtrain.errors import InputError
from kgtrain.inference.evaluating import chosen_negatives, chosen_triples, measure, prepare
from kgtrain.inference.loaded_run import LoadedRun
from kgtrain.inference.options import EvalOptions
from kgtrain.kg.alignment import Alignment
from kgtrain.kg.common_ground import common_ground
from kgtrain.kg.duplicates import occur_in
from kgtrain.ranking.evaluation import Evaluation
from kgtrain.ranking.intervals import interval

# The parts of a protocol that follow each run's own settings, and the flag that makes each the same for all.
_UNIFYING_FLAGS = {"typed": "--untyped", "sides": "--everything", "relations": "--everything", "among": "--everything"}


def comparison(names: list[str], runs: list[LoadedRun], options: EvalOptions) -> dict[str, Any]:
    evaluations, negatives = _on_the_same_queries(names, runs, options), chosen_negatives(runs[0], options)
    results, reciprocals = [], []
    for name, run, evaluation in zip(names, runs, evaluations, strict=True):
        false = None if negatives is None else _in_run(negatives, runs[0], run, name)
        result, ranks = measure(run, options, evaluation, false)
        results.append({"run": name, **result})
        reciprocals.append(1 / ranks)
    differences = []
    for first, second in combinations(range(len(runs)), 2):
        gains = reciprocals[second] - reciprocals[first]
        low, high = interval(gains, evaluations[0].triple_of_query, (-1.0, 1.0))
        pair = {"run": names[second], "against": names[first], "mrr": float(gains.mean())}
        differences.append(pair | {"interval": [low, high], "within_noise": low <= 0 <= high})
    return {"runs": results, "settings": _differing_settings(runs), "differences": differences}


def _in_run(triples: np.ndarray, first: LoadedRun, run: LoadedRun, name: str) -> np.ndarray:
    if ((ids := Alignment.between(first.graph, run.graph).translate(triples)) < 0).any():
        raise InputError(f"{name} lacks some of the names in the given triples. Give triples that all runs know.")
    return ids


def _on_the_same_queries(names: list[str], runs: list[LoadedRun], options: EvalOptions) -> list[Evaluation]:
    """Every run gets the first one's triples, in order, less those that any has learned. So their ranks pair up."""
    triples, translated = chosen_triples(runs[0], options), []
    for name, run in zip(names, runs, strict=True):
        if options.triples is None:
            ids = Alignment.between(runs[0].graph, run.graph).translate(triples)
            theirs = run.graph.splits[options.split]
            if not (occur_in(ids, theirs).all() and occur_in(theirs, ids).all()):
                raise InputError(
                    f"{names[0]} and {name} have different {options.split} triples. Give the triples to rank with "
                    "--triples, or train both on one split, with the same files or the same data.seed."
                )
        else:
            ids = _in_run(triples, runs[0], run, name)
        translated.append(ids)
    _check_drawn_candidates(runs, options)
    grounds = common_ground([run.graph_as_learned(options.rerank) for run in runs])
    evaluations = [
        prepare(run, options, ids, ground) for run, ids, ground in zip(runs, translated, grounds, strict=True)
    ]
    _check_protocols(names, evaluations)
    if shared := [len(ground.entities) for ground in grounds if ground.entities is not None]:
        log.info("The candidates are the %s that all runs have.", counted(shared[0], "entity", "entities"))
    return evaluations


def _check_drawn_candidates(runs: list[LoadedRun], options: EvalOptions) -> None:
    by_number = options.sample_candidates or any(
        path.suffix in (".npy", ".npz") for path in options.candidate_files.values()
    )
    if by_number and not all(run.graph.entities.equals(runs[0].graph.entities) for run in runs):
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
                f"Choose one for all, as with {_UNIFYING_FLAGS[key]}."
            )


def _choices(evaluation: Evaluation) -> dict[str, Any]:
    protocol, graph = evaluation.protocol, evaluation.graph
    listed = {"relations": (graph.relations, protocol.relations), "among": (graph.entities, protocol.among)}
    by_name = {key: None if ids is None else set(names.take(ids).to_pylist()) for key, (names, ids) in listed.items()}
    return {"typed": protocol.typed, "sides": protocol.side, **by_name}


def _differing_settings(runs: list[LoadedRun]) -> dict[str, list[Any]]:
    """By key, the value in each run. An ensemble has None for those of training."""
    flats = [
        run.config.settings_tagged(Tag.KEPT_BY_ENSEMBLE) if run.manifest.members else run.config.flat() for run in runs
    ]
    for run, flat in zip(runs, flats, strict=True):
        flat |= {"model.name": run.config.model.name, "model.dim": run.model.dim}
    values = {key: [flat[key] for flat in flats if key in flat] for key in KEYS}
    return {key: [flat.get(key) for flat in flats] for key, found in values.items() if found != found[:1] * len(found)}
