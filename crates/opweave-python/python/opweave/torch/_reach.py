"""The Python state that some code can reach, and whether it has changed.

The walk follows attributes, containers, closures, and the globals that functions name. It goes
into the user's own code and the packages that define the model, but into no other library.
"""

from __future__ import annotations

import argparse
import contextvars
import itertools
import random
import sys
import sysconfig
import threading
import types
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from functools import cache, cached_property, partial
from operator import is_
from typing import Any

import torch
from torch import nn

from opweave.torch import _places
from opweave.torch._code import Names, names_in
from opweave.torch._places import MISSING, PLAIN, Change, Place, same

# Dicts and sets with more items are taken to be data, such as a vocabulary.
_LARGEST = 4 * _places.LONGEST
_ARRAY_BYTES = 1 << 16
_INERT = frozenset((*PLAIN, bytes, complex, torch.dtype, torch.device, torch.Size, range))
_RECORDS = (nn.Module, types.SimpleNamespace, argparse.Namespace)
_ITERATORS = (types.GeneratorType, itertools.count, *map(type, map(iter, ([0], (0,), range(0)))))
# What is called without being named.
_IMPLICIT = (
    *("forward", "__call__", "__getattr__", "__getattribute__", "__setattr__", "__getitem__"),
    *("__setitem__", "__enter__", "__exit__", "__iter__", "__next__", "__iadd__"),
)


class Look:
    """What some places held at one moment."""

    def __init__(
        self, places: list[Place], contents: list[dict[Any, Any]], found: Mapping[str, Any]
    ) -> None:
        self.places, self.contents = places, contents
        # The tensors, functions and library objects that the walk ended at, by their paths.
        self.found = found
        views = [place.view() for place in places]
        # Most are a module's empty dicts of hooks, which need only be seen to be empty still.
        self._empty = [view for view in views if not view]
        self._views = [view for view in views if view]
        self.values = list(itertools.chain.from_iterable(self._views))

    def is_current(self) -> bool:
        now = list(itertools.chain.from_iterable(self._views))
        before = self.values
        return len(now) == len(before) and all(map(is_, now, before)) and not any(self._empty)

    def changes(self) -> list[Change]:
        if self.is_current():
            return []
        changes = []
        for place, old in zip(self.places, self.contents, strict=True):
            new = place.read()
            if len(new) != len(old) or not all(map(is_, new.values(), old.values())):
                for key in old | new:
                    was, value = old.get(key, MISSING), new.get(key, MISSING)
                    if not same(was, value):
                        changes.append(Change(place, key, was, value))
        return changes

    @cached_property
    def by_path(self) -> dict[str, Place]:
        return {place.path: place for place in self.places}

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {path: one for path, one in self.found.items() if isinstance(one, torch.Tensor)}

    @cached_property
    def has_generators(self) -> bool:
        return any(isinstance(place, _places.Generator) for place in self.places)

    def has(self, change: Change) -> bool:
        """Whether the slot that has changed is in one of these places."""
        return any(
            place.holder is change.place.holder
            and (not isinstance(place, _places.Globals) or change.key in place.keys)
            for place in self.places
        )


class Reach:
    """All that can be reached from `roots`. The first root that leads somewhere gives its name."""

    def __init__(self, roots: Mapping[str, Any], packages: Collection[str]) -> None:
        self._roots, self.packages = roots, packages
        self._base: Look | None = None
        self._seen: dict[int, Any] = {}
        self._names: Collection[str] = ()
        self._latest: Look | None = None
        self._steps = 0
        self._read: set[str] = set()
        self._updated: set[str] = set()

    def look(self) -> Look:
        if self._latest is None or not self._latest.is_current():
            self._latest = self._walk() if self._base is None else self._extend(self._base)
        return self._latest

    def refresh(self) -> None:
        """Between steps. Now and then it walks anew, to let go of what has been replaced."""
        if self._latest is not self._base and self._latest and self._base:
            self._steps += 1
            grown = len(self._latest.values) - len(self._base.values) > _places.LONGEST
            if grown or self._steps.bit_count() == 1:
                self._base = self._latest = None

    def is_tally(self, change: Change) -> bool:
        """Whether the code only ever adds to this slot, as in `calls += 1`, and never reads it."""
        updated = self._updated.intersection(change.name.split(".")[-2:])
        return bool(updated) and updated.isdisjoint(self._read)

    def _note(self, walk: _Walk) -> None:
        for names in walk.code:
            self._read |= names.read
            self._updated |= names.updated

    def _walk(self) -> Look:
        walk = _Walk(self.packages, {}, _IMPLICIT)
        for path, root in self._roots.items():
            walk.run(path, [(path, root)])
        self._seen, self._names = walk.seen, walk.names
        self._note(walk)
        self._base = Look(walk.places, [place.read() for place in walk.places], walk.found)
        return self._base

    def _extend(self, base: Look) -> Look:
        """Walks only what is new since the whole walk, which would take too long for each call."""
        walk = _Walk(self.packages, self._seen, self._names)
        found = dict(base.found)
        for change in base.changes():
            found.pop(change.name, None)
            walk.run(
                change.name.partition(".")[0], _entries(change.place, {change.key: change.new})
            )
        self._note(walk)
        places = base.places + walk.places
        return Look(places, [place.read() for place in places], found | walk.found)


