"""The one differentiable operation under sums of messages: over the edges, add up a product of two operands.

Its gradient for either input is the same operation with that input and the output exchanged. So the node gradient of a
gspmm is a gspmm on the reversed graph, and its edge gradient a gsddmm, with no code of their own.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgtrain.graph.structure import Graph
from kgtrain.kernels.messages import Operand

PLACES = ("source", "edge", "destination")


class Place(NamedTuple):
    """Whose rows some values are. With (edges,) `types`, an edge takes the row of its type."""

    name: str
    types: Tensor | None = None


class Placed(NamedTuple):
    values: Tensor
    place: Place


def operands(graph: Graph, out: Placed, *inputs: Placed | None) -> list[Any]:
    """The kernels' operands. Edges come in the order that finishes one node's output row before the next."""
    if out.place.name == "source":
        edges = graph.reverse._edges_by_destination[::-1]
    else:
        edges = graph._edges if out.place.name == "edge" and out.place.types is None else graph._edges_by_destination

    def operand(values: Tensor, place: Place) -> Operand:
        rows = edges[PLACES.index(place.name)]
        return Operand(values.contiguous(), rows if place.types is None else place.types.index_select(0, rows))

    return [placed and operand(*placed) for placed in (out, *inputs)]


class _ProductSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, graph: Graph, shape: torch.Size, places: list[Place], left: Tensor, right: Tensor | None
    ) -> Tensor:
        ctx.graph, ctx.places, ctx.shapes = graph, places, [getattr(values, "shape", None) for values in (left, right)]
        # Each input is needed only for the other's gradient.
        ctx.save_for_backward(left if ctx.needs_input_grad[4] else None, right if ctx.needs_input_grad[3] else None)
        out = left.new_zeros(shape)
        factor = None if right is None else Placed(right, places[2])
        graph._kernels_for(left).add_products(*operands(graph, Placed(out, places[0]), Placed(left, places[1]), factor))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (out, *places), grad = ctx.places, grad.contiguous()

        def gradient(own: int, other: int) -> Tensor:
            exchanged = [places[own], out, places[other]]
            return _ProductSum.apply(ctx.graph, ctx.shapes[own], exchanged, grad, ctx.saved_tensors[other])

        return None, None, None, *(gradient(own, 1 - own) if ctx.needs_input_grad[3 + own] else None for own in (0, 1))


def product_sum(
    graph: Graph, place: Place, shape: tuple[int, ...], left: Placed, right: Placed | None = None
) -> Tensor:
    """A tensor of `shape` whose rows belong to `place`. Dimensions in which it has size 1 are summed over."""
    places = [place, left.place, (right or left).place]
    return _ProductSum.apply(graph, shape, places, left.values, right and right.values)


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
