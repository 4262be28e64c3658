"""The simulated GPUs, with a step that leaves a record of the queue's work in the tables. `main` reads that.

The model is a TuckER, because every step uses each row of its core. Accumulators are so large that an update adds the
negated gradient. Worker w adds 1 to column w of a row for each use. So its column of the core counts the steps that
each owner has applied, and the next step sees how many are missing. It adds 1 to a further column for that number.
"""

import json
import os
from pathlib import Path

import torch
from simulated_gpu import ACCELERATOR  # noqa: F401
from support import settings

import kgtrain
import kgtrain.training.worker
from kgtrain.data.loading import load_graph
from kgtrain.kernels.types import RowRules
from kgtrain.parallel.backends import open_backend
from kgtrain.parallel.shards.exchange import Exchange
from kgtrain.runs.snapshots import fill_rows
from kgtrain.tables.traced import TracedTable
from kgtrain.training.plan import make_plan
from kgtrain.training.sampler import Sampler

MOST_WORKERS, LR = 4, 2.0**20
RECIPE = "model.name=tucker", "model.dim=8", "model.relation_dim=4", "train.schedule=constant", f"train.lr={LR}"
RECIPE += "train.batch_size=8", "negatives.count=4", "train.optimizer=adagrad"


class Probe:
    def __init__(self, config, model, layout, stores, kernels, frozen):
        self.tables = {name: TracedTable(store, kernels, RowRules()) for name, store in stores.items()}
        self.worker, self.taken = kernels.device.index, torch.zeros((), device=kernels.device)

    def __call__(self, inputs, stored, around):
        is_real = inputs.entities.weights.any()
        for name, table in self.tables.items():
            lookup = table.lookup(inputs.uses[name], stored[name])
            rows, grad = lookup.take("rows", range(len(stored[name].ids)), 1)
            columns = torch.arange(rows.shape[2], device=rows.device)
            added = columns == self.worker
            if name == "core":
                added = added | (columns == MOST_WORKERS + (self.taken - rows[0, :, self.worker].min()).round())
            grad.copy_(-(added & is_real).float().expand_as(grad))
            table.update(lookup, stored[name])
        self.taken += is_real


def start_too_small(exchange, *arguments, start=Exchange.__init__):
    start(exchange, *arguments)
    exchange._needs.fill_(1)
    exchange._enlarge()


kgtrain.training.worker.Step = Probe
if "PROBE_SMALL_SEGMENTS" in os.environ:
    Exchange.__init__ = start_too_small


def uses_by_worker(plan, rounds):
    """(entities, MOST_WORKERS) from the batches alone. Each worker takes consecutive steps of a round."""
    counts, workers = torch.zeros(plan.placements["entity"].rows, MOST_WORKERS), plan.config.parallel.workers
    sampler = Sampler(next(plan.division.shares(plan.graph)), plan.config, plan.model)
    for steps in rounds:
        for worker in range(workers):
            for batch in sampler.batches(steps[len(steps) * worker // workers : len(steps) * (worker + 1) // workers]):
                counts[:, worker] += batch.ids("entity").bincount(minlength=len(counts))
    return counts


def main(data, *overrides):
    """Prints how many counts are wrong, and how many steps missed 0, 1, ... others."""
    config = kgtrain.load_config(None, settings(*RECIPE, *overrides), data)
    plan = make_plan(config, load_graph(config.data, 0))
    steps = range(plan.total_steps)
    rounds = steps[:4], steps[4:-10], steps[-10:]
    with open_backend(plan, Path()) as backend:
        for name, (_, accumulators) in backend.tables.items():
            fill_rows(accumulators, [torch.full(accumulators.shape, (LR * plan.model.tables[name].lr_share) ** 2)])
        with backend.start_workers({}) as (worker_group, _):
            for each in rounds:
                worker_group.run(each)
        entity, core = (backend.tables[name].weights[0 : plan.placements[name].rows] for name in ("entity", "core"))
    wrong = (entity[:, :MOST_WORKERS].round() != uses_by_worker(plan, rounds)).sum()
    wrong += (core[:, :MOST_WORKERS].round().sum(1) != len(steps)).sum()
    print(json.dumps({"wrong": int(wrong), "missed": core[0, MOST_WORKERS:].round().tolist()}))
