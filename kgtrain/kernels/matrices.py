"""What kernels offer if they fuse the steps of models that have a matrix for each chunk.

Their reference is the models' own torch code under autograd. A batch's B examples are in chunks of S. Example i has
uses i and B + i of the entities, as its anchor and its answer. The N candidates of each chunk follow from use 2B on.
"""

from typing import Protocol, runtime_checkable

from torch import Tensor

from kgtrain.kernels.lookup import Lookup
from kgtrain.kernels.types import QueryVectors, ValueAndGrad


@runtime_checkable
class MatrixKernels(Protocol):
    def matrix_queries(
        self,
        entities: Lookup,
        matrices: Tensor,
        head_side: Tensor,
        reciprocal: bool,
        examples: range,
        out: QueryVectors,
    ) -> None:
        """`Kernels.queries` for the score h M t, given the (C, 1, dim * dim) matrices of the examples' C chunks."""

    def matrix_queries_backward(
        self,
        entities: Lookup,
        matrices: ValueAndGrad,
        head_side: Tensor,
        reciprocal: bool,
        examples: range,
        out: QueryVectors,
    ) -> None:
        """Give the anchors and the answers their gradients, as `Lookup.give` does, and set that of the matrices."""

    def project(self, entities: Lookup, matrices: Lookup, batch: int, chunks: range, out: Tensor) -> None:
        """Take all uses of these chunks, and multiply each by its chunk's matrix into its own row of (uses, width).

        `matrices` has one use for each chunk of the batch, with neither dropout nor a penalty.
        """

    def project_backward(self, entities: Lookup, matrices: Lookup, batch: int, chunks: range, grad: Tensor) -> None:
        """Give the chunks' uses of both tables their gradients, from the (uses, width) one of the output."""
