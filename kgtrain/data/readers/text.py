"""A text file as blocks of whole lines in UTF-8, whatever its compression, encoding and line endings."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from kgtrain.console import progress
from kgtrain.errors import InputError

MAX_LINE_BYTES = 2**20
BLOCK_BYTES = 2**20
PARQUET_MAGIC = b"PAR1"
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class TextBlock(NamedTuple):
    data: bytes
    line: int  # the number of its first line, from 1


def count_lines(data: bytes) -> int:
    """Line ends of any kind."""
    count = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
    return count + data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else count


def _decompressed(raw: io.BufferedReader) -> tuple[IO[bytes] | Any, str | None]:
    """By the content, since a file's name can mislead."""
    start = raw.peek(10)
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=raw), "gzip"
    if start.startswith(b"BZh") and start[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return bz2.BZ2File(raw), "bz2"
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(raw), "xz"
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        return pa.CompressedInputStream(pa.PythonFile(raw, "r"), "zstd"), "zstd"
    return raw, None


def _detect_encoding(start: bytes) -> str:
    if marked := next((name for bom, name in _BOMS.items() if start.startswith(bom)), None):
        return marked
    # Without a mark, UTF-16 shows in the zero byte of each ASCII character.
    even, odd = start[:4096:2].count(0), start[1:4096:2].count(0)
    if max(even, odd) > max(4 * min(even, odd), len(start[:4096]) // 16):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    """The file, with any failure to read it reported as bad input."""
    with ExitStack() as stack:
        try:
            stream = stack.enter_context(path.open("rb"))
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
        yield stream


class TextFile:
    """Reads once, from start to end, so that a pipe works too."""

    def __init__(self, path: Path, raw: io.BufferedReader, encoding: str | None) -> None:
        self.path, self._raw = path, raw
        self._stream, self.compression = _decompressed(raw)
        self._start = self._read(max(BLOCK_BYTES, 512))
        if self._start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) or self._start[257:263] in (
            b"ustar\0",
            b"ustar ",
        ):
            raise InputError(f"{path} is an archive or a workbook. Unpack it, or save the sheet as CSV.")
        detected = _detect_encoding(self._start)
        # A byte order mark is better evidence than a setting that serves several files.
        self.encoding = detected if encoding is None or detected in _BOMS.values() else codecs.lookup(encoding).name

    def _read(self, size: int) -> bytes:
        try:
            return self._stream.read(size)
        except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
            raise InputError(f"cannot read {self.path}: it is damaged or cut short ({error}). Copy it again.") from None

    def blocks(self) -> Iterator[TextBlock]:
        decoder = codecs.getincrementaldecoder(self.encoding)()
        chunk, rest, line = self._start, b"", 1
        size = self.path.stat().st_size if self._raw.seekable() else None
        with progress(f"reading {self.path.name}", size, "B", delay=1) as bar:
            while True:
                data = rest + self._as_utf8(chunk, decoder, rest, line)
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
                chunk = self._read(BLOCK_BYTES)

    def _as_utf8(self, chunk: bytes, decoder: codecs.IncrementalDecoder, before: bytes, line: int) -> bytes:
        if self.encoding == "utf-8" and chunk.isascii() and not decoder.getstate()[0]:
            return chunk
        try:
            return decoder.decode(chunk, final=not chunk).encode()
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += count_lines(before + error.object[: error.start].decode(error.encoding, "ignore").encode())
            raise InputError(
                f"{self.path}, line {line}: this is not {self.encoding.removesuffix('-sig').upper()} text. "
                "Set data.encoding, for example to cp1252 or latin-1, or save the file as UTF-8."
            ) from None

    def _check(self, data: bytes, line: int) -> None:
        if (position := data.find(b"\0")) >= 0:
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
