"""The checks against the reference, and the cards that kgtrain refuses or passes over, on simulated devices."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from support import MODEL_NAMES, SIMULATED_AND_CHECKED, run, saved, settings, train

import kgtrain
from kgtrain.devices.cards import Card

RECIPE = "train.steps=4", "eval.every=0", "train.precision=fp32"


def train_on_a_card(data, out, *overrides, status=0, **variables):
    environment = SIMULATED_AND_CHECKED | {f"SIMULATED_{name.upper()}": str(value) for name, value in variables.items()}
    chosen = settings(*RECIPE, "parallel.devices=[0]", *overrides)
    return run("train", "--data", data, *chosen, "--out", out, status=status, environment=environment).err


@pytest.mark.parametrize(
    ("fault", "overrides", "warning"),
    [
        ("kernel", [], "differs from the reference .* without CUDA graphs and the tuned kernels,"),
        ("crash", ["parallel.cuda_graph=false"], "it crashed: SIGABRT. This run goes on without the tuned kernels,"),
        ("graph", [], "differs from the reference .* without CUDA graphs,"),
        ("pin", ["parallel.table=host", "parallel.updaters=0"], "out of memory. .* without CUDA graphs and a pinned"),
        ("pin large", ["parallel.table=host", "parallel.updaters=0"], "the tables cannot be pinned"),
    ],
)
def test_a_planted_fault_is_reported_and_the_run_is_right_without_it(small_data, fault, overrides, warning):
    notes = train_on_a_card(small_data, "card", *overrides, "parallel.queue_depth=0", fault=fault)
    assert re.search(f"warning: .*{warning}", notes)
    train(small_data, "cpu", *RECIPE)
    np.testing.assert_allclose(saved("card")["entity"], saved("cpu")["entity"], atol=1e-4)


def test_where_peer_access_fails_its_check_the_shards_exchange_their_rows(small_data):
    shards = "parallel.table=sharded", "parallel.devices=[0,1]", "parallel.cuda_graph=false", "train.kernels=reference"
    notes = train_on_a_card(small_data, "card", *shards, fault="peers")
    assert re.search("warning: the queue fails its check on GPU 0, 1 .* without peer access,", notes)
    train(small_data, "cpu", *RECIPE)
    np.testing.assert_allclose(saved("card")["entity"], saved("cpu")["entity"], atol=1e-4)


def test_shards_that_lose_a_worker_s_gradients_whatever_is_turned_off_are_refused(small_data):
    shards = "parallel.table=sharded", "parallel.devices=[0,1]", "parallel.cuda_graph=false", "parallel.queue_depth=7"
    notes = train_on_a_card(small_data, "card", *shards, "parallel.peer_access=false", fault="last worker", status=1)
    assert "the queue fails its check on GPU 0, 1 (simulated): it differs from the reference" in notes
    assert not Path("card").exists()


def test_check_covers_each_card_and_each_way_to_use_them_together():
    script = """
from kgtrain.checking import survey
from kgtrain.cli import main
survey.MODELS, survey._MODES, survey._GPU_MODES, survey._TIMED_SECONDS = {}, {}, {}, 0.001
survey._AT_SCALE, survey._ENTITIES_AT_SCALE = {"train.batch_size": 128, "model.dim": 8, "train.steps": 8}, 3000
main()
"""
    environment = SIMULATED_AND_CHECKED | {"SIMULATED_FAULT": "kernel 1"}
    out = run("check", module=("-c", script), environment=environment, status=1).out
    assert "GPU 1: simulated, 80.0 GB free\npeer access: yes, over NVLink\n" in out
    verdicts = dict(re.findall(r"^(\S.*?)  +(passed|FAILED)", out, re.MULTILINE))
    passed = "sampler", "ranking, complex", "ranking, transe_l2", "GPU 0 alone", "ranking with shards, 2 GPUs"
    failed = "GPU 1 alone", "host table, 2 GPUs", "shards by peer access, 2 GPUs", "shards by exchange, 2 GPUs"
    assert verdicts == dict.fromkeys(passed, "passed") | dict.fromkeys(failed, "FAILED")


def test_a_process_that_holds_an_exclusive_card_checks_the_next_recipe_itself(small_data, tmp_path):
    script = f"""
import logging, support
logging.basicConfig(level=logging.INFO)
for change in "model.dim=8", "model.dim=6", "parallel.table=host":
    try:
        support.train({str(small_data)!r}, None, *{RECIPE}, "parallel.devices=[0]", "parallel.cuda_graph=false", change)
    except support.kgtrain.InputError as error:
        print(error)
"""
    finished = run(module=("-c", script), environment=SIMULATED_AND_CHECKED | {"SIMULATED_EXCLUSIVE": str(tmp_path)})
    assert (finished.err.count("Checking the step"), finished.err.count("WARNING")) == (2, 0)
    assert "this process has used it" in finished.out


def test_a_pass_is_remembered_for_other_rates_but_not_for_other_kernels(small_data):
    script = f"""
