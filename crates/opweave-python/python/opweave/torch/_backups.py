"""The tensors that a forward pass changes in place, such as buffers, and their earlier values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import nn

from opweave.torch._released import is_released

# How much is copied to see whether it changes: in a step that is watched, and in any other.
_WATCHED_BYTES, _USUAL_BYTES = 256 << 20, 1 << 20


class Backups:
    """A version shows most changes, and a copy all. There is no room for a copy of everything."""

    def __init__(self, version: Callable[[torch.Tensor], int]) -> None:
        # The paths of those that have been seen to change.
        self.changing: set[str] = set()
        # Of those, the ones that change alike in each call, and so must change once in a step.
        self.once: set[str] = set()
        # And the ones that each call adds to, so that the copies' additions must be added up.
        self.sums: set[str] = set()
        # Those that may change unseen.
        self.leaves_out: Callable[[torch.Tensor], bool] = is_released
        self._version = version
        self._tensors: dict[str, torch.Tensor] = {}
        self._versions: list[int] = []
        self._copies: dict[str, torch.Tensor] = {}
        self._finals: dict[str, torch.Tensor] = {}
        self._inputs: list[tuple[torch.Tensor, torch.Tensor]] = []

    def begin(
        self, tensors: Mapping[str, torch.Tensor], inputs: Iterable[torch.Tensor], watched: bool
    ) -> None:
        self._tensors = {path: one for path, one in tensors.items() if not self.leaves_out(one)}
        self._versions = list(map(self._version, self._tensors.values()))
        self._inputs = [(one, one.clone()) for one in inputs if _is_plain(one)]
        self._copies, self._finals = {}, {}
        room = _WATCHED_BYTES if watched else _USUAL_BYTES
        wanted = [
            (path not in self.changing, isinstance(one, nn.Parameter), one.nbytes, path)
            for path, one in self._tensors.items()
            if (watched or path in self.changing or _is_models_buffer(path, one)) and _is_plain(one)
        ]
        for is_optional, _, size, path in sorted(wanted):
            tensor = self._tensors[path].detach()
            if not is_optional or (size <= room and not watched):
                self._copies[path] = tensor.clone()
            elif size <= room:
                self._copies[path] = tensor.to("cpu", copy=True)
            room -= size * is_optional

    def enter(self) -> None:
        """Before each call of the model."""
        for path in self._finals:
            _assign(self._tensors[path], self._copies[path])

    def leave(self) -> None:
        for path in self.once.intersection(self._copies):
            tensor = self._tensors[path]
            if not _equal(tensor, self._copies[path]):
                self._finals[path] = tensor.detach().clone()
            elif path in self._finals:
                _assign(tensor, self._finals[path])

    def changed(self) -> dict[str, torch.Tensor]:
        found = {}
        for (path, tensor), before in zip(self._tensors.items(), self._versions, strict=True):
            if path in self._copies:
                if not _equal(tensor, self._copies[path]):
                    found[path] = tensor
            elif self._version(tensor) != before:
                found[path] = tensor
        return found

    def has_copy(self, path: str) -> bool:
        return path in self._copies

    def before(self, path: str) -> torch.Tensor:
        return self._copies[path]

    def undo(self) -> None:
        pairs = [(self._tensors[path], copy) for path, copy in self._copies.items()]
        for tensor, copy in (*pairs, *self._inputs):
            if not _equal(tensor, copy):
                _assign(tensor, copy)
        self.forget()

    def forget(self) -> None:
        self._tensors, self._versions, self._copies, self._inputs = {}, [], {}, []


def _is_models_buffer(path: str, tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter) and path.startswith("model")


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) in (torch.Tensor, nn.Parameter) and is_dense and not tensor.is_meta


def _equal(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
    if tensor.shape != copy.shape or tensor.dtype != copy.dtype:
        return False
    tensor = tensor.detach().to(copy.device)
    return torch.equal(tensor, copy) or torch.allclose(tensor, copy, 0, 0, equal_nan=True)


def _assign(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Through `data`, since earlier microbatches may have saved the tensor for their gradients."""
    if tensor.shape == values.shape and tensor.dtype == values.dtype:
        tensor.data.copy_(values)
    else:
        tensor.data = values.to(tensor.device, copy=True)
