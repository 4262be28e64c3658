"""The best few candidates of many queries on a CPU, for little more than the cost of their products.

Each core takes a batch of queries past the candidates, in blocks that stay in its cache, and keeps a few more leaders
than are wanted. Where rounding could hide a hit even beyond those, the query is left to the general search.
"""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from threading import local
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from kgtrain.devices.processor import threads
from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.cpu.leaders import Allowed, Leaders, scratch_for_products, update_by_products, update_by_scores
from kgtrain.kernels.cpu.llvm import targets
from kgtrain.kernels.types import Comparator
from kgtrain.ranking.scorer import NonFiniteScoreError, QueryBatch, Scorer
from kgtrain.tables.store import row_blocks

_SPARE_PLACES = 4
# Fewer queries are bound by reading the table. Longer lists make it slow to put a new leader in its place.
_LEAST_QUERIES, _MOST_TOP = 64, 256
_LEAST_SCORES = 2**23  # Fewer are not worth loading the kernel for.
# Not a power of two, at which the rows of a block would crowd into a few sets of the cache.
_BLOCK_SCORES = 1024 * 960


class Swept(NamedTuple):
    """Of some queries against some of the candidates. Each query's cells come in the order of its list."""

    queries: ndarray  # (k,) positions
    columns: ndarray  # (k,)
    scores: ndarray  # (k,) exact
    crowded: ndarray  # the positions of the queries whose hits may be missing


def can_sweep(scorer: Scorer, queries: int, candidates: int, top: int) -> bool:
    """A clamp makes the best scores tie, which would leave most queries crowded."""
    suits = queries >= _LEAST_QUERIES and top <= _MOST_TOP and queries * candidates >= _LEAST_SCORES
    return suits and scorer.kernels.name == "numba" and not scorer.model.config.score_clamp


def rounding_margins(scorer: Scorer, batch: QueryBatch, outputs: Tensor, rows: Tensor) -> Tensor:
    """(n,) how far below each last hit's output, for its (n, dim) row, a better candidate's may lie."""
    fixed, slopes = scorer.rounding(batch, outputs.double())
    return 4 * (fixed + slopes * rows.norm(dim=1))


@dataclass
class Sweep:
    scorer: Scorer
    candidates: ndarray | None  # ascending; None for all entities
    top: int
    allowed: Callable[[ndarray], Allowed]  # for the queries at these positions
    advance: Callable[[float], object]  # is given the number of queries that have been scored

    def run(self, batches: list[QueryBatch]) -> list[Swept]:
        scorer, cores, own = self.scorer, min(len(batches), torch.get_num_threads()), local()
        count = scorer.entities if self.candidates is None else len(self.candidates)

        def of_batch(rows: Tensor, first_column: int, batch: QueryBatch) -> Swept:
            if not hasattr(own, "scorer"):
                own.scorer = _with_own_buffers(scorer)
            return self._of_batch(own.scorer, batch, rows, first_column)

        found = []
        with ThreadPoolExecutor(cores, "searching") as pool:
            for piece in row_blocks(count, scorer.model.dim, 4 * scorer.sizes.floats):
                rows = scorer.candidate_rows(piece if self.candidates is None else self.candidates[piece])
                with threads(torch.get_num_threads() // cores):
                    swept = (pool.map if cores > 1 else map)(partial(of_batch, rows, piece.start), batches)
                    for batch, each in zip(batches, swept, strict=True):
                        found.append(each)
                        self.advance(len(batch.queries) * len(rows) / count)
        return found

    def _of_batch(self, scorer: Scorer, batch: QueryBatch, rows: Tensor, first_column: int) -> Swept:
        leaders = Leaders.none(len(batch.queries), self.top + _SPARE_PLACES)
        if not _update(scorer, batch.in_fp32(), rows, first_column, self.allowed(batch.queries), leaders):
            raise NonFiniteScoreError
        outputs, places = (
            torch.from_numpy(leaders.scores),
            torch.from_numpy(leaders.columns - first_column).long().clamp(0),
        )
        last = outputs[:, self.top - 1]
        floors = last - rounding_margins(scorer, batch, last.nan_to_num(neginf=0), rows[places[:, self.top - 1]])
        is_close = (outputs >= floors[:, None].float()) & (outputs > -torch.inf)
        is_crowded = is_close[:, -1].clone()
        is_close[is_crowded] = False
        exact = np.full(is_close.shape, -np.inf, np.float32)
        exact[is_close.numpy()] = scorer.finished(scorer.exact(batch, is_close.nonzero()[:, 0], rows, places[is_close]))
        order = np.lexsort((leaders.columns, -exact))[:, : self.top]
        exact, columns = (np.take_along_axis(each, order, 1) for each in (exact, leaders.columns))
        is_hit = exact > -np.inf
        return Swept(
            batch.queries.repeat(is_hit.sum(1)),
            columns[is_hit].astype(np.int64),
            exact[is_hit],
            batch.queries[is_crowded.numpy()],
        )


def _update(
    scorer: Scorer, batch: QueryBatch, rows: Tensor, first_column: int, allowed: Allowed, leaders: Leaders
) -> bool:
    """With all of (m, dim) rows. False if a score is not finite."""
    buffers, (count, width) = scorer.kernels.buffers, batch.vectors.shape
    is_product = scorer.reads_in_place and scorer.model.comparator is Comparator.DOT
    if is_product and targets("avx2") and targets("fma") and torch.get_num_threads() == 1:
        scratch = buffers.array("tile and panel", *scratch_for_products(width))
        return update_by_products(batch.vectors.numpy(), rows.numpy(), scratch, first_column, allowed, leaders)
    for part in row_blocks(len(rows), max(count, scorer.model.dim), _BLOCK_SCORES):
        scorer.compare_block(batch, rows[part], scores := buffers.get("scores", 1, count, part.stop - part.start))
        if not update_by_scores(scores.numpy()[0], first_column + part.start, allowed, leaders):
            return False
    return True


def _with_own_buffers(scorer: Scorer) -> Scorer:
    own = copy.copy(scorer)
    own.kernels, own.members = copy.copy(scorer.kernels), list(map(_with_own_buffers, scorer.members))
    own.kernels.buffers = Buffers(scorer.device)
    return own
