"""`kgtrain similar`: the nearest neighbours of entities or relations."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch

from kgtrain.data.features import check_encoder
from kgtrain.data.text_encoder import TextEncoder, loaded_encoder
from kgtrain.devices.choosing import CPU
from kgtrain.errors import InputError, check_top
from kgtrain.inference.loaded_run import LoadedRun, computing_on
from kgtrain.kg.graph import names_array
from kgtrain.kg.labels import Labels
from kgtrain.ranking.similarity import SimilarityScorer
from kgtrain.ranking.top import ANCHOR, Hits, Nonsense, Search
from kgtrain.runs.arrays import as_tensor
from kgtrain.training.recipe import fp32_kernels


def nearest_neighbours(
    scorer: SimilarityScorer,
    ids: np.ndarray,
    candidates: np.ndarray | None,
    is_trained: np.ndarray,
    top: int,
    kind: str,
    labels: Labels,
) -> Iterator[pa.Table]:
    """`kind` is "entity" or "relation". Nothing is its own neighbour, and no untrained row is anyone's."""
    check_top(top)
    if not len(ids) or (candidates is not None and not len(candidates)):
        raise InputError("no name is left to compare. Check the list.")
    names = labels.graph.entities if kind == "entity" else labels.graph.relations
    nonsense = Nonsense(np.flatnonzero(~is_trained), loopless=np.ones(1, bool))
    search = Search(ids, np.zeros(1, int), candidates, False, {ANCHOR}, top, nonsense=nonsense)
    for hits in search.run(scorer):
        pairs = {"name": ids[hits.queries], "neighbour": hits.candidates}
        table = pa.table(
            {key: names.take(each) for key, each in pairs.items()} | {"score": hits.scores, "rank": hits.ranks}
        )
        for column, each in pairs.items():
            table = labels.of_column(table, column, kind, each)
        yield table


def nearest_in_meaning(
    run: LoadedRun, texts: list[str], model: str, candidates: np.ndarray | None, top: int, metric: str, labels: Labels
) -> pa.Table:
    """The entities whose descriptions are nearest to each text. `candidates` are None for all."""
    check_top(top)
    graph = run.graph
    if graph.texts is None:
        raise InputError("this run has no descriptions. Train it with data.text.")
    check_texts(texts)
    encoded = graph.features[-1]
    entities = np.flatnonzero(encoded.has) if candidates is None else np.sort(candidates[encoded.has[candidates]])
    if not len(entities):
        raise InputError("no entity with a description is left to compare. Check the list.")
    (stored, *others), vectors = encoded.parts, encoder_of(run, model).vectors(texts)
    rows, owners = np.unique(encoded.rows[entities], return_index=True)
    scorer = SimilarityScorer(as_tensor(stored), metric, fp32_kernels(run.config, run.device))
    scorer = scorer.extended(torch.from_numpy(np.concatenate([*others, vectors])))
    search = Search(scorer.entities - len(texts) + np.arange(len(texts)), np.zeros(1, int), rows, False, {ANCHOR}, top)
    with computing_on(run.device):
        hits = Hits(*map(np.concatenate, zip(*search.run(scorer), strict=True)))
    found = entities[owners[np.searchsorted(rows, hits.candidates)]]
    columns = {"name": names_array(texts).take(hits.queries), "neighbour": graph.entities.take(found)}
    table = labels.of_column(
        pa.table(columns | {"score": hits.scores, "rank": hits.ranks}), "neighbour", "entity", found
    )
    return table.append_column("description", graph.texts.take(found))


def check_texts(texts: list[str]) -> None:
    if not all(isinstance(text, str) and text.strip() for text in texts):
        raise InputError("each text must be a string that is not blank.")


def encoder_of(run: LoadedRun, model: str) -> TextEncoder:
    """The one that encoded the run's texts."""
    encoder = loaded_encoder(model, run.device if torch.cuda.is_available() else CPU)
    check_encoder(run.graph.features, encoder)
    return encoder
