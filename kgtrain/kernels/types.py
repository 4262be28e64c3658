"""The values that kernels and their callers exchange."""

from enum import Enum
from typing import NamedTuple

from torch import Tensor

ADAGRAD_EPSILON = 1e-10
# A distance whose square is below this has no direction, and so no gradient.
TINY_SQUARE = 1e-30
# Stands in for the logit of a masked negative: its exponential is 0, and unlike -inf it never makes a NaN.
MASKED = -1e30


class Comparator(Enum):
    """How a query meets a candidate. Distances are negated, so that a higher score is always better."""

    DOT = 0
    L1 = 1
    L2 = 2
    MODULUS = 3  # the summed moduli of a difference of rows laid out as [real half, imaginary half]


class QueryForm(Enum):
    """The ways to combine an entity row with a relation row that have a fused kernel."""

    SUM = 0
    PRODUCT = 1
    COMPLEX_PRODUCT = 2
    CROSSED_PRODUCT = 3


class Flow(NamedTuple):
    """Values that pass between stages of a step, with a buffer of the same shape for their gradient."""

    value: Tensor
    grad: Tensor

    def view(self, *shape: int) -> "Flow":
        return Flow(self.value.view(shape), self.grad.view(shape))

    def split(self, *sizes: int) -> list["Flow"]:
        parts = zip(self.value.split_with_sizes(sizes), self.grad.split_with_sizes(sizes), strict=True)
        return [Flow(*part) for part in parts]


class Loss(NamedTuple):
    """A loss function and its parameters; docs/models.md has the formulas."""

    name: str
    pairwise: bool = False
    margin: float = 1.0
    temperature: float = 0.0

    @property
    def is_softmax(self) -> bool:
        """False for the pairwise softmax, which is the pairwise log-sigmoid."""
        return self.name == "softmax" and not self.pairwise


class Contrast(NamedTuple):
    """What a loss needs besides scores, for C chunks of S positives that share N candidates."""

    answer_ids: Tensor  # (C, S); a candidate with the answer's id is masked
    candidate_ids: Tensor  # (C, N); -1 masks a candidate for the whole chunk
    log_draws: Tensor  # (C, N) log of how often each candidate is expected among the N
    weights: Tensor  # (C, S) each positive's share of the total loss; 0 for padding


class MergedGradients(NamedTuple):
    """One step's gradients with repeats summed. The shapes do not depend on how many ids were distinct."""

    ids: Tensor  # (n,) distinct, apart from -1, which marks an entry to skip
    sums: Tensor  # (n, width)
    # (n, 1) or (n, width): what each accumulator grows by. (n, 0) where that follows from the sums.
    squares: Tensor
