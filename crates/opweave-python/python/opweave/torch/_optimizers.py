"""Makes torch's own optimizers and gradient scalers right on a rank's share of the weights, and
refuses its clipping by norm.

An optimizer saves its state by position, and which weight has a position depends on the split and
the schedule. So each of its groups is given the names of its weights, which are saved with it. When
a loaded state's names are not the optimizer's own, the state is moved to where it belongs.
"""

from __future__ import annotations

import json
import weakref
import zlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from opweave._errors import UsageError
from opweave.torch import _private
from opweave.torch._weights import Weights

# In each of an optimizer's groups: `[format, digest of all ranks' shares, names]`, as JSON.
_KEY, _FORMAT = "opweave", 1


class Optimizers:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.note_shares()
        self._stamps: weakref.WeakKeyDictionary[Optimizer, list[str]] = weakref.WeakKeyDictionary()
        self._scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        # What a checkpoint has for weights whose ranks are not known before the first step.
        self.pending: weakref.WeakKeyDictionary[Optimizer, Callable[[Optimizer], None]]
        self.pending = weakref.WeakKeyDictionary()
        self._hooks = ExitStack()
        self._unhook = weakref.finalize(self, self._hooks.close)
        _open[id(self)] = self
        if weights.group.ranks_per_copy > 1:
            _private.before_clipping(_before_any_clipping)

    def note_shares(self) -> None:
        shares = [(weight.names[0], weight.ranks) for weight in self._weights.all]
        self._shares = zlib.crc32(repr(shares).encode()) + self._weights.group.copies - 1

    def close(self) -> None:
        _open.pop(id(self), None)
        self._unhook()

    def states(self) -> list[torch.Tensor]:
        """Of the optimizers that have taken a step."""
        states = (state for optimizer in self._stamps for state in optimizer.state.values())
        return [one for state in states for one in state.values() if torch.is_tensor(one)]

    def join_scalers(self, reachable: Iterable[Any]) -> None:
        """A scaler that the loss uses has to skip a step on all ranks, or on none."""
        for scaler in reachable:
            if isinstance(scaler, torch.amp.GradScaler) and scaler not in self._scalers:
                self._scalers.add(scaler)
                # It makes its scale on first use, and only the last stage has used it.
                scaler.scale(torch.ones((), device=self._weights.device))
                # The scaler must not keep the model alive.
                anywhere = partial(Optimizers._overflowed_anywhere, weakref.proxy(self))
                self._hooks.enter_context(_private.agree_on_overflow(scaler, anywhere))

    def _overflowed_anywhere(self, optimizer: Optimizer, here: bool) -> bool:
        return any(self._weights.group.gather(here)) if self._is_ours(optimizer) else here

    def before_step(self, optimizer: Optimizer) -> None:
        if finish_loading := self.pending.get(optimizer):
            finish_loading(optimizer)
            # Before a save, a weight may have yet to move.
            if not self._weights.guessed:
                del self.pending[optimizer]
        groups = optimizer.param_groups
        saved = [group.get(_KEY) for group in groups]
        if self._stamps.get(optimizer) == saved or not self._is_ours(optimizer):
            return
        own = [json.dumps([_FORMAT, self._shares, self._names(group)]) for group in groups]
        if any(theirs not in (None, ours) for theirs, ours in zip(saved, own, strict=True)):
            self._move(optimizer, [json.loads(a or b) for a, b in zip(saved, own, strict=True)])
        for group, stamp in zip(optimizer.param_groups, own, strict=True):
            group[_KEY] = stamp
        self._stamps[optimizer] = own

    def before_clipping(self, parameters: list[torch.Tensor]) -> None:
        if self._weights.group.ranks_per_copy > 1 and any(map(self._weights.of, parameters)):
            raise UsageError(
                "torch's `clip_grad_norm_` would clip by the norm of one rank's gradients",
                hint="call `pipe.clip_grad_norm_(max_norm)`, which takes the norm over all ranks",
            )

    def _move(self, optimizer: Optimizer, stamps: list[Any]) -> None:
        weights, group = self._weights, self._weights.group
        tensors = [tensor for one in optimizer.param_groups for tensor in one["params"]]
        saved = [name for _, _, names in stamps for name in names]
        if len(saved) != len(tensors):
            # The script has changed a group since, and has seen to its state.
            return
        pairs = list(zip(saved, tensors, strict=True))
        states = {name: optimizer.state.get(tensor) for name, tensor in pairs if name}
        needed = {w.names[0]: w for w in map(self._weights.of, tensors) if w and weights.holds(w)}
        mine = [name for name, state in states.items() if state], list(states), list(needed)
        # With other shares, every rank has noticed. Otherwise this may be the only one.
        together = any(shares != self._shares for _, shares, _ in stamps)
        everyones = group.gather(mine) if together else [mine]
        known = {name for _, names, _ in everyones for name in names}
        if lacking := sorted({name for _, _, names in everyones for name in names} - known):
            raise UsageError(
                f"the optimizer's state was saved for other weights, and has none for "
                f"`{lacking[0]}`",
                hint="load on each rank what that rank saved, with as many ranks",
            )
        for name in sorted(known) if together else ():
            has = [rank for rank, (names, _, _) in enumerate(everyones) if name in names]
            wants = [
                r for r, (_, _, names) in enumerate(everyones) if name in names and r not in has
            ]
            if has and wants:
                states[name] = group.send(states.get(name), (has[0], *wants))
        for name, tensor in pairs:
            if name or self._weights.of(tensor):
                optimizer.state.pop(tensor, None)
        for name, weight in needed.items():
            if state := states.get(name):
                optimizer.state[weight.tensor] = state
        # This moves each value to its weight's device, by the optimizer's own rules.
        optimizer.load_state_dict(optimizer.state_dict())

    def _names(self, group: dict[str, Any]) -> list[str | None]:
        return [one.names[0] if one else None for one in map(self._weights.of, group["params"])]

    def _is_ours(self, optimizer: Optimizer) -> bool:
        return any(
            self._weights.of(one) for group in optimizer.param_groups for one in group["params"]
        )


def _before_any_step(optimizer: Optimizer, *_: Any) -> None:
    for optimizers in _all_open():
        optimizers.before_step(optimizer)


def _before_any_clipping(parameters: list[torch.Tensor]) -> None:
    for optimizers in _all_open():
        optimizers.before_clipping(parameters)


def _all_open() -> list[Optimizers]:
    """From a copy, since ranks that are threads may open and close theirs meanwhile."""
    return [one for reference in _open.valuerefs() if (one := reference()) is not None]


_open: weakref.WeakValueDictionary[int, Optimizers] = weakref.WeakValueDictionary()
register_optimizer_step_pre_hook(_before_any_step)
