"""On two ranks: the predicted and the real step in milliseconds, and then the predicted and the
real peak in MiB of the rank where they differ most. The real peak is from torch's profiler."""

import gc
import math
import statistics
import sys
import time

import architectures
import opweave
import torch
from opweave.torch import Pipeline
from torch.profiler import ProfilerActivity, profile

RUNS, STEPS, WARM_UP = 5, 5, 3

# What was predicted, and what was found.
Pair = tuple[float, float]


def run(name: str, schedule: str, memory: str | None = None) -> tuple[Pair, list[Pair]]:
    torch.manual_seed(0)
    model, batch = getattr(architectures, name)()
    count = architectures.MICROBATCHES
    pipe = Pipeline(model, microbatches=count, schedule=schedule, example=batch, memory=memory)
    optimizer = pipe.optimizer(torch.optim.AdamW)

    times = []
    for _ in range(WARM_UP + STEPS):
        optimizer.zero_grad()
        pipe._group.gather(None)
        start = time.perf_counter()
        pipe.step(batch)
        times.append(time.perf_counter() - start)
        optimizer.step()

    optimizer.zero_grad()
    gc.collect()
    states = [one for state in optimizer.state.values() for one in state.values()]
    tensors = {*pipe.parameters(), *model.buffers(), *states, *batch.values()}
    held = peak = sum(one.nbytes for one in tensors)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        pipe.step(batch)
        optimizer.step()
    events = (one for one in profiler.profiler.kineto_results.events() if one.name() == "[memory]")
    for event in sorted(events, key=lambda one: one.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)

    report = pipe.report()
    peaks: list[Pair] = list(zip(report.peak_memory, pipe._group.gather(peak), strict=True))
    return (report.step_time, statistics.median(times[WARM_UP:])), peaks


def main() -> None:
    runs = [run(*sys.argv[1:]) for _ in range(RUNS)]
    steps = sorted((step for step, _ in runs), key=lambda pair: pair[0] / pair[1])
    peaks = [pair for _, pairs in runs for pair in pairs]
    worst = max(peaks, key=lambda pair: abs(math.log(pair[0] / pair[1])))
    if opweave.join().rank == 0:
        print(
            "each run's ratio:", *(f"{one / other:.2f}," for one, other in steps), file=sys.stderr
        )
        print(*(time * 1e3 for time in steps[RUNS // 2]), *(amount / 2**20 for amount in worst))


if __name__ == "__main__":
    main()
