"""What a trial can compare with the reference. Each gives the largest relative difference, and may give a rate."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.checking.scratch import copy_of, scaled, scratch_tables
from kgtrain.config.schema import Config
from kgtrain.devices.choosing import CPU, bus_for, using
from kgtrain.kernels import tuned_gpu_kernels
from kgtrain.kernels.reference import Kernels
from kgtrain.kernels.trees import moved
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.models.tables import ENTITY
from kgtrain.parallel.backend import Backend
from kgtrain.parallel.memory import SharedMemory
from kgtrain.ranking.evaluation import Evaluation, Protocol
from kgtrain.ranking.scorer import Scorer
from kgtrain.runs.snapshots import arrays_of, fill_rows
from kgtrain.training.placement import worker_device
from kgtrain.training.plan import Plan, make_plan
from kgtrain.training.sampler import Sampler
from kgtrain.training.worker import WorkerGroup

# A block of four steps, and then one of a single step.
_STEPS = 5
# Accumulators start above zero, so that rounding cannot turn a first step around.
_FIRST_ACCUMULATOR = 1e-7
# An accumulator that starts this many times above its growth makes the order of its updates irrelevant.
_INERTIA = 1e4
_RANKED_TRIPLES = 256
_AS_REFERENCE: dict[str, Any] = {"train.kernels": "reference", "train.precision": "fp32", "parallel.workers": 1}
_AS_REFERENCE |= {f"parallel.{name}": 0 for name in ("pin_table", "cuda_graph", "partition_relations", "updaters")}
_ON_HOST = {"parallel.devices": "cpu", "parallel.table": "host"}

Arrays = Mapping[str, Tensor]


class Result(NamedTuple):
    difference: float
    examples_per_second: float | None = None


def step(config: Config, graph: KnowledgeGraph, seconds: float) -> Result:
    """A few steps of one worker that waits for each update, against those of the reference kernels on its device."""
    plan = make_plan(scaled(config), graph)
    start = _initial_arrays(plan)
    found, rate = _effects(plan, start, _STEPS, seconds)
    _insist(plan.config)
    alone = _ON_HOST if config.parallel.devices == "cpu" else {"parallel.table": "device"}
    expected, _ = _effects(make_plan(plan.config.updated(_AS_REFERENCE | alone), graph), start, _STEPS)
    return Result(_difference(found, expected), rate)


def queue(config: Config, graph: KnowledgeGraph, seconds: float) -> Result:
    """Workers and updaters at full speed, against one worker on the host.

    The rows move so little that staleness and order do not matter. What remains is whether each gradient arrives once.
    """
    plan = make_plan(scaled(config).updated({"train.schedule": "constant"}), graph)
    alone = make_plan(plan.config.updated(_AS_REFERENCE | _ON_HOST), graph)
    parallel, start = plan.config.parallel, _initial_arrays(plan)
    steps = parallel.workers * 2 * (min(parallel.queue_depth, 7) + 1) + 1  # Each slot is used again, and some idle.
    moves, _ = _effects(alone, start, steps)
    weights = {name: start[name] for name in plan.placements}
    start = weights | {name: _INERTIA * (start[name] + moves[name]) for name in start if name not in weights}
    (found, rate), (expected, _) = _effects(plan, start, steps, seconds), _effects(alone, start, steps)
    _insist(plan.config)
    return Result(_difference(found, {name: expected[name] for name in ("loss", *weights)}), rate)


def sampler(config: Config, graph: KnowledgeGraph, seconds: float) -> Result:
    """Batches that the device draws, against the host's."""
    plan, device = make_plan(config, graph), worker_device(config, 0)
    share = next(plan.division.shares(graph))

    def drawn_on(place: torch.device) -> list[Tensor]:
        steps = torch.arange(8, device=place) * 10**4  # of different epochs
        block = moved(Sampler(moved(share, place), plan.config, plan.model).block(steps), CPU)
        return [*block.table_ids.values(), *(part for part in block if isinstance(part, Tensor))]

    with using(device):
        pairs = zip(drawn_on(device), drawn_on(CPU), strict=True)
    agree = (torch.allclose(a, b, atol=1e-5) if a.is_floating_point() else torch.equal(a, b) for a, b in pairs)
    return Result(float(not all(agree)))


