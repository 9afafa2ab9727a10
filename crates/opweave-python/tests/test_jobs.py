"""Selecting queues, and launching and following jobs."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
from datetime import timedelta

import opweave
import pytest
from opweave import Environment, InstanceType, JobQueue, JobSpec, Queues, Role
from ranks import OPWEAVE, PRELUDE


def shell(text, **keys):
    return JobSpec(Role(["sh", "-c", text], **keys), name="test")


def queue(name, gpus, used):
    host = InstanceType("host", vcpus=96, memory_mib=1 << 20, gpus=gpus)
    pool = Environment(name, max_vcpus=960, used_vcpus=used, instance_types=[host])
    return JobQueue(name, environments=[pool])


QUEUES = Queues(
    [queue("gpu-a", 8, 864), queue("gpu-b", 8, 96), queue("gpu-c", 1, 0), queue("cpu", 0, 0)]
)


def names(queues):
    return [queue.name for queue in queues]


def test_selectors_chain_and_account_for_what_they_drop():
    fitting = QUEUES.get_matching("gpu-*").filter_resource(replicas=4, gpus=8, memory="512GiB")
    assert (
        names(fitting.order_by()) == names(fitting.order_by("free-capacity")) == ["gpu-b", "gpu-a"]
    )
    assert names(fitting.order_by("utilization", reverse=True)) == ["gpu-a", "gpu-b"]
    assert names(fitting.dropped) == ["cpu", "gpu-c"]
    assert fitting.best().environments[0].instance_types[0].gpus == 8
    assert names(QUEUES.filter_resource(shell("", gpus=2))) == ["gpu-a", "gpu-b"]


def test_a_function_is_a_selector():
    def last(queues):
        return queues[-1:]

    chosen = QUEUES.then(last)
    assert names(chosen) == ["cpu"]
    assert {dropped.stage for dropped in chosen.dropped} == {"last"}


def test_no_queue_and_bad_arguments_say_why():
    with pytest.raises(opweave.NoQueueError, match="(?s)gpu-a.*GPU"):
        QUEUES.filter_resource(gpus=16).best()
    with pytest.raises(opweave.UsageError, match="the orders are soonest"):
        QUEUES.order_by("luck")
    with pytest.raises(opweave.UsageError, match="lots"):
        QUEUES.filter_resource(memory="lots")


def test_queues_come_from_files_and_backends(tmp_path):
    (tmp_path / "queues.json").write_text(QUEUES.to_json())
    assert list(Queues.read("queues.json")) == list(QUEUES.order_by("name"))
    assert opweave.queues(on="local").best().name == "local"


def test_every_worker_of_every_replica_gets_a_signal():
    script = "trap 'echo $RANK; exit' USR1; echo ready >&2; while :; do sleep 0.1; done"
    job = opweave.launch(shell(script, replicas=2, workers=2))
    chunks = job.logs(follow=True)
    assert {next(chunks).rank for _ in range(4)} == {0, 1, 2, 3}
    with pytest.raises(opweave.UsageError, match="only USR1 and USR2"):
        job.signal(signal.SIGTERM)
    job.signal(signal.SIGUSR1)
    assert sorted(chunk.data for chunk in chunks) == [b"0\n", b"1\n", b"2\n", b"3\n"]
    assert job.wait().succeeded


def test_run_shows_the_output_and_returns_the_outcome(capsys):
    status = opweave.run(shell('printf "rank $RANK says $WORD"', replicas=2, env={"WORD": "é $x"}))
    assert status.succeeded and status.done and status.id in str(status)
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == ["[0] rank 0 says é $x", "[1] rank 1 says é $x"]


def test_a_failure_names_its_rank():
    handle = opweave.launch(shell("[ $RANK = 0 ] && sleep 999; echo oh >&2; exit 3", replicas=2))
    status = list(handle.changes())[-1]
    assert (status.state, status.exit_code, status.failed_rank) == ("failed", 3, 1)
    assert status == handle.wait() == handle.poll()
    assert list(handle.logs(rank=1)) == [opweave.LogChunk(rank=1, stream="stderr", data=b"oh\n")]


def test_a_detached_job_outlives_its_launcher():
    script = (
        "import opweave as o; print(o.launch(o.JobSpec(o.Role(['sleep', '999'])), detach=True).id)"
    )
    job = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    handle = opweave.attach(job.stdout.strip())
    try:
        with pytest.raises(TimeoutError):
            handle.wait(0.1)
        assert [(status.id, status.done) for status in opweave.jobs()] == [(handle.id, False)]
    finally:
        assert handle.terminate(grace=1).state == "cancelled"
    handle.remove()
    with pytest.raises(opweave.NoJobError):
        opweave.attach(handle.id)


def test_a_job_is_the_same_in_python_and_in_a_file(tmp_path):
    role = Role(
        ["python", tmp_path / "train.py"],
        name="trainer",
        replicas=2,
        image="trainer:1",
        workdir="/app",
        env={"MODE": "fast"},
        secret_env=["TOKEN"],
        cpus=0.5,
        memory="2GiB",
        gpus=1,
        devices={"efa": 4},
        mounts=[opweave.Mount("data", "/data", read_only=True)],
    )
    job = JobSpec([role], retries=1, timeout=timedelta(hours=12), grace=1.5)
    job.settings = {"slurm": {"queue": "gpu"}}
    (tmp_path / "job.json").write_text(job.to_json())
    read = JobSpec.read("job.json")
    assert (read.timeout, read.retries, read.settings) == ("12h", 1, job.settings)
    as_text = {"command": list(map(str, role.command)), "memory": read.roles[0].memory}
    assert read.roles == [dataclasses.replace(role, **as_text)]


def test_a_job_brings_its_code_and_a_rerun_has_the_same(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/run.sh").write_text("echo $OPWEAVE_ATTEMPT; [ $OPWEAVE_ATTEMPT = 2 ]")
    job = JobSpec(Role(["sh", "run.sh"]), code=tmp_path / "project", retries=1, requeue=1)
    assert "run.sh\n\n" in opweave.dry_run(job)
    first = opweave.launch(job)
    (tmp_path / "project/run.sh").unlink()
    second = first.rerun()
    for handle, keep in [(first, True), (second, False)]:
        status = handle.wait()
        assert status.succeeded and handle.silence() is None
        assert [chunk.data for chunk in handle.logs(attempt=2)] == [b"2\n"]
        handle.remove(folder=not keep)
        assert os.path.exists(status.folder) == keep


@pytest.mark.parametrize(
    ("fault", "doing"),
    [
        ("os.kill(os.getpid(), signal.SIGSTOP)", "does not respond"),
        ("while True: pass", "is in execution 3, computing `b`"),
    ],
)
def test_a_rank_that_holds_the_others_up_is_named_and_the_job_restarts(fault, doing):
    script = f"""{PRELUDE}
