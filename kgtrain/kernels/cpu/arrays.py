"""Tensors as the NumPy arrays that numba takes."""

import numpy as np
from torch import Tensor

# Stands for an argument that is left out. None would need a compilation of its own.
NO_ROWS = np.empty((0, 0), np.float32)


def arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.numpy() for tensor in tensors]
