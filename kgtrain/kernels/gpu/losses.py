"""Triton kernels that take a loss and its gradients. One program has one row of (C, S, N) scores."""

import triton
import triton.language as tl

from kgtrain.kernels.types import MASKED

_MASKED = tl.constexpr(MASKED)


@triton.jit
def _scores(row: tl.tensor, ids: tl.tensor, answer: tl.tensor, columns: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A block of a row's scores, and which of them are unmasked."""
    candidates = tl.load(ids + columns, mask=columns < count, other=-1)
    return tl.load(row + columns, mask=columns < count, other=0.0), (candidates != answer) & (candidates >= 0)


@triton.jit
def _running_sum(shift: tl.tensor, total: tl.tensor, logits: tl.tensor) -> tl.tensor:
    """Extend a sum of exponentials that is kept relative to the largest logit so far."""
    higher = tl.maximum(shift, tl.max(logits))
    return higher, total * tl.exp(shift - higher) + tl.sum(tl.exp(logits - higher))


@triton.jit
def softmax(
    positive: tl.tensor,
    d_positive: tl.tensor,
    negative: tl.tensor,
    d_negative: tl.tensor,
    answer_ids: tl.tensor,
    candidate_ids: tl.tensor,
    log_draws: tl.tensor,
    weights: tl.tensor,
    losses: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    shared = row // size * count
    own, answer, weight = tl.load(positive + row), tl.load(answer_ids + row), tl.load(weights + row)
    shift, rivals = own, tl.zeros([], tl.float32)
    for start in range(0, count, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores, kept = _scores(negative + row * count, candidate_ids + shared, answer, columns, count)
        logits = scores - tl.load(log_draws + shared + columns, mask=columns < count, other=0.0)
        shift, rivals = _running_sum(shift, rivals, tl.where(kept, logits, _MASKED))
    total = rivals + tl.exp(own - shift)
    for start in range(0, count, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores, kept = _scores(negative + row * count, candidate_ids + shared, answer, columns, count)
        logits = scores - tl.load(log_draws + shared + columns, mask=columns < count, other=0.0)
        grad = tl.exp(tl.where(kept, logits, _MASKED) - shift) * weight / total
        tl.store(d_negative + row * count + columns, grad, mask=columns < count)
    tl.store(d_positive + row, -weight * rivals / total)
    tl.store(losses + row, weight * (tl.log(total) + (shift - own)))


@triton.jit
def _cost_and_slope(x: tl.tensor, margin: tl.tensor, HINGE: tl.constexpr) -> tl.tensor:
    """Of a score `x` that should be low."""
    if HINGE:
        cost, slope = tl.where(x + margin < 0, 0.0, x + margin), (x + margin > 0).to(tl.float32)
    else:
        small = tl.exp(-tl.abs(x))
        cost, slope = tl.where(x < 0, 0.0, x) + tl.log(1 + small), tl.where(x < 0, small, 1.0) / (1 + small)
    return cost, slope


@triton.jit
def per_negative(
    positive: tl.tensor,
    d_positive: tl.tensor,
    negative: tl.tensor,
    d_negative: tl.tensor,
    answer_ids: tl.tensor,
    candidate_ids: tl.tensor,
    _log_draws: tl.tensor,
    weights: tl.tensor,
    losses: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    margin: tl.tensor,
    temperature: tl.tensor,
    HINGE: tl.constexpr,
    PAIRWISE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The hinge and log-sigmoid losses, which add up a cost for each negative."""
    row = tl.program_id(0).to(tl.int64)
    ids = candidate_ids + row // size * count
    own, answer = tl.load(positive + row), tl.load(answer_ids + row)
    weight = tl.load(weights + row) * (1.0 if PAIRWISE else 0.5)
    shift, total = tl.full([], _MASKED / 2, tl.float32), tl.zeros([], tl.float32)
    for start in range(0, count, BLOCK):
        scores, kept = _scores(negative + row * count, ids, answer, start + tl.arange(0, BLOCK), count)
        shift, total = _running_sum(shift, total, tl.where(kept, temperature * scores, _MASKED))
    scale = weight / tl.maximum(total, 1.0)  # The total is at least 1, unless every negative is masked.
    loss, slopes = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for start in range(0, count, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores, kept = _scores(negative + row * count, ids, answer, columns, count)
        shares = tl.exp(tl.where(kept, temperature * scores, _MASKED) - shift) * scale
        cost, slope = _cost_and_slope(scores - own if PAIRWISE else scores, margin, HINGE)
        tl.store(d_negative + row * count + columns, shares * slope, mask=columns < count)
        loss += tl.sum(shares * cost)
        slopes += tl.sum(shares * slope)
    if not PAIRWISE:
        own_cost, own_slope = _cost_and_slope(-own, margin, HINGE)
        loss, slopes = loss + weight * own_cost, weight * own_slope
    tl.store(d_positive + row, -slopes)
    tl.store(losses + row, loss)
