"""A further input may spell the run's names as pandas or a spreadsheet does. They are still the run's."""

import pytest
from support import ON_CPU, train, write_tsv

import kgtrain

SHORT = kgtrain.load_config(None, [*ON_CPU, "train.steps=2"])


def ring(form):
    return [(form.format(n), "r", form.format((n + step) % 20)) for n in range(20) for step in (1, 2)]


@pytest.mark.parametrize(
    ("form", "given", "new"),
    [
        ("{}", [("100", "r", "5.0"), ("3", "r", "7.0"), ("4", "r", "101.0")], ["100", "101"]),
        ("{}.0", [("100", "r", "5"), ("3", "r", "7")], ["100"]),
        ("@u{}", [("'@u3", "r", "'@u9"), ("new", "r", "@u9")], ["new"]),
        ("{}", [("kgtrain", "r", "2.0"), ("3", "r", "kgtrain")], ["kgtrain", "2.0"]),
    ],
)
def test_an_update_and_an_extended_model_add_only_the_new_entities(form, given, new):
    train(write_tsv("old.tsv", ring(form)), "old", "data.split=false", "train.steps=2")
    kgtrain.update("old", write_tsv("new.tsv", given), "new", SHORT)
    kgtrain.update("old", "new.tsv", "new", SHORT, resume=True)
    for model in (kgtrain.load("new"), kgtrain.load("old").extended(given)):
        assert sorted(model.entities[20:]) == sorted(new)


def test_a_warm_start_is_refused_rather_than_lose_their_rows():
    train(write_tsv("old.tsv", ring("{}")), "old", "data.split=false", "train.steps=2")
    write_tsv("new.tsv", [(n, "r", f"{n + 10}.0") for n in range(10)])
    with pytest.raises(kgtrain.InputError, match=r"'10\.0' for '10'"):
        train("new.tsv", "new", "init.run=old", "data.split=false")
    train("new.tsv", "new", "init.run=old", "data.split=false", "data.ids=false")
    assert "10.0" in kgtrain.load("new").entities
