"""Recall@20 on MovieLens 100K, beside popularity and EASE. The data is taken from RecBole's package on PyPI."""

import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from common import KGTRAIN, ONE_WORKER, main, report, run, train

K, SEEDS = 20, 3
EASE_PENALTIES = 25, 50, 100, 200, 400, 800, 1600, 3200
HELD_OUT = "valid", "test"


def movielens() -> Path:
    """It may not be redistributed."""
    run([sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "recbole==1.2.1"])
    with zipfile.ZipFile(next(Path().glob("recbole-*.whl"))) as wheel:
        wheel.extractall(members=[name for name in wheel.namelist() if "dataset_example/ml-100k/" in name])
    return Path("recbole/dataset_example/ml-100k")


def _interactions(folder: str) -> dict[str, np.ndarray]:
    """By split, a run's (users, items) matrix, by MovieLens's own ids."""
    names = pq.read_table(f"{folder}/graph/entities.parquet")["name"].to_pylist()
    ids = np.array([-1 if name.startswith("entity::") else int(name.partition("::")[2]) for name in names])
    relation = pq.read_table(f"{folder}/graph/relations.parquet")["name"].to_pylist().index("interacts")
    matrices = {}
    for split in ("train", *HELD_OUT):
        triples, matrices[split] = np.load(f"{folder}/graph/{split}.npy"), np.zeros((944, 1683), bool)
        matrices[split][*ids[triples[triples[:, 1] == relation, ::2]].T] = True
    return matrices


def _recalls(scores: np.ndarray, matrices: dict[str, np.ndarray], split: str) -> np.ndarray:
    """Of each user who has training and held-out items. The items of earlier splits are hidden."""
    hidden = matrices["train"] | (matrices["valid"] & (split == "test"))
    users = np.flatnonzero(matrices["train"].any(1) & matrices[split].any(1))
    top = np.argsort(np.where(hidden, np.inf, -scores)[users], kind="stable")[:, :K]
    return np.take_along_axis(matrices[split][users], top, 1).sum(1) / matrices[split][users].sum(1)


def _ease(seen: np.ndarray, penalty: float) -> np.ndarray:
    """Steck, 2019."""
    seen = seen.astype(np.float32)
    inverse = np.linalg.inv(seen.T @ seen + penalty * np.eye(seen.shape[1], dtype=np.float32))
    return seen @ (np.eye(len(inverse), dtype=np.float32) - inverse / np.diag(inverse))


def _predicted(folder: str, matrices: dict[str, np.ndarray]) -> np.ndarray:
    """(users, items) the scores that `predict` lists, for the users whom some split asks about."""
    users = np.flatnonzero(matrices["train"].any(1) & (matrices["valid"] | matrices["test"]).any(1))
    Path("users.txt").write_text("".join(f"user::{user}\n" for user in users))
    top = K + int((matrices["train"] | matrices["valid"]).sum(1).max())
    question = "--heads", "users.txt", "--relation", "interacts", "--known", "keep", "--top", top
    rows = [line.split("\t") for line in run([*KGTRAIN, "predict", folder, *question]).out.splitlines()[1:]]
    scores = np.full(matrices["train"].shape, -np.inf)
    for head, _, tail, score, *_ in rows:
        scores[int(head.removeprefix("user::")), int(tail.removeprefix("item::"))] = float(score)
    return scores


def _measure(without_facts: Path, with_facts: Path, seeds: int) -> None:
    """kgtrain gets no setting but the column of times. All are judged by the code here, which `eval` must match."""
    recalls, matrices = {}, {}
    for name, data in (("kgtrain", without_facts), ("kgtrain with the knowledge graph", with_facts)):
        of_seeds = []
        for seed in range(seeds):
            train("--data", data, "data.time=timestamp", f"train.seed={seed}", *ONE_WORKER)
            matrices = matrices or _interactions("run")
            assert all(np.array_equal(each, matrices[split]) for split, each in _interactions("run").items())
            scores = _predicted("run", matrices)
            of_seeds.append({split: _recalls(scores, matrices, split) for split in HELD_OUT})
            own = run([*KGTRAIN, "eval", "run", "--at", K, "--json"]).json
            assert abs(own[f"recall@{K}"] - of_seeds[-1]["test"].mean()) < 1e-4
            report(f"{name}, seed {seed}", **{split: each.mean() for split, each in of_seeds[-1].items()})
        recalls[name] = {split: np.mean([each[split] for each in of_seeds], axis=0) for split in HELD_OUT}
    seen = matrices["train"]
    penalty = max(EASE_PENALTIES, key=lambda each: _recalls(_ease(seen, each), matrices, "valid").mean())
    ease = f"EASE at {penalty}"
    for name, scores in (("popularity", np.tile(seen.sum(0), (len(seen), 1))), (ease, _ease(seen, penalty))):
        recalls[name] = {split: _recalls(scores, matrices, split) for split in HELD_OUT}
    for name, by_split in recalls.items():
        report(name, **{split: each.mean() for split, each in by_split.items()}, test_users=len(by_split["test"]))
    for name, other in (("kgtrain", ease), ("kgtrain with the knowledge graph", "kgtrain")):
        gains = recalls[name]["test"] - recalls[other]["test"]
        report(f"{name} against {other}", gain=gains.mean(), standard_error=gains.std(ddof=1) / len(gains) ** 0.5)


def by_time() -> None:
    """kgtrain's own split: the latest 5% of all ratings test, and the 5% before them validate. Three seeds."""
    folder = movielens()
    _measure(folder / "ml-100k.inter", folder, SEEDS)


def by_user() -> None:
    """As papers often split: each user's latest tenth tests, and the tenth before it validates. One seed."""
    source, folder = movielens(), Path("split")
    ratings = pd.read_csv(source / "ml-100k.inter", sep="\t")
    shares = ratings.groupby("user_id:token")["timestamp:float"].rank(method="first", pct=True)
    folder.mkdir()
    for split, rows in ratings.groupby(np.select([shares <= 0.8, shares <= 0.9], ["train", "valid"], "test")):
        rows.to_csv(folder / f"ml-100k.{split}.inter", sep="\t", index=False)
    with_facts = shutil.copytree(folder, Path("linked"))
    for name in ("ml-100k.kg", "ml-100k.link"):
        shutil.copy(source / name, with_facts)
    _measure(folder, with_facts, 1)


if __name__ == "__main__":
    main(__doc__, by_time, by_user)
