"""Large generated graphs, and runs that are killed. `hundred_million` needs 30 GB of disk."""

import ctypes
import os
import random
import signal
import sys
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from common import (
    KGTRAIN,
    NO_RANKING,
    ONE_WORKER,
    best_times,
    data,
    events,
    main,
    peer,
    report,
    run,
    start_until,
    torchrun,
    train,
)

import kgtrain
from kgtrain.config.schema import DataConfig
from kgtrain.data.reading import read_graph
from kgtrain.data.writing import write_lines
from kgtrain.kg.twins import Twins

STEP = "model.dim=100", "train.batch_size=1024", "negatives.count=64", "negatives.chunk=64", "negatives.in_batch=false"
STEP_AS_AT_SCALE = *STEP, "train.optimizer=row_adagrad"


def generate(triples: int, entities: int) -> str:
    """A file in which every entity is a head, and tails have skewed degrees."""
    generator, path = np.random.default_rng(0), f"{triples}-{entities}.tsv"

    def names(prefix: str, ids: np.ndarray) -> pa.Array:
        return pc.binary_join_element_wise(prefix, pa.array(ids).cast(pa.string()), "")

    with Path(path).open("wb") as stream:
        for start in range(0, triples, 10**6):
            count = min(10**6, triples - start)
            heads = (start + generator.permutation(count)) * 7919 % entities
            tails, relations = (generator.random(count) ** 2 * entities).astype(int), generator.integers(0, 100, count)
            write_lines(stream, [names("entity/", heads), names("relation/", relations), names("entity/", tails)])
    return path


def reading() -> None:
    """10M triples with 1M names, on one core. Times leave out the imports, and memory includes them."""
    file = generate(10**7, 10**6)

    def timed(python: object, imports: str, work: str) -> tuple[float, int]:
        script = f"import time\n{imports}\nstart = time.perf_counter()\n{work}\nprint(time.perf_counter() - start)"
        finished = run([python, "-c", script], 1, DGLBACKEND="pytorch")
        return float(finished.out.split()[-1]), finished.peak_bytes

    imports = "from kgtrain.config.schema import DataConfig as C\nfrom kgtrain.data import reading"
    imports += "\nfrom kgtrain.kg import splitting"
    ours = min(timed(sys.executable, imports, f"reading.read_graph(C(path='{file}'))") for _ in range(2))
    their_work = f"get_dataset('.', 'big', 'raw_udd_hrt', '\\t', ['{file}'])"
    theirs = timed(peer("DGLKE_ENV", "python"), "from dglke.dataloader import get_dataset", their_work)
    report("time", kgtrain=ours[0], dglke=theirs[0], ratio=theirs[0] / ours[0])
    report("memory", kgtrain_gb=ours[1] / 1e9, dglke_gb=theirs[1] / 1e9, share=ours[1] / theirs[1])
    split, _ = timed(
        sys.executable, f"{imports}\ng = reading.read_graph(C(path='{file}')).graph", "splitting.split_graph(g, C(), 0)"
    )
    report("splitting", seconds=split, over_reading=split / ours[0])


def twins() -> None:
    """Finding the twins among 10M triples beside reading them, on one core. Then among ten times as many, in memory."""
    file = generate(10**7, 10**6)
    started = time.process_time()
    triples = read_graph(DataConfig(path=file)).graph.train
    to_read = time.process_time() - started
    for copies in (1, 10):
        # Each copy has entities of its own. Relation 100 reverses relation 0, and 101 repeats five triples of 1.
        graph = np.tile(triples, (copies, 1))
        for number, copy in enumerate(np.split(graph, copies)):
            copy[:, ::2] += number * 10**6
        reverse, few = graph[graph[:, 1] == 0, ::-1], graph[graph[:, 1] == 1][:5]
        reverse[:, 1], few[:, 1] = 100, 101
        tracemalloc.start()
        started = time.process_time()
        pairs = Twins.of(graph, reverse, few).pairs
        seconds, peak = time.process_time() - started, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert pairs == [(0, 100, True), (1, 101, False)]
        report(f"{len(graph):,} triples", seconds=seconds, over_reading=seconds / copies / to_read, peak_mb=peak / 1e6)


