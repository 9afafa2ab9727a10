"""Data parallelism, the optimizer that the copies share, metrics and predictions."""

import copy

import opweave
import pytest
import torch
from nets import Block, Net, plain
from opweave.torch import CutError, Pipeline, _buckets, _sharding
from pool import on_processes
from torch import nn
from torch.nn import functional as F
from training import assert_refused, assert_trains_alike, close, gradients, on_ranks, vectors


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.head = nn.Linear(6, 11)
        self.head.weight = self.embed.weight
        self.unused = nn.Linear(1, 1)

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def entropy(logits, target):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def padded(rows, length=5):
    ids, target = torch.randint(11, (2, rows, length))
    is_padding = torch.arange(length) >= torch.randint(1, length + 1, (rows, 1))
    return ids, target.masked_fill(is_padding, -100), {}


@pytest.mark.parametrize(
    ("stages", "copies", "microbatches", "schedule"),
    [
        (1, 2, 1, "1f1b"),
        (1, 3, 2, "gpipe"),
        (2, 2, 2, "1f1b"),
        (2, 2, 4, "zero-bubble"),
        (2, 2, 2, "interleaved-1f1b"),
        (2, 2, 3, "zero-bubble-v"),
    ],
)
def test_uneven_padded_batches_with_tied_weights(stages, copies, microbatches, schedule):
    batches = [padded(rows) for rows in (9, 1, 4, 2, 16)]
    batches[2][1][:2] = -100
    options = {"data_parallel": copies, "microbatches": microbatches, "schedule": schedule}
    assert_trains_alike(Tied(), None, entropy, batches, stages * copies, **options)


def test_a_loss_with_two_divisors():
    def loss(logits, target):
        return entropy(logits, target) + logits[target > 3].square().mean().sqrt()

    batches = [padded(12) for _ in range(4)]
    assert_trains_alike(Tied(), None, loss, batches, 4, data_parallel=2, microbatches=2)


def test_a_gradient_from_another_stage_of_the_same_rank_is_not_missed():
    def flow(net, x):
        return plain(net, x @ net.blocks[2].linear.weight)

    split, options = ["blocks.1", "blocks.2", "blocks.3"], {"schedule": "interleaved-1f1b"}
    assert_trains_alike(Net(flow), split, F.mse_loss, vectors(8, 8), 4, data_parallel=2, **options)


def test_weights_may_begin_to_learn_later():
    def between(model, step):
        model.blocks[0].requires_grad_(step > 1)

    options = {"between": between, "data_parallel": 2}
    assert_trains_alike(Net(plain), None, F.mse_loss, vectors(8, 8, 8, 8), 4, **options)


def test_the_reductions_are_in_the_plan_right_after_their_stage():
    def worker(pipe):
        for x, y, _ in batches:
            pipe.step(x, y)
        return pipe.timeline().costed_graph()

    batches, options = vectors(8, 8), {"microbatches": 2, "schedule": "looped-bfs", "record": True}
    graph, *_ = on_ranks(Net(plain), 2, worker, loss=F.mse_loss, data_parallel=2, **options)
    order = [name for name in graph.tasks if name in ("1B0", "1B2", "1R0.0", "0B0", "0R0.0")]
    assert order[2:] == ["1R0.0", "0B0", "0R0.0"]
    assert graph.to_json().count("all-reduce") == 2


def own_batches(loss, batches, stages=1, **options):
    """Each of `batches` has a part for each of two copies."""
    model, expected = Tied(), []
    whole = copy.deepcopy(model)
    for parts in batches:
        whole.zero_grad()
        logits = torch.cat([whole(ids).flatten(0, 1) for ids, *_ in parts])
        value = loss(logits[None], torch.cat([target.flatten() for _, target, _ in parts])[None])
        value.backward()
        expected.append((value.item(), gradients(whole.named_parameters())))

    def worker(pipe):
        for parts, (value, wanted) in zip(batches, expected, strict=True):
            for parameter in pipe.parameters():
                parameter.grad = None
            ids, target, _ = parts[pipe.copy_index]
            close(pipe.step(ids, target), value, "the loss")
            for name, gradient in gradients(pipe.named_parameters()).items():
                close(gradient, wanted[name], name)
        close(pipe.evaluate(ids, target), value, "the loss without gradients")
        close(pipe.predict(ids), whole(ids), "the output")
        assert pipe.verify(ids, target).gradient_error < 1e-4

    on_ranks(model, 2 * stages, worker, loss=loss, data_parallel=2, own_batch=True, **options)


