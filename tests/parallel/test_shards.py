"""Whole runs with shards on simulated cards, and the choice between them and one card."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from oracles import SlowModel
from support import MODEL_NAMES, SIMULATED, run, saved, settings, train

import kgtrain

SHARDED = "parallel.table=sharded", "parallel.devices=[0,1,2]"


def train_with_shards(data, *overrides):
    arguments = "--data", data, *settings(*SHARDED, *overrides), "--out", "run", "--resume", "--json"
    return run("train", *arguments, environment=SIMULATED | {"SIMULATED_CARDS": "3"}).json


def test_a_run_moves_between_three_cards_two_without_peer_access_and_the_cpu(small_data):
    """The old rows are frozen, so they must arrive unchanged. 61 entities make uneven shards."""
    train(small_data, "old")
    shutil.copytree(small_data, "data")
    with Path("data/train.tsv").open("a") as stream:
        stream.write("g0::new\tr0\tg1::0\n")
    recipe = "init.run=old", "init.freeze=entities", "eval.every_steps=20"
    first = train_with_shards("data", *recipe, "train.steps=34")
    slow = SlowModel("run")
    assert first["examples"] == 2 * 1081
    assert first["test"]["mr"] == pytest.approx(slow.ranks(slow.splits["test"]).mean())
    assert [len(saved("run", "checkpoints")[f"entity.{shard}-of-3"]) for shard in range(3)] == [21, 20, 20]
    second = train_with_shards(
        "data", *recipe, "parallel.devices=[1,2]", "parallel.peer_access=false", "train.steps=51"
    )
    assert second["resumed_from_step"] == 34
    assert second["test"]["mrr"] == kgtrain.load("run").evaluate()["mrr"]
    last = train("data", "run", *recipe, "train.steps=68", resume=True)
    assert (last["resumed_from_step"], last["examples"]) == (51, 4 * 1081)
    old = kgtrain.load("old")
    np.testing.assert_array_equal(kgtrain.load("run").entity_vectors(old.entities), old.entity_vectors())
    assert saved("run", "checkpoints")["entity.accumulators"][60].all()


_VARIANTS = {
    "transe_l1": "train.optimizer=row_adagrad train.repeats=separate",
    "transe_l2": "negatives.in_batch=true negatives.by_relation=true negatives.degree_fraction=0.5",
    "distmult": "data.type_separator=:: train.optimizer=adagrad train.repeats=separate",
    "complex": "negatives.count=all loss.relation_weight=0.5",
}
RECIPES = [f"model.name={name} model.dim=8 {_VARIANTS.get(name, '')}" for name in MODEL_NAMES]


@pytest.mark.parametrize("has_peers", [True, False])
def test_every_model_and_sampler_trains_with_shards_as_on_the_cpu(small_data, has_peers):
    """A run this short takes one step at a time, so nothing is stale."""
    common = "train.steps=3", "train.precision=fp32", "eval.every=0", "eval.final=false", "parallel.cuda_graph=false"
    script = f"""
import forked_children, support, sys
for number, recipe in enumerate({RECIPES}):
    place = "parallel.table=sharded", "parallel.devices=[0,1]", "parallel.peer_access={has_peers}"
    support.train(sys.argv[1], str(number), *{common}, *recipe.split(), *place)
"""
    run(small_data, module=("-c", script), environment=SIMULATED)
    for number, recipe in enumerate(RECIPES):
        train(small_data, "cpu", *common, *recipe.split(), "train.kernels=reference", overwrite=True)
        for name, expected in saved("cpu").items():
            np.testing.assert_allclose(saved(str(number))[name], expected, atol=1e-4, err_msg=recipe)


def plans(*cases, **variables):
    """For each (free bytes, settings) on eight cards: the line that says where a run goes, or why it is refused."""
    script = f"""
import json, os, kgtrain
from kgtrain.report.text import describe_plan
from kgtrain.checking.scratch import scratch_graph
from kgtrain.training.plan import make_plan
graph = scratch_graph(100_000, 100)
def line(free, words):
    os.environ["SIMULATED_GPU_BYTES"] = str(int(free))
    try:
        config = kgtrain.load_config(None, ["negatives.count=256", "train.batch_size=1024", *words.split()])
        return describe_plan(make_plan(config, graph)).splitlines()[-1]
    except kgtrain.InputError as error:
        return str(error)
print(json.dumps({{"lines": [line(*case) for case in {cases}]}}))
"""
    cards = {"SIMULATED_CARDS": "8", "SIMULATED_CAPABILITY": "9.0 " * 8}
    return run(module=("-c", script), environment=SIMULATED | cards | variables).json["lines"]


def test_the_mode_is_the_fastest_that_fits():
    wide = "model.dim=20000 train.optimizer=adagrad train.steps=10"  # Its tables take 16 GB.
    short, long, listed, large, huge, encoded, with_updaters = plans(
        (80e9, "train.steps=1000"),
        (80e9, "train.steps=1e7"),
        (80e9, "train.steps=1e7 parallel.devices=[2,5]"),
        (12e9, wide),
        (6e9, wide),
        (80e9, "parallel.table=sharded encoder.name=gat"),
        (80e9, "parallel.table=sharded parallel.updaters=2"),
    )
    assert re.search(r"1 worker on GPU 0, with a device table \(estimated \d s, against \d+ s with shards on", short)
    assert re.search(r"8 workers on GPU 0, .* 7, with a sharded table \(estimated .* s on one GPU\)", long)
    assert "2 workers on GPU 2, 5, with a sharded table" in listed
    assert re.search(r"with a sharded table \(on one card the run would take [\d.]+ GB of the 12", large)
    assert re.search(r"8 workers on GPU .* updaters, with a host table \(the run would take", huge)
    assert "an encoder" in encoded
    assert "Unset parallel.updaters" in with_updaters


def test_without_peer_access_the_line_says_so():
    cases = (80e9, "parallel.table=sharded"), (80e9, "parallel.table=sharded parallel.devices=[0,0]")
    shards, shared = plans(*cases, SIMULATED_NO_PEERS="1")
    assert "rows travel by NCCL, since GPU 0 cannot read the memory of GPU 1" in shards
    assert "two shards cannot share GPU 0" in shared


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a card")
def test_shards_need_gpus(cli, small_data):
    assert (
        "there is none"
        in cli("train", "--data", small_data, *settings(*SHARDED[:1], "parallel.devices=auto"), status=2).err
    )


def test_a_long_run_takes_the_mode_that_is_timed_to_be_faster(small_data):
    """On paper the shards win. Here they cannot, since their streams dawdle at every event."""
    script = """
import forked_children, logging, sys, kgtrain.checking.timing as timing, kgtrain.training.scaling as scaling, support
logging.basicConfig(level=logging.INFO)
timing._TIMED_SECONDS, scaling._SLOT_SECONDS, scaling._SLOT_SECONDS_PER_WORKER = 0.2, 1e-6, 0
chosen = "parallel.devices=auto", "parallel.cuda_graph=false", "train.time_limit_seconds=1e-9"
for steps in "5e6", "1e8":
    try:
        support.train(sys.argv[1], steps, *chosen, f"train.steps={steps}")
    except support.kgtrain.RunInterrupted:
        pass
"""
    notes = run(small_data, module=("-c", script), environment=SIMULATED | {"SIMULATED_LATENESS": "0.2"}).err
    assert notes.count("Timing some steps with shards on 2 GPUs and on one GPU") == 1
    assert "5,000,000 steps by 2 workers on GPU 0, 1, with a sharded table (estimated" in notes
    assert "100,000,000 steps by 1 worker on GPU 0, with a device table (by timing, about" in notes
