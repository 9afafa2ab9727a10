"""What a GPU has to show of the Python package. Each case is one rank's part.

Pipelines are compared with one process. On the CPU, `nccl` edges are emulated, which checks the
cases themselves and all of the path that is above the transport.
"""

import copy
import json
import os
import shutil
import signal
import threading
import time
from contextlib import nullcontext

import opweave
import torch
from opweave.torch import Pipeline
from place import DEVICE, ON_GPU, barrier, passed, synchronize
from torch import nn
from torch.nn import functional as F

# So many that the embedding's gradient goes apart from the small ones.
WORDS, WIDTH = 2100, 32


def slow_kernels(job):
    """A missing wait between streams gives wrong numbers, since the kernel before it is slow."""
    source, kept = torch.zeros(1 << 20, device=DEVICE), []

    def write():
        dawdle(0.05)
        return source.add_(1)

    def read(got):
        dawdle(0.05)
        kept.append(got.clone())
        # These get the memory that has just been freed.
        for _ in [torch.full_like(got, -1) for _ in range(3)]:
            dawdle(0.005)

    graph = opweave.Graph(transport="nccl")
    for number in range(3):
        graph.task(f"read{number}", "B", read, inputs=[graph.task(f"write{number}", "A", write)])
    side = torch.cuda.Stream() if ON_GPU else None
    with job.in_step(graph.plan(), place={"A": 0, "B": 1}) as run:
        for on_side in [(False, False), (True, False), (False, True), (True, True)]:
            synchronize()
            with torch.cuda.stream(side) if side and on_side[job.rank] else nullcontext():
                run.step()
    synchronize()
    assert [one.unique().tolist() for one in kept] == [[n + 1] for n in range(12 * job.rank)]


def reductions(job):
    nan = float("nan")
    given = torch.tensor([[1, nan, 3], [2, 5, nan]][job.rank], device=DEVICE)
    for op, wanted in [("max", [2, nan, nan]), ("min", [1, nan, nan]), ("avg", [1.5, nan, nan])]:
        with job.in_step(all_reduce(lambda: [given, given.bfloat16()], op)) as run:
            for got in run.step():
                assert got.device == given.device
                torch.testing.assert_close(got, got.new_tensor(wanted), equal_nan=True)


def tied_weights(job):
    train(job, ["3"])
    train(job, ["2", "3", "4"], schedule="zero-bubble-v")


def bfloat16(job):
    train(job, ["3"], dtype=torch.bfloat16, tolerance=0.1)


def autocast(job):
    train(job, ["3"], around=lambda: torch.autocast(DEVICE.type, torch.bfloat16), tolerance=0.1)


def compiled_block(job):
    # Triton needs a C compiler.
    backend = "inductor" if ON_GPU and shutil.which("cc") else "aot_eager"
    train(job, ["3"], prepare=lambda model: model[2].compile(backend=backend), shapes=[(8, 16)] * 3)
    return backend


def two_copies(job):
    train(job, [], data_parallel=2)


def measured(job):
    example = tuple(torch.zeros(2, 12, 16, dtype=torch.long))
    train(job, None, example=example, schedule="auto", memory="1GiB", record=True)


