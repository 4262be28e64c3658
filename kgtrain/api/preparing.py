"""`kgtrain inspect` and `kgtrain split`, which need no model and so no torch."""

from pathlib import Path
from typing import Any

from kgtrain.config.schema import DataConfig
from kgtrain.console import counted, printable, table
from kgtrain.data.inspection import inspect_graph
from kgtrain.data.leaks import count_leaks
from kgtrain.data.loading import load_graph
from kgtrain.data.reading import read_graph
from kgtrain.data.writing import write_splits
from kgtrain.files import new_folder


def inspect(config: DataConfig) -> dict[str, Any]:
    return inspect_graph(read_graph(config), config)


def split(config: DataConfig, seed: int, out: Path) -> dict[str, Any]:
    """The same split as `train` makes with this seed."""
    with new_folder(out) as folder:
        graph = load_graph(config.model_copy(update={"split": True}), seed)
        write_splits(graph, folder)
    held_out = {"valid": graph.valid, "test": graph.test}
    leaks = {name: count_leaks(triples, graph.train) for name, triples in held_out.items() if len(triples)}
    return {"out": str(out), **{name: len(triples) for name, triples in graph.splits.items()}, "leaks": leaks}


def describe_split(result: dict[str, Any]) -> str:
    sizes = "{out}: {train:,} train, {valid:,} valid and {test:,} test triples".format_map(result)
    return "\n".join([sizes, *(f"{name}: {text}" for name, text in _describe_leaks(result).items())])


def _describe_leaks(result: dict[str, Any]) -> dict[str, str]:
    form = "{copies:,} copies, {reverses:,} reverses, {reversed_pairs:,} reversed under any relation"
    return {f"{split} in train": form.format_map(leaks) for split, leaks in result["leaks"].items()}


def _listing(counts: dict[str, Any]) -> str:
    return ", ".join(f"{printable(name)} {round(count, 2):,}" for name, count in counts.items())


def describe_inspection(result: dict[str, Any]) -> str:
    lines = []
    for file in result["files"]:
        how = [str(file[key]) for key in ("format", "compression", "encoding", "delimiter") if file.get(key)]
        how += [f"{file['layout']} layout"] if "layout" in file else []
        lines.append(f"{file['split']}: {file['path']}: {counted(file['triples'], 'row')} ({', '.join(how)})")
    lines += ["", table([["head", "relation", "tail"], *result["sample"]], left=3), ""]
    facts = {
        "triples": f"{result['triples']:,} ({_listing(result['splits'])})",
        "entities": f"{result['entities']:,}, of which {result['unseen_entities']:,} are unseen in training",
        "relations": f"{result['relations']:,}, of which {result['unseen_relations']:,} are unseen in training",
        "duplicates": f"{result['duplicates']:,}",
        "self-loops": f"{result['self_loops']:,}",
        **{
            key.replace("_", " "): _listing(result[key])
            for key in ("degrees", "top_entities", "top_relations", "weights", "types")
            if result[key]
        },
        **_describe_leaks(result),
    }
    return "\n".join([*lines, table(list(facts.items()), left=2), *(f"warning: {text}" for text in result["warnings"])])
