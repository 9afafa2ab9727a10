"""The rest of a training loop: scaling, saving, resuming and verifying."""

import copy
import io
import random

import opweave
import pytest
import torch
from nets import Block, Net, plain
from opweave.torch import Pipeline, VerifyError, _private
from pool import on_processes
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint
from training import assert_trains_alike, close, gradients, vectors

SPLIT = ["blocks.2"]
FOUR = ["blocks.1", "blocks.2", "blocks.3"]


def train(pipe, optimizer, batches, after=lambda: None):
    losses = []
    for x, y, _ in batches:
        optimizer.zero_grad()
        losses.append(pipe.step(x, y))
        after()
        optimizer.step()
    return losses


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("where", ["stem", "head"])
@on_processes()
def test_a_scaler_skips_on_all_ranks_when_one_overflows(where, fused):
    whole = Net(plain)
    model, overflows = copy.deepcopy(whole), [False]
    for one in (whole, model):
        one.get_submodule(where).bias.register_hook(lambda g: g * torch.inf if overflows[0] else g)
    scaler, its_scaler = torch.amp.GradScaler("cpu"), torch.amp.GradScaler("cpu")
    pipe = Pipeline(model, SPLIT, lambda *both: scaler.scale(F.mse_loss(*both)))
    ours, theirs = (torch.optim.SGD(one.parameters(), 0.1, fused=fused) for one in (pipe, whole))
    for step, (x, y, _) in enumerate(vectors(8, 8, 8, 8)):
        overflows[0] = step in (0, 2)
        pipe.step(x, y)
        its_scaler.scale(F.mse_loss(whole(x), y)).backward()
        if not fused:
            scaler.unscale_(ours), pipe.clip_grad_norm_(0.1)
            its_scaler.unscale_(theirs), nn.utils.clip_grad_norm_(whole.parameters(), 0.1)
        for one, optimizer in ((scaler, ours), (its_scaler, theirs)):
            one.step(optimizer)
            one.update()
            optimizer.zero_grad()
    assert scaler.get_scale() == its_scaler.get_scale() == 2.0**14
    for name, parameter in pipe.named_parameters():
        close(parameter, whole.get_parameter(name), name)


@on_processes()
def test_a_parameters_hooks_see_the_batchs_gradient():
    def hooked(model, step):
        for parameter in model.parameters() if step == 0 else ():
            parameter.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))

    assert_trains_alike(tied(), SPLIT, F.mse_loss, vectors(8, 8), between=hooked)


@on_processes()
def test_an_optimizer_within_the_backward_pass():
    def update(parameter):
        parameter.data.sub_(0.1 * parameter.grad)
        parameter.grad = None

    whole, stages = tied(), [Block(), Block()]
    model = copy.deepcopy(whole)
    for parameter in nn.ModuleList([whole, model, *stages]).parameters():
        parameter.register_post_accumulate_grad_hook(update)
    pipe = Pipeline(model, SPLIT, F.mse_loss)
    for x, y, _ in vectors(8, 8, 8):
        expected = F.mse_loss(whole(x), y)
        expected.backward()
        close(pipe.step(x, y), expected.item(), "loss")
    with pytest.raises(opweave.torch.CutError, match="in their backward pass"):
        Pipeline.from_stages(stages, F.mse_loss).step(x, y)


def tied():
    model = Net(plain)
    model.head.weight = model.stem.weight
    return model


@on_processes()
def test_torchs_own_clipping_is_refused_where_it_sees_one_ranks_gradients():
    model, other, [(x, y, _)] = Net(plain), Net(plain), vectors(8)
    pipe = Pipeline(model, SPLIT, F.mse_loss)
    pipe.step(x, y)
    before = gradients(pipe.named_parameters())
    for parameters in (model.parameters(), list(pipe.parameters()), next(pipe.parameters())):
        with pytest.raises(opweave.UsageError, match="pipe.clip_grad_norm_"):
            clip_grad_norm_(parameters, 0.01)
    torch.testing.assert_close(gradients(pipe.named_parameters()), before, rtol=0, atol=0)

    # A model that is not split is clipped as ever, also in copies.
    whole = copy.deepcopy(other)
    F.mse_loss(whole(x), y).backward()
    copies = Pipeline(other, loss=F.mse_loss, data_parallel=2)
    copies.step(x, y)
    close(*(clip_grad_norm_(one.parameters(), 0.01) for one in (copies, whole)), "norm")
    close(clip_grad_norm_(whole.parameters(), 1).item(), 0.01, "clipped norm")


