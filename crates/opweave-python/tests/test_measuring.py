"""Measuring a model on an example, and choosing its split, order and memory from that.

No test depends on a time that was measured. Where the choice matters, the times are set.
"""

import copy
import json
import random
import re
import subprocess
from functools import partial

import numpy
import opweave
import pytest
import torch
from opweave.torch import Measurement, MemoryLimitError, Pipeline, SplitError, _measuring, measure
from pool import on_processes
from ranks import OPWEAVE
from torch import nn
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile
from training import assert_refused, assert_trains_alike, by_hand, on_ranks, vectors

WIDTH = 6


@pytest.fixture(autouse=True)
def one_round(monkeypatch):
    monkeypatch.setattr(_measuring, "_ROUNDS", range(1, 2))


class Layer(nn.Module):
    def __init__(self, width=WIDTH, dropout=0.0):
        super().__init__()
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(8 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, scale=None):
        return x + self.down(self.dropout(F.gelu(self.up(x)))) * (1 if scale is None else scale[0])


class Net(nn.Module):
    """Its head is declared first."""

    def __init__(self, depth=6, width=WIDTH, layer=Layer, **options):
        super().__init__()
        self.head = nn.Linear(width, width)
        self.layers = nn.ModuleList(layer(width, **options) for _ in range(depth))
        self.embed = nn.Linear(width, width)

    def forward(self, x):
        x, scale = self.embed(x), (x.sigmoid(), 1)
        for layer in self.layers:
            x = layer(x=x, scale=scale)
        return self.head(x)


def batch(rows=8, width=WIDTH):
    return torch.randn(rows, width), torch.randn(rows, width)


def file_of(measurement):
    return copy.deepcopy(measurement._file)


def timed(measurement, **slow):
    """With every block as fast as any other, but for these."""
    file = file_of(measurement)
    for block in file["blocks"]:
        time = slow.get(block["name"].replace(".", "_"), 1)
        block |= dict.fromkeys(("forward", "input_backward", "weight_backward"), time)
        block |= {"backward": 2 * time, "start_time": 0}
    return Measurement(file)


def tightest(measurement, ranks, *args, **options):
    """Nearly the least memory that fits."""
    limit = max(measurement.report(ranks, *args, **options).peak_memory)
    for _ in range(100):
        try:
            measurement.report(ranks, *args, memory=limit * 0.97, **options)
        except MemoryLimitError:
            return limit
        limit *= 0.97
    raise AssertionError("anything fits")


def test_blocks_are_found_in_the_order_in_which_they_run():
    blocks = file_of(measure(Net(3), batch(), F.mse_loss))["blocks"]
    assert [one["name"] for one in blocks] == ["embed", "layers.0", "layers.1", "layers.2", "head"]
    layer, row = blocks[2], 2 * WIDTH * 4
    size = sum(one.nbytes for one in Layer().parameters())
    assert (layer["fixed_memory"], layer["gradient_size"]) == (2 * size, size)
    # It sends the activations and the scale. It keeps its input, and two tensors of 8 widths.
    assert (layer["output_size"], layer["memory"]) == (2 * row, 17 * row)
    assert (layer["recomputable"], layer["recomputed_memory"]) == (True, row)
    assert all(one[key] > 0 for one in blocks for key in ("forward", "backward"))


class Restless(Layer):
    def __init__(self, width):
        super().__init__(width, dropout=0.5)
        self.norm, self.calls, self.seen = nn.BatchNorm1d(width), 0, []
        self.table, self.total = nn.Embedding(3, width, max_norm=0.1), torch.zeros(())

    def forward(self, x, scale):
        self.calls += 1
        self.seen.append(random.random() + numpy.random.rand())
        self.total += 1
        if x.requires_grad:
            x.register_hook(lambda _: self.seen.append(0))
        return super().forward(self.norm(x) + self.table(torch.tensor(1)), scale)


def test_measuring_changes_nothing():
    model, loss, fired = Net(3, layer=Restless).eval(), nn.MSELoss(), []
    (x, y), model.head.weight.grad = batch(), torch.ones(WIDTH, WIDTH)
    model.head.bias.register_hook(fired.append)
    weights, before = list(model.parameters()), copy.deepcopy((model.state_dict(), x, y))
    chance = torch.get_rng_state(), random.getstate(), numpy.random.get_state()[1:3]
    blocks = file_of(measure(model, (x, y), loss))["blocks"]

    torch.testing.assert_close((model.state_dict(), x, y), before, rtol=0, atol=0)
    assert all(one is other for one, other in zip(model.parameters(), weights, strict=True))
    assert [name for name, one in model.named_parameters() if one.grad is not None] == [
        "head.weight"
    ]
    assert model.head.weight.grad.eq(1).all() and not fired
    assert not any(module.training or "forward" in vars(module) for module in model.modules())
    assert [(one.calls, one.seen, one.total) for one in model.layers] == [(0, [], 0)] * 3
    assert torch.equal(torch.get_rng_state(), chance[0]) and random.getstate() == chance[1]
    numpy.testing.assert_equal(numpy.random.get_state()[1:3], chance[2])
    assert [one["recomputable"] for one in blocks[1:-1]] == [False] * 3


