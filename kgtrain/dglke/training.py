"""`kgtrain dglke train` and `kgtrain dglke eval`. Results are printed in DGL-KE's words, which scripts look for."""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from kgtrain.api.trained_model import TrainedModel
from kgtrain.api.training import train as train_run
from kgtrain.config.schema import Config
from kgtrain.console import log
from kgtrain.data.dglke_names import WRITTEN_MAPS
from kgtrain.data.reading import read_graph
from kgtrain.devices.choosing import device_named
from kgtrain.dglke import saved, translation
from kgtrain.dglke.flags import Flags
from kgtrain.errors import InputError
from kgtrain.exporting import dglke_layout
from kgtrain.exporting.dglke_layout import Shape
from kgtrain.inference.loaded_run import LoadedRun
from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.ranking.evaluation import METRICS
from kgtrain.report.text import describe_learned
from kgtrain.runs.claim import numbered_folder
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.snapshots import saved_model
from kgtrain.training.recipe import build_model


def _check_ranking_flags(flags: Flags) -> None:
    if not 0 < flags.eval_percent <= 1:
        raise InputError(f"--eval_percent cannot be {flags.eval_percent}. It is a share, above 0 and at most 1.")


def _print_metrics(result: dict[str, Any], line: str) -> None:
    for name in METRICS:
        print(line.format(name.upper(), result[name]))


def _rank_test(config: Config, graph: KnowledgeGraph, tables: Mapping[str, Tensor], flags: Flags) -> dict[str, Any]:
    if len(graph.valid) and occur_in(graph.test, graph.valid).all():  # DGL-KE's scripts may name one file for both.
        graph = replace(graph, valid=graph.valid[~occur_in(graph.valid, graph.test)])
    run = LoadedRun(config, graph, tables, device_named(flags.gpu[0] if flags.gpu[0] >= 0 else "cpu"))
    sample = max(1, int(flags.eval_percent * len(graph.test)))
    candidates = max(0, flags.neg_sample_size_eval)
    result = TrainedModel(run).evaluate(
        raw=flags.no_eval_filter, sample=sample, sample_candidates=candidates, baseline=False
    )
    for note in describe_learned(result):
        log.warning("%s.", note)
    return result


def train(flags: Flags) -> None:
    """The run's folder is an ordinary one, with DGL-KE's files added."""
    config = translation.training_config(flags)
    _check_ranking_flags(flags)
    if (flags.test or flags.valid) and not (config.data.path or config.data.test):
        raise InputError("--valid and --test need three files of triples in --data_files: train, valid and test.")
    if Path(flags.dataset).name != flags.dataset:
        raise InputError(f"--dataset {flags.dataset!r} becomes part of file names, so it cannot be a path.")
    translation.note_ignored_flags(flags, "train")
    try:
        out = numbered_folder(Path(flags.save_path), f"{flags.model_name}_{flags.dataset}_", first=0)
    except OSError as error:
        raise InputError(f"cannot create {error.filename}: {error.strerror}. Choose another --save_path.") from None
    with ExitStack() as stack:
        run = RunFolder(Path(stack.enter_context(tempfile.TemporaryDirectory(dir=out))) if flags.no_save_emb else out)
        try:
            result = train_run(config, run.path)
        except InputError:
            stack.close()
            if not any(out.iterdir()):
                out.rmdir()
            raise
        for event in (event for event in run.events() if event["event"] == "validation"):
            _print_metrics(event, "[0]Valid average {}: {}")
        print(f"training takes {result['train_seconds']} seconds")
        graph, model = run.graph(), build_model(run.config())
        tables = saved_model(run, model, graph).load(model.scoring_tables)
        if not flags.no_save_emb:
            described = {key: value for key, value in vars(flags).items() if key != "given"} | {"save_path": str(out)}
            dglke_layout.write_model(out, described, graph, {name: table.numpy() for name, table in tables.items()})
        if flags.format.startswith("raw_udd"):
            _write_maps_beside_data(flags, graph)
        if flags.test:
            line = "Test average {} : {}" if config.parallel.workers > 1 else "[0]Test average {}: {}"
            _print_metrics(_rank_test(run.config(), graph, tables, flags), line)


def _write_maps_beside_data(flags: Flags, graph: KnowledgeGraph) -> None:
    folder = Path(flags.data_path)
    try:
        inputs = {(folder / name).resolve() for name in flags.data_files}
        if any((folder / name).resolve() in inputs for name in WRITTEN_MAPS):
            raise FileExistsError(0, "an input file has the name of a map")
        dglke_layout.write_maps(folder, graph, flags.delimiter)
    except OSError as error:
        log.warning("the maps cannot be written in %s (%s). The run's folder has them.", folder, error.strerror)


def evaluate(flags: Flags) -> None:
    _check_ranking_flags(flags)
    translation.note_ignored_flags(flags, "eval")
    folder = Path(flags.model_path)
    shape = Shape.of(dglke_layout.read_config(folder) if (folder / "config.json").exists() else vars(flags))
    for name in sorted(flags.given & set(Shape._fields) - {"dataset"}):
        if (both := {getattr(shape, name), getattr(flags, name)}) != {"TransE", "TransE_l2"} and len(both) > 1:
            raise InputError(
                f"--{name} is {getattr(flags, name)}, but {folder / 'config.json'} says that the model was trained "
                f"with {getattr(shape, name)}. Drop the flag, or correct it."
            )
    if "dataset" not in flags.given:
        flags.dataset = shape.dataset
    config, tables = saved.read_tables(folder, shape)
    data = read_graph(Config().updated(translation.data_settings(flags)).data).graph
    beside = Path(flags.data_path, flags.dataset) if flags.format == "built_in" else Path(flags.data_path)
    maps = None if flags.format.startswith("udd") else saved.find_maps(flags.format, folder, beside)
    graph = saved.graph_of(tables, maps, data)
    result = _rank_test(config, graph, tables, flags)
    _print_metrics(result, "Test average {}: {}" if flags.num_proc > 1 else "[0]Test average {}: {}")
