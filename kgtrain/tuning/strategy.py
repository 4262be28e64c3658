"""Choosing the next trial.

The first is the defaults. The next ones each change one setting of the best point so far, and then Optuna's sampler
takes over. In the last part of the budget, the best points are tried again with a model as large as the time allows,
and then with one setting changed at a time.
"""

import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from kgtrain.config.schema import Config
from kgtrain.tuning.space import Point, Size, Space
from kgtrain.tuning.study import COMPLETE, FAILED, RUNNING, STOPPED, Study, Trial

# Large trials begin at these shares of the time and of the trials, and each takes about this share of the time.
_LARGE_FROM_TIME, _LARGE_FROM_TRIALS, _TIME_OF_A_LARGE_TRIAL = 0.38, 0.75, 0.2
_WORK_OF_AN_UNTIMED_LARGE_TRIAL = 3
# A model that is less than this much larger gains too little to be worth a second trial of its point.
_LEAST_GROWTH = 1.7
_RETRIED_POINTS, _MOST_REPEATS = 2, 30
# Trials are planned to end by one share of the budget, and are stopped if they would pass another.
_PLANNED_SHARE, _ALLOWED_SHARE, _CLOSING_SECONDS = 0.99, 1.05, 1.5


class Budget(NamedTuple):
    started: float  # a `time.monotonic()`
    seconds: float  # infinite where only the trials are counted
    trials: float  # likewise

    @property
    def spent(self) -> float:
        return time.monotonic() - self.started

    @property
    def left_to_plan(self) -> float:
        return _PLANNED_SHARE * self.seconds - self.spent - _CLOSING_SECONDS

    @property
    def left_at_most(self) -> float:
        return _ALLOWED_SHARE * self.seconds - self.spent - _CLOSING_SECONDS


class Proposal(NamedTuple):
    point: Point | None  # None for one of the sampler's
    probe: list[Any] | None = None


class Strategy:
    def __init__(self, space: Space, study: Study, budget: Budget) -> None:
        self._space, self._study, self._budget = space, study, budget
        self._earlier_seconds = max((trial.started + trial.seconds for trial in study.trials), default=0.0)
        finished = [trial.seconds / trial.work for trial in study.trials if trial.state == COMPLETE]
        # Seconds on this machine for one nominal second. Until a trial has shown that, any is taken to fit.
        self.pace = finished[-1] if finished else 0.0
        self.have_defaults_overrun = False

    @property
    def _counted(self) -> list[Trial]:
        return [trial for trial in self._study.trials if trial.state != STOPPED]

    def next_trial(self) -> tuple[Trial, Config] | None:
        """None if no new trial fits what is left."""
        budget, done = self._budget, self._counted
        if len(done) >= budget.trials or (self._study.leader and budget.left_to_plan <= 0):
            return None
        is_late = budget.spent > _LARGE_FROM_TIME * budget.seconds or len(done) >= _LARGE_FROM_TRIALS * budget.trials
        is_large = is_late and self._study.leader is not None
        for point, probe in self._proposals(is_large):
            handle = self._study.ask(point)
            size = self._size(handle.params, is_large) if done or self.have_defaults_overrun else Size()
            if size is not None:
                config = self._space.config(handle.params, size)
                if (settings := self._space.varied(config)) not in [trial.settings for trial in done]:
                    started, work = self._earlier_seconds + budget.spent, self._space.work(config)[0]
                    number = len(self._study.trials) + 1
                    self._study.begin(
                        Trial(number, settings, handle.params, list(size), work, started, probe, handle=handle)
                    )
                    return self._study.trials[-1], config
            self._study.drop(handle)
            if size is None and point is None:
                break
        return None

    def _proposals(self, is_large: bool) -> Iterator[Proposal]:
        done, centre, leader = self._counted, self._space.centre, self._study.leader
        if not any(trial.point == centre for trial in done):
            yield Proposal(centre)
        if is_large and leader:
            ranked = sorted((trial for trial in done if trial.state == COMPLETE), key=lambda trial: -trial.mrr)
            large = [trial for trial in done if math.prod(trial.size) > 1]
            best = [trial.point for trial in ranked if math.prod(trial.size) <= 1][:_RETRIED_POINTS]
            yield from (Proposal(point) for point in best if point not in [trial.point for trial in large])
            for key, value in self._space.probes_when_large(leader.point) if large else ():
                if key not in [trial.probe[0] for trial in large if trial.probe]:
                    yield Proposal(leader.point | {key: value}, [key, value])
        best_probe = leader and math.prod(leader.size) <= 1 and leader.probe
        for key, value in (self._space.probe_beyond(*best_probe) if best_probe else []) + self._space.probes:
            if [key, value] not in [trial.probe for trial in done]:
                yield Proposal(self._best_point() | {key: value}, [key, value])
        yield from [Proposal(None)] * _MOST_REPEATS

    def _best_point(self) -> Point:
        """The leader's, and the probes that ran beside it and were also better than all before them."""
        point, finished = dict(self._space.centre), [trial for trial in self._counted if trial.state == COMPLETE]
        for trial in sorted(finished, key=lambda trial: trial.mrr):
            before = [own.mrr for own in finished if own.started + own.seconds <= trial.started or own.probe is None]
            if trial.probe and trial.mrr > max(before, default=math.inf):
                point[trial.probe[0]] = trial.probe[1]
        leader = self._study.leader
        return point | {
            key: value for key, value in (leader.point if leader else {}).items() if value != self._space.centre[key]
        }

    def _size(self, point: Point, is_large: bool) -> Size | None:
        """None if the point does not fit the time. Only a search that has no model yet cuts a trial's epochs."""
        space, left = self._space, self._budget.left_to_plan
        work, final = space.work(space.config(point, Size()))
        if self.pace * (work + final) > left and self.pace:
            if self._study.leader or (not space.can_lengthen and any(own.state == RUNNING for own in self._counted)):
                return None
            return Size(1, max(0.01, 0.8 * (left / self.pace - final) / work)) if space.can_lengthen else Size()
        if not is_large:
            return Size()
        if left == math.inf:
            affordable = _WORK_OF_AN_UNTIMED_LARGE_TRIAL * (work + final)
        else:
            affordable = left / max(1, round(left / (_TIME_OF_A_LARGE_TRIAL * self._budget.seconds))) / self.pace
        failed = [trial.size[0] for trial in self._counted if trial.state == FAILED and trial.size[0] > 1]
        best = Size()
        for size in space.larger_sizes():
            if (
                sum(space.work(space.config(point, size))) > affordable
                or size.width > min(failed, default=math.inf) / 1.5
            ):
                break
            best = size
        return best if math.prod(best) >= _LEAST_GROWTH else Size()
