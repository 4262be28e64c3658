"""Checks of the Triton kernels against the reference. As a script, it interprets them or compiles them for sm_90."""

import itertools
import sys

import torch
from steps import make_worker, step_once

from kgtrain.kernels.gpu import TritonKernels
from kgtrain.kernels.reference import Kernels
from kgtrain.kernels.types import Comparator, Contrast, Flow, Loss


def _flow(device, *shape):
    return Flow(torch.randn(shape).to(device), torch.randn(shape).to(device))


def _distances(kernels, comparator):
    queries, candidates, scores = (_flow(kernels.device, 2, *shape) for shape in ((19, 70), (35, 70), (19, 35)))
    candidates.value[0, 0] = queries.value[0, 0]
    kernels.compare(comparator, queries.value, candidates.value, scores.value)
    kernels.compare_backward(comparator, queries, candidates, scores)
    return scores.value, queries.grad, candidates.grad


def _loss(kernels, kind):
    device = kernels.device
    positive, negative = _flow(device, 2, 3), _flow(device, 2, 3, 600)
    candidates = torch.randint(-1, 9, (2, 600))
    candidates[1] = 0  # All that an answer of 0 has is masked.
    parts = torch.tensor([[1, 2, 3], [0, 1, 0]]), candidates, torch.randn(2, 600), torch.rand(2, 3)
    value = kernels.loss(kind, positive, negative, Contrast(*(part.to(device) for part in parts)))
    return value, positive.grad, negative.grad


def _update(kernels, per_coordinate, separate):
    device = kernels.device
    weights, accumulators = torch.randn(9, 530).to(device), torch.rand(9, 530 if per_coordinate else 1).to(device)
    ids, grads = torch.tensor([4, 0, 4, 7, 4, 0]).to(device), torch.randn(6, 530).to(device)
    merged = kernels.merge(ids, grads, accumulators.shape[1] * separate)
    kernels.adagrad(weights, accumulators, merged, 0.1)
    return merged.ids, weights, accumulators


def _step(kernels, data, model):
    worker, tables = make_worker(data, kernels, f"model.name={model}")
    return step_once(worker, 0.1)[0], tables


def kernel_cases():
    flags = list(itertools.product((False, True), repeat=2))
    losses = [Loss("softmax"), *(Loss("hinge" if hinge else "logsigmoid", pairs, 0.5, 0.7) for hinge, pairs in flags)]
    yield from ((_distances, comparator) for comparator in (Comparator.L1, Comparator.MODULUS))
    yield from ((_loss, kind) for kind in losses)
    yield from ((_update, *pair) for pair in flags)


def compare_with_reference(device, data, models):
    """Gives the number of cases."""
    cases = [*kernel_cases(), *((_step, data, model) for model in models)]
    for function, *arguments in cases:
        results = []
        for kernels in (TritonKernels(device), Kernels(torch.device("cpu"))):
            torch.manual_seed(0)
            results.append(function(kernels, *arguments))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4, check_device=False)
    return len(cases)


class Compiler(TritonKernels):
    """Builds each kernel with the argument types that it is launched with, and runs nothing."""

    def launch(self, kernel, grid, *arguments, **constants):
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.runtime.jit import mangle_type

        signature = dict(zip(kernel.arg_names, map(mangle_type, arguments), strict=False))
        source = triton.compiler.ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
        assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
        print(f"{kernel.fn.__module__}.{kernel.fn.__name__}")


if __name__ == "__main__":
    if sys.argv[1] == "compile":
        for case, *values in kernel_cases():
            case(Compiler(torch.device("cpu")), *values)
    else:
        print(compare_with_reference(torch.device("cpu"), sys.argv[2], ["rotate"]))
