import importlib.util
import re

import pytest
from support import ROOT, run

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
SCRIPT = ("-m", "triton_cases")


def test_every_kernel_and_whole_blocks_match_the_reference_when_interpreted(small_data):
    finished = run("interpret", small_data, module=SCRIPT, environment={"TRITON_INTERPRET": "1"}, fresh=True)
    assert finished.out == "28\n"


@pytest.mark.parametrize("capability", [80, 90])
def test_every_variant_compiles(small_data, cache, capability):
    kept = {"TRITON_CACHE_DIR": str(cache.mkdir("triton"))}  # Triton builds a kernel again when its source changes.
    compiled = run("compile", small_data, capability, module=SCRIPT, environment=kept, fresh=True).out.split()
    launched = "".join(path.read_text() for path in (ROOT / "kgtrain/kernels/gpu").glob("*.py"))
    assert set(compiled) == {f"kgtrain.kernels.gpu.{name}" for name in re.findall(r"launch\(\s*(\w+\.\w+),", launched)}
