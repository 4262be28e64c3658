"""`kgtrain train`, as a user meets it."""

import json
import shutil
from pathlib import Path

import pytest
from support import MODEL_NAMES, assert_same_model, events, planted_triples, run, saved, settings, train
from support import write_splits as write_data

import kgtrain
from kgtrain.data.loading import load_graph
from kgtrain.pipeline.fitting import fit
from kgtrain.training.compatibility import CONFLICTS
from kgtrain.training.plan import make_plan


def test_the_sample_trains_with_no_settings(cli):
    finished = cli("train", "--data", "geo", "parallel.devices=cpu", "--json")
    result = finished.json
    assert result["run"] == "runs/001"
    assert result["test"]["mrr"] > 0.8
    assert result["examples_per_second"] == result["examples"] / result["train_seconds"]
    assert "train.lr=" in finished.err
    assert "\r" not in finished.err
    shutil.move("runs/001", "moved")
    assert cli("eval", "moved", "--device", "cpu", "--json").json["mrr"] == result["test"]["mrr"]


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_every_model_learns_with_its_defaults(cli, model):
    """Without the triples that close the ring of groups, which no translation can fit."""
    chain = [triple for triple in planted_triples() if int(triple[0][1:-3]) < int(triple[2][1:-3])]
    arguments = "--data", write_data("chain", chain), f"model.name={model}", "model.dim=32", "train.epochs=8"
    assert cli("train", *arguments, "--json").json["test"]["mrr"] > 0.3  # Chance is 0.08.


def test_a_seed_decides_every_byte(small_data):
    for out, seed in (("a", 1), ("b", 1), ("c", 2)):
        train(small_data, out, f"train.seed={seed}", "model.dropout=0.1")
    assert_same_model("a", "b")
    assert saved("a")["entity"].tobytes() != saved("c")["entity"].tobytes()


def test_held_out_triples_have_no_effect_on_training():
    triples = planted_triples()
    train(write_data("one", triples), "a", "eval.every=0")
    train(write_data("two", [triple[::-1] for triple in triples[:120]] + triples[120:]), "b", "eval.every=0")
    assert_same_model("a", "b")


@pytest.mark.parametrize("model", ["complex", "transr"])
@pytest.mark.parametrize("line", ["a\tb\tc\n", "a\ta\ta"])
def test_one_triple_trains(cli, line, model):
    Path("one.tsv").write_text(line)
    result = cli("train", "--data", "one.tsv", f"model.name={model}", "--json").json
    assert (result["status"], result["valid"], result["test"]) == ("finished", None, None)
    assert "no test triples" in cli("eval", result["run"], status=2).err


def test_early_stopping_keeps_the_best_model(small_data):
    result = train(small_data, "run", "train.steps=5000", "eval.every=0.5", "train.patience=2", "train.lr=1")
    history = [event["mrr"] for event in events("run", "validation")]
    assert result["stopped_early"]
    assert result["valid"]["mrr"] == max(history) == history[-3]


def test_fit_trains_a_loaded_graph_without_a_folder_until_its_callback_stops_it(small_data):
    config = kgtrain.load_config(None, settings("eval.every_steps=10"), small_data)
    plan, seen = make_plan(config, load_graph(config.data, 0)), []

    def on_validation(validation):
        seen.append(validation.metrics["mrr"])
        return validation.step == 20

    outcomes = [fit(plan, on_validation) for _ in range(2)]
    assert [(outcome.progress.step, outcome.stopped_early) for outcome in outcomes] == [(20, True)] * 2
    assert not list(Path().iterdir())
    train(small_data, "run", "eval.every_steps=10")
    assert seen == [event["mrr"] for event in events("run", "validation")][:2] * 2


def test_divergence_is_a_failure_with_advice(cli, small_data):
    assert "Lower train.lr" in cli("train", "--data", small_data, *settings("train.lr=1e15"), status=1).err
    assert json.loads(Path("runs/001/run.json").read_text())["status"] == "failed"


def test_nothing_is_overwritten_by_accident(cli, small_data):
    command = "train", "--data", small_data, *settings(), "--out"
    cli(*command, "run")
    assert "--resume" in cli(*command, "run", status=2).err
    cli(*command, "run", "--overwrite")
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("keep")
    assert "not a run folder" in cli(*command, "mine", "--overwrite", status=2).err
    assert [path.name for path in Path("mine").iterdir()] == ["notes.txt"]


def test_a_dry_run_prints_a_config_that_gives_the_same_run(cli, small_data):
    printed = cli("train", "--data", small_data, *settings(), "--dry-run").out
    assert "of memory" in printed
    assert "of disk space" in printed
    assert not Path("runs").exists()
    Path("resolved.yaml").write_text(printed)
    cli("train", "--config", "resolved.yaml", "--out", "a")
    train(small_data, "b")
    assert_same_model("a", "b")


def test_a_run_that_cannot_fit_is_refused_with_the_options(cli, small_data):
    message = cli("train", "--data", small_data, *settings("model.dim=2e10"), status=2).err
    assert "of memory" in message
    assert "Lower" in message


CONFLICTING = {
    "odd width": ["model.dim=7"],
    "no relation query": ["model.name=rotate", "loss.relation_weight=1"],
    "all with updaters": ["negatives.count=all", "parallel.updaters=1"],
    "all on disk": ["negatives.count=all", "parallel.table=disk"],
    "typed without types": ["negatives.typed=true"],
    "typed anchors": ["data.type_separator=::", "negatives.anchors=true", "negatives.typed=true"],
    "heads": ["encoder.name=gat", "encoder.heads=3"],
    "encoded matrices": ["encoder.name=compgcn", "model.name=rescal"],
    "frozen under an encoder": ["encoder.name=gat", "init.freeze=all"],
}


@pytest.mark.parametrize("name", CONFLICTING)
def test_conflicting_settings_are_refused_before_any_work(cli, small_data, name):
    message = cli("train", "--data", small_data, *settings(*CONFLICTING[name]), status=2).err
    assert CONFLICTS[name].message.rpartition("}")[2] in message
    assert not Path("runs").exists()


def test_the_settings_of_a_run_on_a_gpu_also_train_on_the_cpu(cli, small_data):
    Path("gpu.yaml").write_text("parallel: {devices: [0], table: device, pin_table: true, cuda_graph: true}")
    notes = cli("train", "--config", "gpu.yaml", "--data", small_data, *settings()).err
    assert "parallel.pin_table has no effect here" in notes
    assert "parallel.cuda_graph has no effect here" in notes


def test_a_missing_gpu_is_refused_before_the_data_is_read(cli):
    assert "GPU 99" in cli("train", "--data", "absent", "parallel.devices=[99]", status=2).err


def test_help_imports_nothing_heavy():
    imported = run("train", "--help", module=("-X", "importtime", "-m", "kgtrain"), fresh=True).err
    assert "click" in imported
    assert not {"torch", "numpy", "pydantic"} & {line.split("|")[-1].strip() for line in imported.splitlines()}


def test_every_public_name_exists():
    assert all(getattr(kgtrain, name) for name in kgtrain.__all__)
