"""Message passing with exact gradients. docs/message-passing.md is the manual."""

from kgtrain.graph.operations import edge_softmax, gsddmm, gspmm
from kgtrain.graph.structure import Graph

__all__ = ["Graph", "edge_softmax", "gsddmm", "gspmm"]
