"""The cost of serving a recommender, in CPU time on one core."""

import os
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from common import KGTRAIN, NO_RANKING, ONE_WORKER, main, report, run

import kgtrain
from kgtrain.devices.processor import threads
from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.cpu.products import multiply

ITEMS, TOP, DIM, EVENTS_OF_A_USER, TASTES = 100_000, 20, 64, 10, 100


def trained(users: int) -> list[str]:
    """Writes the folder `run`, and gives the users' names. Each user keeps to one taste, and every item has a user."""
    generator, events = np.random.default_rng(0), users * EVENTS_OF_A_USER
    heads = np.arange(events) % users
    tails = (generator.random(events) ** 2 * (ITEMS // TASTES)).astype(int) * TASTES + heads % TASTES
    tails[:ITEMS] = np.arange(ITEMS)
    names = [f"user::{number}" for number in range(users)]
    items = pa.array([f"item::{number}" for number in range(ITEMS)])
    triples = pa.table({"head": pa.array(names).take(heads), "relation": ["likes"] * events, "tail": items.take(tails)})
    settings = [
        *ONE_WORKER,
        *NO_RANKING,
        f"model.dim={DIM}",
        "train.epochs=1",
        "negatives.count=32",
        "data.type_separator=::",
    ]
    kgtrain.train(kgtrain.load_config(None, settings), "run", data={"train": triples})
    return names


def timed(work: Callable[[], object]) -> float:
    """Seconds of CPU time."""
    started = time.process_time()
    work()
    return time.process_time() - started


def bare_products(queries: np.ndarray, items: np.ndarray) -> Callable[[], None]:
    """All scores, into one reused block. The product and the block's shape are the fastest of a few on a sample."""
    left, right, buffers = torch.tensor(queries)[None], torch.tensor(items)[None], Buffers(torch.device("cpu"))
    libraries = (
        lambda some, others, out: torch.matmul(some, others, out=out),
        lambda some, others, out: np.matmul(some.numpy(), others.numpy(), out=out.numpy()),
        lambda some, others, out: multiply(some, others, out, buffers, bf16=False),  # kgtrain's own
    )

    def products(library: Callable[..., object], columns: int, count: int) -> None:
        for some in left[:, :count].split(1024, dim=1):
            for others in right.split(columns, dim=1):
                library(some, others.mT, buffers.get("scores", 1, some.shape[1], others.shape[1]))

    ways = product(libraries, (960, 4032))
    best = min(ways, key=lambda way: min(timed(lambda: products(*way, 1024)) for _ in range(2)))
    return lambda: products(*best, len(queries))


def compare_with_products(users: int) -> list[str]:
    names, model = trained(users), kgtrain.load("run", "cpu")
    items = model.entity_vectors()[np.array(model.types) == "item"]
    bare = bare_products(model.query_vectors(names, "likes"), items)
    kgtrain.load("run", "cpu").predict(names[:100], "likes", top=TOP)  # This loads the kernels.

    def predict() -> None:
        assert len(kgtrain.load("run", "cpu").predict(names, "likes", top=TOP, rerank=False)) == TOP * users

    ours, theirs = np.min([[timed(predict), timed(bare)] for _ in range(2)], axis=0)
    report(f"{users:,} users", predict=ours, products=theirs, ratio=ours / theirs)
    return names


def tenth() -> None:
    """Like `top`, for a tenth of the users, and from Python alone."""
    compare_with_products(10_000)


def top() -> None:
    """The top 20 of 100,000 items for each of 100,000 users, against the bare products. Then the same as a command."""
    Path("users.txt").write_text("\n".join(compare_with_products(100_000)))
    before = os.times()
    finished = run(
        [*KGTRAIN, "predict", "run", "--heads", "users.txt", "--relation", "likes", "--top", TOP, "--device", "cpu"]
    )
    cpu_seconds = sum(os.times()[2:4]) - sum(before[2:4])
    report("the command", seconds=finished.seconds, cpu_seconds=cpu_seconds, peak_gb=finished.peak_bytes / 1e9)


if __name__ == "__main__":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    with threads(1):
        main(__doc__, tenth, top)