@on_processes()
def test_tied_copies_that_drift_apart_are_noticed():
    model = tied()
    pipe = Pipeline(model, SPLIT, F.mse_loss)
    optimizer = torch.optim.SGD(pipe.parameters(), 0.1)

    def clip_by_hand():
        norm = nn.utils.get_total_norm([p.grad for p in pipe.parameters() if p.grad is not None])
        nn.utils.clip_grads_with_norm_(pipe.parameters(), 0.01, norm)

    train(pipe, optimizer, vectors(8), clip_by_hand)
    for call in (pipe.state_dict, lambda: pipe.step(*vectors(8)[0][:2])):
        with pytest.raises(opweave.UsageError, match="(?s)drifted apart.*pipe.clip_grad_norm_"):
            call()


@on_processes()
def test_tied_copies_that_differ_by_rounding_are_made_alike():
    model, [(x, y, _)] = tied(), vectors(8)
    pipe, before = Pipeline(model, SPLIT, F.mse_loss), model.head.weight.detach().clone()
    pipe.step(x, y)
    if pipe.rank == 1:
        model.head.weight.data = before.nextafter(before * 2)
    pipe.step(x, y)
    assert torch.equal(model.head.weight, before)


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model.state_dict(),
        lambda model: model.blocks.state_dict(),
        lambda model: model(torch.ones(1, 6)),
        lambda model: torch.save(list(model.parameters()), io.BytesIO()),
        copy.deepcopy,
    ],
)
@on_processes()
def test_a_split_model_gives_nothing_hollow(use):
    model = Net(plain)
    Pipeline(model, SPLIT, F.mse_loss).close()
    with pytest.raises(opweave.UsageError, match=r"(?s)is on another rank.*pipe.state_dict\(\)"):
        use(model)
    with pytest.raises(opweave.UsageError, match="split already"):
        Pipeline(model, SPLIT, F.mse_loss)


def start(state=None, order=list, **options):
    torch.manual_seed(0)
    pipe = Pipeline(tied(), **{"split": FOUR, "loss": F.mse_loss} | options)
    if state is not None:
        pipe.load_state_dict(state)
    return pipe, torch.optim.Adam(order(list(pipe.parameters())), 0.05)


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "interleaved-1f1b"},
        {"schedule": "zero-bubble-v"},
        {"split": SPLIT},
        {"schedule": "interleaved-1f1b", "order": lambda parameters: parameters[::-1]},
    ],
)
@on_processes()
def test_an_optimizers_state_goes_to_its_own_weights(options):
    batches = vectors(*[8] * 6)
    pipe, optimizer = start(schedule="interleaved-1f1b")
    train(pipe, optimizer, batches[:3])
    weights, saved = pipe.state_dict(), through_a_file(optimizer.state_dict())
    expected = train(pipe, optimizer, batches[3:])
    pipe, optimizer = start(weights, **options)
    optimizer.load_state_dict(saved)
    assert train(pipe, optimizer, batches[3:]) == pytest.approx(expected, abs=1e-6)


@on_processes()
def test_another_ranks_optimizer_state_is_refused():
    pipe, optimizer = start(split=SPLIT)
    train(pipe, optimizer, vectors(8))
    other = pipe._group.send(optimizer.state_dict(), (0, 1))
    optimizer.load_state_dict(other)
    pipe.step(*vectors(8)[0][:2])
    if pipe.rank == 1:
        with pytest.raises(opweave.UsageError, match="saved for other weights.*`blocks.2"):
            optimizer.step()


class Drops(Block):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.5, self.training)


def losses_with_dropout(steps, state=None, between=lambda *_: None, **options):
    torch.manual_seed(0)
    pipe, x = Pipeline(Net(plain, Drops), FOUR, F.mse_loss, **options), torch.ones(8, 6)
    if state is not None:
        torch.set_rng_state(state)
    return [(between(pipe, x), pipe.step(x, x))[1] for _ in range(steps)]


@on_processes()
def test_dropout_goes_on_after_a_resume_whatever_else_is_called():
    straight = losses_with_dropout(6, schedule="looped-bfs")
    assert len(set(straight)) == 6
    first = losses_with_dropout(3, schedule="looped-bfs")
    assert (
        first + losses_with_dropout(3, torch.get_rng_state(), schedule="zero-bubble-v") == straight
    )
    for call in (Pipeline.evaluate, Pipeline.verify):
        between = lambda pipe, x, call=call: call(pipe, x, x)  # noqa: E731
        assert losses_with_dropout(6, between=between, schedule="looped-bfs") == straight


@on_processes()
def test_the_scripts_generator_stays_alike_on_all_ranks():
    model, [(x, y, _)] = Net(plain), vectors(8)
    pipe, before = Pipeline(model, SPLIT, F.mse_loss), torch.get_rng_state()
    pipe.step(x, y)
    assert torch.equal(torch.get_rng_state(), before)
    model.blocks[0].register_forward_hook(lambda *call: F.dropout(call[2]))
    pipe.step(x, y)
    assert len(set(pipe._group.gather(torch.rand(()).item()))) == 1


