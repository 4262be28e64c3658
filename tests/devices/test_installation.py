"""Machines whose cards, driver or build tools are not in order, with NVML and torch's CUDA mocked."""

import sysconfig
import warnings
from types import SimpleNamespace

import pynvml
import pytest
import torch
from support import SIMULATED, run, settings

import kgtrain
from kgtrain import kernels
from kgtrain.devices import choosing as devices
from kgtrain.devices import installation

# As torch words them.
TOO_OLD = "The NVIDIA driver on your system is too old (found version 12080). Please update your GPU driver"
NO_DRIVER = "Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU"
NO_DEVICE = "No CUDA GPUs are available"
UNEXPECTED = "Unexpected error from cudaGetDeviceCount(). Error {}"
DEVICE_FILES = {"dev/nvidia0": "", "dev/nvidia1": "", "dev/nvidiactl": "", "dev/nvidia-uvm": ""}
PROC_FILES = {"proc/driver/nvidia/gpus/0000:01:00.0/information": ""}
SLOT = {"sys/bus/pci/devices/a/vendor": "0x10de\n", "sys/bus/pci/devices/a/class": "0x030200\n"}
NO_LIBRARY, NOT_LOADED = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED


def _forget():
    for function in (devices.usable_gpus, devices.missing_build_tools, kernels._can_build):
        function.cache_clear()


@pytest.fixture(autouse=True)
def _fresh():
    _forget()
    yield
    _forget()


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def build(complaint=TOO_OLD, cards=8, cuda=12080, nvml=None, files=(), built_for="13.0", visible=None, seen=0):
        def start_nvml():
            if nvml:
                raise pynvml.NVMLError(nvml)

        def start_cuda():
            if complaint:
                raise RuntimeError(complaint)

        def is_available():
            if built_for and not seen:
                warnings.warn(f"CUDA initialization: {complaint}", stacklevel=1)
            return bool(seen)

        for name in files:
            (path := tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(files[name])
        monkeypatch.setattr(installation, "_ROOT", tmp_path / "root")
        monkeypatch.setattr(pynvml, "nvmlInit", start_nvml)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: cards)
        monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "570.86")
        monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: cuda)
        monkeypatch.setattr(torch.version, "cuda", built_for)
        monkeypatch.setattr(torch.cuda, "init", start_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)  # torch asks NVML for this.
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return build


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({}, r"8 NVIDIA GPUs.*\(570.86, for CUDA 12.8\) is too old.*CUDA 13.0.*to 580 or later.*whl/cu126"),
        ({"seen": 8}, "too old"),
        ({"cuda": 11040, "built_for": "12.6"}, r"to 525 or later\."),
        ({"nvml": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "files": DEVICE_FILES}, "2 NVIDIA GPUs.*Restart"),
        ({"nvml": pynvml.NVML_ERROR_NO_PERMISSION, "files": DEVICE_FILES}, "Join the group"),
        ({"complaint": NO_DRIVER, "nvml": NO_LIBRARY, "files": PROC_FILES}, "1 NVIDIA GPU,.*--gpus all"),
        ({"complaint": NO_DRIVER, "nvml": NO_LIBRARY, "files": SLOT}, "no NVIDIA driver is loaded"),
        ({"complaint": NO_DEVICE, "nvml": NOT_LOADED, "files": SLOT}, "modprobe nvidia"),
        ({"complaint": UNEXPECTED.format("802: system not yet initialized"), "cuda": 13000}, "nvidia-fabricmanager"),
        ({"complaint": UNEXPECTED.format("803: system has unsupported display driver")}, "different versions"),
        ({"complaint": NO_DEVICE, "cuda": 13000, "visible": "9"}, "CUDA_VISIBLE_DEVICES=9 names none"),
        ({"complaint": "CUDA unknown error.\nMore", "cuda": 13000}, 'says "CUDA unknown error".*nvidia-smi'),
    ],
)
def test_cards_that_torch_cannot_use_are_an_error_with_the_cause_and_the_remedy(machine, state, message):
    machine(**state)
    for choice in ("auto", 0):
        with pytest.raises(kgtrain.InputError, match=f"{message}.*--device cpu, or parallel.devices=cpu"):
            devices.device_named(choice)
    assert devices.device_named("cpu") == devices.CPU


