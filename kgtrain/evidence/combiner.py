"""Weighing a candidate's features: a softmax over each query's candidates, fitted on validation triples.

A combiner has one *member* for each fold of those triples, which never sees that fold. So the members give the
out-of-fold result, and their mean ranks everything else.
"""

import math
import time
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from kgtrain.console import progress
from kgtrain.devices.choosing import CPU
from kgtrain.devices.processor import threads
from kgtrain.evidence.columns import COLUMNS
from kgtrain.evidence.combiner_loss import BatchWeights, add_gradients
from kgtrain.evidence.optimiser import AdamW
from kgtrain.kernels import Kernels, select_kernels

FOLDS = 5
_BATCH, _RATE, _DECAY, _LEAST_UPDATES, _WARM_UP_UPDATES = 64, 0.01, 0.01, 100, 20
_FEW_ANSWERS = 1000
# The power in `combiner_loss`. Where answers are few, the loss levels off later, because each has to count.
_LOSS_POWER, _LOSS_POWER_WITH_FEW = 0.3, 0.1
# Fitting starts from an even mix of the sources, which few triples cannot lead far astray.
_INITIAL_WEIGHTS = {
    "vectors: margin to the best": 0.5,
    "rules: margin to the best": 0.5,
    "features: margin to the best": 0.3,
}
# These features help on most graphs, and a few answers are not enough to learn that.
_INITIAL_WEIGHTS_WITH_FEW = _INITIAL_WEIGHTS | {
    "best confidence of a longer path": 0.5,
    "best likeness to the known answers": 1.0,
    "mean likeness to the known answers": 2.0,
}
# A relation's own weights learn at this share of the rate.
_STEP_SHARE = 0.3


class Capacity(NamedTuple):
    hidden: int  # 0 for a linear combiner, which treats all relations alike
    epochs: float


class CombinerExamples(NamedTuple):
    """Answers that are among their query's candidates."""

    features: ndarray  # (queries, C, features)
    steps: ndarray  # (queries,)
    queries: ndarray  # (n,) of each answer
    places: ndarray  # (n,) among the candidates
    competes: ndarray  # (n, C) whether a place holds the answer, or a candidate that is no other known answer
    folds: ndarray  # (n,)

    @property
    def are_few(self) -> bool:
        return len(self.queries) < _FEW_ANSWERS


class Combiner(NamedTuple):
    """With M members, F features and H hidden units. Step s has row s + 1, and a step without a row has row 0."""

    means: Tensor  # (F,)
    deviations: Tensor  # (F,)
    linear: Tensor  # (F, M)
    step_linear: Tensor  # (rows, F, M)
    inner: Tensor  # (F, M * H)
    biases: Tensor  # (M * H,)
    step_biases: Tensor  # (rows, M * H)
    outer: Tensor  # (M, H)

    def rows_of(self, steps: Tensor) -> Tensor:
        return torch.where(steps + 1 < len(self.step_linear), steps + 1, 0)

    def scores(self, features: Tensor, steps: Tensor) -> Tensor:
        """(n, C, M) for (n, C, F) features and (n,) steps."""
        rows = self.rows_of(steps)
        inputs = (features.to(self.means.dtype) - self.means) / self.deviations
        scores = inputs @ (self.linear + _STEP_SHARE * self.step_linear[rows])
        if not self.outer.shape[1]:
            return scores
        biases = (self.biases + self.step_biases[rows])[:, None]
        hidden = torch.baddbmm(biases, inputs, self.inner.expand(len(inputs), -1, -1)).relu_()
        return scores + hidden @ torch.block_diag(*self.outer).T

    def with_steps(self, old_steps: ndarray) -> "Combiner":
        """The combiner for another graph. `old_steps` has each of its steps' number in the fitted graph, or -1."""
        rows = torch.tensor([0, *np.where(old_steps + 1 < len(self.step_linear), old_steps + 1, 0)])
        return self._replace(step_linear=self.step_linear[rows], step_biases=self.step_biases[rows])


