"""From the names that a user types or lists to a graph's ids. An unknown name is never dropped in silence."""

import difflib
import os
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.schema import DataConfig
from kgtrain.console import counted, log, printable, quietly
from kgtrain.data.formats.edges import NamedTriples
from kgtrain.data.formats.fields import PADDING
from kgtrain.data.formats.layouts import TYPE_MARK, has_optional_types, without_types
from kgtrain.data.formats.lists import are_all_ids, read_lines, read_names
from kgtrain.data.formats.report import note_reading
from kgtrain.data.formats.spreadsheets import unguarded
from kgtrain.data.formats.triples import Triples, read_triples
from kgtrain.errors import InputError
from kgtrain.files import PathLike
from kgtrain.kg.graph import KINDS, KnowledgeGraph, find_ids, names_array
from kgtrain.kg.index import GraphScan
from kgtrain.kg.trained_rows import TrainedRows

_CHOICES_SHOWN = 30
_REMEDY = "Correct the spelling, or pass --skip-unknown to go on without."
_REMEDY_FOR_UNTRAINED = (
    "Such a name is in no training triple, so its row is random and its answers would mean nothing. "
    "Add triples that have it with `kgtrain update`."
)
_MOST_NAMES_FOR_DIFFLIB = 2000
_NAMES_WITH_MATCHES = 20


class FoundTriples(NamedTuple):
    ids: np.ndarray  # (n, 3)
    others: pa.Table  # the input's other columns, if those were asked for


class CandidateLists(NamedTuple):
    starts: np.ndarray  # (lists + 1,) positions in `entities`
    entities: np.ndarray  # -1 for a name that is skipped


