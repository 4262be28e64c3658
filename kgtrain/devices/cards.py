"""What a card is and has free, found without opening a CUDA context on it.

A card in exclusive-process mode allows one context, so a parent that opened one would lock its own worker out.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import pynvml
import torch

# The driver counts this as free until a process opens its context.
_CONTEXT_BYTES = 600 * 10**6
_BUSY_PERCENT = 50


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    architectures: Sequence[str]  # that the installed torch has code for, such as sm_80 or compute_90
    free_bytes: int
    is_exclusive: bool  # One process at a time may use it.
    driver: str
    is_busy: bool = False  # Another process keeps it at work, or has it to itself.

    @property
    def has_bf16(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def is_supported(self) -> bool:
        """Machine code runs on later cards of its generation, and the driver builds PTX for any later card."""
        found = (re.fullmatch(r"(sm|compute)_(\d+)(\d)([a-z]?)", name) for name in self.architectures)
        builds = [(match[1], (int(match[2]), int(match[3])), match[4]) for match in found if match]
        # ROCm names its architectures otherwise, and is left to torch.
        return not builds or any(
            built == self.capability
            or (built < self.capability and suffix != "a" and (built[0] == self.capability[0] or kind == "compute"))
            for kind, built, suffix in builds
        )


def query_card(number: int) -> Card:
    properties = torch.cuda.get_device_properties(number)
    torch.cuda.empty_cache()  # What an earlier run in this process left there is free too.
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}")
        is_exclusive = pynvml.nvmlDeviceGetComputeMode(handle) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
        free, driver = pynvml.nvmlDeviceGetMemoryInfo(handle).free, pynvml.nvmlSystemGetDriverVersion()
        # NVML's process ids are the host's, and mean nothing in a container. So a card that we have used is ours.
        is_busy = _is_in_use(handle, is_exclusive) and not torch.cuda.max_memory_reserved(number)
    except pynvml.NVMLError:  # A MIG slice or a container may have no management library to ask.
        free, is_exclusive, driver, is_busy = properties.total_memory, False, "unknown", False
    capability, room = (properties.major, properties.minor), max(0, free - _CONTEXT_BYTES)
    return Card(properties.name, capability, torch.cuda.get_arch_list(), room, is_exclusive, driver, is_busy)


def _is_in_use(handle: object, is_exclusive: bool) -> bool:
    try:
        if is_exclusive:
            return bool(pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
        return pynvml.nvmlDeviceGetUtilizationRates(handle).gpu >= _BUSY_PERCENT
    except pynvml.NVMLError:  # Not every card tells.
        return False
