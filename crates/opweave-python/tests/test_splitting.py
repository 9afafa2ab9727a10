"""Forward passes that make splitting hard: each gives the whole model's gradients, or an error."""

import collections
import dataclasses
import threading

import pytest
import torch
from nets import SPLIT, Block, Net, plain
from opweave.torch import Pipeline, SplitError, _private
from pool import on_processes
from ranks import as_threads
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from training import assert_trains_alike, on_ranks, vectors

Pair = collections.namedtuple("Pair", "left right")


class Flip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient


class FlipInPassing(Flip):
    @staticmethod
    def forward(ctx, x):
        return x


def residual(net, x):
    x = net.stem(x)
    for block in net.blocks:
        x = x + block(x)
    return net.head(x)


def long_skips(net, x):
    skips = []
    for block in net.blocks:
        skips.append(F.gelu(x := block(x)))
    return net.head(sum(skips))


def half_evaluated_expression(net, x):
    return net.stem(x).sin() * net.chain(x)


def weight_on_every_stage(net, x):
    for block in net.blocks:
        x = block(x * net.scale)
    return F.linear(x, net.stem.weight.T) + net.stem(x)


def derived_weight(net, x):
    derived = net.stem.weight.tanh()
    return net.chain(x @ derived) @ derived


def branch_on_values(net, x):
    x = net.stem(x)
    factor = 2.0 if x.isfinite().all() and x.argmax().item() >= 0 else 0.0
    top = x.max(dim=1, keepdim=True)
    return net.chain(x) * factor + top.values + top.indices


def in_place(net, x):
    x = net.stem(x)
    for block in net.blocks:
        out = block(x) * 2
        out += x
        x = out.relu_()
    return x


def input_changed_in_place(net, x):
    x[:, 0] *= 3
    return net.chain(x) + x


def constant_filled_in_place(net, x):
    filled = torch.Tensor(6).fill_(2.0)
    return net.chain(x) * filled


def frozen_start(net, x):
    with torch.no_grad():
        x = net.blocks[1](net.blocks[0](x))
    return net.head(net.blocks[3](net.blocks[2](x)))


def own_function(net, x):
    for block in net.blocks:
        x = Flip.apply(block(x))
    return x


def own_function_that_returns_its_input(net, x):
    for block in net.blocks:
        x = FlipInPassing.apply(block(x))
    return x


def checkpoints(net, x):
    for block in net.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return net.head(x)


def checkpoints_that_begin_with_a_stage(net, x):
    def two_blocks(x):
        assert x.dim() == 2
        return net.blocks[2](net.blocks[1](x))

    return net.blocks[3](checkpoint(two_blocks, net.blocks[0](x), use_reentrant=False))


def hook_on_a_tensor_that_crosses(net, x):
    x = net.stem(x)
    x.register_hook(lambda gradient: gradient * 3)
    return net.chain(x) + x


def comparisons(net, x):
    kept, scores = x.sin(), net.stem(x)
    masks = [kept < x.cos(), kept <= x.cos(), kept > x.cos(), kept >= x.cos()]
    masks += [kept == x.cos(), kept != x.cos(), x < scores.detach()]
    return net.chain(scores * sum(masks)) + kept


