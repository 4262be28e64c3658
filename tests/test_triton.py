import importlib.util
import re

import pytest
from support import ROOT, run

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
SCRIPT = ("-m", "triton_cases")


def test_every_kernel_and_a_whole_step_match_the_reference_when_interpreted(small_data):
    assert run("interpret", small_data, module=SCRIPT, environment={"TRITON_INTERPRET": "1"}).out == "12\n"


def test_every_kernel_compiles_for_sm_90(tmp_path):
    compiled = run("compile", module=SCRIPT, environment={"TRITON_CACHE_DIR": str(tmp_path)}).out.split()
    assert set(compiled) == {
        f"kgtrain.kernels.gpu.{path.stem}.{name}"
        for path in (ROOT / "kgtrain/kernels/gpu").glob("*.py")
        for name in re.findall(r"@triton.jit\ndef ([a-z]\w*)", path.read_text())
    }
