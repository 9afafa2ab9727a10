"""The ways that a model goes by its tensors' values, as in `if x.max() > 50`.

Behind such a branch, rows may depend on each other for some data only. So a module that reads
values is listened to in every step, and a way that it has not gone before is checked. A compiled
one is not listened to, but a new way mostly has torch compile a new graph, which is as telling.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

READS = {"__bool__", "item", "__float__", "__int__"}


class Branches:
    """Of one microbatch in one stage."""

    def __init__(self, ways: set[str]) -> None:
        self._ways, self.reads = ways, 0
        # The functions that have read a value, and have made no operation since.
        self.open: set[CodeType] = set()

    def note(self, name: str, result: Any) -> None:
        """A way is an answer of yes or no, or else the line that the function goes on at."""
        frame = _caller()
        place = f"{frame.f_globals.get('__name__')}:{frame.f_lineno}"
        if frame.f_code in self.open:
            self.open.remove(frame.f_code)
            self._ways.add(place)
        if name in READS:
            self.reads += 1
            if type(result) is bool:
                self._ways.add(f"{place} {result}")
            else:
                self.open.add(frame.f_code)


def pairs_to_check(
    taken: Iterable[tuple[int, list[str]]], present: list[int]
) -> list[tuple[int, ...]]:
    """Microbatches that show all the ways, each beside one that went otherwise if any did."""
    takers: dict[str, set[int]] = {}
    for number, ways in taken:
        for way in ways if number in present else ():
            takers.setdefault(way, set()).add(number)
    pairs: set[tuple[int, int]] = set()
    for _, numbers in sorted(takers.items()):
        wanted = 2 if len(numbers) == len(present) else 1
        if not any(len(numbers.intersection(pair)) == wanted for pair in pairs):
            first = min(numbers)
            other = min((one for one in present if one != first), key=numbers.__contains__)
            pairs.add((min(first, other), max(first, other)))
    return sorted(pairs)


def _caller() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame
