"""`kgtrain compare`: several runs on the same queries, and whether their differences are more than noise."""

from itertools import combinations
from typing import Any

import numpy as np

from kgtrain.config.schema import KEYS
from kgtrain.config.tags import Tag
from kgtrain.console import counted, log, printable
from kgtrain.errors import InputError, RequirementError
from kgtrain.inference.evaluating import (
    Measurement,
    chosen_negatives,
    chosen_triples,
    measure,
    prepare,
    with_list_lengths,
)
from kgtrain.inference.loaded_run import LoadedRun
from kgtrain.inference.options import EvalOptions
from kgtrain.kg.alignment import Alignment
from kgtrain.kg.common_ground import common_ground
from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.graph import KINDS
from kgtrain.ranking.evaluation import Evaluation, metric_title
from kgtrain.ranking.intervals import interval
from kgtrain.ranking.lists import interval_by_list

# The parts of a protocol that follow each run's own settings, and the flag that makes each the same for all.
_UNIFYING_FLAGS = dict.fromkeys(("candidates", "sides", "relations", "among"), "--everything") | {"typed": "--untyped"}


def comparison(
    names: list[str], runs: list[LoadedRun], options: EvalOptions, *, looks_for_twins: bool = True
) -> dict[str, Any]:
    options, (triples, triples_of) = with_list_lengths(options, runs), _shared_triples(names, runs, options)
    evaluations, negatives = _on_the_same_queries(names, runs, options, triples), chosen_negatives(runs[0], options)
    measured = []
    for name, run, evaluation in zip(names, runs, evaluations, strict=True):
        false = None if negatives is None else _in_run(negatives, runs[0], run, name)
        measured.append(measure(run, options, evaluation, false, looks_for_twins=looks_for_twins))
    differences = [
        {"run": names[second], "against": names[first]} | _difference(measured[first], measured[second], evaluations[0])
        for first, second in combinations(range(len(runs)), 2)
    ]
    return {
        "runs": [{"run": name, **each.result} for name, each in zip(names, measured, strict=True)],
        "triples_of": triples_of,
        "settings": _differing_settings(runs),
        "differences": differences,
    }


def _difference(first: Measurement, second: Measurement, evaluation: Evaluation) -> dict[str, Any]:
    gains = 1 / second.ranks - 1 / first.ranks
    low, high = interval(gains, evaluation.triple_of_query, (-1.0, 1.0))
    difference = {"mrr": float(gains.mean()), "interval": [low, high], "within_noise": low <= 0 <= high}
    worse = ["mrr"] if high < 0 else []
    for metric, values in second.of_lists.items():
        low, high = interval_by_list(gains := values - first.of_lists[metric], (-1.0, 1.0))
        difference |= {metric: float(gains.mean()), f"{metric}_interval": [low, high]}
        worse += [metric] if high < 0 else []
    return difference | {"worse": worse}


def required_not_worse(result: dict[str, Any]) -> dict[str, Any]:
    against_first = result["differences"][: len(result["runs"]) - 1]
    failures = [
        f"{pair['run']} is worse than {pair['against']} beyond noise, by {', '.join(map(metric_title, pair['worse']))}."
        for pair in against_first
        if pair["worse"]
    ]
    if failures:
        raise RequirementError(printable(" ".join(failures)), result | {"passed": False})
    return result | {"passed": True}


def _in_run(triples: np.ndarray, first: LoadedRun, run: LoadedRun, name: str) -> np.ndarray:
    if ((ids := Alignment.between(first.graph, run.graph).translate(triples)) < 0).any():
        raise InputError(f"{name} lacks some of the names in the given triples. Give triples that all runs know.")
    return ids


