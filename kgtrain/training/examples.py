"""What the sampler draws from, worked out once from the triples. Example 2i + side is triple i on that side."""

from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.schema import Config
from kgtrain.kg.graph import HEAD, RELATION, TAIL, KnowledgeGraph
from kgtrain.models import Model
from kgtrain.training.neighbours import IncomingEdges


class Pools(NamedTuple):
    """The entities that negatives come from: those seen in training, in one pool or in one pool a type."""

    starts: Tensor  # (pools + 1,) positions in `members`
    members: Tensor | None  # entity ids, pool after pool; None where the position is the id
    # The next two are None where no negative is drawn by degree.
    degree_totals: Tensor | None  # (members + 1,) running total of their degrees
    degrees: Tensor | None  # (entities,)

    def entities(self, positions: Tensor) -> Tensor:
        return positions if self.members is None else self.members[positions]

    def owned_by(self, rank: int, ranks: int) -> "Pools":
        """The same pools, of the entities whose id modulo `ranks` is `rank`."""
        if self.members is None:
            members = positions = torch.arange(int(self.starts[-1]))[rank::ranks].clone()
        else:
            members = self.members[positions := (self.members % ranks == rank).nonzero()[:, 0]]
        return Pools(torch.searchsorted(positions, self.starts), members, None, None)


class InBatchCounts(NamedTuple):
    """How many of each group's examples make an entity one of their chunk's negatives."""

    keys: Tensor  # (n,) `group << 32 | entity`, ascending
    counts: Tensor  # (n,)

    def times(self, groups: Tensor, entities: Tensor) -> Tensor:
        keys = groups << 32 | entities
        positions = torch.searchsorted(self.keys, keys).clamp(max=len(self.keys) - 1)
        return self.counts[positions] * (self.keys[positions] == keys)


class Groups(NamedTuple):
    """One worker's examples. A chunk never mixes groups, so it can have one relation or one type of answer."""

    examples: Tensor | None  # example ids, group after group; None for all of them, in order
    sizes: Tensor  # (groups,)
    pools: Tensor  # (groups,) where each group's negatives come from
    in_batch_counts: InBatchCounts | None = None  # None where the degrees say the same
    is_spare: bool = False  # Its worker got no triple, and has another's only as padding.

    def chunks(self, chunk_size: int) -> Tensor:
        """(groups,) how many chunks each group fills in an epoch. The last of them may be padded."""
        return (self.sizes + chunk_size - 1) // chunk_size


class TrainingSet(NamedTuple):
    triples: Tensor  # (n, 3) int32
    weights: Tensor | None  # (n,)
    pools: Pools
    relations: int  # up to the last one seen in training
    adjacency: IncomingEdges | None = None  # for an encoder
    local_pools: Pools | None = None  # of the entities whose rows this rank owns


class Share(NamedTuple):
    """What one worker draws its batches from."""

    data: TrainingSet
    groups: Groups
    steps_per_epoch: int
    owner: int | None = None  # None where all workers draw from the same examples, and count their steps together
    row_owners: Tensor | None = None  # (relation rows,) with relation partitions


def training_set(whole: KnowledgeGraph, config: Config, share: KnowledgeGraph | None = None) -> TrainingSet:
    """Of the whole graph, or of one rank's share of its triples. Uniform negatives come from the whole."""
    graph, members = share or whole, np.flatnonzero(whole.degrees + config.negatives.unseen)
    starts = np.array([0, len(members)])
    if config.negatives.typed and graph.types is not None:
        members = members[np.argsort(graph.types.ids[members], kind="stable")]
        starts = np.searchsorted(graph.types.ids[members], np.arange(len(graph.types.names) + 1))
    pools = Pools(torch.from_numpy(starts), None, None, None)
    if not np.array_equal(members, np.arange(len(members))):
        pools = pools._replace(members=torch.from_numpy(members))
    if config.negatives.degree_fraction or config.negatives.from_chunk:
        totals = np.concatenate([[0], graph.degrees[members].cumsum()])
        pools = pools._replace(degree_totals=torch.from_numpy(totals), degrees=torch.tensor(graph.degrees).float())
    weights = None if graph.weights is None else torch.from_numpy(graph.weights)
    relations = int(np.flatnonzero(whole.relation_counts)[-1]) + 1
    adjacency = None if config.encoder.name == "none" else IncomingEdges.of(graph)
    return TrainingSet(torch.from_numpy(graph.train), weights, pools, relations, adjacency)


def example_groups(graph: KnowledgeGraph, config: Config, model: Model, triples: np.ndarray | None = None) -> Groups:
    """The groups of all training triples, or of those at the (n,) positions `triples`."""
    groups = _grouped(graph, config, model, triples)
    # The ends of a few relations' triples are nothing like a draw by degree.
    if config.negatives.from_chunk and (config.negatives.by_relation or triples is not None):
        return groups._replace(in_batch_counts=_in_batch_counts(graph, config, groups))
    return groups


def _in_batch_counts(graph: KnowledgeGraph, config: Config, groups: Groups) -> InBatchCounts:
    assert groups.examples is not None
    positions, head_side = np.divmod(groups.examples.numpy(), 2)
    group = np.repeat(np.arange(len(groups.sizes)), groups.sizes.numpy())
    ends = compress([(HEAD, TAIL), (TAIL, HEAD)], [config.negatives.in_batch, config.negatives.anchors])
    keys = np.concatenate([group << 32 | graph.train[positions, np.where(head_side, *columns)] for columns in ends])
    distinct, counts = np.unique(keys, return_counts=True)
    return InBatchCounts(torch.from_numpy(distinct), torch.from_numpy(counts).float())


def _grouped(graph: KnowledgeGraph, config: Config, model: Model, triples: np.ndarray | None) -> Groups:
    types = graph.types if config.negatives.typed else None
    id_type = np.int32 if 2 * len(graph.train) < 2**31 else np.int64
    examples = None if triples is None else np.add.outer(2 * triples, [0, 1]).astype(id_type).ravel()
    if types is None and not config.negatives.by_relation:
        size = 2 * len(graph.train if triples is None else triples)
        return Groups(None if examples is None else torch.from_numpy(examples), torch.tensor([size]), torch.tensor([0]))

    chosen = graph.train if triples is None else graph.train[triples]
    pools = 1 if types is None else len(types.names)
    keys = np.zeros((len(chosen), 2), np.min_scalar_type(2 * len(graph.relations) * pools))
    for head_side, answer in enumerate((TAIL, HEAD)):
        if config.negatives.by_relation:
            rows = model.relation_rows(torch.tensor(chosen[:, RELATION], dtype=torch.int64), torch.tensor(head_side))
            keys[:, head_side] = rows.numpy() * pools
        if types is not None:
            keys[:, head_side] += types.ids[chosen[:, answer]].astype(keys.dtype)
    order = np.argsort(keys.ravel(), kind="stable").astype(id_type)
    distinct, sizes = np.unique(keys, return_counts=True)
    examples = order if examples is None else examples[order]
    return Groups(torch.from_numpy(examples), torch.from_numpy(sizes), torch.from_numpy(distinct.astype(int) % pools))


def steps_per_epoch(groups: Groups, config: Config) -> int:
    chunks = int(groups.chunks(config.negatives.chunk).sum())
    return -(-chunks // (config.train.batch_size // config.negatives.chunk))
