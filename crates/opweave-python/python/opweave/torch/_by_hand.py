"""The splitter for stages that the user has made: each is called with the one before's output."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from opweave._errors import UsageError
from opweave.torch import _crossing, _private, _tape
from opweave.torch._attempt import Attempt, Loss
from opweave.torch._batch import Part
from opweave.torch._crossing import Handover, Label
from opweave.torch._errors import SplitError
from opweave.torch._observer import Observer
from opweave.torch._places import Change


class Chain(nn.ModuleList):
    """The stages as one model. Its state dict has the keys of a `Sequential` of them."""

    def __init__(self, stages: Iterable[nn.Module]) -> None:
        stages = list(stages)
        if not stages or not all(isinstance(stage, nn.Module) for stage in stages):
            raise UsageError("`from_stages` takes a list of modules, one for each stage")
        super().__init__(stages)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        first, *rest = self
        output = first(*args, **kwargs)
        for stage in rest:
            output = stage(*_arguments(stage, output))
        return output

    @property
    def split(self) -> list[str]:
        return [str(stage) for stage in range(1, len(self))]

    def stages_of(self, name: str) -> range:
        stage = int(name.partition(".")[0])
        return range(stage, stage + 1)


@dataclass(slots=True)
class _Stage:
    is_listened_to: bool = False
    reads_values: bool = False


class ByHand:
    replays = False

    def __init__(self, chain: Chain, loss: Loss, device: torch.device) -> None:
        self.stages = len(chain)
        self._chain, self._loss, self._device = chain, loss, device
        self._stages = [_Stage() for _ in chain]

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass

    def run(
        self, attempt: Attempt, stage: int, part: Part, received: Handover, observer: Observer
    ) -> tuple[list[torch.Tensor], Any]:
        module, is_last = self._chain[stage], stage == self.stages - 1
        args, kwargs, leaves, tensors = part.batch.args, part.batch.kwargs, [], []
        for label, tensor in zip(received.labels, received.tensors, strict=True):
            if label.wants_gradient:
                leaves.append(tensor.requires_grad_())
            tensors.append(_crossing.fill(_crossing.empty_for(label, tensor), tensor))
            observer.add_routed([(tensors[-1], label.routed)])
        if stage:
            given = _tape.read(received.header, tensors.__getitem__, self._device)
            args, kwargs = _arguments(module, given), {}
        with ExitStack() as listening:
            known = self._stages[stage]
            if attempt.watched or known.is_listened_to or known.reads_values:
                attempt.eager.add(stage)
                _listen(observer, listening)
                # It may be, but only torch's private names would tell.
                listening.enter_context(observer.within(known, is_compiled=True))
            output = module(*args, **kwargs)
        for label, ours, sent in zip(received.labels, tensors, received.tensors, strict=True):
            if label.aliased and not torch.allclose(ours, sent, 0, 0, equal_nan=True):
                raise _crossing.changed_view()
        if not is_last:
            return leaves, _hand_over(output, stage, observer)
        with ExitStack() as listening:
            _listen(observer, listening)
            return leaves, observer.loss(self._loss, output, part.batch.target)

    def reconsider(self, changes: list[Change], tensors: list[torch.Tensor]) -> set[int]:
        return set()

    def open(self, units: set[int]) -> None:
        pass


def _listen(observer: Observer, stack: ExitStack) -> None:
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    stack.enter_context(observer)


def _hand_over(output: Any, stage: int, observer: Observer) -> Handover:
    found: dict[int, tuple[int, torch.Tensor]] = {}
    try:
        header = _tape.write(output, lambda one: found.setdefault(id(one), (len(found), one))[0])
    except _tape.Unwritable as kind:
        raise SplitError(
            f"stage {stage} returns an object of type {kind}, which cannot be sent",
            hint="return tensors and plain values, in tuples, lists or dicts",
        ) from None
    tensors = [tensor for _, tensor in found.values()]
    strides = [_crossing.strides_of(tensor, str(stage + 1)) for tensor in tensors]
    shared, routing = _crossing.shared_memory(tensors), observer.routing
    labels = [
        Label(
            number,
            tensor.requires_grad and torch.is_grad_enabled(),
            strides[number],
            aliased=_crossing.memory_of(tensor) in shared,
            routed=0 if routing is None else routing.level(tensor),
        )
        for number, tensor in enumerate(tensors)
    ]
    return Handover(header, labels, tensors)


def _arguments(stage: nn.Module, given: Any) -> tuple[Any, ...]:
    """A tuple is taken apart for a stage that needs several arguments."""
    if type(given) is tuple:
        try:
            _private.signature_of(stage).bind(given)
        except TypeError:
            return given
    return (given,)
