"""Python state in the forward pass: each step is one process's, or is refused."""

import collections
import contextvars
import itertools
import random

import numpy
import opweave
import pytest
import torch
from nets import SPLIT, Block, Net, plain
from opweave.torch import Pipeline
from pool import on_processes
from torch import nn
from torch.nn import functional as F
from training import accumulated, assert_refused, assert_trains_alike, vectors

NAMES = ("sliding", "full", "chunked", "linear", "sparse")
shared = {}
collector = contextvars.ContextVar("collector", default=None)


def in_the_order_of_a_set(net, x):
    tables = {
        name: (torch.arange(6.0) * len(name)).cos() * ord(name[0]) / 99 for name in set(NAMES)
    }
    stems = {name: net.stem(x * ord(name[1]) / 99) for name in set(NAMES)}
    for block, name in zip(net.blocks, NAMES, strict=False):
        x = block(x * tables[name] + stems[name])
    return x


def counter_raised_after_the_split(net, x):
    calls = getattr(net, "calls", 1)
    x = net.chain(x * calls)
    net.calls = calls + 1
    return x


def counter_raised_before_the_split(net, x):
    net.calls = getattr(net, "calls", 0) + 1
    return net.chain(x) * (2 if net.calls > 3 else 1)


def set_back_after_the_split(net, x):
    net.depth = getattr(net, "depth", 0) + 1
    x = net.chain(x * net.depth)
    net.depth -= 1
    return x


def hooks_removed_after_the_split(net, x):
    seen = []
    hooks = [one.register_forward_hook(lambda *call: seen.append(call[2])) for one in net.blocks]
    x = net.chain(x)
    for hook in hooks:
        hook.remove()
    return x + sum(seen)


def hooks_added_by_the_first_call(net, x):
    if not hasattr(net, "hooked"):
        net.hooked = True
        for block in net.blocks:
            block.register_forward_hook(lambda *call: collector.get().append(call[2]))
    token = collector.set([])
    try:
        return net.chain(x) + sum(collector.get())
    finally:
        collector.reset(token)


def python_random(net, x):
    return net.chain(x * random.random()) * random.random()


def numpy_random(net, x):
    noise = torch.from_numpy(numpy.random.rand(6)).float()
    return net.chain(x + noise) * numpy.random.rand()


def own_generators(net, x):
    return net.chain(x * net.chance.random()) * float(net.numpy_chance.random())


def through_numpy(net, x):
    factors = torch.from_numpy(numpy.abs((2 * x).numpy()))
    return net.chain(x * factors) * factors


def through_vmap(net, x):
    table = x.sin()
    rows = torch.vmap(lambda row: table[row] * 2)(torch.arange(len(x)))
    return net.chain(x + rows) * rows


def transposed(net, x):
    turned = net.stem(x)[:, :, None].repeat(1, 1, 2).transpose(1, 2)
    x = net.chain(x)
    # Only with the strides that it had is this a view.
    return x + turned.transpose(1, 2).view(len(x), 12)[:, :6] * turned.stride(1)


def expanded(net, x):
    wide = net.stem(x)[:, :1].expand(-1, 6)
    x = net.chain(x)
    copy = wide.contiguous().mul_(2)
    return x + copy + wide


class Counts(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * min(self.calls, 3)


class Draws(Block):
    def forward(self, x):
        return super().forward(x) * random.uniform(0.5, 1.5)


class Signals(Block):
    """To the next block, through a global number."""

    def forward(self, x):
        shared["factor"] *= 1.1
        return super().forward(x) * shared["factor"]


def signalled(net, x):
    shared["factor"] = 1.0
    return net.chain(x)


class ReadsItsParent(Block):
    def forward(self, x):
        return super().forward(x) * self.settings["warmth"]


def warmed_after_the_split(net, x):
    x = net.chain(x)
    net.blocks[0].settings["warmth"] += 0.25
    return x


class KeepsLater(Block):
    calls, extra = 0, 0

    def forward(self, x):
        self.calls += 1
        if self.calls > 3:
            self.extra = x.square()
        return super().forward(x)


class KeepsIfLarge(Block):
    """Nothing but the data sets it off."""

    def forward(self, x):
        if x.abs().min() > 50:
            shared["extras"].append({"kept": x.sin()})
        return super().forward(x) + x


def with_extras(net, x):
    shared["extras"] = []
    x = net.chain(x) / 100 + sum(getattr(block, "extra", 0) for block in net.blocks)
    return x + sum(extra["kept"] for extra in shared["extras"])


class Buffered(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.ones(()))
        self.register_buffer("rows", torch.zeros(()))

    def forward(self, x):
        self.change()
        self.rows += len(x)
        return super().forward(x) * self.steps.sqrt()


class InPlace(Buffered):
    def change(self):
        self.steps.add_(1)


class ThroughData(Buffered):
    def change(self):
        self.steps.data.add_(1)


class DataAssigned(Buffered):
    def change(self):
        self.steps.data = self.steps + 1


class Replaced(Buffered):
    def change(self):
        self.steps = self.steps + 1


class Spectral(Block):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.linear)


