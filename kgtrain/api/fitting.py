"""Training as a function of a plan. It knows no run folder, so one loaded graph can be trained many times."""

import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from kgtrain.devices.processor import threads
from kgtrain.errors import DivergedError
from kgtrain.parallel.backend import Arrays, Backend
from kgtrain.parallel.backends import open_backend
from kgtrain.ranking.evaluation import Evaluation, Protocol
from kgtrain.ranking.scorer import NonFiniteScoreError
from kgtrain.ranking.task import Poll
from kgtrain.runs.snapshots import fill_tables
from kgtrain.training.loop import Journal, Loop, Progress
from kgtrain.training.plan import Plan
from kgtrain.training.stopping import StopRequest


class Validation(NamedTuple):
    step: int
    metrics: dict[str, Any]
    model: Arrays  # valid only during the callback


class Outcome(NamedTuple):
    progress: Progress
    is_complete: bool
    stopped_early: bool


def fit(
    plan: Plan,
    on_validation: Callable[[Validation], bool | None],
    *,
    backend: Backend | None = None,
    start: Progress | None = None,
    frozen: Arrays | None = None,
    journal: Journal | None = None,
    stop: StopRequest | None = None,
) -> Outcome:
    """Train, and call `on_validation` after each validation. Training ends early if that gives True.

    With `start`, the tables of `backend` hold the run up to there. Otherwise it begins at their initial values.
    """
    state, journal = start or Progress(plan.total_steps, padding=plan.padding), journal or Journal()
    with (
        nullcontext(backend) if backend else open_backend(plan, Path()) as place,
        threads(plan.config.parallel.threads),
    ):
        if not start:
            fill_tables(place.tables, plan.initial_blocks)
        evaluation = prepared(plan, "valid", plan.config.eval.sample) if plan.steps_per_validation else None

        def validate(poll: Poll) -> tuple[dict[str, Any], bool]:
            assert evaluation is not None
            with place.whole_model() as model:
                metrics = rank(place, model, evaluation, poll)
                return metrics, bool(on_validation(Validation(state.step, metrics, model)))

        with place.start_workers(frozen or {}) as (workers, others):
            processes = {"main": os.getpid(), **others}
            journal.log("start", step=state.step, total_steps=plan.total_steps, processes=processes)
            loop = Loop(plan, workers, validate if evaluation else None, journal, stop or StopRequest(), state)
            return Outcome(state, loop.run(), loop.stopped_early)


def prepared(plan: Plan, split: str, sample: int) -> Evaluation:
    protocol = Protocol.of_run(plan.config.eval, plan.graph, sample)
    return Evaluation(plan.graph, plan.graph.splits[split], split, protocol)


def rank(
    backend: Backend, model: Arrays, evaluation: Evaluation, poll: Poll = lambda: None, *, baselines: bool = False
) -> dict[str, Any]:
    started = time.perf_counter()
    counts = backend.count_ahead(model, evaluation.task, poll)
    timing = {"reranked": False, "seconds": time.perf_counter() - started}
    try:
        return evaluation.report(counts, baselines=baselines) | timing
    except NonFiniteScoreError:
        raise DivergedError("a score is not finite") from None
