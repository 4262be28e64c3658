"""`kgtrain check`: every model, card and mode against the reference, with their speeds."""

import time
from collections.abc import Iterator
from typing import Any

from kgtrain.checking.isolation import verdicts, versions
from kgtrain.checking.scratch import RECIPE
from kgtrain.checking.trial import Trial
from kgtrain.console import byte_size, progress, table
from kgtrain.devices.choosing import CPU, accelerator, device_named, missing_build_tools, usable_gpus
from kgtrain.devices.processor import has_bf16, processor_name
from kgtrain.errors import InputError
from kgtrain.machine import usable_cores
from kgtrain.models import MODELS
from kgtrain.training.compatibility import is_built_in

_TIMED_SECONDS = 0.3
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
_SAMPLING = {"negatives.in_batch": True, "negatives.by_relation": True, "negatives.degree_fraction": 0.5}
# The ways to use the cards are compared at a real run's size, since their traffic decides their speed.
_AT_SCALE = {"model.dim": 400, "negatives.count": 256, "negatives.chunk": 256, "train.optimizer": "row_adagrad"}
_AT_SCALE |= {"model.dropout": 0, "train.steps": 10**4}
_ENTITIES_AT_SCALE = 100_000
_ON_RATES = "The rows that name GPUs train one recipe, so their rates compare. For ranking, the rate is of queries."


def check(device: str | int = "auto") -> dict[str, Any]:
    """Compare kgtrain's work with the reference, and give what `kgtrain check --json` prints.

    `auto` checks all usable cards, and the CPU where there is none.
    """
    first, started = device_named(device), time.perf_counter()
    numbers = [] if first == CPU else usable_gpus() if str(device).lower() == "auto" else [first.index]
    if numbers and (missing := missing_build_tools()):
        raise InputError(missing)
    cards = {number: accelerator().card(number) for number in numbers}
    card, checks = next(iter(cards.values()), None), []
    trials = dict(_on_one_device(numbers[:1] or "cpu", card.has_bf16 if card else has_bf16()))
    trials |= dict(_on_all_cards(numbers)) if numbers else {}
    with progress("checking", len(trials), " cases") as bar:
        for name, verdict in zip(trials, verdicts(list(trials.values())), strict=True):
            checks.append({"name": name, "passed": not verdict.problem, **verdict._asdict()})
            bar.update()
    lack = accelerator().lack_of_peer_access(numbers) if len(numbers) > 1 else None
    return {
        "device": card.name if card else processor_name(),
        "capability": card and "{}.{}".format(*card.capability),
        "driver": card and card.driver,
        "cards": [
            {"number": number, "name": each.name, "free_bytes": each.free_bytes, "exclusive": each.is_exclusive}
            for number, each in cards.items()
        ],
        "peer_access": None if len(numbers) < 2 else f"no, since {lack}" if lack else _kind_of_links(numbers),
        "versions": versions(),
        "checks": checks,
        "passed": all(each["passed"] for each in checks),
        "seconds": time.perf_counter() - started,
    }


def _kind_of_links(numbers: list[int]) -> str:
    return "yes, over NVLink" if accelerator().has_fast_links(numbers) else "yes, over PCIe"


def _on_one_device(devices: list[int] | str, can_round: bool) -> Iterator[tuple[str, Trial]]:
    usual = Trial("step", RECIPE | {"parallel.devices": devices, "parallel.table": "device"}, _TIMED_SECONDS)
    cases: dict[str, dict[str, Any]] = {name: {"model.name": name} for name in MODELS if is_built_in(MODELS[name])}
    cases |= {"bf16": {"train.precision": "bf16"}} if can_round else {}
    cases |= _MODES | ({} if devices == "cpu" else _GPU_MODES)
    yield from ((name, usual.changed(settings)) for name, settings in cases.items())
    if devices != "cpu":
        yield "sampler", usual.changed(_SAMPLING)._replace(comparison="sampler")
    for model in ("complex", "transe_l2"):
        yield f"ranking, {model}", usual.changed({"model.name": model})._replace(comparison="ranking")


def _on_all_cards(numbers: list[int]) -> Iterator[tuple[str, Trial]]:
    settings = RECIPE | _AT_SCALE | {"parallel.queue_depth": None}
    alone = Trial("queue", settings | {"parallel.table": "device"}, 3 * _TIMED_SECONDS, _ENTITIES_AT_SCALE)
    yield from ((f"GPU {number} alone", alone.changed({"parallel.devices": [number]})) for number in numbers)
    cards = f"{len(numbers)} GPUs" if numbers[1:] else "one GPU"
    together = alone.changed({"parallel.devices": numbers, "parallel.workers": len(numbers)})
    updaters = max(1, min(4 * len(numbers), usable_cores() - len(numbers)))
    host, shards = together.changed({"parallel.table": "host"}), together.changed({"parallel.table": "sharded"})
    yield f"host table, {cards}", host.changed({"parallel.updaters": updaters})
    has_peers = not accelerator().lack_of_peer_access(numbers)
    if numbers[1:]:
        if has_peers:
            yield f"shards by peer access, {cards}", shards
        yield f"shards by exchange, {cards}", shards.changed({"parallel.peer_access": False})
        small = {"comparison": "ranking", "entities": Trial._field_defaults["entities"]}
        yield f"ranking with shards, {cards}", shards._replace(**small)
    elif has_peers and not accelerator().card(numbers[0]).is_exclusive:
        yield f"two shards, {cards}", shards.changed({"parallel.workers": 2})


def describe_check(result: dict[str, Any]) -> str:
    """For a bug report."""
    checks = result["checks"]
    details = "".join(f", {name} {result[name]}" for name in ("capability", "driver") if result[name])
    cards = [
        f"GPU {card['number']}: {card['name']}, {byte_size(card['free_bytes'])} free"
        + ", exclusive" * card["exclusive"]
        for card in result["cards"]
    ]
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
        *cards,
        *([f"peer access: {result['peer_access']}"] if result["peer_access"] else []),
        "versions: " + ", ".join(f"{name} {version or 'none'}" for name, version in result["versions"].items()),
        "",
        table([["check", "result", "difference", "examples/s"], *rows], left=2),
        "",
        *([_ON_RATES] if cards else []),
        *failures,
        f"verdict: {verdict}, in {result['seconds']:.0f} s",
    ]
    return "\n".join(lines)
