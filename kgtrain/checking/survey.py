"""`kgtrain check`: every model and every mode against the reference on one device, with their speeds."""

import time
from typing import Any

from kgtrain.checking.isolation import outcomes, versions
from kgtrain.console import progress, table
from kgtrain.kernels.devices import CPU, accelerator, device_named
from kgtrain.kernels.processor import has_bf16, processor_name
from kgtrain.models import MODELS
from kgtrain.training.compatibility import is_built_in

_RECIPE = {
    "model.name": "complex",
    "model.dim": 64,
    "model.reciprocal": False,
    "model.dropout": 0.1,
    "loss.name": "softmax",
    "loss.relation_weight": 0,
    "penalty.name": "n3",
    "penalty.weight": 0.02,
    "negatives.count": 128,
    "negatives.chunk": 128,
    "train.batch_size": 1024,
    "train.steps": 64,
    "train.optimizer": "adagrad",
    "train.precision": "fp32",
    "parallel.workers": 1,
    "parallel.updaters": 0,
    "parallel.queue_depth": 0,
}
_QUEUED = {"parallel.table": "host", "parallel.updaters": 1}
_MODES: dict[str, dict[str, Any]] = {
    "all entities, relation prediction": {"negatives.count": "all", "loss.relation_weight": 0.5},
    "DGL-KE's loss and optimiser": {
        "loss.name": "logsigmoid",
        "loss.adversarial_temperature": 1,
        "train.optimizer": "row_adagrad",
        "train.repeats": "separate",
    },
    "encoder": {"encoder.name": "compgcn"},
    "queue to an updater": _QUEUED,
    "relation partitions": {"parallel.table": "host", "parallel.partition_relations": True},
    "table on a disk": {"parallel.table": "disk"},
}
_GPU_MODES: dict[str, dict[str, Any]] = {
    "no CUDA graph": {"parallel.cuda_graph": False},
    "pinned host table": {"parallel.table": "host"},
    "host table, not pinned": {"parallel.table": "host", "parallel.pin_table": False},
}


def check(device: str | int = "auto") -> dict[str, Any]:
    """Compare the tuned step with the reference on a device, and give what `kgtrain check --json` prints."""
    chosen, started = device_named(device), time.perf_counter()
    card = None if chosen == CPU else accelerator().card(chosen.index)
    cases: dict[str, dict[str, Any]] = {name: {"model.name": name} for name in MODELS if is_built_in(MODELS[name])}
    if card.has_bf16 if card else has_bf16():
        cases["bf16"] = {"train.precision": "bf16"}
    cases |= _MODES | (_GPU_MODES if card else {})
    place = {"parallel.devices": [chosen.index], "parallel.table": "device"} if card else {"parallel.devices": "cpu"}
    # A worker process comes first: a card in exclusive-process mode would refuse it once the trials had used the card.
    names, found = sorted(cases, key=lambda name: cases[name] is not _QUEUED), {}
    with progress("checking", len(cases), " cases") as bar:
        trials = [_RECIPE | place | cases[name] for name in names]
        for name, outcome in zip(names, outcomes(trials, timed=True), strict=True):
            found[name] = outcome
            bar.update()
    checks = [{"name": name, "passed": not found[name].problem, **found[name]._asdict()} for name in cases]
    return {
        "device": card.name if card else processor_name(),
        "capability": card and "{}.{}".format(*card.capability),
        "driver": card and card.driver,
        "versions": versions(),
        "checks": checks,
        "passed": all(each["passed"] for each in checks),
        "seconds": time.perf_counter() - started,
    }


def describe_check(result: dict[str, Any]) -> str:
    """For a bug report."""
    checks = result["checks"]
    details = "".join(f", {name} {result[name]}" for name in ("capability", "driver") if result[name])
    rows = [
        [
            each["name"],
            "passed" if each["passed"] else "FAILED",
            "" if each["difference"] is None else f"{each['difference']:.0e}",
            "" if each["examples_per_second"] is None else f"{each['examples_per_second']:,.0f}",
        ]
        for each in checks
    ]
    failures = [f"{each['name']}: {each['problem']}" for each in checks if not each["passed"]]
    verdict = f"{len(failures)} of {len(checks)} checks FAILED" if failures else f"all {len(checks)} checks passed"
    lines = [
        f"device: {result['device']}{details}",
        "versions: " + ", ".join(f"{name} {version or 'none'}" for name, version in result["versions"].items()),
        "",
        table([["check", "result", "difference", "examples/s"], *rows], left=2),
        "",
        *failures,
        f"verdict: {verdict}, in {result['seconds']:.0f} s",
    ]
    return "\n".join(lines)
