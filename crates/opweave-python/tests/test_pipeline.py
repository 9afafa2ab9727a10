"""What `Pipeline` offers, on ranks that are threads."""

import copy
import gc
import math
import weakref

import opweave
import pytest
import torch
from opweave.torch import Pipeline
from ranks import as_threads
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional as F
from training import assert_trains_alike, close, on_ranks, vectors


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def chain(*middle):
    """The first and the last layer are tied."""
    layers = [nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(6)]
    layers[-1][0].weight = layers[0][0].weight
    return nn.Sequential(*layers[:3], *middle, *layers[3:])


def on_two(model, worker, **options):
    return on_ranks(model, 2, worker, **{"split": ["3"], "loss": F.mse_loss} | options)


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize(
    ("schedule", "chunks"),
    [
        ("gpipe", 1),
        ("1f1b", 1),
        ("zero-bubble", 1),
        ("interleaved-1f1b", 2),
        ("looped-bfs", 2),
        ("interleaved-zero-bubble", 2),
        ("zero-bubble-v", 2),
        ("dualpipe-v", 2),
    ],
)
def test_every_schedule_with_uneven_and_short_batches(schedule, chunks, ranks):
    split = [str(layer) for layer in range(1, ranks * chunks)]
    batches = vectors(12, 7, 2, 1)
    options = {"schedule": schedule, "microbatches": 6}
    assert_trains_alike(chain(), split, F.mse_loss, batches, ranks, **options)


def test_the_weight_pass_of_a_split_backward_computes_the_weights_gradients():
    from opweave.torch._backward import Backward

    model, x = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)), torch.randn(3, 6)
    backward = Backward([x.requires_grad_()], [model(x).sum()])
    assert backward.inputs([torch.tensor(1.0)])[0] is not None
    assert all(parameter.grad is None for parameter in model.parameters())
    backward.weights()
    for parameter in model.parameters():
        close(parameter.grad, torch.autograd.grad(model(x).sum(), parameter)[0], "gradient")


def test_a_rank_gives_up_the_memory_of_the_others_weights():
    models = [chain(), chain()]

    def worker(job):
        Pipeline(models[job.rank], ["3"], F.mse_loss, job=job)
        return [layer[0].bias.untyped_storage().nbytes() for layer in models[job.rank]]

    assert as_threads(2, worker) == [[24, 24, 24, 0, 0, 0], [0, 0, 0, 24, 24, 24]]


def test_tied_weights_start_equal_though_the_ranks_were_not_seeded_alike():
    models = [chain(), chain()]

    def worker(job):
        return dict(Pipeline(models[job.rank], ["3"], F.mse_loss, job=job).named_parameters())

    first, second = as_threads(2, worker)
    assert torch.equal(first["0.0.weight"], second["0.0.weight"])


def test_gradients_accumulate_over_steps_and_tied_ones_count_once():
    model, batches = chain(), vectors(4, 5, 6)
    whole = copy.deepcopy(model)
    for x, y, _ in batches:
        F.mse_loss(whole(x), y).backward()

    def worker(pipe):
        for x, y, _ in batches:
            pipe.step(x, y)
        for name, parameter in pipe.named_parameters():
            close(parameter.grad, whole.get_parameter(name).grad, name)

    on_two(model, worker)


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_frozen_stages(schedule):
    model = chain()
    model[:3].requires_grad_(False)
    assert_trains_alike(model, ["2", "4"], F.mse_loss, vectors(4, 4), schedule=schedule)


def test_a_count_weights_microbatches_and_passes_over_those_with_nothing():
    target = torch.tensor([-100, -100, 1, -100, 2, 3, 4, 5])
    batches = [(torch.randn(8, 6), target, {})]
    assert_trains_alike(chain(), ["3"], F.cross_entropy, batches, count=lambda y: (y >= 0).sum())