class Checkpointed(Block):
    runs = 0

    def __init__(self):
        super().__init__()
        self.more = nn.Sequential(*(Block() for _ in range(4)))

    def body(self, x):
        Checkpointed.runs += 1
        return self.more(F.dropout(super().forward(x), self.rate))

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=False)


@pytest.mark.parametrize(("schedule", "runs"), [("1f1b", 2), ("zero-bubble", 3)])
@on_processes()
def test_how_often_a_checkpointed_block_runs(schedule, runs):
    model, [(x, y, _)] = nn.Sequential(Block(), Checkpointed()), vectors(8)
    model[1].rate = 0.0
    assert_trains_alike(model, ["1"], F.mse_loss, vectors(8, 8), schedule=schedule)
    model[1].rate = 0.3
    pipe = Pipeline(model, ["1"], F.mse_loss, schedule=schedule)
    assert pipe.verify(x, y).gradient_error < 1e-5
    pipe.step(x, y)
    Checkpointed.runs = 0
    pipe.step(x, y)
    assert pipe.rank == 0 or Checkpointed.runs == 4 * runs


class HasExtra(Block):
    """As a layer that keeps the scales of its 8-bit gradients."""

    def __init__(self):
        super().__init__()
        self.largest = torch.zeros(())
        self.linear.bias.register_hook(lambda gradient: self.set_extra_state(gradient.abs().max()))

    def get_extra_state(self):
        return {"largest": self.largest}

    def set_extra_state(self, state):
        self.largest = state["largest"] if isinstance(state, dict) else state


@on_processes()
def test_extra_state_comes_from_the_rank_that_runs_its_module():
    model = Net(plain, HasExtra)
    pipe = Pipeline(model, SPLIT, F.mse_loss)
    pipe.step(*vectors(8)[0][:2])
    own = pipe._group.gather([block.largest.item() for block in model.blocks])
    state = pipe.state_dict()
    if pipe.rank == 0:
        saved = [state[f"blocks.{at}._extra_state"]["largest"].item() for at in range(4)]
        assert saved == own[0][:2] + own[1][2:] and all(saved)
    model = Net(plain, HasExtra)
    Pipeline(model, SPLIT, F.mse_loss).load_state_dict(state)
    assert [block.largest.item() for block in model.blocks] == own[0][:2] + own[1][2:]


class Busy(Block):
    def __init__(self):
        super().__init__()
        self.norm, self.calls, self.history = nn.BatchNorm1d(6), 0, []

    def forward(self, x):
        self.calls += 1
        self.history.append(len(x))
        return F.dropout(self.norm(super().forward(x)), 0.2) * random.random() * self.calls


@on_processes()
def test_verify_changes_nothing():
    model, [(x, y, _)] = Net(plain, Busy), vectors(16)
    pipe = Pipeline(model, SPLIT, F.mse_loss)

    def everything():
        python = [(block.calls, list(block.history)) for block in model.blocks], random.getstate()
        tensors = pipe.state_dict(), gradients(pipe.named_parameters()), torch.get_rng_state()
        return python, tensors

    for _ in range(2):
        before = everything()
        result = pipe.verify(x, y)
        assert result.gradient_error < 1e-4 and not result.in_eval_mode
        assert everything()[0] == before[0]
        torch.testing.assert_close(everything()[1], before[1], rtol=0, atol=0)
        pipe.step(x, y)


@on_processes()
def test_verify_finds_what_differs_only_in_training_mode():
    def flow(net, x):
        x = F.dropout(net.chain(x), 0.1, net.training)
        # The ranks are meant to run the same code.
        return x * 2 if net.training and opweave.join().rank == 1 else x

    model, [(x, y, _)] = Net(flow), vectors(8)
    pipe = Pipeline(model, SPLIT, F.mse_loss)
    with pytest.raises(VerifyError, match="the gradient of `.*` by"):
        pipe.verify(x, y)
    model.eval()
    pipe.verify(x, y)


@pytest.mark.parametrize("release", ["2.10.0", "2.17.0+cpu"])
def test_other_releases_of_torch_are_refused(monkeypatch, release):
    monkeypatch.setattr(torch, "__version__", release)
    with pytest.raises(opweave.UsageError, match="(?s)needs torch 2.11 to 2.16.*from_stages"):
        Pipeline(Block(), [], F.mse_loss)
    Pipeline.from_stages([Block()], F.mse_loss).step(*vectors(4)[0][:2])


def test_the_tests_run_on_the_oldest_or_the_newest_release():
    assert tuple(map(int, torch.__version__.split(".")[:2])) in (_private.OLDEST, _private.NEWEST)
