"""Descriptions. They are not downloaded, and need BENCHMARK_DATA. Without KGTRAIN_CACHE, every text is encoded."""

import os

from common import best_times, config, data, main, report, train
from unseen import CPU, mrr_of_new_entities

import kgtrain


def _with_text(what: str, texts: str, *how: object) -> None:
    os.environ.setdefault("KGTRAIN_CACHE", "cache")
    finished = train(*how, f"data.text={data('descriptions') / texts}.txt.gz", CPU, cores=2)
    result = finished.json
    figures = {"mrr": result["test"]["mrr"], "hits10": result["test"]["hits@10"], "valid": result["valid"]["mrr"]}
    report(what, **figures, gain_on_valid=result["rerank"]["features"]["gain"], seconds=finished.seconds)


def time_single_queries(*folders: str) -> None:
    """Of a run with text, and of one without."""
    pairs = [line.split("\t")[:2] for line in (data("wn18rr") / "train.txt").read_text().splitlines()[::1000]]
    models = [kgtrain.load(folder, "cpu") for folder in folders]
    times = best_times(*(lambda model=model: [model.predict(*pair) for pair in pairs] for model in models))
    with_text, without = (1e3 * seconds / len(pairs) for seconds in times)
    report("one predict", with_text_ms=with_text, without_ms=without, ratio=with_text / without)


def wn18rr() -> None:
    """With no config but `data.text`. Then one `predict` from the loaded model, against a run without text."""
    _with_text("wn18rr", "wn18rr", "--data", data("wn18rr"))
    train("--data", data("wn18rr"), CPU, "--rerank", cores=2, out="plain")
    time_single_queries("run", "plain")


def wn18rr_large() -> None:
    """`configs/wn18rr-text.yaml`, which has a larger encoder."""
    _with_text("wn18rr-text", "wn18rr", *config("wn18rr-text", "wn18rr"))


def fb15k_237() -> None:
    """With no config, and only the entities' names for texts."""
    _with_text("fb15k-237", "fb15k-237", "--data", data("fb15k-237"))


def fb15k_237_large() -> None:
    """`configs/fb15k-237-text.yaml`, which has wider rows and a larger encoder."""
    _with_text("fb15k-237-text", "fb15k-237", *config("fb15k-237-text", "fb15k-237"))


def text_alone() -> None:
    """`wn18rr-unseen`: its new entities have a description, and no triple is given for them."""
    _with_text("its own split", "wn18rr", "--data", data("inductive/wn18rr-unseen") / "train.txt")
    report("from text alone", **{group: mrr_of_new_entities("run", group) for group in ("new-a", "new-b")})


if __name__ == "__main__":
    main(__doc__, wn18rr, wn18rr_large, fb15k_237, fb15k_237_large, text_alone)
