"""Counting the scores that are ahead of an answer's."""

from typing import Any

from kgtrain.kernels.reference import Kernels


def count_ahead(kernels: Kernels, *arguments: Any) -> Any:
    return Kernels.count_ahead(kernels, *arguments)
