"""The one training step: look rows up, build queries, compare them and take the loss, update."""

import math
from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor

from kgtrain.config.schema import Config
from kgtrain.kernels import Kernels
from kgtrain.kernels.chunks import ChunkKernels
from kgtrain.kernels.hashing import dropout_scales
from kgtrain.kernels.lookup import Lookup
from kgtrain.kernels.matrices import MatrixKernels
from kgtrain.kernels.types import Loss, MatrixForm, QueryForm, QueryRule, QueryVectors, RowRules, Uses, ValueAndGrad
from kgtrain.models import Model
from kgtrain.models.tables import ENTITY
from kgtrain.tables.store import RowStore
from kgtrain.tables.traced import TracedTable
from kgtrain.training.costs import piece_floats
from kgtrain.training.inputs import Inputs
from kgtrain.training.layout import Layout, Piece
from kgtrain.training.neighbours import Neighbourhood
from kgtrain.training.stages import Stages

Lookups = Mapping[str, Lookup]


def _fused_form(model: Model, layout: Layout, kernels: Kernels) -> QueryForm | MatrixForm | None:
    """None where the model's own torch code runs."""
    if model.fused_query:
        return model.fused_query if kernels.fuses_queries else None
    # These kernels neither predict a matrix, nor project one list of candidates for several chunks.
    is_covered = not layout.relation_candidates and not (layout.is_dense and model.projection_width)
    return model.fused_matrices if is_covered and isinstance(kernels, MatrixKernels) else None


def _fuses_chunks(model: Model, layout: Layout, kernels: Kernels) -> bool:
    """Whether one kernel stands in for all the stages. Its chunks can share no candidates."""
    is_covered = model.fused_query is not None and not layout.is_dense and not layout.relation_candidates
    shape = layout.chunk, layout.candidates, model.dim
    return is_covered and isinstance(kernels, ChunkKernels) and kernels.fuses_chunks(model.comparator, *shape)


