"""Brings the model's output from each copy's last stage to its other ranks."""

from __future__ import annotations

import json
from typing import Any

import torch

from opweave._errors import UsageError
from opweave.torch import _tape
from opweave.torch._weights import Weights


def spread(weights: Weights, outputs: list[Any]) -> Any:
    group, tensors, told = weights.group, [], None

    def number(tensor: torch.Tensor) -> int:
        tensors.append(tensor.detach().to_dense())
        return len(tensors) - 1

    with group.together(UsageError, "cannot pass the output on"):
        try:
            for output in outputs:
                written = json.dumps(_tape.write(output, number))
                told = written, [(one.shape, one.dtype) for one in tensors]
        except _tape.Unwritable as kind:
            raise UsageError(
                f"the model's output holds an object of type {kind}, which cannot be sent",
                hint="return tensors and plain values, and leave Transformers' caches off",
            ) from None
    everyones, last = group.gather(told), weights.rank_of[-1]
    written, layouts = everyones[last + group.copy]
    if not outputs:
        tensors = [torch.empty(shape, dtype=kind, device=weights.device) for shape, kind in layouts]
    for copy in range(group.copies):
        ranks = [rank + copy for rank in dict.fromkeys((last, *weights.rank_of))]
        for at, (shape, dtype) in enumerate(everyones[last + copy][1]):
            own = tensors[at] if copy == group.copy else None
            group.broadcast(own, shape.numel() * dtype.itemsize, ranks)
    return _tape.read(json.loads(written), tensors.__getitem__, weights.device)
