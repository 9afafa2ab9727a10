"""Launching jobs and following them, with the settings files that the command reads."""

from __future__ import annotations

import contextlib
import json
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from signal import Signals

from opweave import _native
from opweave._select import Queues
from opweave._spec import JobSpec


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
        self, *, rank: int | None = None, attempt: int | None = None, follow: bool = False
    ) -> Iterator[LogChunk]:
        """The job's output so far, or with `follow` until the job has ended."""
        for writer, is_error, data in self._native.logs(rank, attempt, follow):
            yield LogChunk(rank=writer, stream="stderr" if is_error else "stdout", data=data)

    def follow(self) -> Status:
        """Copies the job's output to `sys.stdout` and `sys.stderr`, and returns its outcome."""
        unfinished: dict[tuple[int, str], bytes] = {}

        def show(rank: int, stream: str, lines: list[bytes]) -> None:
            prefix = "" if self._native.world_size == 1 else f"[{rank}] "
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


def run(job: JobSpec) -> Status:
    """Launches `job`, shows its output, and returns its outcome. Ctrl-C cancels it."""
    handle = launch(job)
    try:
        return handle.follow()
    except BaseException:
        handle.terminate()
        raise


def launch(job: JobSpec, *, detach: bool = False) -> JobHandle:
    """Launches `job`, and returns once its backend has it.

    Without `detach`, a job on this machine is cancelled when this process ends.
    """
    with _warning(_launchers()) as launchers:
        return JobHandle(launchers.launch(job.to_json(), detach), launchers)


def dry_run(job: JobSpec) -> str:
    """What `launch` would send to the backend, after the files of any `code`. Creates nothing."""
    with _warning(_launchers()) as launchers:
        return launchers.dry_run(job.to_json())


def attach(job: str) -> JobHandle:
    """Finds a job by its id, or by a name that only one job has."""
    with _warning(_launchers()) as launchers:
        return JobHandle(launchers.find(job), launchers)


def jobs(*, on: str | None = None) -> list[Status]:
    """The jobs that `opweave list` shows."""
    with _warning(_launchers()) as launchers:
        return [_status(report) for report in launchers.list(on)]


def queues(pattern: str = "*", *, on: str, regions: Iterable[str] = ()) -> Queues:
    """Asks a backend for its queues that match `pattern`, sorted by name."""
    regions = [regions] if isinstance(regions, str) else list(regions)
    with _warning(_launchers()) as launchers:
        return Queues()._with(launchers.queues(on, pattern, regions).get_matching(pattern))


def _launchers() -> _native.Launchers:
    # -P, so that a file in the working folder cannot stand in for a module of the keeper's.
    return _native.Launchers([sys.executable, "-P", "-m", "opweave", "keeper"])


@contextlib.contextmanager
def _warning(launchers: _native.Launchers) -> Iterator[_native.Launchers]:
    try:
        yield launchers
    finally:
        for text in launchers.take_warnings():
            warnings.warn(text, stacklevel=4)


def _status(report: tuple[str, str]) -> Status:
    keys = json.loads(report[0])
    known = {key.name: keys[key.name] for key in fields(Status) if key.name in keys}
    return Status(**known, _sentence=report[1])
