"""The check before a recipe's first run on a card. The run then uses only what has passed."""

import hashlib
import json
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kgtrain.checking.isolation import Verdict, judged, verdicts, versions
from kgtrain.checking.scratch import RECIPE
from kgtrain.checking.trial import Trial
from kgtrain.config.schema import tagged
from kgtrain.config.tags import Tag
from kgtrain.console import log, quietly
from kgtrain.data.downloads import cache_folder
from kgtrain.devices.choosing import accelerator, missing_build_tools
from kgtrain.errors import RunError
from kgtrain.kernels.types import Comparator
from kgtrain.machine import launch
from kgtrain.models import MODELS, Model
from kgtrain.parallel.cluster.ranks import CHECK, Ranks
from kgtrain.training.compatibility import is_built_in
from kgtrain.training.placement import gpus_of
from kgtrain.training.plan import Plan


class _Fallback(NamedTuple):
    name: str
    key: str
    off: object


_GRAPHS = _Fallback("CUDA graphs", "parallel.cuda_graph", False)
_PINNING = _Fallback("a pinned table", "parallel.pin_table", False)
_PEERS = _Fallback("peer access", "parallel.peer_access", False)
_KERNELS = _Fallback("the tuned kernels", "train.kernels", "reference")


def checked(plan: Plan, ranks: Ranks | None = None) -> Plan:
    """The plan without whatever fails on one of its cards. Under torchrun, every rank checks its own."""
    if not isinstance(plan.config.parallel.devices, tuple):
        return plan
    if plan.config.train.kernels != "reference" and (missing := missing_build_tools()):
        log.warning("%s Until then, the slower reference kernels run.", missing)
        plan = replace(plan, config=plan.config.updated({_KERNELS.key: _KERNELS.off}))
    plan = _with_fallbacks("the step", plan, ranks, _step_trial, [_GRAPHS, _PINNING, _KERNELS])
    return _with_fallbacks("the queue", plan, ranks, _queue_trial, [_PEERS, _GRAPHS, _PINNING])


def _with_fallbacks(
    what: str, plan: Plan, ranks: Ranks | None, trial_of: Callable[[Plan], Trial | None], fallbacks: list[_Fallback]
) -> Plan:
    """Give up one thing after the other, until the trial passes or there is none to make."""
    problems, dropped = [], []
    while (trial := trial_of(plan)) and (problem := _first_problem(trial, ranks)):
        problems.append(problem)
        settings = plan.config.flat()
        if not (fallback := next((each for each in fallbacks if settings[each.key] != each.off), None)):
            raise RunError(
                f"{what} fails its check {problem}. `kgtrain check` shows which cards and modes work. "
                "Choose among those with parallel.devices and parallel.table."
            )
        plan = replace(plan, config=plan.config.updated({fallback.key: fallback.off}))
        if fallback is _PEERS and plan.config.parallel.workers == 1:  # A lone shard has nobody to exchange rows with.
            plan = replace(plan, config=plan.config.updated({"parallel.table": "device"}))
        dropped.append(fallback.name)
    if dropped:
        log.warning(
            "%s fails its check %s. This run goes on without %s, and is slower. "
            "Please report the output of `kgtrain check`.",
            *(what, problems[0], " and ".join(dropped)),
        )
    return plan


def _first_problem(trial: Trial, ranks: Ranks | None) -> str | None:
    if ranks:
        with ranks.in_step():
            ranks.order(CHECK, *trial)
            problems = ranks.gather(problem_of_rank(trial))
        return next((f"{problem}, for rank {rank}" for rank, problem in enumerate(problems) if problem), None)
    devices = trial.settings["parallel.devices"]
    if trial.comparison == "queue":
        return _problem(trial)
    one_of_each_kind = {accelerator().card(number).name: number for number in reversed(devices)}.values()
    return next(filter(None, (_problem(trial.changed({"parallel.devices": [n]})) for n in one_of_each_kind)), None)


def problem_of_rank(trial: Trial) -> str | None:
    """Each rank checks the step on its own card. The first of a machine checks the exchange among all of its cards."""
    devices, (_, _, local_rank, local_ranks) = trial.settings["parallel.devices"], launch()
    if trial.comparison != "queue":
        return _problem(trial.changed({"parallel.devices": [devices[local_rank % len(devices)]]}))
    if local_rank or local_ranks == 1:
        return None
    return _problem(trial.changed({"parallel.devices": devices[:local_ranks], "parallel.workers": local_ranks}))