def test_several_inputs_and_one_that_is_not_cut():
    class Mixes(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = chain()

        def forward(self, x, extras, *, mixer, power):
            return self.layers(x + extras["shift"]) @ mixer * power

    def loss(output, target):
        return F.mse_loss(output, target["y"])

    x, shift, y, mixer = torch.randn(4, 6, 6)
    batches = [((x, {"shift": shift}), {"y": y}, {"mixer": mixer, "power": 2})]
    assert_trains_alike(Mixes(), ["layers.3"], loss, batches, whole=["mixer"])


@pytest.mark.parametrize("norm_type", [1, 2, math.inf])
def test_clipping_is_over_the_whole_model(norm_type):
    model, [(x, y, _)] = chain(), vectors(8)
    whole = copy.deepcopy(model)
    F.mse_loss(whole(x), y).backward()
    norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.01, norm_type)
    assert norm > 0.01

    def worker(pipe):
        pipe.step(x, y)
        close(pipe.clip_grad_norm_(0.01, norm_type), norm, "norm")
        for name, parameter in pipe.named_parameters():
            close(parameter.grad, whole.get_parameter(name).grad, name)

    on_two(model, worker)


def test_evaluate_has_no_dropout_and_leaves_no_trace():
    model, [(x, y, _)] = chain(nn.Dropout(), nn.BatchNorm1d(6)), vectors(7)
    expected = F.mse_loss(copy.deepcopy(model).eval()(x), y).item()

    def worker(pipe):
        close(pipe.evaluate(x, y), expected, "loss")
        assert all(parameter.grad is None for parameter in pipe.parameters())
        return pipe.step(*vectors_for_all)

    vectors_for_all = vectors(8)[0][:2]
    first, second = on_two(model, worker)
    assert first == second


