"""The CPU kernel that takes a batch through the step chunk by chunk, against the reference's stages."""

import pytest
import torch
from steps import make_worker

from kgtrain.devices.processor import threads
from kgtrain.kernels import select_kernels
from kgtrain.kernels.cpu.llvm import targets

pytestmark = pytest.mark.skipif(not (targets("avx2") and targets("fma")), reason="needs AVX2")

CPU = torch.device("cpu")
VARIANTS = {
    "softmax": ["penalty.name=n3", "negatives.in_batch=true", "train.optimizer=adagrad"],
    "as DGL-KE": [
        *("loss.name=logsigmoid", "loss.adversarial_temperature=1", "model.reciprocal=false"),
        *("penalty.name=lp", "penalty.negatives=true", "train.repeats=separate"),
    ],
    "hinge with dropout": ["loss.name=hinge", "loss.pairwise=true", "model.dropout=0.3", "model.score_clamp=3"],
    "one example a chunk": ["negatives.chunk=1", "negatives.count=1"],
    "one chunk": ["negatives.chunk=15", "negatives.count=3"],
    "several panels": ["model.dim=530", "train.batch_size=52", "negatives.chunk=26", "negatives.count=70"],
}


def trained(data, *overrides, reference=False, cores=1):
    """Whether the chunks were fused, and the loss and the tables after two steps."""
    with threads(cores):
        worker, tables = make_worker(data, select_kernels(CPU, reference=reference), "train.lr=0.01", *overrides)
        (totals,) = worker.run(range(2))
    return worker.step.fuses_chunks, totals.loss, tables


@pytest.mark.parametrize("cores", [1, 2], ids=["fused", "in stages"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("model", ["complex", "distmult", "simple", "transe_l2"])
def test_sampled_chunks_follow_the_reference(small_data, model, variant, cores):
    overrides = f"model.name={model}", *VARIANTS[variant]
    is_fused, loss, tables = trained(small_data, *overrides, cores=cores)
    _, expected_loss, expected_tables = trained(small_data, *overrides, reference=True)
    assert is_fused == (cores == 1)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    torch.testing.assert_close(tables, expected_tables, atol=1e-5, rtol=1e-4)


def test_fused_chunks_repeat_exactly(small_data):
    first, second = (trained(small_data, "model.name=complex", *VARIANTS["several panels"]) for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize(
    "override",
    [
        "model.name=transe_l1",
        "model.name=transr",
        "negatives.count=all",
        "negatives.count=100000",
        "loss.relation_weight=0.5",
    ],
)
def test_other_steps_keep_their_stages(small_data, override):
    assert not trained(small_data, override)[0]
