"""numba kernels that take a loss and its gradients in one visit to each row of (C, S, N) scores.

A row is copied before its gradient is written, so the two may be the same memory.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy import float32, int32, ndarray

from kgtrain.jit import helper, kernel
from kgtrain.kernels.types import MASKED, Loss

_MASKED = float32(MASKED)
_ZERO, _ONE = float32(0), float32(1)
# Below this an exponential counts as 0. It keeps gradients clear of denormal numbers, which are slow on some CPUs.
_UNDERFLOW = float32(-45)
SCRATCH_ROWS = 2


class Costs(NamedTuple):
    """A `Loss` as the kernels see it."""

    is_softmax: bool
    is_hinge: bool
    pairwise: bool
    margin: float32
    temperature: float32
    offset: float32
    bound: float32

    @classmethod
    @cache
    def of(cls, kind: Loss) -> "Costs":
        numbers = map(float32, (kind.margin, kind.temperature, kind.offset, kind.bound))
        return cls(kind.is_softmax, kind.name == "hinge", kind.pairwise, *numbers)


@intrinsic
def _reinterpret(typing_context: Any, value: Any) -> Any:
    """The bits of a float32 as an int32, or the reverse."""
    result = types.int32 if value == types.float32 else types.float32

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(result))

    return result(value), generate


@helper
def _exp(x: float32) -> float32:
    """e^x for x <= 0, to rounding. The C library's is a call, which stops a loop from vectorising."""
    bounded = _UNDERFLOW if x < _UNDERFLOW else x
    exponent = np.floor(bounded * float32(1.442695041) + float32(0.5))
    r = bounded - exponent * float32(0.6931471806)
    series = float32(1 / 24) + r * (float32(1 / 120) + r * float32(1 / 720))
    series = _ONE + r * (_ONE + r * (float32(1 / 2) + r * (float32(1 / 6) + r * series)))
    power = _reinterpret(int32((int32(exponent) + int32(127)) << int32(23)))
    return _ZERO if x < _UNDERFLOW else series * power


@helper
def _log1p(x: float32) -> float32:
    """log(1 + x) for 0 <= x <= 1, as twice the series of artanh(x / (2 + x))."""
    z = x / (float32(2) + x)
    s = z * z
    series = float32(1 / 7) + s * (float32(1 / 9) + s * float32(1 / 11))
    return float32(2) * z * (_ONE + s * (float32(1 / 3) + s * (float32(1 / 5) + s * series)))


@helper
def _ordered(bits: int32) -> int32:
    """Map a float's bits to an integer that sorts as the float does, or back."""
    return int32(bits ^ int32(int32(bits >> int32(31)) & int32(0x7FFFFFFF)))


@helper
def _largest(values: ndarray, least: float32) -> float32:
    """An integer maximum vectorises without assuming that no value is NaN."""
    best = _ordered(_reinterpret(least))
    for j in range(len(values)):
        best = max(best, _ordered(_reinterpret(values[j])))
    return _reinterpret(_ordered(best))


@helper
def _exponentiate(values: ndarray, shift: float32) -> float32:
    total = _ZERO
    for j in range(len(values)):
        values[j] = _exp(values[j] - shift)
        total += values[j]
    return total


@helper
def _score(raw: float32, offset: float32, bound: float32) -> float32:
    """Written so that a NaN stays one."""
    score = raw + offset
    return -bound if score < -bound else bound if score > bound else score


@helper
def _mask_clamped(scores: ndarray, bound: float32, grad: ndarray) -> None:
    if bound < np.inf:
        for j in range(len(grad)):
            grad[j] = grad[j] if abs(scores[j]) < bound else _ZERO


