"""`torch.compile`, in each way that it is used: right, really compiled, and compiled only once."""

import copy

import pytest
import torch
from nets import Block, Clipping, Net, plain
from opweave.torch import CutError, Pipeline, measure
from pool import on_processes
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint
from training import close, vectors

SPLIT = ["blocks.2"]


class Backend:
    """Counts the graphs that it is given, and their runs."""

    def __init__(self):
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        compiled = aot_eager(graph, inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


def blocks_in_place(model, **options):
    for block in model.blocks:
        block.compile(**options)
    return model


def blocks_wrapped(model, **options):
    model.blocks = nn.ModuleList(torch.compile(block, **options) for block in model.blocks)
    return model


def their_forwards(model, **options):
    for block in model.blocks:
        block.forward = torch.compile(block.forward, **options)
    return model


def whole_in_place(model, **options):
    model.compile(**options)
    return model


def its_forward(model, **options):
    model.forward = torch.compile(model.forward, **options)
    return model


class Keeps(Block):
    def forward(self, x):
        x = super().forward(x)
        self.extra = x.square()
        return x


def with_extras(net, x):
    return plain(net, x) + sum(block.extra for block in net.blocks)


def checkpointed(net, x):
    x = net.stem(x)
    for block in net.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return net.head(x)


def assert_compiled(how, flow, block, split=SPLIT, schedule="1f1b", **options):
    torch.compiler.reset()
    whole, backend = Net(flow, block), Backend()
    model = how(copy.deepcopy(whole), backend=backend, **options)
    pipe = Pipeline(model, split, F.mse_loss, schedule=schedule)
    optimizers = [torch.optim.SGD(one.parameters(), 0.1) for one in (pipe, whole)]
    for step, (x, y, _) in enumerate(vectors(*[8] * 6)):
        graphs, runs = backend.graphs, backend.runs
        expected = F.mse_loss(whole(x), y)
        expected.backward()
        close(pipe.step(x, y), expected.item(), "loss")
        for name, parameter in pipe.named_parameters():
            close(parameter.grad, whole.get_parameter(name.replace("_orig_mod.", "")).grad, name)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        # Each rank has two blocks, for four microbatches.
        assert backend.runs - runs >= 8
        assert step < 2 or backend.graphs == graphs


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize(
    "how",
    [blocks_in_place, blocks_wrapped, their_forwards, torch.compile, whole_in_place, its_forward],
)
@on_processes()
def test_each_way_of_compiling(how, fullgraph):
    assert_compiled(how, plain, Block, fullgraph=fullgraph)


@pytest.mark.parametrize("how", [blocks_in_place, torch.compile])
@pytest.mark.parametrize(("flow", "block"), [(with_extras, Keeps), (checkpointed, Block)])
@on_processes()
def test_with_side_effects_and_checkpoints(flow, block, how):
    assert_compiled(how, flow, block)


@on_processes()
def test_with_a_split_backward_and_two_stages_on_a_rank():
    split = ["blocks.1", "blocks.2", "blocks.3"]
    assert_compiled(blocks_in_place, plain, Block, split, "zero-bubble-v")


@on_processes()
def test_compiling_after_the_pipeline_is_made_and_a_compiled_loss():
    torch.compiler.reset()
    model, backend, [(x, y, _)] = Net(plain), Backend(), vectors(8)
    expected = F.mse_loss(model(x), y).item()
    pipe = Pipeline(model, SPLIT, torch.compile(F.mse_loss, backend="aot_eager"))
    close(pipe.step(x, y), expected, "loss")
    blocks_in_place(model, backend=backend)
    close(pipe.step(x, y), expected, "loss")
    close(pipe.evaluate(x, y), expected, "loss")
    assert backend.runs == 16


@pytest.mark.parametrize("reads", [lambda most: most, torch.Tensor.item])
@on_processes()
def test_a_branch_in_a_compiled_block_that_is_first_taken_late_is_checked(reads):
    torch.compiler.reset()
    model, backend = nn.Sequential(Clipping(reads, by_row=False), Block()), Backend()
    model[0].compile(backend=backend)
    pipe = Pipeline(model, ["1"], F.mse_loss)
    for x, y, _ in vectors(*[16] * 5):
        runs = backend.runs
        pipe.step(x, y)
    assert pipe.rank == 1 or backend.runs - runs == 8
    x[13, 0] = 100
    with pytest.raises(CutError, match="cannot be cut"):
        pipe.step(x, y)


class Checkpoints(Clipping):
    def forward(self, x):
        return checkpoint(self.inner, super().forward(x), use_reentrant=False)


def test_a_stage_by_hand_that_reads_values_recomputes_as_it_has_computed():
    whole, [(x, y, _)] = Checkpoints(torch.Tensor.item, by_row=True), vectors(8)
    whole.inner = Wide()
    stage = copy.deepcopy(whole)
    stage.inner.compile(backend="aot_eager")
    F.mse_loss(whole(x), y).backward()
    Pipeline.from_stages([stage], F.mse_loss).step(x, y)
    close(stage.linear.weight.grad, whole.linear.weight.grad, "the gradient")


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x, mask):
        # On the CPU it has no backward pass.
        heads = x.detach()[:, None]
        return self.linear(x + flex_attention(heads, heads, heads, block_mask=mask)[:, 0])


