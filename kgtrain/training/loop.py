"""The one training loop. It runs the workers in short rounds, and between them logs, validates, saves and stops."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from kgtrain.console import log, progress
from kgtrain.errors import DivergedError
from kgtrain.ranking.evaluation import followed_value, metric_title, summary
from kgtrain.ranking.task import Poll
from kgtrain.training.plan import Plan
from kgtrain.training.stopping import StopRequest, StopRequested
from kgtrain.training.worker import Totals, WorkerGroup

# Long enough that the barrier after a round costs little, and short enough to stop promptly.
ROUND_SECONDS = 1.0
REPORTS = 50
REPORTS_PER_NOTE = 5
# No sound run has a mean loss near this, and one that does can stay finite for long.
EXPLODED_LOSS = 1e10

# Ranks the tables as they are. Gives the metrics, and whether to stop.
Validate = Callable[[Poll], tuple[dict[str, Any], bool]]


@dataclass
class Progress:
    """All that a checkpoint holds besides the tables."""

    total_steps: int
    step: int = 0
    examples: int = 0
    train_seconds: float = 0.0
    validated_step: int = 0  # Below 0, a validation is due at once.
    best_mrr: float = -1.0  # or the best of another `eval.metric`. Checkpoints store it by this name.
    validations_since_best: int = 0
    padding: float = 1.0  # that of the plan which counted the steps

    def continued(self, plan: Plan) -> "Progress":
        """The same point of the run in this plan's steps, of which an epoch has more on more ranks."""
        scale = plan.padding / self.padding if plan.config.train.epochs else 1
        step, validated = (min(plan.total_steps, round(scale * n)) for n in (self.step, self.validated_step))
        since_best = self.validations_since_best if self.total_steps == plan.total_steps else 0
        counts = self.examples, self.train_seconds, validated, self.best_mrr, since_best
        return Progress(plan.total_steps, step, *counts, plan.padding)


class Journal:
    """What is kept of a training. This one keeps nothing."""

    def log(self, event: str, **fields: Any) -> None: ...

    def save_checkpoint(self, state: Progress) -> None: ...


@dataclass
class Loop:
    plan: Plan
    worker_group: WorkerGroup
    validate: Validate | None
    journal: Journal
    stop: StopRequest
    state: Progress

    def __post_init__(self) -> None:
        self.config, self.total, self._is_dismissed = self.plan.config, self.plan.total_steps, False
        self._report_every = math.ceil(self.total / REPORTS)
        self._validate_every = self.plan.steps_per_validation or self.total
        self._round = self.worker_group.size
        self._unreported, self._unreported_seconds = [Totals()] * self.worker_group.size, 0.0
        self._saved, self._saved_at = asdict(self.state) if self.state.step else None, time.monotonic()

    def run(self) -> bool:
        """Train to the end, or until asked to stop. True if training is complete."""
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
            log.info("Stopping on %s, once a checkpoint is saved.", self.stop.cause)
            self._save_checkpoint()
            return False
        if self.stopped_early and not self._is_dismissed:
            metric = metric_title(self.config.eval.metric)
            log.info("Stopping early: no better %s in the last %d validations.", metric, state.validations_since_best)
        self._save_checkpoint()
        return True

    @property
    def stopped_early(self) -> bool:
        patience = self.config.train.patience or math.inf
        return (self._is_dismissed or self.state.validations_since_best >= patience) and self.state.step < self.total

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
        self.journal.log("progress", **self._position(), **fields, workers=workers)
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
        if self.stop.signal:
            raise StopRequested

    def _validate_if_due(self) -> None:
        state = self.state
        is_due = state.step % self._validate_every == 0 or state.step == self.total or state.validated_step < 0
        if not (self.validate and is_due and state.step > state.validated_step):
            return
        result, self._is_dismissed = self.validate(self._poll)
        is_best = followed_value(result) > state.best_mrr
        state.validated_step, state.best_mrr = state.step, max(state.best_mrr, followed_value(result))
        state.validations_since_best = 0 if is_best else state.validations_since_best + 1
        self.journal.log("validation", **self._position(), train_seconds=state.train_seconds, best=is_best, **result)
        sample = f" (sample of {result['protocol']['triples']:,})" if result["protocol"]["sampled"] else ""
        self._note(f"valid{sample} {summary(result)}{'  best' if is_best else ''}")

    def _save_checkpoint(self) -> None:
        if self._saved != asdict(self.state):
            started = time.perf_counter()
            self.journal.save_checkpoint(self.state)
            self.journal.log("checkpoint", **self._position(), seconds=time.perf_counter() - started)
        self._saved, self._saved_at = asdict(self.state), time.monotonic()
