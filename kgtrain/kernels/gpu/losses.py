"""Triton kernels that take a loss and its gradients. One program has one row of (C, S, N) scores."""

import triton
import triton.language as tl

from kgtrain.kernels.gpu.halves import add_to_tally
from kgtrain.kernels.types import MASKED

_MASKED = tl.constexpr(MASKED)


@triton.jit
def _score(raw: tl.tensor, offset: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """Written so that a NaN stays one."""
    score = raw + offset
    return tl.where(score < -bound, -bound, tl.where(score > bound, bound, score))


@triton.jit
def _scores(
    row: tl.tensor,
    ids: tl.tensor,
    answer: tl.tensor,
    offset: tl.tensor,
    bound: tl.tensor,
    columns: tl.tensor,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """A block of a row's scores, and which of them are unmasked."""
    candidates = tl.load(ids + columns, mask=columns < COUNT, other=-1)
    scores = _score(tl.load(row + columns, mask=columns < COUNT, other=0.0), offset, bound)
    return scores, (candidates != answer) & (candidates >= 0)


@triton.jit
def _running_sum(shift: tl.tensor, total: tl.tensor, logits: tl.tensor) -> tl.tensor:
    """Extend a sum of exponentials that is kept relative to the largest logit so far."""
    higher = tl.maximum(shift, tl.max(logits))
    return higher, total * tl.exp(shift - higher) + tl.sum(tl.exp(logits - higher))


@triton.jit(do_not_specialize=["first", "group_size"])
def softmax(
    positive: tl.tensor,
    d_positive: tl.tensor,
    negative: tl.tensor,
    d_negative: tl.tensor,
    answer_ids: tl.tensor,
    candidate_ids: tl.tensor,
    log_draws: tl.tensor,
    weights: tl.tensor,
    tally: tl.tensor,
    first: tl.tensor,
    group_size: tl.tensor,
    offset: tl.tensor,
    bound: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`positive` is None where the answers are among the candidates."""
    row = tl.program_id(0).to(tl.int64)
    group, raw = (first + row) // group_size * COUNT, negative + row * COUNT
    answer, weight = tl.load(answer_ids + first + row), tl.load(weights + first + row)
    answer_score = _score(tl.load(raw + answer) if positive is None else tl.load(positive + row), offset, bound)
    shift, negatives = answer_score, tl.zeros([], tl.float32)
    for start in range(0, COUNT, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores, kept = _scores(raw, candidate_ids + group, answer, offset, bound, columns, COUNT)
        logits = scores - tl.load(log_draws + group + columns, mask=columns < COUNT, other=0.0)
        shift, negatives = _running_sum(shift, negatives, tl.where(kept, logits, _MASKED))
    total = negatives + tl.exp(answer_score - shift)
    scale = weight / total
    d_answer = tl.where(tl.abs(answer_score) < bound, -scale * negatives, 0.0)
    for start in range(0, COUNT, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores, kept = _scores(raw, candidate_ids + group, answer, offset, bound, columns, COUNT)
        logits = scores - tl.load(log_draws + group + columns, mask=columns < COUNT, other=0.0)
        grad = tl.exp(tl.where(kept & (tl.abs(scores) < bound), logits, _MASKED) - shift) * scale
        if positive is None:
            grad = tl.where(columns == answer, d_answer, grad)
        tl.store(d_negative + row * COUNT + columns, grad, mask=columns < COUNT)
    if positive is not None:
        tl.store(d_positive + row, d_answer)
    add_to_tally(tally, weight * (tl.log(total) + (shift - answer_score)))


@triton.jit
def _cost_and_slope(x: tl.tensor, margin: tl.tensor, HINGE: tl.constexpr) -> tl.tensor:
    """Of a score `x` that should be low."""
    if HINGE:
        cost, slope = tl.where(x + margin < 0, 0.0, x + margin), (x + margin > 0).to(tl.float32)
    else:
        small = tl.exp(-tl.abs(x))
        cost, slope = tl.where(x < 0, 0.0, x) + tl.log(1 + small), tl.where(x < 0, small, 1.0) / (1 + small)
    return cost, slope


@triton.jit(do_not_specialize=["first", "group_size"])
def per_negative(
    positive: tl.tensor,
    d_positive: tl.tensor,
    negative: tl.tensor,
    d_negative: tl.tensor,
    answer_ids: tl.tensor,
    candidate_ids: tl.tensor,
    _log_draws: tl.tensor,
    weights: tl.tensor,
    tally: tl.tensor,
    first: tl.tensor,
    group_size: tl.tensor,
    offset: tl.tensor,
    bound: tl.tensor,
    margin: tl.tensor,
    temperature: tl.tensor,
    HINGE: tl.constexpr,
    PAIRWISE: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The hinge and log-sigmoid losses, which add up a cost for each negative."""
    row = tl.program_id(0).to(tl.int64)
    ids, raw = candidate_ids + (first + row) // group_size * COUNT, negative + row * COUNT
    answer_score, answer = _score(tl.load(positive + row), offset, bound), tl.load(answer_ids + first + row)
    weight = tl.load(weights + first + row) * (1.0 if PAIRWISE else 0.5)
    shift, total = tl.full([], _MASKED / 2, tl.float32), tl.zeros([], tl.float32)
    for start in range(0, COUNT, BLOCK):
        scores, kept = _scores(raw, ids, answer, offset, bound, start + tl.arange(0, BLOCK), COUNT)
        shift, total = _running_sum(shift, total, tl.where(kept, temperature * scores, _MASKED))
    scale = weight / tl.maximum(total, 1.0)  # The total is at least 1, unless every negative is masked.
    loss, slopes = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for start in range(0, COUNT, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores, kept = _scores(raw, ids, answer, offset, bound, columns, COUNT)
        shares = tl.exp(tl.where(kept, temperature * scores, _MASKED) - shift) * scale
        cost, slope = _cost_and_slope(scores - answer_score if PAIRWISE else scores, margin, HINGE)
        grad = tl.where(tl.abs(scores) < bound, shares * slope, 0.0)
        tl.store(d_negative + row * COUNT + columns, grad, mask=columns < COUNT)
        loss += tl.sum(shares * cost)
        slopes += tl.sum(shares * slope)
    if not PAIRWISE:
        answer_cost, answer_slope = _cost_and_slope(-answer_score, margin, HINGE)
        loss, slopes = loss + weight * answer_cost, weight * answer_slope
    tl.store(d_positive + row, tl.where(tl.abs(answer_score) < bound, -slopes, 0.0))
    add_to_tally(tally, loss)
