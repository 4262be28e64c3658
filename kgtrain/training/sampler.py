"""Batches as a pure function of the seed and the step, computed on the device that holds the triples."""

from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from kgtrain.config.schema import Config
from kgtrain.kernels.hashing import permuted, random_bits
from kgtrain.kernels.trees import unstacked
from kgtrain.kg.graph import HEAD, RELATION, TAIL
from kgtrain.models import Model
from kgtrain.models.encoders import Block
from kgtrain.models.tables import ENTITY
from kgtrain.training.examples import Share
from kgtrain.training.layout import Layout
from kgtrain.training.neighbours import Neighbourhood, triple_keys

# Steps are sampled in blocks of up to this many ids, so that the cost of each call to torch is shared among them.
_IDS_PER_BLOCK = 2**18
_IDS_PER_GPU_BLOCK = 2**21
_STEPS_PER_BLOCK, _STEPS_PER_ENCODER_BLOCK = 256, 16


class Batch(NamedTuple):
    """C chunks of S examples, each chunk with N candidates. Padding repeats real examples, with no weight.

    For a block of steps, each tensor has a leading axis of K. `Layout` says what stands where in `table_ids`.
    """

    anchors: Tensor  # (C, S) the entity that each query starts from
    answers: Tensor  # (C, S)
    relations: Tensor  # (C, S) table rows
    table_ids: dict[str, Tensor]  # the rows to look up in each table that scoring reads
    head_side: Tensor  # (C, S) the anchor is the triple's tail
    candidate_ids: Tensor  # (C, N) with -1 for a masked one; (1, N) where all chunks have the same
    log_draws: Tensor  # in the same shape
    relation_candidate_ids: Tensor  # (1, R) with -1 for a masked one; R is 0 without relation prediction
    present: Tensor  # (C, S) 1, or 0 for padding
    weights: Tensor  # (C, S) each example's share of the loss
    dropout_key: Tensor  # ()
    neighbourhood: Neighbourhood | None = None  # with an encoder; never in a block

    def padded(self, is_real: Tensor) -> "Batch":
        """A block with the same lookups, whose steps change no row where (K,) `is_real` is false."""
        is_real = is_real[:, None, None]
        return self._replace(present=self.present * is_real, weights=self.weights * is_real)

    def ids(self, table: str) -> Tensor:
        """The rows to look up."""
        if self.neighbourhood and table in self.neighbourhood.ids:
            return self.neighbourhood.ids[table]
        return self.table_ids[table]


