"""Losses as people write them: each gives one process's gradients, whatever the padding."""

import copy
import math

import opweave
import pytest
import torch
from nets import Block, Net, plain
from opweave.torch import Pipeline
from pool import on_processes
from torch import nn
from torch.nn import functional as F
from training import accumulated, assert_refused, assert_trains_alike, close, vectors

SPLIT = ["blocks.2"]
CLASSES = torch.tensor([0.2, 1.0, 3.0, 0.0, 0.7, 2.0])


def padded(ignored=-100):
    """No padding at first. Then uneven padding, with whole microbatches of it, and uneven rows."""
    batches = []
    for lengths in ([5] * 8, [5, 4, 1, 2, 5, 3, 3, 1], [0, 0, 5, 2, 0, 0, 4, 1], [3, 5, 1, 0, 2]):
        kept = torch.arange(5) < torch.tensor(lengths)[:, None]
        labels = torch.randint(1, 6, kept.shape).masked_fill(~kept, ignored)
        batches.append((torch.randn(*kept.shape, 6), labels, {}))
    return batches


def entropy(output, y, **options):
    return F.cross_entropy(output.flatten(0, 1), y.flatten(), **options)


def each(output, y):
    return entropy(output, y, reduction="none").view(y.shape), y >= 0


def masked(how):
    return lambda output, y: how(*each(output, y))


def returns_early(output, y):
    return entropy(output, y) if (y >= 0).any() else output.sum() * 0


def added_in_place(output, y):
    loss = entropy(output, y)
    loss += 0.1 * output.square().mean()
    loss /= 3
    return loss


def row_by_row(output, y):
    return sum(F.mse_loss(row, row.detach().flip(1)) for row in output) / len(output)


class Fused(torch.autograd.Function):
    """As a kernel that gives the mean and its gradient, and shows neither's divisor."""

    @staticmethod
    def forward(context, output, y):
        kept = (y >= 0)[..., None]
        context.gradient = 2 * output * kept / max(1, kept.flatten().tolist().count(True))
        return torch.tensor(float((context.gradient * output).flatten().cumsum(0)[-1]) / 2)

    @staticmethod
    def backward(context, gradient):
        return gradient * context.gradient, None


LOSSES = {
    "mean": entropy,
    "sum": lambda output, y: entropy(output, y, reduction="sum"),
    "class weights": lambda output, y: entropy(output, y, weight=CLASSES),
    "smoothing": lambda output, y: entropy(output, y, label_smoothing=0.1),
    "shifted": lambda output, y: entropy(output[:, :-1], y[:, 1:]),
    "classes in the middle": lambda output, y: F.cross_entropy(output.transpose(1, 2), y),
    "nll": lambda output, y: F.nll_loss(output.log_softmax(-1).flatten(0, 1), y.flatten()),
    "module": lambda output, y: nn.CrossEntropyLoss()(output.flatten(0, 1), y.flatten()),
    "selected": lambda output, y: F.mse_loss(
        output[y >= 0], torch.ones(6).expand_as(output[y >= 0])
    ),
    "sum by count": masked(lambda loss, kept: loss.sum() / kept.sum()),
    "sum by clamped count": masked(lambda loss, kept: loss.sum() / kept.sum().clamp(min=1)),
    "sum by count and epsilon": masked(lambda loss, kept: loss.sum() / (kept.float().sum() + 1e-8)),
    "sum by item": masked(lambda loss, kept: loss.sum() / max(1, kept.sum().item())),
    "sum by max": masked(lambda loss, kept: loss.sum() / max(kept.sum(), 1)),
    "sum by rows": masked(lambda loss, kept: loss.sum() / len(loss)),
    "sum by constant": masked(lambda loss, kept: loss.sum() / 40),
    "mean by mean": masked(lambda loss, kept: loss.mean() / kept.float().mean()),
    "mean of those kept": masked(lambda loss, kept: loss[kept].mean()),
    "mean over all": masked(lambda loss, kept: loss.mean()),
    "mean of rows": masked(lambda loss, kept: (loss.sum(1) / kept.sum(1).clamp(min=1)).mean()),
    "weights that add up to one": masked(lambda loss, kept: (loss * (kept / kept.sum())).sum()),
    "root": lambda output, y: entropy(output, y).sqrt(),
    "two divisors": lambda output, y: entropy(output, y) + output.square().mean(),
    "stacked": lambda o, y: torch.stack([entropy(o, y), entropy(o[:, 1:], y[:, :-1])]).mean(),
    "dice": lambda o, y: 1 - (o.sigmoid()[..., 0] * (y > 2)).sum() / (o.sigmoid().sum() + 1),
    "returns early": returns_early,
    "added in place": added_in_place,
    "row by row": row_by_row,
}


