"""Which devices exist, and which of them a command uses."""

import importlib
import os
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch

from kgtrain.console import counted, log
from kgtrain.devices.bus import Bus
from kgtrain.devices.cuda_runtime import Cuda
from kgtrain.devices.installation import are_cards_hidden, find_hardware, why_cuda_fails, why_triton_cannot_build
from kgtrain.errors import InputError

CPU = torch.device("cpu")
GPU_RANKING_BYTES = 2 * 10**9
_OR_THE_CPU = "To use the CPU instead, pass --device cpu, or parallel.devices=cpu for training."


@cache
def accelerator() -> Cuda:
    """CUDA, unless KGTRAIN_ACCELERATOR names a module with its own `ACCELERATOR`, as the tests' simulator does."""
    module = os.environ.get("KGTRAIN_ACCELERATOR")
    return importlib.import_module(module).ACCELERATOR if module else Cuda()


def _is_simulated() -> bool:
    return bool(os.environ.get("KGTRAIN_ACCELERATOR"))


@cache
def missing_build_tools() -> str | None:
    """What to install before Triton can launch a kernel, if anything."""
    return None if _is_simulated() else why_triton_cannot_build()


def bus_for(device: torch.device) -> Bus:
    return Bus(device) if device.type in ("cpu", "meta") else accelerator().bus(device)


def using(device: torch.device) -> AbstractContextManager[None]:
    """The context in which to compute on `device`."""
    return nullcontext() if device.type == "cpu" else accelerator().using(device)


def is_unavailable(error: BaseException) -> bool:
    """Whether it says that a card is full, or that another process has it to itself."""
    return any(sign in str(error) for sign in ("out of memory", "ALLOC_FAILED", "busy or unavailable"))


def _visible_gpus() -> int:
    """How many torch sees. Raises where it is built for CUDA and fails to see the machine's cards."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "CUDA initialization")  # The error below says the same, with the remedy.
        count = accelerator().count()
    if _is_simulated() or not torch.version.cuda or are_cards_hidden():
        return count
    if count:
        try:
            torch.cuda.init()  # The count may have come from NVML alone. This opens no context.
        except RuntimeError as error:
            raise InputError(f"{why_cuda_fails(find_hardware(), str(error))} {_OR_THE_CPU}") from None
    elif (hardware := find_hardware()).cards:
        raise InputError(f"{why_cuda_fails(hardware)} {_OR_THE_CPU}")
    return count


def _warn_of_unused_cards() -> None:
    if not (_is_simulated() or torch.version.cuda or are_cards_hidden()) and (cards := find_hardware().cards):
        log.warning(
            "torch %s is built without CUDA, which leaves this machine's %s unused. Install a CUDA build of torch.",
            *(torch.__version__, counted(cards, "NVIDIA GPU")),
        )


def _lack_of_code(number: int) -> str | None:
    """Why the installed torch cannot use a card, with the remedy."""
    card = accelerator().card(number)
    if card.is_supported:
        return None
    architecture = "sm_{}{}".format(*card.capability)
    return (
        f"torch {torch.__version__} has no code for GPU {number} ({card.name}, {architecture}), but only for "
        f"{', '.join(card.architectures)}. Install a build of torch that lists {architecture} in "
        "torch.cuda.get_arch_list(); those for CUDA 12.6 have the V100 and the P100."
    )


@cache
def usable_gpus() -> list[int]:
    """Those that `auto` chooses among. Any other is passed over with a warning, unless that would leave none."""
    problems = {number: _lack_of_code(number) for number in range(_visible_gpus())}
    if not problems:
        _warn_of_unused_cards()
    elif all(problems.values()):
        raise InputError(f"{problems[0]} {_OR_THE_CPU}")
    for problem in filter(None, problems.values()):
        log.warning("%s Until then, that card is passed over.", problem)
    return [number for number, problem in problems.items() if not problem]


def check_gpus(numbers: Sequence[int], key: str) -> None:
    count = _visible_gpus()
    if missing := [number for number in numbers if number >= count]:
        seen = f"{counted(count, 'GPU')}, numbered from 0" if count else "no GPU"
        build = "" if count or torch.version.cuda else " This build of torch has no CUDA support."
        raise InputError(f"{key} names GPU {missing[0]}, but this process sees {seen}.{build} Use auto or cpu.")
    for problem in filter(None, map(_lack_of_code, numbers)):
        raise InputError(f"{problem} Or set {key} to another card, or to cpu.")


def device_named(choice: str | int) -> torch.device:
    """`auto` is the first usable GPU if there is one."""
    text = str(choice).lower().removeprefix("cuda:")
    if text == "cpu" or (text == "auto" and not usable_gpus()):
        return CPU
    if text != "auto" and not text.isdecimal():
        raise InputError(f"the device cannot be {choice!r}. It should be auto, cpu or a GPU's number.")
    number = usable_gpus()[0] if text == "auto" else int(text)
    check_gpus([number], "--device")
    return accelerator().device(number)


def devices_named(choice: str | int) -> list[torch.device]:
    """Those for a loaded model, the main one first. `auto` is all usable GPUs that are idle and have room.

    If there are none such, it is the one that has the most room.
    """
    first = device_named(choice)
    if first == CPU or str(choice).lower() != "auto":
        return [first]
    cards = {number: accelerator().card(number) for number in usable_gpus()}
    idle = [number for number, card in cards.items() if not card.is_busy and card.free_bytes >= GPU_RANKING_BYTES]
    roomiest = max(cards, key=lambda n: (not (cards[n].is_busy and cards[n].is_exclusive), cards[n].free_bytes))
    return [accelerator().device(number) for number in idle or [roomiest]]
