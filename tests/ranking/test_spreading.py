"""Ranking on several simulated cards."""

from types import SimpleNamespace

import pynvml
import pytest
import torch
from support import SIMULATED, run, train

from kgtrain.devices.cards import query_card

PRELUDE = """
import json, sys, threading
import numpy as np, pytest, torch, kgtrain
from ranking_cases import ranking_case
from simulated_gpu import ACCELERATOR, COUNTS, Simulator
from kgtrain.kernels import Kernels
from kgtrain.ranking import spreading
CARDS, USED = [ACCELERATOR.device(number) for number in range(3)], set()
count_ahead = Kernels.count_ahead
Kernels.count_ahead = lambda self, *arguments: USED.add(self.device.index) or count_ahead(self, *arguments)
def spread(case, kernels_for=Kernels, **options):
    model, tables, evaluation, ranks = case
    USED.clear()
    counts = spreading.count_on_devices(evaluation.task, model, tables, CARDS, kernels_for, **options)
    np.testing.assert_array_equal(evaluation.ranks_from(counts), ranks)
    return USED
"""


def on_three_cards(script, *arguments):
    return run(*arguments, module=("-c", PRELUDE + script), environment=SIMULATED | {"SIMULATED_CARDS": "3"})


def test_parts_of_the_queries_or_of_the_candidates_add_up_to_exact_ranks():
    on_three_cards("""
assert spread(ranking_case("complex", 1)) == {0}
spreading._LEAST_SECONDS = 1e-15
for name, seed in ("complex", 3), ("transr", 2), ("rotate", 1):
    for tested in 2, 12:
        model, tables, *rest = ranking_case(name, seed, tested)
        assert spread((model, tables, *rest)) == {0, 1, 2}
        assert spread((model, {key: table.to(CARDS[1]) for key, table in tables.items()}, *rest)) == {0, 1, 2}

from kgtrain.ranking.scorer import Scorer
loaded, rows = {}, Scorer.candidate_rows
Scorer.candidate_rows = lambda self, ids: loaded.setdefault(self.device.index, []).extend(ids) or rows(self, ids)
spreading._LARGE_TABLE_FLOATS = 100
spread(ranking_case("complex", 1, 12))
assert loaded == {0: [*range(15)], 1: [*range(15, 31)], 2: [*range(31, 47)]}
""")


def test_cards_that_refuse_a_failure_and_a_poll_that_gives_up():
    notes = on_three_cards("""
import time
spreading._LEAST_SECONDS, case = 1e-15, ranking_case("complex", 1)
def failing(errors):
    def kernels_for(device):
        if device.index in errors:
            raise errors[device.index]
        return Kernels(device)
    return kernels_for
full, taken = torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("device(s) is/are busy or unavailable")
assert spread(case, failing({0: full, 2: taken})) == {1}
with pytest.raises(torch.OutOfMemoryError):
    spread(case, failing({0: full, 1: full, 2: full}))
with pytest.raises(RuntimeError, match="illegal"):
    spread(case, failing({1: RuntimeError("an illegal memory access")}))

def give_up():
    assert threading.current_thread() is threading.main_thread()
    raise KeyboardInterrupt
def endless(task, scorer, advance):
    while True:
        advance(1)
        time.sleep(0.01)
spreading.RankingTask.counts = endless
with pytest.raises(KeyboardInterrupt):
    spread(case, poll=give_up)
assert not any(thread.name.startswith("ranking") for thread in threading.enumerate())
""").err
    assert "GPU 2 cannot help to rank: device(s) is/are busy" in notes


def test_a_card_that_ends_early_does_not_let_the_others_use_tf32():
    on_three_cards("""
from contextlib import contextmanager
matmul, using, seen = torch.backends.cuda.matmul, Simulator.using, []
entered, first_in, first_left = threading.Barrier(3), threading.Event(), threading.Event()
@contextmanager
def as_cuda_does(self, device):
    if device.index:
        first_in.wait()
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    first_in.set()
    entered.wait()
    if device.index:
        first_left.wait()
    with using(self, device):
        seen.append(matmul.fp32_precision)
        yield
    matmul.fp32_precision = before
    first_left.set()
Simulator.using, spreading._LEAST_SECONDS, matmul.fp32_precision = as_cuda_does, 1e-15, "tf32"
spread(ranking_case("complex", 1))
assert (seen, matmul.fp32_precision) == (["ieee"] * 3, "tf32")
""")


def test_auto_takes_the_idle_cards_and_a_number_takes_one(small_data):
    train(small_data, "run", "data.type_separator=::")
    on_three_cards("""
spreading._LEAST_SECONDS, card = 1e-15, Simulator.card
def used(device, **protocol):
    expected = kgtrain.load("run", "cpu").evaluate(**protocol)
    USED.clear()
    assert kgtrain.load("run", device).evaluate(**protocol) | {"seconds": 0} == expected | {"seconds": 0}
    return USED
assert used("auto") == used("auto", typed=True) == used("auto", sample_candidates=20, raw=True) == {0, 1, 2}
assert used(1) == {1}
USED.clear()
kgtrain.compare(["run", "run"])
assert USED == {0, 1, 2}
for states, expected in [
    ([{"is_busy": True}, {}, {}], {1, 2}),
    ([{}, {"free_bytes": 10**8}, {}], {0, 2}),
    ([{"is_busy": True, "is_exclusive": True}, {"free_bytes": 10**8}, {"free_bytes": 10**9}], {2}),
]:
    Simulator.card = lambda self, number: card(self, number)._replace(**states[number])
    assert used("auto") == expected
""")


@pytest.mark.parametrize(
    ("is_exclusive", "processes", "percent", "our_bytes", "is_busy"),
    [
        (False, 1, 3, 0, False),
        (False, 1, 97, 0, True),
        (False, 1, 97, 1, False),
        (True, 1, 0, 0, True),
        (True, 0, 0, 0, False),
    ],
)
def test_which_cards_count_as_busy(monkeypatch, is_exclusive, processes, percent, our_bytes, is_busy):
    answers = {
        "Init": None,
        "DeviceGetHandleByUUID": None,
        "DeviceGetComputeMode": pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS * is_exclusive,
        "DeviceGetMemoryInfo": SimpleNamespace(free=10**10),
        "SystemGetDriverVersion": "580",
        "DeviceGetComputeRunningProcesses": [object()] * processes,
        "DeviceGetUtilizationRates": SimpleNamespace(gpu=percent),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, answer=answer: answer)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="", uuid="", major=9, minor=0)
    )
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: our_bytes)
    assert query_card(0).is_busy == is_busy