def peak_of(run):
    """The most bytes that `run` adds, by torch's own allocator."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = (one for one in profiler.profiler.kineto_results.events() if one.name() == "[memory]")
    return numpy.cumsum([one.nbytes() for one in sorted(events, key=lambda e: e.start_ns())]).max()


def test_a_model_on_the_meta_device_is_measured_a_block_at_a_time():
    with torch.device("meta"):
        model = Net(24, width=128)
    example, found = batch(width=128), []
    peak = peak_of(lambda: found.append(measure(model, example, F.mse_loss)))
    assert peak < sum(one.nbytes for one in model.parameters()) / 6
    assert all(one.is_meta for one in model.parameters())
    real = measure(Net(24, width=128), example, F.mse_loss)
    assert found[0].report(1).peak_memory == real.report(1).peak_memory


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
@pytest.mark.parametrize("is_tight", [False, True])
@on_processes()
def test_the_peak_memory_is_as_predicted(schedule, is_tight):
    model, example = Net(8, width=32), batch(2048, 32)
    measured = timed(measure(model, example, F.mse_loss))
    memory = tightest(measured, 2, 4, schedule) if is_tight else None
    pipe = Pipeline(model, None, F.mse_loss, 4, schedule, measurement=measured, memory=memory)
    optimizer, report = pipe.optimizer(torch.optim.AdamW), pipe.report()
    assert bool(report.recomputed) == is_tight

    def step():
        pipe.step(*example)
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step()
    peak = 3 * sum(one.nbytes for one in pipe.parameters()) + peak_of(step)
    assert peak == pytest.approx(report.peak_memory[pipe.rank], rel=0.2), f"{peak}\n{report}"
    assert peak <= (memory or peak)


@pytest.mark.parametrize("schedule", ["1f1b", "auto", "zero-bubble-v"])
def test_a_measured_pipeline_trains_as_one_process(schedule):
    options = {"example": batch(), "schedule": schedule, "ranks": 2}
    first, second = assert_trains_alike(Net(), None, F.mse_loss, vectors(8, 7), **options)
    assert first and second and not {*first} & {*second}


@pytest.mark.parametrize(
    "example",
    [
        lambda x, y: [x, y],
        lambda x, y: {"input": x, "target": y},
        lambda x, y: {"x": x, "target": y},
    ],
)
def test_an_example_is_what_step_takes(example):
    assert len(measure(Net(2), example(*batch()), F.mse_loss).blocks) == 4


def test_all_ranks_agree_and_a_given_split_is_kept():
    def worker(pipe):
        return pipe.split, pipe.measurement.digest, pipe.report()

    options = {"loss": F.mse_loss, "example": batch(16), "data_parallel": 2}
    for split in (None, ["layers.1.down"]):
        first, *others = on_ranks(Net(3), 4, worker, split=split, **options)
        assert others == [first] * 3 and first[0] == (split or first[2].split)
        assert len(first[2].peak_memory) == 4


def test_the_slow_blocks_decide_the_split():
    measured = measure(Net(), batch(), F.mse_loss)
    assert timed(measured).report(2, 8).split == ["layers.3"]
    assert timed(measured, head=7).report(2, 8).split == ["head"]
    assert timed(measured).report(2, 8, speed=[3, 1]).split == ["layers.5"]


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble", "interleaved-1f1b", "auto"])
@pytest.mark.parametrize("copies", [1, 2])
def test_recomputing_trains_as_one_process(schedule, copies):
    model, batches = Net(8), vectors(256, 250)
    measured = timed(measure(model, batches[0][:2], F.mse_loss, 2 * copies))
    shape = {"microbatches": 2, "schedule": schedule, "data_parallel": copies}
    memory = tightest(measured, 2 * copies, **shape)
    assert measured.report(2 * copies, memory=memory, **shape).recomputed
    options = {"measurement": measured, "memory": memory, "ranks": 2 * copies}
    assert_trains_alike(model, None, F.mse_loss, batches, **shape, **options)


def test_recomputing_draws_the_same_numbers():
    model, example = Net(8, dropout=0.5), batch(256)
    measured = timed(measure(model, example, F.mse_loss))
    options = {"loss": F.mse_loss, "split": ["layers.4"], "measurement": measured}

    def worker(pipe):
        loss = pipe.step(*example)
        return bool(pipe.report().recomputed), loss, [one.grad for one in pipe.parameters()]

    results = []
    for memory in (None, tightest(measured, 2, split=["layers.4"])):
        torch.manual_seed(0)
        results.append(on_ranks(model, 2, worker, memory=memory, **options)[0])
    assert [results[0][0], results[1][0]] == [False, True]
    torch.testing.assert_close(results[0][1:], results[1][1:], rtol=0, atol=0)


class Counting(Layer):
    is_counting, calls = False, 0

    def forward(self, x, scale):
        if self.is_counting:
            self.calls += 1
        return super().forward(x * (1 + self.calls / 10), scale)


def test_a_block_that_begins_to_change_things_is_refused():
    model, batches = Net(8, layer=Counting), vectors(256, 256, 256)
    measured = timed(measure(model, batches[0][:2], F.mse_loss))

    def between(model, step):
        for layer in model.layers:
            layer.is_counting = step > 0

    options = {"measurement": measured, "memory": tightest(measured, 2), "ranks": 2}
    assert measured.report(2, memory=options["memory"]).recomputed
    why = "`layers.[0-7]` has to be recomputed to fit `memory`"
    assert_refused(why, model, None, F.mse_loss, batches, between=between, **options)


def test_a_recomputed_block_may_change_things_outside_a_steps_forward_pass():
    model, example = Net(8, layer=Counting), batch(256)
    measured = timed(measure(model, example, F.mse_loss))
    pipe = Pipeline(model, loss=F.mse_loss, measurement=measured, memory=tightest(measured, 1))
    layer = model.get_submodule(min(pipe.report().recomputed.keys() - {"embed"}))
    layer.up.register_full_backward_hook(lambda up, *call: setattr(up, "latest", call))
    loss, layer.is_counting = pipe.step(*example), True
    assert pipe.evaluate(*example) != loss and layer.up.latest
    layer.is_counting, layer.calls = False, 0
    model.zero_grad()
    assert pipe.step(*example) == loss


@on_processes()
def test_accumulated_gradients_fit_the_memory_or_are_refused():
    whole, example = Net(8, width=32), batch(512, 32)
    measured = timed(measure(whole, example, F.mse_loss, optimizer_states=0))
    options = {"loss": F.mse_loss, "split": ["layers.4"], "measurement": measured}
    roomy = measured.report(2, split=["layers.4"])
    memory = max(*roomy.peak_memory, *roomy.check_memory)
    pipe = Pipeline(copy.deepcopy(whole), memory=memory, **options)
    least = tightest(measured, 2, split=["layers.4"])
    tight = Pipeline(copy.deepcopy(whole), memory=least, **options)
    assert not pipe.report().recomputed
    for _ in range(5):
        F.mse_loss(whole(example[0]), example[1]).backward()
        peak = peak_of(partial(pipe.step, *example))
    assert pipe.report().recomputed
    assert peak + 2 * sum(one.nbytes for one in pipe.parameters()) <= memory
    for name, parameter in pipe.named_parameters():
        torch.testing.assert_close(parameter.grad, whole.get_parameter(name).grad)

    loss = tight.step(*example)
    with pytest.raises(MemoryLimitError, match="left from earlier steps"):
        tight.step(*example)
    tight.model.zero_grad()
    assert tight.step(*example) == loss


def test_a_block_that_changes_its_input_is_not_recomputed():
    blocks = [nn.Sequential(nn.SiLU(at % 2), nn.Linear(6, 6), nn.Tanh()) for at in range(4)]
    found = file_of(measure(nn.Sequential(*blocks), batch(), F.mse_loss))["blocks"]
    assert [one["recomputable"] for one in found] == [True, False, True, False]


class Pairs(Net):
    def forward(self, x):
        x = self.embed(x)
        for one, other in zip(self.layers[::2], self.layers[1::2], strict=True):
            pair = nn.Sequential(one, other)
            x = torch.utils.checkpoint.checkpoint(pair, x, use_reentrant=False)
        return self.head(x)


def test_a_place_where_no_cut_can_be_is_left_out():
    names = measure(Pairs(), batch(), F.mse_loss).blocks
    assert names == ["embed", "layers.0", "layers.2", "layers.4", "head"]
    with pytest.raises(SplitError, match="middle of a checkpoint"):
        on_ranks(Pairs(), 2, id, split=["layers.1"], loss=F.mse_loss, example=batch())


def test_tied_weights_count_once_on_each_rank():
    model = Net(2)
    model.head.weight = model.embed.weight
    size = model.head.weight.nbytes
    tie = {"blocks": ["embed", "head"], "fixed_memory": 2 * size, "gradient_size": size}
    assert file_of(measure(model, batch(), F.mse_loss))["tied"] == [tie]


def test_stages_made_by_hand_are_measured_as_they_are():
    model = nn.Sequential(*(Layer() for _ in range(4)))

    options = {"build": by_hand, "example": batch(), "schedule": "auto", "ranks": 2}
    assert_trains_alike(model, None, F.mse_loss, vectors(8), **options)


def test_if_nothing_fits_every_rank_hears_how_many_would():
    model, example = Net(12, width=64), batch(width=64)
    memory = sum(one.nbytes for one in model.parameters()) * 4 // 3
    with pytest.raises(MemoryLimitError, match="2 ranks; 4 ranks would do") as raised:
        on_ranks(model, 2, id, loss=F.mse_loss, example=example, memory=memory)
    assert raised.value.ranks_needed == 4
    # Without the optimizer's state, half as much is held.
    on_ranks(model, 2, id, loss=F.mse_loss, example=example, memory=memory, optimizer_states=0)
    options = {"measurement": measure(model, example, F.mse_loss), "optimizer_states": 0}
    on_ranks(model, 2, id, loss=F.mse_loss, memory=memory, microbatches=numpy.int64(4), **options)


def test_the_command_predicts_the_same_from_the_saved_file(tmp_path):
    pipe = Pipeline(Net(), loss=F.mse_loss, example=batch())
    pipe.measurement.save(tmp_path / "net.json")
    flags = "--ranks 3 --microbatches 4 --schedule auto --data-parallel 2 --json"
    done = subprocess.run([*OPWEAVE, "split", "net.json", *flags.split()], capture_output=True)
    theirs, ours = json.loads(done.stdout), pipe.report(6, schedule="auto", data_parallel=2)
    assert (theirs["split"], theirs["step_time"]) == (ours.split, pytest.approx(ours.step_time))
    assert theirs["peak_memory"] == ours.peak_memory[::2]
    assert ours == Measurement.read("net.json").report(6, 4, "auto", data_parallel=2)
    assert re.search(r"STAGE +RANK.*\n0 +0 +embed(.|\n)*rank2", str(ours))


# Microbatches out of turn, three stages on two ranks, and backward passes whole and in halves.
ODD = "0F1,0F0,2F1,2I1,2F0,2B0,0B1,2W1,0B0\n1F1,1F0,1B1,1I0,1W0\n"


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("kind", ["csv", "file", "plan", "measured"])
def test_a_stored_order_runs(tmp_path, kind, copies):
    (schedule := tmp_path / "odd.csv").write_text(ODD)
    if kind != "csv":
        schedule = opweave.Plan.read(schedule)
    if kind == "file":
        (tmp_path / "plan.json").write_text(schedule.to_json())
        schedule = "plan.json"
    options = {"schedule": schedule, "data_parallel": copies, "ranks": 2 * copies}
    options |= {"example": batch()} if kind == "measured" else {}
    names = assert_trains_alike(Net(), None, F.mse_loss, vectors(8, 5), **options)
    assert {"embed.weight", "head.weight"} <= {*names[0]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": "auto"}, "needs a measured model"),
        ({"memory": "1GiB"}, "needs a measured model"),
        ({"memory": "lots", "example": batch()}, "lots"),
        ({"memory": -1, "example": batch()}, "number of bytes"),
        ({"example": (1, 2, 3)}, "has 3 items"),
        ({"example": batch(width=5)}, "cannot measure the model on `example`: .*mat1 and mat2"),
        ({"example": batch(), "optimizer_states": -1}, "optimizer_states"),
        ({"example": batch(), "measurement": "x.json"}, "not both"),
        ({"measurement": "missing.json"}, "missing.json"),
        ({"schedule": "odd.csv"}, "3 stages on 2 ranks"),
        ({"schedule": "odd.csv", "microbatches": 4}, "the schedule has 2"),
        ({"schedule": "forward.csv"}, "no backward pass"),
        ({"schedule": 3}, "takes a name"),
    ],
)
def test_mistakes_are_named_and_leave_the_model_whole(tmp_path, options, message):
    (tmp_path / "odd.csv").write_text(ODD)
    (tmp_path / "forward.csv").write_text("0F0,0F1\n")
    model = Net(3)
    with pytest.raises(opweave.Error, match=message):
        Pipeline(model, loss=F.mse_loss, **options)
    F.mse_loss(model(batch()[0]), batch()[1]).backward()
    assert all(one.grad is not None for one in model.parameters())


def test_a_measurement_of_another_model_is_refused():
    for other in (Net(3), Net(6, width=12)):
        measured = measure(other, batch(width=other.head.in_features), F.mse_loss)
        with pytest.raises(opweave.UsageError, match="of another model"):
            Pipeline(Net(6), loss=F.mse_loss, measurement=measured)


class Masked(Layer):
    def __init__(self, width):
        super().__init__(width, dropout=0.3)
        self.register_buffer("mask", torch.rand(width), persistent=False)

    def forward(self, x, scale):
        return super().forward(x * self.mask, scale)


@pytest.mark.parametrize("schedule", ["1f1b", "auto"])
@pytest.mark.parametrize("copies", [1, 2])
@on_processes()
def test_a_resumed_run_keeps_its_split_and_order(schedule, copies):
    model, batches = Net(6, layer=Masked), [batch() for _ in range(4)]
    measured, folder = measure(model, batches[0], F.mse_loss), f"kept-{schedule}-{copies}"

    def train(steps, microbatches=4, **slow):
        options = {"measurement": timed(measured, **slow), "data_parallel": copies}
        pipe = Pipeline(copy.deepcopy(model), None, F.mse_loss, microbatches, schedule, **options)
        groups = [[one for one in pipe.parameters() if one.dim() == dim] for dim in (1, 2)]
        groups = [{"params": groups[0], "weight_decay": 0}, {"params": groups[1]}]
        optimizer, own = pipe.optimizer(torch.optim.AdamW, groups, weight_decay=9), pipe.split
        losses = []
        for step in range((pipe.load(folder, optimizer) or {"step": 0})["step"], steps):
            optimizer.zero_grad()
            losses.append(pipe.step(*batches[step]))
            optimizer.step()
            if step == 1:
                pipe.save(folder, optimizer, step=2)
        return own, pipe.split, losses

    _, split, unbroken = train(4, head=9)
    own, kept, resumed = train(4, layers_0=9)
    assert (kept, resumed) == (split, unbroken[2:]) and (own != split or copies == 2)
    own, other, _ = train(4, microbatches=2, layers_0=9)
    assert other == own


def test_an_optimizer_that_is_not_loaded_keeps_its_weights():
    model, example = Net(), batch()
    measured, options = measure(model, example, F.mse_loss), {"loss": F.mse_loss}
    on_ranks(
        model, 2, lambda pipe: pipe.save("ckpt"), measurement=timed(measured, head=9), **options
    )

    def worker(pipe, is_early):
        own = list(pipe.parameters()) if is_early else None
        pipe.load("ckpt")
        assert own is None or {*own} == {*pipe.parameters()}
        return pipe.split, pipe.step(*example)

    loss = pytest.approx(F.mse_loss(model(example[0]), example[1]).item())
    options["measurement"] = timed(measured)
    assert on_ranks(model, 2, partial(worker, is_early=False), **options)[0] == (["head"], loss)
    assert on_ranks(model, 2, partial(worker, is_early=True), **options)[0] == (["layers.3"], loss)


def test_a_recorded_timeline_shows_the_memory_that_was_held():
    model, example = Net(8), batch(256)
    measured = timed(measure(model, example, F.mse_loss))

    def worker(pipe):
        optimizer = pipe.optimizer(torch.optim.AdamW)
        for _ in range(2):
            optimizer.zero_grad()
            pipe.step(*example)
            optimizer.step()
        rows = [line for line in str(pipe.timeline()).splitlines() if line.startswith("rank")]
        return [float(row.split()[-1]) for row in rows], pipe.report().peak_memory

    options = {"loss": F.mse_loss, "split": ["layers.4"], "measurement": measured, "record": True}
    (first, second), predicted = on_ranks(model, 2, worker, **options)[0]
    assert [first, second] == pytest.approx(predicted, rel=0.25) and first > 1.5 * second
    assert on_ranks(model, 2, worker, schedule="gpipe", **options)[0][0][1] > 3 * second
    memory = tightest(measured, 2, split=["layers.4"])
    assert 0.2 * memory < on_ranks(model, 2, worker, memory=memory, **options)[0][0][0] < memory
