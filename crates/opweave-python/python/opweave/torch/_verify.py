"""Comparing one step of the pipeline with the unsplit model, which rank 0 puts together."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from opweave._errors import describe
from opweave.torch._batch import Microbatch
from opweave.torch._errors import VerifyError
from opweave.torch._stages import Loss, checked_loss
from opweave.torch._weights import Weight, Weights

# A gradient this much smaller than the largest is mostly rounding, and is judged at that scale.
_FLOOR = 1e-2


@dataclass(frozen=True, kw_only=True)
class Verified:
    """How close the pipeline came to the unsplit model. The errors are relative."""

    loss: float
    loss_error: float
    gradient_error: float
    # The parameter with that error.
    worst: str | None
    # Whether the model was put into `eval` mode, because of dropout or batch normalization.
    in_eval_mode: bool


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def verify(
    weights: Weights,
    loss: Loss,
    batch: Microbatch,
    step: Callable[[], float],
    tolerance: float | None,
) -> Verified:
    group = weights.group
    values = {weight: weights.fetch(weight, weights.current(weight)) for weight in weights.all}
    unsplit, failure = _Unsplit(weights, loss, batch), None
    if group.rank == 0:
        try:
            unsplit.run(values)
        except Exception as error:
            failure = describe(error)
    del values
    failure, in_eval_mode = group.share((failure, unsplit.in_eval_mode))
    if failure is not None:
        raise VerifyError(f"the unsplit model failed on rank 0: {failure}")

    errors = {}
    with (
        _restoring(weights),
        eval_mode(weights.model) if in_eval_mode else contextlib.nullcontext(),
    ):
        ours = step()
        largest = max(map(_largest, unsplit.gradients.values()), default=0.0)
        for weight in weights.all:
            if weight.is_parameter and weight.tensor.requires_grad:
                got = weights.fetch(weight, _gradient(weights, weight))
                if got is not None:
                    wanted = unsplit.gradients.get(weight, torch.zeros_like(got))
                    scale = max(_largest(wanted), _FLOOR * largest)
                    errors[weight.names[0]] = _relative(_largest(got - wanted), scale)
    worst = max(errors, key=errors.__getitem__, default=None)
    found = {
        "loss": ours,
        "loss_error": _relative(abs(ours - unsplit.loss), abs(unsplit.loss)),
        "gradient_error": errors[worst] if worst else 0.0,
        "worst": worst,
    }
    result = Verified(**group.share(found), in_eval_mode=in_eval_mode)
    tolerance = _tolerance(weights) if tolerance is None else tolerance
    if max(result.loss_error, result.gradient_error) > tolerance:
        raise VerifyError(
            f"the loss differs from the unsplit model's by {result.loss_error:.1e}, and the "
            f"gradient of `{result.worst}` by {result.gradient_error:.1e}; "
            f"the tolerance is {tolerance:.1e}\n"
            "hint: `loss` must be a mean over rows, or else over what `count` counts"
        )
    return result


class _Unsplit(nn.Module):
    """The model's own forward and backward pass over the whole batch, with borrowed weights."""

    def __init__(self, weights: Weights, loss: Loss, batch: Microbatch) -> None:
        super().__init__()
        self.model = weights.model
        self.given = (weights.device, loss, batch)
        self.loss = math.nan
        self.gradients: dict[Weight, torch.Tensor] = {}
        # Statistics over a microbatch are not those over the batch.
        norms = (one for one in self.modules() if isinstance(one, nn.modules.batchnorm._BatchNorm))
        self.in_eval_mode = any(norm.training for norm in norms)

    def run(self, values: dict[Weight, torch.Tensor | None]) -> None:
        if not self.in_eval_mode:
            self.in_eval_mode = self._draws_random_numbers(values)
        if self.in_eval_mode:
            with eval_mode(self.model):
                self._draws_random_numbers(values)

    def forward(self) -> None:
        _, loss, batch = self.given
        args, kwargs, target = torch.utils._pytree.tree_map_only(
            torch.Tensor, torch.clone, (batch.args, batch.kwargs, batch.target)
        )
        result = checked_loss(loss(self.model(*args, **kwargs), target))
        result.backward()
        self.loss = result.item()

    def _draws_random_numbers(self, values: dict[Weight, torch.Tensor | None]) -> bool:
        device = self.given[0]
        leaves = {
            weight: value.to(device, copy=not weight.is_parameter)
            .detach()
            .requires_grad_(weight.tensor.requires_grad)
            for weight, value in values.items()
            if value is not None
        }
        named = {f"model.{name}": leaf for weight, leaf in leaves.items() for name in weight.names}
        gpus = [device] if device.type == "cuda" else []

        def states() -> torch.Tensor:
            return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)])

        with torch.random.fork_rng(gpus), torch.enable_grad():
            before = states()
            torch.func.functional_call(self, named, tie_weights=False)
            drew = not torch.equal(before, states())
        self.gradients = {
            weight: leaf.grad.to_dense().cpu()
            for weight, leaf in leaves.items()
            if leaf.grad is not None
        }
        return drew


@contextlib.contextmanager
def _restoring(weights: Weights) -> Iterator[None]:
    """Starts from no gradients, and puts gradients and buffers back afterwards."""
    held = [weight for weight in weights.all if weights.holds(weight)]
    gradients = {weight: weight.tensor.grad for weight in held if weight.is_parameter}
    buffers = {one: weights.current(one).clone() for one in held if not one.is_parameter}
    for weight in gradients:
        weight.tensor.grad = None
    try:
        yield
    finally:
        for weight, gradient in gradients.items():
            weight.tensor.grad = gradient if weights.holds(weight) else None
        for weight, value in buffers.items():
            weights.current(weight).detach().copy_(value)


def _gradient(weights: Weights, weight: Weight) -> torch.Tensor | None:
    if weight.owner != weights.group.rank:
        return None
    gradient = weight.tensor.grad
    return torch.zeros_like(weight.tensor) if gradient is None else gradient.to_dense()


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def _relative(difference: float, scale: float) -> float:
    if difference == 0:
        return 0.0
    return difference / scale if scale > 0 and math.isfinite(difference) else math.inf


def _tolerance(weights: Weights) -> float:
    """Half the digits of the coarsest type, and never finer than float32's."""
    types = {weight.tensor.dtype for weight in weights.all if weight.tensor.is_floating_point()}
    if torch.is_autocast_enabled(weights.device.type):
        types.add(torch.get_autocast_dtype(weights.device.type))
    return math.sqrt(max(torch.finfo(dtype).eps for dtype in {torch.float32, *types}))
