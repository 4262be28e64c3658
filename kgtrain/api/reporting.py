"""`kgtrain report`: gathering what the page shows."""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.api.descriptions import describe_base_rate, describe_classification, describe_interval, describe_protocol
from kgtrain.api.model_parts import ModelParts
from kgtrain.api.trained_model import TrainedModel
from kgtrain.console import log, quietly
from kgtrain.errors import InputError
from kgtrain.evidence.explaining import rule_text
from kgtrain.files import atomic, new_output
from kgtrain.ranking.evaluation import Protocol
from kgtrain.runs.folder import REPORT, RunFolder
from kgtrain.runs.integrity import read_group

_RELATIONS, _RULES, _RULES_OF_A_RELATION = 40, 15, 3
_PREDICTIONS, _PATHS = 4, 3


def write_report(run: str, out: str | None, device: str, negatives: str | None = None) -> Path:
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("the report is drawn with matplotlib, which is not installed. Run: pip install matplotlib")
    from kgtrain.report.page import Findings, page

    folder, parts = RunFolder.read(run, lambda folder: (folder, ModelParts.read(folder, device)))
    graph, model, target = parts.graph, TrainedModel(parts), Path(out) if out else Path(run, REPORT)
    protocol = Protocol.of_run(model.config.eval, graph)
    with (new_output if out else atomic)(target) as partial:
        findings = Findings(search=_search_won_by(folder))
        if split := next((split for split in ("test", "valid") if protocol.asks(graph.splits[split]).any()), None):
            sample = model.config.eval.final_sample
            ranking = model.evaluate(split, by=["relation"], sample=sample, negatives=negatives)
            findings.ranking = ranking | {"description": f"{describe_protocol(ranking)}. {describe_interval(ranking)}"}
            findings.classification = _classification(parts, ranking)
            findings.vectors_alone = model.evaluate(split, sample=sample, rerank=False) if model.reranked else None
        if len(graph.train):
            relations = _main_relations(parts, protocol)
            findings.rules, findings.explanations = (
                _strongest_rules(parts, relations),
                _explained(model, parts, relations),
            )
        partial.write_text(
            page(folder, model.config, graph, model.entity_vectors(), findings), "utf-8", "backslashreplace"
        )
    return target


def _search_won_by(folder: RunFolder) -> dict[str, Any] | None:
    try:
        group = read_group(folder.path.resolve().parent)
    except InputError as error:
        log.warning("the report leaves the search out. %s", error)
        return None
    return group if group and "trials" in group and group["run"] == folder.path.resolve().name else None


def _classification(parts: ModelParts, ranking: dict[str, Any]) -> dict[str, Any] | None:
    """On the false triples that the report was given, or else on those that the run was calibrated with."""
    if counts := ranking.get("classification"):
        result, notes = (
            ranking,
            [f"{counts['true']:,} {ranking['protocol']['split']} triples against {counts['false']:,} false ones."],
        )
    elif calibration := parts.probabilities.optional(reranked=ranking["reranked"]):
        result, notes = (
            calibration.summary["valid"],
            ["The validation triples, out of fold.", describe_base_rate(calibration.summary)],
        )
    else:
        return None
    return {
        "reliability": result["reliability"],
        "notes": [*notes, describe_classification(result).replace("  ", ", ")],
    }


def _main_relations(parts: ModelParts, protocol: Protocol) -> list[int]:
    """Those that the run is judged by come first, and then those with the most triples."""
    graph = parts.graph
    judged = np.bincount(graph.valid[protocol.asks(graph.valid).any(0), 1], minlength=len(graph.relations))
    order = np.lexsort((-graph.relation_counts, -judged))
    return order[graph.relation_counts[order] > 0][:_RELATIONS].tolist()


def _strongest_rules(parts: ModelParts, relations: list[int]) -> list[dict[str, Any]]:
    """The first relation's best rules are always among them."""
    rows: list[tuple[bool, dict[str, Any]]] = []
    for relation in relations:
        rules = parts.evidence.explainer.rules_of(2 * relation)
        for rule in np.argsort(-rules.confidences, kind="stable")[:_RULES_OF_A_RELATION]:
            text = rule_text(parts.graph, relation, rules.steps[rule, : rules.lengths[rule]].tolist())
            counts = {"confidence": float(rules.confidences[rule]), "support": int(rules.supports[rule])}
            rows.append((relation != relations[0], {"rule": text, **counts}))
    chosen = sorted(rows, key=lambda row: (row[0], -row[1]["confidence"]))[:_RULES]
    return sorted((row for _, row in chosen), key=lambda row: -row["confidence"])


def _explained(model: TrainedModel, parts: ModelParts, relations: list[int]) -> list[dict[str, Any]]:
    """For each of a few relations, the best new triple of some heads, if it has a path."""
    graph, found = parts.graph, []
    for relation in relations[: 3 * _PREDICTIONS]:
        heads = np.random.default_rng(0).permutation(np.unique(graph.train[graph.train[:, 1] == relation, 0]))[:50]
        with quietly():
            question = graph.entities.take(heads).to_pylist(), graph.relations[relation].as_py()
            for best in model.predict(*question, top=1, per=()).to_pylist():
                explanation = model.explain(best["head"], best["relation"], best["tail"], top=_PATHS)
                found += [explanation] if explanation["paths"] else []
        if len(found) == _PREDICTIONS:
            break
    return found
