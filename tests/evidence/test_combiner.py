"""The combiner's hand-written gradients, against autograd through the scores that rank."""

import numpy as np
import pytest
import torch

from kgtrain.evidence.combiner import FOLDS, Combiner, CombinerExamples, gradients
from kgtrain.kernels import select_kernels


@pytest.mark.parametrize(("hidden", "power"), [(0, 0.1), (3, 0.3), (32, 0.3)])
def test_the_gradients_are_those_of_autograd(hidden, power):
    random, count, places, features, rows = np.random.default_rng(hidden), 23, 17, 11, 4
    answers, competes = random.integers(places, size=count), random.random((count, places)) < 0.7
    competes[np.arange(count), answers] = True
    examples = CombinerExamples(
        random.normal(size=(9, places, features)).astype(np.float16),
        random.integers(rows + 1, size=9),  # The last steps have no row.
        random.integers(9, size=count),
        answers,
        competes,
        random.integers(FOLDS, size=count),
    )
    units = FOLDS * hidden
    shapes = [(features,), (features,), (features, FOLDS), (rows, features, FOLDS), (features, units), (units,)]
    values = [random.normal(size=shape) / 2 for shape in (*shapes, (rows, units), (FOLDS, hidden))]
    exact = Combiner(*(torch.tensor(each, requires_grad=True) for each in values))
    exact = exact._replace(deviations=1 + exact.deviations.abs())

    of_queries = (torch.from_numpy(each[examples.queries]) for each in (examples.features, examples.steps))
    scores = exact.scores(*of_queries).masked_fill(~torch.from_numpy(competes)[..., None], -torch.inf)
    losses = (1 - scores.softmax(1)[np.arange(count), answers] ** power) / power
    loss = (losses * torch.from_numpy(examples.folds[:, None] != np.arange(FOLDS))).mean()
    expected = torch.autograd.grad(loss, exact[2:], materialize_grads=True)

    combiner = Combiner(*(each.detach().float() for each in exact))
    found = gradients(combiner, examples, np.arange(count), power, select_kernels(torch.device("cpu")))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6, rtol=1e-3)
