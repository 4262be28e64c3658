"""DGL-KE's flags and files. The models that it saved itself are the oracle."""

import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import MODEL_NAMES, read_tsv, train, write_tsv

import kgtrain
from kgtrain.dglke.flags import parse
from kgtrain.dglke.translation import training_config

THEIR_MODELS = ["ComplEx", "DistMult", "RESCAL", "RotatE", "SimplE", "TransE_l1", "TransE_l2", "TransR"]
FILES = "--format", "raw_udd_hrt", "--data_files", "train.tsv", "valid.tsv", "test.tsv"


def printed_mrr(text):
    return float(re.search(r"Test average MRR ?: (\S+)", text)[1])


@pytest.mark.parametrize("name", THEIR_MODELS)
def test_its_models_score_and_rank_as_they_did(cli, reference_data, name):
    folder, data = reference_data / "dglke-checkpoints" / name, reference_data / "datasets/umls"
    expected, mrr = (
        read_tsv(folder / "expected-scores.tsv"),
        json.loads((folder / "expected-metrics.json").read_text())["mrr"],
    )
    cli("import", folder, "--out", "run", "--data", data)
    scores = kgtrain.load("run", "cpu").score([row[:3] for row in expected])["score"].to_numpy()
    np.testing.assert_allclose(scores, [float(row[3]) for row in expected], atol=1e-4, rtol=0)
    assert cli("eval", "run", "--json").json["mrr"] == pytest.approx(mrr, abs=1e-3)
    files = [word.replace(".tsv", ".txt") for word in FILES]
    ranked = cli("dglke", "eval", "--model_path", folder, "--data_path", data, *files)
    assert printed_mrr(ranked.out) == pytest.approx(mrr, abs=1e-3)


def test_maps_may_have_the_name_first_and_the_data_may_be_absent(cli, reference_data):
    shutil.copytree(reference_data / "dglke-checkpoints/RotatE", "saved", copy_function=shutil.copyfile)
    for file in ("saved/entities.tsv", "saved/relations.tsv"):
        write_tsv(file, [row[::-1] for row in read_tsv(file)][::-1])
    cli("import", "saved", "--out", "run")
    *triple, score = read_tsv("saved/expected-scores.tsv")[0]
    assert kgtrain.load("run").score([triple])["score"][0].as_py() == pytest.approx(float(score), abs=1e-4)
    assert cli("predict", "run", "--head", triple[0]).out.count("\n") == 11
    cli("report", "run")
    cli("train", "--data", reference_data / "datasets/umls", "--init-from", "run", "train.steps=5")


def test_rows_are_never_named_by_a_guess(cli, reference_data):
    source, ignore = reference_data / "dglke-checkpoints/ComplEx", shutil.ignore_patterns("*.tsv")
    shutil.copytree(source, "saved", ignore=ignore)
    data = reference_data / "datasets"
    assert "entities.dict" in cli("dglke", "eval", "--model_path", "saved", "--data_path", data, status=2).err
    assert "entities.tsv" in cli("import", "saved", "--data", data / "umls", "--out", "run", status=2).err


def test_flags_are_converted():
    line = "--model RotatE -de --hidden=50 -g 8 --max_step 10 --num_proc 3"
    line += " --batch_size 100 --neg_sample_size 30 -adv -rc 1e-3"
    config = training_config(parse("train", [*line.split(), *FILES]))
    assert (config.model.dim, config.model.init, config.model.phase_scale) == (100, 0.2, math.pi / 0.2)
    assert (config.train.steps, config.train.batch_size, config.train.lr) == (30, 120, 0.01)
    assert (config.penalty.weight, config.loss.adversarial_temperature) == (0.12, 1)
    assert config.parallel.sync_interval == 1000


@pytest.fixture
def script_run(cli, small_data):
    shutil.copytree(small_data, "data")
    Path("ckpts/RotatE_mine_4").mkdir(parents=True)
    flags = "--model_name RotatE -de --hidden_dim 8 --dataset mine --max_step 60 --batch_size 64 --neg_sample_size 16"
    return cli(
        "dglke", "train", *flags.split(), *FILES, "--lr", 0.3, "--test", "--valid", "--eval_interval", 30, "-log", 5
    )


