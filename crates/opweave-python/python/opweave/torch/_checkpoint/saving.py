"""Writing a checkpoint: every rank its own files, and then rank 0 the list of them."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from opweave._errors import UsageError
from opweave.torch import _private, _state
from opweave.torch._checkpoint import folder, optimizers, values
from opweave.torch._errors import CheckpointError
from opweave.torch._group import Group
from opweave.torch._plain import filled
from opweave.torch._weights import Weights

# So much is copied from a GPU at once.
_FILE_BYTES = 1 << 30


def save(
    weights: Weights,
    place: Path,
    stateful: Sequence[Any],
    extra: dict[str, Any],
    keep: int,
    arrangement: Any,
) -> Path:
    group, state = weights.group, _state.own_part(weights)
    tensors: dict[str, dict[str, torch.Tensor]] = {"model": {}, "state": {}}
    common: dict[str, torch.Tensor] = {}

    def put(tensor: torch.Tensor, path: str) -> str:
        tensors["state"][path] = tensor
        return path

    def shared(tensor: torch.Tensor, _: str) -> str:
        common[key := values.by_content(tensor)] = tensor
        return key

    with group.together(UsageError, "cannot save"):
        keys: dict[int, str] = {}
        own: dict[str, Any] = {"weights": {}, "others": {}, "objects": []}
        for key, value in _private.by_own_names(state).items():
            if isinstance(value, torch.Tensor):
                # A tied weight is stored under its first name.
                own["weights"][key] = [keys.setdefault(id(value), key), list(value.shape)]
                tensors["model"][keys[id(value)]] = value.detach()
            else:
                own["others"][key] = values.write(value, put, key)
        for number, one in enumerate(stateful):
            label = f"{type(one).__name__}{number}"
            own["objects"].append(
                optimizers.write(weights, one, label, put, shared)
                if isinstance(one, Optimizer)
                else values.write(values.state_of(one), shared, label)
            )
        own["extra"] = values.write(extra, shared, "extra")
        own["random"] = values.write(values.random_state(weights.device), shared, "random")

    kinds = [type(one).__name__ for one in stateful]
    everyones = group.gather((kinds, list(common)))
    if any(theirs != kinds for theirs, _ in everyones):
        raise UsageError("the ranks were given different objects to save")
    earlier = {key for _, keys in everyones[: group.rank] for key in keys}
    tensors["state"] |= {key: one for key, one in common.items() if key not in earlier}

    with staging(group, place) as partial:
        with group.together(CheckpointError, f"cannot save to {place}"):
            own["files"], own["weight_map"] = _write(partial, tensors, group.rank)
        parts = group.gather(json.dumps(own))
        with group.together(CheckpointError, f"cannot save to {place}"):
            if group.rank == 0:
                contents = _merged(list(map(json.loads, parts)), kinds, group.copies)
                contents |= {"arrangement": arrangement} if arrangement else {}
                partial = folder.commit(partial, contents, keep)
    return place / group.share(partial.name)


@contextmanager
def staging(group: Group, place: Path) -> Iterator[Path]:
    """A new hidden folder within `place`, which all ranks see. Whatever is left of it goes."""
    with group.together(CheckpointError, f"cannot save to {place}"):
        name = folder.begin(place).name if group.rank == 0 else ""
    partial = place / group.share(name)
    try:
        with group.together(CheckpointError, f"cannot save to {place}"):
            if not partial.is_dir():
                raise CheckpointError(
                    f"rank {group.rank} has another {place} than rank 0",
                    hint="save to a disk that all ranks share",
                )
        yield partial
    finally:
        if group.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)


def _write(
    partial: Path, tensors: Mapping[str, Mapping[str, torch.Tensor]], rank: int
) -> tuple[dict[str, list[int]], dict[str, str]]:
    """Returns each file's fingerprint, and each tensor's file."""
    from safetensors.torch import save_file

    files: dict[str, list[int]] = {}
    places: dict[str, str] = {}
    for kind, some in tensors.items():
        for number, own in enumerate(map(dict, filled(some.items(), _size, _FILE_BYTES))):
            path = partial / f"{kind}-{rank:05}-{number:03}.safetensors"
            save_file(_apart(own), path, {"format": "pt"})
            # safetensors ignores the umask, which would keep a team's files from the team.
            path.chmod(partial.stat().st_mode & 0o666)
            folder.sync(path)
            files[path.name] = folder.fingerprint(path)
            places |= dict.fromkeys(own, path.name)
    return files, places


def _size(named: tuple[str, torch.Tensor]) -> int:
    return named[1].numel() * named[1].element_size()


def _apart(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors takes only dense tensors that share no memory."""
    seen, apart = set(), {}
    for key, tensor in tensors.items():
        tensor = tensor.cpu().to_dense().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        apart[key] = tensor.clone() if memory in seen else tensor
        seen.add(memory)
    return apart


def _merged(parts: list[dict[str, Any]], kinds: list[str], copies: int) -> dict[str, Any]:
    def by_rank(each: list[Any]) -> dict[str, Any]:
        """Most are the same on all ranks."""
        texts = list(map(json.dumps, each))
        places = {text: at for at, text in enumerate(dict.fromkeys(texts))}
        return {"values": list(map(json.loads, places)), "of_rank": [places[one] for one in texts]}

    contents: dict[str, Any] = {"ranks": len(parts), "copies": copies}
    for key in ("files", "weight_map", "weights", "others"):
        contents[key] = {name: value for part in parts for name, value in part[key].items()}
    for key in ("extra", "random"):
        contents[key] = by_rank([part[key] for part in parts])
    contents["objects"] = [
        {"type": kind, **by_rank([part["objects"][at] for part in parts])}
        for at, kind in enumerate(kinds)
    ]
    return contents
