"""The gradient of a combiner's loss. Autograd takes several times as long, mostly in allocating the hidden units.

The loss is the generalised cross-entropy (1 - p^q) / q of the answer's probability p. Like the reciprocal rank, it
levels off for an answer that is far down its list. There are n answers, C places, F features, M members and H units.
"""

import math
from typing import NamedTuple

from numpy import float32, ndarray

from kgtrain.jit import helper, kernel

# A candidate that is this unlikely gets no gradient, which would only be slow denormal numbers.
_LEAST_SHARE = 1e-9


class BatchWeights(NamedTuple):
    """A combiner's weights as they apply to each answer of a batch, or their gradients."""

    linear: ndarray  # (n, M, F)
    biases: ndarray  # (n, M, H)
    outer: ndarray  # (M, H)


@helper
def _score(inputs: ndarray, units: ndarray, linear: ndarray, biases: ndarray, outer: ndarray) -> float32:
    """Of one candidate by one member. Its (H,) units get their biases, and are cut off at 0."""
    total = float32(0)
    for k in range(len(inputs)):
        total += inputs[k] * linear[k]
    for k in range(len(units)):
        units[k] = max(float32(0), units[k] + biases[k])
        total += units[k] * outer[k]
    return total


@helper
def _softmax(scores: ndarray, competes: ndarray) -> None:
    best, total = float32(-math.inf), float32(0)
    for place in range(len(scores)):
        best = max(best, scores[place]) if competes[place] else best
    for place in range(len(scores)):
        scores[place] = math.exp(scores[place] - best) if competes[place] else 0
        total += scores[place]
    for place in range(len(scores)):
        scores[place] /= total


@kernel
def add_gradients(
    inputs: ndarray,
    units: ndarray,
    weights: BatchWeights,
    answers: tuple[ndarray, ndarray, ndarray],
    power: float,
    shares: ndarray,
    grads: BatchWeights,
) -> None:
    """Of the mean loss over answers and members, in which a member counts no answer of its own fold.

    `inputs` are (n, C, F). `units` are their (n, C, M, H) products with the inner weights, and become the gradient of
    those. `answers` has the (n,) places, the (n, C) mask of what competes, and the (n,) folds. `shares` is (C,) room.
    """
    (places, competes, folds), (count, candidates, members, _) = answers, units.shape
    for answer in range(count):
        for member in range(members):
            linear, biases, outer = (
                weights.linear[answer, member],
                weights.biases[answer, member],
                weights.outer[member],
            )
            of_linear, of_biases, of_outer = (
                grads.linear[answer, member],
                grads.biases[answer, member],
                grads.outer[member],
            )
            scale = 0.0
            if member != folds[answer]:
                for place in range(candidates):
                    shares[place] = _score(inputs[answer, place], units[answer, place, member], linear, biases, outer)
                _softmax(shares, competes[answer])
                scale = shares[places[answer]] ** power / (count * members)
                shares[places[answer]] -= 1
            for place in range(candidates):
                features, hidden = inputs[answer, place], units[answer, place, member]
                if not scale or abs(shares[place]) < _LEAST_SHARE:
                    hidden[:] = 0
                    continue
                of_score = float32(scale * shares[place])
                for k in range(len(features)):
                    of_linear[k] += of_score * features[k]
                for k in range(len(hidden)):
                    of_outer[k] += of_score * hidden[k]
                    hidden[k] = of_score * outer[k] * float32(hidden[k] > 0)
                    of_biases[k] += hidden[k]
