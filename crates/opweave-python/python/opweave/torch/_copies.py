"""How the copies of a pipeline share a batch, and stay alike.

The microbatches are numbered through all copies, which take turns: of three copies, the first has
microbatches 0, 3, 6 and so on. All copies make the same attempts at the same time.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection, Mapping, Sequence

import torch

from opweave.torch._attempt import Attempt
from opweave.torch._backups import Backups
from opweave.torch._batch import Cutter
from opweave.torch._group import Group


def agree(cutter: Cutter, group: Group) -> None:
    """For copies with batches of their own: whatever decides on an attempt must be alike."""
    own = (
        zlib.crc32(repr(cutter.kind).encode()),
        cutter.has_lists,
        cutter.rows * (not cutter.is_idle),
    )
    kinds, lists, rows = zip(*group.gather(own), strict=True)
    cutter.kind, cutter.has_lists = frozenset(kinds), any(lists)
    cutter.all_rows = sum(rows[: group.copies])


def deal(attempt: Attempt, cutter: Cutter, group: Group) -> None:
    """Leaves the attempt this copy's microbatches."""
    attempt.is_shared, attempt.is_own, attempt.is_idle = True, cutter.is_own, cutter.is_idle
    attempt.rows = cutter.all_rows
    if not cutter.is_own:
        attempt.rows = sum(part.rows for part in attempt.parts if part)
        own = attempt.parts[group.copy :: group.copies]
        attempt.parts, attempt.is_idle = own if own[0] else attempt.parts[:1], not own[0]


def holders(numbers: Sequence[int], cutter: Cutter, group: Group) -> dict[int, list[int]]:
    """The copies that can check these microbatches, each with its own numbers for them."""
    found: dict[int, list[int]] = {}
    for number in numbers:
        place, copy = divmod(number, group.copies) if cutter.is_own else (number, 0)
        found.setdefault(copy, []).append(place)
    return found


def align(
    group: Group,
    backups: Backups,
    tensors: Mapping[str, torch.Tensor],
    changed: Collection[str],
    is_idle: bool,
) -> None:
    """After a step that changed buffers. Sums are added up, and the rest is the first copy's."""
    own = [path for path in changed if path.startswith("model") and path not in backups.once]
    paths = sorted(
        {path for theirs in group.gather_copies(own) for path in theirs if path in tensors}
    )
    given = {path: tensors[path].detach().cpu() for path in paths if group.copy == 0}
    for path in backups.sums.intersection(paths, own) if group.copy and not is_idle else ():
        given[path] = tensors[path].detach().cpu() - backups.before(path).cpu()
    first, *others = group.gather_copies(given) if paths else [{}]
    for path, value in first.items():
        tensors[path].data.copy_(sum((one[path] for one in others if path in one), value))
