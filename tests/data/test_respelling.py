"""A further input may spell the run's names as pandas or a spreadsheet does. They never become other entities."""

import pytest
from support import ON_CPU, train, write_tsv

import kgtrain

SHORT = kgtrain.load_config(None, [*ON_CPU, "train.steps=2"])


def trained_without_12(form):
    ring = [(form.format(n), "r", form.format((n + step) % 20)) for n in range(20) for step in (1, 2)]
    train(write_tsv("old.tsv", ring), "whole", "data.split=false", "train.steps=2")
    kgtrain.update("whole", None, "old", SHORT, remove_entities=[form.format(12)])


@pytest.mark.parametrize(
    ("form", "given", "new"),
    [
        ("@u{}", [("'@u3", "r", "'@u9"), ("new", "r", "@u9")], ["new"]),
        ("{}", [("5", "r", "2.0"), ("3", "r", "kgtrain")], ["kgtrain", "2.0"]),
    ],
)
def test_an_update_and_an_extended_model_add_only_the_new_entities(form, given, new):
    trained_without_12(form)
    for _ in range(2):
        kgtrain.update("old", write_tsv("new.tsv", given), "new", SHORT, resume=True)
    for model in (kgtrain.load("new"), kgtrain.load("old").extended(given)):
        assert sorted(model.entities[19:]) == sorted(new)


@pytest.mark.parametrize(
    ("form", "other"), [("{}", "5.0"), ("{}", "12.0"), ("{}.0", "5"), ("{}.0", "12"), ("user::{}", "user::5.0")]
)
def test_a_number_that_is_known_but_for_its_point_is_refused_on_every_route(form, other):
    trained_without_12(form)
    triples = [(form.format(100), "r", other)]
    features = SHORT.updated({"data.features": [str(write_tsv("features.tsv", [(other, 0.5, 0.25)]))]})
    for route in (
        lambda: kgtrain.update("old", triples, "new", SHORT),
        lambda: kgtrain.update("old", None, "new", SHORT, remove=triples),
        lambda: kgtrain.update("old", None, "new", SHORT, remove_entities=[other]),
        lambda: kgtrain.update("old", None, "new", features),
        lambda: kgtrain.load("old").extended(triples),
        lambda: train(write_tsv("new.tsv", triples), "new", "init.run=old", "data.split=false"),
    ):
        with pytest.raises(kgtrain.InputError, match=f"has '{other}' where the run has"):
            route()
    kgtrain.update("old", triples, "new", SHORT.updated({"data.ids": False}))
    assert other in kgtrain.load("new").entities
