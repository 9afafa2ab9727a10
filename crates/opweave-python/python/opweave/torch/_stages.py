"""This rank's stages, as the tasks of a named schedule."""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch

from opweave._errors import UsageError
from opweave._graph import Graph, Plan
from opweave.torch import _released
from opweave.torch._backward import Backward, Gradients
from opweave.torch._batch import Microbatch
from opweave.torch._forward import Handover, Splitter

Loss = Callable[[Any, Any], torch.Tensor]

_LOSS = struct.Struct("d")
# Most microbatches come with the same header, and nothing changes what is read from one.
_read_header = lru_cache(maxsize=16)(json.loads)


@dataclass(frozen=True)
class Action:
    """A task of a schedule: `2F0` is stage 2's forward pass over microbatch 0."""

    name: str
    rank: int
    stage: int
    kind: str
    microbatch: int
    inputs: list[str]


def actions(schedule: str, ranks: int, microbatches: int, stages: int) -> list[Action]:
    if stages % ranks:
        raise UsageError(
            f"`split` makes {stages} stages, which {ranks} ranks cannot share evenly\n"
            f"hint: name {ranks - 1} modules, or start {stages} ranks"
        )
    # Alone first, so that its own mistakes are not blamed on the number of stages.
    Graph.pipeline(schedule, ranks=ranks, microbatches=microbatches)
    try:
        graph = Graph.pipeline(
            schedule, ranks=ranks, microbatches=microbatches, chunks=stages // ranks
        )
    except UsageError as error:
        raise UsageError(
            f"`split` makes {stages} stages and the job has {ranks} rank{'s' * (ranks > 1)}, but "
            f"{error}" + f"\nhint: `opweave run -n {stages} -- ...` starts more" * (ranks == 1)
        ) from None
    found = []
    for task in json.loads(graph.to_json())["tasks"]:
        stage, kind, microbatch = re.split("([FBIW])", task["name"])
        rank = int(task["actor"].removeprefix("rank"))
        # What a stage has from its own earlier passes stays in Python.
        inputs = [name for name in task.get("inputs", []) if re.split("[FBIW]", name)[0] != stage]
        found.append(Action(task["name"], rank, int(stage), kind, int(microbatch), inputs))
    return found


class Stages:
    """Holds each microbatch's graph from its forward pass until its backward pass."""

    def __init__(self, splitter: Splitter, loss: Loss) -> None:
        self._splitter, self._loss = splitter, loss
        self._last = splitter.layout.stages - 1
        self._microbatches: list[Microbatch | None] = []
        self._digest = 0
        self._way: Hashable = None
        self._graphs: dict[tuple[int, int], Backward] = {}
        self._losses: dict[int, torch.Tensor] = {}

    def plan(self, schedule: list[Action], backward: bool) -> Plan:
        """The schedule, and then an exchange of the loss and of each rank's report."""
        weights = self._splitter.weights
        graph = Graph(actors=[f"rank{rank}" for rank in weights.group.ranks])
        passes: dict[str, Callable[..., Any]] = {
            "F": self._forward,
            "B": self._backward,
            "I": self._inputs,
            "W": self._weights,
        }
        for action in schedule:
            if backward or action.kind == "F":
                graph.task(
                    action.name,
                    f"rank{action.rank}",
                    partial(passes[action.kind], action.stage, action.microbatch),
                    inputs=action.inputs,
                    cost=2 if action.kind == "B" else 1,
                    transport=weights.transport,
                )
        ends = [
            graph.task(f"end{rank}", f"rank{rank}", self._report, cost=0)
            for rank in weights.group.ranks
        ]
        graph.collective("all-gather", ends)
        graph.output(*ends)
        return graph.plan()

    def begin(self, microbatches: list[Microbatch | None], digest: int, way: Hashable) -> None:
        self._microbatches, self._digest, self._way = microbatches, digest, way

    def clear(self) -> None:
        self._microbatches, self._graphs, self._losses = [], {}, {}

    def read(self, gathered: bytes) -> tuple[float, list[bytes]]:
        """The batch's loss, and each rank's report on its weights."""
        size = len(gathered) // len(self._splitter.weights.group.ranks)
        starts = range(0, len(gathered), size)
        loss = sum(_LOSS.unpack_from(gathered, start)[0] for start in starts)
        reports = [gathered[start + _LOSS.size : start + size] for start in starts]
        return loss if any(self._microbatches) else float("nan"), reports

    def _forward(self, stage: int, number: int, message: Any = None) -> Any:
        received = Handover([], [], [])
        if stage > 0:
            digest, header, *tensors = message
            if digest != self._digest:
                raise UsageError(
                    "the ranks were given different batches, but each needs the same one\n"
                    "hint: seed every rank alike, and use no DistributedSampler"
                )
            if header is not None:
                tape, labels = _read_header(header)
                received = Handover(tape, labels, tensors)
        batch = self._microbatches[number]
        if batch is None:
            return self._digest, None
        _released.state.in_forward = True
        try:
            forward = partial(self._call_model, batch)
            leaves, result = self._splitter.run(stage, self._way, forward, received)
        finally:
            _released.state.in_forward = False
        if stage == self._last:
            self._losses[number] = result.detach()
            outputs, message = [result] if result.requires_grad else [], None
        else:
            pairs = zip(result.labels, result.tensors, strict=True)
            outputs = [tensor for (_, wants_gradient, _), tensor in pairs if wants_gradient]
            message = self._digest, json.dumps((result.tape, result.labels)), *result.tensors
        if torch.is_grad_enabled():
            if stage == self._last and not outputs:
                raise UsageError("the loss does not depend on any weight that requires a gradient")
            self._graphs[stage, number] = Backward(leaves, outputs)
        return message

    def _call_model(self, batch: Microbatch) -> torch.Tensor:
        output = self._splitter.layout.model(*batch.args, **batch.kwargs)
        return checked_loss(self._loss(output, batch.target))

    def _backward(self, stage: int, number: int, gradients: Any = None) -> Gradients | None:
        graph = self._graphs.pop((stage, number), None)
        return graph.whole(self._gradients(stage, number, gradients)) if graph else None

    def _inputs(self, stage: int, number: int, gradients: Any = None) -> Gradients | None:
        graph = self._graphs.get((stage, number))
        return graph.inputs(self._gradients(stage, number, gradients)) if graph else None

    def _weights(self, stage: int, number: int) -> None:
        if graph := self._graphs.pop((stage, number), None):
            graph.weights()

    def _gradients(self, stage: int, number: int, received: Gradients) -> Gradients:
        batch = self._microbatches[number]
        if stage < self._last or batch is None:
            return received
        return [torch.full_like(self._losses[number], batch.share)]

    def _report(self) -> bytes:
        batches = enumerate(self._microbatches if self._losses else ())
        loss = sum(batch.share * self._losses[number].item() for number, batch in batches if batch)
        return _LOSS.pack(loss) + self._splitter.weights.report()


def checked_loss(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        what = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(type(loss))
        raise UsageError(f"`loss` must return a tensor with one element, but gave {what}")
    return loss
