"""`TrainedModel.extended`: a loaded run with further triples and entities, in memory.

Extending costs only as much as the new triples. The table is shared. The longer lists of names and triples are joined
when a question first needs them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy import ndarray
from numpy.typing import ArrayLike
from torch import Tensor

from kgtrain.config.schema import DataConfig
from kgtrain.console import counted, listed, log
from kgtrain.data.features import joined_sets, with_encoded
from kgtrain.data.formats.layouts import TYPE_MARK
from kgtrain.data.formats.triples import Triples
from kgtrain.data.lookup import has_typed_names
from kgtrain.data.respelling import check_numbers, without_guards
from kgtrain.errors import InputError, check_choice
from kgtrain.evidence.adjacency import Adjacency
from kgtrain.evidence.by_features import KeyTable
from kgtrain.evidence.neighbour_features import Vectors
from kgtrain.evidence.reranker import FittedReranker
from kgtrain.evidence.words import WordIndex
from kgtrain.inference.loaded_run import LoadedRun, computing_on
from kgtrain.inference.similar import check_texts, encoder_of
from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.features import FeatureSet
from kgtrain.kg.graph import HEAD, RELATION, ROLES, TAIL, KnowledgeGraph, find_ids, names_array
from kgtrain.kg.index import ExtendedIndex, GraphScan
from kgtrain.kg.removed import are_removed
from kgtrain.kg.routes import NO_ROUTE, hops_from_known
from kgtrain.kg.trained_rows import TrainedRows
from kgtrain.kg.twins import Twins
from kgtrain.models import Model
from kgtrain.models.tables import ENTITY
from kgtrain.ranking.ranker import Ranker
from kgtrain.ranking.vectors import VectorRanker
from kgtrain.training.folding import FoldIn, types_after


class Details(NamedTuple):
    """What the caller says of entities, by name."""

    features: Mapping[str, ArrayLike]
    texts: Mapping[str, str]
    types: Mapping[str, str]

    @classmethod
    def of(cls, **given: Any) -> "Details":
        """From dicts, pandas Series or None. A number is a name, as it is in a triple."""
        for keyword, values in given.items():
            if values is not None and not hasattr(values, "items"):
                raise InputError(f"{keyword} goes by name, as in {keyword}={{'aspirin': ...}}.")
        return cls(
            *({} if each is None else {str(name): value for name, value in each.items()} for each in given.values())
        )


class Described(NamedTuple):
    """The new vectors of some entities, for one set of features."""

    entities: ndarray  # (n,) ids
    values: ndarray  # (n, width) float32
    texts: pa.LargeStringArray | None = None  # (n,) if they are encoded texts

    @classmethod
    def latest_of(cls, parts: Sequence["Described"]) -> "Described":
        """For each entity, what the last of the parts says."""
        entities, values = (
            np.concatenate([each.entities for each in parts]),
            np.concatenate([each.values for each in parts]),
        )
        last = len(entities) - 1 - np.unique(entities[::-1], return_index=True)[1]
        texts = None if parts[0].texts is None else pa.concat_arrays([each.texts for each in parts]).take(last)
        return cls(entities[last], values[last], texts)

    def as_set(self, entities: int) -> FeatureSet:
        rows = np.full(entities, -1)
        rows[self.entities] = np.arange(len(self.entities))
        return FeatureSet(rows, (self.values,))


class Extension(NamedTuple):
    """What is added to a run. The m new entities have the ids after the run's."""

    triples: ndarray  # (n, 3) int32, none of which the run trains on
    names: pa.LargeStringArray  # (m,)
    types: ndarray | None  # (m,) int32
    folded: ndarray  # (k,) ascending ids of the new entities with triples, after any old ones that were never trained
    rows: Tensor  # (k, dim)
    described: Sequence[Described]

    def followed_by(self, later: "Extension") -> "Extension":
        """Both as one. So a model that is extended again and again has no chain of others behind it."""
        order = np.argsort(folded := np.append(self.folded, later.folded))
        kinds: dict[tuple[bool, int], list[Described]] = defaultdict(list)
        for each in (*self.described, *later.described):
            kinds[each.texts is None, each.values.shape[1]].append(each)
        return Extension(
            np.concatenate([self.triples, later.triples]),
            pa.concat_arrays([self.names, later.names]),
            None if self.types is None or later.types is None else np.append(self.types, later.types),
            folded[order],
            torch.cat([self.rows, later.rows])[order],
            list(map(Described.latest_of, kinds.values())),
        )


