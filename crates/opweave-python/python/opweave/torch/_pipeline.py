"""The pipeline that users see."""

from __future__ import annotations

import inspect
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from opweave._errors import UsageError
from opweave._exec import Job, join
from opweave._graph import Timeline
from opweave.torch import (
    _checkpoint,
    _copies,
    _outputs,
    _pretrained,
    _private,
    _publishing,
    _state,
    _stopping,
    _transformers,
)
from opweave.torch._attempt import Loss, Splitter
from opweave.torch._backups import Backups
from opweave.torch._batch import Batch, Cut, Cutter, Part, batch_of
from opweave.torch._by_hand import ByHand, Chain
from opweave.torch._check import eval_mode
from opweave.torch._device import choose_device
from opweave.torch._dividing import divide
from opweave.torch._errors import CheckpointError
from opweave.torch._group import Group
from opweave.torch._initializing import initialize
from opweave.torch._journal import Journal
from opweave.torch._layout import Layout
from opweave.torch._optimizers import Optimizers
from opweave.torch._random import TURN, Randomness
from opweave.torch._reach import Reach
from opweave.torch._schedule import actions, usual_stages
from opweave.torch._sharding import Shards
from opweave.torch._splitter import Replaying
from opweave.torch._steps import WIDE, Steps
from opweave.torch._trials import Found, Outcome, Trials
from opweave.torch._verify import Verified, verify
from opweave.torch._walk import packages_of
from opweave.torch._weights import Weights