class ClampsItsWeight(Block):
    def forward(self, x):
        self.linear.weight.data.clamp_(-0.3, 0.3)
        return super().forward(x)


def build(flow, block):
    net = Net(flow, block)
    net.chance, net.numpy_chance = random.Random(1), numpy.random.default_rng(1)
    settings = {"warmth": 1.0}
    for one in net.blocks:
        one.settings = settings
    return net


def batches():
    """The last has large values."""
    every = vectors(8, 8, 7, 8, 8, 8)
    every[-1][0].fill_(100)
    return every


RIGHT = [
    (in_the_order_of_a_set, Block),
    (counter_raised_after_the_split, Block),
    (counter_raised_before_the_split, Block),
    (set_back_after_the_split, Block),
    (hooks_removed_after_the_split, Block),
    (hooks_added_by_the_first_call, Block),
    (python_random, Block),
    (numpy_random, Block),
    (own_generators, Block),
    (through_numpy, Block),
    (through_vmap, Block),
    (transposed, Block),
    (expanded, Block),
    (plain, Counts),
    (plain, Draws),
    (signalled, Signals),
    (warmed_after_the_split, ReadsItsParent),
    (with_extras, KeepsLater),
    (with_extras, KeepsIfLarge),
    (plain, InPlace),
    (plain, ThroughData),
    (plain, DataAssigned),
    (plain, Replaced),
    (plain, Spectral),
    (plain, ClampsItsWeight),
]


def relative(output, y):
    return F.mse_loss(output.tanh(), y)


@pytest.mark.parametrize("microbatches", [1, 4])
@pytest.mark.parametrize(("flow", "block"), RIGHT)
@on_processes(3)
def test_state_is_one_processs(flow, block, microbatches):
    assert_trains_alike(build(flow, block), SPLIT, relative, batches(), microbatches=microbatches)


@pytest.mark.parametrize(("flow", "block"), RIGHT)
@on_processes()
def test_also_with_two_stages_on_each_rank(flow, block):
    split = ["blocks.1", "blocks.2", "blocks.3"]
    assert_trains_alike(build(flow, block), split, relative, batches(), 2, schedule="zero-bubble-v")


@pytest.mark.parametrize("row", [2, 7])
@pytest.mark.parametrize("schedule", ["interleaved-1f1b", "zero-bubble-v"])
@on_processes()
def test_a_flag_that_one_late_row_sets(schedule, row):
    def flow(net, x):
        if x.max() > 50:
            net.has_overflowed = True
        return plain(net, x)

    model, every = Net(flow), vectors(*[8] * 6)
    every[5][0][row, 0] = 100
    pipe = Pipeline(model, ["blocks.1", "blocks.2", "blocks.3"], relative, schedule=schedule)
    for x, y, _ in every:
        assert not hasattr(model, "has_overflowed")
        pipe.step(x, y)
    assert model.has_overflowed


@on_processes(3)
def test_the_ranks_need_not_be_seeded_alike_and_go_on_alike():
    model, [(x, y, _)] = Net(python_random), vectors(8)
    random.seed(0)
    expected = [F.mse_loss(model(x), y).item() for _ in range(3)], random.random()
    pipe = Pipeline(model, SPLIT, F.mse_loss)
    random.seed(pipe.rank)
    assert [pipe.step(x, y) for _ in range(3)] == pytest.approx(expected[0], abs=1e-6)
    assert random.random() == expected[1]


@on_processes(3)
def test_a_side_effect_that_the_script_switches_on():
    def switch(model, step):
        if step == 3:
            model.blocks[0].linear.register_forward_hook(
                lambda *call: shared["extras"].append({"kept": call[2]})
            )

    assert_trains_alike(Net(with_extras), SPLIT, relative, batches(), between=switch)


@on_processes(3)
def test_a_hook_on_all_modules_that_begins_to_collect_later():
    def keep(module, _, output):
        if shared["is_on"] and isinstance(module, nn.Linear):
            shared["extras"].append({"kept": output})

    def switch(_, step):
        shared["is_on"] = step >= 4

    with nn.modules.module.register_module_forward_hook(keep):
        assert_trains_alike(Net(with_extras), SPLIT, relative, batches(), between=switch)