@kernel
def softmax(
    costs: Costs,
    positive: ndarray,
    d_positive: ndarray,
    negative: ndarray,
    d_negative: ndarray,
    contrast: tuple[ndarray, ...],
    first: int,
    scratch: ndarray,
) -> float:
    """`positive` is empty where the answers are among the candidates. `scratch` is (SCRATCH_ROWS, N)."""
    (answer_ids, candidate_ids, log_draws, weights), offset, bound = contrast, costs.offset, costs.bound
    loss, group_size, scores, logits = 0.0, len(weights) // len(candidate_ids), scratch[0], scratch[1]
    for row, (chunk, i) in enumerate(np.ndindex(negative.shape[:2])):
        answer, weight = answer_ids[first + row], weights[first + row]
        group = (first + row) // group_size
        raw, grad, ids, corrections = negative[chunk, i], d_negative[chunk, i], candidate_ids[group], log_draws[group]
        for j in range(len(raw)):
            scores[j] = _score(raw[j], offset, bound)
            logit = scores[j] - corrections[j]
            logits[j] = _MASKED if (ids[j] == answer) | (ids[j] < 0) else logit
        answer_score = _score(positive[chunk, i], offset, bound) if len(positive) else scores[answer]
        shift = _largest(logits, answer_score)
        negatives = _exponentiate(logits, shift)
        total = negatives + _exp(answer_score - shift)
        scale = weight / total
        for j in range(len(grad)):
            grad[j] = logits[j] * scale
        _mask_clamped(scores, bound, grad)
        d_answer = -negatives * scale if abs(answer_score) < bound else _ZERO
        if len(positive):
            d_positive[chunk, i] = d_answer
        else:
            grad[answer] = d_answer
        loss += weight * (np.log(total) + (shift - answer_score))
    return loss


@helper
def _hinge(violation: float32) -> tuple[float32, float32]:
    """The cost and its slope."""
    return _ZERO if violation < 0 else violation, _ONE if violation > 0 else _ZERO


@helper
def _softplus(x: float32, small: float32) -> tuple[float32, float32]:
    """The cost and its slope. `small` is e^-|x|."""
    return (_ZERO if x < 0 else x) + _log1p(small), (small if x < 0 else _ONE) / (_ONE + small)


@kernel
def per_negative(
    costs: Costs,
    positive: ndarray,
    d_positive: ndarray,
    negative: ndarray,
    d_negative: ndarray,
    contrast: tuple[ndarray, ...],
    first: int,
    scratch: ndarray,
) -> float:
    """The hinge and log-sigmoid losses, which add up a cost for each negative."""
    _, is_hinge, pairwise, margin, temperature, offset, bound = costs
    answer_ids, candidate_ids, _log_draws, weights = contrast
    loss, group_size, scores, shares = 0.0, len(weights) // len(candidate_ids), scratch[0], scratch[1]
    gap = margin if is_hinge else _ZERO
    for row, (chunk, i) in enumerate(np.ndindex(negative.shape[:2])):
        answer, weight = answer_ids[first + row], weights[first + row] * (_ONE if pairwise else float32(0.5))
        ids = candidate_ids[(first + row) // group_size]
        raw, grad, answer_score = negative[chunk, i], d_negative[chunk, i], _score(positive[chunk, i], offset, bound)
        for j in range(len(raw)):
            scores[j] = _score(raw[j], offset, bound)
            logit = temperature * scores[j]
            shares[j] = _MASKED if (ids[j] == answer) | (ids[j] < 0) else logit
        total = _exponentiate(shares, _largest(shares, _MASKED / float32(2)))
        scale = _ZERO if total == 0 else weight / total
        shift = gap - answer_score if pairwise else gap
        # In one loop with the rest, each score would be too long a chain for the processor to overlap several.
        for j in range(0 if is_hinge else len(grad)):
            grad[j] = _exp(-abs(scores[j] + shift))
        own_loss = slopes = _ZERO
        for j in range(len(grad)):
            cost, slope = _hinge(scores[j] + shift) if is_hinge else _softplus(scores[j] + shift, grad[j])
            share = shares[j] * scale
            own_loss += share * cost
            slopes += share * slope
            grad[j] = share * slope
        _mask_clamped(scores, bound, grad)
        if not pairwise:
            cost, slope = _hinge(gap - answer_score) if is_hinge else _softplus(-answer_score, _exp(-abs(answer_score)))
            own_loss, slopes = own_loss + weight * cost, weight * slope
        d_positive[chunk, i] = -slopes if abs(answer_score) < bound else _ZERO
        loss += float(own_loss)
    return loss
