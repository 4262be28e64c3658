"""Reading the triples of each split as ids, which names get in order of first appearance."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.schema import DataConfig
from kgtrain.data.edge_details import EdgeDetails
from kgtrain.data.entity_details import EntityDetails
from kgtrain.data.formats.edges import ReadOptions
from kgtrain.data.formats.report import FileReport
from kgtrain.data.formats.table import joined
from kgtrain.data.formats.times import TimeReader
from kgtrain.data.formats.triples import RDF_FORMATS, Triples, read_source, report_for
from kgtrain.errors import InputError
from kgtrain.kg.graph import HEAD, RELATION, TAIL, GivenLists, no_triples
from kgtrain.kg.name_table import NameTable

# Ids are 32-bit. A relation may have two rows.
MAX_ENTITIES = 2_000_000_000
MAX_RELATIONS = 1_000_000_000

Inputs = Mapping[str, list[Triples]]  # by split


class Numbered(NamedTuple):
    splits: dict[str, np.ndarray]
    weights: np.ndarray | None  # of train
    names: tuple[pa.Array, pa.Array]  # of entities and relations
    details: EntityDetails
    reports: dict[str, list[FileReport]]
    times: dict[str, np.ndarray] | None  # by split
    date_order: str | None  # if a date has shown it
    given_lists: Mapping[str, GivenLists] = {}


def read_numbered(inputs: Inputs, config: DataConfig) -> Numbered:
    """Only the names outlive this call, and not the hash tables that numbered them."""
    # Held-out files beside a single training file were cut from one document, and so share its blank nodes.
    numbering = _Numbering(TimeReader(config.date_order), separates_blank_nodes=len(inputs["train"]) > 1)
    reports = {split: [report_for(source, split) for source in sources] for split, sources in inputs.items()}
    splits, weights = {}, {}
    for split, sources in inputs.items():
        splits[split], weights[split] = numbering.read(sources, reports[split], config, split)
    pa.default_memory_pool().release_unused()
    names = numbering.entities.names(), numbering.relations.names()
    details, times = numbering.details.details(len(names[0])), None
    if (every_time := numbering.times.times()) is not None:
        times = dict(zip(splits, np.split(every_time, np.cumsum([*map(len, splits.values())])[:-1]), strict=True))
    return Numbered(splits, weights["train"], names, details, reports, times, numbering.times.detected_order)


class _Numbering:
    def __init__(self, times: TimeReader, *, separates_blank_nodes: bool) -> None:
        self.times, self._separates_blank_nodes, self._files = times, separates_blank_nodes, 0
        self.entities, self.relations, self.details = NameTable(), NameTable(), EdgeDetails()

    def read(
        self, sources: list[Triples], reports: list[FileReport], config: DataConfig, split: str
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The triples of one split, and their weights."""
        needs_weight = split == "train"
        # A bytearray grows in place, where joining a list of batches would need the memory twice.
        triples, weights, weighted = bytearray(), bytearray(), {}
        for source, report in zip(sources, reports, strict=True):
            self._files, earlier_entities = self._files + 1, len(self.entities)
            for rows in read_source(source, report, config, ReadOptions(needs_weight)):
                if self._separates_blank_nodes and report.detected.get("format") in RDF_FORMATS:
                    heads, tails = (self._renamed(end, earlier_entities, report) for end in (rows.heads, rows.tails))
                    rows = rows._replace(heads=heads, tails=tails)
                batch = np.empty((len(rows.heads), 3), np.int32)
                batch[:, HEAD], batch[:, TAIL] = self.entities.add(rows.heads, rows.tails).T
                batch[:, RELATION] = self.relations.add(rows.relations)[:, 0]
                if len(self.entities) > MAX_ENTITIES or len(self.relations) > MAX_RELATIONS:
                    raise InputError(
                        f"{report.path}: the graph passes the limit of {MAX_ENTITIES:,} entities or "
                        f"{MAX_RELATIONS:,} relations. Check data.columns, or train on a part of it."
                    )
                self.details.add(batch[:, HEAD], rows.heads, rows.details[0], report)
                self.details.add(batch[:, TAIL], rows.tails, rows.details[1], report)
                self.times.add(rows.times, len(batch))
                triples += batch.data
                weighted[rows.weights is not None] = report.path
                if rows.weights is not None and needs_weight:
                    weights += rows.weights.tobytes()
        if len(weighted) > 1 and needs_weight:
            raise InputError(
                f"{weighted[True]} has weights and {weighted[False]} has none. Add them, or set data.weight=none."
            )
        if weights and not np.frombuffer(weights, np.float32).any():
            raise InputError(f"every weight in {weighted[True]} is 0, so nothing would be learned. Check data.weight.")
        result = np.frombuffer(triples, np.int32).reshape(-1, 3) if triples else no_triples()
        return result, np.frombuffer(weights, np.float32) if weights else None

    def _renamed(self, names: pa.LargeStringArray, earlier_entities: int, report: FileReport) -> pa.LargeStringArray:
        """A blank node's label holds within its file. One that an earlier file has too gets this file's number."""
        is_taken = pc.starts_with(names, "_:").to_numpy(zero_copy_only=False)
        if not is_taken.any():
            return names
        ids = self.entities.find(names.filter(is_taken))
        is_taken[np.flatnonzero(is_taken)] = (ids >= 0) & (ids < earlier_entities)
        report.count("mentions of blank nodes renamed, as an earlier file has their labels", int(is_taken.sum()))
        return pc.if_else(is_taken, joined(names, f"@{self._files}"), names)
