"""Finds the calls of a later stage on the tape that it was sent."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property
from typing import Any

import torch

from opweave.torch import _tape


class Replay:
    """Calls may come in another order than on the tape, as in a loop over a set of strings."""

    def __init__(self, tape: list[Any]) -> None:
        self._tape = tape
        # The next one last.
        self.pending = tape[::-1]
        # Tensors that were taken for others, which the same call gave from the same arguments.
        self.confused: set[Any] = set()

    def take(self, call: str, numbers: list[int | None]) -> list[Any] | None:
        """The entry of a call whose tensors have these numbers, as far as they have any yet."""
        if self.pending and self.pending[-1][0] == call and self.pending[-1][1] == numbers:
            return self.pending.pop()
        places = [at for at, entry in enumerate(self.pending) if entry[0] == call][::-1]
        for key in (lambda number: number, lambda number: self._origins.get(number, number)):
            for at in places:
                pairs = list(zip(numbers, self.pending[at][1], strict=True))
                if all(ours is None or key(ours) == key(theirs) for ours, theirs in pairs):
                    unequal = (pair for pair in pairs if pair[0] not in (None, pair[1]))
                    self.confused.update(number for pair in unequal for number in pair)
                    return self.pending.pop(at)
        return None

    def has_skipped(self, unit: int) -> bool:
        """Whether a sealed call of this unit is still to come."""
        calls = (entry[0] for entry in self.pending if entry[2] != _tape.RUN)
        return any(call.startswith(f"{unit}(") for call in calls)

    @cached_property
    def _origins(self) -> dict[int, Hashable]:
        origins: dict[int, Hashable] = {}
        for call, numbers, result, _ in self._tape:
            made: list[Any] = []
            if result != _tape.RUN:
                _tape.read(result, made.append, torch.device("cpu"))
            origin = hash((call, *(origins.get(number, number) for number in numbers)))
            for place, number in enumerate(made):
                if type(number) is int and number not in numbers:
                    origins.setdefault(number, (origin, place))
        return origins