@pytest.mark.parametrize("name", list(LOSSES))
@on_processes()
def test_a_loss_needs_no_count(name):
    assert_trains_alike(Net(plain), SPLIT, LOSSES[name], padded())


@pytest.mark.parametrize("name", ["mean", "sum", "sum by count", "two divisors", "returns early"])
@on_processes()
def test_evaluate_needs_none_either(name):
    model = Net(plain)
    pipe = Pipeline(copy.deepcopy(model), SPLIT, LOSSES[name])
    for x, y, _ in padded():
        close(pipe.evaluate(x, y), LOSSES[name](model(x), y).item(), name)


@pytest.mark.parametrize("schedule", ["gpipe", "zero-bubble", "interleaved-1f1b", "zero-bubble-v"])
@pytest.mark.parametrize("name", ["mean", "two divisors"])
@on_processes()
def test_under_other_schedules(name, schedule):
    split = SPLIT if schedule in ("gpipe", "zero-bubble") else ["blocks.1", "blocks.2", "blocks.3"]
    assert_trains_alike(Net(plain), split, LOSSES[name], padded(), 2, schedule=schedule)


@on_processes()
def test_any_ignore_index():
    assert_trains_alike(Net(plain), SPLIT, lambda o, y: entropy(o, y, ignore_index=0), padded(0))


@on_processes()
def test_a_batch_of_nothing_but_padding_is_nan_as_in_one_process():
    pipe, [(x, y, _), *_] = Pipeline(Net(plain), SPLIT, entropy), padded()
    assert math.isnan(pipe.step(x, torch.full_like(y, -100)))
    assert not any(one.grad is not None and one.grad.any() for one in pipe.parameters())
    assert math.isfinite(pipe.step(x, y))


@on_processes()
def test_padded_gradients_accumulate_over_steps():
    model, batches = Net(plain), padded()
    pipe = Pipeline(copy.deepcopy(model), SPLIT, entropy)
    for x, y, _ in batches:
        entropy(model(x), y).backward()
        pipe.step(x, y)
    for name, parameter in pipe.named_parameters():
        close(parameter.grad, model.get_parameter(name).grad, name)


class Scores(nn.Module):
    """Computes the loss within a module of the last stage."""

    def forward(self, x, labels):
        return {"loss": entropy(x, labels)}


class OwnLoss(Net):
    def __init__(self):
        super().__init__(plain)
        self.scores = Scores()

    def forward(self, x, labels):
        return self.scores(super().forward(x), labels)


@on_processes()
def test_the_models_own_loss_is_the_default():
    model = OwnLoss()
    pipe = Pipeline(copy.deepcopy(model), SPLIT)
    for x, y, _ in padded():
        close(pipe.step(x, labels=y), model(x, y)["loss"].item(), "loss")
    with pytest.raises(opweave.UsageError, match="output has no `loss`"):
        Pipeline(Net(plain), SPLIT).step(x)


@on_processes()
def test_a_divisor_that_cannot_be_seen_takes_a_count():
    assert_refused("`count`", Net(plain), SPLIT, Fused.apply, padded())
    assert_trains_alike(Net(plain), SPLIT, Fused.apply, padded(), count=lambda y: (y >= 0).sum())


@on_processes()
def test_a_count_can_see_the_inputs():
    def count(_, inputs):
        return (inputs["x"][..., 0] > 0).sum()

    def flow(net, x):
        return plain(net, x), torch.where(x[..., 0] > 0, 1, -1)

    assert_trains_alike(Net(flow), SPLIT, lambda o, _: Fused.apply(*o), padded(), count=count)


@on_processes()
def test_a_wrong_count_does_no_harm_where_the_divisor_is_seen():
    assert_trains_alike(Net(plain), SPLIT, LOSSES["shifted"], padded(), count=lambda y: y.numel())


@on_processes()
def test_a_penalty_from_an_earlier_stage_and_one_on_the_weights():
    def flow(net, x):
        x = net.stem(x)
        penalty = x.square().mean()
        return net.chain(x), penalty + 0, net.head.weight.square().sum()

    def loss(output, y):
        return entropy(output[0], y) + output[1] + 0.01 * output[2]

    assert_trains_alike(Net(flow), SPLIT, loss, padded())


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_t, self.log_s = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))

    def forward(self, output, y):
        return entropy(output * self.log_t.exp(), y) * (-self.log_s).exp() + self.log_s


