"""Mining rules from the training triples."""

import math
import time
from collections.abc import Mapping
from functools import cached_property

import numpy as np
from numpy import ndarray

from kgtrain.console import progress
from kgtrain.evidence.adjacency import Adjacency
from kgtrain.evidence.discovery import LEAST_SUPPORT, promising_rules, reversed_rules
from kgtrain.evidence.limits import MiningLimits
from kgtrain.evidence.rules import Rules
from kgtrain.evidence.threads import PerThread, on_all_cores
from kgtrain.evidence.walking import Tree, Walk
from kgtrain.evidence.weighing import Learner, Reached, count_and_learn
from kgtrain.kg.graph import HEAD, RELATION, TAIL, KnowledgeGraph

_EPOCHS = 3
_LEAST_CONFIDENCE = 0.001
_ANCHORS_AT_ONCE = 16
# Rules that only explain a prediction need no weights, and so get smaller budgets than those that re-rank.
_WORK_TO_SHOW_ALL, _WORK_TO_SHOW_A_FEW, _PAIRS_TO_SHOW = 2e7, 2e5, 500


class Miner:
    """Each relation has a random generator of its own, so its rules do not depend on the others or on the cores."""

    def __init__(self, graph: KnowledgeGraph, adjacency: Adjacency, limits: MiningLimits) -> None:
        self._graph, self._adjacency, self._limits = graph, adjacency, limits
        self._pairs, self._work = limits.budgets(graph)
        self._anchors: dict[int, ndarray] = {}
        self._deadline = math.inf
        entities = adjacency.entities
        self._memory = PerThread(
            lambda: (Walk.room_for(entities, limits.longest, limits.fan_out, limits.rules), Reached.room_for(entities))
        )

    def mine_all(self, deadline: float, earlier: Mapping[int, Rules]) -> dict[int, Rules]:
        """The rules by step. When the time is up, the rarest relations are left with fewer tries or with no rules.

        `earlier` are another graph's rules. They are kept, and their counts and weights go on from where they were.
        """
        counts, found, self._deadline = self._graph.relation_counts, dict(earlier), deadline
        relations = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()
        with progress("finding rules", len(relations), " relations") as bar:
            promising: dict[int, ndarray] = {}
            for relation, rules in zip(relations, on_all_cores(self._promising, relations), strict=True):
                promising |= {2 * relation: rules, 2 * relation + 1: reversed_rules(rules)}
                bar.update()

        def weighed(step: int) -> Rules:
            rules, before = promising[step], earlier.get(step)
            if before:
                is_new = np.array([steps.tobytes() not in before.numbers for steps in rules], bool)
                rules = np.concatenate([before.steps, rules[is_new]])[: self._limits.rules]
            return _useful_rules(self._weigh(step, rules, self._work[step // 2], _EPOCHS, before))

        with progress("weighing rules", len(promising), " steps") as bar:
            for step, useful in zip(promising, on_all_cores(weighed, list(promising)), strict=True):
                found[step] = useful
                bar.update()
        return found

    def mine_to_show(self, step: int) -> Rules:
        """The rules of one step, mined quickly and without weights, for an explanation."""
        rules = self._promising(step // 2, _PAIRS_TO_SHOW)
        return _useful_rules(
            self._weigh(step, reversed_rules(rules) if step % 2 else rules, _WORK_TO_SHOW_ALL, epochs=0)
        )

    def measure(self, step: int, rules: ndarray) -> Rules:
        """The counts of a few (rules, longest) steps."""
        return self._weigh(step, rules, _WORK_TO_SHOW_A_FEW, epochs=0)

    @cached_property
    def _by_relation(self) -> list[ndarray]:
        order = np.argsort(self._graph.train[:, RELATION], kind="stable")
        return np.split(order, self._graph.relation_counts.cumsum()[:-1])

    def _promising(self, relation: int, pairs: int | None = None) -> ndarray:
        pairs = pairs or (self._pairs[relation] if time.monotonic() < self._deadline else 0)
        positions = np.random.default_rng(relation).permutation(self._by_relation[relation])[:pairs]
        ends = self._graph.train[positions][:, [HEAD, TAIL]]
        return promising_rules(self._adjacency, relation, np.array(ends, np.int64, order="C"), self._limits)

    def _anchors_of(self, step: int) -> ndarray:
        """The entities that have an answer, in a random order."""
        if step not in self._anchors:
            ends = self._graph.train[self._by_relation[step // 2], TAIL if step % 2 else HEAD]
            self._anchors[step] = np.random.default_rng(step).permutation(np.unique(ends)).astype(np.int64)
        return self._anchors[step]

    def _weigh(self, step: int, rules: ndarray, work: float, epochs: int, before: Rules | None = None) -> Rules:
        """Count the hits in one pass over the anchors, and learn weights in `epochs` passes, until `work` is spent.

        The first rules begin with the counts and weights of `before`.
        """
        tree, learner, anchors = Tree.of(rules), Learner.of(len(rules)), self._anchors_of(step)
        if before:
            first = slice(len(before.steps))
            learner.counts[first], learner.weights.rules[first] = before.counts, before.weights.rules
            learner.weights.priors[:] = before.weights.priors
        if not len(rules):
            return Rules(rules, learner.counts, learner.weights)
        for epoch in range(max(1, epochs)):
            for start in range(0, len(anchors), _ANCHORS_AT_ONCE):
                if work <= 0 or time.monotonic() >= self._deadline:
                    break
                some = anchors[start : start + _ANCHORS_AT_ONCE]
                work -= count_and_learn(
                    self._adjacency, tree, step, some, self._memory.get(), learner, epoch == 0, epochs > 0
                )
        return Rules(rules, learner.counts, learner.weights)


def _useful_rules(rules: Rules) -> Rules:
    return rules.take((rules.supports >= LEAST_SUPPORT) & (rules.confidences >= _LEAST_CONFIDENCE))
