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


def created(out: Path | None) -> Path:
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
            if {*RunFolder(path).manifest.get("agents", ())} & {*agents}:
                return path
    return None


class Claim(ExitStack):
    """Refuses a bad `out` at once, but creates and changes nothing until `take`. Leaving the block unlocks it."""

    def __init__(self, out: PathLike | None, *, resume: bool = False, overwrite: bool = False) -> None:
        super().__init__()
        if resume and overwrite:
            raise InputError("--resume and --overwrite cannot go together. Keep one.")
        if resume and out is None:
            raise InputError("--resume needs --out, the folder of the run.")
        self.path = None if out is None else Path(out)
        self._resume, self._overwrite, self._is_locked = resume, overwrite, False
        # The run to continue, if there is one.
        self.previous: RunFolder | None = None
        if self.path and (folder := self._existing_run(self.path)):
            with ExitStack() as on_failure:
                on_failure.callback(self.close)
                self._lock(self.path)
                if resume and folder.manifest["status"] != "starting":
                    self.previous = folder
                on_failure.pop_all()

    def take(self) -> RunFolder:
        self.path = created(self.path)
        if not self._is_locked:
            self._lock(self.path)
            if self._existing_run(self.path):
                raise InputError(f"another run has just been started in {self.path}. Choose another --out.")
        folder = self.previous or RunFolder(self.path)
        folder.remove_partial_files()
        return folder

    def _existing_run(self, path: Path) -> RunFolder | None:
        if is_free(path):
            return None
        if not path.is_dir():
            raise InputError(f"--out {path} is a file. Choose a new or empty folder.")
        if group := read_group(path):
            raise InputError(f"--out {path} is a folder of `kgtrain {group['command']}`. Use that, or another folder.")
        if not RunFolder(path).is_run():
            raise InputError(
                f"--out {path} holds files and is not a run folder: it has no {MANIFEST} that kgtrain wrote. "
                "Choose a new or empty folder. If it was a run, restore that file."
            )
        if not (self._resume or self._overwrite):
            raise InputError(
                f"--out {path} already holds a run. Add --resume to continue it or --overwrite to replace it, "
                "or choose another folder."
            )
        return RunFolder(path)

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
