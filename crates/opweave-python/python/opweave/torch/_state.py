"""The whole model's state dict, to and from the ranks that hold its parts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from opweave._errors import UsageError
from opweave.torch import _ties, _transformers
from opweave.torch._weights import Weight, Weights

# How many names an error lists.
_SHOWN = 5


def gather(weights: Weights) -> dict[str, Any]:
    """On rank 0, the state dict on the CPU. Tied weights are one tensor under each name."""
    group = weights.group
    _ties.reconcile(weights, group.gather(_ties.checksums(weights)))
    state, by_key = weights.in_state_dict()
    copies = fetch_all(weights, by_key.values())
    state.update((key, copies[weight]) for key, weight in by_key.items())
    # What modules save through `get_extra_state`, or through hooks.
    for key in group.share([key for key in state if key not in by_key]):
        if (owner := _owner_of_extra(weights, key)) != 0:
            state[key] = group.send(state.get(key), (owner, 0))
    return state if group.rank == 0 else {}


def own_part(weights: Weights) -> dict[str, Any]:
    """This rank's share of the state dict, for it to write. The copies take turns."""
    group = weights.group
    _ties.reconcile(weights, group.gather(_ties.checksums(weights)))
    (state, by_key), replaced = weights.in_state_dict(), _replaced(weights)

    def writer(key: str) -> int:
        if (weight := by_key.get(key)) is None:
            return _owner_of_extra(weights, key)
        turn = weights.numbers[id(weight.tensor)] % group.copies if weight.is_parameter else 0
        return replaced.get(weight, weight.owner + turn)

    return {key: value for key, value in state.items() if writer(key) == group.rank}


def fetch_all(weights: Weights, wanted: Iterable[Weight]) -> dict[Weight, torch.Tensor | None]:
    """On rank 0, copies on the CPU."""
    group, copies, replaced = weights.group, {}, _replaced(weights)
    for weight in dict.fromkeys(wanted):
        tensor = weights.current(weight)
        if weight in replaced:
            copy = None if tensor is None else tensor.detach().to("cpu", copy=True)
            copies[weight] = group.send(copy, list(dict.fromkeys((replaced[weight], 0))))
        else:
            copies[weight] = weights.fetch(weight, tensor)
    return copies


def scatter(weights: Weights, state: Mapping[str, Any] | None, strict: bool) -> None:
    """Loads each rank's part from its own `state`, or from rank 0's if any rank has none."""
    group, state = weights.group, state or {}
    expected, by_key = weights.in_state_dict()
    if state and not state.keys() <= expected.keys():
        state = _transformers.renamed(weights.model, state)
    problems = misfits(by_key, state, expected, strict) if state or group.rank == 0 else ""
    reports = group.gather((bool(state), problems))
    for rank, (_, problems) in enumerate(reports):
        if problems:
            raise UsageError(f"the state dict of rank {rank} does not fit the model: {problems}")

    _transformers.make_buffers(weights, weights.unloaded.difference(by_key.values()))
    from_rank_0 = not all(has_state for has_state, _ in reports)
    given = [name for name in state if name in expected]
    if from_rank_0:
        given = group.share(given)
    names = {by_key[name]: name for name in given if name in by_key}
    with torch.no_grad():
        for weight, name in names.items():
            if weights.current(weight) is not weight.tensor:
                setattr(*weights.module_of(weight.names[0]), weight.tensor)
            own = weight.tensor if weights.holds(weight) else None
            if own is not None and (group.rank == 0 or not from_rank_0):
                own.copy_(state[name])
            if from_rank_0:
                if own is None and group.rank == 0:
                    own = state[name].to(weight.tensor.dtype)
                ranks = dict.fromkeys((0, *group.everywhere(weight.ranks)))
                group.broadcast(own, weight.size, list(ranks))
            weights.unloaded.discard(weight)

    # What modules save through `get_extra_state`.
    extra = {name: state.get(name) for name in given if name not in by_key}
    if extra:
        extra = group.send(extra, group.ranks) if from_rank_0 else extra
        weights.model.load_state_dict(extra, strict=False)


def _replaced(weights: Weights) -> dict[Weight, int]:
    """A buffer that the forward pass replaces is up to date in the last stage that has done so."""
    own = [at for at, one in enumerate(weights.all) if weights.current(one) is not one.tensor]
    everyones = weights.group.gather(own)
    return {weights.all[at]: rank for rank in weights.rank_of for at in everyones[rank]}


def _owner_of_extra(weights: Weights, key: str) -> int:
    """The rank that runs the module. The last stage replays one that may run anywhere."""
    prefix = key[: key.rfind(".") + 1]
    owners = {one.owner for one in weights.all if any(n.startswith(prefix) for n in one.names)}
    return owners.pop() if len(owners) == 1 else weights.rank_of[weights.stages_of(key)[-1]]


def misfits(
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
