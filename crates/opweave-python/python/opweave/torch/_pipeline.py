"""The pipeline that users see."""

from __future__ import annotations

import inspect
import os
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
from opweave.torch._arranged import Arranged
from opweave.torch._arrangement import Arranger, agree
from opweave.torch._assembly import Training
from opweave.torch._attempt import Loss
from opweave.torch._batch import Batch, Cut, Cutter, batch_of, check_cut
from opweave.torch._by_hand import Chain
from opweave.torch._check import in_mode
from opweave.torch._device import choose_device
from opweave.torch._errors import CheckpointError
from opweave.torch._example import batch_in
from opweave.torch._group import Group
from opweave.torch._initializing import initialize
from opweave.torch._measurement import Measurement, Report, Size, bytes_in, ranks_of_a_copy
from opweave.torch._plain import check_count, listed
from opweave.torch._random import TURN
from opweave.torch._schedule import Given, Schedule
from opweave.torch._sharding import Shards
from opweave.torch._trials import Found, Outcome
from opweave.torch._verify import Verified, verify
from opweave.torch._weights import find_weights


class Pipeline:
    """Trains `model` with its stages on different ranks.

    Every rank builds the same model, makes the same calls and passes the same batches. The
    pipeline takes the model over: the weights that other ranks hold become empty tensors.

    A step gives the loss and gradients that one process gives on the whole batch, or it raises.
    Only batch normalization and a router's balance loss see one microbatch at a time.

    Args:
        model: any module, with its `forward` unchanged.
        split: the names of the modules that begin each later stage, in the order that they run.
            By default the model's blocks are divided by their measured times, or else by size.
        loss: gets the model's output and the target of one microbatch, and returns their loss, as
            it would for a batch. By default it is the output's `loss`. It may return a pair of the
            loss and a dict of other numbers, which become `metrics`.
        microbatches: how many parts each copy's share of a batch is cut into; 4 by default.
        schedule: one of the names that `opweave pipeline` takes, `auto` for the best order that is
            found for the measured model, or a `Plan`, a plan file or one of PyTorch's CSV files.
        example: a batch on which to measure the model, as a tuple of `step`'s arguments or a dict
            of its keywords. For `memory` to hold, it should be the largest.
        measurement: in place of an example, what `measure` has given, or its file.
        memory: the most that this rank's tensors may take, such as `40GiB`. Where that is short,
            blocks are recomputed in the backward pass.
        optimizer_states: how many tensors the optimizer keeps for each gradient, as Adam keeps 2.
            That is the default, unless a `measurement` says otherwise.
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
        record: whether to keep the times and memory of each step, for `timeline`.

    Attributes:
        model: the model, of which this rank holds a part.
        metrics: what `loss` has returned beside the loss in the last `step` or `evaluate`, worked
            out for the whole batch.
    """

    def __init__(
        self,
        model: nn.Module,
        split: Iterable[str] | None = None,
        loss: Loss | None = None,
        microbatches: int | None = None,
        schedule: Given = "1f1b",
        *,
        example: Any = None,
        measurement: Measurement | str | os.PathLike[str] | None = None,
        memory: Size | None = None,
        optimizer_states: float | None = None,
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
        check_cut(cut)
        check_count("keep_checkpoints", keep_checkpoints)
        order, limit = Schedule.of(schedule), bytes_in(memory)
        if example is not None and measurement is not None:
            raise UsageError("pass an `example` to measure on or a `measurement`, not both")
        if example is None and measurement is None and (order.is_auto or memory is not None):
            what = 'schedule="auto"' if order.is_auto else "memory"
            raise UsageError(f"`{what}` needs a measured model", hint="pass `example=batch`")
        if not isinstance(measurement, Measurement | None):
            measurement = Measurement.read(measurement)
        found = find_weights(model)
        if measurement is not None:
            measurement = measurement._for(found, optimizer_states)
        job = job or (join() if "RANK" in os.environ else Job.alone())
        ranks_of_a_copy(job.world_size, data_parallel)
        training = self._training = Training(model, loss, count, per_microbatch)
        layout = None
        if not isinstance(model, Chain):
            _private.check_release()
        if split is not None or isinstance(model, Chain):
            layout = training.layout([] if split is None else listed(split))
        microbatches = order.microbatches(microbatches)
        self.model, self._cut, self._whole = model, cut, set(listed(whole))
        self.metrics: dict[str, float] = {}
        self._caches = _transformers.Caches(model)
        self._own_batch, self._keep = own_batch and data_parallel > 1, keep_checkpoints
        self._is_stopping = self._has_stepped = self._has_given_parameters = False

        chosen = choose_device(model, device, job.world_size)
        transport = "nccl" if chosen.type == "cuda" else "host"
        group = self._group = Group(job, timeout, data_parallel, transport)
        given = None if layout is None else layout.split
        # How many microbatches the batch that this rank passes is cut into.
        self._parts = microbatches * (1 if self._own_batch else data_parallel)
        settings: dict[str, Any] = {"data_parallel": data_parallel, "split": given}
        settings |= {"schedule": order.name or order.csv, "microbatches": microbatches}
        settings |= {"own_batch": own_batch, "per_microbatch": per_microbatch}
        settings |= {"example": example is not None, "optimizer_states": optimizer_states}
        settings |= {"measurement": measurement and measurement.digest, "device": chosen.type}
        on_meta = agree(group, found, settings)
        arranger = self._arranger = Arranger(group, given, order, microbatches, measurement, limit)
        if example is not None:
            with group.together(UsageError, "cannot cut `example`"):
                cutter = Cutter(batch_in(example, model), self._parts, cut, self._whole, chosen, ())
            cutter.is_own = self._own_batch
            arranger.measure(training, cutter, chosen, optimizer_states)
        arranged = self._arranged = Arranged(
            training, arranger, layout, found, on_meta, chosen, record
        )
        self._weights, self._optimizers = arranged.weights, arranged.optimizers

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
    def split(self) -> list[str]:
        """The names of the modules that begin each later stage."""
        return list(self._arranged.layout.split)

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
        self._has_given_parameters = True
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
            beside = loss.parameters() if isinstance(loss := self._training.loss, nn.Module) else ()
            params = [{"params": list(dict.fromkeys((*self.parameters(), *beside)))}]
        optimizer = cls(list(params) or [{"params": []}], **settings)
        if self.data_parallel > 1:
            shape = {"data_parallel": self.data_parallel, "split": self.split}
            shape["schedule"] = self._arranged.arrangement.schedule.name
            Shards(self._weights, optimizer, f"{self.world_size}, with {shape}")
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
        cutter, self._has_stepped = self._cutter(input, target, kwargs), True
        self._arranged.make_room()
        with self._caches.off():
            loss = self._note(self._arranged.steps.run(cutter, backward=True))
        self._optimizers.join_scalers(self._arranged.trials.journal.latest().found.values())
        return loss

    def evaluate(self, input: Any, target: Any = None, **kwargs: Any) -> float:
        """The loss of one batch, in `eval` mode and without gradients."""
        cutter = self._cutter(input, target, kwargs)
        with in_mode(self.model, training=False), self._caches.off():
            return self._note(self._arranged.steps.run(cutter, backward=False))

    def predict(self, input: Any, **kwargs: Any) -> Any:
        """The model's output for one batch, on every rank, in `eval` mode and without gradients.

        The batch is not cut, so the output may be of any shape.
        """
        cutter = self._cutter(input, None, kwargs, is_cut=False)
        with in_mode(self.model, training=False), self._caches.off():
            outcome = self._arranged.steps.run(cutter, backward=False, predicts=True)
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
            return verify(self._arranged.steps, self._training.loss, cutter, tolerance)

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
        chosen = self._arranger.to_keep(self._arranged.arrangement)
        return _checkpoint.save(self._weights, Path(folder), stateful, extra, self._keep, chosen)

    def load(self, folder: str | os.PathLike[str], /, *stateful: Any) -> dict[str, Any] | None:
        """Restores the newest checkpoint in `folder`, whatever shape saved it.

        Returns its `extra`, or `None` if there is none yet. One that is damaged or of another model
        raises `CheckpointError`, and so does a folder with another program's. Before the first
        step, a measured pipeline takes the split and order of a checkpoint with the same shape,
        and moves the weights in its optimizers with them.
        """
        stateful = tuple(one for one in stateful if one is not self.model)
        optimizers = [one for one in stateful if isinstance(one, Optimizer)]

        def keep(saved: Any) -> None:
            if not self._has_stepped:
                self._arranged.go_back_to(saved, optimizers, self._has_given_parameters)

        return _checkpoint.load(self._weights, self._optimizers, Path(folder), stateful, keep)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that Transformers loads, each rank its own part, or else an adapter."""
        self._weights.check_loaded()
        _publishing.save(self._weights, Path(folder))

    @property
    def measurement(self) -> Measurement | None:
        """What was measured on `example`, to `save` for other jobs."""
        return self._arranger.measurement

    def report(self, ranks: int | None = None, **changes: Any) -> Report:
        """The predicted step of this pipeline, or of one with these of `Measurement.report`'s
        arguments changed. It needs no other rank."""
        own = self._arranged.arrangement.report
        if own and ranks in (None, self.world_size) and not changes:
            return own
        return self._arranger.report(ranks, **changes)

    def timeline(self) -> Timeline:
        """When each pass of the last step ran on all ranks, and the bytes that were held after it.

        It needs `record=True`.
        """
        trials = self._arranged.trials
        run = trials.runs.get((True, self.data_parallel > 1))
        if trials.levels is None or run is None:
            raise UsageError(
                "no step has been recorded", hint="pass `record=True`, and take a step"
            )
        everyones = self._group.gather(trials.levels.changes)
        changes = {task: change for each in everyones for task, change in each.items()}
        return Timeline(run.timeline()._native.with_memory(changes), {})

    def close(self) -> None:
        """Frees the pipeline's channels, as dropping it does."""
        self._optimizers.close()
        self._arranged.trials.close()
        _stopping.leave(id(self), self._is_stopping)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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
        parts = self._parts if is_cut else 1
        cutter = Cutter(
            batch, parts, self._cut, self._whole, self.device, self._arranged.steps.filled
        )
        if self._own_batch:
            cutter.is_idle = first_only and self.copy_index > 0
            _copies.agree(cutter, self._group)
            cutter.is_own = is_cut
        return cutter
