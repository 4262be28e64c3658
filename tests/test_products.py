"""The register-tiled matrix product. Its bf16 form needs a processor that has the instruction."""

import pytest
import torch
from support import run

from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.cpu.llvm import targets
from kgtrain.kernels.cpu.products import multiply

CPU = torch.device("cpu")


@pytest.mark.parametrize("bf16", [False, True][: 1 + targets("avx512bf16")])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 1, 1), (7, 33, 17), (50, 1100, 70), (200, 400, 200)])
def test_products_of_any_shape_and_layout(bf16, rows, depth, columns):
    generator = torch.Generator().manual_seed(0)
    # Small whole numbers are exact in bf16 too.
    left, right = (
        torch.randint(-4, 5, (2, *shape), generator=generator).float() for shape in ((rows, depth), (depth, columns))
    )
    left[1, 0, 0] = torch.nan
    for first in (left, left.mT.contiguous().mT):
        for second in (right, right.mT.contiguous().mT):
            multiply(first, second, out := torch.empty(2, rows, columns), Buffers(CPU), bf16=bf16)
            torch.testing.assert_close(out, left @ right, rtol=0, atol=0, equal_nan=True)


def test_instructions_follow_numbas_target_and_not_the_processor():
    script = """
import torch
from kgtrain.kernels import processor
processor._description = lambda: frozenset({"AuthenticAMD", "avx512f", "avx512_bf16"})
from kgtrain.kernels.cpu import LANES, CpuKernels
torch.set_num_threads(1)
CpuKernels(torch.device("cpu")).matmul(torch.ones(1, 2, 3), torch.ones(1, 3, 2), out := torch.empty(1, 2, 2))
print(LANES, out.sum().item())
"""
    assert run(script, module=("-c",), environment={"NUMBA_CPU_NAME": "generic"}, fresh=True).out == "8 12.0\n"
