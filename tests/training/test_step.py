"""One step of every model, loss and penalty, against autograd on the plain formulas."""

import numpy as np
import oracles
import pytest
import torch
from steps import make_sampler, make_worker, step_once
from support import MODEL_NAMES, write_tsv

from kgtrain.kernels import select_kernels
from kgtrain.kernels.types import Comparator
from kgtrain.models import MODELS
from kgtrain.models.bilinear import RESCAL, DistMult
from kgtrain.training.recipe import training_kernels

CPU = torch.device("cpu")
VARIANTS = {
    "softmax": ["penalty.name=n3", "negatives.in_batch=true", "negatives.degree_fraction=0.4"],
    "adversarial": [
        *("loss.name=logsigmoid", "loss.adversarial_temperature=0.7", "model.reciprocal=false"),
        *("penalty.name=lp", "penalty.negatives=true", "train.optimizer=adagrad"),
    ],
    "pairwise hinge": ["loss.name=hinge", "loss.pairwise=true", "loss.margin=0.5", "penalty.name=lp", "penalty.p=2"],
    "hinge": ["loss.name=hinge", "model.score_clamp=1.2", "penalty.name=lp", "penalty.p=2.5", "penalty.distinct=true"],
    "pairwise logsigmoid": ["loss.name=logsigmoid", "loss.pairwise=true", "penalty.name=none"],
    "all": ["negatives.count=all", "model.reciprocal=false", "data.type_separator=::"],
    "all, untyped": ["negatives.count=all", "loss.name=logsigmoid", "penalty.negatives=true"],
}


def expected_loss(config, tables, batch, weights):
    given = config.model_dump()
    model, penalty = given["model"], given["penalty"]
    chunks, size = batch.present.shape
    anchors, answers = batch.anchors, batch.answers
    is_complex, total, seen = model["name"] in ("complex", "rotate"), 0, set()
    for c, i in batch.present.nonzero().tolist():
        anchor, answer, side = anchors[c, i], answers[c, i], batch.head_side[c, i]
        row = batch.relations[c, i]
        candidates, log_draws = (part.expand(chunks, -1)[c] for part in (batch.candidate_ids, batch.log_draws))
        kept = (candidates != answer) & (candidates >= 0)
        positive = oracles.query_scores(model, tables, anchor, row, side, answer)
        negatives = oracles.query_scores(model, tables, anchor, row, side, candidates[kept])
        loss = oracles.example_loss(given["loss"], positive, negatives, log_draws[kept])
        ends = [tables["entity"][anchor], tables["entity"][answer]]
        if config.loss.relation_weight:
            head, tail = ends[::-1] if side and not model["reciprocal"] else ends
            scores = oracles.triple_score(model, head, tables["relation"], tail)
            loss = loss - config.loss.relation_weight * scores.log_softmax(0)[row]
        if penalty["distinct"]:
            ends = [tables["entity"][entity] for entity in {int(anchor), int(answer)} - seen]
            seen |= {int(anchor), int(answer)}
        penalised = ends + [tables["relation"][row]] * (model["name"] != "rotate")
        if penalty["negatives"] and i == 0:
            penalised += list(tables["entity"][candidates[candidates >= 0]])
        cost = penalty["weight"] * sum(oracles.row_penalty(penalty, rows, is_complex) for rows in penalised)
        total = total + (loss * weights[c, i] + cost) / (chunks * size)
    return total


def check_step(data, overrides, reference, piece=None):
    worker, tables = make_worker(data, select_kernels(CPU, reference=reference), *overrides)
    if piece:
        worker.step.pieces = worker.sampler.layout.pieces(piece)
    before = {name: table.weights.double().requires_grad_() for name, table in tables.items()}
    loss, batch = step_once(worker)
    expected = expected_loss(worker.config, before, batch, batch.present)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for name, table in tables.items():
        squares = before[name].grad ** 2
        squares = squares if worker.config.train.optimizer == "adagrad" else squares.mean(1, keepdim=True)
        is_matrix = name == "projection" or (name == "relation" and worker.config.model.name in ("rescal", "tucker"))
        lr = 0.0008 if name == "core" else 0.05 if is_matrix else 0.1
        moved = before[name] - lr * before[name].grad / ((squares + 1e-4).sqrt() + 1e-10)
        np.testing.assert_allclose(table.accumulators, squares + 1e-4, rtol=1e-4)
        np.testing.assert_allclose(table.weights, moved.detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.8, 0.5, 0]), ("arch", [1, 1.6, 8.5**0.5 / 2, 0])],
)
def test_the_rate_follows_its_schedule(small_data, schedule, shares):
    worker, _ = make_worker(small_data, select_kernels(CPU), f"train.schedule={schedule}", "train.lr=0.5")
    assert (2 * worker.lr(torch.tensor([0, 8, 20, 40]))).tolist() == pytest.approx(shares)


def test_every_built_in_model_is_tested():
    assert set(MODEL_NAMES) == {name for name, kind in MODELS.items() if kind.__module__.startswith("kgtrain.")}


def test_a_subclass_keeps_a_fused_kernel_only_while_that_computes_the_same():
    class Doubling:
        def tail_query(self, head, relation):
            return 2 * super().tail_query(head, relation)

    for parent, kind in ((DistMult, "fused_query"), (RESCAL, "fused_matrices")):
        assert getattr(type("Same", (parent,), {"preferred_settings": {}}), kind) is getattr(parent, kind) is not None
        assert getattr(type("Changed", (parent,), {"head_query": parent.tail_query}), kind) is None
        assert getattr(type("Mixed", (Doubling, parent), {}), kind) is None
    assert type("Distant", (RESCAL,), {"comparator": Comparator.L1}).fused_matrices is None


