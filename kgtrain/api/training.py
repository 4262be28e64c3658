"""`kgtrain train`: plan a run, train it and rank the result."""

import os
import shlex
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from kgtrain.api import resuming
from kgtrain.api.descriptions import describe_plan
from kgtrain.config import Config
from kgtrain.console import log
from kgtrain.data.inspection import column_warnings
from kgtrain.data.loading import load_graph
from kgtrain.errors import DivergedError, RunInterrupted, describe_failure
from kgtrain.kernels import select_kernels
from kgtrain.kernels.devices import using
from kgtrain.kernels.processor import threads
from kgtrain.machine import usable_cores
from kgtrain.models import model_class
from kgtrain.models.initial import initial_blocks
from kgtrain.parallel.crew import allocate_tables, start_team
from kgtrain.parallel.memory import SharedMemory
from kgtrain.ranking.evaluation import Evaluation, Protocol
from kgtrain.ranking.scorer import NonFiniteScoreError, Scorer
from kgtrain.runs.claim import DEFAULT_PARENT, Claim
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.snapshots import best_models, restore, weights_of
from kgtrain.tables.store import TableData
from kgtrain.training.loop import Loop, Progress, Validate
from kgtrain.training.placement import check_devices, check_fit, needs, worker_device
from kgtrain.training.plan import Plan, make_plan, note_ignored_settings
from kgtrain.training.stopping import StopRequest

PathLike = str | os.PathLike[str]


