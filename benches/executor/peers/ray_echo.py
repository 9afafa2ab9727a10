"""Prints the median round trip, in microseconds, from a driver through one compiled Ray actor.

The message is `bytes`, which Ray carries faster than a NumPy array. Run it without a network.
"""

import os
import signal
import statistics
import sys
import time

import ray
from ray.dag import InputNode

WARM_UP = 300
ROUNDS = 3000
TIME_LIMIT_S = 120


class Echo:
    def echo(self, message: bytes) -> bytes:
        return message


def main() -> None:
    signal.alarm(TIME_LIMIT_S)
    ray.init(
        address="local",
        num_gpus=0,
        resources={"TPU": 0},
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        logging_level="ERROR",
        log_to_driver=False,
    )
    actor = ray.remote(Echo).remote()
    with InputNode() as node:
        graph = actor.echo.bind(node).experimental_compile()

    message = os.urandom(int(sys.argv[1]))
    assert ray.get(graph.execute(message)) == message
    times = []
    for _ in range(WARM_UP + ROUNDS):
        start = time.perf_counter()
        ray.get(graph.execute(message))
        times.append(time.perf_counter() - start)
    print(statistics.median(times[WARM_UP:]) * 1e6, flush=True)

    # An orderly teardown waits for the actor, and sometimes for ever.
    graph.teardown(kill_actors=True)
    ray.shutdown()


if __name__ == "__main__":
    main()
