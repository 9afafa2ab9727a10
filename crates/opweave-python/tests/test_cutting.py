"""Batches whose rows do not stand alone: each is right or refused, and there is a way out."""

import dataclasses
import queue

import numpy
import opweave
import pytest
import torch
from nets import Block, Clipping, Net, plain
from opweave.torch import Pipeline
from pool import on_processes
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from training import accumulated, assert_refused, assert_trains_alike, by_hand, close, vectors

SPLIT = ["blocks.2"]


def pairwise(output, _):
    chosen, rejected = output.chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def pairwise_from_zero(output, y):
    """As in DPO, whose loss starts at log 2 however the rows are paired."""
    return pairwise(output - output.detach(), y)


def neighbours(output, _):
    return -F.logsigmoid(output[0::2] - output[1::2]).mean()


def contrastive(output, y):
    return F.cross_entropy(output @ y.T, torch.arange(len(y)))


def with_a_little_contrast(output, y):
    return F.mse_loss(output, y) + 1e-4 * contrastive(output, y)


def hardest_half(output, y):
    return (output - y).square().mean(1).topk(len(y) // 2).values.mean()


@pytest.mark.parametrize(
    "loss",
    [
        pairwise,
        pairwise_from_zero,
        contrastive,
        with_a_little_contrast,
        hardest_half,
        lambda output, y: (output - y).abs().max(),
        lambda output, y: output.var(0).mean(),
        lambda output, y: F.mse_loss(output, (y - y.mean()) / y.std()),
    ],
)
@on_processes()
def test_a_loss_that_ties_rows_together_is_refused_unless_that_is_meant(loss):
    assert_refused("(?s)cannot be cut.*per_microbatch", Net(plain), SPLIT, loss, vectors(16))
    options = {"per_microbatch": True, "forward": accumulated}
    assert_trains_alike(Net(plain), SPLIT, loss, vectors(16, 8), **options)


@on_processes()
def test_a_plain_sum_is_refused():
    assert_refused('reduction="sum"', Net(plain), SPLIT, lambda o, _: o.sum(), vectors(8))


def mixed_up(net, x):
    return plain(net, 0.7 * x + 0.3 * x[torch.randperm(len(x))] if net.training else x)


@pytest.mark.parametrize(
    "flow",
    [
        mixed_up,
        lambda net, x: plain(net, x - x.mean(0)),
        lambda net, x: plain(net, torch.normal(x - x.mean(0) * net.training, 0.1)),
        lambda net, x: plain(net, x / x.abs().max()),
        lambda net, x: plain(net, x * x.numpy().max()),
        lambda net, x: F.dropout(plain(net, x), 0.5).cumsum(0),
        lambda net, x: plain(net, x + torch.arange(len(x))[:, None]),
    ],
)
@on_processes()
def test_a_model_that_mixes_rows_is_refused(flow):
    assert_refused("cannot be cut", Net(flow), SPLIT, F.mse_loss, vectors(16))


@pytest.mark.parametrize(
    "sample",
    [
        lambda x: x + torch.randn_like(x),
        lambda x: x + torch.normal(x.detach(), 1.0),
        lambda x: F.gumbel_softmax(x, hard=True) + F.rrelu(x, training=True),
        lambda x: torch.distributions.Beta(x.exp(), 1.0).rsample(),
        lambda x: torch.distributions.Gamma(x.exp(), 1.0).rsample(),
        lambda x: x * torch.distributions.Categorical(logits=x).sample()[:, None],
        lambda x: x.gather(1, torch.rand(x.shape).argsort(1)),
        lambda x: x * torch.stack([torch.randn(6) for _ in x]),
        lambda x: checkpoint(lambda x: x * torch.rand(6, len(x)).T, x, use_reentrant=False),
    ],
)
@on_processes()
def test_a_model_that_samples_for_each_row_passes_and_is_not_checked_for_ever(sample):
    calls = queue.SimpleQueue()
    model = Net(lambda net, x: (calls.put(1), sample(net.chain(sample(net.stem(x)))))[1])
    pipe = Pipeline(model, SPLIT, F.mse_loss)
    for x, y, _ in vectors(*[8] * 6):
        before = calls.qsize()
        pipe.step(x, y)
    assert calls.qsize() - before == 4


@on_processes()
def test_the_refusal_leaves_no_gradient_and_the_next_step_works():
    model, [(x, y, _)] = Net(plain), vectors(8)
    pipe = Pipeline(model, SPLIT, lambda o, y: contrastive(o, y) if y.dim() == 2 else o.mean())
    with pytest.raises(opweave.torch.CutError):
        pipe.step(x, y)
    assert all(parameter.grad is None for parameter in pipe.parameters())
    pipe.step(x, y[:, 0])


class Centers(Block):
    share, calls = 0.0, 0

    def forward(self, x):
        return super().forward(x - self.share * x.mean(0) if self.share else x)


class CentersLater(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x - x.mean(0) if self.calls > 3 else x)


@on_processes()
def test_mixing_that_begins_later_is_refused_then():
    def switch_on(model, step):
        model.blocks[0].share = 0.5 * (step >= 3)

    batches = vectors(*[8] * 5)
    assert_refused("cut", Net(plain, Centers), SPLIT, F.mse_loss, batches, between=switch_on)
    assert_refused("cut", Net(plain, CentersLater), SPLIT, F.mse_loss, batches)


@on_processes()
def test_mixing_that_only_large_values_set_off_is_refused_then():
    model, batches = (
        Net(lambda net, x: plain(net, x / x.abs().max().clamp(min=5))),
        vectors(*[8] * 6),
    )
    assert_trains_alike(model, SPLIT, F.mse_loss, batches)
    batches[5][0][0, 0] = 20
    assert_refused("cannot be cut", model, SPLIT, F.mse_loss, batches)


@on_processes()
def test_a_mask_stays_whole_when_its_length_comes_to_be_the_rows():
    layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    causal = nn.Transformer.generate_square_subsequent_mask
    batches = [(*torch.randn(2, 8, length, 6), {"mask": causal(length)}) for length in (5, 8, 7, 8)]
    assert_trains_alike(model, ["layers.1"], F.mse_loss, batches)


@on_processes()
def test_a_list_of_targets_with_a_loss_over_all_their_items():
    def loss(output, boxes):
        each = ((row - box).square().sum() for row, box in zip(output, boxes, strict=True))
        return sum(each) / sum(map(len, boxes))

    batches = [
        (torch.randn(8, 6), [torch.randn(n % 3 + 1, 6) for n in range(k, k + 8)], {})
        for k in range(3)
    ]
    assert_trains_alike(Net(plain), SPLIT, loss, batches)


@on_processes()
def test_a_refusal_is_not_forgotten():
    model, [(x, y, _)] = Net(plain, Centers), vectors(8)
    pipe = Pipeline(model, SPLIT, F.mse_loss)
    for _ in range(5):
        pipe.step(x, y)
    model.blocks[0].share = 0.5
    for _ in range(2):
        with pytest.raises(opweave.torch.CutError):
            pipe.step(x, y)
    model.blocks[0].share = 0.0
    pipe.step(x, y)


@on_processes()
def test_padding_that_begins_later_is_checked_then():
    def by_column(output, mask):
        return ((output.square() * mask).sum(0) / mask.sum(0)).mean()

    batches = [(torch.randn(16, 6), torch.ones(16, 6), {}) for _ in range(3)]
    batches[2][1][:3, 2:] = 0
    assert_trains_alike(Net(plain), SPLIT, by_column, batches[:2])
    assert_refused("cannot be cut", Net(plain), SPLIT, by_column, batches)


@on_processes()
def test_neighbours_that_belong_together_pass_until_a_cut_parts_them():
    assert_trains_alike(Net(plain), SPLIT, neighbours, vectors(16, 8))
    with pytest.raises(opweave.Error, match="(?s)hint.*`cut`"):
        assert_trains_alike(Net(plain), SPLIT, neighbours, vectors(16, 12))


def by_pairs(batch, parts):
    def part(number):
        return batch.map(lambda t: torch.cat([h.tensor_split(parts)[number] for h in t.chunk(2)]))

    return [part(number) for number in range(min(parts, len(batch.args[0]) // 2))]


@on_processes()
def test_a_function_says_how_to_cut():
    assert_trains_alike(Net(plain), SPLIT, pairwise, vectors(16, 14, 4), cut=by_pairs)
    assert_refused("cannot be cut", Net(plain), SPLIT, contrastive, vectors(16), cut=by_pairs)
    assert_refused("`Batch` objects", Net(plain), SPLIT, pairwise, vectors(8), cut=lambda *_: [1])


@on_processes()
def test_sequence_first_inputs():
    layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    x, y = torch.randn(2, 12, 7, 6)
    assert_refused("cut=1", model, ["layers.1"], F.mse_loss, [(x, y, {})])
    padding = {"src_key_padding_mask": torch.arange(12) > torch.arange(3, 10)[:, None]}
    assert_trains_alike(model, ["layers.1"], F.mse_loss, [(x, y, {}), (x, y, padding)], cut=1)


@dataclasses.dataclass(frozen=True)
class Extras:
    factors: torch.Tensor


class Opaque:
    def __init__(self, factors):
        self.factors = factors


class Scaled(Net):
    def forward(self, x, extras):
        factors = getattr(extras, "factors", extras)
        return plain(
            self, x * torch.tensor([float(factors[row]) for row in range(len(x))])[:, None]
        )


@pytest.mark.parametrize("kind", [list, tuple, numpy.array, lambda f: Extras(torch.tensor(f))])
@on_processes()
def test_data_for_each_row_that_is_no_tensor_is_cut_too(kind):
    factors = [[1.0] * 8, torch.randn(8).tolist()]
    batches = [
        (*batch[:2], {"extras": kind(f)}) for batch, f in zip(vectors(8, 8), factors, strict=True)
    ]
    assert_trains_alike(Scaled(plain), SPLIT, F.mse_loss, batches)


@on_processes()
def test_data_for_each_row_that_cannot_be_cut_is_refused():
    batches = [(*vectors(8)[0][:2], {"extras": Opaque(torch.randn(8))})]
    assert_refused("cannot be cut", Scaled(plain), SPLIT, F.mse_loss, batches)
    # Also where all rows are alike at first.
    batches.insert(0, (*vectors(8)[0][:2], {"extras": Opaque(torch.ones(8))}))
    assert_refused("cannot be cut", Scaled(plain), SPLIT, F.mse_loss, batches)


@on_processes()
def test_a_list_that_only_happens_to_be_as_long_as_the_batch_stays_whole():
    class Weighted(Net):
        def forward(self, x, columns):
            return plain(self, x * torch.tensor(columns))

    batches = [(*vectors(6)[0][:2], {"columns": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]})]
    assert_trains_alike(Weighted(plain), SPLIT, F.mse_loss, batches)


class Cache:
    def __init__(self):
        self.past = {}


class Remembers(Block):
    def forward(self, x, past, number):
        output = super().forward(x + past.get(number, 0))
        past[number] = output.detach()
        return output


class Decoder(Net):
    def __init__(self):
        super().__init__(plain, Remembers)

    def forward(self, x, cache):
        for number, block in enumerate(self.blocks):
            x = block(x, getattr(cache, "past", cache), number)
        return x


@pytest.mark.parametrize("kind", [Cache, dict, lambda: dict.fromkeys(range(4), torch.ones(8, 6))])
@on_processes()
def test_a_cache_that_is_passed_in(kind):
    cache = kind()
    batches = [(x, y, {"cache": cache}) for x, y, _ in vectors(8, 8, 8)]
    assert_trains_alike(Decoder(), SPLIT, F.mse_loss, batches, microbatches=1)
    assert_refused("microbatches=1", Decoder(), SPLIT, F.mse_loss, batches)


@on_processes()
def test_evaluate_takes_a_batch_with_a_cache_whole():
    torch.manual_seed(0)
    whole, theirs = Decoder(), Cache()
    torch.manual_seed(0)
    pipe, ours = Pipeline(Decoder(), SPLIT, F.mse_loss), Cache()
    for x, y, _ in vectors(8, 8, 8):
        close(pipe.evaluate(x, y, cache=ours), F.mse_loss(whole(x, theirs), y).item(), "loss")


@pytest.mark.parametrize("reads", [lambda most: most, torch.Tensor.item, float])
@pytest.mark.parametrize(("copies", "build"), [(1, Pipeline), (2, Pipeline), (1, by_hand)])
def test_a_branch_that_is_first_taken_late_is_checked(reads, copies, build):
    batches = vectors(*[16] * 6)
    batches[5][0][13, 0] = 100

    def model(by_row):
        return nn.Sequential(Clipping(reads, by_row), Block())

    options = {"data_parallel": copies, "ranks": 2 * copies, "build": build}
    assert_trains_alike(model(by_row=True), ["1"], F.mse_loss, batches, **options)
    assert_trains_alike(model(by_row=False), ["1"], F.mse_loss, batches[:5], **options)
    assert_refused("cannot be cut", model(by_row=False), ["1"], F.mse_loss, batches, **options)
