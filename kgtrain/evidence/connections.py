"""The paths between two entities, found from both ends at once. No path visits an entity twice."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from kgtrain.evidence.adjacency import Adjacency, degree, spread_position
from kgtrain.jit import helper, kernel

# A *half path* leads from one of the two entities towards the other, and a *level* is the range of those of one length.
# The columns of a half path: where it ends, its last step, the half path that it extends, and the next with that end.
_END, _STEP, _BEFORE, _SAME_END = range(4)


class Meeting(NamedTuple):
    """The buffers of one bidirectional search at a time, and the paths that it found."""

    halves: ndarray  # (2, room, 4) from the start, and from the end
    first_at: ndarray  # (entities,) a half path that ends there, or -1
    steps: ndarray  # (most, longest) of each path, padded with -1
    stops: ndarray  # (most, longest + 1) its entities
    breadth: int  # the most half paths of one length

    @classmethod
    def room_for(cls, entities: int, longest: int, breadth: int, paths: int) -> "Meeting":
        """`paths` is the most that are listed of each length."""
        halves = np.empty((2, 1 + longest * breadth, 4), np.int32)
        steps, stops = (np.empty((longest * paths, longest + more), np.int32) for more in (0, 1))
        return cls(halves, np.full(entities, -1, np.int32), steps, stops, breadth)


@helper
def _width(graph: Adjacency, half: ndarray, level: tuple[int, int], fan_out: int) -> int:
    """How many edges lead on from the half paths of a level, if each may take `fan_out`."""
    total = 0
    for path in range(*level):
        total += min(fan_out, degree(graph, half[path, _END]))
    return total


@helper
def _visits(half: ndarray, path: int, entity: int) -> bool:
    while path >= 0 and half[path, _END] != entity:
        path = half[path, _BEFORE]
    return path >= 0


@kernel
def _extend(graph: Adjacency, half: ndarray, level: tuple[int, int], breadth: int) -> tuple[int, int]:
    """The next level. If it would be too broad, the hubs' edges are thinned out."""
    fan_out, count = breadth, level[1]
    while fan_out > 1 and _width(graph, half, level, fan_out) > breadth:
        fan_out //= 2
    for path in range(*level):
        entity = half[path, _END]
        group, size = graph.first_group[entity], degree(graph, entity)
        first, taken = graph.first_edge[group], min(size, fan_out)
        for number in range(taken):
            edge = first + spread_position(number, taken, size, path + half[0, _END])
            while graph.first_edge[group + 1] <= edge:
                group += 1
            if not _visits(half, path, graph.neighbours[edge]):
                half[count, _END], half[count, _STEP] = graph.neighbours[edge], graph.steps[group]
                half[count, _BEFORE] = path
                count += 1
    return level[1], count


@helper
def _join(meeting: Meeting, forward: int, backward: int, taken: int, row: int) -> bool:
    """Write down the path of two halves that end alike, of which the first has `taken` steps. False if they cross."""
    from_start, from_end, steps, stops = meeting.halves[0], meeting.halves[1], meeting.steps[row], meeting.stops[row]
    steps[:], path = -1, forward
    for place in range(taken, -1, -1):
        stops[place] = from_start[path, _END]
        if place:
            steps[place - 1], path = from_start[path, _STEP], from_start[path, _BEFORE]
    while backward:
        steps[taken], backward = from_end[backward, _STEP] ^ 1, from_end[backward, _BEFORE]
        taken += 1
        stops[taken] = from_end[backward, _END]
        if _visits(from_start, forward, stops[taken]):
            return False
    return True


@kernel
def _list_paths(
    meeting: Meeting, forward: tuple[int, int], backward: tuple[int, int], taken: int, count: int
) -> tuple[int, bool]:
    """Join two levels. If their paths are too many, the room is shared among the half paths that meet another."""
    from_start, from_end, first_at = meeting.halves[0], meeting.halves[1], meeting.first_at
    for path in range(*backward):
        from_end[path, _SAME_END], first_at[from_end[path, _END]] = first_at[from_end[path, _END]], path
    meetings = 0
    for path in range(*forward):
        meetings += first_at[from_start[path, _END]] >= 0
    room = len(meeting.steps) // meeting.steps.shape[1]
    stride, last, has_all = 1 + (meetings - 1) // room, count + room, True
    for path in range(*forward):
        other = first_at[from_start[path, _END]]
        if other >= 0:
            share = (last - count) // (1 + (meetings - 1) // stride) if meetings % stride == 0 else 0
            meetings -= 1
            while other >= 0 and share > 0:
                count += _join(meeting, path, other, taken, count)
                other, share = from_end[other, _SAME_END], share - 1
            has_all &= other < 0
    for path in range(*backward):
        first_at[from_end[path, _END]] = -1
    return count, has_all


@kernel
def connect(graph: Adjacency, start: int, end: int, meeting: Meeting) -> tuple[int, bool]:
    """List paths in `meeting`, shortest first. Gives their number, and whether these are all that there are."""
    if start == end:
        return 0, True
    from_start, from_end = meeting.halves[0], meeting.halves[1]
    from_start[0, _END], from_start[0, _BEFORE], from_end[0, _END], from_end[0, _BEFORE] = start, -1, end, -1
    forward, backward, taken, count, is_whole = (0, 1), (0, 1), 0, 0, True
    for _ in range(meeting.steps.shape[1]):
        widths = _width(graph, from_start, forward, 2**62), _width(graph, from_end, backward, 2**62)
        is_whole &= min(widths) <= meeting.breadth
        if widths[0] <= widths[1]:
            forward, taken = _extend(graph, from_start, forward, meeting.breadth), taken + 1
        else:
            backward = _extend(graph, from_end, backward, meeting.breadth)
        count, has_all = _list_paths(meeting, forward, backward, taken, count)
        is_whole &= has_all
    return count, is_whole


@helper
def directness(graph: Adjacency, meeting: Meeting, path: int) -> float:
    """From 0 to 1. A path says less the more edges its stops have, since a hub is near to everything."""
    product, stops = 1.0, 0
    for place in range(1, meeting.steps.shape[1]):
        if meeting.steps[path, place] >= 0:
            product, stops = product * degree(graph, meeting.stops[path, place]), stops + 1
    return product ** (-0.5 / max(1, stops) ** 0.5)
