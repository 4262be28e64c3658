"""All the code that only a real card can run: queries of the driver, pinned memory, streams and graph capture."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from kgtrain.devices import peer_memory
from kgtrain.devices.bus import Arrival, Bus, PinningError
from kgtrain.devices.cards import Card, query_card

Result = TypeVar("Result")
_REGISTER_MAPPED = 2  # cudaHostRegisterMapped
_MOST_PINNED_AT_ONCE = 2**36  # Recent drivers refuse 512 GiB or more in one call.
_URGENT = -1  # as a stream's priority


class CudaBus(Bus):
    """Copies through pinned memory on a side stream for each direction.

    Pinned buffers come from torch's caching host allocator. It records an event for each non-blocking copy, and hands a
    buffer out again only after that event, so none is refilled while in flight.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._up, self._down = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def staging(self, *shape: int) -> Tensor:
        return torch.empty(shape, pin_memory=True)

    def upload(self, *tensors: Tensor) -> Arrival:
        with torch.cuda.stream(self._up):
            copies = [tensor.contiguous().pin_memory().to(self.device, non_blocking=True) for tensor in tensors]
        copied = self._up.record_event()

        def arrive() -> list[Tensor]:
            compute = torch.cuda.current_stream(self.device)
            compute.wait_event(copied)
            for copy in copies:
                copy.record_stream(compute)  # Allocated on the side stream, which could otherwise reuse it too soon.
            return copies

        return arrive

    def download(self, *tensors: Tensor) -> Arrival:
        sources = [tensor.clone() for tensor in tensors]
        copies = [torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True) for tensor in tensors]
        self._down.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._down):
            for source, copy in zip(sources, copies, strict=True):
                source.record_stream(self._down)
                copy.copy_(source, non_blocking=True)
        copied = self._down.record_event()

        def arrive() -> list[Tensor]:
            copied.synchronize()  # A non-blocking copy to the host returns before the data lands.
            return copies

        return arrive

    @contextmanager
    def pinned(self, tensor: Tensor) -> Iterator[Tensor]:
        runtime = torch.cuda.cudart()
        flush = torch.zeros(1, device=self.device)  # It also opens the context that the memory is pinned for.
        start, stop = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        with ExitStack() as registered:
            for address in range(start, stop, _MOST_PINNED_AT_ONCE):
                size = min(_MOST_PINNED_AT_ONCE, stop - address)
                if int(status := runtime.cudaHostRegister(address, size, _REGISTER_MAPPED)):
                    with suppress(RuntimeError):  # CUDA keeps the error, and torch would blame the next launch for it.
                        flush.zero_().add_(1)
                    raise PinningError(runtime.cudaGetErrorString(status))
                registered.callback(runtime.cudaHostUnregister, address)
            registered.callback(torch.cuda.synchronize, self.device)
            # With unified addressing, the card finds pinned memory at the host's own address.
            yield peer_memory.bytes_at(start, tensor.nbytes, self.device).view(tensor.dtype).view(tensor.shape)


class Recorder:
    """Records work as CUDA graphs. They share their temporaries' memory, so they must be replayed one at a time."""

    def __init__(self, priority: int = 0) -> None:
        """A kernel keeps the priority of the stream that recorded it."""
        self._stream, self._pool = torch.cuda.Stream(priority=priority), torch.cuda.graph_pool_handle()

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Work must really run once before it is recorded, and on the same stream: cuBLAS keeps memory for each."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.current_stream().wait_stream(self._stream)

    def record(self, function: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """Calls `function`, whose work on the device is noted and not done. Each replay fills the result's tensors."""
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # Freeing an earlier run's graph now would spoil the recording.
        try:
            # NCCL's watchdog asks about events from another thread, which must not count as part of the recording.
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
                result = function()
        finally:
            if collects:
                gc.enable()
        return graph.replay, result


@contextmanager
def full_precision() -> Iterator[None]:
    """Keep fp32 products out of TF32, in every thread of the process."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


class Event(Protocol):
    """A point in a stream's work. Waiting for it means waiting for its latest `record` at the time of the call."""

    def record(self) -> None:
        """In the current stream."""

    def wait(self) -> None:
        """The current stream waits, and the host does not."""

    def synchronize(self) -> None:
        """The host waits."""

    def ipc_handle(self) -> bytes: ...


class Cuda:
    """The machine's GPUs. Streams, events and recorders are for the current one."""

    collectives = "nccl"
    kernels: Callable[[torch.device, bool], Any] | None = None  # what a simulator has in place of Triton's
    lack_of_peer_access = staticmethod(peer_memory.lack_of_peer_access)
    has_fast_links = staticmethod(peer_memory.has_fast_links)
    map_parts = staticmethod(peer_memory.map_parts)

    def count(self) -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def device(self, number: int) -> torch.device:
        return torch.device("cuda", number)

    def card(self, number: int) -> Card:
        return query_card(number)

    def is_in_use(self, number: int) -> bool:
        """Whether this process has a context on that card."""
        return getattr(torch._C, "_cuda_hasPrimaryContext")(number)  # noqa: B009 - only CUDA builds have it

    def bus(self, device: torch.device) -> Bus:
        return CudaBus(device)

    def recorder(self, *, for_side_stream: bool = False) -> Recorder:
        return Recorder(_URGENT * for_side_stream)

    def side_stream(self) -> Callable[[], AbstractContextManager[object]]:
        """Its work goes before that of the steps where both are ready, since the next steps wait for it."""
        return partial(torch.cuda.stream, torch.cuda.Stream(priority=_URGENT))

    def event(self, *, is_shared: bool = False) -> Event:
        return torch.cuda.Event(interprocess=is_shared)

    def open_event(self, handle: bytes) -> Event:
        """Another process's shared event. It is opened on this process's card, which needs no context on the other."""
        return torch.cuda.Event.from_ipc_handle(torch.device("cuda", torch.cuda.current_device()), handle)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    @contextmanager
    def using(self, device: torch.device) -> Iterator[None]:
        """Make `device` current, so that no context is opened on GPU 0."""
        with full_precision(), torch.cuda.device(device):
            yield
