"""The edges that messages pass along."""

from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from kgtrain.kernels import select_message_kernels
from kgtrain.kernels.messages import MessageKernels

# With fewer edges than this, their rows stay in the cache in any order, and a sort costs more than it saves.
_WORTH_SORTING = 2**17


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def checked_ids(name: str, ids: Any, count: int | None, device: torch.device | None = None) -> Tensor:
    """A private (n,) int64 copy of ids that lie in `range(count)`. The kernels check no bounds."""
    ids = torch.as_tensor(ids, device=device)
    if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
        raise TypeError(f"{name} must hold integers, not {ids.dtype}")
    if ids.dim() != 1:
        raise ValueError(f"{name} must have one dimension, not shape {tuple(ids.shape)}")
    ids = ids.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
    if not len(ids):
        return ids
    for extreme in torch.stack(ids.aminmax()).tolist():
        if extreme < 0 or (count is not None and extreme >= count):
            limit = f" for {count} rows" if extreme >= 0 else ""
            raise IndexError(f"{name} holds {extreme}, which is out of range{limit}")
    return ids


class Graph:
    """Edge e runs from `sources[e]` to `destinations[e]`. Edges may repeat, and keep their order in all results.

    `nodes` is their number, or (sources, destinations) for a bipartite graph. Unless given, it is the largest id plus
    one. The graph lives on the device of its ids. `kernels="reference"` runs plain torch on a CPU too.
    """

    def __init__(
        self,
        sources: Any,
        destinations: Any,
        nodes: int | tuple[int, int] | None = None,
        *,
        kernels: Literal["auto", "reference"] = "auto",
    ) -> None:
        check_choice("kernels", kernels, ("auto", "reference"))
        counts = nodes if isinstance(nodes, tuple | list) else (nodes, nodes)
        if len(counts) != 2 or any(count is not None and count < 0 for count in counts):
            raise ValueError(f"nodes must be a count or a pair of counts, not {nodes!r}")
        self.sources = checked_ids("sources", sources, counts[0])
        self.destinations = checked_ids("destinations", destinations, counts[1], self.sources.device)
        if len(self.sources) != len(self.destinations):
            raise ValueError(f"there are {len(self.sources)} sources but {len(self.destinations)} destinations")
        self.num_edges, self.device, self.kernels = len(self.sources), self.sources.device, kernels
        self.num_sources, self.num_destinations = (self._most_nodes() if count is None else count for count in counts)

    def __repr__(self) -> str:
        return f"Graph({self.num_sources} sources, {self.num_destinations} destinations, {self.num_edges} edges)"

    def _most_nodes(self) -> int:
        return int(torch.maximum(self.sources, self.destinations).max()) + 1 if self.num_edges else 0

    @cached_property
    def reverse(self) -> "Graph":
        """The same edges, in the same order, each turned round."""
        return Graph(self.destinations, self.sources, (self.num_destinations, self.num_sources), kernels=self.kernels)

    @cached_property
    def in_degrees(self) -> Tensor:
        """(destinations,) int64"""
        ones = torch.ones_like(self.destinations)
        return ones.new_zeros(self.num_destinations).index_add_(0, self.destinations, ones)

    @cached_property
    def _edges(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each edge's source, number and destination."""
        return self.sources, torch.arange(self.num_edges, device=self.device), self.destinations

    @cached_property
    def _edges_by_destination(self) -> tuple[Tensor, Tensor, Tensor]:
        if self.num_edges < _WORTH_SORTING or self.device.type != "cpu":
            return self._edges
        destinations, order = self.destinations.sort(stable=True)
        return self.sources[order], order, destinations

    def _kernels_for(self, values: Tensor) -> MessageKernels:
        is_fused = values.device.type == "cpu" and values.dtype in (torch.float32, torch.float64)
        return select_message_kernels(self.kernels == "auto" and is_fused)
