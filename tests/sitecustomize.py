"""Python imports this in each process that the tests start. It makes them start and end sooner."""

import atexit
import gc
import sys

# Importing torch creates so many objects that collecting garbage among them, then and at the exit, takes a second.
gc.set_threshold(100_000)
atexit.register(gc.freeze)


class WithoutOptionalImports:
    """pyarrow and numba import these where they are installed. kgtrain must work without them."""

    def find_spec(self, name, path=None, target=None):
        if name in ("pandas", "scipy"):
            raise ModuleNotFoundError(name, name=name)


sys.meta_path.insert(0, WithoutOptionalImports())
