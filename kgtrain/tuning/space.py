"""The settings that a search varies, and the config of a trial.

A *knob* is a setting that is searched unless the user fixes it. Its *position*, from -1 to 1, is relative to the value
that kgtrain would choose, which is at 0. So the space follows the graph and the model. A *point* has a position for
each knob, and a value for each of the user's ranges.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from kgtrain.config.ranges import Range, Ranges
from kgtrain.config.schema import Config, tagged
from kgtrain.config.tags import Tag
from kgtrain.devices.cards import Card
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.training import costs
from kgtrain.training.defaults import with_defaults
from kgtrain.training.recipe import build_model

Point = dict[str, Any]
# From the default and a position to the value.
Knob = Callable[[Any, float], Any]
_KNOBS: dict[str, Knob] = {
    "train.lr": lambda default, at: default * 8**at,
    "penalty.weight": lambda default, at: default * 6**at,
    "loss.relation_weight": lambda default, at: default * 6**at if default else 2 * max(0.0, at) ** 2,
    "model.dropout": lambda default, at: 0.4 * max(0.0, at),
    "model.init": lambda default, at: min(default * 30**at, max(default, 0.1)),
    "model.gamma": lambda default, at: default * 3**at,
    "negatives.count": lambda default, at: default if default == "all" else round(default * 4**at),
}
# The first trials each move one knob. Those that help most often come first.
_PROBES = (
    ("train.lr", -0.5),
    ("penalty.weight", -0.45),
    ("penalty.weight", 0.45),
    ("loss.relation_weight", 0.35),
    ("model.dropout", 0.4),
    ("model.gamma", 0.5),
    ("model.init", -0.8),
    ("train.lr", 0.35),
    ("model.gamma", -0.5),
    ("negatives.count", 0.7),
)
# A probe that wins is followed by one that moves its knob this many times as far.
_FURTHER = 1.8
# Initial values below this are as good as zero, so their probe goes up instead.
_SMALL_INIT = 0.005
# A wide model overfits sooner than the narrow one that its point was found with. These steps each work against that.
_STEPS_WHEN_LARGE = {
    "penalty.weight": 0.15,
    "model.dropout": 0.4,
    "negatives.count": 0.6,
    "train.lr": -0.25,
    "loss.relation_weight": 0.25,
}
_WIDEST, _MOST_WIDENING, _MOST_LENGTHENING = 2048, 8.0, 2.0


class Scale(NamedTuple):
    """`model.dim` and `train.epochs` as multiples of their defaults.

    More is nearly always better, so the time that is left chooses these, and not the sampler.
    """

    width: float = 1.0
    length: float = 1.0

    @property
    def factor(self) -> float:
        return self.width * self.length


class Work(NamedTuple):
    """In nominal seconds, which are those of the cost model's device."""

    trial: float
    final: float  # the ranking at the end, should the trial win


