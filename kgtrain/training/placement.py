"""Where a run's tables and workers are, for resolved settings."""

from enum import Enum
from typing import NamedTuple

import torch

from kgtrain.config.schema import Config
from kgtrain.devices.choosing import CPU, accelerator, usable_gpus
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.models import Model
from kgtrain.models.tables import TableSpec


class Place(Enum):
    DEVICE = "device"  # the worker's card, or a shard on each worker's
    HOST = "host"
    PINNED = "pinned"  # host memory that the cards read by themselves
    DISK = "disk"


class TablePlacement(NamedTuple):
    """Where one table lives, and so which stores stand between it and a worker."""

    rows: int
    width: int
    accumulator_width: int
    place: Place
    is_partitioned: bool  # Each worker keeps its own relations' rows.

    @classmethod
    def of(cls, table: TableSpec, config: Config, model: Model, graph: KnowledgeGraph) -> "TablePlacement":
        (rows, width), parallel = table.shape(len(graph.entities), len(graph.relations)), config.parallel
        place = Place.PINNED if parallel.pin_table else Place(parallel.table.replace("sharded", "device"))
        can_partition = table.is_of_relations and table.name in model.scoring_tables and place is not Place.DEVICE
        sums = width if table.is_per_coordinate else 1
        return cls(rows, width, sums, place, parallel.partition_relations and can_partition)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Of its weights and of its accumulators."""
        return self.shard_shapes(1)

    def shard_shapes(self, shards: int) -> list[tuple[int, int]]:
        """Rounded up, so that all shards are alike, and even a table of one row has one on every worker."""
        return [(-(-self.rows // shards), width) for width in (self.width, self.accumulator_width)]


def gpus_of(config: Config) -> list[int]:
    """Those that a run may use."""
    devices = config.parallel.devices
    return list(devices if isinstance(devices, tuple) else usable_gpus() if devices == "auto" else ())


def worker_device(config: Config, rank: int) -> torch.device:
    """For resolved settings. Workers take the listed GPUs in turn."""
    devices = config.parallel.devices
    return accelerator().device(devices[rank % len(devices)]) if isinstance(devices, tuple) else CPU
