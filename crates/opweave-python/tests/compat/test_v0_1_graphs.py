"""Graphs, plans and runs, as a program written against release 0.1 has them.

It has to keep passing as it is: add files for a new release, and edit no old one.
"""

import asyncio
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import opweave
import pytest
import torch


def on_two(worker):
    def rank(job):
        with job:
            return worker(job)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(rank, opweave.Job.threads(ranks=2)))


def relay(function):
    graph = opweave.Graph()
    first = graph.task("first", "A", function, takes_input=True)
    graph.output(graph.task(name="second", actor="B", function=lambda x: x, inputs=[first]))
    return graph.plan()


def test_a_graph_with_every_key():
    graph = opweave.Graph(actors=["A", "B"], transport="host", latency=0, memory_limit=8)
    graph.task("slow", "A", cost=5, memory=1, transport="host")
    graph.task("wanted", "A")
    graph.task("waiting", "B", inputs=["wanted"], cost=5)
    graph.task("a", "A", after=["slow", "wanted"], cost=0)
    graph.task("b", "B", after=["waiting"], cost=0)
    graph.collective("broadcast", ["a", "b"], root="b", transport="host")
    assert graph.tasks == ["slow", "wanted", "waiting", "a", "b"]
    assert (graph.plan().makespan, graph.plan(reorder=True).makespan) == (11, 6)

    Path("graph.json").write_text(graph.to_json())
    Path("plan.json").write_text(opweave.Graph.read(path="graph.json").plan().to_json())
    plan = opweave.Plan.read(path=Path("plan.json"))
    timeline = plan.timeline()
    assert isinstance(plan, opweave.Plan) and isinstance(timeline, opweave.Timeline)
    assert "A" in timeline.to_text(width=60) and "A" in str(timeline)
    assert "<svg" in timeline.to_svg() and json.loads(timeline.to_trace())


def test_a_named_schedule_is_bound_and_run():
    graph = opweave.Graph.pipeline(schedule="gpipe", ranks=2, microbatches=1, chunks=1)
    ran = []
    for name in graph.tasks:
        graph.bind(task=name, function=lambda *_, name=name: ran.append(name))
    plan = graph.plan()
    plan.bind(task="0B0", function=lambda *_: ran.append("last"))
    with opweave.Job.alone() as job, job.drive(plan) as caller:
        assert caller.call() is None
    assert ran == ["0F0", "1F0", "1B0", "last"]


def test_values():
    plain = {"key": [None, True, 3, 0.5, "text", (b"bytes",)]}
    with opweave.Job.alone() as job, job.drive(relay(lambda x: x)) as caller:
        assert caller.call(input=plain) == plain
        array, tensor = caller.call((np.arange(3), torch.ones(2, dtype=torch.bfloat16)))
    assert isinstance(array, np.ndarray) and array.tolist() == [0, 1, 2]
    assert torch.equal(tensor, torch.ones(2, dtype=torch.bfloat16))


def test_in_step_with_a_collective_and_a_timeline():
    graph = opweave.Graph()
    graph.output(*(graph.task(name, name, lambda x: x, takes_input=True) for name in "AB"))
    graph.collective(kind="all-reduce", tasks=["A", "B"], op="max")

    def worker(job):
        options = {"place": {"A": 1, "B": 0}, "in_flight": 2, "timeout": 120, "record": True}
        with job.in_step(plan=graph.plan(), **options) as run:
            assert isinstance(run, opweave.InStep) and job.world_size == 2
            largest = run.step(input=job.rank + 5)
            assert run.timeline().costed_graph().tasks == ["A", "B"]
        run.close()
        return largest

    assert on_two(worker) == [6, 6]


def test_driven_with_futures():
    async def awaited(future):
        return await future

    def worker(job):
        plan, place = relay(lambda x: 2 * x), {"A": 1, "B": 1}
        if job.rank == 1:
            return job.serve(plan=plan, place=place, in_flight=None, timeout=None, record=False)
        caller = job.drive(plan=plan, place=place, in_flight=4, timeout=120, record=True)
        first, second = caller.submit(input=1), caller.submit(2)
        assert isinstance(caller, opweave.Caller) and isinstance(first, opweave.Future)
        results = first.result(timeout=120), asyncio.run(awaited(second))
        assert isinstance(caller.timeline(), opweave.Timeline)
        caller.close()
        job.close()
        return results

    assert on_two(worker) == [(2, 4), None]


def test_a_step_fails_times_out_and_loses_its_peer():
    go = threading.Event()

    def worker(job):
        run = job.in_step(relay(lambda x: 1 // x), timeout=2 if job.rank else None)
        with pytest.raises(opweave.TaskError, match="ZeroDivisionError") as raised:
            run.step(0)
        assert (raised.value.task, raised.value.actor, raised.value.rank) == ("first", "A", 0)
        if job.rank == 0:
            assert isinstance(raised.value.__cause__, ZeroDivisionError)
            return go.wait(120) and run.step(1)
        with pytest.raises(opweave.WaitTimeout):
            run.step()
        go.set()
        resumed = run.resume()
        with pytest.raises(opweave.PeerError):
            run.step()
        return resumed

    assert on_two(worker) == [None, 1]


def test_processes_join():
    script = "import opweave; job = opweave.join(timeout=120); print(job.rank, job.world_size)"
    command = [sys.executable, "-m", "opweave", "run", "-n", "2", "--", sys.executable, "-c"]
    output = subprocess.run([*command, script], capture_output=True, text=True, check=True)
    assert sorted(output.stdout.splitlines()) == ["[0] 0 2", "[1] 1 2"]


def test_errors():
    graph = opweave.Graph()
    graph.task("a", "A", inputs=["b"])
    with pytest.raises(opweave.UsageError):
        graph.plan()
    graph.task("b", "B", inputs=["a"])
    with pytest.raises(opweave.PlanError):
        graph.plan()

    bases = {
        opweave.UsageError: [ValueError],
        opweave.PlanError: [],
        opweave.WaitTimeout: [TimeoutError],
        opweave.TaskError: [opweave.RunError],
        opweave.PeerError: [opweave.RunError],
        opweave.NoQueueError: [opweave.LaunchError],
        opweave.NoJobError: [opweave.LaunchError, LookupError],
        opweave.UnavailableError: [opweave.LaunchError],
    }
    for error, others in bases.items():
        assert all(issubclass(error, base) for base in [opweave.Error, Exception, *others])
    assert opweave.__version__[0].isdigit()
