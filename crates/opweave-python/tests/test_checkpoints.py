"""Saving and resuming: in other shapes, bit for bit, after kills, and from damaged folders."""

import copy
import json
import os
import random
import resource
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy
import opweave
import pytest
import torch
import transformers as hf
from nets import Net, plain
from opweave.torch import CheckpointError, Pipeline
from opweave.torch._checkpoint import folder as manifests
from pool import on_processes
from ranks import as_processes
from safetensors.torch import load_file
from test_architectures import LLAMA, text
from torch import nn
from torch.nn import functional as F
from training import on_ranks, vectors


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def llama(**settings):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA | {"num_hidden_layers": 4} | settings))


def scheduled(optimizer):
    return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=20)


def train(step, clip, optimizer, scheduler, batches):
    losses = []
    for ids, labels, kwargs in batches:
        optimizer.zero_grad()
        losses.append(step(ids, labels=labels, **kwargs))
        clip(0.5)
        optimizer.step()
        scheduler.step()
    return losses


def test_one_run_goes_through_several_shapes():
    model, batches = llama(), text(12)
    whole = copy.deepcopy(model)

    def step(ids, **kwargs):
        (loss := whole(ids, **kwargs).loss).backward()
        return loss.item()

    def clip(most):
        nn.utils.clip_grad_norm_(whole.parameters(), most)

    expected = train(step, clip, *scheduled(torch.optim.AdamW(whole.parameters())), batches)

    def worker(pipe):
        plainly = pipe.world_size == 3
        own = torch.optim.AdamW(pipe.parameters()) if plainly else pipe.optimizer(torch.optim.AdamW)
        both = scheduled(own)
        start = (pipe.load("ckpt", *both) or {"step": 0})["step"]
        losses = train(pipe.step, pipe.clip_grad_norm_, *both, batches[start : start + 2])
        pipe.save("ckpt", *both, step=start + 2)
        return losses

    losses = []
    shapes = [(4, 2, "1f1b"), (3, 1, "gpipe"), (2, 2, "1f1b"), (1, 1, "1f1b"), (3, 3, "1f1b")]
    for ranks, copies, schedule in [*shapes, (2, 1, "zero-bubble-v")]:
        losses += on_ranks(model, ranks, worker, data_parallel=copies, schedule=schedule)[0]
        with torch.device("meta"):
            model = llama()
    assert losses == pytest.approx(expected, abs=1e-4)
    assert sorted(os.listdir("ckpt")) == ["save-000004", "save-000005", "save-000006"]
    # Any reader of safetensors finds the weights under their own names.
    files = Path("ckpt/save-000006").glob("model-*")
    saved = {name: one for path in files for name, one in load_file(path).items()}
    torch.testing.assert_close(saved, dict(whole.named_parameters()), atol=1e-4, rtol=0)


@pytest.mark.parametrize("copies", [1, 2])
@on_processes(2)
def test_a_resumed_run_with_dropout_is_the_unbroken_one_bit_for_bit(copies):
    def run(folder, steps):
        pipe = Pipeline(llama(attention_dropout=0.3), data_parallel=copies)
        both = scheduled(pipe.optimizer(torch.optim.AdamW))
        pipe.load(folder, *both)
        losses = []
        for _ in range(steps):
            batch = text(1 + random.randrange(3) + numpy.random.randint(2))[-1:]
            losses += train(pipe.step, pipe.clip_grad_norm_, *both, batch)
        pipe.save(folder, *both)
        return losses, pipe.state_dict()

    unbroken, weights = run(f"unbroken{copies}", 7)
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(0)
    first, _ = run(f"broken{copies}", 4)
    rest, resumed = run(f"broken{copies}", 3)
    assert first + rest == unbroken
    torch.testing.assert_close(resumed, weights, rtol=0, atol=0)


def small(worker, ranks=2, model=None, **options):
    return on_ranks(model or Net(plain), ranks, worker, loss=F.mse_loss, **options)


def test_extra_comes_back_as_it_was_and_nothing_is_pickled():
    extra = {
        "folder": Path("a b"),
        "best": float("inf"),
        "seen": Counter({(1, "a"): 2}),
        "order": numpy.arange(4)[::2],
        "score": numpy.float32(0.5),
        "mean": torch.ones(2, dtype=torch.bfloat16),
        "name": "größe\n",
        "set": {b"\xff", None},
    }
    small(lambda pipe: pipe.save("ckpt", **extra))
    assert {path.suffix for path in Path("ckpt").glob("*/*")} == {".json", ".safetensors"}
    assert len({path.stat().st_mode for path in Path("ckpt").glob("*/*")}) == 1
    assert repr(small(lambda pipe: pipe.load("ckpt"), 1)[0] | {"set": 0}) == repr(
        extra | {"set": 0}
    )
    with pytest.raises(opweave.UsageError, match="`extra/how` is of type function"):
        small(lambda pipe: pipe.save("ckpt", how=plain))
    assert os.listdir("ckpt") == ["save-000001"]


