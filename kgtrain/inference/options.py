"""The options of an evaluation. They are the keywords of `evaluate` and `compare`, and the commands' flags.

The command line imports this for `--help`, so it must import nothing that is slow to load.
"""

# ruff: noqa: RUF009

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kgtrain.config.schema import Config
    from kgtrain.data.formats.triples import Triples
    from kgtrain.files import PathLike


def _flag(default: object, help: str | None = None, takes: str | Sequence[str] | None = None, **how: object) -> Any:
    """`takes` names the flag's value or lists its choices, and is None for a switch. `how` is passed on to click."""
    return field(default=default, metadata={"help": help, "takes": takes, **how})


@dataclass
class EvalOptions:
    split: str = _flag("test", None, ("test", "valid", "train"), show_default=True)
    triples: "Triples | None" = _flag(None, "Rank these instead of a split.", "FILE")
    relation: str | Sequence[str] | None = _flag(
        (), "Rank only this relation's triples. Repeatable.", "NAME", multiple=True
    )
    side: str | None = _flag(None, "Ask only for tails, or only for heads.", ("tail", "head", "both"))
    among: "PathLike | Iterable[str] | None" = _flag(
        None, "Rank against these entities only, given one on each line.", "FILE"
    )
    everything: bool = _flag(False, "Ignore the relations, side and candidates that the run validated by.")
    raw: bool = _flag(False, "Let other true answers compete, instead of filtering them out.")
    ties: str = _flag("mean", None, ("mean", "pessimistic", "optimistic"), show_default=True)
    by: Sequence[str] = _flag((), "Add metrics for each of these.", ("relation", "side"), multiple=True)
    at: Sequence[int] = _flag(
        (), "Add Recall@K and NDCG@K, of one list for each query. Repeatable.", "K", multiple=True
    )
    typed: bool | None = _flag(None, "Rank within the relation's types.  [default: as the run did]", off="--untyped")
    sample: int = _flag(0, "Rank a fixed sample of N triples.", "N")
    sample_candidates: int = _flag(0, "Rank against N entities.", "N")
    tail_candidates: "PathLike | None" = _flag(
        None, "Each triple's own candidate tails: .npy, .npz or lines of names.", "FILE"
    )
    head_candidates: "PathLike | None" = _flag(None, "The same for heads.", "FILE")
    negatives: "Triples | None" = _flag(None, "Also tell the triples from these false ones.", "FILE")
    fold_in: bool = _flag(False, "Also rank with entities that are folded in again from a few of their triples.")
    baseline: bool = _flag(True, "Also rank by counts alone.", off="--no-baseline", show_default=True)
    # The flags of these are shared with other commands.
    rerank: bool = True
    skip_unknown: bool = False
    reading: "Config | None" = None  # Its `data` settings say how to read `triples` and `negatives`.

    def __post_init__(self) -> None:
        self.by = [self.by] if isinstance(self.by, str) else self.by
        self.at = list(self.at) if isinstance(self.at, Iterable) and not isinstance(self.at, str) else [self.at]
        if isinstance(self.among, Iterable) and not isinstance(self.among, str):
            self.among = list(self.among)  # `compare` goes through it once for each run.

    @property
    def candidate_files(self) -> dict[str, Path]:
        """By side."""
        files = {"tail": self.tail_candidates, "head": self.head_candidates}
        return {side: Path(file) for side, file in files.items() if file}
