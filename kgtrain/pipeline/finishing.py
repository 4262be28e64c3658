"""The one way in which a run ends, whether it was trained, re-ranked or joined from others."""

import time
from typing import Any

from kgtrain.config.schema import Config, EvalConfig
from kgtrain.inference.loaded_run import LoadedRun, computing_on
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.ranking.evaluation import Evaluation, Protocol, warn_if_no_better
from kgtrain.ranking.ranker import CountsAhead
from kgtrain.runs.folder import RunFolder


def finish(
    folder: RunFolder, ranker: CountsAhead | None, results: dict[str, Any], settings: EvalConfig, graph: KnowledgeGraph
) -> dict[str, Any]:
    """Add the ranker's metrics on the held-out triples to the results, and store those. The command prints the same.

    Without a ranker, the results keep the metrics that they have. Nobody else may be writing to the folder.
    """
    if ranker and settings.final:
        protocol = Protocol.of_run(settings, graph, settings.final_sample)
        for split, fair in (("valid", ranker.out_of_fold()), ("test", ranker)):
            if protocol.asks(graph.splits[split]).any():
                metrics = ranked(fair, Evaluation(graph, graph.splits[split], split, protocol), baselines=True)
                warn_if_no_better(metrics)
                folder.log("final", **metrics)
                results = results | {split: metrics}
    folder.save_results(results)
    return results


def ranked(ranker: CountsAhead, evaluation: Evaluation, *, baselines: bool = False) -> dict[str, Any]:
    started = time.perf_counter()
    counts = ranker.count_ahead(evaluation.task)
    how = {"reranked": ranker.reranked, "seconds": time.perf_counter() - started}
    return evaluation.report(counts, baselines=baselines) | how


def with_final_ranking(results: dict[str, Any], device: str | int) -> dict[str, Any]:
    """`finish` for a run whose model is saved but was not ranked yet."""
    run = LoadedRun.read(folder := RunFolder.open(results["run"]), device)
    with computing_on(run.device):
        return finish(folder, run.vectors, results, run.config.eval, run.graph)


def first_device(config: Config) -> str | int:
    """Where a run that was trained with these settings is ranked."""
    devices = config.parallel.devices
    return devices if isinstance(devices, str) else devices[0]
