"""A step's gradients: kept apart from earlier ones until they are known to be right."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from opweave.torch import _private
from opweave.torch._released import is_released
from opweave.torch._weights import HAS_GRADIENT, Weights


class Gradients:
    """Of the model's parameters, and of *guests*: other tensors that learn, such as a loss's."""

    def __init__(self, weights: Weights, delays_hooks: bool) -> None:
        self._weights, self._delays_hooks = weights, delays_hooks
        # A parameter's hooks are for the batch's gradient, so they wait for it: each dict of them,
        # and what it held.
        self._hooks: list[tuple[torch.Tensor, bool, Any, dict[Any, Any]]] = []
        self._due: list[Callable[[], Any]] = []
        self._held: dict[str, torch.Tensor] = {}
        self._guests: dict[str, torch.Tensor] = {}
        self._earlier: list[tuple[torch.Tensor, torch.Tensor]] = []
        # The guests whose copies have been made equal.
        self._alike: set[str] = set()

    @property
    def has_hooks(self) -> bool:
        return bool(self._hooks)

    def set_aside(self, reachable: Mapping[str, torch.Tensor]) -> None:
        weights = self._weights
        self._held = {
            one.names[0]: one.tensor
            for one in weights.all
            if one.is_parameter and weights.may_hold(one)
        }
        self._guests = {
            path: one
            for path, one in reachable.items()
            if id(one) not in weights.numbers and not is_released(one)
            if one.requires_grad and one.is_leaf
        }
        self._earlier = list(self._present().values())
        self.clear()
        for tensor in (*self._held.values(), *self._guests.values()) if self._delays_hooks else ():
            for is_afterwards, hooks in enumerate(_private.hooks_of(tensor)):
                if hooks:
                    self._hooks.append((tensor, bool(is_afterwards), hooks, dict(hooks)))
                    hooks.clear()

    def clear(self) -> None:
        for tensor, _ in self._present().values():
            tensor.grad = None

    def norms(self) -> dict[str, float]:
        gradients = {name: _values(gradient) for name, (_, gradient) in self._present().items()}
        return {name: float(one.norm(dtype=_wide(one))) for name, one in gradients.items()}

    def guests(self) -> list[str]:
        """Those that have a gradient."""
        return [path for path, tensor in self._guests.items() if tensor.grad is not None]

    def complete(self, correction: float, reports: list[bytes], guests: list[list[str]]) -> None:
        """Makes the gradients the batch's, also where several ranks have a share of one."""
        weights, group = self._weights, self._weights.group
        for tensor, gradient in self._present().values() if correction != 1 else ():
            # The others were corrected on their way to the other copies.
            if group.copies == 1 or (weight := weights.of(tensor)) is None or weight.ranks[1:]:
                gradient.mul_(correction)
        for weight, flags in zip(weights.common, zip(*reports, strict=True), strict=False):
            if any(flag & HAS_GRADIENT for flag in flags):
                ranks = {rank for rank, flag in enumerate(flags) if flag}.union(weight.users)
                # Until its users are known for sure, all copies have to stay alike.
                ranks = ranks if ranks == set(weight.users) else set(weight.ranks)
                everywhere = group.everywhere(sorted(ranks))
                self._add_up(weight.tensor, weight.size, everywhere, group.transport)
        for path in sorted({path for own in guests for path in own}):
            tensor = self._guests.get(path)
            if path not in self._alike:
                shapes = group.gather(None if tensor is None else list(tensor.shape))
                if any(shape != shapes[0] for shape in shapes):
                    continue
                user = max(rank for rank, own in enumerate(guests) if path in own)
                assert tensor is not None
                group.broadcast(tensor, tensor.nbytes, list(dict.fromkeys((user, *group.ranks))))
                self._alike.add(path)
            assert tensor is not None
            self._add_up(tensor, tensor.nbytes, list(group.ranks), "host")

    def call_hooks(self) -> None:
        """On the complete gradients. Those that come after accumulation run in `put_back`."""
        for tensor, is_afterwards, _, hooks in self._hooks:
            for hook in hooks.values() if tensor.grad is not None else ():
                if is_afterwards:
                    self._due.append(partial(hook, tensor))
                elif (changed := hook(tensor.grad)) is not None:
                    tensor.grad = changed.detach()

    def put_back(self) -> None:
        """Adds the step's gradients to the earlier ones."""
        for tensor, earlier in self._earlier:
            if not is_released(tensor):
                own = tensor.grad
                if own is not None and earlier.is_sparse and not own.is_sparse:
                    earlier = earlier.to_dense()
                tensor.grad = earlier if own is None else earlier.add_(own)
        for _, _, hooks, held in self._hooks:
            hooks.update(held)
        due, self._due, self._hooks = self._due, [], []
        self._held, self._guests, self._earlier = {}, {}, []
        with torch.no_grad():
            for call in due:
                call()

    def _add_up(self, tensor: torch.Tensor, size: int, ranks: list[int], transport: str) -> None:
        group, gradient = self._weights.group, None
        if len(ranks) > 1:
            if group.rank in ranks:
                own = tensor.grad
                gradient = tensor.grad = torch.zeros_like(tensor) if own is None else own.to_dense()
            group.add_up(gradient, size, ranks, transport)

    def _present(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        every = (*self._held.items(), *self._guests.items())
        return {name: (one, gradient) for name, one in every if (gradient := one.grad) is not None}


def _values(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def _wide(gradient: torch.Tensor) -> torch.dtype:
    return torch.promote_types(gradient.dtype, torch.float32)
