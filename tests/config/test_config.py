import re
from pathlib import Path

import pytest
from support import train, write_tsv

import kgtrain
from kgtrain import Config, InputError, load_config
from kgtrain.config.files import config_text
from kgtrain.config.schema import KEYS
from kgtrain.errors import describe_failure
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


def test_paths_from_python_start_from_the_current_folder_and_outlive_it(monkeypatch):
    write_tsv("edges.tsv", [(f"e{number}", "r", f"e{(number + 1) % 9}") for number in range(9)])
    write_tsv("nodes.tsv", [("id", "label", "type"), *((f"e{number}", f"L{number}", "t") for number in range(10))])
    Path("among.txt").write_text("e1\ne2\n")
    data, quick = {"train": "edges.tsv", "nodes": "nodes.tsv"}, {"train.steps": 1, "parallel.devices": "cpu"}
    config = Config(data=data, eval={"among": "among.txt"}).updated(quick | {"parallel.workers": 1})
    kgtrain.train(config, "run")
    assert kgtrain.train(config, "run", resume=True)["resumed_from_step"] == 1
    start = Path.cwd()
    monkeypatch.chdir("run/best")
    saved = kgtrain.load(start / "run").config
    found = *saved.data.train, saved.data.nodes, saved.eval.among
    assert found == tuple(str(start / name) for name in ("edges.tsv", "nodes.tsv", "among.txt"))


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
        (f"data:\n  skip: &a {'x' * 100_000}\n  train: [{'*a,' * 9000}]", ["line 3", "aliases", "limit"]),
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


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/job/step",
            {
                "job/cpu.max": "150000 100000",
                "job/memory.max": "1000000",
                "job/memory.current": "500000",
                "job/memory.stat": "anon 300000\ninactive_file 150000\nactive_file 50000",
                "job/step/memory.max": "max",
            },
        ),
        (
            "5:memory:/slurm/job 7/step\n3:cpu,cpuacct:/slurm",
            {
                "cpu/slurm/cpu.cfs_quota_us": "100000",
                "cpu/slurm/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": str(2**63 - 4096),
                "memory/slurm/job 7/memory.limit_in_bytes": "1000000",
                "memory/slurm/job 7/memory.usage_in_bytes": "300000",
                "memory/slurm/job 7/step/memory.limit_in_bytes": "900000",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_the_tightest_limit_on_the_path_counts_less_its_use(tmp_path, monkeypatch, own, files):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr("kgtrain.machine.OWN_CGROUPS", tmp_path / "own")
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == (1, 700_000)


NUMBERS = [key for key, field in KEYS.items() if re.search(r"\b(int|float)\b", str(field.annotation))]


@pytest.mark.parametrize("key", NUMBERS)
def test_an_extreme_number_trains_or_is_refused(small_data, key):
    kinds = {"model.phase_scale": "model.name=rotate", "model.relation_dim": "model.name=transr"}
    context = "encoder.name=rgcn" if key.startswith("encoder.") else kinds.get(key, "model.name=complex")
    for number, value in enumerate(["1e308", "1e-308", "1e30", "9e18", "1e12"]):
        chosen = context, "train.steps=" if key == "train.epochs" else "train.steps=2", "train.time_limit_seconds=0.2"
        chosen += ("parallel.workers=1",)
        try:
            assert train(small_data, f"{number}", *chosen, f"{key}={value}")["status"] == "finished"
        except Exception as error:
            assert describe_failure(error), (value, error)
