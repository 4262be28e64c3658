"""Real ranks on the loopback address, started by torchrun or with the variables that it sets."""

import json
import os
import re
import shutil
import signal
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
from oracles import SlowModel
from steps import make_sampler
from support import (
    ROOT,
    SIMULATED,
    SIMULATED_AND_CHECKED,
    events,
    finish,
    is_alive,
    saved,
    settings,
    start,
    train,
    wait_for,
)

import kgtrain
from kgtrain.parallel.cluster.ranks import _reporting_lost_ranks

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
RUN_FILE = "-c", "import runpy, sys; runpy.run_path(sys.argv[1])"
LONG = "train.steps=400", "train.checkpoint_seconds=0.1"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(options, *arguments):
    launcher = "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", *map(str, options), "-m", "kgtrain"
    return start("train", *arguments, module=launcher, environment=LOOPBACK)


def ranks(*commands, environment=None, folders=None, **options):
    """One process for each list of arguments."""
    shared = LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(len(commands))}
    return [
        start(
            *command,
            environment=shared | (environment or {}) | {"RANK": str(rank)},
            cwd=folders and folders[rank],
            **options,
        )
        for rank, command in enumerate(commands)
    ]


def test_the_store_is_adagrad_on_the_whole_table():
    processes = ranks(*[[ROOT / "tests/sharded_table.py"]] * 3, module=RUN_FILE)
    assert [finish(process).status for process in processes] == [0] * 3


def test_two_agents_train_one_run_and_rank_it_as_one_process_does(cli, small_data):
    options = "--nnodes", 2, "--master-port", free_port()
    arguments = "--data", small_data, *settings("train.steps=121"), "--out", "run", "--json"
    agents = [torchrun([*options, "--node-rank", node, "--nproc-per-node", 1], *arguments) for node in (0, 1)]
    first, second = map(finish, agents)
    assert (second.out, "step" in second.err) == ("", False)
    slow = SlowModel("run")
    assert first.json["test"]["mr"] == pytest.approx(slow.ranks(slow.splits["test"]).mean())
    assert cli("eval", "run", "--json").json["mrr"] == first.json["test"]["mrr"] > 0.3
    assert {"entity.0-of-2", "entity.1-of-2"} <= saved("run", "checkpoints").keys()


def test_a_run_moves_between_three_ranks_one_process_and_two_ranks(small_data):
    """61 entities and 4 relation rows make uneven shards. The old rows are frozen, so they must arrive unchanged."""
    train(small_data, "old", "model.reciprocal=false")
    shutil.copytree(small_data, "data")
    with Path("data/train.tsv").open("a") as stream:
        stream.write("g0::new\tr0\tg1::0\n")
    recipe = "init.run=old", "init.freeze=entities", "data.type_separator=::"

    def on_ranks(count, steps):
        command = (
            "train",
            "--data",
            "data",
            *settings(*recipe, f"train.steps={steps}"),
            "--out",
            "run",
            "--resume",
            "--json",
        )
        return [finish(process) for process in ranks(*[command] * count)][0].json  # noqa: RUF015

    assert on_ranks(3, 40)["test"]["mrr"] == kgtrain.load("run").evaluate()["mrr"]
    shards = saved("run", "checkpoints")
    shutil.copytree("run", "checkpoint only", ignore=shutil.ignore_patterns("best"))
    np.testing.assert_array_equal(kgtrain.load("checkpoint only").entity_vectors()[1::3], shards["entity.1-of-3"])
    assert train("data", "run", *recipe, "train.steps=50", resume=True)["resumed_from_step"] == 40
    assert (saved("run", "checkpoints")["relation.accumulators"][2::3] >= shards["relation.accumulators.2-of-3"]).all()
    assert on_ranks(2, 61)["resumed_from_step"] == 50
    old = kgtrain.load("old")
    np.testing.assert_array_equal(kgtrain.load("run").entity_vectors(old.entities), old.entity_vectors())


def test_epochs_are_whole_on_ranks_and_keep_their_meaning_when_the_ranks_change(small_data):
    recipe = "negatives.by_relation=true", "negatives.chunk=64", "train.steps="
    command = "train", "--data", small_data, *settings(*recipe, "train.epochs=2"), "--out", "run", "--json"
    on_ranks, _ = (finish(process).json for process in ranks(command, command))
    assert on_ranks["examples"] == 2 * 2 * 1080
    assert train(small_data, "run", *recipe, "train.epochs=2", resume=True)["steps"] == on_ranks["steps"]
    alone = train(small_data, "run", *recipe, "train.epochs=3", resume=True)
    assert alone["examples"] == 3 * 2 * 1080
    assert alone["resumed_from_step"] == alone["steps"] * 2 / 3 < on_ranks["steps"]