def saved_elsewhere(net, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        return net.chain(x)


def shape_of_anothers_weight(net, x):
    return net.chain(x).to(net.blocks[0].linear.weight.dtype) / net.blocks[0].linear.weight.numel()


def catches_everything(net, x):
    try:
        return net.chain(x)
    except Exception:
        return x


def integers_and_views(net, x):
    x = net.stem(x)
    left, right = x.chunk(2, dim=1)
    order = x.argsort(dim=1)
    return net.chain(x).gather(1, order) + torch.cat([right, left], dim=1)


class Keeps(Block):
    def forward(self, x):
        x = super().forward(x)
        self.extra = x.square().mean(dim=1, keepdim=True)
        return x


class KeepsItsOutput(Block):
    def forward(self, x):
        self.extra = super().forward(x)
        return self.extra


def kept_in_attributes(net, x):
    return net.chain(x) + sum(block.extra for block in net.blocks)


class Appends(Block):
    def forward(self, x, extras):
        extras.append(x.cos())
        return super().forward(x)


def kept_in_a_list(net, x):
    extras = []
    for block in net.blocks:
        x = block(x, extras)
    return x + sum(extras)


side = threading.local()


class KeepsGlobally(Block):
    def forward(self, x):
        x = super().forward(x)
        side.outputs.append(x)
        return x


class AddsGlobally(Block):
    def forward(self, x):
        side.total.add_(x.square())
        return super().forward(x)


def kept_globally(net, x):
    side.outputs, side.total = [], torch.zeros_like(x)
    x = net.chain(x) + sum(side.outputs) + side.total
    del side.outputs, side.total
    return x


def kept_by_hooks(net, x):
    seen = []
    hooks = [
        block.linear.register_forward_hook(lambda _, __, out: seen.append(out))
        for block in net.blocks
    ]
    try:
        return net.chain(x) + sum(seen)
    finally:
        for hook in hooks:
            hook.remove()


@dataclasses.dataclass
class Boxed:
    x: torch.Tensor


class Structured(Block):
    def forward(self, x):
        return {"pair": Pair(super().forward(x), [x.sin(), 3]), "none": None}


def structured(net, x):
    for block in net.blocks:
        pair = block(x)["pair"]
        x = pair.left + pair.right[0] / pair.right[1]
    return x


class Boxes(Block):
    def forward(self, box):
        return Boxed(super().forward(box.x))


def boxed(net, x):
    box = Boxed(x)
    for block in net.blocks:
        box = block(box)
    return box.x


class Twice(Block):
    def forward(self, x):
        return super().forward(super().forward(x)) @ self.linear.weight


class ScalesItsGradient(Block):
    def forward(self, x):
        x = self.linear(x)
        x.register_hook(lambda gradient: gradient * 3)
        return x.tanh()


class CheckpointsItself(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True)


class Normalized(Block):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.weight_norm(self.linear)


CASES = [
    (plain, Block),
    (residual, Block),
    (long_skips, Block),
    (half_evaluated_expression, Block),
    (weight_on_every_stage, Block),
    (derived_weight, Block),
    (branch_on_values, Block),
    (in_place, Block),
    (input_changed_in_place, Block),
    (constant_filled_in_place, Block),
    (frozen_start, Block),
    (own_function, Block),
    (own_function_that_returns_its_input, Block),
    (checkpoints, Block),
    (checkpoints_that_begin_with_a_stage, Block),
    (saved_elsewhere, Block),
    (comparisons, Block),
    (hook_on_a_tensor_that_crosses, Block),
    (shape_of_anothers_weight, Block),
    (catches_everything, Block),
    (integers_and_views, Block),
    (kept_in_attributes, Keeps),
    (kept_in_attributes, KeepsItsOutput),
    (kept_in_a_list, Appends),
    (kept_globally, KeepsGlobally),
    (kept_globally, AddsGlobally),
    (kept_by_hooks, Block),
    (structured, Structured),
    (boxed, Boxes),
    (plain, Twice),
    (plain, ScalesItsGradient),
    (plain, CheckpointsItself),
    (plain, Normalized),
]


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
@pytest.mark.parametrize(("flow", "block"), CASES)
@on_processes(3)
def test_gradients_are_the_whole_models(flow, block, schedule):
    batches = vectors(8, 7, 3)
    assert_trains_alike(Net(flow, block), SPLIT, F.mse_loss, batches, schedule=schedule)


def test_a_checkpoint_that_begins_a_stage_is_in_force():
    model, within = Net(checkpoints), set()
    model.blocks[1].register_forward_pre_hook(lambda *_: within.add(len(_private.checkpoints())))
    Pipeline(model, SPLIT[:1], F.mse_loss, schedule="looped-bfs").step(*vectors(8)[0][:2])
    assert within == {1}


def test_each_rank_ends_up_with_the_weights_that_it_uses():
    held = assert_trains_alike(Net(plain), SPLIT, F.mse_loss, vectors(4))
    modules = [{name.split(".linear")[0].split(".weight")[0] for name in own} for own in held]
    assert [{name for name in own if "bias" not in name} for own in modules] == [
        {"stem", "blocks.0", "scale"},
        {"blocks.1", "blocks.2", "scale"},
        {"blocks.3", "head", "scale"},
    ]


def test_a_stage_may_begin_within_a_block_or_with_a_change_in_place():
    model = nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True), Block(), Block())
    assert_trains_alike(model, ["1", "3.linear"], F.mse_loss, vectors(8, 8))


def test_a_weight_may_be_first_used_in_a_later_step():
    def sometimes(net, x):
        return net.chain(net.stem(x) if x[0, 0] > 0 else x)

    batches = vectors(8, 8, 8, 8)
    for step, (x, _, _) in enumerate(batches):
        x[:, 0] = step % 2
    assert_trains_alike(Net(sometimes), SPLIT, F.mse_loss, batches)


def test_a_block_may_share_a_weight_that_only_a_later_one_uses():
    def flow(net, x):
        return plain(net, x) * net.blocks[3].extra

    model = Net(flow)
    model.blocks[0].extra = model.blocks[3].extra = nn.Parameter(torch.randn(6))
    assert_trains_alike(model, SPLIT, F.mse_loss, vectors(8, 8))


