"""Training and ranking speed, beside other tools and beside the processor's limits. Run nothing else meanwhile."""

import json
import re
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numba
import numpy as np
import torch
import workload
from common import KGTRAIN, NO_RANKING, ONE_WORKER, ROOT, best_times, data, dglke_train, main, peer, report, run, train

import kgtrain
from kgtrain.config.schema import DataConfig
from kgtrain.data.loading import load_graph
from kgtrain.devices.processor import has_bf16, threads
from kgtrain.kernels import select_kernels
from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.cpu import products
from kgtrain.kernels.cpu import rows as row_kernels
from kgtrain.kernels.cpu.lanes import LANES, splat, total
from kgtrain.kernels.cpu.lookup import arrays
from kgtrain.ranking.evaluation import Evaluation, Protocol
from kgtrain.ranking.scorer import Scorer
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.snapshots import saved_model
from kgtrain.training.recipe import build_model
from kgtrain.training.worker import Worker

CPU = torch.device("cpu")
# The models whose step is three matrix products and little else.
PRODUCT_MODELS = "ComplEx", "DistMult", "TransE_l2"
# Enough for some seconds of DGL-KE.
THEIR_STEPS = {"TransE_l1": 50, "RotatE": 4, "TransR": 3, "RESCAL": 4}
SOFTMAX = (
    "loss.name=softmax",
    "negatives.count=1000",
    "negatives.chunk=1000",
    "penalty.name=n3",
    "penalty.negatives=false",
)


def _our_rate(model: str, cores: int, *overrides: str) -> float:
    chosen = workload.settings(model, f"train.steps={400 * cores}", f"parallel.workers={cores}", *overrides)
    return train("--data", data("fb15k-237"), "parallel.devices=cpu", *chosen, cores=cores).json["examples_per_second"]


def _against_dglke(models: Iterable[str]) -> None:
    for model in models:
        limit = sum(_step_and_limit(model)[1:]) if model in PRODUCT_MODELS else None
        for cores in (1, 2):
            steps = THEIR_STEPS.get(model, 150)
            seconds = dglke_train(*workload.flags(model), "--max_step", steps, "--no_save_emb", cores=cores)
            theirs, ours = cores * steps * 1000 / seconds, _our_rate(model, cores)
            report(f"{model}, {cores} cores", dglke=round(theirs), kgtrain=round(ours), ratio=ours / theirs)
            if limit:
                report("  with nothing but the products, gather and update", ratio=cores * 1000 / limit / theirs)
                if has_bf16():
                    report("  in bf16", ratio=_our_rate(model, cores, "train.precision=bf16") / theirs)


def dglke() -> None:
    """Examples/s on the speed workload, on one core and on two: ComplEx, DistMult and TransE L2."""
    _against_dglke(PRODUCT_MODELS)


def dglke_others() -> None:
    """The same for TransE L1, RotatE, TransR and RESCAL."""
    _against_dglke(model for model in workload.RECIPES if model not in PRODUCT_MODELS)


def biggraph() -> None:
    """ComplEx with a softmax and no penalty, on two cores. Its second epoch counts, and an edge is two examples."""
    settings = {
        "entity_path": "graph",
        "edge_paths": ["edges"],
        "checkpoint_path": "model",
        "entities": {"all": {"num_partitions": 1}},
        "relations": [{"name": "all", "lhs": "all", "rhs": "all", "operator": "complex_diagonal"}],
        "dynamic_relations": True,
        "dimension": 400,
        "global_emb": False,
        "comparator": "dot",
        "loss_fn": "softmax",
        "batch_size": 1000,
        "num_batch_negs": 0,
        "num_uniform_negs": 200,
        "num_epochs": 2,
        "workers": 2,
        "lr": 0.1,
        "eval_fraction": 0,
        "hogwild_delay": 0,
    }
    Path("pbg.py").write_text(f"def get_torchbiggraph_config():\n    return {settings!r}\n")
    columns = "--lhs-col=0", "--rel-col=1", "--rhs-col=2"
    run([peer("PEERS_ENV", "torchbiggraph_import_from_tsv"), *columns, "pbg.py", data("fb15k-237") / "train.txt"])
    log = run(["sh", "-c", '"$0" pbg.py 2>&1', peer("PEERS_ENV", "torchbiggraph_train")], 2, OMP_NUM_THREADS="1").out
    edges, seconds = re.findall(r"(?:Trained|Processed) (\d+) edges in ([\d.]+) s", log)[-1]
    theirs, ours = 2 * int(edges) / float(seconds), _our_rate("ComplEx", 2, "loss.name=softmax", "penalty.name=none")
    report("two cores", biggraph=round(theirs), kgtrain=round(ours), ratio=ours / theirs)
    report("  with nothing but the products", ratio=_rate_of_products(2) / theirs)


