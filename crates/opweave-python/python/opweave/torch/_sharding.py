"""Shares an optimizer's work and state among the copies.

The optimizer is the user's own class, over the model's own parameters. For the time of its `step`,
each parameter and its gradient are narrowed to this copy's rows. Then the copies exchange them.
"""

from __future__ import annotations

import itertools
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import optim

from opweave._errors import UsageError
from opweave.torch._group import GPU_PIECE_BYTES, PIECE_BYTES
from opweave.torch._plain import filled
from opweave.torch._weights import Weight, Weights

# These treat each element by itself. Any other gets whole weights, as Muon and Adafactor need.
_BY_ELEMENT = (
    *(optim.SGD, optim.ASGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Rprop),
)
# In each of the optimizer's groups: whose share its state is.
KEY = "opweave_share"


class _Piece(NamedTuple):
    weight: Weight
    rows: range | None
    size: int

    def values(self) -> torch.Tensor:
        return narrowed(self.weight.tensor.data, self.rows)


class Shards:
    def __init__(self, weights: Weights, optimizer: optim.Optimizer, shape: str) -> None:
        self._weights, self._group = weights, weights.group
        self._by_rows = type(optimizer) in _BY_ELEMENT
        self._turns: dict[Weight, int] = {}
        loads: dict[int, Counter[int]] = defaultdict(Counter)
        for weight in sorted(weights.all, key=lambda weight: -weight.size):
            if weight.is_parameter and not self._is_cut(weight):
                load = loads[weights.stages_of(weight.names[0])[0]]
                turn = self._turns[weight] = min(range(self._group.copies), key=load.__getitem__)
                load[turn] += weight.size
        # The weights that were last exchanged, and in each round of that the pieces of each copy.
        self._exchanged: list[Weight] = []
        self._rounds: list[tuple[list[_Piece], ...]] = []
        self.stamp = f"rank {self._group.rank} of {shape}"
        self._take_over(optimizer)

    def rows(self, weight: Weight, copy: int) -> range | None:
        """Those that `copy` updates. `None` stands for the whole weight."""
        if not self._is_cut(weight):
            return None if self._turns[weight] == copy else range(0)
        count, copies = weight.shape[0], self._group.copies
        return range(count * copy // copies, count * (copy + 1) // copies)

    def _is_cut(self, weight: Weight) -> bool:
        return self._by_rows and weight.shape[:1] >= (self._group.copies,)

    def _take_over(self, optimizer: optim.Optimizer) -> None:
        for tensor, state in list(optimizer.state.items()):
            # Adagrad makes its state at once.
            if (weight := self._weights.of(tensor)) and self._weights.holds(weight):
                rows = self.rows(weight, self._group.copy)
                optimizer.state[tensor] = {
                    key: narrowed(one, rows).clone() if is_like(one, weight.shape) else one
                    for key, one in state.items()
                    if rows != range(0)
                }
        # Below the class's wrapper that runs the hooks, so that those see whole weights.
        update = type(optimizer).step.__wrapped__

        def step(optimizer: optim.Optimizer, closure: Callable[[], Any] | None = None) -> Any:
            with torch.enable_grad():
                loss = closure and closure()
            self._step(optimizer, update)
            return loss

        optimizer.step = types.MethodType(optim.Optimizer.profile_hook_step(step), optimizer)
        optimizer.register_state_dict_post_hook(self._stamp)
        optimizer.register_load_state_dict_pre_hook(self._check_stamp)
        optimizer.opweave_shards = self

    def _step(self, optimizer: optim.Optimizer, update: Callable[..., Any]) -> None:
        tensors = (one for group in optimizer.param_groups for one in group["params"])
        weights = [self._weights.of(tensor) for tensor in tensors if tensor.grad is not None]
        whole = {one: (one.tensor.data, one.tensor.grad) for one in weights if one is not None}
        try:
            for weight, (data, gradient) in whole.items():
                if (rows := self.rows(weight, self._group.copy)) is not None:
                    weight.tensor.grad = None
                    if rows:
                        weight.tensor.data = narrowed(data, rows)
                        weight.tensor.grad = narrowed(gradient, rows)
            update(optimizer)
        finally:
            for weight, (data, gradient) in whole.items():
                weight.tensor.data = data
                weight.tensor.grad = gradient
        self._exchange(list(whole))

    def _exchange(self, weights: list[Weight]) -> None:
        group = self._group
        if weights != self._exchanged:
            # A round brings a piece from every other copy.
            room = GPU_PIECE_BYTES // group.copies if group.transport == "nccl" else PIECE_BYTES
            shares = (self._pieces(weights, copy, room) for copy in range(group.copies))
            rounds = (filled(pieces, lambda piece: piece.size, room) for pieces in shares)
            self._exchanged, self._rounds = weights, [*itertools.zip_longest(*rounds, fillvalue=[])]
        for each in map(list, self._rounds):
            own = [piece.values() for piece in each.pop(group.copy)]
            for pieces, theirs in zip(each, group.swap_copies(own), strict=True):
                for piece, new in zip(pieces, theirs, strict=True):
                    piece.values().copy_(new)

    def _pieces(self, weights: list[Weight], copy: int, room: int) -> Iterator[_Piece]:
        for weight in weights:
            share = narrowed(weight.tensor.data, rows := self.rows(weight, copy))
            if share.nbytes > room:
                rows, row = rows or range(len(share)), share.nbytes // len(share)
                step = max(1, room // row)
                for part in (rows[at : at + step] for at in range(0, len(rows), step)):
                    yield _Piece(weight, part, len(part) * row)
            elif share.numel():
                yield _Piece(weight, rows, share.nbytes)

    def _stamp(self, _: optim.Optimizer, state: dict[str, Any]) -> None:
        for group in state["param_groups"]:
            group[KEY] = self.stamp

    def _check_stamp(self, _: optim.Optimizer, state: dict[str, Any]) -> None:
        if state["state"] and any(group.get(KEY) != self.stamp for group in state["param_groups"]):
            raise UsageError(
                f"the optimizer's state is not the share of {self.stamp}",
                hint="`pipe.save` and `pipe.load` take it to any other shape",
            )


def shards_of(optimizer: optim.Optimizer) -> Shards | None:
    return getattr(optimizer, "opweave_shards", None)


def narrowed(tensor: torch.Tensor, rows: range | None) -> torch.Tensor:
    if rows is None:
        return tensor
    return tensor[rows.start : rows.stop] if rows else tensor.new_empty(0)


def is_like(value: Any, shape: tuple[int, ...]) -> bool:
    """Whether `value` has something for each element of a weight."""
    return isinstance(value, torch.Tensor) and value.dim() > 0 and value.shape == shape
