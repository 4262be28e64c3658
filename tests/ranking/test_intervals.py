"""The interval of a mean, by simulation."""

from functools import cache

import numpy as np
import pytest

from kgtrain.ranking.intervals import interval

RUNS = 600
# The rank of a query, from its hardness.
SHAPES = {
    "narrow": lambda hardness: np.ceil(np.exp(0.7 * hardness)),
    "wide": lambda hardness: np.ceil(np.exp(2 * hardness)),
    "first or far down": lambda hardness: np.where(hardness < 0, 1, 10_000),
}


def hardness_of(generator, samples, triples, correlation):
    """(samples, 2, triples) standard normal, with this correlation between a triple's two queries."""
    shared, apart = generator.normal(size=(samples, 1, triples)), generator.normal(size=(samples, 2, triples))
    return correlation**0.5 * shared + (1 - correlation) ** 0.5 * apart


@cache
def shift_for(shape, mrr):
    hardness, low, high = np.random.default_rng(0).normal(size=20_000), -10, 10
    for _ in range(15):
        shift = (low + high) / 2
        low, high = (shift, high) if np.mean(1 / SHAPES[shape](hardness + shift)) > mrr else (low, shift)
    return shift


def coverage_and_width(values, bounds):
    """Of the intervals of (samples, 2, triples) values. The truth is the mean of them all."""
    of_query = np.tile(np.arange(values.shape[2]), 2)
    low, high = np.array([interval(sample.ravel(), of_query, bounds) for sample in values]).T
    return np.mean((low <= values.mean()) & (values.mean() <= high)), np.mean(high - low)


def allowed_width(values):
    """That of an interval which knows the true spread, and room for three triples that a sample has missed."""
    return 2 * 1.96 * values.mean((1, 2)).std() * 1.08 + 3 / values.shape[2]


@pytest.mark.parametrize("queries", [30, 100, 1000])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_interval_covers_the_true_mrr_and_is_not_much_wider_than_it_must_be(shape, queries):
    generator = np.random.default_rng(queries)
    for mrr, correlation in ((0.02, 0.5), (0.05, 0), (0.15, 1), (0.5, 0.5), (0.9, 0.8)):
        values = 1 / SHAPES[shape](hardness_of(generator, RUNS, queries // 2, correlation) + shift_for(shape, mrr))
        coverage, width = coverage_and_width(values, (0, 1))
        assert coverage >= 0.92, mrr
        assert width <= allowed_width(values), mrr


@pytest.mark.parametrize("queries", [30, 100, 1000])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_interval_covers_the_true_difference_of_two_runs(shape, queries):
    generator = np.random.default_rng(queries)
    for mrr, likeness, lead in ((0.02, 0.7, 1), (0.1, 1, 0.2), (0.4, 0.7, 0), (0.9, 0.95, 0.3)):
        first, other = (hardness_of(generator, RUNS, queries // 2, 0.6) for _ in range(2))
        second = likeness * first + (1 - likeness**2) ** 0.5 * other - lead
        before, after = (1 / SHAPES[shape](hardness + shift_for(shape, mrr)) for hardness in (first, second))
        coverage, width = coverage_and_width(after - before, (-1, 1))
        assert coverage >= 0.92, mrr
        assert width <= allowed_width(after - before) + 2 / (queries // 2), mrr


def test_a_large_sample_gets_the_interval_of_a_bootstrap_over_triples():
    """Some triples have one query only, as with a list of candidates."""
    generator = np.random.default_rng(0)
    values = 1 / SHAPES["wide"](hardness_of(generator, 1, 2000, 0.8)[0] + 1)
    is_asked = np.stack([np.ones(2000, bool), np.arange(2000) % 3 > 0])
    draws = generator.integers(2000, size=(2000, 2000))
    means = (values * is_asked).sum(0)[draws].sum(1) / is_asked.sum(0)[draws].sum(1)
    expected = np.quantile(means, [0.025, 0.975])
    found = interval(values[is_asked], is_asked.nonzero()[1], (0, 1))
    assert found == pytest.approx(expected, abs=0.05 * np.ptp(expected))


def test_first_ranks_alone_leave_room_for_a_miss():
    low, high = interval(np.ones(30), np.arange(30), (0, 1))
    assert (low, high) == (pytest.approx(0.05 ** (1 / 30), abs=0.01), 1)


def test_one_triple_says_nothing():
    assert interval(np.array([0.5, 1]), np.array([0, 0]), (0, 1)) == [0, 1]
