"""Workers and updaters as real processes."""

import gc
import itertools
import json
import os
import re
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same_model, events, finish, is_alive, saved, settings, start, train, wait_for

import kgtrain
from kgtrain.kernels.types import MergedGradients
from kgtrain.kg.graph import KnowledgeGraph, names_array
from kgtrain.parallel.dealing import Dealer, claimed
from kgtrain.parallel.memory import SharedMemory, loads
from kgtrain.parallel.queue import GradientQueue, PeerLostError, make_mailboxes, receive
from kgtrain.parallel.ring import Ring, RingFormat, RowFormat
from kgtrain.training.shares import CROSS, partition_relations


def test_every_gradient_arrives_once_at_its_owner_even_across_slots():
    workers, updaters = 2, 3
    sent, received = torch.zeros(workers, 2, 50, 4), torch.zeros(updaters, 2, 50, 4)

    def update(number):
        with suppress(PeerLostError):
            for table, (ids, sums, squares), lr in receive(rings, of_updaters[number], lambda: None):
                received[number, table].index_add_(0, ids, sums * squares * lr)

    def work(rank):
        queue = GradientQueue(rings[rank], ["first", "second"], of_workers[rank], 2, lambda: None)
        random = torch.Generator().manual_seed(rank)
        for step, table in itertools.product(range(100), range(2)):
            ids = torch.randperm(51, generator=random)[: step % 31] - 1
            sums = torch.randint(1, 9, (len(ids), 4), generator=random).float()
            queue.put(table, MergedGradients(ids, sums, sums[:, :1].clone()), float(step))
            sent[rank, table].index_add_(0, ids[ids >= 0], (sums * sums[:, :1])[ids >= 0] * step)
        queue.flush()

    with SharedMemory() as memory:
        layout = RingFormat([RowFormat(4, 1, 12), RowFormat(4, 1, 7)], updaters)
        rings = [Ring(memory.zeros((3, layout.step_bytes), torch.uint8), layout) for _ in range(workers)]
        of_workers, of_updaters = make_mailboxes(workers, updaters)
        threads = [threading.Thread(target=work, args=[rank]) for rank in range(workers)]
        threads += [threading.Thread(target=update, args=[number], daemon=True) for number in range(updaters)]
        for thread in threads:
            thread.start()
        for thread in threads[:workers]:
            thread.join()
        for number in range(updaters):
            assert torch.equal(received[number], sent.sum(0) * (torch.arange(50) % updaters == number)[:, None])
        for descriptor in of_workers[0].outgoing:
            os.close(descriptor)


@pytest.mark.parametrize("workers", [2, 3, 64])
@pytest.mark.parametrize("count", [1, 5, 1000, 10**9])
def test_dealt_shares_are_each_step_once(count, workers):
    with Dealer() as dealer:
        dealer.deal(range(7, 7 + count), workers)
        shares = list(claimed(dealer.descriptor))
    assert [share.start for share in shares] == [7, *(share.stop for share in shares[:-1])]
    assert shares[-1].stop == 7 + count
    assert all(shares)


def test_a_slow_worker_takes_fewer_steps(small_data):
    import faulty_model  # noqa: F401 - registers the model

    result = train(small_data, "run", "model.name=lopsided", "parallel.workers=2", "train.steps=1020", "eval.every=0")
    slow, fast = np.sum([[worker["steps"] for worker in event["workers"]] for event in events("run", "progress")], 0)
    assert slow + fast == 1020
    assert result["examples"] == 30 * 2 * 1080
    assert slow < fast / 1.5


def test_a_worker_that_waits_for_each_update_matches_training_in_place(small_data):
    train(small_data, "in place", "model.name=transr")
    train(small_data, "queued", "model.name=transr", "parallel.updaters=2", "parallel.queue_depth=0")
    assert_same_model("in place", "queued", "checkpoints")


def test_one_worker_with_partitions_writes_back_every_row_and_accumulator(small_data):
    train(small_data, "plain", "model.name=transr")
    train(small_data, "partitioned", "model.name=transr", "parallel.partition_relations=true")
    assert_same_model("plain", "partitioned", "checkpoints")


def test_workers_share_the_work_and_their_number_may_change(small_data):
    length = "train.steps=340", "model.dim=32"
    with pytest.raises(kgtrain.RunInterrupted):
        train(small_data, "run", *length, "parallel.workers=2", "train.time_limit_seconds=1e-9")
    pool = "parallel.workers=2", "parallel.updaters=1", "parallel.queue_depth=2", "parallel.sync_interval=2"
    result = train(small_data, "run", *length, *pool, resume=True)
    assert result["examples"] == 10 * 2 * 1080
    assert result["test"]["mrr"] > 0.9
    # One worker may take all the steps of a short round.
    reports = [event["workers"] for event in events("run", "progress")]
    assert all(any(workers[number]["examples_per_second"] > 0 for workers in reports) for number in range(2))
    for worker in reports[-1]:
        assert worker["blocked_seconds"] >= 0
        assert 0 <= worker["staleness"] <= 2


def test_partitions_with_relation_prediction_train_every_relation(small_data):
    pool = "parallel.workers=2", "parallel.partition_relations=true", "loss.relation_weight=0.2"
    pool += "negatives.in_batch=true", "negatives.by_relation=true"
    result = train(small_data, "run", "train.steps=", "train.epochs=10", "model.dim=32", *pool)
    assert result["examples"] == 10 * 2 * 1080
    assert result["test"]["mrr"] > 0.9
    assert saved("run", "checkpoints")["relation.accumulators"].all()


