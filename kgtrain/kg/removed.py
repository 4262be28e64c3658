"""Entities that were removed for good. A graph knows them only by the SHA-256 of their names."""

import hashlib
from dataclasses import replace

import numpy as np
import pyarrow as pa

from kgtrain.console import counted, log
from kgtrain.errors import InputError
from kgtrain.kg.editing import with_entities
from kgtrain.kg.graph import KnowledgeGraph

_DIGEST = np.dtype("S32")


def digests_of(names: pa.LargeStringArray) -> np.ndarray:
    """(n, 32) uint8."""
    digests = (hashlib.sha256(name).digest() for name in names.cast(pa.large_binary()).to_pylist())
    return np.frombuffer(b"".join(digests), np.uint8).reshape(-1, _DIGEST.itemsize)


def with_removed(graph: KnowledgeGraph, digests: np.ndarray | None) -> KnowledgeGraph:
    """They are stored in ascending order, which does not tell when each was added."""
    if digests is None or not len(digests):
        return graph
    joined = digests if graph.removed is None else np.concatenate([graph.removed, digests])
    return replace(graph, removed=np.unique(joined.view(_DIGEST)).view(np.uint8).reshape(-1, _DIGEST.itemsize))


def are_removed(names: pa.LargeStringArray, removed: np.ndarray | None) -> np.ndarray:
    """(n,) whether each name has one of the (m, 32) digests."""
    if removed is None or not len(names):
        return np.zeros(len(names), bool)
    return np.isin(digests_of(names).view(_DIGEST).ravel(), removed.view(_DIGEST).ravel())


def triple_count(graph: KnowledgeGraph) -> int:
    """Those that wait for a later window count too."""
    return len(graph.train) + (len(graph.pending.triples) if graph.pending else len(graph.valid) + len(graph.test))


def kept_out(graph: KnowledgeGraph, removed: np.ndarray | None) -> tuple[KnowledgeGraph, dict[str, int]]:
    """An input without the removed entities that it brings again, and how many entities and triples those are."""
    if not (is_removed := are_removed(graph.entities, removed)).any():
        return graph, {"entities": 0, "triples": 0}
    rest = with_entities(graph, ~is_removed)
    counts = {"entities": int(is_removed.sum()), "triples": triple_count(graph) - triple_count(rest)}
    log.info(
        "Kept out of the input: %s, with %s.",
        *(counted(counts["entities"], "removed entity", "removed entities"), counted(counts["triples"], "triple")),
    )
    return rest, counts


def check_some_are_left(graph: KnowledgeGraph) -> None:
    if not len(graph.train):
        raise InputError("without what is removed, there is no triple to train on. Check what you remove.")
