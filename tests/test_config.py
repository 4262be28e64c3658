from pathlib import Path

import pytest

from kgtrain import Config, InputError, load_config
from kgtrain.config.files import config_text
from kgtrain.machine import usable_cores, usable_memory


def load(text, *overrides, encoding="utf-8"):
    Path("sub").mkdir(exist_ok=True)
    Path("sub/run.yaml").write_bytes(text.encode(encoding))
    return load_config("sub/run.yaml", overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_numbers_read_as_people_write_them(encoding):
    config = load("train:\r\n  lr: 1e-3\r\n  steps: 1e6\r\n  seed: 010\r\n", encoding=encoding)
    assert (config.train.lr, config.train.steps, config.train.seed) == (0.001, 10**6, 10)


def test_paths_follow_the_place_where_they_were_written():
    assert load("data:\n  path: x.tsv").data.path == str(Path("sub/x.tsv").absolute())
    assert load("data:\n  train: x.tsv", "data.path=y.tsv").data.path == str(Path("y.tsv").absolute())


def test_an_override_replaces_its_alternative():
    config = load("train:\n  epochs: 3", "train.steps=5", "parallel.devices=[0,1]", "data.delimiter=|")
    assert (config.train.epochs, config.train.steps, config.parallel.devices) == (None, 5, (0, 1))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("model:\n  dimm: 3", ["line 2", "model.dim"]),
        ("lr: 3", ["line 1", "train.lr"]),
        ("model:\n  dim: 3\n  dim: 4", ["line 3", "twice"]),
        ("model:\n  dim: 3\nmodel:\n  name: rotate", ["line 3", "twice"]),
        ("train:\n  lr: fast", ["line 2", "train.lr", "number"]),
        ("train:\n  lr: nan", ["line 2", "finite"]),
        ("loss:\n  name: bce", ["line 2", "softmax"]),
        ("train:\n  epochs: 1\n  steps: 2", ["not both"]),
        ("model:\n\tdim: 3", ["line 2", "spaces"]),
        ("model: rotate", ["line 1", "section"]),
        ("a: " + "[" * 5000, ["levels deep"]),
        ("#" * 300_000, ["limit"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named_with_its_place(text, expected):
    with pytest.raises(InputError) as caught:
        load(text)
    assert all(part in str(caught.value) for part in ["run.yaml", *expected]), caught.value


def test_a_mistake_gives_status_2_and_one_line(cli):
    for arguments in (["--config", "absent.yaml"], ["--data", "absent"], ["model.name=rotat"], ["oops"], []):
        assert len(cli("train", *arguments, status=2).err.splitlines()) == 1


def test_saved_settings_read_back_the_same():
    config = Config(data={"delimiter": "\t", "type_separator": "null", "split_relations": ["no", "1:30", "é #"]})
    assert load(config_text(config)).flat() == config.flat()


def test_container_limits_count(tmp_path):
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    (tmp_path / "memory.max").write_text("1000000\n")
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == (1, 10**6)
