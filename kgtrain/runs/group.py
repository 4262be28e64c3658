"""A folder that holds several runs: those of `train --seeds`, or the trials of a search.

Its group.json names the run that stands for the group, once there is one. Commands then take the folder for that run.
"""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from kgtrain.errors import InputError
from kgtrain.files import PathLike, write_json
from kgtrain.runs.claim import created, is_free, locked
from kgtrain.runs.integrity import GROUP, read_group, sealed
from kgtrain.runs.starting import remove_report


class Group:
    def __init__(self, path: Path, fields: dict[str, Any]) -> None:
        self.path, self.fields = path, fields

    def record(self, **fields: Any) -> None:
        if fields.get("run", self.fields["run"]) != self.fields["run"]:
            remove_report(self.path)
        self.fields = self.fields | fields
        write_json(self.path / GROUP, sealed(self.fields))


class GroupClaim(ExitStack):
    """Like `Claim`. `command` is the one that makes such a group, and `remedy` says how to go on in an existing one."""

    def __init__(self, out: PathLike | None, command: str, *, may_exist: bool, remedy: str) -> None:
        super().__init__()
        self.path, self._command = None if out is None else Path(out), command
        self.previous: dict[str, Any] | None = None
        if self.path and not is_free(self.path):
            previous = read_group(self.path)
            if previous is None or previous["command"] != command:
                raise InputError(f"--out {out} is not a folder of `kgtrain {command}`. Choose a new or empty folder.")
            if not may_exist:
                raise InputError(
                    f"--out {out} holds an earlier `kgtrain {command}`. {remedy}, or choose another folder."
                )
            self.enter_context(locked(self.path, "choose another --out."))
            self.previous = read_group(self.path)

    def take(self, **fields: Any) -> Group:
        path = created(self.path)
        if self.previous is None:
            self.enter_context(locked(path, "choose another --out."))
            if not is_free(path):
                raise InputError(f"another run has just been started in {path}. Choose another --out.")
        group = Group(path, self.previous or {"tool": "kgtrain", "command": self._command, "run": None})
        group.record(**fields)
        return group
