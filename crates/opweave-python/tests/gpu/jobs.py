"""Starts the processes of the GPU tests, and ends those that outlast their time."""

import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
# The most seconds for one case, with the start of its processes.
LIMIT = 60
# NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
AS_IF_ON_TWO_HOSTS = {
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
}


class Result(NamedTuple):
    name: str
    # Why it has not passed.
    failure: str | None
    seconds: float = 0
    value: Any = None
    log: str = ""


def one_process(name, command, env, deadline):
    start = time.monotonic()
    if start >= deadline:
        return Result(name, "no time was left")
    with tempfile.TemporaryDirectory() as folder, started(command, env, Path(folder, "log")) as it:
        failure = wait([it], min(deadline, start + LIMIT))
        log = Path(folder, "log").read_text(errors="replace")
    return Result(name, failure, time.monotonic() - start, log=log)


def on_ranks(module, names, ranks, gpus, env, deadline):
    """A result for each name. They share their processes, until one fails."""
    names = list(names)
    while names and time.monotonic() < deadline:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            logs = [Path(folder, str(rank)) for rank in range(ranks)]
            command = [sys.executable, "-X", "faulthandler", HERE / "place.py", module, *names]
            each = zip(environments(ranks, gpus, folder), logs, strict=True)
            processes = [stack.enter_context(started(command, env | own, log)) for own, log in each]
            while names:
                name, start = names.pop(0), time.monotonic()
                until = min(deadline, start + LIMIT)
                failure, value = outcome(name, processes, logs, until)
                if not failure and not names:
                    failure = wait(processes, until, may_be_killed=name == "killed_peer")
                log = "".join(tail(log, f"[{log.name}] ") for log in logs) if failure else ""
                yield Result(name, failure, time.monotonic() - start, value, log)
                if failure:
                    break
    yield from (Result(name, "no time was left") for name in names)


def environments(ranks, gpus, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    common = {
        "WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "OPWEAVE_PORT": port,
        "OPWEAVE_JOB_TOKEN": secrets.token_hex(),
        "TORCH_STORE": f"{folder}/store",
    }
    for rank in range(ranks):
        shared = AS_IF_ON_TWO_HOSTS | {"NCCL_HOSTID": f"rank-{rank}", "LOCAL_RANK": "0"}
        yield common | {"RANK": str(rank)} | (shared if gpus < ranks else {"LOCAL_RANK": str(rank)})


def outcome(name, processes, logs, deadline):
    """Waits until all ranks have passed `name`. Returns why they have not, and rank 0's value."""
    while True:
        codes = [process.poll() for process in processes]
        texts = (log.read_text(errors="replace") for log in logs)
        found = [re.search(rf"^passed {name} (.*)\n", text, re.MULTILINE) for text in texts]
        if all(found):
            return None, json.loads(found[0][1])
        for rank, code in enumerate(codes):
            if code is not None and not found[rank]:
                # The others may have the cause to tell.
                time.sleep(0.5)
                return f"rank {rank} ended with code {code}", None
        if time.monotonic() > deadline:
            for process in processes:
                # Python then shows where each thread is.
                process.send_signal(signal.SIGSEGV)
            time.sleep(0.5)
            return "it took too long", None
        time.sleep(0.02)


def wait(processes, deadline, may_be_killed=False):
    for process in processes:
        try:
            code = process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return "it did not end in time"
        if code != 0 and not (may_be_killed and code == -signal.SIGKILL):
            return f"it ended with code {code}"
    return None


@contextmanager
def started(command, env, log):
    with log.open("w") as file:
        process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file, process_group=0
        )
    try:
        yield process
    finally:
        # With its own children. One that is stuck in the driver is not waited for.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)


def tail(log, prefix):
    lines = [line for line in log.read_text(errors="replace").splitlines() if line]
    return "".join(f"{prefix}{line}\n" for line in lines[-60:])
