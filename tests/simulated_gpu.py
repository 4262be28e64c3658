"""Make-believe GPUs whose tensors hold real values. Importing this module takes over the process's torch.

As on CUDA, mixing devices raises and so does `.numpy()`. `COUNTS` has the operations, the transfers and the host's
waits. A recorded graph repeats the same operations on the same memory, and runs no Python. Memory that cards share is
a memfd, and touching the gap after a part crashes. These variables change the cards:

SIMULATED_CARDS       how many there are; two by default
SIMULATED_GPU_BYTES   the free memory
SIMULATED_CAPABILITY  of each card, such as "7.5 6.0"; torch has code for 7.5 and later
SIMULATED_EXCLUSIVE   a folder for the locks that allow one process on each card
SIMULATED_NO_PEERS    no card can read another's memory
SIMULATED_LATENESS    seconds: each stream is a thread, which runs behind the host and dawdles up to this long at events
SIMULATED_UNCHECKED   every check before a run passes at once
SIMULATED_FAULT       "kernel", "kernel N" on one card, "crash", "graph", "pin", "pin large", "peers", "hasty updater",
                      "hasty worker" or "last worker", whose gradients are lost
"""

import ctypes
import fcntl
import math
import mmap
import os
import sys
import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import torch
from simulated_streams import Event, Stream, current_stream, main_stream, synchronize
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from kgtrain.devices.bus import Bus, PinningError
from kgtrain.devices.cards import Card
from kgtrain.kernels.reference import Kernels
from kgtrain.kernels.types import MergedGradients

