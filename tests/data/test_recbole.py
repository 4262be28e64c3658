"""RecBole's atomic files, as it ships them."""

from pathlib import Path

import numpy as np
import pytest
from reading_support import named, read, reading
from support import settings, write_tsv

from kgtrain import InputError
from kgtrain.runs.folder import RunFolder

INTER = ("user_id:token", "item_id:token", "rating:float", "timestamp:float")
KG = ("head_id:token", "relation_id:token", "tail_id:token")


@pytest.fixture
def folder():
    """Users, items and entities all count from 0. Items 1 and 2 are one film."""
    Path("shop").mkdir()
    pairs = np.random.default_rng(0).permutation(400)[:200]
    write_tsv("shop/shop.inter", [INTER, *((pair // 20, pair % 20, 5, time) for time, pair in enumerate(pairs))])
    write_tsv("shop/shop.kg", [KG, (7, "genre", 3), (8, "sequel", 7), (3, "has", 8)])
    write_tsv("shop/shop.link", [("item_id:token", "entity_id:token"), (3, 7), (1, 8), (2, 8)])
    write_tsv("shop/shop.user", [("user_id:token", "age:token"), (1, 30)])
    return "shop"


def test_a_link_joins_an_item_to_its_entity(folder):
    graph = reading(folder).graph
    assert {triple for triple in named(graph) if triple[1] != "interacts"} == {
        ("item::3", "genre", "entity::3"),
        *((f"item::{item}", "sequel", "item::3") for item in (1, 2)),
        *(("entity::3", "has", f"item::{item}") for item in (1, 2)),
    }
    assert graph.types.of_each.to_pylist() == [name.split("::")[0] for name in graph.entities.to_pylist()]
    assert len(graph.entities) == 20 + 20 + 1


@pytest.mark.parametrize("data", ["shop", "shop/shop.inter"])
@pytest.mark.parametrize("by_time", [[], ["data.time=timestamp"]])
def test_training_asks_which_items_a_user_takes(folder, cli, data, by_time):
    protocol = cli("train", "--data", data, "--out", "run", "--json", *by_time, *settings()).json["test"]["protocol"]
    assert (protocol["relations"], protocol["sides"], protocol["typed"]) == (["interacts"], "tail", True)
    graph = RunFolder.open("run").graph()
    assert {relation for split in ("valid", "test") for _, relation, _ in named(graph, split)} == {"interacts"}
    assert (named(graph, "test") == read("shop/shop.inter")[-10:]) == bool(by_time)
    listed = cli("predict", "run", "--head", "user::3", "--relation", "interacts", "--json").json["predictions"]
    assert {row["tail"].split("::")[0] for row in listed} == {"item"}


def test_an_update_takes_new_interactions_or_new_facts(folder, cli):
    cli("train", "--data", folder, "--out", "run", "data.relation=rated", "data.time=timestamp", *settings())
    write_tsv("new.inter", [INTER, (3, 99, 4, 500)]), write_tsv("new.kg", [KG, (7, "genre", 4)])
    cli("update", "run", "new.inter", "--out", "second", "train.steps=5")
    cli("update", "second", "new.kg", "--out", "third", "train.steps=5")
    graph = RunFolder.open("third").graph()
    assert ("user::3", "rated", "item::99") in named(graph, "test")
    assert ("item::3", "genre", "entity::4") in named(graph)


def test_items_get_labels_from_their_file(folder):
    write_tsv("shop/shop.item", [("item_id:token", "title:token_seq", "year:token"), (3, "Heat", 1995)])
    graph = reading(folder, "data.nodes=shop/shop.item", "data.node_columns=item_id:token,title:token_seq").graph
    assert graph.entities.to_pylist()[graph.labels.to_pylist().index("Heat")] == "item::3"


def test_a_folder_that_is_split_already(folder):
    Path("shop/shop.inter").rename("shop/shop.train.inter")
    write_tsv("shop/shop.test.inter", [INTER[:2], (3, 3)])
    assert named(reading(folder).graph, "test") == [("user::3", "interacts", "item::3")]


def test_facts_without_links_are_not_taken_for_items(folder, caplog):
    Path("shop/shop.link").unlink()
    assert reading(folder).graph.relations.to_pylist() == ["interacts"]
    assert "no .link file" in caplog.text
    write_tsv("shop/shop.link", [("item_id:token", "entity"), (3, 7)])
    with pytest.raises(InputError, match=r"data\.links asks for the column"):
        reading(folder)
