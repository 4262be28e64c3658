"""Putting the estimate behind a choice of mode to the test, on the user's own cards."""

from dataclasses import replace

from kgtrain.checking.isolation import verdicts
from kgtrain.checking.trial import Trial
from kgtrain.config.tags import Tag
from kgtrain.console import log
from kgtrain.training import scaling
from kgtrain.training.compatibility import is_built_in
from kgtrain.training.modes import Mode
from kgtrain.training.plan import Plan

_TIMED_SECONDS = 2.0
# For both modes: a process, its workers, a scratch graph, and rounds of steps that double up to that time.
_COST_SECONDS = 2 * (scaling.START_SECONDS + 10 + 2 * _TIMED_SECONDS)
_MOST_SHARE = 0.1


def timed(plan: Plan) -> Plan:
    """The plan in whichever is really faster, one card or shards, if the run is long enough to pay for finding out."""
    mode, rival = plan.mode, plan.mode.rival
    if not (rival and is_built_in(plan.model)) or _MOST_SHARE * mode.seconds < _COST_SECONDS:
        return plan
    log.info("Timing some steps %s and %s.", mode.title, rival.title)
    modes, examples = [mode, rival], plan.total_steps * plan.config.train.batch_size
    for number, verdict in enumerate(verdicts([_trial(plan, each) for each in modes])):
        if not verdict.examples_per_second:
            log.warning("steps %s cannot be timed: %s. The estimate stands.", modes[number].title, verdict.problem)
            return plan
        start = scaling.START_SECONDS * modes[number].config.parallel.is_sharded
        modes[number] = modes[number]._replace(seconds=start + examples / verdict.examples_per_second)
    best, other = sorted(modes, key=lambda each: each.seconds)
    return replace(plan, config=best.config, mode=best.against(other, "by timing, about"))


def _trial(plan: Plan, mode: Mode) -> Trial:
    """On a scratch graph with tables of the real size. Its few triples must not narrow the negatives."""
    settings = mode.config.settings_tagged(Tag.TIMED)
    settings |= {
        "negatives.typed": False,
        "negatives.unseen": True,
        "train.epochs": None,
        "train.steps": plan.total_steps,
    }
    return Trial("speed", settings, _TIMED_SECONDS, len(plan.graph.entities), len(plan.graph.relations))
