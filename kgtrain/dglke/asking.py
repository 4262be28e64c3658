"""`kgtrain dglke predict` and `kgtrain dglke emb_sim`."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from kgtrain.api.trained_model import TrainedModel
from kgtrain.config.schema import Config
from kgtrain.data.formats.lists import read_names
from kgtrain.data.lookup import NameLookup
from kgtrain.data.writing import write_tables
from kgtrain.devices.choosing import device_named
from kgtrain.dglke import saved
from kgtrain.dglke.flags import Flags
from kgtrain.errors import InputError, check_choice
from kgtrain.exporting.dglke_layout import Shape, read_config
from kgtrain.files import atomic
from kgtrain.inference.loaded_run import LoadedRun, computing_on
from kgtrain.kg.graph import KnowledgeGraph, no_triples
from kgtrain.kg.known import Queries
from kgtrain.ranking.similarity import SimilarityScorer
from kgtrain.ranking.top import ANCHOR, Search
from kgtrain.training.recipe import fp32_kernels

_GROUPS = {"all": (), "batch_head": ("head",), "batch_rel": ("relation",), "batch_tail": ("tail",)}
_REMEDY = "Lists hold ids, or with --raw_data the names in the maps."


def _device(flags: Flags) -> torch.device:
    return device_named(flags.gpu if flags.gpu >= 0 else "cpu")


def _lists(flags: Flags, formats: Sequence[str], slots: int) -> list[list[str] | None]:
    """The names or ids of each slot, or None for all of them."""
    check_choice("--format", flags.format, formats)
    letters = [*flags.format.split("_"), "*"][:slots]
    if len(flags.data_files) != slots - letters.count("*"):
        raise InputError(f"--format {flags.format} takes one of --data_files for each slot that is not *.")
    if flags.topK < 1:
        raise InputError("--topK must be at least 1.")
    files = map(Path, flags.data_files)
    return [None if letter == "*" else read_names(next(files)) for letter in letters]


def _names(flags: Flags, map_flag: str, table: Tensor) -> pa.LargeStringArray:
    if not flags.raw_data:
        return saved.numbered(len(table))
    if not getattr(flags, map_flag):
        raise InputError(f"--raw_data needs --{map_flag}.")
    return saved.read_row_names(Path(getattr(flags, map_flag)), table)


def _ids(graph: KnowledgeGraph, kinds: Sequence[str], lists: Sequence[list[str] | None]) -> list[np.ndarray]:
    lookup, sizes = NameLookup(graph), {"entity": len(graph.entities), "relation": len(graph.relations)}
    ids = [
        np.arange(sizes[kind]) if names is None else lookup.ids(kind, names)
        for kind, names in zip(kinds, lists, strict=True)
    ]
    lookup.check(_REMEDY)
    return ids


def _zipped(flags: Flags, ids: Sequence[np.ndarray]) -> np.ndarray:
    if len(set(lengths := list(map(len, ids)))) > 1:
        raise InputError(f"--exec_mode {flags.exec_mode} needs lists of one length, and these have {lengths}.")
    return np.stack(ids, axis=1)


def _best_rows(table: pa.Table, top: int) -> pa.Table:
    return table.take(np.argsort(-table["score"].to_numpy(), kind="stable")[:top])


def _write(flags: Flags, tables: Iterable[pa.Table]) -> None:
    out = Path(flags.output)
    is_stream = out.exists() and not out.is_file()  # Such as /dev/stdout, which must not be replaced.
    with nullcontext(out) if is_stream else atomic(out.resolve()) as partial, partial.open("wb") as stream:
        write_tables(stream, tables)
    print(f"Inference Done\nThe result is saved in {flags.output}")


def predict(flags: Flags) -> None:
    lists = _lists(flags, ("h_r_t", "h_r_*", "h_*_t", "*_r_t", "h_*_*", "*_r_*", "*_*_t"), 3)
    config, tables = saved.read_tables(Path(flags.model_path), Shape.of(read_config(Path(flags.model_path))))
    names = _names(flags, "entity_mfile", tables["entity"]), _names(flags, "rel_mfile", tables["relation"])
    graph = KnowledgeGraph(*names, no_triples())
    ids = _ids(graph, ("entity", "relation", "entity"), lists)
    if flags.score_func == "none":
        config = config.updated({"model.gamma": 0})  # RotatE's phases keep the scale that they were trained with.
    model = TrainedModel(LoadedRun(config, graph, tables, _device(flags)))
    if flags.exec_mode == "triplet_wise":
        triples = zip(*(column.to_pylist() for column in graph.names_of(_zipped(flags, ids))), strict=True)
        results: Iterable[pa.Table] = [_best_rows(model.score(triples), flags.topK)]
    else:
        results = model.predict_batches(*lists, top=flags.topK, known="keep", per=_GROUPS[flags.exec_mode])

    def in_their_words(table: pa.Table) -> pa.Table:
        scores = table["score"].to_numpy()
        scores = -np.logaddexp(0, -scores) if flags.score_func == "logsigmoid" else scores
        return pa.table([*table.columns[:3], scores], names=["head", "rel", "tail", "score"])

    _write(flags, map(in_their_words, results))


def emb_sim(flags: Flags) -> None:
    lists = _lists(flags, ("l_r", "l_*", "*_r", "*"), 2)
    if not flags.emb_file:
        raise InputError("--emb_file is required: the .npy table whose rows are compared.")
    vectors = saved.read_table(Path(flags.emb_file))
    names = _names(flags, "mfile", vectors)
    left, right = _ids(KnowledgeGraph(names, saved.numbered(1), no_triples()), ("entity", "entity"), lists)

    def pairs(lefts: np.ndarray, rights: np.ndarray, scores: np.ndarray) -> pa.Table:
        return pa.table([names.take(lefts), names.take(rights), scores], names=["left", "right", "score"])

    with computing_on(device := _device(flags)):
        scorer = SimilarityScorer(vectors, flags.sim_func, fp32_kernels(Config(), device))
        if flags.exec_mode == "pairwise":
            triples = np.insert(_zipped(flags, [left, right]), 1, 0, axis=1)
            scores = scorer.score_pairs(*Queries.one_side(triples, "tail"))
            _write(flags, [_best_rows(pairs(left, right, scores), flags.topK)])
        else:
            per = {ANCHOR} if flags.exec_mode == "batch_left" else set()
            search = Search(left, np.zeros(1, int), np.unique(right), False, per, flags.topK)
            _write(flags, (pairs(left[hits.queries], hits.candidates, hits.scores) for hits in search.run(scorer)))
