"""How much memory tensors take: operation by operation to measure, task by task for a timeline."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opweave.torch import _private
from opweave.torch._backward import Backward
from opweave.torch._tape import tensors_among
from opweave.torch._weights import Weights

# Asking the allocator takes time, which an operation on less is not worth.
_LEAST_BYTES = 1 << 16


class Tracker(TorchDispatchMode):
    """Counts the memory of the tensors that are made within it, for as long as they live."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.peak = 0
        self._live: dict[int, int] = {}
        self.held, self._is_paused = 0, False
        # The memory that each tensor was last copied from.
        self.sources: dict[int, int] = {}

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def size_of(self, memory: int) -> int:
        """0 if it is free again, or was not made here."""
        return self._live.get(memory, 0)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self._is_paused:
            return func(*args, **kwargs or {})
        given = _storages(tensors_among(args, kwargs))
        with self._workspace(sum(storage.nbytes() for storage in given.values())):
            result = func(*args, **kwargs or {})
        for key, storage in _storages(tensors_among([result])).items():
            if key not in given and key not in self._live:
                self._live[key] = storage.nbytes()
                self.held += storage.nbytes()
                weakref.finalize(storage, self._free, key)
        if func is torch.ops.aten.copy_.default and len(given) == 2:
            self.sources[key_of(args[0])] = key_of(args[1])
        self.peak = max(self.peak, self.held)
        return result

    @contextmanager
    def _workspace(self, given: int) -> Iterator[None]:
        """Only the allocator sees what a kernel takes and frees by itself, such as a workspace."""
        taken = [0]
        if given < _LEAST_BYTES:
            yield
        elif self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
            before = torch.cuda.memory_allocated(self._device)
            yield
            taken.append(torch.cuda.max_memory_allocated(self._device) - before)
        else:
            with _private.cpu_allocations(taken):
                yield
        self.peak = max(self.peak, self.held + max(accumulate(taken)))

    def _free(self, key: int) -> None:
        self.held -= self._live.pop(key)
        self.sources.pop(key, None)


class Levels:
    """What this rank holds after each task of the last step.

    A GPU's allocator says so. The CPU's keeps no count, so there the tensors are added up: weights,
    gradients, the optimizers' state, and what the microbatches keep for their backward passes.
    """

    def __init__(self, weights: Weights, states: Callable[[], Iterable[torch.Tensor]]) -> None:
        self._weights, self._states = weights, states
        self._fixed: dict[int, int] = {}
        self._level = 0
        # By how much each task has changed it.
        self.changes: dict[str, float] = {}

    def begin(self) -> None:
        self._level, self.changes = 0, {}
        self._fixed = sizes([*(one.tensor for one in self._weights.all), *self._states()])

    def note(self, task: str, graphs: Iterable[Backward]) -> None:
        if self._weights.device.type == "cuda":
            level = torch.cuda.memory_allocated(self._weights.device)
        else:
            gradients = (one.tensor.grad for one in self._weights.all if one.is_parameter)
            held = self._fixed | sizes(one for one in gradients if one is not None)
            for graph in graphs:
                held |= graph.kept(sizes)
            level = sum(held.values())
        self.changes[task], self._level = level - self._level, level


def key_of(tensor: torch.Tensor) -> int:
    """The same for all views of one tensor, as long as one of them lives."""
    return id(tensor.untyped_storage())


def sizes(tensors: Iterable[torch.Tensor]) -> dict[int, int]:
    """The bytes of each piece of memory that these lie in."""
    return {key: storage.nbytes() for key, storage in _storages(tensors).items()}


def _storages(tensors: Iterable[torch.Tensor]) -> dict[int, torch.UntypedStorage]:
    dense = (one for one in tensors if one.layout == torch.strided and not one.is_meta)
    return {id(storage): storage for storage in (one.untyped_storage() for one in dense)}
