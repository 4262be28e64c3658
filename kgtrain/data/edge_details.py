"""Collecting the types and labels that some files of edges give for each head and tail."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.console import log
from kgtrain.data.entity_details import EntityDetails
from kgtrain.data.formats.edges import EndDetails
from kgtrain.data.formats.report import FileReport
from kgtrain.errors import InputError
from kgtrain.kg.graph import EntityTypes, names_array
from kgtrain.kg.name_table import NameTable


class _FirstTexts:
    """For each entity, the first text that was given for it."""

    def __init__(self) -> None:
        self.texts = NameTable()
        self._numbers = np.zeros(0, np.int32)  # into `texts`, or -1

    def add(self, entities: np.ndarray, texts: pa.LargeStringArray) -> np.ndarray:
        """The rows whose text is not their entity's first. An empty text says nothing."""
        rows = np.flatnonzero(pc.binary_length(texts).to_numpy())
        if not len(rows):
            return rows
        entities, numbers = entities[rows], self.texts.add(texts.take(rows))[:, 0]
        if entities.max() >= len(self._numbers):
            self._numbers = self.numbers(2 * int(entities.max()) + 1)
        is_new = self._numbers[entities] < 0
        new, firsts = np.unique(entities[is_new], return_index=True)
        self._numbers[new] = numbers[is_new][firsts]
        return rows[self._numbers[entities] != numbers]

    def numbers(self, count: int) -> np.ndarray:
        return np.pad(self._numbers[:count], (0, max(0, count - len(self._numbers))), constant_values=-1)

    def of(self, entity: int) -> str:
        return self.texts.names()[self._numbers[entity]].as_py()

    def column(self, count: int) -> pa.LargeStringArray:
        return pa.concat_arrays([names_array([""]), self.texts.names()]).take(self.numbers(count) + 1)


class EdgeDetails:
    def __init__(self) -> None:
        self._types, self._labels = _FirstTexts(), _FirstTexts()
        self._are_types_kept = True

    def add(self, entities: np.ndarray, names: pa.LargeStringArray, details: EndDetails, report: FileReport) -> None:
        """The ids, the names and the details of one end of some edges."""
        if details.labels is not None:
            report.count("labels that differ from an earlier one", len(self._labels.add(entities, details.labels)))
        if details.types is None:
            return
        self._are_types_kept &= details.are_types_kept
        if len(differing := self._types.add(entities, details.types)):
            row = differing[0]
            remedy = "Mend the file" if details.are_types_kept else "Set data.layout=typed if they are two entities"
            raise InputError(
                f"{report.path}: {names[row].as_py()!r:.60} has the types {self._types.of(entities[row])!r:.60} and "
                f"{details.types[row].as_py()!r:.60}. {remedy}, or set data.columns to read it without its types."
            )

    def details(self, count: int) -> EntityDetails:
        """Of the first `count` entities."""
        labels = self._labels.column(count) if len(self._labels.texts) else None
        if not (len(self._types.texts) and self._are_types_kept):
            return EntityDetails(None, labels)
        if missing := int((self._types.numbers(count) < 0).sum()):
            log.warning("the types in the triples' files are not used, since %s of the entities have none.", missing)
            return EntityDetails(None, labels)
        return EntityDetails(EntityTypes.of(self._types.column(count)), labels)
