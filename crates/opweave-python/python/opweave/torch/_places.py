"""Where Python keeps state: dicts, lists, variables and generators, behind one interface."""

from __future__ import annotations

import json
import operator
import random
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

# The value of a slot that is not there.
MISSING: Any = object()
NUMBERS = (bool, int, float)
PLAIN = (*NUMBERS, str, type(None))

# Only so many items at the end of a list are looked at in each call.
LONGEST = 1024


class Place:
    """An object that holds values under keys. `path` names it alike on all ranks."""

    def __init__(self, holder: Any, path: str) -> None:
        self.holder, self.path = holder, path

    def read(self) -> dict[Any, Any]:
        raise NotImplementedError

    def write(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    def view(self) -> Iterable[Any]:
        """Gives the present values whenever it is iterated."""
        return self

    def name(self, key: Any) -> str:
        return self.path if key is None else f"{self.path}.{key}"

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read().values())


class Change(NamedTuple):
    place: Place
    key: Any
    old: Any
    new: Any

    @property
    def slot(self) -> Hashable:
        return id(self.place.holder), self.key

    @property
    def name(self) -> str:
        return self.place.name(self.key)

    @property
    def topic(self) -> str:
        """The name, but the same for all keys that look like data, of which there is no end."""
        key = self.key
        is_name = key is None or (type(key) is str and key.replace("_", "").isalpha())
        return self.name if is_name else f"{self.place.path}.*"


class Items(Place):
    """A dict, such as that of an object's attributes. A subclass's own methods are never run."""

    def read(self) -> dict[Any, Any]:
        return dict(dict.items(self.holder))

    def write(self, key: Any, value: Any) -> None:
        kind: Any = OrderedDict if isinstance(self.holder, OrderedDict) else dict
        if value is not MISSING:
            kind.__setitem__(self.holder, key, value)
        elif dict.__contains__(self.holder, key):
            kind.__delitem__(self.holder, key)

    def view(self) -> Iterable[Any]:
        return dict.values(self.holder)

    def name(self, key: Any) -> str:
        # Hooks are numbered by a counter that differs between the ranks.
        portable = type(key) is str or (type(key) is int and not self.path.endswith("hooks"))
        return f"{self.path}.{key if portable else '*'}"


class Globals(Items):
    """Some variables of a Python module."""

    def __init__(self, holder: Any, path: str) -> None:
        super().__init__(holder, path)
        self.keys: list[str] = []

    def read(self) -> dict[Any, Any]:
        return {key: self.holder[key] for key in self.keys if key in self.holder}

    def view(self) -> Iterable[Any]:
        return self

    def __iter__(self) -> Iterator[Any]:
        return map(self.holder.get, self.keys)


class Attributes(Place):
    """Those of a class, or of the current thread in a `threading.local`."""

    def read(self) -> dict[Any, Any]:
        return dict(vars(self.holder))

    def write(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            setattr(self.holder, key, value)
        elif key in self.read():
            delattr(self.holder, key)

    def view(self) -> Iterable[Any]:
        return vars(self.holder).values() if isinstance(self.holder, type) else self


class Slots(Attributes):
    """Some attributes: an object's `__slots__`, a class's numbers, or a closure's variable."""

    def __init__(self, holder: Any, path: str, keys: list[str]) -> None:
        super().__init__(holder, path)
        self._keys = keys

    def name(self, key: Any) -> str:
        return self.path if key == "cell_contents" else super().name(key)

    def view(self) -> Iterable[Any]:
        return self

    def __iter__(self) -> Iterator[Any]:
        try:
            return iter([getattr(self.holder, key, MISSING) for key in self._keys])
        except ValueError:
            return iter(())

    def read(self) -> dict[Any, Any]:
        try:
            found = {key: getattr(self.holder, key, MISSING) for key in self._keys}
        except ValueError:  # An empty cell.
            return {}
        return {key: value for key, value in found.items() if value is not MISSING}


class Context(Place):
    """A `ContextVar`. Nothing can unset one, so it is left as it is."""

    def read(self) -> dict[Any, Any]:
        value = self.holder.get(MISSING)
        return {} if value is MISSING else {None: value}

    def write(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            self.holder.set(value)


class Content(Place):
    """A list, a deque or a set, as one tuple. A list may be without its first items."""

    def __init__(self, holder: Any, path: str, skipped: int = 0) -> None:
        super().__init__(holder, path)
        self._skipped = skipped

    def read(self) -> dict[Any, Any]:
        return {None: tuple(self.holder[self._skipped :] if self._skipped else self.holder)}

    def write(self, key: Any, value: Any) -> None:
        if isinstance(self.holder, list):
            self.holder[self._skipped :] = value
        else:
            self.holder.clear()
            (self.holder.update if isinstance(self.holder, set) else self.holder.extend)(value)

    def view(self) -> Iterable[Any]:
        return self if self._skipped else self.holder

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read()[None])


class Encoded(Place):
    """State that is kept out of Python's sight, as a string."""

    _last = ""

    def encode(self) -> str:
        raise NotImplementedError

    def read(self) -> dict[Any, Any]:
        # The same object for as long as nothing changes, since views are compared by identity.
        if (now := self.encode()) != self._last:
            self._last = now
        return {None: self._last}


class Generator(Encoded):
    """A source of random numbers: Python's, NumPy's or torch's."""

    def encode(self) -> str:
        source = self.holder
        if isinstance(source, random.Random):
            return json.dumps(source.getstate())
        if isinstance(source, torch.Generator):
            return bytes(source.get_state().tolist()).hex()
        state = source.state if hasattr(source, "state") else source.get_state(legacy=False)
        return json.dumps(state, default=lambda array: array.tolist())

    def write(self, key: Any, value: Any) -> None:
        source = self.holder
        if isinstance(source, random.Random):
            version, words, spare = json.loads(value)
            source.setstate((version, tuple(words), spare))
        elif isinstance(source, torch.Generator):
            state = list(bytes.fromhex(value))
            source.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
        elif hasattr(source, "state"):
            source.state = json.loads(value)
        else:
            source.set_state(json.loads(value))


class Array(Encoded):
    """A small NumPy array."""

    def encode(self) -> str:
        return self.holder.tobytes().hex()

    def write(self, key: Any, value: Any) -> None:
        array = self.holder
        array[...] = type(array)(array.shape, array.dtype, bytes.fromhex(value))


class Position(Encoded):
    """How far an iterator has come. It cannot be set back."""

    def encode(self) -> str:
        frame = getattr(self.holder, "gi_frame", None)
        values = frame.f_locals.values() if frame else ()
        numbers = [value for value in values if type(value) in PLAIN]
        return f"{self.holder!r} {operator.length_hint(self.holder)} {numbers}"

    def write(self, key: Any, value: Any) -> None:
        pass


def same(one: Any, other: Any) -> bool:
    """Whether no code could tell that a slot has gone from `one` to `other`."""
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) is tuple:
        return len(one) == len(other) and all(map(same, one, other))
    return type(one) in PLAIN and one == other
