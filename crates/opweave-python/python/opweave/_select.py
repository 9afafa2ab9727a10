"""Queues, and the selectors that choose among them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from functools import cached_property
from os import PathLike
from typing import Any, overload

from opweave import _native
from opweave._errors import UsageError
from opweave._spec import JobSpec, Role


@dataclass(frozen=True)
class InstanceType:
    """A kind of host. `memory_mib` is what a job can use of it."""

    name: str
    _: KW_ONLY
    vcpus: int
    memory_mib: int
    gpus: int = 0
    devices: Mapping[str, int] = field(default_factory=dict)
    hosts: int | None = None


@dataclass(frozen=True)
class Environment:
    """A pool of hosts behind a queue."""

    name: str
    _: KW_ONLY
    max_vcpus: int
    used_vcpus: int = 0
    used_gpus: int | None = None
    enabled: bool = True
    disabled_reason: str | None = None
    multi_node: bool = True
    shared: bool = False
    instance_types: Sequence[InstanceType] = ()
    unknown_types: Sequence[str] = ()


@dataclass(frozen=True)
class JobQueue:
    """A queue, with the keys of `opweave queues --json`."""

    name: str
    _: KW_ONLY
    region: str | None = None
    backend: str | None = None
    max_seconds: int | None = None
    enabled: bool = True
    disabled_reason: str | None = None
    priority: int = 0
    waiting_jobs: int = 0
    waiting_vcpus: int = 0
    blocked: str | None = None
    environments: Sequence[Environment] = ()


@dataclass(frozen=True, kw_only=True)
class Dropped:
    """Which selector dropped the queue called `name`, and why."""

    name: str
    stage: str
    reason: str


class Queues(Sequence[JobQueue]):
    """A sequence of queues. Each selector returns a new one, which remembers what it dropped."""

    def __init__(self, queues: Iterable[JobQueue] = ()) -> None:
        self._native = _native.Selection(_to_json(queues))
        self._job: str | None = None

    @classmethod
    def read(cls, path: str | PathLike[str]) -> Queues:
        """Reads what `opweave queues --json` wrote, sorted by name."""
        return cls()._with(_native.Selection.read(path))

    def get_matching(self, pattern: str) -> Queues:
        """Keeps the queues whose whole name matches `pattern`, with `*` and `?`."""
        return self._with(self._native.get_matching(pattern))

    def filter_resource(
        self,
        job: JobSpec | None = None,
        *,
        replicas: int = 1,
        cpus: float | None = None,
        memory: str | None = None,
        gpus: int = 0,
        instance_type: str | None = None,
        devices: Mapping[str, int] | None = None,
    ) -> Queues:
        """Keeps what can hold `job`, or else so many replicas with these resources each."""
        need = Role([], replicas=replicas, cpus=cpus, memory=memory, gpus=gpus)
        need.instance_type, need.devices = instance_type, devices or {}
        if job is not None and need != Role([]):
            raise UsageError("give a job or its resources, not both")
        file = (job or JobSpec(need)).to_json()
        selected = self._with(self._native.filter_resource(file))
        selected._job = file
        return selected

    def order_by(self, order: str = "soonest", *, reverse: bool = False) -> Queues:
        """Puts the best first. `soonest` is for the job that `filter_resource` was given.

        The others are `free-capacity`, `utilization`, `backlog`, `priority` and `name`.
        """
        return self._with(self._native.order_by(order, self._job, reverse))

    def then(self, selector: Callable[[list[JobQueue]], Iterable[JobQueue]]) -> Queues:
        """Applies a selector of your own."""
        stage = getattr(selector, "__name__", type(selector).__name__)
        return self._with(self._native.then(stage, _to_json(selector(list(self)))))

    def best(self) -> JobQueue:
        """The first queue. If there is none, `NoQueueError` says why each was dropped."""
        self._native.require_one()
        return self[0]

    @property
    def dropped(self) -> list[Dropped]:
        """The queues that the selectors so far have dropped."""
        return [
            Dropped(name=name, stage=stage, reason=reason)
            for name, stage, reason in self._native.dropped()
        ]

    @property
    def warnings(self) -> list[str]:
        """What was kept without being known to fit."""
        return self._native.warnings()

    def to_json(self) -> str:
        """What `read` reads."""
        return self._native.kept()

    @overload
    def __getitem__(self, index: int) -> JobQueue: ...
    @overload
    def __getitem__(self, index: slice) -> list[JobQueue]: ...
    def __getitem__(self, index: int | slice) -> JobQueue | list[JobQueue]:
        return self._queues[index]

    def __len__(self) -> int:
        return len(self._queues)

    def __repr__(self) -> str:
        return f"<opweave.Queues {[queue.name for queue in self]}>"

    @cached_property
    def _queues(self) -> list[JobQueue]:
        return [_queue(keys) for keys in json.loads(self.to_json())]

    def _with(self, native: _native.Selection) -> Queues:
        selected = Queues.__new__(Queues)
        selected._native, selected._job = native, self._job
        return selected


def _queue(keys: dict[str, Any]) -> JobQueue:
    def environment(keys: dict[str, Any]) -> Environment:
        types = tuple(InstanceType(**host) for host in keys.pop("instance_types", ()))
        unknown = tuple(keys.pop("unknown_types", ()))
        return Environment(**keys, instance_types=types, unknown_types=unknown)

    environments = tuple(map(environment, keys.pop("environments", ())))
    return JobQueue(**keys, environments=environments)


def _to_json(queues: Iterable[JobQueue]) -> str:
    return json.dumps([asdict(queue) for queue in queues], ensure_ascii=False)
