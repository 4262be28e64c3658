"""Fitting a re-ranker to a run, and storing it there."""

import time
from contextlib import suppress
from typing import Any

import numpy as np

from kgtrain.config.schema import Config, RerankConfig
from kgtrain.console import log
from kgtrain.errors import InputError, RunError
from kgtrain.evidence.fitting import Clock, mine_rules, with_combiner, with_network
from kgtrain.evidence.limits import MiningLimits
from kgtrain.evidence.reranker import FittedReranker
from kgtrain.files import PathLike
from kgtrain.inference.loaded_run import LoadedRun, computing_on
from kgtrain.kg.alignment import Alignment
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.kg.learned import Learned, hashed
from kgtrain.pipeline.finishing import finish, first_device
from kgtrain.ranking.evaluation import Protocol
from kgtrain.runs.attachments import RERANKER, attaching
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.integrity import DamagedRunError

NO_VALIDATION = (
    "a re-ranker is fitted on validation triples, and this run has none that it has not learned. Train and re-rank a "
    "run of this graph that has some. Then take its combiner, with: kgtrain rerank THIS_RUN --combiner-from THAT_RUN"
)
FEATURES_UNUSED = f"the features are stored, but not used yet: {NO_VALIDATION}"


def add_reranker(
    folder: RunFolder,
    run: LoadedRun,
    config: Config,
    combiner_from: PathLike | None,
    started: float,
    *,
    carries_over: bool = False,
) -> tuple[FittedReranker, dict[str, Any]]:
    """Gives it, and what `kgtrain rerank --json` prints. The caller holds the folder's lock.

    With `carries_over`, the combiner that the folder has is kept, unless other settings are given.
    """
    changes, stored = _changes(config), RERANKER.read_even_if_stale(folder)
    earlier = FittedReranker.from_arrays(stored.arrays) if stored.arrays else None
    given = (_given_settings(earlier, run) if earlier else {}) | changes
    settings = run.config.updated(given).rerank
    clock = Clock(started, settings.time_limit_seconds)
    with computing_on(run.device):
        # Features that are new to the run can only be learned in a new fit.
        if earlier and not run.config.init.is_transfer and has_other_features(earlier, run.graph):
            carries_over = False
        if combiner_from is None and earlier and not changes and (carries_over or not len(run.graph.valid)):
            # Where nothing was trained, the rules and the rows are still those that the combiner was fitted to.
            fitted = earlier if run.config.train.epochs == 0 else _with_new_rules(earlier, run, clock)
            fitted = with_network(fitted, fitted.network, run.graph) if fitted.network else fitted
            if run.graph.pending is not None:  # Its gain was measured on an earlier window.
                fitted = fitted._replace(summary=fitted.summary | {"valid": None})
        elif combiner_from is None:
            fitted = _fitted(run, settings, clock)
            fitted = fitted._replace(summary=fitted.summary | {"given": given})
        elif others := sorted(set(changes) - {"rerank.time_limit_seconds"}):
            raise InputError(f"{others[0]} cannot go with --combiner-from, whose combiner needs its own settings.")
        else:
            fitted = _borrowed(run, LoadedRun.open(combiner_from, "cpu"), clock)
    if clock.limit and not fitted.combiner and run.sound_reranker and run.sound_reranker.combiner:
        raise RunError(
            "within the time limit, no re-ranker beat the vectors. The run keeps the one that it has. "
            "Allow more time to replace it."
        )
    fitted = fitted._replace(summary=fitted.summary | {"across_queries": True})
    RERANKER.save(folder, run.fingerprint, fitted.as_arrays())
    if run.graph.features and not fitted.network:
        if "features" not in fitted.summary:
            cause = "are new to the combiner that is carried over"
        elif "gain" in fitted.summary["features"]:
            cause = "do not help on held-out validation triples"
        else:
            cause = "belong to no entity of a training triple"
        log.warning("the features %s, so they are left out.", cause)
    if not fitted.combiner:
        log.warning(
            "the re-ranker does not beat the vectors on held-out validation triples by more than luck would, "
            "so their order is kept."
        )
    elif not len(run.graph.valid):
        log.info("Without validation triples, the gain on this run is not measured.")
    return fitted, {"run": run.name, **fitted.as_json(), "seconds": time.monotonic() - started}


def with_reranker(results: dict[str, Any], config: Config) -> dict[str, Any]:
    """Finish a trained run again, re-ranked. It keeps a re-ranker that it has, unless `config` asks for another."""
    started = time.monotonic()
    with attaching(results["run"]) as folder:
        run = LoadedRun.read(folder, first_device(folder.config()))
        if (fitted := run.sound_reranker) and _changes(config).items() <= _given_settings(fitted, run).items():
            summary = fitted.as_json()
        else:
            carries_over = run.config.init.is_transfer or run.config.train.epochs == 0
            fitted, summary = add_reranker(folder, run, config, None, started, carries_over=carries_over)
        with computing_on(run.device):
            graph = run.graph_as_learned_by(fitted)
            ranker = run.ranker_with(fitted) if fitted.combiner else None
            return finish(folder, ranker, _with_summary(results, summary), run.config.eval, graph)


def note_in_results(folder: RunFolder, run: LoadedRun, summary: dict[str, Any]) -> None:
    """After `kgtrain rerank`, which ranks no test triple. A run that has no sound results gets none."""
    if folder.manifest.status == "finished":
        with suppress(DamagedRunError):
            finish(folder, None, _with_summary(folder.results(), summary), run.config.eval, run.graph)


