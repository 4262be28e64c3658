"""Runs in PyTorch Geometric's environment, with kgtrain on its path: one GAT layer of each, on the edges in a file."""

import json
import sys

import torch
from common import best_times
from torch_geometric.nn import GATConv

from kgtrain.graph import Graph
from kgtrain.models.encoders import attend

edges = torch.load(sys.argv[1])
graph, theirs = Graph(*edges), GATConv(200, 50, heads=4, add_self_loops=False, bias=False)
inputs = torch.randn(graph.num_sources, 200, requires_grad=True)


def ours(rows: torch.Tensor, _edges: torch.Tensor) -> torch.Tensor:
    projected = theirs.lin(rows).view(len(rows), 4, 50)
    terms = ((projected * attention).sum(-1) for attention in (theirs.att_src, theirs.att_dst))
    return attend(graph, projected, *terms, None)[0].flatten(1)


difference = float((ours(inputs, edges) - theirs(inputs, edges)).detach().abs().max())
times = best_times(*(lambda layer=layer: layer(inputs, edges).square().sum().backward() for layer in (ours, theirs)))
print(
    json.dumps(
        {
            "kgtrain_ms": 1e3 * times[0],
            "geometric_ms": 1e3 * times[1],
            "ratio": times[1] / times[0],
            "difference": difference,
        }
    )
)
