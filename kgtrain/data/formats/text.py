"""A text file as blocks of whole lines in UTF-8, whatever its compression, encoding and line endings."""

import codecs
import io
import json
import re
from bz2 import BZ2Decompressor
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from io import BufferedReader
from lzma import LZMADecompressor
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from xopen import xopen

from kgtrain.console import progress
from kgtrain.data.formats.layouts import OUTPUT_TRIPLES, OUTPUT_VECTORS
from kgtrain.errors import InputError

MAX_LINE_BYTES = 2**20
BLOCK_BYTES = 2**20
# Each compression, by how its files start.
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a skippable frame.
}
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


def numbered_lines(blocks: Iterable[TextBlock]) -> Iterator[tuple[int, str]]:
    for block in blocks:
        yield from enumerate(map(bytes.decode, block.data.splitlines()), block.line)


def _encoding(start: bytes, given: str | None) -> str:
    """A byte order mark is better evidence than a setting that serves several files."""
    marked = json.detect_encoding(start)
    return marked if marked in ("utf-8-sig", "utf-16", "utf-32") else codecs.lookup(given or "utf-8").name


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    """The file, with any failure to open it reported as bad input."""
    try:
        stream = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    with stream:
        yield stream


class _JoinedStreams(io.RawIOBase):
    """The streams of an xz or bz2 file. The standard readers end in silence at padding or damage between two."""

    def __init__(self, raw: BufferedReader, new_decompressor: Callable[[], Any]) -> None:
        self._raw, self._new_decompressor, self._decompressor = raw, new_decompressor, new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            compressed = b""
            if self._decompressor.eof:
                compressed = self._decompressor.unused_data
                while not (compressed := compressed.lstrip(b"\0")):
                    if not (compressed := self._raw.read(BLOCK_BYTES)):
                        return 0
                self._decompressor = self._new_decompressor()
            elif self._decompressor.needs_input and not (compressed := self._raw.read(BLOCK_BYTES)):
                raise EOFError("it ends in the middle of a stream")
            if data := self._decompressor.decompress(compressed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)


def _decompressed(raw: BufferedReader, compression: str | None) -> IO[bytes]:
    if compression == "gzip":
        return xopen(raw, "rb", threads=0, format="gz")
    if compression == "zstd":
        return pa.CompressedInputStream(raw, "zstd")
    if compression:
        return BufferedReader(_JoinedStreams(raw, LZMADecompressor if compression == "xz" else BZ2Decompressor))
    return raw


class TextFile:
    """Reads once, from start to end, so that a pipe works too."""

    def __init__(self, path: Path, raw: BufferedReader, encoding: str | None) -> None:
        self.path, self._raw = path, raw
        self.compression = next((name for name, magic in _COMPRESSIONS.items() if re.match(magic, raw.peek(10))), None)
        self._stream = _decompressed(raw, self.compression)
        self._start = start = self._read()
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) or start[257:263] in (b"ustar\0", b"ustar "):
            raise InputError(f"{path} is an archive or a workbook. Unpack it, or save the sheet as CSV.")
        self.encoding = _encoding(start, encoding)
        # A name from Parquet can hold a zero byte, and so can the tables that kgtrain writes.
        self._may_hold_zeros = bool(re.match(f"{OUTPUT_TRIPLES}|{OUTPUT_VECTORS}".encode(), start))

    def _read(self) -> bytes:
        try:
            return self._stream.read(BLOCK_BYTES)
        except Exception as error:  # Each decompressor raises another class.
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
            "Set data.encoding, for example to cp1252, latin-1 or utf-16-le, or save the file as UTF-8."
        )

    def _check(self, data: bytes, line: int) -> None:
        if (position := data.find(b"\0")) >= 0 and not self._may_hold_zeros:
            raise InputError(
                f"{self.path}, line {line + count_lines(data[:position])}: a zero byte, so this is not "
                f"{self.encoding.upper()} text. If it is UTF-16, set data.encoding=utf-16-le or utf-16-be."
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
