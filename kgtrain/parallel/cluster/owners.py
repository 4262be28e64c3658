"""torchrun's ranks as the owners of shards: rank 0's orders, and the other ranks' wait for them."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from kgtrain.devices.choosing import CPU, using
from kgtrain.errors import ReportedElsewhere, RunError
from kgtrain.machine import launch
from kgtrain.models.tables import ENTITY
from kgtrain.parallel.cluster.agreement import sees
from kgtrain.parallel.cluster.ranks import CHECK, CREATE, END, LOOK, SEE, Ranks
from kgtrain.parallel.jobs import WorkerJob
from kgtrain.parallel.network import lost_rank
from kgtrain.parallel.shards.exchange import ExchangeLink
from kgtrain.parallel.shards.shard import Shard
from kgtrain.training.placement import Place, worker_device
from kgtrain.training.plan import Plan
from kgtrain.training.recipe import build_model
from kgtrain.training.stopping import StopRequest

_WITHOUT_GRAPHS = "If that happens at the first step, try parallel.cuda_graph=false."
_SHARD_METHODS = "write", "read", "start", "train", "count_ahead", "write_checkpoint"


class _Rank(ExitStack):
    """One rank's part in each order."""

    def __init__(self, ranks: Ranks, jobs: Iterable[WorkerJob] = ()) -> None:
        """Rank 0 alone has the `jobs`, and sends each rank its own. A model is code, so every rank builds it."""
        super().__init__()
        config, *rest = ranks.scatter(
            (job.config, job.placements, job.total_steps, job.rank, job.share) for job in jobs
        )
        self._ranks, job = ranks, WorkerJob(config, build_model(config), *rest)
        self._parallel, device = job.config.parallel, worker_device(job.config, launch().local_rank)
        home = device if job.placements[ENTITY].place is Place.DEVICE else CPU
        self.enter_context(using(device))
        self._shard = self.enter_context(Shard(job, ExchangeLink(job, ranks.fast_group(home), home), device))

    def call(self, method: str, arguments: Iterable[tuple[Any, ...]] = ()) -> list[Any] | None:
        """Rank 0 has everyone's arguments, and gets everyone's result."""
        received = self._ranks.scatter(arguments)
        with self._deadline(is_needed=method == "train" and self._parallel.cuda_graph):
            result = getattr(self._shard, method)(*received)
        return self._ranks.collect(result)

    @contextmanager
    def _deadline(self, *, is_needed: bool) -> Iterator[None]:
        """NCCL does not watch over a recorded exchange, and the host cannot leave a wait for the card."""

        def give_up() -> None:
            print(f"error: {lost_rank(self._ranks.rank, 'timed out')}. {_WITHOUT_GRAPHS}", file=sys.stderr, flush=True)
            os._exit(1)

        timer = threading.Timer(min(self._parallel.stall_seconds, threading.TIMEOUT_MAX), give_up)
        if is_needed:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()


class RankOwners(ExitStack):
    """`Owners`, on rank 0."""

    def __init__(self, plan: Plan, ranks: Ranks, stop: StopRequest) -> None:
        super().__init__()
        self._ranks, self._stop = ranks, stop
        with ranks.in_step():
            ranks.order(CREATE)
            self._rank = self.enter_context(_Rank(ranks, WorkerJob.each_of(plan)))

    def call(self, method: str, arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
        with self._ranks.in_step():
            self._ranks.order(method)
            return self._rank.call(method, arguments) or []

    def process_ids(self) -> dict[str, int]:
        return {f"rank {rank}": process for rank, (process, _) in enumerate(self._look()) if rank}

    def check(self) -> None:
        """A signal to any rank stops them all, with a checkpoint."""
        for _, number in self._look():
            self._stop.signal = self._stop.signal or number

    def _look(self) -> list[tuple[int, int | None]]:
        with self._ranks.in_step():
            self._ranks.order(LOOK)
            return self._ranks.gather((os.getpid(), None))


def follow(ranks: Ranks, check_own_card: Callable[..., Any]) -> dict[str, Any]:
    """Obey rank 0 until it ends the run. Give its result, or raise if it has failed."""
    with StopRequest() as stop, ranks.in_step(), ExitStack() as stack:
        while (order := ranks.next_order()).name != END:
            if order.name == SEE:
                ranks.gather(sees(*order.arguments))
            elif order.name == CHECK:
                ranks.gather(check_own_card(*order.arguments))
            elif order.name == CREATE:
                rank = stack.enter_context(_Rank(ranks))
            elif order.name == LOOK:
                ranks.gather((os.getpid(), stop.signal))
            elif order.name in _SHARD_METHODS:
                rank.call(order.name)
            else:
                raise RunError(
                    f"rank 0 gave the order {order.name!r:.60}, which this version of kgtrain does not have."
                )
    result, failure = order.arguments
    if failure:
        raise ReportedElsewhere(*failure)
    return result