def _shared_triples(
    names: list[str], runs: list[LoadedRun], options: EvalOptions
) -> tuple[list[np.ndarray], dict[str, Any] | None]:
    """The same triples in the ids of each run. Where the runs' splits differ, also whose they are."""
    triples, split = chosen_triples(runs[0], options), options.split
    if options.triples is not None:
        return [_in_run(triples, runs[0], run, name) for name, run in zip(names, runs, strict=True)], None
    translated, differing = _in_each(triples, runs[0], runs), []
    for name, run, ids in zip(names, runs, translated, strict=True):
        if not (occur_in(ids, theirs := run.graph.splits[split]).all() and occur_in(theirs, ids).all()):
            differing.append(name)
    if not differing:
        return translated, None
    for name, newest in zip(names[::-1], runs[::-1], strict=True):
        translated = _in_each(triples := newest.graph.splits[split], newest, runs)
        is_known = np.all([_is_trained(ids, run) for ids, run in zip(translated, runs, strict=True)], axis=0)
        translated = [ids[is_known] for ids in translated]
        if is_known.any() and _comes_after(newest, runs, translated):
            return translated, {"run": name, "triples": len(triples), "unknown": int((~is_known).sum())}
    raise InputError(
        f"{names[0]} and {differing[0]} have different {split} triples, and neither has later ones that both can "
        "rank. Give the triples to rank with --triples, or train both on one split, with the same files or the same "
        "data.seed."
    )


def _in_each(triples: np.ndarray, source: LoadedRun, runs: list[LoadedRun]) -> list[np.ndarray]:
    return [Alignment.between(source.graph, run.graph).translate(triples) for run in runs]


def _is_trained(triples: np.ndarray, run: LoadedRun) -> np.ndarray:
    """(n,) whether the run has a trained row for each name. A random row would hand the other runs an easy win."""
    of_names = [run.trained.of_kind(kind)[ids] for kind, ids in zip(KINDS, triples.T, strict=True)]
    return (triples >= 0).all(1) & np.all(of_names, axis=0)


def _comes_after(newest: LoadedRun, runs: list[LoadedRun], held_out: list[np.ndarray]) -> bool:
    """Whether its held-out triples, given in the ids of each run, are a later window and not just another split."""
    others = [(run.graph.train, triples) for run, triples in zip(runs, held_out, strict=True) if run is not newest]
    has_grown = newest.config.init.run or all(len(train) < len(newest.graph.train) for train, _ in others)
    # Another random split has most of its held-out triples among the others' training triples.
    return bool(has_grown) and all(occur_in(triples, train).mean() < 0.5 for train, triples in others)


def _on_the_same_queries(
    names: list[str], runs: list[LoadedRun], options: EvalOptions, translated: list[np.ndarray]
) -> list[Evaluation]:
    """Every run gets the same triples, in order, less those that any has learned. So their ranks pair up."""
    _check_drawn_candidates(runs, options)
    _check_recorded_leaks(names, runs, options)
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


def _check_recorded_leaks(names: list[str], runs: list[LoadedRun], options: EvalOptions) -> None:
    """An older warm start knows how many held-out triples it has learned, but not which, so none can be left out."""
    counts = [run.manifest.leaked.get(options.split, 0) for run in runs]
    if options.triples is None and (most := max(counts)) > min(counts):
        raise InputError(
            f"{names[counts.index(most)]} started from a run that had learned {most:,} of its {options.split} triples, "
            "so its metrics are too high. Repeat that warm start, which then leaves them out."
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
    among = protocol.among  # An entity that only some runs have is no candidate, and so no difference.
    among = among if among is None or protocol.pool is None else np.intersect1d(among, protocol.pool)
    listed = {"relations": (graph.relations, protocol.relations), "among": (graph.entities, among)}
    by_name = {key: None if ids is None else set(names.take(ids).to_pylist()) for key, (names, ids) in listed.items()}
    return {"candidates": type(evaluation), "typed": protocol.typed, "sides": protocol.side, **by_name}


def _differing_settings(runs: list[LoadedRun]) -> dict[str, list[Any]]:
    """By key, the value in each run. An ensemble has None for those of training."""
    flats = [
        run.config.settings_tagged(Tag.KEPT_BY_ENSEMBLE) if run.manifest.members else run.config.flat() for run in runs
    ]
    for run, flat in zip(runs, flats, strict=True):
        flat |= {"model.name": run.config.model.name, "model.dim": run.model.dim}
    values = {key: [flat[key] for flat in flats if key in flat] for key in KEYS}
    return {key: [flat.get(key) for flat in flats] for key, found in values.items() if found != found[:1] * len(found)}
