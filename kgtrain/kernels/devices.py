"""Which devices exist, and which of them a command uses."""

import importlib
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch

from kgtrain.console import counted, log
from kgtrain.errors import InputError
from kgtrain.kernels.bus import Bus
from kgtrain.kernels.cuda_runtime import Cuda

CPU = torch.device("cpu")


@cache
def accelerator() -> Cuda:
    """CUDA, unless KGTRAIN_ACCELERATOR names a module with its own `ACCELERATOR`, as the tests' simulator does."""
    module = os.environ.get("KGTRAIN_ACCELERATOR")
    return importlib.import_module(module).ACCELERATOR if module else Cuda()


def bus_for(device: torch.device) -> Bus:
    return Bus(device) if device.type in ("cpu", "meta") else accelerator().bus(device)


def using(device: torch.device) -> AbstractContextManager[None]:
    """The context in which to compute on `device`."""
    return nullcontext() if device.type == "cpu" else accelerator().using(device)


def _lack_of_code(number: int) -> str | None:
    """Why the installed torch cannot use a card, with the remedy."""
    card = accelerator().card(number)
    if card.is_supported:
        return None
    own = "sm_{}{}".format(*card.capability)
    return (
        f"torch {torch.__version__} has no code for GPU {number} ({card.name}, {own}), but only for "
        f"{', '.join(card.architectures)}. Install a build of torch that lists {own} in torch.cuda.get_arch_list(); "
        "those for CUDA 12.6 have the V100 and the P100."
    )


@cache
def usable_gpus() -> list[int]:
    """Those that `auto` chooses among. Any other is passed over, with a warning."""
    problems = {number: _lack_of_code(number) for number in range(accelerator().count())}
    for problem in filter(None, problems.values()):
        log.warning("%s Until then, that card is passed over.", problem)
    return [number for number, problem in problems.items() if not problem]


def check_gpus(numbers: Sequence[int], key: str) -> None:
    count = accelerator().count()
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
