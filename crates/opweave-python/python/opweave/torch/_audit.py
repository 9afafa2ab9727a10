"""Whether a module does nothing but return its result.

Later stages can skip such a *sealed* module in one step. Any other, such as one that keeps an
auxiliary loss in an attribute or fills a cache, has to be replayed operation by operation.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import nn

from opweave.torch._holders import holders
from opweave.torch._numbering import Numbering
from opweave.torch._tape import find_tensors


class Audit:
    """Compares the world before one call of a module, made on tape, with the world after it."""

    def __init__(self, module: nn.Module, numbering: Numbering) -> None:
        self._module, self._numbering = module, numbering
        self._attributes = _attributes(module)
        self._holders = [self._count(number) for number in range(len(numbering.tensors))]

    def finds_sealed(self, result: list[Any]) -> bool:
        """`result` is in a list, so that no variable adds to its holders."""
        numbering, first_new = self._numbering, len(self._holders)
        returned = self._numbers_in(result[0])
        for number in range(len(numbering.tensors)):
            if number >= first_new and numbering.is_outside(number):
                if numbering.is_changed(number):
                    return False
            else:
                before = self._holders[number] if number < first_new else 0
                if self._count(number) > before + returned[number]:
                    return False
        return _attributes(self._module) == self._attributes

    def _count(self, number: int) -> int:
        # Ghosts have no holders, and refuse to be asked.
        with torch._C.DisableTorchFunction():
            return holders(self._numbering.tensors, number)

    def _numbers_in(self, result: Any) -> Counter[int | None]:
        found: list[torch.Tensor] = []
        find_tensors([result], found)
        # Hugging Face's outputs hold each tensor twice: as an item and as an attribute.
        if isinstance(result, dict):
            find_tensors(getattr(result, "__dict__", {}).values(), found)
        return Counter(map(self._numbering.known, found))


def _attributes(module: nn.Module) -> list[Any]:
    def summary(value: Any) -> Any:
        if isinstance(value, int | float | str):
            return repr(value)
        return id(value), len(value) if isinstance(value, list | dict | set) else 0

    return [{key: summary(value) for key, value in vars(one).items()} for one in module.modules()]
