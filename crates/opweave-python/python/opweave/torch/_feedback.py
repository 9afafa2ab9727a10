"""Statistics of a whole microbatch that flow back into its rows, as in `x / x.max().clamp(min=5)`.

Such a model may pass a check, and yet mix its rows for other data.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

_STATISTICS = {"max", "min", "amax", "amin", "mean", "median", "quantile", "std", "var", "norm"}


class Feedback:
    def __init__(self) -> None:
        # The value of each such statistic.
        self.values: list[float] = []
        self._sources = WeakIdKeyDictionary()

    def note(self, name: str, tensors: list[torch.Tensor], result: Any) -> None:
        if not isinstance(result, torch.Tensor) or not result.is_floating_point():
            return
        sources = [self._sources[one] for one in tensors if not one.dim() and one in self._sources]
        if result.dim():
            if any(one.dim() for one in tensors):
                self.values += map(float, sources)
        elif sources:
            self._sources[result] = sources[0]
        elif name in _STATISTICS:
            self._sources[result] = result.detach().clone()
