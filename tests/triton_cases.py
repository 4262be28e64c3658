"""Checks of the Triton kernels against the reference. As a script, it interprets them or compiles them for a card.

The script prints its findings as JSON.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial

import torch
import triton
from steps import make_worker
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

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
    "model.name=tucker model.relation_dim=3 model.reciprocal=false penalty.name=lp penalty.p=2",
    "model.name=transr model.relation_dim=7 model.dropout=0.2 model.reciprocal=false penalty.name=n3",
    # No kernel covers this, so it takes the way of a user's own model.
    "model.name=transr negatives.count=all model.dropout=0.2",
    "model.name=complex negatives.count=all data.type_separator=:: penalty.name=none",
]
_IN_BF16 = BLOCKS[0], BLOCKS[6]  # One for each kernel that builds queries.
_TWO_CHUNKS = "train.batch_size=70 negatives.chunk=35"
MATRICES = [
    f"model.name=rescal model.dim=130 {_TWO_CHUNKS} model.reciprocal=false model.dropout=0.2",
    f"model.name=transr model.dim=70 model.relation_dim=20 {_TWO_CHUNKS} penalty.name=lp penalty.negatives=true",
    "model.name=transr model.dim=20 model.relation_dim=70 train.batch_size=4 negatives.chunk=2 penalty.name=none",
]
# Shapes of real runs. How many registers a kernel needs depends on what its rows' widths are multiples of.
FULL_SIZE = [
    "model.name=rotate model.dim=400",
    "model.name=rescal model.dim=200 model.reciprocal=false",
    "model.name=transr model.dim=200",
]
# These fill their registers. Others may use a stack without spilling, as the sine of a huge angle does.
_TILED = "distances.", "bilinear.", "projections."


def _flow(device, *shape):
    return ValueAndGrad(torch.randn(shape).to(device), torch.randn(shape).to(device))


def _distances(kernels, comparator, size=19, count=35):
    queries, candidates, scores = (
        _flow(kernels.device, 2, *shape) for shape in ((size, 70), (count, 70), (size, count))
    )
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


def _matrices(kernels, data, recipe):
    """One step of two chunks, in which each of a product's axes has several tiles and ends inside one."""
    worker, tables = make_worker(data, kernels, "negatives.count=3", "loss.name=logsigmoid", *recipe.split())
    assert bool(worker.step.form) == isinstance(kernels, TritonKernels)
    for table in tables.values():
        table.weights.mul_(0.3)  # Or the sigmoids would be flat.
    # The loss and the update have cases of their own, and would take most of the interpreter's time here.
    kernels.loss, gradients = partial(Kernels.loss, kernels), []
    for table in worker.step.tables.values():
        table.update = lambda lookup, stored: gradients.append(lookup.grads * worker.config.train.batch_size)
    return worker.run(range(1))[0].loss, gradients


def cases(data):
    flags = list(itertools.product((False, True), repeat=2))
    losses = [Loss("hinge" if hinge else "logsigmoid", pairs, 0.5, 0.7, 0.3, 1.5) for hinge, pairs in flags]
    yield from ((_distances, comparator) for comparator in (Comparator.L1, Comparator.L2, Comparator.MODULUS))
    yield _distances, Comparator.L1, 1, 1  # A launch makes a constant of any 1.
    yield from ((_loss, kind) for kind in (Loss("softmax"), *losses))
    yield _loss, Loss("softmax", offset=0.3, bound=1.5), False
    yield from ((_update, *choice) for choice in itertools.product((False, True), repeat=3))
    yield from ((_update_span,), (_gather,))
    yield from ((_block, data, recipe) for recipe in BLOCKS)
    yield from ((_matrices, data, recipe) for recipe in MATRICES)


def _name(kernel):
    return f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"


def mismatches(device, data, tuned=TritonKernels):
    """By case, how the kernels' results differ from the reference's."""
    found = {}
    for function, *arguments in cases(data):
        name, results = f"{function.__name__}{arguments}", []
        try:
            for kernels in (tuned(device), Kernels(torch.device("cpu"))):
                torch.manual_seed(0)
                results.append(function(kernels, *arguments))
            torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4, check_device=False)
        except Exception as error:
            found[name] = f"{type(error).__name__}: {error}"
    return found


def interpret(data):
    launched, patched, patch = set(), {}, interpreter._patch_lang

    def patch_once(function):
        """The interpreter patches Triton's language anew for each call of a helper, which is slow."""
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    interpreter._patch_lang = patch_once
    # It would also work out whether each integer overflows, and then not look at the result.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    class Noting(TritonKernels):
        def launch(self, kernel, *arguments, **constants):
            launched.add(_name(kernel))
            patched.clear()  # Each launch undoes its patches.
            super().launch(kernel, *arguments, **constants)

    return {"mismatches": mismatches(torch.device("cpu"), data, Noting), "kernels": sorted(launched)}


class _AbsentCard:
    """All that Triton asks of its driver in order to compile."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # Triton keeps the compiled kernels by device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


class Compiler(TritonKernels):
    """Goes through a real launch, which specialises on alignments and on sizes, and stops short of running it."""

    def __init__(self, built, *, bf16=False, only=""):
        super().__init__(torch.device("cpu"), bf16=bf16)
        self.built, self.only = built, only

    def launch(self, kernel, grid, *arguments, **constants):
        if _name(kernel).startswith(self.only):
            self.built[kernel.warmup(*arguments, grid=grid, **constants)] = _name(kernel)


def _spills(compiled):
    """Whether it keeps values in memory for want of registers. The assembler spills a word or two by choice."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1]) > 8


def _compile_block(data, recipe, bf16):
    """Gives the variants that warming up builds, and those that only later steps need."""
    worker, _ = make_worker(data, Compiler(built := {}, bf16=bf16), *_SMALL, *recipe.split())
    worker.step.pieces = worker.sampler.layout.pieces(2)
    worker.warm_up()
    early = dict(built)
    worker.run(range(4))
    return early, [name for compiled, name in built.items() if compiled not in early]


def compile_for(capability, data):
    triton.runtime.driver.set_active(_AbsentCard(capability))
    built, late, full_size = {}, [], {}
    for function, *arguments in cases(data):
        if function not in (_block, _matrices):  # Whole steps follow.
            function(Compiler(built), *arguments)
    for recipe, bf16 in [*((recipe, False) for recipe in BLOCKS), *((recipe, True) for recipe in _IN_BF16)]:
        early, others = _compile_block(data, recipe, bf16)
        built, late = built | early, late + others
    for recipe in FULL_SIZE:
        shape = "train.batch_size=400", "negatives.chunk=200", "negatives.count=200"
        make_worker(data, Compiler(full_size, only=_TILED), *shape, *recipe.split())[0].run(range(1))
    return {
        "kernels": sorted(set(built.values())),
        "built_late": late,
        "spilling": [name for compiled, name in full_size.items() if _spills(compiled)],
        "shared_bytes": max(compiled.metadata.shared for compiled in built | full_size),
    }


if __name__ == "__main__":
    command, folder = sys.argv[1:3]
    print(json.dumps(compile_for(int(sys.argv[3]), folder) if command == "compile" else interpret(folder)))
