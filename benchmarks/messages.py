"""Message passing over FB15k-237 with inverse edges, at width 200, forward and backward."""

import re
import sysconfig
from collections.abc import Callable
from pathlib import Path

import torch
from common import ROOT, best_times, data, main, peer, report, run
from torch import Tensor

from kgtrain.config.schema import DataConfig
from kgtrain.data.loading import load_graph
from kgtrain.graph import Graph, gspmm


def _edges() -> tuple[Tensor, Tensor, Tensor]:
    heads, relations, tails = torch.tensor(load_graph(DataConfig(path=str(data("fb15k-237"))), 0).train).long().T
    return torch.cat([heads, tails]), torch.cat([tails, heads]), torch.cat([2 * relations, 2 * relations + 1])


def _extra_bytes(function: Callable[[], None]) -> int:
    def status(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status("VmRSS")
    function()
    return status("VmHWM") - before


def relational() -> None:
    """`gspmm` with edge types against torch's gather and `index_add_`."""
    sources, destinations, types = _edges()
    graph = Graph(sources, destinations)
    nodes, table = (torch.randn(rows, 200, requires_grad=True) for rows in (graph.num_sources, int(types.max()) + 1))

    def ours() -> None:
        gspmm(graph, "mul", "sum", nodes, table, edge_types=types).square().sum().backward()

    def plain() -> None:
        messages = nodes.index_select(0, sources) * table.index_select(0, types)
        torch.zeros_like(nodes).index_add_(0, destinations, messages).square().sum().backward()

    gspmm(Graph([0], [0]), "mul", "sum", nodes[:1], table, edge_types=[0]).sum().backward()  # Loads the kernels.
    memory, times = [_extra_bytes(ours), _extra_bytes(plain)], best_times(ours, plain)
    report("time", kgtrain_ms=1e3 * times[0], torch_ms=1e3 * times[1], ratio=times[1] / times[0])
    report("extra memory", kgtrain_mb=memory[0] / 1e6, torch_mb=memory[1] / 1e6, share=memory[0] / memory[1])


def attention() -> None:
    """One GAT layer of four heads against PyTorch Geometric's `GATConv`, in one process."""
    torch.save(torch.stack(_edges()[:2]), "edges.pt")
    path = f"{ROOT}:{ROOT / 'benchmarks'}:{sysconfig.get_path('purelib')}"
    report(
        "GAT",
        **run(
            [peer("PEERS_ENV", "python"), ROOT / "benchmarks/peers/with_geometric.py", "edges.pt"], PYTHONPATH=path
        ).json,
    )


if __name__ == "__main__":
    main(__doc__, relational, attention)