def _stand_in(model: Model) -> str:
    """A built-in model that uses the same kernels. A child could not always import a user's own."""
    if is_built_in(model):
        return model.name
    alike = [kind for kind in MODELS.values() if is_built_in(kind) and kind.comparator is model.comparator]
    if same := [kind for kind in alike if model.fused_matrices and kind.fused_matrices is model.fused_matrices]:
        return same[0].name
    # Not one with matrices, which at a vector's width might not fit. Any model's candidates take the unfused way.
    fused = [kind for kind in alike if kind.fused_query]
    return min(fused, key=lambda kind: kind.fused_query is not model.fused_query).name


def _step_trial(plan: Plan) -> Trial | None:
    config, model = plan.config, plan.model
    settings, parallel, name = config.flat(), config.parallel, _stand_in(model)
    if config.train.kernels == "reference" and not (parallel.cuda_graph or parallel.pin_table):
        return None
    may_round = model.comparator is Comparator.DOT and all(accelerator().card(n).has_bf16 for n in gpus_of(config))
    chosen = {key: settings[key] for key in (*tagged(Tag.KERNEL), "parallel.devices")} | {
        "model.name": name,
        "model.dim": model.dim + (MODELS[name].has_halves and model.dim % 2),
        "model.dropout": 0.1 if config.model.dropout else 0,
        "loss.adversarial_temperature": 1.0,
        "loss.relation_weight": 0.5 if config.loss.relation_weight and MODELS[name].overrides("relation_query") else 0,
        "penalty.weight": 0.02 if config.penalty.weight else 0,
        "negatives.degree_fraction": 0.5 if config.negatives.degree_fraction else 0,
        "train.steps": 8 if plan.total_steps < 16 else 256,  # Only a few are taken, but the longest block is recorded.
        "train.precision": config.train.precision.replace("auto", "bf16" if may_round else "fp32"),
        "parallel.table": "device" if parallel.table in ("device", "sharded") else "host",
        "parallel.workers": 1,
        "parallel.updaters": int(parallel.pin_table and parallel.updaters > 0),
        "parallel.queue_depth": 0,
    }
    return Trial("step", chosen)


def _queue_trial(plan: Plan) -> Trial | None:
    """Where gradients leave a card with no host to see them."""
    settings, parallel = plan.config.flat(), plan.config.parallel
    has_shards_on_cards = parallel.is_sharded and parallel.table != "host"
    if not (has_shards_on_cards or (parallel.pin_table and parallel.updaters)):
        return None
    chosen = RECIPE | {key: settings[key] for key in (*tagged(Tag.QUEUE), "parallel.devices")}
    chosen |= {"parallel.table": "sharded"} if has_shards_on_cards else {"parallel.updaters": min(2, parallel.updaters)}
    return Trial("queue", chosen)


def _problem(trial: Trial) -> str | None:
    """A pass is remembered for as long as the cards, the driver, the libraries and kgtrain's code stay the same."""
    numbers = trial.settings["parallel.devices"]
    cards = [accelerator().card(number) for number in numbers]
    # Machines may share a cache, and one card or link may be faulty where another of its kind is not.
    hardware = (
        socket.gethostname(),
        os.environ.get("CUDA_VISIBLE_DEVICES"),
        [(card.name, card.driver) for card in cards],
    )
    digest = hashlib.sha256(json.dumps([trial, hardware, versions()]).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    passed = cache_folder() / "checks" / digest.hexdigest()
    with suppress(OSError):  # Without a cache, every run is checked.
        if passed.exists():
            return None
    place = f"on GPU {', '.join(map(str, numbers))} ({cards[0].name})"
    log.info("Checking the %s against the reference %s. A pass is remembered.", trial.comparison, place)
    if problem := _verdict(
        trial, any(card.is_exclusive and accelerator().is_in_use(n) for n, card in zip(numbers, cards, strict=True))
    ).problem:
        return f"{place}: {problem}"
    with suppress(OSError):
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()
    return None


def _verdict(trial: Trial, holds_card: bool) -> Verdict:
    """A process that holds a card in exclusive-process mode, from an earlier run, has to make the trial itself."""
    if not holds_card:
        (verdict,) = verdicts([trial])
        return verdict
    try:
        with quietly():
            return judged(trial, trial.run())
    except RuntimeError as error:
        return Verdict(f"it failed: {error}")