def test_a_script_trains_and_evaluates(cli, script_run):
    assert np.load("ckpts/RotatE_mine_5/mine_RotatE_entity.npy").shape == (60, 16)
    config = json.loads(Path("ckpts/RotatE_mine_5/config.json").read_text())
    assert (config["model"], config["model_name"], config["emb_size"], config["hidden_dim"]) == (
        "RotatE",
        "RotatE",
        8,
        8,
    )
    assert read_tsv("data/entities.tsv")[0] == ("0", read_tsv("data/train.tsv")[0][0])
    assert script_run.out.count("[0]Valid average MRR") == 2
    assert "--log_interval has no effect" in script_run.err
    command = "dglke", "eval", "--model_path", "ckpts/RotatE_mine_5", *FILES
    write_tsv("data/train.tsv", read_tsv("data/train.tsv")[::-1])  # Which would renumber the entities there.
    assert printed_mrr(cli(*command).out) == printed_mrr(script_run.out)
    assert "trained with 12.0" in cli(*command, "-g", 6, status=2).err


def test_predict_and_emb_sim(cli, script_run):
    run = "ckpts/RotatE_mine_5"
    entities, phases = (np.load(f"{run}/mine_RotatE_{name}.npy").astype(float) for name in ("entity", "relation"))
    points = entities[:, :8] + 1j * entities[:, 8:]
    scores = -np.abs((points[:, None] * np.exp(1j * phases * np.pi / (14 / 8)))[:, :, None] - points).sum(-1)
    Path("heads").write_text("7\n3")
    Path("names").write_text(read_tsv("data/entities.tsv")[7][1])

    def result(command, *flags):
        cli("dglke", command, "--topK", 2, *flags)
        return read_tsv("result.tsv")

    header, *rows = result(
        "predict", "--model_path", run, "--format", "h_*_*", "--data_files", "heads", "--exec_mode", "batch_head"
    )
    assert header == ("head", "rel", "tail", "score")
    assert [float(row[3]) for row in rows] == pytest.approx(
        [s for h in (7, 3) for s in np.sort(scores[h], None)[:-3:-1]], abs=1e-4
    )
    maps = "--raw_data", "--entity_mfile", "data/entities.tsv", "--rel_mfile", "data/relations.tsv"
    _, best, _ = result(
        "predict",
        "--model_path",
        run,
        "--format",
        "*_*_t",
        "--data_files",
        "names",
        *maps,
        "--score_func",
        "logsigmoid",
    )
    assert float(best[3]) == pytest.approx(-np.log1p(np.exp(-12 - scores[:, :, 7].max())), abs=1e-4)
    Path("zeros").write_text("0\n0\n")
    _, *rows = result(
        "predict",
        "--model_path",
        run,
        "--format",
        "h_r_t",
        "--data_files",
        "heads",
        "zeros",
        "zeros",
        "--exec_mode",
        "triplet_wise",
    )
    assert [float(row[3]) for row in rows] == pytest.approx(sorted(scores[[7, 3], 0, 0], reverse=True), abs=1e-4)
    table = "--emb_file", f"{run}/mine_RotatE_entity.npy", "--sim_func", "l1"
    _, *rows = result("emb_sim", *table, "--format", "l_*", "--data_files", "heads", "--exec_mode", "batch_left")
    nearest = [(str(n), str(m)) for n in (7, 3) for m in np.argsort(np.abs(entities - entities[n]).sum(1))[:2]]
    assert [row[:2] for row in rows] == nearest
    _, first, _ = result(
        "emb_sim", *table, "--format", "l_r", "--data_files", "heads", "zeros", "--exec_mode", "pairwise"
    )
    assert float(first[2]) == pytest.approx(-np.abs(entities[[7, 3]] - entities[0]).sum(1).min(), abs=1e-4)


@pytest.mark.parametrize("name", sorted(set(MODEL_NAMES) - {"tucker"}))
def test_an_export_comes_back_with_the_same_scores(cli, small_data, name):
    train(small_data, "run", f"model.name={name}", "model.reciprocal=false")
    cli("export", "run", "--format", "dglke", "--out", "theirs")
    cli("import", "theirs", "--data", "theirs", "--out", "back")
    there, back = (kgtrain.load(run).score(small_data / "test.tsv")["score"].to_numpy() for run in ("run", "back"))
    np.testing.assert_allclose(back, there, atol=1e-4)
    assert kgtrain.load("back").evaluate()["mrr"] == pytest.approx(kgtrain.load("run").evaluate()["mrr"], abs=1e-3)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--model_name", "RotatE", *FILES], "needs --double_ent"),
        (["--format", "udd_hrt", "--data_files", "a"], "entities relations train"),
        ([*FILES, "--kgtrain", "model.reciprocal=true"], "cannot set model.reciprocal"),
        ([], "Unpack DGL-KE's archive"),
        (list(FILES), "does not exist"),
    ],
)
def test_bad_flags_are_named(cli, flags, words):
    assert words in cli("dglke", "train", *flags, status=2).err
    assert not list(Path().glob("ckpts/*"))
