"""One stage's share of the model's own forward pass.

Every stage calls the whole model. At first it *replays* the tape that it was sent, and computes
nothing. At the tape's end it starts to compute, adding to the tape, until a later stage's module is
called: there it stops, and passes on the tape and the tensors that are still referred to.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from opweave.torch import _private, _tape
from opweave.torch._attempt import Attempt, Loss
from opweave.torch._batch import Part
from opweave.torch._crossing import Handover
from opweave.torch._errors import SplitError
from opweave.torch._journal import Journal
from opweave.torch._layout import Layout
from opweave.torch._numbering import Numbering
from opweave.torch._observer import Observer
from opweave.torch._random import Randomness
from opweave.torch._released import METADATA, name_of
from opweave.torch._replay import Replay
from opweave.torch._sealing import Call, Leaks
from opweave.torch._tape import tensors_among
from opweave.torch._units import Unit
from opweave.torch._weights import Weights

# After these, it does not matter what their first argument held.
_OVERWRITING = {"fill_", "zero_", "copy_", "normal_", "uniform_", "bernoulli_", "__setitem__"}
# Python turns a comparison round if its right side is of a subclass, as a ghost is.
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "__eq__": "__eq__", "ne": "ne"}
_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)
# Stands for the call of the loss, where a stage ends if the model returns.
_LOSS = "loss"


@dataclass(slots=True)
class Setting:
    """What all passes share."""

    layout: Layout
    loss: Loss
    weights: Weights
    journal: Journal
    randomness: Randomness
    units: list[Unit]
    # The stages that have been seen to end.
    ended: set[int] = field(default_factory=set)


class _Header(NamedTuple):
    """What a stage tells the next, beside the tensors."""

    tape: Sequence[Any] = ()
    # The call at which it stopped, and how many tensors it had numbered.
    end: str | int | None = None
    numbered: int = 0
    aliases: Sequence[Any] = ()
    # Whether random numbers have been drawn, and the states of Python's generators if from those.
    is_by_chance: bool = False
    draws: Sequence[Any] = ()


class _Stop(BaseException):
    """Leaves the model's `forward`. Not an `Exception`, so that the model does not catch it."""


