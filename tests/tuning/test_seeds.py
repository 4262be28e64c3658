"""`train --seeds`."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from support import (
    SIMULATED,
    assert_same_model,
    events,
    finish,
    run,
    settings,
    start,
    train,
    wait_for,
    workplace_triples,
    write_tsv,
)

import kgtrain


def test_seeds_share_a_split_and_each_can_be_repeated(cli):
    write_tsv("all.tsv", workplace_triples())
    command = "train", "--data", "all.tsv", "--out", "run", "--seeds", 3, *settings("train.seed=4"), "--json"
    result = cli(*command).json
    assert result["runs"] == [f"run/seed-{seed}" for seed in (4, 5, 6)]
    assert len({Path(folder, "graph/test.npy").read_bytes() for folder in [*result["runs"], result["run"]]}) == 1
    mrrs = [kgtrain.load(folder).evaluate()["mrr"] for folder in result["runs"]]
    assert len(set(mrrs)) == 3
    assert (result["mean"]["test"]["mrr"], result["spread"]["test"]["mrr"]) == pytest.approx(
        (np.mean(mrrs), np.std(mrrs, ddof=1))
    )
    assert cli("eval", "run", "--json").json["mrr"] == result["test"]["mrr"]
    cli("train", "--config", "run/seed-6/config.yaml", "--out", "again")
    assert_same_model("again", "run/seed-6")
    assert "--resume" in cli(*command, status=2).err


def test_seeds_that_are_stopped_resume_to_the_same_models(cli, small_data):
    command = "train", "--data", small_data, "--out", "run", "--seeds", 3, *settings("train.steps=3000"), "--resume"
    process = start(*command)
    wait_for(lambda: events("run/seed-0", "progress"), process)
    process.send_signal(signal.SIGINT)
    assert "--resume" in finish(process, 130).err
    assert json.loads(Path("run/seed-0/run.json").read_text())["status"] == "interrupted"
    assert "no finished run" in cli("eval", "run", status=2).err
    assert "standard deviation" in cli(*command).out
    train(small_data, "whole", "train.steps=3000")
    assert_same_model("whole", "run/seed-0")


def test_seeds_are_never_mixed_with_those_of_other_settings(cli, small_data):
    def seeds(count, *words, status=0):
        return cli(
            "train",
            "--data",
            small_data,
            "--out",
            "run",
            "--seeds",
            count,
            *settings(*words[1:]),
            words[0],
            status=status,
        )

    def rates():
        return [kgtrain.load(folder).config.train.lr for folder in sorted(Path("run").glob("seed-*"))]

    seeds(3, "--resume", "train.lr=0.01")
    seeds(3, "--overwrite", "train.lr=0.2", "train.time_limit_seconds=1e-6", status=143)
    seeds(3, "--resume", "train.lr=0.2")
    assert rates() == [0.2] * 3
    assert "train.lr was 0.2" in seeds(4, "--resume", "train.lr=0.5", status=2).err
    shutil.rmtree("run/ensemble")
    assert "ensemble is gone" in cli("eval", "run", status=2).err
    seeds(3, "--resume", "train.lr=0.2")
    assert len(cli("predict", "run", "--head", "g0::0", "--json").json["predictions"]) == 10
    seeds(2, "--overwrite", "train.lr=0.3")
    assert rates() == [0.3] * 2


def test_each_seed_takes_a_card_of_its_own(small_data):
    arguments = settings("parallel.devices=[0,1]", "train.steps=4")
    run("train", "--data", small_data, "--out", "run", "--seeds", 2, *arguments, environment=SIMULATED)
    manifests = [json.loads(Path(f"run/seed-{seed}/run.json").read_text()) for seed in (0, 1)]
    assert [manifest["settings"]["parallel.devices"] for manifest in manifests] == [[0], [1]]


def test_seeds_of_a_warm_start_and_of_a_run_that_diverges(cli, small_data):
    train(small_data, "old")
    warm = "--data", small_data, "--init-from", "old", "parallel.devices=cpu", "train.steps=2"
    assert len(cli("train", *warm, "--seeds", 2, "--json").json["runs"]) == 2
    assert "diverged" in cli("train", "--data", small_data, "--seeds", 2, *settings("train.lr=1e20"), status=1).err
