"""Plans that have started: in step, or driven by a caller."""

from __future__ import annotations

import threading
import time
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Self

from opweave import _native
from opweave._errors import RunError, WaitTimeout
from opweave._graph import Plan, Timeline

if TYPE_CHECKING:
    from opweave._exec import Job

# How long an awaited result occupies a thread after its task has been cancelled.
_AWAIT_SLICE = 0.1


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
