"""Closed terminals, signals, other runs and other readers cost neither a model nor a user's files."""

import json
import os
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import pytest
from support import events, finish, planted_triples, saved, settings, start, train, wait_for, write_tsv

import kgtrain

ENDLESS = "train.steps=1e8", "parallel.workers=1"


def status_of(run):
    return json.loads(Path(run, "run.json").read_text())["status"]


@pytest.mark.parametrize(("limit", "status", "outcome"), [("", 0, "finished"), ("1e-9", 143, "interrupted")])
def test_training_outlives_the_reader_of_its_output(small_data, limit, status, outcome):
    chosen = settings(f"train.time_limit_seconds={limit}")
    process = start("train", "--data", small_data, *chosen, "--out", "run", "--json", stderr=subprocess.STDOUT)
    process.stdout.close()
    assert (process.wait(200), status_of("run")) == (status, outcome)
    assert saved("run", "checkpoints")


def test_results_that_cannot_be_written_are_a_failure(small_data):
    with Path("/dev/full").open("w") as full:
        process = start("inspect", small_data, stdout=full)
    assert "No space left" in process.communicate()[1]
    assert process.returncode == 1


@pytest.mark.parametrize(("number", "under_nohup"), [(signal.SIGHUP, False), (signal.SIGUSR1, True)])
def test_a_hangup_or_a_schedulers_warning_saves_a_checkpoint(small_data, number, under_nohup):
    def prepare():
        signal.signal(signal.SIGHUP, signal.SIG_IGN if under_nohup else signal.SIG_DFL)

    process = start("train", "--data", small_data, *settings(*ENDLESS), "--out", "run", preexec_fn=prepare)
    wait_for(lambda: events("run", "start"), process)
    process.send_signal(signal.SIGHUP)
    if under_nohup:
        process.send_signal(number)
    assert f"stopped by {number.name}" in finish(process, 128 + number).err
    assert saved("run", "checkpoints")["entity.accumulators"].any()


def test_overwriting_keeps_other_files_and_the_old_model_until_there_is_a_new_one(cli, small_data):
    old = train(small_data, "run")
    snapshot = next(Path("run/best").iterdir())
    names = "best/notes", "best/202401/a.npy", "checkpoints/7/entity.npy", "graph/my.tsv", "report.html"
    mine = [*(Path("run", name) for name in names), snapshot / "entity_normalised.npy"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("keep")
    command = "train", "--data", small_data, "--out", "run", "--overwrite", "--json"
    for _ in range(2):
        cli(*command, *settings("train.lr=1e15", "model.dim=8"), status=1)
        finished = cli("eval", "run", "--json")
        assert finished.json["mrr"] == old["test"]["mrr"]
        assert "the run that it replaces" in finished.err
    new = cli(*command, *settings("model.name=distmult")).json
    assert cli("eval", "run", "--json").json["mrr"] == new["test"]["mrr"] != old["test"]["mrr"]
    assert [path.read_text() for path in mine] == ["keep"] * len(mine)
    assert not Path("run/.replaced").exists()


def test_a_run_stops_when_its_folder_is_another_runs(small_data):
    chosen = settings(*ENDLESS, "eval.every_steps=50")
    process = start("train", "--data", small_data, *chosen, "--out", "run")
    wait_for(lambda: events("run", "validation"), process)
    process.send_signal(signal.SIGSTOP)
    shutil.rmtree("run")
    second = train(small_data, "run", "model.name=distmult")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    process.send_signal(signal.SIGCONT)
    assert "no longer this run's folder" in finish(process, 1).err
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before
    assert kgtrain.load("run").evaluate()["mrr"] == second["test"]["mrr"]


def test_a_reader_gets_the_next_model_when_its_own_is_replaced(small_data, monkeypatch):
    """The trainer gets its turn at the worst moment: after the reader has chosen a snapshot."""
    from kgtrain.runs import snapshots

    train(small_data, "run", "train.steps=4")
    load = snapshots.Snapshot.load

    def load_late(snapshot, names):
        monkeypatch.setattr(snapshots.Snapshot, "load", load)
        train(small_data, "run", resume=True)
        assert not snapshot.path.exists()
        return load(snapshot, names)

    monkeypatch.setattr(snapshots.Snapshot, "load", load_late)
    assert (kgtrain.load("run").entity_vectors() == saved("run")["entity"]).all()


def test_every_read_of_a_live_run_succeeds(small_data):
    chosen = settings(*ENDLESS, "train.checkpoint_seconds=0.001", "eval.every=0")
    process = start("train", "--data", small_data, *chosen, "--out", "run")
    try:
        wait_for(lambda: events("run", "checkpoint"), process)
        assert len({kgtrain.load("run").entity_vectors().tobytes() for _ in range(60)}) > 1
    finally:
        process.kill()
        process.communicate()


def test_a_file_that_cannot_be_removed_does_not_end_the_run(small_data, monkeypatch):
    """On NFS, that is any file that another process has open."""

    def busy(*_, **__):
        raise OSError(16, "Device or resource busy")

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", busy)
        assert train(small_data, "run", "eval.every_steps=4")["status"] == "finished"
    assert list(Path("run").rglob("*.partial"))
    train(small_data, "run", "eval.every_steps=4", "train.steps=44", resume=True)
    assert not list(Path("run").rglob("*.partial"))


@pytest.mark.parametrize("command", ["split", "npy", "dglke", "import"])
def test_an_empty_folder_is_filled_and_not_replaced(cli, small_data, monkeypatch, tmp_path, command):
    run, graph = train(small_data, tmp_path / "run")["run"], write_tsv(tmp_path / "graph.tsv", planted_triples())
    cli("export", run, "--format", "dglke", "--out", "theirs")
    (out := tmp_path / "out").mkdir(mode=0o700)
    inode = out.stat().st_ino
    monkeypatch.chdir(out)
    others = {"split": ["split", graph], "import": ["import", tmp_path / "theirs"]}
    cli(*others.get(command, ["export", run, "--format", command]), "--out", ".")
    assert (out.stat().st_ino, stat.S_IMODE(out.stat().st_mode)) == (inode, 0o700)
    assert len(names := [path.name for path in Path().iterdir()]) >= 3
    assert not [name for name in names if name.startswith(".")]
