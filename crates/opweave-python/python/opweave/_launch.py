"""Launching jobs and following them, with the settings files that the command reads."""

from __future__ import annotations

import contextlib
import json
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from signal import Signals
from typing import Any, overload

from opweave import _native
from opweave._errors import UsageError
from opweave._select import Queues
from opweave._spec import JobSpec

_STATES = ("queued", "starting", "running", "succeeded", "failed", "cancelled")


@dataclass(frozen=True, kw_only=True)
class Status:
    """Where a job stands, with the keys of `opweave status --json`. It prints as a sentence."""

    id: str
    name: str
    state: str
    attempt: int
    queue: str | None = None
    reason: str | None = None
    exit_code: int | None = None
    failed_rank: int | None = None
    message: str | None = None
    folder: str | None = None
    backend: str | None = field(default=None, compare=False)
    backend_id: str | None = field(default=None, compare=False)
    command: Sequence[str] | None = field(default=None, compare=False)
    submitted: datetime | None = field(default=None, compare=False)
    started: datetime | None = field(default=None, compare=False)
    ended: datetime | None = field(default=None, compare=False)
    attempts: Sequence[Status] = field(default=(), compare=False)
    sweep: Mapping[str, str] = field(default_factory=dict, compare=False)
    _sentence: str = field(default="", repr=False, compare=False)

    @property
    def done(self) -> bool:
        """Whether the job has its outcome."""
        return self.state in ("succeeded", "failed", "cancelled")

    @property
    def succeeded(self) -> bool:
        """Whether every replica has succeeded."""
        return self.state == "succeeded"

    def __str__(self) -> str:
        return self._sentence


@dataclass(frozen=True, kw_only=True)
class LogChunk:
    """Bytes that a rank wrote to `stdout` or `stderr`. They need not be a whole line."""

    rank: int
    stream: str
    data: bytes


class JobHandle:
    """One job, through all its attempts. It comes from `launch` or `attach`."""

    def __init__(self, native: _native.Handle, launchers: _native.Launchers) -> None:
        self._native, self._launchers = native, launchers

    @property
    def id(self) -> str:
        """The id by which any process can attach to the job."""
        return self._native.id

    def poll(self) -> Status:
        """Where the job stands. Never waits for the job."""
        with _warning(self._launchers):
            return _status(self._native.poll())

    def wait(self, timeout: float | None = None) -> Status:
        """Waits for the outcome. A timeout or Ctrl-C ends the wait, and not the job."""
        with _warning(self._launchers):
            return _status(self._native.wait(timeout))

    def terminate(self, grace: float | None = None) -> Status:
        """Sends SIGTERM, and SIGKILL after `grace` seconds. Returns once the job has ended."""
        with _warning(self._launchers):
            return _status(self._native.terminate(grace))

    def signal(self, signal: Signals | str) -> None:
        """Sends every worker SIGUSR1 or SIGUSR2."""
        self._native.signal(signal.name if isinstance(signal, Signals) else signal)

    def changes(self) -> Iterator[Status]:
        """The status now, and after each change until the outcome."""
        return map(_status, self._native.changes())

    def silence(self) -> float | None:
        """For how many seconds a running job has shown no progress. `None` if it does not run."""
        self.poll()
        return self._native.silence()

    def logs(
        self,
        *,
        rank: int | None = None,
        attempt: int | None = None,
        follow: bool = False,
        tail: int | None = None,
    ) -> Iterator[LogChunk]:
        """The job's output so far, or with `follow` until the job has ended.

        With `tail`, it begins with each worker's last lines.
        """
        for writer, is_error, data in self._native.logs(rank, attempt, follow, tail):
            yield LogChunk(rank=writer, stream="stderr" if is_error else "stdout", data=data)

    def follow(self) -> Status:
        """Copies the job's output to `sys.stdout` and `sys.stderr`, and returns its outcome."""
        unfinished: dict[tuple[int, str], bytes] = {}
        services = self._native.services

        def show(rank: int, stream: str, lines: list[bytes]) -> None:
            writer = f"{rank} {services[rank]}" if rank in services else rank
            prefix = "" if self._native.rank_count == 1 else f"[{writer}] "
            text = "".join(prefix + line.decode(errors="replace") for line in lines)
            print(text, end="", file=getattr(sys, stream), flush=True)

        for chunk in self.logs(follow=True):
            source = (chunk.rank, chunk.stream)
            lines = (unfinished.pop(source, b"") + chunk.data).splitlines(keepends=True)
            if lines and not lines[-1].endswith((b"\n", b"\r")):
                unfinished[source] = lines.pop()
            show(*source, lines)
        for source, rest in unfinished.items():
            show(*source, [rest + b"\n"])
        return self.wait()

    def rerun(self, *, detach: bool = False) -> JobHandle:
        """Launches the job again as a new one, with the same code."""
        with _warning(_launchers()) as launchers:
            return JobHandle(launchers.rerun(self._native, detach), launchers)

    def remove(self, *, folder: bool = False) -> None:
        """Deletes a job that has ended, with its logs and its record, and if asked its `folder`."""
        self._native.remove(folder)

    def __repr__(self) -> str:
        return f"<opweave.JobHandle {self.id}>"


