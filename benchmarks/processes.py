"""Workers, updaters and ranks. Run nothing else meanwhile."""

import os
import re
import signal
import statistics
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.multiprocessing as multiprocessing
import workload
from common import KGTRAIN, NO_RANKING, Finished, data, events, main, plain_recipe, report, start_until, torchrun, train

from kgtrain.devices.processor import threads
from kgtrain.kernels.types import MergedGradients
from kgtrain.parallel.memory import SharedMemory
from kgtrain.parallel.queue import GradientQueue, Mailbox, make_mailboxes, receive
from kgtrain.parallel.ring import Ring, RingFormat, RowFormat
from kgtrain.parallel.supervisor import Supervisor

ROWS, WIDTH, MESSAGES, DEPTH = 3000, 400, 400, 2  # One step's entity gradients on the speed workload.
ON_CPU = "parallel.devices=cpu"


def _report(what: str, finished: Finished, alone: Finished) -> None:
    result = finished.json
    ratio = result["examples_per_second"] / alone.json["examples_per_second"]
    report(what, mrr=result["test"]["mrr"], train_seconds=result["train_seconds"], over_one_worker=ratio)


def modes() -> None:
    """The plain recipe in each mode."""
    arguments = *plain_recipe(), ON_CPU
    _report("one worker", alone := train(*arguments, "parallel.workers=1"), alone)
    _report("two workers", train(*arguments, "parallel.workers=2"), alone)
    _report("two ranks", train(*arguments, program=torchrun(2)), alone)
    sent = [worker for event in events("run", "progress") for worker in event["workers"]]
    report("  a rank's step", bytes_sent=round(sum(w["bytes_sent"] for w in sent) / sum(w["steps"] for w in sent)))
    _report("a worker and an updater", train(*arguments, "parallel.workers=1", "parallel.updaters=1"), alone)
    partitioned = "parallel.workers=2", "parallel.updaters=2", "parallel.partition_relations=true"
    _report("two of each, partitions", train(*arguments, *partitioned), alone)


def _train_on_request(count: int, control: Connection) -> None:
    """Each request is a round, as the training loop would ask for it."""
    chosen = workload.settings("ComplEx", "train.steps=1e6", f"parallel.workers={count}")
    with threads(1), workload.ready_workers([*chosen, ON_CPU]) as worker_group:
        while steps := control.recv():
            started = time.perf_counter()
            worker_group.run(steps)
            control.send(time.perf_counter() - started)


def workers() -> None:
    """Two workers against two one-worker runs side by side. They take turns of a round, so that noise meets both."""
    context, controls = multiprocessing.get_context("spawn"), []
    for count in (1, 1, 2):
        control, remote = context.Pipe()
        context.Process(target=_train_on_request, args=(count, remote)).start()
        controls.append(control)

    def rate(runs: list[Connection], steps: range) -> float:
        for control in runs:
            control.send(steps)
        return sum(1000 * len(steps) / control.recv() for control in runs)

    # A round has 64 steps for each worker, which take about a second.
    starts = range(0, 41 * 128, 128)
    turns = [(rate(controls[:2], range(n, n + 64)), rate(controls[2:], range(n, n + 128))) for n in starts]
    for control in controls:
        control.send(None)
    apart, together = map(statistics.mean, zip(*turns[1:], strict=True))
    report("examples/s", side_by_side=round(apart), two_workers=round(together), ratio=together / apart)


def killed_rank() -> None:
    """The same recipe on two ranks, of which one is killed after the second checkpoint."""
    arguments = *plain_recipe(), ON_CPU, "train.checkpoint_seconds=8", "--out", "run", "--json"
    agent = start_until("checkpoint", [*torchrun(2, "--max-restarts", 1), "train", *arguments], "run", 2)
    os.kill(events("run", "start")[0]["processes"]["rank 1"], signal.SIGKILL)
    result = Finished(agent.communicate()[0], 0, 0).json
    report("restarted", from_step=result["resumed_from_step"], steps=result["steps"], mrr=result["test"]["mrr"])


class RingReader(NamedTuple):
    ring: Ring
    mailbox: Mailbox

    def serve(self, control: Connection) -> None:
        control.send(None)
        for _, gradients, _ in receive([self.ring], self.mailbox, lambda: None):
            gradients.sums.sum()


def _read_torch_queue(queue: Any, done: Any) -> None:
    torch.set_num_threads(1)
    while True:
        done.put(None)
        for _ in range(MESSAGES):
            queue.get()[1].sum()


def queue() -> None:
    """Steps' gradients a second to another process, which reads every value."""
    torch.set_num_threads(1)
    gradients = MergedGradients(torch.arange(ROWS), torch.randn(ROWS, WIDTH), torch.empty(ROWS, 0))
    context = multiprocessing.get_context("spawn")
    theirs, done = context.Queue(DEPTH), context.Queue()
    context.Process(target=_read_torch_queue, args=(theirs, done), daemon=True).start()
    done.get()
    with SharedMemory() as memory, Supervisor(memory, 1, 60) as supervisor:
        layout, ((sender,), (receiver,)) = RingFormat([RowFormat(WIDTH, 0, ROWS)], 1), make_mailboxes(1, 1)
        ring = Ring(memory.zeros((DEPTH + 1, layout.step_bytes), torch.uint8), layout)
        from processes import RingReader  # Under the name by which the child can import it.

        supervisor.start("reader", RingReader(ring, receiver), [receiver.incoming, *receiver.outgoing], 1)
        supervisor.wait_until_ready()
        ours, seconds = GradientQueue(ring, ["entity"], sender, DEPTH, lambda: None), []
        for _ in range(3):
            started = time.perf_counter()
            for _ in range(MESSAGES):
                ours.put(0, gradients, 0.1)
            ours.flush()
            between = time.perf_counter()
            for _ in range(MESSAGES):  # New tensors each time, as autograd gives them. They need not be filled.
                theirs.put((gradients.ids.clone(), torch.empty(ROWS, WIDTH)))
            done.get()
            seconds.append((between - started, time.perf_counter() - between))
    rates = [MESSAGES / min(times) for times in zip(*seconds, strict=True)]
    report("steps a second", kgtrain=rates[0], torch=rates[1], ratio=rates[0] / rates[1])


def _summed_pss(*settings: str) -> tuple[int, int]:
    wide = (
        "model.dim=34400",
        "train.batch_size=16",
        "negatives.count=8",
        "train.optimizer=row_adagrad",
        "train.steps=20000",
    )
    command = [*KGTRAIN, "train", "--data", data("fb15k-237"), *wide, *NO_RANKING, ON_CPU, *settings]
    process = start_until("progress", [*command, "--out", folder := "".join(settings)], folder, 2)
    ids = events(folder, "start")[0]["processes"].values()
    total = sum(int(re.findall(r"Pss:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[0]) for pid in ids)
    process.kill()
    process.wait()
    return len(ids), 1024 * total


def memory() -> None:
    """Summed PSS with a 2 GB table."""
    _, alone = _summed_pss("parallel.workers=1")
    count, together = _summed_pss("parallel.workers=2", "parallel.updaters=2")
    report(
        "PSS",
        one_gb=alone / 1e9,
        processes=count,
        all_gb=together / 1e9,
        each_further_mb=(together - alone) / (count - 1) / 1e6,
    )


if __name__ == "__main__":
    main(__doc__, modes, workers, killed_rank, queue, memory)
