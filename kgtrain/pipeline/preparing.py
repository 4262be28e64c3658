"""`kgtrain inspect` and `kgtrain split`, which need no model and so no torch."""

import shlex
from pathlib import Path
from typing import Any

from kgtrain.config.schema import DataConfig
from kgtrain.console import counted, log, printable, table
from kgtrain.data.inspection import inspect_graph
from kgtrain.data.loading import hold_out
from kgtrain.data.reading import read_graph
from kgtrain.data.split_mark import write_mark
from kgtrain.data.writing import write_nodes, write_splits
from kgtrain.files import new_folder
from kgtrain.kg.graph import ROLES, KnowledgeGraph
from kgtrain.kg.leaks import held_out_leaks
from kgtrain.kg.splitting import pooled
from kgtrain.kg.timeline import waiting

NODES = "nodes.parquet"
_TWINS_SHOWN = 5


def inspect(config: DataConfig) -> dict[str, Any]:
    reading = read_graph(config)
    reading.check_has_times(config)
    return inspect_graph(reading, config)


def split(config: DataConfig, out: Path) -> dict[str, Any]:
    """The same split as `train` makes with these settings. With `data.folds`, each fold gets a folder."""
    with new_folder(out) as folder:
        reading = read_graph(config.model_copy(update={"split": True}))
        reading.check_has_times(config)
        whole = pooled(reading.graph, config)
        # Where the input itself says what its entities are, three columns would lose that.
        is_described = whole.labels is not None or whole.types is not None
        if is_described and not (config.nodes or config.types or config.type_separator):
            write_nodes(whole, folder / NODES)
            log.info("To keep the entities' labels and types, train with data.nodes=%s", shlex.quote(str(out / NODES)))
        if not config.folds:
            return {"out": str(out), **_write_split(whole, config, folder)}
        folds = []
        for fold in range(1, config.folds + 1):
            name, fold_config = f"fold-{fold}", config.model_copy(update={"fold": fold})
            (folder / name).mkdir()
            folds.append({"out": str(out / name), **_write_split(whole, fold_config, folder / name)})
        return {"out": str(out), "folds": folds}


def _write_split(whole: KnowledgeGraph, config: DataConfig, folder: Path) -> dict[str, Any]:
    graph = hold_out(whole, config, seed=0)
    is_named = config.time and config.time.isidentifier() and config.time.lower() not in (*ROLES, "weight")
    write_splits(graph, folder, time_column := config.time if config.time and is_named else "time")
    if graph.times is not None:
        log.info("To use the times in these files, train with data.time=%s", time_column)
    write_mark(graph, folder)
    if len(waiting(graph)):
        log.info("Those later triples of other relations are in none of the files.")
    return {**{name: len(triples) for name, triples in graph.splits.items()}, "leaks": held_out_leaks(graph)}


def describe_split(result: dict[str, Any]) -> str:
    if "folds" in result:
        return "\n".join(map(describe_split, result["folds"]))
    sizes = "{out}: {train:,} train, {valid:,} valid and {test:,} test triples".format_map(result)
    return "\n".join([sizes, *(f"{name}: {text}" for name, text in _describe_leaks(result).items())])


def _describe_leaks(result: dict[str, Any]) -> dict[str, str]:
    form = "{copies:,} copies, {reverses:,} reverses, {reversed_pairs:,} reversed under any relation"
    return {f"{split} in train": form.format_map(leaks) for split, leaks in result["leaks"].items()}


def _describe_twins(result: dict[str, Any]) -> dict[str, str]:
    if not (twins := result["twins"]):
        return {}
    pairs = [
        " and ".join(map(printable, dict.fromkeys(pair["relations"]))) + " (reversed)" * pair["opposite"]
        for pair in twins[:_TWINS_SHOWN]
    ]
    more = [f"{len(twins) - len(pairs):,} more"] * (len(twins) > len(pairs))
    given_away = {"with a twin in train": _listing(result["given_away"])} if result["given_away"] else {}
    return {"twin relations": ", ".join(pairs + more), **given_away}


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
        **(
            {"times": "{first} to {last}; {without:,} triples have none".format_map(result["times"])}
            if result["times"]
            else {}
        ),
        **_describe_leaks(result),
        **_describe_twins(result),
    }
    return "\n".join([*lines, table(list(facts.items()), left=2), *(f"warning: {text}" for text in result["warnings"])])
