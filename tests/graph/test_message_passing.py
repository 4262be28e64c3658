"""Every combination against a dense oracle, on seeded random graphs."""

import itertools

import pytest
import torch
from torch.autograd import gradcheck
from torch.testing import assert_close

from kgtrain.graph import Graph, edge_softmax, gsddmm, gspmm

OPS = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "copy_lhs": lambda a, b: a,
    "copy_rhs": lambda a, b: b,
    "dot": lambda a, b: (a * b).sum(-1, keepdim=True),
}
SHAPES = [((), ()), ((3,), (3,)), ((2, 3), (2, 1)), ((1, 3), (2, 1)), ((3,), (2, 3)), ((), (2,)), ((2, 1, 19), (3, 1))]
TARGETS = ("source", "edge", "destination")


@pytest.fixture(params=["auto", "reference"])
def graphs(request):
    """Bipartite, with repeats and bare nodes; with self-loops; without edges."""
    torch.manual_seed(0)
    edges = [
        (torch.randint(3, (11,)), torch.randint(1, 4, (11,)), (4, 6)),
        ([0, 1, 2, 2], [0, 2, 2, 1], 3),
        ([], [], 2),
    ]
    return [Graph(*parts, kernels=request.param) for parts in edges]


def values(rows, shape):
    return (torch.rand(rows, *shape, dtype=torch.float64) + 0.5).requires_grad_()


def rows_of(graph, target):
    return {"source": graph.sources, "edge": range(graph.num_edges), "destination": graph.destinations}[target]


def assert_same_gradients(actual, expected, inputs):
    assert_close(actual, expected)
    seed = torch.randn_like(actual)
    grads = (torch.autograd.grad(out, inputs, seed, materialize_grads=True) for out in (actual, expected))
    assert_close(*grads)


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("op", list(OPS)[:-1])
def test_gspmm(graphs, op, reduce, typed):
    reducer = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}[reduce]
    for graph, (left, right) in itertools.product(graphs, SHAPES):
        types = torch.randint(3, (graph.num_edges,)) if typed else None
        x, w = values(graph.num_sources, left), values(4 if typed else graph.num_edges, right)

        def function(x, w, graph=graph, types=types):
            return gspmm(graph, op, reduce, x, w, edge_types=types)

        nothing, expected = 0 * OPS[op](x[0], w.sum(0) + 1), []
        for node in range(graph.num_destinations):
            edges = [edge for edge in range(graph.num_edges) if graph.destinations[edge] == node]
            messages = [OPS[op](x[graph.sources[edge]], w[types[edge] if typed else edge]) for edge in edges]
            expected.append(reducer(torch.stack(messages), 0) if messages else nothing)
        assert_same_gradients(function(x, w), torch.stack(expected), (x, w))
        assert not graph.num_edges or gradcheck(function, (x, w), fast_mode=True)


@pytest.mark.parametrize("op", OPS)
def test_gsddmm(graphs, op):
    for graph, targets, shapes in itertools.product(graphs[::2], itertools.product(TARGETS, repeat=2), SHAPES[1:]):
        a, b = (values(getattr(graph, f"num_{target}s"), shape) for target, shape in zip(targets, shapes, strict=True))
        actual = gsddmm(graph, op, a, b, *targets)
        if not graph.num_edges:
            assert actual.shape == (0, *OPS[op](a.sum(0), b.sum(0)).shape)
            continue
        pairs = zip(*(rows_of(graph, target) for target in targets), strict=True)
        assert_same_gradients(actual, torch.stack([OPS[op](a[i], b[j]) for i, j in pairs]), (a, b))
        assert gradcheck(lambda a, b, g=graph, t=targets: gsddmm(g, op, a, b, *t), (a, b), fast_mode=True)


@pytest.mark.parametrize("by", ["destination", "source"])
@pytest.mark.parametrize("edges", [None, [3, 0, 2]])
@pytest.mark.parametrize("shape", [(), (3,), (2, 1)])
def test_edge_softmax(graphs, by, edges, shape):
    assert edge_softmax(graphs[2], torch.zeros(0, *shape)).shape == (0, *shape)
    for graph in graphs[:2]:
        nodes = rows_of(graph, by)[edges or slice(None)]
        scores = values(len(nodes), shape)
        expected = torch.stack(
            [own.exp() / scores[nodes == n].exp().sum(0) for n, own in zip(nodes, scores, strict=True)]
        )
        assert_same_gradients(edge_softmax(graph, scores + 1e4, edges, by=by), expected, scores)
        assert gradcheck(lambda scores, graph=graph: edge_softmax(graph, scores, edges, by=by), scores)


def test_a_graph_large_enough_to_be_sorted_matches_index_add(graphs):
    sources, destinations, types = torch.randint(50, (3, 2**17 + 5))
    graph, x, w = Graph(sources, destinations, kernels=graphs[0].kernels), values(50, (40,)), values(50, (40,))
    messages, zeros = x[sources] * w[types], torch.zeros_like(x)
    largest = zeros.scatter_reduce(0, destinations[:, None].expand_as(messages), messages, "amax")
    assert_close(gspmm(graph, "mul", "max", x, w, edge_types=types), largest)
    total = zeros.index_add(0, destinations, messages)
    assert_same_gradients(gspmm(graph, "mul", "sum", x, w, edge_types=types), total, (x, w))


def test_a_tie_has_one_winner_and_a_nan_is_not_hidden(graphs):
    graph, x = Graph([0, 1, 2, 1], [0, 0, 1, 1], kernels=graphs[0].kernels), torch.tensor([1, 1, torch.nan])
    out = gspmm(graph, "copy_lhs", "max", x.requires_grad_())
    assert_close(out, torch.tensor([1, torch.nan, 0]), equal_nan=True)
    assert torch.autograd.grad(out[0], x)[0].tolist() == [1, 0, 0]


def test_dividing_by_the_sums_of_nodes_without_edges_keeps_gradients_finite(graphs):
    weights = values(11, ())
    assert gradcheck(
        lambda w: gsddmm(graphs[0], "div", w, gspmm(graphs[0], "copy_rhs", "sum", None, w), "edge"), weights
    )
    totals = torch.zeros(6).index_fill(0, graphs[0].destinations, 2).requires_grad_()
    assert torch.autograd.grad(gsddmm(graphs[0], "div", weights, totals, "edge").sum(), totals)[0].isfinite().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: Graph([0, 5], [0, 0], 3), "5, which is out of range"),
        (lambda g: Graph([0], [-1]), "-1, which is out of range"),
        (lambda g: Graph([0.5], [0]), "integers"),
        (lambda g: Graph([0], [0, 1]), "1 sources but 2 destinations"),
        (lambda g: gspmm(g, "pow", "sum"), "op must be"),
        (lambda g: gspmm(g, "mul", "sum", torch.ones(3)), "edge_values must be"),
        (lambda g: gspmm(g, "copy_lhs", "sum", torch.ones(2)), "each of 3 sources"),
        (lambda g: gspmm(g, "mul", "sum", torch.ones(3, 2), torch.ones(2, 5)), "do not broadcast"),
        (lambda g: gspmm(g, "mul", "sum", torch.ones(3), torch.ones(4), edge_types=[0, 4]), "out of range for 4"),
        (lambda g: gspmm(g, "mul", "sum", torch.ones(3), torch.ones(4), edge_types=[0]), "1 entries"),
        (lambda g: edge_softmax(g, torch.ones(1), [2]), "out of range"),
        (lambda g: edge_softmax(g, torch.ones(3)), "each of 2 edges"),
    ],
)
def test_bad_input_is_a_clear_error(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call(Graph([0, 2], [1, 1]))
