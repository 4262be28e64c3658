"""The one way in which a run ends, whether it was trained, re-ranked or joined from others."""

import time
from typing import Any

from kgtrain.config.schema import Config, EvalConfig
from kgtrain.console import log, quietly
from kgtrain.errors import InputError
from kgtrain.inference.comparing import comparison
from kgtrain.inference.loaded_run import LoadedRun, computing_on
from kgtrain.inference.options import EvalOptions
from kgtrain.inference.refolding import refolded
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.ranking.evaluation import Evaluation, Protocol, warn_if_no_better
from kgtrain.ranking.given import evaluation_of
from kgtrain.ranking.lists import TopLists
from kgtrain.ranking.ranker import CountsAhead
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.trained_rows import trained_rows


def finish(
    folder: RunFolder, ranker: CountsAhead | None, results: dict[str, Any], settings: EvalConfig, graph: KnowledgeGraph
) -> dict[str, Any]:
    """Add the ranker's metrics on the held-out triples to the results, and store those. The command prints the same.

    Without a ranker, the results keep the metrics that they have. Nobody else may be writing to the folder.
    """
    if ranker and settings.final:
        protocol = Protocol.of_run(settings, graph, settings.final_sample)
        trained = ranker.answerable(trained_rows(folder.manifest, folder.config(), graph))
        for split, fair in (("valid", ranker.out_of_fold()), ("test", ranker)):
            if protocol.can_rank(graph, split):
                evaluation = evaluation_of(graph, split, protocol, settings.metric)
                metrics = ranked(
                    fair, evaluation, TopLists.for_metric(evaluation, trained, settings.metric), is_final=True
                )
                warn_if_no_better(metrics)
                folder.log("final", **metrics)
                results = results | {split: metrics}
    folder.save_results(results)
    return results


def ranked(
    ranker: CountsAhead, evaluation: Evaluation, lists: TopLists | None, *, is_final: bool = False
) -> dict[str, Any]:
    started = time.perf_counter()
    counts, of_lists = evaluation.count_ahead(ranker), lists.values(ranker) if lists else {}
    how = {"reranked": ranker.reranked, "seconds": time.perf_counter() - started}
    twins = {"without_twins": evaluation.without_twins(evaluation.ranks_from(counts))} if is_final else {}
    result = evaluation.report(counts, baselines=is_final)
    return (lists.added_to(result, of_lists) if lists else result) | twins | how


def with_final_ranking(results: dict[str, Any], device: str | int) -> dict[str, Any]:
    """`finish` for a run whose model is saved but was not ranked yet."""
    run = LoadedRun.read(folder := RunFolder.open(results["run"]), device)
    with computing_on(run.device):
        return finish(folder, run.vectors, results, run.config.eval, run.graph)


def with_comparison(folder: RunFolder, results: dict[str, Any], config: Config) -> dict[str, Any]:
    """For an update: its vectors beside the old run's, on as many held-out triples as a validation ranks."""
    split = next((split for split in ("test", "valid") if results[split]), None)
    if not (config.init.graph and config.init.run and split):
        return results
    options = EvalOptions(split, sample=config.eval.sample, baseline=False, rerank=False)
    try:
        with quietly():
            runs = [LoadedRun.open(run, first_device(config)) for run in (config.init.run, folder.path)]
            compared = comparison([run.name for run in runs], runs, options, looks_for_twins=False)
    except InputError as error:  # The old run may be gone by now, or be judged by another question.
        log.info("The update is not compared with the old run: %s", error)
        return results
    (old, new), difference = compared["runs"], compared["differences"][0]
    figures = {"split": split, "queries": new["queries"], "old_mrr": old["mrr"], "new_mrr": new["mrr"]}
    results = results | {
        "comparison": figures | {key: difference[key] for key in difference if key not in ("run", "against")}
    }
    folder.save_results(results)
    return results


def with_fold_in_trust(folder: RunFolder, results: dict[str, Any], config: Config) -> dict[str, Any]:
    """For an update that only folded entities in: how well that does, by the number of triples that it is given."""
    run = LoadedRun.read(folder, first_device(config))
    protocol = Protocol.of_run(config.eval, run.graph)
    if not (split := next((split for split in ("valid", "test") if protocol.can_rank(run.graph, split)), None)):
        log.info("The run has no held-out triples, so how far to trust its new rows is not measured.")
        return results
    with computing_on(run.device):
        results = results | {"fold_in": refolded(run, Evaluation(run.graph, run.graph.splits[split], split, protocol))}
    folder.save_results(results)
    return results


def first_device(config: Config) -> str | int:
    """Where a run that was trained with these settings is ranked."""
    devices = config.parallel.devices
    return devices if isinstance(devices, str) else devices[0]