class Jobs(Sequence[JobHandle]):
    """Several jobs, such as the members of a sweep. It comes from `launch_all` or `attach_all`."""

    def __init__(self, handles: Iterable[_native.Handle], launchers: _native.Launchers) -> None:
        self._jobs = [JobHandle(handle, launchers) for handle in handles]
        self._ids, self._launchers = [job.id for job in self._jobs], launchers

    def wait(self, timeout: float | None = None) -> list[Status]:
        """Waits for every outcome. A timeout or Ctrl-C ends the wait, and not the jobs."""
        with _warning(self._launchers):
            self._launchers.wait_all(self._ids, timeout)
        return [job.poll() for job in self]

    def terminate(self, grace: float | None = None) -> list[Status]:
        """Cancels them all, so that none starts in the place of another."""
        with _warning(self._launchers):
            self._launchers.terminate_all(self._ids, grace)
        return [job.poll() for job in self]

    def rerun(self, *, failed: bool = False, detach: bool = False) -> Jobs:
        """Launches them again as new jobs, or only those that have `failed`."""
        ids = [job.id for job in self if not failed or job.poll().state == "failed"]
        with _warning(_launchers()) as launchers:
            return Jobs(launchers.rerun_all(ids, detach), launchers)

    @overload
    def __getitem__(self, index: int) -> JobHandle: ...
    @overload
    def __getitem__(self, index: slice) -> list[JobHandle]: ...
    def __getitem__(self, index: int | slice) -> JobHandle | list[JobHandle]:
        return self._jobs[index]

    def __len__(self) -> int:
        return len(self._jobs)


def run(job: JobSpec, *, profile: str | None = None) -> Status:
    """Launches `job`, shows its output, and returns its outcome. Ctrl-C cancels it."""
    handle = launch(job, profile=profile)
    try:
        return handle.follow()
    except BaseException:
        handle.terminate()
        raise


def launch(job: JobSpec, *, detach: bool = False, profile: str | None = None) -> JobHandle:
    """Launches `job`, and returns once its backend has it, or at once if it comes `after` others.

    Without `detach`, a job on this machine is cancelled when this process ends.
    """
    with _warning(_launchers(profile)) as launchers:
        return JobHandle(launchers.launch(job.to_json(), detach), launchers)


def launch_all(job: JobSpec, *, detach: bool = False, profile: str | None = None) -> Jobs:
    """Launches a job for each combination in `job.sweep`, each in its turn."""
    with _warning(_launchers(profile)) as launchers:
        return Jobs(launchers.launch_all(job.to_json(), detach), launchers)


def dry_run(job: JobSpec, *, profile: str | None = None) -> str:
    """What `launch` would send to the backend, after the files of any `code`. Creates nothing."""
    with _warning(_launchers(profile)) as launchers:
        return launchers.dry_run(job.to_json())


def rank(job: JobSpec, *, profile: str | None = None) -> Queues:
    """The queues of all the job's backends, as `launch` would rank them."""
    with _warning(_launchers(profile)) as launchers:
        ranked = Queues()._with(launchers.rank(job.to_json()))
    ranked._job = job.to_json()
    return ranked


def attach_all(*jobs: str) -> Jobs:
    """Finds jobs by ids, names and patterns. A pattern passes over one that has been run again."""
    with _warning(_launchers()) as launchers:
        return Jobs(launchers.find_all(list(jobs)), launchers)


def attach(job: str) -> JobHandle:
    """Finds a job by its id, or by a name that only one job has."""
    with _warning(_launchers()) as launchers:
        return JobHandle(launchers.find(job), launchers)


def jobs(pattern: str = "*", *, on: str | None = None, state: str | None = None) -> list[Status]:
    """The jobs that `opweave list` shows."""
    if state not in (None, *_STATES):
        raise UsageError(f"unknown state {state!r}", hint=f"the states are {', '.join(_STATES)}")
    with _warning(_launchers()) as launchers:
        found = map(_status, launchers.list(on, pattern))
    return [status for status in found if state in (None, status.state)]


def queues(pattern: str = "*", *, on: str, regions: Iterable[str] = ()) -> Queues:
    """Asks a backend for its queues that match `pattern`, sorted by name."""
    regions = [regions] if isinstance(regions, str) else list(regions)
    with _warning(_launchers()) as launchers:
        return Queues()._with(launchers.queues(on, pattern, regions).get_matching(pattern))


def _launchers(profile: str | None = None) -> _native.Launchers:
    # -P, so that a file in the working folder cannot stand in for a module of the keeper's.
    return _native.Launchers([sys.executable, "-P", "-m", "opweave", "keeper"], profile)


@contextlib.contextmanager
def _warning(launchers: _native.Launchers) -> Iterator[_native.Launchers]:
    try:
        yield launchers
    finally:
        for text in launchers.take_warnings():
            warnings.warn(text, stacklevel=4)


def _status(report: tuple[str, str]) -> Status:
    return _from_keys(json.loads(report[0]), report[1])


def _from_keys(keys: dict[str, Any], sentence: str) -> Status:
    known = {key.name: keys[key.name] for key in fields(Status) if keys.get(key.name) is not None}
    for key in known.keys() & {"submitted", "started", "ended"}:
        known[key] = datetime.fromisoformat(known[key])
    known["attempts"] = [_from_keys(it, it["message"] or "") for it in known.get("attempts", ())]
    return Status(**known, _sentence=sentence)
