"""Makes each of torch's operations that a stage listens to, and takes note of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opweave.torch import _steady
from opweave.torch._branches import READS, Branches
from opweave.torch._feedback import Feedback
from opweave.torch._released import METADATA, name_of
from opweave.torch._routing import Routing
from opweave.torch._tape import tensors_among
from opweave.torch._terms import Terms


class Observer(TorchFunctionMode):
    """One microbatch in one stage. Only the last stage has `terms`."""

    def __init__(
        self,
        names: set[str],
        ways: set[str],
        steady: bool,
        is_last: bool,
        repeat: _steady.Repeat | None = None,
        outputs: list[Any] | None = None,
    ) -> None:
        self.routing = Routing() if steady else None
        self.feedback = Feedback() if repeat else None
        self.terms = Terms(self.routing) if is_last else None
        # The types that its operations compute in, if it is steady.
        self.types: set[torch.dtype] = set()
        self._branches = Branches(ways)
        self._names, self._repeat, self._outputs = names, repeat, outputs

    def call(
        self, func: Any, name: str, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor]
    ) -> Any:
        self._names.add(name)
        if self.routing is not None:
            self.types.update(tensor.dtype for tensor in tensors)
            func = partial(self.routing.call, _steady.steadied(func, name, self._repeat), name)
        if self.terms is None:
            result = func(*args, **kwargs)
        else:
            result = self.terms.call(func, name, args, kwargs, tensors)
        if name in READS or self._branches.open:
            self._branches.note(name, result)
        if self.feedback is not None:
            self.feedback.note(name, tensors, result)
        return result

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if name in METADATA:
            return func(*args, **kwargs)
        return self.call(func, name, args, kwargs, tensors_among(args, kwargs))

    def add_routed(self, received: list[tuple[torch.Tensor, int]]) -> None:
        if self.routing is not None:
            for tensor, level in received:
                self.routing.add(tensor, level)

    def loss(self, function: Callable[[Any, Any], Any], output: Any, target: Any) -> Any:
        if self.routing is not None:
            self.routing.in_model = False
        if self._outputs is not None:
            self._outputs.append(output)
            return torch.zeros(())
        return function(output, target)

    @contextmanager
    def within(self, part: Any, is_compiled: bool) -> Iterator[None]:
        """Around a watched call. One that makes terms is listened to hereafter.

        One that is compiled would then not be, which is worth it only for a loss function's terms.
        """
        first = len(self.terms.nodes) if self.terms else 0
        reads = self._branches.reads
        yield
        part.reads_values |= self._branches.reads > reads
        if self.terms is not None and (made := self.terms.nodes[first:]):
            if is_compiled and not any(getattr(node, "is_loss", False) for node in made):
                self.terms.forget_from(first)
            else:
                part.is_listened_to = True