def test_a_backward_hook_on_the_module_before_a_split():
    model = Net(plain)
    model.blocks[0].register_full_backward_hook(lambda _, gradients, __: (gradients[0] * 2,))
    assert_trains_alike(model, SPLIT, F.mse_loss, vectors(8, 8))


def test_random_numbers_before_a_split_are_the_same_after_it():
    def noisy(net, x):
        noise = torch.randn_like(x)
        net.blocks[0](x)
        return net.blocks[1](x + noise) * 0 + noise

    class Identity(Block):
        def forward(self, x):
            side.seen = x
            return super().forward(x)

    def loss(noise, x):
        return F.mse_loss(side.seen - noise, x)

    x = torch.randn(4, 6)
    losses = on_ranks(Net(noisy, Identity), 2, lambda p: p.step(x, x), split=SPLIT[:1], loss=loss)
    assert losses == pytest.approx([0, 0], abs=1e-10)


def skipped(net, x):
    return net.blocks[2](net.blocks[1](net.blocks[0](x)))


def backwards(net, x):
    return net.blocks[1](net.blocks[3](x))


def looped(net, x):
    return net.chain(net.chain(x))


def reentrant(net, x):
    x = net.stem(x)
    for block in net.blocks:
        x = checkpoint(block, x, use_reentrant=True)
    return x


def within_a_checkpoint(net, x):
    return net.head(checkpoint(net.chain, net.stem(x), use_reentrant=False))


def within_an_outer_checkpoint(net, x):
    return checkpoint(checkpoints, net, x, use_reentrant=False)


def weight_changed_on_one_rank(net, x):
    with torch.no_grad():
        net.scale.mul_(0.5)
    return net.chain(x * net.scale) * net.scale


def computed_out_of_sight(net, x):
    x = net.stem(x)
    with torch._C.DisableTorchFunction():
        x = x * 2
    return net.chain(x)


def views_changed_later(net, x):
    whole = net.stem(x)
    part = whole[:, :3]
    x = net.chain(x)
    part.mul_(2)
    return x + whole


def forces(net, x):
    x = net.stem(x)
    return torch.autograd.grad((net.chain(x) * x).sum(), x, create_graph=True)[0]


def differs_by_rank(net, x):
    return net.chain(x.sin() if side.rank else x.cos())


def buffer_on_two_ranks(net, x):
    return net.norm(net.chain(net.norm(x)))


@pytest.mark.parametrize(
    ("flow", "why"),
    [
        (skipped, "returned without calling `blocks.3`"),
        (backwards, "`blocks.3` is called before `blocks.1`"),
        (looped, "`blocks.0.linear.weight` is used in a stage whose rank does not hold it"),
        (reentrant, "`blocks.1` is called with gradients off"),
        (within_a_checkpoint, "`blocks.1` is called in the middle of a checkpoint"),
        (within_an_outer_checkpoint, "`blocks.1` is called in the middle of a checkpoint"),
        (weight_changed_on_one_rank, "`scale` changes in the forward pass"),
        (computed_out_of_sight, "by an extension that torch does not announce"),
        (views_changed_later, "two views of one tensor cross a split"),
        (forces, "takes a gradient across the split"),
        (differs_by_rank, "takes another path on this rank"),
        (buffer_on_two_ranks, "`norm.running_mean` changes in the forward pass"),
    ],
)
@on_processes(3)
def test_every_rank_is_told_why_a_model_cannot_be_split(flow, why):
    model = Net(flow)
    model.norm = nn.BatchNorm1d(6)
    x, y, _ = vectors(8)[0]

    def worker(pipe):
        side.rank = pipe.rank
        with pytest.raises(SplitError, match=why):
            pipe.step(x, y)
        assert not _private.checkpoints()

    on_ranks(model, 3, worker, split=SPLIT, loss=F.mse_loss)


@pytest.mark.parametrize(
    ("split", "why"),
    [
        (["block.1"], "no module `block.1`\nhint: did you mean `blocks.1`"),
        (["blocks"], "is a ModuleList, which never runs"),
        (["blocks.2", "blocks.1"], "`blocks.1` is out of order"),
        (["blocks.1", "blocks.1"], "cannot begin two stages"),
        ([""], "no module ``"),
        ([nn.ReLU()], "takes the names of modules, not ReLU"),
    ],
)
def test_a_bad_split_is_refused_at_once(split, why):
    with pytest.raises(SplitError, match=why):
        on_ranks(Net(plain), 2, print, split=split, loss=F.mse_loss)


def test_parameters_that_share_only_their_memory_are_refused():
    def worker(job):
        model = Net(plain)
        model.head.weight.data = model.stem.weight.data
        with pytest.raises(SplitError, match="share their memory"):
            Pipeline(model, ["blocks.1"], F.mse_loss, job=job)

    as_threads(2, worker)
