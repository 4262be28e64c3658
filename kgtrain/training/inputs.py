"""All that a step needs besides the tables. None of it depends on them, so it is worked out for K steps at once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kgtrain.config.schema import Config
from kgtrain.kernels.lookup import runs_of
from kgtrain.kernels.types import Contrast, Uses
from kgtrain.models import Model
from kgtrain.models.tables import ENTITY
from kgtrain.training.layout import Layout
from kgtrain.training.sampler import Batch


class Inputs(NamedTuple):
    """For B examples. For a block of steps, each tensor has a leading axis of K."""

    head_side: Tensor  # (B,)
    entities: Contrast
    relations: Contrast | None  # with relation prediction
    uses: dict[str, Uses]  # by table
    encoded: dict[str, Uses] | None  # of the vectors that an encoder gives in place of entity and relation rows

    def with_runs(self, rows: dict[str, int]) -> "Inputs":
        """With the uses sorted, as a GPU needs them. `rows` has the size of each table."""
        uses = {name: of._replace(runs=of.runs or runs_of(of.ids, rows[name])) for name, of in self.uses.items()}
        return self._replace(uses=uses)


def block_inputs(block: Batch, uses: dict[str, Uses], layout: Layout, config: Config, model: Model) -> Inputs:
    """For a block of batches, and what `block_uses` gives for it."""
    key, weights = block.dropout_key, block.weights.flatten(1)
    of_entities, of_relations = _penalties(block, layout, config, model)
    relation = model.relation_table.name
    scored = {
        ENTITY: uses[ENTITY]._replace(penalties=of_entities),
        relation: uses[relation]._replace(penalties=of_relations, dropout_key=~key),
    }
    entities, relations = Contrast(block.answers.flatten(1), block.candidate_ids, block.log_draws, weights), None
    if layout.relation_candidates:
        true_rows, rows = block.relations.flatten(1), block.relation_candidate_ids
        relations = Contrast(true_rows, rows, weights.new_zeros(rows.shape), weights * config.loss.relation_weight)
    if model.encoder is None:
        return Inputs(block.head_side.flatten(1), entities, relations, uses | scored, None)
    in_order = {name: torch.ones_like(block.ids(name)).cumsum(1) - 1 for name in scored}
    return Inputs(block.head_side.flatten(1), entities, relations, uses, with_ids(scored, in_order.__getitem__))


def block_uses(block: Batch, lr: Tensor, model: Model) -> dict[str, Uses]:
    """By table, for a block of batches and their (K,) rates. With an encoder the ids are left empty, for `with_ids`."""
    ids = {name: block.ids(ENTITY)[:, :0] if model.encoder else block.ids(name) for name in model.tables}
    return {name: Uses(ids[name], (lr * of.lr_share).float(), block.dropout_key) for name, of in model.tables.items()}


def with_ids(uses: dict[str, Uses], ids_of: Callable[[str], Tensor]) -> dict[str, Uses]:
    return {name: part._replace(ids=ids_of(name)) for name, part in uses.items()}


def _penalties(block: Batch, layout: Layout, config: Config, model: Model) -> tuple[Tensor | None, Tensor | None]:
    """(K, uses) weights for the entities and for the relations. They leave out candidates that have no penalty."""
    penalty = config.penalty
    if penalty.name == "none" or not penalty.weight:
        return None, None
    weights = block.present * (penalty.weight / layout.batch)
    entities = weights.flatten(1).repeat(1, 2)
    if penalty.distinct:
        ends = torch.cat([block.anchors.flatten(1), block.answers.flatten(1)], dim=1)
        entities = entities * _is_first_use(torch.where(entities > 0, ends, -1))
    if penalty.negatives:
        groups = block.candidate_ids.shape[:2]
        candidates = weights[..., 0].view(*groups, -1).sum(-1, keepdim=True) * (block.candidate_ids >= 0)
        entities = torch.cat([entities, candidates.sum(1) if layout.is_dense else candidates.flatten(1)], dim=1)
    if not model.relation_table.is_penalised:
        return entities, None
    return entities, weights.sum(-1) if model.relation_table.is_per_chunk else weights.flatten(1)


def _is_first_use(ids: Tensor) -> Tensor:
    """(K, n) whether each of (K, n) ids is the first of its value in its step."""
    ordered, order = ids.sort(stable=True)
    is_first = ordered != torch.cat([ordered[:, :1] - 1, ordered[:, :-1]], dim=1)
    return torch.empty_like(is_first).scatter_(1, order, is_first)