def hundred_million() -> None:
    """Read, split, train an epoch, save a checkpoint and rank a sample; and the same at a tenth of the size."""
    results = []
    for triples in (10**7, 10**8):
        file = generate(triples, triples // 10)
        sampled = "eval.every=0", "eval.final_sample=500", "data.valid_share=0.001", "data.test_share=0.001"
        results.append(finished := train("--data", file, *STEP_AS_AT_SCALE, *sampled, "train.epochs=1", *ONE_WORKER))
        rate = round(finished.json["examples_per_second"])
        report(
            f"{triples:,} triples",
            seconds=finished.seconds,
            peak_gb=finished.peak_bytes / 1e9,
            examples_per_second=rate,
        )
    report(
        "ten times the size",
        time=results[1].seconds / results[0].seconds,
        memory=results[1].peak_bytes / results[0].peak_bytes,
    )


def many_entities() -> None:
    """The same step with 15k entities and with 10M; then that 4 GB table on four ranks."""
    arguments = *STEP_AS_AT_SCALE, *NO_RANKING, "data.split=false", "train.steps=4000"
    files = [generate(10**7, entities) for entities in (15_000, 10**7)]
    few, many = (train("--data", file, *arguments, *ONE_WORKER).json["examples_per_second"] for file in files)
    report("examples/s", few=round(few), many=round(many), ratio=many / few)
    sharded = *STEP_AS_AT_SCALE, "eval.every=0", "eval.final_sample=100", "train.steps=400", "parallel.devices=cpu"
    report("four ranks", largest_peak_gb=train("--data", files[1], *sharded, program=torchrun(4)).peak_bytes / 1e9)


def disk() -> None:
    """A 3.2 GB table under a limit of 1.6 GB on the process's data: train, resume with its pages evicted, and rank."""
    limited = ["prlimit", f"--data={16 * 10**8}", *KGTRAIN]
    arguments = "--data", generate(2 * 10**6, 10**6), "model.dim=800", *STEP_AS_AT_SCALE[1:], *NO_RANKING, *ONE_WORKER
    first = train(*arguments, "parallel.table=disk", "train.steps=500", program=limited).json
    process = start_until("start", [*limited, "train", "--out", "run", "--resume", "train.steps=560"], "run", 2)
    evictions = _evict_pages(process.pid)
    process.wait()
    resumed = [event["examples_per_second"] for event in events("run", "progress") if event["step"] > 500]
    ranked = run([*limited, "eval", "run", "--sample", 100, "--json"]).json
    report("examples/s", cached=round(first["examples_per_second"]), after_eviction=list(map(round, resumed)))
    saves = [round(event["seconds"]) for event in events("run", "checkpoint")]
    report("seconds for a checkpoint", cached=saves[0], after_eviction=saves[1])
    report("resumed and ranked", status=process.returncode, evicted_gb=evictions / 1e9, queries=ranked["queries"])


def _evict_pages(pid: int) -> int:
    """Stop the process, write its table's pages out and drop them, and let it go on. Gives the bytes advised."""
    os.kill(pid, signal.SIGSTOP)
    files = [path for path in Path(f"/proc/{pid}/fd").iterdir() if str(path.readlink()).endswith("(deleted)")]
    largest = max(files, key=lambda path: path.stat().st_size)
    (line,) = (
        line
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines()
        if line.split()[4] == str(largest.stat().st_ino)
    )
    start, stop = (int(end, 16) for end in line.split()[0].split("-"))
    process_madvise, page_out, handle = 440, 21, os.pidfd_open(pid)
    with largest.open("rb") as stream:
        os.fsync(stream.fileno())
        for first in range(start, stop, 2**30):
            span = (ctypes.c_size_t * 2)(first, min(2**30, stop - first))
            if ctypes.CDLL(None, use_errno=True).syscall(process_madvise, handle, span, 1, page_out, 0) < 0:
                print(f"the pages stay cached, so no rate of the disk follows: {os.strerror(ctypes.get_errno())}")
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    os.kill(pid, signal.SIGCONT)
    return stop - start


def neighbours() -> None:
    """`similar` for 1,000 names among 1M entities of 200 floats."""
    train("--data", generate(10**6, 10**6), "model.dim=200", *STEP_AS_AT_SCALE[1:], "data.split=false", "train.steps=1")
    Path("names").write_text("".join(f"entity/{number}\n" for number in range(1000)))
    finished = run([*KGTRAIN, "similar", "run", "--names", "names", "--device", "cpu"])
    report("similar", seconds=finished.seconds, table_gb=0.8, peak_gb=finished.peak_bytes / 1e9)


def single_query() -> None:
    """One `predict` after another from a loaded model of 1M entities and 10M triples, with and without types."""
    Path("types.tsv").write_text("".join(f"entity/{number}\t{number % 4}\n" for number in range(10**6)))
    file = generate(10**7, 10**6)
    for name, types in (("untyped", []), ("typed", ["data.types=types.tsv"])):
        train("--data", file, *types, *STEP_AS_AT_SCALE, *NO_RANKING, *ONE_WORKER, "train.steps=100")
        model = kgtrain.load("run", "cpu")
        table, query = torch.tensor(model.entity_vectors()), torch.randn(100)
        ask = partial(model.predict, "entity/7", "relation/3")
        ours, *bare = best_times(
            ask, partial(torch.mv, table, query), partial(np.dot, table.numpy(), query), repeats=20
        )
        report(name, milliseconds=1000 * ours, bare_product=1000 * min(bare), ratio=ours / min(bare))


def kills() -> None:
    """20 SIGKILLs, every other one during a save, against an unbroken run."""
    arguments = "--data", data("codex-s"), *ONE_WORKER, "train.steps=6000", "train.checkpoint_seconds=0.15"
    train(*arguments, out="whole")
    command, killed, in_save = [*KGTRAIN, "train", *arguments, "--out", "run", "--resume"], 0, 0
    random.seed(0)
    for number in range(20):
        process = start_until("start", command, "run", number + 1)
        time.sleep(random.uniform(0, 0.6))
        while number % 2 and process.poll() is None and not any(Path("run").glob("*/.*.partial")):
            pass
        process.kill()
        killed, in_save = killed + (process.wait() < 0), in_save + any(Path("run").glob("*/.*.partial"))
    run(command)
    models = [[path.read_bytes() for path in sorted(Path(name).glob("best/*/*.npy"))] for name in ("whole", "run")]
    report("kills", killed=killed, during_a_save=in_save, identical=models[0] == models[1])


if __name__ == "__main__":
    main(__doc__, reading, twins, hundred_million, many_entities, disk, neighbours, single_query, kills)
