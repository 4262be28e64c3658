"""The failures that reach a user as one message and an exit status, never as a traceback."""

import difflib
import errno
from collections.abc import Collection, Iterable
from typing import Any


class KgtrainError(Exception):
    """Base class. The text names the cause and, where there is one, the remedy."""

    exit_status = 1


class InputError(KgtrainError, ValueError):
    """Bad usage, configuration or data."""

    exit_status = 2


class NoTriplesError(InputError):
    """An input that could be read, and is empty."""


class RunError(KgtrainError, RuntimeError):
    """The input was acceptable, but the work failed."""


class DivergedError(RunError):
    """Values stopped being finite."""

    def __init__(self, symptom: str) -> None:
        super().__init__(f"training diverged: {symptom}. Lower train.lr or model.init, or raise penalty.weight.")


class RunInterrupted(KgtrainError):
    """Training stopped early on request, and its checkpoint is saved. `result` describes the run so far."""

    def __init__(self, message: str, exit_status: int, result: dict[str, Any]) -> None:
        super().__init__(message)
        self.exit_status = exit_status
        self.result = result


class RequirementError(KgtrainError):
    """A comparison was made, and a run fell short of what was required. `result` is the whole comparison."""

    exit_status = 3

    def __init__(self, message: str, result: dict[str, Any]) -> None:
        super().__init__(message)
        self.result = result


class ReportedElsewhere(KgtrainError):
    """Rank 0 has failed or stopped, and says why. The other ranks only end in the same way."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, with the choices closest to a misspelt word. Empty when none is close."""
    close = difflib.get_close_matches(wrong, list(choices), n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{what} cannot be {value!r}. It should be one of {', '.join(choices)}.")


def check_top(top: int) -> None:
    if not 1 <= top < 2**63:
        raise InputError(f"top cannot be {top}. It should be 1 or more, and below 2**63.")


def describe_failure(error: BaseException) -> str | None:
    """The message for a failure that is no fault of the code, or None for one that deserves its traceback."""
    if isinstance(error, KgtrainError):
        return str(error)
    if (
        isinstance(error, MemoryError)
        or getattr(error, "errno", None) == errno.ENOMEM
        or "allocate memory" in str(error)
    ):
        return "out of memory. Lower model.dim, train.batch_size or negatives.count, or set parallel.table=disk."
    if type(error).__name__ == "OutOfMemoryError" or "CUDA error: out of memory" in str(error):
        return (
            "the GPU is out of memory. Lower train.batch_size, negatives.count or model.dim, "
            "set parallel.table=host, or choose a free card with parallel.devices."
        )
    if isinstance(error, OSError) and error.strerror:
        message = f"{error.filename or 'the system reports'}: {error.strerror}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message += " What was saved before is intact. Make room and run again; training continues with --resume."
        return message
    return None
