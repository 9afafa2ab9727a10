"""Measures how reading each kind of file grows with its size: `files.py OPWEAVE`.

Prints a table, as docs/benchmarks.md says. Needs GNU time.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

RUNS = 3
RANKS = 16
OPWEAVE = str(Path(sys.argv[1]).resolve())


def output(command: str, given: str = "") -> str:
    return subprocess.check_output([OPWEAVE, *command.split()], input=given, text=True)


def graph(tasks: int) -> str:
    return output(f"pipeline 1f1b --ranks {RANKS} --microbatches {tasks // RANKS // 2}")


def plan(tasks: int) -> str:
    return output("plan - --json", graph(tasks))


def schedule(tasks: int) -> str:
    return output("plan - --csv - --csv-format compute_comms", graph(tasks))


def job(variables: int) -> str:
    env = {f"NAME_{n}": f"value {n}" for n in range(variables)}
    return json.dumps({"role": [{"command": ["true"], "env": env}]})


def settings(labels: int) -> str:
    return json.dumps({"kubernetes": {"labels": {f"key{n}": "a" for n in range(labels)}}})


def torchx(keys: int) -> str:
    return "[slurm]\n" + "".join(f"key{n} = value\n" for n in range(keys))


def queues(count: int) -> str:
    host = {"name": "p4d.24xlarge", "vcpus": 96, "memory_mib": 1132462, "gpus": 8}
    pool = {"name": "shared", "max_vcpus": 768, "instance_types": [host]}
    each = {"waiting_jobs": 1, "environments": [pool]}
    return json.dumps([{"name": f"gpu-{n}", "priority": n, **each} for n in range(count)])


def inline(value: Any) -> str:
    """A value as TOML on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(inline, value)) + "]"
    return json.dumps(value)


def block(value: Any, indent: str = "") -> str:
    """A value as indented YAML."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        return "".join(f"\n{indent}{key}: {block(item, inner)}" for key, item in value.items())
    if isinstance(value, list) and value:
        return "".join(f"\n{indent}- {block(item, inner)}" for item in value)
    return json.dumps(value)


def written_as(name: str, text: str) -> str:
    if name.endswith(".toml"):
        return "".join(f"{key} = {inline(item)}\n" for key, item in json.loads(text).items())
    return block(json.loads(text)) if name.endswith(".yaml") else text


def measure(command: str, name: str, text: str) -> str:
    """The least CPU time of the runs, and the peak memory."""
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(text)
        for _ in range(RUNS):
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            ran = subprocess.run(
                ["time", "-f", "%M", OPWEAVE, *command.format(name).split()],
                cwd=folder,
                env={"PATH": os.defpath, "HOME": folder},
                capture_output=True,
                check=True,
            )
            seconds.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    return f"{min(seconds) * 1000:,.0f} ms, {int(ran.stderr.split()[-1]) / 1024:.0f} MiB"


def each(stem: str) -> list[str]:
    return [f"{stem}.{ending}" for ending in ("json", "toml", "yaml")]


CASES: list[tuple[list[str], str, Callable[[int], str], int, str]] = [
    (each("job"), "run --dry-run {}", job, 1000, "variables"),
    (["opweave.toml"], "run --dry-run -- true", settings, 1000, "labels"),
    ([".torchxconfig"], "run --dry-run -- true", torchx, 1000, "keys"),
    (["queues.json", "queues.yaml"], "queues --from {}", queues, 200, "queues"),
    (each("graph"), "plan --json {}", graph, 2048, "tasks"),
    (each("plan"), "check {}", plan, 2048, "tasks"),
    (["schedule.csv"], "check {}", schedule, 2048, "tasks"),
]

print("| File | Command | Size | At that size | At ten times that |")
print("| --- | --- | --- | --- | --- |")
for names, command, make, size, unit in CASES:
    texts = [make(size), make(10 * size)]
    for name in names:
        cells = [measure(command, name, written_as(name, text)) for text in texts]
        row = [f"`{name}`", f"`{command.split()[0]}`", f"{size:,} {unit}", *cells]
        print(f"| {' | '.join(row)} |", flush=True)
