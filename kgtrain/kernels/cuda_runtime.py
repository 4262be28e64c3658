"""All the code that only a real card can run: queries of the driver, pinned memory, streams and graph capture."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from kgtrain.kernels.bus import Arrival, Bus

_CAPTURE_WARM_UPS = 3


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
            copies = [tensor.pin_memory().to(self.device, non_blocking=True) for tensor in tensors]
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
                copy.copy_(source, non_blocking=True)
                source.record_stream(self._down)
        copied = self._down.record_event()

        def arrive() -> list[Tensor]:
            copied.synchronize()  # A non-blocking copy to the host returns before the data lands.
            return copies

        return arrive


class Cuda:
    """The machine's GPUs."""

    def count(self) -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def device(self, number: int) -> torch.device:
        return torch.device("cuda", number)

    def name(self, number: int) -> str:
        return torch.cuda.get_device_name(number)

    def free_memory(self, number: int) -> int:
        torch.cuda.empty_cache()  # What an earlier run in this process left there is free too.
        return torch.cuda.mem_get_info(number)[0]

    def bus(self, device: torch.device) -> Bus:
        return CudaBus(device)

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

    def capture(self, function: Callable[..., Tensor], *examples: Tensor) -> Callable[..., Tensor]:
        """`function` as a CUDA graph. It really runs on the examples first. A replay also takes floats for scalars."""
        inputs = [example.clone() for example in examples]
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_CAPTURE_WARM_UPS):
                function(*inputs)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side):
            output = function(*inputs)

        def replay(*values: Tensor | float) -> Tensor:
            for fixed, value in zip(inputs, values, strict=True):
                if isinstance(value, Tensor):
                    fixed.copy_(value)
                else:
                    fixed.fill_(value)
            graph.replay()
            return output

        return replay
