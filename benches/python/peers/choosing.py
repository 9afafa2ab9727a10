"""On two ranks: a Llama's step in milliseconds with the split that opweave chooses, with the order
too, with the best split by hand, and in PyTorch's pipelining with as many layers on each rank."""

import copy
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

TURNS, WARM_UP = 25, 4
# Any earlier cut leaves the second rank more than two thirds of the work.
BY_HAND = [*(f"model.layers.{at}" for at in range(8, 12)), "model.norm"]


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


def main() -> None:
    torch.manual_seed(0)
    model, batch = llama()
    ids = batch["input_ids"]
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    def ours(**options: Any) -> tuple[Callable[[], Any], torch.optim.Optimizer]:
        pipe = Pipeline(copy.deepcopy(model), microbatches=MICROBATCHES, **options)
        pipes.append(pipe)
        return lambda: pipe.step(batch), torch.optim.SGD(pipe.parameters(), lr=0.01)

    def loss(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(logits.flatten(0, 1), target.flatten())

    pipes: list[Pipeline] = []
    half, target = Half(copy.deepcopy(model), rank == 0), F.pad(ids[:, 1:], (0, 1), value=-100)
    peer = Schedule1F1B(PipelineStage(half, rank, 2, torch.device("cpu")), MICROBATCHES, loss)
    rivals = [
        ours(example=batch),
        ours(example=batch, schedule="auto"),
        *(ours(split=[name]) for name in BY_HAND),
        (
            lambda: peer.step(target=target, return_outputs=False) if rank else peer.step(ids),
            torch.optim.SGD(half.parameters(), lr=0.01),
        ),
    ]

    times: list[list[float]] = [[] for _ in rivals]
    for _ in range(TURNS):
        for (step, optimizer), taken in zip(rivals, times, strict=True):
            dist.barrier()
            start = time.perf_counter()
            optimizer.zero_grad()
            step()
            optimizer.step()
            dist.barrier()
            taken.append(time.perf_counter() - start)

    for pipe in pipes:
        if (state := pipe.state_dict()) and rank == 0:
            torch.testing.assert_close(
                state["model.embed_tokens.weight"], half.body.embed_tokens.weight
            )
    dist.destroy_process_group()
    if rank == 0:
        chosen, auto, *by_hand, theirs = (statistics.median(one[WARM_UP:]) * 1e3 for one in times)
        for pipe, median in zip(pipes, (chosen, auto, *by_hand), strict=True):
            print(pipe.split, f"{median:.0f} ms", file=sys.stderr)
        print(chosen, auto, min(by_hand), theirs)


if __name__ == "__main__":
    main()
