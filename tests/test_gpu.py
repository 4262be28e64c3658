"""What only a real card can check: `pytest -m gpu`."""

import numpy as np
import pytest
import torch
from oracles import SlowModel
from support import MODEL_NAMES, saved, train

import kgtrain
from kgtrain.kernels import select_kernels
from kgtrain.kernels.cuda_runtime import CudaBus

pytestmark = pytest.mark.gpu
CARD = torch.device("cuda", 0)
LEARNS = "train.steps=340", "model.dim=32", "parallel.devices=[0]"


def test_triton_starts_and_matches_the_reference(small_data):
    from triton_cases import compare_with_reference

    assert select_kernels(CARD).name == "triton"
    assert compare_with_reference(CARD, small_data, MODEL_NAMES) == 19


def test_transfers_stay_whole_while_the_card_is_busy():
    bus, busy, arrivals = CudaBus(CARD), torch.randn(4096, 4096, device=CARD), []
    for value in range(50):
        (rows,) = bus.upload(bus.staging(1000, 400).fill_(value))()
        torch.mm(busy, busy)
        arrivals.append(bus.download(rows.add_(1)))
        rows.zero_()
    assert [arrival()[0].unique().tolist() for arrival in arrivals] == [[value + 1] for value in range(50)]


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
        "parallel.workers=2 parallel.partition_relations=true",
    ],
)
def test_every_mode_learns(small_data, mode):
    assert train(small_data, "run", *LEARNS, *mode.split())["test"]["mrr"] > 0.9


def test_a_captured_step_trains_as_a_plain_one_does(small_data):
    for out in ("true", "false"):
        train(small_data, out, "parallel.devices=[0]", "train.precision=fp32", f"parallel.cuda_graph={out}")
    np.testing.assert_allclose(saved("true")["entity"], saved("false")["entity"], atol=1e-3)
