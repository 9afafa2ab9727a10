"""One rank of the GPU tests: where it computes, and how it tells `run` what has passed."""

import functools
import importlib
import json
import os
import sys

import opweave
import torch
from opweave.torch._group import Group

ON_GPU = os.environ.get("OPWEAVE_NCCL") != "emulate"
DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if ON_GPU else "cpu")


def passed(name, result=None):
    os.write(1, f"\npassed {name} {json.dumps(result)}\n".encode())


def synchronize():
    if ON_GPU:
        torch.cuda.synchronize()


@functools.cache
def _group(job):
    return Group(job, None, 1, "host")


def barrier(job):
    _group(job).gather(None)


def main(module, *names):
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    else:
        # A pipeline on the CPU would choose the host's transports.
        start = Group.__init__
        Group.__init__ = lambda self, *given: start(self, *given[:-1], "nccl")
    cases, job = importlib.import_module(module), opweave.join()
    for name in names:
        passed(name, getattr(cases, name)(job))


if __name__ == "__main__":
    main(*sys.argv[1:])
