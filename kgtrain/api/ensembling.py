"""`kgtrain ensemble`: joining trained runs of one graph into a run of its own."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.api.evaluating import with_final_ranking
from kgtrain.api.model_parts import ModelParts, computing_on
from kgtrain.config.schema import Config
from kgtrain.config.tags import Tag
from kgtrain.console import counted, log
from kgtrain.errors import InputError
from kgtrain.files import PathLike
from kgtrain.kg.alignment import Alignment
from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.kg.known import Queries
from kgtrain.models.ensemble import ENSEMBLE, table_name
from kgtrain.models.tables import ENTITY, Index, TableSpec
from kgtrain.runs.arrays import Descriptions, write_array
from kgtrain.runs.claim import Claim
from kgtrain.runs.snapshots import best_models
from kgtrain.runs.starting import drop_replaced_run, start_run
from kgtrain.tables.store import row_blocks

# The size of the sample that a member's spread of scores is measured on.
_TRIPLES, _CANDIDATES = 200, 2000


def ensemble(
    runs: Sequence[PathLike], out: PathLike, *, overwrite: bool = False, device: str | int = "auto"
) -> dict[str, Any]:
    """Join runs into the run folder `out`, and give what `kgtrain ensemble --json` prints."""
    if isinstance(runs, str | Path) or len(runs) < 2:
        raise InputError("give two or more runs to join.")
    with Claim(out, overwrite=overwrite) as claim:
        names, members = list(map(str, runs)), [ModelParts.open(run, device) for run in runs]
        for name, member in zip(names, members, strict=True):
            _check_member(name, member, names[0], members[0].graph, Path(out))
        check_warm_starts(members, ["valid", "test"])
        if any(member.stored.arrays or member.stored_calibration.arrays for member in members):
            log.info("Only the vectors are joined. Run `kgtrain rerank` or `kgtrain calibrate` on the ensemble.")
        described = [
            {"run": name, "weight": weight, "model": member.config.model.model_dump(mode="json")}
            for name, member, weight in zip(names, members, _weights(members), strict=True)
        ]
        first, folder = members[0], claim.take()
        model = {"model.name": ENSEMBLE, "model.dim": sum(own.model.dim for own in members)}
        config = Config().updated(first.config.settings_tagged(Tag.KEPT_BY_ENSEMBLE) | model)
        fields = {"members": described, "leaked": first.leaked}
        start_run(folder, config, first.graph, command=sys.argv, given={}, total_steps=0, **fields)
        best_models(folder).save(lambda target: _write_tables(members, target), {"step": 0})
        drop_replaced_run(folder)
        results = {"run": str(out), "status": "finished", "members": described, "valid": None, "test": None}
        folder.finish(results)
        return with_final_ranking(results, device)


def _check_member(name: str, member: ModelParts, first_name: str, first: KnowledgeGraph, out: Path) -> None:
    graph = member.graph
    if out.resolve().is_relative_to(Path(name).resolve()):
        raise InputError(f"--out {out} would change {name}. Choose another folder.")
    if member.ensemble:
        raise InputError(f"{name} is an ensemble itself. Give the runs that it was made of.")
    alignment = Alignment.between(first, graph)
    for kind, ids in alignment._asdict().items():
        if lacking := int((ids < 0).sum()):
            raise InputError(f"{name} lacks {lacking:,} of the {kind} of {first_name}. Join runs of one graph.")
    for split in ("valid", "test"):
        held_out = first.splits[split]
        is_leaked = occur_in(alignment.translate(held_out), graph.train) & ~occur_in(held_out, first.train)
        if is_leaked.any():
            raise InputError(
                f"{name} was trained on {is_leaked.sum():,} {split} triples of {first_name}, so the ensemble's metrics "
                "would be too high. Train all on one split, with the same files or the same data.seed."
            )
    if len(graph.entities) > len(first.entities) or len(graph.relations) > len(first.relations):
        log.warning("%s has names that %s lacks. The ensemble has the first run's graph.", name, first_name)


def check_warm_starts(models: Sequence[ModelParts], splits: Sequence[str]) -> None:
    """A run may have learned held-out triples from the model that it started from."""
    for split in splits:
        counts = [parts.leaked.get(split, 0) for parts in models]
        if (most := max(counts)) > min(counts):
            raise InputError(
                f"{models[counts.index(most)].name} started from a run that was trained on {most:,} of its {split} "
                "triples. With that leak, its metrics are too high. Start it from a run of the same split."
            )
        if most:
            log.warning(
                "all runs started from one that knew %s, which flatters them.", counted(most, f"{split} triple")
            )


def _weights(members: list[ModelParts]) -> list[float]:
    """They add up to 1, and give each member an equal say. Members of one model and loss get the same."""
    kinds = [(own.config.model.name, own.config.loss.name) for own in members]
    spreads = np.array([_spread(own) for own in members]) if len(set(kinds)) > 1 else np.ones(len(members))
    weights = np.array([1 / spreads[[other == kind for other in kinds]].mean() for kind in kinds])
    return (weights / weights.sum()).tolist()


def _spread(member: ModelParts) -> float:
    """How far the best scores of a typical query lie above the others. No held-out triple is used."""
    graph, generator, scorer = member.graph, np.random.default_rng(0), member.scorer
    if len(graph.train):
        queries = Queries.both_sides(graph.train[generator.integers(len(graph.train), size=_TRIPLES)])[0]
    else:
        sizes = [len(graph.entities), len(graph.relations), len(graph.entities)]
        queries = Queries.both_sides(generator.integers(sizes, size=(_TRIPLES, 3)))[0]
    candidates = np.sort(generator.permutation(len(graph.entities))[:_CANDIDATES])
    with computing_on(member.device):
        gaps = [block.scores.amax(1) - block.scores.mean(1) for block in scorer.blocks(queries, candidates)]
        return max(1e-12, float(np.concatenate([gap.cpu().numpy() for gap in gaps]).mean()))


def _write_tables(members: list[ModelParts], folder: Path) -> Descriptions:
    """With all rows in the first member's order."""
    graph = members[0].graph
    alignments = [Alignment.between(graph, own.graph) for own in members]
    shape = len(graph.entities), sum(own.model.dim for own in members)
    joined = (
        np.hstack(
            [own.tables[ENTITY].numpy()[ids.entities[part]] for own, ids in zip(members, alignments, strict=True)]
        )
        for part in row_blocks(*shape)
    )
    arrays: dict[str, tuple[tuple[int, int], Iterator[np.ndarray]]] = {ENTITY: (shape, joined)}
    for number, own in enumerate(members):
        for table in (table for table in own.model.scoring_tables.values() if table.name != ENTITY):
            values = own.tables[table.name].numpy()[_rows_of(table, alignments[number])]
            arrays[table_name(number, table.name)] = values.shape, iter([values])
    return {
        name: {"shape": list(size), "crc32": write_array(folder / f"{name}.npy", size, blocks)}
        for name, (size, blocks) in arrays.items()
    }


def _rows_of(table: TableSpec, alignment: Alignment) -> np.ndarray | slice:
    if table.indexed_by is Index.DIRECTED_RELATION:
        return alignment.directed_relations
    return alignment.relations if table.is_of_relations else slice(None)