class _Walk:
    def __init__(
        self, packages: Collection[str], known: dict[int, Any], names: Collection[str]
    ) -> None:
        self.places: list[Place] = []
        self.found: dict[str, Any] = {}
        self.seen: dict[int, Any] = {}
        self.code: list[Names] = []
        # The attributes that the code so far names. Only those of a class or a module are followed.
        self.names = set(names)
        self._packages, self._known, self._root = packages, known, ""
        self._queue: deque[tuple[str, Any]] = deque()
        self._namespaces: list[tuple[Any, set[str]]] = []
        self._globals: dict[tuple[str, int], _places.Globals] = {}
        self._taken: set[tuple[int, str]] = set()

    def run(self, root: str, entries: Iterable[tuple[str, Any]]) -> None:
        self._root = root
        self._queue.extend(entries)
        while self._queue:
            while self._queue:
                path, value = self._queue.popleft()
                key = id(value)
                if type(value) not in _INERT and key not in self.seen and key not in self._known:
                    self.seen[key] = value
                    self._visit(path, value)
            for namespace, followed in self._namespaces:
                new = sorted(self.names.intersection(vars(namespace)) - followed)
                followed.update(new)
                self._follow(namespace, new)

    def _visit(self, path: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            self.found[path] = value
        elif kind is types.FunctionType:
            self._function(path, value)
        elif issubclass(kind, type):
            for base in value.__mro__[1:2] + value.__bases__[1:]:
                self._queue.append((path, base))
            if self._enters(value.__module__):
                self.places.append(_places.Attributes(value, self._path_of(value)))
                self._namespaces.append((value, set()))
        elif issubclass(kind, types.ModuleType):
            if self._enters(value.__name__) or value.__name__ in (
                "random",
                "numpy",
                "numpy.random",
            ):
                self._namespaces.append((value, set()))
        elif kind in (types.MethodType, types.BuiltinMethodType) or "cython" in kind.__name__:
            self._parts(path, value, "__self__", "__func__")
        elif kind in (staticmethod, classmethod, property, cached_property, partial):
            self._parts(path, value, "__func__", "fget", "fset", "func", "args", "keywords")
        elif kind is types.CellType:
            self._add(_places.Slots(value, path, ["cell_contents"]))
        elif kind is contextvars.ContextVar:
            self._add(_places.Context(value, path))
        elif kind in (random.Random, torch.Generator):
            if value is not torch.default_generator:
                self.places.append(_places.Generator(value, path))
        elif kind.__module__.partition(".")[0] == "numpy":
            self._numpy(path, value)
        elif kind in _ITERATORS:
            if self._root == "model":
                self.places.append(_places.Position(value, path))
        else:
            self._object(path, value)

    def _object(self, path: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, tuple):
            items = enumerate(value[: _places.LONGEST])
            self._queue.extend((f"{path}.{index}", item) for index, item in items)
        elif issubclass(kind, dict) and dict.__len__(value) <= _LARGEST:
            self._add(_places.Items(value, path))
        elif issubclass(kind, list) or (issubclass(kind, set | deque) and len(value) <= _LARGEST):
            self._add(_places.Content(value, path))
        elif issubclass(kind, threading.local):
            self._add(_places.Attributes(value, path))
            return
        if issubclass(kind, _RECORDS) or self._enters(kind.__module__):
            self._queue.append((path, kind))
            if isinstance(attributes := getattr(value, "__dict__", None), dict):
                self._queue.append((path + "." * issubclass(kind, dict | list), attributes))
            members = (vars(base).items() for base in kind.__mro__)
            slots = [
                key
                for key, one in itertools.chain(*members)
                if type(one) is _SLOT and key[0] != "_"
            ]
            if slots:
                self._add(_places.Slots(value, f"{path}.", slots))
        elif kind.__module__ not in ("builtins", "collections"):
            self.found[path] = value

    def _function(self, path: str, function: Any) -> None:
        code = function.__code__
        self._parts(path, function, "__wrapped__")
        if not self._enters(function.__globals__.get("__name__", "")):
            self.found[path] = function
            return
        names = names_in(code)
        self.code.append(names)
        self.names.update(names.attributes)
        self._variables(function.__globals__, names.variables)
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        self._queue.extend((f"{path}.{name}", cell) for name, cell in cells)
        self._parts(path, function, "__defaults__", "__kwdefaults__", "__dict__")

    def _numpy(self, path: str, value: Any) -> None:
        if hasattr(value, "bit_generator"):
            self._parts(path, value, "bit_generator")
        elif hasattr(value, "get_state") or hasattr(value, "random_raw"):
            self.places.append(_places.Generator(value, path))
        elif type(value).__name__ == "ndarray":
            is_small = value.nbytes <= _ARRAY_BYTES
            if is_small and value.flags.writeable and value.dtype.kind in "biufc":
                self.places.append(_places.Array(value, path))

    def _follow(self, namespace: Any, names: list[str]) -> None:
        if isinstance(namespace, type) or not self._enters(namespace.__name__):
            path = self._path_of(namespace)
            self._queue.extend((f"{path}.{name}", vars(namespace)[name]) for name in names)
        else:
            self._variables(vars(namespace), names)

    def _variables(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        for name in names:
            if (id(namespace), name) not in self._taken:
                self._taken.add((id(namespace), name))
                place = self._globals.get((self._root, id(namespace)))
                if place is None:
                    path = f"{self._root}.<{namespace.get('__name__')}>"
                    place = _places.Globals(namespace, path + "'" * bool(self._known))
                    self._globals[self._root, id(namespace)] = place
                    self.places.append(place)
                place.keys.append(name)
                self._queue.append((place.name(name), namespace.get(name)))

    def _add(self, place: Place) -> None:
        self.places.append(place)
        self._queue.extend(_entries(place, place.read()))

    def _parts(self, path: str, value: Any, *names: str) -> None:
        self._queue.extend((f"{path}.{name}", getattr(value, name, None)) for name in names)

    def _path_of(self, namespace: Any) -> str:
        module = f"{namespace.__module__}:" if isinstance(namespace, type) else ""
        return f"{self._root}.<{module}{getattr(namespace, '__qualname__', namespace.__name__)}>"

    def _enters(self, module: Any) -> bool:
        package = str(module).partition(".")[0]
        return package in self._packages or _is_the_users(package)


_SLOT = types.MemberDescriptorType


def packages_of(model: nn.Module) -> frozenset[str]:
    """The libraries whose code is a part of the model."""
    classes = {kind for module in model.modules() for kind in type(module).__mro__}
    names = {kind.__module__.partition(".")[0] for kind in classes}
    return frozenset(names - {"torch", "opweave", *sys.stdlib_module_names})


def _entries(place: Place, content: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    if isinstance(place, _places.Content):
        # A set's order differs between processes, so its members have no names.
        items = () if isinstance(place.holder, set) else content[None]
        return [(f"{place.path}.{index}", item) for index, item in enumerate(items)]
    entries = []
    for index, (key, value) in enumerate(content.items()):
        if type(value) not in _INERT and value is not MISSING:
            name = place.name(key)
            if name.endswith("*"):
                name += value.__name__ if type(value) is types.FunctionType else str(index)
            entries.append((name, value))
    return entries


@cache
def _is_the_users(package: str) -> bool:
    if package in sys.stdlib_module_names or package in ("opweave", "torch", "numpy"):
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    installed = "-packages/" in file or file.startswith(sysconfig.get_path("purelib"))
    return package == "__main__" or not installed
