"""What a loaded model is made of. Each costly part is built when it is first used, and then kept."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from kgtrain.api.evidence import Evidence, StoredReranker
from kgtrain.config.schema import Config
from kgtrain.data.graph import KnowledgeGraph
from kgtrain.data.index import GraphIndex, GraphScan
from kgtrain.kernels.devices import CPU, accelerator, device_named, using
from kgtrain.kernels.processor import threads
from kgtrain.machine import usable_cores
from kgtrain.models import Model
from kgtrain.ranking.scorer import Scorer
from kgtrain.runs.folder import CHECKPOINTS, RunFolder
from kgtrain.runs.snapshots import saved_model
from kgtrain.training.neighbours import encode_all
from kgtrain.training.recipe import build_model, fp32_kernels


@contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    with using(device), threads(usable_cores()):
        yield


@dataclass
class ModelParts:
    config: Config
    graph: KnowledgeGraph
    tables: Mapping[str, Tensor]  # on the host
    device: torch.device
    is_asked_once: bool = True  # So no index or copy of the tables would pay for itself.
    fingerprint: int = 0
    stored: StoredReranker = field(default_factory=StoredReranker)

    @classmethod
    def read(cls, folder: RunFolder, device: str | int, *, is_asked_once: bool = True) -> "ModelParts":
        chosen, config, graph = device_named(device), folder.config(), folder.graph()
        snapshot = saved_model(folder, model := build_model(config), graph)
        if model.encoder and snapshot.path.parent.name == CHECKPOINTS:
            tables = snapshot.load(model.tables)
            with using(chosen):
                tables |= encode_all(model, graph, tables, chosen)
        else:
            tables = snapshot.load(model.scoring_tables)
        stored = StoredReranker.read(folder, snapshot.fingerprint)
        return cls(config, graph, tables, chosen, is_asked_once, snapshot.fingerprint, stored)

    @cached_property
    def model(self) -> Model:
        return build_model(self.config)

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
            return Scorer(self.model, tables, fp32_kernels(self.config, device))

    @cached_property
    def evidence(self) -> Evidence:
        return Evidence(self.config.rerank, self.graph, self.tables, self.stored)