class SearchSpace:
    def __init__(self, given: Config, ranges: Ranges, graph: KnowledgeGraph, card: Card | None) -> None:
        self._ranges, self._graph, self._card = ranges, graph, card
        self._fixed, self._defaults = {*given.flat(given_only=True), *ranges}, with_defaults(given, graph, card)
        # These would otherwise follow each trial's width and negatives, and its MRR would not compare.
        shared = {f"eval.{name}": getattr(self._defaults.eval, name) for name in ("sample", "final_sample", "typed")}
        self._given = given.updated(shared)
        self.centre = {key: _nearest(within, self._defaults.flat()[key]) for key, within in ranges.items()}
        self._knobs = {key: knob for key, knob in _KNOBS.items() if key not in self._fixed and self._matters(key)}
        self.centre |= dict.fromkeys(self._knobs, 0.0)
        self.can_widen = "model.dim" not in self._fixed
        self.can_lengthen = self._fixed.isdisjoint(tagged(Tag.LENGTH))

    def _matters(self, key: str) -> bool:
        """Whether the knob can have an effect on some trial."""
        if self._ranges.keys() & {"model.name", "loss.name"}:
            return True
        return _knob_value(self._defaults, key, 0.5) not in (None, self._defaults.flat()[key])

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        knobs = {key: FloatDistribution(-1, 1) for key in self._knobs}
        return {key: _distribution(within) for key, within in self._ranges.items()} | knobs

    @property
    def probes(self) -> list[tuple[str, Any]]:
        """Each is a key with its value in a point. The user's ranges come first."""
        of_ranges = [
            (key, value)
            for key, within in self._ranges.items()
            for value in _values_to_probe(within)
            if value != self.centre[key]
        ]
        is_init_small = self._defaults.model.init < _SMALL_INIT
        of_knobs = [(key, -at if key == "model.init" and is_init_small else at) for key, at in _PROBES]
        return of_ranges + [probe for probe in of_knobs if probe[0] in self._knobs]

    def probe_beyond(self, key: str, value: Any) -> list[tuple[str, Any]]:
        """The probe that goes further the same way, if this is one of a built-in knob."""
        return [(key, min(1.0, max(-1.0, _FURTHER * value)))] if key in self._knobs else []

    def probes_when_large(self, point: Point) -> Iterator[tuple[str, float]]:
        for key, step in _STEPS_WHEN_LARGE.items():
            if key in self._knobs:
                is_off = not _knob_value(
                    self._defaults, key, point[key]
                )  # Such a knob is off at all positions below 0.
                yield key, min(1.0, max(-1.0, step + (0.0 if is_off else point[key])))

    def larger_scales(self) -> Iterator[Scale]:
        """In growing order: first wider, and then longer."""
        widest = max(1.0, min(_MOST_WIDENING, _WIDEST / self._defaults.model.dim)) if self.can_widen else 1.0
        scale, longest = Scale(), _MOST_LENGTHENING if self.can_lengthen else 1.0
        while scale != (widest, longest):
            grown = Scale(min(widest, 1.12 * scale.width), scale.length)
            yield (scale := grown if grown != scale else Scale(widest, min(longest, 1.12 * scale.length)))

    def config(self, point: Point, scale: Scale) -> Config:
        chosen = {key: _rounded_within(point[key], within) for key, within in self._ranges.items()}
        if isinstance(widths := self._ranges.get("model.dim"), Range) and chosen["model.dim"] % 2:
            chosen["model.dim"] += 1 if chosen["model.dim"] < widths.high else -1  # Many models need an even one.
        defaults = with_defaults(self._given.updated(chosen), self._graph, self._card)
        changes = {
            key: value
            for key in self._knobs
            if point[key] and (value := _knob_value(defaults, key, point[key])) is not None
        }
        if scale.width != 1:
            unit = math.lcm(8, defaults.encoder.heads)
            changes["model.dim"] = unit * math.ceil(defaults.model.dim * scale.width / unit)
        if scale.length != 1 and defaults.train.epochs:
            changes["train.epochs"] = _rounded(defaults.train.epochs * scale.length)
            if "eval.every" not in self._fixed:
                changes["eval.every"] = None
        return with_defaults(defaults.updated(changes), self._graph, self._card)

    def varied(self, config: Config) -> dict[str, Any]:
        """The values of all settings that trials may differ in."""
        keys, values = list(self.centre), config.flat()
        if self.can_widen:
            keys.append("model.dim")
        if self.can_lengthen:
            keys.append("train.epochs")
        return {key: values[key] for key in keys}

    def work(self, config: Config) -> Work:
        graph, model, speeds, train = self._graph, build_model(config), costs.Speeds.of(self._card), config.train
        examples = train.steps * train.batch_size if train.steps else (train.epochs or 1) * 2 * len(graph.train)
        period = (config.eval.every_steps or 0) * train.batch_size or config.eval.every * 2 * len(graph.train)
        validated = math.ceil(examples / (period or examples)) * (config.eval.sample or len(graph.valid))
        final = sum(min(len(split), config.eval.final_sample or len(split)) for split in (graph.valid, graph.test))
        ranking = costs.ranking_seconds(model, graph, speeds)
        return Work(
            examples * costs.example_seconds(config, model, graph, speeds) + validated * ranking, final * ranking
        )


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _knob_value(defaults: Config, key: str, position: float) -> Any:
    """The setting's value at this position, or None where the model has no such knob."""
    model = build_model(defaults)
    if key == "loss.relation_weight" and (model.has_matrix_relations or not model.overrides("relation_query")):
        return None
    value = _KNOBS[key](defaults.flat()[key], position)
    return _rounded(value) if isinstance(value, float) else value


def _rounded_within(value: Any, within: Range | list[Any]) -> Any:
    is_real = isinstance(within, Range) and not within.is_whole
    return _nearest(within, float(f"{value:.3g}")) if is_real else value


def _nearest(within: Range | list[Any], default: Any) -> Any:
    if isinstance(within, list):
        return default if default in within else within[0]
    if not isinstance(default, int | float):
        return within.high  # The default is "all", or no limit.
    return type(within.low)(min(within.high, max(within.low, default)))


def _values_to_probe(within: Range | list[Any]) -> list[Any]:
    if isinstance(within, list):
        return within
    low, high = within
    values = [low * (high / low) ** at if within.is_logarithmic else low + (high - low) * at for at in (0.2, 0.8)]
    return [round(value) for value in values] if within.is_whole else values


def _distribution(within: Range | list[Any]) -> BaseDistribution:
    if isinstance(within, list):
        return CategoricalDistribution(within)
    if within.is_whole:
        return IntDistribution(int(within.low), int(within.high), log=within.is_logarithmic)
    return FloatDistribution(*within, log=within.is_logarithmic)
