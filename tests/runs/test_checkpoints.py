import json
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
from oracles import SlowModel
from support import ROOT, assert_same_model, events, finish, run, settings, start, train, wait_for, write_tsv

import kgtrain

LONG = ["train.steps=1200", "model.dropout=0.1", "eval.every=10"]


def interrupted(data, out, *overrides):
    with pytest.raises(kgtrain.RunInterrupted) as caught:
        train(data, out, "train.time_limit_seconds=1e-9", *overrides, resume=True)
    return caught.value.result["steps"]


@pytest.mark.parametrize("overrides", [["train.optimizer=adagrad"], ["model.name=transr"], ["parallel.table=disk"]])
def test_a_resumed_run_is_identical_to_an_unbroken_one(small_data, overrides):
    train(small_data, "whole", *overrides)
    steps = [interrupted(small_data, "broken", *overrides) for _ in range(3)]
    assert train(small_data, "broken", *overrides, resume=True)["resumed_from_step"] == steps[-1] == 3
    assert_same_model("whole", "broken")
    assert_same_model("whole", "broken", "checkpoints")
    assert len(list(Path("broken/checkpoints").iterdir())) == 2


def test_signals_and_kills_cost_nothing_but_time(small_data):
    train(small_data, "whole", *LONG)
    command = "train", "--data", small_data, *settings(*LONG), "train.checkpoint_seconds=0.03", "--out", "run"
    for attempt, number in enumerate([signal.SIGINT, signal.SIGKILL, signal.SIGTERM, signal.SIGKILL], 1):
        process = start(*command, "--resume")
        wait_for(lambda count=attempt: len(events("run", "start")) == count, process)
        time.sleep(random.Random(attempt).uniform(0, 0.06))
        os.killpg(process.pid, number)
        finished = finish(process, -number if number == signal.SIGKILL else 128 + number)
        assert number == signal.SIGKILL or "continue with --resume" in finished.err
    assert run(*command, "--resume", "--json").json["resumed_from_step"] > 0
    assert_same_model("whole", "run")
    assert not list(Path("run").rglob("*.partial"))


def test_resume_reports_a_finished_run_and_extends_a_longer_one(small_data):
    first = train(small_data, "run", resume=True)
    assert train(small_data, "run", resume=True) == first | {"resumed_from_step": 40}
    longer = train(small_data, "run", "train.steps=60", resume=True)
    assert (longer["resumed_from_step"], longer["steps"]) == (40, 60)
    with pytest.raises(kgtrain.InputError, match="only be extended"):
        train(small_data, "run", "train.steps=50", resume=True)


def test_changed_settings_and_data_are_named(small_data):
    data = Path(shutil.copytree(small_data, "data"))
    interrupted(data, "run")
    with pytest.raises(kgtrain.InputError, match=r"model\.dim was 16 and is now 18"):
        train(data, "run", "model.dim=18", resume=True)
    write_tsv(data / "test.tsv", [("g0::0", "r0", "g5::1")])
    with pytest.raises(kgtrain.InputError, match="data has changed, in test"):
        train(data, "run", resume=True)


def test_a_second_run_is_locked_out(cli, small_data):
    arguments = (
        "train",
        "--data",
        small_data,
        *settings("train.steps=1e8", "parallel.workers=1"),
        "--out",
        "run",
        "--resume",
    )
    process = start(*arguments)
    try:
        wait_for(lambda: events("run", "start"), process)
        assert "another run is using it" in cli(*arguments, status=2).err
    finally:
        process.kill()
        process.communicate()


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_a_damaged_checkpoint_leaves_the_one_before(small_data, caplog):
    train(small_data, "whole")
    interrupted(small_data, "run")
    interrupted(small_data, "run")
    flip_last_byte(Path("run/checkpoints/000002/entity.npy"))
    assert train(small_data, "run", resume=True)["resumed_from_step"] == 1
    assert "entity.npy is damaged" in caplog.text
    assert_same_model("whole", "run")


@pytest.mark.parametrize("part", ["best/*/entity.npy", "graph/test.npy", "graph/entities.parquet"])
def test_a_damaged_model_is_never_used(cli, small_data, part):
    train(small_data, "run")
    flip_last_byte(next(Path("run").glob(part)))
    assert "damaged" in cli("eval", "run", status=2).err


def test_a_write_that_finds_no_room_leaves_the_last_checkpoint(small_data):
    overrides = "model.dim=2000", "eval.every=0"
    interrupted(small_data, "run", *overrides)
    arguments = "train", "--data", small_data, *settings(*overrides), "--out", "run", "--resume"
    failed = run(*arguments, status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (400_000,) * 2))
    assert "What was saved before is intact" in failed.err
    assert train(small_data, "run", *overrides, resume=True)["resumed_from_step"] == 1


def test_a_newer_format_is_refused_by_name(cli, small_data):
    train(small_data, "run")
    manifest = Path("run/run.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    assert "run format 99" in cli("eval", "run", status=2).err


@pytest.mark.parametrize("stored", sorted((ROOT / "tests/stored_runs").glob("format-?")), ids=lambda path: path.name)
def test_a_run_of_each_format_opens_and_continues(cli, stored):
    shutil.copytree(stored, "run")
    slow = SlowModel("run")
    mrr = cli("eval", "run", "--json").json["mrr"]
    assert mrr == pytest.approx((1 / slow.ranks(slow.splits["test"])).mean())
    assert mrr == pytest.approx(json.loads(Path("run/results.json").read_text())["test"]["mrr"])
    assert cli("train", "--out", "run", "--resume", "train.steps=60", "--json").json["resumed_from_step"] == 40
