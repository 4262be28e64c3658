"""Following many rules from one entity. Rules that begin alike share that part of the walk."""

from typing import NamedTuple

import numpy as np
from numpy import float32, ndarray

from kgtrain.evidence.adjacency import Adjacency, edges_by, spread_position
from kgtrain.jit import helper, kernel


class Tree(NamedTuple):
    """A prefix tree of rules, in depth-first order."""

    depths: ndarray  # (nodes,) from 1
    steps: ndarray  # (nodes,)
    rules: ndarray  # (nodes,) the rule that ends there, or -1

    @classmethod
    def of(cls, rules: ndarray) -> "Tree":
        """From distinct (rules, longest) steps, padded with -1."""
        order = np.lexsort(rules.T[::-1])
        ordered = rules[order]
        differs = np.logical_or.accumulate(ordered != np.roll(ordered, 1, axis=0), axis=1)
        differs[:1] = True
        rows, places = np.nonzero(differs & (ordered >= 0))
        is_last = places + 1 == (ordered >= 0).sum(1)[rows]
        return cls(places + 1, ordered[rows, places].astype(np.int64), np.where(is_last, order[rows], -1))


class Walk(NamedTuple):
    """The buffers of one walk at a time, and its *arrivals*: each is a rule with an entity that it leads to."""

    ends: ndarray  # (longest + 1, breadth) of the paths of each length
    parents: ndarray  # the same shape: the shorter path that each extends
    chances: ndarray  # the same shape: the chance that a random walk along the rule takes this path
    sizes: ndarray  # (longest + 1,) how many paths there are
    arrival_at: ndarray  # (entities,) the last arrival there
    rules: ndarray  # (room,) of each arrival
    entities: ndarray  # (room,)
    paths: ndarray  # (room,) how many lead there
    shares: ndarray  # (room,) the sum of their chances

    @classmethod
    def room_for(cls, entities: int, longest: int, breadth: int, rules: int) -> "Walk":
        """`breadth` is the most paths that one rule follows."""
        levels, room = (longest + 1, breadth), rules * min(breadth, entities)
        return cls(
            ends=np.empty(levels, np.int32),
            parents=np.empty(levels, np.int32),
            chances=np.empty(levels, np.float32),
            sizes=np.zeros(longest + 1, np.int64),
            arrival_at=np.zeros(entities, np.int32),
            rules=np.empty(room, np.int32),
            entities=np.empty(room, np.int32),
            paths=np.empty(room, np.int32),
            shares=np.empty(room, np.float32),
        )


@helper
def _visits(walk: Walk, depth: int, path: int, entity: int) -> bool:
    while depth >= 0 and walk.ends[depth, path] != entity:
        depth, path = depth - 1, walk.parents[depth, path]
    return depth >= 0


@helper
def _advance(graph: Adjacency, walk: Walk, depth: int, step: int) -> None:
    """Extend the paths of the depth before. Each may fill an equal share of the room that the others have left."""
    count, breadth, before = 0, walk.ends.shape[1], walk.sizes[depth - 1]
    ends, parents, chances = walk.ends[depth], walk.parents[depth], walk.chances[depth]
    for path in range(before):
        first, stop = edges_by(graph, walk.ends[depth - 1, path], step)
        size = stop - first
        if size:
            taken = size if size * (before - path) <= breadth - count else (breadth - count) // (before - path)
            chance = walk.chances[depth - 1, path] / float32(taken)
            for number in range(taken):
                entity = graph.neighbours[first + spread_position(number, taken, size, path + walk.ends[0, 0])]
                if not _visits(walk, depth - 1, path, entity):
                    ends[count], parents[count], chances[count] = entity, path, chance
                    count += 1
    walk.sizes[depth] = count


@kernel
def follow(graph: Adjacency, tree: Tree, anchor: int, walk: Walk) -> tuple[int, int]:
    """List the arrivals in `walk`, rule by rule. Gives their number, and a count of the work that it took.

    No path visits an entity twice. So only a path of one step could use a triple between its two ends.
    """
    walk.ends[0, 0], walk.chances[0, 0], walk.sizes[0] = anchor, 1, 1
    count = work = 0
    for node in range(len(tree.steps)):
        depth, first = tree.depths[node], count
        _advance(graph, walk, depth, tree.steps[node])
        work += 1 + walk.sizes[depth - 1] + walk.sizes[depth]
        if tree.rules[node] < 0:
            continue
        for path in range(walk.sizes[depth]):
            entity = walk.ends[depth, path]
            arrival = walk.arrival_at[entity]
            if not (first <= arrival < count and walk.entities[arrival] == entity):
                arrival, count = count, count + 1
                walk.arrival_at[entity], walk.entities[arrival], walk.rules[arrival] = arrival, entity, tree.rules[node]
                walk.paths[arrival], walk.shares[arrival] = 0, 0
            walk.paths[arrival] += 1
            walk.shares[arrival] += walk.chances[depth, path]
    return count, work
