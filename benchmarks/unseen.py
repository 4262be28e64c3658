"""Entities that training never saw, with no config. The graphs are not downloaded, and need BENCHMARK_DATA."""

from functools import partial
from pathlib import Path
from typing import Any

import scale
from common import KGTRAIN, NO_RANKING, ONE_WORKER, best_times, data, main, report, run, train

import kgtrain

CPU = "parallel.devices=cpu"
GRAIL_SPLITS = "fb237_v1", "WN18RR_v1", "nell_v2", "fb237_v2", "WN18RR_v2", "nell_v1"


def ranked(folder: str, *flags: object) -> dict[str, Any]:
    return run([*KGTRAIN, "eval", folder, "--json", "--no-baseline", *flags]).json


def mrr_of_new_entities(folder: str, group: str, *flags: str) -> float:
    """Each new entity of `wn18rr-unseen` is the anchor of one query."""
    files = {side: data("inductive/wn18rr-unseen") / f"{group}-ask-{side}.txt" for side in ("tail", "head")}
    results = [ranked(folder, "--triples", file, "--side", side, *flags) for side, file in files.items()]
    return sum(each["mrr"] * each["queries"] for each in results) / sum(each["queries"] for each in results)


def fold_in() -> None:
    """`wn18rr-unseen`: 2,848 new entities are folded in. Settings were chosen on `new-a`, and `new-b` is the test."""
    folder = data("inductive/wn18rr-unseen")
    train("--data", folder / "train.txt", CPU, "--rerank", cores=2)
    for group in ("new-a", "new-b"):
        given = folder / f"{group}-given.txt"
        update = run([*KGTRAIN, "update", "run", given, "--freeze", "all", "--out", group, CPU, "--json"], cores=2)
        mrrs = {"vectors": mrr_of_new_entities(group, group, "--no-rerank"), "mrr": mrr_of_new_entities(group, group)}
        report(group, **mrrs, seconds=update.seconds)
    report("known entities folded in again", **{f"from_{row['triples']}": row["mrr"] for row in update.json["fold_in"]})


def _ten_triples(model: kgtrain.TrainedModel) -> list[tuple[str, str, str]]:
    relations, entities = model.relations, model.entities
    return [("a new one", relations[number % len(relations)], entities[97 * number]) for number in range(10)]


def time_extended(folder: str) -> None:
    model = kgtrain.load(folder, "cpu")
    triples, vectors = _ten_triples(model), model.entity_vectors()
    (new, relation, old), query = triples[0], vectors[0].copy()
    questions = {
        "bare product": lambda: vectors @ query,
        "predict by the vectors": lambda: model.predict(old, relation, rerank=False),
        "extended": lambda: model.extended(triples),
        "extended, then predict by the vectors": lambda: model.extended(triples).predict(new, relation, rerank=False),
        "extended, then predict re-ranked": lambda: model.extended(triples).predict(new, relation),
    }
    product, one_query, *_ = times = best_times(*questions.values(), repeats=30)
    for name, seconds in zip(questions, times, strict=True):
        report(name, milliseconds=1e3 * seconds, over_query=seconds / one_query, over_product=seconds / product)


def extended() -> None:
    """One new entity of ten triples, in a loaded FB15k-237 model."""
    train("--data", data("fb15k-237"), CPU, "--rerank")
    time_extended("run")


def extended_at_scale() -> None:
    """The same in generated graphs of 50,000 entities, and of ten times as many."""
    models = []
    for entities in (50_000, 500_000):
        file, quick = scale.generate(3 * entities, entities), ("train.steps=20", "model.dim=200")
        train("--data", file, "data.split=false", *quick, *NO_RANKING, *ONE_WORKER, out=f"run-{entities}")
        models.append(kgtrain.load(f"run-{entities}", "cpu"))
    small, large = best_times(*(partial(model.extended, _ten_triples(model)) for model in models), repeats=30)
    report("extended", small_ms=1e3 * small, large_ms=1e3 * large, ratio=large / small)


def _transfer(name: str, new_graph: Path, *asked: object) -> None:
    first = train("--data", data(f"inductive/{name}"), CPU, "--rerank", cores=2, out="old")
    second = train("--data", new_graph, "--init-from", "old", "--freeze", "relations", CPU, cores=2, out="new")
    result, vectors = ranked("new", *asked), ranked("new", *asked, "--no-rerank")
    counts = {key: result[key] for key in ("queries", "left_out")}
    report(name, mrr=result["mrr"], vectors=vectors["mrr"], **counts, seconds=first.seconds + second.seconds)


def grail() -> None:
    """From each training graph to its inference graph, whose valid and test files are ranked together."""
    for name in GRAIL_SPLITS:
        folder = data(f"inductive/{name}_ind")
        Path("both.txt").write_text("".join((folder / f"{split}.txt").read_text() for split in ("valid", "test")))
        _transfer(name, folder, "--triples", "both.txt")


def ilpc() -> None:
    """The same for the small graph of ILPC 2022, on its test file."""
    _transfer("ilpc-small", data("inductive/ilpc-small"))


if __name__ == "__main__":
    main(__doc__, fold_in, extended, extended_at_scale, grail, ilpc)
