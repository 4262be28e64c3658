"""How rows and gradients pass between a worker and the tables, as far as its loop over steps has to know."""

from torch import Tensor

from kgtrain.devices.cuda_runtime import Recorder
from kgtrain.kernels import Kernels
from kgtrain.tables.store import RowStore, TableData
from kgtrain.training.replay import BlockReplay, Launches, RunBlock, Steps


class Transport:
    """This one carries nothing: the worker updates the rows in place. `parallel` has the others."""

    # Steps past the worker's last may be taken too, and must then change no row.
    takes_idle_steps = False
    # It leaves the gradients of frozen rows out, so the step need not.
    skips_frozen_rows = False

    def store(self, table: str, data: TableData, kernels: Kernels) -> RowStore:
        """`kernels` are those of the device that `data` is on."""
        return RowStore(data, kernels)

    def block_steps(self, longest: int) -> int:
        """How many steps to draw at once, where the sampler would draw this power of two."""
        return longest

    def runner(self, work: Steps, recorder: Recorder | None, longest: int, launches: Launches) -> RunBlock:
        return BlockReplay(work, recorder, longest) if recorder else launches

    def carried(self, steps: Tensor, is_real: Tensor) -> Tensor:
        """(K,) those of a block's real steps that there is room for, once the stores have been told of it."""
        return is_real

    def make_room(self, steps: range) -> range:
        """After these steps: those that were not carried. They fit now, but the worker must warm up again."""
        return range(0)

    def flush(self) -> dict[str, float]:
        """Once the stores are flushed: wait until every gradient is applied. Gives what was measured meanwhile."""
        return {}
