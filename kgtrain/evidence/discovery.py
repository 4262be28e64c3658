"""Finding the rules that are worth trying for a relation, from the paths between the ends of its triples."""

from functools import partial

import numpy as np
from numpy import ndarray, uint64

from kgtrain.evidence.adjacency import Adjacency
from kgtrain.evidence.connections import Meeting, connect, directness
from kgtrain.evidence.limits import MiningLimits
from kgtrain.jit import helper, kernel

# A rule that joins the ends of only one triple may be a coincidence.
LEAST_SUPPORT = 2
_BREADTH, _PATHS_OF_A_LENGTH, _MOST_SEEN = 4000, 300, 2**17


def promising_rules(graph: Adjacency, relation: int, pairs: ndarray, limits: MiningLimits) -> ndarray:
    """(rules, longest) steps from head to tail, padded with -1. `pairs` has the (n, 2) ends of some triples."""
    meeting = Meeting.room_for(graph.entities, limits.longest, _BREADTH, _PATHS_OF_A_LENGTH)
    rules, supports, merits = _collect(graph, pairs, meeting)
    lengths = (rules >= 0).sum(1)
    is_itself = (lengths == 1) & (rules[:, 0] == 2 * relation)
    eligible = np.flatnonzero((supports >= LEAST_SUPPORT) & (lengths >= limits.shortest) & ~is_itself)
    return rules[eligible[np.argsort(-merits[eligible], kind="stable")[: limits.rules]]]


def reversed_rules(rules: ndarray) -> ndarray:
    """The same paths, walked from their other end."""
    places = (rules >= 0).sum(1, keepdims=True) - 1 - np.arange(rules.shape[1])
    return np.where(places >= 0, np.take_along_axis(rules, places.clip(0), 1) ^ 1, -1).astype(rules.dtype)


@helper
def _hash(steps: ndarray) -> uint64:
    key = uint64(1)
    for step in steps:
        key = (key + uint64(step + 1)) * uint64(6364136223846793005)
        key ^= key >> uint64(29)
    return key


@partial(kernel, _nrt=True)
def _collect(graph: Adjacency, pairs: ndarray, meeting: Meeting) -> tuple[ndarray, ndarray, ndarray]:
    """Each rule that joins some pair, how many it joins, and its merit.

    The merit sums the directness of the rule's paths, with at most 1 from each pair.
    """
    room = min(_MOST_SEEN, len(pairs) * len(meeting.steps))
    rules, last_pair = np.empty((room, meeting.steps.shape[1]), np.int32), np.full(room, -1)
    supports, merits, from_pair = np.zeros(room, np.int64), np.zeros(room), np.zeros(room)
    numbers = {uint64(0): 0}
    numbers.clear()  # The entry only told numba the types.
    for pair in range(len(pairs)):
        for path in range(connect(graph, pairs[pair, 0], pairs[pair, 1], meeting)[0]):
            key = _hash(meeting.steps[path])
            rule = numbers[key] if key in numbers else len(numbers)
            if rule == room:
                continue
            if last_pair[rule] != pair:
                numbers[key], rules[rule], last_pair[rule], from_pair[rule] = rule, meeting.steps[path], pair, 0
                supports[rule] += 1
            gain = min(directness(graph, meeting, path), 1 - from_pair[rule])
            from_pair[rule] += gain
            merits[rule] += gain
    return rules[: len(numbers)], supports[: len(numbers)], merits[: len(numbers)]
