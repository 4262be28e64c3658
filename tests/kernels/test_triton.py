import importlib.util
import re

import pytest
from support import ROOT, run

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
SCRIPT = ("-m", "triton_cases")


def kernels_in_source():
    launching = "".join(path.read_text() for path in (ROOT / "kgtrain/kernels/gpu").glob("*.py"))
    return sorted(set(re.findall(r"launch\(\s*(\w+\.\w+),", launching)))


def test_every_kernel_and_whole_blocks_match_the_reference_when_interpreted(small_data):
    found = run("interpret", small_data, module=SCRIPT, environment={"TRITON_INTERPRET": "1"}, fresh=True).json
    assert not found["mismatches"], "\n\n".join(f"{case}\n{how}" for case, how in found["mismatches"].items())
    assert found["kernels"] == kernels_in_source()


@pytest.mark.parametrize("capability", [80, 90])
def test_every_variant_compiles_and_fits_a_card(small_data, cache, capability):
    kept = {"TRITON_CACHE_DIR": str(cache.mkdir("triton"))}  # Triton builds a kernel again when its source changes.
    kept["TRITON_DISABLE_LINE_INFO"] = "1"  # It takes time, and is only for a profiler.
    found = run("compile", small_data, capability, module=SCRIPT, environment=kept, fresh=True).json
    assert found["kernels"] == kernels_in_source()
    assert found["built_late"] == []  # Loading a kernel could spoil the graph that is being recorded.
    assert found["spilling"] == []
    assert found["shared_bytes"] <= 48 * 1024  # Every card gives a program this much.
