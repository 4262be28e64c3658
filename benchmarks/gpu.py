"""Steps and ranking on a real card, against the reference kernels. It needs no download: the graph is generated."""

import os

import torch
import workload
from common import best_times, main, report
from scale import generate

import kgtrain
from kgtrain.kernels.devices import accelerator

STEPS = 300
ON_CARD = "parallel.devices=[0]", "parallel.table=device"


def _rate(file: str, model: str, *overrides: str) -> int:
    settings = workload.settings(model, *ON_CARD, f"train.steps={STEPS}", *overrides)
    return round(kgtrain.train(kgtrain.load_config(None, settings, file), "run", overwrite=True)["examples_per_second"])


def card() -> None:
    """The speed workload's step on a graph of FB15k-237's size."""
    report("card", name=accelerator().name(0), torch=torch.__version__, cores=os.cpu_count())
    file = generate(300_000, 15_000)
    for model in ("TransE_l1", "RotatE", "TransR", "ComplEx"):
        reference = _rate(file, model, "train.kernels=reference", "train.steps=30")
        report(model, reference=reference, tuned=_rate(file, model))
    for mode in (
        "train.precision=bf16",
        "parallel.cuda_graph=true",
        "parallel.table=host",
        "parallel.table=host parallel.workers=2 parallel.partition_relations=true",
    ):
        report(f"ComplEx, {mode}", examples_per_second=_rate(file, "ComplEx", *mode.split()))
    models = kgtrain.load("run", 0), kgtrain.load("run", "cpu")
    on_card, on_cpu = best_times(*(lambda model=model: model.evaluate(baseline=False) for model in models), repeats=2)
    report("ranking", card_seconds=on_card, cpu_seconds=on_cpu)


if __name__ == "__main__":
    main(__doc__, card)
