"""One self-contained HTML page on a run. It has no script and loads nothing. This module needs matplotlib."""

import html
import shlex
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np

from kgtrain.config.files import config_text
from kgtrain.config.schema import Config
from kgtrain.console import counted, printable
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.ranking.baselines import BASELINE_TITLES
from kgtrain.ranking.evaluation import metric_cells, metric_names, metric_title
from kgtrain.report import charts
from kgtrain.runs.folder import RunFolder

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2330; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0 } h2 { font-size: 1.1rem; margin: 1.8rem 0 .4rem } p { color: #565d6b; margin: .3rem 0 }
svg { width: 100%; height: auto } .pair { display: grid; grid-template-columns: 1fr 1fr; gap: 1.5rem }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; text-align: right; border-bottom: 1px solid #e6e6e6; white-space: nowrap }
th:first-child, td:first-child { text-align: left; white-space: normal; overflow-wrap: anywhere }
.bar { width: 8rem } .bar div { height: .6rem; background: #2563a8 }
pre { background: #f4f5f7; padding: .8rem; white-space: pre-wrap; overflow-wrap: anywhere }
pre.settings { columns: 3 }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


@dataclass
class Findings:
    ranking: dict[str, Any] | None = None  # by relation, with its protocol as a sentence under "description"
    vectors_alone: dict[str, Any] | None = None  # where that is re-ranked
    rules: list[dict[str, Any]] = field(default_factory=list)
    explanations: list[dict[str, Any]] = field(default_factory=list)
    classification: dict[str, Any] | None = None  # with sentences on it under "notes"
    search: dict[str, Any] | None = None  # the group.json of the search that the run has won


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def _metrics_table(title: str, rows: dict[str, dict[str, Any]]) -> str:
    names = "".join(f"<th>{metric_title(name)}" for name in metric_names(next(iter(rows.values()))))
    lines = [f"<table><tr><th>{title}<th>{names}<th>Queries"]
    for name, row in rows.items():
        cells = "".join(f"<td>{cell}" for cell in (*metric_cells(row, 3).values(), f"{row['queries']:,}"))
        lines.append(f'<tr><td>{_text(name)}<td class="bar"><div style="width: {row["mrr"]:.1%}"></div>{cells}')
    return "\n".join([*lines, "</table>"])


def _curves(folder: RunFolder, metric: str) -> str:
    sections, logged = [], folder.events()
    for title, kind, key in (
        ("Loss", "progress", "loss"),
        (f"Validation {metric_title(metric)}", "validation", metric),
    ):
        # A resumed run repeats the steps after its checkpoint, and the later ones count.
        fields = key, "step", "epoch"
        whole = (event for event in logged if all(isinstance(event.get(name), int | float) for name in fields))
        by_step = {event["step"]: event for event in whole if event["event"] == kind}
        events = [by_step[step] for step in sorted(by_step)]
        sections.append(
            f"<div><h2>{title}</h2>{charts.curve(events, key, title) if events else '<p>None logged.'}</div>"
        )
    return f'<div class="pair">{"".join(sections)}</div>'


def _command(words: list[str]) -> str:
    """The program by its name alone. It is a user's script where the run came from the Python API."""
    program = PurePath(words[0] if words else "")
    return shlex.join([program.parent.name if program.name == "__main__.py" else program.name, *words[1:]])


def _evidence(findings: Findings) -> list[str]:
    parts = []
    if findings.rules:
        rows = (
            f"<tr><td>{_text(row['rule'])}<td>{row['confidence']:.3f}<td>{row['support']:,}" for row in findings.rules
        )
        parts += ["<h2>The strongest rules</h2><table><tr><th>Rule<th>Confidence<th>Support", *rows, "</table>"]
        parts.append(
            "<p>Of the main relations. Support counts the training triples that a rule gave, among those tried."
        )
    if findings.explanations:
        parts.append("<h2>Some predictions, and their paths</h2>")
    for each in findings.explanations:
        triple = "{head_label} — {relation} → {tail_label}".format_map(each)
        parts += [f"<p><b>{_text(triple)}</b>", charts.paths(each)]
    return parts


def _search(group: dict[str, Any], metric: str) -> str:
    shares = group.get("importances")
    mattered = charts.importances(shares) if shares else "<p>That needs a finished search with five trials or more."
    return (
        f'<div class="pair"><div><h2>The search: {counted(len(group["trials"]), "trial")}</h2>'
        f"{charts.search(group['trials'], metric)}</div><div><h2>Which settings mattered</h2>{mattered}</div></div>"
    )


def _reliability(result: dict[str, Any]) -> str:
    notes = "".join(f"<p>{_text(note)}" for note in result["notes"])
    return (
        f'<h2>Reliability of the probabilities</h2><div class="pair"><div>{charts.reliability(result["reliability"])}'
        f"</div><div>{notes}<p>Sound probabilities lie on the dashed line. A larger dot has more triples.</div></div>"
    )


def page(folder: RunFolder, config: Config, graph: KnowledgeGraph, vectors: np.ndarray, findings: Findings) -> str:
    ranking = findings.ranking
    manifest, name = folder.manifest, _text(folder.path.resolve().name)
    facts = [
        f"{config.model.name} with {config.model.dim} floats a row",
        *(f"{member.weight:.0%} {member.model['name']}" for member in manifest.members),
        counted(len(graph.entities), "entity", "entities"),
        counted(len(graph.relations), "relation"),
        counted(len(graph.train), "training triple"),
        manifest.status,
    ]
    parts = [f"<h1>{name}</h1><p>{_text(' · '.join(facts))}"]
    if ranking:
        overall = {"this model": ranking}
        if findings.vectors_alone:
            overall = {"this model, re-ranked": ranking, "its vectors alone": findings.vectors_alone}
        overall |= {title: ranking[key] for key, title in BASELINE_TITLES.items() if key in ranking}
        parts += [f"<h2>Ranking the {ranking['protocol']['split']} triples</h2>", _metrics_table("", overall)]
        parts.append(f"<p>{_text(ranking['description'])}.")
    parts += [_search(findings.search, config.eval.metric)] if findings.search else []
    parts += [_reliability(findings.classification)] if findings.classification else []
    parts += [_curves(folder, config.eval.metric)] if manifest.total_steps else []
    mapped = counted(min(len(graph.entities), charts.MAPPED_ENTITIES), "entity", "entities")
    parts += ["<h2>Map of entities</h2>", charts.entity_map(graph, vectors)]
    parts.append(f"<p>The {mapped} with the most triples, by the first two principal components of their directions.")
    parts += _evidence(findings)
    if ranking:
        by_size = dict(sorted(ranking["by_relation"].items(), key=lambda item: -item[1]["queries"]))
        parts += ["<h2>By relation</h2>", _metrics_table("Relation", by_size)]
    if manifest.command:
        parts.append(f"<h2>Command</h2><pre>{_text(_command(manifest.command))}</pre>")
    parts.append(f'<h2>Settings</h2><pre class="settings">{html.escape(config_text(config))}</pre>')
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>kgtrain: {name}</title><style>{_STYLE}</style>\n" + "\n".join(parts) + "\n</html>\n"
    )
