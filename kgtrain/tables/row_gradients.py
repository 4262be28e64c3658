"""A table's gradient, held as its non-zero rows."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def _checked(index: Any, size: int, axis: str) -> int | slice:
    """The index with negative and open ends resolved."""
    if isinstance(index, slice):
        start, stop, step = index.indices(size)
        if step != 1:
            raise IndexError(f"a {axis} slice cannot have a step, and this one has {index.step}")
        return slice(start, max(start, stop))
    is_integer = hasattr(index, "__index__") and not isinstance(index, bool | Tensor) and not getattr(index, "ndim", 0)
    if not is_integer:
        raise TypeError(f"a {axis} index must be an integer or a slice, not {type(index).__name__}")
    if not -size <= operator.index(index) < size:
        raise IndexError(f"{axis} {index} is out of range for {size} {axis}s")
    return operator.index(index) % size


@dataclass(frozen=True, eq=False)
class RowGradients:
    """Indexed like the dense gradient, but its memory depends only on the rows that it holds."""

    ids: Tensor  # (n,) distinct and ascending
    values: Tensor  # (n, width), or (n,) once a single column is chosen
    rows: int

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.rows, *self.values.shape[1:]))

    def to_sparse(self) -> Tensor:
        """A coalesced sparse COO tensor, as `torch.nn.Embedding(sparse=True)` gives."""
        return torch.sparse_coo_tensor(
            self.ids[None], self.values, self.shape, is_coalesced=True, check_invariants=True
        )

    def to_dense(self) -> Tensor:
        return self.values.new_zeros(self.shape).index_copy_(0, self.ids, self.values)

    def __getitem__(self, index: Any) -> "RowGradients | Tensor":
        """A slice of rows gives `RowGradients`. One row gives a tensor, which is a scalar for one column."""
        indices = index if isinstance(index, tuple) else (index,)
        if not 1 <= len(indices) <= len(self.shape):
            raise IndexError(f"gradients of shape {tuple(self.shape)} cannot take {len(indices)} indices")
        rows = _checked(indices[0], self.rows, "row")
        values = self.values if len(indices) == 1 else self.values[:, _checked(indices[1], self.shape[1], "column")]
        if isinstance(rows, int):
            return values[self.ids == rows].sum(0)
        inside = (self.ids >= rows.start) & (self.ids < rows.stop)
        return RowGradients(self.ids[inside] - rows.start, values[inside], rows.stop - rows.start)
