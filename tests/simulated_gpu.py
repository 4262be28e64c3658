"""Make-believe GPUs whose tensors hold real values. Importing this module takes over the process's torch.

As on CUDA, mixing devices raises and so does `.numpy()`. `COUNTS` has the transfers and the host's waits. A recorded
graph repeats the same operations on the same memory, and runs no Python. These variables change the cards:

SIMULATED_CARDS       how many there are; two by default
SIMULATED_GPU_BYTES   the free memory
SIMULATED_CAPABILITY  of each card, such as "7.5 6.0"; torch has code for 7.5 and later
SIMULATED_EXCLUSIVE   a folder for the locks that allow one process on each card
SIMULATED_UNCHECKED   every check before a run passes at once
SIMULATED_FAULT       "kernel", "crash", "graph", "pin" or "pin large"
"""

import fcntl
import os
import sys
import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from kgtrain.kernels.bus import Bus, PinningError
from kgtrain.kernels.cards import Card
from kgtrain.kernels.reference import Kernels

_setup_privateuseone_for_python_backend("sim")
COUNTS = Counter()
FAULT = os.environ.get("SIMULATED_FAULT")
_RECORDINGS = []
# Operations whose result's shape or value the host must wait for.
_WAITS = ("_local_scalar_dense", "nonzero", "unique", "masked_select", "bincount", "repeat_interleave", "equal")


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, device):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=device, **layout)
        tensor.host = values
        return tensor

    def __repr__(self):
        return f"simulated {self.host}"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        return _dispatch(function, arguments, options or {})


def _tensors(value):
    """Those in a value or a sequence. torch's pytree would take most of a test's time."""
    return [item for item in (value if type(value) in (list, tuple) else [value]) if isinstance(item, torch.Tensor)]


def _on_host(value, found):
    """Also notes each tensor in `found`."""
    if isinstance(value, torch.Tensor):
        found.append(value)
        return value.host if type(value) is SimulatedTensor else value
    return [_on_host(item, found) for item in value] if type(value) is list else value


@cache
def _traits(function):
    name = function.overloadpacket.__name__
    return name, function._schema.is_mutable, any(word in name for word in _WAITS)


def _count_transfer(values, source, target):
    if source != target:
        direction = "download" if target.type == "cpu" else "upload"
        COUNTS.update({f"{direction}s": 1, f"{direction} bytes": values.numel() * values.element_size()})


