"""Thirty updates in a row, against one fresh run on the graph and the split that they end with."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import ONE_WORKER, data, main, report
from recommending import movielens

import kgtrain
from kgtrain.console import quietly

UPDATES, FIRST_SHARE = 30, 0.7


def _megabytes(run: str) -> float:
    return sum(path.stat().st_size for path in Path(run).rglob("*") if path.is_file()) / 1e6


def _nights(rows: pd.DataFrame) -> list[pd.DataFrame]:
    """The first run's rows, and then each update's."""
    cuts = [0, *np.linspace(FIRST_SHARE * len(rows), len(rows), UPDATES + 1).astype(int)]
    return [rows[start:stop] for start, stop in pairwise(cuts)]


def _chain(inputs: Sequence[Any], whole: Any, settings: Sequence[str], metric: str) -> None:
    machine, config = kgtrain.load_config(None, ONE_WORKER), kgtrain.load_config(None, [*ONE_WORKER, *settings])
    with quietly():
        results = {"night-0": kgtrain.train(config, "night-0", data=inputs[0])}
        for night, new in enumerate(inputs[1:], 1):
            results[f"night-{night}"] = kgtrain.update(f"night-{night - 1}", new, f"night-{night}", machine)
        results["fresh"] = kgtrain.train(config, "fresh", data=whole)
        for run in ("night-0", "night-1", "night-15", last := f"night-{UPDATES}", "fresh"):
            model = kgtrain.load(run, "cpu")
            figures = {split: model.evaluate(split=split)[metric] for split in ("valid", "test")}
            report(run, **figures, train_seconds=results[run]["train_seconds"], megabytes=_megabytes(run))
        compared = kgtrain.compare(["fresh", last], device="cpu")
    assert compared["triples_of"] is None  # They have the same test triples.
    difference = compared["differences"][0]
    low, high = difference["interval" if metric == "mrr" else f"{metric}_interval"]
    report(f"{last} against fresh", **{metric: difference[metric]}, low=low, high=high)


def codex() -> None:
    """The MRR on CoDEx-S. The first run has 70% of the training triples, and each update brings another 1%."""
    files = {split: data("codex-s") / f"{split}.txt" for split in ("train", "valid", "test")}
    rows = pd.read_csv(files["train"], sep="\t", names=["head", "relation", "tail"]).sample(frac=1, random_state=0)
    first, *later = _nights(rows.reset_index(drop=True))
    _chain([files | {"train": first}, *later], files, [], "mrr")


def by_time() -> None:
    """Recall@20 on MovieLens 100K, in the order of time. Each update moves the held-out window."""
    ratings = pd.read_csv(whole := movielens() / "ml-100k.inter", sep="\t").sort_values("timestamp:float")
    for night, rows in enumerate(_nights(ratings)):
        rows.to_csv(f"{night}.inter", sep="\t", index=False)
    files = [f"{night}.inter" for night in range(UPDATES + 1)]
    _chain(files, whole, ["data.time=timestamp", "eval.metric=recall@20"], "recall@20")


if __name__ == "__main__":
    main(__doc__, codex, by_time)
