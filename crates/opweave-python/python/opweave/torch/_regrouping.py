"""Gives optimizers the weights that their ranks hold after the split has changed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from opweave.torch._weights import Weights


def prepare(
    weights: Weights, optimizers: list[Optimizer], others_may_exist: bool
) -> Callable[[], None] | None:
    """On all ranks, before the weights move. Returns what to call afterwards.

    A weight goes to the group with the place that its own had. So it is `None` if the ranks' groups
    differ, or if a weight that learns may be in an optimizer which is not among these.
    """
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    settings = [
        repr([(key, value) for key, value in group.items() if key not in ("params", "param_names")])
        for group in groups
    ]
    members = [
        [weights.numbers[id(one)] for one in group["params"] if id(one) in weights.numbers]
        for group in groups
    ]
    known = {number for numbers in members for number in numbers}
    is_whole = not others_may_exist or all(
        number in known
        for number, weight in enumerate(weights.all)
        if weights.holds(weight) and weight.tensor.requires_grad
    )
    everyones = weights.group.gather((is_whole, settings, members))
    if not all(is_whole and theirs == settings for is_whole, theirs, _ in everyones):
        return None

    def regroup() -> None:
        for at, group in enumerate(groups):
            numbers = {number for _, _, theirs in everyones for number in theirs[at]}
            _add(group, weights, sorted(numbers.difference(members[at])))

    return regroup


def _add(group: dict[str, Any], weights: Weights, numbers: list[int]) -> None:
    """Those that have left stay in the group, empty."""
    for weight in filter(weights.may_hold, map(weights.all.__getitem__, numbers)):
        group["params"].append(weight.tensor)
        if "param_names" in group:
            group["param_names"].append(weight.names[0])
