"""Training mode without chance and without batch statistics.

To compare a batch with its parts, each row has to fare the same in both. `eval` mode would do that
too, but would hide all else that a model does only in training.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

# These take the rate of a dropout as their first `float`.
_WITH_DROPOUT = {
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu"),
}
# What a draw gives where it need not vary. Layers that are dropped at random are kept.
_CONSTANTS: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("rand", "rand_like"), lambda *_: 0.75),
    **dict.fromkeys(("randn", "randn_like"), lambda *_: 0.5),
    **dict.fromkeys(("bernoulli", "bernoulli_"), lambda *_: 1),
    **dict.fromkeys(("randint", "randint_like"), lambda *bounds: bounds[-1] - 1),
    "uniform_": lambda low=0.0, high=1.0: low + 0.75 * (high - low),
    "normal_": lambda mean=0.0, spread=1.0: mean + 0.5 * spread,
}
_DRAWING = re.compile(
    r"rand|bernoulli|normal_?$|uniform_$|multinomial|poisson|binomial|sample_|"
    r"standard_gamma$|(exponential|geometric|cauchy)_$"
)

# Overwrites what an operation of this name and these arguments has drawn.
Repeat = Callable[[str, tuple[Any, ...], torch.Tensor], None]


def steadied(func: Any, name: str, repeat: Repeat | None) -> Any:
    """Without `repeat`, the draws that have a constant give it, and the others stay random."""
    if "dropout" in name and not name.startswith(("_", "native")):
        return lambda input, *_, **__: input
    if name in _WITH_DROPOUT:
        return partial(_without_dropout, func)
    if func is F.batch_norm:
        return _by_row
    if func is F.gumbel_softmax:
        return lambda logits, tau, dim, **_: (logits / tau).softmax(dim)
    if func is F.rrelu:
        return lambda *args, **kwargs: func(*args, **kwargs | {"training": False})
    if name in _CONSTANTS or name == "randperm" or (repeat and _DRAWING.search(name)):
        return partial(_draw, func, name, repeat)
    return func


def _without_dropout(func: Any, *args: Any, **kwargs: Any) -> Any:
    rate = next((at for at, value in enumerate(args) if type(value) is float), None)
    if rate is not None:
        args = (*args[:rate], 0.0, *args[rate + 1 :])
    return func(*args, **kwargs | ({"dropout_p": 0.0} if "dropout_p" in kwargs else {}))


def _by_row(input: torch.Tensor, *statistics: Any, **options: Any) -> torch.Tensor:
    if not options["training"]:
        return F.batch_norm(input, *statistics, **options)
    result = F.layer_norm(input.float(), input.shape[1:])
    channels = (-1, *[1] * (input.dim() - 2))
    if options["weight"] is not None:
        result = result * options["weight"].view(channels)
    if options["bias"] is not None:
        result = result + options["bias"].view(channels)
    return result.to(input.dtype)


def _draw(func: Any, name: str, repeat: Repeat | None, *args: Any, **kwargs: Any) -> Any:
    # The generators stay as they are, so that they show the draws that nothing here knows of.
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus):
        result = func(*args, **kwargs)
    if not isinstance(result, torch.Tensor):
        return result
    if name == "randperm":
        result.data.copy_(torch.arange(len(result)).roll(1))
    elif repeat is not None and (result.dim() or name not in _CONSTANTS):
        # Such as the probabilities. If they differ, so must the result.
        given = [] if name.endswith(("_", "_like")) else list(filter(torch.is_tensor, args))
        if all(_is_as_before(repeat, f"{name} {at}", one) for at, one in enumerate(given)):
            repeat(name, args, result)
    else:
        numbers = [value for value in (*args, *kwargs.values()) if type(value) in (int, float)]
        result.data.fill_(_CONSTANTS[name](*numbers))
    return result


def _is_as_before(repeat: Repeat, name: str, tensor: torch.Tensor) -> bool:
    now = tensor.detach().float().nan_to_num()
    repeat(name, (), before := now.clone())
    return bool((now - before).norm() <= 0.05 * before.norm())
