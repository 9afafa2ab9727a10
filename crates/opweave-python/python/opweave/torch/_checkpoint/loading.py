"""Reading a checkpoint. Nothing changes until every rank has found it whole and fitting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim import Optimizer

from opweave.torch import _private, _state, _transformers
from opweave.torch._checkpoint import folder, optimizers, values
from opweave.torch._errors import CheckpointError
from opweave.torch._group import Group
from opweave.torch._optimizers import Optimizers
from opweave.torch._weights import Weights


def load(
    weights: Weights,
    known: Optimizers,
    place: Path,
    stateful: Sequence[Any],
    rearrange: Callable[[Any], None],
) -> dict[str, Any] | None:
    group, doing = weights.group, f"cannot load from {place}"
    for one in stateful:
        if not isinstance(one, Optimizer):
            values.state_of(one)
    with group.together(CheckpointError, doing):
        found = folder.newest(place)
    if len(set(group.gather(found and found.name))) > 1:
        raise CheckpointError(
            f"the ranks find different checkpoints in {place}",
            hint="load from a disk that all ranks share",
        )
    if found is None:
        return None

    with group.together(CheckpointError, doing):
        saved = _Saved(found, group)
        saved.verify()
    with group.together(CheckpointError, doing):
        load_weights = _of_weights(weights, saved)
        chance, differing = saved.own(saved.contents["random"])
        extra, unclear = saved.own(saved.contents["extra"])
    with group.together(CheckpointError, doing):
        rearrange(saved.contents.get("arrangement"))
    with group.together(CheckpointError, doing):
        loads = [_of_object(weights, known, saved, one) for one in stateful]
    with group.together(CheckpointError, doing):
        for step in (load_weights, *loads):
            step()
        values.set_random_state(chance, weights.device)
        if group.copy:
            # Copies that drew different batches must not go on to draw the same.
            values.set_apart(differing, group.copy)
    return _Partial(extra, unclear, saved) if unclear else extra


class _Partial(dict[str, Any]):
    """An `extra` without the keys that had no one value for this rank."""

    def __init__(self, extra: dict[str, Any], unclear: set[str], saved: _Saved) -> None:
        super().__init__((key, value) for key, value in extra.items() if key not in unclear)
        self._unclear, self._saved = unclear, saved

    def __bool__(self) -> bool:
        return True

    def __missing__(self, key: str) -> Any:
        raise self._saved.differs(f"`{key}`", None) if key in self._unclear else KeyError(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self or key in self._unclear else default


class _Saved:
    def __init__(self, path: Path, group: Group) -> None:
        self.path, self.contents, self._group = path, folder.read(path), group
        self._unclaimed = list(self.contents["objects"])

    def verify(self) -> None:
        """The ranks take turns, so that each file is read once."""
        files = list(self.contents["files"].items())
        for name, fingerprint in files[self._group.rank :: len(self._group.ranks)]:
            if not (self.path / name).is_file():
                raise folder.damaged(self.path, f"{name} is missing")
            if folder.fingerprint(self.path / name) != fingerprint:
                raise folder.damaged(self.path, f"{name} is not as it was written")

    def get(self, key: str) -> torch.Tensor:
        """Mapped from its file, which leaves this rank's memory with the tensor."""
        from safetensors import safe_open

        with safe_open(self.path / self.contents["weight_map"][key], "pt") as file:
            return file.get_tensor(key)

    def read(self, written: Any) -> Any:
        return values.read(written, lambda key: self.get(key).clone())

    def own(self, by_rank: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
        """The dict of the first rank that is like this one, and the keys at which those differ."""
        each = [by_rank["values"][place] for place in dict.fromkeys(self.like_this_rank(by_rank))]
        first, *others = (dict(one["dict"]) for one in each)
        unclear = {key for one in others for key in one | first if one.get(key) != first.get(key)}
        return self.read(each[0]), unclear

    def differs(self, what: str, hint: str | None) -> CheckpointError:
        return CheckpointError(
            f"{what} in {self.path} differs from rank to rank, so it loads only in the shape "
            f"that saved it: {self.contents['ranks']} ranks in {self.contents['copies']} copies",
            hint=hint,
        )

    def like_this_rank(self, by_rank: dict[str, Any]) -> list[int]:
        """The places of the values of this very rank, or else of its copy's ranks, or of all."""
        group, places = self._group, by_rank["of_rank"]
        if self.contents["copies"] != group.copies:
            return places
        is_same = self.contents["ranks"] == len(group.ranks)
        return [places[group.rank]] if is_same else places[group.copy :: group.copies]

    def claim(self, kind: str) -> dict[str, Any]:
        for at, entry in enumerate(self._unclaimed):
            if entry["type"] == kind:
                return self._unclaimed.pop(at)
        has = ", ".join(entry["type"] for entry in self.contents["objects"]) or "only weights"
        raise CheckpointError(f"{self.path} has no state for this {kind}; it has {has}")


def _of_weights(weights: Weights, saved: _Saved) -> Callable[[], None]:
    expected, by_key = weights.in_state_dict()
    keys = {_private.own_name(key): key for key in expected}
    stored = {keys.get(name, name): one for name, one in saved.contents["weights"].items()}
    others = {keys.get(name, name): one for name, one in saved.contents["others"].items()}
    shapes = {key: SimpleNamespace(shape=torch.Size(shape)) for key, (_, shape) in stored.items()}
    problems = _state.misfits(by_key, shapes | others, expected, strict=True)
    places = {by_key[key]: place for key, (place, _) in stored.items() if key in by_key}
    for key, (place, _) in stored.items():
        if key in by_key and places[by_key[key]] != place:
            problems = problems or f"`{key}` was not tied to `{places[by_key[key]]}`"
    if problems:
        raise CheckpointError(f"{saved.path} is a checkpoint of another model: {problems}")

    def load() -> None:
        _transformers.make_buffers(weights, weights.unloaded.difference(places))
        # If a read fails, no step is taken with a part of the weights.
        weights.unloaded.update(filter(weights.holds, places))
        for weight, place in places.items():
            if weights.current(weight) is not weight.tensor:
                setattr(*weights.module_of(weight.names[0]), weight.tensor)
            if weights.holds(weight):
                weight.tensor.detach().copy_(saved.get(place))
                weights.unloaded.discard(weight)
        # What modules save through `get_extra_state`.
        extra = {key: saved.read(one) for key, one in others.items()}
        extra |= {
            key: saved.get(one[0]).clone() for key, one in stored.items() if key not in by_key
        }
        if extra:
            weights.model.load_state_dict(extra, strict=False)

    return load


def _of_object(weights: Weights, known: Optimizers, saved: _Saved, one: Any) -> Callable[[], None]:
    entry = saved.claim(kind := type(one).__name__)
    if isinstance(one, Optimizer):
        load = optimizers.read(weights, one, entry["values"], saved.get)
        return lambda: known.pending.update({one: load()})
    place, *others = set(saved.like_this_rank(entry))
    if others:
        raise saved.differs(f"the {kind}", "leave it out of `load`")
    return partial(values.set_state, one, saved.read(entry["values"][place]))
