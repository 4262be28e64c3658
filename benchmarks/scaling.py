"""Counts what each way to use eight cards asks of one, on the tests' simulated cards. `gpu.py scaling` runs it.

The workers are real processes that record and replay their blocks, with the Triton kernels' launches counted and not
run. Only whole blocks count, with the drawing of their batches and the updaters' work on that card. So the one wait at
the end of a round, about a second later, is not among the waits. A link's bytes are a step's rows and its gradients.
"""

import multiprocessing
import os
import socket
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import forked_children  # noqa: F401
import simulated_gpu
import torch
import workload
from common import data, events, report
from simulated_gpu import COUNTS, count
from torch import Tensor

import kgtrain
import kgtrain.checking.first_run
from kgtrain.kernels.gpu import TritonKernels
from kgtrain.parallel.shards.peers import Peers
from kgtrain.training import loop
from kgtrain.training.worker import Totals, Worker

CARDS, BLOCK = 8, 256


class CountingKernels(TritonKernels):
    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        count(operations=1)

    def matmul(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        count(operations=1)

    def gather(self, table: Tensor, ids: Tensor, out: Tensor) -> None:
        super().gather(table, ids, out)
        rows = ids.host[ids.host >= 0]  # type: ignore[attr-defined]
        if MODE == "shards":  # The card's own shard comes first. Each row's gradient goes back the same way.
            count(link_bytes=2 * int((rows >= len(table) // CARDS).sum()) * 4 * table.shape[1])
        elif MODE == "host table":
            count(link_bytes=len(rows) * 4 * table.shape[1])


def _counting(train: Callable[..., Totals]) -> Callable[..., Totals]:
    def counted(worker: Worker, shares: list[range]) -> Totals:
        run_block, counts = worker._train_block, Counter[str]()

        def run(steps: range) -> None:
            before = COUNTS.copy()
            run_block(steps)
            counts.update(COUNTS - before + Counter(counted_steps=BLOCK) if len(steps) == BLOCK else {})

        worker._train_block = run
        totals = train(worker, shares)
        worker._train_block = run_block
        return totals + Totals(counters=dict(counts))

    return counted


def _train(settings: list[str], **environment: str) -> None:
    os.environ.update(environment)
    config = kgtrain.load_config(None, workload.settings("ComplEx", *settings), data("fb15k-237"))
    kgtrain.train(config, "run", overwrite=True)


def measure(mode: str, cards: int, *overrides: str, ranks: bool = False) -> None:
    global MODE
    MODE, settings = mode, [*overrides, f"train.steps={cards * (1 + BLOCK)}"]  # The first round has one step of each.
    environments: list[dict[str, str]] = [{}]
    if ranks:
        with socket.create_server(("127.0.0.1", 0)) as server:
            meeting = {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(server.getsockname()[1]),
                "GLOO_SOCKET_IFNAME": "lo",
            }
        environments = [meeting | {"RANK": str(rank), "WORLD_SIZE": str(cards)} for rank in range(cards)]
    processes = [
        multiprocessing.get_context("fork").Process(None, _train, None, [settings], own) for own in environments
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        if process.exitcode:
            sys.exit(f"{mode} failed")
    counts = Counter(events("run", "progress")[-1]["workers"][0])
    each = Counter({name: value / counts["counted_steps"] for name, value in counts.items()})
    report(
        f"{mode}, {cards} card{'s' * (cards > 1)}",
        operations=float(each["operations"]),
        host_waits=float(each["waits"] + each["blocking copies"]),
        link_megabytes=(each["link_bytes"] + each["exchanged bytes"] + each["download bytes"]) / 1e6,
        host_meetings=float(each["meetings"]),
        queue_depth=kgtrain.load_config("run/config.yaml").parallel.queue_depth,
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    loop.REPORTS, loop.ROUND_SECONDS = 1, 1e9
    kgtrain.checking.first_run._problem = lambda *_: None
    simulated_gpu.Simulator.kernels = lambda _, device, bf16: CountingKernels(device, bf16=bf16)
    simulated_gpu.Graph.is_only_counted = True
    Worker.train = _counting(Worker.train)
    meet = Peers.meet
    Peers.meet = lambda *arguments, **options: count(meetings=1) or meet(*arguments, **options)
    measure("device table", 1, "parallel.devices=[0]")
    measure("shards", CARDS, "parallel.table=sharded")
    measure("shards without peer access", CARDS, "parallel.table=sharded", "parallel.peer_access=false")
    measure("torchrun", CARDS, "parallel.table=device", ranks=True)
    measure("host table", CARDS, "parallel.table=host", "parallel.updaters=2")
