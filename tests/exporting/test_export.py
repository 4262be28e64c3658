"""Exports, read by the libraries that users read them with, and the report in a real browser."""

import shutil
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest
from gensim.models import KeyedVectors
from oracles import SlowModel
from playwright.sync_api import sync_playwright
from support import saved, train

import kgtrain

MARKUP = "<img src=x onerror=document.title='run'>"
AWKWARD = [
    "New York",
    "nan",
    "007",
    '"quoted" word',
    "tab\there",
    "line\nend",
    "50%20",
    "東京",
    "$x^$",
    MARKUP,
    " pad ",
]


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    triples = [(a, relation, b) for a in AWKWARD for b in AWKWARD for relation in (MARKUP, "_a & $b$")]
    pd.DataFrame(triples, columns=["head", "relation", "tail"]).to_parquet(folder / "graph.parquet")
    train(folder / "graph.parquet", folder / "run")
    return folder / "run"


def read_table(path):
    return pd.read_csv(path, sep="\t", dtype={"name": str}, keep_default_na=False)


def read_back(format, path):
    if format == "npy":
        return read_table(f"{path}/entities.tsv")["name"], np.load(f"{path}/entities.npy")
    if format == "tsv":
        return read_table(path)["name"], read_table(path).filter(regex=r"^v\d").to_numpy(np.float32)
    if format == "parquet":
        return pd.read_parquet(path)["name"], np.stack(pd.read_parquet(path)["vector"])
    vectors = KeyedVectors.load_word2vec_format(path)
    return map(unquote, vectors.index_to_key), vectors.vectors


@pytest.mark.parametrize("format", ["npy", "tsv", "parquet", "word2vec"])
def test_names_and_values_come_back_exactly(cli, awkward, format):
    finished = cli("export", awkward, "--format", format, "--out", "out")
    names, values = read_back(format, "out")
    assert list(names) == AWKWARD
    np.testing.assert_array_equal(values, saved(awkward)["entity"])
    assert ("percent-encoded" in finished.err) == (format == "word2vec")
    assert "already exists" in cli("export", awkward, "--format", format, "--out", "out", status=2).err


def test_a_name_that_dglke_cannot_hold_is_refused(cli, awkward):
    assert r"'tab\there'" in cli("export", awkward, "--format", "dglke", "--out", "out", status=2).err
    assert not list(Path().iterdir())


def test_one_type_and_other_tables(cli, small_data):
    train(small_data, "run", "data.type_separator=::")
    model, slow = kgtrain.load("run"), SlowModel("run")
    cli("export", "run", "--format", "tsv", "--type", "g3", "--out", "g3.tsv")
    names, values = read_back("tsv", "g3.tsv")
    assert sorted(names) == [f"g3::{n}" for n in range(5)]
    np.testing.assert_array_equal(values, model.entity_vectors(list(names)))
    cli("export", "run", "--format", "parquet", "--table", "inverse_relations", "--out", "inverse")
    np.testing.assert_array_equal(read_back("parquet", "inverse")[1], slow.tables["relation"][1::2])
    np.testing.assert_array_equal(model.relation_vectors(slow.relations[1]), slow.tables["relation"][2])


def test_the_report_opens_in_a_browser(cli, awkward):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium, which scripts/install_browser installs")
    cli("report", awkward, "--out", "report.html")
    mrr, requests = cli("eval", awkward, "--json").json["mrr"], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address := Path("report.html").absolute().as_uri())
        assert requests == [address]
        assert page.title() == "kgtrain: run"
        assert page.locator("img, script").count() == 0
        assert [svg.bounding_box()["height"] > 100 for svg in page.locator("svg").all()] == [True] * 3
        text = page.inner_text("body")
        assert all(part in text for part in (MARKUP, "_a & $b$", f"{mrr:.3f}", "batch_size: 64", "Command"))
        assert "of “_a & $b$”" in page.locator("svg").last.text_content()
