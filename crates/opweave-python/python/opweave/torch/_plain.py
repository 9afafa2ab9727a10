"""Small helpers on plain values."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from opweave._errors import UsageError

Item = TypeVar("Item")


def check_count(name: str, number: object) -> None:
    if type(number) is not int or number < 1:
        raise UsageError(f"`{name}` must be a whole number from 1 up, not {number!r}")


def listed(names: Iterable[str]) -> list[str]:
    """One name may stand for a list of it."""
    return [names] if isinstance(names, str) else list(names)


def filled(items: Iterable[Item], size: Callable[[Item], int], room: int) -> list[list[Item]]:
    """The items in order, in lists of at most `room`. A larger item has a list to itself."""
    lists: list[list[Item]] = []
    free = -1
    for item in items:
        if (needed := size(item)) > free:
            lists.append([])
            free = room
        lists[-1].append(item)
        free -= needed
    return lists
