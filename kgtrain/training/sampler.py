"""Batches as a pure function of the seed and the step, computed on the device that holds the triples."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kgtrain.config import Config
from kgtrain.data.graph import HEAD, RELATION, TAIL
from kgtrain.kernels.hashing import permuted, random_bits
from kgtrain.models import Model
from kgtrain.training.examples import Groups, TrainingSet, steps_per_epoch

# Several steps are sampled at once, up to this many ids, so that torch's cost per call is shared among them.
_IDS_PER_BLOCK = 2**16


class Batch(NamedTuple):
    """C chunks of S examples, each chunk with N candidates. Padding repeats real examples, with no weight."""

    entity_ids: Tensor  # (C * S + C * S + C * N,) the anchors, the answers and the candidates
    relation_ids: Tensor  # rows: (C * S,), or (C,) for matrices; then every row, with relation prediction
    projection_ids: Tensor  # (C,) each chunk's first relation row
    head_side: Tensor  # (C, S) the anchor is the triple's tail
    candidate_ids: Tensor  # (C, N) with -1 for a masked one
    log_draws: Tensor  # (C, N)
    present: Tensor  # (C, S) 1, or 0 for padding
    weights: Tensor  # (C, S) each example's share of the loss
    dropout_key: Tensor  # ()

    def ids(self, table: str) -> Tensor:
        return getattr(self, f"{table}_ids")


class Sampler:
    """Each epoch visits every example of `groups` exactly once, in an order of its own."""

    def __init__(self, data: TrainingSet, groups: Groups, config: Config, model: Model, stream: int = 0) -> None:
        """Samplers with different examples take different `stream` numbers."""
        self.data, self.groups, self.model, self.negatives = data, groups, model, config.negatives
        self.device = data.triples.device
        self.batch_size, self.chunk_size = config.train.batch_size, config.negatives.chunk
        self.chunks = self.batch_size // self.chunk_size
        self.steps_per_epoch = steps_per_epoch(groups, config)
        chunks_of_group = groups.chunks(self.chunk_size)
        self._chunk_ends = chunks_of_group.cumsum(0)
        self._chunk_starts = self._chunk_ends - chunks_of_group
        self._group_starts = groups.sizes.cumsum(0) - groups.sizes
        self._pool_total = int(data.pools.starts[-1])
        keys = random_bits(random_bits(config.train.seed, torch.tensor(stream)), torch.arange(4)).tolist()
        self._chunk_key, self._example_key, self._negative_key, self._dropout_key = keys
        predicted = data.relations * (2 if config.model.reciprocal else 1) if config.loss.relation_weight else 0
        self._predicted_relations = self._range(predicted)
        count = self.negatives.count
        drawn = self._pool_total if count == "all" else count + self.negatives.in_batch * self.chunk_size
        self.entities_per_step = 2 * self.batch_size + self.chunks * drawn
        self.relations_per_step = (self.chunks if model.has_matrix_relations else self.batch_size) + predicted

    def batches(self, steps: range) -> Iterator[Batch]:
        size = max(1, 3 * _IDS_PER_BLOCK // self.entities_per_step)
        for start in range(0, len(steps), size):
            block = steps[start : start + size]
            fields = self._sample(torch.arange(block.start, block.stop, block.step, device=self.device))
            yield from map(Batch._make, zip(*(field.contiguous().unbind() for field in fields), strict=True))

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def _sample(self, steps: Tensor) -> Batch:
        """A batch whose every field has a leading axis for the (K,) steps."""
        examples, present, group = self._examples(steps)
        positions, head_side = examples >> 1, (examples & 1).bool()
        triples = self.data.triples.index_select(0, positions.flatten()).view(*examples.shape, 3).long()
        anchors = torch.where(head_side, triples[..., TAIL], triples[..., HEAD])
        answers = torch.where(head_side, triples[..., HEAD], triples[..., TAIL])
        rows = self.model.relation_rows(triples[..., RELATION], head_side)
        candidates, unmasked, log_draws = self._candidates(steps, self.groups.pools[group][..., None], answers)
        looked_up = rows[..., 0] if self.model.has_matrix_relations else rows.flatten(1)
        weights = present / self.batch_size
        return Batch(
            entity_ids=torch.cat([anchors.flatten(1), answers.flatten(1), candidates.flatten(1)], dim=1),
            relation_ids=torch.cat([looked_up, self._predicted_relations.expand(len(steps), -1)], dim=1),
            projection_ids=rows[..., 0],
            head_side=head_side,
            candidate_ids=unmasked,
            log_draws=log_draws,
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
        present = (position < size) & (slot < total)[..., None]
        key = random_bits(random_bits(self._example_key, epoch), group)[..., None]
        examples = self._group_starts[group][..., None] + permuted(position % size, size, key)
        if self.groups.examples is not None:
            examples = self.groups.examples[examples].long()
        return examples, present.float(), group

    def _candidates(self, steps: Tensor, pool: Tensor, answers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For (K, C, 1) pools: the (K, C, N) candidates, the same with -1 where masked, and their log expected draws."""
        pools, count = self.data.pools, self.negatives.count
        start, stop = pools.starts[pool], pools.starts[pool + 1]
        if count == "all":
            positions = self._range(self._pool_total).expand(*pool.shape[:2], -1)
            candidates = self._members(positions)
            unmasked = torch.where((positions >= start) & (positions < stop), candidates, -1)
            return candidates, unmasked, torch.zeros(candidates.shape, device=self.device)

        counters = self._range(self.chunks * count).view(self.chunks, count)
        bits = random_bits(random_bits(self._negative_key, steps)[:, None, None], counters)
        uniform = count - round(count * self.negatives.degree_fraction)
        candidates = self._members(start + bits[..., :uniform] % (stop - start))
        draws = uniform / (stop - start)
        if pools.degree_totals is not None and pools.degrees is not None:
            low, high = pools.degree_totals[start], pools.degree_totals[stop]
            ends = low + bits[..., uniform:] % (high - low)
            by_degree = self._members(torch.searchsorted(pools.degree_totals, ends, right=True) - 1)
            # An answer is an end of a random triple, so in-batch negatives too are drawn by degree.
            candidates = torch.cat([candidates, by_degree, *([answers] if self.negatives.in_batch else [])], dim=-1)
            draws = draws + (candidates.shape[-1] - uniform) * pools.degrees[candidates] / (high - low)
        return candidates, candidates, draws.log().expand(candidates.shape)

    def _members(self, positions: Tensor) -> Tensor:
        members = self.data.pools.members
        return positions if members is None else members[positions]
