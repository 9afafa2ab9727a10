"""`copies.py WIDTH PEER`: the median step of two copies, in milliseconds, in opweave and the peer.

`ddp` takes two ranks, and the pipelines four. The third figure is this rank's share of its stage's
optimizer state.
"""

import copy
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from opweave.torch import Pipeline
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW

COPIES, MICROBATCHES, TURNS, STEPS, WARM_UP = 2, 4, 5, 7, 2
# With the default `eps`, Adam would turn a gradient that is only rounding into a full step.
ADAM = {"lr": 1e-4, "eps": 1e-4}

# A whole step, and its optimizer.
Rival = tuple[Callable[[], object], torch.optim.Optimizer]


def loss(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def stepping(backward: Callable[[], object], optimizer: torch.optim.Optimizer) -> Rival:
    def step() -> None:
        optimizer.zero_grad()
        backward()
        optimizer.step()

    return step, optimizer


def ddp(model: nn.Sequential, x: torch.Tensor, y: torch.Tensor) -> Rival:
    whole = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return stepping(lambda: loss(whole(x), y).backward(), AdamW(whole.parameters(), **ADAM))


def pipelining(model: nn.Sequential, x: torch.Tensor, y: torch.Tensor) -> Rival:
    stages, stage = 2, dist.get_rank() // COPIES
    mesh = init_device_mesh("cpu", (stages, COPIES), mesh_dim_names=("stages", "copies"))
    part = model[3:] if stage else model[:3]
    # Given an example, a stage makes no pass of its own, which DDP would take for a step.
    rows = len(x) // MICROBATCHES
    hidden = model[:3](x[:rows]).detach().requires_grad_()
    given = hidden if stage else x[:rows]
    example = {"input_args": given, "output_args": part(given)}
    part = DistributedDataParallel(part, process_group=mesh.get_group("copies"))
    group, cpu = mesh.get_group("stages"), torch.device("cpu")
    step = Schedule1F1B(
        PipelineStage(part, stage, stages, cpu, group=group, **example), MICROBATCHES, loss
    ).step
    return stepping(
        lambda: step(target=y, return_outputs=False) if stage else step(x),
        AdamW(part.parameters(), **ADAM),
    )


def deepspeeds(model: nn.Sequential, x: torch.Tensor, y: torch.Tensor) -> Rival:
    os.environ["DS_ACCELERATOR"] = "cpu"
    # It builds its all-reduce over shared memory with the ninja that it has installed.
    os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)
    import deepspeed

    deepspeed.init_distributed("gloo")
    part = deepspeed.PipelineModule(list(model), 2, loss_fn=loss, partition_method="uniform")
    optimizer = AdamW(part.parameters(), **ADAM)
    config = {
        "train_micro_batch_size_per_gpu": len(x) // MICROBATCHES,
        "gradient_accumulation_steps": MICROBATCHES,
        "gradient_clipping": 0,
    }
    engine, *_ = deepspeed.initialize(model=part, optimizer=optimizer, config=config)
    parts = list(zip(x.chunk(MICROBATCHES), y.chunk(MICROBATCHES), strict=True))
    return lambda: engine.train_batch(iter(parts)), optimizer


def main() -> None:
    torch.manual_seed(0)
    width = int(sys.argv[1])
    layers = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True)
        for _ in range(4)
    ]
    model = nn.Sequential(nn.Embedding(256, width), *layers, nn.Linear(width, 256))
    x, y = torch.randint(256, (2, 32 * 128 // width, 64))
    dist.init_process_group("gloo")
    own = dist.get_rank() % COPIES
    peer = {"ddp": ddp, "pipelining": pipelining, "deepspeed": deepspeeds}[sys.argv[2]]
    theirs = peer(copy.deepcopy(model), x.chunk(COPIES)[own], y.chunk(COPIES)[own])
    split, microbatches = ([], 1) if peer is ddp else (["3"], MICROBATCHES)
    pipe = Pipeline(model, split, loss, microbatches, data_parallel=COPIES)
    rivals = [stepping(lambda: pipe.step(x, y), pipe.optimizer(AdamW, **ADAM)), theirs]

    times: list[list[float]] = [[], []]
    for _ in range(TURNS):
        for (step, _), taken in zip(rivals, times, strict=True):
            dist.barrier()
            for number in range(STEPS):
                start = time.perf_counter()
                step()
                if number >= WARM_UP:
                    taken.append(time.perf_counter() - start)

    weights = (optimizer.param_groups[0]["params"] for _, optimizer in rivals)
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
    dist.destroy_process_group()
    ours, whole = (sum(one["exp_avg"].numel() for one in it.state.values()) for _, it in rivals)
    if pipe.rank == 0:
        print(*(statistics.median(taken) * 1e3 for taken in times), ours / whole)


if __name__ == "__main__":
    main()
