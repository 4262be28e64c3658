"""A folder that holds several runs: those of `train --seeds`, or the trials of a search.

Its group.json names the run that stands for the group, once there is one. Commands then take the folder for that run.
"""

from pathlib import Path
from typing import Any, Self

from kgtrain.files import write_json
from kgtrain.runs.claim import Claim
from kgtrain.runs.integrity import GROUP, read_group, sealed
from kgtrain.runs.starting import remove_report


class Group:
    def __init__(self, path: Path, fields: dict[str, Any]) -> None:
        self.path, self.fields = path, fields

    @classmethod
    def existing(cls, claim: Claim) -> Self | None:
        """The one that the claimed folder holds already."""
        if claim.path and (fields := read_group(claim.path)):
            return cls(claim.path, fields)
        return None

    @classmethod
    def start(cls, claim: Claim, **fields: Any) -> Self:
        """Take the claimed folder, and record these fields over those that it has."""
        path = claim.take_folder()
        group = cls.existing(claim) or cls(path, {"tool": "kgtrain", "command": claim.group_command, "run": None})
        group.record(**fields)
        return group

    def record(self, **fields: Any) -> None:
        if fields.get("run", self.fields["run"]) != self.fields["run"]:
            remove_report(self.path)
        self.fields = self.fields | fields
        write_json(self.path / GROUP, sealed(self.fields))
