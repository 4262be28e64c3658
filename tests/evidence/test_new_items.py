"""Features in a shop, where the latest purchases are of items that nobody had bought before."""

import numpy as np
import pytest
from support import train, write_tsv

import kgtrain
from kgtrain.runs.folder import RunFolder

TOPICS, USERS, ITEMS = 12, 120, 420


@pytest.fixture(scope="module", params=["of all", "of items alone"])
def shop(request, tmp_path_factory):
    """Each user buys from one topic, which gets a new item every hundred purchases. Some items are yet to come."""
    folder, random = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    purchases = [
        (f"u{user}", f"i{user % TOPICS + TOPICS * max(0, row // 100 - random.integers(4))}", row // 30)
        for row, user in enumerate(random.integers(USERS, size=3000))
    ]
    names = [f"i{n}" for n in range(ITEMS)] + [f"u{n}" for n in range(USERS) if request.param == "of all"]
    vectors = [(name, *np.eye(TOPICS)[int(name[1:]) % TOPICS] + 0.1 * random.normal(size=TOPICS)) for name in names]
    given = f"data.features={write_tsv(folder / 'features.tsv', vectors)}", "rerank.effort=0.1", "rerank.longest=2"
    reading = "data.relation=buys", "data.time=day", "data.valid_share=0.1", "eval.side=tail"
    data = write_tsv(folder / "events.tsv", [("user", "item", "day"), *purchases])
    assert train(data, folder / "run", *given, *reading, "train.steps=200")["rerank"]["features"]["used"]
    return folder / "run"


def test_new_items_are_recommended(shop):
    model = kgtrain.load(shop)
    assert model.evaluate(at=[10], rerank=False)["recall@10"] < 0.2
    assert model.evaluate(at=[10])["recall@10"] > 0.7


def test_validation_has_the_rivals_that_predict_lists(shop):
    model, graph, answers = kgtrain.load(shop), RunFolder.open(shop).graph(), {}
    for head, _, tail in graph.valid:
        answers.setdefault(model.entities[head], set()).add(model.entities[tail])
    rows = model.predict(list(answers), "buys", top=5, known="exclude-train").to_pylist()
    recall = sum((row["tail"] in answers[row["head"]]) / len(answers[row["head"]]) for row in rows) / len(answers)
    # The first is out of fold, and the second by the mean of the folds' combiners.
    assert model.evaluate("valid", at=[5])["recall@5"] == pytest.approx(recall, abs=0.04)
