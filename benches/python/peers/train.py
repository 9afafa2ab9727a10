"""On two ranks: prints the median training step, in milliseconds, of opweave and of PyTorch."""

import copy
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from opweave.torch import Pipeline
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional as F

MICROBATCHES = 8
TURNS = 5
WARM_UP = 2

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
# The model, the first module of its second stage, a batch, its loss, and the steps in a turn.
Task = tuple[nn.Sequential, int, torch.Tensor, torch.Tensor, Loss, int]


def mlp() -> Task:
    layers = [layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.ReLU())]
    return nn.Sequential(*layers[:-1]), 4, torch.randn(32, 64), torch.randn(32, 64), F.mse_loss, 40


def transformer() -> Task:
    def loss(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(logits.flatten(0, 1), target.flatten())

    layers = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(256, 128), *layers, nn.Linear(128, 256))
    x, y = torch.randint(256, (2, 32, 64))
    return model, 3, x, y, loss, 7


def main() -> None:
    torch.manual_seed(0)
    model, cut, x, y, loss, steps = {"mlp": mlp, "transformer": transformer}[sys.argv[1]]()
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    part = copy.deepcopy(model[cut:] if rank else model[:cut])
    schedule = Schedule1F1B(PipelineStage(part, rank, 2, torch.device("cpu")), MICROBATCHES, loss)
    pipe = Pipeline(model, split=[str(cut)], loss=loss, microbatches=MICROBATCHES)
    rivals = [
        (lambda: pipe.step(x, y), torch.optim.SGD(pipe.parameters(), lr=0.01)),
        (
            lambda: schedule.step(target=y, return_outputs=False) if rank else schedule.step(x),
            torch.optim.SGD(part.parameters(), lr=0.01),
        ),
    ]

    times: list[list[float]] = [[], []]
    for _ in range(TURNS):
        for (step, optimizer), taken in zip(rivals, times, strict=True):
            dist.barrier()
            for number in range(steps):
                start = time.perf_counter()
                optimizer.zero_grad()
                step()
                optimizer.step()
                if number >= WARM_UP:
                    taken.append(time.perf_counter() - start)

    torch.testing.assert_close(list(pipe.parameters()), list(part.parameters()))
    dist.destroy_process_group()
    if rank == 0:
        print(*(statistics.median(taken) * 1e3 for taken in times))


if __name__ == "__main__":
    main()