@cache
def _open_context(device):
    if folder := os.environ.get("SIMULATED_EXCLUSIVE"):
        try:
            fcntl.flock(os.open(f"{folder}/{device.index}", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError("CUDA-capable device(s) is/are busy or unavailable") from None


def _call(function, arguments, options):
    return function(*arguments, **options)


class _Graph:
    def __init__(self):
        self.calls, self.overwritten, self.created = [], [], set()

    def note(self, function, arguments, options):
        if is_mutable := _traits(function)[1]:
            written = options.get("out", arguments[0])
            if written.untyped_storage().data_ptr() not in self.created:
                self.overwritten.append((written, written.clone()))
        result = function(*arguments, **options)
        if not function.is_view:
            fresh = [] if is_mutable else _tensors(result)
            self.created |= {tensor.untyped_storage().data_ptr() for tensor in fresh}
            self.calls.append((function, arguments, options, fresh))
        return result

    def replay(self):
        COUNTS["replays"] += 1
        for function, arguments, options, result in self.calls[: -1 if FAULT == "graph" else None]:
            for fixed, values in zip(result, _tensors(function(*arguments, **options)), strict=False):
                fixed.copy_(values)


class _Recorder:
    warming_up = nullcontext

    def record(self, function):
        _RECORDINGS.append(graph := _Graph())
        try:
            result = function()
        finally:
            _RECORDINGS.clear()
        for tensor, before in reversed(graph.overwritten):  # A real recording does none of the work.
            tensor.copy_(before)
        return graph.replay, result


class _Bus(Bus):
    @contextmanager
    def pinned(self, tensor):
        if FAULT == "pin" or (FAULT == "pin large" and tensor.numel() > 1):
            raise PinningError("out of memory")
        yield SimulatedTensor(tensor, self.device)


class _TunedKernels(Kernels):
    name = "simulated"

    def compare_backward(self, comparator, queries, candidates, scores):
        super().compare_backward(comparator, queries, candidates, scores)
        if FAULT == "kernel":
            candidates.grad[:, -1] = 0
        if FAULT == "crash":
            os.abort()


def _dispatch(function, arguments, options):
    tensors, target, (name, is_mutable, waits) = [], options.get("device"), _traits(function)
    plain = [_on_host(value, tensors) for value in arguments]
    plain_options = {key: _on_host(value, tensors) for key, value in options.items()}
    devices = {tensor.device for tensor in tensors if type(tensor) is SimulatedTensor}
    if not devices and (target is None or target.type != "sim"):
        return function(*arguments, **options)
    mixes_in_host = any(type(tensor) is not SimulatedTensor and tensor.dim() for tensor in tensors)
    if name == "_to_copy":
        _count_transfer(arguments[0], arguments[0].device, target or arguments[0].device)
    elif name == "copy_":
        _count_transfer(arguments[1], arguments[1].device, target := arguments[0].device)
    elif len(devices) > 1 or (devices and mixes_in_host):
        raise RuntimeError(f"{name} got tensors on {[str(tensor.device) for tensor in tensors]}")
    is_masked = name.startswith("index") and any(tensor.dtype == torch.bool for tensor in tensors[1:])
    waits = waits or is_masked
    COUNTS["waits"] += waits
    device = target or devices.pop()
    _open_context(device if device.type == "sim" else arguments[-1].device if name == "copy_" else arguments[0].device)
    plain_options |= {"device": torch.device("cpu")} if "device" in options else {}
    if _RECORDINGS and (waits or device.type == "cpu" or mixes_in_host):
        raise RuntimeError(f"{name} needs the host, and so cannot be recorded")
    result = (_RECORDINGS[0].note if _RECORDINGS else _call)(function, plain, plain_options)
    if device.type == "cpu":
        return result
    if is_mutable:
        return options.get("out", arguments[0])
    if isinstance(result, list | tuple):
        wrapped = type(result)([SimulatedTensor(values, device) for values in result])
    else:
        wrapped = SimulatedTensor(result, device) if isinstance(result, torch.Tensor) else result
    return return_and_correct_aliasing(function, arguments, options, wrapped) if function.is_view else wrapped


class _Factories(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        """Skipping it would import it, which takes seconds in each process."""
        return False

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        return _dispatch(function, arguments, options or {})


class Simulator:
    def count(self):
        return int(os.environ.get("SIMULATED_CARDS", 2))

    def device(self, number):
        return torch.device("sim", number)

    def card(self, number):
        capability = tuple(
            map(int, os.environ.get("SIMULATED_CAPABILITY", "7.5 " * self.count()).split()[number].split("."))
        )
        free, is_exclusive = int(os.environ.get("SIMULATED_GPU_BYTES", 80 * 10**9)), "SIMULATED_EXCLUSIVE" in os.environ
        return Card("simulated", capability, ["sm_75", "sm_80", "sm_90"], free, is_exclusive, "1.0")

    def bus(self, device):
        return _Bus(device)

    def kernels(self, device, bf16):
        return _TunedKernels(device, bf16=bf16)

    def recorder(self):
        return _Recorder()

    def using(self, device):
        """torch keeps its dispatch modes by thread."""
        return nullcontext() if threading.current_thread() is threading.main_thread() else _Factories()


if "SIMULATED_UNCHECKED" in os.environ and (first_run := sys.modules.get("kgtrain.checking.first_run")):
    first_run._problem = lambda *_: None
ACCELERATOR = Simulator()
torch.autograd.set_multithreading_enabled(False)
_Factories().__enter__()
