"""Joining trained runs of one graph into a run of its own."""

import sys
from collections.abc import Sequence
from functools import partial, reduce
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kgtrain.config.schema import Config
from kgtrain.config.tags import Tag
from kgtrain.console import log
from kgtrain.errors import InputError
from kgtrain.inference.loaded_run import LoadedRun, computing_on
from kgtrain.kg.alignment import Alignment
from kgtrain.kg.graph import HEAD, TAIL, KnowledgeGraph
from kgtrain.kg.known import Queries
from kgtrain.kg.learned import inheriting
from kgtrain.kg.trained_rows import TrainedRows
from kgtrain.models.ensemble import ENSEMBLE, table_name
from kgtrain.models.tables import ENTITY, Index, TableSpec
from kgtrain.runs.arrays import Descriptions, write_array, write_arrays
from kgtrain.runs.claim import Claim
from kgtrain.runs.manifest import MemberEntry
from kgtrain.runs.snapshots import best_models
from kgtrain.runs.starting import drop_replaced_run, start_run
from kgtrain.tables.store import row_blocks

# The size of the sample that a member's spread of scores is measured on.
_TRIPLES, _CANDIDATES = 200, 2000


def check_members(members: Sequence[tuple[str, LoadedRun]], out: Path) -> None:
    """Each comes with the name that the user gave for it."""
    (first_name, first), runs = members[0], [run for _, run in members]
    for name, run in members:
        _check_member(name, run, first_name, first.graph, out)
    for (earlier, one), (later, other) in combinations(members, 2):
        if (one.manifest.id, one.fingerprint) == (other.manifest.id, other.fingerprint):
            raise InputError(f"{earlier} and {later} are the same run, which an ensemble takes only once. Give others.")
    if any(run.stored_reranker.arrays or run.stored_calibration.arrays for run in runs):
        log.info("Only the vectors are joined. Run `kgtrain rerank` or `kgtrain calibrate` on the ensemble.")


def write_ensemble(members: Sequence[tuple[str, LoadedRun]], claim: Claim) -> dict[str, Any]:
    """Gives its results, which have no metrics yet."""
    runs = [run for _, run in members]
    entries = [
        MemberEntry(run=name, weight=weight, model=run.config.model.model_dump(mode="json")).model_dump()
        for (name, run), weight in zip(members, _weights(runs), strict=True)
    ]
    first, folder = runs[0], claim.take()
    model = {"model.name": ENSEMBLE, "model.dim": sum(run.model.dim for run in runs)}
    config = Config().updated(first.config.settings_tagged(Tag.KEPT_BY_ENSEMBLE) | model)
    graph = inheriting(first.graph, [run.graph for run in runs[1:]])
    # A sum of scores means nothing where any member's row is random.
    trained = reduce(
        TrainedRows.intersection, (run.trained.taken_over(Alignment.between(graph, run.graph)) for run in runs)
    )
    start_run(
        folder, config, graph, command=sys.argv, given={}, total_steps=0, members=entries, untrained=trained.untrained
    )
    best_models(folder).save(partial(_write_tables, runs), {"step": 0})
    drop_replaced_run(folder)
    results = {"run": str(folder.path), "status": "finished", "members": entries, "valid": None, "test": None}
    folder.save_results(results)
    return results


def _check_member(name: str, member: LoadedRun, first_name: str, first: KnowledgeGraph, out: Path) -> None:
    graph = member.graph
    if out.resolve().is_relative_to(Path(name).resolve()):
        raise InputError(f"--out {out} would change {name}. Choose another folder.")
    if member.manifest.members:
        raise InputError(f"{name} is an ensemble itself. Give the runs that it was made of.")
    if leaked := sum(member.manifest.leaked.values()):
        raise InputError(
            f"{name} started from a run that had learned {leaked:,} of its held-out triples, so the ensemble's metrics "
            "would be too high. Repeat that warm start, which then leaves them out."
        )
    alignment = Alignment.between(first, graph)
    if first.features:  # An entity that has only features has no trained row in any member.
        in_triples = np.concatenate([first.valid, first.test])[:, [HEAD, TAIL]]
        needs_row = (first.degrees > 0) | np.isin(np.arange(len(first.entities)), in_triples)
        alignment = alignment._replace(entities=alignment.entities[needs_row])
    for kind, ids in alignment._asdict().items():
        if lacking := int((ids < 0).sum()):
            raise InputError(f"{name} lacks {lacking:,} of the {kind} of {first_name}. Join runs of one graph.")
    if graph.features and not first.features:
        log.warning("the ensemble has the first run's graph, and so none of the features of %s. Name that first.", name)
    elif len(graph.entities) > len(first.entities) or len(graph.relations) > len(first.relations):
        log.warning("%s has names that %s lacks. The ensemble has the first run's graph.", name, first_name)


def _weights(members: list[LoadedRun]) -> list[float]:
    """They add up to 1, and give each member an equal say. Members of one model and loss get the same."""
    kinds = [(member.config.model.name, member.config.loss.name) for member in members]
    spreads = np.array([_spread(member) for member in members]) if len(set(kinds)) > 1 else np.ones(len(members))
    weights = np.array([1 / spreads[[other == kind for other in kinds]].mean() for kind in kinds])
    return (weights / weights.sum()).tolist()


def _spread(member: LoadedRun) -> float:
    """How far the best scores of a typical query lie above the others. No held-out triple is used."""
    graph, generator, scorer = member.graph, np.random.default_rng(0), member.vectors.scorer
    if len(graph.train):
        queries = Queries.both_sides(graph.train[generator.integers(len(graph.train), size=_TRIPLES)])[0]
    else:
        sizes = [len(graph.entities), len(graph.relations), len(graph.entities)]
        queries = Queries.both_sides(generator.integers(sizes, size=(_TRIPLES, 3)))[0]
    candidates = np.sort(generator.permutation(len(graph.entities))[:_CANDIDATES])
    with computing_on(member.device):
        gaps = [block.scores.amax(1) - block.scores.mean(1) for block in scorer.blocks(queries, candidates)]
        return max(1e-12, float(np.concatenate([gap.cpu().numpy() for gap in gaps]).mean()))


def _write_tables(members: list[LoadedRun], folder: Path) -> Descriptions:
    """With all rows in the first member's order."""
    graph = members[0].graph
    alignments = [Alignment.between(graph, member.graph) for member in members]
    shape = len(graph.entities), sum(member.model.dim for member in members)
    tables = [(member.tables[ENTITY].numpy(), ids.entities) for member, ids in zip(members, alignments, strict=True)]
    joined = (np.hstack([table[ids[part]] for table, ids in tables]) for part in row_blocks(*shape))
    written = {ENTITY: {"shape": list(shape), "crc32": write_array(folder / f"{ENTITY}.npy", shape, joined)}}
    for number, (member, alignment) in enumerate(zip(members, alignments, strict=True)):
        for table in member.model.scoring_tables.values():
            if table.name != ENTITY:
                rows = torch.tensor(member.tables[table.name].numpy()[_rows_of(table, alignment)])
                written |= write_arrays({table_name(number, table.name): rows}, folder)
    return written


def _rows_of(table: TableSpec, alignment: Alignment) -> np.ndarray | slice:
    if table.indexed_by is Index.DIRECTED_RELATION:
        return alignment.directed_relations
    return alignment.relations if table.is_of_relations else slice(None)
