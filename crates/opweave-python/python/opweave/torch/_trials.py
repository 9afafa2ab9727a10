"""Makes attempts, tells every rank how they went, and undoes them or lets them count."""

from __future__ import annotations

import enum
import json
import math
import operator
import struct
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from opweave._errors import TaskError, UsageError
from opweave._runs import InStep
from opweave.torch import _copies, _stopping, _ties, _totals
from opweave.torch._attempt import Attempt, Splitter
from opweave.torch._backups import Backups
from opweave.torch._batch import Cutter, mutable_in
from opweave.torch._errors import CutError, MemoryLimitError, SplitError
from opweave.torch._gradients import Gradients
from opweave.torch._journal import Journal, root_of, shown
from opweave.torch._memory import Levels
from opweave.torch._places import Change
from opweave.torch._random import Randomness
from opweave.torch._reach import Look, Reach
from opweave.torch._released import Absent
from opweave.torch._schedule import Action
from opweave.torch._stages import Stages
from opweave.torch._weighing import Count
from opweave.torch._weights import Weights
from opweave.torch._withholding import Withholding

# A rank's loss, correction and findings. Its reports on the weights follow.
_HEADER = struct.Struct("ddH")
# Among so many of a router's choices, one may well be decided by rounding.
_MANY = 10_000
_REFUSALS = {
    kind.__name__: kind for kind in (Absent, CutError, MemoryLimitError, SplitError, UsageError)
}


class Found(enum.IntFlag):
    # Something has happened that no check has seen.
    NEWS = enum.auto()
    DRAWS = enum.auto()
    OVERRUN = enum.auto()
    # Routers have let tokens queue for experts, or made so many choices that some are close.
    QUEUES = enum.auto()
    CLOSE_CHOICES = enum.auto()
    # It has computed in float16, or in bfloat16.
    HALF = enum.auto()
    BFLOAT = enum.auto()
    # The model has changed: anything, a list or dict among its arguments, a microbatch's copy of
    # one, or another object among them.
    CHANGES = enum.auto()
    CHANGED_INPUT = enum.auto()
    CHANGED_COPY = enum.auto()
    CHANGED_OBJECT = enum.auto()
    # The buckets do not have the gradients that they should.
    REGROUP = enum.auto()
    # A rank has been asked to stop.
    STOPPING = enum.auto()
    # There is more to tell than fits in the header.
    MORE = enum.auto()


_CHANGED_ROOTS = {
    "input": Found.CHANGED_INPUT,
    "copy": Found.CHANGED_COPY,
    "object": Found.CHANGED_OBJECT,
}


@dataclass(slots=True)
class Outcome:
    """Of an attempt. All but the changes, outputs and correction is the same on all ranks."""

    loss: float = math.nan
    metrics: dict[str, float] = field(default_factory=dict)
    outputs: list[Any] | None = None
    is_idle: bool = False
    # What the gradients are still to be multiplied by, if any number makes them right.
    correction: float | None = None
    found: Found = Found(0)
    changes: list[Change] = field(default_factory=list)
    changed: dict[str, torch.Tensor] = field(default_factory=dict)
    # On the weights. Those of the first copy's ranks speak for all copies.
    reports: list[bytes] = field(default_factory=list)
    more: list[dict[str, Any]] = field(default_factory=list)


IsNew = Callable[[Attempt, Outcome], bool]


