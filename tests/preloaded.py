"""What the server in `forked.py` does once for all its processes. Nothing here may start a thread."""

import importlib

from numba.core.registry import cpu_target

for name in ("kgtrain.cli", "kgtrain.api.training", "kgtrain.api.trained_model", "kgtrain.kernels.cpu"):
    importlib.import_module(name)
cpu_target.target_context.refresh()
