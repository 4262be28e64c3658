"""The check before a recipe's first run on a card. The run then uses only what has passed."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from kgtrain.checking.isolation import outcomes, versions
from kgtrain.console import log
from kgtrain.data.downloads import cache_folder
from kgtrain.kernels.cards import Card
from kgtrain.kernels.devices import accelerator
from kgtrain.kernels.types import Comparator
from kgtrain.models import MODELS, Model
from kgtrain.training.compatibility import is_built_in
from kgtrain.training.plan import Plan

# The settings that decide which kernels are built. Rates and weights do not, so changing one needs no new check.
_SHAPING = (
    *("model.dim", "model.relation_dim", "model.reciprocal", "model.dropout", "loss.name", "loss.pairwise"),
    *("penalty.name", "penalty.p", "penalty.distinct", "penalty.negatives"),
    *("negatives.count", "negatives.chunk", "negatives.in_batch", "negatives.anchors", "negatives.by_relation"),
    *("train.batch_size", "train.optimizer", "train.repeats", "train.kernels"),
    *("parallel.pin_table", "parallel.cuda_graph"),
)
# What to give up, one after the other: each with its name, and the value that turns it off.
_FALLBACKS = (
    ("CUDA graphs", "parallel.cuda_graph", False),
    ("a pinned table", "parallel.pin_table", False),
    ("the tuned kernels", "train.kernels", "reference"),
)


def checked(plan: Plan) -> Plan:
    """The plan without whatever fails on one of its cards."""
    config = plan.config
    if not isinstance(config.parallel.devices, tuple):
        return plan
    kinds = {accelerator().card(number).name: number for number in reversed(config.parallel.devices)}
    for number in kinds.values():
        card, dropped, first_problem = accelerator().card(number), [], None
        for name, key, off in _FALLBACKS:
            if config.flat()[key] == off:
                continue
            if not (problem := _problem(_trial(replace(plan, config=config), card), number, card)):
                break
            config, first_problem = config.updated({key: off}), first_problem or problem
            dropped.append(name)
        if dropped:
            log.warning(
                "the step fails its check on GPU %d (%s): %s. This run goes on without %s, and is slower. "
                "Please report the output of `kgtrain check --device %d`.",
                *(number, card.name, first_problem, " and ".join(dropped), number),
            )
    return replace(plan, config=config)


def _stand_in(model: Model) -> str:
    """A built-in model that uses the same kernels. A child could not always import a user's own."""
    if is_built_in(model):
        return model.name
    alike = [kind for kind in MODELS.values() if is_built_in(kind) and kind.comparator is model.comparator]
    # Not one with matrices, which at a vector's width might not fit. Any model's candidates take the unfused way.
    fused = [kind for kind in alike if kind.fused_query]
    return min(fused, key=lambda kind: kind.fused_query is not model.fused_query).name


def _trial(plan: Plan, card: Card) -> dict[str, Any]:
    config, model = plan.config, plan.model
    settings, parallel, name = config.flat(), config.parallel, _stand_in(model)
    may_round = model.comparator is Comparator.DOT and card.has_bf16
    return {key: settings[key] for key in _SHAPING} | {
        "model.name": name,
        "model.dim": model.dim + (MODELS[name].has_halves and model.dim % 2),
        "loss.adversarial_temperature": 1.0,
        "loss.relation_weight": 0.5 if config.loss.relation_weight and MODELS[name].overrides("relation_query") else 0,
        "penalty.weight": 0.02 if config.penalty.weight else 0,
        "negatives.degree_fraction": 0.5 if config.negatives.degree_fraction else 0,
        "train.steps": 8 if plan.total_steps < 16 else 256,  # Only a few are taken, but the longest block is recorded.
        "train.precision": config.train.precision.replace("auto", "bf16" if may_round else "fp32"),
        "parallel.table": "device" if parallel.table == "device" else "host",
        "parallel.workers": 1,
        "parallel.updaters": int(parallel.pin_table and parallel.updaters > 0),
        "parallel.queue_depth": 0,
    }


def _problem(trial: dict[str, Any], number: int, card: Card) -> str | None:
    """A pass is remembered for as long as the card, the driver, the libraries and kgtrain's code stay the same."""
    digest = hashlib.sha256(json.dumps([trial, card.name, card.driver, versions()]).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    passed = cache_folder() / "checks" / digest.hexdigest()
    with suppress(OSError):  # Without a cache, every run is checked.
        if passed.exists():
            return None
    log.info("Checking the step against the reference on GPU %d (%s). A pass is remembered.", number, card.name)
    (outcome,) = outcomes([trial | {"parallel.devices": [number]}], timed=False)
    if not outcome.problem:
        with suppress(OSError):
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()
    return outcome.problem