@pytest.mark.parametrize("reference", [False, True], ids=["tuned", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("model", MODEL_NAMES)
def test_step_matches_autograd(small_data, model, variant, reference):
    check_step(small_data, [f"model.name={model}", *VARIANTS[variant]], reference)


@pytest.mark.parametrize("reciprocal", [False, True])
@pytest.mark.parametrize("model", sorted(set(MODEL_NAMES) - {"rotate", "transr", "tucker"}))
def test_relation_prediction_matches_autograd(small_data, model, reciprocal):
    check_step(small_data, [f"model.name={model}", f"model.reciprocal={reciprocal}", "loss.relation_weight=0.5"], False)


@pytest.mark.parametrize("reference", [False, True], ids=["tuned", "reference"])
@pytest.mark.parametrize("variant", ["adversarial", "all", "all, untyped"])
@pytest.mark.parametrize("model", ["complex", "transe_l2", "rescal", "transr", "tucker"])
def test_a_step_in_pieces_matches_autograd(small_data, model, variant, reference):
    cuts_chunks = variant != "adversarial" and model in ("complex", "transe_l2")
    predicted = f"loss.relation_weight={0 if model in ('transr', 'tucker') else 0.5}"
    check_step(small_data, [f"model.name={model}", *VARIANTS[variant], predicted], reference, 3 if cuts_chunks else 10)


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_tuned_kernels_follow_the_reference_with_dropout_and_separate_repeats(small_data, model):
    overrides = f"model.name={model}", "model.dim=70", "model.dropout=0.3", "train.repeats=separate"
    results = []
    for reference in (False, True):
        worker, tables = make_worker(small_data, select_kernels(CPU, reference=reference), *overrides)
        step_once(worker)
        results.append(tables)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_bf16_products_stay_near_fp32(small_data):
    losses = [step_once(make_worker(small_data, select_kernels(CPU, bf16=bf16))[0])[0] for bf16 in (False, True)]
    assert losses[0] != losses[1]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


@pytest.mark.parametrize("loss", ["softmax", "logsigmoid", "hinge"])
def test_a_weight_applies_once_to_its_own_triple(tmp_path, loss):
    weight_of = {(f"e{i}", f"e{(3 * i + 1) % 7}"): 0.5 + i for i in range(7)}
    lines = [f"{head},r,{tail},{weight}\n" for (head, tail), weight in weight_of.items()]
    (tmp_path / "train.csv").write_text("head,relation,tail,weight\n" + "".join(lines))
    worker, tables = make_worker(tmp_path, select_kernels(CPU), f"loss.name={loss}")
    before = {name: table.weights.double() for name, table in tables.items()}
    value, batch = step_once(worker)
    names = list(dict.fromkeys(name for pair in weight_of for name in pair))
    pairs = zip(batch.anchors.flatten(), batch.answers.flatten(), batch.head_side.flatten(), strict=True)
    weights = torch.tensor([weight_of[(names[a], names[b])[:: -1 if side else 1]] for a, b, side in pairs])
    expected = expected_loss(worker.config, before, batch, weights.view_as(batch.present))
    assert value == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("model", ["complex", "rescal", "transr"])
def test_a_step_over_all_entities_holds_a_bounded_share_of_its_scores(tmp_path, monkeypatch, model):
    entities, batch, bound = 4000, 1024, 2**19
    write_tsv(tmp_path / "train.tsv", [(f"e{i}", "r", f"e{(i + 1) % entities}") for i in range(entities)])
    monkeypatch.setattr("kgtrain.training.step.piece_floats", lambda config: bound)
    chosen = f"model.name={model}", "negatives.count=all", f"train.batch_size={batch}", "negatives.chunk=32"
    worker, _ = make_worker(tmp_path, select_kernels(CPU), *chosen)
    # Buffers are otherwise mapped, where the profiler would not see them.
    monkeypatch.setattr("kgtrain.kernels.buffers.zeros", lambda shape, _, dtype: torch.zeros(shape, dtype=dtype))
    with torch.profiler.profile(profile_memory=True) as profile:
        step_once(worker)
    assert bound < max(event.self_cpu_memory_usage for event in profile.events()) <= 4 * bound < entities * batch


@pytest.mark.parametrize(("flags", "bf16"), [("avx2", False), ("avx512_bf16", False), ("avx512_bf16 amx_bf16", True)])
def test_auto_takes_bf16_only_with_matrix_units(small_data, monkeypatch, flags, bf16):
    monkeypatch.setattr("kgtrain.devices.processor._description", lambda: frozenset(flags.split()))
    for model, expected in (("complex", bf16), ("transe_l2", False)):
        plan = make_sampler(small_data, f"model.name={model}")[1]
        assert training_kernels(plan.config, plan.model, CPU).bf16 == expected


def test_large_phases_turn_as_the_reference_turns_them(small_data):
    chosen = "model.name=rotate", "model.phase_scale=300"
    tuned, plain = (make_worker(small_data, select_kernels(CPU, reference=flag), *chosen)[0] for flag in (False, True))
    assert step_once(tuned)[0] == pytest.approx(step_once(plain)[0], rel=1e-5)
