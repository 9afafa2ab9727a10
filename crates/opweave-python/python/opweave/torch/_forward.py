"""One stage's share of the model's own forward pass.

Every stage calls the whole model. Up to its first module it *replays* the tape that it was sent,
and computes nothing. From there it computes, adding to the tape, until the next stage's first
module is called: there it stops, and passes on the tape and the tensors that are still referred to.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from opweave.torch import _checkpoints, _tape
from opweave.torch._audit import Audit
from opweave.torch._errors import SplitError
from opweave.torch._layout import Layout
from opweave.torch._numbering import Label, Numbering
from opweave.torch._released import METADATA, name_of
from opweave.torch._weights import Weights

# `Module.__call__` runs this in place of the hooks and `forward`, if it is set.
_CALL = "_compiled_call_impl"
_push = torch._C._push_on_torch_function_stack
_pop = torch._C._pop_torch_function_stack


@dataclass(slots=True)
class Handover:
    """What one stage gives the next."""

    tape: list[Any]
    labels: list[Label]
    tensors: list[torch.Tensor]


class Splitter:
    """Runs stages of a model. It takes over the calls of some modules, only within `with`."""

    def __init__(self, layout: Layout, weights: Weights) -> None:
        self.layout, self.weights = layout, weights
        self._units = layout.units()
        self._watched = list(dict.fromkeys([*self._units, *layout.begins]))
        self._own_calls: list[Any] = []
        # For each stage and way of calling the model: which units have been found sealed.
        self._sealed: dict[Hashable, dict[int, bool]] = {}
        self._current: _Pass | None = None

    def __enter__(self) -> None:
        self._own_calls = [vars(module).get(_CALL) for module in self._watched]
        for number, module in enumerate(self._watched):
            inner = self._own_calls[number] or module._call_impl
            unit = number if number < len(self._units) else None
            begins = self.layout.begins.get(module, 0)
            vars(module)[_CALL] = partial(self._call, (module, unit, begins, inner))

    def __exit__(self, *_: object) -> None:
        for module, own in zip(self._watched, self._own_calls, strict=True):
            vars(module).pop(_CALL)
            if own is not None:
                vars(module)[_CALL] = own

    def run(
        self, stage: int, way: Hashable, forward: Callable[[], Any], received: Handover
    ) -> tuple[list[torch.Tensor], Any]:
        """Returns the leaves of `received`, and a `Handover` or the result of `forward`.

        `way` tells apart the calls in which modules may behave differently.
        """
        sealed = self._sealed.get((stage, way))
        current = self._current = _Pass(self, stage, received, sealed)
        try:
            result = current.run(forward)
        finally:
            self._current = None
        self._sealed[stage, way] = current.sealed
        return current.numbering.leaves, result

    def _call(self, target: _Target, /, *args: Any, **kwargs: Any) -> Any:
        # There is no pass while a checkpoint is computed again.
        if self._current is None:
            return target[3](*args, **kwargs)
        return self._current.call(target, args, kwargs)


# A module, its number if it is a unit, the stage that it begins or 0, and how to call it.
_Target = tuple[nn.Module, int | None, int, Callable[..., Any]]


class _Stop(BaseException):
    """Leaves the model's `forward`. Not an `Exception`, so that the model does not catch it."""


