"""The same split by PyTorch's own tracer, with its stages run in turn in one process."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import torch
from batches import MICROBATCHES, Batch, cut
from torch import nn
from torch.fx import Interpreter


class _Loss(nn.Module):
    """Tensors in and one tensor out, without a cache: what suits the tracer best."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, labels=labels, use_cache=False).loss


def trace(model: nn.Module, split: str, batch: Batch) -> Any:
    from torch.distributed.pipelining import SplitPoint, pipeline

    example = cut(batch)[0]
    stages = pipeline(
        _Loss(model),
        mb_args=(example["input_ids"], example["labels"]),
        split_spec={f"model.{split}": SplitPoint.BEGINNING},
    )
    # A block that runs in a loop gives more than two.
    if stages.num_stages < 2:
        raise ValueError("it made only one stage")
    return stages


def step(
    stages: Any, model: nn.Module, batch: Batch
) -> tuple[float, Iterable[tuple[str, torch.Tensor | None]]]:
    """The loss and gradients. The tracer unties weights, so their copies' gradients are added."""
    total = 0.0
    for microbatch in cut(batch):
        # Calling `stages` itself would detach what goes from one stage to the next.
        [loss] = Interpreter(stages.split_gm).run(microbatch["input_ids"], microbatch["labels"])
        (loss / MICROBATCHES).backward()
        total += loss.item() / MICROBATCHES

    first_name = {weight: name for name, weight in model.named_parameters()}
    copies: dict[str, set[nn.Parameter]] = {name: set() for name in first_name.values()}
    for stage in map(stages.get_stage_module, range(stages.num_stages)):
        for name, weight in stage.named_parameters():
            if weight.grad is not None:
                # The tracer calls a module's second call `name@1`.
                original = model.get_parameter(re.sub(r"^model\.|@\d+", "", name))
                copies[first_name[original]].add(weight)
    return total, [
        (name, sum(one.grad for one in weights) if weights else None)
        for name, weights in copies.items()
    ]
