"""`TrainedModel.extended`: a loaded run with further triples and entities, in memory.

Extending costs only as much as the new triples. The table is shared. The longer lists of names and triples are joined
when a question first needs them.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy import ndarray
from torch import Tensor

from kgtrain.config.schema import DataConfig
from kgtrain.console import counted, listed, log
from kgtrain.data.formats.layouts import TYPE_MARK
from kgtrain.data.formats.triples import Triples
from kgtrain.data.lookup import has_typed_names
from kgtrain.errors import InputError, check_choice
from kgtrain.evidence.adjacency import Adjacency
from kgtrain.evidence.reranker import FittedReranker
from kgtrain.inference.loaded_run import LoadedRun, computing_on
from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.graph import HEAD, RELATION, TAIL, KnowledgeGraph
from kgtrain.kg.index import ExtendedIndex, GraphScan
from kgtrain.kg.routes import NO_ROUTE, hops_from_known
from kgtrain.kg.trained_rows import TrainedRows
from kgtrain.kg.twins import Twins
from kgtrain.models import Model
from kgtrain.models.tables import ENTITY
from kgtrain.ranking.ranker import Ranker
from kgtrain.ranking.vectors import VectorRanker
from kgtrain.training.folding import FoldIn, types_after


class Extension(NamedTuple):
    """What is added to a run. The m new entities have the ids after the run's."""

    triples: ndarray  # (n, 3) int32, none of which the run trains on
    names: pa.LargeStringArray  # (m,)
    types: ndarray | None  # (m,) int32
    folded: ndarray  # (k,) ascending ids of the new entities, after any old ones whose rows were never trained
    rows: Tensor  # (k, dim)


class ExtendedRun(LoadedRun):
    def __init__(self, base: LoadedRun, extension: Extension) -> None:
        self._base, self._extension = base, extension
        self.config, self.device, self.manifest, self.name = base.config, base.device, base.manifest, base.name
        self.stored_reranker, self.stored_calibration = base.stored_reranker, base.stored_calibration
        self.is_asked_once, self._notes = False, base._notes

    @cached_property
    def graph(self) -> KnowledgeGraph:  # type: ignore[override]
        return self._base.graph.extended(self._extension.triples, self._extension.names, self._extension.types)

    @cached_property
    def tables(self) -> Mapping[str, Tensor]:  # type: ignore[override]
        """A copy, for the few questions that need all rows in one table."""
        old, extension = self._base.tables[ENTITY], self._extension
        joined = torch.cat([old, old.new_empty(len(extension.names), old.shape[1])])
        return {**self._base.tables, ENTITY: joined.index_copy_(0, torch.from_numpy(extension.folded), extension.rows)}

    @property
    def _only_appends(self) -> bool:
        return len(self._extension.folded) == len(self._extension.names)

    @cached_property
    def entity_rows(self) -> tuple[ndarray, ndarray]:
        if not self._only_appends:
            return super().entity_rows
        table, appended = self._base.entity_rows
        return table, np.concatenate([appended, self._extension.rows.numpy()])

    @cached_property
    def vectors(self) -> Ranker:
        if not self._only_appends:
            return super().vectors
        return VectorRanker(self._base.vectors.scorer.extended(self._extension.rows))

    @cached_property
    def index(self) -> GraphScan:
        return ExtendedIndex(self.graph, self._base.index)

    @cached_property
    def trained(self) -> TrainedRows:
        entities = np.pad(self._base.trained.entities, (0, len(self._extension.names)))
        entities[self._extension.folded] = True
        return self._base.trained._replace(entities=entities)

    @cached_property
    def adjacency(self) -> Adjacency:
        return self._base.adjacency.extended(self._extension.triples, len(self.graph.entities))

    # A few triples change none of these.

    @cached_property
    def model(self) -> Model:
        return self._base.model

    @cached_property
    def fold_in(self) -> FoldIn:
        return self._base.fold_in

    @cached_property
    def twins(self) -> Twins:
        return self._base.twins

    @cached_property
    def fitted_reranker(self) -> FittedReranker | None:
        return self._base.fitted_reranker


