"""Which modules begin the stages, and in which order the ranks compute: as given, or as chosen."""

from __future__ import annotations

import zlib
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from typing import Any

from torch import nn

from opweave._errors import UsageError
from opweave.torch._dividing import divide
from opweave.torch._errors import SplitError
from opweave.torch._group import Group
from opweave.torch._measurement import Measurement, Report
from opweave.torch._schedule import Action, Schedule
from opweave.torch._steps import WIDE
from opweave.torch._weights import find_weights


@dataclass(frozen=True)
class Arrangement:
    split: list[str]
    schedule: Schedule
    # If the model was measured.
    report: Report | None = None

    @classmethod
    def of(cls, report: Report) -> Arrangement:
        return cls(report.split, Schedule.of(report.schedule or report.plan), report)

    def passes(self, group: Group, microbatches: int) -> tuple[list[Action], list[Action]]:
        """Of a step, and of the checks, in which one copy has the microbatches of several."""
        ranks, plan = len(group.ranks) // group.copies, self.report.plan if self.report else None

        def actions(count: int) -> list[Action]:
            return self.schedule.actions(ranks, count, len(self.split) + 1, group.copies, plan)

        step = actions(microbatches)
        return step, actions(WIDE) if group.copies > 1 and microbatches < WIDE else step


@dataclass
class Arranger:
    """What the user has asked for, and what was measured."""

    group: Group
    split: list[str] | None
    schedule: Schedule
    microbatches: int
    measurement: Measurement | None = None
    # Of each rank.
    memory: list[float] = field(default_factory=list)
    speed: list[float] = field(default_factory=list)

    @property
    def is_free(self) -> bool:
        """Whether another measurement could have given a rank other weights."""
        return self.measurement is not None and (self.split is None or self.schedule.is_auto)

    def choose(self, model: nn.Module) -> Arrangement:
        if self.measurement is not None:
            return Arrangement.of(self.report())
        ranks = len(self.group.ranks) // self.group.copies
        split = (
            divide(model, self.schedule.usual_stages(ranks)) if self.split is None else self.split
        )
        return Arrangement(split, self.schedule)

    def report(self, ranks: int | None = None, **changes: Any) -> Report:
        if self.measurement is None:
            raise UsageError("the model has not been measured", hint="pass `example=batch`")
        own = len(self.group.ranks)
        ranks = own if ranks is None else ranks
        settings: dict[str, Any] = {
            "schedule": self.schedule,
            "data_parallel": self.group.copies,
            "transport": self.group.transport,
            "memory": min(self.memory),
        }
        if "schedule" not in changes or not Schedule.of(changes["schedule"]).csv:
            settings["microbatches"] = self.microbatches
        if ranks == own:
            settings |= {"memory": self.memory, "speed": self.speed}
            if changes.keys().isdisjoint(("schedule", "data_parallel")):
                settings["split"] = self.split
        return self.measurement.report(ranks, **settings | changes)

    def to_keep(self, arrangement: Arrangement) -> dict[str, Any] | None:
        """For a checkpoint. Dropout and rounding depend on the split, and a measurement on luck."""
        chosen = {"split": arrangement.split, "schedule": astuple(arrangement.schedule)}
        return chosen | {"shape": self._shape()} if self.is_free else None

    def kept(self, saved: dict[str, Any] | None) -> Arrangement | None:
        """What `to_keep` gave, if it is still what the user asks for and fits the memory."""
        if not self.is_free or saved is None or saved["shape"] != self._shape():
            return None
        split, (name, csv, size) = saved["split"], saved["schedule"]
        schedule = Schedule(name, csv, tuple(size))
        if self.split in (None, split) and (self.schedule.is_auto or self.schedule == schedule):
            with suppress(SplitError):
                return Arrangement.of(self.report(split=split, schedule=schedule))
        return None

    def _shape(self) -> list[int]:
        return [len(self.group.ranks), self.group.copies, self.microbatches]


def agree(group: Group, model: nn.Module, settings: dict[str, Any]) -> set[int]:
    """Fails on every rank if they differ. Returns the weights that some have no values for."""
    weights = find_weights(model)
    shapes = [(weight.names, weight.shape, weight.tensor.dtype) for weight in weights]
    digest = f"{len(shapes)} weights with digest {zlib.crc32(repr(shapes).encode()):08x}"
    on_meta = [number for number, weight in enumerate(weights) if weight.tensor.is_meta]
    everyone = group.gather((settings | {"model": digest}, on_meta))
    for rank, (theirs, _) in enumerate(everyone):
        for key, value in everyone[0][0].items():
            if theirs[key] != value:
                raise UsageError(
                    f"the ranks disagree on `{key}`: rank 0 has {value}, "
                    f"and rank {rank} has {theirs[key]}"
                )
    return {number for _, numbers in everyone for number in numbers}
