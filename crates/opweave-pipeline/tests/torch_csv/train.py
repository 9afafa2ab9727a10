"""Runs one step with each schedule file of a folder on two ranks, and compares the gradients
with those of the unsplit model. Prints each file that passes."""

import copy
import re
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import _PipelineScheduleRuntime
from torch.nn.functional import mse_loss

RANKS, MICROBATCHES = 2, 5


def step(rank, file):
    rows = file.read_text().splitlines()
    stages = [sorted({int(s) for s in re.findall(r"(\d+)F\d", row)}) for row in rows]
    count = sum(map(len, stages))
    torch.manual_seed(0)
    whole = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(count)))
    split = copy.deepcopy(whole)
    x, y = torch.randn(2, 2 * MICROBATCHES, 4)
    mse_loss(whole(x), y).backward()

    own = [PipelineStage(split[s], s, count, torch.device("cpu")) for s in stages[rank]]
    schedule = _PipelineScheduleRuntime(own, MICROBATCHES, loss_fn=mse_loss)
    schedule._load_csv(str(file), format=file.suffixes[-2][1:])
    schedule.step(*([x] if rank == 0 else []), target=y if count - 1 in stages[rank] else None)
    for s in stages[rank]:
        torch.testing.assert_close(split[s].weight.grad, whole[s].weight.grad, msg=file.name)


def work(rank, folder):
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=120), RANKS, rank)
    for file in sorted(folder.glob("*.csv")):
        step(rank, file)
        dist.barrier()
        if rank == 0:
            print(file.name, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, (Path(sys.argv[1]),), RANKS, start_method="fork")
