"""The one training step: look rows up, build queries, compare them and take the loss, update."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kgtrain.config import Config
from kgtrain.kernels import Kernels
from kgtrain.kernels.types import Contrast, Flow, Loss
from kgtrain.models import Model
from kgtrain.models.encoders import PREFIX
from kgtrain.tables.traced import TracedTable
from kgtrain.training.sampler import Batch
from kgtrain.training.stages import Stages


def _first_uses(batch: Batch) -> Tensor:
    """(2, C, S) whether an anchor or an answer is the first of its entity, with padding left out."""
    ids = torch.where(
        batch.present > 0, batch.entity_ids[: 2 * batch.present.numel()].view(2, *batch.present.shape), -1
    )
    ordered, order = ids.flatten().sort(stable=True)
    is_first = ordered != torch.cat([ordered[:1] - 1, ordered[:-1]])
    return torch.empty_like(is_first).scatter_(0, order, is_first).view_as(ids)


class Step:
    """The same for every model, device and mode. Those differ in the model, the kernels and the tables' stores."""

    def __init__(self, config: Config, model: Model, tables: Mapping[str, TracedTable], kernels: Kernels) -> None:
        self.config, self.model, self.tables, self.kernels = config, model, tables, kernels
        # The encoder has a tape of its own, because its backward pass must wait for the penalty's gradient.
        self.stages, self.encoding = Stages(model, kernels), Stages(model, kernels)
        self._lr_shares = {name: self._lr_share(name) for name in tables}
        loss = config.loss
        self.loss = Loss(loss.name, loss.pairwise, loss.margin, loss.adversarial_temperature)

    def __call__(self, batch: Batch, stored: Batch, lr: float | Tensor) -> Tensor | float:
        """Train on `batch`, and give its loss with the penalty. `stored` is the same batch on the tables' side."""
        rows = {name: table.lookup(stored.ids(name), batch.ids(name)) for name, table in self.tables.items()}
        loss = self.differentiate(batch, self._encoded(batch, rows))
        self.encoding.backward()
        for name, table in self.tables.items():
            table.update(lr * self._lr_shares[name])
        return loss

    def _lr_share(self, table: str) -> float:
        if table.startswith(PREFIX):
            return self.config.encoder.lr / self.config.train.lr
        is_matrix = table == "projection" or (table == "relation" and self.model.has_matrix_relations)
        return self.config.train.matrix_lr_share if is_matrix else 1.0

    def _encoded(self, batch: Batch, rows: dict[str, Flow]) -> dict[str, Flow]:
        """With an encoder, its vectors stand where the rows of the batch's entities and relations would."""
        encoder, around = self.model.encoder, batch.neighbourhood
        if encoder is None or around is None:
            return rows
        names, kept = list(encoder.parameters()), None
        if rate := encoder.config.own_dropout:
            kept = torch.ones(len(around.blocks[-1].own), 1, device=self.kernels.device)
            self.kernels.dropout(kept, rate, batch.dropout_key >> 1, kept)

        def encode(entities: Tensor, relations: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
            weights = dict(zip(names, parameters, strict=True))
            vectors = encoder.entities(weights, around.blocks, entities, kept).index_select(0, around.positions)
            return vectors, encoder.relations(weights, relations, batch.relation_ids)

        inputs = (rows[name] for name in ("entity", "relation", *names))
        entities, relations = self.encoding.autograd_outputs("encoded", encode, *inputs)
        return rows | {"entity": entities, "relation": relations}

    def differentiate(self, batch: Batch, rows: Mapping[str, Flow]) -> Tensor | float:
        """The loss with the penalty. Fills the gradient buffers of the looked-up rows."""
        entities, relations = rows["entity"], rows["relation"]
        if self.config.model.dropout:
            entities = self.stages.dropout("dropped entities", entities, batch.dropout_key)
            relations = self.stages.dropout("dropped relations", relations, ~batch.dropout_key)
        anchors, answers, candidates = self._entity_parts(batch, entities)
        relations, all_relations = self._relation_parts(batch, relations)

        loss: Tensor | float = 0.0
        if self.config.loss.relation_weight:
            loss = self._relation_loss(batch, anchors, answers, all_relations)
        if self.model.projection_width:
            anchors, answers, candidates = self.stages.project(rows["projection"], anchors, answers, candidates)
        loss = loss + self._entity_loss(
            batch, self.stages.query(anchors, relations, batch.head_side), answers, candidates
        )
        self.stages.backward()
        return loss + self._penalty(batch, rows["entity"], rows["relation"])

    @staticmethod
    def _entity_parts(batch: Batch, entities: Flow) -> list[Flow]:
        """Anchors and answers, (C, S, dim), and candidates, (C, N, dim)."""
        size, chunks = batch.present.numel(), len(batch.present)
        parts = entities.split(size, size, batch.candidate_ids.numel())
        return [part.view(chunks, -1, entities.value.shape[1]) for part in parts]

    def _relation_parts(self, batch: Batch, relations: Flow) -> tuple[Flow, Flow]:
        """The examples' own, (C, S or 1, width), and the (n, width) candidates of relation prediction."""
        count = len(batch.present) if self.model.has_matrix_relations else batch.present.numel()
        own, every = relations.split(count, len(relations.value) - count)
        return own.view(len(batch.present), -1, relations.value.shape[1]), every

    def _entity_loss(self, batch: Batch, queries: Flow, answers: Flow, candidates: Flow) -> Tensor | float:
        stages, size = self.stages, batch.present.numel()
        positive = stages.finish("answer scores", stages.compare_answers(queries, answers))
        negative = stages.finish("scores", stages.compare("scores", queries, candidates))
        answer_ids = batch.entity_ids[size : 2 * size].view_as(batch.present)
        contrast = Contrast(answer_ids, batch.candidate_ids, batch.log_draws, batch.weights)
        return self.kernels.loss(self.loss, positive, negative, contrast)

    def _relation_loss(self, batch: Batch, anchors: Flow, answers: Flow, relations: Flow) -> Tensor | float:
        """A softmax over all relation rows, with the whole batch as one chunk."""
        stages, size, count = self.stages, batch.present.numel(), len(relations.value)
        queries = stages.relation_query(
            stages.branch("anchors", anchors), stages.branch("answers", answers), batch.head_side
        )
        raw = stages.compare("relation scores", queries.view(1, size, -1), relations.view(1, count, -1))
        scores = stages.finish("relation scores", raw)
        own_ids = batch.relation_ids[:-count].view(len(batch.present), -1).expand_as(batch.present).reshape(1, size)
        contrast = Contrast(
            own_ids,
            batch.relation_ids[None, -count:],
            torch.zeros(1, count, device=self.kernels.device),
            batch.weights.view(1, size) * self.config.loss.relation_weight,
        )
        return self.kernels.loss(Loss("softmax"), stages.pick(scores, own_ids), scores, contrast)

    def _penalty(self, batch: Batch, entities: Flow, relations: Flow) -> Tensor | float:
        penalty, model = self.config.penalty, self.model
        if penalty.name == "none" or not penalty.weight:
            return 0.0
        weights = batch.present * (penalty.weight / batch.present.numel())
        anchors, answers, candidates = self._entity_parts(batch, entities)
        ends = (weights * _first_uses(batch)).unbind() if penalty.distinct else (weights, weights)
        terms = list(zip((anchors, answers), ends, strict=True))
        if not model.has_phase_relations:
            own, _ = self._relation_parts(batch, relations)
            terms.append((own, weights.sum(1) if model.has_matrix_relations else weights))
        if penalty.negatives:
            terms.append((candidates, weights[:, :1] * (batch.candidate_ids >= 0)))
        power, is_complex = (3.0, model.is_complex) if penalty.name == "n3" else (penalty.p, False)
        return sum(
            self.kernels.penalise(rows.view(shares.numel(), -1), shares.view(-1), power, is_complex)
            for rows, shares in terms
        )
