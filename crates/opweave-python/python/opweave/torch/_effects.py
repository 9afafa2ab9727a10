"""What a check's attempts show about the state that a forward pass changes."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from opweave.torch._errors import CutError
from opweave.torch._journal import accumulating, alike, root_of, shown
from opweave.torch._places import Generator
from opweave.torch._private import WEIGHTS
from opweave.torch._trials import Outcome, Trials

# Batch normalization is meant to see one microbatch, and to count each.
_BATCHES = ".num_batches_tracked"


def classify(trials: Trials, copy: int, whole: Outcome, parts: list[Outcome]) -> bool:
    """What each part changes just as the whole does, must change once in a step.

    `copy` has made the attempts. Says whether the model draws for each row from Python or NumPy.
    """
    together = {change.name: change for change in whole.changes}
    topics = set().union(*(accumulating(together, part.changes) for part in parts))
    noisy = any(
        change.topic in topics and not isinstance(change.place.holder, torch.Generator)
        for change in whole.changes
        if isinstance(change.place, Generator)
    )
    everyones = trials.group.gather((sorted(topics), noisy))
    # Only the last stage sees a replayed call to its end.
    told = [everyones[trials.last_rank + copy]] if trials.splitter.replays else everyones
    trials.journal.accumulating.update(topic for topics, _ in told for topic in topics)
    for path, tensor in whole.changed.items():
        is_once = all(alike(part.changed.get(path), tensor) for part in parts)
        if is_once and path.startswith("model") and not path.endswith(_BATCHES):
            trials.backups.once.add(path)
    if trials.group.copies > 1:
        _classify_for_copies(trials, copy, whole, parts)
    return any(noisy for _, noisy in told)


def _classify_for_copies(trials: Trials, copy: int, whole: Outcome, parts: list[Outcome]) -> None:
    """What goes on from microbatch to microbatch does not go from copy to copy by itself."""
    backups, refused = trials.backups, []
    tensors = trials.journal.reach.look().tensors
    for path, tensor in whole.changed.items():
        if path.startswith("model") and not path.endswith(_BATCHES) and path not in backups.once:
            before, each = tensors.get(path), [part.changed.get(path) for part in parts]
            if not isinstance(before, nn.Parameter) and _is_sum(before, tensor, each):
                backups.sums.add(path)
            else:
                refused.append(path)
    for change in whole.changes:
        if root_of(change) == "model" and change.topic in trials.journal.accumulating:
            each = [one.new for part in parts for one in part.changes if one.name == change.name]
            is_read = not trials.journal.reach.is_tally(change)
            if is_weight(change.name) or (is_read and _is_sum(change.old, change.new, each)):
                refused.append(change.name)
    everyones = trials.group.gather((sorted(backups.once), sorted(backups.sums), refused))
    once, sums, _ = everyones[trials.group.first + copy]
    backups.once.update(once)
    backups.sums.update(sums)
    for path in (path for *_, paths in everyones for path in paths):
        raise CutError(
            f"the batch cannot be shared: each copy would change `{shown(path)}` otherwise",
            hint="add to a buffer in place, which the copies add up, or change it in the "
            "training loop. Or else pass `per_microbatch=True` or `data_parallel=1`",
        )


def is_weight(path: str) -> bool:
    is_models = path.startswith("model") and not path.endswith(_BATCHES)
    return is_models and path.rpartition(".")[0].endswith(WEIGHTS)


def _is_sum(before: Any, together: Any, each: list[Any]) -> bool:
    """Whether the parts have each added something, and as much in all as they do together."""
    values = (before, together, *each)
    if len(each) < 2 or not all(
        type(one) in (int, float) or torch.is_tensor(one) for one in values
    ):
        return False
    before, together, *each = (torch.as_tensor(one).detach().double() for one in values)
    if len({one.shape for one in (before, together, *each)}) > 1:
        return False
    return alike((together - before).float(), torch.stack(each).sub(before).sum(0).float())


def other_buffers(whole: Outcome, apart: Outcome) -> str | None:
    def buffers(outcome: Outcome) -> dict[str, Any]:
        replaced = {one.name: one.new for one in outcome.changes if root_of(one) == "model"}
        return {path: one for path, one in (replaced | outcome.changed).items() if is_weight(path)}

    together, separate = buffers(whole), buffers(apart)
    for path in together | separate:
        if not alike(together.get(path), separate.get(path)):
            return f"leave `{shown(path)}` otherwise together than apart"
    return None
