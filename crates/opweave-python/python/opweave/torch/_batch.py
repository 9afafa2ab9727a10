"""A batch, and the microbatches that it is cut into."""

from __future__ import annotations

import dataclasses
import enum
import marshal
import operator
import zlib
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch

from opweave._errors import UsageError
from opweave.torch._places import PLAIN

# How many elements of a tensor go into its digest.
_SAMPLED, _WHOLE = 31, 4096


@dataclass(frozen=True, slots=True)
class Batch:
    """What the model is called with, and the loss's target."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any = None

    def map(self, function: Callable[[torch.Tensor], Any]) -> Batch:
        """The same batch with `function(tensor)` in place of each tensor."""
        done: dict[int, Any] = {}

        def once(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return _rebuilt(value, once)
            if id(value) not in done:
                done[id(value)] = function(value)
            return done[id(value)]

        return Batch(tuple(map(once, self.args)), _rebuilt(self.kwargs, once), once(self.target))


Cut = int | Callable[[Batch, int], Sequence[Batch]]


@dataclass(slots=True)
class Part:
    """A microbatch."""

    batch: Batch
    rows: int
    # The tensors among its arguments that are the same on all ranks.
    inputs: list[torch.Tensor]


class _Box:
    """Hides an argument that each rank has filled in its own way, such as a dict as a cache."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Cutter:
    """One batch, on the stage's device, and how it is cut."""

    def __init__(
        self,
        batch: Batch,
        parts: int,
        cut: Cut,
        whole: Collection[str],
        device: torch.device,
        filled: Collection[Any],
    ) -> None:
        self.parts, self._cut, self._whole = parts, cut, whole
        self._dim = cut if isinstance(cut, int) else 0
        # Most likely different for ranks that were given different batches.
        self.digest = 0
        self.tensors: list[torch.Tensor] = []
        # The `id`s of those that are not to be cut.
        self.uncut: set[int] = set()
        if filled:
            batch = _each(batch, lambda one: _Box(one) if id(one) in map(id, filled) else one)
        self._batch = batch = batch.map(lambda tensor: self._take(tensor, device))
        self.rows = self._rows_of(batch)
        # Whether lists and arrays with an item for each row are cut too.
        self.cuts_lists = True
        self.has_lists = False
        self.is_whole = parts == 1
        # Whether other copies have batches of their own, whether this one's is left out then, and
        # how many rows all have together.
        self.is_own = self.is_idle = False
        self.all_rows = self.rows
        # The arguments, or parts of them, that the forward pass could change.
        self.objects = mutable_in(self.as_one().batch)
        # What the model may behave differently for. A keyword's string may name a mode.
        keywords = batch.kwargs.items()
        self.kind: Hashable = (
            tuple(map(self._kind, batch.args)),
            tuple(
                (key, type(one) is str and one.replace("_", "").isalpha() and one, self._kind(one))
                for key, one in keywords
            ),
            self._kind(batch.target),
        )

    @property
    def outline(self) -> Any:
        """The same for batches that differ only in their tensors' lengths."""
        return *self._batch.kwargs, *((tensor.dtype, tensor.dim()) for tensor in self.tensors)

    def whole_tensors(self) -> set[int]:
        return {place for place, one in enumerate(self.tensors) if self._dim_of(one) is None}

    def as_one(self) -> Part:
        return _part(self._batch, self.rows)

    def cut(self) -> list[Part | None]:
        """The microbatches, with `None` for those that have no rows."""
        if self.is_whole:
            parts = [self.as_one()]
        elif callable(self._cut):
            parts = [_part(*one) for one in self._by_function(self._batch, self.parts)]
        else:
            parts = self._by_rows(self._spans())
        return [*parts, *[None] * (self.parts - len(parts))]

    def joined(self, numbers: Sequence[int]) -> list[Part]:
        """Some microbatches as one, and then each by itself. A single one is taken in halves."""
        if callable(self._cut):
            larger = self._by_function(self._batch, -(-self.parts // len(numbers)))
            joined = larger[min(numbers[0] // len(numbers), len(larger) - 1)]
            apart = self._by_function(joined[0], max(len(numbers), 2))
            return [_part(*one) for one in (joined, *apart)]
        spans = [span for number, span in enumerate(self._spans()) if number in numbers]
        if len(spans) == 1:
            rows, half = spans[0], len(spans[0]) // 2
            spans = [rows[:half], rows[half:]] if half else [rows, rows]
        return self._by_rows([[row for span in spans for row in span], *spans])

    def count(self, mask: torch.Tensor) -> list[int]:
        """How many elements of a mask over one of the batch's tensors each microbatch has."""
        if callable(self._cut) or (dim := self._dim_of(mask)) is None:
            return [0] * self.parts
        return [int(_take_rows(mask, dim, span).sum()) for span in self._spans()]

    def _spans(self) -> list[range]:
        size, more = divmod(self.rows, self.parts)
        ends = accumulate((size + (part < more) for part in range(self.parts)), initial=0)
        return [range(start, end) for start, end in pairwise(ends) if start < end]

    def _by_function(self, batch: Batch, count: int) -> list[tuple[Batch, int]]:
        assert callable(self._cut)
        parts = list(self._cut(batch, count)) if count > 1 else [batch]
        if not 0 < len(parts) <= count or not all(isinstance(one, Batch) for one in parts):
            raise UsageError(f"`cut` must return a list of 1 to {count} `Batch` objects")
        return [(part.map(lambda one: one.data), self._rows_of(part)) for part in parts]

    def _by_rows(self, groups: Iterable[Sequence[int]]) -> list[Part]:
        batch, whole = self._batch, self._whole

        def part(rows: Sequence[int]) -> Part:
            done: dict[int, torch.Tensor] = {}

            def take(value: Any) -> Any:
                if isinstance(value, torch.Tensor):
                    if (dim := self._dim_of(value)) is None:
                        return value
                    if id(value) not in done:
                        done[id(value)] = _take_rows(value, dim, rows)
                    return done[id(value)]
                if self.cuts_lists and self._is_per_row(value):
                    if not isinstance(value, tuple | list):
                        return value[list(rows)]
                    return type(value)(value[row] for row in rows)
                return _rebuilt(value, take)

            kwargs = {key: one if key in whole else take(one) for key, one in batch.kwargs.items()}
            return _part(Batch(tuple(map(take, batch.args)), kwargs, take(batch.target)), len(rows))

        return [part(rows) for rows in groups]

    def _dim_of(self, tensor: torch.Tensor) -> int | None:
        """Beside a sequence-first input, masks and labels often have their rows first."""
        shape = () if id(tensor) in self.uncut else tensor.shape
        if self._dim < len(shape) and shape[self._dim] == self.rows:
            return self._dim
        return 0 if shape and shape[0] == self.rows else None

    def _is_per_row(self, value: Any) -> bool:
        if type(value) in (list, tuple):
            if len(value) != self.rows:
                return False
            # As many tensors as there are rows may each have all the rows.
            tensors = tensors_in(value)
            return not tensors or any(self._dim_of(tensor) is None for tensor in tensors)
        return type(value).__name__ == "ndarray" and value.shape[:1] == (self.rows,)

    def _rows_of(self, batch: Batch) -> int:
        cut = [value for key, value in batch.kwargs.items() if key not in self._whole]
        shapes = (tensor.shape for tensor in tensors_in((batch.args, cut)))
        rows = next((shape[self._dim] for shape in shapes if len(shape) > self._dim), 0)
        if not rows and not callable(self._cut):
            raise UsageError("the batch has no rows: its first tensor is empty, or it has none")
        return rows or 1

    def _kind(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.dtype, value.dim(), self._dim_of(value)
        if isinstance(value, bool | enum.Enum):
            return value
        if isinstance(value, PLAIN):
            return type(value), not value
        if self._is_per_row(value):
            self.has_lists = True
            return "rows"
        if not _items(value) and not isinstance(value, _Box):
            # An object is not cut, which goes unnoticed for as long as its rows are all alike.
            return type(value), any(map(self._has_rows, getattr(value, "__dict__", {}).values()))
        kinds = map(self._kind, _items(value))
        if isinstance(value, Mapping):
            return tuple(zip(value, kinds, strict=True))
        return type(value), *(dict.fromkeys(kinds) if isinstance(value, list) else kinds)

    def _has_rows(self, value: Any) -> bool:
        """Whether `value` has something for each row, and not the same for all."""
        if isinstance(value, torch.Tensor):
            return value.shape[:1] == (self.rows,) and bool((value != value[0]).any())
        return self._is_per_row(value) and len(set(map(repr, value))) > 1

    def _take(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        if tensor.requires_grad:
            raise UsageError(
                "a tensor of the batch requires a gradient, which the pipeline would not give it",
                hint="detach it, or move what computes it into the model",
            )
        self.digest = digest(tensor, self.digest)
        self.tensors.append(tensor.to(device))
        return self.tensors[-1]


def check_cut(cut: Cut) -> None:
    if not callable(cut) and not (type(cut) is int and cut >= 0):
        raise UsageError(f"`cut` must be a dimension from 0 up or a function, not {cut!r}")


def batch_of(input: Any, target: Any, kwargs: dict[str, Any]) -> Batch:
    if isinstance(input, Mapping):
        return Batch((), {**input, **kwargs}, target)
    return Batch(input if type(input) is tuple else (input,), kwargs, target)


def digest(tensor: torch.Tensor, start: int = 0, whole: bool = False) -> int:
    """Of the shape and a sample of the values. With `whole`, of all of a small tensor's."""
    sample = []
    if tensor.layout == torch.strided and not tensor.is_meta:
        # An odd stride does not keep landing in the same column.
        stride = tensor.numel() // (_WHOLE if whole else _SAMPLED) | 1
        sample = tensor.detach().reshape(-1)[::stride].tolist()
    # Quicker than `repr` for floats. Version 2 writes equal values as equal bytes.
    return zlib.crc32(marshal.dumps((*tensor.shape, sample), 2), start)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for item in _items(value) for tensor in tensors_in(item)]


def mutable_in(batch: Batch) -> list[Any]:
    def within(values: Iterable[Any]) -> Iterable[Any]:
        for value in values:
            if isinstance(value, tuple):
                yield from within(value)
            elif not isinstance(value, (torch.Tensor, *PLAIN, enum.Enum, torch.dtype)):
                yield value

    return list(within((*batch.args, *batch.kwargs.values())))


def _part(batch: Batch, rows: int) -> Part:
    unboxed = _each(batch, lambda one: one.value if type(one) is _Box else one)
    return Part(unboxed, rows, tensors_in((batch.args, batch.kwargs)))


def _each(batch: Batch, function: Callable[[Any], Any]) -> Batch:
    kwargs = {key: function(value) for key, value in batch.kwargs.items()}
    return Batch(tuple(map(function, batch.args)), kwargs, batch.target)


def _take_rows(tensor: torch.Tensor, dim: int, rows: Sequence[int]) -> torch.Tensor:
    if isinstance(rows, range) and tensor.layout == torch.strided:
        # With `data`, a change in place to one piece does not count against the others.
        return tensor.narrow(dim, rows.start, len(rows)).data
    return tensor.index_select(dim, torch.tensor(rows, device=tensor.device))


def _items(value: Any) -> Collection[Any]:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return ()


def _rebuilt(value: Any, function: Callable[[Any], Any]) -> Any:
    """A container with `function` of each item, or `value` itself if that changes nothing."""
    items = _items(value)
    mapped = [function(item) for item in items]
    if all(map(operator.is_, mapped, items)):
        return value
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(mapped)
    if isinstance(value, Mapping):
        return dict(zip(value, mapped, strict=True))
    rebuilt = object.__new__(type(value))
    for field, item in zip(dataclasses.fields(value), mapped, strict=True):
        object.__setattr__(rebuilt, field.name, item)
    return rebuilt