def test_what_each_copy_has_of_its_own_needs_as_many_copies():
    def save(pipe):
        pipe.save("ckpt", torch.Generator().manual_seed(pipe.copy_index))

    def load(pipe):
        pipe.load("ckpt", generator := torch.Generator())
        return generator.initial_seed()

    small(save, 2, data_parallel=2)
    assert small(load, 4, data_parallel=2) == [0, 1, 0, 1]
    with pytest.raises(CheckpointError, match="differs from rank to rank"):
        small(load, 2)


def test_a_losss_own_weights_are_saved_with_its_optimizer():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, output, target):
            return F.mse_loss(output * self.scale, target)

    (x, y, _), model = vectors(8)[0], Net(plain)

    def run(ranks, folder, steps, **options):
        def worker(pipe):
            pipe.load(folder, optimizer := pipe.optimizer(torch.optim.Adam, lr=0.1))
            for _ in range(steps):
                optimizer.zero_grad()
                loss = pipe.step(x, y)
                optimizer.step()
            pipe.save(folder, optimizer)
            return loss

        def build(model, **options):
            return Pipeline(model, loss=Scaled(), **options)

        return on_ranks(model, ranks, worker, build, **options)[0]

    run(2, "broken", 2, data_parallel=2)
    assert run(2, "broken", 2) == pytest.approx(run(1, "unbroken", 4), rel=1e-5)


def test_a_fused_optimizers_state_keeps_its_weights_layout():
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Conv2d(4, 3, 2, padding=1))
    model, x = model.to(memory_format=torch.channels_last), torch.randn(6, 3, 4, 4)

    def run(pipe, folder, steps):
        pipe.load(folder, optimizer := pipe.optimizer(torch.optim.AdamW, lr=0.01, fused=True))
        for _ in range(steps):
            optimizer.zero_grad()
            pipe.step(x, x)
            optimizer.step()
        pipe.save(folder, optimizer)
        return pipe.state_dict()

    for copies in (2, 3):
        ours = small(lambda pipe: run(pipe, "broken", 2), copies, model, data_parallel=copies)
    theirs = small(lambda pipe: run(pipe, "unbroken", 4), 1, model)
    torch.testing.assert_close(ours[0], theirs[0])


def flip(path):
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip, Path.unlink, lambda path: os.truncate(path, 9)])
def test_damage_to_any_file_is_an_error_that_changes_nothing(damage):
    def load(pipe):
        before = copy.deepcopy(list(pipe.parameters()))
        with pytest.raises(CheckpointError, match="damaged"):
            pipe.load("ckpt")
        torch.testing.assert_close(list(pipe.parameters()), before)

    small(lambda pipe: pipe.save("whole"))
    for path in Path("whole").glob("*/*"):
        shutil.copytree("whole", "ckpt")
        damage("ckpt" / path.relative_to("whole"))
        small(load)
        shutil.rmtree("ckpt")


