"""The search for settings, with real trials in real processes."""

import json
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from support import (
    SIMULATED,
    assert_same_model,
    events,
    finish,
    is_alive,
    planted_triples,
    run,
    settings,
    start,
    train,
    wait_for,
    write_tsv,
)

import kgtrain
from kgtrain.config.files import load_search
from kgtrain.config.ranges import Range
from kgtrain.config.values import duration


def trials_in(folder):
    path = Path(folder, "group.json")
    return json.loads(path.read_text()).get("trials", []) if path.exists() else []


def trainer_of_the_best_trial():
    """Its process id. None if another trial takes the lead just now, and the folder goes."""
    with suppress(FileNotFoundError):
        for event in events(Path("found", json.loads(Path("found/group.json").read_text())["run"]), "start"):
            return event["processes"]["main"]
    return None


def test_a_search_beats_its_first_trial_and_keeps_one_run_that_its_config_repeats(cli):
    """The default rate cannot undo such large initial values in one epoch, and a higher one can.

    The best of many trials beats the first on validation by luck alone, so the gain has to show on the test triples.
    """
    write_tsv("all.tsv", planted_triples())
    fixed = "train.batch_size=256", "train.epochs=1", "model.init=0.8", "eval.side=tail", "parallel.devices=cpu"
    result = cli("tune", "--data", "all.tsv", "--out", "found", "--trials", 14, *fixed, "--json").json
    trials, defaults = result["trials"], cli("train", "--data", "all.tsv", *fixed, "--out", "usual", "--json").json
    assert len({json.dumps(trial["settings"]) for trial in trials}) == 14
    assert trials[0]["mrr"] == result["baseline"]["valid"]["mrr"] == defaults["valid"]["mrr"]
    assert result["valid"]["mrr"] == max(trial["mrr"] for trial in trials if trial["state"] == "complete")
    assert result["test"]["mrr"] > defaults["test"]["mrr"] + 0.2
    assert {trial["state"] for trial in trials} >= {"complete", "pruned"}
    assert max(trial["settings"]["model.dim"] for trial in trials) > trials[0]["settings"]["model.dim"]
    *earlier, last = (trial["settings"] | {"model.dim": None} for trial in trials)
    assert min(len(last.items() - each.items()) for each in earlier) == 1
    assert not any("model.init" in trial["settings"] for trial in trials)
    assert result["test"]["protocol"]["sides"] == "tail"
    assert {path.parts[1] for path in Path("found").rglob("*.npy")} == {Path(result["run"]).name}

    again = cli("train", "--config", result["config"], "--out", "again", "--json").json
    assert again["test"]["mrr"] == result["test"]["mrr"] == cli("eval", "found", "--json").json["mrr"]
    assert_same_model("again", result["run"])
    assert kgtrain.load("found").config.model.init == 0.8
    page = Path(cli("report", "found").out.strip()).read_text()
    assert all(words in page for words in ("best so far", "Which settings mattered", "train.lr"))
    assert sum(result["importances"].values()) == pytest.approx(1)
    assert "(defaults)" in cli("tune", "--out", "found", "--resume", "--trials", 14).out
    assert trials_in("found") == trials


def test_ranges_and_choices_are_kept_to_and_a_failure_is_recorded(cli, small_data):
    Path("space.yaml").write_text("model:\n  name: [distmult, rotate]\n  init: [0.01, 1e20]\ntrain:\n  lr: 0.3..2\n")
    how = "--config", "space.yaml", "--data", small_data, "--out", "found", "--trials", 8, *settings("model.dim=5..9")
    trials = cli("tune", *how, "--json").json["trials"]
    assert {trial["settings"]["model.name"] for trial in trials} == {"distmult", "rotate"}
    assert all(
        0.3 <= trial["settings"]["train.lr"] <= 2 and trial["settings"]["model.dim"] in (6, 8) for trial in trials
    )
    failed = [trial for trial in trials if trial["state"] == "failed"]
    assert failed
    assert all(trial["settings"]["model.init"] == 1e20 and "diverged" in trial["problem"] for trial in failed)
    assert "train.lr was 0.3..2.0" in cli("tune", "--out", "found", "--resume", "train.lr=1", status=2).err
    assert "--resume" in cli("tune", *how, status=2).err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_search_keeps_its_finished_trials(cli, small_data, number):
    shutil.copytree(small_data, "data")
    process = start("tune", "--data", "data", "--out", "found", *settings("train.steps=600"))
    wait_for(lambda: len(trials_in("found")) > 3, process)
    trainer = wait_for(trainer_of_the_best_trial, process)
    if number == signal.SIGINT:  # First a trainer dies, as when memory runs out.
        os.kill(trainer, signal.SIGKILL)
        wait_for(lambda: any("SIGKILL" in (trial["problem"] or "") for trial in trials_in("found")), process)
    process.send_signal(number)
    finish(process, 130 if number == signal.SIGINT else -9)
    wait_for(lambda: not is_alive(trainer))
    finished = [trial for trial in trials_in("found") if trial["state"] not in ("running", "stopped")]
    with Path("found/journal.log").open("a") as journal:
        journal.write('{"op_code": 4, "wor')
    result = cli("tune", "--out", "found", "--resume", "--trials", len(finished) + 2, "--json").json
    assert all(trial in result["trials"] for trial in finished)
    assert sum(trial["state"] != "stopped" for trial in result["trials"]) == len(finished) + 2
    assert [path.name for path in Path("found").glob("*/")] == [Path(result["run"]).name]
    write_tsv("data/valid.tsv", planted_triples()[:5])
    assert "data has changed" in cli("tune", "--out", "found", "--resume", status=2).err