def _with_summary(results: dict[str, Any], summary: dict[str, Any]) -> dict[str, Any]:
    """The vectors' metrics take the place of any earlier re-ranker's."""
    held_out = {split: results[split] for split in ("valid", "test") if results[split]}
    of_vectors = results["rerank"]["vectors"] if "rerank" in results else held_out
    return results | of_vectors | {"rerank": summary | {"vectors": of_vectors}}


def _changes(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.flat(given_only=True).items() if key.startswith("rerank.")}


def _given_settings(fitted: FittedReranker, run: LoadedRun) -> dict[str, Any]:
    """An older or a borrowed re-ranker does not list them. They are then those of its limits that are not automatic."""
    if "given" in fitted.summary:
        return fitted.summary["given"]
    limits, tried = fitted.limits, fitted.summary.get("tried", ())
    given = {"effort": limits.effort, "shortest": limits.shortest}
    if limits.longest != MiningLimits.of(RerankConfig.model_validate(given), run.graph).longest:
        given["longest"] = limits.longest
    automatic = MiningLimits.of(RerankConfig.model_validate(given), run.graph)
    given |= {key: value for key, value in limits._asdict().items() if value != getattr(automatic, key)}
    given |= {"hidden": tried[0]["hidden"]} if len(tried) == 1 else {}
    return {f"rerank.{key}": value for key, value in given.items()}


def _with_new_rules(borrowed: FittedReranker, run: LoadedRun, clock: Clock) -> FittedReranker:
    """The combiner stays. In a transfer, the old graph's rules go on learning on the new one, beside its own."""
    earlier = borrowed.rules if run.config.init.is_transfer else {}
    limits = borrowed.limits._replace(rules=2 * borrowed.limits.rules) if earlier else borrowed.limits
    mined = mine_rules(run.graph, run.adjacency, limits, borrowed.ties, clock, earlier)
    return borrowed._replace(limits=limits, rules=mined.rules, summary=borrowed.summary | mined.summary)


def as_borrowed(fitted: FittedReranker, graph: KnowledgeGraph) -> FittedReranker:
    """For another run than that of this graph. Its gain was measured there, and it has learned those triples."""
    fitted_on = hashed(graph, graph.valid) if fitted.fitted_on is None else fitted.fitted_on
    return fitted._replace(summary=fitted.summary | {"valid": None}, fitted_on=fitted_on)


def _fitted(run: LoadedRun, settings: RerankConfig, clock: Clock) -> FittedReranker:
    graph, adjacency = run.graph, run.adjacency
    if not len(Learned(graph).held_out("valid")):
        raise InputError(NO_VALIDATION)
    protocol = Protocol.of_run(run.config.eval, graph)
    if not protocol.can_rank(graph, "valid"):
        protocol = Protocol(typed=protocol.typed)
    mined = mine_rules(graph, adjacency, MiningLimits.of(settings, graph), graph.split_ties, clock)
    return with_combiner(mined, graph, run.candidate_finder, run.vectors.scorer, protocol, settings.hidden, clock)


def _borrowed(run: LoadedRun, source: LoadedRun, clock: Clock) -> FittedReranker:
    """The rules are this run's own, and are mined as the source's were."""
    graph, theirs, adjacency = run.graph, source.graph, run.adjacency
    if (original := source.fitted_reranker) is None:
        raise InputError("the run after --combiner-from has no re-ranker that fits its model. Re-rank that run first.")
    alignment = Alignment.between(graph, theirs)
    if min(np.mean(alignment.entities >= 0), np.mean(alignment.relations >= 0)) < 0.5:
        raise InputError("the run after --combiner-from is of another graph: it lacks most of this run's names.")
    if source.config.model.name != run.config.model.name:
        raise InputError(
            f"the combiner was fitted to the scores of {source.config.model.name}, and this run's model is "
            f"{run.config.model.name}. Take it from a run of the same model."
        )
    check_features(original, graph)
    steps = alignment.directed_relations[: 2 * np.flatnonzero(graph.relation_counts)[-1] + 2]
    mined = mine_rules(graph, adjacency, original.limits, original.ties, clock)
    kept = {key: original.summary[key] for key in ("hidden", "features") if key in original.summary}
    fitted = mined._replace(
        combiner=original.combiner and original.combiner.with_steps(steps),
        summary=mined.summary | kept | {"valid": None},
        fitted_on=as_borrowed(original, theirs).fitted_on,
    )
    return with_network(fitted, original.network.with_steps(steps), graph) if original.network else fitted


def has_other_features(fitted: FittedReranker, graph: KnowledgeGraph) -> bool:
    """Whether the graph's kinds of features differ from those that the re-ranker was tried with."""
    return fitted.summary.get("features", {}).get("sets", []) != [each.kind for each in graph.features]


def check_features(fitted: FittedReranker, graph: KnowledgeGraph) -> None:
    """For a combiner that another graph is to use."""
    if fitted.network and has_other_features(fitted, graph):
        needed = [
            "data.text, with the same encoder" if each["encoder"] else f"features of {each['width']:,} values"
            for each in fitted.summary["features"]["sets"]
        ]
        raise InputError(
            f"the other run's combiner uses features, so this run needs the same: {', and then '.join(needed)}."
        )
