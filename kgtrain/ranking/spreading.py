"""Ranking on several cards at once. Each has a thread that counts a part of the task, and the counts add up."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.console import log
from kgtrain.devices.choosing import CPU, is_unavailable, using
from kgtrain.devices.cuda_runtime import full_precision
from kgtrain.kernels import Kernels
from kgtrain.kernels.types import Comparator
from kgtrain.models import Model
from kgtrain.models.tables import ENTITY
from kgtrain.ranking.counting import Advance
from kgtrain.ranking.ensemble import scorer_for
from kgtrain.ranking.task import CandidateSet, ListedTask, Poll, RankingTask, Task

KernelsFor = Callable[[torch.device], Kernels]
# A card is used only if its share would take longer than opening it and loading its kernels. The rates are rough.
_LEAST_SECONDS = 1.0
_PRODUCTS_PER_SECOND, _DISTANCES_PER_SECOND, _UPLOADED_FLOATS_PER_SECOND = 2e13, 5e12, 2e9
# Building a query costs about as much as loading this many candidates.
_ROWS_PER_QUERY = 4
_LARGE_TABLE_FLOATS = 2**26
_POLL_SECONDS = 0.05


class SpareDevices(NamedTuple):
    """Further cards, which share the work of a large evaluation."""

    devices: Sequence[torch.device]
    kernels_for: KernelsFor


def count_on_devices(
    task: Task,
    model: Model,
    tables: Mapping[str, Tensor],
    devices: Sequence[torch.device],
    kernels_for: KernelsFor,
    poll: Poll = lambda: None,
) -> np.ndarray:
    """The task's `count_ahead`, on as many of the first distinct `devices` as the work pays for.

    The tables are on the host or on any card. A card is opened, and its kernels are asked for, only if it gets a part.
    The first card that works takes over from any that is full or taken. `poll` is called in the caller's thread alone.
    """
    devices = list(dict.fromkeys(devices))[: _cards_worth_opening(task, model, tables[ENTITY].device == CPU)]
    if len(devices) == 1 or isinstance(task, ListedTask):
        with using(devices[0]):
            return task.count_ahead(scorer_for(model, tables, kernels_for(devices[0])), poll)

    def count(part: RankingTask, device: torch.device, advance: Advance) -> np.ndarray:
        with using(device):
            torch.zeros(1, device=device)  # A card that refuses must not pass for a failure of its kernels.
            return part.counts(scorer_for(model, tables, kernels_for(device)), advance)

    def attempt(part: RankingTask, device: torch.device, advance: Advance) -> np.ndarray | None:
        try:
            return count(part, device, advance)
        except RuntimeError as error:
            if not is_unavailable(error):
                raise
            log.warning("GPU %d cannot help to rank: %s", device.index, str(error).partition("\n")[0])
            return None

    parts = [part_of(task, number, len(devices), model.dim) for number in range(len(devices))]
    # `using` sets a switch of the whole process, and restores what it found. No thread may find it unset.
    with full_precision(), task.progress() as advance:
        results = _side_by_side([partial(attempt, *pair) for pair in zip(parts, devices, strict=True)], advance, poll)
        working = next(
            (device for device, counts in zip(devices, results, strict=True) if counts is not None), devices[0]
        )
        left = [partial(count, part, working) for part, counts in zip(parts, results, strict=True) if counts is None]
        results += [_side_by_side([job], advance, poll)[0] for job in left]
    return np.sum([counts for counts in results if counts is not None], axis=0)


def _cards_worth_opening(task: Task, model: Model, is_on_host: bool) -> int:
    if isinstance(task, ListedTask):
        return 1
    is_product = model.comparator in (Comparator.DOT, Comparator.L2)
    seconds = task.scores * model.dim / (_PRODUCTS_PER_SECOND if is_product else _DISTANCES_PER_SECOND)
    if is_on_host:
        seconds += sum(map(task.size_of, task.candidate_sets)) * model.dim / _UPLOADED_FLOATS_PER_SECOND
    return max(1, int(seconds / _LEAST_SECONDS))


def part_of(task: RankingTask, part: int, parts: int, dim: int) -> RankingTask:
    """Of each candidate set, some of the candidates if they are many, and otherwise some of the queries."""
    sets = []
    for whole in task.candidate_sets:
        (queries, candidates), size = whole, task.size_of(whole)
        if size > _ROWS_PER_QUERY * len(queries) or size * dim > _LARGE_TABLE_FLOATS:
            # Consecutive ids, unlike a shard's, are read from the table without gathering them first.
            start, stop = (size * end // parts for end in (part, part + 1))
            share = CandidateSet(queries, np.arange(start, stop) if candidates is None else candidates[start:stop])
        else:
            # A relation's queries stay together, since some models take one relation at a time.
            by_relation = queries[np.argsort(task.queries.relations[queries], kind="stable")]
            share = CandidateSet(np.sort(np.array_split(by_relation, parts)[part]), candidates)
        if len(share.queries) and task.size_of(share):
            sets.append(share)
    return task._replace(candidate_sets=sets)


def _side_by_side(
    jobs: Sequence[Callable[[Advance], np.ndarray | None]], advance: Advance, poll: Poll
) -> list[np.ndarray | None]:
    """Each job's result. If one raises, or `poll` does, the others stop at their next block."""
    stop, lock = threading.Event(), threading.Lock()

    def advance_or_stop(scores: int) -> None:
        if stop.is_set():
            raise CancelledError
        with lock:
            advance(scores)

    with ThreadPoolExecutor(len(jobs), "ranking") as pool:
        try:
            pending = set(futures := [pool.submit(job, advance_or_stop) for job in jobs])
            while pending:
                poll()
                done, pending = wait(pending, _POLL_SECONDS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
        finally:
            stop.set()
    return [future.result() for future in futures]
