"""One trial: a few steps on scratch tables, against the same steps with the reference kernels.

As a program, it reads trials from standard input and prints a line of JSON for each.
"""

import faulthandler
import json
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.schema import Config
from kgtrain.data.graph import KnowledgeGraph, names_array
from kgtrain.kernels.devices import CPU, accelerator, bus_for, using
from kgtrain.kernels.processor import threads
from kgtrain.kernels.types import Comparator
from kgtrain.parallel.backend import Machine
from kgtrain.parallel.memory import SharedMemory
from kgtrain.runs.snapshots import fill_tables
from kgtrain.training.placement import worker_device
from kgtrain.training.plan import Plan, make_plan
from kgtrain.training.recipe import build_model
from kgtrain.training.worker import WorkerGroup

_ENTITIES, _RELATIONS, _TRIPLES = 3000, 12, 20_000
# A block of four steps, and then one of a single step.
_STEPS = 5
# Accumulators start above zero, so that rounding cannot turn a first step around.
_FIRST_ACCUMULATOR = 1e-7
_TIMED_SECONDS = 0.3
_HUNG_SECONDS = 600
_AS_REFERENCE: dict[str, Any] = {"train.kernels": "reference", "train.precision": "fp32"}
_AS_REFERENCE |= {"parallel.pin_table": False, "parallel.cuda_graph": False, "parallel.partition_relations": False}


def _scratch_graph() -> KnowledgeGraph:
    """One hub and one relation fill much of each batch, as in real graphs."""
    random = np.random.default_rng(0)
    heads = np.arange(_TRIPLES) % _ENTITIES
    relations, tails = (random.random((2, _TRIPLES)) ** [[3], [8]] * [[_RELATIONS], [_ENTITIES]]).astype(int)
    names = names_array([str(number) for number in range(_ENTITIES)])
    return KnowledgeGraph(names, names[:_RELATIONS], np.stack([heads, relations, tails], axis=1).astype(np.int32))


def _scaled(config: Config) -> Config:
    """With scores near 1. Far from it a loss is flat, and would hide a wrong gradient."""
    model = build_model(config)
    power = {Comparator.DOT: 0.25, Comparator.L2: 0.5}.get(model.comparator, 1.0)
    init = model.dim**-power
    scales = {"model.init": init, "model.gamma": 2.0, "model.phase_scale": 1 / init, "train.lr": init / 20}
    return config.updated(scales | {"train.matrix_lr_share": 0.1, "train.schedule": "linear"})


@contextmanager
def _ready(plan: Plan) -> Iterator[tuple[WorkerGroup, list[Tensor]]]:
    """Workers before their first step, and the arrays that they train."""
    with tempfile.TemporaryDirectory() as folder, Machine(plan, Path(folder)) as backend, threads(1):
        fill_tables(backend.tables, plan.initial_blocks)
        for table in backend.tables.values():
            table.accumulators.fill_(_FIRST_ACCUMULATOR)
        with backend.start_workers({}) as (worker_group, _):
            yield worker_group, [array for table in backend.tables.values() for array in table]


def _effects(worker_group: WorkerGroup, arrays: list[Tensor]) -> list[Tensor]:
    """The loss of the first steps, and how far they move each array."""
    before = [array.to(CPU, copy=True) for array in arrays]
    (totals,) = worker_group.run(range(_STEPS))
    return [torch.tensor(totals.loss), *(array.to(CPU) - old for array, old in zip(arrays, before, strict=True))]


def _examples_per_second(worker_group: WorkerGroup) -> float:
    steps = _STEPS
    while True:
        started = time.perf_counter()
        (totals,) = worker_group.run(range(steps))
        if (seconds := time.perf_counter() - started) > _TIMED_SECONDS / 2:
            return totals.examples / seconds
        steps *= 2


def _insist(config: Config, device: torch.device) -> None:
    """Raise where a worker has fallen back to a plainer way, which would pass in place of the one on trial.

    It opens a context, so it must wait until any worker process has let go of the card.
    """
    with using(device):
        if config.train.kernels != "reference":
            accelerator().kernels(device, False)
        if config.parallel.pin_table:
            with SharedMemory() as memory, bus_for(device).pinned(memory.zeros((1,))):
                pass


def run_trial(settings: dict[str, Any], is_timed: bool) -> dict[str, Any]:
    """Gives the largest relative `difference` of any effect, and `examples_per_second`."""
    config, graph = _scaled(Config().updated(settings)), _scratch_graph()
    with _ready(plan := make_plan(config, graph)) as (worker_group, arrays):
        found, rate = _effects(worker_group, arrays), _examples_per_second(worker_group) if is_timed else None
    if (device := worker_device(config, 0)) != CPU:
        _insist(plan.config, device)
    alone = {"parallel.updaters": 0, "parallel.table": "host" if device == CPU else "device"}
    with _ready(make_plan(config.updated(_AS_REFERENCE | alone), graph)) as (worker_group, arrays):
        expected = _effects(worker_group, arrays)
    errors = [
        (ours - theirs).norm() / theirs.norm().clamp(min=1e-30) for ours, theirs in zip(found, expected, strict=True)
    ]
    return {"difference": torch.stack(errors).nan_to_num(math.inf).max().item(), "examples_per_second": rate}


def main() -> None:
    trials, is_timed = json.load(sys.stdin)
    for settings in trials:
        faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
        print(json.dumps(run_trial(settings, is_timed)), flush=True)


if __name__ == "__main__":
    main()