class Step:
    """The same for every model, device and mode. Those differ in the model, the kernels and the tables' stores."""

    def __init__(
        self,
        config: Config,
        model: Model,
        layout: Layout,
        stores: Mapping[str, RowStore],
        kernels: Kernels,
        frozen: Mapping[str, Tensor],
    ) -> None:
        self.config, self.model, self.layout, self.kernels = config, model, layout, kernels
        self._relations, self._projections = model.relation_table.name, model.projection_table
        self._shared_tables = [table.name for table in model.shared_tables]
        penalty, loss, bound = config.penalty, config.loss, config.model.score_clamp or math.inf
        self.loss = Loss(loss.name, loss.pairwise, loss.margin, loss.adversarial_temperature, model.offset, bound)
        self.relation_loss = Loss("softmax", offset=model.offset, bound=bound)
        power, is_complex = (3.0, model.is_complex) if penalty.name == "n3" else (penalty.p, False)
        self._scored_rules = RowRules(config.model.dropout, power, is_complex)
        self.tables = {name: self._traced(name, store, frozen.get(name)) for name, store in stores.items()}
        # The backward pass of what all pieces share must wait for the last of them, so it has a tape of its own.
        self.shared, self.stages = Stages(model, kernels), Stages(model, kernels)
        self.form = _fused_form(model, layout, kernels)
        self.fuses_chunks = _fuses_chunks(model, layout, kernels)
        self.pieces = layout.pieces(layout.piece_size(model, piece_floats(config)))

    def _traced(self, name: str, store: RowStore, frozen: Tensor | None) -> TracedTable:
        rules = self._scored_rules if name in (ENTITY, self._relations) and not self.model.encoder else RowRules()
        if self.config.train.repeats == "separate":
            rules = rules._replace(square_width=store.data.accumulators.shape[1])
        return TracedTable(store, self.kernels, rules, frozen if frozen is None else frozen.to(self.kernels.device))

    def __call__(self, inputs: Inputs, stored: Mapping[str, Uses], around: Neighbourhood | None = None) -> None:
        """Train on one batch, and tally its loss with the penalty. `stored` is `inputs.uses` on the tables' side."""
        lookups = {name: table.lookup(inputs.uses[name], stored[name]) for name, table in self.tables.items()}
        scored = lookups | self._encoded(inputs, lookups, around) if around else lookups
        if self.fuses_chunks:
            self._differentiate_chunks(inputs, scored)
        else:
            shared = self._take_shared(scored)
            for piece in self.pieces:
                self._differentiate(inputs, scored, piece, shared)
        self.shared.backward()
        for name, table in self.tables.items():
            table.update(lookups[name], stored[name])

    def _differentiate_chunks(self, inputs: Inputs, lookups: Lookups) -> None:
        model, kernels, penalised = self.model, cast(ChunkKernels, self.kernels), self.config.penalty.negatives
        assert model.fused_query is not None
        rule = QueryRule(model.fused_query, model.comparator, model.config.reciprocal, model.config.phase_scale)
        tables = lookups[ENTITY], lookups[self._relations]
        kernels.differentiate_chunks(rule, self.loss, *tables, inputs.head_side, inputs.entities, penalised)

    def _take_shared(self, lookups: Lookups) -> dict[str, ValueAndGrad]:
        """The rows that every piece uses, by table: candidates of the whole batch, and the model's shared tables."""
        shared = {name: self.shared.take_all(lookups[name]) for name in self._shared_tables}
        if part := self.layout.shared_entities:
            shared[ENTITY] = self._candidates(self.shared, lookups[ENTITY], part, 1)
        if part := self.layout.shared_relations:
            relations, dtype = lookups[self._relations], self.kernels.operand_type(self.model.comparator)
            shared[self._relations] = self.shared.take("candidates", relations, part, 1, penalised=False, dtype=dtype)
        return shared

    def _differentiate(self, inputs: Inputs, lookups: Lookups, piece: Piece, shared: dict[str, ValueAndGrad]) -> None:
        """Give the piece's own uses their gradients, and add to those of the rows that all pieces share."""
        stages, first = self.stages, piece.examples.start
        if first:
            shared = {name: stages.branch(f"shared {name}", rows) for name, rows in shared.items()}
        if self.form is MatrixForm.PROJECTED_SUM:
            queries, entities = self._fused_projection(inputs.head_side, lookups, piece)
        else:
            queries, entities = self._queries_and_candidates(inputs.head_side, lookups, piece, shared)
        stages.contrast(
            "entities", self.loss, queries.for_entities, entities, inputs.entities, first, queries.answer_scores
        )
        relations = shared.get(self._relations)
        if queries.for_relations and relations and inputs.relations:
            stages.contrast("relations", self.relation_loss, queries.for_relations, relations, inputs.relations, first)
        stages.backward()

    def _queries_and_candidates(
        self, head_side: Tensor, lookups: Lookups, piece: Piece, shared: dict[str, ValueAndGrad]
    ) -> tuple[QueryVectors, ValueAndGrad]:
        stages, chunks, projections = self.stages, len(piece.chunks), None
        if self._projections:
            projections = stages.take("rows", lookups[self._projections.name], piece.chunks, chunks).view(chunks, -1)
        candidate_projections = projections and stages.branch("candidate projections", projections)
        queries = self._queries(head_side, lookups, piece, projections, shared)
        entities = shared.get(ENTITY) or self._candidates(stages, lookups[ENTITY], piece.candidates, chunks)
        if candidate_projections:
            entities = stages.project("projected candidates", entities, candidate_projections)
        return queries, entities

    def _fused_projection(self, head_side: Tensor, lookups: Lookups, piece: Piece) -> tuple[QueryVectors, ValueAndGrad]:
        """The projected rows stand where the entities' would, and the rest is a translation."""
        assert self._projections is not None
        stages, chunks, matrices = self.stages, len(piece.chunks), lookups[self._projections.name]
        projected = stages.fused_projection(lookups[ENTITY], matrices, self.layout.batch, piece.chunks)
        relations, part = lookups[self._relations], slice(piece.candidates.start, piece.candidates.stop)
        queries = stages.fused_queries(QueryForm.SUM, projected, relations, head_side, piece.examples, chunks, False)
        candidates = ValueAndGrad(projected.rows.source[part], projected.grads[part])
        return queries, candidates.view(chunks, -1, projected.width)

    def _candidates(self, stages: Stages, entities: Lookup, part: range, chunks: int) -> ValueAndGrad:
        dtype = torch.float32 if self._projections else self.kernels.operand_type(self.model.comparator)
        return stages.take("candidates", entities, part, chunks, penalised=self.config.penalty.negatives, dtype=dtype)

    def _queries(
        self,
        head_side: Tensor,
        lookups: Lookups,
        piece: Piece,
        projections: ValueAndGrad | None,
        shared: dict[str, ValueAndGrad],
    ) -> QueryVectors:
        stages, chunks, predicts = self.stages, len(piece.chunks), self.layout.relation_candidates > 0
        entities, relations = lookups[ENTITY], lookups[self._relations]
        tables = [shared[name] for name in self._shared_tables]
        if isinstance(self.form, QueryForm):
            return stages.fused_queries(self.form, entities, relations, head_side, piece.examples, chunks, predicts)
        if self.form:
            relation_rows = stages.take("rows", relations, piece.relations, chunks)
            matrices = stages.mix(relation_rows, tables[0]) if self.form is MatrixForm.MIXED_PRODUCT else relation_rows
            return stages.matrix_queries(entities, matrices, head_side, piece.examples)
        # The reference for the fused stages, and the way of any model that has no kernel.
        sides = head_side[piece.examples.start : piece.examples.stop].view(chunks, -1)
        anchors = stages.take("anchors", entities, piece.examples, chunks)
        answers = stages.take("answers", entities, piece.answers, chunks)
        relation_rows = stages.take("rows", relations, piece.relations, chunks)
        for_relations = stages.relation_queries(anchors, answers, sides) if predicts else None
        if projections:
            answers = stages.project("projected answers", answers, stages.branch("answer projections", projections))
            anchors = stages.project("projected anchors", anchors, projections)
        queries = stages.queries(anchors, relation_rows, tables, sides)
        return QueryVectors(queries, stages.compare_answers(queries, answers), for_relations)

    def _encoded(self, inputs: Inputs, lookups: Lookups, around: Neighbourhood) -> dict[str, Lookup]:
        """An encoder's vectors stand where the rows of the batch's entities and relations would."""
        encoder, stages, kept = self.model.encoder, self.shared, None
        assert encoder is not None
        assert inputs.encoded is not None
        if rate := encoder.config.own_dropout:
            key = inputs.encoded[ENTITY].dropout_key >> 1
            kept = dropout_scales(key, rate, range(len(around.blocks[-1].positions)))[:, None]
        names = list(encoder.tables())

        def encode(entities: Tensor, relations: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
            weights = dict(zip(names, parameters, strict=True))
            vectors = encoder.entities(weights, around.blocks, entities, kept).index_select(0, around.positions)
            return vectors, encoder.relations(weights, relations, inputs.uses[self._relations].ids)

        rows = [stages.take_all(lookups[name]) for name in (ENTITY, self._relations, *names)]
        outputs = zip(inputs.encoded.items(), stages.autograd_outputs("encoded", encode, *rows), strict=True)
        return {name: stages.look_up(name, vectors, uses, self._scored_rules) for (name, uses), vectors in outputs}
