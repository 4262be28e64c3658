"""How far a mean over queries could move with another sample of triples."""

import math
from statistics import NormalDist

import numpy as np
from numpy import ndarray

_STANDARD_ERRORS = NormalDist().inv_cdf(0.975)
# In triples: about the least that keeps the coverage when every rank is either first or far down. Rare gains skew a
# difference in the middle of its range, where the arcsine is no help, so it needs more.
_IMAGINARY_WEIGHT, _IMAGINARY_WEIGHT_OF_A_DIFFERENCE = 0.5, 0.75


def interval(values: ndarray, triples: ndarray, bounds: tuple[float, float]) -> list[float]:
    """A 95% interval for the mean of (n,) values, which lie within the bounds.

    `triples` has each value's (n,) triple, numbered from 0. A triple's queries are alike, so they count as one draw.
    """
    (least, most), counts = bounds, np.bincount(triples)
    sums = np.bincount(triples, (values - least) / (most - least))[counts > 0]
    if len(sums) < 2:
        return list(bounds)
    weight = _IMAGINARY_WEIGHT_OF_A_DIFFERENCE if least < 0 else _IMAGINARY_WEIGHT
    return [least + (most - least) * _end(sums, counts[counts > 0], extreme, weight) for extreme in (0, 1)]


def _end(sums: ndarray, counts: ndarray, extreme: int, weight: float) -> float:
    """The end that is nearer to `extreme`, for values from 0 to 1. Each triple has its (triples,) sum and count.

    A few first ranks can make most of a low MRR, and a small sample often has none of them. Its own spread then says
    nothing of what it has missed. So the sample gets a part of an imaginary triple, with the extreme value.
    """
    size, queries = len(sums) + weight, counts.mean()
    mean = float((sums.sum() / queries + weight * extreme) / size)
    if not 0 < mean < 1:
        return float(extreme)
    squares = np.square((sums - mean * counts) / queries).sum() + weight * (extreme - mean) ** 2
    error = math.sqrt(squares / (size * (size - 1)))
    # The spread shrinks towards 0 and 1. That of the arcsine of the root stays about the same.
    margin = _STANDARD_ERRORS * error / (2 * math.sqrt(mean * (1 - mean)))
    angle = math.asin(math.sqrt(mean)) + (margin if extreme else -margin)
    return math.sin(min(max(angle, 0), math.pi / 2)) ** 2
