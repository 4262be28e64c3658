"""The settings that a search varies, and the config of a trial.

A *point* has a value for each of the user's ranges, and a position from -1 to 1 for each built-in knob. At 0 a knob
has the value that kgtrain would choose, so the space follows the graph and the model.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from kgtrain.config.ranges import Range, Ranges
from kgtrain.config.schema import Config
from kgtrain.devices.cards import Card
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.training import costs
from kgtrain.training.defaults import with_defaults
from kgtrain.training.recipe import build_model

Point = dict[str, Any]
# From the default and a position to the value.
Knob = Callable[[Any, float], Any]
_KNOBS: dict[str, Knob] = {
    "train.lr": lambda usual, at: usual * 8**at,
    "penalty.weight": lambda usual, at: usual * 6**at,
    "loss.relation_weight": lambda usual, at: usual * 6**at if usual else 2 * max(0.0, at) ** 2,
    "model.dropout": lambda usual, at: 0.4 * max(0.0, at),
    "model.init": lambda usual, at: min(usual * 30**at, max(usual, 0.1)),
    "model.gamma": lambda usual, at: usual * 3**at,
    "negatives.count": lambda usual, at: usual if usual == "all" else round(usual * 4**at),
}
# The first trials each move one knob. Those that help most often come first.
_PROBES = (
    *(("train.lr", -0.5), ("penalty.weight", -0.45), ("penalty.weight", 0.45), ("loss.relation_weight", 0.35)),
    *(("model.dropout", 0.4), ("model.gamma", 0.5), ("model.init", -0.8), ("train.lr", 0.35), ("model.gamma", -0.5)),
    ("negatives.count", 0.7),
)
_FURTHER = 1.8
# First values below this are as good as zero, so their probe goes up instead.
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


class Size(NamedTuple):
    """As multiples of the defaults. More is nearly always better, so the time decides, and no sampler."""

    width: float = 1.0
    length: float = 1.0


class Space:
    def __init__(self, given: Config, ranges: Ranges, graph: KnowledgeGraph, card: Card | None) -> None:
        self._ranges, self._graph, self._card = ranges, graph, card
        self._fixed, self._usual = {*given.flat(given_only=True), *ranges}, with_defaults(given, graph, card)
        # These would otherwise follow each trial's own width and negatives.
        shared = {f"eval.{name}": getattr(self._usual.eval, name) for name in ("sample", "final_sample", "typed")}
        self._given = given.updated(shared)
        self.centre = {key: _nearest(own, self._usual.flat()[key]) for key, own in ranges.items()}
        self._knobs = {key: knob for key, knob in _KNOBS.items() if key not in self._fixed and self._matters(key)}
        self.centre |= dict.fromkeys(self._knobs, 0.0)
        self.can_widen, self.can_lengthen = (
            "model.dim" not in self._fixed,
            not self._fixed & {"train.epochs", "train.steps"},
        )

    def _matters(self, key: str) -> bool:
        if self._ranges.keys() & {"model.name", "loss.name"}:
            return True
        return _turned(self._usual, key, 0.5) not in (None, self._usual.flat()[key])

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        knobs = {key: FloatDistribution(-1, 1) for key in self._knobs}
        return {key: _distribution(own) for key, own in self._ranges.items()} | knobs

    @property
    def probes(self) -> list[tuple[str, Any]]:
        """The user's own keys come first."""
        own = [
            (key, value) for key, each in self._ranges.items() for value in _samples(each) if value != self.centre[key]
        ]
        is_init_small = self._usual.model.init < _SMALL_INIT
        usual = [(key, -at if key == "model.init" and is_init_small else at) for key, at in _PROBES]
        return own + [probe for probe in usual if probe[0] in self._knobs]

    def probe_beyond(self, key: str, value: Any) -> list[tuple[str, Any]]:
        """The probe that goes further the same way, if this is one of a built-in knob."""
        return [(key, min(1.0, max(-1.0, _FURTHER * value)))] if key in self._knobs else []

    def probes_when_large(self, point: Point) -> Iterator[tuple[str, float]]:
        for key, step in _STEPS_WHEN_LARGE.items():
            if key in self._knobs:
                is_off = not _turned(self._usual, key, point[key])  # Such a knob is off at all positions below 0.
                yield key, min(1.0, max(-1.0, step + (0.0 if is_off else point[key])))

    def larger_sizes(self) -> Iterator[Size]:
        """In growing order: first wider, and then longer."""
        widest = max(1.0, min(_MOST_WIDENING, _WIDEST / self._usual.model.dim)) if self.can_widen else 1.0
        size, longest = Size(), _MOST_LENGTHENING if self.can_lengthen else 1.0
        while size != (widest, longest):
            grown = Size(min(widest, 1.12 * size.width), size.length)
            yield (size := grown if grown != size else Size(widest, min(longest, 1.12 * size.length)))

    def config(self, point: Point, size: Size) -> Config:
        chosen = {key: _tidy(point[key], own) for key, own in self._ranges.items()}
        if isinstance(widths := self._ranges.get("model.dim"), Range) and chosen["model.dim"] % 2:
            chosen["model.dim"] += 1 if chosen["model.dim"] < widths.high else -1  # Many models need an even one.
        usual = with_defaults(self._given.updated(chosen), self._graph, self._card)
        changes = {
            key: value for key in self._knobs if point[key] and (value := _turned(usual, key, point[key])) is not None
        }
        if size.width != 1:
            unit = math.lcm(8, usual.encoder.heads)
            changes["model.dim"] = unit * math.ceil(usual.model.dim * size.width / unit)
        if size.length != 1 and usual.train.epochs:
            changes["train.epochs"] = _rounded(usual.train.epochs * size.length)
            changes |= {} if "eval.every" in self._fixed else {"eval.every": None}
        return with_defaults(usual.updated(changes), self._graph, self._card)

    def varied(self, config: Config) -> dict[str, Any]:
        """The values of all settings that trials may differ in."""
        sizes = [
            key for key, is_free in (("model.dim", self.can_widen), ("train.epochs", self.can_lengthen)) if is_free
        ]
        return {key: config.flat()[key] for key in (*self.centre, *sizes)}

    def work(self, config: Config) -> tuple[float, float]:
        """In seconds of a nominal device: a trial, and the ranking at the end if it wins."""
        graph, model, speeds, train = self._graph, build_model(config), costs.Speeds.of(self._card), config.train
        examples = train.steps * train.batch_size if train.steps else (train.epochs or 1) * 2 * len(graph.train)
        period = (config.eval.every_steps or 0) * train.batch_size or config.eval.every * 2 * len(graph.train)
        validated = math.ceil(examples / (period or examples)) * (config.eval.sample or len(graph.valid))
        final = sum(min(len(split), config.eval.final_sample or len(split)) for split in (graph.valid, graph.test))
        ranking = costs.ranking_seconds(model, graph, speeds)
        return examples * costs.example_seconds(config, model, graph, speeds) + validated * ranking, final * ranking


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _turned(usual: Config, key: str, position: float) -> Any:
    """None where the model has no such knob."""
    model = build_model(usual)
    if key == "loss.relation_weight" and (model.has_matrix_relations or not model.overrides("relation_query")):
        return None
    value = _KNOBS[key](usual.flat()[key], position)
    return _rounded(value) if isinstance(value, float) else value


def _tidy(value: Any, within: Range | list[Any]) -> Any:
    is_real = isinstance(within, Range) and not within.is_whole
    return _nearest(within, float(f"{value:.3g}")) if is_real else value


def _nearest(within: Range | list[Any], default: Any) -> Any:
    if isinstance(within, list):
        return default if default in within else within[0]
    if not isinstance(default, int | float):
        return within.high  # The default is "all", or no limit.
    return type(within.low)(min(within.high, max(within.low, default)))


def _samples(within: Range | list[Any]) -> list[Any]:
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
