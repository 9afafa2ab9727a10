"""What is left of a weight that another rank holds.

It stays the same object, so that an optimizer which has it goes on working, but becomes empty.
Within a forward pass it still tells its shape, and any use of its values is an error.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import nn

from opweave.torch._errors import SplitError

_SHAPE = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__"}
# Operations that do not look at a tensor's values.
METADATA = _SHAPE | {
    *("dtype", "device", "layout", "requires_grad", "is_floating_point", "is_complex"),
    *("is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "element_size", "__hash__"),
}


class _State(threading.local):
    in_forward = False


state = _State()


class _Released:
    _was: tuple[str, torch.Size]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if state.in_forward and (name := name_of(func)) not in METADATA - _SHAPE:
            released = _first_released((*args, *(kwargs or {}).values()))
            weight, shape = released._was if released is not None else ("a weight", None)
            if shape is None or name not in _SHAPE:
                raise SplitError(
                    f"`{weight}` is used in a stage whose rank does not hold it\n"
                    "hint: the modules of a Sequential or ModuleList that is split must run "
                    "once, in order, and any other weight in the stages that first used it"
                )
            args = (torch.empty(shape, device="meta"), *args[1:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class _ReleasedParameter(_Released, nn.Parameter):
    pass


class _ReleasedBuffer(_Released, torch.Tensor):
    pass


def release(tensor: torch.Tensor, name: str, device: torch.device) -> None:
    shape, is_parameter = tensor.shape, isinstance(tensor, nn.Parameter)
    tensor.grad = None
    replace_data(tensor, torch.empty(0, dtype=tensor.dtype, device=device))
    tensor.__class__ = _ReleasedParameter if is_parameter else _ReleasedBuffer
    tensor._was = (name, shape)


def replace_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    if not tensor.is_meta:
        tensor.data = data
    elif isinstance(tensor, nn.Parameter):
        torch.utils.swap_tensors(tensor, nn.Parameter(data, tensor.requires_grad))
    else:
        torch.utils.swap_tensors(tensor, data)


def name_of(func: Any) -> str:
    """The name of one of torch's functions, or of the attribute that it gets."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


def _first_released(values: Any) -> _Released | None:
    for value in values:
        found = _first_released(value) if isinstance(value, list | tuple) else value
        if isinstance(found, _Released):
            return found
    return None
