"""A map from a score's features to the odds that its triple is true. It rises with the score, in linear pieces."""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from kgtrain.calibration.features import ScoreFeatures
from kgtrain.devices.processor import threads
from kgtrain.evidence.optimiser import AdamW

_PIECES, _STEPS, _RATE = 6, 300, 0.08
_BEND = 4
# The standard deviations of the weights' Gaussian priors. With few triples, the map stays near a plain logistic curve.
_BEND_SPREAD, _FEATURE_SPREAD, _SLOPE_SPREAD, _OFFSET_SPREAD = 0.5, 1.0, 0.3, 1.0


class OddsMap(NamedTuple):
    """For one side, with P pieces, the first F query features and R relations."""

    knots: Tensor  # (P - 1,) margins where the slope changes
    means: Tensor  # (F,)
    deviations: Tensor  # (F,)
    log_slope: Tensor  # ()
    offset: Tensor  # ()
    bends: Tensor  # (P,) each piece's share in the log slope
    weights: Tensor  # (F,)
    relation_slopes: Tensor  # (R,) each relation's share in the log slope
    relation_offsets: Tensor  # (R,)

    def log_odds(self, features: ScoreFeatures) -> ndarray:
        return self._log_odds(*self._inputs(features)).numpy()

    def _inputs(self, features: ScoreFeatures) -> tuple[Tensor, Tensor, Tensor]:
        """(n, P) how far each margin reaches into each piece from the middle knot, (n, F) features, (n,) relations."""
        margins, of_queries, relations = map(torch.tensor, features)
        ends = torch.cat([torch.tensor([-torch.inf]), self.knots, torch.tensor([torch.inf])])
        reach = margins[:, None].clamp(ends[:-1], ends[1:]) - self.knots[len(self.knots) // 2].clamp(
            ends[:-1], ends[1:]
        )
        return reach, (of_queries[:, : len(self.means)] - self.means) / self.deviations, relations

    def _log_odds(self, reach: Tensor, of_queries: Tensor, relations: Tensor) -> Tensor:
        rise = reach @ self.bends.exp() * (self.log_slope + self.relation_slopes[relations]).exp()
        return rise + of_queries @ self.weights + self.offset + self.relation_offsets[relations]

    def _penalty(self, expected_weights: Tensor) -> Tensor:
        shared = self.bends / _BEND_SPREAD, (self.weights - expected_weights) / _FEATURE_SPREAD
        by_relation = self.relation_slopes / _SLOPE_SPREAD, self.relation_offsets / _OFFSET_SPREAD
        return torch.cat([*shared, *by_relation]).square().sum() / 2

    @classmethod
    def fit(
        cls, features: ScoreFeatures, is_true: ndarray, relations: int, weights: ndarray | None = None
    ) -> "OddsMap":
        """Each example stands for as many as its weight. Without weights, the odds of being true are taken as even."""
        margins, of_queries = features.margins, features.of_queries
        trues, falses = (np.sum(kind if weights is None else kind * weights) for kind in (is_true, ~is_true))
        counts = np.where(is_true, trues, falses)
        # Where true examples are rare, the curve matters most, and can be told best, where they are.
        placed = margins[is_true] if weights is not None and is_true.sum() >= _PIECES else margins
        fixed = np.quantile(placed, np.arange(1, _PIECES) / _PIECES), of_queries.mean(0), of_queries.std(0).clip(1e-3)
        # In lists, the odds should follow the last feature: the chance that the query gains an answer.
        expected = np.zeros(of_queries.shape[1])
        expected[-1] = 0 if weights is None else fixed[2][-1]
        first = (
            -np.log(max(margins.std(), 1e-12)),
            0.0 if weights is None else np.log((trues + 1) / (falses + 1)) / 2,
            *(np.zeros(_PIECES), expected, np.zeros(relations), np.zeros(relations)),
        )
        fitted = cls(*(torch.tensor(part, dtype=torch.float64) for part in (*fixed, *first)))
        # Platt's targets stop short of 0 and 1, so that a clean split does not make the map endlessly steep.
        targets = torch.tensor(np.where(is_true, counts + 1, 1) / (counts + 2))
        shares, inputs = torch.tensor(counts.min() / counts if weights is None else weights), fitted._inputs(features)
        optimiser = AdamW(fitted[len(fixed) :])
        with threads(1), torch.enable_grad():
            for step in range(_STEPS):
                loss = binary_cross_entropy_with_logits(fitted._log_odds(*inputs), targets, shares, reduction="sum")
                optimiser.step(loss + fitted._penalty(torch.tensor(expected)), _RATE * (1 - step / _STEPS))
        return cls(*(part.detach() for part in fitted))


def probabilities(log_odds: ndarray, base_rate: float | None = None) -> ndarray:
    """With a base rate, the log odds are those for even chances."""
    shift = np.log(base_rate / (1 - base_rate)) if base_rate else 0
    return np.exp(-np.logaddexp(0, -log_odds - shift))


def next_batch_chances(log_odds: ndarray) -> ndarray:
    """From the log odds of being in one batch of triples, the chance that one which is not will be in the next.

    Both batches get a share p of such triples, and the second takes it from the 1 - p that are left. So the chance is
    the odds. It is bent smoothly to stay below 1, which changes a chance of 0.5 by under 2%.
    """
    return probabilities(_BEND * log_odds) ** (1 / _BEND)
