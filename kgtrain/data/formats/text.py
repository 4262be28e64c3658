"""A text file as blocks of whole lines in UTF-8, whatever its compression, encoding and line endings."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xopen import xopen

from kgtrain.console import progress
from kgtrain.data.formats.own_output import is_own_table
from kgtrain.errors import InputError

MAX_LINE_BYTES = 2**20
BLOCK_BYTES = 2**20
PARQUET_MAGIC = b"PAR1"
# For the report, by the class of stream that xopen gives.
_COMPRESSIONS = {"IGzipFile": "gzip", "GzipFile": "gzip", "BZ2File": "bz2", "LZMAFile": "xz", "ZstdFile": "zstd"}
FIRST_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n|\Z)")


class TextBlock(NamedTuple):
    data: bytes
    line: int  # the number of its first line, from 1


def count_lines(data: bytes) -> int:
    """Line ends of any kind."""
    count = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
    return count + data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else count


def from_line(block: TextBlock, line: int) -> TextBlock:
    """The block without its lines before `line`."""
    start, number = 0, block.line
    while number < line and start < len(block.data) and (match := FIRST_LINE.match(block.data, start)):
        start, number = match.end(), number + 1
    return TextBlock(block.data[start:], number)


def first_statement(block: TextBlock) -> str:
    """The first line that is neither blank nor a comment, without its padding."""
    match = re.search(rb"(?<![^\r\n])[ \t]*+([^#\s][^\r\n]*)", block.data)
    return match[1].decode().strip() if match else ""


def _encoding(start: bytes, given: str | None) -> str:
    """A byte order mark is better evidence than a setting that serves several files."""
    if (marked := json.detect_encoding(start)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    # Without a mark, UTF-16 shows in the zero byte of each ASCII character.
    even, odd = start[:4096:2].count(0), start[1:4096:2].count(0)
    if not given and max(even, odd) > max(4 * min(even, odd), len(start[:4096]) // 16):
        return "utf-16-be" if even > odd else "utf-16-le"
    return codecs.lookup(given or "utf-8").name


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    """The file, with any failure to open it reported as bad input."""
    try:
        stream = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    with stream:
        stream.raw.name = stream.fileno()  # type: ignore[attr-defined] # xopen would trust a name over the content.
        yield stream


class TextFile:
    """Reads once, from start to end, so that a pipe works too."""

    def __init__(self, path: Path, raw: io.BufferedReader, encoding: str | None) -> None:
        self.path, self._raw = path, raw
        # xopen takes three letters for bz2, and a name may begin with them.
        is_name = raw.peek(10).startswith(b"BZh") and raw.peek(10)[4:10] not in (b"1AY&SY", b"\x17rE8P\x90")
        self._stream = raw if is_name else xopen(raw, "rb", threads=0)
        self.compression = _COMPRESSIONS.get(type(getattr(self._stream, "raw", self._stream)).__name__)
        self._start = start = self._read()
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) or start[257:263] in (b"ustar\0", b"ustar "):
            raise InputError(f"{path} is an archive or a workbook. Unpack it, or save the sheet as CSV.")
        self.encoding = _encoding(start, encoding)

    def _read(self) -> bytes:
        try:
            return self._stream.read(BLOCK_BYTES)
        except Exception as error:  # Each decompressor has a class of its own.
            raise InputError(f"cannot read {self.path}: it is damaged or cut short ({error}). Copy it again.") from None

    def blocks(self) -> Iterator[TextBlock]:
        decoder = codecs.getincrementaldecoder(self.encoding)()
        chunk, rest, line = self._start, b"", 1
        size = self.path.stat().st_size if self._raw.seekable() else None
        with progress(f"reading {self.path.name}", size, "B", delay=1) as bar:
            while True:
                try:
                    data = rest + decoder.decode(chunk, final=not chunk).encode()
                except UnicodeError as error:
                    raise self._not_text(error, rest, line) from None
                # A carriage return at the very end may be the first half of CRLF.
                end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1 if chunk else len(data)
                self._check(data, line)
                if end:
                    yield TextBlock(data[:end], line)
                if not chunk:
                    return
                rest = data[end:]
                line += count_lines(data) - rest.endswith(b"\r")
                bar.update(self._raw.tell() - bar.n if size else len(chunk))
                chunk = self._read()

    def _not_text(self, error: UnicodeError, before: bytes, line: int) -> InputError:
        if isinstance(error, UnicodeDecodeError):
            line += count_lines(before + error.object[: error.start].decode(error.encoding, "ignore").encode())
        return InputError(
            f"{self.path}, line {line}: this is not {self.encoding.removesuffix('-sig').upper()} text. "
            "Set data.encoding, for example to cp1252 or latin-1, or save the file as UTF-8."
        )

    def _check(self, data: bytes, line: int) -> None:
        # A name from Parquet can hold a zero byte, and so can the tables that kgtrain writes.
        if (position := data.find(b"\0")) >= 0 and not is_own_table(self._start):
            raise InputError(
                f"{self.path}, line {line + count_lines(data[:position])}: a zero byte, so this is not "
                f"{self.encoding.upper()} text. If it is text in another encoding, set data.encoding."
            )
        start = 0
        while len(data) - start > MAX_LINE_BYTES:
            window = start, start + MAX_LINE_BYTES + 1
            end = data.rfind(b"\n", *window)
            if (end := end if end >= 0 else data.rfind(b"\r", *window)) < 0:
                raise InputError(
                    f"{self.path}, line {line + count_lines(data[:start])}: the line is longer than the limit of "
                    f"{MAX_LINE_BYTES // 2**20} MiB. A file of triples has one triple on each line."
                )
            start = end + 1
