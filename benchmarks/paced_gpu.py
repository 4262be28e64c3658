"""The tests' simulated cards, with rounds of as many steps as real cards would take between two barriers.

Rounds last about a second. A simulated card takes one step in that time, and no row would ever be stale.
"""

from simulated_gpu import ACCELERATOR  # noqa: F401

from kgtrain.training import loop, sampler

loop.ROUND_SECONDS = 1e9
sampler._STEPS_PER_BLOCK = 32  # No round of these runs is longer, and drawing more takes the host seconds.
