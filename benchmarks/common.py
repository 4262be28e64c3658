"""What the benchmarks share: their options, running a command under watch, and printing results."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).absolute().parents[1]
KGTRAIN = [sys.executable, "-m", "kgtrain"]
ONE_WORKER = "parallel.devices=cpu", "parallel.workers=1"
NO_RANKING = "eval.every=0", "eval.final=false"


class Finished(NamedTuple):
    out: str
    seconds: float
    peak_bytes: int  # the resident memory of its largest process

    @property
    def json(self) -> dict[str, Any]:
        return json.loads(self.out)


def run(command: Iterable[object], cores: int | None = None, **environment: str) -> Finished:
    """To its end, on the first `cores` cores."""
    words = list(map(str, command))
    if cores:
        words = ["taskset", "--cpu-list", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores])), *words]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        Path("/proc/self/clear_refs").write_text("5")  # A child would otherwise inherit this process's peak memory.
        started = time.perf_counter()
        process = subprocess.Popen(words, stdout=out, stderr=err, env=os.environ | environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, status
        out.seek(0)
        err.seek(0)
        if status:
            raise RuntimeError(f"{' '.join(words)} failed:\n{err.read()[-3000:]}")
        return Finished(out.read(), seconds, usage.ru_maxrss * 1024)


def torchrun(ranks: int, *options: object) -> list[object]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", ranks]
    return [*launcher, *options, "-m", "kgtrain"]


def train(
    *arguments: object, cores: int | None = None, out: str = "run", program: Sequence[object] = KGTRAIN
) -> Finished:
    return run([*program, "train", *arguments, "--out", out, "--overwrite", "--json"], cores)


def events(folder: str, kind: str) -> list[dict[str, Any]]:
    log = Path(folder, "log.jsonl")
    lines = log.read_text().splitlines() if log.exists() else []
    return [event for line in lines if line.endswith("}") and (event := json.loads(line))["event"] == kind]


def start_until(kind: str, command: Iterable[object], folder: str, count: int = 1) -> subprocess.Popen[str]:
    """A run in the background, once it has logged this many such events."""
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    while len(events(folder, kind)) < count and process.poll() is None:
        time.sleep(0.02)
    return process


def data(name: str) -> Path:
    """A data set's folder: under BENCHMARK_DATA, or else in kgtrain's cache."""
    if folder := os.environ.get("BENCHMARK_DATA"):
        return Path(folder, name)
    from kgtrain.data.downloads import data_set_folder

    return data_set_folder(name)


def config(name: str, data_set: str | None = None) -> list[object]:
    return ["--config", ROOT / f"configs/{name}.yaml", "--data", data(data_set or name)]


def plain_recipe(triples: str | None = None) -> list[object]:
    """FB15k-237 with mixed chunks and a linear schedule. Modes of training are compared on this, and not retuned."""
    negatives = "count=64", "chunk=250", "degree_fraction=0", "by_relation=false"
    training = "train.epochs=8", "train.lr=0.35", "train.schedule=linear"
    recipe = config("fb15k-237")
    return [*recipe[:-1], triples or recipe[-1], *(f"negatives.{setting}" for setting in negatives), *training]


def peer(variable: str, program: str) -> Path:
    if variable not in os.environ:
        sys.exit(f"Set {variable} to the environment that has this peer. docs/benchmarks.md says how to make it.")
    return Path(os.environ[variable], "bin", program)


def dglke_files() -> list[object]:
    """Flags for a copy of FB15k-237, since DGL-KE writes beside its input."""
    if not Path("fb").exists():
        shutil.copytree(data("fb15k-237"), "fb", copy_function=shutil.copyfile)
    return "--dataset fb --data_path fb --format raw_udd_hrt --data_files train.txt valid.txt test.txt".split()  # noqa: SIM905


def dglke_train(*flags: object, cores: int) -> float:
    """Train with DGL-KE in `cores` processes, and give its seconds of training."""
    command = [peer("DGLKE_ENV", "dglke_train"), *dglke_files(), "--num_proc", cores, *flags]
    finished = run(command, cores, DGLBACKEND="pytorch", OMP_NUM_THREADS="1")
    return float(re.findall(r"training takes (\S+)", finished.out)[-1])


def best_times(*functions: Callable[[], object], repeats: int = 5) -> list[float]:
    """The least seconds of each. They take turns, so that a noisy spell meets all alike."""
    times = [float("inf")] * len(functions)
    for _ in range(repeats):
        for number, function in enumerate(functions):
            started = time.perf_counter()
            function()
            times[number] = min(times[number], time.perf_counter() - started)
    return times


def report(what: str, **figures: object) -> None:
    shown = (
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}" for name, value in figures.items()
    )
    print(f"{what}: {'  '.join(shown)}", flush=True)


def main(description: str | None, *parts: Callable[[], None]) -> None:
    """Run the parts that the command line names, or all, each in a scratch folder."""
    named = {part.__name__: part for part in parts}
    listing = "\n".join(f"  {name}: {part.__doc__}" for name, part in named.items())
    parser = argparse.ArgumentParser(
        description=description, epilog=listing, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART")
    chosen = parser.parse_args().parts or list(named)
    if unknown := set(chosen) - set(named):
        parser.error(f"there is no part {unknown.pop()}")
    for name in chosen:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            named[name]()
