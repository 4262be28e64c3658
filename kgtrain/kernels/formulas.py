"""Comparators, losses and penalties as differentiable torch expressions: the definitions that kernels must match."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import relu, softplus

from kgtrain.kernels.types import MASKED, TINY_SQUARE, Comparator, Contrast, Loss


def _root(square: Tensor) -> Tensor:
    return square.clamp(min=TINY_SQUARE).sqrt()


def compare(comparator: Comparator, queries: Tensor, candidates: Tensor) -> Tensor:
    """(..., width) against (..., width), broadcast, gives (...)."""
    if comparator is Comparator.DOT:
        return (queries * candidates).sum(-1)
    difference = queries - candidates
    if comparator is Comparator.L1:
        return -difference.abs().sum(-1)
    if comparator is Comparator.L2:
        return -_root(difference.square().sum(-1))
    real, imaginary = difference.chunk(2, dim=-1)
    return -_root(real.square() + imaginary.square()).sum(-1)


def loss(kind: Loss, positive: Tensor | None, negative: Tensor, contrast: Contrast) -> Tensor:
    """The weighted total for a comparator's outputs: (n,) for the answers, and (n, N) for the candidates.

    `contrast` has one group, or one for each example. Without `positive`, an answer's id is its column.
    """
    if positive is None:
        positive = negative.gather(1, contrast.answer_ids[:, None])[:, 0]
    positive, negative = ((raw + kind.offset).clamp(-kind.bound, kind.bound) for raw in (positive, negative))
    kept = (contrast.candidate_ids != contrast.answer_ids[:, None]) & (contrast.candidate_ids >= 0)
    if kind.is_softmax:
        logits = torch.where(kept, negative - contrast.log_draws, MASKED)
        each = torch.cat([positive[..., None], logits], dim=-1).logsumexp(-1) - positive
        return (each * contrast.weights).sum()

    def cost(score: Tensor) -> Tensor:
        return relu(kind.margin - score) if kind.name == "hinge" else softplus(-score)

    shares = torch.where(kept, kind.temperature * negative.detach(), MASKED).softmax(-1) * kept
    if kind.pairwise:
        each = (shares * cost(positive[..., None] - negative)).sum(-1)
    else:
        each = (cost(positive) + (shares * cost(-negative)).sum(-1)) / 2
    return (each * contrast.weights).sum()


def penalty(rows: Tensor, weights: Tensor, power: float, is_complex: bool) -> Tensor:
    """The sum of moduli to a power in each of (n, width) rows, totalled with (n,) weights."""
    if is_complex:
        real, imaginary = rows.chunk(2, dim=-1)
        powers = (real.square() + imaginary.square()) ** (power / 2)
    else:
        powers = rows.abs() ** power
    return (powers.sum(-1) * weights).sum()


def differentiate(function: Callable[..., Tensor], *inputs: Tensor) -> tuple[Tensor, Callable[..., tuple[Tensor, ...]]]:
    """The function's value, and its backward pass: from the value's gradient to one gradient per input."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        value = function(*leaves)
    return value.detach(), lambda grad=None: torch.autograd.grad(value, leaves, grad, materialize_grads=True)
