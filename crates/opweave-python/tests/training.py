"""Training a model in one process and as a pipeline, and comparing the two."""

import copy

import torch
from opweave.torch import Pipeline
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


def train_whole(model, loss, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    steps = []
    for x, y, kwargs in copy.deepcopy(batches):
        optimizer.zero_grad()
        value = loss(model(*x, **kwargs) if isinstance(x, tuple) else model(x, **kwargs), y)
        value.backward()
        steps.append((value.item(), gradients(model.named_parameters())))
        optimizer.step()
    return steps


def on_ranks(model, ranks, worker, **options):
    """Calls `worker` on each rank with a pipeline over a copy of `model`."""
    models = [copy.deepcopy(model) for _ in range(ranks)]
    return as_threads(ranks, lambda job: worker(Pipeline(models[job.rank], job=job, **options)))


def assert_trains_alike(model, split, loss, batches, ranks=None, **options):
    """Returns the names of each rank's parameters. A batch is `(input, target, kwargs)`."""
    whole = copy.deepcopy(model)
    steps = train_whole(whole, loss, batches)

    def worker(pipe):
        optimizer = torch.optim.SGD(pipe.parameters(), lr=0.1)
        for (x, y, kwargs), (value, expected) in zip(copy.deepcopy(batches), steps, strict=True):
            optimizer.zero_grad()
            close(pipe.step(x, y, **kwargs), value, "loss")
            for name, gradient in gradients(pipe.named_parameters()).items():
                close(gradient, expected[name], name)
            optimizer.step()
        state = pipe.state_dict()
        assert list(state) == (list(whole.state_dict()) if pipe.rank == 0 else [])
        for name, value in state.items():
            close(value, whole.state_dict()[name], name)
        return [name for name, _ in pipe.named_parameters()]

    return on_ranks(model, ranks or len(split) + 1, worker, split=split, loss=loss, **options)


def vectors(*rows, width=6):
    return [(torch.randn(count, width), torch.randn(count, width), {}) for count in rows]
