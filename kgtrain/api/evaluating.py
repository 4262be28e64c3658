"""`kgtrain eval`: ranking prepared triples with a loaded model."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from kgtrain.api.model_parts import ModelParts, computing_on
from kgtrain.console import counted, log
from kgtrain.data.duplicates import occur_in
from kgtrain.data.labels import Labels
from kgtrain.data.readers.columns import ROLES
from kgtrain.data.writing import write_tables
from kgtrain.files import PathLike, new_output
from kgtrain.ranking.evaluation import Evaluation, warn_if_no_better
from kgtrain.ranking.reranking import Reranking


def ranked(
    parts: ModelParts,
    evaluation: Evaluation,
    reranking: Reranking | None,
    by: Sequence[str],
    baselines: bool,
    ranks: PathLike | None,
) -> dict[str, Any]:
    if reranking:
        _warn_of_seen_triples(evaluation)
    with computing_on(parts.device), new_output(Path(ranks)) if ranks else nullcontext() as ranks_file:
        started = time.perf_counter()
        counts = (
            evaluation.count_reranked(parts.scorer, reranking) if reranking else evaluation.count_ahead(parts.scorer)
        )
        how = {"reranked": reranking is not None, "seconds": time.perf_counter() - started}
        result = evaluation.report(counts, by, baselines=baselines) | how
        if ranks_file:
            _write_ranks(ranks_file, evaluation, evaluation.ranks_from(counts))
    warn_if_no_better(result)
    return result


def _warn_of_seen_triples(evaluation: Evaluation) -> None:
    graph, triples = evaluation.graph, evaluation.triples
    if evaluation.split == "valid":
        log.info("Each validation triple is ranked by a part of the re-ranker that was not fitted on it.")
    elif evaluation.split == "given" and (count := int(occur_in(triples, graph.valid).sum())):
        log.warning(
            "the re-ranker was fitted on %s among these. --split valid ranks them out of fold.",
            counted(count, "triple"),
        )
    if evaluation.split in ("train", "given") and (count := int(occur_in(triples, graph.train).sum())):
        log.warning("the re-ranker puts training triples first, and these have %s. Try --no-rerank.", f"{count:,}")


def _write_ranks(path: Path, evaluation: Evaluation, ranks: np.ndarray) -> None:
    graph, triples = evaluation.graph, evaluation.queries.triples(evaluation.answers)
    sides = np.where(evaluation.queries.head_side, "head", "tail")
    table = pa.table([*graph.names_of(triples), sides, ranks], [*ROLES, "side", "rank"])
    with path.open("wb") as stream:
        write_tables(stream, [Labels(graph).of_triples(table, triples)])
