"""What a step does to the model apart from its gradients: to be undone, or made one process's.

One process calls `forward` once, from the top to the end. Here each microbatch calls it in each
stage, and only the last stage comes to the end. So each call starts from the state that the step
began with, and afterwards all ranks take over the last stage's. Only what *accumulates*, such as a
list of statistics, is carried on from one microbatch to the next.
"""

from __future__ import annotations

import types
from collections.abc import Collection, Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch

from opweave.torch import _tape
from opweave.torch._bulk import Bulk
from opweave.torch._errors import SplitError
from opweave.torch._places import MISSING, PLAIN, Change, Encoded, Generator, Position, same
from opweave.torch._private import CHILDREN, WEIGHTS
from opweave.torch._reach import Look, Reach


class Journal:
    """The Python state under the roots `model` and `loss`, and that of the batch's objects."""

    def __init__(self, reach: Reach, replays: bool, per_microbatch: bool) -> None:
        self.reach = reach
        # The topics of the model's slots that accumulate.
        self.accumulating: set[str] = set()
        # What the script has changed between steps, each as little more than on or off.
        self.switches: dict[str, Hashable] = {}
        self._replays, self.per_microbatch = replays, per_microbatch
        self.has_seen_changes = self._is_restless = False
        self._reaches = [reach]
        self._between: Look | None = None
        # As the attempt began, and as the latest call did.
        self._begun: list[Look] = []
        self._looks: list[Look] = []
        self._bulk: list[Bulk] = []
        # The first change to each slot, and the values that each stage has left.
        self._first: dict[Hashable, Change] = {}
        self._left: dict[int, dict[Hashable, Any]] = {}
        self._stage = -1

    def begin_step(self) -> list[Change]:
        """Returns what the script has changed since the last step."""
        changes = self._between.changes() if self._between else []
        for change in changes:
            if not isinstance(change.place, Encoded):
                self.switches[change.topic] = _roughly(change.new)
        self.reach.refresh()
        return changes

    def begin_attempt(self, inputs: Reach | None) -> Look:
        """Returns what the model and the loss can reach."""
        self._reaches = [self.reach, inputs] if inputs else [self.reach]
        self._begun, self._looks = self.looks(), []
        self._bulk = self._begun[0].bulk
        for container in self._bulk:
            container.keep()
        return self._begun[0]

    def end_step(self) -> None:
        self._between, self._reaches = self.reach.look(), [self.reach]

    def latest(self) -> Look:
        """As the last step has left things."""
        return self._between or self.reach.look()

    def enter(self, stage: int) -> None:
        """Gives a stage the state in which to call the model."""
        left = self._left.setdefault(stage, {})
        for slot, change in self._first.items():
            if not self.carries(change):
                change.place.write(change.key, change.old)
                if change.topic.endswith("*"):
                    # This call will add its own item, such as a hook, under another key.
                    left.pop(slot, None)
            elif stage != self._stage and self._replays and root_of(change) != "loss":
                change.place.write(change.key, left.get(slot, change.old))
        self._stage = stage
        if self._is_restless or not self._looks:
            self.watch()

    def watch(self) -> None:
        self._looks = self.looks()

    def leave(self, closely: bool = True) -> None:
        """Notes what has changed since `enter` or `watch`.

        Most models never change anything. Until one has, it is enough to look after the first call
        and at the attempt's end: a change is then news, for which the attempt is made again.
        """
        changes = self.since(self._looks) if closely or self._is_restless else []
        self._is_restless |= bool(changes)
        self.has_seen_changes |= any(root_of(change) != "loss" for change in changes)
        for change in changes:
            self._first.setdefault(change.slot, change)
            self._left[self._stage][change.slot] = change.new
        for change in changes:
            if isinstance(change.place, Position):
                raise SplitError(
                    f"the forward pass takes items from `{shown(change.name)}`, an iterator, which "
                    "cannot be set back for each microbatch",
                    hint="keep a list and a counter instead",
                )

    def catch_up(self) -> bool:
        """Says whether something has changed in a pass that was not looked at."""
        if self._is_restless:
            return False
        self.leave()
        return self._is_restless

    def changed_bulk(self) -> list[str]:
        return [container.path for container in self._bulk if container.has_changed()]

    def between_calls(self) -> list[Change]:
        """What only the attempt's backward passes have changed. After `catch_up`."""
        changes = self.since(self._begun) if self._is_restless else []
        return [change for change in changes if change.slot not in self._first]

    @staticmethod
    def since(looks: list[Look]) -> list[Change]:
        return [change for look in looks for change in look.changes()]

    def beyond_other_ranks(self, looks: list[Look]) -> list[Change]:
        """The changes since `looks` that would not reach the other ranks, or not in time."""
        return [
            change
            for change in self.since(looks)
            if not self.reach.is_tally(change) and (self.per_microbatch or not plainly(change))
        ]

    def looks(self) -> list[Look]:
        return [reach.look() for reach in self._reaches]

    def carries(self, change: Change) -> bool:
        return (
            self.per_microbatch
            or root_of(change) not in ("model", "loss")
            or change.topic in self.accumulating
            or self.reach.is_tally(change)
        )

    def draws(self, earlier: Iterable[Any] = ()) -> list[Any]:
        """The generators that this call has drawn from, with their states before and after."""
        if not any(look.has_generators for look in self._looks):
            return []
        starts = {path: before for path, before, _ in earlier}
        drawn = (one for one in self.since(self._looks) if isinstance(one.place, Generator))
        return [(one.name, starts.get(one.name, one.old), one.new) for one in drawn]

    def follow(self, draws: Iterable[Any], is_over: bool) -> None:
        """Sets generators to where the earlier stages found them, or to where they left them."""
        for path, before, after in draws:
            place = self.reach.look().by_path.get(path)
            if place is not None:
                slot = id(place.holder), None
                # One that goes on from microbatch to microbatch has to agree by itself.
                goes_on = slot in self._left[self._stage] and self.carries(self._first[slot])
                if is_over or not goes_on:
                    place.write(None, after if is_over else before)

    def changes(self) -> list[Change]:
        """From the step's start to what its last stage on this rank has left."""
        return [change for change in self._finals() if not same(change.old, change.new)]

    def _finals(self) -> list[Change]:
        final: dict[Hashable, Any] = {}
        for stage in sorted(self._left)[-1 if self._replays else 0 :]:
            final |= self._left[stage]
        return [one._replace(new=final.get(slot, one.old)) for slot, one in self._first.items()]

    def outcome(self) -> list[Any]:
        """For the other ranks: the model's changes, with their values where those are plain."""
        changes = (change for change in self.changes() if root_of(change) == "model")
        return [(change.topic, plainly(change)) for change in changes]

    def commit(self, outcome: list[Any] | None, device: torch.device) -> None:
        """Ends a step that counts. `outcome` is the last stage's, if that ran on another rank."""
        own = {}
        for change in self._finals():
            own[change.place.path, change.key] = change
            if not self.carries(change) or self._stage != max(self._left):
                change.place.write(change.key, change.new)
        topics = {topic for topic, _ in outcome or ()}
        for change in own.values() if outcome is not None else ():
            # The code after the split has set it back.
            if root_of(change) == "model" and change.topic not in topics:
                change.place.write(change.key, change.old)
        for _, written in outcome or ():
            if written is not None:
                if (ours := own.get((written[0], written[1]))) is not None:
                    if self.reach.is_tally(ours):
                        continue
                    ours.place.write(ours.key, ours.old)
                _tape.make_change(written, self.reach.look(), _no_tensors, device)
        self._forget()

    def undo(self) -> None:
        with suppress(SplitError):
            self.catch_up()
        for container in self._bulk:
            if container.has_changed():
                container.set_back()
        for change in reversed(self._first.values()):
            change.place.write(change.key, change.old)
        for change in self.since(self._begun):
            change.place.write(change.key, change.old)
        self._forget()

    def _forget(self) -> None:
        self._first, self._left, self._begun, self._looks, self._bulk = {}, {}, [], [], []


