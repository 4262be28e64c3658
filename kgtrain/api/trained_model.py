"""A trained model, opened from its run folder alone."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kgtrain.console import log
from kgtrain.errors import InputError
from kgtrain.kernels import select_kernels
from kgtrain.kernels.devices import device_named, using
from kgtrain.kernels.processor import threads
from kgtrain.machine import usable_cores
from kgtrain.models import build_model
from kgtrain.ranking.evaluation import Evaluation, Protocol
from kgtrain.ranking.scorer import Scorer
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.snapshots import best_models, checkpoints


class TrainedModel:
    """A run's best model. Its tables are mapped from disk, and only the blocks in use are on the device."""

    def __init__(self, run: str | os.PathLike[str], device: str | int = "auto") -> None:
        self._device = device_named(device)
        self._folder = folder = RunFolder.open(run)
        self.config = folder.config()
        self._graph = graph = folder.graph()
        snapshot = best_models(folder).newest() or checkpoints(folder).newest()
        status = folder.manifest["status"]
        if snapshot is None:
            raise InputError(f"{run} holds no model: none was saved, and its status is {status!r}.")
        if status != "finished":
            log.warning("%s is not finished (%s). This is its model of step %d.", run, status, snapshot.state["step"])
        self._model = model = build_model(self.config)
        self._tables = snapshot.load(model.table_shapes(len(graph.entities), len(graph.relations)))

    @contextmanager
    def _scoring(self) -> Iterator[Scorer]:
        with using(self._device), threads(usable_cores()):
            kernels = select_kernels(self._device, reference=self.config.train.kernels == "reference")
            yield Scorer(self._model, self._tables, kernels)

    def evaluate(
        self,
        split: str = "test",
        *,
        raw: bool = False,
        ties: str = "mean",
        by: Sequence[str] = (),
        typed: bool | None = None,
        sample: int = 0,
        sample_candidates: int = 0,
    ) -> dict[str, Any]:
        """Rank a split, and give what `kgtrain eval --json` prints."""
        if split not in self._graph.splits:
            raise InputError(f"the split cannot be {split!r}. It should be test, valid or train.")
        protocol = Protocol(
            not raw, ties, self.config.eval.typed if typed is None else typed, sample, sample_candidates
        )
        with self._scoring() as scorer:
            return Evaluation(self._graph, self._graph.splits[split], split, protocol).run(scorer, by)


def load(run: str | os.PathLike[str], device: str | int = "auto") -> TrainedModel:
    """Open a run folder. `device` is "auto", "cpu" or a GPU's number."""
    return TrainedModel(run, device)
