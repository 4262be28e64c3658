"""Standard output and error whose reader may leave, as `head` or a dropped connection does. The work goes on."""

import errno
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

_READER_IS_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET)


class _Forgiving:
    def __init__(self, stream: Any, *, holds_results: bool) -> None:
        """Results that cannot be written for any other reason, such as a full disk, are still an error."""
        self._stream, self._holds_results = stream, holds_results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, method: Callable[..., object], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())  # Or Python's last flush would fail too.
            if self._holds_results and error.errno not in _READER_IS_GONE:
                raise


@contextmanager
def forgiving_streams() -> Iterator[None]:
    with ExitStack() as stack:
        # A stream that was closed from the start is None, and the next file to be opened would take its place.
        out, err = (each or stack.enter_context(Path(os.devnull).open("w")) for each in (sys.stdout, sys.stderr))
        if isinstance(out, io.TextIOWrapper):
            out.reconfigure(encoding="utf-8", errors="surrogateescape")  # Names are UTF-8 under any locale.
        stack.enter_context(redirect_stdout(_Forgiving(out, holds_results=True)))
        stack.enter_context(redirect_stderr(_Forgiving(err, holds_results=False)))
        yield