class Pass(TorchFunctionMode):
    """One microbatch in one stage. As a mode, it sees each of torch's operations."""

    def __init__(
        self,
        setting: Setting,
        attempt: Attempt,
        stage: int,
        part: Part,
        received: Handover,
        observer: Observer,
    ) -> None:
        self._earlier = earlier = _Header(*received.header or ())
        self.numbering = Numbering(setting.weights, part.inputs, received, earlier.numbered)
        self._setting, self._attempt, self._observer = setting, attempt, observer
        self._weights, self._stage, self._batch = setting.weights, stage, part.batch
        self._is_last = stage == setting.layout.stages - 1
        self._wants_gradients = torch.is_grad_enabled()
        self._tape = list(earlier.tape)
        # None once this stage computes.
        self._replay = Replay(list(earlier.tape)) if stage else None
        self._skipped: list[Call] = []
        self._arrival: list[Any] = []
        # The stages whose first module has been called, and the latest stage's module so far.
        self._begun: set[int] = set()
        self._latest: Unit | None = None
        self._on_stack = self._listening = False
        # The sealed unit that is running, and what it has made if it is watched.
        self._within: Unit | None = None
        self._leaks: Leaks | None = None
        # The checkpoints within which this stage has computed something.
        self._checkpoints: list[Any] = []
        self._handover: Handover | None = None
        self._eager: Any = None

    def run(self) -> Any:
        """Returns a `Handover`, or the loss."""
        setting, batch = self._setting, self._batch
        setting.journal.follow(self._earlier.draws, is_over=False)
        # The compiler must not trace what the tape has to see.
        self._eager = _private.Eager()
        self._listen()
        try:
            output = setting.layout.model(*batch.args, **batch.kwargs)
            self._pause()
            self._replays(_LOSS)
            if not self._is_last:
                if not self._may_overrun():
                    raise SplitError(
                        f"the model returned without calling `{self._split(1)}`",
                        hint="name a module that is called as `module(...)` in a forward pass",
                    )
                self._attempt.overran = True
                self._stop(_LOSS)
            self._listen()
            result = self._observer.loss(setting.loss, output, batch.target)
            self._pause()
            self.numbering.check_aliases()
        except _Stop:
            result = self._handover
        except Exception as error:
            # In torch 2.11, a checkpoint stays in force for as long as a traceback has its frame.
            if _private.checkpoints():
                traceback.clear_frames(error.__traceback__)
            raise
        finally:
            self._pause()
            self._eager.off()
        # What this stage has changed, the units of earlier ranks may read in the next call.
        if lacking := setting.journal.beyond_other_ranks(self._arrival):
            stale = (call for call in self._skipped if call.can_read(lacking))
            self._attempt.to_open.update(call.unit.number for call in stale)
        return result

    def call(self, unit: Unit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._within is not None or not self._listening:
            if unit.begins > self._stage:
                raise SplitError(f"`{unit.name}` is called from within another stage's module")
            return unit.plain(*args, **kwargs)
        self._pause()
        try:
            self._check_order(unit)
            if self._replay is not None and self._replays(unit.number):
                result = self._skip(unit, args, kwargs)
            else:
                if not self._is_last and self._lies_later(unit):
                    self._stop(unit.number)
                result = self._compute(unit, args, kwargs)
        finally:
            if self._handover is None:
                self._listen()
        return unit.plain(*args, **kwargs) if result is _tape.RUN else result

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._listening:
            return func(*args, **kwargs)
        name, numbering = name_of(func), self.numbering
        if _private.within_transform():
            # Its tensors exist only within it, so every stage runs it for itself.
            if self._replay is None:
                outer = map(_private.untransformed, tensors_among(args, kwargs))
                self._weights.note_use([numbering.pin(tensor) for tensor in outer])
            return func(*args, **kwargs)
        if name == "empty" and self._within is None:
            # Every stage makes its own, since a stand-in would not do for making a parameter, nor
            # for the one by which torch 2.11 decides whether a checkpoint is in force.
            numbering.note_blank(blank := func(*args, **kwargs))
            return blank
        if self._replay is not None and self._replays(name):
            if name in _OVERWRITING and args:
                numbering.ignore_values(args[0])
            if name in _MIRRORED and len(args) == 2 and type(args[0]) is _tape.Ghost:
                with suppress(SplitError):
                    return self._take(_MIRRORED[name], *numbering.describe(args[::-1], kwargs))[0]
            result = self._take(name, *numbering.describe(args, kwargs))[0]
            return func(*args, **kwargs) if result is _tape.RUN else result
        if self._stage and func in _DIFFERENTIATING:
            self._check_derivative(func, args)
        if self._is_last or self._within is not None:
            if name in METADATA:
                return func(*args, **kwargs)
            self._weights.note_use(tensors := tensors_among(args, kwargs))
            result = self._observer.call(func, name, args, kwargs, tensors)
            if self._leaks is not None:
                self._leaks.note(result, tensors)
            return result
        return self._record(func, name, args, kwargs)

    def _record(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        numbering = self.numbering
        if name in _OVERWRITING and args:
            numbering.ignore_values(args[0])
        text, tensors = numbering.describe(args, kwargs)
        if name in METADATA:
            numbers, result = numbering.adopt(tensors), func(*args, **kwargs)
            if tensors and _private.is_transform_code(sys._getframe(2)):
                numbering.pin(tensors[0])
        else:
            if self._weights.lie_later(tensors, self._stage) and self._may_overrun():
                del tensors
                self._stop(name)
            numbers = numbering.adopt(tensors)
            self._weights.note_use(tensors)
            self._checkpoints += _private.checkpoints()
            result = self._observer.call(func, name, args, kwargs, tensors)
            if name == "data":
                numbering.mistrust(tensors[0])
        # A call without tensors, such as turning gradients off, is made on every stage.
        written = _tape.RUN
        if tensors or isinstance(result, torch.Tensor | tuple):
            try:
                written = _tape.write(result, numbering.number)
            except _tape.Unwritable:
                for tensor in tensors:
                    numbering.pin(tensor)
        self._tape.append([name + text, numbers, written, None])
        return result

    def _compute(self, unit: Unit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        unit.is_run, unit.is_last = True, self._is_last
        if unit.holds_a_split or unit.is_open and not self._is_last:
            if not self._is_last:
                self._tape.append([f"{unit.number}", [], _tape.RUN, None])
            return _tape.RUN
        if self._is_last:
            return self._run_sealed(unit, args, kwargs)
        call = Call(unit, args, kwargs, self.numbering, self._setting.journal)
        numbers = self.numbering.adopt(call.take_tensors())
        call.watch()
        self._leaks = leaks = Leaks() if self._attempt.watched else None
        returned = [self._run_sealed(unit, args, kwargs)]
        self._leaks = None
        self._checkpoints += _private.checkpoints()
        if (written := call.write(returned, leaks)) is None:
            self._attempt.to_open.add(unit.number)
        else:
            self._tape.append([call.text, numbers, *written])
        return returned[0]

    def _run_sealed(self, unit: Unit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._within = unit
        try:
            if not self._attempt.watched and not unit.is_listened_to:
                graphs = unit.reads_values and _private.compiled_graphs()
                self._eager.off()
                try:
                    return (unit.compiled or unit.plain)(*args, **kwargs)
                finally:
                    self._eager.on()
                    if unit.reads_values and graphs != _private.compiled_graphs():
                        self._attempt.has_compiled = True
            is_compiled = not unit.is_listened_to and unit.is_compiled()
            if not is_compiled and self._weights.are_foreign(unit.reach.look(), unit.module):
                # It may begin to use one of them at any step.
                unit.is_listened_to = True
            with self._observer.within(unit, is_compiled):
                self._listen()
                result = unit.plain(*args, **kwargs)
            unit.is_listened_to |= unit.reads_values and not is_compiled
            return result
        finally:
            self._pause()
            self._within = None

    def _skip(self, unit: Unit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if unit.holds_a_split or unit.is_open:
            return self._take(unit.number, "", [])[0]
        call = Call(unit, args, kwargs, self.numbering, self._setting.journal)
        result, effects = self._take(unit.number, call.arguments, call.take_tensors())
        if effects and not call.repeat(effects, self._weights.device):
            self._attempt.to_open.add(unit.number)
            raise _Stop
        unit.is_skipped = True
        self._skipped.append(call)
        return result

    def _replays(self, what: str | int) -> bool:
        """Whether this call is still an earlier stage's. If not, this stage starts to compute."""
        if self._replay is None:
            return False
        if self._replay.pending and what != _LOSS:
            return True
        confused = self._replay.confused
        if (
            self._replay.pending
            or what != self._earlier.end
            or self.numbering.receives_any(confused)
        ):
            raise self._went_astray(what)
        self._replay, journal = None, self._setting.journal
        routed = self.numbering.arrive(self._earlier.aliases)
        self._observer.add_routed(routed)
        journal.follow(self._earlier.draws, is_over=True)
        if self._attempt.watched or journal.has_seen_changes:
            self._arrival = journal.looks()
        if self._attempt.mark:
            self._attempt.mark()
        return False

    def _take(self, what: str | int, arguments: str, tensors: list[torch.Tensor]) -> Any:
        """The result and the effects of a call that an earlier stage has made."""
        assert self._replay is not None
        numbering = self.numbering
        numbers = numbering.known(tensors)
        entry = self._replay.take(f"{what}{arguments}", numbers)
        if entry is None:
            if isinstance(what, str) or not self._replay.has_skipped(what):
                raise self._went_astray(what)
            # The operations within it show whether the difference matters.
            self._attempt.to_open.add(what)
            raise _Stop
        if None in numbers:
            for tensor, ours, theirs in zip(tensors, numbers, entry[1], strict=True):
                if ours is None and theirs is not None:
                    numbering.adopt_as(tensor, theirs)
        if entry[2] == _tape.RUN:
            return _tape.RUN, None
        return _tape.read(entry[2], numbering.tensor, self._weights.device), entry[3]

    def _lies_later(self, unit: Unit) -> bool:
        """The next stage's first module may have been left out, as a layer that is dropped."""
        if unit.begins > self._stage or (unit.weights and unit.earliest > self._stage):
            return True
        if self._weights.lie_later([one.tensor for one in unit.weights], self._stage):
            return self._may_overrun()
        return False

    def _may_overrun(self) -> bool:
        """Whether the next stage's first module is called at other times, or may be by chance."""
        return self._stage in self._setting.ended or self._is_by_chance()

    def _is_by_chance(self) -> bool:
        if self._earlier.is_by_chance or self._setting.randomness.drew:
            return True
        return self._setting.randomness.has_drawn() or bool(self._setting.journal.draws())

    def _check_derivative(self, func: Any, args: tuple[Any, ...]) -> None:
        """One that the model takes for itself would miss the paths through earlier stages."""
        if func is not torch.autograd.grad or self.numbering.are_earlier(tensors_among(args[1:2])):
            raise SplitError(
                f"the forward pass takes a gradient across the split at `{self._split(0)}`",
                hint="keep what is differentiated within one stage",
            )

    def _check_order(self, unit: Unit) -> None:
        latest = self._latest
        if unit.begins and unit.begins not in self._begun:
            if latest is not None and max(latest.begins, latest.earliest) > unit.begins:
                raise SplitError(
                    f"`{latest.name}` is called before `{unit.name}`",
                    hint="name the modules in the order in which they run",
                )
            self._begun.add(unit.begins)
            self._latest = unit

    def _stop(self, what: str | int) -> None:
        if self._attempt.mark:
            self._attempt.mark()
        name, numbering, routing = self._split(1), self.numbering, self._observer.routing
        if self._checkpoints and any(one in self._checkpoints for one in _private.checkpoints()):
            raise SplitError(
                f"`{name}` is called in the middle of a checkpoint",
                hint="split where a checkpoint begins",
            )
        labels, tensors = numbering.depart(name)
        if not torch.is_grad_enabled():
            if self._wants_gradients and any(label.wants_gradient for label in labels):
                raise SplitError(
                    f"`{name}` is called with gradients off, but some have to cross there",
                    hint="checkpoint with `use_reentrant=False`",
                )
            labels = [label._replace(wants_gradient=False) for label in labels]
        if routing is not None:
            pairs = zip(labels, tensors, strict=True)
            labels = [label._replace(routed=routing.level(tensor)) for label, tensor in pairs]
        draws = self._setting.journal.draws(self._earlier.draws)
        # After a survey, later stages have ended before, and need not ask.
        by_chance = self._attempt.watched and self._is_by_chance()
        aliases = numbering.aliases(labels)
        header = _Header(self._tape[:], what, numbering.count, aliases, by_chance, draws)
        self._handover = Handover(header, labels, tensors)
        self._setting.ended.add(self._stage)
        raise _Stop

    def _split(self, ahead: int) -> str:
        return self._setting.layout.split[self._stage - 1 + ahead]

    def _went_astray(self, what: str | int) -> SplitError:
        called = self._setting.units[what].name if isinstance(what, int) else what
        return SplitError(
            f"before the split at `{self._split(0)}`, the model takes another path on this rank "
            f"than on the one before, or has other values: it shows at `{called}`",
            hint="the model may read a tensor or an object that is changed after the split, or "
            "one that differs between the ranks, as the order of a set does without the same "
            "PYTHONHASHSEED. If it cannot be changed, use `Pipeline.from_stages`",
        )

    def _listen(self) -> None:
        if not self._on_stack:
            _private.push_mode(self)
        self._on_stack = self._listening = True

    def _pause(self) -> None:
        """Off torch's stack, operations run at full speed. Under another mode, it has to stay."""
        self._listening = False
        if self._on_stack:
            top = _private.pop_mode()
            self._on_stack = top is not self
            if self._on_stack:
                _private.push_mode(top)
