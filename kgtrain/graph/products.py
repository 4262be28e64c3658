"""The one differentiable operation under sums of messages: over the edges, add up a product of two operands.

Its gradient for either input is the same operation with that input and the output exchanged. So the node gradient of a
gspmm is a gspmm on the reversed graph, and its edge gradient a gsddmm, with no code of their own.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgtrain.graph.structure import Graph
from kgtrain.kernels.messages import Operand

LOCATIONS = ("source", "edge", "destination")


class Location(NamedTuple):
    """Whose rows some values are. With (edges,) `types`, an edge takes the row of its type."""

    name: str
    types: Tensor | None = None


class Located(NamedTuple):
    values: Tensor
    location: Location


def operands(graph: Graph, out: Located, *inputs: Located | None) -> list[Any]:
    """The kernels' operands. Edges come in the order that finishes one node's output row before the next."""
    if out.location.name == "source":
        edges = graph.reverse._edges_by_destination[::-1]
    else:
        edges = (
            graph._edges if out.location.name == "edge" and out.location.types is None else graph._edges_by_destination
        )

    def operand(values: Tensor, place: Location) -> Operand:
        rows = edges[LOCATIONS.index(place.name)]
        return Operand(values.contiguous(), rows if place.types is None else place.types.index_select(0, rows))

    return [placed and operand(*placed) for placed in (out, *inputs)]


class _ProductSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, graph: Graph, shape: torch.Size, locations: list[Location], left: Tensor, right: Tensor | None
    ) -> Tensor:
        ctx.graph, ctx.locations, ctx.shapes = (
            graph,
            locations,
            [getattr(values, "shape", None) for values in (left, right)],
        )
        # Each input is needed only for the other's gradient.
        ctx.save_for_backward(left if ctx.needs_input_grad[4] else None, right if ctx.needs_input_grad[3] else None)
        out = left.new_zeros(shape)
        factor = None if right is None else Located(right, locations[2])
        graph._kernels_for(left).add_products(
            *operands(graph, Located(out, locations[0]), Located(left, locations[1]), factor)
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (out, *locations), grad = ctx.locations, grad.contiguous()

        def gradient(operand: int, other: int) -> Tensor:
            exchanged = [locations[operand], out, locations[other]]
            return _ProductSum.apply(ctx.graph, ctx.shapes[operand], exchanged, grad, ctx.saved_tensors[other])

        return (
            None,
            None,
            None,
            *(gradient(operand, 1 - operand) if ctx.needs_input_grad[3 + operand] else None for operand in (0, 1)),
        )


def product_sum(
    graph: Graph, place: Location, shape: tuple[int, ...], left: Located, right: Located | None = None
) -> Tensor:
    """A tensor of `shape` whose rows belong to `place`. Dimensions in which it has size 1 are summed over."""
    locations = [place, left.location, (right or left).location]
    return _ProductSum.apply(graph, shape, locations, left.values, right and right.values)


class Reciprocal(torch.autograd.Function):
    """1 / x. A zero in a row that no edge uses gets a gradient of zero, where torch's own would give NaN."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.save_for_backward(inverse := values.reciprocal())
        return inverse

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (inverse,) = ctx.saved_tensors
        inverse = torch.where((grad == 0) & ~inverse.isfinite(), 0, inverse)
        return -grad * inverse * inverse
