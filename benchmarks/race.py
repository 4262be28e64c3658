"""Test MRR on FB15k-237 against training time on one core, for three tools under kgtrain's evaluator."""

import json
from pathlib import Path

import numpy as np
import torch
import workload
from common import KGTRAIN, ONE_WORKER, ROOT, config, data, dglke_train, main, peer, report, run, train
from matplotlib import rc_context
from matplotlib.figure import Figure

import kgtrain
from kgtrain.config.schema import DataConfig
from kgtrain.data.loading import load_graph
from kgtrain.devices.choosing import CPU
from kgtrain.inference.loaded_run import LoadedRun

Points = list[tuple[float, float]]


def _kgtrain() -> Points:
    """A run for each point, since the rate falls to zero at a run's end."""
    runs = (train(*config("fb15k-237"), *ONE_WORKER, "eval.every=0", f"train.epochs={n}").json for n in (1, 2, 5, 12))
    return [(result["train_seconds"], result["test"]["mrr"]) for result in runs]


def _dglke() -> Points:
    points = []
    for steps in (300, 1000, 3000):
        seconds = dglke_train(*workload.flags("ComplEx"), "--max_step", steps, "--save_path", steps, cores=1)
        run([*KGTRAIN, "import", f"{steps}/ComplEx_fb_0", "--data", "fb", "--out", f"{steps}/run"])
        points.append((seconds, kgtrain.load(f"{steps}/run").evaluate(baseline=False)["mrr"]))
    return points


def _pykeen() -> Points:
    times, folder = (50, 100, 200), data("fb15k-237")
    run(
        [peer("PEERS_ENV", "python"), ROOT / "benchmarks/peers/with_pykeen.py", "train", folder, *times],
        OMP_NUM_THREADS="1",
    )
    graph, points = load_graph(DataConfig(path=str(folder)), 0), []
    for saved in (np.load(f"pykeen-{seconds}.npz") for seconds in times):
        # Its names are sorted, and its relation r has rows 2r and 2r + 1, as here.
        entities = saved["entity"][np.searchsorted(saved["entities"], graph.entities.to_pylist())]
        rows = 2 * np.searchsorted(saved["relations"], graph.relations.to_pylist())[:, None] + [0, 1]
        tables = {"entity": torch.tensor(entities), "relation": torch.tensor(saved["relation"][rows.ravel()])}
        model = kgtrain.TrainedModel(LoadedRun(kgtrain.Config().updated({"model.dim": 200}), graph, tables, CPU))
        for side in ("tail", "head"):  # PyKEEN's own scores show that its rows are read as it means them.
            scores = model.score(saved["sample"].tolist(), side=side)["score"]
            np.testing.assert_allclose(scores, saved[side], rtol=1e-3, atol=1e-3)
        points.append((float(saved["seconds"]), model.evaluate(baseline=False)["mrr"]))
    return points


def draw(curves: dict[str, Points], path: Path) -> None:
    with rc_context({"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False, "font.size": 10}):
        axes = (figure := Figure((7, 3.3), layout="constrained")).subplots()
        for (name, points), colour in zip(curves.items(), ("#2563a8", "#e07b1a", "#2a9d6f"), strict=False):
            axes.plot(*zip(*points, strict=True), "o-", color=colour, label=f"{name} {points[-1][1]:.3f}")
        axes.legend(loc="lower right", frameon=False)
        axes.set(xscale="log", xlim=(7, 330), xlabel="seconds of training on one core", ylabel="test MRR on FB15k-237")
        axes.set_xticks(ticks := [10, 30, 60, 120, 240], labels=map(str, ticks))
        axes.grid(axis="y", color="#e6e6e6")
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def chart() -> None:
    """Writes docs/race.svg."""
    curves = {"kgtrain": _kgtrain(), "DGL-KE": _dglke(), "PyKEEN": _pykeen()}
    report("seconds and MRR", points=json.dumps(curves))
    draw(curves, ROOT / "docs/race.svg")


if __name__ == "__main__":
    main(__doc__, chart)
