"""Keeps the copies of a parameter that several ranks use alike."""

from __future__ import annotations

import struct

import torch

from opweave._errors import UsageError
from opweave.torch._weights import Weight, Weights


def checksums(weights: Weights) -> bytes:
    """Of the bits of this rank's copies. Integers add up alike in any order."""
    sums = []
    for weight in _tied(weights):
        kind = {1: torch.int8, 2: torch.int16}.get(weight.tensor.element_size(), torch.int32)
        bits = weight.tensor.detach().reshape(-1).view(kind) if weights.holds(weight) else None
        sums.append(0 if bits is None else int(bits.sum(dtype=kind)))
    return struct.pack(f"{len(sums)}i", *sums)


def reconcile(weights: Weights, everyones: list[bytes]) -> None:
    """Refuses copies that have drifted apart, unless by rounding alone, as on unlike hosts."""
    group = weights.group
    columns = zip(*(memoryview(sums).cast("i") for sums in everyones), strict=True)
    for weight, sums in zip(_tied(weights), columns, strict=False):
        ranks = group.everywhere(weight.ranks)
        if len({sums[rank] for rank in ranks}) == 1:
            continue
        own = weight.tensor.detach()
        first, is_close = own.clone(), True
        group.broadcast(first, weight.size, ranks)
        if weights.holds(weight):
            rounding = 4 * torch.finfo(own.dtype).eps
            typical = float(first.abs().nan_to_num().mean())
            is_close = torch.allclose(own, first, rounding, rounding * typical, equal_nan=True)
        if not all(group.gather(is_close)):
            raise UsageError(
                f"the copies of `{weight.names[0]}` on ranks {ranks} have drifted apart",
                hint="update it alike on all ranks. Clip with `pipe.clip_grad_norm_`, "
                "since a norm of your own sees only one rank's gradients",
            )
        own.data.copy_(first)


def _tied(weights: Weights) -> list[Weight]:
    common = (weight for weight in weights.common if weight.is_parameter and len(weight.users) > 1)
    return [weight for weight in common if weight.tensor.is_floating_point()]
