"""Carrying out a planned run in its folder: fill the tables, train, rank, and record the outcome."""

import os
import shlex
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from kgtrain.console import log
from kgtrain.errors import DivergedError, RunInterrupted, describe_failure
from kgtrain.kernels.processor import threads
from kgtrain.parallel.backend import Backend, Machine
from kgtrain.parallel.cluster.backend import Cluster
from kgtrain.parallel.cluster.ranks import Ranks
from kgtrain.ranking.evaluation import Evaluation, Protocol
from kgtrain.ranking.scorer import NonFiniteScoreError
from kgtrain.ranking.task import Poll
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.snapshots import best_models, fill_rows, restore
from kgtrain.training.loop import Loop, Progress, Validate
from kgtrain.training.plan import Plan
from kgtrain.training.stopping import StopRequest
from kgtrain.training.warm_start import Inheritance


@dataclass
class Run:
    plan: Plan
    folder: RunFolder
    stop: StopRequest
    inheritance: Inheritance | None
    ranks: Ranks | None

    def finish(self) -> dict[str, Any]:
        """Train and rank, and record the outcome whatever it is."""
        plan, folder, started = self.plan, self.folder, time.perf_counter()
        try:
            backend = Cluster(plan, self.ranks, self.stop) if self.ranks else Machine(plan, folder.path)
            with backend, threads(plan.config.parallel.threads):
                with self.stop:
                    results = self._train(backend, started)
                if results["status"] == "interrupted":
                    raise RunInterrupted(
                        f"stopped by {self.stop.cause} at step {results['steps']:,} of {plan.total_steps:,}. "
                        f"The checkpoint is saved: continue with --resume --out {shlex.quote(str(folder.path))}",
                        self.stop.exit_status,
                        results,
                    )
                results |= self._judge_best(backend, results["steps"])
            folder.finish(results)
            folder.log("end", status="finished")
            return results
        except BaseException as error:
            status = "interrupted" if isinstance(error, RunInterrupted | KeyboardInterrupt | SystemExit) else "failed"
            with suppress(OSError):  # The disk may be the very thing that failed.
                folder.record(status=status)
                folder.log("end", status=status, message=describe_failure(error) or repr(error))
            raise

    def _train(self, backend: Backend, started: float) -> dict[str, Any]:
        plan, folder = self.plan, self.folder
        state = self._restore(backend) or self._initialise(backend)
        first_step = state.step
        frozen = folder.frozen() if plan.config.init.freeze != "none" else {}
        validate = self._ranker(backend, "valid", plan.config.eval.sample) if plan.steps_per_validation else None
        with backend.start_workers({name: torch.from_numpy(mask) for name, mask in frozen.items()}) as (
            worker_group,
            processes,
        ):
            setup = {"setup_seconds": time.perf_counter() - started, "processes": {"main": os.getpid(), **processes}}
            folder.log("start", step=state.step, total_steps=plan.total_steps, **setup)
            loop = Loop(plan, worker_group, backend, folder, validate, self.stop, state)
            is_complete = loop.run() and not self.stop.is_signalled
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

    def _restore(self, backend: Backend) -> Progress | None:
        if not (saved := restore(self.folder, backend.tables)):
            return None
        log.info("Resuming from step %s.", f"{saved['step']:,}")
        state = Progress(**saved)
        if state.total_steps != self.plan.total_steps:
            state.total_steps, state.validations_since_best = self.plan.total_steps, 0
        return state

    def _initialise(self, backend: Backend) -> Progress:
        plan, old = self.plan, self.inheritance
        for name, (weights, accumulators) in backend.tables.items():
            fresh = plan.initial_blocks(name)
            fill_rows(weights, old.weights(name, fresh) if old else fresh)
            fill_rows(accumulators, old.accumulators(name, accumulators.shape) if old else ())
        if old and (masks := old.frozen()):
            self.folder.save_frozen(masks)
        return Progress(plan.total_steps)

    def _ranker(self, backend: Backend, split: str, sample: int) -> Validate:
        protocol = Protocol(typed=self.plan.config.eval.typed, sample=sample)
        evaluation = Evaluation(self.plan.graph, self.plan.graph.splits[split], split, protocol)

        def rank(poll: Poll) -> dict[str, Any]:
            started = time.perf_counter()
            try:
                ranks = evaluation.ranks_from(backend.count_ahead(evaluation.task, poll))
            except NonFiniteScoreError:
                raise DivergedError("a score is not finite") from None
            return evaluation.report(ranks) | {"seconds": time.perf_counter() - started}

        return rank

    def _judge_best(self, backend: Backend, last_step: int) -> dict[str, Any]:
        """The last checkpoint is saved, so the best model can take its place in the tables."""
        best, config = best_models(self.folder).newest(), self.plan.config
        assert best is not None
        results = {"init": self.inheritance.report(best)} if self.inheritance else {}
        splits = [split for split in ("valid", "test") if config.eval.final and len(self.plan.graph.splits[split])]
        if splits and best.state["step"] != last_step:
            backend.load_model(best)
        for split in splits:
            results[split] = self._ranker(backend, split, config.eval.final_sample)(lambda: None)
            self.folder.log("final", **results[split])
        return results