class Flexible(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Attends() for _ in range(4))

    def forward(self, x, lengths):
        def allowed(row, head, query, key):
            return (key <= query) & (key < lengths[row] + 0)

        lengths = lengths + 1
        mask = create_block_mask(allowed, len(x), None, 8, 8, device="cpu")
        for block in self.blocks:
            x = block(x, mask)
        return x


@on_processes()
def test_flex_attention_with_a_mask_that_the_model_makes():
    torch.compiler.reset()
    whole = Flexible()
    pipe = Pipeline(copy.deepcopy(whole), SPLIT, F.mse_loss, microbatches=2)
    for _ in range(2):
        (x, y), lengths = torch.randn(2, 4, 8, 16), torch.randint(7, (4,))
        expected = F.mse_loss(whole(x, lengths), y)
        expected.backward()
        close(pipe.step((x, lengths), y), expected.item(), "loss")
        for name, parameter in pipe.named_parameters():
            close(parameter.grad, whole.get_parameter(name).grad, name)


class Wide(nn.Module):
    """It sets a variable and sets it back, which a checkpoint within a graph does not allow."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.is_running = nn.Linear(6, 64), nn.Linear(64, 6), False

    def forward(self, x):
        self.is_running = True
        x = self.down(self.up(x).sin().sin().sin().sin().sin())
        self.is_running = False
        return x


@pytest.mark.parametrize("how", [blocks_in_place, blocks_wrapped, their_forwards, torch.compile])
@on_processes()
def test_a_compiled_block_is_measured_and_recomputed(how):
    torch.compiler.reset()
    whole, backend, [(x, y, _)] = Net(plain, Wide), Backend(), vectors(512)
    model = how(copy.deepcopy(whole), backend=backend, fullgraph=True)
    roomy = measure(model, (x, y), F.mse_loss).report(2, split=SPLIT)
    memory = 0.9 * max(roomy.check_memory)
    pipe = Pipeline(model, SPLIT, F.mse_loss, example=(x, y), memory=memory)
    recomputed = list(pipe.report().recomputed.values()).count(pipe.rank)
    F.mse_loss(whole(x), y).backward()
    for _ in range(4):
        model.zero_grad()
        runs = backend.runs
        pipe.step(x, y)
    for name, parameter in pipe.named_parameters():
        close(parameter.grad, whole.get_parameter(name.replace("_orig_mod.", "")).grad, name)
    assert recomputed and backend.runs - runs >= 4 * (2 + recomputed)
