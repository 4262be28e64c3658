"""`kgtrain eval`: ranking held-out triples with a loaded run."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kgtrain.config.schema import Config
from kgtrain.console import log
from kgtrain.data.lookup import NameLookup
from kgtrain.data.writing import write_tables
from kgtrain.errors import InputError, check_choice
from kgtrain.files import PathLike, new_output
from kgtrain.inference.classifying import classified, read_false_triples
from kgtrain.inference.loaded_run import LoadedRun, computing_on
from kgtrain.inference.options import EvalOptions
from kgtrain.inference.refolding import refolded
from kgtrain.kg.common_ground import CommonGround
from kgtrain.kg.graph import ROLES
from kgtrain.kg.labels import Labels
from kgtrain.ranking.evaluation import Evaluation, Protocol, warn_if_no_better
from kgtrain.ranking.given import GivenCandidates, own_lists
from kgtrain.ranking.lists import ListValues, TopLists, checked_lengths, lengths_of
from kgtrain.ranking.ranker import Ranker


class Measurement(NamedTuple):
    result: dict[str, Any]  # what `kgtrain eval --json` prints
    ranks: np.ndarray  # of each query
    of_lists: ListValues


def evaluate(run: LoadedRun, options: EvalOptions, ranks_file: PathLike | None = None) -> dict[str, Any]:
    options, ground = with_list_lengths(options, [run]), CommonGround(run.graph_as_learned(options.rerank), None)
    evaluation = prepare(run, options, chosen_triples(run, options), ground)
    return measure(run, options, evaluation, chosen_negatives(run, options), ranks_file).result


def with_list_lengths(options: EvalOptions, runs: Sequence[LoadedRun]) -> EvalOptions:
    """`at` gets the lengths that the runs' own metrics have, wherever there are lists to measure."""
    if not (options.candidate_files or options.sample_candidates):
        followed = [length for run in runs for length in lengths_of(run.config.eval.metric)]
        return replace(options, at=[*checked_lengths(options.at), *followed])
    if options.at:
        raise InputError(
            "--at measures the lists that predict gives, so it cannot go with given or sampled candidates. "
            "--among narrows the candidates, and --sample the queries."
        )
    return options


def chosen_triples(run: LoadedRun, options: EvalOptions) -> np.ndarray:
    check_choice("the split", options.split, run.graph.splits)
    if options.triples is None:
        return run.graph.splits[options.split]
    return run.lookup(options.skip_unknown).triples(options.triples, (options.reading or Config()).data).ids


def chosen_negatives(run: LoadedRun, options: EvalOptions) -> np.ndarray | None:
    if options.negatives is None:
        return None
    return read_false_triples(run.lookup(options.skip_unknown), options.negatives, options.reading)


def prepare(run: LoadedRun, options: EvalOptions, triples: np.ndarray, ground: CommonGround) -> Evaluation:
    lookup, split = run.lookup(options.skip_unknown), options.split if options.triples is None else "given"
    if not options.candidate_files:
        protocol = replace(_protocol(run, options, lookup), pool=ground.entities)
        wants_all = options.everything or options.at or options.fold_in or options.raw or options.typed is not None
        if not wants_all and (lists := own_lists(run.graph, split, triples, protocol)):
            return GivenCandidates(ground.graph, triples, split, protocol, lists)
        return Evaluation(ground.graph, triples, split, protocol)
    narrowing = options.sample, options.sample_candidates, options.typed, options.relation, options.side
    if any(narrowing) or options.fold_in or options.among is not None:
        raise InputError(
            "given candidates cannot go with --sample, --sample-candidates, --typed, --relation, --side, "
            "--fold-in or --among."
        )
    lists = {side: lookup.candidates(file, side) for side, file in options.candidate_files.items()}
    return GivenCandidates(ground.graph, triples, split, Protocol(ties=options.ties), lists)


def _protocol(run: LoadedRun, options: EvalOptions, lookup: NameLookup) -> Protocol:
    settings = run.config.eval
    default = Protocol(typed=settings.typed) if options.everything else Protocol.of_run(settings, run.graph)
    protocol = Protocol(
        filtered=not options.raw,
        ties=options.ties,
        typed=default.typed if options.typed is None else options.typed,
        sample=options.sample,
        sample_candidates=options.sample_candidates,
        relations=lookup.distinct_ids("relation", options.relation) if options.relation else default.relations,
        side=options.side or default.side,
        among=default.among if options.among is None else lookup.listed(options.among),
        asks_later_names=options.everything,
    )
    lookup.check()
    return protocol


def measure(
    run: LoadedRun,
    options: EvalOptions,
    evaluation: Evaluation,
    negatives: np.ndarray | None,
    ranks_file: PathLike | None = None,
    *,
    looks_for_twins: bool = True,
) -> Measurement:
    ranker, metric = _fair_ranker(run.ranker(options.rerank), evaluation), run.config.eval.metric
    lists = TopLists(evaluation, ranker.answerable(run.trained), options.at, metric) if options.at else None
    with computing_on(run.device), new_output(Path(ranks_file)) if ranks_file else nullcontext() as partial:
        of_classes = {} if negatives is None else classified(run, ranker, evaluation, negatives)
        started = time.perf_counter()
        counts, of_lists = evaluation.count_ahead(ranker), lists.values(ranker) if lists else {}
        how = {"reranked": ranker.reranked, "seconds": time.perf_counter() - started}
        result, ranks = evaluation.report(counts, options.by, baselines=options.baseline), evaluation.ranks_from(counts)
        result = lists.added_to(result, of_lists) if lists else result
        if options.fold_in:
            result["fold_in"] = refolded(run, evaluation)
        if partial:
            _write_ranks(partial, evaluation, ranks)
    warn_if_no_better(result)
    twins = {"without_twins": evaluation.without_twins(ranks)} if looks_for_twins else {}
    return Measurement(result | twins | how | of_classes, ranks, of_lists)


def _fair_ranker(ranker: Ranker, evaluation: Evaluation) -> Ranker:
    """Out of fold for validation triples."""
    if evaluation.is_validation and len(ranker.fitted_triples):
        log.info("Each validation triple is ranked by a part of the re-ranker that was not fitted on it.")
        return ranker.out_of_fold()
    if evaluation.split == "train" and ranker.reranked:
        log.warning("the re-ranker puts training triples first. --no-rerank shows how well the vectors fit them.")
    return ranker


def _write_ranks(path: Path, evaluation: Evaluation, ranks: np.ndarray) -> None:
    graph, triples = evaluation.graph, evaluation.queries.triples(evaluation.answers)
    sides = np.where(evaluation.queries.head_side, "head", "tail")
    table = pa.table([*graph.names_of(triples), sides, ranks], [*ROLES, "side", "rank"])
    with path.open("wb") as stream:
        write_tables(stream, [Labels(graph).of_triples(table, triples)])
