"""The failures that reach a user as one message and an exit status, never as a traceback."""

import difflib
from collections.abc import Iterable


class KgtrainError(Exception):
    """Base class. The text names the cause and, where there is one, the remedy."""

    exit_status = 1


class InputError(KgtrainError, ValueError):
    """Bad usage, configuration or data."""

    exit_status = 2


class RunError(KgtrainError, RuntimeError):
    """The input was acceptable, but the work failed."""


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, with the choices closest to a misspelt word. Empty when none is close."""
    close = difflib.get_close_matches(wrong, list(choices), n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(close)}?" if close else ""