def test_buffers_come_from_the_rank_that_updates_them():
    class Normed(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.layers = nn.BatchNorm1d(6), chain()

        def forward(self, x):
            return self.norm(self.layers(x))

    assert_trains_alike(Normed(), ["layers.3"], F.mse_loss, vectors(16, 16), microbatches=1)


@pytest.mark.parametrize("on_every_rank", [True, False])
def test_a_model_on_the_meta_device_loads_a_state_dict(on_every_rank):
    source, [(x, y, _)] = chain(), vectors(4)
    state = source.state_dict()
    del state["5.0.weight"]

    def worker(job):
        with torch.device("meta"):
            model = chain()
        pipe = Pipeline(model, ["3"], F.mse_loss, job=job)
        with pytest.raises(opweave.UsageError, match="has no values"):
            pipe.step(x, y)
        pipe.load_state_dict(state if on_every_rank or job.rank == 0 else {})
        close(pipe.step(x, y), F.mse_loss(source(x), y).item(), "loss")
        return pipe.state_dict()

    gathered, nothing = as_threads(2, worker)
    torch.testing.assert_close(gathered, source.state_dict(), rtol=0, atol=0)
    assert gathered["5.0.weight"] is gathered["0.0.weight"]
    assert nothing == {}


def test_a_state_dict_keeps_the_names_that_hooks_give():
    def wrapped():
        return nn.Sequential(*map(checkpoint_wrapper, chain()))

    source = wrapped().state_dict()
    assert "5.0.bias" in source

    def worker(pipe):
        pipe.load_state_dict(source if pipe.rank == 0 else {})
        return pipe.state_dict()

    torch.testing.assert_close(on_two(wrapped(), worker)[0], source, rtol=0, atol=0)


def test_a_state_dict_that_does_not_fit_is_refused_on_every_rank_and_changes_nothing():
    model = chain()
    wrong = chain().state_dict() | {"extra": torch.ones(1), "4.0.bias": torch.ones(5)}
    del wrong["1.0.bias"]

    def worker(pipe):
        why = r"`4.0.bias` has shape \(5,\), not \(6,\), `extra` is unknown, `1.0.bias` is missing"
        with pytest.raises(opweave.UsageError, match=why):
            pipe.load_state_dict(wrong if pipe.rank == 0 else None)
        return pipe.state_dict()

    torch.testing.assert_close(on_two(model, worker)[0], model.state_dict(), rtol=0, atol=0)


def test_an_exception_reaches_every_rank_and_the_next_step_works():
    def loss(output, target):
        if len(target) == 3:
            raise ZeroDivisionError("no threes")
        return F.mse_loss(output, target)

    model, (bad, good) = chain(), vectors(12, 8)

    def worker(pipe):
        with pytest.raises(
            opweave.TaskError, match="(?s)`1F0`.*ZeroDivisionError: no threes.*in loss"
        ):
            pipe.step(*bad[:2])
        close(pipe.step(*good[:2]), F.mse_loss(model(good[0]), good[1]).item(), "loss")

    on_two(model, worker, loss=loss)


def test_ranks_with_different_batches_are_told():
    batches = vectors(4, 4)

    def worker(pipe):
        with pytest.raises(opweave.UsageError, match="different batches"):
            pipe.step(*batches[pipe.rank][:2])

    on_two(chain(), worker)


def test_ranks_with_different_settings_are_told():
    def worker(job):
        with pytest.raises(
            opweave.UsageError, match="`microbatches`: rank 0 has 2, and rank 1 has 3"
        ):
            Pipeline(chain(), ["3"], F.mse_loss, 2 + job.rank, job=job)

    as_threads(2, worker)


def test_a_call_that_only_rank_0_makes_is_an_error_and_no_hang():
    [(x, y, _)] = vectors(4)

    def worker(pipe):
        pipe.step(x, y)
        with pytest.raises(opweave.PeerError, match="every rank must make the same calls"):
            pipe.state_dict() if pipe.rank == 0 else pipe.step(x, y)

    on_two(chain(), worker)


@pytest.mark.parametrize(
    ("gpus", "wanted", "ranks", "chosen"),
    [(4, "cuda", 2, 1), (1, "cuda", 2, 0), (4, "cuda:3", 1, 3), (4, "cuda:0", 2, None)],
)
def test_the_gpu_is_the_one_that_nccl_takes(monkeypatch, gpus, wanted, ranks, chosen):
    from opweave.torch._device import choose_device

    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    if chosen is None:
        with pytest.raises(opweave.UsageError, match="sends and receives on `cuda:1`"):
            choose_device(chain(), wanted, ranks)
    else:
        assert choose_device(chain(), wanted, ranks) == torch.device("cuda", chosen)


def test_autocast_applies_to_every_stage():
    model, [(x, y, _)] = chain(), vectors(4)

    def worker(pipe):
        with torch.autocast("cpu"):
            assert pipe.step(x, y) == F.mse_loss(model(x), y).item()

    on_two(model, worker, microbatches=1)


def test_a_recorded_step_has_a_timeline():
    [(x, y, _)] = vectors(4)

    def worker(pipe):
        pipe.step(x, y)
        return pipe.timeline().costed_graph().tasks

    assert {"0F0", "1B3"} < set(on_two(chain(), worker, record=True)[0])


def test_a_dropped_pipeline_frees_its_model():
    model, [(x, y, _)] = chain(), vectors(4)
    pipe, alive = Pipeline(model, [], F.mse_loss), weakref.ref(model)
    pipe.step(x, y)
    del pipe, model
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"split": ["3"]}, "(?s)2 stages and the job has 1 rank.*opweave run -n 2"),
        ({"schedule": "1f1c"}, "did you mean `1f1b`"),
        ({"microbatches": 0}, "at least one microbatch"),
        ({"device": "meta"}, "runs on `cpu` or `cuda`"),
    ],
)
def test_bad_settings(options, why):
    with pytest.raises(opweave.UsageError, match=why):
        Pipeline(chain(), **{"split": [], "loss": F.mse_loss} | options)


@pytest.mark.parametrize(
    ("x", "loss", "why"),
    [
        (torch.ones(0, 6), F.mse_loss, "no rows"),
        (torch.ones(4, 6, requires_grad=True), F.mse_loss, "requires a gradient"),
        (torch.ones(4, 6), torch.sub, r"one element, but gave shape \(1, 6\)"),
        (torch.ones(4, 6), lambda out, _: out.sum().detach(), "does not depend on any weight"),
    ],
)
def test_bad_batches_and_losses(x, loss, why):
    with pytest.raises(opweave.UsageError, match=why):
        Pipeline(chain(), [], loss).step(x, x.detach())
