"""Prints the seconds that PyTorch takes to add sends and receives to a pipeline.

The graph file has one stage on each rank, and names its tasks as PyTorch does.
"""

import json
import statistics
import sys
import time
from typing import Any

from torch.distributed.pipelining.schedules import _Action, _add_send_recv


def seconds_for(orders: list[list[Any]]) -> float:
    # The pass empties the lists that it is given.
    computes = {rank: list(order) for rank, order in enumerate(orders)}
    began = time.perf_counter()
    schedule = _add_send_recv(computes, lambda stage: stage, len(orders))
    seconds = time.perf_counter() - began
    if sum(map(len, schedule.values())) <= sum(map(len, orders)):
        sys.exit("PyTorch added no transfers")
    return seconds


def main() -> None:
    with open(sys.argv[1], encoding="utf-8") as file:
        graph = json.load(file)
    orders: dict[str, list[Any]] = {actor: [] for actor in graph["actors"]}
    for task in graph["tasks"]:
        orders[task["actor"]].append(_Action.from_str(task["name"]))
    print(statistics.median(seconds_for(list(orders.values())) for _ in range(5)))


if __name__ == "__main__":
    main()
