"""`kgtrain tune`: from settings and a budget to the best run that a search finds."""

import math
import shlex
import time
from collections.abc import Mapping
from typing import Any

from kgtrain.config.files import config_text, with_absolute_paths
from kgtrain.config.ranges import Range, Ranges, parse_ranges
from kgtrain.config.schema import Config, tagged
from kgtrain.config.tags import Tag
from kgtrain.config.values import duration
from kgtrain.console import counted, log
from kgtrain.devices.choosing import accelerator
from kgtrain.errors import InputError, RunError, RunInterrupted
from kgtrain.files import PathLike, write_text
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.kg.splitting import with_split_of
from kgtrain.machine import launch
from kgtrain.models import model_class
from kgtrain.pipeline.finishing import first_device, with_final_ranking
from kgtrain.pipeline.planning import Data, TrainingRequest, new_graph
from kgtrain.pipeline.reranking import with_reranker
from kgtrain.pipeline.training import check_machine, train_alone
from kgtrain.runs.claim import Claim
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.group import Group
from kgtrain.training.compatibility import is_importable
from kgtrain.training.placement import gpus_of
from kgtrain.training.plan import make_plan, note_ignored_settings
from kgtrain.training.stopping import StopRequest
from kgtrain.tuning.space import Scale, SearchSpace
from kgtrain.tuning.strategy import Budget
from kgtrain.tuning.study import COMPLETE, Study, importances
from kgtrain.tuning.trainers import TrainerPool, slots_for
from kgtrain.tuning.trials import TrialRunner

_BEST_CONFIG, _DEFAULT_BUDGET = "best.yaml", "10m"


def tune(
    config: Config | None,
    out: PathLike,
    *,
    data: Data | None = None,
    ranges: Mapping[str, Any] | None = None,
    budget: str | float | None = None,
    trials: int | None = None,
    resume: bool = False,
    started: float | None = None,
) -> dict[str, Any]:
    """Search for good settings in the folder `out`, and give what `kgtrain tune --json` prints.

    `ranges` has a (low, high) tuple or a list of choices for some keys. `budget` is in seconds, or such as "10m". It
    counts from `started`, a `time.monotonic()`, or else from now.
    """
    seconds = math.inf if budget is None and trials else duration(_DEFAULT_BUDGET if budget is None else budget)
    allowance = Budget(started or time.monotonic(), seconds, math.inf if trials is None else trials)
    request, searched = TrainingRequest.of(config or Config(), data), parse_ranges(ranges or {})
    with Claim(out, "tune", resume=resume, overwrite=None) as claim:
        previous = Group.existing(claim)
        given, searched = _resumed_settings(request.config.updated(dict.fromkeys(searched)), searched, previous)
        _check(given, searched, allowance)
        graph = new_graph(request._replace(config=given))[1]
        graph = _resumed_graph(graph, previous) if previous else graph
        settings = given.updated({} if graph.split_seed is None else {"data.seed": graph.split_seed})
        gpus = gpus_of(settings)
        space = SearchSpace(settings, searched, graph, accelerator().card(gpus[0]) if gpus else None)
        slots = slots_for(defaults := space.config(space.centre, Scale()), graph, trials or 2**15)
        _check_defaults(given, defaults.updated(slots[0].settings), graph)
        group = Group.start(claim, given=given.flat(given_only=True), ranges=_as_json(searched), digests=graph.digests)
        if not previous:
            group.record(filtered_by=["train", "valid"])
        log.info("Searching in %s, with %s at a time.", group.path, counted(len(slots), "trial"))
        study = Study(group.path, space.distributions, settings.train.seed)
        stop = StopRequest()
        runner = TrialRunner(group, space, study, allowance, stop)
        if not space.varied(defaults):
            log.warning("all settings that a search varies are given, so there is only one trial. Leave some open.")
        if (best := study.best) and not RunFolder(runner.folder_of(best)).is_run():
            log.warning("the run of the best trial is gone, so it is trained again.")
            again = space.config(best.point, best.scale).updated(slots[0].settings)
            train_alone(
                TrainingRequest(again, None, False, graph), runner.folder_of(best), resume=False, overwrite=False
            )
        with stop:
            runner.run(TrainerPool(defaults, graph, slots))
        if stop.signal:
            remedy = f"Every finished trial is kept: continue with --resume --out {shlex.quote(str(out))}"
            raise RunInterrupted(f"stopped by {stop.cause}. {remedy}", stop.exit_status, {})
        result = _finish_search(group, study, space, first_device(given))
    if allowance.spent > 1.1 * allowance.seconds:
        log.warning("the budget was too short for a single trial, so the search took %.0f s.", allowance.spent)
    return result | {"seconds": allowance.spent, "busy": runner.busy_seconds / (len(slots) * allowance.spent)}


