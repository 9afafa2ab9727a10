"""Checks that a batch may be cut: two microbatches must give the same together as apart.

That goes for the loss, each gradient, and the buffers. The whole batch would not fit in memory,
and the loss alone tells too little: that of DPO starts at log 2 however the rows are paired.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from opweave._errors import TaskError
from opweave.torch._attempt import Attempt
from opweave.torch._batch import Cutter, Part
from opweave.torch._errors import CutError
from opweave.torch._journal import accumulating, alike, root_of, shown
from opweave.torch._places import Generator
from opweave.torch._private import WEIGHTS
from opweave.torch._trials import Found, Outcome, Trials
from opweave.torch._weighing import Weigher, Weighting
from opweave.torch._weights import Weights

WAYS_OUT = (
    "hint: rows must not depend on each other, or on data that is not cut with them. For a "
    "sequence-first input pass `cut=1`, and for rows that belong together a function as `cut`. If "
    "the loss is a mean over something that opweave cannot see, say what with `count`. Pass "
    "`per_microbatch=True` to accept the mean over the microbatches, or else `microbatches=1`"
)
# A gradient this much smaller than the largest is mostly rounding, and is judged at that scale.
FLOOR = 1e-2
# What it can do to an expert that rounding has sent one token elsewhere.
_ONE_TOKEN = 3e-2
# Batch normalization is meant to see one microbatch.
_STATISTICS = (".num_batches_tracked", ".running_mean", ".running_var")


class Check:
    def __init__(
        self, trials: Trials, cutter: Cutter, weigher: Weigher, numbers: Sequence[int]
    ) -> None:
        self._trials, self._cutter, self._weigher, self._numbers = trials, cutter, weigher, numbers
        self._apart = range(1, len(cutter.joined(numbers)))
        self._rounding = rounding(trials.weights)
        self._is_last = trials.group.rank == trials.last_rank
        # Whether the model draws random numbers for its rows that could not be taken out.
        self.is_noisy = False
        self.has_queues = False

    def run(self) -> bool:
        """Says whether it could tell, which numbers that are not finite prevent. Else raises."""
        try:
            return self._compare(self._weigher, may_be_noisy=True)
        except TaskError as error:
            error.add_note(f"This was in a check on several microbatches together.\n{WAYS_OUT}")
            raise

    def _compare(self, weigher: Weigher, may_be_noisy: bool) -> bool:
        group = self._trials.group
        attempt, whole = self._make(weigher, [0])
        problem = None
        if Found.CHANGES in whole.found:
            self._classify(whole, [self._make(weigher, [part])[1] for part in self._apart])
        self.is_noisy |= Found.DRAWS in whole.found
        self.has_queues |= Found.QUEUES in whole.found
        if Found.CLOSE_CHOICES in whole.found:
            self._rounding = max(self._rounding, _ONE_TOKEN)
        apart, outcome = self._make(weigher, self._apart)
        if not (self.is_noisy and may_be_noisy):
            problem = _other_buffers(whole, outcome)
        exact, is_finite = None, True
        if self._is_last:
            [joined], parts = attempt.records.values(), list(apart.records.values())
            # Noise leaves enough to tell a sum from a mean.
            tolerance = 0.25 if self.is_noisy and may_be_noisy else self._rounding / 3
            if not weigher.learn(joined, parts, tolerance):
                together, *each = (f"{one.whole.terms[0].value:.6g}" for one in (joined, *parts))
                losses = f"{together} together, but {' and '.join(each)} apart"
                problem = problem or f"give the loss {losses}"
            elif weigher.is_bare_sum(joined.formula):
                problem = problem or _BARE_SUM
            exact, is_finite = weigher.weigh(parts), math.isfinite(joined.whole.terms[0].value)
        verdicts = group.gather((problem, is_finite))
        self._refuse(next((problem for problem, _ in verdicts if problem), None))
        if self.is_noisy and may_be_noisy:
            with eval_mode(self._trials.weights.model):
                return self._compare(Weigher(None), may_be_noisy=False)
        if not all(is_finite for _, is_finite in verdicts):
            return False
        return self._compare_gradients(weigher, exact) if torch.is_grad_enabled() else True

    def _classify(self, whole: Outcome, parts: list[Outcome]) -> None:
        """What each part changes just as the whole does, must change once in a step."""
        trials = self._trials
        together = {change.name: change for change in whole.changes}
        topics = set().union(*(accumulating(together, part.changes) for part in parts))
        noisy = any(
            change.topic in topics and not isinstance(change.place.holder, torch.Generator)
            for change in whole.changes
            if isinstance(change.place, Generator)
        )
        everyones = trials.group.gather((sorted(topics), noisy))
        # Only the last stage sees a replayed call to its end.
        told = [everyones[trials.last_rank]] if trials.splitter.replays else everyones
        trials.journal.accumulating.update(topic for topics, _ in told for topic in topics)
        self.is_noisy |= any(noisy for _, noisy in told)
        for path, tensor in whole.changed.items():
            is_once = all(alike(part.changed.get(path), tensor) for part in parts)
            if is_once and path.startswith("model") and not path.endswith(_STATISTICS):
                trials.backups.once.add(path)

    def _compare_gradients(self, weigher: Weigher, exact: Weighting | None) -> bool:
        """The parts' gradients are taken off the whole's, which needs no room for a copy."""
        gradients, group = self._trials.gradients, self._trials.group
        self._make(weigher, [0], backward=True)
        sizes = gradients.norms()
        self._make(weigher, self._apart, backward=True, weighting=exact, sign=-1.0)
        rests = gradients.norms()
        gradients.clear()
        is_finite = all(map(math.isfinite, sizes.values()))
        everyones = group.gather((max(sizes.values(), default=0.0), is_finite))
        if not all(is_finite for _, is_finite in everyones):
            return False
        floor = max(FLOOR, 3 * self._rounding) * max(largest for largest, _ in everyones)
        errors = (
            (relative(rest, max(sizes.get(name, 0.0), floor)), name) for name, rest in rests.items()
        )
        error, name = max(group.gather(max(errors, default=(0.0, ""))))
        if math.isinf(error) and floor and self._rounding > 1e-2:
            return False
        if error > 3 * self._rounding:
            self._refuse(
                f"give `{name}` a gradient that differs by {error:.1%} when they are apart"
            )
        return True

    def _make(
        self, weigher: Weigher, which: Sequence[int], **options: Any
    ) -> tuple[Attempt, Outcome]:
        """An attempt on all together, which is number 0, or on some by themselves. It is undone."""
        trials, cutter, outcome = self._trials, self._cutter, None
        options = {"backward": False, "watched": True, "steady": True} | options
        while outcome is None:
            every = cutter.joined(self._numbers)
            chosen: list[Part | None] = [every[at] for at in which]
            parts = chosen + [None] * (cutter.parts - len(chosen))
            attempt = Attempt(parts, cutter.digest, weigher, **options)
            outcome = trials.make(attempt)
        outcome.changed = {path: one.detach().clone() for path, one in outcome.changed.items()}
        trials.undo(but_gradients=True)
        return attempt, outcome

    def _refuse(self, problem: str | None) -> None:
        if problem == _BARE_SUM:
            raise CutError(problem)
        if problem is not None:
            noise = ", which may be due to random numbers that differ" if self.is_noisy else ""
            raise CutError(
                f"the batch cannot be cut: its microbatches {problem}{noise}\n{WAYS_OUT}"
            )


_BARE_SUM = (
    "`loss` returns a plain `sum()` over the batch, where a mean is expected\nhint: divide it by "
    'what it sums over, or ask for a sum with `reduction="sum"` in one of torch\'s losses. With '
    "`per_microbatch=True`, a step gives the mean of the microbatches' sums"
)


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def rounding(weights: Weights) -> float:
    """Half the digits of the coarsest type, and never finer than float32's."""
    types = {weight.tensor.dtype for weight in weights.all if weight.tensor.is_floating_point()}
    if torch.is_autocast_enabled(weights.device.type):
        types.add(torch.get_autocast_dtype(weights.device.type))
    if weights.device.type == "cuda":
        # Convolutions are computed in TF32 by default, which has as many digits.
        convolves = any(weight.is_parameter and len(weight.shape) > 2 for weight in weights.all)
        if convolves or torch.backends.cuda.matmul.fp32_precision == "tf32":
            types.add(torch.float16)
    return math.sqrt(max(torch.finfo(dtype).eps for dtype in {torch.float32, *types}))


def relative(difference: float, scale: float) -> float:
    if difference == 0:
        return 0.0
    return difference / scale if scale > 0 and math.isfinite(difference) else math.inf


def _other_buffers(whole: Outcome, apart: Outcome) -> str | None:
    def buffers(outcome: Outcome) -> dict[str, Any]:
        replaced = {one.name: one.new for one in outcome.changes if root_of(one) == "model"}
        return {
            path: value
            for path, value in (replaced | outcome.changed).items()
            if path.startswith("model") and not path.endswith(_STATISTICS)
            if path.rsplit(".", 2)[-2] in WEIGHTS
        }

    together, separate = buffers(whole), buffers(apart)
    for path in together | separate:
        if not alike(together.get(path), separate.get(path)):
            return f"leave `{shown(path)}` otherwise together than apart"
    return None
