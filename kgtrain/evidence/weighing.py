"""Measuring the rules of one step on training triples.

A rule gets a count of its hits and tries, and weights in a softmax over all the entities that the rules reach. Rules
overlap, so confidences cannot be added up. The weights are learned together, and can be.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32, ndarray

from kgtrain.evidence.adjacency import Adjacency, count_by, edges_by
from kgtrain.evidence.walking import Tree, Walk, follow
from kgtrain.jit import helper, kernel

# An arrival falls into a *band* by its share of the rule's random walk. Each band has a third of the share before it.
BANDS = 8
# After its bands, a rule has a weight for any arrival, and one for the logarithm of the number of paths.
_ANY, _PATHS = BANDS, BANDS + 1
WEIGHTS = BANDS + 2
# An entity's *prior* depends on how often it answers the step already: 0, 1 or 2 times, and then by powers of two.
PRIORS = 12
_RATE, _PRIOR_RATE, _INITIAL_ACCUMULATOR = 0.1, 0.5, 0.3
_UNREACHED = 100.0  # what the entities that no rule reaches add to the softmax's denominator
_IS_ANSWER, _IS_REACHED = 1, 2


class Weights(NamedTuple):
    rules: ndarray  # (rules, WEIGHTS) float32
    priors: ndarray  # (PRIORS,) float32

    @classmethod
    def full(cls, rules: int, value: float) -> "Weights":
        return cls(np.full((rules, WEIGHTS), value, np.float32), np.full(PRIORS, value, np.float32))


class Reached(NamedTuple):
    """Buffers for the entities that one walk reaches."""

    marks: ndarray  # (entities,) all 0 between walks
    values: ndarray  # (entities,)
    priors: ndarray  # (entities,) which prior each has
    listed: ndarray  # (entities,)

    @classmethod
    def room_for(cls, entities: int) -> "Reached":
        return cls(*(np.zeros(entities, kind) for kind in (np.int8, np.float32, np.int8, np.int32)))


class Learner(NamedTuple):
    counts: ndarray  # (rules, BANDS, 2) tries and hits
    weights: Weights
    squares: Weights  # Adagrad's sums
    gradients: Weights

    @classmethod
    def of(cls, rules: int) -> "Learner":
        weights, squares, gradients = (Weights.full(rules, value) for value in (0, _INITIAL_ACCUMULATOR, 0))
        return cls(np.zeros((rules, BANDS, 2), np.int64), weights, squares, gradients)


@helper
def band(share: float32) -> int:
    number = 0
    for below in range(1, BANDS):
        number += 1 if share < float32(3.0**-below) else 0
    return number


@helper
def prior_for(times: int) -> int:
    return times if times < 3 else min(PRIORS - 1, 1 + int(math.log2(times + 1)))


@helper
def vote(weights: Weights, walk: Walk, arrival: int) -> float32:
    """What an arrival adds to its entity's score."""
    of_rule, paths = weights.rules[walk.rules[arrival]], float32(walk.paths[arrival])
    return (
        of_rule[_ANY]
        + of_rule[band(walk.shares[arrival])]
        + (of_rule[_PATHS] * np.log(paths) if paths > 1 else float32(0))
    )


@kernel
def score_reached(graph: Adjacency, step: int, walk: Walk, arrivals: int, weights: Weights, reached: Reached) -> int:
    """List the entities of a walk with their scores, and give their number. The caller clears their marks."""
    count = 0
    for arrival in range(arrivals):
        entity = walk.entities[arrival]
        if not reached.marks[entity] & _IS_REACHED:
            # An answer's own triple is left out of its count.
            prior = prior_for(count_by(graph, entity, step ^ 1) - reached.marks[entity])
            reached.priors[entity], reached.values[entity], reached.listed[count] = prior, weights.priors[prior], entity
            reached.marks[entity] |= _IS_REACHED
            count += 1
        reached.values[entity] += vote(weights, walk, arrival)
    return count


@helper
def _take_softmax_gradients(reached: Reached, count: int, weight: float) -> None:
    """Replace each score by its gradient.

    Each answer competes with the wrong entities, and not with the other answers.
    """
    wrong, pull = _UNREACHED, 0.0
    for entity in reached.listed[:count]:
        reached.values[entity] = np.exp(min(float32(60), reached.values[entity]))
        wrong += 0 if reached.marks[entity] & _IS_ANSWER else reached.values[entity]
    for entity in reached.listed[:count]:
        if reached.marks[entity] & _IS_ANSWER:
            share = weight / (wrong + reached.values[entity])
            reached.values[entity], pull = -share * wrong, pull + share
    for entity in reached.listed[:count]:
        reached.values[entity] *= 1 if reached.marks[entity] & _IS_ANSWER else pull


@helper
def _adagrad(values: ndarray, squares: ndarray, gradients: ndarray, rate: float) -> None:
    for place in range(len(values)):
        squares[place] += gradients[place] * gradients[place]
        values[place] -= float32(rate) * gradients[place] / np.sqrt(squares[place])
        gradients[place] = 0


@helper
def _learn_from(walk: Walk, arrivals: int, reached: Reached, count: int, learner: Learner) -> None:
    _, weights, squares, gradients = learner
    for entity in reached.listed[:count]:
        gradients.priors[reached.priors[entity]] += reached.values[entity]
    _adagrad(weights.priors, squares.priors, gradients.priors, _PRIOR_RATE)
    for arrival in range(arrivals):
        rule, gradient = walk.rules[arrival], reached.values[walk.entities[arrival]]
        of_rule = gradients.rules[rule]
        of_rule[_ANY] += gradient
        of_rule[band(walk.shares[arrival])] += gradient
        if walk.paths[arrival] > 1:
            of_rule[_PATHS] += gradient * np.log(float32(walk.paths[arrival]))
        if arrival + 1 == arrivals or walk.rules[arrival + 1] != rule:
            _adagrad(weights.rules[rule], squares.rules[rule], of_rule, _RATE)


@kernel
def count_and_learn(
    graph: Adjacency,
    tree: Tree,
    step: int,
    anchors: ndarray,
    memory: tuple[Walk, Reached],
    learner: Learner,
    counts: bool,
    learns: bool,
) -> int:
    """Follow the rules from each anchor, to count their hits, to learn their weights, or both. Gives the work."""
    (walk, reached), total = memory, 0
    for anchor in anchors:
        first, stop = edges_by(graph, anchor, step)
        for answer in graph.neighbours[first:stop]:
            reached.marks[answer] = _IS_ANSWER
        arrivals, work = follow(graph, tree, anchor, walk)
        total, hits = total + work + stop - first, 0
        for arrival in range(arrivals):
            is_hit = reached.marks[walk.entities[arrival]]
            hits += is_hit
            if counts:
                tries_and_hits = learner.counts[walk.rules[arrival], band(walk.shares[arrival])]
                tries_and_hits[0] += 1
                tries_and_hits[1] += is_hit
        if learns and hits:
            count = score_reached(graph, step, walk, arrivals, learner.weights, reached)
            _take_softmax_gradients(reached, count, (stop - first) ** -0.5)
            _learn_from(walk, arrivals, reached, count, learner)
            for entity in reached.listed[:count]:
                reached.marks[entity] = 0
        for answer in graph.neighbours[first:stop]:
            reached.marks[answer] = 0
    return total
