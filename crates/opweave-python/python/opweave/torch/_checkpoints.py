"""Which of torch's activation checkpoints the current call lies within.

A checkpoint runs its function again for the backward pass, and takes the tensors that are saved
then for those that it was asked to save at first. If an earlier stage ran a part of the function,
they are other tensors, and nothing fails as long as their shapes agree.
"""

from typing import Any

import torch

_autograd = torch._C._autograd


def active() -> list[Any]:
    """Something that stands for each of them. torch shows only the top of its stack of hooks."""
    hooks = []
    while (top := _autograd._top_saved_tensors_default_hooks(True)) is not None:
        hooks.append(top)
        _autograd._pop_saved_tensors_default_hooks()
    for pack, unpack in reversed(hooks):
        _autograd._push_saved_tensors_default_hooks(pack, unpack)
    return [pack for pack, _ in hooks if getattr(pack, "__module__", "").endswith(".checkpoint")]
