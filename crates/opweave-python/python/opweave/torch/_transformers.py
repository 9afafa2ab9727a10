"""What Hugging Face's models need beyond any other. Nothing here imports their package."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from opweave._errors import UsageError
from opweave.torch import _private
from opweave.torch._weights import Weight, Weights


class Caches:
    """Those models fill a cache for generating text, which would be sent down the stages."""

    def __init__(self, model: nn.Module) -> None:
        configs = (vars(module).get("config") for module in model.modules())
        self._settings = list({id(one): vars(one) for one in configs if _has_cache(one)}.values())
        takes_it = "use_cache" in _private.signature_of(model).parameters
        self._keywords = {"use_cache": False} if takes_it and hasattr(model, "config") else {}

    def with_keywords(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        positions: Any = kwargs.get("position_ids")
        is_open = kwargs.get("attention_mask") is None and kwargs.get("use_cache") is None
        is_on = any(settings["use_cache"] for settings in self._settings)
        if is_on and is_open and torch.is_tensor(positions) and (positions.diff() != 1).any():
            raise UsageError(
                "`position_ids` packs several documents into a row, which this model keeps apart "
                "only without its cache",
                hint="pass `use_cache=False`, as one process needs too",
            )
        return self._keywords | kwargs

    @contextmanager
    def off(self) -> Iterator[None]:
        """Through the configs, since a wrapper need not pass a keyword on."""
        before = [settings["use_cache"] for settings in self._settings]
        for settings in self._settings:
            settings["use_cache"] = False
        try:
            yield
        finally:
            for settings, value in zip(self._settings, before, strict=True):
                settings["use_cache"] = value


def renamed(model: nn.Module, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A checkpoint's files may name and group weights otherwise than the model does."""
    if not is_pretrained(model):
        return state
    try:
        loaded, problems = type(model).from_pretrained(
            None,
            config=copy.deepcopy(model.config),
            state_dict=dict(state),
            output_loading_info=True,
        )
    except Exception:
        return state
    return state if any(problems.values()) else loaded.state_dict()


def make_buffers(weights: Weights, missing: Collection[Weight]) -> None:
    """Has the model compute the buffers that no checkpoint holds, such as rotary frequencies."""
    for weight in missing:
        path = weight.names[0].split(".")[:-1]
        outer = [weights.model.get_submodule(".".join(path[:end])) for end in range(len(path) + 1)]
        owner = next(filter(is_pretrained, reversed(outer)), None)
        # The module's parameters are made anew too, which must not undo an earlier load.
        beside = (weights.all[weights.numbers[id(one)]] for one in outer[-1].parameters())
        if owner is None or not weights.unloaded.issuperset(beside):
            continue
        # It has been made if it comes out the same from two different fillings.
        results = []
        for filling in (0, 1):
            weight.tensor.detach().fill_(filling)
            with torch.random.fork_rng([]):
                owner._init_weights(outer[-1])
            results.append(weights.current(weight).clone())
        if torch.equal(*results):
            weights.unloaded.discard(weight)


def is_pretrained(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def _has_cache(config: Any) -> bool:
    return hasattr(config, "model_type") and "use_cache" in getattr(config, "__dict__", ())