@pytest.mark.parametrize("within_a_function", [False, True])
@on_processes()
def test_a_losss_own_parameters_train_alike_on_every_rank(within_a_function):
    model, loss = Net(plain), Tempered()
    whole, its_loss = copy.deepcopy((model, loss))
    pipe = Pipeline(model, SPLIT, (lambda *both: loss(*both)) if within_a_function else loss)
    ours = torch.optim.SGD([*pipe.parameters(), *loss.parameters()], 0.1)
    theirs = torch.optim.SGD([*whole.parameters(), *its_loss.parameters()], 0.1)
    for x, y, _ in padded():
        pipe.verify(x, y)
        assert loss.log_t.grad is None
        pipe.step(x, y)
        its_loss(whole(x), y).backward()
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    assert its_loss.log_t != 0
    close(loss.state_dict(), its_loss.state_dict(), "the loss's parameters")


@on_processes()
def test_what_the_loss_collects_it_collects_once():
    seen, totals = [], {"calls": 0, "rows": 0}

    def loss(output, y):
        seen.append(len(y))
        totals["calls"] += 1
        totals["rows"] += len(y)
        return LOSSES["two divisors"](output, y)

    pipe = Pipeline(Net(plain), SPLIT, loss)
    for x, y, _ in padded()[:2]:
        pipe.step(x, y)
    assert (seen, totals["calls"], totals["rows"]) == [([], 0, 0), ([2] * 8, 8, 16)][pipe.rank]


