"""Choosing the folder of a new run, so that nothing is overwritten by accident and no two runs share one."""

import errno
import fcntl
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kgtrain.console import log
from kgtrain.errors import InputError
from kgtrain.files import PathLike, is_partial
from kgtrain.runs.folder import MANIFEST, RunFolder
from kgtrain.runs.integrity import read_group

LOCK = ".lock"
DEFAULT_PARENT = Path("runs")


def numbered_folder(parent: Path, prefix: str = "", digits: int = 1, first: int = 1) -> Path:
    """Create the folder whose number follows the highest there. Two callers at once get different ones."""
    parent.mkdir(parents=True, exist_ok=True)
    while True:
        ends = (path.name.removeprefix(prefix) for path in parent.iterdir() if path.name.startswith(prefix))
        number = max((int(end) + 1 for end in ends if end.isdecimal()), default=first)
        path = parent / f"{prefix}{number:0{digits}}"
        try:
            path.mkdir()
        except FileExistsError:
            continue
        return path


def _created(out: Path | None) -> Path:
    """`out`, or else a new numbered folder."""
    try:
        (path := out or numbered_folder(DEFAULT_PARENT, digits=3)).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {error.filename}: {error.strerror}. Choose another --out.") from None
    return path


def is_free(path: Path) -> bool:
    if path.is_dir():
        return all(entry.name in (LOCK, "lost+found") or is_partial(entry) for entry in path.iterdir())
    return not path.exists()


def run_of_launch(out: Path | None, agents: Collection[str]) -> Path | None:
    """The run that one of these torchrun agents began, before it restarted its ranks."""
    for path in [out] if out else sorted(DEFAULT_PARENT.glob("*")):
        with suppress(InputError):
            if {*RunFolder(path).manifest.agents} & {*agents}:
                return path
    return None


class Claim(ExitStack):
    """Refuses a bad `out` at once, but creates and changes nothing until it is taken. Leaving the block unlocks it.

    The folder is for one run, or for the group of runs that `group_command` makes. `overwrite` is None for a command
    that has no such flag.
    """

    def __init__(
        self,
        out: PathLike | None,
        group_command: str | None = None,
        /,
        *,
        resume: bool = False,
        overwrite: bool | None = False,
    ) -> None:
        super().__init__()
        if resume and overwrite:
            raise InputError("--resume and --overwrite cannot go together. Keep one.")
        if resume and out is None:
            raise InputError("--resume needs --out, the folder of the run.")
        self.path, self.group_command = None if out is None else Path(out), group_command
        self._is_locked = False
        # The single run to continue, if there is one.
        self.previous: RunFolder | None = None
        if self.path is None or is_free(self.path):
            return
        self._check_contents(self.path)
        if not (resume or overwrite):
            held = f"holds an earlier `kgtrain {group_command}`" if group_command else "already holds a run"
            replace = "" if overwrite is None else " or --overwrite to replace it"
            raise InputError(
                f"--out {self.path} {held}. Add --resume to continue it{replace}, or choose another folder."
            )
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._lock(self.path)
            if resume and not group_command and (folder := RunFolder(self.path)).manifest.status != "starting":
                self.previous = folder
            on_failure.pop_all()

    def take_folder(self) -> Path:
        """Create and lock it, unless it was in use already."""
        self.path = _created(self.path)
        if not self._is_locked:
            self._lock(self.path)
            if not is_free(self.path):
                raise InputError(f"another run has just been started in {self.path}. Choose another --out.")
        return self.path

    def take(self) -> RunFolder:
        """For a single run."""
        path = self.take_folder()
        folder = self.previous or RunFolder(path)
        folder.remove_partial_files()
        return folder

    def _check_contents(self, path: Path) -> None:
        """Only the command that filled a folder may go on in it."""
        if not path.is_dir():
            raise InputError(f"--out {path} is a file. Choose a new or empty folder.")
        group = read_group(path)
        if self.group_command:
            if not group or group["command"] != self.group_command:
                raise InputError(
                    f"--out {path} is not a folder of `kgtrain {self.group_command}`. Choose a new or empty folder."
                )
        elif group:
            raise InputError(f"--out {path} is a folder of `kgtrain {group['command']}`. Use that, or another folder.")
        elif not RunFolder(path).is_run():
            raise InputError(
                f"--out {path} holds files and is not a run folder: it has no {MANIFEST} that kgtrain wrote. "
                "Choose a new or empty folder. If it was a run, restore that file."
            )

    def _lock(self, path: Path) -> None:
        self.enter_context(locked(path, "choose another --out."))
        self._is_locked = True


@contextmanager
def locked(path: Path, remedy: str) -> Iterator[None]:
    """The system drops the lock when its holder dies, so a killed run leaves none behind."""
    try:
        stream = (path / LOCK).open("ab")
    except OSError as error:
        raise InputError(f"cannot write in {path}: {error.strerror}. Mend that, or {remedy}") from None
    with stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise InputError(f"{path} is locked: another run is using it. Wait, or {remedy}") from None
            log.warning("%s cannot be locked (%s). Do not start a second run in it.", path, error.strerror)
        yield
