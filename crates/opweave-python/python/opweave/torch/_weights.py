"""Which rank holds which weight, and the gradients of those that several hold.

The names in `split` place most weights. The others, such as embeddings and heads, stay on every
rank that might need them until a step has shown who does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from opweave._errors import UsageError
from opweave.torch._errors import SplitError
from opweave.torch._group import Group
from opweave.torch._layout import Layout
from opweave.torch._released import release, replace_data

# What a rank reports of a weight after each step.
_USED, _HAS_GRADIENT, _CHANGED = 1, 2, 4


@dataclass(eq=False)
class Weight:
    """A parameter or a buffer, under all its names."""

    tensor: torch.Tensor
    shape: torch.Size
    size: int
    names: list[str] = field(default_factory=list)
    # Those that hold it.
    ranks: tuple[int, ...] = ()
    # Those that have been seen to use it.
    users: tuple[int, ...] = ()
    used_here: bool = False

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.tensor, nn.Parameter)

    @property
    def owner(self) -> int:
        """The rank whose copy counts."""
        return (self.users or self.ranks)[0]


class Weights:
    def __init__(
        self, layout: Layout, rank_of: Sequence[int], group: Group, device: torch.device
    ) -> None:
        self.model, self.group, self.device = layout.model, group, device
        self.transport = "nccl" if device.type == "cuda" else "host"
        self.all = _find(layout, rank_of)
        self.numbers = {id(weight.tensor): number for number, weight in enumerate(self.all)}
        self._by_name = {name: weight for weight in self.all for name in weight.names}
        # Those that were on the meta device, and have had no values since.
        self.unloaded: set[Weight] = set()
        # Those that more than one rank holds.
        self._common = [weight for weight in self.all if len(weight.ranks) > 1]
        self._earlier: list[torch.Tensor | None] = []
        self._versions: list[int] = []

    def distribute(self, have_values: bool) -> None:
        """Gives up other ranks' weights, moves the rest to the device, and makes copies equal."""
        for weight in self.all:
            tensor = weight.tensor
            if not self.holds(weight):
                release(tensor, weight.names[0], self.device)
                continue
            if tensor.is_meta:
                self.unloaded.add(weight)
                replace_data(tensor, torch.empty_like(tensor, device=self.device))
            elif tensor.device != self.device:
                replace_data(tensor, tensor.detach().to(self.device))
        for weight in self._common if have_values else ():
            self.group.broadcast(weight.tensor, weight.size, weight.ranks)

    def holds(self, weight: Weight) -> bool:
        return self.group.rank in weight.ranks

    def current(self, weight: Weight) -> torch.Tensor:
        """A module may have replaced a buffer with another tensor."""
        path, _, name = weight.names[0].rpartition(".")
        return getattr(self.model.get_submodule(path), name)

    def in_state_dict(self) -> tuple[dict[str, Any], dict[str, Weight]]:
        """This rank's state dict, and the weight under each key. Hooks may have renamed those."""
        state = self.model.state_dict(keep_vars=True)
        known = {id(self.current(weight)): weight for weight in self.all}
        found = {key: known.get(id(value), self._by_name.get(key)) for key, value in state.items()}
        return state, {key: weight for key, weight in found.items() if weight is not None}

    def fetch(self, weight: Weight, tensor: torch.Tensor | None) -> torch.Tensor | None:
        """On rank 0, a copy on the CPU of the owner's `tensor`, which is shaped like `weight`."""
        if self.group.rank == 0 and weight.owner == 0 and tensor is not None:
            return tensor.detach().to("cpu", copy=True)
        if self.group.rank == 0:
            tensor = torch.empty(weight.shape, dtype=weight.tensor.dtype, device="cpu")
        self.group.broadcast(tensor, weight.size, list(dict.fromkeys((weight.owner, 0))))
        return tensor if self.group.rank == 0 else None

    def check_loaded(self) -> None:
        if self.unloaded:
            name = min(weight.names[0] for weight in self.unloaded)
            raise UsageError(
                f"`{name}` has no values, since it was made on the meta device\n"
                "hint: call `load_state_dict` first; buffers that are not in a state dict "
                "must be made on a real device"
            )

    def note_use(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            number = self.numbers.get(id(tensor))
            if number is not None:
                self.all[number].used_here = True

    def begin_step(self) -> None:
        """Sets aside the gradients so far, which the ranks have added up already."""
        self._earlier, self._versions = [], []
        for weight in self._common:
            tensor, summed = weight.tensor, weight.is_parameter and self.holds(weight)
            self._earlier.append(tensor.grad if summed else None)
            self._versions.append(tensor._version)
            if summed:
                tensor.grad = None

    def report(self) -> bytes:
        """What this rank did in the step with each weight that others hold too."""
        flags = bytearray()
        for weight, version in zip(self._common, self._versions, strict=True):
            tensor = weight.tensor
            flag = _USED * weight.used_here | _CHANGED * (tensor._version != version)
            if weight.is_parameter and tensor.grad is not None:
                flag |= _USED | _HAS_GRADIENT
            flags.append(flag if self.holds(weight) else 0)
        return bytes(flags)

    def end_step(self, reports: list[bytes], settle: bool) -> None:
        """Adds up tied gradients. With `settle`, ranks give up the parameters they did not use."""
        try:
            for weight, flags in zip(self._common, zip(*reports, strict=True), strict=False):
                users = {rank for rank, flag in enumerate(flags) if flag & (_USED | _CHANGED)}
                users.update(weight.users)
                if len(users) > 1 and any(flag & _CHANGED for flag in flags):
                    raise SplitError(
                        f"`{weight.names[0]}` changes in the forward pass, and is used on more "
                        "than one rank\nhint: keep its uses within one stage"
                    )
                if settle or not weight.is_parameter:
                    weight.users = tuple(sorted(users))
                if settle and weight.is_parameter:
                    self._settle(weight, any(flag & _HAS_GRADIENT for flag in flags))
        finally:
            self._put_back()
        self._common = [weight for weight in self._common if len(weight.ranks) > 1]

    def abandon_step(self) -> None:
        """Drops this rank's share of tied gradients, so that the copies stay equal."""
        for weight in self._common:
            if weight.is_parameter:
                weight.tensor.grad = None
        self._put_back()

    def _settle(self, weight: Weight, has_gradient: bool) -> None:
        tensor = weight.tensor
        if weight.users and weight.users != weight.ranks:
            if self.holds(weight) and self.group.rank not in weight.users:
                release(tensor, weight.names[0], self.device)
            weight.ranks = weight.users
        if has_gradient and len(weight.ranks) > 1:
            if self.holds(weight):
                own = tensor.grad
                tensor.grad = torch.zeros_like(tensor) if own is None else own.to_dense()
            self.group.add_up(tensor.grad, weight.size, weight.ranks, self.transport)

    def _put_back(self) -> None:
        for weight, earlier in zip(self._common, self._earlier, strict=False):
            if earlier is not None and self.holds(weight):
                own = weight.tensor.grad
                weight.tensor.grad = earlier if own is None else earlier.add_(own)
        self._earlier = []


def _find(layout: Layout, rank_of: Sequence[int]) -> list[Weight]:
    model = layout.model
    found: dict[int, Weight] = {}
    for named in (model.named_parameters, model.named_buffers):
        for name, tensor in named(remove_duplicate=False):
            if nn.parameter.is_lazy(tensor):
                raise SplitError(f"`{name}` has no shape yet\nhint: run the model once first")
            size = tensor.numel() * tensor.element_size()
            weight = found.setdefault(id(tensor), Weight(tensor, tensor.shape, size))
            weight.names.append(name)
            ranks = {rank_of[stage] for stage in layout.stages_of(name)}
            weight.ranks = tuple(sorted(ranks.union(weight.ranks)))
    _check_ties(list(found.values()))
    return list(found.values())


def _check_ties(weights: list[Weight]) -> None:
    """Two parameters over the same memory move together, but each has a gradient of its own."""
    first: dict[int, Weight] = {}
    for weight in weights:
        if weight.is_parameter and weight.size and not weight.tensor.is_meta:
            other = first.setdefault(weight.tensor.data_ptr(), weight)
            if other is not weight and len({*other.ranks, *weight.ranks}) > 1:
                raise SplitError(
                    f"`{other.names[0]}` and `{weight.names[0]}` share their memory, but are not "
                    "one parameter\nhint: tie them as in `head.weight = embedding.weight`"
                )
