"""What a loaded model is made of. Each costly part is built when it is first used, and then kept."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

import numpy as np
import torch
from torch import Tensor

from kgtrain.api.evidence import Evidence
from kgtrain.api.probabilities import Probabilities
from kgtrain.config.schema import Config
from kgtrain.devices.choosing import CPU, accelerator, devices_named, using
from kgtrain.devices.processor import threads
from kgtrain.files import PathLike
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.kg.index import GraphIndex, GraphScan
from kgtrain.machine import usable_cores
from kgtrain.models import Model
from kgtrain.models.ensemble import Ensemble, Member
from kgtrain.ranking.ensemble import scorer_for
from kgtrain.ranking.evaluation import Evaluation
from kgtrain.ranking.scorer import Scorer
from kgtrain.ranking.spreading import KernelsFor, count_on_devices
from kgtrain.runs.attachments import CALIBRATION, RERANKER, Stored
from kgtrain.runs.folder import CHECKPOINTS, RunFolder
from kgtrain.runs.snapshots import saved_model
from kgtrain.training.neighbours import encode_all
from kgtrain.training.recipe import build_model, fp32_kernels


@contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    with using(device), threads(usable_cores()):
        yield


def first_device(config: Config) -> str | int:
    devices = config.parallel.devices
    return devices if isinstance(devices, str) else devices[0]


@dataclass
class ModelParts:
    config: Config
    graph: KnowledgeGraph
    tables: Mapping[str, Tensor]  # on the host
    device: torch.device
    is_asked_once: bool = True  # So no index or copy of the tables would pay for itself.
    fingerprint: int = 0
    stored: Stored = field(default_factory=Stored)  # the re-ranker
    stored_calibration: Stored = field(default_factory=Stored)
    ensemble: Ensemble | None = None
    name: str = "this run"
    leaked: Mapping[str, int] = field(default_factory=dict)  # By split, the triples that an earlier run trained on.
    spare_devices: Sequence[torch.device] = ()  # Further cards, which share the work of a large evaluation.

    @classmethod
    def read(cls, folder: RunFolder, device: str | int, *, is_asked_once: bool = True) -> "ModelParts":
        (chosen, *spare), config, graph = devices_named(device), folder.config(), folder.graph()
        ensemble = _ensemble_of(folder)
        snapshot = saved_model(folder, model := ensemble or build_model(config), graph)
        if model.encoder and snapshot.path.parent.name == CHECKPOINTS:
            tables = snapshot.load(model.tables)
            with using(chosen):
                tables |= encode_all(model, graph, tables, chosen)
        else:
            tables = snapshot.load(model.scoring_tables)
        fingerprint = snapshot.fingerprint
        reranker, calibration = RERANKER.read(folder, fingerprint), CALIBRATION.read(folder, fingerprint)
        origin = str(folder.path), folder.manifest.get("leaked", {})
        attached = fingerprint, reranker, calibration, ensemble
        return cls(config, graph, tables, chosen, is_asked_once, *attached, *origin, spare)

    @classmethod
    def open(cls, run: PathLike, device: str | int) -> "ModelParts":
        return RunFolder.read(run, lambda folder: cls.read(folder, device))

    @cached_property
    def model(self) -> Model:
        return self.ensemble or build_model(self.config)

    @cached_property
    def index(self) -> GraphScan:
        return (GraphScan if self.is_asked_once else GraphIndex)(self.graph)

    @cached_property
    def scorer(self) -> Scorer:
        """With the tables on the device, unless they would crowd it. They then pass through it in blocks."""
        tables, device = self.tables, self.device
        with using(device):
            size = sum(table.nbytes for table in tables.values())
            if device != CPU and not self.is_asked_once and 2 * size < accelerator().card(device.index).free_bytes:
                tables = {name: table.to(device) for name, table in tables.items()}
            return scorer_for(self.model, tables, self._kernels_for(device))

    @cached_property
    def _kernels_for(self) -> KernelsFor:
        return cache(partial(fp32_kernels, self.config))

    def count_ahead(self, evaluation: Evaluation) -> np.ndarray:
        """`Evaluation.count_ahead`, on all the cards that pay."""
        if not (self.spare_devices and evaluation.has_task):
            return evaluation.count_ahead(self.scorer)
        devices = [self.device, *self.spare_devices]
        return count_on_devices(evaluation.task, self.model, self.scorer.tables, devices, self._kernels_for)

    @cached_property
    def probabilities(self) -> Probabilities:
        return Probabilities(self.graph, self.evidence, self.stored_calibration, self.stored.file)

    @cached_property
    def evidence(self) -> Evidence:
        return Evidence(self.config.rerank, self.graph, self.tables, self.stored)


def _ensemble_of(folder: RunFolder) -> Ensemble | None:
    members = [
        Member(build_model(Config(model=member["model"])), member["weight"])
        for member in folder.manifest.get("members", ())
    ]
    return Ensemble(members) if members else None
