"""How far a mean over queries could move with another sample of triples."""

import numpy as np
from numpy import ndarray

from kgtrain.tables.store import row_blocks

_RESAMPLES, _RESAMPLES_AT_ONCE, _MOST_DRAWN = 2000, 100, 1000


def interval(values: ndarray, triples: ndarray, bounds: tuple[float, float]) -> list[float]:
    """A 95% bootstrap interval for the mean of (n,) values, which lie within the bounds.

    `triples` has each value's (n,) triple, numbered from 0. A triple's queries are alike, so they are drawn together.
    """
    sums, counts = np.bincount(triples, values), np.bincount(triples)
    if (size := len(sums)) < 2:
        return list(bounds)
    order, drawn = np.lexsort((sums, counts)), min(size, _MOST_DRAWN)
    generator, means = np.random.default_rng(0), np.empty(_RESAMPLES)
    for part in row_blocks(_RESAMPLES, 1, _RESAMPLES_AT_ONCE):
        draws = order[generator.integers(size, size=(part.stop - part.start, drawn))]
        means[part] = sums[draws].sum(1) / counts[draws].sum(1)
    deviations = np.quantile(means, [0.025, 0.975]) - values.mean()
    # The first factor corrects for resamples smaller than the sample. The second widens the interval of a small
    # sample, much as Student's t does.
    scale = (drawn / size) ** 0.5 * (size / (size - 1)) ** 1.75
    return (values.mean() + scale * deviations).clip(*bounds).tolist()
