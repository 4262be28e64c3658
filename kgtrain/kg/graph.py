"""A knowledge graph in memory: integer triples, and the names behind the integers."""

import copy
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.errors import InputError, suggestion
from kgtrain.kg.features import FeatureSet

SPLITS = ("train", "valid", "test")
GIVEN_LISTS = ("valid_tail", "valid_head", "test_tail", "test_head")
HEAD, RELATION, TAIL = range(3)
ROLES = ("head", "relation", "tail")
KINDS = ("entity", "relation", "entity")  # what the ids in each of those columns name
# Work over all triples goes in pieces of this many, so that its temporaries stay small.
TRIPLES_PER_PIECE = 2**18
# What a split of kgtrain's holds out together with a triple: its twins, or all triples between its two entities.
Ties = Literal["twins", "pairs"]
# Times are of this type, or else float64. NaT and NaN stand for none.
DATES = np.dtype("datetime64[us]")


def pieces(triples: np.ndarray) -> Iterator[np.ndarray]:
    return (triples[start : start + TRIPLES_PER_PIECE] for start in range(0, len(triples), TRIPLES_PER_PIECE))


def no_triples() -> np.ndarray:
    return np.empty((0, 3), np.int32)


def no_times(count: int, kind: np.dtype) -> np.ndarray:
    return np.full(count, "NaT" if kind == DATES else np.nan, kind)


def names_array(names: Sequence[str]) -> pa.LargeStringArray:
    return pa.array(names, pa.large_string())


def find_ids(wanted: pa.LargeStringArray, names: pa.LargeStringArray) -> np.ndarray:
    """(n,) the position of each wanted name in the distinct `names`, or -1."""
    if 8 * len(wanted) > len(names):
        return pc.index_in(wanted, names).fill_null(-1).to_numpy().astype(np.int64)
    # Hashing all of `names` would cost more than the lookup, so they are first narrowed to those that are wanted.
    present = pc.indices_nonzero(pc.is_in(names, wanted)).cast(pa.int64())
    return present.take(pc.index_in(wanted, names.take(present))).fill_null(-1).to_numpy().copy()


class EntityTypes(NamedTuple):
    names: list[str]
    ids: np.ndarray  # (entities,) int32, into `names`

    @classmethod
    def of(cls, type_of_each: pa.Array) -> "EntityTypes":
        encoded = type_of_each.dictionary_encode()
        return cls(encoded.dictionary.to_pylist(), encoded.indices.to_numpy().copy())

    @property
    def of_each(self) -> pa.LargeStringArray:
        """(entities,) the name of each one's type."""
        return names_array(self.names).take(self.ids)


class TimedTriples(NamedTuple):
    triples: np.ndarray  # (n, 3) int32
    times: np.ndarray  # (n,)
    weights: np.ndarray | None  # (n,) float32

    def take(self, rows: np.ndarray) -> "TimedTriples":
        return TimedTriples(self.triples[rows], self.times[rows], None if self.weights is None else self.weights[rows])


class GivenLists(NamedTuple):
    """The candidates of a split's triples, on one side. They can fill gigabytes, so only their use checks them."""

    ids: np.ndarray  # (triples, candidates) int32
    digest: str

    @classmethod
    def of(cls, ids: np.ndarray) -> "GivenLists":
        ids = np.ascontiguousarray(ids, np.int32)
        return cls(ids, hashlib.sha256(ids.reshape(-1).data).hexdigest())


