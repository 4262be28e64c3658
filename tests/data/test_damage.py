"""A compressed file or a Parquet file is read whole, or refused."""

import bz2
import gzip
import lzma
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading_support import read

from kgtrain import InputError
from kgtrain.data.formats import text

PACKERS = {
    "gzip": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda raw: pa.compress(raw, "zstd", asbytes=True),
}
TRIPLES = [(f"a{n}", "r", f"b{n * n}") for n in range(400)]


@pytest.fixture(params=[512, text.BLOCK_BYTES], autouse=True)
def block_size(request, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", request.param)


def halves(compression):
    parts = TRIPLES[:200], TRIPLES[200:]
    return [PACKERS[compression]("".join("\t".join(triple) + "\n" for triple in part).encode()) for part in parts]


def read_joined(*parts):
    Path("graph").write_bytes(b"".join(parts))
    return read("graph")


@pytest.mark.parametrize("compression", PACKERS)
def test_joined_streams_are_read_whole_or_refused(compression):
    first, second = halves(compression)
    assert read_joined(first, second) == TRIPLES
    for damaged in (second[:-9], b"?" + second[1:], second[:2]):
        with pytest.raises(InputError, match="damaged or cut short"):
            read_joined(first, damaged)


@pytest.mark.parametrize("size", [4, 2048])
@pytest.mark.parametrize("compression", ["gzip", "bz2", "xz"])
def test_zeros_may_pad_a_stream(compression, size):
    first, second = halves(compression)
    assert read_joined(first, bytes(size), second, bytes(size)) == TRIPLES


def test_pzstd_puts_a_skippable_frame_before_each_frame():
    skippable = b"\x50\x2a\x4d\x18\x04\0\0\0"
    assert read_joined(*(skippable + len(half).to_bytes(4, "little") + half for half in halves("zstd"))) == TRIPLES


def test_a_parquet_page_is_checked_against_its_checksum():
    table = pa.table(list(zip(*TRIPLES, strict=True)), names=["head", "relation", "tail"])
    pq.write_table(table, "whole", compression="none", write_page_checksum=True)
    assert read("whole") == TRIPLES
    with pytest.raises(InputError, match="checksum"):
        read_joined(Path("whole").read_bytes().replace(b"a123", b"x123"))