@pytest.mark.parametrize(("stages", "microbatches"), [(1, 1), (2, 3)])
def test_each_copy_may_bring_a_batch_of_its_own_size(stages, microbatches):
    sizes = [((1, 4), (1, 7)), ((5, 5), (2, 3)), ((1, 2), (7, 6)), ((4, 4), (4, 4))]
    batches = [[padded(*size) for size in pair] for pair in sizes]
    batches[1][1][1].fill_(-100)
    own_batches(entropy, batches, stages, microbatches=microbatches)


def test_a_hidden_divisor_needs_count_for_batches_of_their_own():
    class Fused(torch.autograd.Function):
        forward = staticmethod(lambda _, loss: loss.clone())
        backward = staticmethod(lambda _, gradient: gradient)

    def loss(logits, target):
        return Fused.apply(entropy(logits, target))

    batches = [[padded(1), padded(1, 9)] for _ in range(2)]
    with pytest.raises(CutError, match="count"):
        own_batches(loss, batches, microbatches=1)
    own_batches(loss, batches, microbatches=1, count=lambda target: (target >= 0).sum())


@pytest.mark.parametrize("own_batch", [False, True])
def test_rows_that_depend_on_each_other_are_refused_also_with_one_microbatch(own_batch):
    def contrastive(output, target):
        return F.cross_entropy(output @ target.T, torch.arange(len(target)))

    options = {"data_parallel": 2, "microbatches": 1, "own_batch": own_batch}
    assert_refused("cannot be cut", Net(plain), None, contrastive, vectors(8), 2, **options)


def test_mistakes_are_named():
    with pytest.raises(opweave.UsageError, match="3 ranks, which 2 copies"):
        on_ranks(Net(plain), 3, print, data_parallel=2)
    batches = vectors(8, 8)
    with pytest.raises(opweave.UsageError, match="own_batch=True"):
        options = {"loss": F.mse_loss, "data_parallel": 2}
        on_ranks(Net(plain), 2, lambda pipe: pipe.step(*batches[pipe.rank][:2]), **options)


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("positive", torch.zeros(6))
        self.register_buffer("steps", torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        self.positive += (x.detach() > 0).sum(0)
        self.steps += 1
        self.calls += 1
        return super().forward(x) * (1 + 1 / self.calls) * (1 + 1 / self.steps.item())


class Largest(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, x):
        self.largest.copy_(self.largest.maximum(x.detach().max()))
        return super().forward(x)


@on_processes(2)
def test_state_changes_as_in_one_process_or_is_refused():
    options = {"data_parallel": 2, "microbatches": 2}
    assert_trains_alike(Net(plain, Counting), None, F.mse_loss, vectors(8, 1, 5, 8), 2, **options)
    assert_refused("largest", Net(plain, Largest), None, F.mse_loss, vectors(8), 2, **options)


@on_processes(2)
def test_the_copies_start_alike_and_stay_so_but_draw_their_own_dropout():
    x, y, _ = vectors(1)[0]
    torch.manual_seed(opweave.join().rank)
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 6))
    torch.manual_seed(0)
    seen = []
    model[2].register_forward_hook(lambda _, __, output: seen.append((output == 0).tolist()))
    pipe = Pipeline(model, loss=F.mse_loss, data_parallel=2, microbatches=1)
    optimizer = pipe.optimizer(torch.optim.SGD, lr=0.1)
    for _ in range(2):
        pipe.step(x + torch.randn(16, 6), y.expand(16, 6))
        optimizer.step()
    first, second = pipe._group.gather((dict(model.state_dict()), seen[-1]))
    torch.testing.assert_close(first[0], second[0], rtol=0, atol=0)
    assert first[1] != second[1]


def groups(named):
    named = [(name, one) for name, one in named if "unused" not in name]
    biases = [one for name, one in named if name.endswith("bias")]
    rest = [one for name, one in named if not name.endswith("bias")]
    return [{"params": rest}, {"params": biases, "lr": 0.03, "weight_decay": 0}]


