"""A real card, whose update forgets the whole windows of a frequent id."""

from kgtrain.devices.cuda_runtime import Cuda
from kgtrain.kernels.gpu import TritonKernels, rows


class WrongKernels(TritonKernels):
    def launch(self, kernel, grid, *arguments, **constants):
        if kernel is not rows.sum_windows:
            super().launch(kernel, grid, *arguments, **constants)


class Faulty(Cuda):
    def kernels(self, device, bf16):
        return WrongKernels(device, bf16=bf16)


ACCELERATOR = Faulty()
