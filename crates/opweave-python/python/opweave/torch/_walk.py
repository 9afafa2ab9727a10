"""Finds the places that hold the Python state which some code can reach.

The walk follows attributes, containers, closures, and the globals that functions name. It goes
into the user's own code and the packages that define the model, but into no other library.
"""

from __future__ import annotations

import argparse
import builtins
import contextvars
import itertools
import random
import sys
import sysconfig
import threading
import types
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import nn

from opweave.torch import _places
from opweave.torch._bulk import Bulk, BulkDict, BulkList
from opweave.torch._code import Names, names_in
from opweave.torch._places import MISSING, PLAIN, Place
from opweave.torch._private import NOT_FOR_CALLS

# Dicts and sets with more items are taken to be data, such as a vocabulary.
_LARGEST = 4 * _places.LONGEST
_ARRAY_BYTES = 1 << 16
_INERT = frozenset((*PLAIN, bytes, complex, torch.dtype, torch.device, torch.Size, range))
_RECORDS = (nn.Module, types.SimpleNamespace, argparse.Namespace)
_ITERATORS = (types.GeneratorType, itertools.count, *map(type, map(iter, ([0], (0,), range(0)))))
# What is called without being named.
IMPLICIT = (
    *("forward", "__call__", "__getattr__", "__getattribute__", "__setattr__", "__getitem__"),
    *("__setitem__", "__enter__", "__exit__", "__iter__", "__next__", "__iadd__"),
)


@dataclass
class Scope:
    """How far all walks of one pipeline go."""

    # The libraries whose code is a part of the model.
    packages: frozenset[str]
    # The large containers that have been seen to change, by their paths. It is only ever replaced.
    followed: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, model: nn.Module) -> Scope:
        classes = {kind for module in model.modules() for kind in type(module).__mro__}
        names = {kind.__module__.partition(".")[0] for kind in classes}
        return cls(frozenset(names - {"torch", "opweave", *sys.stdlib_module_names}))


