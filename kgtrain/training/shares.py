"""Dividing the training triples among ranks, or among workers with relation partitions."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from kgtrain.config.schema import Config
from kgtrain.kg.graph import HEAD, RELATION, TAIL, KnowledgeGraph, pieces
from kgtrain.models import Model
from kgtrain.training.emphasis import with_emphasis
from kgtrain.training.examples import Groups, Share, example_groups, steps_per_epoch, training_set

CROSS = -1
# A relation with more than this part of one worker's triples is dealt to all. That also leaves slack for balance.
_LARGEST_OWN_SHARE = 0.2


def rehearsed_triples(graph: KnowledgeGraph, config: Config) -> np.ndarray | None:
    """The ascending positions of the triples that a small update trains on, or None where a run takes all."""
    old, total = min(config.init.old_triples, len(graph.train)), len(graph.train)
    if (count := math.ceil(config.rehearsed_share * old)) == old:
        return None
    random = np.random.default_rng([config.train.seed, total])  # Each night's update rehearses others.
    return np.append(np.flatnonzero(random.permutation(old) < count), np.arange(old, total))


class Division:
    """Which examples each worker trains, and how many steps an epoch then takes."""

    def __init__(self, graph: KnowledgeGraph, config: Config, model: Model, whole: Groups) -> None:
        """`whole` has the groups of all examples."""
        self._config, parallel, seed = config, config.parallel, config.train.seed
        self._owners = self._row_owners = None
        self._groups = [whole]
        if parallel.ranks > 1:
            # A chunk's own answers may be its only hard negatives, and must then not favour the rank's own rows.
            deal = deal_at_random if config.negatives.by_relation and config.negatives.from_chunk else deal_triples
            self._owners = _only_rehearsed(deal(graph, parallel.ranks, seed), graph, config)
            self._groups = [example_groups(self._part(graph, rank), config, model) for rank in range(parallel.ranks)]
        elif parallel.partition_relations and parallel.table != "device":
            owners, of_relations = partition_relations(graph, parallel.workers, seed)
            self._owners = _only_rehearsed(owners, graph, config)
            if config.loss.relation_weight:
                of_relations[:] = CROSS  # Every example then has a gradient for every relation.
            self._row_owners = torch.from_numpy(np.repeat(of_relations, 2 if config.model.reciprocal else 1))
            self._groups = [example_groups(graph, config, model, self._triples(n)) for n in range(parallel.workers)]
        # Each worker pads its own chunks, and all take as many steps as the one that needs the most.
        self._own_steps = max(steps_per_epoch(groups, config) for groups in self._groups)
        self.steps_per_epoch = self._own_steps * len(self._groups)

    def _triples(self, worker: int) -> np.ndarray:
        """Positions among the training triples. A sampler needs at least one."""
        positions = np.flatnonzero(self._owners == worker)
        return positions if len(positions) else np.zeros(1, int)

    def _part(self, graph: KnowledgeGraph, rank: int) -> KnowledgeGraph:
        positions = self._triples(rank)
        return replace(
            graph, train=graph.train[positions], weights=None if graph.weights is None else graph.weights[positions]
        )

    def shares(self, graph: KnowledgeGraph) -> Iterator[Share]:
        """One for each worker or rank. Those on one machine have the same triples in memory."""
        config, ranks, graph = self._config, self._config.parallel.ranks, with_emphasis(graph, self._config)
        common = training_set(graph, config) if ranks == 1 else None
        if common and self._owners is None:
            yield from [Share(common, self._groups[0], self._own_steps)] * config.parallel.workers
            return
        for worker, groups in enumerate(self._groups):
            data = common or training_set(graph, config, self._part(graph, worker))
            if ranks > 1:
                local = data.pools.owned_by(worker, ranks)
                has_every_pool = bool(((local.starts.diff() > 0) == (data.pools.starts.diff() > 0)).all())
                data = data._replace(local_pools=local if has_every_pool else None)
            groups = groups._replace(is_spare=not np.any(self._owners == worker))
            yield Share(data, groups, self._own_steps, worker, self._row_owners)


def _only_rehearsed(owners: np.ndarray, graph: KnowledgeGraph, config: Config) -> np.ndarray:
    """The (triples,) owners, with -1 for a triple that the run does not train on."""
    if (positions := rehearsed_triples(graph, config)) is None:
        return owners
    rest = np.full_like(owners, -1)
    rest[positions] = owners[positions]
    return rest


def _quotas(triples: int, workers: int) -> np.ndarray:
    return triples // workers + (np.arange(workers) < triples % workers)


def deal_at_random(graph: KnowledgeGraph, ranks: int, seed: int) -> np.ndarray:
    return (np.random.default_rng(seed).permutation(len(graph.train)) % ranks).astype(np.int16)


def deal_triples(graph: KnowledgeGraph, ranks: int, seed: int) -> np.ndarray:
    """(triples,) each one's rank, in shares that differ by at most one.

    A triple goes to the owner of its rarer end. The other end then repeats often in a batch, and travels only once.
    """
    dealt = []
    for piece in pieces(graph.train):
        heads, tails = piece[:, HEAD], piece[:, TAIL]
        dealt.append((np.where(graph.degrees[heads] <= graph.degrees[tails], heads, tails) % ranks).astype(np.int16))
    owners, random = np.concatenate(dealt), np.random.default_rng(seed)
    surplus = np.bincount(owners, minlength=ranks) - _quotas(len(owners), ranks)
    moved = [random.choice(np.flatnonzero(owners == rank), max(0, n), replace=False) for rank, n in enumerate(surplus)]
    owners[np.concatenate(moved)] = np.repeat(np.arange(ranks), (-surplus).clip(0))
    return owners


def partition_relations(graph: KnowledgeGraph, workers: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """(triples,) each one's worker, in shares that differ by at most one, and (relations,) a worker or CROSS."""
    counts, total = graph.relation_counts, len(graph.train)
    owners = np.full(len(counts), CROSS)
    # The largest relation first, to the worker with the most room; one that fits nowhere is dealt out with the rest.
    rooms = [(-int(quota), worker) for worker, quota in enumerate(_quotas(total, workers))]
    for relation in np.argsort(-counts, kind="stable"):
        (room, worker), count = rooms[0], counts[relation]
        if workers <= total and count <= -room and (workers == 1 or count <= _LARGEST_OWN_SHARE * total / workers):
            owners[relation] = worker
            heapq.heapreplace(rooms, (room + count, worker))
    worker_of = owners.astype(np.int16)[graph.train[:, RELATION]]
    dealt = np.repeat(np.array([worker for _, worker in rooms], np.int16), [-room for room, _ in rooms])
    worker_of[worker_of == CROSS] = np.random.default_rng(seed).permutation(dealt)
    return worker_of, owners
