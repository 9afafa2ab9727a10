"""What was measured of a model, and what the planner predicts from it."""

from __future__ import annotations

import copy
import json
import math
import os
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opweave import _native
from opweave._errors import UsageError
from opweave._graph import Plan, Timeline
from opweave.torch import _private
from opweave.torch._errors import MemoryLimitError, SplitError
from opweave.torch._plain import check_count, listed
from opweave.torch._schedule import Given, Schedule
from opweave.torch._weights import Weight

Size = str | int | float


@dataclass(frozen=True)
class Report:
    """A split, and the step that is predicted for it. It prints as a table and a timeline.

    Attributes:
        split: the names of the modules that begin each later stage.
        recomputed: the blocks that are computed again in the backward pass, with their stages.
        schedule: the order's name, or `None` if it has none.
        step_time: the seconds of one `step`.
        peak_memory: the most bytes that each rank holds in a step, with the optimizer's state.
        check_memory: the same in the checks of the first steps, which join two microbatches.
        plan: the step of one copy, which `Pipeline` takes as its `schedule`.
    """

    split: list[str]
    recomputed: dict[str, int]
    schedule: str | None
    step_time: float
    peak_memory: list[int]
    check_memory: list[int]
    plan: Plan = field(repr=False, compare=False)
    _table: list[list[str]] = field(repr=False)

    @property
    def timeline(self) -> Timeline:
        """When each pass would run, in seconds, and the bytes that are held."""
        return self.plan.timeline()

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self._table, strict=True)]
        rows = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in self._table)
        head = f"step time {self.step_time:.4g} s, with {self.schedule or 'an order of its own'}"
        return "\n".join((head, "", *rows, "", str(self.timeline)))


