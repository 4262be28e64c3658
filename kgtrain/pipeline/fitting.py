"""Training as a function of a plan. It knows no run folder, so one loaded graph can be trained many times."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kgtrain.devices.processor import threads
from kgtrain.errors import DivergedError
from kgtrain.kg.trained_rows import TrainedRows
from kgtrain.parallel.backend import Arrays, Backend
from kgtrain.parallel.backends import open_backend
from kgtrain.pipeline.finishing import ranked
from kgtrain.ranking.evaluation import Protocol
from kgtrain.ranking.given import evaluation_of
from kgtrain.ranking.lists import TopLists
from kgtrain.ranking.ranker import CountsAhead
from kgtrain.ranking.task import Poll, Task
from kgtrain.runs.snapshots import fill_tables
from kgtrain.training.loop import Journal, Loop, Progress
from kgtrain.training.plan import Plan
from kgtrain.training.stopping import StopRequest


class Validation(NamedTuple):
    step: int
    metrics: dict[str, Any]
    model: Arrays  # valid only during the callback


class FitResult(NamedTuple):
    progress: Progress
    is_complete: bool
    stopped_early: bool


@dataclass
class TrainingRanker(CountsAhead):
    """A model whose rows are where training has put them. It is valid inside `Backend.whole_model`."""

    backend: Backend
    model: Arrays
    poll: Poll = lambda: None

    def count_ahead(self, task: Task) -> np.ndarray:
        if (counts := self.backend.count_ahead(self.model, task, self.poll))[:, 2].any():
            raise DivergedError("a score is not finite")
        return counts

    count_ahead_in_lists = count_ahead


def fit(
    plan: Plan,
    on_validation: Callable[[Validation], bool | None],
    *,
    backend: Backend | None = None,
    start: Progress | None = None,
    frozen: Arrays | None = None,
    journal: Journal | None = None,
    stop: StopRequest | None = None,
) -> FitResult:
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
        if not plan.total_steps:
            return FitResult(state, True, False)
        metrics_of = validator(plan) if plan.steps_per_validation else None

        def validate(poll: Poll) -> tuple[dict[str, Any], bool]:
            assert metrics_of is not None
            with place.whole_model() as model:
                metrics = metrics_of(TrainingRanker(place, model, poll))
                return metrics, bool(on_validation(Validation(state.step, metrics, model)))

        with place.start_workers(frozen or {}) as (workers, others):
            processes = {"main": os.getpid(), **others}
            journal.log("start", step=state.step, total_steps=plan.total_steps, processes=processes)
            loop = Loop(plan, workers, validate if metrics_of else None, journal, stop or StopRequest(), state)
            return FitResult(state, loop.run(), loop.stopped_early)


def validator(plan: Plan) -> Callable[[TrainingRanker], dict[str, Any]]:
    """Gives the metrics by which the best model is chosen."""
    protocol, metric = Protocol.of_run(plan.config.eval, plan.graph, plan.config.eval.sample), plan.config.eval.metric
    evaluation = evaluation_of(plan.graph, "valid", protocol, metric)
    lists = TopLists.for_metric(evaluation, TrainedRows.of(plan.graph), metric)
    return lambda ranker: ranked(ranker, evaluation, lists)
