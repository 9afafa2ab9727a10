"""The tape: what each operation of the earlier stages returned, with numbers in place of tensors.

A later stage runs the model's `forward` from the top, but takes every result from the tape until
its own first module. So it arrives there in the same Python state as the unsplit model would.

A tape is a list that JSON can hold. Each entry is `[what, result, adopted]`: the operation's name
or the module's number, its result, and the places of those arguments that get a number now because
they came from outside the forward pass. Within a result, an integer is a tensor's number.
"""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils import _pytree

from opweave.torch._errors import SplitError

# In place of a result: the call is to be made on every stage.
RUN = ["run"]
# In place of a result: it cannot be put on a tape. The reason follows.
REFUSED = "refused"

_IMMUTABLE = (int, float, str, bytes, type(None), torch.dtype, torch.device, enum.Enum)
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


class Unwritable(Exception):
    """A result holds an object of this type, which no tape can."""


class Ghost(torch.Tensor):
    """Stands for an earlier stage's tensor that nothing referred to when that stage ended."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise SplitError(
            "the model uses a tensor of an earlier stage that was not passed on\n"
            "hint: return it from the module that computes it"
        )


def find_tensors(values: Iterable[Any], found: list[torch.Tensor]) -> bool:
    """Adds the tensors within `values` to `found`. Says whether all the rest is immutable."""
    immutable = True
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, tuple):
            immutable &= find_tensors(value, found)
        elif not isinstance(value, _IMMUTABLE):
            immutable = False
            if isinstance(value, list | dict):
                find_tensors(value if isinstance(value, list) else value.values(), found)
    return immutable


def write(value: Any, number: Callable[[torch.Tensor], Any]) -> Any:
    """`value` as it stands on a tape."""
    if isinstance(value, torch.Tensor):
        return number(value)
    kind = type(value)
    if value is None or kind in (bool, float, str):
        return value
    if kind is int:
        return ["int", value]
    if kind is torch.Size:
        return ["size", *value]
    if kind is torch.device:
        return ["device", str(value)]
    if kind in _CONSTANTS:
        return ["constant", str(value).removeprefix("torch.")]
    if kind in (tuple, list):
        return [kind.__name__, *(write(item, number) for item in value)]
    if isinstance(value, tuple) and _tuple_class(kind.__module__, kind.__qualname__) is kind:
        items = (write(item, number) for item in value)
        return ["named", kind.__module__, kind.__qualname__, *items]
    # Dicts, and classes such as Hugging Face's outputs, which have told torch their structure.
    try:
        leaves, structure = _pytree.tree_flatten(value, is_leaf=lambda inner: inner is not value)
        described = _pytree.treespec_dumps(structure)
        same = not structure.is_leaf() and _pytree.treespec_loads(described) == structure
    except Exception:
        same = False
    if not same:
        raise Unwritable(kind.__name__)
    return ["tree", described, *(write(leaf, number) for leaf in leaves)]


def read(written: Any, tensor: Callable[[Any], torch.Tensor], device: torch.device) -> Any:
    """The value that `write` was given, for a stage that runs on `device`."""
    if type(written) is int:
        return tensor(written)
    if type(written) is not list:
        return written
    kind, *rest = written
    match kind:
        case "weight":
            return tensor(written)
        case "int":
            return rest[0]
        case "size":
            return torch.Size(rest)
        case "device":
            theirs = torch.device(rest[0])
            return device if theirs.type == device.type else theirs
        case "constant":
            return getattr(torch, rest[0])
        case "tuple":
            return tuple(read(item, tensor, device) for item in rest)
        case "list":
            return [read(item, tensor, device) for item in rest]
        case "named":
            named = _tuple_class(*rest[:2])
            items = [read(item, tensor, device) for item in rest[2:]]
            return getattr(named, "_make", named)(items)
        case _:
            leaves = [read(leaf, tensor, device) for leaf in rest[1:]]
            return _pytree.tree_unflatten(leaves, _pytree.treespec_loads(rest[0]))


def _tuple_class(module: str, name: str) -> Any:
    found = getattr(sys.modules.get(module), name, None)
    return found if isinstance(found, type) and issubclass(found, tuple) else None
