"""What an update takes out of a graph: reading it, and taking it out."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from kgtrain.config.schema import DataConfig
from kgtrain.console import counted, listed, log
from kgtrain.data.formats.lists import read_lines
from kgtrain.data.formats.spreadsheets import unguarded
from kgtrain.data.formats.triples import Triples
from kgtrain.data.lookup import NameLookup, close_matches
from kgtrain.data.respelling import are_entities_of, check_numbers, check_numbers_of
from kgtrain.errors import InputError
from kgtrain.files import PathLike, rereadable
from kgtrain.kg.alignment import Alignment
from kgtrain.kg.duplicates import occur_in, positions_of
from kgtrain.kg.editing import appended, with_entities, with_triples
from kgtrain.kg.graph import KnowledgeGraph, find_ids, names_array
from kgtrain.kg.removed import are_removed, digests_of, triple_count, with_removed
from kgtrain.kg.twins import Twins

# A file with a name on each line, a list of names, or a column.
Names: TypeAlias = PathLike | Iterable[str] | pa.Table
Columns = list[pa.LargeStringArray]  # heads, relations and tails
# Two relations store the same facts if each has this share of the other's triples. Looser twins, such as following and
# being followed, can each hold without the other.
_SAME_FACTS = 0.95


class Removal(NamedTuple):
    """As the user gives it. No run stores it, since even the name of a file can tell who is meant."""

    triples: Triples | None = None
    entities: Names | None = None

    @property
    def is_given(self) -> bool:
        return self.triples is not None or self.entities is not None


class Remover:
    """Takes a removal out of a run's graph, and out of the input that is added to that."""

    def __init__(self, removal: Removal, old: KnowledgeGraph, config: DataConfig) -> None:
        self._old, self._listed = old, _read_names(removal.entities).unique()
        check_numbers(self._listed, partial(are_entities_of, old), config)
        # A lookup finds an entity by its label too. A name that has gone already must not then mean another one.
        ids, is_open = np.full(len(self._listed), -1), ~are_removed(self._listed, old.removed)
        ids[is_open] = NameLookup(old).ids("entity", self._listed.filter(is_open))
        self._is_in_old = ids >= 0
        self.names = pa.concat_arrays([self._listed, old.entities.take(ids[self._is_in_old])]).unique()
        self._asked = self._facts = _as_graph(old, _read_triples(removal.triples, old, config))
        if len(self._asked.train):
            check_numbers_of(self._asked, old, config)
            twins = Twins.of(*old.splits.values(), share=_SAME_FACTS).mutual
            self._facts = replace(self._asked, train=twins.completed(self._asked.train)[0])

    def taken_from(self, graph: KnowledgeGraph) -> KnowledgeGraph:
        graph = self._without_facts(graph)
        is_kept = find_ids(graph.entities, self.names) < 0
        graph = graph if is_kept.all() else with_entities(graph, is_kept)
        return with_removed(graph, digests_of(self.names))

    def _without_facts(self, graph: KnowledgeGraph) -> KnowledgeGraph:
        if not len(self._facts.train):
            return graph
        facts = Alignment.between(self._facts, graph).translate(self._facts.train)

        def keeps(triples: np.ndarray) -> np.ndarray:
            is_kept = np.ones(len(triples), bool)
            is_kept[positions_of(facts, triples)] = False
            return is_kept

        return with_triples(graph, keeps)

    @property
    def is_done(self) -> bool:
        """Whether the run's graph is one that this was taken from."""
        return bool(are_removed(self.names, self._old.removed).all()) and not _has(self._old, self._asked).any()

    def report(self, additions: KnowledgeGraph, rest: KnowledgeGraph) -> dict[str, int]:
        """Counts what has left the run's graph, of which `rest` remains, and warns of what was not found."""
        old, asked = self._old, self._asked
        is_in_old = _has(old, asked)
        lost = asked.train[~(is_in_old | _has(additions, asked))]
        if len(lost):
            log.warning("%s to remove not found, such as %s.", counted(len(lost), "triple"), _words(asked, lost))
        if by_label := int((self._is_in_old & (find_ids(unguarded(self._listed), old.entities) < 0)).sum()):
            log.warning("%s removed by label, as no entity has such a name.", counted(by_label, "entity", "entities"))
        is_known = self._is_in_old | are_removed(self._listed, old.removed)
        if unknown := self._listed.filter(~is_known & (find_ids(self._listed, additions.entities) < 0)).to_pylist():
            close = close_matches(unknown[0], old.entities)
            log.warning(
                "%s to remove not found: %s.%s Such names are kept out from now on all the same.",
                *(counted(len(unknown), "entity", "entities"), listed(unknown)),
                f" Did you mean {close[0]!r}?" if close else "",
            )
        self._warn_of_loose_twins(asked.train[is_in_old], rest)
        return {
            "entities": len(old.entities) - len(rest.entities),
            "triples": triple_count(old) - triple_count(rest),
            "twins": int(_has(old, self._facts).sum() - is_in_old.sum()),
            "entities_not_found": len(unknown),
            "triples_not_found": len(lost),
        }

    def _warn_of_loose_twins(self, removed: np.ndarray, rest: KnowledgeGraph) -> None:
        if not len(removed):
            return
        left = Alignment.between(rest, self._old).translate(np.concatenate(list(rest.splits.values())))
        if len(hinted := removed[Twins.of(*self._old.splits.values()).given_away(removed, left)]):
            log.warning(
                "%s, such as %s, may follow from a triple that stays between the same entities. List that one too "
                "if it is the same fact.",
                *(counted(len(hinted), "removed triple"), _words(self._old, hinted)),
            )