_setup_privateuseone_for_python_backend("sim")
COUNTS = Counter()
FAULT = os.environ.get("SIMULATED_FAULT")
_RECORDINGS, _CONTEXTS = [], set()
# Operations whose result's shape or value the host must wait for.
_WAITS = ("_local_scalar_dense", "nonzero", "unique", "masked_select", "bincount", "repeat_interleave", "equal")
_PAGE, _MAP_FIXED, _MAP_NORESERVE = mmap.PAGESIZE, 0x10, 0x4000
_mmap = ctypes.CDLL(None).mmap
_mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long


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
    _CONTEXTS.add(device.index)
    if folder := os.environ.get("SIMULATED_EXCLUSIVE"):
        try:
            fcntl.flock(os.open(f"{folder}/{device.index}", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _CONTEXTS.remove(device.index)
            raise RuntimeError("CUDA-capable device(s) is/are busy or unavailable") from None


def count(**amounts):
    """What is recorded counts at each replay."""
    (_RECORDINGS[0].counts if _RECORDINGS else COUNTS).update(amounts)


class Graph:
    is_only_counted = False  # A replay does nothing then, so a long block needs no memory for its temporaries.

    def __init__(self):
        self.calls, self.overwritten, self.created, self.counts = [], [], set(), Counter()

    def note(self, function, arguments, options):
        if is_mutable := _traits(function)[1]:
            written = options.get("out", arguments[0])
            if written.untyped_storage().data_ptr() not in self.created and (
                not self.is_only_counted or written.numel() < 8
            ):
                self.overwritten.append((written, written.clone()))
        result = function(*arguments, **options)
        if not (function.is_view or self.is_only_counted):
            fresh = [] if is_mutable else _tensors(result)
            self.created |= {tensor.untyped_storage().data_ptr() for tensor in fresh}
            self.calls.append(partial(_call_into, fresh, function, arguments, options))
        return result

    def replay(self):
        COUNTS.update(self.counts, replays=1)
        current_stream().put(self._run)

    def _run(self):
        with _disable_current_modes():
            for call in self.calls[: -1 if FAULT == "graph" else 0 if self.is_only_counted else None]:
                call()


def _call_into(results, function, arguments, options):
    for fixed, values in zip(results, _tensors(function(*arguments, **options)), strict=False):
        fixed.copy_(values)


def launch(function, *arguments):
    """A function of host tensors, as one kernel. Like a real one, it does not run while it is recorded."""
    call = partial(function, *(_on_host(value, []) for value in arguments))
    count(operations=1)
    (_RECORDINGS[0].calls.append if _RECORDINGS else current_stream().put)(call)


class _Recorder:
    warming_up = nullcontext

    def record(self, function):
        synchronize()
        _RECORDINGS.append(graph := Graph())
        try:
            result = function()
        finally:
            _RECORDINGS.clear()
        for tensor, before in reversed(graph.overwritten):  # A real recording does none of the work.
            tensor.copy_(before)
        return graph.replay, result


class _Event(Event):
    def wait(self):
        is_of_updater = current_stream() is not main_stream()
        if ("hasty updater" if is_of_updater else "hasty worker") != FAULT:
            super().wait()

    def synchronize(self):
        COUNTS["waits"] += 1
        super().synchronize()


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
        if FAULT in ("kernel", f"kernel {self.device.index}"):
            candidates.grad[:, -1] = 0
        if FAULT == "crash":
            os.abort()

    def sum_runs(self, runs, grads, sums, squares):
        super().sum_runs(runs, grads, sums, squares)
        if FAULT == "last worker" and self.device.index == ACCELERATOR.count() - 1:
            sums.zero_()

    def adagrad_span(self, weights, accumulators, gradients, span, lr):
        def update(weights, accumulators, span, lr, *parts):
            # The span is read once, as a kernel reads it. With a planted fault, a worker may overwrite it meanwhile.
            entries = slice(*span.tolist())
            own = MergedGradients(*(part[entries] for part in parts))
            Kernels.adagrad(self, weights, accumulators, own, lr)

        launch(update, weights, accumulators, span, lr, *gradients)


def _collective(function, arguments):
    """gloo stands in for NCCL. Its work is waited for within the stream, so the host gets one that is done."""
    done = torch.futures.Future()
    done.set_result(None)
    work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
    is_reduction = type(arguments[0]) is list

    def exchange(*plain):
        result = function(*plain)
        torch.distributed.Work.unbox(result[1] if is_reduction else result).wait()

    if not is_reduction:
        count(**{"exchanged bytes": arguments[1].nbytes})
    if _RECORDINGS:  # What is recorded after it runs now, and needs values that are in range.
        exchange(*(_on_host(value, []) for value in arguments))
    launch(exchange, *arguments)
    return (arguments[0], work) if is_reduction else work


def _dispatch(function, arguments, options):
    tensors, target, (name, is_mutable, waits) = [], options.get("device"), _traits(function)
    plain = [_on_host(value, tensors) for value in arguments]
    plain_options = {key: _on_host(value, tensors) for key, value in options.items()}
    devices = {tensor.device for tensor in tensors if type(tensor) is SimulatedTensor}
    if not devices and (target is None or target.type != "sim"):
        return function(*arguments, **options)
    if function.namespace == "c10d":
        return _collective(function, arguments)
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
    _open_context(device if device.type == "sim" else arguments[1].device if name == "copy_" else arguments[0].device)
    plain_options |= {"device": torch.device("cpu")} if "device" in options else {}
    if _RECORDINGS and (waits or device.type == "cpu" or mixes_in_host):
        raise RuntimeError(f"{name} needs the host, and so cannot be recorded")
    is_work = not (function.is_view or name.startswith(("empty", "_unsafe_view")))
    count(operations=is_work)
    is_blocking = mixes_in_host and not (name == "copy_" and any(arguments[2:]))
    COUNTS["blocking copies"] += is_blocking or (device.type == "cpu" and not is_mutable)
    if _RECORDINGS:
        result = _RECORDINGS[0].note(function, plain, plain_options)
    elif is_mutable and not is_blocking:
        current_stream().put(partial(function, *plain, **plain_options))
        return options.get("out", arguments[0])
    else:
        if is_work:  # Its result is needed now, which a real device would spare the host.
            current_stream().drain()
        result = function(*plain, **plain_options)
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
    collectives = "gloo"
    synchronize = staticmethod(synchronize)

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

    def is_in_use(self, number):
        return number in _CONTEXTS

    def lack_of_peer_access(self, numbers):
        return "GPU 0 cannot read the memory of GPU 1" if "SIMULATED_NO_PEERS" in os.environ else None

    def has_fast_links(self, numbers):
        return True

    def map_parts(self, device, size, alignment, trade):
        _open_context(device)
        size += -size % _PAGE
        stride = size + _PAGE + -(size + _PAGE) % math.lcm(_PAGE, alignment)
        os.ftruncate(own := os.memfd_create("simulated card"), size)
        descriptors = [own, *trade(own)]
        room = mmap.mmap(-1, len(descriptors) * stride, flags=mmap.MAP_SHARED | _MAP_NORESERVE)
        memory = torch.frombuffer(room, dtype=torch.uint8).view(len(descriptors), stride)
        for part, descriptor in zip(memory, descriptors, strict=True):
            if FAULT == "peers" and descriptor != own:  # As where an IOMMU swallows what cards send each other.
                continue
            _mmap(part.data_ptr(), stride, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1, 0)
            _mmap(part.data_ptr(), size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0)
        memory[0, :size] = 255  # New memory holds anything.
        return SimulatedTensor(memory, device)

    def side_stream(self):
        return Stream().current

    def event(self, is_shared=False):
        return _Event()

    def open_event(self, handle):
        return _Event(handle)

    def bus(self, device):
        return _Bus(device)

    def kernels(self, device, bf16):
        return _TunedKernels(device, bf16=bf16)

    def recorder(self, for_side_stream=False):
        return _Recorder()

    def using(self, device):
        """torch keeps its dispatch modes by thread."""
        return nullcontext() if threading.current_thread() is threading.main_thread() else _Factories()


if "SIMULATED_UNCHECKED" in os.environ and (first_run := sys.modules.get("kgtrain.checking.first_run")):
    first_run._problem = lambda *_: None
if scratch := sys.modules.get("kgtrain.checking.scratch"):
    # A simulated graph keeps all temporaries of its steps, which would be gigabytes with a trial's usual batches.
    scratch.RECIPE["train.batch_size"] = 256
ACCELERATOR = Simulator()
torch.autograd.set_multithreading_enabled(False)
_Factories().__enter__()
