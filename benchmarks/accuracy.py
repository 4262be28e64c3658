"""Test MRR. A run with one worker follows from its seed, whatever else the machine does."""

import statistics

from common import ONE_WORKER, Finished, config, data, main, report, train

from kgtrain.models import MODELS

GRAPHS = "fb15k-237", "wn18rr", "codex-s", "umls", "kinship"
ENCODERS = "rgcn", "compgcn", "gat"


def _report(what: str, *runs: Finished) -> None:
    tests = [finished.json["test"] for finished in runs]
    report(
        what,
        mrr=statistics.mean(test["mrr"] for test in tests),
        hits10=statistics.mean(test["hits@10"] for test in tests),
        each=[round(test["mrr"], 4) for test in tests],
        valid=statistics.mean(finished.json["valid"]["mrr"] for finished in runs),
        train_seconds=statistics.mean(finished.json["train_seconds"] for finished in runs),
        peak_gb=max(finished.peak_bytes for finished in runs) / 1e9,
    )


def short() -> None:
    """The short configs with three seeds and one worker, apart from FB15k-237's."""
    for name in GRAPHS[1:]:
        _report(name, *(train(*config(name), *ONE_WORKER, f"train.seed={seed}") for seed in range(3)))


def two_cores() -> None:
    """FB15k-237's short config, which counts on both cores, with three seeds. Run nothing else meanwhile."""
    chosen = *config("fb15k-237"), "parallel.devices=cpu"
    _report("fb15k-237", *(train(*chosen, f"train.seed={seed}", cores=2) for seed in range(3)))


def best() -> None:
    """The long configs."""
    for name in GRAPHS[:3]:
        _report(f"{name}-best", train(*config(f"{name}-best", name), *ONE_WORKER))


def defaults() -> None:
    """No config at all."""
    for name in GRAPHS:
        _report(name, train("--data", data(name), *ONE_WORKER))


def models() -> None:
    """Only `model.name`."""
    for name in GRAPHS[:2]:
        for model in MODELS:
            _report(f"{name} {model}", train("--data", data(name), *ONE_WORKER, f"model.name={model}"))


def encoders() -> None:
    """Their configs on FB15k-237, and only `encoder.name` on CoDEx-S."""
    for encoder in ENCODERS:
        _report(f"codex-s {encoder}", train("--data", data("codex-s"), *ONE_WORKER, f"encoder.name={encoder}"))
        _report(f"fb15k-237 {encoder}", train(*config(f"fb15k-237-{encoder}", "fb15k-237"), *ONE_WORKER))


if __name__ == "__main__":
    main(__doc__, short, two_cores, best, defaults, models, encoders)
