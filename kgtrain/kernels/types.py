"""The values that kernels and their callers exchange."""

import math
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
    ROTATION = 4  # the complex product with unit numbers, whose phases are the relation row


class MatrixForm(Enum):
    """The uses of a matrix for each chunk that `MatrixKernels` fuse."""

    PRODUCT = 0  # h M t, where the relation row is M
    MIXED_PRODUCT = 1  # the same, where M is the relation row times the model's one shared table
    PROJECTED_SUM = 2  # `QueryForm.SUM`, with each entity row times the relation's projection


class QueryRule(NamedTuple):
    """All that a fused kernel knows of a model."""

    form: QueryForm
    comparator: Comparator
    reciprocal: bool
    phase_scale: float


class ValueAndGrad(NamedTuple):
    """Values that pass between stages of a step, with a buffer of the same shape for their gradient."""

    value: Tensor
    grad: Tensor

    def view(self, *shape: int) -> "ValueAndGrad":
        return ValueAndGrad(self.value.view(shape), self.grad.view(shape))


class QueryVectors(NamedTuple):
    """What C chunks of S examples ask."""

    for_entities: ValueAndGrad  # (C, S, width)
    answer_scores: ValueAndGrad  # (C, S) the comparator's output for each query and its answer
    for_relations: ValueAndGrad | None  # (C, S, relation width), with relation prediction


class Loss(NamedTuple):
    """A loss function and its parameters; docs/models.md has the formulas."""

    name: str
    pairwise: bool = False
    margin: float = 1.0
    temperature: float = 0.0
    # A score is the comparator's output plus the offset, clamped to within the bound.
    offset: float = 0.0
    bound: float = math.inf

    @property
    def is_softmax(self) -> bool:
        """False for the pairwise softmax, which is the pairwise log-sigmoid."""
        return self.name == "softmax" and not self.pairwise


class Contrast(NamedTuple):
    """What a loss needs besides scores, for B examples in G equal groups that each have N candidates."""

    answer_ids: Tensor  # (B,); a candidate with the answer's id is masked
    candidate_ids: Tensor  # (G, N); -1 masks a candidate for the whole group
    log_draws: Tensor  # (G, N) log of how often each candidate is expected among the N
    weights: Tensor  # (B,) each example's share of the total loss; 0 for padding


class Band(NamedTuple):
    """For n answers and m candidates, the fp32 scores that rounding could have put on the wrong side of an answer's.

    The band of answer i reaches `fixed[i] + slopes[i] * norms[j]` to either side of its centre, for candidate j.
    """

    centres: Tensor  # (n,)
    fixed: Tensor  # (n,)
    slopes: Tensor  # (n,)
    norms: Tensor  # (m,)
    # (n,) and (m,) int32 hashes of the entities' rows. Within the band, equal ones mean a copy of the answer's row.
    row_keys: Tensor
    column_keys: Tensor


class Rows(NamedTuple):
    """Looked-up rows that are not copied yet: row i of n is `source[positions[i]]`."""

    source: Tensor  # (rows, width): a table itself, or what was fetched from one
    positions: Tensor  # (n,)


class Runs(NamedTuple):
    """The n uses of a table's rows, sorted so that each id's uses are one run. There is room for m runs."""

    ids: Tensor  # (m,) distinct, and then -1. They ascend, owner after owner where the rows have several.
    order: Tensor  # (n,) the uses, run after run
    starts: Tensor  # (m + 1,) positions in `order`
    of_use: Tensor  # (n,) the run that each use is in


class Uses(NamedTuple):
    """What one step does with one table. A row that the step looks up twice has two uses."""

    ids: Tensor  # (n,)
    lr: Tensor  # ()
    dropout_key: Tensor  # ()
    penalties: Tensor | None = None  # (n,) the weight of each use's penalty
    runs: Runs | None = None  # off the CPU, and for rows that travel


class RowRules(NamedTuple):
    """How every step treats a table's rows."""

    dropout: float = 0.0
    power: float = 0.0  # of the penalty; 0 for none
    is_complex: bool = False  # the penalty takes the moduli of complex numbers, and its power is 3
    square_width: int = 0  # as in `MergedGradients.squares`


class MergedGradients(NamedTuple):
    """One step's gradients with repeats summed. The shapes do not depend on how many ids were distinct."""

    ids: Tensor  # (n,) distinct, apart from -1, which marks an entry to skip
    sums: Tensor  # (n, width)
    # (n, 1) or (n, width): what each accumulator grows by. (n, 0) where that follows from the sums.
    squares: Tensor
