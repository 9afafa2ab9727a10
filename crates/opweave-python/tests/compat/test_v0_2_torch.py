"""`opweave.torch`, as a program written against release 0.2 has it, and the files that it stored.

It has to keep passing as it is: add files for a new release, and edit no old one.
"""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import opweave
import pytest
import torch
from opweave.torch import (
    Batch,
    CheckpointError,
    CutError,
    Measurement,
    MemoryLimitError,
    Pipeline,
    Report,
    SplitError,
    measure,
)
from torch import nn
from torch.nn import functional as F

STORED = Path(__file__).parent / "v0_2"
X = torch.arange(32.0).reshape(8, 4).sin()
Y = X.flip(0).cos()
EXTRA = {"step": 2, "name": "é", "best": (float("inf"), Path("a b"))}


def model():
    """With a tied weight and a buffer, and the same values whatever the release of torch."""
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(4)))
    layers[3][0].weight = layers[0][0].weight
    layers[1].register_buffer("mark", torch.tensor(7))
    for number, weight in enumerate(layers.parameters()):
        weight.data = (torch.arange(weight.numel()) + 3.0 * number).cos().view_as(weight) / 2
    return layers


def on_ranks(count, worker):
    def rank(job):
        with job:
            return worker(job)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(rank, opweave.Job.threads(count)))


def scheduled(optimizer):
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def train(step, optimizer, scheduler, steps):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(step())
        optimizer.step()
        scheduler.step()
    return losses


def unsplit_losses(steps):
    whole = model()

    def step():
        (loss := F.mse_loss(whole(X), Y)).backward()
        return loss.item()

    return train(step, *scheduled(torch.optim.AdamW(whole.parameters(), lr=0.1)), steps)


@pytest.mark.parametrize(("ranks", "copies"), [(4, 2), (3, 1), (1, 1)])
def test_the_stored_checkpoint_resumes(ranks, copies):
    """It is from two copies of two stages, after two steps."""

    def worker(job):
        blank = model()
        for tensor in blank.state_dict().values():
            tensor.zero_()
        options = {"measurement": STORED / "measurement.json", "schedule": "auto", "job": job}
        pipe = Pipeline(blank, loss=F.mse_loss, microbatches=2, data_parallel=copies, **options)
        both = scheduled(pipe.optimizer(torch.optim.AdamW, lr=9))
        assert pipe.load(STORED / "checkpoints", *both) == EXTRA
        assert pipe.state_dict().get("1.mark", 7) == 7
        return train(lambda: pipe.step(X, Y), *both, 3)

    assert on_ranks(ranks, worker) == [pytest.approx(unsplit_losses(5)[2:], rel=1e-4)] * ranks


def test_a_damaged_checkpoint_is_refused(tmp_path):
    folder = shutil.copytree(STORED / "checkpoints", tmp_path / "copy")
    next(folder.glob("*/model-*")).write_bytes(b"")
    with pytest.raises(CheckpointError):
        Pipeline(model(), loss=F.mse_loss).load(folder)


def test_measuring_and_reports(tmp_path):
    measure(model(), (X, Y), F.mse_loss, microbatches=2, device="cpu").save(tmp_path / "new.json")
    for path in (tmp_path / "new.json", STORED / "measurement.json"):
        measurement = Measurement.read(path)
        report = measurement.report(4, 8, "auto", data_parallel=2, memory="1GiB", transport="nccl")
        assert isinstance(report, Report) and report.split and report.step_time > 0
        assert len(report.peak_memory) == len(report.check_memory) == 4
        with pytest.raises(MemoryLimitError):
            measurement.report(2, memory=100)
    pipe = Pipeline(model(), loss=F.mse_loss, example=(X, Y), memory="1GiB", optimizer_states=0)
    assert len(pipe.report(ranks=3).split) == 2 and "step time" in str(pipe.report())
    assert pipe.measurement.blocks == ["0", "1", "2", "3"]


def test_the_new_arguments_and_methods(tmp_path):
    def loss(output, target):
        return F.mse_loss(output, target), {"size": output.abs().mean()}

    def halves(batch, parts):
        assert isinstance(batch, Batch)
        return [batch.map(lambda one, at=at: one.tensor_split(parts)[at]) for at in range(parts)]

    def worker(job):
        options = {"data_parallel": 2, "own_batch": True, "keep_checkpoints": 1, "cut": halves}
        with Pipeline(model(), loss=loss, microbatches=2, job=job, **options) as pipe:
            x, y = (one.chunk(pipe.data_parallel)[pipe.copy_index] for one in (X, Y))
            value, metrics = pipe.step(x, y), pipe.metrics
            torch.testing.assert_close(pipe.predict(x), model()(x))
            assert not pipe.stopping and pipe.load(tmp_path / "ckpt") is None
            saved = [pipe.save(tmp_path / "ckpt", step=step) for step in (1, 2)]
            assert [path.exists() for path in saved] == [False, True]
            return value, metrics["size"]

    expected = unsplit_losses(1)[0], model()(X).abs().mean().item()
    assert on_ranks(4, worker) == [pytest.approx(expected)] * 4


def test_stages_by_hand_on_the_meta_device():
    def worker(job):
        with torch.device("meta"):
            stages = [nn.Linear(4, 4), nn.Linear(4, 4)]
        pipe = Pipeline.from_stages(
            stages, F.mse_loss, microbatches=2, per_microbatch=True, job=job
        )
        pipe.initialize(lambda module: [one.zero_() for one in module.parameters(False)])
        return pipe.step(X, Y)

    assert on_ranks(2, worker) == [pytest.approx(Y.square().mean().item())] * 2
    assert issubclass(CutError, SplitError)
