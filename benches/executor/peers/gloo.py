"""Prints the median time, in microseconds, of `echo` or `all-reduce` between two gloo ranks."""

import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist

WARM_UP = 50
ROUNDS = 300


def measure(rank: int, store: str, work: str, size: int) -> float:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    tensor = torch.zeros(size // 4, dtype=torch.float32)
    times = []
    for _ in range(WARM_UP + ROUNDS):
        start = time.perf_counter()
        if work == "all-reduce":
            dist.all_reduce(tensor)
        elif rank == 0:
            dist.send(tensor, 1)
            dist.recv(tensor, 1)
        else:
            dist.recv(tensor, 0)
            dist.send(tensor, 0)
        times.append(time.perf_counter() - start)
    dist.barrier()
    dist.destroy_process_group()
    return statistics.median(times[WARM_UP:]) * 1e6


def main() -> None:
    work, size = sys.argv[1], int(sys.argv[2])
    with tempfile.TemporaryDirectory() as folder:
        store = os.path.join(folder, "store")
        child = os.fork()
        if child == 0:
            measure(1, store, work, size)
            os._exit(0)
        print(measure(0, store, work, size))
        os.waitpid(child, 0)


if __name__ == "__main__":
    main()
