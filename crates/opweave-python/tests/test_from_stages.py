"""Stages that are made by hand."""

import copy
import types

import opweave
import pytest
import torch
from nets import Block
from opweave.torch import CutError, Pipeline, SplitError, _private
from pool import on_processes
from test_losses import LOSSES, padded
from torch import nn
from torch.nn import functional as F
from training import assert_trains_alike, by_hand, close, vectors


class First(Block):
    def forward(self, x, scale=1.0):
        return {"x": super().forward(x) * scale, "same": (x, x), "rows": len(x), "none": None}


class Second(Block):
    def forward(self, given):
        return super().forward(given["x"].relu_()), given["same"][0].transpose(0, 1)


class Third(Block):
    def forward(self, x, turned):
        return super().forward(x) + turned.transpose(0, 1).view(x.shape)


class Together(nn.Sequential):
    def forward(self, x, **options):
        return self[3](self[2](*self[1](self[0](x, **options))))


def four():
    model = Together(First(), Second(), Third(), Block())
    model[3].linear.weight = model[0].linear.weight
    return model


@pytest.mark.parametrize("loss", ["mean", "two divisors"])
@pytest.mark.parametrize("schedule", ["interleaved-1f1b", "zero-bubble-v"])
@on_processes()
def test_structures_ties_and_padding(schedule, loss):
    batches = [(x, y, {"scale": 2.0}) for x, y, _ in padded()]
    assert_trains_alike(four(), [], LOSSES[loss], batches, 2, build=by_hand, schedule=schedule)


@on_processes()
def test_it_needs_nothing_private_of_torchs():
    def refuse(*_):
        raise AssertionError("a private name was used")

    with pytest.MonkeyPatch.context() as patch:
        for name, value in vars(_private).items():
            # These two work on any release: a module that lacks the name is taken as it is.
            if isinstance(value, types.FunctionType) and name not in ("signature_of", "uncompiled"):
                patch.setattr(_private, name, refuse)
        pipe, [(x, y, _)] = by_hand(four(), [], F.mse_loss, schedule="looped-bfs"), vectors(8)
        assert pipe.verify(x, y).gradient_error < 1e-5
        close(pipe.step(x, y), pipe.evaluate(x, y), "loss")


def test_a_compiled_stage_takes_a_tuple_apart_too():
    model, [(x, y, _)] = four(), vectors(8)
    expected = F.mse_loss(model(x), y).item()
    model[2] = torch.compile(model[2], backend="eager")
    close(by_hand(model, [], F.mse_loss, schedule="looped-bfs").step(x, y), expected, "loss")


@on_processes()
def test_other_ranks_stages_may_be_on_the_meta_device():
    stages, [(x, y, _)] = [Block(), Block()], vectors(8)
    expected = F.mse_loss(stages[1](stages[0](x)), y).item()
    stages[1 - opweave.join().rank].to("meta")
    close(Pipeline.from_stages(stages, F.mse_loss).step(x, y), expected, "loss")


class Twice(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        return self.block(self.block(x))


@on_processes()
def test_it_is_the_way_out_for_layers_that_run_in_a_loop():
    block = Block()
    model = nn.Sequential(Twice(block), Twice(block))
    assert_trains_alike(model, [], F.mse_loss, vectors(8, 8), 2, build=by_hand)


class Warms(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * min(1, self.calls / 3)


@on_processes()
def test_a_stages_own_state_changes_once_in_a_step():
    model = nn.Sequential(Warms(), Warms())
    assert_trains_alike(model, [], F.mse_loss, vectors(8, 8, 8, 8), 2, build=by_hand)


class Returns(Block):
    def __init__(self, what):
        super().__init__()
        self.what = what

    def forward(self, x):
        return self.what(super().forward(x) if torch.is_tensor(x) else x)


@pytest.mark.parametrize(
    ("first", "second", "error", "why"),
    [
        (lambda x: {x}, None, SplitError, "stage 0 returns an object of type set"),
        (lambda x: (x + 0,) * 1 + (lambda: 0,), None, SplitError, "type function"),
        (lambda x: x - x.mean(0), lambda x: x, CutError, "cannot be cut"),
        (lambda x: [y := x + 0, y[:, :1]], lambda v: v[0].mul_(2) + v[1], SplitError, "two views"),
    ],
)
@on_processes()
def test_refusals(first, second, error, why):
    pipe = Pipeline.from_stages([Returns(first), Returns(second)], F.mse_loss)
    with pytest.raises(error, match=why):
        pipe.step(*vectors(8)[0][:2])


def test_bad_stages():
    with pytest.raises(opweave.UsageError, match="a list of modules"):
        Pipeline.from_stages([copy.copy], F.mse_loss)
