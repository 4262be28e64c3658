"""Small graphs, and ways to run kgtrain as a real process."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from forked import Captured

import kgtrain

ROOT = Path(__file__).parents[1]
MODEL_NAMES = ["transe_l1", "transe_l2", "transr", "rescal", "distmult", "complex", "rotate", "tucker", "simple"]
QUICK = ["model.dim=16", "train.batch_size=64", "negatives.count=16", "negatives.chunk=16", "train.steps=40"]
ON_CPU = ["parallel.devices=cpu"]
SIMULATED_AND_CHECKED = {"KGTRAIN_ACCELERATOR": "simulated_gpu"}
SIMULATED = SIMULATED_AND_CHECKED | {"SIMULATED_UNCHECKED": "1"}


class Finished(NamedTuple):
    status: int
    out: str
    err: str
    json: dict | None


def planted_triples(groups=12, size=5, seed=0):
    """Shuffled triples that can be learned: relation k links the members of group g to those of group g + k + 1."""
    triples = [
        (f"g{group}::{a}", f"r{shift}", f"g{(group + shift + 1) % groups}::{b}")
        for group in range(groups)
        for shift in range(4)
        for a in range(size)
        for b in range(size)
    ]
    return [triples[i] for i in np.random.default_rng(seed).permutation(len(triples))]


def workplace_triples(people=240, seed=0):
    """With a planted rule: nine in ten people live in the town of their firm. Whom they know is random."""
    generator = np.random.default_rng(seed)
    towns, triples = generator.integers(25, size=60), set()
    for person, firm in enumerate(generator.integers(60, size=people)):
        town = towns[firm] if generator.random() < 0.9 else generator.integers(25)
        triples |= {(f"p::{person}", "works at", f"f::{firm}"), (f"f::{firm}", "based in", f"t::{towns[firm]}")}
        triples |= {(f"p::{person}", "lives in", f"t::{town}")}
        triples |= {(f"p::{person}", "knows", f"p::{other}") for other in generator.integers(people, size=2)}
    return with_every_name_last(list(map(tuple, generator.permutation(sorted(triples)).tolist())))


def with_every_name_last(triples):
    """In an order that leaves each entity a training triple in `write_splits`."""
    last = set({name: triple for triple in triples for name in triple[::2]}.values())
    return sorted(triples, key=last.__contains__)


def write_tsv(path, rows):
    Path(path).write_text("".join("\t".join(map(str, row)) + "\n" for row in rows), encoding="utf-8")
    return Path(path)


def read_tsv(path):
    return [tuple(line.split("\t")) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def write_splits(folder, triples, held_out=60):
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    write_tsv(folder / "valid.tsv", triples[:held_out])
    write_tsv(folder / "test.tsv", triples[held_out : 2 * held_out])
    write_tsv(folder / "train.tsv", triples[2 * held_out :])
    return folder


def settings(*overrides):
    """The quick settings, with later overrides replacing earlier ones."""
    return list({item.partition("=")[0]: item for item in (*QUICK, *ON_CPU, *overrides)}.values())


def train(data, out, *overrides, **options):
    return kgtrain.train(kgtrain.load_config(None, settings(*overrides), data), out, **options)


def saved(run, series="best"):
    """The newest arrays of a run, read as docs/run-folder.md says."""
    newest = max(path for path in (Path(run) / series).iterdir() if path.name.isdecimal())
    return {path.stem: np.load(path) for path in newest.glob("*.npy")}


def assert_same_model(left, right, series="best"):
    left, right = saved(left, series), saved(right, series)
    assert left.keys() == right.keys()
    for name in left:
        np.testing.assert_array_equal(left[name], right[name])


def events(run, kind):
    path = Path(run) / "log.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    return [event for line in lines if line.endswith("}") and (event := json.loads(line))["event"] == kind]


def start(*arguments, module=("-m", "kgtrain"), environment=None, cwd=None, fresh=False, **options):
    """A `fresh` process is a new interpreter with pipes. Other options of `Popen` make it one too."""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")} | (environment or {})
    command = [*module, *map(str, arguments)]
    if not (fresh or options):
        return Captured(command, environment, cwd)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True} | options
    return subprocess.Popen([sys.executable, *command], env=environment, cwd=cwd, **options)


def finish(process, status=0, seconds=240):
    try:
        out, err = process.communicate(timeout=seconds)
    finally:
        process.kill()
    assert process.returncode == status, err
    return Finished(status, out, err, json.loads(out) if out.startswith("{") else None)


def run(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)


def wait_for(condition, process=None, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert process is None or process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
