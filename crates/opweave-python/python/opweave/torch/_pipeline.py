"""The pipeline that users see."""

from __future__ import annotations

import inspect
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import nn

from opweave._errors import TaskError, UsageError
from opweave._exec import Job, join
from opweave._graph import Timeline
from opweave._runs import InStep
from opweave.torch import _state
from opweave.torch._batch import Batch
from opweave.torch._device import choose_device
from opweave.torch._errors import SplitError
from opweave.torch._forward import Splitter
from opweave.torch._group import Group
from opweave.torch._layout import Layout
from opweave.torch._random import OwnRandomness
from opweave.torch._stages import Loss, Stages, actions
from opweave.torch._verify import Verified, eval_mode, verify
from opweave.torch._weights import Weights


class Pipeline:
    """Trains `model` with its stages on different ranks.

    Every rank builds the same model, makes the same calls and passes the same batches. The
    pipeline takes the model over: the weights that other ranks hold become empty tensors.

    Args:
        model: any module, with its `forward` unchanged.
        split: the names of the modules that begin each later stage, in the order that they run.
        loss: gets the model's output and the target of one microbatch, and returns their mean loss.
        microbatches: how many parts a batch is cut into.
        schedule: one of the names that `opweave pipeline` takes.
        count: gets the target of one microbatch, and returns the number of things that `loss` is
            the mean over, such as the tokens that are not padding. By default, the rows.
        whole: keyword inputs that are not to be cut, though their first dimension is the batch's.
        device: where this rank's stages run; `cuda` is the only GPU that it sees, or else number
            `LOCAL_RANK`. By default, where the model is.
        job: by default the one that this process was started in, or else this process alone.
        timeout: how many seconds any one wait for another rank may last; for ever by default.
        record: whether to keep the times of each step, for `timeline`.
    """

    def __init__(
        self,
        model: nn.Module,
        split: Iterable[str],
        loss: Loss,
        microbatches: int = 4,
        schedule: str = "1f1b",
        *,
        count: Callable[[Any], Any] | None = None,
        whole: Iterable[str] = (),
        device: torch.device | str | None = None,
        job: Job | None = None,
        timeout: float | None = None,
        record: bool = False,
    ) -> None:
        layout = Layout(model, [split] if isinstance(split, str) else list(split))
        job = job or (join() if "RANK" in os.environ else Job.alone())
        self._actions = actions(schedule, job.world_size, microbatches, layout.stages)
        self._model, self._loss, self._microbatches, self._count = model, loss, microbatches, count
        self._whole = {whole} if isinstance(whole, str) else set(whole)
        self._defaults = _defaults(model)
        self._record = record

        self._group = Group(job, timeout)
        device = choose_device(model, device, job.world_size)
        rank_of = dict(sorted((action.stage, action.rank) for action in self._actions))
        self._weights = Weights(layout, list(rank_of.values()), self._group, device)
        self._splitter = Splitter(layout, self._weights)
        self._stages = Stages(self._splitter, loss)
        self._randomness = OwnRandomness(job.rank, self.device)
        # The runs with and without a backward pass.
        self._runs: dict[bool, InStep] = {}
        have_values = self._agree(layout.split, schedule.lower())
        self._weights.distribute(have_values)

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""
        return self._group.rank

    @property
    def world_size(self) -> int:
        """How many ranks there are."""
        return len(self._group.ranks)

    @property
    def device(self) -> torch.device:
        """Where this rank's stages run."""
        return self._weights.device

    def parameters(self) -> Iterator[nn.Parameter]:
        """The parameters that this rank holds, for its optimizer.

        Before the first step that includes those that could belong to any stage, such as an
        embedding. Where a rank turns out not to use one, it is emptied and never gets a gradient.
        """
        return (parameter for _, parameter in self.named_parameters())

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """`parameters`, under their names in the whole model."""
        for weight in self._weights.all:
            if weight.is_parameter and self._weights.holds(weight):
                yield weight.names[0], weight.tensor

    def step(self, input: Any, target: Any = None, **kwargs: Any) -> float:
        """Adds the gradients of one batch to the parameters, and returns its mean loss.

        `input` is the model's argument, a tuple of them, or a dict of keyword arguments like
        `kwargs`. Every tensor with as many rows as the first is cut into microbatches.
        """
        return self._run(self._batch(input, target, kwargs), backward=True)

    def evaluate(self, input: Any, target: Any = None, **kwargs: Any) -> float:
        """The mean loss of one batch, in `eval` mode and without gradients."""
        with eval_mode(self._model):
            return self._run(self._batch(input, target, kwargs), backward=False)

    def verify(
        self, input: Any, target: Any = None, *, tolerance: float | None = None, **kwargs: Any
    ) -> Verified:
        """Compares a step's loss and gradients with the unsplit model's, or raises `VerifyError`.

        Rank 0 needs room for the whole model and batch. Weights and gradients stay as they were.
        `tolerance` is relative, and by default 3.5e-4 for float32.
        """
        self._weights.check_loaded()
        batch = self._batch(input, target, kwargs)
        return verify(
            self._weights, self._loss, batch.whole, lambda: self._run(batch, True), tolerance
        )

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> torch.Tensor:
        """As torch's function of that name, over all ranks. Returns the norm before clipping."""
        if not float(norm_type) > 0:
            raise UsageError(f"`norm_type` must be above 0, not {norm_type}")
        gradients = [
            weight.tensor.grad
            for weight in self._weights.all
            if weight.is_parameter and weight.owner == self.rank and weight.tensor.grad is not None
        ]
        own = float(torch.nn.utils.get_total_norm(gradients, norm_type))
        norms = torch.tensor(self._group.gather(own), dtype=torch.float64, device="cpu")
        total = torch.nn.utils.get_total_norm(norms, norm_type, error_if_nonfinite).float()
        torch.nn.utils.clip_grads_with_norm_(list(self.parameters()), max_norm, total)
        return total

    def state_dict(self) -> dict[str, Any]:
        """On rank 0, a copy of the whole model's state dict on the CPU. Elsewhere it is empty."""
        self._weights.check_loaded()
        return _state.gather(self._weights)

    def load_state_dict(self, state_dict: Mapping[str, Any] | None, strict: bool = True) -> None:
        """Loads the whole model's state dict. Ranks other than 0 may pass an empty one."""
        _state.scatter(self._weights, state_dict, strict)

    def timeline(self) -> Timeline:
        """When each pass of the last step ran, on all ranks. It needs `record=True`."""
        if not self._record or True not in self._runs:
            raise UsageError("no step has been recorded\nhint: pass `record=True`, and take a step")
        return self._runs[True].timeline()

    def close(self) -> None:
        """Frees the pipeline's channels, as dropping it does."""
        for run in self._runs.values():
            run.close()
        self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _agree(self, split: list[str], schedule: str) -> bool:
        """Fails on every rank if they differ. Says whether all have values for their weights."""
        weights = self._weights.all
        shapes = [(weight.names, weight.shape, weight.tensor.dtype) for weight in weights]
        mine = {
            "split": split,
            "microbatches": self._microbatches,
            "schedule": schedule,
            "device": self.device.type,
            "model": f"{len(shapes)} weights with digest {zlib.crc32(repr(shapes).encode()):08x}",
        }
        everyone = self._group.gather((mine, any(weight.tensor.is_meta for weight in weights)))
        for rank, (theirs, _) in enumerate(everyone):
            for key, value in everyone[0][0].items():
                if theirs[key] != value:
                    raise UsageError(
                        f"the ranks disagree on `{key}`: rank 0 has {value}, "
                        f"and rank {rank} has {theirs[key]}"
                    )
        return not any(is_meta for _, is_meta in everyone)

    def _batch(self, input: Any, target: Any, kwargs: dict[str, Any]) -> Batch:
        given = input if isinstance(input, Mapping) else ()
        defaults = {key: value for key, value in self._defaults.items() if key not in given}
        return Batch(input, target, defaults | kwargs, self.device)

    def _run(self, batch: Batch, backward: bool) -> float:
        weights, stages = self._weights, self._stages
        weights.check_loaded()
        microbatches = batch.cut(self._microbatches, self._whole, self._count)
        if backward not in self._runs:
            plan, group = stages.plan(self._actions, backward), self._group
            run = group.job.in_step(plan, timeout=group.timeout, record=self._record)
            self._runs[backward] = run
        stages.begin(microbatches, batch.digest, (backward, self._model.training, batch.way))
        weights.begin_step()
        try:
            # In inference mode, tensors would not count their changes.
            with (
                self._splitter,
                self._randomness,
                torch.inference_mode(False),
                torch.set_grad_enabled(backward),
            ):
                loss, reports = stages.read(self._runs[backward].step())
        except BaseException as error:
            weights.abandon_step()
            if not isinstance(error, TaskError):
                # The step is half done, and other ranks must not wait for the rest.
                self.close()
            elif ours := _our_own(error):
                raise ours from error
            raise
        finally:
            stages.clear()
        weights.end_step(reports, settle=backward)
        return loss


def _our_own(error: TaskError) -> Exception | None:
    """A stage's refusal, which has come to this rank as a task's error."""
    kind, _, rest = str(error).partition(" failed: ")[2].partition(": ")
    ours = {"SplitError": SplitError, "UsageError": UsageError}.get(kind)
    return ours(rest.partition("\n\n")[0]) if ours else None


def _defaults(model: nn.Module) -> dict[str, Any]:
    """Hugging Face models fill a cache for generating text, which would be sent down the stages."""
    if hasattr(model, "config") and "use_cache" in inspect.signature(model.forward).parameters:
        return {"use_cache": False}
    return {}
