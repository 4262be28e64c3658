"""After any one file of a run is harmed, every command gives the right result or refuses with a remedy."""

import json
import random
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, assert_same_model, planted_triples, saved, train, write_splits

import kgtrain
from kgtrain.cli import main

FILES = [
    *("run.json", "config.yaml", "log.jsonl", "results.json", "frozen.npz"),
    *(f"graph/{name}" for name in ("entities.parquet", "relations.parquet", "train.npy", "valid.npy", "test.npy")),
    *(f"best/*/{name}" for name in ("snapshot.json", "entity.npy", "relation.npy")),
    *(f"checkpoints/*/{name}" for name in ("snapshot.json", "entity.npy", "relation.accumulators.npy")),
    *(f"origin/*/{name}" for name in ("snapshot.json", "entity.npy", "kept.npy")),
]
REMEDY = r"Restore|restore|Upgrade|Wait for it"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two warm starts with types, whose files have the same names and shapes."""
    folder = tmp_path_factory.mktemp("runs")
    for seed, name in enumerate(("own", "other")):
        data = write_splits(folder / f"{name} data", planted_triples(seed=seed))
        old = write_splits(folder / f"{name} old data", planted_triples(groups=11 - seed, seed=seed))
        train(old, folder / f"{name} old", "data.type_separator=::", f"train.seed={seed}")
        warm = f"init.run={folder / f'{name} old'}", "init.freeze=entities", f"train.seed={seed}", "eval.every=0"
        train(data, folder / name, *warm)
    return folder


def newest(run, pattern):
    return max(Path(run).glob(pattern))


def edited(content, chance):
    """A digit of a text file, or a bit anywhere in another."""
    digits = [match.start() for match in re.finditer(rb"\d", content)]
    position = chance.choice(digits) if content.isascii() else chance.randrange(len(content))
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


def outcomes(monkeypatch, capsys, data):
    """By command: what it gives, or None if it refuses."""
    commands = {
        "eval": "eval run --json",
        "predict": "predict run --head g1::0 --type g2",
        "warm": "train --data DATA --init-from run train.steps=2 --out warm --json",
        "resume": "train --out run --resume --json",
        "extend": "train --out run --resume train.steps=44 --json",
    }
    results = {}
    for name, line in commands.items():
        monkeypatch.setattr(sys, "argv", ["kgtrain", *(str(data) if word == "DATA" else word for word in line.split())])
        with pytest.raises(SystemExit) as exited:
            main()
        out, err = capsys.readouterr()
        assert exited.value.code == 0 or (exited.value.code == 2 and re.search(REMEDY, err)), (name, err)
        if exited.value.code == 0 and name == "extend" and "the checkpoint before it" in err:
            continue  # Its steps are taken again, at the rates of the longer run.
        if exited.value.code == 0 and "drift is not reported" not in err:
            results[name] = re.sub(r'"\w*second\w*": [\d.e-]+|"resumed_from_step": \d+', "", out)
    return results


@pytest.fixture(scope="module")
def expected():
    return {}


@pytest.mark.parametrize("harm", ["removed", "cut", "edited", "swapped"])
@pytest.mark.parametrize("file", FILES)
def test_no_command_gives_a_traceback_or_another_number(runs, expected, monkeypatch, capsys, file, harm):
    if not expected:
        shutil.copytree(runs / "own", "run")
        expected |= outcomes(monkeypatch, capsys, runs / "own data")
        assert len(expected) == 5
        shutil.rmtree("run")
        shutil.rmtree("warm")
    shutil.copytree(runs / "own", "run")
    path, chance = newest("run", file), random.Random(file + harm)
    content = path.read_bytes()
    path.unlink()
    if harm != "removed":
        other = newest(runs / "other", file).read_bytes()
        cut = content[: chance.randrange(len(content))]
        path.write_bytes({"cut": cut, "edited": edited(content, chance), "swapped": other}[harm])
    for name, result in outcomes(monkeypatch, capsys, runs / "own data").items():
        assert result == expected[name], name


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize(
    ("old", "new"),
    [("complex", "distmult"), ("reciprocal: true", "reciprocal: false"), ("dim: 16", "dim: 8"), ("(?s).*", "")],
)
def test_an_edited_config_is_refused(cli, format, old, new):
    config = Path(shutil.copytree(ROOT / f"tests/stored_runs/format-{format}", "run"), "config.yaml")
    text = config.read_text()
    config.write_bytes(b"# a note\r\n" + text.replace("\n", "\r\n").encode())
    cli("eval", "run")
    config.write_text(re.sub(old, new, text))
    for command in (["eval", "run"], ["export", "run", "--format", "npy", "--out", "x"], ["report", "run"]):
        assert re.search(r"config\.yaml is damaged .* Restore it", cli(*command, status=2).err)


@pytest.mark.parametrize("change", [{"test": {"mrr": 0.5}}, {"steps": None}])
def test_results_of_format_1_that_disagree_with_the_log_are_worked_out_again(cli, change):
    path = Path(shutil.copytree(ROOT / "tests/stored_runs/format-1", "run"), "results.json")
    right = json.loads(path.read_text())
    assert "finished already" in cli("train", "--out", "run", "--resume").err
    path.write_text(json.dumps(right | change))
    assert cli("train", "--out", "run", "--resume", "--json").json["test"]["mrr"] == right["test"]["mrr"]


def test_the_remedy_for_a_lost_manifest_works(cli, small_data):
    train(small_data, "run")
    Path("run/run.json").unlink()
    assert "--overwrite" in cli("eval", "run", status=2).err
    assert train(small_data, "run", overwrite=True)["test"]["mrr"] == kgtrain.load("run").evaluate()["mrr"]


def test_a_report_leaves_out_a_log_that_is_not_its_own(cli, runs):
    shutil.copytree(runs / "own", "run")
    Path("run/log.jsonl").write_bytes((runs / "other/log.jsonl").read_bytes() + b'[1]\n{"event": "progress"}\n')
    assert "damaged lines" in cli("report", "run").err
    assert Path("run/report.html").read_text().count("None logged") == 2


def test_a_missing_best_model_is_said(cli, small_data):
    train(small_data, "run")
    shutil.rmtree("run/best")
    assert "the best model is missing" in cli("eval", "run").err


def test_missing_checkpoints_never_mean_a_silent_restart(cli, small_data):
    train(small_data, "run")
    shutil.rmtree("run/checkpoints")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert "--init-from" in cli("train", "--out", "run", "--resume", "train.steps=50", status=2).err
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("status", ["finished", "running"])
@pytest.mark.parametrize("harm", ["removed", "cut"])
def test_a_lost_best_model_is_saved_again_from_the_last_checkpoint(cli, small_data, status, harm):
    result = train(small_data, "whole", "train.steps=10")
    assert result["best_step"] == 10
    shutil.copytree("whole", "run")
    Path("run/run.json").write_text(json.dumps(json.loads(Path("run/run.json").read_text()) | {"status": status}))
    shutil.rmtree("run/best") if harm == "removed" else newest("run", "best/*/entity.npy").write_bytes(b"\x93NUMPY")
    finished = cli("train", "--out", "run", "--resume", "--json")
    assert "saved again" in finished.err
    assert finished.json["test"]["mrr"] == result["test"]["mrr"]
    assert_same_model("whole", "run")


def test_a_lost_best_model_that_no_checkpoint_holds_needs_more_training(cli, small_data):
    result = train(small_data, "run", "train.steps=400", "train.lr=1")
    assert result["best_step"] < 400
    shutil.rmtree("run/best")
    assert "worse model" in cli("train", "--out", "run", "--resume", status=2).err
    assert "chosen from step 400 on" in cli("train", "--out", "run", "--resume", "train.steps=410").err
    assert np.array_equal(kgtrain.load("run").entity_vectors(), saved("run")["entity"])
