"""What the defaults choose."""

from dataclasses import replace

import numpy as np
import pytest

from kgtrain.config.schema import Config, RerankConfig, tagged
from kgtrain.config.tags import Tag
from kgtrain.devices.cards import Card
from kgtrain.devices.choosing import GPU_RANKING_BYTES
from kgtrain.evidence.fitting import _capacities
from kgtrain.evidence.limits import MiningLimits
from kgtrain.evidence.reranker import FittedReranker
from kgtrain.kg.graph import EntityTypes, KnowledgeGraph, names_array
from kgtrain.models import MODELS
from kgtrain.training import costs
from kgtrain.training.compatibility import CONFLICTS, Case
from kgtrain.training.defaults import with_defaults
from kgtrain.training.recipe import build_model

H100 = Card("H100", (9, 0), ["sm_90"], 80 * 10**9, False, "")
T4 = Card("T4", (7, 5), ["sm_75"], 15 * 10**9, False, "")


def graph_of(entities, triples=300_000):
    random = np.random.default_rng(0)
    columns = np.arange(triples) % entities, random.integers(0, 50, triples), random.integers(0, entities, triples)
    names = names_array([str(number) for number in range(entities)])
    return KnowledgeGraph(names, names[:50], np.stack(columns, axis=1).astype(np.int32))


def chosen(graph, card, **given):
    return with_defaults(Config().updated({key.replace("__", "."): value for key, value in given.items()}), graph, card)


def test_a_card_gets_wider_rows_and_all_entities_where_it_can_afford_them():
    graph = graph_of(15_000)
    core, fast, slow = (chosen(graph, card) for card in (None, H100, T4))
    assert (core.negatives.count, fast.negatives.count, slow.negatives.count) == (256, "all", 1024)
    assert fast.model.dim > core.model.dim
    assert slow.train.batch_size > core.train.batch_size
    assert fast.train.epochs > core.train.epochs


@pytest.mark.parametrize(
    "given",
    [
        {"parallel__devices": [0, 1]},
        {"parallel__updaters": 1},
        {"parallel__table": "disk"},
        {"parallel__ranks": 2},
        {"negatives__in_batch": True},
        {"model__name": "rotate"},
    ],
    ids=str,
)
def test_all_entities_are_never_chosen_against_what_is_set(given):
    assert chosen(graph_of(15_000), H100, **given).negatives.count != "all"


@pytest.mark.parametrize("entities", [300, 15_000, 300_000])
@pytest.mark.parametrize("card", [H100, T4._replace(free_bytes=5 * 10**9)], ids=["large", "small"])
def test_what_is_chosen_fits_the_card(card, entities):
    graph = graph_of(entities)
    for name in MODELS:
        config = chosen(graph, card, model__name=name)
        sizes = costs.sizes(config, build_model(config), graph)
        assert sizes.tables + sizes.step + sizes.graph + GPU_RANKING_BYTES < card.free_bytes, name


@pytest.mark.parametrize("card", [None, H100], ids=["core", "card"])
@pytest.mark.parametrize(
    "given",
    [
        {"negatives__anchors": True},
        {"encoder__name": "gat", "encoder__heads": 3},
        {"negatives__count": "all"},
        {"negatives__typed": True, "model__name": "transe_l2"},
        {"parallel__updaters": 1},
        {"parallel__ranks": 2},
        {"parallel__table": "disk"},
    ],
    ids=str,
)
def test_no_choice_conflicts_with_what_is_set(card, given):
    graph = replace(graph_of(300, 1000), types=EntityTypes(["a", "b"], np.arange(300, dtype=np.int32) % 2))
    config = chosen(graph, card, **given)
    case = Case(config, build_model(config), graph)
    assert [name for name, conflict in CONFLICTS.items() if conflict.applies(case)] == []


def test_every_setting_that_is_listed_as_chosen_has_a_rule():
    graph = graph_of(1000, 9000)
    ruled = {key for name in MODELS for key in chosen(graph, None, model__name=name).flat(given_only=True)}
    ruled |= set(chosen(graph, None, loss__name="hinge").flat(given_only=True))
    limits = MiningLimits.of(RerankConfig(), graph)
    ruled |= {f"rerank.{name}" for name, value in limits._asdict().items() if value is not None}
    ruled |= {"rerank.hidden"} if _capacities(100, None, FittedReranker(limits, {}, None, {})) else set()
    listed = {key for key in tagged(Tag.AUTOMATIC) if not key.startswith(("data.", "parallel."))}
    assert listed <= ruled
