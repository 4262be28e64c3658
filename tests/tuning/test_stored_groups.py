"""The folders of a search and of two seeds, as an earlier release wrote them, still open and resume."""

import json
import shutil
from pathlib import Path

import pytest
from support import assert_same_model, settings

import kgtrain
from kgtrain.kg import splitting

STORED = Path(__file__).parent / "stored"
TRIPLES = [(f"e{head}", f"r{shift}", f"e{(head + shift + 1) % 20}") for head in range(20) for shift in range(3)]
DATA = {"train": TRIPLES[:50], "valid": TRIPLES[50:55], "test": TRIPLES[55:]}


def restored(name):
    """Copies the folder here, checks that it still gives its result, and returns its group.json."""
    shutil.copytree(STORED / name, name)
    group = json.loads(Path(name, "group.json").read_text())
    results = json.loads(Path(name, group["run"], "results.json").read_text())
    assert kgtrain.load(name, "cpu").evaluate()["mrr"] == pytest.approx(results["test"]["mrr"])
    return group


def test_a_stored_search_takes_another_trial():
    earlier = restored("search")["trials"]
    *kept, new = kgtrain.tune(None, "search", data=DATA, trials=3, resume=True)["trials"]
    assert kept == earlier
    assert (new["number"], new["state"]) == (3, "complete")
    assert new["settings"] not in [trial["settings"] for trial in earlier]


def test_stored_seeds_take_another_seed():
    restored("seeds")
    result = kgtrain.train_seeds(None, 3, "seeds", data=DATA, resume=True)
    assert [seed["resumed_from_step"] for seed in result["seeds"]] == [10, 10, 0]
    assert len(result["members"]) == 3
    assert_same_model("seeds/seed-1", STORED / "seeds/seed-1")


def test_a_group_keeps_a_split_that_this_version_would_not_make(monkeypatch):
    config = kgtrain.load_config(None, settings("train.steps=4", "data.test_share=0.2", "data.valid_share=0.2"))
    with monkeypatch.context() as earlier:
        split = splitting.split_graph
        earlier.setattr(splitting, "split_graph", lambda graph, config, seed: split(graph, config, seed + 1))
        kgtrain.train_seeds(config, 2, "seeds", data=TRIPLES)
        kgtrain.tune(config, "search", data=TRIPLES, trials=1)
    kgtrain.train_seeds(config, 3, "seeds", data=TRIPLES, resume=True)
    assert Path("seeds/seed-2/graph/test.npy").read_bytes() == Path("seeds/seed-0/graph/test.npy").read_bytes()
    assert len(kgtrain.tune(config, "search", data=TRIPLES, trials=2, resume=True)["trials"]) == 2
