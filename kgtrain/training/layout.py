"""Where a batch's examples and candidates stand among the rows that it looks up, and how a step cuts it into pieces."""

from typing import NamedTuple

from kgtrain.config.schema import Config
from kgtrain.models import Model

# A GPU's matrix units work in tiles of this many candidates.
_CANDIDATE_TILE = 64
# Each piece of a batch reads all the shared candidates again, which few examples would not repay.
_FEWEST_EXAMPLES = 128


class Piece(NamedTuple):
    """Consecutive examples, which are whole chunks or part of one. Each range has positions among a table's uses."""

    examples: range  # and so their anchors
    answers: range
    candidates: range  # empty where the whole batch shares them
    relations: range
    chunks: range


class Layout(NamedTuple):
    """Entities are used as anchors, then as answers, then as candidates. Relations by examples, then as candidates."""

    batch: int
    chunk: int
    candidates: int  # of each chunk
    is_dense: bool  # All entities are candidates, so one list of them serves every chunk.
    relation_uses: int  # one for each example, or for each chunk if they are matrices
    relation_candidates: int  # 0 without relation prediction

    @classmethod
    def of(cls, config: Config, model: Model, entities: int, relation_rows: int) -> "Layout":
        """For as many entities and relation rows as can be candidates."""
        negatives, batch = config.negatives, config.train.batch_size
        tile = 1 if config.parallel.devices == "cpu" else _CANDIDATE_TILE
        predicted = relation_rows + -relation_rows % tile if config.loss.relation_weight else 0
        count = entities + -entities % tile if negatives.count == "all" else negatives.count + negatives.from_chunk
        relation_uses = max(1, batch // negatives.chunk) if model.relation_table.is_per_chunk else batch
        return cls(batch, negatives.chunk, count, negatives.count == "all", relation_uses, predicted)

    @property
    def chunks(self) -> int:
        return self.batch // self.chunk

    @property
    def entity_uses(self) -> int:
        return 2 * self.batch + self.candidates * (1 if self.is_dense else self.chunks)

    @property
    def shared_entities(self) -> range:
        return range(2 * self.batch, self.entity_uses if self.is_dense else 0)

    @property
    def shared_relations(self) -> range:
        return range(self.relation_uses, self.relation_uses + self.relation_candidates)

    def floats_per_example(self, model: Model) -> int:
        """The values that a piece holds: scores, and candidates unless they are shared."""
        has_own = not self.is_dense or model.projection_width > 0
        return self.candidates + has_own * self.candidates * model.dim // self.chunk + self.relation_candidates

    def piece_size(self, model: Model, floats: int) -> int:
        """The most examples in a piece that should hold about this many values."""
        size = floats // self.floats_per_example(model)
        if self.is_dense and not model.projection_width:
            size = max(size, _FEWEST_EXAMPLES)
        if size < self.chunk and self.is_dense and not model.one_relation_per_chunk:
            return size
        return min(self.batch, max(1, size // self.chunk) * self.chunk)

    def pieces(self, size: int) -> list[Piece]:
        starts = sorted({*range(0, self.batch, size), *(range(0, self.batch, self.chunk) if size < self.chunk else ())})
        return [self._piece(start, stop) for start, stop in zip(starts, [*starts[1:], self.batch], strict=True)]

    def _piece(self, start: int, stop: int) -> Piece:
        examples, chunks = range(start, stop), range(start // self.chunk, (stop - 1) // self.chunk + 1)
        first, each = 2 * self.batch, 0 if self.is_dense else self.candidates
        return Piece(
            examples,
            range(self.batch + start, self.batch + stop),
            range(first + chunks.start * each, first + chunks.stop * each),
            examples if self.relation_uses == self.batch else chunks,
            chunks,
        )
