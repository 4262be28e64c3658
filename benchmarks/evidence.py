"""The re-ranker: its gain and its cost. The Hetionet sample is not downloaded, and needs BENCHMARK_DATA."""

from functools import partial
from pathlib import Path

import numpy as np
import scale
from common import KGTRAIN, NO_RANKING, ONE_WORKER, best_times, config, data, main, report, run, train

import kgtrain

GRAPHS = "fb15k-237", "wn18rr", "codex-s"


def _rerank(what: str, *settings: str) -> None:
    fitted = run([*KGTRAIN, "rerank", "run", *settings, "--json"], cores=2)
    test, vectors = (run([*KGTRAIN, "eval", "run", "--json", *flag]).json for flag in ([], ["--no-rerank"]))
    costs = {"seconds": fitted.seconds, "peak_gb": fitted.peak_bytes / 1e9, "eval_seconds": test["seconds"]}
    report(what, mrr=test["mrr"], vectors=vectors["mrr"], out_of_fold=fitted.json["valid"]["mrr"], **costs)


def defaults() -> None:
    """No config, with and without paths of one step. Hetionet has three seeds."""
    typed = "--data", data("hetionet-sample"), "data.type_separator=::"
    runs = {name: ["--data", data(name)] for name in GRAPHS}
    for name, how in (runs | {f"hetionet {seed}": [*typed, f"train.seed={seed}"] for seed in range(3)}).items():
        train(*how, "parallel.devices=cpu", cores=2)
        _rerank(name)
        _rerank(f"{name} without paths of one step", "rerank.shortest=2")


def best() -> None:
    """The long configs."""
    for name in GRAPHS:
        train(*config(f"{name}-best", name), "parallel.devices=cpu", cores=2)
        _rerank(f"{name}-best")


def time_single_queries(folder: str) -> None:
    model, lines = kgtrain.load(folder, "cpu"), (data("fb15k-237") / "test.txt").read_text().splitlines()
    triples = [line.split("\t") for line in lines[::100]]
    vectors, query = model.entity_vectors(), model.entity_vectors(triples[0][0])
    questions = {
        "product": lambda head, relation, tail: vectors @ query,
        "vectors": lambda head, relation, tail: model.predict(head, relation, rerank=False),
        "predict": lambda head, relation, tail: model.predict(head, relation),
        "explain": model.explain,
    }
    times = best_times(*(partial(lambda ask: [ask(*triple) for triple in triples], ask) for ask in questions.values()))
    each = {name: 1000 * seconds / len(triples) for name, seconds in zip(questions, times, strict=True)}
    for name, milliseconds in each.items():
        ratios = {"over_vectors": milliseconds / each["vectors"], "over_product": milliseconds / each["product"]}
        report(name, milliseconds=milliseconds, **ratios)


def single_query() -> None:
    """A loaded FB15k-237 model, asked about every hundredth test triple in turn."""
    train("--data", data("fb15k-237"), "parallel.devices=cpu", "--rerank")
    time_single_queries("run")


def hubs() -> None:
    """10M triples with 1M entities and 20 hubs of 100,000 neighbours, and a tenth of each. One rule is planted."""
    seconds = []
    for triples in (10**6, 10**7):
        entities, generator = triples // 10, np.random.default_rng(0)
        file, everyone = scale.generate(triples // 2, entities), np.arange(entities)
        firms, towns = generator.permutation(entities), generator.integers(entities, size=entities)
        planted = {"firm": firms, "town": towns[firms], "link": generator.integers(10, size=entities)}
        planted["tie"] = 10 + generator.integers(10, size=entities)
        with Path(file).open("a") as stream:
            for relation, tails in (planted | {"seat": towns}).items():
                stream.writelines(f"entity/{h}\t{relation}\tentity/{t}\n" for h, t in zip(everyone, tails, strict=True))
        shares = "data.valid_share=0.01", "data.test_share=0"
        train("--data", file, *shares, *scale.STEP_AS_AT_SCALE, *NO_RANKING, *ONE_WORKER, "train.steps=2000")
        fitted = run([*KGTRAIN, "rerank", "run", "--json"], cores=2)
        valid, seconds = fitted.json["valid"], [*seconds, fitted.seconds]
        gain = {"mrr": valid["mrr"], "vectors": valid["vectors"]["mrr"]}
        report(f"{triples:,} triples", seconds=fitted.seconds, peak_gb=fitted.peak_bytes / 1e9, **gain)
    report("ten times the size", time=seconds[1] / seconds[0])


if __name__ == "__main__":
    main(__doc__, defaults, best, single_query, hubs)
