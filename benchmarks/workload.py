"""The speed workload: FB15k-237, batch 1000, 200 uniform negatives a chunk, self-adversarial loss, L3 penalty."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from common import NO_RANKING, data

import kgtrain
from kgtrain.data.loading import load_graph
from kgtrain.parallel.backends import open_backend
from kgtrain.runs.snapshots import fill_tables
from kgtrain.training.plan import make_plan
from kgtrain.training.worker import WorkerGroup

# By model: hidden_dim, gamma and rate, from DGL-KE's FB15k recipes. Rows have 400 floats, and 200 beside a matrix.
RECIPES = {
    "ComplEx": (400, 143, 0.1),
    "DistMult": (400, 143, 0.08),
    "TransE_l2": (400, 19.9, 0.25),
    "TransE_l1": (400, 16, 0.01),
    "RotatE": (200, 12, 0.009),
    "TransR": (200, 8, 0.015),
    "RESCAL": (200, 24, 0.03),
}


def flags(model: str) -> list[object]:
    """For DGL-KE, and for `kgtrain dglke train`."""
    width, gamma, lr = RECIPES[model]
    shape = ["--model_name", model, "--hidden_dim", width, *["-de"] * (model == "RotatE")]
    return [*shape, "-g", gamma, "--lr", lr, "-adv", "--batch_size", 1000, "--neg_sample_size", 200]


def settings(model: str, *overrides: str) -> list[str]:
    """The same work as kgtrain's settings, with its own rules for repeated rows."""
    from kgtrain.dglke.flags import parse
    from kgtrain.dglke.translation import training_config

    config = training_config(parse("train", [*map(str, flags(model)), "--dataset", "fb15k-237"]))
    values = config.flat(given_only=True) | {"train.repeats": "sum", "penalty.distinct": False}
    words = [f"{key}={value}" for key, value in values.items() if not key.startswith(("data.", "parallel."))]
    return list({word.partition("=")[0]: word for word in (*words, *NO_RANKING, *overrides)}.values())


@contextmanager
def ready_workers(overrides: list[str]) -> Iterator[WorkerGroup]:
    """Workers on FB15k-237, for timing steps in this process."""
    config = kgtrain.load_config(None, overrides, data("fb15k-237"))
    plan = make_plan(config, load_graph(config.data, 0))
    with open_backend(plan, Path()) as backend:
        fill_tables(backend.tables, plan.initial_blocks)
        with backend.start_workers({}) as (worker_group, _):
            yield worker_group
