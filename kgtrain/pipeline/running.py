"""Carrying out a planned run in its folder: fill the tables, fit, rank, and record the outcome."""

import shlex
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import torch

from kgtrain.console import log
from kgtrain.devices.processor import threads
from kgtrain.errors import RunInterrupted, describe_failure
from kgtrain.parallel.backend import Backend
from kgtrain.parallel.backends import open_backend
from kgtrain.parallel.cluster.ranks import Ranks
from kgtrain.pipeline.finishing import finish, with_comparison, with_fold_in_trust
from kgtrain.pipeline.fitting import TrainingRanker, Validation, fit, validator
from kgtrain.pipeline.planning import EventHook
from kgtrain.ranking.evaluation import followed_value
from kgtrain.runs.arrays import write_arrays
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.integrity import DamagedRunError
from kgtrain.runs.migration import was_validated_otherwise
from kgtrain.runs.recovery import ResumePoint
from kgtrain.runs.snapshots import Snapshot, Snapshots, arrays_of, best_models, checkpoints, fill_rows, origins
from kgtrain.runs.starting import drop_replaced_run
from kgtrain.training.inheritance import Inheritance, report_drift
from kgtrain.training.loop import Journal, Progress
from kgtrain.training.plan import Plan
from kgtrain.training.stopping import StopRequest