@pytest.mark.parametrize("workers", [1, 2, 3, 8])
@pytest.mark.parametrize("counts", [[100], [10] * 30, [500, 40, 30, *[5] * 40], [3, 4], [1]], ids=str)
def test_partitions_are_balanced_and_an_owned_relation_has_one_worker(counts, workers):
    triples = np.zeros((sum(counts), 3), np.int32)
    triples[:, 1] = np.repeat(np.arange(len(counts)), counts)
    graph = KnowledgeGraph(names_array(["e"]), names_array([str(r) for r in range(len(counts))]), triples)
    of_triples, of_relations = partition_relations(graph, workers, 0)
    assert np.ptp(np.bincount(of_triples, minlength=workers)) <= 1
    for rank in range(workers):
        assert set(of_relations[triples[of_triples == rank, 1]]) <= {rank, CROSS}


@pytest.fixture
def pool(small_data):
    """A long run with a worker and an updater, and its process ids by name."""
    overrides = "train.steps=1e8", "parallel.workers=1", "parallel.updaters=1", "parallel.stall_seconds=3"
    process = start("train", "--data", small_data, *settings(*overrides), "--out", "run")
    pids = wait_for(lambda: events("run", "start"), process)[0]["processes"]
    yield process, pids
    try:
        wait_for(lambda: not any(map(is_alive, pids.values())), seconds=10)
        assert json.loads(Path("run/run.json").read_text())["status"] != "finished"
    finally:
        for pid in filter(is_alive, pids.values()):
            os.kill(pid, signal.SIGKILL)


def fill_the_queue(pids):
    os.kill(pids["updater 0"], signal.SIGSTOP)
    time.sleep(0.3)


@pytest.mark.parametrize(("victim", "is_full"), [("worker 0", False), ("worker 0", True), ("updater 0", True)])
def test_a_killed_child_ends_the_run_by_name(pool, victim, is_full):
    process, pids = pool
    if is_full:
        fill_the_queue(pids)
    os.kill(pids[victim], signal.SIGKILL)
    assert f"{victim} (process {pids[victim]}) was killed by SIGKILL" in finish(process, 1, seconds=10).err


def test_a_stalled_updater_is_named_and_not_the_worker_that_it_blocks(pool):
    process, pids = pool
    fill_the_queue(pids)
    assert f"updater 0 (process {pids['updater 0']}) stalled" in finish(process, 1, seconds=15).err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_to_every_process_drains_a_full_queue_and_saves(pool, number):
    process, pids = pool
    fill_the_queue(pids)
    for pid in pids.values():
        os.kill(pid, number)
    os.kill(pids["updater 0"], signal.SIGCONT)
    assert "The checkpoint is saved" in finish(process, 128 + number).err
    assert saved("run", "checkpoints")["entity.accumulators"].any()


@pytest.fixture
def _fresh_children(monkeypatch):
    monkeypatch.setenv("FRESH_CHILDREN", "1")


def test_no_port_or_named_memory_is_used_and_a_killed_parent_leaves_no_process(_fresh_children, pool):
    process, pids = pool
    listings = "".join(path.read_text() for path in Path("/proc/net").glob("[tu][cd]p*") if path.is_file()).split()
    for pid in pids.values():
        assert not re.search("/dev/shm/(?!sem)", Path(f"/proc/{pid}/maps").read_text())
        links = [str(path.readlink()) for path in Path(f"/proc/{pid}/fd").iterdir() if path.exists()]
        assert not any(link[8:-1] in listings for link in links if link.startswith("socket:"))
    process.kill()
    finish(process, -signal.SIGKILL, seconds=10)


def test_open_files_grow_with_the_processes_and_not_with_their_pairs():
    before = set(Path("/proc/self/fd").iterdir())
    boxes = [box for side in make_mailboxes(16, 16) for box in side]
    opened = set(Path("/proc/self/fd").iterdir()) - before
    for descriptor in {end for box in boxes for end in (box.incoming, *box.outgoing)}:
        os.close(descriptor)
    assert len(opened) == 2 * (16 + 16)


@pytest.mark.skipif(tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (6, 1), reason="needs Linux 6.1")
def test_a_shared_table_is_in_huge_pages_for_every_process_that_maps_it():
    def kilobytes():
        return int(re.search(r"ShmemPmdMapped: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[1])

    if "[deny]" in "".join(path.read_text() for path in Path("/sys/kernel/mm").glob("transparent_hugepage/shmem_en*")):
        pytest.skip("this system denies huge pages")
    gc.collect()
    before = kilobytes()
    with SharedMemory() as memory:
        table = memory.zeros((2**20 + 1, 2)).add_(3)
        other = loads(memory.dumps(table)[0])
        assert other.unique().tolist() == [3]
        assert kilobytes() - before == 2 * 8192


def test_a_worker_that_raises_is_named_with_the_cause(small_data):
    import faulty_model  # noqa: F401 - registers the model

    with pytest.raises(kgtrain.RunError, match=r"(?s)worker \d .* failed.*a planted fault"):
        train(small_data, "run", "model.name=faulty", "parallel.workers=2")
