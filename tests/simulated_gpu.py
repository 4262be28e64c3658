"""Two make-believe GPUs whose tensors hold real values. Importing this module takes over the process's torch.

As on CUDA, mixing devices raises and so does `.numpy()`. `COUNTS` has the transfers and the host's waits.
"""

import os
from collections import Counter
from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from kgtrain.kernels.bus import Bus

_setup_privateuseone_for_python_backend("sim")
COUNTS = Counter()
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


def _count_transfer(values, source, target):
    if source != target:
        direction = "download" if target.type == "cpu" else "upload"
        COUNTS.update({f"{direction}s": 1, f"{direction} bytes": values.numel() * values.element_size()})


def _dispatch(function, arguments, options):
    tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
    devices = {tensor.device for tensor in tensors if isinstance(tensor, SimulatedTensor)}
    target, name = options.get("device"), function.overloadpacket.__name__
    if not devices and (target is None or target.type != "sim"):
        return function(*arguments, **options)
    if name == "_to_copy":
        _count_transfer(arguments[0], arguments[0].device, target or arguments[0].device)
    elif name == "copy_":
        _count_transfer(arguments[1], arguments[1].device, target := arguments[0].device)
    elif len(devices) > 1 or (devices and any(tensor.device.type == "cpu" and tensor.dim() for tensor in tensors)):
        raise RuntimeError(f"{name} got tensors on {[str(tensor.device) for tensor in tensors]}")
    is_masked = name.startswith("index") and any(tensor.dtype == torch.bool for tensor in tensors[1:])
    COUNTS["waits"] += is_masked or any(word in name for word in _WAITS)
    device = target or devices.pop()
    plain, plain_options = tree_map_only(SimulatedTensor, lambda tensor: tensor.host, (arguments, options))
    result = function(*plain, **plain_options | ({"device": torch.device("cpu")} if "device" in options else {}))
    if device.type == "cpu":
        return result
    wrapped = tree_map_only(torch.Tensor, lambda values: SimulatedTensor(values, device), result)
    return return_and_correct_aliasing(function, arguments, options, wrapped) if tensors else wrapped


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        return _dispatch(function, arguments, options or {})


class Simulator:
    def count(self):
        return 2

    def device(self, number):
        return torch.device("sim", number)

    def name(self, number):
        return "simulated"

    def free_memory(self, number):
        return int(os.environ.get("SIMULATED_GPU_BYTES", 80 * 10**9))

    def bus(self, device):
        return Bus(device)

    def using(self, device):
        return nullcontext()


ACCELERATOR = Simulator()
torch.autograd.set_multithreading_enabled(False)
_Factories().__enter__()
