"""Comparing one step of the pipeline with the unsplit model, which rank 0 puts together."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass

import torch
from torch import nn

from opweave._exceptions import describe
from opweave.torch import _released, _state
from opweave.torch._attempt import Attempt, Loss
from opweave.torch._batch import Cutter, Part
from opweave.torch._check import FLOOR, in_mode, relative, rounding
from opweave.torch._errors import CutError, VerifyError
from opweave.torch._observer import Observer
from opweave.torch._steps import Steps
from opweave.torch._trials import Found
from opweave.torch._weighing import Record, Weigher, record_of
from opweave.torch._weights import Weight, Weights


@dataclass(frozen=True, kw_only=True)
class Verified:
    """How close the pipeline came to the unsplit model. The errors are relative."""

    loss: float
    loss_error: float
    gradient_error: float
    # The parameter with that error.
    worst: str | None
    # Whether the model was put into `eval` mode, for random numbers that could not be taken out.
    in_eval_mode: bool


def verify(steps: Steps, loss: Loss, cutter: Cutter, tolerance: float | None) -> Verified:
    """Both sides run in the model's own mode, but steadily: see `_steady`."""
    weights = steps.trials.weights
    try:
        result, found = _compare(steps, loss, cutter, in_eval_mode=False)
        if result is None:
            with in_mode(weights.model, training=False):
                result, found = _compare(steps, loss, cutter, in_eval_mode=True)
    except CutError as error:
        raise VerifyError(str(error))._hinted(error.hint) from error
    assert result is not None
    tolerance = rounding(weights, found) if tolerance is None else tolerance
    if max(result.loss_error, result.gradient_error) > tolerance:
        raise VerifyError(
            f"the loss differs from the unsplit model's by {result.loss_error:.1e}, and the "
            f"gradient of `{result.worst}` by {result.gradient_error:.1e}; "
            f"the tolerance is {tolerance:.1e}"
        )
    return result


def _compare(
    steps: Steps, loss: Loss, cutter: Cutter, in_eval_mode: bool
) -> tuple[Verified | None, Found]:
    """`None` if the model draws random numbers that could not be taken out."""
    trials = steps.trials
    weights, group = trials.weights, trials.group
    with trials.step(cutter, backward=True):
        kind, outcome = steps.find(cutter, backward=True, steady=True)
        is_noisy = kind.is_noisy or Found.DRAWS in outcome.found or math.isnan(outcome.loss)
        if is_noisy and not in_eval_mode:
            trials.undo()
            return None, outcome.found
        trials.complete_gradients(outcome)
        trials.undo(but_gradients=True)
        learning = (one for one in weights.all if one.is_parameter and one.tensor.requires_grad)
        ours = {weight: weights.fetch(weight, _gradient(weights, weight)) for weight in learning}
        trials.undo()
        values = _state.fetch_all(weights, weights.all)
        unsplit, failure = _Unsplit(steps, loss, cutter), None
        if group.rank == 0:
            try:
                unsplit.run(values)
            except Exception as error:
                failure = describe(error)
            trials.undo()
    if (failure := group.share(failure)) is not None:
        raise VerifyError(f"the unsplit model failed on rank 0: {failure}")

    errors = {}
    largest = max(map(_largest, unsplit.gradients.values()), default=0.0)
    for weight, got in ours.items():
        if got is not None:
            wanted = unsplit.gradients.get(weight, torch.zeros_like(got))
            scale = max(_largest(wanted), FLOOR * largest)
            errors[weight.names[0]] = relative(_largest(got - wanted), scale)
    worst = max(errors, key=errors.__getitem__, default=None)
    found = {
        "loss": outcome.loss,
        "loss_error": relative(abs(outcome.loss - unsplit.loss), abs(unsplit.loss)),
        "gradient_error": errors[worst] if worst else 0.0,
        "worst": worst,
    }
    return Verified(**group.share(found), in_eval_mode=in_eval_mode), outcome.found


class _Unsplit(nn.Module):
    """The model's own forward and backward pass over the whole batch, with borrowed weights."""

    def __init__(self, steps: Steps, loss: Loss, cutter: Cutter) -> None:
        super().__init__()
        self.model = steps.trials.weights.model
        self.given = (steps, loss, cutter)
        self.loss = math.nan
        self.gradients: dict[Weight, torch.Tensor] = {}

    def run(self, values: dict[Weight, torch.Tensor | None]) -> None:
        steps, _, cutter = self.given
        trials = steps.trials
        leaves = {
            weight: value.to(trials.weights.device).requires_grad_(weight.tensor.requires_grad)
            for weight, value in values.items()
            if value is not None
        }
        named = {f"model.{name}": leaf for weight, leaf in leaves.items() for name in weight.names}
        trials.begin(Attempt([], cutter.digest, Weigher(None), backward=True, watched=True))
        with contextlib.ExitStack() as stack:
            stack.enter_context(trials.randomness.of(0, 0))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(_released.unguarded())
            trials.journal.enter(0)
            stack.callback(trials.journal.leave)
            torch.func.functional_call(self, named, tie_weights=False)
        self.gradients = {
            weight: leaf.grad.to_dense().cpu()
            for weight, leaf in leaves.items()
            if leaf.grad is not None
        }

    def forward(self) -> None:
        steps, _, cutter = self.given
        whole = [cutter.as_one()]
        parts = [part for part in cutter.cut() if part] if steps.fixed_rule else whole
        records = [self._record(part) for part in parts]
        weigher = Weigher(steps.fixed_rule)
        if not steps.fixed_rule and min(cutter.rows, cutter.parts) > 1:
            # As in the pipeline, a router's balance loss is left out.
            weigher.learn(records[0], records, tolerance=1.0)
        elif not steps.fixed_rule:
            weigher = Weigher("rows")
        weighting = weigher.weigh(records)
        assert weighting is not None
        roots = [root for record in records for root in weighting.roots(record, 1.0) or ()]
        with Observer(set(), set(), steady=True, is_last=False):
            torch.autograd.backward([edge for edge, _ in roots], [size for _, size in roots])
        self.loss = weighting.loss

    def _record(self, part: Part) -> Record:
        steps, loss, _ = self.given
        with (observer := Observer(set(), set(), steady=True, is_last=True)):
            output = self.model(*part.batch.args, **part.batch.kwargs)
            result = observer.loss(loss, output, part.batch.target)
        assert observer.terms is not None
        return record_of(part, observer.terms, result, steps.trials.count)


def _gradient(weights: Weights, weight: Weight) -> torch.Tensor | None:
    if weight.owner != weights.group.rank:
        return None
    gradient = weight.tensor.grad
    return torch.zeros_like(weight.tensor) if gradient is None else gradient.to_dense()


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0
