"""The scoring routine under every command that uses a model. It works in fp32 and in bounded memory."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.data.known import Queries
from kgtrain.errors import RunError
from kgtrain.kernels import Kernels
from kgtrain.kernels.buffers import Buffers
from kgtrain.models import Model
from kgtrain.tables.store import row_blocks


class NonFiniteScoreError(RunError):
    def __init__(self) -> None:
        super().__init__(
            "the model gives a score that is not finite, so nothing can be ranked. "
            "It diverged or its files are damaged: train again, with a lower train.lr or a higher penalty.weight."
        )


class BlockSizes(NamedTuple):
    queries: int  # in one product
    candidates: int  # in one product
    floats: int  # in a block of candidates, and in the queries that are held while the table streams past


_CPU_SIZES = BlockSizes(queries=384, candidates=16384, floats=2**24)
_GPU_SIZES = BlockSizes(queries=1024, candidates=65536, floats=2**26)


class ScoreBlock(NamedTuple):
    """Some queries against some consecutive candidates. The tensor is reused for the next block."""

    queries: np.ndarray  # (n,) positions among all queries
    candidates: slice  # positions among all candidates
    scores: Tensor  # (n, lead + m): the answers of these n queries, if there are any, and then the m candidates
    lead: int


class _Batch(NamedTuple):
    queries: np.ndarray
    vectors: Tensor  # (1, n, width)
    answers: Tensor | None  # (n, dim)
    relation_row: int  # of the first query, and so of all where the model needs that


class Scorer:
    """A model with its tables, which may be on the host or in a mapped file while the kernels run on a GPU."""

    def __init__(
        self, model: Model, tables: Mapping[str, Tensor], kernels: Kernels, sizes: BlockSizes | None = None
    ) -> None:
        self.model = model
        self.tables = tables
        self.kernels = kernels
        self.device = kernels.device
        self.sizes = sizes or (_CPU_SIZES if self.device.type == "cpu" else _GPU_SIZES)

    def rows(self, table: str, ids: np.ndarray | slice) -> Tensor:
        """(n, width) on the kernels' device."""
        weights = self.tables[table]
        chosen = weights[ids] if isinstance(ids, slice) else weights.index_select(0, self.tensor(ids, weights.device))
        return chosen.to(self.device)

    def candidate_rows(self, ids: np.ndarray | slice) -> Tensor:
        return self.rows("entity", ids)

    def tensor(self, array: np.ndarray, device: torch.device | None = None) -> Tensor:
        return torch.tensor(array).to(device or self.device)

    def blocks(
        self, queries: Queries, candidates: np.ndarray | None = None, answers: np.ndarray | None = None
    ) -> Iterator[ScoreBlock]:
        """Score each query against shared candidates, which are all entities unless listed.

        An answer is scored in the same product as each block of its candidates, because two routines round differently.
        """
        buffers, dim = Buffers(self.device), self.model.dim
        count = len(self.tables["entity"]) if candidates is None else len(candidates)
        room = 0 if answers is None else self.sizes.queries
        for held in row_blocks(len(queries.anchors), dim, self.sizes.floats):
            batches = list(self._batches(queries, np.arange(held.start, held.stop), answers, self.sizes.queries))
            for piece in row_blocks(count, dim, min(self.sizes.floats, self.sizes.candidates * dim)):
                rows = buffers.get("candidates", room + piece.stop - piece.start, dim)
                rows[room:] = self.candidate_rows(piece if candidates is None else candidates[piece])
                for batch in batches:
                    lead = 0 if batch.answers is None else len(batch.answers)
                    if batch.answers is not None:
                        rows[room - lead : room] = batch.answers
                    compared = self._projected(rows[None, room - lead :], batch.relation_row)
                    scores = buffers.get("scores", 1, len(batch.queries), compared.shape[1])
                    self._compare(batch.vectors, compared, scores)
                    yield ScoreBlock(batch.queries, piece, scores[0], lead)

    def own_candidates(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        """(n, k) scores of each query against its own row of (n, k) candidates."""
        count, each = candidates.shape
        result = np.empty((count, each), np.float32)
        size = max(1, self.sizes.floats // (4 * each * self.model.dim))
        for batch in self._batches(queries, np.arange(count), None, size):
            compared = self._projected(self.rows("entity", candidates[batch.queries].ravel())[None], batch.relation_row)
            scores = compared.new_empty(len(batch.queries), 1, each)
            self._compare(batch.vectors.view(len(scores), 1, -1), compared.view(len(scores), each, -1), scores)
            result[batch.queries] = scores[:, 0].cpu().numpy()
        if not np.isfinite(result).all():
            raise NonFiniteScoreError
        return result

    def _compare(self, queries: Tensor, candidates: Tensor, out: Tensor) -> None:
        self.kernels.compare(self.model.comparator, queries, candidates, out)
        if self.model.config.score_clamp:
            out.nan_to_num_(torch.nan, torch.nan, torch.nan)  # The clamp would hide an infinity.
        self.model.finish(out)

    def _projected(self, entities: Tensor, relation_row: int) -> Tensor:
        if not (projections := self.model.projection_table):
            return entities
        return self.model.project(entities, self.rows(projections.name, slice(relation_row, relation_row + 1)))

    def _batches(self, queries: Queries, which: np.ndarray, answers: np.ndarray | None, size: int) -> Iterator[_Batch]:
        model, table = self.model, self.model.relation_table
        shared = [self.rows(each.name, np.arange(each.fixed_rows)) for each in model.shared_tables]
        rows = model.relation_rows(torch.tensor(queries.relations[which]), torch.tensor(queries.head_side[which]))
        relation_rows, edges = rows.numpy(), [0, len(which)]
        if model.one_relation_per_chunk:
            order = np.argsort(relation_rows, kind="stable")
            which, relation_rows = which[order], relation_rows[order]
            edges[1:1] = np.flatnonzero(np.diff(relation_rows)) + 1
        for first, last in pairwise(edges):
            for start in range(first, last, size):
                part = slice(start, min(start + size, last))
                chosen, relation_row = which[part], int(relation_rows[start])
                relations = self.rows(table.name, relation_rows[part][: 1 if table.is_per_chunk else None])
                anchors = self._projected(self.rows("entity", queries.anchors[chosen])[None], relation_row)
                head_side = self.tensor(queries.head_side[chosen])[None]
                vectors = model.query(anchors, model.relation_operand(relations[None], *shared), head_side).contiguous()
                answer_rows = None if answers is None else self.rows("entity", answers[chosen])
                yield _Batch(chosen, vectors, answer_rows, relation_row)
