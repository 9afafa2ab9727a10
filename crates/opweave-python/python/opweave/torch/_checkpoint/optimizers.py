"""An optimizer's state by the names of its weights, in pieces that can be put together anew."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from opweave.torch import _private
from opweave.torch._checkpoint import values
from opweave.torch._errors import CheckpointError
from opweave.torch._sharding import is_like, narrowed, shards_of
from opweave.torch._weights import Weights

Put = Callable[[torch.Tensor, str], str]
Get = Callable[[str], torch.Tensor]
# Some rows of a weight or all, and their state.
Piece = tuple[range | None, dict[str, Any]]


def write(weights: Weights, optimizer: Optimizer, label: str, put: Put, shared: Put) -> Any:
    """This rank's part. `shared` is for the tensors that other ranks may have too."""
    group, shards, groups, pieces = weights.group, shards_of(optimizer), [], []
    names = _names(weights, optimizer)
    for number, one in enumerate(optimizer.param_groups):
        settings = {key: value for key, value in one.items() if _is_setting(key)}
        held = [names[tensor] for tensor in one["params"] if tensor in names]
        groups.append([number, held, values.write(settings, shared, f"{label}/{number}")])
    guests: dict[str, str] = {}
    for tensor, name in names.items():
        weight, rows = weights.of(tensor), None
        if weight is None:
            is_writer = group.rank == weights.rank_of[-1]
            guests |= {name: put(tensor.detach(), f"{label}/{name}")} if is_writer else {}
        elif shards is None:
            is_writer = group.rank == weight.owner
        else:
            rows = shards.rows(weight, group.copy)
            is_writer = group.first == weight.owner and rows != range(0)
        if is_writer and (state := optimizer.state.get(tensor)):
            span = rows and [rows.start, rows.stop]
            path = f"{label}/{name}" + (f"[{span[0]}:{span[1]}]" if span else "")
            pieces.append([name, span, values.write(dict(state), put, path)])
    return {"groups": groups, "pieces": pieces, "guests": guests}


def read(
    weights: Weights, optimizer: Optimizer, parts: list[Any], get: Get
) -> Callable[[], Callable[[Optimizer], None]]:
    """Checks that the ranks' `parts` fit, and returns what loads them.

    That in turn returns what loads the rest, once it is known which ranks need which weights.
    """
    names = _names(weights, optimizer)
    settings = [_settings(one, at, names, parts) for at, one in enumerate(optimizer.param_groups)]
    pieces: dict[str, list[Any]] = {}
    for name, span, state in (piece for part in parts for piece in part["pieces"]):
        pieces.setdefault(name, []).append((span and range(*span), state))
    guests = {name: key for part in parts for name, key in part["guests"].items()}
    for tensor, name in names.items():
        if weights.of(tensor) is None and (
            name not in guests or get(guests[name]).shape != tensor.shape
        ):
            raise CheckpointError(
                "the optimizer has a tensor beside the model's that was not saved"
            )

    def mapped(name: str) -> list[Piece]:
        return [(rows, values.read(state, get)) for rows, state in pieces.get(name, ())]

    def load() -> Callable[[Optimizer], None]:
        optimizer.state.clear()
        for group, saved in zip(optimizer.param_groups, settings, strict=True):
            group.update(values.read(saved, lambda key: get(key).clone()) or {})
            group.pop("opweave", None)
        for tensor, name in names.items():
            if weights.of(tensor) is None:
                tensor.detach().copy_(get(guests[name]))
        later = {one for one in names if (w := weights.of(one)) and not weights.is_settled(w)}
        _fill(weights, ((one, mapped(names[one])) for one in names if one not in later), optimizer)
        # A file that is mapped takes no memory until it is read, and outlasts its removal.
        return partial(_fill, weights, [(one, mapped(names[one])) for one in later])

    return load


def _fill(weights: Weights, saved: Any, optimizer: Optimizer) -> None:
    shards = shards_of(optimizer)
    for tensor, pieces in saved:
        weight = weights.of(tensor)
        rows = shards.rows(weight, weights.group.copy) if shards and weight else None
        if pieces and rows != range(0) and (weight is None or weights.holds(weight)):
            optimizer.state[tensor] = dict(_joined(pieces, tensor.detach(), rows))
    # This moves each value to its weight's device, by the optimizer's own rules.
    optimizer.load_state_dict(optimizer.state_dict())


def _joined(
    pieces: list[Piece], weight: torch.Tensor, rows: range | None
) -> Iterator[tuple[str, Any]]:
    shape = weight.shape
    spans = [span or range(shape[0] if shape else 0) for span, _ in pieces]
    wanted = rows or range(shape[0] if shape else 0)
    for key, value in pieces[0][1].items():
        if shape and is_like(value, (len(spans[0]), *shape[1:])):
            cut = [
                state[key][max(wanted.start - span.start, 0) : max(wanted.stop - span.start, 0)]
                for span, (_, state) in zip(spans, pieces, strict=True)
            ]
            # A fused optimizer takes its state to be laid out as the weight is.
            like = torch.empty_like(narrowed(weight, rows), dtype=value.dtype)
            yield key, like.copy_(torch.cat(cut))
        else:
            yield key, value.clone() if torch.is_tensor(value) else copy.deepcopy(value)


def _settings(group: dict[str, Any], number: int, names: dict[Any, str], parts: list[Any]) -> Any:
    """Those of the group that its weights were in, since ranks need not have the same groups."""
    own = {names[tensor] for tensor in group["params"] if tensor in names}
    saved = [one for part in parts for one in part["groups"]]
    found = [settings for _, held, settings in saved if not own.isdisjoint(held)]
    if any(settings != found[0] for settings in found):
        raise CheckpointError(
            f"the weights in group {number} of the optimizer were saved with different settings",
            hint="make its groups as they were",
        )
    return next(iter(found or [settings for at, _, settings in saved if at == number]), None)


def _names(weights: Weights, optimizer: Optimizer) -> dict[torch.Tensor, str]:
    """Of the tensors that this rank may hold. Those that are not the model's go by their order."""
    names, guests = {}, 0
    for tensor in (tensor for group in optimizer.param_groups for tensor in group["params"]):
        if (weight := weights.of(tensor)) is None:
            names[tensor], guests = f"<tensor {guests}>", guests + 1
        elif weights.may_hold(weight):
            names[tensor] = _private.own_name(weight.names[0])
    return names


def _is_setting(key: str) -> bool:
    return key not in ("params", "param_names") and not key.startswith("opweave")