class ExtendedRun(LoadedRun):
    def __init__(self, base: LoadedRun, extension: Extension) -> None:
        if isinstance(base, ExtendedRun):
            extension, base = base._extension.followed_by(extension), base._base
        self._base: LoadedRun = base
        self._extension: Extension = extension
        self.config, self.device, self.manifest, self.name = base.config, base.device, base.manifest, base.name
        self.stored_reranker, self.stored_calibration = base.stored_reranker, base.stored_calibration
        self.is_asked_once, self._notes = False, base._notes

    @cached_property
    def graph(self) -> KnowledgeGraph:  # type: ignore[override]
        extension = self._extension
        graph = self._base.graph.extended(extension.triples, extension.names, extension.types)
        for each in extension.described:
            given = each.as_set(len(graph.entities))
            if each.texts is None or graph.texts is None:
                vars(graph)["features"] = joined_sets(graph.features, [given], graph.types)
            else:
                texts = pc.coalesce(each.texts.take(pa.array(given.rows, mask=~given.has)), graph.texts)
                vars(graph).update(features=with_encoded(graph.features, given), texts=texts)
        return graph

    @cached_property
    def tables(self) -> Mapping[str, Tensor]:  # type: ignore[override]
        """A copy, for the few questions that need all rows in one table."""
        old, extension = self._base.tables[ENTITY], self._extension
        joined = torch.cat([old, old.new_zeros(len(extension.names), old.shape[1])])
        return {**self._base.tables, ENTITY: joined.index_copy_(0, torch.from_numpy(extension.folded), extension.rows)}

    @cached_property
    def _appended(self) -> Tensor | None:
        """(m, dim) the rows of the new entities. None if an old entity has got a row too, so that the table differs."""
        places = torch.from_numpy(self._extension.folded - len(self._base.graph.entities))
        rows = torch.zeros(len(self._extension.names), self.model.dim)
        return None if (places < 0).any() else rows.index_copy_(0, places, self._extension.rows)

    @cached_property
    def entity_rows(self) -> Vectors:
        if self._appended is None:
            return super().entity_rows
        table, appended = self._base.entity_rows
        return table, np.concatenate([appended, self._appended.numpy()])

    @cached_property
    def vectors(self) -> Ranker:
        if self._appended is None:
            return super().vectors
        return VectorRanker(self._base.vectors.scorer.extended(self._appended))

    def key_table(self, fitted: FittedReranker) -> KeyTable:
        assert fitted.network is not None
        entities = np.unique(
            np.concatenate([np.empty(0, np.int64), *(each.entities for each in self._extension.described)])
        )
        keys = fitted.network.keys(self.graph.features, entities)
        return self._base.key_table(fitted).overlaid(entities, keys, len(self.graph.entities))

    @cached_property
    def words(self) -> WordIndex | None:
        nothing = Described(np.empty(0, np.int64), np.empty(0), names_array([]))
        entities, _, texts = next((each for each in self._extension.described if each.texts is not None), nothing)
        if (old := self._base.graph.texts) is None:
            return None
        if pc.not_equal(old.take(entities[entities < len(old)]), "").true_count:  # An index cannot forget words.
            return super().words
        return self._base.words and self._base.words.extended(entities, texts, len(self.graph.entities))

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


def extended(run: LoadedRun, triples: Triples, reading: DataConfig, details: Details) -> ExtendedRun:
    described_names = names_array(list({**details.features, **details.texts}))
    ids, weights, names = _numbered(run, triples, reading, described_names)
    known = len(run.graph.entities)
    # Fold-in needs the entities without rows numbered from `known`. They include old ones that were never trained.
    ends = ids[:, [HEAD, TAIL]]
    is_new = (ends >= known) | ~run.trained.entities[ends.clip(max=known - 1)]
    new, renumbered = np.unique(ends[is_new]).astype(np.int64), ids.copy()
    renumbered[:, [HEAD, TAIL]] = np.where(is_new, known + np.searchsorted(new, ends), ends)
    has_route = hops_from_known(renumbered, known, len(new)) != NO_ROUTE
    if not has_route.all():
        is_kept = ~np.isin(ids[:, HEAD], new[~has_route])
        rest = _reachable(run, ids, is_kept, names, new[~has_route])
        rest = rest if weights is None else rest.append_column("weight", pa.array(weights[is_kept]))
        return extended(run, rest if len(rest) else (), DataConfig(), details)
    new_types, types_of = _types_of(run, ids, names, details.types), None
    if run.graph.types is not None and new_types is not None and run.config.eval.typed:
        of_folded = types_after(run.graph.types.ids, new_types)(new)
        types_of = types_after(run.graph.types.ids, of_folded)
    with computing_on(run.device):
        rows = run.fold_in.rows(run.vectors.scorer, renumbered, len(new), types_of, weights)
    grown = ExtendedRun(run, Extension(ids, names, new_types, new, rows, list(_described(run, names, details))))
    widths = [each.width for each in run.graph.features if not each.encoder]
    if details.features and len(set(widths)) < len(widths):
        _ = grown.graph  # It may be unclear which set a vector joins. That is said now, and not at the first question.
    return grown


