"""The operations under message passing, in plain torch and in bounded pieces. This is also their GPU path.

An operand is rows of values and, for each edge, the row that it uses. All operands have the same number of dimensions,
and those after the first broadcast.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

OPERATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
}
_PIECE_FLOATS = 2**22


class Operand(NamedTuple):
    values: Tensor  # (rows, ...) contiguous
    rows: Tensor  # (edges,) int64

    def at(self, edges: slice) -> Tensor:
        return self.values.index_select(0, self.rows[edges])


def _pieces(*operands: Operand | None) -> Iterator[slice]:
    present = [operand for operand in operands if operand]
    width = math.prod(torch.broadcast_shapes(*(operand.values.shape[1:] for operand in present)))
    size = max(1, _PIECE_FLOATS // max(1, width))
    return (slice(start, start + size) for start in range(0, len(present[0].rows), size))


class MessageKernels:
    """The reference implementation."""

    def add_products(self, out: Operand, left: Operand, right: Operand | None) -> None:
        """For each edge, add left x right to its row of `out`, summed over the dimensions in which that has size 1."""
        for edges in _pieces(out, left, right):
            product = left.at(edges) if right is None else left.at(edges) * right.at(edges)
            shape = len(product), *out.values.shape[1:]
            product = product.expand(torch.broadcast_shapes(product.shape, shape)).sum_to_size(shape)
            out.values.index_add_(0, out.rows[edges], product)

    def find_winners(self, winners: Operand, op: str, left: Operand, right: Operand | None, sign: int) -> None:
        """Set each element to the first edge whose `sign * op(left, right)` is the largest, or NaN. -1 for no edge."""

        def messages(edges: slice) -> tuple[Tensor, Tensor]:
            values = sign * (left.at(edges) if right is None else OPERATORS[op](left.at(edges), right.at(edges)))
            return values, winners.rows[edges].view(-1, *[1] * (values.dim() - 1)).expand_as(values)

        best, count = torch.full_like(winners.values, -math.inf, dtype=left.values.dtype), len(winners.rows)
        for edges in _pieces(winners, left, right):
            values, rows = messages(edges)
            best.scatter_reduce_(0, rows, values, "amax")
        winners.values.fill_(count)
        for edges in _pieces(winners, left, right):
            values, rows = messages(edges)
            numbers = torch.arange(edges.start, edges.start + len(values), device=values.device)
            wins = (values == best.gather(0, rows)) | values.isnan()
            winners.values.scatter_reduce_(
                0, rows, torch.where(wins.movedim(0, -1), numbers, count).movedim(-1, 0), "amin"
            )
        winners.values.masked_fill_(winners.values == count, -1)

    def softmax(self, scores: Tensor, nodes: Tensor, count: int) -> Tensor:
        """(edges, heads) scores, normalised among the edges of each of `count` nodes."""
        index = nodes[:, None].expand_as(scores)
        largest = scores.new_full((count, scores.shape[1]), -math.inf).scatter_reduce_(0, index, scores, "amax")
        powers = (scores - largest.gather(0, index)).exp_()
        return powers.div_(torch.zeros_like(largest).index_add_(0, nodes, powers).gather(0, index))
