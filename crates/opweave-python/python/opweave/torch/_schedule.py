"""A schedule as the passes that each rank makes."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from numbers import Integral

from opweave import _native
from opweave._errors import UsageError
from opweave._graph import Graph, Plan

# A name, `auto`, or an order: a plan, a graph, or the path of a plan file or a CSV.
Given = str | os.PathLike[str] | Plan | Graph
_MICROBATCHES = 4


@dataclass(frozen=True)
class Action:
    """A task of a schedule: `2F0` is stage 2's forward pass over microbatch 0.

    Each copy counts its own microbatches here. The kind `Reduce` adds up the copies' gradients.
    """

    name: str
    rank: int
    stage: int
    kind: str
    microbatch: int
    inputs: list[str]
    cost: float


@dataclass(frozen=True)
class Schedule:
    """A name, or else an order as PyTorch's CSV with its ranks, stages and microbatches."""

    name: str = ""
    csv: str | None = None
    size: tuple[int, int, int] = (0, 0, 0)

    @classmethod
    def of(cls, given: Given | Schedule) -> Schedule:
        if isinstance(given, Schedule):
            return given
        if isinstance(given, str) and "." not in given and os.sep not in given:
            if given.lower() != "auto":
                Graph.pipeline(given, ranks=1, microbatches=1)
            return cls(given.lower())
        if isinstance(given, str | os.PathLike):
            given = Plan.read(given)
        if not isinstance(given, Plan | Graph):
            raise UsageError(f"`schedule` takes a name, a plan or a file, not {given!r}")
        csv, ranks, stages, count = (
            given if isinstance(given, Plan) else given.plan()
        )._native.order()
        return cls("", csv, (ranks, stages, count))

    @property
    def is_auto(self) -> bool:
        return self.name == "auto"

    def microbatches(self, given: int | None) -> int:
        if given is not None and (not isinstance(given, Integral) or given < 1):
            raise UsageError(f"a pipeline needs at least one microbatch, not {given!r}")
        if self.csv and given not in (None, self.size[2]):
            raise UsageError(f"`microbatches` is {given}, but the schedule has {self.size[2]}")
        return int(given or self.size[2] or _MICROBATCHES)

    def usual_stages(self, ranks: int) -> int:
        if self.csv:
            return self.size[1]
        tasks = Graph.pipeline(self.name, ranks=1, microbatches=1).tasks
        return len({_native.action(task)[0] for task in tasks}) * ranks

    def check_stages(self, stages: int, ranks: int, copies: int) -> None:
        if self.csv and (ranks, stages) != self.size[:2]:
            raise UsageError(
                f"the schedule has {self.size[1]} stages on {self.size[0]} ranks, but there are "
                f"{stages} stages, and {'the job' if copies == 1 else 'each copy'} has {ranks}",
                hint=f"start {self.size[0] * copies} ranks, and name {self.size[1] - 1} modules in "
                "`split` or none",
            )
        if not self.csv and stages % ranks:
            raise UsageError(
                f"there are {stages} stages, which {ranks} ranks cannot share evenly",
                hint=f"name {ranks - 1} modules in `split`, or start {stages * copies} ranks",
            )

    def actions(
        self, ranks: int, microbatches: int, stages: int, copies: int, predicted: Plan | None
    ) -> list[Action]:
        """`ranks` and `microbatches` are those of one copy. `predicted` has the passes' costs."""
        self.check_stages(stages, ranks, copies)
        if self.csv:
            graph = _native.ordered(self.csv, microbatches, copies)
        else:
            graph = self._named(ranks, microbatches, stages, copies).to_json()
        known = json.loads(predicted.to_json())["tasks"] if predicted else ()
        costs = {_native.action(task["name"])[:2]: task.get("cost", 1) for task in known}
        unit = max(costs.values(), default=1) / 2 or 1
        found, rank_of = [], {f"rank{rank}": rank for rank in range(ranks * copies)}
        for task in json.loads(graph)["tasks"]:
            before, is_reduction, _ = task["name"].partition("R")
            stage, kind, number = (
                (int(before), "Reduce", 0) if is_reduction else _native.action(task["name"])
            )
            # What a stage has from its own earlier passes stays in Python.
            inputs = [name for name in task.get("inputs", []) if _native.action(name)[0] != stage]
            cost = costs[stage, kind] / unit if (stage, kind) in costs else task.get("cost", 1)
            rank = rank_of[task["actor"]]
            found.append(Action(task["name"], rank, stage, kind, number // copies, inputs, cost))
        return found

    def _named(self, ranks: int, microbatches: int, stages: int, copies: int) -> Graph:
        # Alone first, so that its own mistakes are not blamed on the number of stages.
        Graph.pipeline(self.name, ranks=ranks, microbatches=microbatches)
        try:
            return Graph.pipeline(
                self.name,
                ranks=ranks,
                microbatches=microbatches,
                chunks=stages // ranks,
                data_parallel=copies,
            )
        except UsageError as error:
            whose = "the job" if copies == 1 else "each copy"
            size = f"there are {stages} stages and {whose} has {ranks} rank{'s' * (ranks > 1)}"
            hint = f"`opweave run -n {stages * copies} -- ...` starts more" if ranks == 1 else None
            refusal = UsageError(f"{size}, but {error}", hint=hint)
            raise refusal._hinted(hint or error.hint) from None
