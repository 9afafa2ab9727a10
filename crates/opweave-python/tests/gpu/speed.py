"""Times opweave beside PyTorch's own, on two ranks. Each gives rows of a name and both times.

The two take turns in one process, and each time is the median of its rounds. A round begins with
both GPUs idle and ends when this rank's is idle again.
"""

import atexit
import copy
import functools
import os
import statistics
import time

import opweave
import torch
import torch.distributed as dist
from cases import all_reduce as all_reduce_plan
from cases import assert_near, loss
from opweave.torch import Pipeline
from place import DEVICE, ON_GPU, barrier, synchronize
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

SIZES = [4 << 10, 4 << 20, 64 << 20] if ON_GPU else [4 << 10]
ROUNDS = 7 if ON_GPU else 1
# A round is repeated calls, up to about so many seconds.
ROUND = 0.1 if ON_GPU else 0


def round_trip(job):
    def row(size):
        data = torch.ones(size // 4, device=DEVICE)
        graph = opweave.Graph(transport="nccl")
        graph.task("out", "A", lambda: data)
        graph.task("back", "B", lambda got: got, inputs=["out"])
        graph.task("home", "A", lambda got: None, inputs=["back"])

        def theirs():
            for call in [dist.recv, dist.send] if job.rank else [dist.send, dist.recv]:
                call(data, 1 - job.rank)

        with job.in_step(graph.plan()) as run:
            return [f"round trip, {size >> 10} KiB", *compare(job, run.step, theirs)]

    return [row(size) for size in SIZES]


def all_reduce(job):
    def row(size):
        data = torch.zeros(size // 4, device=DEVICE)
        with job.in_step(all_reduce_plan(lambda: data, "sum")) as run:
            times = compare(job, run.step, lambda: dist.all_reduce(data))
        return [f"all-reduce, {size >> 10} KiB", *times]

    return [row(size) for size in SIZES]


def transformer_step(job):
    """1F1B with 8 microbatches. Both must come to the same gradients."""
    width, depth, words, rows, length = (1024, 8, 8192, 32, 512) if ON_GPU else (64, 2, 50, 8, 4)
    torch.manual_seed(0)
    layers = [
        nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True)
        for _ in range(depth)
    ]
    model = nn.Sequential(nn.Embedding(words, width), *layers, nn.Linear(width, words))
    dtype, cut = torch.bfloat16 if ON_GPU else torch.float32, 1 + depth // 2
    model.to(DEVICE, dtype)
    x, y = torch.randint(words, (2, rows, length)).to(DEVICE)

    part = copy.deepcopy(model[cut:] if job.rank else model[:cut])
    # Without examples, the stages would pickle their shapes, which needs NumPy.
    between = torch.empty(rows // 8, length, width, device=DEVICE, dtype=dtype, requires_grad=True)
    given = between if job.rank else x[: rows // 8]
    examples = {"input_args": (given,), "output_args": (part(given),)}
    join_torch(job)
    schedule = Schedule1F1B(PipelineStage(part, job.rank, 2, DEVICE, **examples), 8, loss)

    def theirs():
        part.zero_grad()
        if job.rank:
            schedule.step(target=y, return_outputs=False)
        else:
            schedule.step(x, return_outputs=False)

    with Pipeline(model, [str(cut)], loss, 8, device=DEVICE.type, job=job) as pipe:

        def ours():
            model.zero_grad()
            pipe.step(x, y)

        times = compare(job, ours, theirs)
        for name, parameter in part.named_parameters():
            assert_near(model.get_parameter(name).grad, parameter.grad, 0.1, name)
    return [[f"step, {depth} layers of {width}, {rows} x {length} tokens", *times]]


def compare(job, *calls):
    """The seconds that each of `calls` takes."""
    join_torch(job)

    def timed(call, count):
        barrier(job)
        start = time.perf_counter()
        for _ in range(count):
            call()
            synchronize()
        return (time.perf_counter() - start) / count

    # The first calls connect, and a pipeline's first steps check the model.
    for call in calls:
        timed(call, 3)
    slowest = torch.tensor(max(timed(call, 1) for call in calls), device=DEVICE)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    count = max(1, int(ROUND / float(slowest)))
    rounds = [[timed(call, count) for call in calls] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


@functools.cache
def join_torch(job):
    store = dist.FileStore(os.environ["TORCH_STORE"], 2)
    dist.init_process_group("nccl" if ON_GPU else "gloo", store=store, rank=job.rank, world_size=2)
    atexit.register(dist.destroy_process_group)
