"""What is left of a weight that another rank holds.

It stays the same object, so that an optimizer which has it goes on working, but becomes empty.
Within a forward pass it still tells its shape, and any use of its values is an error. Outside the
pipeline, so is running, saving or copying the module that has it.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from opweave._errors import UsageError
from opweave.torch._errors import SplitError

_SHAPE = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__"}
# Operations that do not look at a tensor's values.
METADATA = _SHAPE | {
    *("dtype", "device", "layout", "requires_grad", "is_floating_point", "is_complex"),
    *("is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "element_size", "__hash__"),
}


class _State(threading.local):
    in_forward = False
    # Whether the pipeline itself is calling the model or reading its state.
    is_ours = False


state = _State()


class Absent(SplitError):
    """A forward pass has used `tensor`, which another rank holds."""

    tensor: torch.Tensor | None = None


class _Released:
    released_as: tuple[str, torch.Size]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if state.in_forward and (name := name_of(func)) not in METADATA - _SHAPE:
            released = _first_released((*args, *(kwargs or {}).values()))
            weight, shape = released.released_as if released is not None else ("a weight", None)
            if shape is None or name not in _SHAPE:
                error = Absent(
                    f"`{weight}` is used in a stage whose rank does not hold it",
                    hint="the modules of a Sequential or ModuleList that is split must run "
                    "once, in order, and any other weight in the stages that first used it. For a "
                    "penalty on all weights, use the optimizer's `weight_decay`",
                )
                error.tensor = released
                raise error
            args = (torch.empty(shape, device="meta"), *args[1:])
        # A parameter's own way, which is a plain tensor's.
        return nn.Parameter.__torch_function__(func, (), args, kwargs or {})

    def __reduce_ex__(self, _: Any) -> NoReturn:
        raise _hollow("saved or copied", self)

    def __deepcopy__(self, _: Any) -> NoReturn:
        raise _hollow("saved or copied", self)


class _ReleasedParameter(_Released, nn.Parameter):
    pass


class _ReleasedBuffer(_Released, torch.Tensor):
    pass


def release(tensor: torch.Tensor, name: str, device: torch.device) -> None:
    shape, is_parameter = tensor.shape, isinstance(tensor, nn.Parameter)
    tensor.grad = None
    # Scripts sort parameters into groups by their number of dimensions.
    replace_data(tensor, torch.empty([0] * len(shape) or [0], dtype=tensor.dtype, device=device))
    tensor.__class__ = _ReleasedParameter if is_parameter else _ReleasedBuffer
    tensor.released_as = (name, shape)


def take_back(tensor: torch.Tensor) -> None:
    """Gives a released weight its shape again, and no values."""
    _, shape = vars(tensor).pop("released_as")
    tensor.__class__ = nn.Parameter if isinstance(tensor, nn.Parameter) else torch.Tensor
    tensor.data = tensor.new_empty(shape)


def is_released(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, _Released)


def guard(module: nn.Module) -> None:
    """For a module that has lost a weight of its own."""
    module.register_forward_pre_hook(_refuse_to_run)
    module.register_state_dict_pre_hook(_refuse_to_save)


@contextmanager
def unguarded() -> Iterator[None]:
    before, state.is_ours = state.is_ours, True
    try:
        yield
    finally:
        state.is_ours = before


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


def _refuse_to_run(module: nn.Module, *_: Any) -> None:
    if not state.in_forward:
        _refuse(module, "called")


def _refuse_to_save(module: nn.Module, *_: Any) -> None:
    _refuse(module, "saved")


def _refuse(module: nn.Module, what: str) -> None:
    released = _first_released([*module.parameters(False), *module.buffers(False)])
    if released is not None and not state.is_ours:
        raise _hollow(what, released)


def _hollow(what: str, released: _Released) -> UsageError:
    return UsageError(
        f"a model that is split cannot be {what} on its own: `{released.released_as[0]}` is on "
        "another rank",
        hint="call `pipe.predict`, `pipe.save`, `pipe.save_pretrained` or `pipe.state_dict()` on "
        "all ranks. The last gives rank 0 the whole state, to load into a new model",
    )


def _first_released(values: Any) -> _Released | None:
    for value in values:
        found = _first_released(value) if isinstance(value, list | tuple) else value
        if isinstance(found, _Released):
            return found
    return None