def train(
    config: Config,
    out: PathLike | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Train a model into the run folder `out`, and give what `kgtrain train --json` prints.

    Raises `InputError` for bad settings or data, `RunError` if training fails, and `RunInterrupted` if it is stopped.
    """
    started = time.monotonic()
    check_devices(config)
    model_class(config.model.name)
    with Claim(out, resume=resume, overwrite=overwrite) as claim:
        previous = claim.previous
        plan = _plan(config, previous)
        is_extended = previous is not None and plan.total_steps > previous.manifest["total_steps"]
        if previous and previous.manifest["status"] == "finished" and not (is_extended or dry_run):
            log.info("%s is finished already.", previous.path)
            results = previous.results()
            return results | {"run": str(previous.path), "resumed_from_step": results["steps"]}
        log.info("%s", describe_plan(plan))
        note_ignored_settings(config, plan)
        check_fit(plan.config, plan.model, plan.graph, Path(out or DEFAULT_PARENT))
        if dry_run:
            need = needs(plan.config, plan.model, plan.graph)._asdict()
            sizes = {f"{name}_bytes": size for name, size in need.items()}
            return {"settings": plan.config.model_dump(mode="json"), "steps": plan.total_steps, **sizes}

        folder = claim.take()
        given = (previous.manifest["given"] if previous else {}) | config.flat(given_only=True)
        fields = {"command": sys.argv, "given": given, "total_steps": plan.total_steps}
        if previous:
            folder.record(status="running", **fields)
            folder.save_config(plan.config)
        else:
            folder.start(plan.config, plan.graph, **fields)
        log.info("Run folder: %s", folder.path)
        return _run(plan, folder, StopRequest(plan.config.train.time_limit_seconds, started))


def _plan(config: Config, previous: RunFolder | None) -> Plan:
    if previous is None:
        graph = load_graph(config.data, config.train.seed)
        for warning in column_warnings(graph) if not config.data.columns else ():
            log.warning("%s", warning)
        return make_plan(config, graph)
    settings = resuming.resumed_settings(config, previous)
    plan = make_plan(settings, resuming.resumed_graph(config, settings, previous))
    resuming.check_length(plan.total_steps, previous)
    return plan


def _run(plan: Plan, folder: RunFolder, stop: StopRequest) -> dict[str, Any]:
    """Train and rank, and record the outcome whatever it is."""
    try:
        with stop:
            results = _train(plan, folder, stop)
        if results["status"] == "interrupted":
            raise RunInterrupted(
                f"stopped by {stop.cause} at step {results['steps']:,} of {plan.total_steps:,}. "
                f"The checkpoint is saved: continue with --resume --out {shlex.quote(str(folder.path))}",
                stop.exit_status,
                results,
            )
        if plan.config.eval.final:
            results |= _rank_best(plan, folder)
        folder.finish(results)
        folder.log("end", status="finished")
        return results
    except BaseException as error:
        status = "interrupted" if isinstance(error, RunInterrupted | KeyboardInterrupt | SystemExit) else "failed"
        with suppress(OSError):  # The disk may be the very thing that failed.
            folder.record(status=status)
            folder.log("end", status=status, message=describe_failure(error) or repr(error))
        raise


def _train(plan: Plan, folder: RunFolder, stop: StopRequest) -> dict[str, Any]:
    started = time.perf_counter()
    with SharedMemory() as memory, threads(plan.config.parallel.threads):
        tables = allocate_tables(plan, memory, folder.path)
        state = _fill(plan, folder, tables)
        first_step = state.step
        with start_team(plan, tables, memory, {}) as (team, processes):
            setup = {"setup_seconds": time.perf_counter() - started, "processes": {"main": os.getpid(), **processes}}
            folder.log("start", step=state.step, total_steps=plan.total_steps, **setup)
            loop = Loop(plan, team, tables, folder, _validator(plan, weights_of(tables)), stop, state)
            is_complete = loop.run() and not stop.is_signalled
    best = best_models(folder).newest()
    return {
        "run": str(folder.path),
        "status": "finished" if is_complete else "interrupted",
        "steps": state.step,
        "examples": state.examples,
        "train_seconds": state.train_seconds,
        "examples_per_second": state.examples / state.train_seconds,
        "resumed_from_step": first_step,
        "best_step": best and best.state["step"],
        "stopped_early": loop.stopped_early,
        "valid": None,
        "test": None,
    }


def _fill(plan: Plan, folder: RunFolder, tables: Mapping[str, TableData]) -> Progress:
    """Give the tables the values of the last checkpoint, or their first ones."""
    if saved := restore(folder, tables):
        log.info("Resuming from step %s.", f"{saved['step']:,}")
        state = Progress(**saved)
        if state.total_steps != plan.total_steps:
            state.total_steps, state.validations_since_best = plan.total_steps, 0
        return state
    for name, shape in plan.table_shapes.items():
        row = 0
        for block in initial_blocks(plan.model, name, shape, plan.config.train.seed):
            tables[name].weights[row : row + len(block)] = block.to(tables[name].weights.device)
            row += len(block)
    return Progress(plan.total_steps)


def _ranker(plan: Plan, weights: Mapping[str, Tensor], split: str, sample: int) -> Validate:
    """Ranks on the first worker's device, and with every core, since no worker runs meanwhile."""
    device = worker_device(plan.config, 0)
    evaluation = Evaluation(
        plan.graph, plan.graph.splits[split], split, Protocol(typed=plan.config.eval.typed, sample=sample)
    )
    scorer = Scorer(plan.model, weights, select_kernels(device, reference=plan.config.train.kernels == "reference"))

    def rank(poll: Callable[[], None]) -> dict[str, Any]:
        try:
            with using(device), threads(usable_cores()):
                return evaluation.run(scorer, poll=poll)
        except NonFiniteScoreError:
            raise DivergedError("a score is not finite") from None

    return rank


def _validator(plan: Plan, weights: Mapping[str, Tensor]) -> Validate | None:
    if plan.config.eval.every and len(plan.graph.valid):
        return _ranker(plan, weights, "valid", plan.config.eval.sample)
    return None


def _rank_best(plan: Plan, folder: RunFolder) -> dict[str, Any]:
    """From the saved files, as `kgtrain eval` does."""
    best = best_models(folder).newest()
    assert best is not None
    weights, results = best.load(plan.table_shapes), {}
    for split in ("valid", "test"):
        if len(plan.graph.splits[split]):
            results[split] = _ranker(plan, weights, split, plan.config.eval.final_sample)(lambda: None)
            folder.log("final", **results[split])
    return results
