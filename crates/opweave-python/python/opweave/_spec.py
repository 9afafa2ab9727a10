"""What a job is: the job file's keys, as classes."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from datetime import timedelta
from typing import Any, Literal

from opweave import _native
from opweave._errors import UsageError

# Seconds, or text such as "12h".
Duration = float | str | timedelta
Path = str | os.PathLike[str]

_RESOURCES = ("cpus", "memory", "gpus", "instance_type", "devices")
_DURATIONS = ("timeout", "pending_timeout", "stall_timeout", "grace")
_PLACING = ("on", "queue", "order_by", "keep_waiting", "after", "max_running", "sweep")
_KEYS = ("name", *_PLACING, "code", "retries", "requeue", *_DURATIONS)


class _Unsaid(int):
    """A 0 that the settings files may replace."""


_NO_GPUS = _Unsaid()


@dataclass
class Mount:
    """A folder or volume that a role's replicas see at `target`."""

    source: Path
    target: Path
    _: KW_ONLY
    read_only: bool = False


@dataclass
class Role:
    """Replicas that each run `workers` copies of one command, with no shell.

    The resources are those of one replica. A `service` runs beside the gang until that ends.
    """

    command: Sequence[Path]
    _: KW_ONLY
    name: str | None = None
    replicas: int = 1
    workers: int | Literal["gpus"] = 1
    service: bool = False
    image: str | None = None
    workdir: Path | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    secret_env: Sequence[str] = ()
    cpus: float | None = None
    memory: str | None = None
    gpus: int = _NO_GPUS
    instance_type: str | None = None
    devices: Mapping[str, int] = field(default_factory=dict)
    mounts: Sequence[Mount] = ()


@dataclass
class JobSpec:
    """A job: one role or several. `settings` holds the backends' tables, by backend."""

    roles: Role | Sequence[Role]
    _: KW_ONLY
    name: str | None = None
    on: str | Sequence[str] | None = None
    queue: str | None = None
    order_by: str | None = None
    keep_waiting: bool | None = None
    after: str | Sequence[str] | None = None
    sweep: Mapping[str, str | Iterable[object]] | None = None
    max_running: int | None = None
    code: Path | None = None
    retries: int | None = None
    requeue: int | None = None
    timeout: Duration | None = None
    pending_timeout: Duration | None = None
    stall_timeout: Duration | None = None
    grace: Duration | None = None
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> JobSpec:
        """Reads a job file in TOML, JSON or YAML."""
        text, gpus_given = _native.read_job(path)
        file, roles = json.loads(text), []
        for role, has_gpus in zip(file.pop("role"), gpus_given, strict=True):
            resources = role.pop("resources", {})
            if not has_gpus:
                del resources["gpus"]
            mounts = [Mount(**mount) for mount in role.pop("mounts", [])]
            roles.append(Role(**role, **resources, mounts=mounts))
        keys = {key: file.pop(key) for key in _KEYS if key in file}
        return cls(roles, **keys, settings=file)

    def to_json(self) -> str:
        """The job file."""
        file = {key: getattr(self, key) for key in _KEYS if getattr(self, key) is not None}
        file.update({key: _duration(file[key]) for key in _DURATIONS if key in file})
        if self.sweep:
            file["sweep"] = {
                key: values if isinstance(values, str) else [str(value) for value in values]
                for key, values in self.sweep.items()
            }
        roles = [self.roles] if isinstance(self.roles, Role) else self.roles
        file.update(self.settings, role=[_table(role) for role in roles])
        return json.dumps(file, indent=1, ensure_ascii=False, default=_plain)


def _table(role: Role) -> dict[str, Any]:
    if isinstance(role.command, str):
        raise UsageError(
            "a command is a list of words, since there is no shell",
            hint='for one, use ["sh", "-c", text]',
        )
    table = {key: value for key, value in vars(role).items() if value is not None}
    if isinstance(role.gpus, _Unsaid):
        del table["gpus"]
    if role.workers == 1:
        del table["workers"]
    if not role.service:
        del table["service"]
    table["resources"] = {key: table.pop(key) for key in _RESOURCES if key in table}
    table["mounts"] = [asdict(mount) for mount in role.mounts]
    return table


def _duration(duration: Duration) -> str:
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    return duration if isinstance(duration, str) else f"{round(duration * 1000)}ms"


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else os.fspath(value)
