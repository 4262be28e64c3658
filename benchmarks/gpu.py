"""The step on a GPU. `operations`, `scaling`, `simulated_shards` and `host_time` need no card."""

import os
import sys

import torch
import workload
from common import KGTRAIN, NO_RANKING, ONE_WORKER, ROOT, best_times, config, data, main, report, run, train
from host_time import measure_host_time

import kgtrain
from kgtrain.devices.choosing import accelerator
from kgtrain.devices.processor import threads
from kgtrain.kernels import select_kernels
from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.lookup import runs_of
from kgtrain.kernels.types import RowRules, Rows, Uses

ON_CARD = "parallel.devices=[0]", "parallel.table=device"
CARD = torch.device("cuda", 0)


def operations() -> None:
    """Device operations and megabytes written in a step, counted in Triton's interpreter."""
    print(run([sys.executable, ROOT / "benchmarks/operations.py"], TRITON_INTERPRET="1").out, end="")


def _simulated(cards: int, module: str = "simulated_gpu") -> dict[str, str]:
    """The environment for the tests' simulated cards, with the capability of an H100."""
    simulator = {"KGTRAIN_ACCELERATOR": module, "SIMULATED_UNCHECKED": "1"}
    simulator["PYTHONPATH"] = f"{ROOT}/tests:{ROOT}/benchmarks"
    return simulator | {"SIMULATED_CARDS": str(cards), "SIMULATED_CAPABILITY": "9.0 " * cards}


def scaling() -> None:
    """For each way to use eight cards: one card's operations, waits and traffic in a step of the speed workload."""
    print(run([sys.executable, ROOT / "benchmarks/scaling.py"], **_simulated(8)).out, end="")


def simulated_shards() -> None:
    """FB15k-237's short config on four simulated shards, against one worker on the CPU. It takes many minutes."""
    recipe = *config("fb15k-237"), "train.precision=fp32", "eval.every=0", "--out", "run", "--overwrite", "--json"
    alone = run([*KGTRAIN, "train", *recipe, *ONE_WORKER]).json
    # A simulated graph would keep the temporaries of all its steps.
    sharded = run(
        [*KGTRAIN, "train", *recipe, "parallel.table=sharded", "parallel.cuda_graph=false"],
        **_simulated(4, "paced_gpu"),
    ).json
    depth = kgtrain.load_config("run/config.yaml").parallel.queue_depth
    report("test MRR", one_worker=alone["test"]["mrr"], four_shards=sharded["test"]["mrr"], queue_depth=depth)


def host_time() -> None:
    """What the host does for a step of the speed workload with a host table, besides CUDA's own calls."""
    with threads(1):
        for name, milliseconds in measure_host_time().items():
            report(name, ms=milliseconds)


def _rate(model: str, steps: int, *overrides: str) -> int:
    """Examples/s on the speed workload, once the first steps are past."""
    with workload.ready_workers(workload.settings(model, *ON_CARD, "train.steps=1e6", *overrides)) as worker_group:
        examples = sum(totals.examples for totals in worker_group.run(range(steps)))
        return round(examples / best_times(lambda: worker_group.run(range(steps)), repeats=2)[0])


def card() -> None:
    """Examples/s on the speed workload, against the reference kernels on the same card."""
    report("card", name=accelerator().card(0).name, torch=torch.__version__, cores=os.cpu_count())
    for model in workload.RECIPES:
        reference, tuned = _rate(model, 30, "train.kernels=reference"), _rate(model, 1024)
        report(model, reference=reference, tuned=tuned, ratio=tuned / reference)
    for mode in (
        "train.precision=bf16",
        "parallel.cuda_graph=false",
        "train.kernels=reference parallel.cuda_graph=true",
    ):
        report(f"ComplEx, {mode}", examples_per_second=_rate("ComplEx", 512, *mode.split()))


def host() -> None:
    """The same with a host table, and how long the worker waits for its updaters in a step."""
    for mode in ("", "parallel.updaters=1", "parallel.updaters=0", "parallel.pin_table=false"):
        with workload.ready_workers(
            workload.settings("ComplEx", *ON_CARD, "parallel.table=host", *mode.split())
        ) as worker_group:
            worker_group.run(range(200))
            (totals,) = worker_group.run(range(2000))
        each = {
            f"{name}_us": 1e6 * value / totals.steps for name, value in totals.counters.items() if "seconds" in name
        }
        report(f"ComplEx, host table {mode}", examples_per_second=round(totals.examples / totals.seconds), **each)


def shards() -> None:
    """Examples/s and the short config's MRR with shards on all cards, against one worker. One card gets two shards."""
    several = f"parallel.workers={max(2, accelerator().count())}", "parallel.devices=auto", "parallel.table=sharded"
    modes = {"shards": several, "one worker": ON_CARD}  # Workers come first, before this process has opened a context.
    if accelerator().count() > 1:
        modes = {"shards without peer access": (*several, "parallel.peer_access=false")} | modes
    for name, mode in modes.items():
        mrr = train(*config("fb15k-237"), *mode).json["test"]["mrr"]
        report(name, test=mrr, examples_per_second=_rate("ComplEx", 8192, *mode))


def hot_ids() -> None:
    """The update of 15,000 rows of 400 floats, from even ids and when one id fills half of the batch."""
    kernels, table = select_kernels(CARD), (torch.randn(15_000, 400, device=CARD), torch.ones(15_000, 1, device=CARD))
    for count in (3000, 100_000):
        microseconds = {}
        for name, hot in (("even", 0), ("hot", count // 2)):
            ids = torch.randint(15_000, (count,), device=CARD)
            ids[torch.randperm(count)[:hot]] = 7
            uses = Uses(ids, torch.tensor(0.1, device=CARD), ids[0], runs=runs_of(ids, 15_000))
            lookup = kernels.lookup(kernels, Buffers(CARD), RowRules(), Rows(table[0], ids), uses, table)
            lookup.grads.normal_()
            lookup.update()
            replay, _ = accelerator().recorder().record(lambda lookup=lookup: [lookup.update() for _ in range(100)])
            (seconds,) = best_times(lambda replay=replay: (replay(), torch.cuda.synchronize()))
            microseconds[f"{name}_us"] = 1e4 * seconds
        report(f"{count} ids", **microseconds)


def accuracy() -> None:
    """The whole command with each graph's GPU config, with its short config, and with none."""
    for name in ("fb15k-237", "wn18rr", "codex-s"):
        for recipe, arguments in (
            ("gpu", config(f"{name}-gpu", name)),
            ("short", config(name)),
            ("no config", ["--data", data(name)]),
        ):
            finished = train(*arguments, "parallel.devices=[0]")
            result = finished.json
            figures = {"valid": result["valid"]["mrr"], "test": result["test"]["mrr"]}
            report(f"{name}, {recipe}", **figures, train_seconds=result["train_seconds"], seconds=finished.seconds)


def ranking() -> None:
    """FB15k-237's test triples, on the card and on all cores."""
    train("--data", data("fb15k-237"), *workload.settings("ComplEx", *ON_CARD, *NO_RANKING, "train.steps=300"))
    models = kgtrain.load("run", 0), kgtrain.load("run", "cpu")
    on_card, on_cpu = best_times(*(lambda model=model: model.evaluate(baseline=False) for model in models), repeats=2)
    report("ranking", card_seconds=on_card, cpu_seconds=on_cpu)


if __name__ == "__main__":
    main(__doc__, operations, scaling, simulated_shards, host_time, card, host, shards, hot_ids, accuracy, ranking)
