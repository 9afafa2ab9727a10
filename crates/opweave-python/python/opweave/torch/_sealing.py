"""One call of a sealed unit: its arguments, its result, and all else that it changes.

Each call is compared with the state that the unit can reach. Changes to numbers and tensors, such
as a counter or an auxiliary loss in an attribute, go on the tape beside the result. Any other
change, such as a new object in a cache, opens the unit.
"""

from __future__ import annotations

from typing import Any

import torch

from opweave.torch import _private, _tape
from opweave.torch._journal import Journal
from opweave.torch._numbering import Numbering
from opweave.torch._places import PLAIN, Change, Encoded
from opweave.torch._reach import Look, Reach
from opweave.torch._units import Unit


class Call:
    def __init__(
        self,
        unit: Unit,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        numbering: Numbering,
        journal: Journal,
    ) -> None:
        self.unit, self._numbering = unit, numbering
        self._reaches = [unit.reach]
        self._looks: list[Look] = []
        if not _tape.find_tensors((*args, *kwargs.values()) if kwargs else args, []):
            self._reaches.append(Reach({"input": (args, kwargs)}, journal.reach.scope))
            args = (*args, _attributes(self._reaches[1].look()))
        self.arguments, self._tensors = numbering.describe(args, kwargs)
        self.text = f"{unit.number}{self.arguments}"

    def take_tensors(self) -> list[torch.Tensor]:
        """Those among the arguments. They are not kept, or they would have to be passed on."""
        tensors, self._tensors = self._tensors, []
        return tensors

    def watch(self) -> None:
        self._looks = [reach.look() for reach in self._reaches]

    def write(self, returned: list[Any], leaks: Leaks | None) -> tuple[Any, Any] | None:
        """The result and the effects for the tape. `None` if it cannot hold all that happened.

        The result is in a list, so that no variable refers to it.
        """
        written: list[int] = []

        def number(tensor: torch.Tensor) -> Any:
            written.append(id(tensor))
            return self._numbering.number(tensor)

        try:
            result = _tape.write(returned[0], number)
            changes = (change for look in self._looks for change in look.changes())
            effects = [_tape.write_change(change, number) for change in changes]
        except _tape.Unwritable:
            return None
        return None if leaks and leaks.found(set(written)) else (result, effects or None)

    def repeat(self, effects: list[Any], device: torch.device) -> bool:
        """Makes the changes that the call made on an earlier stage. Says whether it could."""
        looks, tensor = [reach.look() for reach in self._reaches], self._numbering.tensor
        return all(any(_tape.make_change(e, one, tensor, device) for one in looks) for e in effects)

    def can_read(self, changes: list[Change]) -> bool:
        return any(reach.look().has(change) for reach in self._reaches for change in changes)


class Leaks:
    """The tensors that a watched call makes, in case it leaves one where no walk comes."""

    def __init__(self) -> None:
        self._made: dict[int, torch.Tensor] = {}

    def note(self, result: Any, arguments: list[torch.Tensor]) -> None:
        made, given = _tape.tensors_among([result]), set(map(id, arguments))
        # In torch 2.11, every checkpoint keeps an empty one.
        made = [one for one in made if id(one) not in given and one.numel()]
        self._made.update((id(one), one) for one in made)

    def found(self, written: set[int]) -> bool:
        return any(
            key not in written and _private.holders(self._made, key) > 0 for key in self._made
        )


def _attributes(look: Look) -> dict[str, Any]:
    """The numbers and tensors within objects, which their names alone would not tell apart."""
    return {
        place.name(key): value
        for place, content, _ in look.entries
        if "<" not in place.path and not isinstance(place, Encoded)
        for key, value in content.items()
        if isinstance(value, (*PLAIN, torch.Tensor, tuple)) and not place.name(key).endswith("*")
    }