def _rate_of_products(cores: int) -> float:
    """Examples/s on the speed workload if all else were free, and no core slowed another."""
    with threads(1):
        return cores * 1000 / _workload_products()


@numba.njit
def _multiply_adds(rounds: int, factor: np.float32) -> np.float32:
    """Ten a round, on whole vectors that stay in registers and do not wait for one another."""
    by = splat(factor)
    a, b, c, d, e = splat(0), splat(1), splat(2), splat(3), splat(4)
    f, g, h, i, j = splat(5), splat(6), splat(7), splat(8), splat(9)
    for _ in range(rounds):
        a, b, c, d, e = a * by + by, b * by + by, c * by + by, d * by + by, e * by + by
        f, g, h, i, j = f * by + by, g * by + by, h * by + by, i * by + by, j * by + by
    return total(a + b + c + d + e + f + g + h + i + j)


def _products(chunks: int, rows: int, columns: int, *, backward: bool, width: int = 400, repeats: int = 10) -> float:
    """Seconds for the scores' product, and its two gradients, in the fastest of torch, NumPy, oneDNN and kgtrain."""
    buffers = Buffers(CPU)  # They are in huge pages, as a step's are.
    queries = buffers.with_grad("queries", chunks, rows, width)
    candidates = buffers.with_grad("candidates", chunks, columns, width)
    scores = buffers.with_grad("scores", chunks, rows, columns)
    for factor in (queries.value, candidates.value, scores.grad):
        factor.normal_()
    cases = [(queries.value, candidates.value.mT, scores.value)]
    if backward:
        cases += [(scores.grad, candidates.value, queries.grad), (scores.grad.mT, queries.value, candidates.grad)]
    packed = [
        [(a.contiguous().to_mkldnn(), b.T.contiguous().to_mkldnn()) for a, b in zip(*case[:2], strict=True)]
        for case in cases
    ]
    times = best_times(
        lambda: [torch.bmm(left, right, out=out) for left, right, out in cases],
        lambda: [np.matmul(left.numpy(), right.numpy(), out=out.numpy()) for left, right, out in cases],
        lambda: [torch.nn.functional.linear(*pair) for pairs in packed for pair in pairs],
        lambda: [products.multiply(*case, buffers, bf16=False) for case in cases],
        repeats=repeats,
    )
    return min(times)


def _workload_products() -> float:
    """Seconds for five chunks: at once, or as five times one chunk that stays in the cache."""
    return min(_products(5, 200, 200, backward=True), 5 * _products(1, 200, 200, backward=True))


@numba.njit
def _visit_rows(
    weights: np.ndarray, accumulators: np.ndarray, ids: np.ndarray, updated: np.ndarray, room: np.ndarray
) -> None:
    """Gather as many rows as fit the room, and update them at once, with themselves as gradients and at rate 0."""
    no_squares = np.empty((len(room), 0), np.float32)
    for start in range(0, len(ids), len(room)):
        row_kernels.gather(weights, ids[start : start + len(room)], room)
        row_kernels.adagrad(weights, accumulators, updated[start : start + len(room)], room, no_squares, 0.0)


