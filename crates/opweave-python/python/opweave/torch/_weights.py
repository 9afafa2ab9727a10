"""Which rank holds which weight.

The names in `split` place most weights. The others, such as embeddings and heads, stay on every
rank that might need them until a step has shown who does. A large one that has no values yet goes
only where its place in the model suggests, and to the others if that turns out wrong.

Ranks here are those of the first copy. The other copies hold the same.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from opweave._errors import UsageError
from opweave.torch import _released
from opweave.torch._crossing import memory_of
from opweave.torch._errors import SplitError
from opweave.torch._group import Group
from opweave.torch._reach import Look

# What a rank reports of a weight after each attempt.
USED, HAS_GRADIENT, CHANGED = 1, 2, 4
_LARGE_BYTES = 1 << 20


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

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.tensor, nn.Parameter)

    @property
    def owner(self) -> int:
        """The rank whose copy counts."""
        return (self.users or self.ranks)[0]


class Weights:
    def __init__(
        self,
        model: nn.Module,
        found: list[Weight],
        stages_of: Callable[[str], range],
        rank_of: Sequence[int],
        group: Group,
        device: torch.device,
    ) -> None:
        self.model, self.rank_of, self.group, self.device = model, rank_of, group, device
        self.stages_of, self.all = stages_of, found
        for weight in self.all:
            weight.ranks = self._ranks_by_name(weight)
        _check_ties(self.all)
        self.numbers = {id(weight.tensor): number for number, weight in enumerate(self.all)}
        self._by_memory: dict[int, int] = {}
        self._by_name = {name: weight for weight in self.all for name in weight.names}
        # Those that were on the meta device, and have had no values since.
        self.unloaded: set[Weight] = set()
        # Those that more than one rank holds.
        self.common = [weight for weight in self.all if len(weight.ranks) > 1]
        # Those that were placed by a guess, with all the ranks that might need them.
        self.guessed: dict[Weight, tuple[int, ...]] = {}
        # Is told of the tensors that an operation is about to use.
        self.on_use: Callable[[Sequence[torch.Tensor]], None] | None = None
        self._used: set[int] = set()
        self._guarded: set[nn.Module] = set()

    def guess(self, on_meta: Collection[int], likely_stage: Callable[[str], int]) -> None:
        """Before `distribute`. `on_meta` numbers the weights that some rank has no values for."""
        for weight in (self.all[number] for number in sorted(on_meta)):
            if weight.is_parameter and weight.size >= _LARGE_BYTES and len(weight.ranks) > 1:
                self.guessed[weight] = weight.ranks
                weight.ranks = self._likely_ranks(weight, likely_stage)
        self.common = [weight for weight in self.common if len(weight.ranks) > 1]

    def stop_guessing(self) -> None:
        for weight, ranks in self.guessed.items():
            self._move(weight, ranks)
        self.guessed, self.common = {}, [weight for weight in self.all if len(weight.ranks) > 1]

    def rearrange(
        self,
        stages_of: Callable[[str], range],
        rank_of: Sequence[int],
        likely_stage: Callable[[str], int] | None,
    ) -> None:
        """Takes each weight to the ranks of another split, before the first step."""
        self.stages_of, self.rank_of, guessed = stages_of, rank_of, {}
        lacking = self.group.gather([self.numbers[id(one.tensor)] for one in self.unloaded])
        for weight in self.all:
            ranks = self._ranks_by_name(weight)
            if likely_stage and weight in self.guessed and len(ranks) > 1:
                guessed[weight], ranks = ranks, self._likely_ranks(weight, likely_stage)
            self._move(weight, ranks)
            weight.users = ()
        self.guessed, self.common = guessed, [one for one in self.all if len(one.ranks) > 1]
        unloaded = {self.all[number] for numbers in lacking for number in numbers}
        self.unloaded = set(filter(self.holds, unloaded))

    def distribute(self, on_meta: Collection[int]) -> None:
        """Gives up other ranks' weights, moves the rest to the device, and makes copies equal."""
        for weight in self.all:
            tensor = weight.tensor
            if not self.holds(weight):
                self._release(weight)
            elif tensor.is_meta:
                self.unloaded.add(weight)
                _released.replace_data(tensor, torch.empty_like(tensor, device=self.device))
            elif tensor.device != self.device:
                _released.replace_data(tensor, tensor.detach().to(self.device))
        for weight in (one for number, one in enumerate(self.all) if number not in on_meta):
            self.group.broadcast(weight.tensor, weight.size, self.group.everywhere(weight.ranks))

    def holds(self, weight: Weight) -> bool:
        return self.group.first in weight.ranks

    def may_hold(self, weight: Weight) -> bool:
        return self.group.first in self.guessed.get(weight, weight.ranks)

    def is_settled(self, weight: Weight) -> bool:
        """Whether it is known which ranks need it."""
        return weight not in self.guessed and (
            len(weight.ranks) == 1 or weight.ranks == weight.users
        )

    def of(self, tensor: torch.Tensor | None) -> Weight | None:
        number = self.numbers.get(id(tensor))
        return None if number is None else self.all[number]

    def module_of(self, name: str) -> tuple[nn.Module, str]:
        path, _, attribute = name.rpartition(".")
        return self.model.get_submodule(path), attribute

    def current(self, weight: Weight) -> torch.Tensor:
        """A module may have replaced a buffer with another tensor."""
        return getattr(*self.module_of(weight.names[0]))

    def in_state_dict(self) -> tuple[dict[str, Any], dict[str, Weight]]:
        """This rank's state dict, and the weight under each key. Hooks may have renamed those."""
        with _released.unguarded():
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
                f"`{name}` has no values, since it was made on the meta device",
                hint="call `load`, `load_state_dict` or `initialize` first; buffers that are not "
                "in a state dict must be made on a real device",
            )

    def begin_attempt(self, watched: bool) -> None:
        self._used.clear()
        if watched:
            held = (one for one in enumerate(self.all) if self.holds(one[1]))
            self._by_memory = {memory_of(weight.tensor): number for number, weight in held}

    def over(self, memory: int) -> int | None:
        """The number of the weight that has this memory."""
        number = self._by_memory.get(memory)
        is_still = number is not None and self.holds(self.all[number])
        return number if is_still and memory_of(self.all[number or 0].tensor) == memory else None

    def note_use(self, tensors: Sequence[torch.Tensor]) -> None:
        if self.on_use:
            self.on_use(tensors)
        self._used.update(self.numbers.keys() & map(id, tensors))

    def lie_later(self, tensors: Iterable[torch.Tensor], stage: int) -> bool:
        """Whether one of these is a weight that is only used after `stage`, and none only here."""
        rank, found = self.group.first, False
        for tensor in tensors:
            if (weight := self.of(tensor)) is not None:
                ranks = weight.users or self.guessed.get(weight, weight.ranks)
                if ranks == (rank,):
                    return False
                found |= rank not in ranks and not set(ranks).isdisjoint(self.rank_of[stage + 1 :])
        return found

    def are_foreign(self, look: Look, module: nn.Module) -> bool:
        """Whether `module` can reach weights that are not its own."""
        own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        return any(id(one) in self.numbers and id(one) not in own for one in look.tensors.values())

    def report(self, changed: Collection[int]) -> bytes:
        """What this rank has done with each weight that others hold too. `changed` are `id`s."""
        flags = bytearray()
        for weight in self.common:
            key, flag = id(weight.tensor), 0
            if self.holds(weight):
                flag = USED * (key in self._used) | CHANGED * (key in changed)
                if weight.is_parameter and weight.tensor.grad is not None:
                    flag |= USED | HAS_GRADIENT
            flags.append(flag)
        return bytes(flags)

    def learn(self, reports: list[bytes]) -> None:
        """Takes note of who uses what."""
        for weight, flags in zip(self.common, zip(*reports, strict=True), strict=False):
            users = {rank for rank, flag in enumerate(flags) if flag}.union(weight.users)
            if len(users) > 1 and any(flag & CHANGED for flag in flags):
                raise SplitError(
                    f"`{weight.names[0]}` changes in the forward pass, and is used on more "
                    "than one rank",
                    hint="keep its uses within one stage",
                )
            weight.users = tuple(sorted(users))

    def settle(self) -> None:
        """Ranks give up the parameters that only others use."""
        for weight in self.common:
            if weight.is_parameter and weight.users and weight.users != weight.ranks:
                if self.holds(weight) and self.group.first not in weight.users:
                    self._release(weight)
                weight.ranks = weight.users
        self.guessed = {}
        self.common = [weight for weight in self.common if len(weight.ranks) > 1]

    def _ranks_by_name(self, weight: Weight) -> tuple[int, ...]:
        stages = (stage for name in weight.names for stage in self.stages_of(name))
        return tuple(sorted({self.rank_of[stage] for stage in stages}))

    def _likely_ranks(self, weight: Weight, likely_stage: Callable[[str], int]) -> tuple[int, ...]:
        return tuple(sorted({self.rank_of[likely_stage(name)] for name in weight.names}))

    def _move(self, weight: Weight, ranks: tuple[int, ...]) -> None:
        """All ranks call it together."""
        if self.group.first in ranks and not self.holds(weight):
            _released.take_back(weight.tensor)
        everywhere = dict.fromkeys((weight.owner, *self.group.everywhere(ranks)))
        if not set(ranks) <= set(weight.ranks):
            self.group.broadcast(weight.tensor, weight.size, list(everywhere))
        if self.holds(weight) and self.group.first not in ranks:
            self._release(weight)
        weight.ranks = ranks

    def _release(self, weight: Weight) -> None:
        _released.release(weight.tensor, weight.names[0], self.device)
        for module in {self.module_of(name)[0] for name in weight.names} - self._guarded:
            _released.guard(module)
            self._guarded.add(module)


def find_weights(model: nn.Module) -> list[Weight]:
    found: dict[int, Weight] = {}
    for named in (model.named_parameters, model.named_buffers):
        for name, tensor in named(remove_duplicate=False):
            if nn.parameter.is_lazy(tensor):
                raise SplitError(f"`{name}` has no shape yet", hint="run the model once first")
            if _released.is_released(tensor):
                raise UsageError(
                    f"the model is split already: another pipeline has emptied `{name}`",
                    hint="build it anew, and load that pipeline's `state_dict()`",
                )
            size = tensor.numel() * tensor.element_size()
            weight = found.setdefault(id(tensor), Weight(tensor, tensor.shape, size))
            weight.names.append(name)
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
                    "one parameter",
                    hint="tie them as in `head.weight = embedding.weight`",
                )
