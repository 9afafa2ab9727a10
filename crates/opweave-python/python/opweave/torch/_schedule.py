"""A named schedule as the passes that each rank makes."""

from __future__ import annotations

import json
from dataclasses import dataclass

from opweave import _native
from opweave._errors import UsageError
from opweave._graph import Graph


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


def usual_stages(schedule: str, ranks: int) -> int:
    tasks = Graph.pipeline(schedule, ranks=1, microbatches=1).tasks
    return len({_native.action(task)[0] for task in tasks}) * ranks


def actions(schedule: str, ranks: int, microbatches: int, stages: int, copies: int) -> list[Action]:
    """`ranks` and `microbatches` are those of one copy."""
    if stages % ranks:
        raise UsageError(
            f"there are {stages} stages, which {ranks} ranks cannot share evenly",
            hint=f"name {ranks - 1} modules in `split`, or start {stages * copies} ranks",
        )
    # Alone first, so that its own mistakes are not blamed on the number of stages.
    Graph.pipeline(schedule, ranks=ranks, microbatches=microbatches)
    try:
        graph = Graph.pipeline(
            schedule,
            ranks=ranks,
            microbatches=microbatches,
            chunks=stages // ranks,
            data_parallel=copies,
        )
    except UsageError as error:
        whose = "the job" if copies == 1 else "each copy"
        size = f"there are {stages} stages and {whose} has {ranks} rank{'s' * (ranks > 1)}"
        hint = f"`opweave run -n {stages * copies} -- ...` starts more" if ranks == 1 else None
        raise UsageError(f"{size}, but {error}", hint=hint)._hinted(hint or error.hint) from None
    found, rank_of = [], {f"rank{rank}": rank for rank in range(ranks * copies)}
    for task in json.loads(graph.to_json())["tasks"]:
        before, is_reduction, _ = task["name"].partition("R")
        stage, kind, number = (
            (int(before), "Reduce", 0) if is_reduction else _native.action(task["name"])
        )
        # What a stage has from its own earlier passes stays in Python.
        inputs = [name for name in task.get("inputs", []) if _native.action(name)[0] != stage]
        rank = rank_of[task["actor"]]
        found.append(Action(task["name"], rank, stage, kind, number // copies, inputs))
    return found