class Pipeline:
    """Trains `model` with its stages on different ranks.

    Every rank builds the same model, makes the same calls and passes the same batches. The
    pipeline takes the model over: the weights that other ranks hold become empty tensors.

    A step gives the loss and gradients that one process gives on the whole batch, or it raises.
    Only batch normalization and a router's balance loss see one microbatch at a time.

    Args:
        model: any module, with its `forward` unchanged.
        split: the names of the modules that begin each later stage, in the order that they run.
            By default the model's blocks are divided by their sizes.
        loss: gets the model's output and the target of one microbatch, and returns their loss, as
            it would for a batch. By default it is the output's `loss`. It may return a pair of the
            loss and a dict of other numbers, which become `metrics`.
        microbatches: how many parts each copy's share of a batch is cut into.
        schedule: one of the names that `opweave pipeline` takes.
        data_parallel: how many copies of the pipeline share the ranks, and each batch.
        own_batch: each copy passes a batch of its own, and a step is on all of them together.
        keep_checkpoints: how many of the newest `save` leaves in its folder.
        cut: the dimension that holds the rows, or a function that gets a `Batch` and a number of
            parts, and returns at most so many `Batch` objects.
        whole: keyword inputs that are not to be cut, though they seem to have the batch's rows.
        count: what the loss is a mean over, where that cannot be seen, as in a fused kernel. It
            gets one microbatch's target, and its inputs by name if it takes a second argument.
        per_microbatch: the loss is meant to see each microbatch alone. A step then gives the mean
            over the microbatches, weighted by their rows or by `count`.
        device: where this rank's stages run; `cuda` is the only GPU that it sees, or else number
            `LOCAL_RANK`. By default, where the model is.
        job: by default the one that this process was started in, or else this process alone.
        timeout: how many seconds any one wait for another rank may last; for ever by default.
        record: whether to keep the times of each step, for `timeline`.

    Attributes:
        model: the model, of which this rank holds a part.
        split: the names of the modules that begin each later stage.
        metrics: what `loss` has returned beside the loss in the last `step` or `evaluate`, worked
            out for the whole batch.
    """

    def __init__(
        self,
        model: nn.Module,
        split: Iterable[str] | None = None,
        loss: Loss | None = None,
        microbatches: int = 4,
        schedule: str = "1f1b",
        *,
        data_parallel: int = 1,
        own_batch: bool = False,
        keep_checkpoints: int = 3,
        cut: Cut = 0,
        whole: Iterable[str] = (),
        count: Callable[..., Any] | None = None,
        per_microbatch: bool = False,
        device: torch.device | str | None = None,
        job: Job | None = None,
        timeout: float | None = None,
        record: bool = False,
    ) -> None:
        if not callable(cut) and not (type(cut) is int and cut >= 0):
            raise UsageError(f"`cut` must be a dimension from 0 up or a function, not {cut!r}")
        for name, number in (
            ("data_parallel", data_parallel),
            ("keep_checkpoints", keep_checkpoints),
        ):
            if type(number) is not int or number < 1:
                raise UsageError(f"`{name}` must be a whole number from 1 up, not {number!r}")
        job = job or (join() if "RANK" in os.environ else Job.alone())
        copies, (ranks, odd) = data_parallel, divmod(job.world_size, data_parallel)
        if odd:
            raise UsageError(
                f"the job has {job.world_size} rank{'s' * (job.world_size > 1)}, "
                f"which {copies} copies cannot share evenly",
                hint=f"start a multiple of {copies}, as with `opweave run -n {copies} -- ...`",
            )
        layout: Layout | Chain
        if isinstance(model, Chain):
            layout, stages, split = model, len(model), [str(at) for at in range(1, len(model))]
        else:
            _private.check_release()
            split = divide(model, usual_stages(schedule, ranks)) if split is None else split
            layout = Layout(model, [split] if isinstance(split, str) else list(split))
            stages, split = layout.stages, layout.split
        passes = for_checks = actions(schedule, ranks, microbatches, stages, copies)
        if copies > 1 and microbatches < WIDE:
            # One copy checks the microbatches of several.
            for_checks = actions(schedule, ranks, WIDE, stages, copies)
        self.model, self.split = model, list(split)
        self.metrics: dict[str, float] = {}
        self._loss = _own_loss if loss is None else loss
        self._microbatches, self._cut, self._record = microbatches, cut, record
        self._whole = {whole} if isinstance(whole, str) else set(whole)
        self._caches = _transformers.Caches(model)
        self._own_batch, self._keep = own_batch and copies > 1, keep_checkpoints
        self._is_stopping = False

        chosen = device = choose_device(model, device, job.world_size)
        self._group = Group(job, timeout, copies, "nccl" if chosen.type == "cuda" else "host")
        first = {(action.stage, action.rank) for action in passes if not action.rank % copies}
        rank_of = [rank for _, rank in sorted(first)]
        weights = self._weights = Weights(model, layout.stages_of, rank_of, self._group, device)
        settings = {"data_parallel": copies, "split": split, "schedule": schedule.lower()}
        self._shape = f"{job.world_size}, with {settings}"
        settings |= {"microbatches": microbatches, "own_batch": own_batch}
        on_meta = self._agree(settings | {"per_microbatch": per_microbatch})
        if copies > 1:
            self._group.join_copies()
        if isinstance(layout, Layout):
            weights.guess(on_meta, layout.likely_stage)
        weights.distribute(on_meta)

        # A loss that is a module is a part of the model. A function's state stays on its rank.
        roots = {"model": model, "model.<loss>" if isinstance(loss, nn.Module) else "loss": loss}
        hooks = _private.global_hooks() if isinstance(layout, Layout) else {}
        reach = Reach(roots | hooks, packages_of(model))
        journal = Journal(reach, isinstance(layout, Layout), per_microbatch)
        randomness = Randomness(device)
        splitter: Splitter
        if isinstance(layout, Layout):
            splitter = Replaying(layout, self._loss, weights, journal, randomness)
        else:
            splitter = ByHand(layout, self._loss, device)
        backups = Backups(_private.version if splitter.replays else lambda _: 0)
        counter = _counter(count, model) if count else None
        self._trials = Trials(
            passes, for_checks, splitter, weights, journal, backups, randomness, counter, record
        )
        self._steps = Steps(
            self._trials, ("count" if count else "rows") if per_microbatch else None
        )
        self._optimizers = Optimizers(weights)

    @classmethod
    def from_stages(
        cls, stages: Iterable[nn.Module], loss: Loss | None = None, *args: Any, **options: Any
    ) -> Self:
        """A pipeline of stages that are made by hand, each called with the one before's output.

        The other arguments are the class's own. Weights have the names that they would have in a
        `Sequential` of the stages, and those of other ranks may be on the meta device.
        """
        return cls(Chain(stages), (), loss, *args, **options)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *args: Any,
        model_class: Any = None,
        adapter: Any = None,
        **options: Any,
    ) -> Self:
        """A pipeline of one of Transformers' models, of which each rank reads only its own part.

        The model is in `eval` mode, as Transformers gives it. `pipe.model.train()` starts dropout.

        Args:
            name: a folder or a name on the hub, of a model or of a PEFT adapter.
            model_class: such as `AutoModelForSequenceClassification`; by default the saved one.
            adapter: a PEFT config, such as a `LoraConfig`, or the name of a saved adapter.
            options: the class's own arguments. Any other, such as `dtype`, goes to Transformers.
        """
        names = inspect.signature(Pipeline).parameters
        own = {key: options.pop(key) for key in names if key in options}
        try:
            source = _pretrained.Source(os.fspath(name), model_class, adapter, options)
        except (OSError, RuntimeError) as error:
            raise CheckpointError(f"cannot read {name}: {error}") from error
        pipe = cls(source.model, *args, **own)
        source.fill(pipe._weights)
        if any(pipe._group.gather(bool(pipe._weights.unloaded))):
            pipe.initialize()
        return pipe

    @property
    def copy_index(self) -> int:
        """Which copy of the pipeline this rank belongs to, from 0."""
        return self._group.copy

    @property
    def data_parallel(self) -> int:
        """How many copies there are."""
        return self._group.copies

    @property
    def stopping(self) -> bool:
        """True on all ranks after the same step, once any has had SIGTERM or SIGUSR1.

        From when it is first read until `close`, those signals no longer end the process.
        """
        _stopping.listen(id(self))
        return self._is_stopping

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
            if weight.is_parameter and self._weights.may_hold(weight):
                yield weight.names[0], weight.tensor

    def optimizer(self, cls: type[Optimizer], params: Any = None, **settings: Any) -> Optimizer:
        """`cls(params, **settings)`, with its work and state shared among the copies.

        `params` may be groups, as torch takes them. By default it is this rank's parameters, and
        those of a `loss` that is a module.
        """
        if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
            raise UsageError(f"`optimizer` takes a class, such as torch.optim.AdamW, not {cls!r}")
        if issubclass(cls, torch.optim.LBFGS) and self.world_size > 1:
            raise UsageError("LBFGS needs all weights in one place, so it cannot span ranks")
        if params is None:
            beside = self._loss.parameters() if isinstance(self._loss, nn.Module) else ()
            params = [{"params": list(dict.fromkeys((*self.parameters(), *beside)))}]
        optimizer = cls(list(params) or [{"params": []}], **settings)
        if self.data_parallel > 1:
            Shards(self._weights, optimizer, self._shape)
        return optimizer

    def initialize(self, function: Callable[[nn.Module], Any] | None = None) -> None:
        """Gives the weights that were made on the meta device their first values.

        They depend on rank 0's random state, and not on the split or the number of ranks. Each
        module's `reset_parameters` runs, the model's `_init_weights`, and then `function(module)`.
        """
        with TURN:
            seed = int(torch.randint(2**62, (), device="cpu"))
        initialize(self._weights, self._group.share(seed), function)

    def step(self, input: Any, target: Any = None, **kwargs: Any) -> float:
        """Adds the gradients of one batch to the parameters, and returns its loss.

        `input` is the model's argument, a tuple of them, or a dict of keyword arguments like
        `kwargs`. Every tensor with as many rows as the first is cut into microbatches.
        """
        cutter = self._cutter(input, target, kwargs)
        with self._caches.off():
            loss = self._note(self._steps.run(cutter, backward=True))
        self._optimizers.join_scalers(self._trials.journal.latest().found.values())
        return loss

    def evaluate(self, input: Any, target: Any = None, **kwargs: Any) -> float:
        """The loss of one batch, in `eval` mode and without gradients."""
        cutter = self._cutter(input, target, kwargs)
        with eval_mode(self.model), self._caches.off():
            return self._note(self._steps.run(cutter, backward=False))

    def predict(self, input: Any, **kwargs: Any) -> Any:
        """The model's output for one batch, on every rank, in `eval` mode and without gradients.

        The batch is not cut, so the output may be of any shape.
        """
        cutter = self._cutter(input, None, kwargs, is_cut=False)
        with eval_mode(self.model), self._caches.off():
            outcome = self._steps.run(cutter, backward=False, predicts=True)
        self._is_stopping |= Found.STOPPING in outcome.found
        return _outputs.spread(self._weights, outcome.outputs or [])

    def verify(
        self, input: Any, target: Any = None, *, tolerance: float | None = None, **kwargs: Any
    ) -> Verified:
        """Compares a step's loss and gradients with the unsplit model's, or raises `VerifyError`.

        Rank 0 needs room for the whole model and batch. Nothing changes, not even a random state.
        `tolerance` is relative, and by default 3.5e-4 for float32 on the CPU. With `own_batch`,
        it is on the first copy's batch.
        """
        cutter = self._cutter(input, target, kwargs, first_only=True)
        with self._caches.off():
            return verify(self._steps, self._loss, cutter, tolerance)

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

    def save(self, folder: str | os.PathLike[str], /, *stateful: Any, **extra: Any) -> Path:
        """Adds a checkpoint to `folder`, which all ranks must share, and returns its path.

        It has the weights, the random state, `extra`, and the state of each of `stateful`:
        optimizers, schedulers, generators, and anything else with a `state_dict`. It appears whole
        or not at all, and only then do older ones go.
        """
        self._weights.check_loaded()
        stateful = tuple(one for one in stateful if one is not self.model)
        for one in stateful:
            if isinstance(one, Optimizer):
                self._optimizers.before_step(one)
        return _checkpoint.save(self._weights, Path(folder), stateful, extra, self._keep)

    def load(self, folder: str | os.PathLike[str], /, *stateful: Any) -> dict[str, Any] | None:
        """Restores the newest checkpoint in `folder`, whatever shape saved it.

        Returns its `extra`, or `None` if there is none yet. One that is damaged or of another model
        raises `CheckpointError`, and so does a folder with another program's.
        """
        stateful = tuple(one for one in stateful if one is not self.model)
        return _checkpoint.load(self._weights, self._optimizers, Path(folder), stateful)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that Transformers loads, each rank its own part, or else an adapter."""
        self._weights.check_loaded()
        _publishing.save(self._weights, Path(folder))

    def timeline(self) -> Timeline:
        """When each pass of the last step ran, on all ranks. It needs `record=True`."""
        run = self._trials.runs.get((True, self.data_parallel > 1))
        if not self._record or run is None:
            raise UsageError(
                "no step has been recorded", hint="pass `record=True`, and take a step"
            )
        return run.timeline()

    def close(self) -> None:
        """Frees the pipeline's channels, as dropping it does."""
        self._optimizers.close()
        self._trials.close()
        _stopping.leave(id(self), self._is_stopping)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _agree(self, settings: dict[str, Any]) -> set[int]:
        """Fails on every rank if they differ. Returns the weights that some have no values for."""
        weights = self._weights.all
        shapes = [(weight.names, weight.shape, weight.tensor.dtype) for weight in weights]
        mine = settings | {
            "device": self.device.type,
            "model": f"{len(shapes)} weights with digest {zlib.crc32(repr(shapes).encode()):08x}",
        }
        on_meta = [number for number, weight in enumerate(weights) if weight.tensor.is_meta]
        everyone = self._group.gather((mine, on_meta))
        for rank, (theirs, _) in enumerate(everyone):
            for key, value in everyone[0][0].items():
                if theirs[key] != value:
                    raise UsageError(
                        f"the ranks disagree on `{key}`: rank 0 has {value}, "
                        f"and rank {rank} has {theirs[key]}"
                    )
        return {number for _, numbers in everyone for number in numbers}

    def _note(self, outcome: Outcome) -> float:
        self._is_stopping |= Found.STOPPING in outcome.found
        self.metrics = outcome.metrics
        return outcome.loss

    def _cutter(
        self,
        input: Any,
        target: Any,
        kwargs: dict[str, Any],
        is_cut: bool = True,
        first_only: bool = False,
    ) -> Cutter:
        self._weights.check_loaded()
        batch = batch_of(input, target, kwargs)
        batch = Batch(batch.args, self._caches.with_keywords(batch.kwargs), batch.target)
        parts = self._microbatches * (1 if self._own_batch else self.data_parallel) if is_cut else 1
        cutter = Cutter(batch, parts, self._cut, self._whole, self.device, self._steps.filled)
        if self._own_batch:
            cutter.is_idle = first_only and self.copy_index > 0
            _copies.agree(cutter, self._group)
            cutter.is_own = is_cut
        return cutter


def _own_loss(output: Any, _: Any) -> torch.Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise UsageError("the model's output has no `loss`", hint="pass `labels=`, or a `loss`")
    return loss


def _counter(count: Callable[..., Any], model: nn.Module) -> Callable[[Part], float]:
    try:
        inspect.signature(count).bind(None)
        sees_inputs = False
    except (TypeError, ValueError) as error:
        sees_inputs = isinstance(error, TypeError)
    first = model[0] if isinstance(model, Chain) else getattr(model, _private.COMPILED_CHILD, model)
    names = list(inspect.signature(first.forward).parameters)

    def counted(part: Part) -> float:
        batch = part.batch
        target = batch.kwargs.get("labels") if batch.target is None else batch.target
        inputs = dict(zip(names, batch.args, strict=False)) | batch.kwargs
        number = float(count(target, inputs) if sees_inputs else count(target))
        if not 0 <= number < math.inf:
            raise UsageError(f"`count` must give numbers from 0 up, but gave {number}")
        return number

    return counted
