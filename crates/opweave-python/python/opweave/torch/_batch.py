"""A batch, and the microbatches that it is cut into."""

from __future__ import annotations

import marshal
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from opweave._errors import UsageError

# How many elements of each tensor go into the batch's digest.
_SAMPLED = 31


@dataclass(slots=True)
class Microbatch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any
    # Its share of the batch's loss.
    share: float = 1.0


class Batch:
    """The model's arguments and the loss's target, on the stage's device."""

    def __init__(
        self, input: Any, target: Any, kwargs: dict[str, Any], device: torch.device
    ) -> None:
        args = input if type(input) is tuple else (input,)
        if isinstance(input, Mapping):
            args, kwargs = (), {**input, **kwargs}
        self._device = device
        self._digest = 0
        self.whole = Microbatch(*_map(self._take, (args, kwargs, target)))
        # What the modules may behave differently for.
        self.way = tuple((key, _kind(value)) for key, value in kwargs.items())

    @property
    def digest(self) -> int:
        """Most likely different for ranks that were given different batches."""
        return self._digest

    def cut(
        self, parts: int, whole: Collection[str], count: Callable[[Any], Any] | None
    ) -> list[Microbatch | None]:
        """The microbatches, with `None` for those that have no rows or count for nothing."""
        rows = self._count_rows(whole)
        sizes = [rows // parts + (part < rows % parts) for part in range(parts)]

        def pieces(value: Any) -> list[Any]:
            if isinstance(value, torch.Tensor) and value.dim() and value.shape[0] == rows:
                # With `data`, a change in place to one piece does not count against the others.
                return [piece.data for piece in value.split_with_sizes(sizes)]
            if isinstance(value, Mapping) and value:
                return [dict(zip(value, row, strict=True)) for row in columns(value.values())]
            if isinstance(value, tuple | list) and value:
                return [_like(value, row) for row in columns(value)]
            return [value] * parts

        def columns(values: Any) -> Any:
            return zip(*map(pieces, values), strict=True)

        kept = {key: value for key, value in self.whole.kwargs.items() if key in whole}
        cut = {key: value for key, value in self.whole.kwargs.items() if key not in whole}
        every = columns((self.whole.args, cut, self.whole.target))
        batches = [Microbatch(args, kwargs | kept, target) for args, kwargs, target in every]
        counts = [
            float(count(batch.target)) if count and size else size
            for batch, size in zip(batches, sizes, strict=True)
        ]
        if not all(0 <= one < float("inf") for one in counts):
            raise UsageError(f"`count` must give numbers from 0 up, but gave {counts}")
        total = sum(counts)
        for batch, one in zip(batches, counts, strict=True):
            batch.share = one / total if one else 0.0
        return [batch if batch.share else None for batch in batches]

    def _count_rows(self, whole: Collection[str]) -> int:
        cut = [value for key, value in self.whole.kwargs.items() if key not in whole]
        lengths: list[int] = []
        _map(lambda tensor: lengths.extend(tensor.shape[:1]), (self.whole.args, cut))
        if not lengths or not lengths[0]:
            raise UsageError("the batch has no rows: its first tensor is empty, or it has none")
        return lengths[0]

    def _take(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad:
            raise UsageError(
                "a tensor of the batch requires a gradient, which the pipeline would not give it\n"
                "hint: detach it, or move what computes it into the model"
            )
        sample = []
        if tensor.layout == torch.strided:
            # An odd stride does not keep landing in the same column.
            sample = tensor.reshape(-1)[:: tensor.numel() // _SAMPLED | 1].tolist()
        # Quicker than `repr` for floats. Version 2 writes equal values as equal bytes.
        self._digest = zlib.crc32(marshal.dumps((*tensor.shape, sample), 2), self._digest)
        return tensor.to(self._device)


def _map(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, tuple | list):
        return _like(value, [_map(function, item) for item in value])
    if isinstance(value, Mapping):
        return {key: _map(function, item) for key, item in value.items()}
    return value


def _like(sequence: Any, items: Any) -> Any:
    return getattr(sequence, "_make", type(sequence))(items)


def _kind(value: Any) -> Any:
    return value if value is None or isinstance(value, bool | str) else type(value)
