"""What the checks have seen, and so when another is due.

A check speaks only for the batch that it was made on. A first batch without padding says nothing
about one that has some. So each step is searched for traits that no check has covered yet.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch

from opweave.torch._batch import Cutter
from opweave.torch._weighing import Record, Weigher

# Two microbatches, or the only one.
Pair = tuple[int, ...]

# Larger tensors are taken to be data, and not masks, weights or labels.
_LARGEST_MASK = 1 << 22


class Coverage:
    """For one kind of batch."""

    def __init__(self, weigher: Weigher, copies: int) -> None:
        self._weigher, self._copies = weigher, copies
        self._seen: set[Hashable] = set()
        # The ways by values that have been checked.
        self.ways: set[str] = set()
        # Rows that belong together in groups of this many, or of a divisor, may have passed.
        self._group = 0

    def note(self, *happenings: Mapping[str, Hashable] | set[str]) -> bool:
        """Takes note of what has happened on this rank, and says whether any of it is new."""
        before = len(self._seen)
        for some in happenings:
            self._seen.update(some.items() if isinstance(some, Mapping) else some)
        return len(self._seen) > before

    def traits(self, records: Mapping[int, Record], cutter: Cutter) -> dict[Hashable, Pair]:
        """The microbatches' traits that are not covered, each with two that show it."""
        found = (trait for trait in self._traits(records, cutter) if trait[0] not in self._seen)
        return {name: _two(records, *numbers) for name, *numbers in found}

    def cover(self, traits: Iterable[Hashable], checked: Iterable[Record]) -> None:
        self._seen.update(traits)
        self._group = math.gcd(self._group, *(record.part.rows for record in checked))

    def _traits(self, records: Mapping[int, Record], cutter: Cutter) -> Iterator[tuple]:
        numbers = list(records)
        rows = [record.part.rows for record in records.values()]
        uneven = partial(self._uneven, records)
        yield from self._of_formulas(records, None)
        for metric in records[numbers[0]].metrics:
            own = {at: one.metrics[metric] for at, one in records.items() if metric in one.metrics}
            yield from self._of_formulas(own, metric)
        tallies = zip(*(record.tallies for record in records.values()), strict=False)
        for place, counts in enumerate(tallies):
            yield from uneven(("tally", place), list(counts))
        for name, padding in self._paddings(cutter):
            if cutter.is_own:
                # Only the first copy's is at hand.
                places = (divmod(at, self._copies) for at in numbers)
                yield from uneven(name, [0 if copy else padding[at] for at, copy in places])
            else:
                yield from uneven(name, [padding[at] for at in numbers])
        for *rival, gaps in self._weigher.rivals(list(records.values())):
            # In half precision, it may take a wider gap to tell two rules apart.
            ranked = [at for _, at in sorted(zip(gaps, numbers, strict=True))]
            yield (*rival, math.frexp(max(gaps))[1]), ranked[0], ranked[-1]
        if min(rows) < max(rows):
            yield "rows", numbers[rows.index(min(rows))], numbers[rows.index(max(rows))]
        for at, size in zip(numbers, rows, strict=True):
            if size == 1 or not self._group or size % self._group:
                yield ("size", size), at

    def _of_formulas(self, records: Mapping[int, Record], metric: str | None) -> Iterator[tuple]:
        numbers = list(records)
        shapes = {at: (metric, record.formula.shape) for at, record in records.items()}
        shape = shapes[numbers[0]]
        if odd := [at for at in numbers if shapes[at] != shape]:
            yield frozenset((shape, shapes[odd[0]])), numbers[0], odd[0]
            return
        columns = zip(*(record.formula.terms for record in records.values()), strict=False)
        for place, terms in enumerate(columns):
            if not terms[0].has_gradient or terms[0].kind == "mean":
                values = [one.count if one.kind == "mean" else one.value for one in terms]
                yield from self._uneven(records, (shape, place, "uneven"), values)
            if (shape, place) not in self._seen:
                # A term that is 0 or NaN fits any rule.
                telling = [at for at, one in zip(numbers, terms, strict=True) if abs(one.value) > 0]
                yield from [((shape, place), *telling[:2])] if telling else ()
        yield shape, numbers[0]

    def _uneven(
        self, records: Mapping[int, Record], name: Hashable, values: list[float]
    ) -> Iterator[tuple]:
        numbers = list(records)
        if 0 in values and any(values):
            yield (name, "none"), numbers[values.index(0)], numbers[values.index(max(values))]
        if len(set(values)) > 1 and name not in self._seen:
            pairs = zip(numbers, values, strict=True)
            per_row = {at: one / records[at].part.rows for at, one in pairs}
            if len(set(per_row.values())) > 1:
                ranked = sorted(per_row, key=per_row.__getitem__)
                yield name, ranked[0], ranked[-1]

    def _paddings(self, cutter: Cutter) -> Iterator[tuple[Hashable, Sequence[float]]]:
        """Padding shows as zeros in a mask, or as negative labels."""
        for place, tensor in enumerate(cutter.tensors):
            if tensor.numel() > _LARGEST_MASK or tensor.is_complex() or tensor.is_sparse:
                continue
            for compare in (torch.eq, torch.lt):
                name = place, compare.__name__
                if name not in self._seen and (found := compare(tensor, 0)).any():
                    yield name, cutter.count(found)


def _two(records: Mapping[int, Record], *numbers: int) -> Pair:
    """With a second microbatch if need be: the one with the most labels."""
    others = sorted(records, key=lambda at: -(records[at].labels or 0))
    return tuple(sorted(list(dict.fromkeys((*numbers, *others)))[:2]))