def ranking(config: Config, graph: KnowledgeGraph, seconds: float) -> Result:
    """Ranks with ties among them, against the host's. Its rate is of queries."""
    plan = make_plan(scaled(config), graph)
    arrays = _initial_arrays(plan)
    arrays[ENTITY][1::5] = arrays[ENTITY][0]
    task = Evaluation(graph, graph.train[:_RANKED_TRIPLES], "train", Protocol()).task
    with scratch_tables(plan) as backend:
        _fill(backend, arrays)
        with backend.whole_model() as model:
            backend.count_ahead(model, task, lambda: None)  # This compiles the kernels.
            started = time.perf_counter()
            found = backend.count_ahead(model, task, lambda: None)
            rate = len(found) / (time.perf_counter() - started)
    _insist(plan.config)
    return Result(float(np.any(found != task.count_ahead(Scorer(plan.model, arrays, Kernels(CPU))))), rate)


def speed(config: Config, graph: KnowledgeGraph, seconds: float) -> Result:
    """It compares nothing, and so needs no first values. That matters for a large table."""
    with scratch_tables(make_plan(config, graph)) as backend, backend.start_workers({}) as (worker_group, _):
        return Result(0.0, _examples_per_second(worker_group, seconds))


COMPARISONS: dict[str, Callable[[Config, KnowledgeGraph, float], Result]] = {
    each.__name__: each for each in (step, queue, sampler, ranking, speed)
}


def _initial_arrays(plan: Plan) -> dict[str, Tensor]:
    weights = {name: torch.cat(list(plan.initial_blocks(name))) for name in plan.placements}
    shapes = {f"{name}.accumulators": table.shapes[1] for name, table in plan.placements.items()}
    return weights | {name: torch.full(shape, _FIRST_ACCUMULATOR) for name, shape in shapes.items()}


def _fill(backend: Backend, arrays: Arrays) -> None:
    for name, target in arrays_of(backend.tables).items():
        fill_rows(target, [arrays[name]])


def _effects(plan: Plan, start: Arrays, steps: int, seconds: float = 0) -> tuple[dict[str, Tensor], float | None]:
    """The loss of the first steps and how far they move each array. With `seconds`, also the rate after them."""
    with scratch_tables(plan) as backend:
        _fill(backend, start)
        with backend.start_workers({}) as (worker_group, _):
            loss = torch.tensor(sum(totals.loss for totals in worker_group.run(range(steps))))
            moves = {name: array - start[name] for name, array in copy_of(backend).items()}
            return {"loss": loss} | moves, _examples_per_second(worker_group, seconds) if seconds else None


def _examples_per_second(worker_group: WorkerGroup, seconds: float) -> float:
    steps = 4 * worker_group.size
    while True:
        started = time.perf_counter()
        examples = sum(totals.examples for totals in worker_group.run(range(steps)))
        if (taken := time.perf_counter() - started) > seconds / 2:
            return examples / taken
        steps *= 2


def _difference(found: Arrays, expected: Arrays) -> float:
    errors = [(found[name] - right).norm() / right.norm().clamp(min=1e-30) for name, right in expected.items()]
    return torch.stack(errors).nan_to_num(math.inf).max().item()


def _insist(config: Config) -> None:
    """Raise where a worker has fallen back to a plainer way, which would pass in place of the one on trial.

    It opens a context, so it must wait until any worker process has let go of the card.
    """
    if (device := worker_device(config, 0)) == CPU:
        return
    with using(device):
        if config.train.kernels != "reference":
            tuned_gpu_kernels(device, False)
        if config.parallel.pin_table:
            with SharedMemory() as memory, bus_for(device).pinned(memory.zeros((1,))):
                pass
