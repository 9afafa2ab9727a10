"""Writes a folder that Transformers loads, each rank its own weights."""

from __future__ import annotations

import json
import re
from pathlib import Path

from opweave._errors import UsageError
from opweave.torch import _private, _released, _state
from opweave.torch._checkpoint import folder
from opweave.torch._checkpoint.saving import staging
from opweave.torch._errors import CheckpointError
from opweave.torch._pretrained import adapter_weights, no_progress_bars
from opweave.torch._random import TURN
from opweave.torch._transformers import is_pretrained
from opweave.torch._weights import Weights

_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


def save(weights: Weights, place: Path) -> None:
    model = _private.uncompiled(weights.model)
    has_adapter = hasattr(model, "peft_config")
    if not (is_pretrained(model) or has_adapter):
        raise UsageError(
            "`save_pretrained` needs a model of Transformers' or PEFT's", hint="use `save`"
        )
    group, doing = weights.group, f"cannot save to {place}"
    if has_adapter:
        # An adapter is small, and has one file.
        copies = _state.fetch_all(weights, adapter_weights(weights).values())
        state = {name: one for weight, one in copies.items() for name in weight.names}
    else:
        state = _state.own_part(weights)
    state = _private.by_own_names(state)
    with staging(group, place) as partial:
        with (
            group.together(CheckpointError, doing),
            _released.unguarded(),
            TURN,
            no_progress_bars(),
        ):
            if group.rank == 0 or (state and not has_adapter):
                model.save_pretrained(
                    partial / str(group.rank), state_dict=state, max_shard_size="2GB"
                )
                for path in (partial / str(group.rank)).rglob("*"):
                    folder.sync(path)
        with group.together(CheckpointError, doing):
            if group.rank == 0:
                _publish(partial, place, has_adapter)


def _publish(partial: Path, place: Path, has_adapter: bool) -> None:
    """The index is replaced last, and names new files. So the folder never mixes two models."""
    from safetensors import safe_open

    shards = sorted(path for path in partial.glob("*/*") if _SHARD.fullmatch(path.name))
    old = [path for path in place.iterdir() if _SHARD.fullmatch(path.name) and not has_adapter]
    first = 1
    while any(place / _shard_name(first + at, len(shards)) in old for at in range(len(shards))):
        first += len(shards)
    weight_map: dict[str, str] = {}
    size = 0
    for number, path in enumerate(shards, start=first):
        with safe_open(path, "pt") as file:
            weight_map |= dict.fromkeys(file.keys(), name := _shard_name(number, len(shards)))
        size += path.stat().st_size
        path.rename(place / name)
    for path in (partial / "0").rglob("*"):
        if path.is_file() and path.name != _INDEX:
            (target := place / path.relative_to(partial / "0")).parent.mkdir(exist_ok=True)
            path.replace(target)
    if not has_adapter:
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (partial / _INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")
        folder.sync(partial / _INDEX)
        (partial / _INDEX).replace(place / _INDEX)
    folder.sync(place)
    for path in old:
        path.unlink()


def _shard_name(number: int, count: int) -> str:
    return f"model-{number:05}-of-{count:05}.safetensors"
