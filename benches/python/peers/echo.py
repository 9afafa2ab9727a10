"""On two ranks: prints the median round trip, in microseconds, through one Python task."""

import os
import statistics
import sys
import time

import opweave

WARM_UP = 300
ROUNDS = 3000


def echo(message: bytes) -> bytes:
    return message


def main() -> None:
    graph = opweave.Graph()
    graph.output(graph.task("echo", "server", echo, takes_input=True))
    job = opweave.join()
    if job.rank == 1:
        job.serve(graph.plan(), place={"server": 1})
        return

    message = os.urandom(int(sys.argv[1]))
    times = []
    with job.drive(graph.plan(), place={"server": 1}) as caller:
        assert caller.call(message) == message
        for _ in range(WARM_UP + ROUNDS):
            start = time.perf_counter()
            caller.call(message)
            times.append(time.perf_counter() - start)
    print(statistics.median(times[WARM_UP:]) * 1e6)


if __name__ == "__main__":
    main()