import logging, support
logging.basicConfig(level=logging.INFO)
for change in "model.dropout=0.1", "model.dropout=0.3", "model.dim=8":
    support.train({str(small_data)!r}, None, *{RECIPE}, "parallel.devices=[0]", change)
"""
    notes = run(module=("-c", script), environment=SIMULATED_AND_CHECKED).err
    assert ["Checking the step" in part for part in notes.split("Graph: ")[1:]] == [True, False, True]
    assert "WARNING" not in notes


def test_a_card_in_exclusive_mode_is_left_to_its_worker(small_data, tmp_path):
    place = "parallel.table=host", "parallel.updaters=1"
    notes = train_on_a_card(small_data, "run", *place, "eval.every=1", exclusive=tmp_path)
    assert "validation runs on the CPU" in notes
    assert "warning" not in notes
    assert json.loads(Path("run/results.json").read_text())["test"]["queries"] == 120


def test_cards_that_cannot_do_what_is_asked_are_refused_or_passed_over(small_data, tmp_path):
    script = f"""
import kgtrain, support
for setting in "devices=[0]", "devices=[1] train.precision=bf16", "devices=[1] parallel.workers=2", "devices=auto":
    try:
        result = support.train({str(small_data)!r}, None, *f"parallel.{{setting}}".split(), dry_run=True)
        print(result["settings"]["parallel"]["devices"])
    except kgtrain.InputError as error:
        print(error)
"""
    cards = {"SIMULATED_CAPABILITY": "7.0 7.5", "SIMULATED_EXCLUSIVE": str(tmp_path)}
    finished = run(module=("-c", script), environment=SIMULATED_AND_CHECKED | cards)
    too_old, without_bf16, shared, chosen = finished.out.splitlines()
    assert "has no code for GPU 0 (simulated, sm_70)" in too_old
    assert "Install a build of torch that lists sm_70" in too_old
    assert "train.precision=bf16 needs a newer card than GPU 1" in without_bf16
    assert "workers cannot share it" in shared
    assert chosen == "[1]"
    assert "that card is passed over" in finished.err


@pytest.mark.parametrize(
    ("capability", "architectures", "is_supported"),
    [
        ((7, 0), "sm_75 sm_80 compute_120", False),
        ((8, 9), "sm_75 sm_86 sm_90", True),
        ((8, 0), "sm_75 sm_86 sm_90", False),
        ((12, 0), "sm_80 sm_90", False),
        ((12, 0), "sm_80 compute_90", True),
        ((10, 3), "sm_100", True),
        ((10, 3), "sm_100a", False),
        ((9, 0), "sm_90a", True),
    ],
)
def test_which_builds_run_on_which_cards(capability, architectures, is_supported):
    assert Card("", capability, architectures.split(), 0, False, "").is_supported == is_supported


def test_check_passes_every_model_and_mode_on_the_cpu(cli):
    result = cli("check", "--device", "cpu", "--json").json
    assert result["passed"]
    assert {*MODEL_NAMES, "queue to an updater", "table on a disk"} < {each["name"] for each in result["checks"]}
    assert all(each["examples_per_second"] > 0 and each["difference"] < 0.05 for each in result["checks"])
    assert result["versions"]["kgtrain"] == kgtrain.__version__


def test_check_names_what_fails_and_goes_on_after_a_crash(cli, monkeypatch):
    from kgtrain.checking import survey

    # Python imports this at its start, and so the children have the planted kernels.
    Path("sitecustomize.py").write_text("""
import os
from kgtrain.kernels.cpu import CpuKernels
CpuKernels.differentiate_chunks = lambda *arguments: os.abort()
CpuKernels.fuses_chunks = lambda self, comparator, *shape: comparator.name == "L2"
CpuKernels._distances_backward = lambda self, comparator, queries, candidates, grad: queries.grad.zero_()
""")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("FRESH_CHILDREN", "1")
    monkeypatch.setattr(survey, "MODELS", {name: survey.MODELS[name] for name in ("transe_l2", "transe_l1", "simple")})
    monkeypatch.setattr(survey, "_MODES", {})
    out = cli("check", "--device", "cpu", status=1).out
    assert "transe_l2: it crashed: SIGABRT" in out
    assert "transe_l1: it differs from the reference" in out
    assert re.search(r"^simple +passed", out, re.MULTILINE)
    assert re.search(r"^verdict: 2 of \d checks FAILED", out, re.MULTILINE)


def test_a_model_from_a_script_is_checked_by_a_stand_in_and_never_recorded(small_data):
    script = f"""
import support
from kgtrain.models import Model
class Gated(Model):
    name = "gated"
    def tail_query(self, head, relation):
        return head * relation.tanh()
support.train({str(small_data)!r}, "run", *{RECIPE}, "parallel.devices=[0]", "model.name=gated", "model.dim=7")
"""
    notes = run(module=("-c", script), environment=SIMULATED_AND_CHECKED | {"SIMULATED_FAULT": "kernel"}).err
    assert re.search("differs from the reference .* without the tuned kernels,", notes)
    assert kgtrain.load_config("run/config.yaml").train.kernels == "reference"
