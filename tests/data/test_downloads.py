"""Named data sets, from a server that the test starts on the loopback address."""

import functools
import hashlib
import io
import shutil
import tarfile
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from kgtrain.data import downloads


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The folder that is served, and the paths asked for."""
    folder, requests = tmp_path / "served", []
    folder.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

        def send_header(self, name, value):
            if name != "Content-Length" or not (folder / "no lengths").exists():
                super().send_header(name, value)

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("KGTRAIN_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder, requests
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "triples"), [("umls", 6529), ("kinship", 10686), ("wn18rr", 93003), ("fb15k-237", 310116)]
)
def test_a_data_set_downloads_once(cli, mirror, reference_data, name, triples):
    shutil.copytree(reference_data / "datasets/archives", mirror[0], dirs_exist_ok=True)
    assert [cli("inspect", name, "--json").json["triples"] for _ in range(2)] == [triples] * 2
    assert len(mirror[1]) == 1


def test_a_data_set_of_plain_files(cli, mirror, reference_data):
    shutil.copytree(reference_data / "datasets/codex-s", mirror[0] / "codex-s")
    assert cli("inspect", "codex-s", "--json").json["entities"] == 2034


def test_a_wrong_file_is_tried_three_times_and_never_kept(cli, mirror, monkeypatch):
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
    (mirror[0] / "umls.tar.gz").write_text("<html>Sign in</html>")
    assert "checksum is wrong" in cli("inspect", "umls", status=2).err
    assert len(mirror[1]) == 3
    assert not [path for path in Path("cache").rglob("*") if path.is_file()]


def test_offline_the_message_says_which_file_to_put_where(cli, reference_data):
    target = cli("inspect", "umls", status=2).err.rpartition("put it at ")[2].strip().removesuffix(".")
    shutil.copy(reference_data / "datasets/archives/umls.tar.gz", target)
    assert cli("inspect", "umls", "--json").json["entities"] == 135


@pytest.mark.parametrize("source", ["announced", "unannounced", "folder"])
def test_a_download_over_the_limit_is_refused_at_once(cli, mirror, monkeypatch, source):
    monkeypatch.setattr(downloads, "MAX_BYTES", 2**20)
    (mirror[0] / "umls.tar.gz").write_bytes(bytes(2**20 + 1))
    if source == "unannounced":
        (mirror[0] / "no lengths").touch()
    if source == "folder":
        monkeypatch.setenv("KGTRAIN_MIRROR", mirror[0].as_uri())
    assert "more than 1 MiB" in cli("inspect", "umls", status=2).err
    assert len(mirror[1]) == (source != "folder")
    assert not [path for path in Path("cache").rglob("*") if path.is_file()]


def test_the_limit_counts_all_that_an_archive_holds(cli, mirror, monkeypatch):
    with tarfile.open(file := mirror[0] / "umls.tar.gz", "w:gz") as archive:
        for split in ("train", "test"):
            content = f"{split}\tr\t{'x' * 600_000}\n".encode()
            (member := tarfile.TarInfo(f"{split}.txt")).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    download = downloads.Download(file.name, file.as_uri(), hashlib.sha256(file.read_bytes()).hexdigest())
    monkeypatch.setitem(downloads.DOWNLOADS, "umls", [download])
    with monkeypatch.context() as patch:
        patch.setattr(downloads, "MAX_BYTES", 2**20)
        assert "more than 1 MiB" in cli("inspect", "umls", status=2).err
    assert [path.name for path in Path("cache").iterdir()] == ["downloads"]
    assert cli("inspect", "umls", "--json").json["triples"] == 2