def counted_in_a_dict(net, x):
    x = net.chain(x * net.large[7] / 7)
    net.large[7] += net.step > 4
    return x


def counted_in_a_set(net, x):
    if net.step > 4:
        net.large.add(len(net.large))
    return net.chain(x) * (len(net.large) - 4999)


def counted_in_a_queue(net, x):
    if net.step > 4:
        net.large.append(net.large[0])
        del net.large[0]
    return net.chain(x) * (net.large[0] + 1)


@pytest.mark.parametrize(
    ("flow", "large"),
    [
        (counted_in_a_dict, lambda items: {one: one for one in items}),
        (counted_in_a_dict, list),
        (counted_in_a_set, set),
        (counted_in_a_queue, collections.deque),
        (counted_in_a_queue, list),
    ],
)
@on_processes(3)
def test_a_large_container_that_begins_to_change(flow, large):
    def switch(model, step):
        # As a number that is never 0, it is no cause for a check.
        model.step = step + 1

    model = Net(flow)
    model.large = large(range(5000))
    assert_trains_alike(model, SPLIT, relative, vectors(*[8] * 6), between=switch)


def test_a_vocabulary_is_not_looked_into_though_the_script_adds_to_it():
    model = Net(plain)
    model.vocabulary = {str(number): number for number in range(5000)}
    pipe = Pipeline(model, loss=F.mse_loss)
    for x, y, _ in vectors(8, 8, 8):
        model.vocabulary[str(len(model.vocabulary))] = 0
        pipe.step(x, y)
    assert len(model.vocabulary) == 5003
    assert len(pipe._arranged.trials.journal.latest().values) < 5000


class ReadsItsWarmth(Block):
    def forward(self, x):
        return super().forward(x) * (2 if self.settings["warmth"] > 1.5 else 1)


def warm(settings, *_):
    settings["warmth"] = settings["warmth"] + 0.25


@pytest.mark.parametrize("microbatches", [1, 4])
@pytest.mark.parametrize("hooked", ["module", "parameter"])
@on_processes(3)
def test_reading_what_a_backward_hook_changes_on_another_rank_is_refused(hooked, microbatches):
    def hook(model, step):
        last = model.blocks[3]
        if step == 0 and hooked == "module":
            last.register_full_backward_hook(lambda *_: warm(last.settings))
        elif step == 0:
            last.linear.bias.register_hook(lambda _: warm(last.settings))

    model, options = build(plain, ReadsItsWarmth), {"microbatches": microbatches, "between": hook}
    assert_refused("reads `.*warmth`", model, SPLIT, relative, batches(), **options)


@on_processes(3)
def test_a_backward_hook_that_sees_the_whole_batch_may_change_its_own_block():
    model = Net(plain, ReadsItsWarmth)
    for block in model.blocks:
        block.settings = {"warmth": 1.0}
    model.blocks[1].register_full_backward_hook(lambda block, *_: warm(block.settings))
    assert_trains_alike(model, SPLIT, relative, batches(), microbatches=1)
    assert_refused("reads `blocks.1.settings.warmth`", model, SPLIT, relative, batches())


@on_processes(3)
def test_a_backward_hook_logs_each_microbatch_once():
    def log(block, _, gradients):
        block.norms[len(block.norms)] = block.latest = gradients[0].norm()

    model = Net(plain)
    model.blocks[1].norms = {}
    model.blocks[1].register_full_backward_hook(log)
    pipe = Pipeline(model, SPLIT, F.mse_loss)
    for x, y, _ in vectors(8, 8):
        pipe.step(x, y)
    norms = model.blocks[1].norms
    assert len(norms) == 8 * (pipe.rank == 1) and all(map(torch.is_tensor, norms.values()))
    assert getattr(model.blocks[1], "latest", None) is norms.get(7)


def dropped(chance):
    def flow(net, x):
        x = net.stem(x)
        for block in net.blocks:
            if chance() > 0.5:
                x = block(x)
        return net.head(x)

    return flow


@pytest.mark.parametrize("seed", [0, 1, 2])
@on_processes(3)
def test_layers_that_are_dropped_at_random(seed):
    random.seed(seed)
    assert_trains_alike(Net(dropped(random.random)), SPLIT, F.mse_loss, vectors(*[8] * 20))


