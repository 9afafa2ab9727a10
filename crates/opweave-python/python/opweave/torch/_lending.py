"""Stand-ins for a model's weights, of which only a few take memory at a time.

Whatever runs the model meanwhile changes the stand-ins, and fires none of the weights' hooks.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from opweave.torch import _private
from opweave.torch._weights import find_weights


class Lender:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        # The stand-in and the weight, by the stand-in's `id`.
        self._pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._lent: set[int] = set()
        self._generator = torch.Generator(device)

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Within it, the model's weights have their shapes, and one element each."""
        places = []
        for weight in find_weights(self._model):
            own = weight.tensor
            # Another kind, such as a quantized one, is more than its values.
            if type(own) not in (torch.Tensor, nn.Parameter) or own.layout != torch.strided:
                continue
            other = self._hollow(own)
            other = nn.Parameter(other, own.requires_grad) if weight.is_parameter else other
            vars(other).update(vars(own))
            self._pairs[id(other)] = other, own
            for path, _, attribute in (name.rpartition(".") for name in weight.names):
                places.append((self._model.get_submodule(path), attribute, other, own))
        try:
            for module, attribute, other, _ in places:
                setattr(module, attribute, other)
            yield
        finally:
            for module, attribute, _, own in places:
                setattr(module, attribute, own)
            self._pairs, self._lent = {}, set()

    def is_stand_in(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._pairs

    def is_lent(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._lent

    def lend(self, tensors: Iterable[torch.Tensor]) -> None:
        """Gives these stand-ins their weights' values, or likely ones if there are none yet."""
        for key in [key for key in map(id, tensors) if key in self._pairs]:
            if key not in self._lent:
                self._lent.add(key)
                other, own = self._pairs[key]
                with _private.no_function_modes():
                    other.data = self._values(own.detach())

    def take_back(self, but: Iterable[torch.Tensor] = ()) -> None:
        kept = self._lent.intersection(map(id, but))
        with _private.no_function_modes():
            for other, own in map(self._pairs.__getitem__, self._lent - kept):
                other.grad, other.data = None, self._hollow(own)
        self._lent = kept

    def rewind(self) -> None:
        self._generator.manual_seed(0)

    def noise(self, like: torch.Tensor, bound: float) -> torch.Tensor:
        """Random numbers from a generator that nothing else uses."""
        empty = torch.empty_like(like, device=self._device)
        return empty.uniform_(-bound, bound, generator=self._generator)

    def _hollow(self, own: torch.Tensor) -> torch.Tensor:
        return torch.zeros([1] * own.dim(), dtype=own.dtype, device=self._device).expand(own.shape)

    def _values(self, own: torch.Tensor) -> torch.Tensor:
        if not own.is_meta:
            return own.to(self._device, copy=True)
        if own.is_floating_point() and own.dim() > 1:
            return self.noise(own, max(own.shape[1:].numel(), 1) ** -0.5)
        # As a scale, 1 keeps the numbers in range. As an index, 0 is always valid.
        is_index = not own.is_floating_point() and own.dtype != torch.bool
        return torch.full_like(own, not is_index, device=self._device)
