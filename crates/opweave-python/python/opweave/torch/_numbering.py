"""The tensors of one forward pass, by the numbers that the tape calls them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from opweave.torch import _crossing, _private, _tape
from opweave.torch._batch import digest
from opweave.torch._crossing import Handover, Label, memory_of
from opweave.torch._errors import SplitError
from opweave.torch._private import holders, version
from opweave.torch._released import is_released
from opweave.torch._tape import Ghost
from opweave.torch._weights import Weights

_NOTHING = torch.empty(0, device="cpu")


class Numbering:
    """The stage that first meets a tensor numbers it. Weights have no number: they never travel."""

    def __init__(
        self, weights: Weights, inputs: list[torch.Tensor], received: Handover, count: int
    ) -> None:
        self.tensors: dict[int, torch.Tensor] = {}
        self.count = self._first = count or len(inputs)
        self._with_gradients = [label.number for label in received.labels if label.wants_gradient]
        # The received tensors whose gradients the stage before waits for.
        self.leaves: list[torch.Tensor] = []
        self._weights = weights
        self._numbers: dict[int, int] = {}
        pairs = zip(received.labels, received.tensors, strict=True)
        self._received = {label.number: (label, tensor) for label, tensor in pairs}
        # The versions of tensors that every stage has for itself, such as the model's inputs.
        self._outside: dict[int, int] = {}
        # How calls describe those that are no inputs: by their values, which must agree.
        self._values: dict[int, str] = {}
        # The versions of tensors whose values the replay needs.
        self._pinned: dict[int, int] = {}
        # Received views, and all else over the same memory, with their versions.
        self._aliased: list[tuple[torch.Tensor, int]] = []
        self._found: list[torch.Tensor] = []
        self._views: set[int] = set()
        self._aliases: Sequence[Any] = ()
        # Tensors that every stage has made for itself with no values, by their memory.
        self._blank: dict[int, torch.UntypedStorage] = {}
        # Tensors that were computed without the tape noticing.
        self._unseen: set[int] = set()
        for number, tensor in enumerate(inputs):
            self.adopt_as(tensor, number)

    def describe(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[str, list[torch.Tensor]]:
        """A call's arguments as text that is the same on all ranks, and the tensors in them."""
        found = self._found = []
        text = _tape.describe(args, self._name)
        if kwargs:
            text += _tape.describe(kwargs, self._name)
        self._found = []
        return text, found

    def _name(self, tensor: torch.Tensor) -> str:
        self._found.append(tensor)
        key = id(tensor)
        if key in self._numbers or key in self._values:
            return self._values.get(key, "t")
        if key in self._weights.numbers:
            return f"w{self._weights.numbers[key]}"
        has_none = type(tensor) is Ghost or memory_of(tensor) in self._blank
        return self._values.setdefault(key, "v" if has_none else f"v{digest(tensor, whole=True)}")

    def ignore_values(self, tensor: torch.Tensor) -> None:
        """Of a tensor that is about to be overwritten, and may never have had any."""
        if id(tensor) not in self._numbers and id(tensor) not in self._weights.numbers:
            self._values[id(tensor)] = "v"

    def note_blank(self, tensor: torch.Tensor) -> None:
        if at := memory_of(tensor):
            self._blank[at] = tensor.untyped_storage()

    def known(self, tensors: list[torch.Tensor]) -> list[int | None]:
        return [self._numbers.get(id(tensor)) for tensor in tensors]

    def number(self, tensor: torch.Tensor) -> Any:
        """What stands for a result on the tape."""
        key = id(tensor)
        if key in self._weights.numbers:
            return ["weight", self._weights.numbers[key]]
        if key not in self._numbers:
            self._add(tensor, self.count)
        return self._numbers[key]

    def tensor(self, number: Any) -> torch.Tensor:
        """The result that `number` stands for on the tape."""
        if type(number) is list:
            return self._weights.all[number[1]].tensor
        if number not in self.tensors:
            if number not in self._received:
                self._add(_private.as_subclass(Ghost, _NOTHING), number)
            else:
                # It is tied to its gradient at the split, where nothing that is replayed can cut
                # it off again.
                label, received = self._received[number]
                self._add(_crossing.empty_for(label, received), number)
                if label.pinned:
                    _crossing.fill(self.tensors[number], received)
        return self.tensors[number]

    def adopt(self, arguments: list[torch.Tensor]) -> list[int | None]:
        """The numbers of a call's arguments, with new ones for those from outside the pass."""
        for tensor in arguments if self._values else ():
            if id(tensor) in self._values and id(tensor) not in self._numbers:
                self.adopt_as(tensor, self.count)
        return self.known(arguments)

    def adopt_as(self, tensor: torch.Tensor, number: int) -> None:
        if number not in self.tensors:
            self._add(tensor, number)
            if type(tensor) is not Ghost:
                # A kernel may fill a blank one without a trace.
                is_blank = self._blank and memory_of(tensor) in self._blank
                self._outside[number] = -1 if is_blank else version(tensor)
                # In torch 2.11, every checkpoint keeps an empty one.
                if tensor.grad_fn is not None and not is_blank and tensor.numel():
                    self._unseen.add(number)

    def are_earlier(self, tensors: list[torch.Tensor]) -> bool:
        """Whether one of these may have influenced this stage by way of an earlier one."""
        numbers = {number for number in self.known(tensors) if number is not None}
        # A single tensor that brings all gradients is where this stage's graph begins.
        only = self._with_gradients if len(self._with_gradients) == 1 else []
        return any(number < self._first and number not in only for number in numbers)

    def receives_any(self, numbers: set[int]) -> bool:
        return not numbers.isdisjoint(self._received)

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        """Later stages will compute with `tensor` as they replay."""
        if (number := self._numbers.get(id(tensor))) is not None:
            self._pinned.setdefault(number, version(tensor))
        return tensor

    def mistrust(self, tensor: torch.Tensor) -> None:
        """Changes to `tensor` may no longer show in its version."""
        if (number := self._numbers.get(id(tensor), -1)) in self._outside:
            self._outside[number] = -1

    def arrive(self, aliases: Sequence[Any]) -> list[tuple[torch.Tensor, int]]:
        """Gives the received tensors their contents and leaves. Returns those that are routed."""
        routed = []
        for number, (label, received) in self._received.items():
            tensor = self.tensor(number)
            if self._outside.pop(number, None) is not None and tensor.shape != received.shape:
                raise SplitError("an earlier stage reshapes an input or a constant in place")
            if tensor.requires_grad:
                tensor.detach_()
            if label.wants_gradient:
                self.leaves.append(received.requires_grad_())
            # A checkpoint around the stage's first module has saved the tensor already, and must
            # not take this for a change.
            before = version(tensor)
            _crossing.fill(tensor, received)
            _private.set_version(tensor, before)
            if label.aliased:
                self._views.add(number)
                self._aliased.append((tensor.detach(), before))
            if label.pinned:
                self._pinned[number] = before
            if label.routed:
                routed.append((tensor, label.routed))
        self._received, self._aliases = {}, aliases
        for tensor in map(self.tensor, aliases):
            if type(tensor) is not Ghost and not is_released(tensor):
                self._aliased.append((tensor, version(tensor)))
        return routed

    def depart(self, split: str) -> tuple[list[Label], list[torch.Tensor]]:
        """The tensors that later stages can reach and do not have."""
        self.check_aliases()
        tensors, numbers = self.tensors, []
        for number in tensors:
            if type(tensors[number]) is Ghost:
                continue
            if number in self._pinned and version(tensors[number]) != self._pinned[number]:
                raise SplitError(
                    f"before the split at `{split}`, a tensor is changed in place after NumPy or "
                    "`vmap` has read it",
                    hint="use the operation that is not in place",
                )
            if number in self._outside and number not in self._unseen:
                is_needed = version(tensors[number]) != self._outside[number]
            else:
                is_needed = True
            if is_needed and (number in self._pinned or holders(tensors, number) > 0):
                numbers.append(number)
        if not self._unseen.isdisjoint(numbers):
            raise SplitError(
                f"a tensor that crosses the split at `{split}` was computed outside this forward "
                "pass, or by an extension that torch does not announce",
                hint="split elsewhere, or compute it within a module",
            )
        passed = [tensors[number] for number in numbers]
        strides = [_crossing.strides_of(tensor, split) for tensor in passed]
        shared = _crossing.shared_memory(passed) if len(passed) > 1 else set()
        shared.update(self._others_over(numbers))
        labels = [
            Label(
                number,
                tensor.requires_grad,
                its_strides,
                number in self._views or memory_of(tensor) in shared,
                number in self._pinned,
            )
            for number, tensor, its_strides in zip(numbers, passed, strides, strict=True)
        ]
        return labels, passed

    def aliases(self, labels: list[Label]) -> list[Any]:
        """The weights and tensors from outside that share their memory with one that is passed."""
        if not any(label.aliased for label in labels):
            return []
        return [*self._aliases, *self._others_over([label.number for label in labels]).values()]

    def check_aliases(self) -> None:
        """Views of one tensor arrive as separate copies, which holds only until one is changed."""
        if any(version(tensor) != was for tensor, was in self._aliased):
            raise _crossing.changed_view()

    def _others_over(self, numbers: list[int]) -> dict[int, Any]:
        memory = {memory_of(self.tensors[number]) for number in numbers} - {0}
        weights = ((at, self._weights.over(at)) for at in memory)
        found: dict[int, Any] = {at: ["weight", one] for at, one in weights if one is not None}
        for number in self._outside.keys() - numbers:
            if (at := memory_of(self.tensors[number])) in memory:
                found[at] = number
        return found

    def _add(self, tensor: torch.Tensor, number: int) -> None:
        self._numbers[id(tensor)] = number
        self.tensors[number] = tensor
        self.count = max(self.count, number + 1)