def test_a_rank_without_candidates_keeps_in_step(small_data):
    """The type `alone` has one entity, and TransR fetches a projection for each block of candidates."""
    shutil.copytree(small_data, "data")
    for split, head in (("train", "g1::0"), ("test", "g1::1")):
        with Path(f"data/{split}.tsv").open("a") as stream:
            stream.write(f"{head}\tr0\talone::0\n")
    recipe = "model.name=transr", "data.type_separator=::", "negatives.in_batch=true", "train.steps=3"
    chosen = settings(*recipe, "parallel.stall_seconds=30")
    first, _ = map(finish, ranks(*[["train", "--data", "data", *chosen, "--out", "run", "--json"]] * 2))
    assert first.json["test"]["mrr"] == kgtrain.load("run").evaluate()["mrr"]


@pytest.mark.parametrize(("by_relation", "own_share"), [(False, 1), (True, 0.5)])
def test_triples_go_to_their_rarer_end_unless_they_are_the_hard_negatives(tmp_path, by_relation, own_share):
    (tmp_path / "train.tsv").write_text("".join(f"hub\tr\te{number}\n" for number in range(1000)))
    chosen = "parallel.ranks=2", "negatives.in_batch=true", f"negatives.by_relation={by_relation}"
    _, plan = make_sampler(tmp_path, *chosen)
    tails = [share.data.triples[:, 2].numpy() for share in plan.division.shares(plan.graph)]
    assert sorted(np.concatenate(tails)) == list(range(1, 1001))
    assert [np.mean(own % 2 == rank) for rank, own in enumerate(tails)] == pytest.approx([own_share] * 2, abs=0.06)


def test_host_shards_serve_workers_on_gpus(small_data):
    command = (
        "train",
        "--data",
        small_data,
        *settings("parallel.devices=[1]", "parallel.table=host", "train.steps=81"),
        "--json",
    )
    first, _ = map(finish, ranks(command, command, environment=SIMULATED))
    assert first.json["test"]["mrr"] > 0.5


def test_each_rank_checks_its_own_card(small_data):
    chosen = settings("parallel.devices=auto", "train.steps=81", "parallel.cuda_graph=false")
    command = "train", "--data", small_data, *chosen, "--out", "run", "--json"
    first, _ = map(finish, ranks(command, command, environment=SIMULATED_AND_CHECKED | {"SIMULATED_FAULT": "kernel 1"}))
    assert re.search("the step fails its check on GPU 1 .* for rank 1. .* the tuned kernels,", first.err)
    assert "Checking the queue against the reference on GPU 0, 1" in first.err
    assert first.json["test"]["mrr"] > 0.5


def test_two_agents_resume_after_a_rank_is_killed(small_data):
    """Rank 0 is stopped too, so that it cannot fail. Its agent then restarts it without counting that."""
    meeting = "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--local-addr", "127.0.0.1"
    options = "--nnodes", 2, "--nproc-per-node", 1, "--max-restarts", 3, "--shutdown-timeout", 1, *meeting
    agents = [torchrun(options, "--data", small_data, *settings(*LONG), "--json") for _ in range(2)]
    wait_for(lambda: events("runs/001", "checkpoint"), agents[0])
    processes = events("runs/001", "start")[0]["processes"]
    os.kill(processes["main"], signal.SIGSTOP)
    os.kill(processes["rank 1"], signal.SIGKILL)
    (result,) = filter(None, (finish(agent).json for agent in agents))
    assert (result["run"], result["steps"]) == ("runs/001", 400)
    assert result["resumed_from_step"] > 0
    assert result["test"]["mrr"] > 0.8


def test_the_time_limit_is_for_all_restarts_together(small_data):
    options = "--nproc-per-node", 2, "--max-restarts", 1, "--master-port", free_port()
    chosen = settings("train.steps=1e8", "train.time_limit_seconds=1")
    finished = finish(torchrun(options, "--data", small_data, *chosen, "--out", "run", "--json"), 1)
    assert (finished.json["status"], len(events("run", "start"))) == ("interrupted", 1)
    assert "is used up" in finished.err


