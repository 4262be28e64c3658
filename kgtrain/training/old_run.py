"""The run that a warm start begins from."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from kgtrain.config.schema import Config
from kgtrain.console import log
from kgtrain.errors import InputError
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.kg.trained_rows import TrainedRows
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.integrity import DamagedRunError
from kgtrain.runs.snapshots import checkpoints, saved_model
from kgtrain.runs.trained_rows import trained_rows
from kgtrain.training.recipe import build_model

# A warm start trains for this share of a fresh run's epochs.
SHARE_OF_EPOCHS = 0.25


class OldRun(NamedTuple):
    config: Config
    graph: KnowledgeGraph
    is_imported: bool
    fresh_epochs: float | None  # as many as a run with its recipe takes from the start
    weights: dict[str, Tensor]
    accumulators: dict[str, Tensor]  # none without a checkpoint
    attachments: list[str]
    trained: TrainedRows

    @classmethod
    def of(cls, folder: RunFolder) -> "OldRun":
        folder.check_trainable()
        config, graph, is_imported = folder.config(), folder.graph(), folder.manifest.imported is not None
        names = list((model := build_model(config)).tables)
        snapshot, accumulators = saved_model(folder, model, graph), {}
        weights = dict(zip(names, snapshot.load(map(snapshot.trained_name, names)).values(), strict=True))
        try:
            if last := checkpoints(folder).newest():
                last.check_shapes(model, graph)
                accumulators = dict(
                    zip(names, last.load(f"{name}.accumulators" for name in names).values(), strict=True)
                )
            elif not is_imported:
                log.warning("%s has no checkpoint, so its rows start with fresh accumulators.", folder.path)
        except DamagedRunError as error:
            raise InputError(f"{error.problem} Restore that checkpoint, or remove it to start without it.") from None
        if not len(graph.train):
            graph = replace(graph, unknown_origin=str(folder.path))
        epochs = None if is_imported else _fresh_epochs(folder, config, graph)
        attached, trained = list(folder.manifest.attachments), trained_rows(folder.manifest, config, graph)
        return cls(config, graph, is_imported, epochs, weights, accumulators, attached, trained)

    @property
    def unlearned(self) -> int:
        """How many of its last training triples came while its entities' rows were frozen."""
        init = self.config.init
        return (
            len(self.graph.train) - init.old_triples if init.old_triples and init.freeze in ("entities", "all") else 0
        )


def _fresh_epochs(folder: RunFolder, config: Config, graph: KnowledgeGraph) -> float:
    train = config.train
    epochs = train.epochs or (train.steps or 1) * train.batch_size / (2 * len(graph.train))
    return folder.manifest.fresh_epochs or epochs / (SHARE_OF_EPOCHS if config.init.run else 1)
