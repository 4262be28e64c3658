"""The interval of a mean, by simulation."""

import numpy as np
import pytest

from kgtrain.ranking.intervals import interval


def reciprocal_ranks(generator, triples):
    """(2, triples) where a triple is about as hard from either side."""
    hardness = generator.normal(2, 2, triples) + generator.normal(0, 0.7, (2, triples))
    return 1 / np.ceil(np.exp(hardness))


@pytest.mark.parametrize(("triples", "runs"), [(30, 1000), (76, 600), (2500, 100)])
def test_the_interval_covers_the_true_mrr_nineteen_times_in_twenty(triples, runs):
    generator = np.random.default_rng(triples)
    truth, of_query = reciprocal_ranks(generator, 10**6).mean(), np.tile(np.arange(triples), 2)
    bounds = np.array([interval(reciprocal_ranks(generator, triples).ravel(), of_query, (0, 1)) for _ in range(runs)])
    covered = np.mean((bounds[:, 0] <= truth) & (truth <= bounds[:, 1]))
    assert covered == pytest.approx(0.95, abs=3 * (0.95 * 0.05 / runs) ** 0.5)
    deviation = reciprocal_ranks(generator, 10**5).mean(0).std() / triples**0.5
    assert np.diff(bounds).mean() == pytest.approx(2 * 1.96 * deviation, rel=0.07)


def test_one_triple_says_nothing():
    assert interval(np.array([0.5, 1]), np.array([0, 0]), (0, 1)) == [0, 1]