def _gather_and_update(worker: Worker, steps: range) -> float:
    """Seconds a step to copy the row of each use out of the worker's tables, and to update each distinct row once.

    No gradient is summed. It is the fastest of torch and of kgtrain's kernels, and those either take all of a table's
    uses at once, or so few that their rows stay in the cache for the update.
    """
    lookups, buffers = [], Buffers(CPU)
    for batch in worker.sampler.batches(steps):
        for name, store in worker.stores.items():
            ids = batch.ids(name).numpy()
            distinct, first_uses = np.unique(ids, return_index=True)
            updated = np.full_like(ids, -1)
            updated[first_uses] = distinct
            room = buffers.get(name, len(ids), store.data.weights.shape[1])
            lookups.append((store.data, ids, updated, torch.from_numpy(distinct), room))

    def in_torch() -> None:  # It is spared the accumulators.
        for table, ids, _, distinct, room in lookups:
            torch.index_select(table.weights, 0, torch.from_numpy(ids), out=room)
            table.weights.index_add_(0, distinct, room[: len(distinct)], alpha=0)

    def in_numba(most: int | None) -> None:
        for arguments in calls[most]:
            _visit_rows(*arguments)

    calls = {
        most: [(*arrays(*table), ids, updated, room[:most].numpy()) for table, ids, updated, _, room in lookups]
        for most in (None, worker.sampler.chunk_size)
    }
    return min(best_times(in_torch, *(partial(in_numba, most) for most in calls), repeats=2)) / len(steps)


def _step_and_limit(model: str) -> tuple[float, float, float]:
    """Seconds on one core: a step of the speed workload, its bare products, and its bare gather and update."""
    with threads(1), workload.ready_workers(workload.settings(model, *ONE_WORKER)) as worker:
        assert isinstance(worker, Worker)
        steps, rounds = range(64), []
        for _ in range(4):  # They take turns, so that a noisy spell meets all.
            whole = best_times(lambda: worker.run(steps), repeats=2)[0] / len(steps)
            rounds.append((whole, _workload_products(), _gather_and_update(worker, steps)))
    whole, bare_products, bare_rows = map(min, zip(*rounds, strict=True))
    return whole, bare_products, bare_rows


def step() -> None:
    """A step of the speed workload against its bare products, gather and update, on one core."""
    for model in PRODUCT_MODELS:
        whole, bare_products, bare_rows = (1e3 * seconds for seconds in _step_and_limit(model))
        ratio = whole / (bare_products + bare_rows)
        report(model, step_ms=whole, products_ms=bare_products, gather_and_update_ms=bare_rows, ratio=ratio)


def _against_products(name: str, settings: list[str], steps: int, *shape: int, width: int = 400) -> None:
    with workload.ready_workers(settings) as worker_group:
        whole = bare = float("inf")
        for _ in range(3):  # They take turns, so that a noisy spell meets both.
            whole = min(whole, best_times(lambda: worker_group.run(range(steps)), repeats=2)[0] / steps)
            bare = min(bare, _products(*shape, width=width, backward=True, repeats=min(10, steps)))
    gflops = 6 * width * float(np.prod(shape)) / bare / 1e9
    report(name, step_ms=1e3 * whole, products_ms=1e3 * bare, ratio=whole / bare, products_gflops=gflops)


