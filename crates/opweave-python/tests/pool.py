"""Tests whose ranks are processes, each with a hash seed of its own.

Threads would share the very state that these tests are about. Importing torch takes seconds, so the
processes of one job serve all tests, until one leaves them stuck.
"""

import atexit
import functools
import importlib
import inspect
import operator
import os
import random
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Client, Listener, wait

from ranks import OPWEAVE

IS_A_RANK = "TEST_POOL" in os.environ
_pools = {}


def on_processes(ranks=2):
    """The test's body runs on each rank, with all generators seeded alike."""

    def decorate(test):
        @functools.wraps(test)
        def run(**parameters):
            if ranks not in _pools:
                _pools[ranks] = _Pool(ranks)
            # Parameters such as lambdas cannot be pickled, so they go by their place.
            places = _places(run, parameters)
            failures = _pools[ranks].run(test.__module__, test.__name__, places)
            if _pools[ranks].is_stuck:
                _pools.pop(ranks).close()
            assert not failures, failures[0]

        return run

    return decorate


def _tables(test):
    for mark in getattr(test, "pytestmark", ()):
        if mark.name == "parametrize":
            names, rows = mark.args
            yield ([names], [[row] for row in rows]) if isinstance(names, str) else (names, rows)


def _places(test, parameters):
    return [
        next(
            at
            for at, row in enumerate(rows)
            if all(map(operator.is_, row, map(parameters.get, names)))
        )
        for names, rows in _tables(test)
    ]


class _Pool:
    def __init__(self, ranks):
        self._folder = tempfile.TemporaryDirectory()
        address = f"{self._folder.name}/socket"
        seeded = ["sh", "-c", 'PYTHONHASHSEED=$((RANK + 1)) exec "$@"', "sh"]
        command = [*OPWEAVE, "run", "-n", str(ranks), "--", *seeded, sys.executable, __file__]
        settings = {"TEST_POOL": address, "OPWEAVE_STATE_DIR": self._folder.name}
        with Listener(address) as listener:
            self._job = subprocess.Popen(command, env=os.environ | settings, cwd=self._folder.name)
            self._ranks = [listener.accept() for _ in range(ranks)]
        atexit.register(self.close)

    def run(self, *call):
        for rank in self._ranks:
            rank.send(call)
        waiting, failures = list(self._ranks), []
        # After a failure, the other ranks may be waiting for the one that has given up.
        while waiting and (ready := wait(waiting, 5 if failures else None)):
            waiting = [rank for rank in waiting if rank not in ready]
            failures += filter(None, (rank.recv() for rank in ready))
        self.is_stuck = bool(waiting)
        return failures

    def close(self):
        self._job.terminate()
        self._job.wait()
        self._folder.cleanup()


def _serve():
    import numpy
    import torch

    with Client(os.environ["TEST_POOL"]) as tests:
        while True:
            module, name, places = tests.recv()
            try:
                test, parameters = getattr(importlib.import_module(module), name), {}
                for (names, rows), place in zip(_tables(test), places, strict=True):
                    parameters |= zip(names, rows[place], strict=True)
                for seed in (torch.manual_seed, random.seed, numpy.random.seed):
                    seed(0)
                inspect.unwrap(test)(**parameters)
            except BaseException:
                tests.send(f"on rank {os.environ['RANK']}: {traceback.format_exc()}")
            else:
                tests.send(None)


if __name__ == "__main__":
    _serve()
