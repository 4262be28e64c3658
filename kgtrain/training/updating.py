"""`kgtrain update`: a warm start that keeps the old run's graph too, and changes it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.config.schema import Config, tagged
from kgtrain.config.tags import Tag
from kgtrain.console import log
from kgtrain.data.additions import read_additions
from kgtrain.data.formats.triples import Triples
from kgtrain.data.growing import grow, known_at_once, without_unreachable
from kgtrain.errors import InputError
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.training.old_run import SHARE_OF_EPOCHS, OldRun
from kgtrain.training.warm_start import WarmStart, old_recipe

# An update's share of those epochs is this multiple of the share of its triples that are new.
_EPOCHS_PER_NEW_SHARE, _LEAST_SHARE_OF_EPOCHS = 3, 0.125


class Update(WarmStart):
    def __init__(self, given: Config, out: Path | None) -> None:
        if not given.init.run:
            raise InputError("init.graph keeps the graph of an earlier run, so it needs --init-from.")
        super().__init__(given, out)

    def _recipe(self, run: OldRun, given: Config) -> dict[str, Any]:
        return old_recipe(run, given) | self._kept_by_an_update(given.flat(given_only=True))

    def _kept_by_an_update(self, now: Mapping[str, Any]) -> dict[str, Any]:
        assert self._run is not None
        old, defaults = self._run.config.flat(), Config().flat()
        free = () if self._run.graph.pending is None else ("data.valid_share", "data.test_share")  # Its window moves.
        if changed := [key for key in tagged(Tag.SPLIT) if key not in free and now.get(key, old[key]) != old[key]]:
            raise InputError(f"an update keeps the run's held-out triples, so {changed[0]} cannot be set.")
        # The rest of `data` says how the run's files are read, and how they were split.
        inputs = (*tagged(Tag.INPUT), "data.split")
        kept = {
            key: old[key] for key in old if key.startswith("data.") and key not in inputs and old[key] != defaults[key]
        }
        for group in (tagged(Tag.ENTITY_DETAILS), tagged(Tag.COLUMNS)):
            if any(map(now.get, group)):  # One that is given replaces the others of its group.
                kept = {key: value for key, value in kept.items() if key not in group}
        silent = {*tagged(Tag.SPLIT), *now}
        if announced := [f"{key}={value}" for key, value in kept.items() if key not in silent]:
            log.info("The new triples are read as the run's were, with %s.", " and ".join(announced))
        if self._run.is_imported:
            return kept
        return kept | self._run.config.settings_tagged(Tag.KEPT_BY_UPDATE)

    def loaded_graph(
        self, given: Config, settings: Config, triples: Mapping[str, Triples] | None
    ) -> tuple[Config, KnowledgeGraph]:
        """The old run's graph with the input added, and as many epochs as that needs."""
        assert self._run is not None
        additions = read_additions(self._run.graph, settings.data, triples, self._given_keys)
        additions = known_at_once(self._run.graph, additions) if settings.init.freeze == "all" else additions
        graph, counts = grow(self._run.graph, additions, settings.data)
        self._changes["triples"] = counts
        if not settings.eval.among and self._run.graph.shortlist is not None:
            graph = replace(graph, shortlist=np.array(self._run.graph.shortlist))
        has_length = {"train.epochs", "train.steps"} & self._given_keys
        if settings.init.freeze == "all":
            graph, self._changes["unreachable"] = without_unreachable(graph, self._run.trained.entities)
            counts["added"] = len(graph.train) - counts["kept"]
            is_trained = np.append(self._run.trained.relations, np.zeros(len(graph.relations), bool))
            if not has_length and is_trained[np.flatnonzero(graph.relation_counts)].all():
                return settings.updated({"train.epochs": 0}), graph  # Fold-in leaves nothing to train.
        if self._run.fresh_epochs and not has_length:
            share = _EPOCHS_PER_NEW_SHARE * counts["added"] / len(graph.train)
            epochs = self._run.fresh_epochs * min(1, max(_LEAST_SHARE_OF_EPOCHS, share))
            settings = settings.updated({"train.epochs": float(f"{epochs:.2g}")})
            has_given_period = "every" in settings.eval.model_fields_set or settings.eval.every_steps
            if share < SHARE_OF_EPOCHS and len(graph.valid) and not (has_given_period or settings.train.patience):
                # In so short a run, the usual five validations would take as long as the training.
                settings = settings.updated({"eval.every": settings.train.epochs})
        return settings, graph
