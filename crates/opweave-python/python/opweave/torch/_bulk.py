"""Containers that are too large to look at in each call, such as a vocabulary.

One copy of each shows at an attempt's end whether it has changed. One that has is set back, and
*followed* from then on like any small one.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import Any


class Bulk:
    """A set or a deque."""

    def __init__(self, holder: Any, path: str) -> None:
        self.holder, self.path = holder, path
        self._kept: list[Any] = []

    def keep(self) -> None:
        """Before an attempt, since the script may have changed it."""
        if self.has_changed():
            self._copy()

    def has_changed(self) -> bool:
        # Lists compare by identity first, several times as fast as anything else does.
        try:
            return self._items() != self._kept
        except Exception:
            # Two items that are not the same object, such as tensors.
            return True

    def set_back(self) -> None:
        self.holder.clear()
        (self.holder.update if isinstance(self.holder, set) else self.holder.extend)(self._kept)

    def _items(self) -> list[Any]:
        return list(self.holder)

    def _copy(self) -> None:
        self._kept = list(self._items())


class BulkDict(Bulk):
    def set_back(self) -> None:
        kind: Any = OrderedDict if isinstance(self.holder, OrderedDict) else dict
        kind.clear(self.holder)
        for key, value in zip(self._keys, self._kept, strict=False):
            kind.__setitem__(self.holder, key, value)

    def _items(self) -> list[Any]:
        items = list(dict.values(self.holder))
        # That is where a new key goes.
        items.append(next(reversed(dict.keys(self.holder)), None))
        return items

    def _copy(self) -> None:
        self._keys, self._kept = list(dict.keys(self.holder)), self._items()


class BulkList(Bulk):
    """The first `length` items of a list. Its end, to which a model may append, is a place."""

    def __init__(self, holder: Any, path: str, length: int) -> None:
        super().__init__(holder, path)
        self._length = length

    def has_changed(self) -> bool:
        if len(self._kept) >= self._length:
            # Comparing whole lists needs no copy.
            self._kept[self._length :] = self.holder[self._length :]
        return super().has_changed()

    def set_back(self) -> None:
        self.holder[: self._length] = self._kept[: self._length]

    def _items(self) -> list[Any]:
        return self.holder