class _Pass(TorchFunctionMode):
    """One microbatch in one stage. As a mode, it sees each of torch's operations."""

    def __init__(
        self, splitter: Splitter, stage: int, received: Handover, sealed: dict[int, bool] | None
    ) -> None:
        self.numbering = Numbering(splitter.weights, received.labels, received.tensors)
        self.sealed = sealed or {}
        self._layout, self._weights, self._stage = splitter.layout, splitter.weights, stage
        self._is_first = sealed is None
        self._is_last = stage == splitter.layout.stages - 1
        self._wants_gradients = torch.is_grad_enabled()
        self._tape = list(received.tape)
        self._replayed = 0
        # The stage that the model's `forward` has come to.
        self._reached = 0
        self._on_stack = self._listening = False
        self._within_sealed = False
        self._refused = False
        # The checkpoints within which this stage has computed something.
        self._checkpoints: list[Any] = []
        self._handover: Handover | None = None

    def run(self, forward: Callable[[], Any]) -> Any:
        self._listen()
        try:
            result = forward()
        except _Stop:
            return self._handover
        finally:
            self._pause()
        if not self._is_last or self._reached < self._stage:
            raise SplitError(
                f"the model returned without calling `{self._layout.split[self._reached]}`\n"
                "hint: name a module that is called as `module(...)` in every forward pass"
            )
        self.numbering.check_aliases()
        return result

    def call(self, target: _Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, unit, begins, inner = target
        if begins > self._reached:
            self._cross(begins)
        if unit is None or not self._listening or (self._is_last and self._reached == self._stage):
            return inner(*args, **kwargs)
        self._pause()
        try:
            if self._reached < self._stage:
                result = self._replay(unit, args, kwargs)
                if result is not _tape.RUN:
                    return result
            else:
                arguments, immutable = self._arguments(args, kwargs)
                adopted = self.numbering.adopt(arguments)
                del arguments
                sealed = immutable and self.sealed.get(unit)
                if sealed:
                    self._within_sealed = True
                    result = inner(*args, **kwargs)
                    self._within_sealed = False
                    self._record(unit, result, adopted, type(module).__name__)
                    return result
                self._tape.append([unit, _tape.RUN, adopted])
                if sealed is None:
                    return self._audit(module, unit, partial(inner, *args, **kwargs))
        finally:
            self._listen()
        return inner(*args, **kwargs)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._listening:
            return func(*args, **kwargs)
        name = name_of(func)
        if self._reached < self._stage:
            result = self._replay(name, args, kwargs)
            return func(*args, **kwargs) if result is _tape.RUN else result
        arguments, _ = self._arguments(args, kwargs)
        if name not in METADATA:
            self._weights.note_use(arguments)
        if self._is_last:
            return func(*args, **kwargs)
        adopted = self.numbering.adopt(arguments)
        result = func(*args, **kwargs)
        if arguments or isinstance(result, torch.Tensor | tuple):
            self._record(name, result, adopted, name)
        else:
            # Such as turning gradients off.
            self._tape.append([name, _tape.RUN, adopted])
        return result

    def _cross(self, stage: int) -> None:
        name, expected = self._layout.split[stage - 1], self._layout.split[self._reached]
        if stage != self._reached + 1:
            raise SplitError(
                f"`{name}` is called before `{expected}`\n"
                "hint: name the modules in the order in which they run"
            )
        if self._within_sealed:
            raise SplitError(f"`{name}` is called by a module that does not always call it")
        self._reached = stage
        if stage < self._stage:
            return
        self._pause()
        if stage == self._stage:
            if self._replayed != len(self._tape):
                raise self._went_astray()
            self.numbering.arrive()
            # The last stage writes no tape. It listens once, to learn which weights it uses.
            if self._is_first or not self._is_last:
                self._listen()
            return
        if self._checkpoints and any(one in self._checkpoints for one in _checkpoints.active()):
            raise SplitError(
                f"`{name}` is called in the middle of a checkpoint\n"
                "hint: split where a checkpoint begins"
            )
        labels, tensors = self.numbering.depart(name)
        if not torch.is_grad_enabled():
            if self._wants_gradients and any(label[1] for label in labels):
                raise SplitError(
                    f"`{name}` is called with gradients off, but some have to cross there\n"
                    "hint: checkpoint with `use_reentrant=False`"
                )
            labels = [(number, False, aliased) for number, _, aliased in labels]
        for _, result, _ in self._tape if self._refused else ():
            if isinstance(result, list) and result[0] == _tape.REFUSED:
                raise SplitError(f"before the split at `{name}`, {result[1]}")
        self._handover = Handover(list(self._tape), labels, tensors)
        raise _Stop

    def _audit(self, module: nn.Module, unit: int, call: Callable[[], Any]) -> Any:
        """Makes the call on tape, and cuts its entries out again if they prove needless."""
        numbering, entries = self.numbering, len(self._tape)
        tensors, audit = len(numbering.tensors), Audit(module, numbering)
        self._listen()
        returned = [call()]
        self._pause()
        self.sealed[unit] = audit.finds_sealed(returned) and _is_writable(returned)
        result = returned.pop()
        if self.sealed[unit]:
            adopted = self._tape[entries - 1][2]
            del self._tape[entries - 1 :]
            numbering.forget_from(tensors)
            self._record(unit, result, adopted, type(module).__name__)
        return result

    def _record(self, what: str | int, result: Any, adopted: list[int], name: str) -> None:
        try:
            written = _tape.write(result, self.numbering.number)
        except _tape.Unwritable as kind:
            why = f"`{name}` returns an object of type {kind}, which later stages cannot be given"
            written, self._refused = [_tape.REFUSED, why], True
        self._tape.append([what, written, adopted])
        if what not in METADATA:
            self._checkpoints += _checkpoints.active()

    def _replay(self, what: str | int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._replayed == len(self._tape) or self._tape[self._replayed][0] != what:
            raise self._went_astray()
        _, written, adopted = self._tape[self._replayed]
        self._replayed += 1
        if adopted:
            arguments, _ = self._arguments(args, kwargs)
            for place in adopted:
                self.numbering.adopt_one(arguments[place])
        if written == _tape.RUN:
            return _tape.RUN
        return _tape.read(written, self.numbering.tensor, self._weights.device)

    def _went_astray(self) -> SplitError:
        return SplitError(
            f"before the split at `{self._layout.split[self._stage - 1]}`, the model takes "
            "another path on this rank than on the one before\n"
            "hint: it may depend on `random`, or on state that differs between the ranks"
        )

    @staticmethod
    def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], bool]:
        found: list[torch.Tensor] = []
        immutable = _tape.find_tensors((*args, *kwargs.values()) if kwargs else args, found)
        return found, immutable

    def _listen(self) -> None:
        if not self._on_stack:
            _push(self)
        self._on_stack = self._listening = True

    def _pause(self) -> None:
        """Off torch's stack, operations run at full speed. Under another mode, it has to stay."""
        self._listening = False
        if self._on_stack:
            top = _pop()
            self._on_stack = top is not self
            if self._on_stack:
                _push(top)


def _is_writable(result: Any) -> bool:
    try:
        _tape.write(result, id)
    except _tape.Unwritable:
        return False
    return True
