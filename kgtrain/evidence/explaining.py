"""The strongest paths behind a triple, as training triples and as text."""

from collections.abc import Iterator, Mapping
from string import ascii_uppercase
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from kgtrain.evidence.adjacency import Adjacency
from kgtrain.evidence.connections import Meeting, connect, directness
from kgtrain.evidence.discovery import reversed_rules
from kgtrain.evidence.limits import MiningLimits
from kgtrain.evidence.mining import Miner
from kgtrain.evidence.rules import Rules
from kgtrain.evidence.threads import PerThread
from kgtrain.jit import kernel
from kgtrain.kg.graph import KnowledgeGraph

_BREADTH, PATHS_OF_A_LENGTH = 50_000, 2000


class Path(NamedTuple):
    """From a triple's head to its tail."""

    steps: list[int]
    stops: list[int]  # entities, with both ends
    confidence: float
    support: int
    tries: int

    @property
    def triples(self) -> ndarray:
        """(steps, 3) as they stand in training."""
        hops = zip(self.stops, self.steps, self.stops[1:], strict=False)
        return np.array([(end, step // 2, start) if step % 2 else (start, step // 2, end) for start, step, end in hops])


class Paths(NamedTuple):
    strongest: list[Path]
    found: int
    is_whole: bool  # No path up to the longest length was passed over.


class Explainer:
    """Without the rules of a re-ranker, it mines those of a step when that is first asked for."""

    def __init__(
        self, graph: KnowledgeGraph, adjacency: Adjacency, limits: MiningLimits, rules: Mapping[int, Rules]
    ) -> None:
        self.limits, self._adjacency, self._rules = limits, adjacency, dict(rules)
        self._miner = Miner(graph, adjacency, limits)
        self._meeting = PerThread(
            lambda: Meeting.room_for(adjacency.entities, limits.longest, _BREADTH, PATHS_OF_A_LENGTH)
        )

    def rules_of(self, step: int) -> Rules:
        if step not in self._rules:
            self._rules[step] = self._miner.mine_to_show(step)
        return self._rules[step]

    def paths(self, triple: ndarray, top: int, *, head_side: bool = False) -> Paths:
        """By the confidence of their rules for one side, and then with those through hubs last."""
        head, relation, tail = triple.tolist()
        meeting, step = self._meeting.get(), 2 * relation + head_side
        count, is_whole = connect(self._adjacency, head, tail, meeting)
        _note_directness(self._adjacency, meeting, direct := np.empty(count))
        lengths = (meeting.steps[:count] >= 0).sum(1)
        is_itself = (lengths == 1) & (meeting.steps[:count, 0] == 2 * relation)
        paths = np.flatnonzero((lengths >= self.limits.shortest) & ~is_itself)
        paths = paths[np.argsort(-direct[paths], kind="stable")]
        rules = reversed_rules(meeting.steps[paths]) if head_side else meeting.steps[paths]
        measured = list(self._measured(step, rules, top))
        measured.sort(key=lambda each: (-each[1].confidences[each[2]], each[0]))
        strongest = []
        for position, counted_rules, rule in measured[:top]:
            path, counts = (
                paths[position],
                (counted_rules.confidences[rule], counted_rules.supports[rule], counted_rules.tries[rule]),
            )
            steps, stops = meeting.steps[path, : lengths[path]], meeting.stops[path, : lengths[path] + 1]
            strongest.append(Path(steps.tolist(), stops.tolist(), *(each.item() for each in counts)))
        return Paths(strongest, len(paths), is_whole)

    def _measured(self, step: int, rules: ndarray, top: int) -> Iterator[tuple[int, Rules, int]]:
        """A position in `rules`, and where its counts are. Rules too weak to be kept are measured only to fill up."""
        known, unknown = self.rules_of(step), []
        for position, steps in enumerate(rules):
            if (number := known.numbers.get(steps.tobytes())) is None:
                unknown.append(position)
            else:
                yield position, known, number
        wanted = unknown[: max(0, top - (len(rules) - len(unknown)))]
        for start in range(0, len(wanted), self.limits.rules):
            some = wanted[start : start + self.limits.rules]
            counted_rules = self._miner.measure(step, np.unique(rules[some], axis=0))
            yield from (
                (position, counted_rules, counted_rules.numbers[rules[position].tobytes()]) for position in some
            )


@kernel
def _note_directness(graph: Adjacency, meeting: Meeting, out: ndarray) -> None:
    for path in range(len(out)):
        out[path] = directness(graph, meeting, path)


def variables(length: int) -> list[str]:
    """The names of the stops in a rule of so many steps."""
    return ["X", *ascii_uppercase[: length - 1], "Y"]


def rule_text(graph: KnowledgeGraph, relation: int, steps: list[int]) -> str:
    """Such as `treats(X, Y) <= binds(X, A), causes(A, Y)`, for steps from the head X to the tail Y."""
    stops, body = variables(len(steps)), []
    for start, step, end in zip(stops, steps, stops[1:], strict=False):
        body.append(f"{graph.relations[step // 2].as_py()}({f'{end}, {start}' if step % 2 else f'{start}, {end}'})")
    return f"{graph.relations[relation].as_py()}(X, Y) <= {', '.join(body)}"


def path_text(graph: KnowledgeGraph, path: Path) -> str:
    """Such as `aspirin -[binds]-> PTGS2 <-[involves]- migraine`, by labels."""
    first, *others = graph.labels_of(np.array(path.stops)).to_pylist()
    relations = graph.relations.take([step // 2 for step in path.steps]).to_pylist()
    arrows = (f"<-[{name}]-" if step % 2 else f"-[{name}]->" for step, name in zip(path.steps, relations, strict=True))
    return " ".join([first, *(f"{arrow} {label}" for arrow, label in zip(arrows, others, strict=True))])


def path_as_json(graph: KnowledgeGraph, relation: int, path: Path) -> dict[str, Any]:
    triples = path.triples
    names = [each.to_pylist() for each in graph.names_of(triples)]
    labels = graph.labels_of(triples[:, 0]).to_pylist(), names[1], graph.labels_of(triples[:, 2]).to_pylist()
    return {
        "triples": list(map(list, zip(*names, strict=True))),
        "labels": list(map(list, zip(*labels, strict=True))),
        "text": path_text(graph, path),
        "rule": rule_text(graph, relation, path.steps),
        "confidence": path.confidence,
        "support": path.support,
        "tries": path.tries,
    }
