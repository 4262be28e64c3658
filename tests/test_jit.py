"""numba's cache across an upgrade."""

import shutil
from pathlib import Path

import pytest
from support import run

from kgtrain import jit

KERNEL = """
from kgtrain.helpers import offset
from kgtrain.jit import kernel

@kernel
def shifted(number):
    return number + offset()
"""
HELPER = """
from kgtrain import constants
from kgtrain.jit import helper

@helper
def offset():
    return {}
"""
# The forked process has imported the real package already.
PROGRAM = """
import sys
for name in [name for name in sys.modules if name.partition(".")[0] == "kgtrain"]:
    del sys.modules[name]
sys.path.insert(0, "site")
from kgtrain.shifting import shifted
print(shifted(1), "cached" if shifted.stats.cache_hits else "compiled")
"""


@pytest.mark.parametrize(
    ("file", "text"), [("helpers", HELPER.format(200)), ("constants", "OFFSET = 200")], ids=["helper", "constant"]
)
def test_a_kernel_is_compiled_again_only_when_a_file_that_it_imports_has_changed(file, text):
    (package := Path("site/kgtrain")).mkdir(parents=True)
    shutil.copy(jit.__file__, package)

    def output_with(**sources):
        for name, source in sources.items():
            (package / f"{name}.py").write_text(source)
        return run(PROGRAM, module=("-c",)).out

    first = {
        "__init__": "",
        "shifting": KERNEL,
        "helpers": HELPER.format("constants.OFFSET"),
        "constants": "OFFSET = 10",
    }
    assert output_with(**first) == "11 compiled\n"
    assert output_with(unrelated="") == "11 cached\n"
    assert output_with(**{file: text}) == "201 compiled\n"
