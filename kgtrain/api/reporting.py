"""`kgtrain report`: gathering what the page shows."""

import importlib.util
from pathlib import Path

from kgtrain.api.descriptions import describe_protocol
from kgtrain.api.trained_model import model_in
from kgtrain.errors import InputError
from kgtrain.files import atomic, new_output
from kgtrain.runs.folder import REPORT, RunFolder


def write_report(run: str, out: str | None, device: str) -> Path:
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("the report is drawn with matplotlib, which is not installed. Run: pip install matplotlib")
    from kgtrain.runs.report import page

    folder = RunFolder.open(run)
    graph, target = folder.graph(), Path(out) if out else folder.path / REPORT
    model = model_in(folder, graph, device)
    with (new_output if out else atomic)(target) as partial:
        split = next((split for split in ("test", "valid") if len(graph.splits[split])), None)
        ranking = model.evaluate(split, by=["relation"], sample=model.config.eval.final_sample) if split else None
        ranking = ranking and ranking | {"description": describe_protocol(ranking)}
        partial.write_text(page(folder, graph, model.entity_vectors(), ranking), "utf-8", "backslashreplace")
    return target