def limits() -> None:
    """Larger steps against their bare matrix products, on one core. A distance's, against the vector rate."""
    with threads(1):
        _against_products("softmax step", workload.settings("ComplEx", *ONE_WORKER, *SOFTMAX), 32, 1, 1000, 1000)
        for model in ("complex", "rescal"):
            dense = f"model.name={model}", "model.dim=200", "negatives.count=all", "loss.relation_weight=0"
            # A batch has 1024 examples, and 14,505 entities have a training triple.
            _against_products(
                f"all entities, {model}", [*dense, "train.precision=fp32", *ONE_WORKER], 2, 1, 1024, 14505, width=200
            )
        each = best_times(lambda: _multiply_adds(10**7, np.float32(0.5)), repeats=10)[0] / 10**8
        report("vector rate", billion_multiply_adds=1e-9 / each, gflops=2e-9 * LANES / each)
        for model in ("TransE_l1", "RotatE"):
            with workload.ready_workers(workload.settings(model, *ONE_WORKER)) as worker_group:
                whole = best_times(lambda: worker_group.run(range(20)))[0] / 20
            report(model, step_ms=1e3 * whole, multiply_adds_per_vector=whole / each / (1000 * 200 * 400 / LANES))


def ranking() -> None:
    """Filtered ranking of FB15k-237 with ComplEx at 400 floats, beside its products, `predict` and PyKEEN."""
    train("--data", data("fb15k-237"), *workload.settings("ComplEx", *ONE_WORKER, "train.steps=300"))
    model = kgtrain.load("run", "cpu")
    heads, relations = model.entities[:2500], model.relations[:4]
    ranked, predicted = best_times(
        lambda: model.evaluate(sample=5000, baseline=False), lambda: model.predict(heads, relations), repeats=3
    )
    report("10,000 queries", eval_seconds=ranked, predict_seconds=predicted, ratio=predicted / ranked)
    command = [peer("PEERS_ENV", "python"), ROOT / "benchmarks/peers/with_pykeen.py", "rank", data("fb15k-237")]
    theirs = json.loads(run(command, 1, OMP_NUM_THREADS="1").out)["queries_per_second"]
    ours = run([*KGTRAIN, "eval", "run", "--device", "cpu", "--no-baseline", "--json"], 1).json
    with threads(1):
        bare = _products(1, 1024, len(model.entities), backward=False) * ours["queries"] / 1024
    rate = ours["queries"] / ours["seconds"]
    report(
        "one core",
        seconds=ours["seconds"],
        over_products=ours["seconds"] / bare,
        pykeen=theirs,
        kgtrain=rate,
        ratio=rate / theirs,
    )


def ties() -> None:
    """Ranking against its bare products on one core, with distinct rows and with all entities alike."""
    graph = load_graph(DataConfig(path=str(data("fb15k-237"))), 0)
    evaluation = Evaluation(graph, graph.test, "test", Protocol(sample=1024))
    for name, width in (("complex", 400), ("complex", 100), ("transe_l2", 200)):
        chosen = f"model.name={name}", f"model.dim={width}", "train.steps=400", *NO_RANKING, *ONE_WORKER
        train("--data", data("fb15k-237"), *chosen)
        model = build_model((folder := RunFolder.open("run")).config())
        tables = saved_model(folder, model, graph).load(model.tables)
        for rows, entities in (("trained", tables["entity"]), ("equal", tables["entity"][:1].repeat(14541, 1))):
            scorer, ranked, bare = Scorer(model, tables | {"entity": entities}, select_kernels(CPU)), [], []
            with threads(1):
                for _ in range(4):  # They take turns, so that a noisy spell meets both.
                    ranked += best_times(partial(evaluation.task.count_ahead, scorer), repeats=1)
                    bare.append(_products(1, 2048, len(entities), backward=False, width=width, repeats=1))
            report(f"{name} at {width}, {rows} rows", seconds=min(ranked), over_products=min(ranked) / min(bare))


def start_up() -> None:
    """The sample from command to metrics, with the kernels compiled, and `--help`."""
    train("--data", "geo")
    finished, started = train("--data", "geo"), time.perf_counter()
    for _ in range(5):
        run([*KGTRAIN, "--help"])
    report(
        "sample",
        seconds=finished.seconds,
        test_mrr=finished.json["test"]["mrr"],
        help_seconds=(time.perf_counter() - started) / 5,
    )


if __name__ == "__main__":
    main(__doc__, dglke, dglke_others, biggraph, step, limits, ranking, ties, start_up)