import signal
def middle(step):
    if step == 3 and os.environ["OPWEAVE_ATTEMPT"] == "1":
        {fault}
    return step
graph.task("a", "A", lambda step: step, takes_input=True)
graph.task("b", "B", middle, inputs=["a"])
graph.task("c", "C", lambda step: step, inputs=["b"])
graph.task("d", "A", lambda step: step, inputs=["c"])
with opweave.join() as job, job.in_step(graph.plan()) as run:
    for step in range(6):
        run.step(step)
"""
    role = Role([sys.executable, "-c", script], replicas=3)
    with pytest.warns(UserWarning, match=f"rank 2 waits for rank 1, which {doing}"):
        status = opweave.run(JobSpec(role, stall_timeout=6, grace=0.5, retries=1))
    assert (status.state, status.attempt) == ("succeeded", 2)


def test_a_sweep_and_a_job_after_it(tmp_path):
    job = shell("echo one; echo {lr} $seed $TEAM; [ $seed = 0 ] || [ -e mended ]")
    job.sweep, job.max_running = {"lr": [1e-3, "x"], "seed": range(2)}, 2
    (tmp_path / "opweave.toml").write_text("[profile.p]\nenv = { TEAM = 't' }")
    with pytest.raises(opweave.UsageError, match="launch_all"):
        opweave.launch(job)
    members = opweave.launch_all(job, profile="p")
    ended = members.wait()
    assert [status.succeeded for status in ended] == [True, False, True, False]
    assert ended[1].sweep == {"lr": "0.001", "seed": "1"}
    assert ended[1].submitted <= ended[1].started <= ended[1].ended
    assert [chunk.data for chunk in members[1].logs(tail=1)] == [b"0.001 1 t\n"]
    assert names(opweave.jobs("test-*", state="failed")) == ["test-2", "test-4"]

    (tmp_path / "mended").touch()
    assert len(members.rerun(failed=True)) == 2
    assert opweave.run(JobSpec(Role(["true"]), after="test-*")).succeeded
    assert all(status.succeeded for status in opweave.attach_all("test-*").terminate())
    assert opweave.rank(JobSpec(Role(["true"]), on=["local"])).best().name == "local"


def test_a_dry_run_creates_nothing():
    assert "echo never" in opweave.dry_run(shell("echo never"))
    assert opweave.jobs() == []


def test_bad_jobs_say_why():
    with pytest.raises(opweave.UsageError, match="a list of words"):
        opweave.launch(JobSpec(Role("python train.py")))
    with pytest.raises(opweave.UsageError, match="did you mean `local`"):
        opweave.launch(JobSpec(Role(["true"]), on="locl"))
    with pytest.raises(opweave.LaunchError, match="no-such-program"):
        opweave.launch(JobSpec(Role(["no-such-program"])))


def test_the_command_passes_on_a_workers_exit_code():
    assert (
        subprocess.run([*OPWEAVE, "run", "--", "sh", "-c", "exit 7"], check=False).returncode == 7
    )
    listed = subprocess.run([*OPWEAVE, "list", "--json"], capture_output=True, check=True)
    assert json.loads(listed.stdout)[0]["exit_code"] == 7


def test_a_service_runs_beside_the_gang(tmp_path, capsys):
    serve = ["sh", "-c", "echo serving; touch up; exec sleep 600"]
    train = ["sh", "-c", "until [ -e up ]; do sleep 0.1; done; echo $WORLD_SIZE"]
    board = Role(serve, name="board", service=True)
    path = tmp_path / "job.json"
    path.write_text(JobSpec([board, Role(train)]).to_json())
    assert opweave.launch(JobSpec.read(path)).follow().state == "succeeded"
    assert sorted(capsys.readouterr().out.splitlines()) == ["[0] 1", "[1 board] serving"]
