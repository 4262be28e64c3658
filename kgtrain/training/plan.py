"""From the settings that a user gave, and a graph, to everything that is decided before the first step."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from kgtrain.config.schema import Config
from kgtrain.console import log
from kgtrain.devices.choosing import accelerator
from kgtrain.errors import InputError
from kgtrain.kernels.types import Comparator
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.kg.learned import Learned
from kgtrain.models import Model
from kgtrain.ranking.evaluation import Protocol, all_learned, only_later_names
from kgtrain.training.compatibility import Case, refuse_conflicts
from kgtrain.training.defaults import with_defaults
from kgtrain.training.examples import example_groups, steps_per_epoch
from kgtrain.training.modes import Mode, choose_mode
from kgtrain.training.placement import TablePlacement, gpus_of
from kgtrain.training.recipe import build_model
from kgtrain.training.shares import Division, rehearsed_triples

_MOST_STEPS = 10**18


@dataclass
class Plan:
    config: Config  # with nothing left to choose
    graph: KnowledgeGraph
    model: Model
    division: Division
    total_steps: int
    padding: float  # the steps of an epoch, as a multiple of those that undivided triples would take
    mode: Mode  # why its `parallel` settings are as they are

    @property
    def steps_per_epoch(self) -> int:
        return self.division.steps_per_epoch

    @property
    def placements(self) -> dict[str, TablePlacement]:
        tables = self.model.tables.values()
        return {table.name: TablePlacement.of(table, self.config, self.model, self.graph) for table in tables}

    @property
    def steps_per_validation(self) -> int:
        """0 for a run that is never validated."""
        schedule = self.config.eval
        steps = schedule.every_steps or (schedule.every and max(1, schedule.every * self.steps_per_epoch))
        return round(min(steps, self.total_steps)) if self.has_validation_triples else 0

    @cached_property
    def has_validation_triples(self) -> bool:
        """Any that the model has not learned. After a split by time, a query must start from a trained name too."""
        protocol, triples = Protocol.of_run(self.config.eval, self.graph), Learned(self.graph).held_out("valid")
        is_too_late = protocol.asks(triples).any() and not protocol.asks_of(self.graph, triples).any()
        return bool(len(triples)) and not is_too_late

    @cached_property
    def ranked_splits(self) -> list[str]:
        """The held-out splits that have a triple of the question which the run is judged by."""
        protocol = Protocol.of_run(self.config.eval, self.graph)
        return [split for split in ("valid", "test") if protocol.can_rank(self.graph, split)]

    def initial_blocks(self, table: str) -> Iterator[Tensor]:
        return self.model.tables[table].initial_blocks(self.placements[table].rows, self.config.train.seed)


def make_plan(given: Config, graph: KnowledgeGraph) -> Plan:
    gpus = gpus_of(given)
    config = _whole_chunks(with_defaults(given, graph, accelerator().card(gpus[0]) if gpus else None))
    model = build_model(config)
    groups = example_groups(graph, config, model, rehearsed_triples(graph, config))
    undivided = steps_per_epoch(groups, config)
    mode = choose_mode(config, model, graph, _total_steps(config, undivided))
    config = mode.config
    refuse_conflicts(Case(config, model, graph))
    division = Division(graph, config, model, groups)
    per_epoch = division.steps_per_epoch
    plan = Plan(config, graph, model, division, _total_steps(config, per_epoch), per_epoch / undivided, mode)
    _check_question(plan)
    return plan


def _check_question(plan: Plan) -> None:
    """Before the work, and not at the first validation or the end."""
    for split in {"valid", "test"} - set(plan.ranked_splits):
        problem = f"eval.relations, eval.side and eval.among leave none of the {split} triples to rank."
        if Protocol.of_run(plan.config.eval, plan.graph).asks(Learned(plan.graph).held_out(split)).any():
            log.warning("%s", only_later_names(split))
            continue
        if split == "valid" and plan.steps_per_validation:
            raise InputError(f"{problem} Choose others, or hold out such triples with data.split_relations.")
        if count := len(plan.graph.splits[split]):
            log.warning("%s", problem if len(Learned(plan.graph).held_out(split)) else all_learned(split, count))


def _total_steps(config: Config, per_epoch: int) -> int:
    if config.train.epochs == 0 and not config.train.steps:
        return 0
    if (steps := config.train.steps or (config.train.epochs or 1) * per_epoch) > _MOST_STEPS:
        raise InputError(f"train.epochs or train.steps gives more than {_MOST_STEPS:.0e} steps. Lower it.")
    return max(1, round(steps))


def _whole_chunks(config: Config) -> Config:
    batch = config.train.batch_size
    chunk = min(config.negatives.chunk, batch)
    if batch % chunk:
        batch += -batch % chunk
        log.warning("train.batch_size is rounded up to %d, a multiple of negatives.chunk.", batch)
    return config.updated({"train.batch_size": batch, "negatives.chunk": chunk})


def note_ignored_settings(given: Config, plan: Plan) -> None:
    """Say which of the user's settings have no effect beside the others."""
    config, model, chosen = plan.config, plan.model, given.flat(given_only=True)
    draws_none = config.negatives.count == "all" and "with negatives.count=all"
    no_valid = not plan.has_validation_triples and "without validation triples"
    other_model = f"on {model.name}"
    cannot_pin = "here: it needs a GPU and a host table, and no encoder, relation partitions or torchrun"
    cannot_record = "here: it needs a table on GPUs or a pinned one, and no encoder"
    reasons = {
        "model.gamma": model.comparator is Comparator.DOT and other_model,
        "model.relation_dim": not model.has_relation_dim and other_model,
        "loss.adversarial_temperature": config.loss.name == "softmax" and not config.loss.pairwise and "on softmax",
        "loss.recency": plan.graph.times is None and "without data.time",
        "loss.side_weight": not config.eval.relations and config.loss.side_weight != 1 and "without eval.relations",
        "negatives.degree_fraction": draws_none,
        "negatives.in_batch": draws_none,
        "negatives.anchors": draws_none,
        "parallel.pin_table": not config.parallel.pin_table and cannot_pin,
        "parallel.cuda_graph": not config.parallel.cuda_graph and cannot_record,
        "parallel.peer_access": not config.parallel.peer_access and "here: it needs shards on cards that allow it",
        "eval.every": no_valid,
        "train.patience": no_valid or (not plan.steps_per_validation and "with eval.every=0"),
    }
    if chosen.get("negatives.by_relation") is False and config.negatives.by_relation:
        log.warning("negatives.by_relation=false has no effect %s, whose chunks share one matrix.", other_model)
    for key, reason in reasons.items():
        if reason and chosen.get(key):
            log.warning("%s has no effect %s.", key, reason)
