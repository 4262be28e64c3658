"""`kgtrain report`: gathering what the page shows."""

import importlib.util
from pathlib import Path

from kgtrain.api.descriptions import describe_protocol
from kgtrain.api.trained_model import TrainedModel, model_in
from kgtrain.data.graph import KnowledgeGraph
from kgtrain.errors import InputError
from kgtrain.files import atomic, new_output
from kgtrain.ranking.evaluation import Protocol
from kgtrain.runs.folder import REPORT, RunFolder


def write_report(run: str, out: str | None, device: str) -> Path:
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("the report is drawn with matplotlib, which is not installed. Run: pip install matplotlib")
    from kgtrain.runs.report import page

    def read(folder: RunFolder) -> tuple[RunFolder, KnowledgeGraph, TrainedModel]:
        return folder, (graph := folder.graph()), model_in(folder, graph, device)

    folder, graph, model = RunFolder.read(run, read)
    target = Path(out) if out else Path(run, REPORT)
    with (new_output if out else atomic)(target) as partial:
        protocol = Protocol.of_run(model.config.eval, graph)
        split = next((split for split in ("test", "valid") if protocol.asks(graph.splits[split]).any()), None)
        ranking = model.evaluate(split, by=["relation"], sample=model.config.eval.final_sample) if split else None
        ranking = ranking and ranking | {"description": describe_protocol(ranking)}
        partial.write_text(
            page(folder, model.config, graph, model.entity_vectors(), ranking), "utf-8", "backslashreplace"
        )
    return target
