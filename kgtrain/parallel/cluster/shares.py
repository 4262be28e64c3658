"""Dealing the training triples to ranks, so that most rows of a step are the rank's own."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kgtrain.data.graph import HEAD, TAIL, KnowledgeGraph, pieces
from kgtrain.training.examples import Groups, TrainingSet, example_groups, training_set
from kgtrain.training.plan import Plan


def deal_triples(graph: KnowledgeGraph, ranks: int, seed: int) -> np.ndarray:
    """(triples,) each one's rank, in shares that differ by at most one.

    A triple goes to the owner of its rarer end. The other end then repeats often in a batch, and travels only once.
    """
    dealt = []
    for piece in pieces(graph.train):
        heads, tails = piece[:, HEAD], piece[:, TAIL]
        dealt.append((np.where(graph.degrees[heads] <= graph.degrees[tails], heads, tails) % ranks).astype(np.int16))
    owners, random = np.concatenate(dealt), np.random.default_rng(seed)
    quotas = len(owners) // ranks + (np.arange(ranks) < len(owners) % ranks)
    surplus = np.bincount(owners, minlength=ranks) - quotas
    moved = [random.choice(np.flatnonzero(owners == rank), max(0, n), replace=False) for rank, n in enumerate(surplus)]
    owners[np.concatenate(moved)] = np.repeat(np.arange(ranks), (-surplus).clip(0))
    return owners


def shares(plan: Plan) -> Iterator[tuple[TrainingSet, Groups]]:
    """What each rank's sampler draws from. Fewer triples than ranks are repeated, so that none is without."""
    graph, config, ranks = plan.graph, plan.config, plan.config.parallel.ranks
    if config.negatives.by_relation and config.negatives.from_chunk:
        # A chunk's own answers are then its only hard negatives, so they must not favour the rank's own rows.
        owners = np.random.default_rng(config.train.seed).permutation(len(graph.train)) % ranks
    else:
        owners = deal_triples(graph, ranks, config.train.seed)
    for rank in range(ranks):
        mine = np.flatnonzero(owners == rank) if rank < len(owners) else np.array([rank % len(owners)])
        share = replace(graph, train=graph.train[mine], weights=None if graph.weights is None else graph.weights[mine])
        data = training_set(graph, config, share)
        local = data.pools.owned_by(rank, ranks)
        has_every_pool = bool(((local.starts.diff() > 0) == (data.pools.starts.diff() > 0)).all())
        yield data._replace(local_pools=local if has_every_pool else None), example_groups(share, config, plan.model)
