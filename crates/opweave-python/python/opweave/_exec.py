"""Joining a job, and running plans on it."""

from __future__ import annotations

import atexit
import os
import threading
import time
import warnings
import weakref
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple, Self

from opweave import _native
from opweave._errors import RunError, WaitTimeout
from opweave._graph import Plan, Timeline

# How long an awaited result occupies a thread after its task has been cancelled.
_AWAIT_SLICE = 0.1

_joined: Job | None = None
_joining = threading.Lock()
_open: weakref.WeakSet[Job] = weakref.WeakSet()


def join(*, timeout: float | None = None) -> Job:
    """Joins the job that this process was started in, by `opweave run` or torchrun.

    Waits until all ranks have come, for `timeout` seconds or else `OPWEAVE_JOIN_TIMEOUT`.
    Later calls return the same job.
    """
    global _joined
    with _joining:
        if _joined is None or _joined not in _open:
            _joined = Job(_native.Job.join(timeout))
            if _joined._native.warning:
                warnings.warn(_joined._native.warning, stacklevel=2)
        return _joined


class _Options(NamedTuple):
    place: dict[str, int]
    in_flight: int | None
    timeout: float | None
    record: bool


class Job:
    """This rank's membership of a job. It comes from `join`, `alone` or `threads`.

    Any number of plans can run on it, as long as every rank starts them in the same order.
    The three ways to start one take the same options:

    - `place` gives actors their ranks. By default they go to the ranks in order.
    - `in_flight` is how many executions may be under way at once; 10 by default.
    - `timeout` is how many seconds any one wait may last; for ever by default.
    - `record` keeps the times of all operations, for `timeline`.
    """

    def __init__(self, native: _native.Job) -> None:
        self._native = native
        self._runs: weakref.WeakSet[InStep | Caller] = weakref.WeakSet()
        _open.add(self)

    @classmethod
    def alone(cls) -> Job:
        """A job of this process alone, in which a driven plan runs its actors as threads."""
        return cls.threads(1)[0]

    @classmethod
    def threads(cls, ranks: int) -> list[Job]:
        """All ranks of a job within this process, each for a thread of its own."""
        return [cls(native) for native in _native.Job.threads(ranks)]

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""
        return self._native.rank

    @property
    def world_size(self) -> int:
        """How many ranks the job has."""
        return self._native.world_size

    def in_step(
        self,
        plan: Plan,
        *,
        place: Mapping[str, int] | None = None,
        in_flight: int | None = None,
        timeout: float | None = None,
        record: bool = False,
    ) -> InStep:
        """Starts `plan` for training: each rank has one actor, and calls `step` for it."""
        options = _Options(dict(place or {}), in_flight, timeout, record)
        return InStep(self._native.in_step(plan._native, plan._functions, options), self, plan)

    def drive(
        self,
        plan: Plan,
        *,
        place: Mapping[str, int] | None = None,
        in_flight: int | None = None,
        timeout: float | None = None,
        record: bool = False,
    ) -> Caller:
        """Starts `plan` for serving, with this rank as its caller. All others `serve`."""
        options = _Options(dict(place or {}), in_flight, timeout, record)
        native = self._native.drive(plan._native, plan._functions, options)
        return Caller(native, self, plan, timeout)

    def serve(
        self,
        plan: Plan,
        *,
        place: Mapping[str, int] | None = None,
        in_flight: int | None = None,
        timeout: float | None = None,
        record: bool = False,
    ) -> None:
        """Runs this rank's actors for the rank that drives `plan`, until that one closes."""
        options = _Options(dict(place or {}), in_flight, timeout, record)
        self._native.serve(plan._native, plan._functions, options)

    def close(self) -> None:
        """Ends this rank's runs, and leaves the job. The interpreter's exit does so too."""
        for run in list(self._runs):
            run._abandon()
        self._native.close()
        _open.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<opweave.Job rank {self.rank} of {self.world_size}>"


class InStep:
    """This rank's part of a plan that runs in step. It comes from `Job.in_step`."""

    def __init__(self, native: _native.InStep, job: Job, plan: Plan) -> None:
        self._native, self._job, self._plan = native, job, plan
        job._runs.add(self)

    def step(self, input: Any = None) -> Any:
        """Runs this rank's tasks once, on this thread, and returns this rank's outputs.

        No outputs are `None`, one is itself, and several are a tuple.
        """
        return self._native.step(input)

    def resume(self) -> Any:
        """Goes on with a step whose wait timed out or was interrupted."""
        return self._native.resume()

    def timeline(self) -> Timeline:
        """The last step of a run that records. Every rank must call this at the same point."""
        return Timeline(self._native.timeline(), self._plan._functions)

    def close(self) -> None:
        """Ends the run."""
        self._native.close()

    def _abandon(self) -> None:
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Caller:
    """Submits executions of a plan, from any number of threads. It comes from `Job.drive`."""

    def __init__(self, native: _native.Caller, job: Job, plan: Plan, timeout: float | None) -> None:
        self._native, self._job, self._plan, self._timeout = native, job, plan, timeout
        job._runs.add(self)

    def call(self, input: Any = None) -> Any:
        """Runs one execution. No outputs are `None`, one is itself, and several are a tuple."""
        return self._native.call(input)

    def submit(self, input: Any = None) -> Future:
        """Starts an execution. At the `in_flight` limit it first waits until one has finished."""
        return Future(self._native.submit(input), self)

    def timeline(self) -> Timeline:
        """The latest finished execution of a run that records."""
        return Timeline(self._native.timeline(), self._plan._functions)

    def close(self) -> None:
        """Finishes the executions in flight, and ends the run on every rank."""
        self._native.close(True)

    def _abandon(self) -> None:
        self._native.close(False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        self._native.close(raised is None)


class Future:
    """The outputs of an execution that may still be under way. It can be awaited."""

    def __init__(self, pending: _native.Pending, caller: Caller) -> None:
        # The caller is kept, since dropping it would drop the execution.
        self._waiting: tuple[_native.Pending, Caller] | None = (pending, caller)
        self._timeout = caller._timeout
        self._lock = threading.Lock()
        self._outputs: Any = None
        self._error: RunError | None = None

    def result(self, timeout: float | None = None) -> Any:
        """Waits for the outputs, for `timeout` seconds or else the run's own."""
        with self._lock:
            if self._waiting is not None:
                try:
                    timeout = self._timeout if timeout is None else timeout
                    self._outputs = self._waiting[0].wait(timeout)
                except RunError as error:
                    self._error = error
                self._waiting = None
        if self._error is not None:
            raise self._error
        return self._outputs

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio  # It takes longer to import than all of opweave.

        start = time.monotonic()
        while True:
            try:
                return (yield from asyncio.to_thread(self.result, _AWAIT_SLICE).__await__())
            except WaitTimeout:
                if self._timeout is not None and time.monotonic() - start >= self._timeout:
                    raise


@atexit.register
def _leave() -> None:
    """A process that ends without leaving counts as lost, and Python need not drop anything."""
    for job in list(_open):
        job.close()


# A child shares its parent's connections, and must not say goodbye on them.
os.register_at_fork(after_in_child=_open.clear)
