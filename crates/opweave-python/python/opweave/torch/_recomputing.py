"""Has chosen blocks keep only their inputs, and compute again in the backward pass.

A second call must change nothing and see what the first saw. So a training step is refused if its
forward pass changes anything within such a block's reach: left out, the block would not fit.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from opweave.torch import _private
from opweave.torch._attempt import Attempt, Splitter
from opweave.torch._batch import Part
from opweave.torch._crossing import Handover
from opweave.torch._errors import MemoryLimitError
from opweave.torch._observer import Observer
from opweave.torch._places import Change
from opweave.torch._reach import Reach
from opweave.torch._tape import find_tensors
from opweave.torch._walk import Scope

_TENSOR = object()


class Block:
    def __init__(self, model: nn.Module, name: str, stage: int, scope: Scope) -> None:
        self.module, self.name, self.stage = model.get_submodule(name), name, stage
        self.is_on = True
        self._reach = Reach({"model": self.module}, scope)
        self._own: dict[str, Any] = {}
        self._wrappers: dict[Any, Callable[..., Any]] = {}

    def __enter__(self) -> None:
        attributes = vars(self.module)
        name = _private.CALL if attributes.get(_private.CALL) else "forward"
        self._own, plain = {name: attributes.get(name)}, getattr(self.module, name)
        # The same object in every step, or it would be taken for a change to the model.
        attributes[name] = self._wrappers.setdefault(plain, self.around(plain))

    def __exit__(self, *_: object) -> None:
        [(name, own)] = self._own.items()
        del vars(self.module)[name]
        if own is not None:
            vars(self.module)[name] = own

    def around(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        """`plain` runs the block. It may be compiled, but a graph cannot hold every checkpoint."""

        def again(is_eager: bool, pattern: Any, names: list[str], *tensors: torch.Tensor) -> Any:
            args, values = _filled(pattern, iter(tensors))
            with ExitStack() as stack:
                # Compiled code saves other tensors.
                if is_eager:
                    stack.callback(_private.Eager().off)
                return plain(*args, **dict(zip(names, values, strict=True)))

        @functools.wraps(plain)
        def run(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not (self.is_on and torch.is_grad_enabled()):
                return plain(*args, **kwargs)
            given, tensors = (args, tuple(kwargs.values())), list[torch.Tensor]()
            # A list or an object among the arguments may have changed by the backward pass.
            if not find_tensors(given, tensors):
                return plain(*args, **kwargs)
            # A tensor that Python still referred to would be sent on to the next stage.
            call = functools.partial(again, _private.is_eager(), _hollow(given), list(kwargs))
            # Stopped early, the block would not set back what it has set for its own time.
            return checkpoint(call, *tensors, use_reentrant=False, early_stop=False)

        return run

    def reaches(self, changes: list[Change], tensors: list[torch.Tensor]) -> bool:
        look = self._reach.look()
        own = set(map(id, look.tensors.values()))
        return any(map(look.has, changes)) or not own.isdisjoint(map(id, tensors))


class Recomputing:
    """A splitter, with some blocks recomputed."""

    def __init__(self, splitter: Splitter, blocks: list[Block]) -> None:
        self._splitter, self.stages, self.replays = splitter, splitter.stages, splitter.replays
        self.blocks = blocks
        self._entered = ExitStack()
        # Whether the latest forward pass was one for gradients.
        self._is_training = False

    def __enter__(self) -> None:
        # What the script changes between steps does no harm.
        self._is_training = False
        with ExitStack() as stack:
            for block in self.blocks:
                stack.enter_context(block)
            stack.enter_context(self._splitter)
            self._entered = stack.pop_all()

    def __exit__(self, *_: object) -> None:
        self._entered.close()

    def run(
        self, attempt: Attempt, stage: int, part: Part, received: Handover, observer: Observer
    ) -> tuple[list[torch.Tensor], Any]:
        self._is_training = torch.is_grad_enabled()
        attempt.recomputes = any(block.is_on and block.stage == stage for block in self.blocks)
        return self._splitter.run(attempt, stage, part, received, observer)

    def reconsider(self, changes: list[Change], tensors: list[torch.Tensor]) -> set[int]:
        for block in self.blocks if self._is_training else ():
            if block.is_on and block.reaches(changes, tensors):
                raise MemoryLimitError(
                    f"`{block.name}` has to be recomputed to fit `memory`, but cannot be: the "
                    "forward pass has begun to change its state",
                    hint="measure the model as it is now, or give more `memory`",
                )
        return self._splitter.reconsider(changes, tensors)

    def open(self, units: set[int]) -> None:
        self._splitter.open(units)


def _hollow(value: Any) -> Any:
    if isinstance(value, tuple) and type(value) is not torch.Size:
        return getattr(value, "_make", type(value))(map(_hollow, value))
    return _TENSOR if isinstance(value, torch.Tensor) else value


def _filled(value: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if isinstance(value, tuple) and type(value) is not torch.Size:
        items = map(_filled, value, itertools.repeat(tensors))
        return getattr(value, "_make", type(value))(items)
    return next(tensors) if value is _TENSOR else value
