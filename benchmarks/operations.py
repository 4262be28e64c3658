"""Counts what a block of steps asks of a GPU, without one. `gpu.py operations` runs it in Triton's interpreter.

An operation is a Triton launch, or a call to torch that is neither a view nor a bare allocation. The bytes are those of
torch's results and of the kernels' unmasked stores. The latter come from an even sample of each launch's programs.
"""

import math
from collections import Counter
from typing import Any

import torch
import workload
from common import data, report
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpreterBuilder

import kgtrain
from kgtrain.data.loading import load_graph
from kgtrain.devices.cards import Card
from kgtrain.devices.choosing import CPU
from kgtrain.kernels.gpu import TritonKernels
from kgtrain.tables.store import RowStore, TableData
from kgtrain.training.defaults import with_defaults
from kgtrain.training.plan import make_plan
from kgtrain.training.sampler import Sampler
from kgtrain.training.worker import Worker

H100 = Card("H100", (9, 0), ["sm_90"], 80 * 10**9, False, "")
SAMPLED_PROGRAMS = 50
COUNTS: Counter[str] = Counter()


class TorchCounter(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **options or {})
        if not (function.is_view or function.overloadpacket.__name__.startswith(("empty", "_unsafe_view"))):
            written = sum(tensor.nbytes for tensor in tree_leaves(result) if isinstance(tensor, Tensor))
            COUNTS.update(operations=1, bytes=written)
        return result


class CountingKernels(TritonKernels):
    """Every step stores about as much, so each launch is interpreted only the first time that it is seen."""

    def __init__(self, bf16: bool) -> None:
        super().__init__(CPU, bf16=bf16)
        self._stored: dict[object, float] = {}

    def matmul(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        assert left.dtype == right.dtype  # A conversion would be an operation.
        COUNTS.update(operations=1, bytes=out.nbytes)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        key = kernel, grid, *(tuple(part.shape) for part in arguments if isinstance(part, Tensor)), *constants.values()
        if key not in self._stored:
            with _disable_current_modes():
                self._stored[key] = _stored_bytes(kernel, grid, arguments, constants)
        COUNTS.update(operations=1, bytes=self._stored[key])


def _stored_bytes(kernel: Any, grid: tuple[int, ...], arguments: Any, constants: Any) -> float:
    sampled, sizes = min(grid[0], max(5, SAMPLED_PROGRAMS // math.prod(grid[1:]))), []
    store, set_program = InterpreterBuilder.create_masked_store, InterpreterBuilder.set_grid_idx

    def note(builder: Any, pointers: Any, values: Any, mask: Any, *_: Any, **__: Any) -> None:
        sizes.append(int(mask.data.sum()) * pointers.get_element_ty().primitive_bitwidth // 8)

    def spread(builder: Any, x: int, y: int, z: int) -> None:
        builder.grid_idx = (2 * x + 1) * grid[0] // (2 * sampled), y, z

    InterpreterBuilder.create_masked_store, InterpreterBuilder.set_grid_idx = note, spread
    try:
        kernel[(sampled, *grid[1:])](*arguments, **constants)
    finally:
        InterpreterBuilder.create_masked_store, InterpreterBuilder.set_grid_idx = store, set_program
    return sum(sizes) * grid[0] / sampled


def count(name: str, settings: list[str]) -> None:
    given = kgtrain.load_config(None, [*settings, "parallel.table=device"], data("fb15k-237"))
    graph = load_graph(given.data, 0)
    plan = make_plan(
        with_defaults(given, graph, H100).updated({"parallel.devices": "cpu", "parallel.workers": 1}), graph
    )
    config = plan.config.updated({"parallel.devices": [0], "parallel.table": "device"})
    kernels = CountingKernels(bf16=config.train.precision != "fp32")
    stores = {
        name: RowStore(TableData(*map(torch.zeros, table.shapes)), kernels) for name, table in plan.placements.items()
    }
    sampler = Sampler(next(plan.division.shares(graph)), config, plan.model)
    worker = Worker(config, plan.model, sampler, stores, kernels, plan.total_steps)
    worker.warm_up()
    steps = sampler.steps_per_block
    COUNTS.clear()
    with TorchCounter():
        worker.run(range(steps))
    report(name, operations=COUNTS["operations"] / steps, megabytes=COUNTS["bytes"] / steps / 1e6, block=steps)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for model in ("ComplEx", "TransE_l2", "RotatE", "RESCAL", "TransR"):
        count(f"speed workload, {model}", workload.settings(model))
    count("speed workload, TuckER", workload.settings("RESCAL", "model.name=tucker"))
    for model in ("complex", "rescal", "tucker", "transr"):
        count(f"FB15k-237 with no config, {model}", [f"model.name={model}"])
