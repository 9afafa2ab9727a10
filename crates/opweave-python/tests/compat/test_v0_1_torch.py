"""`opweave.torch`, as a program written against release 0.1 has it.

It has to keep passing as it is: add files for a new release, and edit no old one.
"""

import copy
from concurrent.futures import ThreadPoolExecutor

import opweave
import pytest
import torch
from opweave.torch import Pipeline, SplitError, Verified, VerifyError
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

    def forward(self, x, mixer=None):
        return self.layers(x if mixer is None else x @ mixer)


def test_every_argument_and_method():
    torch.manual_seed(0)
    whole, (x, y, mixer) = Model(), torch.randn(3, 4, 4)
    models, state = [Model(), Model()], copy.deepcopy(whole.state_dict())
    loss = F.mse_loss(whole(x, mixer), y)
    loss.backward()
    norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.1)
    torch.optim.SGD(whole.parameters(), lr=0.5).step()

    def worker(job):
        pipe = Pipeline(
            model=models[job.rank],
            split=["layers.2"],
            loss=F.mse_loss,
            microbatches=2,
            schedule="zero-bubble",
            count=len,
            whole=["mixer"],
            device="cpu",
            job=job,
            timeout=120,
            record=True,
        )
        with job, pipe:
            assert (pipe.rank, pipe.world_size, pipe.device.type) == (job.rank, 2, "cpu")
            pipe.load_state_dict(state_dict=state if pipe.rank == 0 else {}, strict=True)
            optimizer = torch.optim.SGD(pipe.parameters(), lr=0.5)

            found = pipe.verify(input=x, target=y, tolerance=1e-4, mixer=mixer)
            assert isinstance(found, Verified) and not found.in_eval_mode
            assert max(found.loss_error, found.gradient_error) < 1e-4 and found.worst in state
            evaluated = pipe.evaluate(input={"x": x, "mixer": mixer}, target=y)
            stepped = pipe.step(input=(x,), target=y, mixer=mixer)
            assert [found.loss, evaluated, stepped] == pytest.approx([loss.item()] * 3, abs=1e-5)
            assert isinstance(pipe.timeline(), opweave.Timeline)

            total = pipe.clip_grad_norm_(max_norm=0.1, norm_type=2.0, error_if_nonfinite=True)
            assert_close(total, norm)
            optimizer.step()
            return [name for name, _ in pipe.named_parameters()], pipe.state_dict()

    with ThreadPoolExecutor(2) as pool:
        (first, gathered), (second, nothing) = pool.map(worker, opweave.Job.threads(2))
    assert (first + second, nothing) == (list(state), {})
    assert_close(gathered, whole.state_dict())


def test_alone_with_arguments_by_position():
    model, (x, y) = Model(), torch.randn(2, 6, 4)
    expected = F.mse_loss(model(x), y).item()
    pipe = Pipeline(model, ["layers.1"], F.mse_loss, 3, "looped-bfs")
    assert pipe.step(x, y) == pytest.approx(expected, abs=1e-5)
    pipe.close()


def test_errors():
    with pytest.raises(SplitError):
        Pipeline(Model(), ["nowhere"], F.mse_loss)
    with pytest.raises(VerifyError):
        pipe = Pipeline(Model(), [], lambda output, target: (output - target).square().sum())
        pipe.verify(*torch.randn(2, 8, 4))
    assert issubclass(SplitError, opweave.Error) and issubclass(SplitError, ValueError)
    assert issubclass(VerifyError, opweave.Error)