def test_only_a_folder_without_any_checkpoint_is_a_fresh_start():
    def load(pipe):
        return pipe.load("ckpt", pipe.optimizer(torch.optim.SGD))

    assert small(load) == [None, None]
    Path("ckpt/checkpoint-500").mkdir(parents=True)
    Path("ckpt/train.log").touch()
    assert small(load) == [None, None]
    torch.save({}, "ckpt/checkpoint-500/optimizer.pt")
    with pytest.raises(CheckpointError, match="optimizer.pt"):
        small(load)
    small(lambda pipe: [pipe.save("ckpt") for _ in range(2)], keep_checkpoints=1)
    assert sorted(os.listdir("ckpt")) == ["checkpoint-500", "save-000002", "train.log"]
    with pytest.raises(CheckpointError, match="no state for this SGD"):
        small(load)
    with pytest.raises(CheckpointError, match="another model: .*`head.weight` has shape"):
        (other := Net(plain)).head = nn.Linear(6, 7)
        small(load, model=other)
    manifest = Path("ckpt/save-000002/checkpoint.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(CheckpointError, match="version 2"):
        small(load)


@on_processes(2)
def test_a_disk_that_fills_up_for_one_rank_leaves_the_last_checkpoint():
    pipe = Pipeline(Net(plain), loss=F.mse_loss)
    pipe.save("full", step=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200 if pipe.rank else limits[0], limits[1]))
    try:
        with pytest.raises(CheckpointError, match="rank 1 cannot save to full"):
            pipe.save("full", step=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert pipe.load("full") == {"step": 1}
    assert os.listdir("full") == ["save-000001"]


def test_fifty_kills_during_saves():
    script = Path(__file__).with_name("killed_saves.py")
    done = subprocess.run([sys.executable, script, "50"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    resumed, cut_short = map(int, done.stdout.split())
    assert resumed == 50 and cut_short > 10


def test_a_signal_to_one_rank_stops_all_after_the_same_step():
    script = """
import os, signal, torch
from opweave.torch import Pipeline
x = torch.ones(4, 2)
def make():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    return Pipeline(model, loss=torch.nn.functional.mse_loss)
for number in (signal.SIGTERM, signal.SIGUSR1):
    with make() as pipe:
        for step in range(9):
            if step == 3 and pipe.rank == 1:
                os.kill(os.getpid(), number)
            pipe.step(x, x)
            if pipe.stopping:
                print("stopped after", step, flush=True)
                break
pipe = make()
pipe.step(x, x)
if pipe.rank == 1:
    os.kill(os.getpid(), signal.SIGTERM)
pipe.step(x, x)
"""
    done = as_processes(2, "-c", script)
    assert done.stdout.count("stopped after 3") == 4, done.stdout + done.stderr
    assert done.returncode and "rank 1" in done.stderr and "SIGTERM" in done.stderr


@on_processes()
def test_what_differed_between_ranks_is_not_given_to_all_of_another_shape():
    def draws():
        return torch.rand(()).item(), random.random(), numpy.random.rand()

    def resumed(folder, seed):
        pipe = Pipeline(Net(plain), loss=F.mse_loss)
        for seeded in (torch.manual_seed, random.seed, numpy.random.seed):
            seeded(seed)
        pipe.save(folder, step=7, position=pipe.rank)
        assert pipe.load(folder) == {"step": 7, "position": pipe.rank}
        pipe = Pipeline(Net(plain), loss=F.mse_loss, data_parallel=2)
        return pipe.load(folder), pipe._group.gather(draws())

    extra, (first, second) = resumed("unlike", opweave.join().rank)
    assert (extra, extra.get("other", 1)) == ({"step": 7}, 1)
    for read in (extra.__getitem__, extra.get):
        with pytest.raises(CheckpointError, match=r"`position` in .* differs from rank to rank"):
            read("position")
    assert {*first}.isdisjoint(second)
    _, (first, second) = resumed("alike", 5)
    assert first == second


def places_in(value):
    for key in range(len(value)) if type(value) is list else value if type(value) is dict else ():
        yield value, key
        # A generator's state is hundreds of numbers.
        if type(key) is str or key < 8:
            yield from places_in(value[key])


def test_any_manifest_loads_or_is_refused():
    """Its checksum is made to fit, as if a faulty program had written it."""
    model, (x, y, _), chance = Net(plain), vectors(8)[0], random.Random(0)
    measured = opweave.torch.measure(model, (x, y), F.mse_loss)

    def started():
        pipe = Pipeline(copy.deepcopy(model), loss=F.mse_loss, measurement=measured)
        return pipe, scheduled(pipe.optimizer(torch.optim.AdamW))

    pipe, both = started()
    pipe.step(x, y)
    both[0].step()
    saved = pipe.save("ckpt", *both, step=1, array=numpy.ones(2), kind=torch.half, raw=b"x")
    junk = [None, -1, 10**30, 1.5, "", "../x", [], [[]], {}, {"tensor": "x"}, {"numpy": ["O"] * 4}]
    outcomes, whole = Counter(), json.dumps(manifests.read(saved))
    for _ in range(int(os.environ.get("TEST_MANIFESTS", 120))):
        holder, key = chance.choice(list(places_in(contents := json.loads(whole))))
        holder[key] = chance.choice(junk)
        if chance.random() < 0.2:
            del holder[key]
        head = {"format": "opweave checkpoint", "version": 1, "crc32": manifests._crc(contents)}
        (saved / "checkpoint.json").write_text(json.dumps(head | contents))
        pipe, both = started()
        try:
            pipe.load("ckpt", *both)
            outcomes["loaded"] += 1
        except CheckpointError:
            outcomes["refused"] += 1
    assert min(outcomes["loaded"], outcomes["refused"]) > 10
