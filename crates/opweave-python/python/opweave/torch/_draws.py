"""Gives microbatches the random numbers that their rows had when they ran together."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import Any

import torch


class Draws:
    """One check's, on one rank. Part 0 is the microbatches together, and runs first."""

    def __init__(self) -> None:
        # Whether a part has drawn something that the whole did not.
        self.is_unmatched = False
        # By the line that draws, and then by shape. Repeats get the same, as in a loop over rows.
        self._whole: dict[Hashable, dict[torch.Size, torch.Tensor]] = {}
        # How much of each of those each part has taken.
        self._taken: dict[Hashable, dict[int, int]] = {}

    def __bool__(self) -> bool:
        return bool(self._whole)

    def repeat(self, part: int, name: str, args: tuple[Any, ...], drawn: torch.Tensor) -> None:
        """Overwrites what has just been drawn."""
        bounds = [one for one in args if type(one) is int] if "randint" in name else []
        line = name, _caller(), *bounds
        values = drawn.data
        if part == 0:
            whole = self._whole.setdefault(line, {})
            values.copy_(whole.setdefault(drawn.shape, values.clone()))
        elif (own := self._share(part, line, drawn.shape)) is not None:
            values.copy_(own)
        else:
            self.is_unmatched = True

    def _share(self, part: int, line: Hashable, shape: torch.Size) -> torch.Tensor | None:
        drawn = self._whole.get(line, {})
        if shape in drawn:
            return drawn[shape]
        for larger, whole in drawn.items():
            dims = [at for at in range(len(shape)) if shape[at : at + 1] != larger[at : at + 1]]
            if len(dims) == 1 and len(larger) == len(shape):
                taken = self._taken.setdefault((line, larger), {})
                taken[part] = size = shape[dims[0]]
                start = sum(theirs for earlier, theirs in taken.items() if earlier < part)
                if start + size <= larger[dims[0]]:
                    return whole.narrow(dims[0], start, size)
        return None


def _caller() -> Hashable:
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _OURS:
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


_OURS = ("torch", "opweave")
