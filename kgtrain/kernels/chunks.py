"""What kernels offer if they can take a whole batch from the tables to the loss and back in one call.

Their reference is the step's stages.
"""

from typing import Protocol, runtime_checkable

from torch import Tensor

from kgtrain.kernels.lookup import Lookup
from kgtrain.kernels.types import Comparator, Contrast, Loss, QueryRule


@runtime_checkable
class ChunkKernels(Protocol):
    def fuses_chunks(self, comparator: Comparator, size: int, count: int, width: int) -> bool:
        """Whether `differentiate_chunks` is the fastest way for chunks of this many examples and candidates."""

    def differentiate_chunks(
        self,
        rule: QueryRule,
        kind: Loss,
        entities: Lookup,
        relations: Lookup,
        head_side: Tensor,
        contrast: Contrast,
        penalises_candidates: bool,
    ) -> None:
        """Tally the loss of B examples whose chunks have candidates of their own, and give every use its gradient.

        The examples' uses are as in `Kernels.queries`. The N candidates of each chunk follow from use 2B on.
        """
