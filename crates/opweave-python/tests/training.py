"""Training a model in one process and as a pipeline, and comparing the two."""

import contextlib
import copy
import random

import numpy
import opweave
import pytest
import torch
from opweave.torch import Pipeline, SplitError
from pool import IS_A_RANK
from ranks import as_threads

TOLERANCE = 1e-5


def close(ours, theirs, what):
    if ours is None or theirs is None:
        assert ours is None and theirs is None, f"{what}: only one side has a gradient"
    else:
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=TOLERANCE, msg=lambda text: f"{what}: {text}"
        )


def gradients(named):
    return {name: None if p.grad is None else p.grad.to_dense().clone() for name, p in named}


@contextlib.contextmanager
def same_chance():
    """What is drawn from Python's and NumPy's generators within it is drawn again afterwards."""
    states = random.getstate(), numpy.random.get_state()
    yield
    random.setstate(states[0])
    numpy.random.set_state(states[1])


def whole_batch(model, loss, x, y, kwargs):
    return loss(model(*x, **kwargs) if isinstance(x, tuple) else model(x, **kwargs), y)


def accumulated(model, loss, x, y, kwargs):
    """Gradient accumulation over four microbatches."""
    parts = zip(x.tensor_split(4), y.tensor_split(4), strict=True)
    return sum(whole_batch(model, loss, a, b, kwargs) * len(a) / len(x) for a, b in parts if len(a))


def train_whole(model, loss, batches, forward, between):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    steps = []
    for number, batch in enumerate(copy.deepcopy(batches)):
        between(model, number)
        optimizer.zero_grad()
        value = forward(model, loss, *batch)
        value.backward()
        steps.append((value.item(), gradients(model.named_parameters())))
        optimizer.step()
    return steps


def by_hand(model, split, loss, **options):
    return Pipeline.from_stages(list(model), loss, **options)


def on_ranks(model, ranks, worker, build=Pipeline, **options):
    """Calls `worker` on each rank with a pipeline over a copy of `model`."""

    def rank(own, job=None):
        pipe = build(own, job=job, **options)
        pipe.model = own
        return worker(pipe)

    if IS_A_RANK:
        assert ranks == opweave.join().world_size
        return [rank(copy.deepcopy(model))]
    models = [copy.deepcopy(model) for _ in range(ranks)]
    return as_threads(ranks, lambda job: rank(models[job.rank], job))


def assert_trains_alike(
    model, split, loss, batches, ranks=None, forward=whole_batch, between=None, **options
):
    """Returns the names of each rank's parameters. A batch is `(input, target, kwargs)`.

    `between(model, step)` is what the script does before each step.
    """
    whole, between = copy.deepcopy(model), between or (lambda *_: None)
    with same_chance():
        steps = train_whole(whole, loss, batches, forward, between)

    def worker(pipe):
        optimizer = torch.optim.SGD(pipe.parameters(), lr=0.1)
        for number, (x, y, kwargs) in enumerate(copy.deepcopy(batches)):
            between(pipe.model, number)
            optimizer.zero_grad()
            value, expected = steps[number]
            close(pipe.step(x, y, **kwargs), value, f"the loss of step {number}")
            for name, gradient in gradients(pipe.named_parameters()).items():
                close(gradient, expected[name], f"{name} in step {number}")
            optimizer.step()
        state = pipe.state_dict()
        assert list(state) == (list(whole.state_dict()) if pipe.rank == 0 else [])
        for name, value in state.items():
            close(value, whole.state_dict()[name], name)
        return [name for name, _ in pipe.named_parameters()]

    return on_ranks(model, ranks or len(split) + 1, worker, split=split, loss=loss, **options)


def assert_refused(why, *args, **options):
    """At some step, and with no wrong one before it."""
    with pytest.raises((SplitError, opweave.UsageError), match=why):
        assert_trains_alike(*args, **options)


def vectors(*rows, width=6):
    return [(torch.randn(count, width), torch.randn(count, width), {}) for count in rows]
