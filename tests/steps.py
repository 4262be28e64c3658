"""A worker on a small graph, for tests that look inside one step."""

import torch
from support import settings

import kgtrain
from kgtrain.data.loading import load_graph
from kgtrain.kernels.trees import moved
from kgtrain.tables.store import RowStore, TableData
from kgtrain.training.plan import make_plan
from kgtrain.training.sampler import Sampler
from kgtrain.training.worker import Worker

_BASE = ["model.dim=10", "train.batch_size=15", "negatives.chunk=5", "negatives.count=7", "penalty.weight=0.05"]
_BASE += ["model.gamma=2", "model.phase_scale=1.5", "train.optimizer=row_adagrad", "loss.relation_weight=0"]
_BASE += ["train.matrix_lr_share=0.5", "train.lr=0.1"]
_BASE += ["model.dropout=0", "model.reciprocal=true", "loss.name=softmax", "loss.adversarial_temperature=0"]


def make_sampler(data, *overrides, device="cpu", as_on_gpu=False):
    config = kgtrain.load_config(None, settings(*_BASE, *overrides), data)
    plan = make_plan(config, load_graph(config.data, 0))
    if as_on_gpu:
        plan.config = plan.config.updated({"parallel.devices": [0], "parallel.table": "device"})
    return Sampler(moved(next(plan.division.shares(plan.graph)), device), plan.config, plan.model), plan


def make_worker(data, kernels, *overrides):
    """Accumulators start above zero, so that rounding cannot flip the direction of a first step."""
    device = kernels.device if kernels.device.type == "cuda" else "cpu"
    sampler, plan = make_sampler(data, *overrides, device=device, as_on_gpu=kernels.name == "triton")
    generator, tables = torch.Generator().manual_seed(0), {}
    for name, table in plan.placements.items():
        weights = torch.randn(table.shapes[0], generator=generator) * 0.4
        accumulators = torch.full(table.shapes[1], 1e-4)
        tables[name] = TableData(weights.to(kernels.device), accumulators.to(kernels.device))
    stores = {name: RowStore(table, kernels) for name, table in tables.items()}
    return Worker(plan.config, plan.model, sampler, stores, kernels, plan.total_steps), tables


def step_once(worker):
    """The first step's loss and batch."""
    (totals,) = worker.run(range(1))
    return totals.loss / worker.config.train.batch_size, next(worker.sampler.batches(range(1)))