def _described(run: LoadedRun, new_names: pa.LargeStringArray, details: Details) -> Iterator[Described]:
    def ids_of(names: Iterable[str]) -> ndarray:
        among_old = run.index.named(array := names_array(list(names)))
        return np.where(among_old >= 0, among_old, len(run.graph.entities) + find_ids(array, new_names))

    widths = [each.width for each in run.graph.features if not each.encoder]
    by_width: dict[int, dict[str, ndarray]] = defaultdict(dict)
    for name, given in details.features.items():
        try:
            vector = np.asarray(given, np.float32)
        except (TypeError, ValueError):
            vector = np.full((), np.nan)
        if vector.ndim != 1 or len(vector) not in widths or not np.isfinite(vector).all():
            wanted = f"{' or '.join(map(str, widths))} finite numbers" if widths else "left out, since the run has none"
            raise InputError(f"the features of {name!r} should be {wanted}.")
        by_width[len(vector)][name] = vector
    yield from (Described(ids_of(vectors), np.stack(list(vectors.values()))) for vectors in by_width.values())
    if details.texts:
        if run.graph.texts is None:
            raise InputError("this run has no descriptions, and so no use for text. Train it with data.text.")
        check_texts(texts := list(details.texts.values()))
        yield Described(
            ids_of(details.texts), encoder_of(run, run.config.text.model).vectors(texts), names_array(texts)
        )


def _numbered(
    run: LoadedRun, triples: Triples, reading: DataConfig, described: pa.LargeStringArray
) -> tuple[ndarray, ndarray | None, pa.LargeStringArray]:
    """The (n, 3) distinct triples that the run does not train on, any (n,) weights, and the new names.

    Those are in the triples or among `described`.
    """
    lookup, known = run.query_lookup(), len(run.graph.entities)
    (heads, relations, tails), batches = lookup.names_in(triples, reading)
    ends, columns = pa.concat_arrays([heads, tails]), np.arange(2 * len(heads)).reshape(2, -1)

    def are_known(names: pa.LargeStringArray) -> ndarray:
        return (run.index.named(names) >= 0) | are_removed(names, run.graph.removed)

    check_numbers(ends, are_known, run.config.data if reading.ids is None else reading, columns)
    ends = pa.concat_arrays([without_guards(ends, are_known), described])
    of_relations, of_ends = lookup.ids("relation", relations), run.index.named(ends)
    lookup.check("A new relation has to be trained, with `kgtrain update`.")
    fresh = ends.filter(of_ends < 0).dictionary_encode()
    _check_new_names(run, fresh.dictionary)
    of_ends[of_ends < 0] = known + fresh.indices.to_numpy()
    ids, positions = np.unique(
        np.stack([of_ends[columns[0]], of_relations, of_ends[columns[1]]], axis=1), axis=0, return_inverse=True
    )
    is_added = np.ones(len(ids), bool)
    if len(old := np.flatnonzero(ids[:, [HEAD, TAIL]].max(1) < known)):
        is_added[old] = ~occur_in(ids[old], run.index.touching("train", ids[old, HEAD]))
    given = [batch.weights for batch in batches if batch.weights is not None]
    weights = np.bincount(positions.ravel(), np.concatenate(given)).astype(np.float32)[is_added] if given else None
    return ids[is_added].astype(np.int32), weights, fresh.dictionary


def _check_new_names(run: LoadedRun, names: pa.LargeStringArray) -> None:
    if pc.index(names, "").as_py() >= 0:
        raise InputError("an entity has an empty name. Mend or remove it.")
    if removed := names.filter(are_removed(names, run.graph.removed)).to_pylist():
        raise InputError(f"{removed[0]!r} was removed from this run for good. Leave it out.")
    if len(names) and run.graph.labels is not None and len(owners := run.index.labelled(names)):
        log.warning(
            "the new entity %r is named like the label of an old one. To mean that, write its id, %r.",
            *(run.graph.labels[owners[0]].as_py(), run.graph.entities[owners[0]].as_py()),
        )


def _reachable(
    run: LoadedRun, triples: ndarray, is_kept: ndarray, names: pa.LargeStringArray, unreachable: ndarray
) -> pa.Table:
    """The triples to keep, by name."""
    graph = run.graph

    def named(entity: int) -> str:
        return (graph.entities[entity] if entity < len(graph.entities) else names[entity - len(graph.entities)]).as_py()

    log.warning(
        "%s no route to a known one, and no row: %s.",
        *(counted(len(unreachable), "entity has", "entities have"), listed(list(map(named, unreachable.tolist())))),
    )
    heads, relations, tails = triples[is_kept].T
    heads, tails = (names_array(list(map(named, ends.tolist()))) for ends in (heads, tails))
    return pa.table([heads, graph.relations.take(relations), tails], names=ROLES)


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