class Trials:
    def __init__(
        self,
        schedule: list[Action],
        for_checks: list[Action],
        splitter: Splitter,
        weights: Weights,
        journal: Journal,
        backups: Backups,
        randomness: Randomness,
        count: Count | None,
        levels: Levels | None,
    ) -> None:
        self.weights, self.group, self.splitter = weights, weights.group, splitter
        self.journal, self.backups, self.randomness = journal, backups, randomness
        self.gradients = Gradients(weights, splitter.replays and not journal.per_microbatch)
        # The rank of the last stage in the first copy, and in this one.
        self.last_rank = weights.rank_of[-1]
        self.own_last = self.last_rank + self.group.copy
        # By whether they have backward passes, and whether the copies share a batch.
        self.runs: dict[tuple[bool, bool], InStep] = {}
        self._schedules = {True: schedule, False: for_checks}
        self.levels, self.count = levels, count
        self.stages = Stages(splitter, weights, journal, backups, randomness, count, levels)
        self._cutter: Any = None
        self.withholding = Withholding(journal.reach)
        # As things were before the parameters' hooks ran, if any has.
        self._unhooked: list[Look] = []
        # The tensors that have changed in this step with no copy to set them back from.
        self._lost: set[str] = set()

    @contextmanager
    def step(self, cutter: Cutter, backward: bool) -> Iterator[None]:
        """Around a step's attempts. Whatever has not been kept by its end is undone."""
        self._cutter, self._lost = cutter, set()
        self.randomness.begin_step(salt=0 if backward else cutter.digest + 1)
        # In inference mode, tensors would not count their changes.
        with self.splitter, torch.inference_mode(False), torch.set_grad_enabled(backward):
            self.splitter.reconsider(self.journal.begin_step(), [])
            self.gradients.set_aside(self.journal.reach.look().tensors)
            try:
                yield
            except BaseException:
                self.undo()
                raise
            finally:
                self.gradients.put_back()
                self.withholding.note(self.journal.since(self._unhooked), is_whole=True)
                self.journal.end_step()
                self._cutter, self._unhooked = None, []

    def make(self, attempt: Attempt, is_new: IsNew | None = None) -> Outcome | None:
        """Returns `None`, having undone it, if it must be made otherwise. Raises a refusal."""
        run = self._run(attempt)
        self.begin(attempt)
        outcome = Outcome(outputs=attempt.outputs, is_idle=attempt.is_idle)
        self.stages.begin(attempt, partial(self._report, attempt, outcome, is_new))
        try:
            gathered = run.step()
        except BaseException as error:
            if not isinstance(error, TaskError):
                # The step is half done, and other ranks must not wait for the rest.
                self.close()
            raise
        finally:
            self.stages.begin(None, None)
        sums = self._read(gathered, attempt, outcome)
        self.withholding.hear(slot for more in outcome.more for slot in more["withheld"])
        bulk = {path for more in outcome.more for path in more["bulk"]}
        # A refusal may be only for want of following those.
        for rank, more in enumerate(() if bulk else outcome.more):
            if refusal := more["refusal"]:
                own = attempt.refusal if rank == self.group.rank else None
                raise own or _REFUSALS[refusal[0]](refusal[1])._hinted(refusal[2])
        _ties.reconcile(self.weights, sums)
        to_open = {unit for more in outcome.more for unit in more["to_open"]}
        is_misplaced = any(more["is_misplaced"] for more in outcome.more)
        self.stages.buckets.is_stale |= Found.REGROUP in outcome.found
        if to_open or bulk or is_misplaced or Found.REGROUP in outcome.found:
            self.undo()
            self.learn(to_open, bulk)
            if is_misplaced:
                self.weights.stop_guessing()
            return None
        if Found.OVERRUN not in outcome.found:
            self.weights.learn(outcome.reports)
        return outcome

    def begin(self, attempt: Attempt, copies_all: bool = False) -> None:
        cutter, inputs = self._cutter, None
        if cutter.objects:
            containers = [one for one in cutter.objects if isinstance(one, list | dict)]
            copies = tuple(tuple(mutable_in(part.batch)) for part in attempt.parts if part)
            roots = {"input": tuple(containers), "object": tuple(cutter.objects), "copy": copies}
            inputs = Reach(roots, self.journal.reach.scope)
        tensors = self.journal.begin_attempt(inputs).tensors
        if attempt.is_survey:
            self.withholding.withhold(is_cut=cutter.parts > 1 or cutter.is_own)
        self.backups.begin(tensors, cutter.tensors, attempt.watched or copies_all)
        self.weights.begin_attempt(attempt.watched)
        self.randomness.begin_attempt(attempt.watched)

    def learn(self, to_open: set[int], bulk: Collection[str]) -> None:
        """After an attempt is undone: these units and large containers need a closer look."""
        self.splitter.open(to_open)
        if bulk:
            self.journal.reach.follow(bulk)

    def undo(self, but_gradients: bool = False) -> None:
        self.journal.undo()
        self.backups.undo()
        if not but_gradients:
            self.gradients.clear()

    def complete_gradients(self, outcome: Outcome) -> None:
        guests = [more["guests"] for more in outcome.more]
        self.gradients.complete(outcome.correction or 1.0, outcome.reports, guests)

    def keep(self, outcome: Outcome, backward: bool) -> None:
        last = None
        if self.splitter.replays and self.group.rank != self.own_last:
            last = outcome.more[self.own_last]["state"] if outcome.more else []
        self.journal.commit(last, self.weights.device)
        if Found.CHANGES in outcome.found and self.group.copies > 1:
            tensors = self.journal.reach.look().tensors
            _copies.align(self.group, self.backups, tensors, outcome.changed, outcome.is_idle)
        self.backups.forget()
        if backward:
            self.complete_gradients(outcome)
            self._unhooked = [self.journal.reach.look()] if self.gradients.has_hooks else []
            self.gradients.call_hooks()
            if Found.OVERRUN not in outcome.found:
                self.weights.settle()
            if Found.DRAWS in outcome.found:
                self.randomness.move_on()

    def close(self) -> None:
        self.close_runs()
        self.group.close()

    def close_runs(self) -> None:
        for run in self.runs.values():
            run.close()

    def _run(self, attempt: Attempt) -> InStep:
        key, schedule = (attempt.backward, attempt.is_shared), self._schedules[attempt.is_shared]
        if all(key) and self.stages.buckets.arrange(schedule) and key in self.runs:
            self.runs.pop(key).close()
        if key not in self.runs:
            options: Any = {"timeout": self.group.timeout, "record": bool(self.levels)}
            self.runs[key] = self.group.job.in_step(self.stages.plan(schedule, *key), **options)
        return self.runs[key]

    def _report(self, attempt: Attempt, outcome: Outcome, is_new: IsNew | None) -> bytes:
        """This rank's last task in an attempt."""
        found = Found.NEWS * self.randomness.has_begun_to_draw()
        found |= Found.DRAWS * self.randomness.drew | Found.OVERRUN * attempt.overran
        found |= Found.QUEUES * attempt.has_queues | Found.CLOSE_CHOICES * (attempt.choices > _MANY)
        found |= Found.HALF * (torch.float16 in attempt.types)
        found |= Found.BFLOAT * (torch.bfloat16 in attempt.types)
        found |= Found.STOPPING * _stopping.is_asked() | Found.NEWS * attempt.has_compiled
        if attempt.backward and attempt.is_shared:
            found |= Found.REGROUP * (not self.stages.buckets.finish())
        try:
            found |= self._take_stock(attempt, outcome)
            if attempt.records and not attempt.is_spoiled and not attempt.is_shared:
                _totals.weigh(attempt)
            if is_new is not None and not attempt.is_spoiled and is_new(attempt, outcome):
                found |= Found.NEWS
        except (SplitError, UsageError) as refusal:
            attempt.refusal = attempt.refusal or refusal
        has_state = outcome.changes and self.group.rank == self.own_last and self.splitter.replays
        error, withheld = attempt.refusal, self.withholding.tell()
        found |= Found.NEWS * bool(withheld)
        own = {
            "refusal": error and (type(error).__name__, str(error), error.hint),
            "to_open": sorted(attempt.to_open),
            "bulk": self.journal.changed_bulk(),
            "withheld": withheld,
            "is_misplaced": attempt.is_misplaced,
            "metrics": attempt.metrics,
            "guests": self.gradients.guests(),
            "state": self.journal.outcome() if has_state else [],
        }
        outcome.more = [own]
        factor = attempt.corrections[0] if attempt.corrections else math.nan
        header = _HEADER.pack(attempt.loss, factor, found | Found.MORE * any(own.values()))
        changed = {id(tensor) for tensor in outcome.changed.values()}
        return header + self.weights.report(changed) + _ties.checksums(self.weights)

    def _take_stock(self, attempt: Attempt, outcome: Outcome) -> int:
        is_news = self.journal.catch_up()
        if attempt.backward:
            self.withholding.note(self.journal.between_calls(), is_whole=False)
        outcome.changes, outcome.changed = self.journal.changes(), self.backups.changed()
        if not outcome.changes and not outcome.changed:
            return Found.NEWS * is_news
        # These may be the backward passes' changes. A survey shows those of the forward passes.
        is_mixed = attempt.backward and (is_news or attempt.watched)
        attempt.to_open |= self.splitter.reconsider(
            [] if is_mixed else outcome.changes, [*outcome.changed.values()]
        )
        for path in outcome.changed:
            if path in self._lost:
                raise SplitError(
                    f"`{shown(path)}` has begun to change in the forward pass, and is too large to "
                    "have been copied, so that one call too many has changed it",
                    hint="change it in the training loop instead",
                )
        self._lost.update(path for path in outcome.changed if not self.backups.has_copy(path))
        self.backups.changing.update(outcome.changed)
        roots = set(map(root_of, outcome.changes))
        found = Found.CHANGES | Found.NEWS * is_news
        return found | sum(_CHANGED_ROOTS.get(root, 0) for root in roots)

    def _read(self, gathered: bytes, attempt: Attempt, outcome: Outcome) -> list[bytes]:
        """Fills in `outcome`, and returns each rank's checksums."""
        size = len(gathered) // len(self.group.ranks)
        flags, sums, found = _HEADER.size + len(self.weights.common), [], 0
        for rank in self.group.ranks:
            report = gathered[rank * size :][:size]
            loss, factor, theirs = _HEADER.unpack_from(report)
            found |= theirs
            if rank == self.last_rank:
                outcome.loss, outcome.correction = loss, None if math.isnan(factor) else factor
            outcome.reports.append(report[_HEADER.size : flags])
            if copy := rank % self.group.copies:
                merged = map(operator.or_, outcome.reports[rank - copy], outcome.reports[rank])
                outcome.reports[rank - copy] = bytes(merged)
                outcome.reports[rank] = bytes(flags - _HEADER.size)
            sums.append(report[flags:])
        if attempt.is_shared and attempt.corrections:
            outcome.correction = attempt.corrections[self.group.copy]
        outcome.found = Found(found)
        own, outcome.more = outcome.more[0], []
        if Found.MORE in outcome.found:
            outcome.more = [json.loads(one) for one in self.group.gather(json.dumps(own))]
            outcome.metrics = outcome.more[self.last_rank]["metrics"]
        return sums
