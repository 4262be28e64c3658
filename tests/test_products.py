"""The register-tiled matrix product, where the processor can run it."""

import pytest
import torch

from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.cpu.products import multiply
from kgtrain.kernels.processor import has_bf16

CPU = torch.device("cpu")


@pytest.mark.skipif(not has_bf16(), reason="needs AVX-512 with bf16")
@pytest.mark.parametrize("bf16", [False, True])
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
