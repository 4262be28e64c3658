"""`kgtrain rules`: the strongest rules, each in words and with a case from the graph."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from kgtrain.console import progress
from kgtrain.errors import check_top
from kgtrain.evidence.explaining import Path, path_as_json, rule_text, variables
from kgtrain.evidence.instances import instance_of
from kgtrain.evidence.threads import on_all_cores
from kgtrain.inference.loaded_run import LoadedRun
from kgtrain.kg.graph import HEAD, RELATION, TAIL, KnowledgeGraph

_MOST_TYPES_NAMED = 3


def strongest_rules(run: LoadedRun, relations: str | Sequence[str] | None, top: int) -> dict[str, Any]:
    """As in `predict`, each relation that is named has a list of its own. With none, all compete in one."""
    check_top(top)
    graph, lookup, explainer = run.graph, run.query_lookup(), run.explainer
    named = lookup.distinct_ids("relation", () if relations is None else relations).tolist()
    lookup.check("Correct the spelling.")
    chosen, found = named or np.flatnonzero(graph.relation_counts).tolist(), []
    with progress("finding rules", len(chosen), " relations", delay=1) as bar:
        for relation, rules in zip(chosen, on_all_cores(explainer.rules_of, [2 * n for n in chosen]), strict=True):
            found += [(relation, rules, rule) for rule in np.lexsort((rules.lengths, -rules.confidences))[:top]]
            bar.update()
    if not named:
        found = sorted(found, key=lambda each: -each[1].confidences[each[2]])[:top]
    rows, pairs = [], {}
    for relation, rules, rule in found:
        if relation not in pairs:
            pairs[relation] = graph.train[graph.train[:, RELATION] == relation][:, [HEAD, TAIL]]
        steps = rules.steps[rule, : rules.lengths[rule]].tolist()
        counts = rules.confidences[rule].item(), rules.supports[rule].item(), rules.tries[rule].item()
        rows.append(
            _described(graph, relation, Path(steps, instance_of(run.adjacency, steps, pairs[relation]), *counts))
        )
    return {"rules": rows, "of_reranker": run.sound_reranker is not None}


def _described(graph: KnowledgeGraph, relation: int, path: Path) -> dict[str, Any]:
    name, example = graph.relations[relation].as_py(), None
    if path.stops:
        ends, shown = np.array([path.stops[0], path.stops[-1]]), path_as_json(graph, relation, path)
        head, tail = graph.entities.take(ends).to_pylist()
        words = _sentence(graph, relation, path.steps, graph.labels_of(np.array(path.stops)).to_pylist())
        example = {
            "triple": [head, name, tail],
            "triples": shown["triples"],
            "words": "{}; and indeed {}".format(*words),
        }
    return {
        "relation": name,
        "rule": rule_text(graph, relation, path.steps),
        "words": "If {}, then {}.".format(
            *_sentence(graph, relation, path.steps, _typed_variables(graph, relation, path.steps))
        ),
        "confidence": path.confidence,
        "support": path.support,
        "tries": path.tries,
        "example": example,
    }


def _sentence(graph: KnowledgeGraph, relation: int, steps: list[int], stops: list[str]) -> tuple[str, str]:
    """The conditions and the conclusion. A relation's name need not be a verb, so it stands in brackets."""

    def clause(step: int, start: str, end: str) -> str:
        head, tail = (end, start) if step % 2 else (start, end)
        return f"{head} [{graph.relations[step // 2].as_py()}] {tail}"

    conditions = (clause(step, *ends) for step, ends in zip(steps, pairwise(stops), strict=True))
    return " and ".join(conditions), clause(2 * relation, stops[0], stops[-1])


def _typed_variables(graph: KnowledgeGraph, relation: int, steps: list[int]) -> list[str]:
    """Such as `city X`, with the types that both relations which meet there have in training."""
    letters = variables(len(steps))
    if graph.types is None:
        return letters
    named, sides = [], graph.relation_types
    # The rule's own relation, taken backwards, closes the path to a ring.
    for letter, (into, out) in zip(letters, pairwise([2 * relation + 1, *steps, 2 * relation + 1]), strict=True):
        kinds = np.flatnonzero(sides[1 - into % 2, into // 2] & sides[out % 2, out // 2])
        shown = "/".join(graph.types.names[kind] for kind in kinds) if len(kinds) <= _MOST_TYPES_NAMED else ""
        named.append(f"{shown} {letter}".lstrip())
    return named
