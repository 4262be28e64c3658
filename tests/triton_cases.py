"""Checks of the Triton kernels against the reference. As a script, it interprets them or compiles them for a card."""

import itertools
import sys

import torch
from steps import make_worker

from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.gpu import TritonKernels
from kgtrain.kernels.reference import Kernels
from kgtrain.kernels.types import Comparator, Contrast, Loss, MergedGradients, RowRules, Rows, Uses, ValueAndGrad

_SMALL = "train.batch_size=4", "negatives.chunk=2", "negatives.count=3"
_ADVERSARIAL = "loss.name=logsigmoid loss.adversarial_temperature=0.7"
# Between them, these take every branch of the kernels that look rows up and build queries.
BLOCKS = [
    "model.name=complex model.reciprocal=false loss.relation_weight=0.5 model.dropout=0.2 train.optimizer=adagrad",
    f"model.name=distmult model.dim=9 {_ADVERSARIAL} penalty.name=lp penalty.negatives=true train.repeats=separate",
    "model.name=simple model.reciprocal=false loss.relation_weight=0.5 model.score_clamp=0.1 penalty.distinct=true",
    "model.name=transe_l1 model.reciprocal=false loss.name=hinge loss.pairwise=true penalty.name=lp penalty.p=2",
    "model.name=transe_l2 model.dim=1031 loss.relation_weight=0.5 penalty.name=lp penalty.p=2.5 train.repeats=separate",
    f"model.name=rotate model.reciprocal=false model.dropout=0.2 {_ADVERSARIAL}",
    "model.name=rescal model.dropout=0.2",
    "model.name=transr",
    "model.name=complex negatives.count=all data.type_separator=:: penalty.name=none",
]


def _flow(device, *shape):
    return ValueAndGrad(torch.randn(shape).to(device), torch.randn(shape).to(device))


def _distances(kernels, comparator):
    queries, candidates, scores = (_flow(kernels.device, 2, *shape) for shape in ((19, 70), (35, 70), (19, 35)))
    if comparator is not Comparator.L2:  # Whose distance of 0 is all rounding.
        candidates.value[0, 0] = queries.value[0, 0]
    kernels.compare(comparator, queries.value, candidates.value, scores.value)
    kernels.compare_backward(comparator, queries, candidates, scores)
    return scores.value, queries.grad, candidates.grad


def _loss(kernels, kind, has_answer_scores=True):
    """Of the last six of eight examples, with more candidates than fit in one block."""
    device, count = kernels.device, 2100
    positive, negative = _flow(device, 2, 3), _flow(device, 2, 3, count)
    candidates = torch.randint(-1, 9, (2, count)) if has_answer_scores else torch.arange(count).repeat(2, 1)
    if has_answer_scores:
        candidates[1] = 0  # All that an answer of 0 has is masked.
    parts = torch.tensor([5, 5, 1, 2, 3, 0, 1, 0]), candidates, torch.randn(2, count), torch.rand(8)
    contrast = Contrast(*(part.to(device) for part in parts))
    kernels.loss(kind, positive if has_answer_scores else None, negative, contrast, 2)
    return kernels.tally.sum(), positive.grad, negative.grad


def _update(kernels, per_coordinate, separate, in_place):
    """The runs of the two frequent ids cover whole windows, and begin and end inside others."""
    device, width = kernels.device, 530
    table = torch.randn(9, width).to(device), torch.rand(9, width if per_coordinate else 1).to(device)
    ids = torch.tensor([0] * 3 + [4] * 200 + [5] * 60 + [7])[torch.randperm(264)].to(device)
    uses = Uses(ids, torch.tensor(0.1).to(device), torch.tensor(0).to(device))
    rules = RowRules(square_width=table[1].shape[1] * separate)
    lookup = kernels.lookup(kernels, Buffers(device), rules, Rows(table[0], ids), uses, table)
    lookup.grads.copy_(torch.randn(len(ids), width) / 8)
    if in_place:
        lookup.update()
    else:
        kernels.adagrad(*table, lookup.merged(), 0.1)
    return table


def _update_span(kernels):
    """Entries 1 to 3 of five, of which one is skipped."""
    table = [part.to(kernels.device) for part in (torch.randn(9, 40), torch.rand(9, 1))]
    parts = (
        torch.tensor([2, 5, -1, 0, 7]),
        torch.randn(5, 40),
        torch.empty(5, 0),
        torch.tensor([1, 4]),
        torch.tensor(0.1),
    )
    *gradients, span, lr = (part.to(kernels.device) for part in parts)
    kernels.adagrad_span(*table, MergedGradients(*gradients), span, lr)
    return table


def _gather(kernels):
    table, out = torch.randn(5, 1030).to(kernels.device), torch.empty(3, 1030).to(kernels.device)
    kernels.gather(table, torch.tensor([4, 0, -1]).to(kernels.device), out)
    return out[:2]


def _block(kernels, data, recipe):
    """Two steps that are drawn and sorted together, each in two pieces. One is enough for very wide rows."""
    worker, tables = make_worker(data, kernels, *_SMALL, *recipe.split())
    worker.step.pieces = worker.sampler.layout.pieces(2)
    return worker.run(range(1 if worker.model.dim > 1000 else 2))[0].loss, tables


def cases(data):
    flags = list(itertools.product((False, True), repeat=2))
    losses = [Loss("hinge" if hinge else "logsigmoid", pairs, 0.5, 0.7, 0.3, 1.5) for hinge, pairs in flags]
    yield from ((_distances, comparator) for comparator in (Comparator.L1, Comparator.L2, Comparator.MODULUS))
    yield from ((_loss, kind) for kind in (Loss("softmax"), *losses))
    yield _loss, Loss("softmax", offset=0.3, bound=1.5), False
    yield from ((_update, *choice) for choice in itertools.product((False, True), repeat=3))
    yield from ((_update_span,), (_gather,))
    yield from ((_block, data, recipe) for recipe in BLOCKS)


def compare_with_reference(device, data):
    """Gives the number of cases."""
    for function, *arguments in (every := list(cases(data))):
        results = []
        for kernels in (TritonKernels(device), Kernels(torch.device("cpu"))):
            torch.manual_seed(0)
            results.append(function(kernels, *arguments))
        note = f"{function.__name__}{arguments}: {{}}".format
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4, check_device=False, msg=note)
    return len(every)


class Compiler(TritonKernels):
    """Builds each kernel with the argument types that it is launched with, and runs nothing."""

    capability = None

    def launch(self, kernel, grid, *arguments, num_warps=4, **constants):
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.runtime.jit import mangle_type

        given = dict(zip(kernel.arg_names, arguments, strict=False))
        constants |= {name: None for name, value in given.items() if value is None}
        signature = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in kernel.arg_names}
        source, target = triton.compiler.ASTSource(kernel, signature, constants), GPUTarget("cuda", self.capability, 32)
        assert triton.compile(source, target=target, options={"num_warps": num_warps}).asm["cubin"]
        print(f"{kernel.fn.__module__}.{kernel.fn.__name__}")


if __name__ == "__main__":
    command, folder = sys.argv[1:3]
    if command == "compile":
        Compiler.capability = int(sys.argv[3])
        for case, *values in cases(folder):
            case(Compiler(torch.device("cpu")), *values)
        _block(Compiler(torch.device("cpu"), bf16=True), folder, BLOCKS[0])
    else:
        print(compare_with_reference(torch.device("cpu"), folder))
