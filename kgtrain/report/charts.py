"""The charts of a report, as inline SVG. This module needs matplotlib."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kgtrain.console import printable
from kgtrain.kg.graph import HEAD, RELATION, TAIL, KnowledgeGraph
from kgtrain.ranking.evaluation import metric_title

COLOURS = ("#2563a8", "#e07b1a", "#2a9d6f", "#c43d5b", "#7a5bb5", "#a08a1c", "#1ba3c4")
GREY = "#b8bcc4"
MAPPED_ENTITIES = 2000
_LABELS = 24
_SAMPLED_TRIPLES = 10**6
_STYLE: Any = {
    "svg.fonttype": "none",  # Text stays text, in the browser's own fonts.
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
}


def _chart(width: float, height: float) -> Callable[[Callable[..., None]], Callable[..., str]]:
    """Turns a function that draws on axes into one that gives an SVG element."""

    def decorate(draw: Callable[..., None]) -> Callable[..., str]:
        @wraps(draw)
        def svg(*arguments: Any) -> str:
            with mpl.rc_context(_STYLE), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph")
                figure, stream = Figure((width, height), layout="constrained"), io.StringIO()
                draw(figure.subplots(), *arguments)
                figure.savefig(stream, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
            return "<svg" + stream.getvalue().partition("<svg")[2]

        return svg

    return decorate


def _short(name: str, length: int) -> str:
    return printable(name if len(name) <= length else "…" + name[1 - length :])


@_chart(5, 2.6)
def curve(axes: Axes, events: Sequence[dict[str, Any]], key: str, label: str) -> None:
    marker = "o" if len(events) < 30 else ""
    axes.plot([event["epoch"] for event in events], [event[key] for event in events], color=COLOURS[0], marker=marker)
    axes.set(xlabel="epoch", ylabel=label, xlim=(0, None))
    axes.grid(axis="y", color="#e6e6e6")


def _kinds(graph: KnowledgeGraph, entities: np.ndarray) -> list[str]:
    """Each of the ascending entities' type, or else the role that it has most often."""
    if graph.types is not None:
        return [graph.types.names[kind] for kind in graph.types.ids[entities]]
    triples, roles = graph.train[:: 1 + len(graph.train) // _SAMPLED_TRIPLES], 2 * len(graph.relations)
    ends, kinds = triples[:, [HEAD, TAIL]].ravel().astype(np.int64), (2 * triples[:, [RELATION]] + [0, 1]).ravel()
    pairs, counts = np.unique((ends * roles + kinds)[np.isin(ends, entities)], return_counts=True)
    commonest = dict(divmod(int(pair), roles) for pair in pairs[np.argsort(counts, kind="stable")])
    names = {role: _short(graph.relations[role // 2].as_py(), 28) for role in set(commonest.values())}
    described = {entity: f"{('head', 'tail')[role % 2]} of “{names[role]}”" for entity, role in commonest.items()}
    return [described.get(entity, "entity") for entity in entities.tolist()]


@_chart(10, 5.2)
def entity_map(axes: Axes, graph: KnowledgeGraph, vectors: np.ndarray) -> None:
    """The first two principal components of the directions of the entities with the most triples."""
    entities = np.sort(np.argsort(-graph.degrees, kind="stable")[:MAPPED_ENTITIES])
    rows = vectors[entities] / np.linalg.norm(vectors[entities], axis=1, keepdims=True).clip(1e-30)
    left, sizes, _ = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
    points = np.pad(left * sizes, ((0, 0), (0, 2)))[:, :2]
    names, kinds, counts = np.unique(np.array(_kinds(graph, entities), object), return_inverse=True, return_counts=True)
    largest = np.argsort(-counts, kind="stable")[: len(COLOURS)]
    (x, y), is_other = points.T, ~np.isin(kinds, largest)
    axes.scatter(x[is_other], y[is_other], s=8, color=GREY, linewidths=0)
    dots = [
        axes.scatter(x[kinds == kind], y[kinds == kind], s=10, color=colour, linewidths=0, alpha=0.75)
        for kind, colour in zip(largest, COLOURS, strict=False)
    ]
    labels = [_short(names[kind], 40) for kind in largest]
    axes.legend(dots, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, markerscale=2)
    room = np.ptp(points, axis=0) * [0.16, 0.06]
    labelled: list[np.ndarray] = []
    for entry in np.argsort(-graph.degrees[entities], kind="stable"):
        if len(labelled) < _LABELS and not any((np.abs(points[entry] - other) <= room).all() for other in labelled):
            labelled.append(points[entry])
            name = _short(graph.labels_of(entities[[entry]])[0].as_py(), 22)
            axes.annotate(name, tuple(points[entry]), (0, 3), textcoords="offset points", fontsize=8, ha="center")
    shares = np.append(sizes**2 / max(float(np.square(sizes).sum()), 1e-30), [0, 0])
    axes.set(xticks=[], yticks=[], xlabel=f"{shares[0]:.1%} of the variance", ylabel=f"{shares[1]:.1%} of the variance")


@_chart(10, 1.7)
def paths(axes: Axes, explanation: dict[str, Any]) -> None:
    """A row for each path, from the head on the left to the tail on the right."""
    for row, path in enumerate(explanation["paths"]):
        here, labels, relations = explanation["head"], [explanation["head_label"]], []
        for (head, relation, tail), (head_label, _, tail_label) in zip(path["triples"], path["labels"], strict=True):
            relations.append((relation, "->" if head == here else "<-"))
            here, label = (tail, tail_label) if head == here else (head, head_label)
            labels.append(label)
        places, room = np.linspace(0, 1, len(labels)), 72 // len(labels)
        boxes = []
        for number, (place, label) in enumerate(zip(places, labels, strict=True)):
            colour = COLOURS[0] if number in (0, len(relations)) else GREY
            style = {"boxstyle": "round", "facecolor": "white", "edgecolor": colour}
            boxes.append(axes.text(place, -row, _short(label, room), ha="center", va="center", bbox=style, zorder=2))
        for number, (relation, style_name) in enumerate(relations):
            start, end = places[number : number + 2]
            ends = {"patchA": boxes[number].get_bbox_patch(), "patchB": boxes[number + 1].get_bbox_patch()}
            arrow = {"arrowstyle": style_name, "color": "#565d6b", **ends}
            axes.annotate("", (end, -row), (start, -row), arrowprops=arrow, zorder=3)
            axes.text(
                (start + end) / 2, 0.27 - row, _short(relation, room + 8), ha="center", fontsize=8, color="#565d6b"
            )
        axes.text(1.3, -row, f"confidence {path['confidence']:.2f}", ha="right", va="center", color="#565d6b")
    axes.set(xlim=(-0.13, 1.3), ylim=(-2.4, 0.6))
    axes.set_axis_off()


@_chart(5, 3)
def search(axes: Axes, trials: Sequence[dict[str, Any]], metric: str) -> None:
    """Each trial where it ended, and the best so far."""
    ends = [
        (trial["started"] + trial["seconds"], trial[metric], trial["state"])
        for trial in trials
        if trial["mrr"] is not None
    ]
    for label, colour, is_complete in (("stopped early", GREY, False), ("complete", COLOURS[0], True)):
        if points := sorted(end[:2] for end in ends if (end[2] == "complete") == is_complete):
            seconds, scores = np.array(points).T
            axes.scatter(seconds, scores, s=16, color=colour, label=label, zorder=2)
            if is_complete:
                axes.step(seconds, np.maximum.accumulate(scores), where="post", color=COLOURS[1], label="best so far")
    axes.set(xlabel="seconds", ylabel=f"validation {metric_title(metric)}", xlim=(0, None))
    axes.legend(frameon=False, loc="lower right")


@_chart(5, 3)
def importances(axes: Axes, by_setting: dict[str, float]) -> None:
    keys = sorted(by_setting, key=by_setting.__getitem__)
    axes.barh(keys, [by_setting[key] for key in keys], color=COLOURS[0])
    axes.set(xlabel="share of what sets the best trials apart")


@_chart(5, 3.4)
def reliability(axes: Axes, bins: Sequence[dict[str, Any]]) -> None:
    claimed, true, counts = (np.array([entry[key] for entry in bins]) for key in ("probability", "true", "triples"))
    axes.plot([0, 1], [0, 1], color=GREY, linestyle="--")
    axes.plot(claimed, true, color=COLOURS[0])
    axes.scatter(claimed, true, s=10 + 120 * counts / counts.max(), color=COLOURS[0], zorder=2)
    axes.set(xlabel="probability", ylabel="share that is true")