@on_processes(3)
def test_layers_that_torch_drops_for_each_microbatch():
    def flow(net, x):
        net.kept.append(chosen := [bool(torch.rand(()) > 0.5) for _ in net.blocks])
        return dropped(iter(chosen).__next__)(net, x)

    def as_it_fell(net, x):
        return dropped(iter(kept.pop(0)).__next__)(net, x)

    whole = Net(as_it_fell)
    model = Net(flow)
    model.load_state_dict(whole.state_dict())
    model.kept = []
    pipe = Pipeline(model, SPLIT, F.mse_loss)
    for x, y, _ in vectors(*[8] * 12):
        model.kept.clear()
        loss, kept = pipe.step(x, y), list(model.kept)
        expected = accumulated(whole, F.mse_loss, x, y, {})
        expected.backward()
        assert loss == pytest.approx(expected.item(), abs=1e-5)
    for name, parameter in pipe.named_parameters():
        torch.testing.assert_close(parameter.grad, whole.get_parameter(name).grad)


def summed_in_the_order_of_a_set(net, x):
    return net.chain(torch.cat([x[:, :1] * len(name) for name in {*NAMES, "a"}], dim=1))


def memory_kept_after_the_split(net, x):
    x = net.chain(x + getattr(net, "memory", 0))
    net.memory = x.detach().mean()
    return x


def memory_read_within_a_block(net, x):
    x = net.chain(x)
    net.blocks[0].settings["warmth"] = x.detach().mean()
    return x


def buffer_changed_after_the_split(change):
    def flow(net, x):
        x = net.chain(x * net.steps.clone())
        change(net)
        return x

    return flow


def plain_tensor_changed_after_the_split(net, x):
    x = net.chain(x)
    net.blocks[0].settings["tensor"].data.add_(1)
    return x


class ReadsATensor(Block):
    def forward(self, x):
        return super().forward(x * self.settings["tensor"].clone())


def view_of_an_input(net, x):
    first = x[:, :1]
    output = net.chain(x * 1)
    x.mul_(2)
    return output * first


def view_of_a_buffer(net, x):
    view = net.steps[None]
    x = net.chain(x)
    view.add_(1)
    return x * net.steps.clone()


def from_an_iterator(net, x):
    return net.chain(x) * next(net.counter)


@pytest.mark.parametrize("microbatches", [1, 4])
@pytest.mark.parametrize(
    ("flow", "block", "why"),
    [
        (summed_in_the_order_of_a_set, Block, "PYTHONHASHSEED"),
        (memory_kept_after_the_split, Block, "changed after the split"),
        (memory_read_within_a_block, ReadsItsParent, "changed after the split"),
        (plain_tensor_changed_after_the_split, ReadsATensor, "changed after the split"),
        (buffer_changed_after_the_split(lambda net: net.steps.add_(1)), Block, "`steps` changes"),
        (buffer_changed_after_the_split(lambda n: n.steps.data.add_(1)), Block, "`steps` changes"),
        (
            buffer_changed_after_the_split(lambda net: setattr(net, "steps", net.steps + 1)),
            Block,
            "changed after the split",
        ),
        (view_of_an_input, Block, "changed in place"),
        (view_of_a_buffer, Block, "changed in place"),
        (from_an_iterator, Block, "`counter`, an iterator"),
    ],
)
@on_processes(3)
def test_what_the_other_ranks_cannot_follow_is_refused(flow, block, why, microbatches):
    model = build(flow, block)
    model.register_buffer("steps", torch.ones(()))
    model.blocks[0].settings["tensor"], model.counter = torch.ones(()), itertools.count(1)
    why = f"{why}|cannot be cut" if microbatches > 1 else why
    assert_refused(why, model, SPLIT, relative, batches(), microbatches=microbatches)


class Averages(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(6))

    def forward(self, x):
        self.average.lerp_(x.detach().mean(0), 0.001)
        return super().forward(x)


@on_processes(3)
def test_a_buffer_that_microbatches_would_leave_otherwise_is_refused():
    assert_refused("leave `blocks.0.average`", Net(plain, Averages), SPLIT, relative, batches())
    options = {"per_microbatch": True, "forward": accumulated}
    assert_trains_alike(Net(plain, Averages), SPLIT, relative, batches(), **options)


@on_processes()
def test_torchs_own_encoder_with_a_causal_mask():
    layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    mask = {"mask": nn.Transformer.generate_square_subsequent_mask(5)}
    assert_trains_alike(model, ["layers.1"], F.mse_loss, [(*torch.randn(2, 8, 5, 6), mask)])


@on_processes(3)
def test_a_failed_step_leaves_the_state_as_it_was():
    model = Net(plain, InPlace)
    pipe, [(x, y, _)] = Pipeline(model, SPLIT, F.mse_loss), vectors(8)
    pipe.step(x, y)
    before = pipe.state_dict()
    with pytest.raises(opweave.TaskError):
        pipe.step(x, y[:, :5])
    torch.testing.assert_close(pipe.state_dict(), before, rtol=0, atol=0)