def _untrained(examples: CombinerExamples, hidden: int, generator: torch.Generator) -> Combiner:
    every = max(1, len(examples.queries) // 2000)
    sample = torch.from_numpy(examples.features[examples.queries[::every]][examples.competes[::every]]).float()
    deviations, rows = sample.std(0, correction=0).clamp(min=0.05), int(examples.steps.max()) + 2 if hidden else 1
    weights = _INITIAL_WEIGHTS_WITH_FEW if examples.are_few else _INITIAL_WEIGHTS
    first = torch.tensor([weights.get(name, 0.0) for name in COLUMNS[: len(deviations)]]) * deviations

    def uniform(*shape: int, bound: float) -> Tensor:
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)

    return Combiner(
        means=sample.mean(0),
        deviations=deviations,
        linear=first[:, None].repeat(1, FOLDS),
        step_linear=torch.zeros(rows, len(first), FOLDS),
        inner=uniform(len(first), FOLDS * hidden, bound=len(first) ** -0.5),
        biases=uniform(FOLDS * hidden, bound=len(first) ** -0.5),
        step_biases=torch.zeros(rows, FOLDS * hidden),
        outer=uniform(FOLDS, hidden, bound=0.1 / max(1, hidden) ** 0.5),
    )


def gradients(
    combiner: Combiner, examples: CombinerExamples, batch: ndarray, power: float, kernels: Kernels
) -> list[Tensor]:
    """Of `combiner[2:]`, for the answers at the (n,) positions `batch`."""
    queries, buffers, (members, hidden) = examples.queries[batch], kernels.buffers, combiner.outer.shape
    (places, features), rows = examples.features.shape[1:], combiner.rows_of(torch.from_numpy(examples.steps[queries]))
    inputs = buffers.get("inputs", len(batch), places, features).copy_(torch.from_numpy(examples.features[queries]))
    flat = inputs.sub_(combiner.means).div_(combiner.deviations).view(1, -1, features)
    units, of_inner = buffers.get("units", 1, flat.shape[1], members * hidden), torch.empty_like(combiner.inner)
    if hidden:
        kernels.matmul(flat, combiner.inner[None], units)
    weights = BatchWeights(
        (combiner.linear + _STEP_SHARE * combiner.step_linear[rows]).mT.contiguous().numpy(),
        (combiner.biases + combiner.step_biases[rows]).view(len(batch), members, hidden).numpy(),
        combiner.outer.numpy(),
    )
    grads, answers = (
        BatchWeights(*map(np.zeros_like, weights)),
        (examples.places[batch], examples.competes[batch], examples.folds[batch]),
    )
    by_member = units.view(len(batch), places, members, hidden).numpy()
    add_gradients(inputs.numpy(), by_member, weights, answers, power, buffers.array("shares", places), grads)
    if hidden:
        kernels.matmul(flat.mT, units, of_inner[None])
    of_linear, of_biases, of_outer = map(torch.from_numpy, grads)
    of_linear, of_biases = of_linear.mT.contiguous(), of_biases.flatten(1)
    of_step_linear = torch.zeros_like(combiner.step_linear).index_add_(0, rows, of_linear, alpha=_STEP_SHARE)
    of_step_biases = torch.zeros_like(combiner.step_biases).index_add_(0, rows, of_biases)
    return [of_linear.sum(0), of_step_linear, of_inner, of_biases.sum(0), of_step_biases, of_outer]


def fit_combiner(examples: CombinerExamples, capacity: Capacity, deadline: float) -> Combiner:
    """All members learn side by side from the same batches. The rate falls to 0 by the last update or the deadline."""
    generator, started = torch.Generator().manual_seed(0), time.monotonic()
    combiner = _untrained(examples, capacity.hidden, generator)
    # A linear combiner treats all relations alike, so only its first weights are fitted.
    fitted = slice(None if capacity.hidden else 1)
    optimiser, count = AdamW([each.detach() for each in combiner[2:][fitted]], _DECAY), len(examples.queries)
    power, kernels = _LOSS_POWER_WITH_FEW if examples.are_few else _LOSS_POWER, select_kernels(CPU)
    total = max(_LEAST_UPDATES, math.ceil(capacity.epochs * count / _BATCH))
    # An update is so small that threads would mostly wait for each other.
    with progress("fitting the combiner", total, " steps", delay=1) as bar, threads(1):
        for number in range(total):
            done = max(number / total, (time.monotonic() - started) / max(1e-9, deadline - started))
            if done >= 1:
                break
            rate = _RATE * min(1, (number + 1) / _WARM_UP_UPDATES) * (1 - done)
            batch = torch.randint(count, (_BATCH,), generator=generator).numpy()
            optimiser.apply(gradients(combiner, examples, batch, power, kernels)[fitted], rate)
            bar.update()
    return combiner
