"""run.json: what a run is, and the checksums that tie its other files to it."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from kgtrain.config.schema import Config, tagged
from kgtrain.config.tags import Tag
from kgtrain.errors import InputError
from kgtrain.kg.graph import Ties
from kgtrain.runs import migration
from kgtrain.runs.integrity import reading, sealed
from kgtrain.version import __version__

FORMAT = 3


class MemberEntry(BaseModel, frozen=True):
    run: str
    weight: float
    model: dict[str, Any]  # its `model` settings


class AttachmentEntry(BaseModel, frozen=True):
    file: str
    model: int | None  # the fingerprint of the model that it was fitted to; None once that was trained further


class Manifest(BaseModel, frozen=True):
    status: Literal["starting", "running", "interrupted", "failed", "finished"]
    id: str | None = None  # ties the snapshots and the log to this run
    writer: str | None = None  # changes whenever a command takes the folder over
    command: list[str] = []
    given: dict[str, Any] = {}  # the settings that the user gave
    settings: dict[str, Any] = {}  # all of them, as in config.yaml
    earlier_settings: dict[str, Any] | None = None  # while a resumed run replaces its config.yaml
    total_steps: int = 0
    digests: dict[str, str] = {}  # of each part of the graph
    input_digest: str | None = None  # of the weights and times in an update's input
    results_crc32: int | None = None
    frozen_crc32: dict[str, int] | None = None
    agents: list[str] = []  # the torchrun agents that launched it
    launched: float | None = None  # when they first did
    fresh_epochs: float | None = None  # of the run from which its warm starts descend
    unknown_origin: str | None = None  # a source of its rows that does not say what they have learned
    leaked: dict[str, int] = {}  # by split, how many triples that source is known to have learned; up to format 2
    split_ties: Ties | None = None  # where kgtrain made the split
    untrained: dict[str, list[int]] | None = None  # the ids of such rows, if some rows came from other models
    feature_encoders: list[str | None] = []  # for each set of features, the fingerprint of the weights that encoded it
    members: list[MemberEntry] = []  # of an ensemble
    imported: dict[str, Any] | None = None  # DGL-KE's flags, for a model that it trained
    reranker: AttachmentEntry | None = None
    calibration: AttachmentEntry | None = None

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Manifest":
        try:
            return cls.model_validate(migration.current_manifest(stored))
        except ValidationError as error:
            problem = error.errors()[0]
            raise ValueError(f"its {problem['loc'][0]} cannot be {problem['input']!r}") from None

    @property
    def attachments(self) -> dict[str, AttachmentEntry]:
        entries = {"reranker": self.reranker, "calibration": self.calibration}
        return {name: entry for name, entry in entries.items() if entry}

    def check_settings(self, config: Config) -> None:
        """Raises ValueError if these, from config.yaml, are not the settings that the run was trained with."""
        now = config.flat()

        def changed(saved: dict[str, Any]) -> list[str]:
            # Paths are left out, because they are read relative to the folder.
            return [key for key in saved if key not in tagged(Tag.PATH) and now.get(key) != saved[key]]

        if (keys := changed(self.settings)) and (not self.earlier_settings or changed(self.earlier_settings)):
            raise ValueError(f"{keys[0]} was {self.settings[keys[0]]} and is now {now.get(keys[0])}")


def read_stored_manifest(path: Path) -> dict[str, Any]:
    """The file's fields in its own format, once they are known to be whole."""
    with reading(path):
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise InputError(
                f"{path.parent} has run format {stored['format']}, from kgtrain {stored.get('version')}. "
                f"This is kgtrain {__version__}, which reads formats up to {FORMAT}. Upgrade kgtrain."
            )
        status, is_sealed = stored["status"], migration.is_sealed(stored)
        if is_sealed and stored != sealed(stored):
            raise ValueError("its checksum is wrong")
        # The checksum leaves the status out, so the other fields have to bear it out.
        lacks_results = is_sealed and status == "finished" and stored.get("results_crc32") is None
        if (status == "starting") == ("digests" in stored) or lacks_results:
            raise ValueError(f"its status cannot be {status!r}")
        if status != "starting" and (missing := {"command", "given", "total_steps"} - stored.keys()):
            raise KeyError(min(missing))
        return stored
