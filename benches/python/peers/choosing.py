"""On two ranks: a Llama's step in milliseconds with the split that opweave chooses, with the order
too, with the best split by hand, and in PyTorch's pipelining with as many layers on each rank."""

import copy
import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from architectures import MICROBATCHES, llama
from opweave.torch import Pipeline
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional as F

TRIALS, TURNS, WARM_UP = 7, 30, 3
# The head outweighs the layers before these.
BY_HAND = [*(f"model.layers.{at}" for at in range(9, 12)), "model.norm"]

# What takes a step, and its optimizer.
Rival = tuple[Callable[[], Any], torch.optim.Optimizer]


class Half(nn.Module):
    def __init__(self, whole: Any, is_first: bool) -> None:
        super().__init__()
        self.body, self.head = whole.model, None if is_first else whole.lm_head
        self.body.layers = self.body.layers[:6] if is_first else self.body.layers[6:]
        setattr(self.body, "norm" if is_first else "embed_tokens", nn.Identity())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        given = {"input_ids" if self.head is None else "inputs_embeds": x}
        hidden = self.body(**given, use_cache=False).last_hidden_state
        return hidden if self.head is None else self.head(hidden)


def medians(rivals: list[Rival], turns: int) -> list[float]:
    """In another order in each turn, since a step leaves the heap and the caches to the next."""
    times: list[list[float]] = [[] for _ in rivals]
    for turn in range(WARM_UP + turns):
        for at in random.Random(turn).sample(range(len(rivals)), len(rivals)):
            step, optimizer = rivals[at]
            dist.barrier()
            start = time.perf_counter()
            optimizer.zero_grad()
            step()
            optimizer.step()
            dist.barrier()
            times[at].append(time.perf_counter() - start)
    return [statistics.median(one[WARM_UP:]) * 1e3 for one in times]


def main() -> None:
    torch.manual_seed(0)
    model, batch = llama()
    ids = batch["input_ids"]
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    def pipeline(**options: Any) -> Pipeline:
        return Pipeline(copy.deepcopy(model), microbatches=MICROBATCHES, **options)

    def rival(pipe: Pipeline) -> Rival:
        return lambda: pipe.step(batch), torch.optim.SGD(pipe.parameters(), lr=0.01)

    def loss(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(logits.flatten(0, 1), target.flatten())

    # The best is timed anew, or its luck would count as its speed.
    trials = torch.tensor(medians([rival(pipeline(split=[name])) for name in BY_HAND], TRIALS))
    dist.broadcast(trials, 0)
    best = BY_HAND[int(trials.argmin())]
    pipes = [
        pipeline(example=batch),
        pipeline(example=batch, schedule="auto"),
        pipeline(split=[best]),
    ]

    half, target = Half(copy.deepcopy(model), rank == 0), F.pad(ids[:, 1:], (0, 1), value=-100)
    schedule = Schedule1F1B(PipelineStage(half, rank, 2, torch.device("cpu")), MICROBATCHES, loss)
    peer = (
        lambda: schedule.step(target=target, return_outputs=False) if rank else schedule.step(ids),
        torch.optim.SGD(half.parameters(), lr=0.01),
    )
    times = medians([*map(rival, pipes), peer], TURNS)

    for pipe in pipes:
        if state := pipe.state_dict():
            torch.testing.assert_close(
                state["model.embed_tokens.weight"], half.body.embed_tokens.weight
            )
    dist.destroy_process_group()
    if rank == 0:
        print(*(pipe.split for pipe in pipes), pipes[1].report().schedule, file=sys.stderr)
        print(*times)


if __name__ == "__main__":
    main()
