"""This rank's stages, as the tasks of a schedule."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any

import torch

from opweave._errors import UsageError
from opweave._graph import Graph, Plan
from opweave.torch import _private, _released, _totals
from opweave.torch._attempt import Attempt, Splitter
from opweave.torch._backups import Backups
from opweave.torch._backward import Backward, Gradients
from opweave.torch._batch import Part
from opweave.torch._buckets import Buckets
from opweave.torch._crossing import Handover, Label
from opweave.torch._errors import SplitError
from opweave.torch._journal import Journal
from opweave.torch._memory import Levels
from opweave.torch._observer import Observer
from opweave.torch._random import TURN, Randomness
from opweave.torch._schedule import Action
from opweave.torch._weighing import record_of
from opweave.torch._weights import Weights


class Stages:
    """Holds each microbatch's graph from its forward pass until its backward pass."""

    def __init__(
        self,
        splitter: Splitter,
        weights: Weights,
        journal: Journal,
        backups: Backups,
        randomness: Randomness,
        count: Callable[[Part], float] | None,
        levels: Levels | None,
    ) -> None:
        self._splitter, self._journal, self._backups = splitter, journal, backups
        self._randomness, self._count, self._held = randomness, count, weights
        self._group, self.buckets = weights.group, Buckets(weights)
        # The difference shows in the time of a small stage.
        self._run_backward = _private.run_backward if splitter.replays else torch.autograd.backward
        self._last, self._levels = splitter.stages - 1, levels
        self._attempt: Any = None
        # Held only during an attempt: the garbage collector sees no circle through a run.
        self._report: Any = None
        self._graphs: dict[tuple[int, int], Backward] = {}
        # The gradients of each microbatch's terms.
        self._starts: dict[int, Gradients] = {}

    def plan(self, schedule: list[Action], backward: bool, is_shared: bool) -> Plan:
        """The schedule, and then an exchange of each rank's report.

        If the copies share a batch, their last stages tell the first copy's what they have found.
        That works out the batch's loss, and every rank hears of it before it adds up gradients.
        """
        ranks = self._group.ranks
        graph = Graph(actors=[f"rank{rank}" for rank in ranks])
        passes: dict[str, Callable[..., Any]] = {
            "Forward": self.forward,
            "Backward": self.backward,
            "Input": self.inputs,
            "Weight": self.weights,
        }
        kinds = {*passes, *["Reduce"] * is_shared} if backward else {"Forward"}
        schedule = [action for action in schedule if action.kind in kinds]
        lasts = [one for one in schedule if one.stage == self._last and is_shared]
        telling = {one.rank: one for one in lasts if one.kind == "Forward"}
        # As late as can be, so that the stage before does not wait for the other copies.
        weighing = [one for one in lasts if one.kind in ("Forward", "Backward", "Input")]
        weighing = [one for one in weighing if one.rank == min(telling)][-1:]
        unaware = set(ranks if is_shared else ())

        def hear(rank: int) -> None:
            if rank in unaware:
                unaware.remove(rank)
                graph.task(f"hear{rank}", f"rank{rank}", self._hear, inputs=["weigh"], cost=0)

        for action in schedule:
            actor = f"rank{action.rank}"
            if action.kind == "Reduce":
                hear(action.rank)
                self.buckets.add_tasks(graph, action)
                continue
            run = partial(passes[action.kind], action.stage, action.microbatch)
            graph.task(
                action.name,
                actor,
                partial(self._noting, action.name, run) if self._levels and backward else run,
                inputs=action.inputs,
                cost=action.cost,
                transport=self._group.transport,
            )
            if telling.get(action.rank) is action:
                graph.task(f"tell{action.rank}", actor, self._tell, cost=0)
            if action in weighing:
                told = [f"tell{rank}" for rank in sorted(telling)]
                graph.task("weigh", actor, self._weigh_all, inputs=told, cost=0)
        for rank in ranks:
            hear(rank)
        ends = [graph.task(f"end{rank}", f"rank{rank}", self._end, cost=0) for rank in ranks]
        graph.collective("all-gather", ends)
        graph.output(*ends)
        return graph.plan()

    def begin(self, attempt: Attempt | None, report: Callable[[], bytes] | None) -> None:
        self._attempt, self._report, self._graphs, self._starts = attempt, report, {}, {}
        self.buckets.begin()
        if self._levels and attempt and attempt.backward:
            self._levels.begin()

    def _noting(self, task: str, run: Callable[..., Any], *inputs: Any) -> Any:
        assert self._levels is not None
        result = run(*inputs)
        self._levels.note(task, self._graphs.values())
        return result

    def _tell(self) -> str:
        return _totals.tell(self._attempt, self._group.copy)

    def _weigh_all(self, *told: str) -> str:
        return _totals.weigh_all(self._attempt, told)

    def _hear(self, verdict: str) -> None:
        attempt = self._attempt
        _totals.hear(attempt, verdict)
        self.buckets.correction = (
            attempt.corrections[self._group.copy] if attempt.corrections else 1
        )

    def _end(self) -> bytes:
        return self._report()

    def forward(self, stage: int, number: int, message: Any = None) -> Any:
        """Passes on nothing if the microbatch is empty, or the attempt is not going to count."""
        attempt: Attempt = self._attempt
        part, received = attempt.parts[number] if number < len(attempt.parts) else None, Handover()
        if stage > 0:
            digest, header, *tensors = message
            if digest != attempt.digest:
                attempt.refusal = _totals.different_batches(attempt)
            if header is None:
                part = None
            else:
                received = Handover(*read_header(header), tensors)
        if part is not None and not attempt.is_spoiled:
            try:
                return self._compute(attempt, stage, number, part, received)
            except (SplitError, UsageError) as refusal:
                absent = refusal.tensor if isinstance(refusal, _released.Absent) else None
                attempt.is_misplaced = self._held.of(absent) in self._held.guessed
                # It may be only for want of what a unit that is to be opened has left out.
                attempt.refusal = None if attempt.to_open or attempt.is_misplaced else refusal
        return attempt.digest, None

    def _compute(
        self, attempt: Attempt, stage: int, number: int, part: Part, received: Handover
    ) -> Any:
        observer = attempt.observer(number, is_last=stage == self._last)
        among_all = number * self._group.copies + self._group.copy
        with self._randomness.of(stage, among_all, attempt.salt):
            self._journal.enter(stage)
            self._backups.enter()
            _released.state.in_forward = True
            try:
                leaves, result = self._splitter.run(attempt, stage, part, received, observer)
            finally:
                _released.state.in_forward = False
                self._backups.leave()
                self._journal.leave(closely=attempt.watched or number == 0)
        if attempt.is_spoiled:
            return attempt.digest, None
        if observer.feedback is not None:
            attempt.fed_back += observer.feedback.values
        if observer.routing is not None:
            attempt.choices += observer.routing.choices
            attempt.types |= observer.types
            attempt.has_queues |= observer.routing.has_queues
        if observer.terms is not None:
            outputs = self._weigh(attempt, number, part, observer, result)
            message = None
        else:
            pairs = zip(result.labels, result.tensors, strict=True)
            outputs = [one for label, one in pairs if label.wants_gradient]
            message = attempt.digest, json.dumps((result.header, result.labels)), *result.tensors
        if attempt.backward and not attempt.is_idle:
            # Divided, the backward pass would compute those blocks twice more, and keep them.
            run = self._run_again if attempt.recomputes else self._run_backward
            self._graphs[stage, number] = Backward(leaves, outputs, run, not attempt.recomputes)
        return message

    def _run_again(self, *args: Any) -> None:
        """Computing again draws again. A GPU's backward pass has a thread of its own."""
        with TURN if self._held.device.type == "cpu" else nullcontext():
            self._run_backward(*args)

    def _weigh(
        self, attempt: Attempt, number: int, part: Part, observer: Observer, loss: Any
    ) -> list[Any]:
        """Returns where the gradients of the loss's terms go in."""
        assert observer.terms is not None
        record = record_of(part, observer.terms, loss, self._count)
        attempt.records[number] = record
        if attempt.weighting is None:
            rows = attempt.rows or sum(one.rows for one in attempt.parts if one)
            attempt.weighting = attempt.weigher.estimate(record, rows / part.rows)
        roots = attempt.weighting.roots(record, attempt.sign) if attempt.weighting else None
        if roots is None:
            attempt.missed.append(record)
        self._starts[number] = [gradient for _, gradient in roots or ()]
        record.forget_graph()
        return [edge for edge, _ in roots or ()]

    def backward(self, stage: int, number: int, gradients: Any = None) -> Gradients | None:
        graph = self._graphs.pop((stage, number), None)
        return self._go_back(Backward.whole, graph, stage, number, gradients)

    def inputs(self, stage: int, number: int, gradients: Any = None) -> Gradients | None:
        graph = self._graphs.get((stage, number))
        return self._go_back(Backward.inputs, graph, stage, number, gradients)

    def weights(self, stage: int, number: int) -> None:
        if (graph := self._graphs.pop((stage, number), None)) and not self._attempt.is_spoiled:
            with self._as_in_forward(stage, number):
                graph.weights()

    def _go_back(
        self, how: Callable[..., Gradients], graph: Any, stage: int, number: int, gradients: Any
    ) -> Gradients | None:
        if stage == self._last:
            gradients = self._starts.pop(number, None)
        if graph is None or gradients is None or self._attempt.is_spoiled:
            self._graphs.pop((stage, number), None)
            return None
        if not self._attempt.watched and stage not in self._attempt.eager:
            return how(graph, gradients)
        with self._as_in_forward(stage, number):
            return how(graph, gradients)

    @contextmanager
    def _as_in_forward(self, stage: int, number: int) -> Iterator[None]:
        """Checkpoints are computed again as they were the first time."""
        with ExitStack() as stack:
            if self._attempt.watched or stage in self._attempt.eager:
                stack.enter_context(TURN)
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self._attempt.watched:
                self._journal.watch()
                stack.callback(self._journal.leave)
                stack.enter_context(self._attempt.observer(number, is_last=False))
            yield


@lru_cache(maxsize=16)
def read_header(header: str) -> tuple[Any, list[Label]]:
    """Most microbatches come with the same header, and nothing changes what is read from one."""
    own, labels = json.loads(header)
    return own, [Label(*label) for label in labels]
