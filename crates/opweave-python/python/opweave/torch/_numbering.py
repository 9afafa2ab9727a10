"""The tensors of one forward pass, by the numbers that the tape calls them."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch

from opweave.torch._errors import SplitError
from opweave.torch._holders import holders
from opweave.torch._tape import Ghost
from opweave.torch._weights import Weights

_NOTHING = torch.empty(0, device="cpu")

# What is said of each tensor that is passed on: its number, whether its gradient is wanted back,
# and whether it shares its memory with another.
Label = tuple[int, bool, bool]


class Numbering:
    """Numbers are given in the same order on every stage. Weights have none: they never travel."""

    def __init__(self, weights: Weights, labels: list[Label], received: list[torch.Tensor]) -> None:
        self.tensors: list[torch.Tensor] = []
        # The received tensors whose gradients the stage before waits for.
        self.leaves: list[torch.Tensor] = []
        self._weights = weights
        self._numbers: dict[int, int] = {}
        self._labels = labels
        self._received = {label[0]: one for label, one in zip(labels, received, strict=True)}
        # The versions of tensors that every stage has for itself, such as the model's inputs.
        self._outside: dict[int, int] = {}
        # The versions of received tensors that shared their memory before they were sent.
        self._aliased: dict[int, int] = {}
        # Tensors that were computed without the tape noticing.
        self._unseen: set[int] = set()

    def number(self, tensor: torch.Tensor) -> Any:
        """What stands for a result on the tape."""
        key = id(tensor)
        if key in self._weights.numbers:
            return ["weight", self._weights.numbers[key]]
        number = self._numbers.get(key)
        return self._add(tensor) if number is None else number

    def tensor(self, number: Any) -> torch.Tensor:
        """The result that `number` stands for on the tape."""
        if type(number) is list:
            return self._weights.all[number[1]].tensor
        if number == len(self.tensors):
            received = self._received.get(number)
            if received is None:
                self.tensors.append(torch.Tensor._make_subclass(Ghost, _NOTHING))
            else:
                # It is filled at the split, where nothing that is replayed can cut it off from
                # its gradient.
                self._add(torch.empty_like(received))
        return self.tensors[number]

    def adopt(self, arguments: list[torch.Tensor]) -> list[int]:
        """Numbers the arguments that are new, and returns their places."""
        places = []
        for place, tensor in enumerate(arguments):
            key = id(tensor)
            if key not in self._numbers and key not in self._weights.numbers:
                self.adopt_one(tensor)
                places.append(place)
        return places

    def adopt_one(self, tensor: torch.Tensor) -> None:
        number = self._add(tensor)
        if type(tensor) is not Ghost:
            self._outside[number] = version(tensor)
            if tensor.grad_fn is not None:
                self._unseen.add(number)

    def known(self, tensor: torch.Tensor) -> int | None:
        return self._numbers.get(id(tensor))

    def is_outside(self, number: int) -> bool:
        return number in self._outside

    def is_changed(self, number: int) -> bool:
        """Whether a tensor from outside has been changed in place."""
        return version(self.tensors[number]) != self._outside[number]

    def forget_from(self, first: int) -> None:
        for number in range(first, len(self.tensors)):
            del self._numbers[id(self.tensors[number])]
            self._outside.pop(number, None)
            self._unseen.discard(number)
        del self.tensors[first:]

    def arrive(self) -> None:
        """Gives the received tensors their contents, and ties them to their leaves."""
        for number, wants_gradient, aliased in self._labels:
            tensor, received = self.tensors[number], self._received[number]
            if self._outside.pop(number, None) is not None and tensor.shape != received.shape:
                raise SplitError("an earlier stage reshapes an input or a constant in place")
            if tensor.requires_grad:
                tensor.detach_()
            if wants_gradient:
                self.leaves.append(received.requires_grad_())
            # A checkpoint around the stage's first module has saved the tensor already, and must
            # not take this for a change.
            before = version(tensor)
            tensor.copy_(received)
            if not tensor.is_inference():
                torch._C._autograd._unsafe_set_version_counter((tensor,), (before,))
            if aliased:
                self._aliased[number] = version(tensor)
        self._received = {}

    def depart(self, split: str) -> tuple[list[Label], list[torch.Tensor]]:
        """The tensors that later stages can reach and do not have."""
        self.check_aliases()
        tensors, numbers = self.tensors, []
        for number in self._numbers.values():
            if number in self._outside and number not in self._unseen:
                if self.is_changed(number) and holders(tensors, number) > 0:
                    numbers.append(number)
            elif type(tensors[number]) is not Ghost and holders(tensors, number) > 0:
                numbers.append(number)
        if not self._unseen.isdisjoint(numbers):
            raise SplitError(
                f"a tensor that crosses the split at `{split}` was computed outside this forward "
                "pass, or by an extension that torch does not announce\n"
                "hint: split elsewhere, or compute it within a module"
            )
        passed = [tensors[number] for number in numbers]
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in passed):
            raise SplitError(f"a sparse or nested tensor would cross the split at `{split}`")
        aliased = set(self._aliased)
        if len(passed) > 1:
            memory = [tensor.untyped_storage().data_ptr() for tensor in passed]
            users = Counter(memory)
            aliased.update(n for n, at in zip(numbers, memory, strict=True) if at and users[at] > 1)
        return [(n, tensors[n].requires_grad, n in aliased) for n in numbers], passed

    def check_aliases(self) -> None:
        """Views of one tensor arrive as separate copies, which holds only until one is changed."""
        if any(version(self.tensors[number]) != was for number, was in self._aliased.items()):
            raise SplitError(
                "two views of one tensor cross a split, and one is then changed in place\n"
                "hint: use the operation that is not in place, or split elsewhere"
            )

    def _add(self, tensor: torch.Tensor) -> int:
        number = self._numbers[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)
        return number


def version(tensor: torch.Tensor) -> int:
    """Goes up with each change in place."""
    return 0 if tensor.is_inference() else int(tensor._version)
