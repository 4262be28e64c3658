"""The process groups of a torchrun launch, and the messages that ranks exchange through them."""

import os
import secrets
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import repeat
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from kgtrain.devices.choosing import accelerator
from kgtrain.machine import Launch
from kgtrain.parallel.cluster.encoding import decode, encode
from kgtrain.parallel.network import is_of_network, lost_rank
from kgtrain.parallel.supervisor import PATIENCE_FOR_FILES, START_SECONDS
from kgtrain.runs.arrays import as_tensor

_LONGEST_WAIT_SECONDS = 10**7


class Order(NamedTuple):
    """What rank 0 tells the others: a method of `Shard`, or one of the names below."""

    name: str
    arguments: tuple[Any, ...]


SEE, CHECK, CREATE, LOOK, END = "see", "check", "create", "look", "end"


@contextmanager
def _reporting_lost_ranks(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_of_network(error):
            raise lost_rank(rank, str(error)) from None
        raise


def _attempt_name(store: dist.Store, launch: Launch, timeout: timedelta) -> str:
    """A new name that all ranks of this attempt agree on.

    The agents' store outlives a restart, and still has the addresses of ranks that are gone. Their restart counts are
    no help, since each agent counts alone. So each rank asks under a random key, which no earlier attempt can answer.
    """
    token = secrets.token_hex(8)
    if launch.rank:
        store.set(f"kgtrain/asks/{launch.rank}", token)
        name = store.get(f"kgtrain/answers/{token}").decode()
        store.set(f"kgtrain/{name}/joined/{launch.rank}", "")
        return name
    waiting, deadline = range(1, launch.ranks), time.monotonic() + timeout.total_seconds()
    while missing := [rank for rank in waiting if not store.check([f"kgtrain/{token}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"timed out waiting for rank {missing[0]} to start")
        for rank in missing:
            store.set(f"kgtrain/answers/{store.get(f'kgtrain/asks/{rank}').decode()}", token)
        time.sleep(0.02)
    return token


def _send(value: Any, rank: int) -> None:
    parts = [as_tensor(part) for part in encode(value)]
    for tensor in (torch.tensor([len(parts)]), torch.tensor([len(part) for part in parts]), *filter(len, parts)):
        dist.send(tensor, rank)


def _receive(rank: int) -> Any:
    def filled(size: int, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(size, dtype=dtype)
        if size:
            dist.recv(tensor, rank)
        return tensor

    sizes = filled(int(filled(1, torch.int64)), torch.int64).tolist()
    return decode([filled(size, torch.uint8).numpy() for size in sizes])


class Ranks:
    """Messages hold only data, and never a pickle. Like all of torch.distributed, they are not authenticated."""

    def __init__(self, launch: Launch, stall_seconds: float) -> None:
        self.rank, self.size = launch.rank, launch.ranks
        self._stall = timedelta(seconds=min(stall_seconds, _LONGEST_WAIT_SECONDS))
        patience = PATIENCE_FOR_FILES * self._stall
        self.can_talk = True
        with self.in_step():
            to_start = max(patience, timedelta(seconds=START_SECONDS))
            store, _, _ = next(dist.rendezvous("env://", timeout=to_start))
            store = dist.PrefixStore(f"kgtrain/{_attempt_name(store, launch, to_start)}", store)
            dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size, timeout=patience)
            self._find_neighbours()

    def _find_neighbours(self) -> None:
        """Set what torchrun would, where another launcher does not say which ranks see the same GPUs."""
        places = self.gather((socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")))
        os.environ.setdefault("LOCAL_RANK", str(places[: self.rank].count(places[self.rank])))
        os.environ.setdefault("LOCAL_WORLD_SIZE", str(places.count(places[self.rank])))

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Around work that all ranks do together. After a failure in it, nobody knows what the others wait for."""
        self.can_talk = False
        with _reporting_lost_ranks(self.rank):
            yield
        self.can_talk = True

    def fast_group(self, device: torch.device) -> dist.ProcessGroup:
        """For the tensors of a step, where a long silence means that a rank is stuck."""
        return dist.new_group(
            backend="gloo" if device.type == "cpu" else accelerator().collectives, timeout=self._stall
        )

    def order(self, name: str, *arguments: Any) -> None:
        """On rank 0, to all the others."""
        self.scatter(repeat((name, arguments), self.size))

    def next_order(self) -> Order:
        return Order(*self.scatter(()))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = self.collect(value)
        return self.scatter(repeat(values, self.size) if values else ())

    def collect(self, value: Any) -> list[Any] | None:
        """Every rank's value, on rank 0."""
        if self.rank:
            _send(value, 0)
            return None
        return [value, *map(_receive, range(1, self.size))]

    def scatter(self, values: Iterable[Any]) -> Any:
        """This rank's own among rank 0's values. They are sent one by one, so that rank 0 need not hold them all."""
        if self.rank:
            return _receive(0)
        first = next(values := iter(values))
        for rank, value in enumerate(values, 1):
            _send(value, rank)
        return first

    def close(self) -> None:
        if self.can_talk:
            dist.destroy_process_group()
