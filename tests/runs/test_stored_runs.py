"""Runs that earlier versions wrote still open whole, and answer as the last release did."""

import json
import shutil
from pathlib import Path

import pytest
from stored_runs.answers import answers
from support import ROOT, events

import kgtrain
from kgtrain.ranking.evaluation import Evaluation

STORED = ROOT / "tests/stored_runs"
NAMES = sorted(path.stem for path in STORED.glob("*.json"))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def _validation_filtered_by_all_splits(monkeypatch):
    """Up to format 2, test triples were in the filter and the candidates of validation. Nothing else differs."""
    task = Evaluation.task.func

    def as_for_test_triples(evaluation):
        is_validation, evaluation.is_validation = evaluation.is_validation, False
        try:
            return task(evaluation)
        finally:
            evaluation.is_validation = is_validation

    monkeypatch.setattr(Evaluation, "task", property(as_for_test_triples))


def test_every_stored_run_has_its_answers():
    assert sorted(path.name for path in STORED.glob("*format-?")) == NAMES
    assert len(NAMES) >= 12


@pytest.mark.parametrize("name", NAMES)
def test_it_answers_as_it_did_and_is_left_as_it_was(name, request):
    if name.endswith(("1", "2")):
        request.getfixturevalue("_validation_filtered_by_all_splits")
    before = contents(shutil.copytree(STORED / name, "run"))
    found, expected = answers("run"), json.loads((STORED / f"{name}.json").read_text())
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        # A re-ranker's features are rounded to float16, so a last bit of another processor's can move its scores.
        tolerance = 5e-3 if expected["reranked"] and not key.startswith("vectors") else 1e-5
        if isinstance(value, list):
            assert found[key] == [pytest.approx(row, abs=tolerance) for row in value], key
        else:
            assert found[key] == pytest.approx(value, abs=tolerance, rel=tolerance), key
    assert contents("run") == before


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith(("imported", "ensemble"))])
def test_its_results_are_printed_and_its_training_goes_on(cli, name):
    results = json.loads(Path(shutil.copytree(STORED / name, "run"), "results.json").read_text())
    finished = cli("train", "--out", "run", "--resume")
    assert "finished already" in finished.err
    assert f"test: MRR {results['test']['mrr']:.4f}" in finished.out
    longer = cli("train", "--out", "run", "--resume", f"train.steps={results['steps'] + 4}", "--json").json
    assert longer["resumed_from_step"] == results["steps"]


@pytest.mark.parametrize("format", [1, 2])
def test_the_shards_of_its_checkpoint_join_to_its_model(format):
    shutil.copytree(STORED / f"sharded-format-{format}", "run")
    whole = kgtrain.load("run").entity_vectors().copy()
    shutil.rmtree("run/best")
    assert len(list(Path("run/checkpoints").glob("*/entity.?-of-2.npy"))) == 2
    assert (kgtrain.load("run").entity_vectors() == whole).all()


def test_format_1_held_a_folders_splits_out_even_when_told_not_to_split(cli, small_data):
    shutil.copytree(STORED / "format-1", "run")
    config, manifest = Path("run/config.yaml"), json.loads(Path("run/run.json").read_text())
    config.write_text(config.read_text().replace("data:\n", "data:\n  split: false\n", 1))
    Path("run/run.json").write_text(json.dumps(manifest | {"given": manifest["given"] | {"data.split": False}}))
    for steps in (44, 48):
        again = "--data", small_data, "--out", "run", "--resume", "data.split=false", f"train.steps={steps}"
        assert cli("train", *again, "--json").json["test"]["queries"] == 120


def test_a_best_model_that_was_validated_otherwise_is_ranked_again_before_training_goes_on(cli):
    shutil.copytree(STORED / "format-2", "run")
    (description,) = Path("run/best").glob("*/snapshot.json")
    before, fair = json.loads(description.read_text())["state"], kgtrain.load("run").evaluate("valid")["mrr"]
    assert fair < before["valid"]["mrr"]
    cli("train", "--out", "run", "--resume", f"train.steps={before['step'] + 4}")
    (description,) = Path("run/best").glob("*/snapshot.json")
    later = events("run", "validation")[-1]
    assert json.loads(description.read_text())["state"]["valid"]["mrr"] == pytest.approx(max(fair, later["mrr"]))
    assert later["best"] == (later["mrr"] > fair)


def test_an_update_keeps_the_meaning_of_older_probabilities(cli):
    shutil.copytree(STORED / "calibrated-format-2", "run")
    old = kgtrain.load("run")
    triples = [(old.entities[0], old.relations[0], tail) for tail in old.entities[:20]]
    new = triples[:1]
    kgtrain.update("run", new, "new", kgtrain.load_config(None, ["init.freeze=all", "parallel.devices=cpu"]))
    before, after = (kgtrain.load(run).score(triples, probability=True)["probability"] for run in ("run", "new"))
    assert after.to_pylist() == pytest.approx(before.to_pylist(), abs=0.2)