def _words(graph: KnowledgeGraph, triples: np.ndarray) -> str:
    return repr(tuple(names[0].as_py() for names in graph.names_of(triples[:1])))


def _has(graph: KnowledgeGraph, other: KnowledgeGraph) -> np.ndarray:
    """(n,) whether the graph has each training triple of the other anywhere."""
    if not len(other.train):
        return np.zeros(0, bool)
    triples = Alignment.between(other, graph).translate(other.train)
    parts = [*graph.splits.values(), *([graph.pending.triples] if graph.pending else [])]
    return np.any([occur_in(triples, part) for part in parts], axis=0)


def _as_graph(old: KnowledgeGraph, columns: Columns) -> KnowledgeGraph:
    """The distinct triples in the old graph's ids, which any other names extend."""
    heads, relations, tails = columns
    entities = appended(old.entities, pa.concat_arrays([heads, tails]).unique())[1]
    all_relations = appended(old.relations, relations.unique())[1]
    ids = [find_ids(heads, entities), find_ids(relations, all_relations), find_ids(tails, entities)]
    return KnowledgeGraph(entities, all_relations, np.unique(np.stack(ids, axis=1).astype(np.int32), axis=0))


def _read_names(source: Any) -> pa.LargeStringArray:
    if source is None:
        return names_array([])
    if isinstance(source, str | os.PathLike):
        return names_array([line for _, line in read_lines(Path(source))])
    if hasattr(source, "columns"):
        if len(source.columns) != 1:
            raise InputError(f"the table of entities to remove has {len(source.columns)} columns. Pass only one.")
        source = pa.table(source).select([0]).column(0)
    names = source.to_pylist() if isinstance(source, pa.Array | pa.ChunkedArray) else list(source)
    if others := [name for name in names if not isinstance(name, str | int | np.integer)]:
        raise InputError(f"an entity to remove must be a name, and not {others[0]!r:.80}.")
    return names_array(list(map(str, names)))


def _read_triples(source: Triples | None, old: KnowledgeGraph, config: DataConfig) -> Columns:
    if isinstance(source, str | os.PathLike):
        with rereadable(Path(source)) as path:
            return _read_triples(None, old, config) if _is_blank(path) else _best_reading(path, old, config)
    rows: Any = source if hasattr(source, "columns") else list(() if source is None else source)  # type: ignore[arg-type]
    return _best_reading(rows, old, config) if len(rows) else [names_array([])] * 3


def _is_blank(path: Path) -> bool:
    with suppress(InputError):  # The reader of triples knows more formats than text, and says what is wrong.
        return next(read_lines(path), None) is None
    return False


def _best_reading(source: Triples, old: KnowledgeGraph, config: DataConfig) -> Columns:
    """Triples to remove come from the same system as the run's, or from kgtrain's own results."""

    def fit(columns: Columns) -> tuple[int, int]:
        is_found = _has(old, _as_graph(old, columns))
        return int(is_found.sum()), -len(is_found)

    return max((columns for _, columns in NameLookup(old).readings(source, config)), key=fit)
