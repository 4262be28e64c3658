"""The scoring routine under every command that uses a model. It works in bounded memory.

Blocks of scores come from fp32 kernels, which round differently from one column to the next. So whatever decides a rank
or is shown to a user is scored again, pair by pair in float64.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice, pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from kgtrain.errors import RunError
from kgtrain.kernels import Kernels, formulas
from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.types import Comparator
from kgtrain.kg.known import Queries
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
    # Counting waits for the device once for so many batches of queries, against so many blocks of candidates.
    joined_batches: int = 1
    blocks_in_piece: int = 1


_CPU_SIZES = BlockSizes(queries=1024, candidates=16384, floats=2**24)
_GPU_SIZES = BlockSizes(queries=1024, candidates=65536, floats=2**26, joined_batches=32, blocks_in_piece=8)
_PAIR_FLOATS = 2**18
# How much more precise float64 is than float32.
FLOAT64_GAIN = 2.0**-29


class QueryBatch(NamedTuple):
    queries: np.ndarray  # (n,) positions among all queries
    vectors: Tensor  # (n, width) float64
    relation_row: int  # of the first query, and so of all where the model needs that
    answers: Tensor | None  # (n, dim) their answers' rows
    members: tuple["QueryBatch", ...] = ()  # of an ensemble, which has no vectors of its own

    def of_queries(self, which: Tensor | slice) -> "QueryBatch":
        """With only some of the vectors."""
        return self._replace(
            vectors=self.vectors[which], members=tuple(each.of_queries(which) for each in self.members)
        )

    def in_fp32(self) -> "QueryBatch":
        return self._replace(vectors=self.vectors.float(), members=tuple(each.in_fp32() for each in self.members))

    @classmethod
    def joined(cls, batches: Sequence["QueryBatch"]) -> "QueryBatch":
        """Of batches whose relation rows do not matter."""
        queries, vectors, relation_rows, answers, members = zip(*batches, strict=True)
        rows = None if answers[0] is None else torch.cat(answers)
        of_members = tuple(map(cls.joined, zip(*members, strict=True)))
        return cls(np.concatenate(queries), torch.cat(vectors), relation_rows[0], rows, of_members)


class ScoreBlock(NamedTuple):
    """Some queries against some consecutive candidates. The tensors are reused for the next block."""

    batch: QueryBatch
    candidates: slice  # positions among all candidates
    rows: Tensor  # (m, dim) of those candidates
    scores: Tensor  # (n, m) the comparator's outputs, which `Model.finish` would turn into scores


class Scorer:
    """A model with its tables, which may be on the host or in a mapped file while the kernels run on a GPU."""

    members: Sequence["Scorer"] = ()  # of an ensemble
    appended: Tensor | None = None  # (m, dim) the rows of entities whose ids follow those of the table

    def __init__(
        self, model: Model, tables: Mapping[str, Tensor], kernels: Kernels, sizes: BlockSizes | None = None
    ) -> None:
        self.model = model
        self.tables = tables
        self.kernels = kernels
        self.device = kernels.device
        self.sizes = sizes or (_CPU_SIZES if self.device.type == "cpu" else _GPU_SIZES)

    @property
    def entities(self) -> int:
        return len(self.tables["entity"]) + (0 if self.appended is None else len(self.appended))

    def extended(self, rows: Tensor) -> Self:
        """With (m, dim) rows for further entities. The table is shared, and not copied."""
        extended = copy.copy(self)
        extended.appended = rows if self.appended is None else torch.cat([self.appended, rows])
        return extended

    def rows(self, table: str, ids: np.ndarray | slice) -> Tensor:
        """(n, width) on the kernels' device."""
        weights = self.tables[table]
        if table != "entity" or self.appended is None or (isinstance(ids, slice) and ids.stop <= len(weights)):
            return self._taken(weights, ids)
        ids = np.arange(ids.start, ids.stop) if isinstance(ids, slice) else ids
        rows, beyond = self._taken(weights, ids.clip(max=len(weights) - 1)), np.flatnonzero(ids >= len(weights))
        return rows.index_copy_(0, self.tensor(beyond), self._taken(self.appended, ids[beyond] - len(weights)))

    def _taken(self, weights: Tensor, ids: np.ndarray | slice) -> Tensor:
        chosen = weights[ids] if isinstance(ids, slice) else weights.index_select(0, self.tensor(ids, weights.device))
        return chosen.to(self.device)

    def candidate_rows(self, ids: np.ndarray | slice) -> Tensor:
        if isinstance(ids, np.ndarray) and len(ids) and ids[-1] - ids[0] == len(ids) - 1 and (np.diff(ids) == 1).all():
            ids = slice(int(ids[0]), int(ids[-1]) + 1)  # These need no copy.
        return self.rows("entity", ids)

    def tensor(self, array: np.ndarray, device: torch.device | None = None) -> Tensor:
        return torch.tensor(array).to(device or self.device)

    def held_queries(self, count: int) -> Iterator[np.ndarray]:
        """The positions of as many queries at a time as may be held while the table streams past."""
        return (np.arange(part.start, part.stop) for part in row_blocks(count, 2 * self.model.dim, self.sizes.floats))

    def blocks(self, queries: Queries, candidates: np.ndarray | None = None) -> Iterator[ScoreBlock]:
        """Score each query against shared candidates, which are all entities unless listed."""
        buffers = Buffers(self.device)
        # A block that spanned the table's end would have to be copied.
        ends = [len(self.tables["entity"]), self.entities] if candidates is None else [len(candidates)]
        for held in self.held_queries(len(queries.anchors)):
            batches = list(self.batches(queries, held, None))
            size = self._candidates_at_once(batches, are_listed=candidates is not None)
            starts = [start for first, stop in pairwise([0, *ends]) for start in range(first, stop, size)]
            for piece in map(slice, starts, [*starts[1:], ends[-1]]):
                rows = self.candidate_rows(piece if candidates is None else candidates[piece])
                for batch in batches:
                    scores = buffers.get("scores", 1, len(batch.queries), len(rows))
                    self.compare_block(batch, rows, scores)
                    yield ScoreBlock(batch, piece, rows, scores[0])

    def compare_block(self, batch: QueryBatch, rows: Tensor, out: Tensor) -> None:
        """Fill the (1, n, m) outputs for (m, dim) candidates."""
        self._compare(batch.vectors.float()[None], self.projected(rows.contiguous()[None], batch.relation_row), out)

    def _candidates_at_once(self, batches: list[QueryBatch], *, are_listed: bool) -> int:
        sizes, queries = self.sizes, max(len(batch.queries) for batch in batches)
        held = max(1, sizes.floats // self.model.dim)
        # A search has a fixed cost for each block. So few queries meet many candidates, if those need no copy.
        is_in_place = self.reads_in_place and not are_listed
        return sizes.candidates * sizes.queries // queries if is_in_place else min(held, sizes.candidates)

    def columns_to_count(self, queries: int) -> int:
        """The candidates in a block. Counting is fastest on few of them, whose scores stay in the cache."""
        sizes = self.sizes
        cached = sizes.floats // (4 * min(queries, sizes.queries))
        return max(1, min(sizes.floats // self.model.dim, sizes.candidates, cached))

    @property
    def reads_in_place(self) -> bool:
        """Whether a block of candidates is compared where it lies in the table."""
        is_ready = self.tables["entity"].device == self.device and self.tables["entity"].is_contiguous()
        return is_ready and not self.model.projection_table and self.model.comparator is not Comparator.MODULUS

    def exact(self, batch: QueryBatch, which: Tensor, rows: Tensor, chosen: Tensor | None = None) -> Tensor:
        """(k,) float64 outputs for the batch's (k,) queries `which`. Each meets its own row, or its `chosen` one."""
        outputs = batch.vectors.new_empty(len(which))
        for part in row_blocks(len(which), rows.shape[1], _PAIR_FLOATS * (1 if self.device.type == "cpu" else 64)):
            candidates = rows[part] if chosen is None else rows.index_select(0, chosen[part])
            compared = self.projected(candidates.double()[None], batch.relation_row)[0]
            outputs[part] = self._compare_pairs(batch.vectors.index_select(0, which[part]), compared)
        return outputs

    def finished(self, outputs: Tensor) -> np.ndarray:
        """Exact outputs as the scores that users see."""
        if not outputs.float().isfinite().all():  # Before a clamp can hide an infinity.
            raise NonFiniteScoreError
        self.model.finish(outputs)
        return outputs.float().cpu().numpy()

    def score_pairs(self, queries: Queries, answers: np.ndarray) -> np.ndarray:
        """(n,) the score of each query's answer."""
        result = np.empty(len(answers), np.float32)
        for batch in self.batches(queries, np.arange(len(answers)), answers):
            result[batch.queries] = self.finished(self.exact_answers(batch))
        return result

    def score_cells(self, queries: Queries, which: np.ndarray, entities: np.ndarray) -> np.ndarray:
        """(k,) the score of each entity for its query in `which`. A query's vector is built once."""
        result, place = np.empty(len(which), np.float32), np.empty(len(queries.anchors), np.int64)
        if not len(which):
            return result
        for batch in self.batches(queries, np.unique(which), None):
            place[:], place[batch.queries] = -1, np.arange(len(batch.queries))
            in_batch = np.flatnonzero(place[which] >= 0)
            for cells in (in_batch[part] for part in row_blocks(len(in_batch), self.model.dim)):
                outputs = self.exact(batch, self.tensor(place[which[cells]]), self.rows("entity", entities[cells]))
                result[cells] = self.finished(outputs)
        return result

    def exact_answers(self, batch: QueryBatch) -> Tensor:
        assert batch.answers is not None
        return self.exact(batch, torch.arange(len(batch.queries), device=self.device), batch.answers)

    def rounding(self, batch: QueryBatch, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """How far a block's value can be from the exact one, where that is near its query's among the (n,) outputs.

        Gives an (n,) part that is fixed, and an (n,) part to multiply by the norm of the candidate's row.
        """
        queries, comparator, distances = batch.vectors, self.model.comparator, outputs.abs()
        error, norms = (16 + queries.shape[1] / 4) * torch.finfo(torch.float32).eps, queries.norm(dim=1)
        stretch = self.stretch(batch)
        if comparator is Comparator.DOT:
            return torch.zeros_like(norms), error * norms * (1 if stretch is None else stretch)
        slopes = torch.zeros_like(norms) + (0 if stretch is None else error * stretch * queries.shape[1] ** 0.5)
        if comparator is Comparator.L2:  # Its square comes from products of rows, which can be far longer than it.
            in_square = 2 * error * (2 * norms + distances).square()
            return in_square / torch.maximum(distances, in_square.sqrt()).clamp(min=1e-300) + 1e-14, slopes
        return error * (distances + queries.abs().sum(1) / 8) + 1e-12, slopes

    def stretch(self, batch: QueryBatch) -> Tensor | None:
        """The most by which the batch's projection lengthens a row, if the model projects."""
        return self._projection(batch.relation_row).norm() if self.model.projection_table else None

    def _compare(self, queries: Tensor, candidates: Tensor, out: Tensor) -> None:
        self.kernels.compare(self.model.comparator, queries, candidates, out)

    def _compare_pairs(self, queries: Tensor, candidates: Tensor) -> Tensor:
        return formulas.compare(self.model.comparator, queries, candidates)

    def _projection(self, relation_row: int) -> Tensor:
        assert self.model.projection_table is not None
        return self.rows(self.model.projection_table.name, slice(relation_row, relation_row + 1))

    def projected(self, entities: Tensor, relation_row: int) -> Tensor:
        """(1, n, dim) rows in the space in which that relation compares them."""
        if not self.model.projection_table:
            return entities
        return self.model.project(entities, self._projection(relation_row).to(entities.dtype))

    def batches(self, queries: Queries, which: np.ndarray, answers: np.ndarray | None) -> Iterator[QueryBatch]:
        """The queries at the positions `which`, as vectors."""
        edges = [0, len(which)]
        if self.model.one_relation_per_chunk:
            order = np.argsort(relation_rows := self.relation_rows(queries.take(which)), kind="stable")
            which, edges[1:1] = which[order], np.flatnonzero(np.diff(relation_rows[order])) + 1
        for first, last in pairwise(edges):
            for start in range(first, last, self.sizes.queries):
                chosen = which[start : min(start + self.sizes.queries, last)]
                batch = self.batch(queries, chosen)
                yield batch if answers is None else batch._replace(answers=self.rows("entity", answers[chosen]))

    def joined(self, batches: Iterable[QueryBatch]) -> Iterator[QueryBatch]:
        """The same queries in fewer batches, where the model and the device allow it."""
        size, batches = 1 if self.projects else self.sizes.joined_batches, iter(batches)
        while some := list(islice(batches, size)):
            yield QueryBatch.joined(some) if len(some) > 1 else some[0]

    @property
    def projects(self) -> bool:
        """Whether a candidate's vector depends on the query's relation."""
        return bool(self.model.projection_table)

    def batch(self, queries: Queries, chosen: np.ndarray) -> QueryBatch:
        """A few queries, which have one relation row if the model needs that."""
        relation_rows = self.relation_rows(queries.take(chosen))
        anchors = self.projected(self.rows("entity", queries.anchors[chosen]).double()[None], int(relation_rows[0]))
        vectors = self.model.query(anchors, self.operands(relation_rows), self.tensor(queries.head_side[chosen])[None])
        return QueryBatch(chosen, vectors[0].contiguous(), int(relation_rows[0]), None)

    def operands(self, relation_rows: np.ndarray) -> Tensor:
        """In float64, as `Model.query` takes them for one chunk."""
        table = self.model.relation_table
        relations = self.rows(table.name, relation_rows[: 1 if table.is_per_chunk else None]).double()
        return self.model.relation_operand(relations[None], *self._shared_rows)

    @cached_property
    def _shared_rows(self) -> list[Tensor]:
        return [self.rows(each.name, np.arange(each.fixed_rows)).double() for each in self.model.shared_tables]

    def relation_rows(self, queries: Queries) -> np.ndarray:
        return self.model.relation_rows(torch.tensor(queries.relations), torch.tensor(queries.head_side)).numpy()
