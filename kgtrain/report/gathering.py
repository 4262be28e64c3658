"""`kgtrain report`: gathering what the page shows."""

import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.calibration.fitting import describe_meaning
from kgtrain.console import log, quietly
from kgtrain.errors import InputError
from kgtrain.evidence.explaining import rule_text
from kgtrain.files import atomic, new_output
from kgtrain.inference.evaluating import evaluate
from kgtrain.inference.explaining import explanation
from kgtrain.inference.loaded_run import LoadedRun, computing_on
from kgtrain.inference.options import EvalOptions
from kgtrain.inference.predicting import Question
from kgtrain.models.tables import ENTITY
from kgtrain.ranking.evaluation import Protocol
from kgtrain.report.text import (
    describe_classification,
    describe_interval,
    describe_learned,
    describe_lists,
    describe_protocol,
)
from kgtrain.runs.folder import REPORT, RunFolder
from kgtrain.runs.integrity import read_group

_RELATIONS, _RULES, _RULES_OF_A_RELATION = 40, 15, 3
_PREDICTIONS, _PATHS = 4, 3


def write_report(path: str, out: str | None, device: str, negatives: str | None = None, at: Sequence[int] = ()) -> Path:
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("the report is drawn with matplotlib, which is not installed. Run: pip install matplotlib")
    from kgtrain.report.page import Findings, page

    folder, run = RunFolder.read(path, lambda folder: (folder, LoadedRun.read(folder, device)))
    graph, target = run.graph, Path(out) if out else Path(path, REPORT)
    protocol, judged = Protocol.of_run(run.config.eval, graph), run.graph_as_learned()
    with (new_output if out else atomic)(target) as partial:
        findings = Findings(search=_search_won_by(folder))
        if split := next((split for split in ("test", "valid") if protocol.can_rank(judged, split)), None):
            options = EvalOptions(split, sample=run.config.eval.final_sample, at=at)
            ranking = evaluate(run, replace(options, by=["relation"], negatives=negatives))
            notes = [note[0].upper() + note[1:] for note in (*describe_lists(ranking), *describe_learned(ranking))]
            description = ". ".join([describe_protocol(ranking), describe_interval(ranking), *notes])
            findings.ranking = ranking | {"description": description}
            findings.classification = _classification(run, ranking)
            findings.vectors_alone = evaluate(run, replace(options, rerank=False)) if ranking["reranked"] else None
        if len(graph.train):
            relations = _main_relations(run, protocol)
            findings.rules, findings.explanations = _strongest_rules(run, relations), _explained(run, relations)
        vectors = run.tables[ENTITY].numpy()
        partial.write_text(page(folder, run.config, graph, vectors, findings), "utf-8", "backslashreplace")
    return target


def _search_won_by(folder: RunFolder) -> dict[str, Any] | None:
    try:
        group = read_group(folder.path.resolve().parent)
    except InputError as error:
        log.warning("the report leaves the search out. %s", error)
        return None
    return group if group and "trials" in group and group["run"] == folder.path.resolve().name else None


def _classification(run: LoadedRun, ranking: dict[str, Any]) -> dict[str, Any] | None:
    """On the false triples that the report was given, or else on those that the run was calibrated with."""
    if counts := ranking.get("classification"):
        result = ranking
        notes = [f"{counts['true']:,} {ranking['protocol']['split']} triples against {counts['false']:,} false ones."]
    elif calibration := run.calibration_if_any(run.ranker()):
        result = calibration.summary["valid"]
        notes = ["The validation triples, out of fold.", describe_meaning(calibration.summary)]
    else:
        return None
    return {
        "reliability": result["reliability"],
        "notes": [*notes, describe_classification(result).replace("  ", ", ")],
    }


def _main_relations(run: LoadedRun, protocol: Protocol) -> list[int]:
    """Those that the run is judged by come first, and then those with the most triples."""
    graph = run.graph
    judged = np.bincount(graph.valid[protocol.asks(graph.valid).any(0), 1], minlength=len(graph.relations))
    order = np.lexsort((-graph.relation_counts, -judged))
    return order[graph.relation_counts[order] > 0][:_RELATIONS].tolist()


def _strongest_rules(run: LoadedRun, relations: list[int]) -> list[dict[str, Any]]:
    """The first relation's best rules are always among them."""
    rows: list[tuple[bool, dict[str, Any]]] = []
    for relation in relations:
        rules = run.explainer.rules_of(2 * relation)
        for rule in np.argsort(-rules.confidences, kind="stable")[:_RULES_OF_A_RELATION]:
            text = rule_text(run.graph, relation, rules.steps[rule, : rules.lengths[rule]].tolist())
            counts = {"confidence": float(rules.confidences[rule]), "support": int(rules.supports[rule])}
            rows.append((relation != relations[0], {"rule": text, **counts}))
    chosen = sorted(rows, key=lambda row: (row[0], -row[1]["confidence"]))[:_RULES]
    return sorted((row for _, row in chosen), key=lambda row: -row["confidence"])


def _explained(run: LoadedRun, relations: list[int]) -> list[dict[str, Any]]:
    """For each of a few relations, the best new triple of some heads, if it has a path."""
    graph, found = run.graph, []
    for relation in relations[: 3 * _PREDICTIONS]:
        heads = np.random.default_rng(0).permutation(np.unique(graph.train[graph.train[:, 1] == relation, 0]))[:50]
        slots = {"head": graph.entities.take(heads).to_pylist(), "relation": graph.relations[relation].as_py()}
        question = Question(slots | {"tail": None}, per=(), top=1)
        with quietly(), computing_on(run.device):
            search = question.search(run, ranker := run.ranker())
            for hits in ranker.top(search):
                for triple in search.queries(hits.queries).triples(hits.candidates):
                    if (explained := explanation(run, ranker, triple, _PATHS, "tail"))["paths"]:
                        found.append(explained)
        if len(found) == _PREDICTIONS:
            break
    return found