def close_matches(wrong: str, names: pa.LargeStringArray) -> list[str]:
    """difflib is slow, so among many names it sees only those that share the most fragments with the wrong one."""
    wanted = wrong.lower()[:200]
    if len(names) > _MOST_NAMES_FOR_DIFFLIB:
        lowered, starts = pc.utf8_lower(names), range(0, max(1, len(wanted) - 2), 1 + len(wanted) // 12)
        shared = sum(pc.match_substring(lowered, wanted[n : n + 3]).to_numpy(False).astype(int) for n in starts)
        nearness = 100 * shared - np.abs(pc.utf8_length(names).to_numpy() - len(wrong)).clip(max=99)
        names = names.take(np.argpartition(-nearness, _MOST_NAMES_FOR_DIFFLIB)[:_MOST_NAMES_FOR_DIFFLIB])
    spellings = {name.lower(): name for name in names.to_pylist()}
    containing = sorted((name for name in spellings if wanted and wanted in name), key=len)
    close = difflib.get_close_matches(wanted, list(spellings), n=3, cutoff=0.6)
    return [spellings[name] for name in dict.fromkeys([*containing[:2], *close])][:3]


def has_typed_names(graph: KnowledgeGraph) -> bool:
    """Whether its entities are named `type::id`."""
    types = graph.types
    return types is not None and graph.entities[0].as_py().startswith(types.names[types.ids[0]] + TYPE_MARK)


def warn_of_odd_types(graph: KnowledgeGraph, entities: np.ndarray, usual: np.ndarray, end: str) -> None:
    """`usual` says for each type whether a relation has it at that end in training."""
    assert graph.types is not None
    if len(odd := entities[~usual[graph.types.ids[entities]]]):
        log.warning(
            "%r is of the type %r, which is never the %s of the given relation in training.",
            *(graph.entities[odd[0]].as_py(), graph.types.names[graph.types.ids[odd[0]]], end),
        )


def _untrained_listing(names: Sequence[tuple[str, str]]) -> str:
    """Each comes with its kind."""
    lines = [f"{kind} {name!r}" for kind, name in names[:_CHOICES_SHOWN]]
    lines += ["and others"] if len(names) > len(lines) else []
    return f"{counted(len(names), 'untrained name')}:\n  " + "\n  ".join(lines)


class NameLookup:
    """Collects the unknown names of several lookups, so that one message lists them all.

    An entity is found by its name, or else by a label that no other entity has. With `trained`, a name whose row
    was never trained is refused or skipped like an unknown one.
    """

    def __init__(
        self, graph: KnowledgeGraph | GraphScan, *, skip_unknown: bool = False, trained: TrainedRows | None = None
    ) -> None:
        self._index = graph if isinstance(graph, GraphScan) else GraphScan(graph)
        self._graph, self._skip = self._index.graph, skip_unknown
        self._trained = trained
        self._unknown: dict[tuple[str, str], None] = {}
        self._untrained: dict[tuple[str, str], None] = {}

    def ids(self, kind: str, names: Sequence[str] | pa.LargeStringArray) -> np.ndarray:
        """(n,) with -1 for an unknown name. `kind` is "entity" or "relation"."""
        try:
            array = names if isinstance(names, pa.Array) else names_array(names)
        except (UnicodeError, pa.ArrowException) as error:
            raise InputError(f"{kind} names must be UTF-8 text: {error}.") from None
        if array.null_count:
            raise InputError(f"{kind} names must be text, and one is None.")
        find = self.entity_ids if kind == "entity" else partial(find_ids, names=self._graph.relations)
        ids = find(array)
        if len(missing := np.flatnonzero(ids < 0)):  # Columns that were cut from results have lost their header.
            ids[missing] = find(unguarded(array.take(missing)))
        self._unknown |= dict.fromkeys((kind, name) for name in array.filter(ids < 0).to_pylist())
        if self._trained:
            is_untrained = (ids >= 0) & ~self._trained.of_kind(kind)[ids]
            self._untrained |= dict.fromkeys((kind, name) for name in array.filter(is_untrained).to_pylist())
            ids[is_untrained] = -1
        return ids

    def entity_ids(self, names: pa.LargeStringArray) -> np.ndarray:
        """Like `ids`, but an unknown name is not noted for `check`."""
        ids, labels = self._index.named(names), self._graph.labels
        if labels is None or not len(missing := np.flatnonzero(ids < 0)):
            return ids
        wanted = names.take(missing)
        owners = self._index.labelled(wanted)
        owners = owners[pc.not_equal(labels.take(owners), "").to_numpy(zero_copy_only=False)]
        if pc.count_distinct(their_labels := labels.take(owners)).as_py() < len(owners):
            raise self._ambiguity(owners, their_labels)
        ids[missing] = np.append(owners, -1)[find_ids(wanted, their_labels)]
        return ids

    def _ambiguity(self, owners: np.ndarray, labels: pa.LargeStringArray) -> InputError:
        choices, types = defaultdict(list), self._graph.types
        for owner, label in zip(owners, labels.to_pylist(), strict=True):
            of_type = "" if types is None else f" ({printable(types.names[types.ids[owner]])})"
            choices[label].append(f"{self._graph.entities[owner].as_py()!r}{of_type}")
        lines = [
            f"{label!r} is the label of {len(names):,} entities: {', '.join(names[:_CHOICES_SHOWN])}"
            + (" and others" if len(names) > _CHOICES_SHOWN else "")
            for label, names in choices.items()
            if len(names) > 1
        ]
        listing = "\n  ".join(lines)
        return InputError(f"{counted(len(lines), 'ambiguous label')}:\n  {listing}\nGive the entity's id instead.")

    def distinct_ids(self, kind: str, names: str | Sequence[str]) -> np.ndarray:
        """The ids of the known names, in their order and without repeats."""
        ids = self.ids(kind, [names] if isinstance(names, str) else list(names))
        return np.fromiter(dict.fromkeys(ids[ids >= 0].tolist()), np.int64)

    def candidate_ids(self, kind: str, names: str | Sequence[str]) -> np.ndarray:
        """Like `distinct_ids`, for names to choose among. Untrained ones are left out, unless there are no others."""
        of_queries, ids = dict(self._untrained), self.distinct_ids(kind, names)
        if len(ids) and (left_out := [each for each in self._untrained if each not in of_queries]):
            log.warning("Left out of the candidates: %s", _untrained_listing(left_out))
            self._untrained = of_queries
        return ids

    def listed(self, entities: PathLike | Iterable[str], remedy: str = _REMEDY) -> np.ndarray:
        """The ascending ids of the entities in a list, or in a file with one on each line."""
        is_file = isinstance(entities, str | os.PathLike)
        ids = self.distinct_ids("entity", read_names(Path(entities)) if is_file else list(entities))  # type: ignore[arg-type]
        self.check(remedy)
        return np.sort(ids)

    def names_in(
        self, triples: Triples, config: DataConfig, **purpose: bool
    ) -> tuple[list[pa.LargeStringArray], list[NamedTriples]]:
        """The heads, relations and tails as the graph would name them, and the batches that were read."""
        rows, report = read_triples(triples, config, **purpose)
        batches = list(rows)
        columns = [pa.concat_arrays([names_array([]), *(rows[n] for rows in batches)]) for n in range(3)]
        if has_optional_types(report, config.layout) and not has_typed_names(self._graph):
            columns[::2] = map(without_types, columns[::2])
            del report.detected["names"]
        note_reading([report])
        return columns, batches

    def readings(self, triples: Triples, config: DataConfig) -> list[tuple[DataConfig, list[pa.LargeStringArray]]]:
        """Each way that works of three: the run's `config`, the same for bare lines, and plain triples."""
        bare = config.model_copy(update={"header": None, "skip": 0, "time": None, "weight": None, "truth": None})
        readings, problems = [], []
        for dialect in (config, bare, DataConfig()):
            try:
                with quietly():
                    readings.append((dialect, self.names_in(triples, dialect)[0]))
            except InputError as problem:
                problems.append(problem)
        if not readings:
            raise problems[0]
        return readings

    def unknown_share(self, columns: Sequence[pa.LargeStringArray]) -> float:
        """Of the triples with these heads, relations and tails, those that have a name which the graph lacks."""
        heads, relations, tails = columns
        ids = self.entity_ids(heads), find_ids(relations, self._graph.relations), self.entity_ids(tails)
        return float((np.min(ids, axis=0) < 0).mean()) if len(heads) else 1.0

    def triples(self, triples: Triples, config: DataConfig, **purpose: bool) -> FoundTriples:
        """The triples of a file, a table or a list, in their order, less those with an unknown name."""
        columns, batches = self.names_in(triples, config, **purpose)
        ids = np.stack(list(map(self.ids, KINDS, columns)), axis=1)
        self.check()
        if skipped := int((is_unknown := (ids < 0).any(1)).sum()):
            log.warning("Skipped %s of %s.", f"{skipped:,}", counted(len(ids), "triple"))
        others = [rows.others for rows in batches if rows.others is not None and rows.others.num_columns]
        return FoundTriples(ids[~is_unknown], pa.concat_tables(others).filter(~is_unknown) if others else pa.table({}))

    def candidates(self, path: Path, side: str) -> CandidateLists:
        """From lines of tab-separated names, or from an array of integers."""
        if path.suffix in (".npy", ".npz"):
            ids = self._numbered_entities(path, side)
            return CandidateLists(np.arange(len(ids) + 1) * ids.shape[1], ids.ravel())
        lists = [[name.strip(PADDING) for name in line.split("\t")] for _, line in read_lines(path)]
        ids = self.ids("entity", [name for row in lists for name in row])
        self.check()
        return CandidateLists(np.cumsum([0, *map(len, lists)]), ids)

    def _numbered_entities(self, path: Path, side: str) -> np.ndarray:
        try:
            array = np.load(path, mmap_mode="r")
            array = array if isinstance(array, np.ndarray) else array[f"{side}_neg"]
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"cannot read the {side} candidates in {path}: {error}.") from None
        if array.ndim != 2 or array.dtype.kind not in "iu" or not array.size or array.min() < 0:
            raise InputError(f"{path} must hold integers from 0, in one row of candidates for each triple.")
        entities = self._graph.entities
        if are_all_ids(entities):  # The graph was given as numbers, so those are what the file has too.
            numbers, positions = np.unique(array, return_inverse=True)
            ids = self.ids("entity", pa.array(numbers).cast(pa.large_string()))
            self.check()
            return ids[positions]
        if array.max() >= len(entities):
            raise InputError(
                f"{path} holds {array.max()}, but the run's entities are numbered up to {len(entities) - 1}."
            )
        log.info("The numbers in %s are taken as rows of the run's graph/entities.parquet.", path.name)
        return array

    def check(self, remedy: str = _REMEDY) -> None:
        """Refuse the unknown and untrained names so far, or say that they are skipped."""
        unknown, self._unknown = list(self._unknown), {}
        lines = []
        for number, (kind, name) in enumerate(unknown):
            close = (
                close_matches(name, self._spellings(kind)) if number < _NAMES_WITH_MATCHES and not self._skip else []
            )
            hint = f". Did you mean {' or '.join(map(repr, close))}?" if close else ""
            lines.append(f"{kind} {name!r}{hint}")
        untrained, self._untrained = list(self._untrained), {}
        problems = [(f"{counted(len(lines), 'unknown name')}:\n  " + "\n  ".join(lines), remedy)] if lines else []
        if untrained:
            way_round = " Or pass --skip-unknown to go on without." if remedy == _REMEDY else ""
            problems.append((_untrained_listing(untrained), _REMEDY_FOR_UNTRAINED + way_round))
        if problems and not self._skip:
            raise InputError("\n".join(map("\n".join, problems)))
        for listing, _ in problems:
            log.warning("Skipped %s", listing)

    def _spellings(self, kind: str) -> pa.LargeStringArray:
        graph = self._graph
        if kind == "relation":
            return graph.relations
        return graph.entities if graph.labels is None else pa.concat_arrays([graph.entities, graph.labels])
