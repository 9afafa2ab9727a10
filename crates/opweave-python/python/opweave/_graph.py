"""Graphs whose tasks are Python callables, their plans, and pictures of those."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from os import PathLike
from typing import Any

from opweave import _native
from opweave._errors import UsageError

Function = Callable[..., Any]


class Graph:
    """Tasks, the actors that compute them, and the values that flow between them.

    The arguments of this class and its methods are the keys of the graph file. Mistakes in the
    graph as a whole are reported by `plan`.
    """

    def __init__(
        self,
        *,
        actors: Iterable[str] | None = None,
        transport: str | None = None,
        latency: float | None = None,
        bandwidth: float | None = None,
        memory_limit: float | None = None,
    ) -> None:
        self._file = _given(
            actors=None if actors is None else _names(actors),
            transport=transport,
            latency=latency,
            bandwidth=bandwidth,
            memory_limit=memory_limit,
            tasks=[],
        )
        self._functions: dict[str, Function] = {}

    @classmethod
    def read(cls, path: str | PathLike[str]) -> Graph:
        """Reads a graph file or a PyTorch schedule CSV. `bind` gives its tasks their functions."""
        return cls._of(_native.read_graph(path))

    @classmethod
    def pipeline(
        cls,
        schedule: str,
        *,
        ranks: int,
        microbatches: int,
        chunks: int | None = None,
        data_parallel: int = 1,
    ) -> Graph:
        """A named training schedule, as `opweave pipeline` prints it."""
        if min(ranks, microbatches, chunks or 0, data_parallel) < 0:
            raise UsageError("ranks, microbatches, chunks and copies cannot be negative")
        return cls._of(_native.pipeline(schedule, ranks, microbatches, chunks, data_parallel))

    @property
    def tasks(self) -> list[str]:
        """The names of the tasks, as listed."""
        return [task["name"] for task in self._file["tasks"]]

    def task(
        self,
        name: str,
        actor: str,
        function: Function | None = None,
        *,
        inputs: Iterable[str] = (),
        after: Iterable[str] = (),
        takes_input: bool = False,
        cost: float | None = None,
        memory: float | None = None,
        size: float | None = None,
        transport: str | None = None,
    ) -> str:
        """Adds a task, which its actor computes after those added before. Returns `name`.

        `function` gets the execution's input if `takes_input`, and then the values of `inputs`.
        Only the rank that runs `actor` needs it.
        """
        if function is not None:
            self.bind(name, function)
        task = _given(
            name=name, actor=actor, cost=cost, memory=memory, size=size, transport=transport
        )
        task.update(inputs=_names(inputs), after=_names(after), takes_input=takes_input)
        self._file["tasks"].append(task)
        return name

    def bind(self, task: str, function: Function) -> None:
        """Says what `task` does."""
        self._functions[task] = _checked(task, function)

    def collective(
        self,
        kind: str,
        tasks: Iterable[str],
        *,
        op: str | None = None,
        root: str | None = None,
        transport: str | None = None,
    ) -> None:
        """Runs `tasks` as one step, and replaces each one's value with the result.

        `kind` is `all-reduce`, `all-gather`, `reduce-scatter` or `broadcast`.
        """
        collective = _given(kind=kind, tasks=_names(tasks), op=op, root=root, transport=transport)
        self._file.setdefault("collectives", []).append(collective)

    def output(self, *tasks: str) -> None:
        """Has each execution return the values of `tasks`."""
        self._file.setdefault("outputs", []).extend(tasks)

    def plan(self, *, reorder: bool = False) -> Plan:
        """Schedules the graph so that it cannot deadlock, or raises `PlanError`.

        With `reorder`, tasks may run in any order that their `inputs` and `after` allow.
        """
        return Plan(_native.Plan(self.to_json(), reorder), dict(self._functions))

    def to_json(self) -> str:
        """The graph file."""
        return json.dumps(self._file, ensure_ascii=False)

    @classmethod
    def _of(cls, file: str, functions: dict[str, Function] | None = None) -> Graph:
        graph = cls()
        graph._file, graph._functions = json.loads(file), dict(functions or {})
        return graph


class Plan:
    """A graph with a schedule that has been checked. It comes from `Graph.plan` or `read`."""

    def __init__(self, native: _native.Plan, functions: dict[str, Function]) -> None:
        self._native = native
        self._functions = functions

    @classmethod
    def read(cls, path: str | PathLike[str]) -> Plan:
        """Reads and checks a plan file, as `opweave check` does."""
        return cls(_native.Plan.read(path), {})

    @property
    def makespan(self) -> float:
        """When the last actor ends, in the unit of the costs."""
        return self._native.makespan

    def bind(self, task: str, function: Function) -> None:
        """Says what `task` does, in runs that start from now on."""
        self._functions[task] = _checked(task, function)

    def timeline(self) -> Timeline:
        """When each operation would run, going by the costs."""
        return Timeline(self._native.timeline(), self._functions)

    def to_json(self) -> str:
        """The plan file."""
        return self._native.to_json()


class Timeline:
    """When each operation of a plan or of a recorded run takes place. It prints as text."""

    def __init__(self, native: _native.Timeline, functions: dict[str, Function]) -> None:
        self._native = native
        self._functions = functions

    def to_text(self, width: int = 100) -> str:
        """A picture for a terminal with `width` columns."""
        return self._native.to_text(width)

    def to_svg(self) -> str:
        """A picture."""
        return self._native.to_svg()

    def to_trace(self) -> str:
        """JSON that Perfetto opens."""
        return self._native.to_trace()

    def costed_graph(self) -> Graph:
        """The graph with these times as its costs, for `plan(reorder=True)` to improve on."""
        return Graph._of(self._native.costed_graph(), self._functions)

    def __str__(self) -> str:
        return self.to_text()

    def _repr_svg_(self) -> str:
        return self.to_svg()


def _given(**keys: Any) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _checked(task: str, function: Function) -> Function:
    if not callable(function):
        raise UsageError(f"task `{task}` needs a callable, not {type(function).__name__}")
    return function