class Sampler:
    """Each epoch visits every example of its share exactly once, in an order of its own."""

    def __init__(self, share: Share, config: Config, model: Model) -> None:
        data, groups = self.data, self.groups = share.data, share.groups
        self.steps_per_epoch, self.owner = share.steps_per_epoch, share.owner
        self.model, self.negatives = model, config.negatives
        self.device, self._ranks = data.triples.device, config.parallel.ranks
        self.batch_size, self.chunk_size = config.train.batch_size, config.negatives.chunk
        self.chunks = self.batch_size // self.chunk_size
        chunks_of_group = groups.chunks(self.chunk_size)
        self._chunk_ends = chunks_of_group.cumsum(0)
        self._chunk_starts = self._chunk_ends - chunks_of_group
        self._group_starts = groups.sizes.cumsum(0) - groups.sizes
        self._pool_total = int(data.pools.starts[-1])
        keys = random_bits(random_bits(config.train.seed, torch.tensor(self.owner or 0)), torch.arange(4)).tolist()
        self._chunk_key, self._example_key, self._negative_key, self._dropout_key = keys
        self._relation_rows = data.relations * (2 if config.model.reciprocal else 1)
        self.layout = layout = Layout.of(config, model, self._pool_total, self._relation_rows)
        self._has_pools = len(data.pools.starts) > 2
        ids = max(layout.entity_uses, self.chunks * layout.candidates * self._has_pools)
        is_on_card = config.parallel.table in ("device", "sharded") or config.parallel.pin_table
        most = _IDS_PER_GPU_BLOCK if is_on_card else _IDS_PER_BLOCK
        longest = _STEPS_PER_ENCODER_BLOCK if model.encoder else _STEPS_PER_BLOCK
        # A power of two, since those are the blocks that have a CUDA graph.
        self.steps_per_block = 2 ** (max(1, min(longest, most // ids)).bit_length() - 1)

    def batches(self, steps: range) -> Iterator[Batch]:
        for part in torch.tensor(steps, device=self.device).split(self.steps_per_block):
            yield from self.each_of(self.block(part))

    def each_of(self, block: Batch) -> Iterator[Batch]:
        """A block's batches, with their neighbourhoods. Those differ in size, so the block cannot hold them."""
        for batch in unstacked(block):
            yield batch._replace(neighbourhood=self._neighbourhood(batch)) if self.model.encoder else batch

    def _neighbourhood(self, batch: Batch) -> Neighbourhood:
        """The batch's own triples carry no message, in either direction: they would give the answers away."""
        assert self.model.encoder is not None
        assert self.data.adjacency is not None
        config = self.model.encoder.config
        relations = batch.relations >> 1 if self.model.config.reciprocal else batch.relations
        hidden = triple_keys(batch.anchors, relations, batch.answers, batch.head_side).flatten().sort().values
        entities, positions = batch.table_ids[ENTITY].unique(return_inverse=True)
        blocks: list[Block] = []
        for layer in range(config.layers):
            entities, block = self.data.adjacency.sample(entities, config.neighbours, batch.dropout_key + layer, hidden)
            blocks.insert(0, block)
        types = self.data.adjacency.type_count
        whole = {name: self._range(table.fixed_rows or types) for name, table in self.model.encoder.tables().items()}
        return Neighbourhood({ENTITY: entities, **whole}, blocks, positions)

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def block(self, steps: Tensor) -> Batch:
        """The batches of (K,) steps, which are at most `steps_per_block`."""
        examples, present, group = self._examples(steps)
        positions, head_side = examples >> 1, (examples & 1).bool()
        triples = self.data.triples.index_select(0, positions.flatten()).view(*examples.shape, 3).long()
        anchors = torch.where(head_side, triples[..., TAIL], triples[..., HEAD])
        answers = torch.where(head_side, triples[..., HEAD], triples[..., TAIL])
        rows = self.model.relation_rows(triples[..., RELATION], head_side)
        from_chunk = list(compress([answers, anchors], [self.negatives.in_batch, self.negatives.anchors]))
        candidates, unmasked, log_draws = self._candidates(steps, group[..., None], from_chunk)
        looked_up = rows[..., 0] if self.model.relation_table.is_per_chunk else rows.flatten(1)
        predicted = self._range(self.layout.relation_candidates).expand(len(steps), -1)
        weights = present / self.batch_size
        entity_ids = torch.cat([anchors.flatten(1), answers.flatten(1), candidates.flatten(1)], dim=1)
        relation_ids = torch.cat([looked_up, predicted % self._relation_rows], dim=1)
        table_ids = {ENTITY: entity_ids, self.model.relation_table.name: relation_ids}
        if projections := self.model.projection_table:
            table_ids[projections.name] = rows[..., 0]
        for table in self.model.shared_tables:
            table_ids[table.name] = self._range(table.fixed_rows).repeat(len(steps), 1)
        return Batch(
            anchors=anchors,
            answers=answers,
            relations=rows,
            table_ids=table_ids,
            head_side=head_side,
            candidate_ids=unmasked,
            log_draws=log_draws,
            relation_candidate_ids=torch.where(predicted < self._relation_rows, predicted, -1)[:, None],
            present=present,
            weights=weights if self.data.weights is None else weights * self.data.weights[positions],
            dropout_key=random_bits(self._dropout_key, steps),
        )

    def _examples(self, steps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Example ids and presence, (K, C, S), and each chunk's group, (K, C)."""
        epoch = (steps // self.steps_per_epoch)[:, None]
        slot = (steps % self.steps_per_epoch)[:, None] * self.chunks + self._range(self.chunks)
        total = self._chunk_ends[-1]
        chunk = permuted(slot % total, total, random_bits(self._chunk_key, epoch))
        group = torch.searchsorted(self._chunk_ends, chunk, right=True)
        position = ((chunk - self._chunk_starts[group]) * self.chunk_size)[..., None] + self._range(self.chunk_size)
        size = self.groups.sizes[group][..., None]
        present = (position < size) & (slot < (0 if self.groups.is_spare else total))[..., None]
        key = random_bits(random_bits(self._example_key, epoch), group)[..., None]
        examples = self._group_starts[group][..., None] + permuted(position % size, size, key)
        if self.groups.examples is not None:
            examples = self.groups.examples[examples].long()
        return examples, present.float(), group

    def _candidates(self, steps: Tensor, group: Tensor, from_chunk: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """For (K, C, 1) groups: the candidates to look up, and `Batch.candidate_ids` and `Batch.log_draws`."""
        pools, pool, count = self.data.pools, self.groups.pools[group], self.negatives.count
        start, stop = pools.starts[pool], pools.starts[pool + 1]
        if count == "all":
            positions = self._range(self.layout.candidates).expand(len(steps), 1, -1)
            candidates = pools.entities(positions % self._pool_total)
            is_own = (positions >= start) & (positions < stop) if self._has_pools else positions < self._pool_total
            return candidates, torch.where(is_own, candidates, -1), torch.zeros(is_own.shape, device=self.device)

        counters = self._range(self.chunks * count).view(self.chunks, count)
        bits = random_bits(random_bits(self._negative_key, steps)[:, None, None], counters)
        uniform = count - round(count * self.negatives.degree_fraction)
        local = int(uniform * self.negatives.local_fraction) if self.data.local_pools else 0
        candidates = pools.entities(start + bits[..., local:uniform] % (stop - start))
        draws = (uniform - local) / (stop - start)
        if pools.degree_totals is not None and pools.degrees is not None:
            low, high = pools.degree_totals[start], pools.degree_totals[stop]
            ends = low + bits[..., uniform:] % (high - low)
            by_degree = pools.entities(torch.searchsorted(pools.degree_totals, ends, right=True) - 1)
            candidates = torch.cat([candidates, by_degree, *from_chunk], dim=-1)
        if local_pools := self.data.local_pools:
            first, size = local_pools.starts[pool], local_pools.starts.diff()[pool]
            candidates = torch.cat([local_pools.entities(first + bits[..., :local] % size), candidates], dim=-1)
            draws = draws + local / size * (candidates % self._ranks == self.owner)
        # A chunk's own entities are ends of random triples, so they count as drawn by degree, unless they are counted.
        degree_draws = candidates.shape[-1] - uniform
        if in_batch_counts := self.groups.in_batch_counts:
            draws = draws + self.chunk_size * in_batch_counts.times(group, candidates) / self.groups.sizes[group]
            degree_draws = count - uniform
        if pools.degrees is not None:
            draws = draws + degree_draws * pools.degrees[candidates] / (high - low)
        return candidates, candidates, draws.log().expand(candidates.shape)