def test_a_build_with_code_for_none_of_the_cards_is_an_error(machine, monkeypatch):
    machine(complaint=None, cards=2, seen=2, nvml=NO_LIBRARY)
    card = SimpleNamespace(name="Tesla V100", uuid="", major=7, minor=0, total_memory=2**34)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    with pytest.raises(kgtrain.InputError, match=r"no code for GPU 0 \(Tesla V100, sm_70\).*Install.*--device cpu"):
        devices.device_named("auto")
    card.major = 9
    assert devices.device_named("auto") == torch.device("cuda", 0)


@pytest.mark.parametrize(
    "state",
    [
        {"visible": ""},
        {"visible": "-1"},
        {"visible": "", "built_for": None},
        {"cards": 0},
        {"nvml": NO_LIBRARY},
        {"nvml": NO_LIBRARY, "built_for": None},
        {"nvml": NOT_LOADED, "files": {"dev/nvidiactl": ""}},
        {"nvml": NO_LIBRARY, "files": SLOT | {"sys/bus/pci/devices/a/driver": "nouveau"}},
    ],
)
def test_without_cards_or_with_hidden_ones_the_cpu_is_taken_in_silence(machine, caplog, state):
    machine(**state)
    assert devices.device_named("auto") == devices.CPU
    assert not caplog.records


def test_a_cpu_build_says_once_that_the_cards_are_unused(machine, cli, small_data):
    machine(built_for=None)
    notes = cli("train", "--data", small_data, *settings("parallel.devices=auto")).err
    assert notes.count("leaves this machine's 8 NVIDIA GPUs unused") == 1


def test_every_command_stops_unless_it_is_told_to_use_the_cpu(machine, cli, small_data):
    run("train", "--data", small_data, *settings("parallel.devices=[1]"), "--out", "run", environment=SIMULATED)
    machine()
    asking = [("eval", "run"), ("predict", "run", "--head", "g0::0", "--relation", "r0"), ("compare", "run", "run")]
    training = [
        (command, "--data", small_data, *settings(f"parallel.devices={choice}"), "--out", f"{command} {choice}")
        for command in ("train", "tune")
        for choice in ("auto", "0")
    ]
    for command in (*asking, *training, ("check",), ("rerank", "run"), ("calibrate", "run"), ("report", "run")):
        assert "is too old" in cli(*command, status=2).err
    for command in asking:
        assert "GPU" not in cli(*command, "--device", "cpu").err
    assert "GPU" not in cli("train", "--data", small_data, *settings()).err


@pytest.fixture
def tools(monkeypatch, tmp_path):
    """A PATH with a make-believe gcc that ends with the given status, or with none."""

    def build(status, has_headers):
        if status is not None:
            (tmp_path / "gcc").write_text(f"#!/bin/sh\necho >> {tmp_path}/calls\nexit {status}\n")
            (tmp_path / "gcc").chmod(0o755)
        if has_headers:
            (tmp_path / "Python.h").touch()
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})

    return build


@pytest.mark.parametrize(
    ("status", "has_headers", "packages"),
    [
        (None, True, "gcc libc6-dev"),
        (None, False, "gcc libc6-dev python{0}-dev"),
        (1, False, "python{0}-dev"),
        (1, True, "gcc libc6-dev"),
    ],
)
def test_missing_build_tools_are_named_by_their_packages(tools, status, has_headers, packages):
    tools(status, has_headers)
    assert f"`apt install {packages.format(sysconfig.get_python_version())}`" in devices.missing_build_tools()


def test_the_tools_are_tried_once(tools, tmp_path):
    tools(0, True)
    assert [devices.missing_build_tools() for _ in range(3)] == [None] * 3
    assert (tmp_path / "calls").read_text() == "\n"


def test_a_wrong_cc_is_named_and_simulated_cards_need_no_tools(tools, monkeypatch):
    tools(0, True)
    monkeypatch.setenv("CC", "absent-cc")
    assert "CC=absent-cc names none" in devices.missing_build_tools()
    _forget()
    monkeypatch.setenv("KGTRAIN_ACCELERATOR", "simulated_gpu")
    assert devices.missing_build_tools() is None


def test_without_the_tools_the_reference_runs_after_one_warning(tools, monkeypatch, caplog):
    tools(None, True)
    monkeypatch.setattr(kernels, "Kernels", lambda device, bf16: "reference")
    assert [kernels.select_kernels(torch.device("cuda", 0)) for _ in range(2)] == ["reference"] * 2
    assert ["apt install gcc" in record.getMessage() for record in caplog.records] == [True]
