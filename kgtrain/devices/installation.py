"""What is wrong with a machine's driver or build tools, and how to put it right."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import pynvml
import torch

from kgtrain.console import counted

_ROOT = Path("/")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
# By CUDA's major version. A driver runs every minor version of the major one that it supports.
_OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}
_MISMATCH = (
    "the NVIDIA driver's kernel module and its libraries are of different versions, as they are after an update. "
    "Restart the machine, and see that LD_LIBRARY_PATH leads to no other libcuda.so."
)
_NO_LIBRARIES = (
    "the NVIDIA driver's libraries or devices are out of this process's reach. Start a container with its cards "
    "(`docker run --gpus all`), or install the whole driver, so that `nvidia-smi` works."
)
_NOT_LOADED = "no NVIDIA driver is loaded. Install one, or load it with `modprobe nvidia`, so that `nvidia-smi` works."
_BY_NVML_ERROR = {
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: _MISMATCH,
    pynvml.NVML_ERROR_NO_PERMISSION: "this user may not open /dev/nvidia*. Join the group that owns those files.",
}
_BY_CUDA_ERROR = {
    "Error 802": "the switches between the cards are not ready. Start nvidia-fabricmanager, of the driver's version.",
    "Error 803": _MISMATCH,
    "Error 804": _MISMATCH,
    "forked subprocess": "this process was forked from one that had started CUDA. Start it with `spawn`.",
    "Found no NVIDIA driver": _NO_LIBRARIES,
}


class Hardware(NamedTuple):
    """The machine's NVIDIA cards, whatever torch makes of them."""

    cards: int
    driver: str | None = None
    cuda: tuple[int, int] | None = None  # the latest version that the driver runs
    failure: int | None = None  # NVML's code, if it does not start


def are_cards_hidden() -> bool:
    """Whether the user has told CUDA to show none."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip() in ("", "-1")


def find_hardware() -> Hardware:
    try:
        pynvml.nvmlInit()
        cards, driver = pynvml.nvmlDeviceGetCount(), pynvml.nvmlSystemGetDriverVersion()
        cuda = pynvml.nvmlSystemGetCudaDriverVersion() if cards else 0
    except pynvml.NVMLError as error:
        return Hardware(_cards_in_files() or _cards_without_driver(), failure=error.value)
    return Hardware(cards, driver, (cuda // 1000, cuda % 1000 // 10))


def _cards_in_files() -> int:
    devices = [path for path in _ROOT.glob("dev/nvidia*") if re.fullmatch(r"nvidia\d+", path.name)]
    return len(devices or list(_ROOT.glob("proc/driver/nvidia/gpus/*")))


def _cards_without_driver() -> int:
    """One that has another driver, such as nouveau or vfio, is not meant for CUDA."""

    def is_one(slot: Path) -> bool:
        try:
            vendor, kind = ((slot / name).read_text().strip() for name in ("vendor", "class"))
        except OSError:
            return False
        return vendor == _NVIDIA_VENDOR and kind.startswith(_DISPLAY_CLASS) and not (slot / "driver").exists()

    return sum(map(is_one, _ROOT.glob("sys/bus/pci/devices/*")))


def why_cuda_fails(hardware: Hardware, complaint: str | None = None) -> str:
    """The cause and the remedy, where a CUDA build of torch cannot use the cards. `complaint` is torch's own."""
    cards = counted(hardware.cards, "NVIDIA GPU") if hardware.cards else "an NVIDIA GPU"
    cause = _cause(hardware, (complaint or _complaint_of_torch()).strip())
    return f"this machine has {cards}, but torch {torch.__version__} cannot start CUDA: {cause}"


def _complaint_of_torch() -> str:
    try:
        torch.cuda.init()  # Unlike `is_available`, this gives the reason each time.
    except (RuntimeError, AssertionError) as error:
        return str(error)
    return "it finds no card"


def _cause(hardware: Hardware, complaint: str) -> str:
    if hardware.failure in _BY_NVML_ERROR:
        return _BY_NVML_ERROR[hardware.failure]
    if known := next((cause for sign, cause in _BY_CUDA_ERROR.items() if sign in complaint), None):
        return _NOT_LOADED if known is _NO_LIBRARIES and not (hardware.driver or _cards_in_files()) else known
    if "too old" in complaint:
        return _old_driver(hardware)
    if hardware.failure in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
        return _NO_LIBRARIES if _cards_in_files() else _NOT_LOADED
    if hardware.cuda and hardware.cuda[0] < _major_of_torch():
        return _old_driver(hardware)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) and "No CUDA GPUs" in complaint:
        return f"CUDA_VISIBLE_DEVICES={visible} names none of the cards. Unset it, or choose from `nvidia-smi -L`."
    first_line = complaint.partition("\n")[0].rstrip(".")
    return f'it says "{first_line}". See that `nvidia-smi` works, run `nvidia-modprobe -u`, or restart the machine.'


def _major_of_torch() -> int:
    return int((torch.version.cuda or "0").partition(".")[0])


def _old_driver(hardware: Hardware) -> str:
    oldest = _OLDEST_DRIVERS.get(_major_of_torch())
    found = " ({}, for CUDA {}.{})".format(hardware.driver, *hardware.cuda) if hardware.cuda else ""
    cause = f"the NVIDIA driver{found} is too old for this build, which is for CUDA {torch.version.cuda}."
    remedy = f"Update the driver to {oldest} or later" if oldest else "Update the driver"
    if _major_of_torch() > 12 and (not hardware.cuda or hardware.cuda[0] == 12):
        remedy += (
            ", or install a build for CUDA 12, as with "
            "`pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126`"
        )
    return f"{cause} {remedy}."


def why_triton_cannot_build() -> str | None:
    """Triton compiles a small C module before its first launch. This looks for the tools where Triton does."""
    compiler = os.environ.get("CC", "gcc" if shutil.which("gcc") else "clang")
    # Debian's own scheme names a folder under /usr/local, where no headers are.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = Path(sysconfig.get_paths(scheme=scheme)["include"])
    has_compiler, has_headers = bool(shutil.which(compiler)), (headers / "Python.h").is_file()
    # The compiler may find Python.h elsewhere, or lack the C library's headers.
    if has_compiler and _finds_headers(compiler, headers):
        return None
    python, lacks = "python{}.{}".format(*sys.version_info), []
    if not has_compiler and "CC" in os.environ:
        return f"Triton needs a C compiler, and CC={compiler} names none. Unset CC, or set it to the path of gcc."
    if not has_compiler or has_headers:
        what = f"the C library's headers for {compiler}" if has_compiler else "a C compiler"
        lacks.append((what, "gcc libc6-dev", "gcc glibc-devel"))
    if not has_headers:
        lacks.append((f"Python.h (in {headers})", f"{python}-dev", f"{python}-devel"))
    things, debian, fedora = zip(*lacks, strict=True)
    return (
        f"Triton needs {' and '.join(things)}, which this machine lacks. Run `apt install {' '.join(debian)}` on "
        f"Debian or Ubuntu, or `dnf install {' '.join(fedora)}` on RHEL or Fedora."
    )


def _finds_headers(compiler: str, headers: Path) -> bool:
    command = [compiler, "-E", f"-I{headers}", "-x", "c", "-"]
    try:
        return not subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True, check=False).returncode
    except OSError:
        return False
