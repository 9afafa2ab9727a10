"""On two ranks: the predicted and the real step in milliseconds, and then the predicted and the
real peak in MiB of the rank where they differ most. The real peak is from torch's profiler."""

import gc
import statistics
import sys
import time

import architectures
import opweave
import torch
from opweave.torch import Pipeline
from torch.profiler import ProfilerActivity, profile

STEPS, WARM_UP = 12, 4


def main() -> None:
    torch.manual_seed(0)
    model, batch = getattr(architectures, sys.argv[1])()
    schedule, memory = sys.argv[2], next(iter(sys.argv[3:]), None)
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
    held = peak = sum(one.nbytes for one in (*pipe.parameters(), *model.buffers(), *states))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        pipe.step(batch)
        optimizer.step()
    events = (one for one in profiler.profiler.kineto_results.events() if one.name() == "[memory]")
    for event in sorted(events, key=lambda one: one.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)

    report = pipe.report()
    peaks = list(zip(report.peak_memory, pipe._group.gather(peak), strict=True))
    if opweave.join().rank == 0:
        worst = max(peaks, key=lambda pair: abs(pair[0] / pair[1] - 1))
        print(report, peaks, sep="\n")
        step = statistics.median(times[WARM_UP:])
        print(report.step_time * 1e3, step * 1e3, *(amount / 2**20 for amount in worst))


if __name__ == "__main__":
    main()
