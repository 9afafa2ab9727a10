"""Kills a process that saves without a pause, so many times, and resumes after each.

Its ranks are threads, and it is forked, so that a round needs no import of torch. Prints how many
resumes found a whole checkpoint, and how many kills cut a save short.
"""

import itertools
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import safetensors.torch  # noqa: F401
import torch
from opweave.torch import Pipeline
from ranks import as_threads
from torch import nn


def resume_and_save(job, told):
    pipe = Pipeline(
        nn.Sequential(*(nn.Linear(128, 128) for _ in range(4))), job=job, data_parallel=2
    )
    optimizer = pipe.optimizer(torch.optim.SGD, lr=1.0, momentum=1e-30)
    start = (pipe.load("ckpt", optimizer) or {"step": 0})["step"]
    # Every number says which step it is of.
    found = [*pipe.parameters(), *(one["momentum_buffer"] for one in optimizer.state.values())]
    assert not start or (len(found) == 8 and all((one == start).all() for one in found))
    for step in itertools.count(start + 1):
        for parameter in pipe.parameters():
            parameter.data.fill_(2 * step)
            parameter.grad = torch.full_like(parameter, step)
        optimizer.step()
        pipe.save("ckpt", optimizer, step=step)
        if job.rank == 0:
            os.write(told, f"{start} {step}\n".encode())


def main():
    # This imports much that each child would otherwise.
    torch.optim.SGD([torch.ones(1)]).step()
    resumed = cut_short = saved = 0
    for _ in range(int(sys.argv[1]) + 1):
        ours, theirs = os.pipe()
        if not (child := os.fork()):
            try:
                as_threads(4, lambda job, told=theirs: resume_and_save(job, told))
            finally:
                traceback.print_exc()
                os._exit(1)
        os.close(theirs)
        with os.fdopen(ours) as lines:
            start, _ = map(int, lines.readline().split())
            began = time.monotonic()
            last = lines.readline()
            time.sleep(random.uniform(0, time.monotonic() - began))
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            assert start >= saved, f"step {saved} was saved, but {start} was resumed"
            saved = int([last, *lines][-1].split()[1])
        resumed += start > 0
        cut_short += any(Path("ckpt").glob(".*"))
    print(resumed, cut_short)


if __name__ == "__main__":
    random.seed(0)
    main()