def _resumed_graph(graph: KnowledgeGraph, previous: Group) -> KnowledgeGraph:
    if (best := previous.fields["run"]) and RunFolder(previous.path / best).is_run():
        graph = with_split_of(graph, RunFolder.open(previous.path / best).graph())
    if previous.fields["digests"] != graph.digests:
        raise InputError(f"cannot resume {previous.path}: the data has changed. Restore it, or choose another --out.")
    if "filtered_by" not in previous.fields and len(graph.test):
        log.warning(
            "an earlier release began this search, and filtered its trials by the test triples too. That favours "
            "them over the new ones. For a fair choice, start a new search."
        )
    return graph


def _as_json(ranges: Ranges) -> dict[str, Any]:
    return {
        key: f"{within.low}..{within.high}" if isinstance(within, Range) else within for key, within in ranges.items()
    }


def _resumed_settings(config: Config, ranges: Ranges, previous: Group | None) -> tuple[Config, Ranges]:
    """A resumed search has its earlier settings. The machine's may change, and the data is judged by its content."""
    if not previous:
        return config, ranges
    now, before = (
        config.flat(given_only=True),
        with_absolute_paths(previous.fields["given"]) | previous.fields["ranges"],
    )
    for key, value in (now | _as_json(ranges)).items():
        if value != before.get(key) and key not in tagged(Tag.ENVIRONMENT):
            raise InputError(
                f"cannot resume the search: {key} was {before.get(key, 'open')} and is now {value}. "
                "Restore it, or start a new search with another --out."
            )
    return Config().updated(previous.fields["given"]).updated(now), parse_ranges(previous.fields["ranges"])


def _check(config: Config, ranges: Ranges, budget: Budget) -> None:
    check_machine(config)
    names = ranges.get("model.name", [config.model.name])
    problems = {
        "--trials should be 1 or more.": budget.trials < 1,
        "a search runs on one machine, so it cannot go with torchrun.": launch().ranks > 1,
        "a search starts every trial afresh. Unset init.run and init.vectors.": config.init.run or config.init.vectors,
        "--budget limits the time of a search. Unset train.time_limit_seconds.": config.train.time_limit_seconds,
        "trials run in other processes, which cannot import this model. Define it at the top of a module.": not all(
            is_importable(model_class(str(name))(config.model)) for name in names
        ),
    }
    if problem := next((message for message, applies in problems.items() if applies), None):
        raise InputError(problem)


def _check_defaults(given: Config, defaults: Config, graph: KnowledgeGraph) -> None:
    if not (plan := make_plan(defaults, graph)).steps_per_validation:
        raise InputError(
            "a search compares its trials on validation triples. Hold some out, and leave eval.every open."
        )
    note_ignored_settings(given, plan)


def _finish_search(group: Group, study: Study, space: SearchSpace, device: str | int) -> dict[str, Any]:
    if (winner := study.best) is None:
        problem = next((trial.problem for trial in study.trials if trial.problem), "none had time to finish.")
        raise RunError(f"no trial has worked: {problem}")
    defaults = (trial for trial in study.trials if trial.point == space.centre and trial.scale == Scale())
    if (baseline := next((trial for trial in defaults if trial.state == COMPLETE), None)) is None:
        log.warning("the trial with the defaults failed or did not fit the budget, so there is no baseline.")
    folder = RunFolder.open(group.path)
    results = folder.results() | {"run": str(folder.path)}
    results = results if results["valid"] else with_final_ranking(results, device)
    write_text(group.path / _BEST_CONFIG, config_text(config := folder.config()))
    valid = results["valid"]
    if config.data.has_features:
        log.info("The trials were ranked by their vectors. The features now re-rank the winner.")
        results = with_reranker(results, Config())
    group.record(importances=importances(study.trials))
    return {
        "run": results["run"],
        "config": str(group.path / _BEST_CONFIG),
        "winner": winner.number,
        "trials": group.fields["trials"],
        "importances": group.fields["importances"],
        # Where the trials ranked a sample, the winner's result on that is the one to set beside the baseline's.
        "valid": winner.valid if config.eval.sample else valid or winner.valid,
        "test": results["test"],
        "baseline": {"valid": baseline and baseline.valid, "trial": baseline and baseline.number},
    }
