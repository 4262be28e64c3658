"""gspmm, gsddmm and edge_softmax. The first dimension of values counts nodes or edges, and the others broadcast."""

import math
from typing import Any

import torch
from torch import Tensor

from kgtrain.graph.products import LOCATIONS, Located, Location, Reciprocal, operands, product_sum
from kgtrain.graph.structure import Graph, check_choice, checked_ids
from kgtrain.kernels.messages import OPERATORS

_OPS = (*OPERATORS, "copy_lhs", "copy_rhs")
_SOURCE, _EDGE, _DESTINATION = map(Location, LOCATIONS)


def gspmm(
    graph: Graph,
    op: str,
    reduce: str,
    node_values: Tensor | None = None,
    edge_values: Tensor | None = None,
    *,
    edge_types: Any = None,
) -> Tensor:
    """For each destination, reduce `op(source's values, edge's values)` over its incoming edges.

    (sources, ...) and (edges, ...) give (destinations, ...), with zeros for a node that has no edge. With (edges,)
    `edge_types`, `edge_values` is a table of (types, ...) in which each edge has the row of its type.
    """
    check_choice("op", op, _OPS)
    check_choice("reduce", reduce, ("sum", "mean", "max", "min"))
    edge = _EDGE
    if edge_types is not None and isinstance(edge_values, Tensor) and edge_values.dim():
        edge = Location("edge", types := checked_ids("edge_types", edge_types, len(edge_values), graph.device))
        if len(types) != graph.num_edges:
            raise ValueError(f"edge_types has {len(types)} entries, but the graph has {graph.num_edges} edges")
    inputs, trailing = _aligned(graph, op, node_values=(node_values, _SOURCE), edge_values=(edge_values, edge))
    if reduce in ("max", "min"):
        return _extreme(graph, op, inputs, trailing, 1 if reduce == "max" else -1)
    total = _summed(graph, op, inputs, _DESTINATION, (graph.num_destinations, *trailing))
    return total if reduce == "sum" else total / graph.in_degrees.clamp(min=1).view(-1, *[1] * len(trailing))


def gsddmm(
    graph: Graph,
    op: str,
    lhs: Tensor | None = None,
    rhs: Tensor | None = None,
    lhs_target: str = "source",
    rhs_target: str = "destination",
) -> Tensor:
    """For each edge, `op` of two values, each its source's, its own or its destination's. Gives (edges, ...).

    `dot` multiplies and sums the last dimension, which stays with size 1.
    """
    check_choice("op", op, (*_OPS, "dot"))
    check_choice("lhs_target", lhs_target, LOCATIONS)
    check_choice("rhs_target", rhs_target, LOCATIONS)
    inputs, trailing = _aligned(graph, op, lhs=(lhs, Location(lhs_target)), rhs=(rhs, Location(rhs_target)))
    if op == "dot" and not trailing:
        raise ValueError("dot needs a dimension to sum, but lhs and rhs have only that of the nodes or edges")
    return _summed(graph, op, inputs, _EDGE, (graph.num_edges, *((*trailing[:-1], 1) if op == "dot" else trailing)))


def edge_softmax(graph: Graph, scores: Tensor, edges: Any = None, *, by: str = "destination") -> Tensor:
    """Normalise (edges, ...) scores over each node's incoming edges, or with `by="source"` its outgoing ones.

    With the (n,) edge numbers `edges`, only those take part, and the scores and the result are (n, ...).
    """
    check_choice("by", by, ("destination", "source"))
    if edges is not None:
        edges, nodes = (
            checked_ids("edges", edges, graph.num_edges, graph.device),
            (graph.num_sources, graph.num_destinations),
        )
        graph = Graph(graph.sources[edges], graph.destinations[edges], nodes, kernels=graph.kernels)
    _check(graph, "scores", scores, _EDGE)
    flat = scores.reshape(len(scores), math.prod(scores.shape[1:]))
    return _Softmax.apply(graph if by == "destination" else graph.reverse, flat).view(scores.shape)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Graph, scores: Tensor) -> Tensor:
        out = graph._kernels_for(scores).softmax(scores.contiguous(), graph.destinations, graph.num_destinations)
        ctx.graph = graph
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        (out,) = ctx.saved_tensors
        weighted = out * grad
        totals = gspmm(ctx.graph, "copy_rhs", "sum", None, weighted)
        return None, weighted - gsddmm(ctx.graph, "mul", out, totals, "edge")


def _check(graph: Graph, name: str, values: Any, place: Location) -> None:
    if not isinstance(values, Tensor) or not values.is_floating_point():
        raise TypeError(
            f"{name} must be a floating-point tensor, not {getattr(values, 'dtype', type(values).__name__)}"
        )
    if values.device != graph.device:
        raise ValueError(f"{name} is on {values.device}, but the graph is on {graph.device}")
    rows = getattr(graph, f"num_{place.name}s")
    if not values.dim() or (place.types is None and len(values) != rows):
        raise ValueError(f"{name} has shape {tuple(values.shape)}, but needs a row for each of {rows} {place.name}s")


def _aligned(graph: Graph, op: str, **given: tuple[Any, Location]) -> tuple[list[Located], torch.Size]:
    """The inputs that `op` uses, with one type and one number of dimensions, and the broadcast of their rows."""
    names = list(given)[:1] if op == "copy_lhs" else list(given)[1:] if op == "copy_rhs" else list(given)
    for name in names:
        _check(graph, name, *given[name])
    inputs = [Located(*given[name]) for name in names]
    try:
        trailing = torch.broadcast_shapes(*(values.shape[1:] for values, _ in inputs))
    except RuntimeError:
        shapes = " and ".join(f"{name} {tuple(given[name][0].shape)}" for name in names)
        raise ValueError(f"the dimensions after the first do not broadcast: {shapes}") from None
    dtype = torch.promote_types(inputs[0].values.dtype, inputs[-1].values.dtype)
    return [
        Located(values.to(dtype)[(slice(None), *[None] * (1 + len(trailing) - values.dim()))], place)
        for values, place in inputs
    ], trailing


def _summed(graph: Graph, op: str, inputs: list[Located], place: Location, shape: tuple[int, ...]) -> Tensor:
    if op in ("add", "sub"):
        return OPERATORS[op](*(product_sum(graph, place, (shape[0], *each.values.shape[1:]), each) for each in inputs))
    if op == "div":
        inputs = [inputs[0], inputs[1]._replace(values=Reciprocal.apply(inputs[1].values))]
    return product_sum(graph, place, shape, *inputs)


def _extreme(graph: Graph, op: str, inputs: list[Located], trailing: torch.Size, sign: int) -> Tensor:
    """The winning edges are found without gradients. Their messages are then computed again, under autograd."""
    winners = torch.empty(graph.num_destinations, *trailing, dtype=torch.int64, device=graph.device)
    found, left, right = operands(graph, Located(winners, _DESTINATION), *[*inputs, None][:2])
    with torch.no_grad():
        graph._kernels_for(left.values).find_winners(found, op, left, right, sign)
    reached = graph.in_degrees.nonzero().flatten()
    picked = [values.take(_elements(values, rows[winners[reached]])) for values, rows in filter(None, (left, right))]
    return left.values.new_zeros(winners.shape).index_copy(0, reached, OPERATORS[op](*picked) if right else picked[0])


def _elements(values: Tensor, rows: Tensor) -> Tensor:
    """Flat positions in (n, ...) values, for a row number at each element of their broadcast."""
    width = math.prod(values.shape[1:])
    return rows * width + torch.arange(width, device=rows.device).view(values.shape[1:])