def test_ranks_find_their_own_gpus_where_the_launcher_does_not_say(small_data):
    script = """
import kgtrain.parallel.cluster.owners as shard, support, sys
choose = shard.worker_device
shard.worker_device = lambda *arguments: print(device := choose(*arguments)) or device
support.train(sys.argv[1], "run", "parallel.devices=auto", "parallel.table=host", "train.steps=2")
"""
    processes = ranks([small_data], [small_data], module=("-c", script), environment=SIMULATED)
    assert [finish(process).out for process in processes] == ["sim:0\n", "sim:1\n"]


def test_ranks_train_a_users_own_model_and_send_no_pickle(small_data):
    script = """
import faulty_model, support, sys, torch.distributed.distributed_c10d as c10d
del c10d._object_to_tensor, c10d._tensor_to_object
print(support.train(sys.argv[1], "run", "model.name=lopsided", "train.steps=81")["test"]["mrr"])
"""
    first, second = (finish(process).out for process in ranks([small_data], [small_data], module=("-c", script)))
    assert float(first) == float(second) > 0.15


def test_an_error_of_nccl_keeps_its_cause():
    cause = "Error while creating shared memory segment /dev/shm/nccl-a1 (size 9637888)"
    text = f"NCCL error in: Utils.cpp:77, unhandled system error\nncclSystemError: Call failed.\nLast error:\n{cause}"
    with pytest.raises(kgtrain.RunError) as caught, _reporting_lost_ranks(0):
        raise torch.distributed.DistBackendError(text)
    assert cause in str(caught.value)
    assert "has died" not in str(caught.value)


@pytest.mark.parametrize(
    ("victim", "number", "status", "words"),
    [
        (0, signal.SIGKILL, 1, "another rank has died"),
        (1, signal.SIGSTOP, 1, "did not answer in time"),
        (1, signal.SIGTERM, 143, "The checkpoint is saved"),
    ],
)
def test_a_signal_to_one_rank_ends_the_other(small_data, victim, number, status, words):
    chosen = settings("train.steps=1e6", "train.checkpoint_seconds=0.1", "parallel.stall_seconds=6")
    processes = ranks(*[["train", "--data", small_data, *chosen, "--out", "run"]] * 2)
    try:
        wait_for(lambda: events("run", "checkpoint"), processes[0])
        processes[victim].send_signal(number)
        message = finish(processes[1 - victim], status, seconds=150).err
    finally:
        processes[victim].kill()
        processes[victim].communicate()
    assert words in message
    assert "Traceback" not in message
    assert json.loads(Path("run/run.json").read_text())["status"] != "finished"
    assert not any(is_alive(process.pid) for process in processes)


@pytest.mark.parametrize("difference", ["settings", "data", "folder"])
def test_ranks_that_differ_are_refused(small_data, difference):
    for name in ("a", "b"):
        shutil.copytree(small_data, f"{name}/data")
    if difference == "data":
        Path("b/data/test.tsv").write_text("x\ty\tz\n")
    # This path is another folder in each process, as a local disk is on each machine.
    command = ["train", "--data", "data", *settings(), "--out", "/proc/self/cwd/run"]
    processes = ranks(command, command + ["train.lr=0.5"] * (difference == "settings"), folders=["a", "b"])
    first, second = (finish(process, 2) for process in processes)
    assert {"settings": "train.lr", "data": "other data files", "folder": "rank 1 cannot see"}[difference] in first.err
    assert second.err == ""


@pytest.mark.parametrize(
    "setting", ["negatives.count=all", "encoder.name=gat", "parallel.updaters=1", "parallel.table=disk"]
)
def test_what_cannot_be_sharded_is_refused_by_name(cli, small_data, setting):
    message = cli("train", "--data", small_data, *settings(setting, "parallel.ranks=4"), "--dry-run", status=2).err
    assert setting.partition("=")[0] in message


def test_ranks_train_and_rank_a_table_that_every_step_uses_whole(small_data):
    chosen = settings("model.name=tucker", "model.relation_dim=3", "train.steps=8")
    first, _ = map(finish, ranks(*[["train", "--data", small_data, *chosen, "--out", "run", "--json"]] * 2))
    assert first.json["test"]["mr"] == pytest.approx(kgtrain.load("run").evaluate()["mr"], abs=0.05)
    assert saved("run")["core"].all()  # It starts as diagonals.
