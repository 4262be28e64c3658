"""What only a real card can check: `pytest -m gpu`."""

import json

import numpy as np
import pytest
import torch
from loss_curves import RECIPES, STORED, TOLERANCE, curve
from oracles import SlowModel
from support import MODEL_NAMES, assert_same_model, run, saved, settings, train

import kgtrain
import kgtrain.pipeline.training
from kgtrain.checking.isolation import verdicts
from kgtrain.checking.scratch import RECIPE
from kgtrain.checking.trial import Trial
from kgtrain.devices.bus import PinningError
from kgtrain.devices.cuda_runtime import CudaBus
from kgtrain.kernels import select_kernels
from kgtrain.parallel.memory import SharedMemory

pytestmark = pytest.mark.gpu
CARD = torch.device("cuda", 0)
LEARNS = "train.steps=340", "model.dim=32", "parallel.devices=[0]"


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    """A check that failed would put the reference in place of what a test is about. Child processes keep theirs."""
    monkeypatch.setattr(kgtrain.pipeline.training, "checked", lambda plan: plan)


def test_triton_starts_and_matches_the_reference(small_data):
    from triton_cases import mismatches

    assert select_kernels(CARD).name == "triton"
    assert mismatches(CARD, small_data) == {}


def test_transfers_stay_whole_while_the_card_is_busy():
    bus, busy, arrivals = CudaBus(CARD), torch.randn(4096, 4096, device=CARD), []
    for value in range(50):
        (rows,) = bus.upload(bus.staging(1000, 400).fill_(value))()
        torch.mm(busy, busy)
        arrivals.append(bus.download(rows.add_(1)))
        rows.zero_()
    assert [arrival()[0].unique().tolist() for arrival in arrivals] == [[value + 1] for value in range(50)]


def test_the_card_works_on_pinned_memory_and_outlives_a_refusal_to_pin():
    bus = CudaBus(CARD)
    with SharedMemory() as memory, bus.pinned(rows := memory.zeros((3, 5))) as view:
        with pytest.raises(PinningError), bus.pinned(rows):
            pass
        assert view.add_(2).sum().item() == 30
        assert rows.unique().tolist() == [2]


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_seeded_loss_is_the_stored_one(small_data, recipe):
    expected = json.loads(STORED.read_text())[recipe]
    assert curve(small_data, "run", recipe, "parallel.devices=[0]") == pytest.approx(expected, rel=TOLERANCE)


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_ranking_on_the_card_matches_the_slow_evaluator(small_data, model):
    train(small_data, "run", f"model.name={model}", "parallel.devices=[0]")
    slow = SlowModel("run")
    assert kgtrain.load("run", 0).evaluate()["mr"] == pytest.approx(slow.ranks(slow.splits["test"]).mean(), rel=0.01)


@pytest.mark.parametrize(
    "mode",
    [
        "train.precision=bf16",
        "parallel.table=host",
        "parallel.table=host parallel.updaters=0",
        "parallel.table=host parallel.pin_table=false",
        "parallel.table=disk",
        "parallel.workers=2",
        "parallel.workers=2 parallel.table=sharded",
        "parallel.workers=2 parallel.partition_relations=true",
    ],
)
def test_every_mode_learns(small_data, mode):
    assert train(small_data, "run", *LEARNS, *mode.split())["test"]["mrr"] > 0.9


@pytest.mark.parametrize(
    "mode",
    [
        "parallel.cuda_graph=false",
        "parallel.table=host parallel.updaters=0",
        "train.checkpoint_seconds=0.001",  # Which cuts the steps into other blocks.
    ],
)
def test_the_bytes_depend_on_neither_graphs_nor_the_place_of_the_table(small_data, mode):
    recipe = *LEARNS, "train.batch_size=2048", "model.dropout=0.1"
    train(small_data, "recorded", *recipe)
    train(small_data, "other", *recipe, *mode.split())
    assert_same_model("recorded", "other", "checkpoints")


def test_a_worker_that_waits_for_its_updaters_matches_training_on_the_card(small_data):
    recipe = "parallel.devices=[0]", "train.precision=fp32"
    train(small_data, "device", *recipe)
    train(small_data, "queued", *recipe, "parallel.table=host", "parallel.queue_depth=0")
    np.testing.assert_allclose(saved("device")["entity"], saved("queued")["entity"], atol=1e-3)


@pytest.mark.parametrize("has_peers", [True, False])
def test_shards_apply_each_gradient_once(has_peers):
    """With peer access, two workers on one card go through the whole protocol."""
    if not (has_peers or torch.cuda.device_count() > 1):
        pytest.skip("NCCL needs a card for each worker")
    place = {"parallel.devices": list(range(torch.cuda.device_count())), "parallel.table": "sharded"}
    place |= {"parallel.workers": max(2, torch.cuda.device_count()), "parallel.peer_access": has_peers}
    (verdict,) = verdicts([Trial("queue", RECIPE | place | {"parallel.queue_depth": 7})])
    assert verdict.problem is None


def test_a_wrong_triton_kernel_is_found_and_left_out(small_data):
    arguments = "train", "--data", small_data, *settings(*LEARNS, "train.batch_size=256"), "--json"
    finished = run(*arguments, environment={"KGTRAIN_ACCELERATOR": "faulty_gpu"})
    assert "goes on without CUDA graphs and the tuned kernels" in finished.err
    assert finished.json["test"]["mrr"] > 0.9


def test_planning_opens_no_context(small_data):
    script = f"""
import torch, support
support.train({str(small_data)!r}, "run", "parallel.devices=[0]", "parallel.workers=2", dry_run=True)
print(torch._C._cuda_hasPrimaryContext(0))
"""
    assert run(module=("-c", script)).out == "False\n"
