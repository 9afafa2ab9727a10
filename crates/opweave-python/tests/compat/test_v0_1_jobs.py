"""Queues and jobs, as a program written against release 0.1 has them.

It has to keep passing as it is: add files for a new release, and edit no old one.
"""

from datetime import timedelta
from pathlib import Path

import opweave
import pytest
from opweave import Environment, InstanceType, JobQueue, JobSpec, Mount, Queues, Role


def queue(name, gpus, used):
    host = InstanceType(
        "host", vcpus=96, memory_mib=1 << 20, gpus=gpus, devices={"efa": 4}, hosts=None
    )
    pool = Environment(
        name,
        max_vcpus=960,
        used_vcpus=used,
        enabled=True,
        disabled_reason=None,
        multi_node=True,
        shared=False,
        instance_types=[host],
        unknown_types=[],
    )
    return JobQueue(
        name,
        region="us-east-1",
        enabled=True,
        disabled_reason=None,
        priority=1,
        waiting_jobs=0,
        waiting_vcpus=0,
        blocked=None,
        environments=[pool],
    )


def names(queues):
    return [one.name for one in queues]


def test_selecting():
    queues = Queues([queue("gpu-a", 8, 864), queue("gpu-b", 8, 96), queue("cpu", 0, 0)])
    fitting = queues.get_matching(pattern="gpu-*").filter_resource(
        replicas=2, cpus=8, memory="64GiB", gpus=8, instance_type="host", devices={"efa": 1}
    )
    assert names(fitting.order_by(order="free-capacity")) == ["gpu-b", "gpu-a"]
    assert names(fitting.order_by("name", reverse=True)[:1]) == ["gpu-b"]
    assert fitting.order_by().best().environments[0].instance_types[0].gpus == 8
    assert (len(fitting), fitting[0].priority, fitting.warnings) == (2, 1, [])
    [dropped] = fitting.dropped
    assert isinstance(dropped, opweave.Dropped)
    assert dropped.name == "cpu" and dropped.stage and dropped.reason
    assert names(queues.then(selector=lambda all: all[-1:])) == ["cpu"]
    with pytest.raises(opweave.NoQueueError):
        queues.filter_resource(job=JobSpec(Role(["true"], gpus=16))).best()

    Path("queues.json").write_text(queues.to_json())
    assert names(Queues.read(path="queues.json")) == ["cpu", "gpu-a", "gpu-b"]
    assert names(opweave.queues(pattern="l*", on="local", regions=[])) == ["local"]


def test_a_job_with_every_key():
    role = Role(
        command=["python", Path("train.py")],
        name="trainer",
        replicas=2,
        image="trainer:1",
        workdir="/app",
        env={"MODE": "fast"},
        secret_env=["TOKEN"],
        cpus=0.5,
        memory="2GiB",
        gpus=1,
        instance_type="p4d.24xlarge",
        devices={"efa": 4},
        mounts=[Mount(source="data", target="/data", read_only=True)],
    )
    job = JobSpec(
        roles=[role],
        name="train",
        on="aws-batch",
        queue="gpu-*",
        retries=1,
        timeout=timedelta(hours=12),
        pending_timeout="10m",
        grace=30,
        settings={"aws-batch": {"share_id": "research"}},
    )
    Path("job.json").write_text(job.to_json())
    read = JobSpec.read(path="job.json")
    assert (read.name, read.on, read.queue, read.retries) == ("train", "aws-batch", "gpu-*", 1)
    assert (read.timeout, read.pending_timeout, read.grace) == ("12h", "10m", "30s")
    assert read.settings == job.settings
    assert (read.roles[0].command, read.roles[0].mounts) == (["python", "train.py"], role.mounts)


def test_running(capsys):
    job = JobSpec(Role(["sh", "-c", "echo hello"]), name="greet", on="local")
    assert "hello" in opweave.dry_run(job=job)
    status = opweave.run(job=job)
    assert isinstance(status, opweave.Status) and status.id in str(status)
    assert (status.name, status.state, status.queue) == ("greet", "succeeded", "local")
    assert status.done and status.succeeded and status.attempt == 1
    assert capsys.readouterr().out == "hello\n"


def test_following_a_job_that_fails():
    handle = opweave.launch(job=JobSpec(Role(["sh", "-c", "printf x >&2; exit 3"])))
    status = list(handle.changes())[-1]
    assert isinstance(handle, opweave.JobHandle)
    assert (status.reason, status.exit_code, status.failed_rank) == ("exited", 3, 0)
    assert status.message and status == handle.follow() == handle.wait() == handle.poll()
    [chunk] = handle.logs(rank=0, follow=True)
    assert isinstance(chunk, opweave.LogChunk)
    assert (chunk.rank, chunk.stream, chunk.data) == (0, "stderr", b"x")


def test_detaching():
    launched = opweave.launch(JobSpec(Role(["sleep", "999"])), detach=True)
    handle = opweave.attach(job=launched.id)
    try:
        with pytest.raises(opweave.WaitTimeout):
            handle.wait(timeout=0.05)
        assert [status.id for status in opweave.jobs(on="local")] == [handle.id]
    finally:
        assert handle.terminate(grace=1).state == "cancelled"
    handle.remove()
    with pytest.raises(opweave.NoJobError):
        opweave.attach(handle.id)
