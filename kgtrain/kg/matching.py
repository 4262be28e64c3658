"""A maximum matching of a general graph, by Edmonds' algorithm. It gives the fewest edges that touch every vertex."""

import numpy as np
from numpy import ndarray

from kgtrain.jit import kernel

_UNSEEN, _OUTER, _INNER, _DEAD = range(4)


@kernel
def _base_of(bases: ndarray, vertex: int) -> int:
    while bases[vertex] != vertex:
        bases[vertex] = bases[bases[vertex]]
        vertex = bases[vertex]
    return vertex


@kernel
def _common_ancestor(a: int, b: int, mates: ndarray, links: ndarray, bases: ndarray, marks: ndarray, stamp: int) -> int:
    while True:
        if a >= 0:
            a = _base_of(bases, a)
            if marks[a] == stamp:
                return a
            marks[a] = stamp
            a = links[mates[a]] if mates[a] >= 0 else -1
        a, b = b, a


@kernel
def _augment_all(starts: ndarray, neighbours: ndarray, mates: ndarray, scratch: ndarray) -> None:
    """Grow an alternating tree from each unmatched vertex. A tree that finds no path can be ignored from then on."""
    states, links, bases, marks, queue, seen = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4], scratch[5]
    stamp = 0
    for root in range(len(mates)):
        if mates[root] >= 0:
            continue
        states[root], queue[0], seen[0], head, tail, count, free = _OUTER, root, root, 0, 1, 1, -1
        while head < tail and free < 0:
            outer, head = queue[head], head + 1
            for other in neighbours[starts[outer] : starts[outer + 1]]:
                if states[other] == _UNSEEN:
                    states[other], links[other], seen[count], count = _INNER, outer, other, count + 1
                    if mates[other] < 0:
                        free = other
                        break
                    mate = mates[other]
                    states[mate], queue[tail], seen[count], tail, count = _OUTER, mate, mate, tail + 1, count + 1
                elif states[other] == _OUTER and _base_of(bases, outer) != _base_of(bases, other):
                    stamp += 1
                    base = _common_ancestor(outer, other, mates, links, bases, marks, stamp)
                    for a, b in ((outer, other), (other, outer)):  # Shrink both halves of the odd cycle.
                        while _base_of(bases, a) != base:
                            links[a], b = b, mates[a]
                            if states[b] == _INNER:
                                states[b], queue[tail], tail = _OUTER, b, tail + 1
                            for vertex in (a, b):
                                if bases[vertex] == vertex:
                                    bases[vertex] = base
                            a = links[b]
        for vertex in seen[:count]:
            states[vertex], bases[vertex] = _UNSEEN if free >= 0 else _DEAD, vertex
        while free >= 0:
            outer = links[free]
            mates[free], mates[outer], free = outer, free, mates[outer]


def maximum_matching(edges: ndarray, vertices: int) -> ndarray:
    """(vertices,) each vertex's partner or -1, for (n, 2) edges without self-loops."""
    both = np.concatenate([edges, edges[:, ::-1]]).astype(np.int64)
    both = both[np.argsort(both[:, 0], kind="stable")]
    mates, scratch = np.full(vertices, -1), np.zeros((6, vertices), np.int64)
    scratch[2] = np.arange(vertices)
    _augment_all(np.searchsorted(both[:, 0], np.arange(vertices + 1)), both[:, 1].copy(), mates, scratch)
    return mates