class Measurement:
    """The times and memory of a model's blocks, for one microbatch. It comes from `measure`."""

    def __init__(self, file: dict[str, Any]) -> None:
        self._file = file

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Measurement:
        """Reads what `save` has written."""
        return cls(json.loads(_native.read_measurement(path)))

    @property
    def blocks(self) -> list[str]:
        """In the order in which they run. A stage can begin at any of them."""
        return [block["name"] for block in self._file["blocks"]]

    @property
    def digest(self) -> str:
        """The same for the same figures."""
        return f"{zlib.crc32(json.dumps(self._file, sort_keys=True).encode()):08x}"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file that `opweave split` and `Pipeline(measurement=...)` take."""
        Path(path).write_text(json.dumps(self._file, indent=1) + "\n", encoding="utf-8")

    def report(
        self,
        ranks: int,
        microbatches: int | None = None,
        schedule: Given | Schedule = "1f1b",
        *,
        split: Iterable[str] | None = None,
        data_parallel: int = 1,
        memory: Size | Sequence[Size | None] | None = None,
        speed: float | Sequence[float] = 1.0,
        transport: str = "host",
    ) -> Report:
        """Chooses the split for a job of so many ranks, or raises `MemoryLimitError`.

        The arguments are those of `Pipeline`, and a microbatch is as large as the one measured.
        `memory` and `speed` are for every rank, or for each. GPUs have the transport `nccl`.
        """
        order, copies = Schedule.of(schedule), data_parallel
        each = ranks_of_a_copy(ranks, copies)
        if transport not in ("host", "nccl"):
            raise UsageError(f"`transport` must be `host` or `nccl`, not {transport!r}")
        speeds = _of_each("speed", speed, ranks)
        memories = list(map(bytes_in, _of_each("memory", memory, ranks)))
        wanted = {
            "schedule": order.name,
            "order": order.csv,
            # A rank waits for its slowest copy.
            "ranks": [
                (min(speeds[first : first + copies]), min(memories[first : first + copies]))
                for first in range(0, ranks, copies)
            ],
            "microbatches": order.microbatches(microbatches),
            "copies": copies,
            "on_gpus": transport == "nccl",
            "cuts": None if split is None else self._cuts(split, each, order),
        }
        text, plan = _native.choose_split(json.dumps(self._file), wanted)
        if not isinstance(plan, _native.Plan):
            error = MemoryLimitError(text)
            error.ranks_needed = plan and plan * copies
            raise error
        return self._report(json.loads(text), Plan(plan, {}), copies)

    def _for(self, weights: list[Weight], optimizer_states: float | None) -> Measurement:
        """Raises unless the same weights were measured, and as many of them learn."""
        parts = (*self._file["blocks"], *self._file.get("tied", ()))
        theirs = sum(part.get("fixed_memory", 0) for part in parts)
        ours = sum(one.size * (1 + one.tensor.requires_grad) for one in weights)
        if theirs != ours:
            raise UsageError(
                f"the measurement is of another model: its weights and gradients take "
                f"{theirs:,.0f} bytes, and this one's {ours:,}",
                hint="measure anew, with `example`",
            )
        if optimizer_states is None:
            return self
        return Measurement(self._file | {"optimizer_states": optimizer_states})

    def _accumulating(self, copies: int) -> Measurement:
        """With each gradient held twice in a step, though not in the optimizer's."""
        file = copy.deepcopy(self._file)
        for part in (*file["blocks"], *file.get("tied", ())):
            part["fixed_memory"] = part.get("fixed_memory", 0) + part.get("gradient_size", 0)
        # Each copy's share of this is what counts.
        file["optimizer_working"] = max(file.get("optimizer_working", 0) - copies, 0)
        return Measurement(file)

    def _cuts(self, split: Iterable[str], ranks: int, schedule: Schedule) -> list[int]:
        names = list(map(_private.own_name, listed(split)))
        blocks = list(map(_private.own_name, self.blocks))
        for name in names:
            if name not in blocks:
                raise SplitError(
                    f"the measurement has no block `{name}`",
                    hint="see its `blocks`, or measure anew with this `split` and an `example`",
                )
        schedule.check_stages(len(names) + 1, ranks, 1)
        return list(map(blocks.index, names))

    def _report(self, found: dict[str, Any], plan: Plan, copies: int) -> Report:
        names, recomputed = self.blocks, dict[str, int]()
        table = [["STAGE", "RANK", "BLOCKS", "RANK'S PEAK", "RECOMPUTED"]]
        for stage, part in enumerate(found["stages"]):
            own = [names[block] for block in part["recomputed"]]
            recomputed |= dict.fromkeys(own, stage)
            ends = dict.fromkeys((names[part["start"]], names[part["end"] - 1]))
            peak = f"{found['peak_memory'][part['rank']] / 2**20:,.1f} MiB"
            table.append([str(stage), str(part["rank"]), " to ".join(ends), peak, ", ".join(own)])
        peaks, checks = (
            [math.ceil(amount) for amount in found[key] for _ in range(copies)]
            for key in ("peak_memory", "joined_memory")
        )
        split, schedule, time = found["split"], found["schedule"], found["step_time"]
        return Report(split, recomputed, schedule, time, peaks, checks, plan, table)


def ranks_of_a_copy(ranks: int, copies: int) -> int:
    check_count("ranks", ranks)
    check_count("data_parallel", copies)
    if ranks % copies:
        raise UsageError(
            f"the job has {ranks} rank{'s' * (ranks > 1)}, "
            f"which {copies} copies cannot share evenly",
            hint=f"start a multiple of {copies}, as with `opweave run -n {copies} -- ...`",
        )
    return ranks // copies


def bytes_in(size: Size | None) -> float:
    if isinstance(size, str):
        return _native.size(size)
    if size is not None and (type(size) not in (int, float) or not size > 0):
        raise UsageError(f'`memory` must be a number of bytes or a size as "40GiB", not {size!r}')
    return math.inf if size is None else size


def _of_each(name: str, value: Any, ranks: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * ranks
    if len(value) != ranks:
        raise UsageError(f"`{name}` has {len(value)} values, but there are {ranks} ranks")
    return list(value)
