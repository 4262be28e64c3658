"""The GPU path without a card: whole runs on simulated devices, and a step on `meta`."""

import json
import re

import numpy as np
import pytest
import torch
from loss_curves import STORED, TOLERANCE
from steps import make_worker
from support import MODEL_NAMES, SIMULATED, run, saved, settings, train

from kgtrain.kernels import select_kernels


def run_script(script, *arguments, **environment):
    """Python in a process that has the simulated devices, and skips their check. It prints one JSON value."""
    imports = "import json, sys, kgtrain; from support import *; from simulated_gpu import COUNTS\n"
    return json.loads(run(*arguments, module=("-c", imports + script), environment=SIMULATED | environment).out)


PLACES = {
    "device": "parallel.table=device",
    "pinned": "parallel.table=host parallel.updaters=0",
    "copied": "parallel.table=host parallel.updaters=0 parallel.pin_table=false",
}


def test_one_device_and_a_host_table_both_train_as_the_cpu_does(small_data):
    recipe = "train.steps=6", "eval.every=0", "negatives.in_batch=true", "train.precision=fp32"
    runs = {f"{model} {place}": PLACES[place] for model in ("complex", "transr", "rotate") for place in PLACES}
    runs["complex queued"] = "parallel.table=host parallel.updaters=2"
    script = f"""
import kgtrain.training.loop
kgtrain.training.loop.REPORTS = 1
results = {{}}
for out, place in {runs}.items():
    place = *place.split(), "parallel.devices=[1]", "parallel.queue_depth=0"
    result = train(sys.argv[1], out, "model.name=" + out.split()[0], *{recipe}, *place)
    results[out] = [result["examples"], result["test"]["mr"], kgtrain.load(out, 0).evaluate()["mr"]]
print(json.dumps(results))
"""
    for out, (examples, *mean_ranks) in run_script(script, small_data).items():
        overrides = f"model.name={out.split()[0]}", "train.kernels=reference"
        expected = train(small_data, "cpu", *recipe, *overrides, overwrite=True)
        assert examples == expected["examples"]
        assert mean_ranks == pytest.approx([expected["test"]["mr"]] * 2, rel=0.01)
        np.testing.assert_allclose(saved(out)["entity"], saved("cpu")["entity"], atol=1e-4)


def test_recorded_blocks_follow_the_stored_loss_curves(small_data):
    recipes = ["complex, all entities", "distmult, as DGL-KE", "rescal, all entities"]
    script = f"""
from loss_curves import curve
print(json.dumps([curve(sys.argv[1], "run", recipe, "parallel.devices=[0]") for recipe in {recipes}]))
assert COUNTS["replays"] == 3 * 40
"""
    for recipe, losses in zip(recipes, run_script(script, small_data), strict=True):
        assert losses == pytest.approx(json.loads(STORED.read_text())[recipe], rel=TOLERANCE)


def test_two_devices_with_updaters_and_partitions(tmp_path):
    lines = [f"e{i}\tr{k % 14 if k < 20 else 0}\te{(i + k) % 30}\n" for i in range(30) for k in range(1, 28)]
    (tmp_path / "graph.tsv").write_text("".join(lines))
    overrides = "parallel.devices=[0,1]", "parallel.partition_relations=true", "train.steps=60"
    finished = run("train", "--data", "graph.tsv", *settings(*overrides), "--json", environment=SIMULATED)
    assert re.search(r"2 workers on GPU 0, 1 and \d updaters, with a host table", finished.err)
    assert saved(finished.json["run"], "checkpoints")["relation.accumulators"].all()
    assert finished.json["test"]["mrr"] > 0.4  # Chance is 0.13.


def test_auto_takes_one_gpu_when_the_run_fits_and_says_why(small_data):
    script = """
import os
from kgtrain.report.text import describe_plan
from kgtrain.data.loading import load_graph
from kgtrain.training.plan import make_plan
def plan(free, *overrides):
    os.environ["SIMULATED_GPU_BYTES"] = str(free)
    config = kgtrain.load_config(None, ["negatives.count=8", *overrides], sys.argv[1])
    try:
        return describe_plan(make_plan(config, load_graph(config.data, 0)))
    except kgtrain.InputError as error:
        return str(error)
print(json.dumps([plan(10**10), plan(10**6), plan(10**10, "parallel.table=device", "parallel.workers=2")]))
"""
    fits, too_large, refused = run_script(script, small_data)
    assert "1 worker on GPU 0, with a device table (estimated 1 s, against 21 s with shards on 2 GPUs)" in fits
    assert re.search(r"2 workers on GPU 0, 1 and \d updaters, with a host table \(the run would take", too_large)
    assert "keeps the rows in one process" in refused


def test_a_step_keeps_to_its_budget_of_transfers_and_waits(small_data):
    script = f"""
def cost(place, steps):
    COUNTS.clear()
    overrides = *place.split(), "parallel.devices=[0]", "model.dim=256"
    train(sys.argv[1], None, *overrides, f"train.steps={{steps}}", "eval.every=0", "eval.final=false")
    del COUNTS["operations"], COUNTS["blocking copies"]
    return COUNTS.copy()
import kgtrain.training.loop as loop
loop.REPORTS, loop.ROUND_SECONDS = 1, 1e9
print(json.dumps({{name: cost(place, 17) - cost(place, 9) for name, place in {PLACES}.items()}}))
"""
    costs = run_script(script, small_data)
    # Both runs are a round of one step, and then one block.
    assert costs["device"] == costs["pinned"] == {}
    each = {name: count / 8 for name, count in costs["copied"].items()}
    assert "waits" not in each
    assert each["uploads"] <= 4
    assert each["downloads"] <= 6
    # The graph has 60 entities and 8 relation rows, and a step looks up 256 rows.
    assert each["upload bytes"] < 68 * 256 * 4 + 10_000
    assert each["download bytes"] < 2 * 68 * 256 * 4 + 10_000


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_no_shape_in_a_step_depends_on_a_value(small_data, model):
    kernels = select_kernels(torch.device("meta"))
    worker, _ = make_worker(small_data, kernels, f"model.name={model}", "model.dropout=0.1")
    worker.take(*worker.draw(torch.arange(1))[0])
    assert worker.kernels.tally.is_meta
