"""The one training loop. It runs the workers in short rounds, and between them logs, validates, saves and stops."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

from kgtrain.console import log, progress
from kgtrain.errors import DivergedError
from kgtrain.ranking.evaluation import summary
from kgtrain.runs.arrays import Descriptions
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.snapshots import best_models, checkpoints
from kgtrain.training.plan import Plan
from kgtrain.training.stopping import StopRequest, StopRequested
from kgtrain.training.worker import Totals, WorkerGroup

# Long enough that the barrier after a round costs little, and short enough to stop promptly.
ROUND_SECONDS = 1.0
REPORTS = 50
REPORTS_PER_NOTE = 5
# No sound run has a mean loss near this, and one that does can stay finite for long.
EXPLODED_LOSS = 1e10

Validate = Callable[[Callable[[], None]], dict[str, Any]]


class Tables(Protocol):
    """A run's tables, wherever they are, as the loop sees them."""

    def write_checkpoint(self, folder: Path) -> Descriptions: ...

    def write_model(self, folder: Path) -> Descriptions: ...


@dataclass
class Progress:
    """All that a checkpoint holds besides the tables."""

    total_steps: int
    step: int = 0
    examples: int = 0
    train_seconds: float = 0.0
    validated_step: int = 0
    best_mrr: float = -1.0
    validations_since_best: int = 0


class Loop:
    def __init__(
        self,
        plan: Plan,
        worker_group: WorkerGroup,
        tables: Tables,
        folder: RunFolder,
        validate: Validate | None,
        stop: StopRequest,
        state: Progress,
    ) -> None:
        """`validate` ranks the tables as they are. It takes a function to call often, which may raise."""
        self.plan, self.worker_group, self.tables, self.folder = plan, worker_group, tables, folder
        self.validate, self.stop, self.state = validate, stop, state
        self.config, self.total = plan.config, plan.total_steps
        self._report_every = math.ceil(self.total / REPORTS)
        self._validate_every = plan.steps_per_validation if validate else self.total
        self._round = worker_group.size
        self._unreported = [Totals()] * worker_group.size
        self._unreported_seconds = 0.0
        self._saved, self._saved_at = asdict(state) if state.step else None, time.monotonic()

    def run(self) -> bool:
        """Train to the end, or until asked to stop. True if training is complete and the best model is saved."""
        state = self.state
        try:
            with progress("training", self.total, " steps", initial=state.step) as bar:
                self._validate_if_due()
                while state.step < self.total and not self.stopped_early:
                    bar.update(self._train_round())
                    self._validate_if_due()
                    if self.stop.is_set and state.step < self.total:
                        raise StopRequested
                    if time.monotonic() - self._saved_at >= self.config.train.checkpoint_seconds:
                        self._save_checkpoint()
        except StopRequested:
            self.stop.announce()
            self._save_checkpoint()
            return False
        if self.stopped_early:
            log.info("Stopping early: no better MRR in the last %d validations.", state.validations_since_best)
        self._save_checkpoint()
        if not self.validate:
            best_models(self.folder).save(self.tables.write_model, {"step": state.step})
        return True

    @property
    def stopped_early(self) -> bool:
        patience = self.config.train.patience or math.inf
        return self.state.validations_since_best >= patience and self.state.step < self.total

    def _train_round(self) -> int:
        state, size = self.state, self.worker_group.size
        intervals = self._report_every, self._validate_every, self.config.parallel.sync_interval * size or self.total
        until = min(self.total, state.step + self._round, *((state.step // n + 1) * n for n in intervals))
        steps, started = range(state.step, until), time.perf_counter()
        each = self.worker_group.run(steps)
        seconds, totals = time.perf_counter() - started, sum(each, Totals())
        if not totals.loss <= EXPLODED_LOSS * totals.examples:
            raise DivergedError(f"the loss is {totals.loss / max(1, totals.examples):.3g} by step {until:,}")
        state.step, state.examples = until, state.examples + totals.examples
        state.train_seconds += seconds
        round_seconds = min(ROUND_SECONDS, self.config.train.checkpoint_seconds)
        self._round = size * max(1, int(round_seconds * len(steps) / seconds / size))
        self._unreported = [before + now for before, now in zip(self._unreported, each, strict=True)]
        self._unreported_seconds += seconds
        if until % self._report_every == 0 or until == self.total:
            self._report()
        return len(steps)

    def _position(self) -> dict[str, Any]:
        return {"step": self.state.step, "epoch": self.state.step / self.plan.steps_per_epoch}

    def _note(self, text: str) -> None:
        log.info(
            "step %s/%s  epoch %.1f  %s", f"{self.state.step:,}", f"{self.total:,}", self._position()["epoch"], text
        )

    def _report(self) -> None:
        totals = sum(self._unreported, Totals())
        loss, rate = totals.loss / max(1, totals.examples), totals.examples / self._unreported_seconds
        workers = [worker.describe() for worker in self._unreported]
        fields = {"loss": loss, "examples_per_second": rate, "train_seconds": self.state.train_seconds}
        self.folder.log("progress", **self._position(), **fields, workers=workers)
        if self.state.step % (self._report_every * REPORTS_PER_NOTE) == 0 or self.state.step == self.total:
            queue = ""
            if "staleness" in (overall := totals.describe()):
                queue = (
                    f"  blocked {overall['blocked_seconds'] / totals.seconds:.0%}  staleness {overall['staleness']:.2f}"
                )
            self._note(f"loss {loss:.4f}  {rate:,.0f} examples/s{queue}")
        self._unreported, self._unreported_seconds = [Totals()] * self.worker_group.size, 0.0

    def _poll(self) -> None:
        self.worker_group.check()
        # Not the time limit: a validation that takes longer than that would never be passed.
        if self.stop.is_signalled:
            raise StopRequested

    def _validate_if_due(self) -> None:
        state = self.state
        is_due = state.step % self._validate_every == 0 or state.step == self.total
        if not (self.validate and is_due and state.step > state.validated_step):
            return
        result = self.validate(self._poll)
        # After a kill, the best model on disk can be newer than the checkpoint, so each has its own comparison.
        saved = best_models(self.folder).newest()
        if saved is None or result["mrr"] > saved.state["valid"]["mrr"]:
            metrics = {name: value for name, value in result.items() if name != "seconds"}
            best_models(self.folder).save(self.tables.write_model, {"step": state.step, "valid": metrics})
        is_best = result["mrr"] > state.best_mrr
        state.validated_step, state.best_mrr = state.step, max(state.best_mrr, result["mrr"])
        state.validations_since_best = 0 if is_best else state.validations_since_best + 1
        self.folder.log("validation", **self._position(), train_seconds=state.train_seconds, best=is_best, **result)
        sample = f" (sample of {result['protocol']['triples']:,})" if result["protocol"]["sampled"] else ""
        self._note(f"valid{sample} {summary(result)}{'  best' if is_best else ''}")

    def _save_checkpoint(self) -> None:
        if self._saved != asdict(self.state):
            started = time.perf_counter()
            checkpoints(self.folder).save(self.tables.write_checkpoint, asdict(self.state))
            self.folder.log("checkpoint", **self._position(), seconds=time.perf_counter() - started)
        self._saved, self._saved_at = asdict(self.state), time.monotonic()