class Walk:
    def __init__(self, scope: Scope, known: dict[int, Any], names: Collection[str]) -> None:
        self.places: list[Place] = []
        self.bulk: list[Bulk] = []
        self.found: dict[str, Any] = {}
        self.seen: dict[int, Any] = {}
        self.code: list[Names] = []
        # The attributes that the code so far names. Only those of a class or a module are followed.
        self.names = set(names)
        self._scope, self._known, self._root = scope, known, ""
        self._queue: deque[tuple[str, Any]] = deque()
        self._namespaces: list[tuple[Any, set[str]]] = []
        self._globals: dict[tuple[str, int], _places.Globals] = {}
        self._classes: set[type] = set()
        self._taken: set[tuple[int, str]] = set()

    def run(self, root: str, start: Iterable[tuple[str, Any]]) -> None:
        self._root = root
        self._queue.extend(start)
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
            self._class(value, has_instance=False)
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

    def _class(self, kind: type, has_instance: bool) -> None:
        """A library's classes lead to all of it, so only those with an object here are entered."""
        for base in kind.__mro__ if has_instance or _is_the_users(kind.__module__) else ():
            if base not in self._classes and self._enters(base.__module__):
                self._classes.add(base)
                self._namespaces.append((base, set()))
                if _is_the_users(base.__module__) and id(base) not in self._known:
                    self.seen[id(base)] = base
                    self.places.append(_places.Attributes(base, self._path_of(base)))

    def _object(self, path: str, value: Any) -> None:
        kind: Any = type(value)
        if issubclass(kind, tuple):
            items = enumerate(value[: _places.LONGEST])
            self._queue.extend((f"{path}.{index}", item) for index, item in items)
        elif issubclass(kind, dict | list | set | deque):
            self._container(path, value)
        elif issubclass(kind, threading.local):
            self._add(_places.Attributes(value, path))
            return
        if issubclass(kind, _RECORDS) or self._enters(kind.__module__):
            self._class(kind, has_instance=True)
            if isinstance(attributes := getattr(value, "__dict__", None), dict):
                self._queue.append((path + "." * issubclass(kind, dict | list), attributes))
            if slots := _slots_of(kind):
                self._add(_places.Slots(value, f"{path}.", slots))
        elif kind.__module__ not in ("builtins", "collections"):
            self.found[path] = value

    def _container(self, path: str, value: Any) -> None:
        kind = type(value)
        size = dict.__len__(value) if issubclass(kind, dict) else len(value)
        is_large = size > (_places.LONGEST if issubclass(kind, list) else _LARGEST)
        if not is_large or any(value is one for one in self._scope.followed.values()):
            self._add((_places.Items if issubclass(kind, dict) else _places.Content)(value, path))
        elif issubclass(kind, list):
            self.bulk.append(BulkList(value, path, size - _places.LONGEST))
            self._add(_places.Content(value, path, size - _places.LONGEST))
        else:
            self.bulk.append((BulkDict if issubclass(kind, dict) else Bulk)(value, path))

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
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self.seen and id(cell) not in self._known:
                self.seen[id(cell)] = cell
                place = _places.Slots(cell, f"{path}.{name}", ["cell_contents"])
                if _is_fixed(place.read().get("cell_contents"), function.__globals__):
                    self._queue.extend(named(place, place.read()))
                else:
                    self._add(place)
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
            numbers = [name for name in names if type(vars(namespace)[name]) in _places.NUMBERS]
            if numbers and isinstance(namespace, type) and not _is_the_users(namespace.__module__):
                self.places.append(_places.Slots(namespace, f"{path}:{numbers[0]}", numbers))
        else:
            self._variables(vars(namespace), names)

    def _variables(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        for name in names:
            if (id(namespace), name) not in self._taken:
                self._taken.add((id(namespace), name))
                path = f"{self._root}.<{namespace.get('__name__')}>" + "'" * bool(self._known)
                self._queue.append((f"{path}.{name}", namespace.get(name)))
                if not _is_fixed(namespace.get(name, vars(builtins).get(name)), namespace):
                    if (key := (self._root, id(namespace))) not in self._globals:
                        self._globals[key] = _places.Globals(namespace, path)
                        self.places.append(self._globals[key])
                    self._globals[key].keys.append(name)

    def _add(self, place: Place) -> None:
        self.places.append(place)
        self._queue.extend(named(place, place.read()))

    def _parts(self, path: str, value: Any, *names: str) -> None:
        self._queue.extend((f"{path}.{name}", getattr(value, name, None)) for name in names)

    def _path_of(self, namespace: Any) -> str:
        module = f"{namespace.__module__}:" if isinstance(namespace, type) else ""
        return f"{self._root}.<{module}{getattr(namespace, '__qualname__', namespace.__name__)}>"

    def _enters(self, module: Any) -> bool:
        package = str(module).partition(".")[0]
        return package in self._scope.packages or _is_the_users(package)


def named(place: Place, content: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    if isinstance(place, _places.Content):
        # A set's order differs between processes, so its members have no names.
        items = () if isinstance(place.holder, set) else content[None]
        return [(f"{place.path}.{index}", item) for index, item in enumerate(items)]
    found = []
    for index, (key, value) in enumerate(content.items()):
        if type(value) not in _INERT and value is not MISSING and key not in NOT_FOR_CALLS:
            name = place.name(key)
            if name.endswith("*"):
                name += value.__name__ if type(value) is types.FunctionType else str(index)
            found.append((name, value))
    return found


def _is_fixed(value: Any, namespace: dict[str, Any]) -> bool:
    """Whether a variable holds a library's code. Those are most, and are not worth watching."""
    is_code = callable(value) or isinstance(value, types.ModuleType)
    return is_code and not _is_the_users(namespace.get("__name__", ""))


@cache
def _slots_of(kind: Any) -> list[str]:
    members = (member for base in kind.__mro__ for member in vars(base).items())
    return [
        key for key, one in members if type(one) is types.MemberDescriptorType and key[:2] != "__"
    ]


@cache
def _is_the_users(module: str) -> bool:
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names or package in ("opweave", "torch", "numpy"):
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    installed = "-packages/" in file or file.startswith(sysconfig.get_path("purelib"))
    return package == "__main__" or not installed
