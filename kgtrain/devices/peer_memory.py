"""Card memory that several processes map, through the driver's virtual memory calls.

Every process's part lands in one range of addresses, so any kernel reads it as one tensor. A part stays valid for as
long as anyone maps it, even after its owner has died.
"""

import math
import os
from collections.abc import Callable, Sequence
from itertools import permutations
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kgtrain.errors import RunError

# Gives this process's descriptor to the others, and returns theirs.
Trade = Callable[[int], list[int]]


def _driver() -> Any:
    from cuda.bindings import driver  # It comes with PyPI's CUDA builds of torch.

    return driver


def _call(name: str, *arguments: Any) -> Any:
    """The binding gives a status, and then the call's result if it has one."""
    status, *results = getattr(_driver(), name)(*arguments)
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise torch.OutOfMemoryError(name)
    if status:
        raise RunError(f"the driver's {name} fails with {status.name}")
    return results[0] if results else None


def bytes_at(address: int, size: int, device: torch.device) -> Tensor:
    """(size,) uint8, as a view of memory that torch does not own."""
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def lack_of_peer_access(numbers: Sequence[int]) -> str | None:
    """Why these cards cannot map each other's memory, if so. It opens no context."""
    try:
        attributes = _driver().CUdevice_attribute
        _call("cuInit", 0)
        cards = {number: _call("cuDeviceGet", number) for number in numbers}
        needed = (
            attributes.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
            attributes.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
        )
        for number, card in cards.items():
            if not all(_call("cuDeviceGetAttribute", attribute, card) for attribute in needed):
                return f"GPU {number} cannot share its memory"
        for reader, owner in permutations(cards, 2):
            if not _call("cuDeviceCanAccessPeer", cards[reader], cards[owner]):
                return f"GPU {reader} cannot read the memory of GPU {owner}"
    except ImportError:
        return "the package cuda-bindings is not installed"
    except (RuntimeError, OSError) as error:
        return str(error)
    return None


def has_fast_links(numbers: Sequence[int]) -> bool:
    """For cards that have peer access. NVLink carries atomic operations, and PCIe does not."""
    atomics = _driver().CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    cards = [_call("cuDeviceGet", number) for number in set(numbers)]
    return all(_call("cuDeviceGetP2PAttribute", atomics, *pair) for pair in permutations(cards, 2))


def map_parts(device: torch.device, size: int, alignment: int, trade: Trade) -> Tensor:
    """(processes, stride) uint8: `size` new bytes of this card, and then the parts that `trade` gives.

    The stride is a multiple of `alignment`. No memory lies past `size` in a row, and none of it is zeroed. It is freed
    when the processes end.
    """
    driver = _driver()
    torch.zeros(1, device=device)  # This opens the context that the driver's calls use.
    kind, wanted, access = (
        driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        driver.CUmemAllocationProp(),
        driver.CUmemAccessDesc(),
    )
    wanted.type, wanted.requestedHandleTypes = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED, kind
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for location in (wanted.location, access.location):
        location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device.index
    recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
    page = _call("cuMemGetAllocationGranularity", wanted, recommended)
    size += -size % page
    stride = size + -size % math.lcm(page, alignment)
    handles = [_call("cuMemCreate", size, wanted, 0)]
    exported = int(_call("cuMemExportToShareableHandle", handles[0], kind, 0))
    others = trade(exported)
    handles += [_call("cuMemImportFromShareableHandle", descriptor, kind) for descriptor in others]
    for descriptor in (exported, *others):
        os.close(descriptor)
    start = int(_call("cuMemAddressReserve", len(handles) * stride, page, 0, 0))
    for number, handle in enumerate(handles):
        _call("cuMemMap", start + number * stride, size, 0, handle, 0)
        _call("cuMemSetAccess", start + number * stride, size, [access], 1)
    # A tensor's first address may be taken to say which device it is on, so the card's own part comes first.
    return bytes_at(start, len(handles) * stride, device).view(len(handles), stride)
