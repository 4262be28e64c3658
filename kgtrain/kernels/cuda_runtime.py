"""All the code that only a real card can run: queries of the driver, pinned memory, streams and graph capture."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from kgtrain.kernels.bus import Arrival, Bus, PinningError
from kgtrain.kernels.cards import Card, query_card

if TYPE_CHECKING:
    from kgtrain.kernels.reference import Kernels

Result = TypeVar("Result")
_REGISTER_MAPPED = 2  # cudaHostRegisterMapped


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
            for source in sources:
                source.record_stream(self._down)
            return self.download_into(copies, sources)

    def download_into(self, targets: Sequence[Tensor], tensors: Sequence[Tensor]) -> Arrival:
        for target, tensor in zip(targets, tensors, strict=True):
            target.copy_(tensor, non_blocking=True)
        copied = torch.cuda.current_stream(self.device).record_event()

        def arrive() -> list[Tensor]:
            copied.synchronize()  # A non-blocking copy to the host returns before the data lands.
            return list(targets)

        return arrive

    @contextmanager
    def pinned(self, tensor: Tensor) -> Iterator[Tensor]:
        runtime = torch.cuda.cudart()
        flush = torch.zeros(1, device=self.device)  # It also opens the context that the memory is pinned for.
        if int(status := runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, _REGISTER_MAPPED)):
            with suppress(RuntimeError):  # CUDA keeps the error, and torch would blame the next launch for it.
                flush.zero_().add_(1)
            raise PinningError(runtime.cudaGetErrorString(status))
        try:
            # With unified addressing, the card finds pinned memory at the host's own address.
            interface = {"shape": (tensor.nbytes,), "typestr": "|u1", "data": (tensor.data_ptr(), False), "version": 2}
            view = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self.device)
            yield view.view(tensor.dtype).view(tensor.shape)
        finally:
            torch.cuda.synchronize(self.device)
            runtime.cudaHostUnregister(tensor.data_ptr())


class Recorder:
    """Records work as CUDA graphs. They share their temporaries' memory, so they must be replayed one at a time."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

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
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
                result = function()
        finally:
            if collects:
                gc.enable()
        return graph.replay, result


class Cuda:
    """The machine's GPUs."""

    def count(self) -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def device(self, number: int) -> torch.device:
        return torch.device("cuda", number)

    def card(self, number: int) -> Card:
        return query_card(number)

    def bus(self, device: torch.device) -> Bus:
        return CudaBus(device)

    def kernels(self, device: torch.device, bf16: bool) -> "Kernels":
        """The tuned ones. Raises if they cannot start."""
        from kgtrain.kernels.gpu import TritonKernels

        kernels = TritonKernels(device, bf16=bf16)
        kernels.probe()
        return kernels

    def recorder(self) -> Recorder:
        return Recorder()

    @contextmanager
    def using(self, device: torch.device) -> Iterator[None]:
        """Make `device` current, so that no context is opened on GPU 0, and keep fp32 products out of TF32."""
        matmul = torch.backends.cuda.matmul
        before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
        try:
            with torch.cuda.device(device):
                yield
        finally:
            matmul.fp32_precision = before
