"""The Python state that some code can reach, and whether it has changed."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from operator import is_
from typing import Any, NamedTuple

import torch

from opweave.torch import _places
from opweave.torch._bulk import Bulk
from opweave.torch._places import MISSING, Change, Place, same
from opweave.torch._walk import IMPLICIT, Scope, Walk, named


class _Entry(NamedTuple):
    place: Place
    content: dict[Any, Any]
    view: Iterable[Any]


def _entry(place: Place) -> _Entry:
    return _Entry(place, place.read(), place.view())


def _if_plain(holder: Any, view: Iterable[Any]) -> Any:
    """A dict tells whether it is empty sooner than its view does."""
    return holder if type(holder) in (dict, OrderedDict) else view


class Look:
    """What some places held at one moment."""

    def __init__(self, entries: list[_Entry], found: Mapping[str, Any], bulk: list[Bulk]) -> None:
        self.entries, self.bulk = entries, bulk
        # The tensors, functions and library objects that the walk ended at, by their paths.
        self.found = found
        # Most are a module's empty dicts of hooks, which need only be seen to be empty still.
        self._empty = [_if_plain(one.place.holder, one.view) for one in entries if not one.view]
        self._views = [entry.view for entry in entries if entry.view]
        self.values = list(itertools.chain.from_iterable(self._views))

    def is_current(self) -> bool:
        now = list(itertools.chain.from_iterable(self._views))
        before = self.values
        return len(now) == len(before) and all(map(is_, now, before)) and not any(self._empty)

    def changes(self) -> list[Change]:
        if self.is_current():
            return []
        changes = []
        for place, old, view in self.entries:
            if not old and not view:
                continue
            new = place.read()
            if len(new) != len(old) or not all(map(is_, new.values(), old.values())):
                for key in old | new:
                    was, value = old.get(key, MISSING), new.get(key, MISSING)
                    if not same(was, value):
                        changes.append(Change(place, key, was, value))
        return changes

    @cached_property
    def by_path(self) -> dict[str, Place]:
        return {place.path: place for place, _, _ in self.entries}

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {path: one for path, one in self.found.items() if isinstance(one, torch.Tensor)}

    @cached_property
    def has_generators(self) -> bool:
        return any(isinstance(place, _places.Generator) for place, _, _ in self.entries)

    def has(self, change: Change) -> bool:
        """Whether the slot that has changed is in one of these places."""
        return any(
            place.holder is change.place.holder
            and (not isinstance(place, _places.Globals) or change.key in place.keys)
            for place, _, _ in self.entries
        )


class Reach:
    """All that can be reached from `roots`. The first root that leads somewhere gives its name."""

    def __init__(self, roots: Mapping[str, Any], scope: Scope) -> None:
        self._roots, self.scope, self._followed = roots, scope, scope.followed
        self._base: Look | None = None
        self._seen: dict[int, Any] = {}
        self._names: Collection[str] = ()
        self._latest: Look | None = None
        self._steps = 0
        self._read: set[str] = set()
        self._updated: set[str] = set()

    def look(self) -> Look:
        if self._followed is not self.scope.followed:
            self._followed, self._base, self._latest = self.scope.followed, None, None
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

    def follow(self, paths: Collection[str]) -> None:
        """From now on, all walks go into the large containers with these paths."""
        new = {one.path: one.holder for one in self.look().bulk if one.path in paths}
        self.scope.followed = {**self.scope.followed, **new}

    def is_tally(self, change: Change) -> bool:
        """Whether the code only ever adds to this slot, as in `calls += 1`, and never reads it."""
        updated = self._updated.intersection(change.name.split(".")[-2:])
        return bool(updated) and updated.isdisjoint(self._read)

    def _note(self, walk: Walk) -> None:
        for names in walk.code:
            self._read |= names.read
            self._updated |= names.updated

    def _walk(self) -> Look:
        walk = Walk(self.scope, {}, IMPLICIT)
        for path, root in self._roots.items():
            walk.run(path.partition(".")[0], [(path, root)])
        self._seen, self._names = walk.seen, walk.names
        self._note(walk)
        self._base = Look(list(map(_entry, walk.places)), walk.found, walk.bulk)
        return self._base

    def _extend(self, base: Look) -> Look:
        """Walks only what is new since the whole walk, which would take too long for each call."""
        walk = Walk(self.scope, self._seen, self._names)
        found, changes = dict(base.found), base.changes()
        for change in changes:
            found.pop(change.name, None)
            walk.run(change.name.partition(".")[0], named(change.place, {change.key: change.new}))
        self._note(walk)
        changed = {change.place for change in changes}
        entries = [_entry(one.place) if one.place in changed else one for one in base.entries]
        entries += map(_entry, walk.places)
        return Look(entries, found | walk.found, base.bulk + walk.bulk)