@dataclass(frozen=True, eq=False)
class KnowledgeGraph:
    """An id is a position in `entities` or `relations`. Each split is (n, 3) int32: head, relation, tail."""

    entities: pa.LargeStringArray
    relations: pa.LargeStringArray
    train: np.ndarray
    valid: np.ndarray = field(default_factory=no_triples)
    test: np.ndarray = field(default_factory=no_triples)
    weights: np.ndarray | None = None  # (len(train),) float32
    types: EntityTypes | None = None
    labels: pa.LargeStringArray | None = None  # (entities,) for display; empty where an entity has none
    shortlist: np.ndarray | None = None  # ascending int64 ids of the entities in `eval.among`
    split_seed: int | None = None  # if kgtrain has just held the triples out; a run folder does not keep it
    # (n, 3) uint64 hashes of the names in triples that its model has learned elsewhere; see `Learned`
    inherited: np.ndarray | None = None
    removed: np.ndarray | None = None  # (n, 32) uint8: the SHA-256 of each name that is kept out for good
    unknown_origin: str | None = None  # a source of its model's rows that does not say what they have learned
    split_ties: Ties | None = None  # None for a split that the user brought
    times: np.ndarray | None = None  # (len(train),) with `data.time`
    # With times: all that is not trained on yet. These are the valid and test triples, and any others as late.
    pending: TimedTriples | None = None
    given_lists: Mapping[str, GivenLists] = field(default_factory=dict)  # by `GIVEN_LISTS`, where the input has them
    # By dotted key, what the input itself says about settings that were left open. A run keeps them in its config.
    implied: Mapping[str, Any] = field(default_factory=dict)
    features: tuple[FeatureSet, ...] = ()  # The vectors of the texts come last.
    texts: pa.LargeStringArray | None = None  # (entities,) empty where an entity has none
    is_validated: bool = True  # Otherwise nothing was chosen by the validation triples, so they can test the model.

    @property
    def splits(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in SPLITS}

    def names_of(self, triples: np.ndarray) -> list[pa.LargeStringArray]:
        """The head, relation and tail names of (n, 3) triples."""
        tables = self.entities, self.relations, self.entities
        return [names.take(ids) for names, ids in zip(tables, triples.T, strict=True)]

    def labels_of(self, entities: np.ndarray) -> pa.LargeStringArray:
        """An entity without a label stands for itself."""
        names = self.entities.take(entities)
        if self.labels is None:
            return names
        labels = self.labels.take(entities)
        return pc.if_else(pc.equal(labels, ""), names, labels)

    def entities_of_type(self, name: str) -> np.ndarray:
        if (types := self.types) is None:
            raise InputError(
                "this graph has no entity types. They come from data.nodes, data.types or data.type_separator."
            )
        if name not in types.names:
            hint = suggestion(name, types.names) or f" The types: {', '.join(types.names[:30])}."
            raise InputError(f"there is no type {name!r}.{hint}")
        return np.flatnonzero(types.ids == types.names.index(name))

    def with_train(self, train: np.ndarray) -> "KnowledgeGraph":
        """The same graph, with a copy of its training triples, as in shared memory. What is cached stays valid."""
        moved = copy.copy(self)
        vars(moved)["train"] = train
        return moved

    def described_up_to(self, entities: int) -> dict[str, Any]:
        """The fields `features` and `texts` of a graph that has grown to that many entities."""
        blanks = names_array([""] * (entities - len(self.entities)))
        texts = None if self.texts is None else pa.concat_arrays([self.texts, blanks])
        return {"features": tuple(each.padded(entities) for each in self.features), "texts": texts}

    def extended(self, triples: np.ndarray, names: pa.LargeStringArray, types: np.ndarray | None) -> "KnowledgeGraph":
        """With (n, 3) further training triples, and m entities with their (m,) types. Nothing is counted again."""
        blanks = names_array([""] * len(names))
        graph = replace(
            self,
            entities=pa.concat_arrays([self.entities, names]),
            train=np.concatenate([self.train, triples]),
            weights=None if self.weights is None else np.pad(self.weights, (0, len(triples)), constant_values=1),
            times=None if self.times is None else np.append(self.times, no_times(len(triples), self.times.dtype)),
            types=self.types and self.types._replace(ids=np.append(self.types.ids, types)),  # type: ignore[arg-type]
            labels=None if self.labels is None else pa.concat_arrays([self.labels, blanks]),
            **self.described_up_to(len(self.entities) + len(names)),
        )
        added = replace(graph, train=triples)
        is_used = added.relation_counts > 0
        vars(graph)["degrees"] = np.pad(self.degrees, (0, len(names))) + added.degrees
        vars(graph)["relation_counts"] = self.relation_counts + added.relation_counts
        vars(graph)["has_self_loops"] = self.has_self_loops | (added.has_self_loops & is_used)
        if self.types is not None:
            vars(graph)["relation_types"] = self.relation_types | (added.relation_types & is_used[:, None])
        return graph

    def in_memory(self) -> "KnowledgeGraph":
        """With the training triples out of their mapped files. Training reads at random, from writable arrays."""
        return replace(self, train=self.train.copy(), weights=None if self.weights is None else self.weights.copy())

    @cached_property
    def degrees(self) -> np.ndarray:
        """(entities,) how often each is the head or the tail of a training triple."""
        degrees = np.zeros(len(self.entities), np.int64)
        for piece in pieces(self.train):
            np.add.at(degrees, piece[:, HEAD], 1)
            np.add.at(degrees, piece[:, TAIL], 1)
        return degrees

    @cached_property
    def relation_counts(self) -> np.ndarray:
        """(relations,) how many training triples each has."""
        counts = (np.bincount(piece[:, RELATION], minlength=len(self.relations)) for piece in pieces(self.train))
        return sum(counts, np.zeros(len(self.relations), np.int64))

    @cached_property
    def has_self_loops(self) -> np.ndarray:
        """(relations,) whether each links an entity to itself in training. One without training triples may."""
        found = self.relation_counts == 0
        for piece in pieces(self.train):
            found[piece[piece[:, HEAD] == piece[:, TAIL], RELATION]] = True
        return found

    @cached_property
    def type_counts(self) -> np.ndarray:
        """(types,) how many entities each has."""
        assert self.types is not None
        return np.bincount(self.types.ids, minlength=len(self.types.names))

    @cached_property
    def relation_types(self) -> np.ndarray:
        """(2, relations, types) whether a relation's heads, and whether its tails, have each type in training.

        Nothing is known of a relation without training triples, so it has every type.
        """
        assert self.types is not None
        found = np.zeros((2, len(self.relations), len(self.types.names)), bool)
        for piece in pieces(self.train):
            for end, column in enumerate((HEAD, TAIL)):
                found[end, piece[:, RELATION], self.types.ids[piece[:, column]]] = True
        found[:, self.relation_counts == 0] = True
        return found

    @cached_property
    def digests(self) -> dict[str, str]:
        """A SHA-256 of each part. It follows the content, and not the files' names or dialect."""
        parts: dict[str, Iterable[np.ndarray]] = {name: [triples] for name, triples in self.splits.items()}
        parts["entities"], parts["relations"] = offsets_and_text(self.entities), offsets_and_text(self.relations)
        parts["weights"] = [] if self.weights is None else [self.weights]
        parts["types"] = [] if self.types is None else [self.types.ids]
        parts["type names"] = [] if self.types is None else offsets_and_text(names_array(self.types.names))
        parts["labels"] = [] if self.labels is None else offsets_and_text(self.labels)
        parts["shortlist"] = [] if self.shortlist is None else [self.shortlist]
        if self.inherited is not None:
            parts["inherited"] = [self.inherited]
        if self.removed is not None:
            parts["removed"] = [self.removed]
        if self.times is not None:
            parts["times"] = [self.times]
        if self.pending is not None:
            parts["pending"] = [array for array in self.pending if array is not None]
        if self.texts is not None:
            parts["texts"] = offsets_and_text(self.texts)
        for number, features in enumerate(self.features):
            parts[f"features-{number}"] = chain([features.has], features.blocks())
        digests = {name: hashlib.sha256() for name in parts}
        for name, arrays in parts.items():
            for array in arrays:
                digests[name].update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        of_lists = {name: lists.digest for name, lists in self.given_lists.items()}
        return {name: digest.hexdigest() for name, digest in digests.items()} | of_lists


def offsets_and_text(names: pa.LargeStringArray) -> tuple[np.ndarray, np.ndarray]:
    """(n + 1,) offsets from 0 into the names' joined UTF-8 bytes, and those."""
    _, offset_buffer, text = names.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[names.offset : names.offset + len(names) + 1]
    return offsets - offsets[0], np.frombuffer(text, np.uint8)[offsets[0] : offsets[-1]]
