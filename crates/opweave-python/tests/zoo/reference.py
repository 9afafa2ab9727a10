"""What one process gives for a model, and whether another result is the same."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from batches import IGNORED, Batch, batches, cut
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_TOLERANCE = 1e-4
# A gradient that is zero but for rounding, such as that of the keys' bias, is measured against
# this share of the model's largest.
_FLOOR = 1e-2
# Before batch normalization, a bias's gradient is what is left of thousands of terms that cancel.
_FLOOR_IF_NORMALIZED = 1e-1
# How far one step of SGD moves the weight with the largest gradient.
_STEP = 0.02


@dataclass
class Step:
    name: str
    batch: Batch
    weights: dict[str, torch.Tensor]
    loss: float
    gradients: dict[str, torch.Tensor]
    floor: float

    def difference(
        self, loss: float, gradients: Iterable[tuple[str, torch.Tensor | None]]
    ) -> str | None:
        """What is furthest from this step's results, if more than rounding. NaN always is."""
        errors = {"the loss": abs(loss - self.loss) / abs(self.loss)}
        for name, got in gradients:
            zero = torch.zeros_like(self.weights[name])
            wanted = self.gradients.get(name, zero)
            error = _largest([(zero if got is None else got) - wanted])
            errors[f"the gradient of {name}"] = error / max(_largest([wanted]), self.floor)
        beyond = {what: error for what, error in errors.items() if not error <= _TOLERANCE}
        if not beyond:
            return None
        worst = max(beyond, key=beyond.__getitem__)
        return f"{worst} is off by {beyond[worst]:.1e}"


def train(kind: str, original: Any) -> tuple[str, list[Step]]:
    """Where to split the model, and the steps of training a copy. Raises if it does not train."""
    model = copy.deepcopy(original)
    plain = batches(kind, model.config)["plain"]
    called = _called(model, plain)
    normalizes = any(isinstance(one, nn.modules.batchnorm._BatchNorm) for one in called)
    split = _middle(model, called, in_decoder=model.config.is_encoder_decoder)

    # A fresh copy, since a first call may change a model.
    model, steps = copy.deepcopy(original), []
    for name, batch in batches(kind, model.config, ignore_labels=not normalizes).items():
        steps.append(_step(model, name, batch, normalizes))
    return split, steps


def _step(model: nn.Module, name: str, batch: Batch, normalizes: bool) -> Step:
    weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    model.zero_grad()
    forward = _accumulated if normalizes or name == "router" else _whole
    generator = torch.get_rng_state()
    loss = forward(model, batch)
    loss.backward()
    draws = not torch.equal(generator, torch.get_rng_state())
    if draws and loss.isfinite() and forward(model, batch) != loss:
        raise ValueError("its loss is random even without dropout")
    gradients = {name: one.grad for name, one in model.named_parameters() if one.grad is not None}
    largest = _largest(gradients.values())
    if not (loss.isfinite() and 0 < largest < torch.inf):
        raise ValueError(
            f"the {name} batch gives loss {loss:.3g} and gradients up to {largest:.3g}"
        )
    torch.optim.SGD(model.parameters(), lr=_STEP / largest).step()
    floor = largest * (_FLOOR_IF_NORMALIZED if normalizes else _FLOOR)
    return Step(name, batch, weights, loss.item(), gradients, floor)


def _whole(model: nn.Module, batch: Batch) -> torch.Tensor:
    # A copy, since some models change their inputs.
    return model(**copy.deepcopy(batch)).loss


def _accumulated(model: nn.Module, batch: Batch) -> torch.Tensor:
    """The mean of the microbatches' losses, each weighted by the labels that it counts."""
    losses, counts = [], []
    for microbatch in cut(copy.deepcopy(batch)):
        with _CountLabels() as labels:
            losses.append(model(**microbatch).loss)
        counts.append(labels.count)
    sums = [loss * count for loss, count in zip(losses, counts, strict=True) if count]
    return torch.stack(sums).sum() / sum(counts)


class _CountLabels(TorchFunctionMode):
    """Sees the labels as the first cross entropy gets them, since only some models shift them."""

    count = 0
    _seen = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (F.cross_entropy, F.nll_loss) and not self._seen:
            self.count, self._seen = int((args[1] != IGNORED).sum()), True
        return func(*args, **(kwargs or {}))


def _called(model: nn.Module, batch: Batch) -> set[nn.Module]:
    called: set[nn.Module] = set()
    with nn.modules.module.register_module_forward_pre_hook(lambda one, _: called.add(one)):
        _whole(model, batch)
    return called


def _middle(model: nn.Module, called: set[nn.Module], in_decoder: bool) -> str:
    """The middle block of the largest list. In a decoder, the encoder's output must cross too."""
    middles = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict):
            blocks = {key: one for key, one in module.named_children() if one in called}
            size = sum(weight.numel() for one in blocks.values() for weight in one.parameters())
            if len(blocks) > 1 and any(any(one.children()) for one in blocks.values()):
                middle = f"{name}.{list(blocks)[len(blocks) // 2]}"
                middles[middle] = (in_decoder and "decoder" in name, size)
    if not middles:
        raise ValueError("it has no list of blocks")
    return max(middles, key=middles.__getitem__)


def _largest(tensors: Iterable[torch.Tensor]) -> float:
    """The largest magnitude, which is NaN if any element is."""
    return float(torch.nn.utils.get_total_norm([one for one in tensors if one.numel()], torch.inf))
