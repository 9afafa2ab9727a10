"""The whole model's state dict, to and from the ranks that hold its parts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from opweave._errors import UsageError
from opweave.torch._weights import Weight, Weights

# How many names an error lists.
_SHOWN = 5


def gather(weights: Weights) -> dict[str, Any]:
    """On rank 0, the state dict on the CPU. Tied weights are one tensor under each name."""
    state, by_key = weights.in_state_dict()
    copies: dict[Weight, torch.Tensor | None] = {}
    for key, weight in by_key.items():
        if weight not in copies:
            copies[weight] = weights.fetch(weight, weights.current(weight))
        state[key] = copies[weight]
    return state if weights.group.rank == 0 else {}


def scatter(weights: Weights, state: Mapping[str, Any] | None, strict: bool) -> None:
    """Loads each rank's part from its own `state`, or from rank 0's if any rank has none."""
    group, state = weights.group, state or {}
    expected, by_key = weights.in_state_dict()
    problems = _problems(by_key, state, expected, strict) if state or group.rank == 0 else ""
    reports = group.gather((bool(state), problems))
    for rank, (_, problems) in enumerate(reports):
        if problems:
            raise UsageError(f"the state dict of rank {rank} does not fit the model: {problems}")

    from_rank_0 = not all(has_state for has_state, _ in reports)
    given = [name for name in state if name in expected]
    if from_rank_0:
        given = group.share(given)
    names = {by_key[name]: name for name in given if name in by_key}
    with torch.no_grad():
        for weight, name in names.items():
            own = weights.current(weight) if weights.holds(weight) else None
            if own is not None and (group.rank == 0 or not from_rank_0):
                own.copy_(state[name])
            if from_rank_0:
                if own is None and group.rank == 0:
                    own = state[name].to(weight.tensor.dtype)
                group.broadcast(own, weight.size, list(dict.fromkeys((0, *weight.ranks))))
            weights.unloaded.discard(weight)

    # What modules save through `get_extra_state`.
    extra = {name: state.get(name) for name in given if name not in by_key}
    if extra:
        weights.model.load_state_dict(group.share(extra) if from_rank_0 else extra, strict=False)


def _problems(
    by_key: Mapping[str, Weight],
    state: Mapping[str, Any],
    expected: Mapping[str, Any],
    strict: bool,
) -> str:
    problems = []
    for name, value in state.items():
        weight = by_key.get(name)
        if name not in expected:
            problems += [f"`{name}` is unknown"] if strict else []
        elif weight is not None and getattr(value, "shape", None) != weight.shape:
            shape = tuple(getattr(value, "shape", ()))
            problems.append(f"`{name}` has shape {shape}, not {tuple(weight.shape)}")
    # Files often hold a tied weight under only one of its names.
    given = {by_key[name] for name in state if name in by_key}
    for name in expected if strict else ():
        if name not in state and by_key.get(name) not in given:
            problems.append(f"`{name}` is missing")
    more = f", and {len(problems) - _SHOWN} more" if len(problems) > _SHOWN else ""
    return ", ".join(problems[:_SHOWN]) + more