def full_memory(job):
    """torch's cache holds nearly all that is free whenever NCCL or a receive needs memory."""
    size = 1 << 30 if ON_GPU else 1 << 10

    def hoard():
        if ON_GPU:
            torch.cuda.empty_cache()
            barrier(job)
            free, _ = torch.cuda.mem_get_info()
            barrier(job)
            sharers = job.world_size if "NCCL_HOSTID" in os.environ else 1
            torch.empty((free - size // 2) // sharers, dtype=torch.uint8, device=DEVICE)
            barrier(job)
            assert torch.cuda.mem_get_info()[0] < size

    def ones():
        return torch.ones(size, dtype=torch.uint8, device=DEVICE)

    graph = opweave.Graph(transport="nccl")
    graph.output(graph.task("b", "B", lambda got: got, inputs=[graph.task("a", "A", ones)]))
    # In this order the members need a new communicator.
    for plan, wanted in [(graph.plan(), 1), (all_reduce(ones, "sum", "ba"), 2)]:
        hoard()
        with job.in_step(plan) as run:
            hoard()
            got = run.step()
        assert got is None or [int(one) for one in got.aminmax()] == [wanted, wanted]
        del got
    train(job, ["3"], before_each=hoard)
    if ON_GPU:
        torch.cuda.empty_cache()


def recorded_kernels(job):
    graph = opweave.Graph(transport="nccl")
    graph.task("a", "A", lambda: (dawdle(0.1), torch.ones(4, device=DEVICE))[1])
    graph.task("b", "B", lambda got: None, inputs=["a"])
    with job.in_step(graph.plan(), record=True) as run:
        run.step()
        run.step()
        events = json.loads(run.timeline().to_trace())["traceEvents"]
    [micros] = [event["dur"] for event in events if event["name"] == "a"]
    assert micros > 30_000, f"a kernel of about 100 ms was recorded as {micros} us"


def killed_peer(job):
    """Rank 0 dies with its send queued behind a kernel, and rank 1 waits in `item`. It is last."""

    def write():
        passed("killed_peer")
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGKILL)).start()
        dawdle(40)
        return torch.ones(1 << 20, device=DEVICE)

    graph = opweave.Graph(transport="nccl")
    graph.task("a", "A", write)
    graph.task("b", "B", lambda got: got.sum().item(), inputs=["a"])
    with job.in_step(graph.plan()) as run:
        try:
            barrier(job)
            run.step()
        except opweave.PeerError as error:
            assert "rank 0" in str(error), error
        else:
            raise AssertionError("the step did not fail")
    assert torch.ones(8, device=DEVICE).sum().item() == 8


def three_stages(job):
    train(job, ["2", "4"])


def three_copies(job):
    train(job, [], data_parallel=3)


def copies_of_a_pipeline(job):
    train(job, ["3"], data_parallel=2)
    train(job, ["2", "3", "4"], data_parallel=2, schedule="zero-bubble-v")


def train(
    job,
    split,
    dtype=torch.float32,
    tolerance=2e-3,
    shapes=((12, 16), (7, 5), (2, 33)),
    around=nullcontext,
    prepare=id,
    before_each=tuple,
    **options,
):
    """Steps, `evaluate` and the optimizer, on a transformer with tied weights."""
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, 64, 0.0, batch_first=True) for _ in range(4)]
    whole = nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS))
    whole[-1].weight = whole[0].weight
    model = copy.deepcopy(whole.to(dtype))
    prepare(model)
    whole.to(DEVICE)
    with Pipeline(model, split, loss, 4, device=DEVICE.type, job=job, **options) as pipe:
        settings = {"lr": 0.01, "momentum": 0.9}
        ours = pipe.optimizer(torch.optim.SGD, **settings)
        theirs = torch.optim.SGD(whole.parameters(), **settings)
        for shape in shapes:
            x, y = torch.randint(WORDS, (2, *shape))
            before_each()
            with around():
                expected, got = loss(whole(x.to(DEVICE)), y.to(DEVICE)), pipe.step(x, y)
            expected.backward()
            assert_near(got, expected, tolerance / 10, "the loss")
            for name, parameter in pipe.named_parameters():
                assert_near(parameter.grad, whole.get_parameter(name).grad, tolerance, name)
            for optimizer in (ours, theirs):
                optimizer.step()
                optimizer.zero_grad()
        before_each()
        with around(), torch.no_grad():
            expected = loss(whole(x.to(DEVICE)), y.to(DEVICE))
            assert_near(pipe.evaluate(x, y), expected, tolerance / 10, "the evaluated loss")
        if tolerance < 0.01:
            pipe.verify(x, y)
        for name, parameter in pipe.named_parameters():
            assert_near(parameter, whole.get_parameter(name), tolerance, f"the value of {name}")


def loss(logits, target):
    return F.cross_entropy(logits.flatten(0, 1).float(), target.flatten())


def assert_near(got, wanted, tolerance, what):
    got, wanted = (torch.as_tensor(one).detach().cpu().double() for one in (got, wanted))
    error = float((got - wanted).norm() / wanted.norm())
    assert error <= tolerance, f"{what} is off by {error:.2g} of its norm"


def all_reduce(function, op, order="ab"):
    graph = opweave.Graph(transport="nccl")
    graph.output(graph.task("a", "A", function), graph.task("b", "B", function))
    graph.collective("all-reduce", list(order), op=op)
    return graph.plan()


def dawdle(seconds):
    """Queues a kernel that takes about so long at 2 GHz."""
    if ON_GPU:
        torch.cuda._sleep(int(seconds * 2e9))
    else:
        time.sleep(seconds)
