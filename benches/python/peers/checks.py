"""On two ranks: prints the median step, in milliseconds, of `Pipeline` and of its bare schedule."""

import copy
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import opweave
import torch
from opweave.torch import Pipeline
from torch import nn
from train import MICROBATCHES, Loss, transformer

STEPS = 100
WARM_UP = 5


def bare(part: nn.Module, x: torch.Tensor, y: torch.Tensor, loss: Loss) -> Callable[[], Any]:
    """The same schedule on a hand-made stage, with no replay and no check."""
    job, kept = opweave.join(), {}

    def forward(number: int, received: Any = None) -> Any:
        if job.rank == 0:
            kept[number] = part(x.chunk(MICROBATCHES)[number])
            return kept[number]
        output = part(received.requires_grad_())
        kept[number] = received, loss(output, y.chunk(MICROBATCHES)[number]) / MICROBATCHES
        return None

    def backward(number: int, *received: Any) -> Any:
        if job.rank == 0:
            return kept.pop(number).backward(next(filter(torch.is_tensor, received)))
        leaf, value = kept.pop(number)
        value.backward()
        return leaf.grad

    graph = opweave.Graph(actors=["rank0", "rank1"])
    schedule = opweave.Graph.pipeline("1f1b", ranks=2, microbatches=MICROBATCHES)
    for task in json.loads(schedule.to_json())["tasks"]:
        name = task["name"]
        inputs = [other for other in task.get("inputs", []) if other[0] != name[0]]
        function = partial(forward if name[1] == "F" else backward, int(name[2:]))
        graph.task(name, task["actor"], function, inputs=inputs, cost=task.get("cost"))
    # Both ranks end the step together, as they must to learn the loss.
    ends = [graph.task(f"end{rank}", f"rank{rank}", lambda: b"0", cost=0) for rank in range(2)]
    graph.collective("all-gather", ends)
    return job.in_step(graph.plan()).step


def main() -> None:
    torch.manual_seed(0)
    model, cut, x, y, loss, _ = transformer()
    part = copy.deepcopy(model[cut:] if opweave.join().rank else model[:cut])
    pipe = Pipeline(model, split=[str(cut)], loss=loss, microbatches=MICROBATCHES)
    rivals = [
        (lambda: pipe.step(x, y), torch.optim.SGD(pipe.parameters(), lr=0.01)),
        (bare(part, x, y, loss), torch.optim.SGD(part.parameters(), lr=0.01)),
    ]
    times: list[list[float]] = [[], []]
    for _ in range(STEPS):
        for (step, optimizer), taken in zip(rivals, times, strict=True):
            start = time.perf_counter()
            optimizer.zero_grad()
            step()
            optimizer.step()
            taken.append(time.perf_counter() - start)

    torch.testing.assert_close(list(pipe.parameters()), list(part.parameters()))
    if pipe.rank == 0:
        # The machine's speed drifts by more than the difference, so each step has its own partner.
        pairs = list(zip(*times, strict=True))[WARM_UP:]
        theirs = statistics.median(theirs for _, theirs in pairs) * 1e3
        print(theirs * statistics.median(ours / theirs for ours, theirs in pairs), theirs)


if __name__ == "__main__":
    main()
