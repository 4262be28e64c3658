"""AdamW for small fits. torch's own class would first import its compiler, which takes longer than most of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

_ADAM_OPTIONS: dict[str, Any] = {"amsgrad": False, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "maximize": False}


class AdamW:
    def __init__(self, weights: Sequence[Tensor], decay: float = 0.0) -> None:
        self._weights, self._decay = [each.requires_grad_() for each in weights], decay
        self._means, self._squares = ([torch.zeros_like(each) for each in weights] for _ in range(2))
        self._steps = [torch.zeros(()) for _ in weights]

    def step(self, loss: Tensor, rate: float) -> None:
        self.apply(torch.autograd.grad(loss, self._weights), rate)

    def apply(self, grads: Sequence[Tensor], rate: float) -> None:
        state = self._weights, list(grads), self._means, self._squares
        with torch.no_grad():
            adamw(*state, [], self._steps, fused=True, lr=rate, weight_decay=self._decay, **_ADAM_OPTIONS)
