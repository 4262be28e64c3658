"""Choosing the backend for a plan."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kgtrain.parallel.backend import Backend, Machine
from kgtrain.parallel.cluster.owners import RankOwners
from kgtrain.parallel.cluster.ranks import Ranks
from kgtrain.parallel.shards.backend import ShardedTables
from kgtrain.parallel.shards.children import ChildOwners
from kgtrain.training.plan import Plan
from kgtrain.training.stopping import StopRequest


@contextmanager
def open_backend(
    plan: Plan, folder: Path, ranks: Ranks | None = None, stop: StopRequest | None = None
) -> Iterator[Backend]:
    """Tables on a disk are nameless files in `folder`. A signal to any of the `ranks` sets `stop`."""
    if not plan.config.parallel.is_sharded:
        with Machine(plan, folder) as machine:
            yield machine
        return
    with RankOwners(plan, ranks, stop or StopRequest()) if ranks else ChildOwners(plan) as owners:
        yield ShardedTables(plan, owners)
