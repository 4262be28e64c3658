"""Graph encoders, through the ordinary commands."""

import numpy as np
import pytest
import torch
from oracles import SlowModel
from support import MODEL_NAMES, SIMULATED, assert_same_model, run, saved, settings, train, write_tsv

import kgtrain
from kgtrain.data.loading import load_graph
from kgtrain.training import neighbours
from kgtrain.training.plan import make_plan
from kgtrain.training.sampler import Sampler

ENCODERS = ["rgcn", "compgcn", "gat"]


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """Two items share a tag, and so an answer. A held-out item has no edge but the one to its tag."""
    folder = tmp_path_factory.mktemp("tagged")
    answer_of_tag = np.random.default_rng(0).integers(0, 40, 600)
    answers = [(f"item{n}", "answer", f"answer{answer_of_tag[n % 600]}") for n in range(1200)]
    write_tsv(folder / "train.tsv", [(f"item{n}", "tag", f"tag{n % 600}") for n in range(1200)] + answers[200:])
    write_tsv(folder / "test.tsv", answers[:200])
    return folder


def tail_mrr(data, out, *overrides):
    recipe = "model.dim=32", "train.steps=300", "train.batch_size=128", "negatives.count=64", "negatives.chunk=64"
    train(data, out, *recipe, "eval.final=false", *overrides)
    return kgtrain.load(out, "cpu").evaluate(by=["side"], baseline=False)["by_side"]["tail"]["mrr"]


@pytest.mark.parametrize("encoder", ENCODERS)
def test_the_neighbours_are_used(tagged, monkeypatch, encoder):
    chosen = f"encoder.name={encoder}", "encoder.own_dropout=0.5"
    encoded, plain = tail_mrr(tagged, "encoded", *chosen), tail_mrr(tagged, "plain")
    original = neighbours.IncomingEdges.of

    def shuffled(graph):
        edges = original(graph)
        return edges._replace(senders=edges.senders[np.random.default_rng(0).permutation(len(edges.senders))])

    monkeypatch.setattr(neighbours.IncomingEdges, "of", shuffled)
    assert encoded > max(plain, tail_mrr(tagged, "shuffled", *chosen)) + 0.2


@pytest.mark.parametrize("reciprocal", [True, False])
def test_messages_pass_over_training_edges_outside_the_batch(small_data, reciprocal):
    config = kgtrain.load_config(
        None, settings("encoder.name=rgcn", "encoder.neighbours=100", f"model.reciprocal={reciprocal}"), small_data
    )
    plan = make_plan(config, graph := load_graph(config.data, 0))
    batch = next(Sampler(next(plan.division.shares(graph)), plan.config, plan.model).batches(range(1)))
    (block,), ids = batch.neighbourhood.blocks, batch.ids("entity")

    def triples(anchors, relations, others, head_side):
        ends = torch.where(head_side, others, anchors), relations, torch.where(head_side, anchors, others)
        return set(map(tuple, torch.stack(ends, 1).tolist()))

    parts = batch.anchors, batch.relations // (1 + reciprocal), batch.answers, batch.head_side
    asked = triples(*(part.flatten() for part in parts))
    carried = triples(
        ids[block.positions[block.destinations]], block.types // 2, ids[block.sources], block.types % 2 == 1
    )
    assert carried == set(map(tuple, graph.train.tolist())) - asked


def test_the_saved_vectors_are_those_of_the_formula(small_data, monkeypatch):
    monkeypatch.setattr(neighbours, "_FLOATS_PER_BLOCK", 2000)
    train(small_data, "run", "encoder.name=rgcn", "encoder.layers=2")
    arrays = saved("run")
    vectors = arrays["input.entity"].astype(float)
    for layer in range(2):
        matrices = np.einsum(
            "tb,bij->tij", arrays[f"encoder.{layer}.mixes"], arrays[f"encoder.{layer}.bases"].reshape(2, 16, 16)
        )
        received = [[] for _ in vectors]
        for head, relation, tail in SlowModel("run").splits["train"]:
            received[head].append(vectors[tail] @ matrices[2 * relation])
            received[tail].append(vectors[head] @ matrices[2 * relation + 1])
        means = np.array([np.mean(messages, axis=0) for messages in received])
        vectors = vectors + (means if layer else np.tanh(means))
    np.testing.assert_allclose(arrays["entity"], vectors, atol=1e-5)


@pytest.mark.parametrize(("model", "encoder"), list(zip(MODEL_NAMES, ["gat", "rgcn", "compgcn"] * 3, strict=False)))
def test_every_score_function_takes_an_encoder(small_data, model, encoder):
    result = train(small_data, "run", f"model.name={model}", f"encoder.name={encoder}", "encoder.composition=sub")
    slow = SlowModel("run")
    assert result["test"]["mr"] == pytest.approx(slow.ranks(slow.splits["test"]).mean(), abs=0.05)


@pytest.mark.parametrize("encoder", ENCODERS)
def test_resuming_and_every_command(cli, small_data, encoder):
    chosen = f"encoder.name={encoder}", "eval.every=0"
    result = train(small_data, "whole", *chosen)
    with pytest.raises(kgtrain.RunInterrupted):
        train(small_data, "run", *chosen, "train.time_limit_seconds=1e-6")
    assert not np.allclose(kgtrain.load("run").entity_vectors(), saved("run", "checkpoints")["entity"])
    train(small_data, "run", *chosen, resume=True)
    assert_same_model("whole", "run")
    assert cli("eval", "run", "--json").json["mrr"] == result["test"]["mrr"]
    cli("predict", "run", "--head", "g0::0")
    cli("export", "run", "--format", "npy", "--out", "vectors")
    np.testing.assert_array_equal(np.load("vectors/entities.npy"), saved("run")["entity"])
    assert cli("train", "--data", small_data, "--init-from", "run", "train.steps=2", "--json").json["test"]["mrr"] > 0.2


@pytest.mark.parametrize(
    ("encoder", "mode"),
    [
        ("gat", ["parallel.devices=[0]"]),
        ("compgcn", ["parallel.devices=[0,1]", "parallel.partition_relations=true"]),
        ("rgcn", ["parallel.workers=2", "parallel.updaters=1", "parallel.table=disk"]),
    ],
)
def test_other_modes_learn(small_data, encoder, mode):
    arguments = settings(f"encoder.name={encoder}", "train.steps=24", "eval.every=0", *mode)
    result = run("train", "--data", small_data, *arguments, "--json", environment=SIMULATED).json
    assert result["test"]["mrr"] > 0.3  # Chance is 0.08.


def test_the_vectors_are_computed_once_for_validating_and_saving(small_data, monkeypatch):
    calls = []
    monkeypatch.setattr("kgtrain.parallel.backend.encode_all", lambda *a: calls.append(1) or neighbours.encode_all(*a))
    train(small_data, "run", "encoder.name=rgcn", "eval.every_steps=20")
    assert len(calls) == 3  # Two validations, and the final ranking of both splits.