def root_of(change: Change) -> str:
    return change.place.path.partition(".")[0]


def shown(path: str) -> str:
    """As the user would write it."""
    parts = path.split(".")[1:]
    return ".".join(one for one in parts if one not in ("", CHILDREN, *WEIGHTS))


def plainly(change: Change) -> list[Any] | None:
    """The change as another rank can make it, unless that takes a tensor or an object."""
    try:
        return _tape.write_change(change, _no_tensors)
    except _tape.Unwritable:
        return None


def accumulating(whole: Mapping[str, Change], part: Collection[Change]) -> set[str]:
    """The topics of the slots that a part of a batch leaves otherwise than the whole does."""
    parts = {change.name: change for change in part}
    every = parts | dict(whole)
    differing = [
        change
        for name, change in every.items()
        if name not in whole or name not in parts or not alike(whole[name].new, parts[name].new)
    ]
    # A meter's count of calls goes with its sum, or their quotient would be no mean.
    meters = {_meter(one) for one in differing if isinstance(one.new, float | torch.Tensor)}
    counts = (change for change in every.values() if _meter(change) in meters - {None})
    return {change.topic for change in (*differing, *counts)}


def _meter(change: Change) -> str | None:
    """What has the slot, unless it is a module. A closure's variables count as one object's."""
    holder, path = change.place.holder, change.place.path
    if isinstance(holder, dict) and (CHILDREN in holder or path.endswith(WEIGHTS)):
        return None
    return path.rpartition(".")[0] if isinstance(holder, types.CellType) else path


def alike(one: Any, other: Any) -> bool:
    """Equal, but for rounding."""
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        if (one.shape, one.dtype) != (other.shape, other.dtype) or not one.numel():
            return one.shape == other.shape and not one.numel()
        if not one.is_floating_point():
            return torch.equal(one, other)
        tolerance = max(torch.finfo(one.dtype).eps * 4, 1e-5)
        scale = float(other.detach().abs().nan_to_num(posinf=0).max())
        return torch.allclose(one, other, tolerance, tolerance * scale, equal_nan=True)
    if type(one) is not type(other) or isinstance(one, PLAIN):
        return same(one, other)
    if isinstance(one, dict):
        return alike(tuple(one.items()), tuple(other.items()))
    if isinstance(one, tuple | list):
        return len(one) == len(other) and all(map(alike, one, other))
    # Such as a hook that the first call adds.
    return True


def _roughly(value: Any) -> Hashable:
    if type(value) is str and value.isalpha():
        return value
    return bool(value) if isinstance(value, (*PLAIN, tuple)) else value is not MISSING


def _no_tensors(_: Any) -> Any:
    raise _tape.Unwritable("Tensor")
