"""Adds up the copies' gradients within a step's plan: each stage's as soon as they are whole.

A weight that several ranks of a copy hold is left to `Gradients.complete`, which adds up all its
shares at once.
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import torch

from opweave._graph import Graph
from opweave.torch._group import PIECE_BYTES
from opweave.torch._plain import filled
from opweave.torch._schedule import Action
from opweave.torch._weights import Weight, Weights

# A GPU needs larger messages to fill its links, and has no shared memory to spare.
_BYTES = {"host": PIECE_BYTES, "nccl": 32 << 20}
# A piece of so many elements is not worth copying to go with the others.
_LARGE = 1 << 16


class _Piece(NamedTuple):
    weight: Weight
    start: int
    size: int


class Buckets:
    def __init__(self, weights: Weights) -> None:
        self._weights, self._group = weights, weights.group
        self._by_stage: dict[int, list[list[_Piece]]] = {}
        # What they were arranged for.
        self._common: list[Weight] = []
        # The parameters that only this rank of a copy holds, and the numbers of those that learn.
        self._own: dict[int, torch.Tensor] = {}
        self._learning: list[int] = []
        self.is_stale = True
        # The numbers of those that have had a gradient from another stage than their name says.
        self._late: set[int] = set()
        # What this copy's gradients are multiplied by on their way.
        self.correction = 1.0
        self._taken: dict[Weight, torch.Tensor | None] = {}
        self._summed: dict[Weight, torch.Tensor] = {}

    def arrange(self, schedule: list[Action]) -> bool:
        """On all ranks together, before a plan is used. Says whether it needs another."""
        weights = self._weights
        if not self.is_stale and self._common == weights.common:
            return False
        self._own = {
            number: weight.tensor
            for number, weight in enumerate(weights.all)
            if weight.ranks == (self._group.first,) and weight.is_parameter
        }
        self.is_stale, self._common, self._learning = False, weights.common[:], self._learn_now()
        everyones = self._group.gather((self._learning, sorted(self._late)))
        late = {number for _, numbers in everyones for number in numbers}
        reductions = [action for action in schedule if action.kind == "Reduce"]
        alike: dict[tuple[int, torch.dtype], list[Weight]] = defaultdict(list)
        for number in sorted({number for numbers, _ in everyones for number in numbers}):
            weight = weights.all[number]
            named = {stage for name in weight.names for stage in weights.stages_of(name)}
            stages = [action.stage for action in reductions if action.rank == weight.owner]
            stage = [stage for stage in stages if stage in named or number in late][-1]
            alike[stage, weight.tensor.dtype].append(weight)
        self._by_stage = defaultdict(list)
        for (stage, dtype), some in alike.items():
            self._by_stage[stage] += _buckets_of(
                some, _BYTES[self._group.transport] // dtype.itemsize
            )
        return True

    def add_tasks(self, graph: Graph, action: Action) -> None:
        actor, copy = f"rank{action.rank}", action.rank % self._group.copies
        for number, bucket in enumerate(self._by_stage.get(action.stage, ())):
            names = [f"{action.stage}R{one}.{number}" for one in range(self._group.copies)]
            graph.task(names[copy], actor, partial(self._pack, bucket))
            unpack = partial(self._unpack, bucket)
            graph.task(f"{names[copy]} done", actor, unpack, inputs=[names[copy]], cost=0)
            if copy == 0:
                graph.collective("all-reduce", names, transport=self._group.transport)

    def begin(self) -> None:
        self._taken, self._summed = {}, {}

    def finish(self) -> bool:
        """Gives the weights their sums. Says whether those are all, and whole."""
        late = [weight for weight in self._taken if weight.tensor.grad is not None]
        self._late.update(self._weights.numbers[id(weight.tensor)] for weight in late)
        for weight, flat in self._summed.items():
            tensor, gradient = weight.tensor, flat.view(weight.shape)
            # Fused optimizers want a gradient to be laid out as its weight is.
            is_alike = tensor.is_contiguous()
            tensor.grad = gradient if is_alike else torch.empty_like(tensor).copy_(gradient)
        return not late and self._learn_now() == self._learning

    def _learn_now(self) -> list[int]:
        """The script may freeze or thaw a weight at any step."""
        return [number for number, tensor in self._own.items() if tensor.requires_grad]

    def _pack(self, bucket: list[_Piece]) -> list[torch.Tensor]:
        """The large pieces, the small ones as one, and which of them all have a gradient.

        That stays on the host, since reading it from a GPU would wait for the sum.
        """
        large: list[torch.Tensor] = []
        small: list[torch.Tensor] = []
        flags = []
        for weight, start, size in bucket:
            if start == 0:
                gradient, weight.tensor.grad = weight.tensor.grad, None
                self._taken[weight] = None if gradient is None else gradient.to_dense().reshape(-1)
            flags.append((flat := self._taken[weight]) is not None)
            if flat is None:
                flat = weight.tensor.new_zeros(size)
            elif size < len(flat):
                flat = flat[start : start + size]
            else:
                # Its memory is then free for the sum.
                self._taken[weight] = None
            (large if size >= _LARGE else small).append(flat)
        packed = [*large, torch.cat(small)] if small else large
        if self.correction != 1:
            packed = [one.mul_(self.correction) for one in packed]
        return [*packed, torch.tensor(flags, dtype=torch.bool, device="cpu")]

    def _unpack(self, bucket: list[_Piece], packed: list[torch.Tensor]) -> None:
        sizes = [piece.size for piece in bucket if piece.size < _LARGE]
        *tensors, flags = packed
        large, small = iter(tensors), iter(tensors[-1].split(sizes) if sizes else ())
        for (weight, start, size), flag in zip(bucket, flags.tolist(), strict=True):
            piece = next(large if size >= _LARGE else small)
            if not flag:
                continue
            if size == weight.shape.numel():
                self._summed[weight] = piece
                continue
            if start == 0:
                own = self._taken[weight]
                self._summed[weight] = piece.new_empty(weight.shape.numel()) if own is None else own
            self._summed[weight][start : start + size] = piece


def _buckets_of(weights: list[Weight], room: int) -> list[list[_Piece]]:
    """Only a weight that is larger than a bucket is taken apart."""
    pieces = (
        _Piece(weight, start, min(room, weight.shape.numel() - start))
        for weight in weights
        for start in range(0, weight.shape.numel() or 1, room)
    )
    return filled(pieces, lambda piece: piece.size, room)
