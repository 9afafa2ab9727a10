"""The splitter that needs only the names of modules, and replays the model's own `forward`."""

from __future__ import annotations

from typing import Any

import torch

from opweave.torch._attempt import Attempt, Loss
from opweave.torch._batch import Part
from opweave.torch._crossing import Handover
from opweave.torch._forward import Pass, Setting
from opweave.torch._journal import Journal
from opweave.torch._layout import Layout
from opweave.torch._observer import Observer
from opweave.torch._places import Change
from opweave.torch._random import TURN, Randomness
from opweave.torch._units import Around, Unit, compile_within, units_of
from opweave.torch._weights import Weights


class Replaying:
    replays = True

    def __init__(
        self,
        layout: Layout,
        loss: Loss,
        weights: Weights,
        journal: Journal,
        chance: Randomness,
        around: Around,
    ) -> None:
        self._around = around
        self.stages = layout.stages
        self._units = units_of(layout, weights, journal.reach.scope, self._call, around)
        self._setting = Setting(layout, loss, weights, journal, chance, self._units)
        self._current: Pass | None = None
        self._is_watched = False
        self._topics: set[str] = set()

    def __enter__(self) -> None:
        compile_within(self._units, self._around)
        for unit in self._units:
            unit.take_over()

    def __exit__(self, *_: object) -> None:
        for unit in self._units:
            unit.give_back()

    def run(
        self, attempt: Attempt, stage: int, part: Part, received: Handover, observer: Observer
    ) -> tuple[list[torch.Tensor], Any]:
        self._is_watched = attempt.watched
        current = self._current = Pass(self._setting, attempt, stage, part, received, observer)
        try:
            return current.numbering.leaves, current.run()
        finally:
            self._current = None

    def reconsider(self, changes: list[Change], tensors: list[torch.Tensor]) -> set[int]:
        for change in changes:
            if type(change.new) in (int, float) and change.topic not in self._topics:
                self._topics.add(change.topic)
                if not self._setting.journal.reach.is_tally(change):
                    self._listen_around(change)
        # Only the tape brings a change in place to the other ranks, or notices that it is missing.
        changed = {id(one) for one in tensors} - self._setting.weights.numbers.keys()
        return {
            unit.number
            for unit in (self._units if changed else ())
            if (unit.is_skipped or unit.is_run) and not (unit.is_open or unit.is_last)
            if not changed.isdisjoint(map(id, unit.reach.look().tensors.values()))
        }

    def open(self, units: set[int]) -> None:
        for number in units:
            self._units[number].is_open = True

    def _listen_around(self, change: Change) -> None:
        """A number that keeps changing may at any step set off something new in these units."""
        for unit in self._units:
            if unit.is_run and unit.reach.look().has(change) and not unit.is_compiled():
                unit.is_listened_to = True

    def _call(self, unit: Unit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._current is not None:
            return self._current.call(unit, args, kwargs)
        # A checkpoint is computed again, and has to save the same tensors as before.
        if self._is_watched or unit.holds_a_split:
            return unit.plain(*args, **kwargs)
        if unit.is_listened_to or (unit.is_open and not unit.is_last):
            with TURN, torch.compiler.set_stance("force_eager"):
                return unit.plain(*args, **kwargs)
        return (unit.compiled or unit.plain)(*args, **kwargs)
