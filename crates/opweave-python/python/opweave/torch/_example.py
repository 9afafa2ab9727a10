"""From an example batch to one measurement that all ranks share."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from opweave._errors import UsageError
from opweave._exec import Job
from opweave.torch import _private, _transformers
from opweave.torch._assembly import Training
from opweave.torch._attempt import Loss
from opweave.torch._batch import Batch, Cut, Cutter, batch_of, check_cut
from opweave.torch._device import choose_device
from opweave.torch._errors import SplitError
from opweave.torch._group import Group
from opweave.torch._measurement import Measurement
from opweave.torch._measuring import TIMES, measure_blocks
from opweave.torch._plain import listed
from opweave.torch._schedule import Schedule

# A rank within this factor of the typical one is taken to be as fast. Devices of one kind differ
# mostly by what else their hosts are busy with at the moment.
_ALIKE, _ALIKE_OF_ONE_KIND = 1.05, 1.4
_PROBE_BYTES, _PROBES = 2 << 20, 5


def measure(
    model: nn.Module,
    example: Any,
    loss: Loss | None = None,
    microbatches: int = 4,
    *,
    cut: Cut = 0,
    whole: Iterable[str] = (),
    optimizer_states: float = 2,
    device: torch.device | str | None = None,
) -> Measurement:
    """Measures `model` in this process alone, on one of so many microbatches of `example`.

    The device needs room for one block at a time, so the model may be on the meta device. It is
    left as it was. The arguments are those of `Pipeline`.
    """
    _private.check_release()
    check_cut(cut)
    microbatches = Schedule().microbatches(microbatches)
    chosen = choose_device(model, device, 1)
    cutter = Cutter(batch_in(example, model), microbatches, cut, set(listed(whole)), chosen, ())
    alone = Group(Job.alone(), None, 1, "host")
    return measure_together(Training(model, loss), cutter, chosen, [], alone, optimizer_states)[0]


def batch_in(example: Any, model: nn.Module) -> Batch:
    """`example` is a tuple of `step`'s arguments, a dict of its keywords, or its only argument."""
    if isinstance(example, Mapping):
        keywords = dict(example)
        target = keywords.pop("target", None)
        batch = batch_of(keywords.pop("input", {}), target, keywords)
    else:
        arguments = list(example) if type(example) in (tuple, list) else [example]
        if not 0 < len(arguments) < 3:
            raise UsageError(
                f"`example` has {len(arguments)} items, but `step` takes an input and a target",
                hint="put several inputs into a tuple, as in `example=((a, b), target)`",
            )
        batch = batch_of(arguments[0], arguments[1] if arguments[1:] else None, {})
    return Batch(batch.args, _transformers.Caches(model).with_keywords(batch.kwargs), batch.target)


def measure_together(
    training: Training,
    cutter: Cutter,
    device: torch.device,
    wanted: Sequence[str],
    group: Group,
    optimizer_states: float,
) -> tuple[Measurement, list[float]]:
    """Every rank measures every block. Returns the typical rank's figures, and each one's speed."""
    with group.together(SplitError, "cannot measure the model on `example`"):
        own = measure_blocks(training, cutter, device, wanted)
    files = [json.loads(one) for one in group.gather(json.dumps(own))]
    names = [[block["name"] for block in file["blocks"]] for file in files]
    for rank, theirs in enumerate(names):
        if theirs != names[0]:
            raise SplitError(
                f"on `example`, the model calls other blocks on rank {rank} than on rank 0",
                hint="give all ranks the same model, seed and example",
            )
    totals = [sum(one["forward"] + one["backward"] for one in file["blocks"]) for file in files]
    typical = statistics.median(totals)
    alike = _ALIKE if len(set(group.gather(_kind_of(device)))) > 1 else _ALIKE_OF_ONE_KIND
    speeds = [typical / total for total in totals]
    blocks = []
    for each in zip(*(file["blocks"] for file in files), strict=True):
        # With batches of their own, the ranks hold different amounts.
        block = max(each, key=lambda one: one["memory"])
        block["recomputable"] = all(one["recomputable"] for one in each)
        for key in TIMES:
            times = (one[key] * speed for one, speed in zip(each, speeds, strict=True))
            block[key] = statistics.median(times)
        blocks.append(block)
    # A check runs two microbatches as one.
    joined = 2 if (cutter.parts > 1 or cutter.is_own) and not training.per_microbatch else 0
    file = {"version": 1, "optimizer_states": optimizer_states, "joined": joined}
    # On a GPU, torch's optimizers update all weights at once.
    file["optimizer_working"] = min(optimizer_states, 1) * (device.type == "cuda")
    # Every rank has the batch, and a copy to undo the model's changes to it.
    parts = cutter.parts * (group.copies if cutter.is_own else 1)
    file["batch_memory"] = max(group.gather(2 * sum(one.nbytes for one in cutter.tensors) // parts))
    file |= _link(group, device) | {"blocks": blocks, "tied": files[0]["tied"]}
    return Measurement(file), [1.0 if 1 / alike < one < alike else one for one in speeds]


def _kind_of(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def _link(group: Group, device: torch.device) -> dict[str, float]:
    """The latency and bandwidth between the ranks, from the times of adding up."""
    if (ranks := len(group.ranks)) == 1:
        return {}
    times = []
    for size in (4, _PROBE_BYTES):
        tensor, each = torch.zeros(size // 4, dtype=torch.float32, device=device), []
        for _ in range(1 + _PROBES):
            start = time.perf_counter()
            group.add_up(tensor, size, group.ranks, group.transport)
            tensor[0].item()
            each.append(time.perf_counter() - start)
        times.append(statistics.median(group.gather(min(each[1:]))))
    crossed = 2 * _PROBE_BYTES * (ranks - 1) / ranks
    return {"latency": times[0], "bandwidth": crossed / max(times[1] - times[0], 1e-6)}