def test_a_resumed_search_keeps_later_work_and_replaces_what_is_gone(cli, small_data):
    how = "--data", small_data, "--out", "found", "--resume", *settings("train.lr=[1e-6,0.3]")
    first = cli("tune", *how, "--trials", 1, "--json").json
    shutil.rmtree(first["run"])
    assert cli("tune", *how, "--trials", 1, "--json").json["test"]["mrr"] == first["test"]["mrr"]
    cli("calibrate", "found")
    cli("report", "found")
    later = cli("tune", *how, "--trials", 2, "--json").json
    assert later["winner"] == 2
    assert "probability" in cli("predict", first["run"], "--head", "g0::0").out
    assert not Path("found/report.html").exists()


def test_a_budget_that_is_too_short_still_gives_a_model(cli, small_data):
    finished = cli(
        "tune", "--data", small_data, "--out", "found", "--budget", "0.01s", "parallel.devices=cpu", "--json"
    )
    assert "too short" in finished.err
    assert finished.json["test"]["mrr"] == cli("eval", "found", "--json").json["mrr"]


def test_each_card_runs_trials(small_data):
    program = """
import kgtrain.cli, kgtrain.tuning.trainers as trainers
send = trainers.Trainer._send
trainers.Trainer._send = lambda self, task: (print(task.config.parallel.devices), send(self, task))
kgtrain.cli.main()
"""
    arguments = (
        "--data",
        small_data,
        "--out",
        "found",
        "--trials",
        3,
        *settings("parallel.devices=[0,1]", "train.steps=4"),
    )
    finished = run("tune", *arguments, module=("-c", program), environment=SIMULATED)
    assert "2 trials at a time" in finished.err
    assert finished.out.splitlines()[:2] == ["(0,)", "(1,)"]
    assert [trial["state"] for trial in trials_in("found")] == ["complete"] * 3


def test_a_later_layer_replaces_a_range_or_a_value():
    Path("space.yaml").write_text(
        "train: {lr: 1e-3..1, epochs: 3}\nnegatives: {count: [all, 1e2]}\ndata: {path: ../x}\n"
    )
    config, ranges = load_search("space.yaml", ["train.lr=0.5", "train.epochs=1..4"], None)
    assert (config.train.lr, config.train.epochs) == (0.5, None)
    assert ranges == {"negatives.count": ["all", 100], "train.epochs": Range(1.0, 4.0)}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train.lr=1..0.1"], "first is the lower"),
        (["train.lr=0..1"], "greater than 0"),
        (["model.name=a..b"], "two numbers"),
        (["model.name=[complex,rotat]"], "rotate"),
        (["train.checkpoint_seconds=1..2"], "cannot be searched"),
        (["--budget", "soon"], "such as 90s"),
        (["eval.every=0"], "validation triples"),
    ],
)
def test_a_bad_search_is_refused_before_it_starts(cli, small_data, words, message):
    assert message in cli("tune", "--data", small_data, "--out", "found", *words, status=2).err
    assert not Path("found").exists()


def test_a_run_folder_is_not_taken_for_a_search(cli, small_data):
    train(small_data, "run")
    assert (
        "not a folder of `kgtrain tune`" in cli("tune", "--data", small_data, "--out", "run", "--resume", status=2).err
    )


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), (2.5, 2.5), ("10m", 600), ("1h 30min", 5400), ("0.5D", 43200)]
)
def test_a_budget_reads_as_people_write_it(text, seconds):
    assert duration(text) == seconds
