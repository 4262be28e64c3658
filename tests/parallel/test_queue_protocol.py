"""Queues between simulated cards whose streams are late and out of step."""

import os
import signal

import numpy as np
import pytest
from support import SIMULATED, events, finish, is_alive, run, saved, settings, start, wait_for

import kgtrain

LATE = {"SIMULATED_CARDS": "3", "SIMULATED_LATENESS": "0.02"}
PEERS = "parallel.table=sharded parallel.devices=[0,1,2]"
EXCHANGE = f"{PEERS} parallel.peer_access=false"
HOST = "parallel.table=host parallel.devices=[0,1] parallel.updaters=2"


def probe(data, mode, depth, **variables):
    """How many counts are wrong, and the most steps that a lookup missed."""
    program = "-c", "import forked_children, probed_gpu, sys; probed_gpu.main(*sys.argv[1:])"
    arguments = data, *mode.split(), f"parallel.queue_depth={depth}", "train.steps=90"
    record = run(*arguments, module=program, environment=LATE | {"KGTRAIN_ACCELERATOR": "probed_gpu"} | variables).json
    return record["wrong"], np.flatnonzero(record["missed"]).max()


@pytest.mark.parametrize(
    ("mode", "depth"),
    [(PEERS, 0), (f"{PEERS} parallel.cuda_graph=false", 1), (PEERS, 7), (EXCHANGE, 1), (HOST, 2)],
    ids=["peers", "peers without graphs", "peers with slots of four", "exchange", "host"],
)
def test_each_gradient_is_applied_once_within_the_depth(small_data, mode, depth):
    wrong, missed = probe(small_data, mode, depth)
    assert wrong == 0
    assert min(depth, 1) <= missed <= depth


def test_steps_that_an_exchange_has_no_room_for_are_taken_again(small_data):
    assert probe(small_data, EXCHANGE, 2, PROBE_SMALL_SEGMENTS="1") == (0, 2)


def test_an_updater_that_does_not_wait_for_a_slot_is_caught(small_data):
    wrong, _ = probe(small_data, PEERS, 1, SIMULATED_FAULT="hasty updater")
    assert wrong > 0


def test_a_worker_that_does_not_wait_for_the_updaters_is_caught(small_data):
    _, missed = probe(small_data, PEERS, 1, SIMULATED_FAULT="hasty worker")
    assert missed > 1


def assert_a_killed_peer_ends_the_run(data, *overrides, planted=""):
    chosen = "parallel.table=sharded", "parallel.devices=[0,1]", "train.steps=1e6", "train.checkpoint_seconds=0.2"
    arguments = "train", "--data", data, *settings(*chosen, "parallel.cuda_graph=false", *overrides), "--out", "run"
    program = "-c", f"import forked_children, time, kgtrain.cli\n{planted}\nkgtrain.cli.main()"
    process = start(*arguments, module=program, environment=SIMULATED | LATE)
    wait_for(lambda: len(events("run", "checkpoint")) > 1, process)
    processes = events("run", "start")[0]["processes"]
    os.kill(processes["worker 1"], signal.SIGKILL)
    assert f"worker 1 (process {processes['worker 1']}) was killed by SIGKILL" in finish(process, 1, seconds=5).err
    assert not any(map(is_alive, processes.values()))
    last_shard = saved("run", "checkpoints")["entity.1-of-2"]
    np.testing.assert_array_equal(kgtrain.load("run").entity_vectors()[1::2], last_shard)


@pytest.mark.parametrize("has_peers", [True, False])
def test_a_killed_peer_ends_the_run_at_once_with_a_whole_checkpoint_behind_it(small_data, has_peers):
    assert_a_killed_peer_ends_the_run(small_data, f"parallel.peer_access={has_peers}")


def test_a_supervisor_that_sleeps_on_a_death_is_caught(small_data):
    with pytest.raises(AssertionError, match="timed out"):
        assert_a_killed_peer_ends_the_run(
            small_data, planted="forked_children.supervisor._failure = lambda *_: time.sleep(60)"
        )


def test_a_checkpoint_that_lacks_a_shard_is_caught(small_data):
    planted = """
from kgtrain.parallel.shards.shard import Shard
write = Shard.write_checkpoint
Shard.write_checkpoint = lambda self, folder: write(self, folder.parent if self._rank == 0 else folder)
"""
    with pytest.raises(kgtrain.KgtrainError, match="entity.0-of-2"):  # noqa: RUF043
        assert_a_killed_peer_ends_the_run(small_data, planted=planted)