def extended(run: LoadedRun, triples: Triples, reading: DataConfig, types: Mapping[str, str]) -> ExtendedRun:
    ids, names = _numbered(run, triples, reading)
    known = len(run.graph.entities)
    # For fold-in, an old entity whose row was never trained is as new.
    ends = ids[:, [HEAD, TAIL]]
    is_new = (ends >= known) | ~run.trained.entities[ends.clip(max=known - 1)]
    new, local = np.unique(ends[is_new]).astype(np.int64), ids.copy()
    local[:, [HEAD, TAIL]] = np.where(is_new, known + np.searchsorted(new, ends), ends)
    has_route = hops_from_known(local, known, len(new)) != NO_ROUTE
    if not has_route.all():
        is_kept = ~np.isin(ids[:, HEAD], new[~has_route])
        return extended(run, _reachable(run, ids, is_kept, names, new[~has_route]), DataConfig(), types)
    new_types, types_of = _types_of(run, ids, names, types), None
    if run.graph.types is not None and new_types is not None and run.config.eval.typed:
        types_of = types_after(run.graph.types.ids, np.append(run.graph.types.ids[new[new < known]], new_types))
    with computing_on(run.device):
        rows = run.fold_in.rows(run.vectors.scorer, local, len(new), types_of)
    return ExtendedRun(run, Extension(ids, names, new_types, new, rows))


def _numbered(run: LoadedRun, triples: Triples, reading: DataConfig) -> tuple[ndarray, pa.LargeStringArray]:
    """The (n, 3) distinct triples that the run does not train on, and the names of the new entities in them."""
    lookup, known = run.query_lookup(), len(run.graph.entities)
    heads, relations, tails = lookup.names_in(triples, reading)[0]
    ends = pa.concat_arrays([heads, tails])
    if pc.index(ends, "").as_py() >= 0:
        raise InputError("a triple has an empty name. Mend or remove it.")
    of_relations, of_ends = lookup.ids("relation", relations), run.index.named(ends)
    lookup.check("A new relation has to be trained, with `kgtrain update`.")
    fresh = ends.filter(of_ends < 0).dictionary_encode()
    of_ends[of_ends < 0] = known + fresh.indices.to_numpy()
    ids = np.unique(np.stack([of_ends[: len(heads)], of_relations, of_ends[len(heads) :]], axis=1), axis=0)
    if len(old := np.flatnonzero(ids[:, [HEAD, TAIL]].max(1) < known)):
        trained_on = run.index.touching("train", ids[old, HEAD])
        ids = np.delete(ids, old[occur_in(ids[old], trained_on)], axis=0)
    return ids.astype(np.int32), fresh.dictionary


def _reachable(
    run: LoadedRun, triples: ndarray, is_kept: ndarray, names: pa.LargeStringArray, unreachable: ndarray
) -> list[tuple[str, str, str]]:
    """The triples to keep, by name."""
    graph = run.graph

    def named(entity: int) -> str:
        return (graph.entities[entity] if entity < len(graph.entities) else names[entity - len(graph.entities)]).as_py()

    log.warning(
        "%s no route to a known one, and no row: %s.",
        *(counted(len(unreachable), "entity has", "entities have"), listed(list(map(named, unreachable.tolist())))),
    )
    return [(named(head), graph.relations[each].as_py(), named(tail)) for head, each, tail in triples[is_kept].tolist()]


def _types_of(run: LoadedRun, triples: ndarray, names: pa.LargeStringArray, given: Mapping[str, str]) -> ndarray | None:
    """(m,) as given, or as the name says, or else the one type that fits all relations of the entity."""
    if (types := run.graph.types) is None:
        return None
    fits, known = np.ones((len(names), len(types.names)), bool), len(run.graph.entities)
    for allowed, column in zip(run.graph.relation_types, (HEAD, TAIL), strict=True):
        some = triples[triples[:, column] >= known]
        np.logical_and.at(fits, some[:, column] - known, allowed[some[:, RELATION]])
    separator = run.config.data.type_separator or (has_typed_names(run.graph) and TYPE_MARK)
    found = np.empty(len(names), np.int32)
    for number, name in enumerate(names.to_pylist()):
        if kind := given.get(name) or (separator and separator in name and name.partition(separator)[0]):
            check_choice(f"the type of {name!r}", kind, types.names)
            found[number] = types.names.index(kind)
        elif fits[number].sum() == 1:
            found[number] = fits[number].argmax()
        else:
            raise InputError(f"the triples of {name!r} do not tell its type. Give it, as in types={{{name!r}: ...}}.")
    return found
