"""Which modules begin the stages, and in which order the ranks compute: as given, or as chosen."""

from __future__ import annotations

import math
import zlib
from contextlib import suppress
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import nn

from opweave._errors import UsageError
from opweave.torch._assembly import Training
from opweave.torch._batch import Cutter
from opweave.torch._dividing import divide
from opweave.torch._errors import MemoryLimitError, SplitError
from opweave.torch._example import measure_together
from opweave.torch._group import Group
from opweave.torch._measurement import Measurement, Report
from opweave.torch._schedule import Action, Schedule
from opweave.torch._steps import WIDE
from opweave.torch._weights import Weight


@dataclass(frozen=True)
class Arrangement:
    split: list[str]
    schedule: Schedule
    # If the model was measured.
    report: Report | None = None

    @classmethod
    def of(cls, report: Report) -> Arrangement:
        return cls(report.split, Schedule.of(report.schedule or report.plan), report)

    @property
    def recomputed(self) -> dict[str, int]:
        return self.report.recomputed if self.report else {}

    def passes(self, group: Group, microbatches: int) -> tuple[list[Action], list[Action]]:
        """Of a step, and of the checks, in which one copy has the microbatches of several."""
        ranks, plan = group.ranks_per_copy, self.report.plan if self.report else None

        def actions(count: int) -> list[Action]:
            return self.schedule.actions(ranks, count, len(self.split) + 1, group.copies, plan)

        step = actions(microbatches)
        return step, actions(WIDE) if group.copies > 1 and microbatches < WIDE else step


class Arranger:
    """What the user has asked for, and what was measured. All ranks make it together."""

    def __init__(
        self,
        group: Group,
        split: list[str] | None,
        schedule: Schedule,
        microbatches: int,
        measurement: Measurement | None,
        memory: float,
    ) -> None:
        self.group, self.split, self.schedule = group, split, schedule
        self.microbatches, self.measurement = microbatches, measurement
        # Of each rank.
        self.memory, self.speed = group.gather(memory), [1.0] * len(group.ranks)
        self.is_tight = min(self.memory) < math.inf
        # Whether room is left for the gradients of earlier steps.
        self.accumulates = False

    @property
    def is_free(self) -> bool:
        """Whether another measurement could have given a rank other weights."""
        return self.measurement is not None and (self.split is None or self.schedule.is_auto)

    def measure(
        self, training: Training, example: Cutter, device: torch.device, states: float | None
    ) -> None:
        self.measurement, self.speed = measure_together(
            training, example, device, self.split or [], self.group, 2 if states is None else states
        )

    def choose(self, model: nn.Module) -> Arrangement:
        if self.measurement is not None:
            return Arrangement.of(self.report())
        ranks = self.group.ranks_per_copy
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
        settings |= changes
        measured = self.measurement
        if self.accumulates:
            measured = measured._accumulating(settings["data_parallel"])
        return measured.report(ranks, **settings)

    def for_accumulating(self, arrangement: Arrangement) -> Arrangement:
        """The same split and order, with more blocks recomputed if need be."""
        self.accumulates = True
        try:
            report = self.report(split=arrangement.split, schedule=arrangement.schedule)
        except MemoryLimitError:
            self.accumulates = False
            raise MemoryLimitError(
                "the gradients that are left from earlier steps do not fit `memory` beside this "
                "step's own",
                hint="call `zero_grad()` before each step. In place of accumulating, pass a larger "
                "batch in more `microbatches`",
            ) from None
        return Arrangement(arrangement.split, arrangement.schedule, report)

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


def agree(group: Group, weights: list[Weight], settings: dict[str, Any]) -> set[int]:
    """Fails on every rank if they differ. Returns the weights that some have no values for."""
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