class Normed(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(6, momentum=None)

    def forward(self, x):
        return self.norm(super().forward(x))


@on_processes()
def test_batch_normalization_equals_gradient_accumulation():
    batches = vectors(64, 61, 64)
    assert_trains_alike(Net(plain, Normed), SPLIT, F.mse_loss, batches, forward=accumulated)


class Experts(Block):
    def __init__(self):
        super().__init__()
        self.router, self.other = nn.Linear(6, 2), nn.Linear(6, 6)

    def forward(self, x):
        scores = self.router(x).softmax(-1)
        best, chosen = scores.topk(1)
        load = F.one_hot(chosen[:, 0], 2).float().mean(0)
        self.balance = (load * scores.mean(0)).sum()
        return best * torch.where(chosen == 0, self.linear(x), self.other(x))


def with_balance(net, x):
    return plain(net, x), sum(block.balance for block in net.blocks)


@on_processes()
def test_a_routers_balance_loss_equals_gradient_accumulation():
    def loss(output, y):
        return F.mse_loss(output[0], y) + 0.1 * output[1]

    model = Net(with_balance, Experts)
    assert_trains_alike(model, SPLIT, loss, vectors(16, 14), forward=accumulated)


@on_processes()
def test_sums_that_stem_from_a_choice_are_no_balance_loss():
    def flow(net, x):
        scores = net.stem(x).softmax(-1)
        hidden = torch.zeros_like(x).scatter(1, scores.topk(2).indices, 1.0)
        return net.chain(x), hidden, scores.square().sum()

    def loss(output, y):
        values, hidden, penalty = output
        return ((values - y).square() * hidden).sum() / hidden.sum() + penalty / len(y)

    model, [(x, y, _)] = Net(flow), vectors(8)
    assert_trains_alike(model, SPLIT, loss, vectors(8, 7))
    expected = loss(model(x), y).item()
    close(Pipeline(model, SPLIT, loss).evaluate(x, y), expected, "loss")


class Limited(Experts):
    """An expert takes three quarters of the tokens at most, which matters only to some batches."""

    def forward(self, x):
        chosen = F.one_hot((x[:, :2] + 0 * self.router(x)).argmax(-1), 2)
        places = (chosen.cumsum(0) * chosen).sum(1, keepdim=True)
        return x + self.linear(x) * (places <= 0.75 * len(x)) * torch.arange(6).gt(1)


@on_processes()
def test_experts_with_a_capacity_are_checked_at_every_step():
    batches = vectors(*[16] * 6)
    for step, (x, _, _) in enumerate(batches):
        x[:, 0], x[:, 1] = torch.arange(16) % 2 - 0.5 if step < 5 else 0.5, 0
    model = Net(lambda net, x: net.chain(x), Limited)
    assert_trains_alike(model, SPLIT, F.mse_loss, batches[:5])
    assert_refused("cannot be cut", model, SPLIT, F.mse_loss, batches)


@on_processes()
def test_a_router_excuses_no_other_loss():
    def loss(output, y):
        contrast = F.cross_entropy(output[0] @ y.T, torch.arange(len(y)))
        return F.mse_loss(output[0], y) + 0.1 * output[1] + 0.01 * contrast

    assert_refused("cannot be cut", Net(with_balance, Experts), SPLIT, loss, vectors(16))


def drawn_mask(net, x):
    net.masks.append(mask := torch.rand(x.shape[:2]) < 0.15)
    return plain(net, x)[mask], mask


@pytest.mark.parametrize("divisor", [len, lambda kept: int((kept[:, 0] > -1e9).sum())])
@on_processes()
def test_a_mask_that_the_model_draws(divisor):
    def loss(output, y):
        kept, mask = output
        return F.cross_entropy(kept, y[mask], reduction="sum") / max(1, divisor(kept))

    model = Net(drawn_mask)
    whole, model.masks = copy.deepcopy(model), []
    pipe = Pipeline(model, SPLIT, loss)
    for _ in range(4):
        x, y = torch.randn(8, 12, 6), torch.randint(6, (8, 12))
        ours, mask = pipe.step(x, y), torch.cat(pipe._group.share(model.masks[-4:], 1))
        expected = loss((plain(whole, x)[mask], mask), y)
        expected.backward()
        close(ours, expected.item(), "loss")
    for name, parameter in pipe.named_parameters():
        close(parameter.grad, whole.get_parameter(name).grad, name)


class FusedOverLabels(torch.autograd.Function):
    @staticmethod
    def forward(context, output, y):
        with torch.enable_grad():
            leaf = output.detach().float().requires_grad_()
            losses = -leaf.log_softmax(-1).gather(-1, y.clamp(min=0)[..., None])[..., 0] * (y >= 0)
            [context.gradient] = torch.autograd.grad(loss := losses.sum() / (y >= 0).sum(), leaf)
        return loss.detach()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.gradient, None


@on_processes()
def test_in_half_precision_gradients_tell_what_a_hidden_mean_is_over():
    whole = Net(plain)
    pipe = Pipeline(copy.deepcopy(whole), SPLIT, FusedOverLabels.apply)
    for step in range(6):
        x, y = torch.randn(8, 40, 6), torch.randint(6, (8, 40))
        y[:2, 39 if step < 4 else 4 :] = -100
        for parameter in (*whole.parameters(), *pipe.parameters()):
            parameter.grad = None
        with torch.autocast("cpu"):
            pipe.step(x, y)
            FusedOverLabels.apply(whole(x), y).backward()
        for name, parameter in pipe.named_parameters():
            expected = whole.get_parameter(name).grad
            if expected is not None:
                assert (parameter.grad - expected).norm() < 0.1 * expected.norm(), (step, name)


@on_processes()
def test_autocast_within_the_model_and_around_it():
    def flow(net, x):
        with torch.autocast("cpu"):
            return plain(net, x).float()

    model, [(x, y, _)] = Net(flow), vectors(32)
    expected = F.mse_loss(model(x), y).item()
    assert Pipeline(model, SPLIT, F.mse_loss).step(x, y) == pytest.approx(expected, rel=1e-2)
    with torch.autocast("cpu"), pytest.raises(opweave.torch.CutError):
        Pipeline(Net(plain), SPLIT, lambda o, y: F.mse_loss(o, y / y.std())).step(x, y)


class WarmsUp:
    def __init__(self):
        self.calls = 0

    def loss(self, output, y):
        self.calls += 1
        return F.mse_loss(output, y) + min(1, self.calls / 5) * output.square().mean()


@on_processes()
def test_a_counter_in_the_loss_function_goes_up_once_in_a_step():
    whole, theirs = Net(plain), WarmsUp()
    pipe = Pipeline(copy.deepcopy(whole), SPLIT, WarmsUp().loss)
    for x, y, _ in vectors(*[8] * 6):
        close(pipe.step(x, y), theirs.loss(whole(x), y).item(), "loss")


class Meter:
    total = calls = mean = 0

    def add(self, value):
        self.total += value
        self.calls += 1
        self.mean = self.total / self.calls


@on_processes()
def test_a_meter_in_the_loss_function_keeps_a_mean():
    def loss(output, y):
        meter.add(F.mse_loss(output, y).item())
        return F.mse_loss(output, y)

    meter, pipe = Meter(), Pipeline(Net(plain), SPLIT, loss)
    losses = [pipe.step(x, y) for x, y, _ in vectors(*[8] * 5)]
    assert pipe.rank == 0 or meter.mean == pytest.approx(sum(losses) / 5)
