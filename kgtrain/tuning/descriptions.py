"""The results of a search and of several seeds, as text for people."""

from collections import Counter
from typing import Any

from kgtrain.console import counted, table
from kgtrain.ranking.evaluation import followed_metric, metric_cells, metric_names, metric_title, summary
from kgtrain.report.text import describe_ensemble, describe_ranking, setting_text

_TRIALS_SHOWN = 5


def describe_search(result: dict[str, Any]) -> str:
    trials, baseline, metric = result["trials"], result["baseline"], followed_metric(result["valid"])
    states = ", ".join(f"{count} {state}" for state, count in Counter(trial["state"] for trial in trials).most_common())
    shown = sorted((trial for trial in trials if trial["state"] == "complete"), key=lambda trial: -trial[metric])
    shown = [trial for rank, trial in enumerate(shown) if rank < _TRIALS_SHOWN or trial["number"] == baseline["trial"]]
    keys = [
        key for key, value in shown[0]["settings"].items() if any(trial["settings"][key] != value for trial in shown)
    ]
    rows = [
        [
            f"{trial['number']}{' (defaults)' if trial['number'] == baseline['trial'] else ''}",
            *(f"{trial[metric]:.4f}", f"{trial['seconds']:.0f}"),
            *(setting_text(trial["settings"][key]) for key in keys),
        ]
        for trial in shown
    ]
    lines = [f"run: {result['run']}", f"config: {result['config']}", f"{counted(len(trials), 'trial')}: {states}"]
    lines += ["", table([["trial", f"valid {metric_title(metric)}", "seconds", *keys], *rows]), ""]
    if baseline["valid"]:
        lines.append(f"valid, with the defaults: {summary(baseline['valid'])}")
    return "\n".join(lines + [describe_ranking(result[split]) for split in ("valid", "test") if result[split]])


def describe_seeds(result: dict[str, Any]) -> str:
    lines = []
    for split, mean in result["mean"].items():
        rows = {seed["run"]: seed[split] for seed in result["seeds"]}
        rows |= {"mean": mean, "standard deviation": result["spread"][split], "their ensemble": result[split]}
        cells = [[name, *metric_cells(row, 4).values()] for name, row in rows.items()]
        lines += [table([[split, *metric_names(mean)], *cells]), ""]
    return "\n".join([*lines, describe_ensemble(result)])
