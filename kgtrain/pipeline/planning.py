"""From what a caller asks for to a plan: a new run, one that starts from an earlier model, or one that is resumed."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from kgtrain.config.files import load_config, with_absolute_paths
from kgtrain.config.schema import Config
from kgtrain.console import log
from kgtrain.data.formats.lists import read_names
from kgtrain.data.formats.triples import Triples
from kgtrain.data.inspection import column_warnings, type_warnings
from kgtrain.data.loading import load_graph
from kgtrain.data.lookup import NameLookup
from kgtrain.data.removals import Removal
from kgtrain.errors import InputError, check_choice
from kgtrain.kg.graph import SPLITS, KnowledgeGraph, names_array
from kgtrain.kg.removed import are_removed
from kgtrain.pipeline import resuming
from kgtrain.pipeline.describing import described
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.snapshots import checkpoints
from kgtrain.training.inheritance import Inheritance
from kgtrain.training.plan import Plan, make_plan
from kgtrain.training.updating import Update
from kgtrain.training.warm_start import WarmStart

Data = Triples | Mapping[str, Triples]
# A search watches each trial's log through this, and raises from it to stop the trial. Such a run is not ranked at
# its end, since only the winner needs that.
EventHook = Callable[[str, Mapping[str, Any]], None]


class TrainingRequest(NamedTuple):
    config: Config
    triples: Mapping[str, Triples] | None  # by split, in place of the files that the settings would name
    reranks: bool = False
    graph: KnowledgeGraph | None = None  # what those give, where it is loaded already
    on_event: EventHook | None = None
    removal: Removal = Removal()
    is_dry: bool = False

    @classmethod
    def of(cls, config: Config, data: Data | None, reranks: bool = False) -> "TrainingRequest":
        if not isinstance(config, Config):
            raise InputError(f"config must be a kgtrain.Config, not a {type(config).__name__}. Pass triples as data.")
        config = config.updated(with_absolute_paths(config.flat(given_only=True)))
        if data is None:
            return cls(config, None, reranks)
        if isinstance(data, str | os.PathLike):
            return cls(config.updated({"data.path": load_config(data=data).data.path}), None, reranks)
        triples = data if isinstance(data, Mapping) else {"train": data}
        for split in triples:
            check_choice("a split in data", split, SPLITS)
        if "train" not in triples:
            raise InputError('data has no "train" triples.')
        return cls(
            config.updated(dict.fromkeys(("data.path", *(f"data.{split}" for split in SPLITS)))), triples, reranks
        )


class PlannedRun(NamedTuple):
    plan: Plan
    inheritance: Inheritance | None = None
    fresh_epochs: float | None = None  # of the run from which all warm starts before this one descend
    input_digest: str | None = None


def plan_run(request: TrainingRequest, previous: RunFolder | None, out: Path | None, ranks: int) -> PlannedRun:
    settings = resuming.resumed_settings(request.config, previous) if previous else request.config
    # Once there is a checkpoint, it holds all that was taken over.
    has_begun = previous is not None and (checkpoints(previous).paths() or previous.manifest.status == "finished")
    is_warm = (settings.init.run or settings.init.vectors or settings.init.graph) and not has_begun
    warm_start = None
    if is_warm:
        warm_start = Update(settings, out, request.removal) if settings.init.graph else WarmStart(settings, out)
    if previous:
        graph = resuming.resumed_graph(
            request.config, request.triples, settings, previous, request.graph, request.removal
        )
    else:
        settings, graph = new_graph(request, warm_start)
    plan = make_plan(settings.updated({"parallel.ranks": ranks}), graph)
    if not warm_start:
        return PlannedRun(plan)
    return PlannedRun(plan, warm_start.match(plan), warm_start.fresh_epochs, warm_start.input_digest)


def new_graph(request: TrainingRequest, warm_start: WarmStart | None = None) -> tuple[Config, KnowledgeGraph]:
    """The graph of a new run, and its settings with all that a warm start takes over."""
    config = request.config
    if request.graph:
        return config, request.graph
    settings = warm_start.inherit(config) if warm_start else config
    if not warm_start:
        graph = load_graph(config.data, config.train.seed, request.triples)
    else:
        settings, graph = warm_start.loaded_graph(config, settings, request.triples)
    graph = described(graph, settings, encodes=not request.is_dry)
    graph = warm_start.with_learned(graph) if warm_start else graph
    warnings = [] if settings.data.columns else list(column_warnings(graph))
    for warning in (*warnings, *type_warnings(graph, settings.data)):
        log.warning("%s", warning)
    if among := settings.eval.among:
        names = names_array(read_names(Path(among)))
        left = names.filter(~are_removed(names, graph.removed)).to_pylist()
        graph = replace(graph, shortlist=NameLookup(graph).listed(left, f"Correct them in {among}, or remove them."))
    return settings, graph