@dataclass
class TrainingRun(Journal):
    plan: Plan
    folder: RunFolder
    stop: StopRequest
    inheritance: Inheritance | None
    ranks: Ranks | None
    resume_point: ResumePoint
    on_event: EventHook | None = None
    _started: float = field(default_factory=time.perf_counter)
    _saved_step: int | None = None  # of the best model that this process saved last

    def complete(self) -> dict[str, Any]:
        """Train and rank, and record the outcome whatever it is."""
        plan, folder = self.plan, self.folder
        try:
            with (
                open_backend(plan, folder.path, self.ranks, self.stop) as backend,
                threads(plan.config.parallel.threads),
            ):
                self._backend: Backend = backend
                with self.stop:
                    results = self._train()
                if results["status"] == "interrupted":
                    raise RunInterrupted(
                        f"stopped by {self.stop.cause} at step {results['steps']:,} of {plan.total_steps:,}. "
                        f"The checkpoint is saved: continue with --resume --out {shlex.quote(str(folder.path))}",
                        self.stop.exit_status,
                        results,
                    )
                results = self._finish(results)
            if plan.total_steps:
                results = with_comparison(folder, results, plan.config)
            elif results.get("init", {}).get("entities", {}).get("added"):
                results = with_fold_in_trust(folder, results, plan.config)
            folder.log("end", status="finished")
            return results
        except BaseException as error:
            status = "interrupted" if isinstance(error, RunInterrupted | KeyboardInterrupt | SystemExit) else "failed"
            folder.check_writer()  # If the folder is lost, that is the cause of whatever went wrong.
            with suppress(OSError):  # The disk may be the very thing that failed.
                folder.record(status=status)
                folder.log("end", status=status, message=describe_failure(error) or repr(error))
            raise

    def log(self, event: str, **fields: Any) -> None:
        setup = {"setup_seconds": time.perf_counter() - self._started} if event == "start" else {}
        self.folder.log(event, **fields, **setup)
        if self.on_event:
            self.on_event(event, fields)

    def save_checkpoint(self, state: Progress) -> None:
        checkpoints(self.folder).save(self._backend.write_checkpoint, asdict(state))
        if state.step:
            drop_replaced_run(self.folder)

    def _train(self) -> dict[str, Any]:
        start = self._restore() or self._inherit()
        first_step = start.step if start else 0
        masks = self.folder.frozen() if self.plan.config.init.freeze != "none" else {}
        frozen = {name: torch.from_numpy(mask) for name, mask in masks.items()}
        state, is_complete, stopped_early = fit(
            self.plan,
            self._keep_if_best,
            start=start,
            frozen=frozen,
            backend=self._backend,
            journal=self,
            stop=self.stop,
        )
        best = best_models(self.folder).newest()
        return {
            "run": str(self.folder.path),
            "status": "finished" if is_complete and not self.stop.signal else "interrupted",
            "steps": state.step,
            "examples": state.examples,
            "train_seconds": state.train_seconds,
            "examples_per_second": state.examples / (state.train_seconds or 1),
            "resumed_from_step": first_step,
            "best_step": best and best.state["step"],
            "stopped_early": stopped_early,
            "valid": None,
            "test": None,
        }

    def _restore(self) -> Progress | None:
        (checkpoint, lost_best), paths = self.resume_point, checkpoints(self.folder).paths()
        if lost_best:
            Snapshots.discard(best_models(self.folder).paths())
        if not checkpoint:
            return None
        Snapshots.discard(paths[: paths.index(checkpoint.path)])  # The later ones are damaged.
        best_anew = self._validate_best_anew()
        for name, target in arrays_of(self._backend.tables).items():
            fill_rows(target, map(torch.from_numpy, checkpoint.blocks(name)))
        state = replace(Progress(**checkpoint.state).continued(self.plan), **best_anew)
        log.info("Resuming from step %s.", f"{state.step:,}")
        return replace(state, validated_step=-1, best_mrr=-1.0, validations_since_best=0) if lost_best else state

    def _validate_best_anew(self) -> dict[str, Any]:
        """If an earlier release ranked it otherwise, no later model could fairly beat it. Gives what that changes."""
        best = best_models(self.folder).newest()
        if not (best and self.plan.steps_per_validation and was_validated_otherwise(best.state)):
            return {}
        with self._backend.whole_model(best) as model:
            metrics = validator(self.plan)(TrainingRanker(self._backend, model))
            self._save_best(Validation(best.state["step"], metrics, model))
        return {"best_mrr": followed_value(metrics)}

    def _inherit(self) -> Progress | None:
        """All that is taken over is saved at once, so that the run never needs its source again."""
        if not (old := self.inheritance):
            return None
        tables, state = self._backend.tables, Progress(self.plan.total_steps, padding=self.plan.padding)
        for name, (weights, accumulators) in tables.items():
            fill_rows(weights, old.weights(name, self.plan.initial_blocks(name)))
            fill_rows(accumulators, old.accumulators(name))
        if masks := old.frozen():
            self.folder.save_frozen(masks)
        origins(self.folder).save(partial(write_arrays, old.origin(tables)), old.counts)
        self.save_checkpoint(state)
        self.inheritance = None
        return state

    def _keep_if_best(self, validation: Validation) -> None:
        # After a kill, the best model on disk can be newer than the checkpoint, so the comparison is with the disk.
        saved = best_models(self.folder).newest()
        if saved is None or followed_value(validation.metrics) > followed_value(saved.state["valid"]):
            self._save_best(validation)
            self._saved_step = validation.step
            drop_replaced_run(self.folder)

    def _save_best(self, validation: Validation) -> None:
        valid = {name: value for name, value in validation.metrics.items() if name != "seconds"}
        best_models(self.folder).save(
            partial(write_arrays, validation.model), {"step": validation.step, "valid": valid}
        )

    def _finish(self, results: dict[str, Any]) -> dict[str, Any]:
        """The last checkpoint is saved, so the best model can take its place in the tables."""
        plan, series, last_step = self.plan, best_models(self.folder), results["steps"]
        best, is_ranked = series.newest() if plan.steps_per_validation else None, not self.on_event
        with ExitStack() as stack:
            ranker = None
            if not best or (is_ranked and plan.config.eval.final and plan.ranked_splits):
                model = stack.enter_context(self._backend.whole_model(None if self._saved_step == last_step else best))
                if not best:
                    series.save(partial(write_arrays, model), {"step": last_step})
                ranker = TrainingRanker(self._backend, model) if is_ranked else None
            drop_replaced_run(self.folder)
            best = series.newest()
            assert best is not None
            results = results | {"best_step": best.state["step"], **self._drift(best)}
            graph = replace(plan.graph, is_validated=False) if plan.config.ignores_validation else plan.graph
            return finish(self.folder, ranker, results, plan.config.eval, graph)

    def _drift(self, best: Snapshot) -> dict[str, Any]:
        try:
            if origin := origins(self.folder).newest():
                return {"init": report_drift(origin, best)}
            if self.plan.config.init.run or self.plan.config.init.vectors:
                log.warning("the run does not have the rows that it began with, so the drift is not reported.")
        except DamagedRunError as error:
            log.warning("%s So the drift is not reported.", error.problem)
        return {}