@pytest.mark.parametrize(
    ("kind", "settings", "stages", "copies"),
    [
        (torch.optim.AdamW, {}, 2, 2),
        (torch.optim.AdamW, {"fused": True}, 1, 3),
        (torch.optim.SGD, {"momentum": 0.9, "foreach": True}, 1, 2),
        (torch.optim.Adagrad, {}, 2, 2),
        (torch.optim.Adafactor, {}, 2, 2),
    ],
)
def test_the_shared_optimizer_is_one_processs(kind, settings, stages, copies, monkeypatch):
    # So that weights span several messages.
    monkeypatch.setitem(_buckets._BYTES, "host", 100)
    monkeypatch.setattr(_buckets, "_LARGE", 12)
    monkeypatch.setattr(_sharding, "PIECE_BYTES", 100)
    model, batches = Tied(), [(padded(7), padded(3)) for _ in range(3)]

    def train(optimizer, step, clip):
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        norms = []
        for pair in batches:
            optimizer.zero_grad()
            for ids, target, _ in pair:
                step(ids, target)
            norms.append(clip(0.5))
            optimizer.step()
            scheduler.step()
        return norms, sum(
            one.numel() for state in optimizer.state.values() for one in state.values() if one.dim()
        )

    whole = copy.deepcopy(model)
    norms, size = train(
        kind(groups(whole.named_parameters()), lr=0.01, **settings),
        lambda ids, target: entropy(whole(ids), target).backward(),
        lambda most: nn.utils.clip_grad_norm_(whole.parameters(), most),
    )

    def worker(pipe):
        optimizer = pipe.optimizer(kind, groups(pipe.named_parameters()), lr=0.01, **settings)
        assert type(optimizer) is kind
        ours, own_size = train(optimizer, pipe.step, pipe.clip_grad_norm_)
        close(ours, norms, "the norms")
        for name, parameter in pipe.named_parameters():
            close(parameter, whole.get_parameter(name), name)
        return own_size

    sizes = on_ranks(model, stages * copies, worker, loss=entropy, data_parallel=copies)
    if stages == 1:
        assert sum(sizes) == size and max(sizes) < 1.1 * size / copies


def test_one_copys_optimizer_state_does_not_load_into_another():
    x, y, _ = vectors(8)[0]

    def worker(pipe):
        optimizer = pipe.optimizer(torch.optim.Adam)
        pipe.step(x, y)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        theirs = pipe._group.gather(optimizer.state_dict())[1 - pipe.rank]
        with pytest.raises(opweave.UsageError, match="pipe.save"):
            optimizer.load_state_dict(theirs)

    on_ranks(Net(plain), 2, worker, loss=F.mse_loss, data_parallel=2)


def with_metrics(logits, target):
    counted, loss = target >= 0, entropy(logits, target)
    hits = logits.argmax(-1) == target
    return loss, {
        "accuracy": (hits.sum() / counted.sum()).item(),
        "perplexity": loss.detach().exp(),
        "labels": counted.sum(),
        "rows": len(target),
        "size": logits[counted].square().mean().sqrt(),
        "constant": 0.25,
    }


@pytest.mark.parametrize(("ranks", "copies"), [(2, 1), (4, 2)])
def test_metrics_and_outputs_are_the_whole_batchs_on_every_rank(ranks, copies):
    model, batches = Tied(), [padded(rows) for rows in (8, 13, 3)]

    def worker(pipe):
        for ids, target, _ in batches:
            _, wanted = with_metrics(model(ids), target)
            wanted = {name: torch.as_tensor(one).item() for name, one in wanted.items()}
            for call in (pipe.step, pipe.evaluate):
                call(ids, target)
                assert pipe.metrics == pytest.approx(wanted, rel=1e-5)
            close(pipe.predict(ids), model(ids), "the output")

    on_ranks(model, ranks, worker, loss=with_metrics, data_parallel=copies)


@pytest.mark.parametrize(
    "metric",
    [
        lambda logits, target: logits.sum((1, 2)).max(),
        lambda logits, target: logits.std(0).mean(),
        lambda logits, target: logits[target >= 0].sum().item() / (target >= 0).sum().item(),
    ],
)
def test_a_metric_that_does_not_add_up_is_refused(metric):
    def loss(logits, target):
        return entropy(logits, target), {"odd": metric(logits, target)}

    ids, target, _ = padded(16)
    with pytest.raises(CutError, match="the metric `odd`"):
        on_ranks(Tied(), 2, lambda pipe: pipe.step(ids, target), loss=loss)


def test_the_split_goes_by_sizes():
    widths = [4, 4, 4, 4, 4, 16, 16]
    model = nn.Sequential(*(nn.Linear(a, b) for a, b in zip(widths, widths[1:], strict=False)))
    assert on_ranks(model, 2, lambda pipe: pipe.split) == [["5"]] * 2
    assert on_ranks(model, 3, lambda pipe: pipe.split)[0] == ["4", "5"]
    assert on_ranks(model, 1, lambda pipe: pipe.split, schedule="zero-bubble-v") == [["5"]]
    parts = nn.ModuleDict({"vision_tower": model, "language_model": copy.deepcopy(model[:2])})
    assert on_ranks(parts, 2, lambda pipe: pipe.split)[0] == ["language_model.1"]
    with pytest.raises(opweave.torch.SplitError, match="too few for 3 stages"):
        on_ranks(model[:2], 3, print)
