"""Gives values to weights that were made on the meta device, the same in any split."""

from __future__ import annotations

import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from opweave._errors import UsageError
from opweave.torch._crossing import memory_of
from opweave.torch._random import TURN
from opweave.torch._released import METADATA, name_of
from opweave.torch._tape import tensors_among
from opweave.torch._weights import Weight, Weights


def initialize(weights: Weights, seed: int, function: Callable[[nn.Module], Any] | None) -> None:
    """Runs each module's own initialization and then `function`, children first."""
    due = set(weights.unloaded)
    gpus = [weights.device] if weights.device.type == "cuda" else []
    with weights.group.together(UsageError, "cannot initialize the model"):
        with TURN, torch.no_grad(), torch.random.fork_rng(gpus):
            for weight in due:
                weight.tensor.fill_(_blank(weight.tensor))
            seeding = _Seeding(weights, due, seed)
            with _only(weights, due):
                for name, module, outer in _children_first(weights, due):
                    with seeding.of(name):
                        for step in _own_ways(module, outer):
                            step()
                        if function is not None:
                            function(module)
            for weight in due:
                # A module may have put a new tensor in its weight's place.
                if (made := weights.current(weight)) is not weight.tensor:
                    weight.tensor.copy_(made)
                    setattr(*weights.module_of(weight.names[0]), weight.tensor)
        if blank := sorted(weight.names[0] for weight in due if _is_blank(weight.tensor)):
            raise UsageError(
                f"nothing initializes `{blank[0]}`: its module has no `reset_parameters` that does",
                hint="pass a function that gets each module, as `model.apply` takes one. Or make "
                "it on a real device",
            )
    weights.unloaded -= due


class _Seeding(TorchFunctionMode):
    """What a weight draws must not depend on which others this rank holds."""

    def __init__(self, weights: Weights, due: set[Weight], seed: int) -> None:
        super().__init__()
        self._names = {memory_of(weight.tensor): weight.names[0] for weight in due if weight.size}
        self._seed, self._module = seed, ""
        self._calls: Counter[str] = Counter()

    def of(self, module: str) -> _Seeding:
        self._module, self._calls = module, Counter()
        self._reseed("")
        return self

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        for tensor in tensors_among(args, kwargs)[:1] if name_of(func) not in METADATA else ():
            if name := self._names.get(memory_of(tensor)):
                self._reseed(name)
        return func(*args, **kwargs or {})

    def _reseed(self, name: str) -> None:
        self._calls[name] += 1
        torch.manual_seed(
            zlib.crc32(repr((self._seed, self._module, name, self._calls[name])).encode())
        )


@contextmanager
def _only(weights: Weights, due: set[Weight]) -> Iterator[None]:
    """Within it, the model's other weights have their shapes, and take no values."""
    others = []
    for weight in (weight for weight in weights.all if weight not in due):
        blank = torch.empty(weight.shape, dtype=weight.tensor.dtype, device="meta")
        for module, attribute in map(weights.module_of, weight.names):
            others.append((module, attribute, getattr(module, attribute)))
            setattr(module, attribute, nn.Parameter(blank, False) if weight.is_parameter else blank)
    try:
        yield
    finally:
        for place in reversed(others):
            setattr(*place)


def _children_first(
    weights: Weights, due: set[Weight]
) -> Iterator[tuple[str, nn.Module, list[nn.Module]]]:
    """The modules that these lie in. A tied weight is its first module's."""
    paths = (weight.names[0].split(".") for weight in due)
    wanted = {".".join(path[:end]) for path in paths for end in range(len(path))}

    def below(name: str, *outer: nn.Module) -> Iterator[tuple[str, nn.Module, list[nn.Module]]]:
        if name in wanted:
            for child, module in outer[-1].named_children():
                yield from below(f"{name}.{child}".lstrip("."), *outer, module)
            yield name, outer[-1], list(outer)

    return below("", weights.model)


def _own_ways(module: nn.Module, outer: list[nn.Module]) -> Iterator[Callable[[], Any]]:
    """torch's ways, then that of Transformers' models and of many others, and then LoRA's."""
    for name in ("reset_parameters", "_reset_parameters"):
        if hasattr(module, name):
            yield getattr(module, name)
    for owner in [one for one in outer if hasattr(type(one), "_init_weights")][-1:]:
        yield partial(owner._init_weights, module)
    if hasattr(module, "reset_lora_parameters"):
        configs = next(one.peft_config for one in outer if hasattr(one, "peft_config"))
        for name, config in configs.items():
            yield partial(module.reset_lora_parameters, name, config.init_lora_weights)


def _blank(tensor: torch.Tensor) -> Any:
    if tensor.is_floating_point() or tensor.is_complex():
        return math.nan
    return False if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max


def _is_blank(tensor: torch.Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return tensor.numel() > 0 and bool((tensor == _blank(tensor)).all())
