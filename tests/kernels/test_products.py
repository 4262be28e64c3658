"""Matrix products: the register-tiled one, whose bf16 form needs the instruction, and the one in bf16 on a card."""

import pytest
import torch
from support import run
from torch.utils._python_dispatch import TorchDispatchMode

from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.cpu.llvm import targets
from kgtrain.kernels.cpu.products import multiply
from kgtrain.kernels.reference import Kernels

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


def test_a_card_is_asked_for_fp32_results_of_bf16_factors_in_one_call():
    """`meta` checks the shapes and the types as CUDA does. The processor has no such product."""
    calls = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            calls.append(function)
            return function(*arguments, **options or {})

    kernels = Kernels(CPU, bf16=True)
    kernels.device = torch.device("cuda", 0)
    left, right = (torch.empty(2, rows, 5, dtype=torch.bfloat16, device="meta") for rows in (3, 4))
    operands = left, right.mT, torch.empty(2, 3, 4, device="meta")
    with Noting():
        kernels.matmul(*operands)
    assert calls == [torch.ops.aten.bmm.dtype_out]


@pytest.mark.gpu
@pytest.mark.parametrize("chunks", [1, 3])  # cuBLAS has another routine for a single product.
def test_a_card_does_not_round_the_results_of_bf16_factors(chunks):
    if torch.cuda.get_device_capability(0) < (8, 0):
        pytest.skip("needs a card with bf16")
    card, generator = torch.device("cuda", 0), torch.Generator().manual_seed(0)
    # The factors are exact in bf16, and their sums only in fp32.
    left, right = (torch.randint(0, 100, (chunks, *shape), generator=generator) for shape in ((7, 200), (200, 17)))
    for first in (left, left.mT.contiguous().mT):
        for second in (right, right.mT.contiguous().mT):
            out = torch.full((chunks, 7, 17), torch.nan, device=card)
            Kernels(card, bf16=True).matmul(first.to(card, torch.bfloat16), second.to(card, torch.bfloat16), out)
            assert torch.equal(out.cpu(), (left @ right).float())


def test_instructions_follow_numbas_target_and_not_the_processor():
    script = """
import torch
from kgtrain.devices import processor
processor._description = lambda: frozenset({"AuthenticAMD", "avx512f", "avx512_bf16"})
from kgtrain.kernels.cpu import LANES, CpuKernels
torch.set_num_threads(1)
CpuKernels(torch.device("cpu")).matmul(torch.ones(1, 2, 3), torch.ones(1, 3, 2), out := torch.empty(1, 2, 2))
print(LANES, out.sum().item())
"""
    assert run(script, module=("-c",), environment={"NUMBA_CPU_NAME": "generic"}, fresh=True).out == "8 12.0\n"
