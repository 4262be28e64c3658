"""Small rankings with a slow evaluator's ranks. As a script, it interprets or compiles the counting kernel."""

import json
import sys
from collections import Counter

import numpy as np
import torch
from ranking.test_ties import ENTITIES, RELATIONS, exact_scores, random_case
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kgtrain.kernels import select_rank_counter
from kgtrain.kernels.reference import Kernels
from kgtrain.kernels.types import Band
from kgtrain.kg.graph import KnowledgeGraph, names_array
from kgtrain.ranking.evaluation import Evaluation, Protocol
from kgtrain.ranking.scorer import BlockSizes, Scorer

CPU = torch.device("cpu")
# Like a card's, with several blocks in each direction between two waits.
SIZES = BlockSizes(queries=3, candidates=13, floats=10**6, joined_batches=2, blocks_in_piece=3)


def ranking_case(name, seed, tested=4):
    """A model, its tables, an evaluation, and the ranks that scoring entity by entity in float64 gives."""
    config, model, tables, triples = random_case(name, seed)
    known, ranks = set(map(tuple, triples.tolist())), []
    for side in (0, 1):
        for head, relation, tail in triples[:tested].tolist():
            anchor, answer = (tail, head) if side else (head, tail)
            scores = exact_scores(config, tables, anchor, relation, side)
            ahead = np.where(np.abs(scores - scores[answer]) < 1e-13, 0.5, scores > scores[answer])
            ranks.append(
                1 + sum(ahead[o] for o in range(ENTITIES) if (anchor, relation, o)[:: 1 - 2 * side] not in known)
            )
    names = names_array([str(number) for number in range(ENTITIES)])
    graph = KnowledgeGraph(names, names[:RELATIONS], triples[tested:], test=triples[:tested])
    return model, tables, Evaluation(graph, graph.test, "test", Protocol()), ranks


def counted_grid(kernels, capacity, with_known=True):
    """Four blocks of a grid with ties, cells in doubt, scores that are not finite, and a hub's many known answers."""
    generator, rows, columns = torch.Generator().manual_seed(0), 5, 2500

    def draw(high, *shape):
        return torch.randint(high, shape, generator=generator)

    scores = draw(40, rows, columns) / 4  # Exact in fp32, so no rounding can tell two counters apart.
    scores[0, 7], scores[1, 2400], scores[4, :3] = torch.nan, torch.inf, -torch.inf
    widths = torch.tensor([0, 0.25, 0, 0.5, 0]), torch.tensor([0, 0, 0.25, 0.25, 0.5])
    band = Band(draw(40, rows) / 4, *widths, draw(3, columns).float(), draw(4, rows).int(), draw(4, columns).int())
    known = torch.cat([torch.tensor([7, 9, 2599]), 1 << 32 | draw(2700, 3000), 3 << 32 | draw(2700, 9)]).unique()
    origins = torch.tensor([0, 1, 2, 1, 3]) << 32 | 100
    counter = select_rank_counter(kernels, known[: None if with_known else 0].to(kernels.device))
    counter.start(Band(*(part.to(kernels.device) for part in band)), origins.to(kernels.device), capacity)
    for down in (slice(0, 4), slice(4, 5)):
        for across in (slice(0, 2300), slice(2300, 2500)):
            counter.add(scores[down, across].clone().contiguous().to(kernels.device), down.start, across.start)
    cells = counter.cells_in_doubt()
    return counter.counts.tolist(), None if cells is None else sorted(cells.tolist())


def compare_with_reference(device):
    from kgtrain.kernels.gpu import TritonKernels

    in_doubt = len(counted_grid(Kernels(CPU), 10**5)[1])
    for arguments in ((in_doubt,), (in_doubt - 1,), (10**5, False)):
        assert counted_grid(TritonKernels(device), *arguments) == counted_grid(Kernels(CPU), *arguments)
    for name, seed in (("complex", 3), ("distmult", 0), ("transe_l2", 1), ("transr", 2)):
        model, tables, evaluation, ranks = ranking_case(name, seed, tested=3)
        counts = evaluation.task.count_ahead(Scorer(model, tables, TritonKernels(device), SIZES))
        np.testing.assert_array_equal(evaluation.ranks_from(counts), ranks)


def costs():
    """By the number of blocks that the same scores are cut into: the operations, and the waits among them."""
    from kgtrain.kernels.gpu import TritonKernels

    tally, found = Counter(), {}

    class Launches(TritonKernels):
        def launch(self, *arguments, **constants):
            tally["operations"] += 1
            with _disable_current_modes():
                super().launch(*arguments, **constants)

    class Calls(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls):
            """Skipping it would import it, which takes seconds."""
            return False

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            name = function.overloadpacket.__name__
            # Only the first block allocates the scores.
            tally["operations"] += not (function.is_view or "empty" in name or name == "zeros")
            tally["waits"] += name in ("_local_scalar_dense", "nonzero", "bincount", "repeat_interleave")
            return function(*arguments, **options or {})

    model, tables, evaluation, _ = ranking_case("complex", 2, tested=2)
    for blocks in (1, 1, 4, 12):  # The first fills the caches.
        scorer = Scorer(model, tables, Launches(CPU), BlockSizes(4, -(-ENTITIES // blocks), 10**6, 1, blocks))
        tally.clear()
        with Calls():
            evaluation.task.count_ahead(scorer)
        found[blocks] = dict(tally)
    return found


def compile_for(capability):
    """With the specialisation that a real launch does."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import create_function_from_signature

    from kgtrain.kernels.gpu import TritonKernels

    target = GPUTarget("cuda", capability, 32)
    backend, texts = triton.compiler.make_backend(target), []

    class Compiler(TritonKernels):
        def launch(self, kernel, grid, *arguments, **constants):
            bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **constants)
            options, signature, fixed, attributes = kernel._pack_args(backend, constants, *bound)
            source = triton.compiler.ASTSource(kernel, signature, fixed, attributes)
            compiled = triton.compile(source, target=target, options=options.__dict__)
            assert compiled.asm["cubin"]
            texts.append(compiled.asm["ptx"])

    counted_grid(Compiler(CPU), 1)
    for width in (1, 1024):
        (counter := select_rank_counter(Compiler(CPU), torch.zeros(1, dtype=torch.int64))).start(
            Band(*torch.zeros(4, 1024), *torch.zeros(2, 1024, dtype=torch.int32)), torch.zeros(1, dtype=torch.int64), 1
        )
        counter.add(torch.zeros(1, width), 0, 1 if width == 1 else 0)
    return texts


if __name__ == "__main__":
    if sys.argv[1] == "interpret":
        compare_with_reference(CPU)
        print(json.dumps(costs()))
    else:
        print(json.dumps({"ptx": compile_for(int(sys.argv[1]))}))
