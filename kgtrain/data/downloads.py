"""Named data sets: the sample that ships with kgtrain, and public benchmarks, fetched once into the user's cache."""

import os
import shutil
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from kgtrain.config.schema import SAMPLE
from kgtrain.console import log
from kgtrain.errors import InputError
from kgtrain.files import atomic
from kgtrain.kg.graph import SPLITS

# For a download, and for all that an archive holds. The largest data set unpacks to 23 MiB.
MAX_BYTES = 64 * 2**20
_ATTEMPTS, _SILENT_SECONDS, _BLOCK_BYTES = 3, 30, 2**16


class _TooLargeError(Exception):
    """No ValueError, after which pooch would try again."""

    def __str__(self) -> str:
        return f"it holds more than {MAX_BYTES // 2**20} MiB, which is the limit for a named data set"


class Download(NamedTuple):
    file: str  # its name in the cache and on a mirror
    url: str
    sha256: str


def _conve(name: str, sha256: str) -> list[Download]:
    return [Download(f"{name}.tar.gz", f"https://github.com/TimDettmers/ConvE/raw/master/{name}.tar.gz", sha256)]


def _codex(name: str, *checksums: str) -> list[Download]:
    folder = f"https://raw.githubusercontent.com/tsafavi/codex/master/data/triples/{name}"
    pairs = zip(SPLITS, checksums, strict=True)
    return [Download(f"{name}/{split}.txt", f"{folder}/{split}.txt", sha256) for split, sha256 in pairs]


DOWNLOADS = {
    "fb15k-237": _conve("FB15k-237", "311df7930f842a02979eaa7a802484a6afe62303c07f915f1e6edbc30cbe05e8"),
    "wn18rr": _conve("WN18RR", "1eb9152f804c140d163462c0d49f65e5a0b30ab5fbb375c5e3353c11a6249060"),
    "umls": _conve("umls", "26223aa91f0ec8db2324e0f489b9a4425e04d1d0df72ce5cfd62af4b91aee6fd"),
    "kinship": _conve("kinship", "a3cb9ca67213eb38133aebc12901195e283d844ebd59f1a6cbf2d4fa12ced4e6"),
    "codex-s": _codex(
        "codex-s",
        "64f93b7f314f3936a6f65739721429db3f6a7c8f5a1e1104ec3bb544f7434f59",
        "3831c0e57daef03c3a18cdd1a72e370b496f696c5218883d35c7d2ab8a6a772c",
        "27127fcb34688c4778e88a39ef3c9b540807da846021e9d9685660ac1838aca1",
    ),
    "codex-m": _codex(
        "codex-m",
        "d99c3437ab51690391a26d96976adf6e5494dba7ef6902e77000551bfa566556",
        "11c323096367354940846b9ed940c5dabddc1d20a70474222babe7e7fd28b28d",
        "0575ce05e4ce915e395bb4f708e8df9547989dd4c8c71407cbfd78c19daffcf7",
    ),
}


def cache_folder() -> Path:
    if chosen := os.environ.get("KGTRAIN_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kgtrain"


def data_set_folder(name: str) -> Path:
    if name == SAMPLE:
        installed = Path(__file__).parent / "geo"
        return installed if installed.is_dir() else Path(__file__).parents[2] / "data" / "geo"
    folder = cache_folder() / name
    if not folder.is_dir():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with atomic(folder) as partial:
                partial.mkdir()
                for download in DOWNLOADS[name]:
                    _fetch(download, partial.absolute())
        except OSError as error:
            if not folder.is_dir():  # Otherwise another process got there first.
                raise InputError(f"cannot write {error.filename}: {error.strerror}. Set KGTRAIN_CACHE.") from None
    return folder


def _fetch(download: Download, into: Path) -> None:
    """Keep the file in the cache, and put it or its contents into a folder."""
    import pooch

    mirror, folder = os.environ.get("KGTRAIN_MIRROR"), cache_folder() / "downloads"
    url, target = f"{mirror.rstrip('/')}/{download.file}" if mirror else download.url, folder / download.file
    if not target.exists():
        log.info("Downloading %s", url)
    pooch.get_logger().setLevel("WARNING")
    cache = pooch.Pooch(folder, "", {download.file: download.sha256}, {download.file: url}, _ATTEMPTS - 1)
    try:
        cache.fetch(download.file, downloader=_download)
    except (OSError, ValueError, _TooLargeError) as error:
        problem = "its checksum is wrong" if "SHA256 hash" in str(error) else error
        misplaced = " The file that is there now has another checksum." if target.exists() else ""
        raise InputError(
            f"cannot download {url}: {problem}. Fetch {download.url} elsewhere "
            f"(SHA-256 {download.sha256}) and put it at {target}.{misplaced}"
        ) from None
    if target.suffix == ".gz":
        _unpack(target, into)
    else:
        shutil.copyfile(target, into / target.name)


def _download(url: str, target: str, _cache: Any) -> None:
    """pooch's own downloader has no limit of size, and cannot read a mirror that is a folder."""
    import requests

    if url.startswith("file:"):
        with Path(unquote(urlsplit(url).path)).open("rb") as stream:
            _save(iter(lambda: stream.read(_BLOCK_BYTES), b""), Path(target))
        return
    with requests.get(url, stream=True, timeout=_SILENT_SECONDS) as response:
        response.raise_for_status()
        if (announced := response.headers.get("Content-Length", "")).isdecimal() and int(announced) > MAX_BYTES:
            raise _TooLargeError
        _save(response.iter_content(_BLOCK_BYTES), Path(target))


def _save(blocks: Iterable[bytes], target: Path) -> None:
    with target.open("wb") as stream:
        for block in blocks:
            if stream.tell() + len(block) > MAX_BYTES:
                raise _TooLargeError
            stream.write(block)


def _unpack(archive: Path, into: Path) -> None:
    """Its plain files, side by side. Each size is checked before any of that file is unpacked."""
    size = 0
    with tarfile.open(archive) as members:
        for member in members:
            if (size := size + member.size) > MAX_BYTES:
                raise InputError(
                    f"cannot unpack {archive}: {_TooLargeError()}. Unpack it yourself, and pass that folder."
                )
            if member.isfile() and (content := members.extractfile(member)):
                with (into / Path(member.name).name).open("wb") as stream:
                    shutil.copyfileobj(content, stream)
