"""Checks that a batch may be cut: two microbatches must give the same together as apart.

That goes for the loss, each gradient, and the buffers. The whole batch would not fit in memory,
and the loss alone tells too little: that of DPO starts at log 2 however the rows are paired.
"""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from opweave._errors import TaskError
from opweave.torch import _effects, _totals
from opweave.torch._attempt import Attempt
from opweave.torch._batch import Cutter, Part
from opweave.torch._draws import Draws
from opweave.torch._errors import CutError
from opweave.torch._journal import shown
from opweave.torch._trials import Found, Outcome, Trials
from opweave.torch._weighing import Record, Weigher
from opweave.torch._weights import Weights

WAYS_OUT = (
    "rows must not depend on each other, or on data that is not cut with them. For a "
    "sequence-first input pass `cut=1`, and for rows that belong together a function as `cut`. "
    "Name in `whole` a keyword input that only seems to have the batch's rows. If the loss is a "
    "mean over something that opweave cannot see, say what with `count`. Pass "
    "`per_microbatch=True` to accept the mean over the microbatches, or else `microbatches=1`"
)
# A gradient this much smaller than the largest is mostly rounding, and is judged at that scale.
FLOOR = 1e-2
# If rounding sends a token to another expert, that is as much as float16 does.
_COARSE = {Found.HALF: torch.half, Found.BFLOAT: torch.bfloat16, Found.CLOSE_CHOICES: torch.half}


class Check:
    def __init__(
        self,
        trials: Trials,
        cutter: Cutter,
        weigher: Weigher,
        numbers: Sequence[int],
        salt: int = 0,
        copy: int = 0,
    ) -> None:
        """One copy makes the check, on these microbatches of the batch that it was given."""
        self._trials, self._cutter, self._weigher, self._numbers = trials, cutter, weigher, numbers
        self._copy, self._last = copy, trials.last_rank + copy
        self._is_ours = trials.group.copy == copy
        parts = len(cutter.joined(numbers)) if self._is_ours or not cutter.is_own else 0
        self._apart = range(1, trials.group.share(parts, copy) if cutter.is_own else parts)
        if cutter.is_own and len(self._apart) < 2:
            raise CutError(
                "`cut` gives one part, but it takes two to check that the copies' batches add up",
                hint="pass larger batches, or `per_microbatch=True`",
            )
        self._salt, self._draws, self._rounding = salt, Draws(), 0.0
        self._is_last = trials.group.rank == self._last
        # Whether the model draws random numbers for its rows, and some that cannot be repeated.
        self.is_by_chance = self.is_noisy = False
        # Whether rows may mix for other data, though they do not for these.
        self.may_mix = False
        # On the last stage's rank, those of the microbatches apart.
        self.records: list[Record] = []

    def run(self) -> bool:
        """Says whether it could tell, which numbers that are not finite prevent. Else raises."""
        try:
            could_tell = self._compare(self._weigher, may_be_noisy=True)
        except TaskError as error:
            error.add_note("This was in a check on several microbatches together.")
            error.add_note(f"hint: {WAYS_OUT}")
            raise
        if self._trials.group.copies > 1:
            self._weigher.adopt(self._trials.group.share(self._weigher.known(), self._last))
        return could_tell

    def _compare(self, weigher: Weigher, may_be_noisy: bool) -> bool:
        group = self._trials.group
        self._draws = Draws()
        attempt, whole = self._make(weigher, [0])
        self._rounding, problem = rounding(self._trials.weights, whole.found), None
        if Found.CHANGES in whole.found:
            alone = [self._make(weigher, [part])[1] for part in self._apart]
            self.is_noisy |= _effects.classify(self._trials, self._copy, whole, alone)
        apart, outcome = self._make(weigher, self._apart)
        feeds_back = any(
            not any(math.isclose(one, other, rel_tol=self._rounding) for other in attempt.fed_back)
            for one in filter(math.isfinite, apart.fed_back)
        )
        own = bool(self._draws), self._draws.is_unmatched, feeds_back
        drew, is_unmatched, feeds_back = map(any, zip(*group.gather(own), strict=True))
        self.is_by_chance |= drew
        self.is_noisy |= is_unmatched or Found.DRAWS in whole.found
        self.may_mix |= feeds_back or Found.QUEUES in whole.found
        if not (self.is_noisy and may_be_noisy):
            problem = _effects.other_buffers(whole, outcome)
        parts, is_finite, odd = list(apart.records.values()), True, None
        self.records = self.records or parts
        if self._is_last:
            [joined] = attempt.records.values()
            # Noise leaves enough to tell a sum from a mean.
            tolerance = 0.25 if self.is_noisy and may_be_noisy else self._rounding / 3
            if not weigher.learn(joined, parts, tolerance):
                together, *each = (f"{one.whole.terms[0].value:.6g}" for one in (joined, *parts))
                losses = f"{together} together, but {' and '.join(each)} apart"
                problem = problem or f"give the loss {losses}"
            elif weigher.is_bare_sum(joined.formula):
                problem = problem or _BARE_SUM
            is_finite = math.isfinite(joined.whole.terms[0].value)
            odd = _totals.learn_metrics(weigher, joined, parts, tolerance)
        verdicts = group.gather((problem, is_finite, odd))
        self._refuse(next((problem for problem, *_ in verdicts if problem), None))
        if (odd := verdicts[self._last][2]) is not None:
            raise _totals.odd_metric(odd)
        if self.is_noisy and may_be_noisy:
            with in_mode(self._trials.weights.model, training=False):
                return self._compare(Weigher(None), may_be_noisy=False)
        if not all(is_finite for _, is_finite, _ in verdicts):
            return False
        return not torch.is_grad_enabled() or self._compare_gradients(weigher, parts, whole)

    def _compare_gradients(self, weigher: Weigher, parts: list[Record], whole: Outcome) -> bool:
        group = self._trials.group
        best = self._difference(weigher, parts, whole)
        # Where the losses of two rules are too close to call, their gradients are not.
        rivals = list(weigher.rivals(parts)) if parts else []
        for number in range(group.share(len(rivals), self._last)):
            trying = copy.deepcopy(weigher)
            for rival in rivals[number:][:1]:
                trying.prefer(rival)
            other = self._difference(trying, parts, whole)
            for rival in rivals[number:][:1] if best and other else ():
                if other < best:
                    weigher.prefer(rival)
                elif other[0] > 2 * best[0]:
                    weigher.drop(rival)
            best = min(best, other) if best and other else best
        if best and best[0] > 3 * self._rounding:
            self._refuse(f"give `{best[1]}` a gradient that differs by {best[0]:.1%} when apart")
        return bool(best)

    def _difference(self, weigher: Weigher, parts: list[Record], whole: Outcome) -> Any:
        """The largest among the gradients and its name, or `None` if they have overflowed.

        The parts' gradients are taken off the whole's, which needs no room for a copy.
        """
        gradients, group = self._trials.gradients, self._trials.group
        _, outcome = self._make(weigher, [0], backward=True)
        sizes = gradients.norms()
        exact = weigher.weigh(parts) if parts else None
        self._make(weigher, self._apart, backward=True, weighting=exact, sign=-1.0)
        rests = gradients.norms()
        gradients.clear()
        updated = [
            path
            for path in outcome.changed
            if _effects.is_weight(path) and path not in whole.changed
        ]
        is_finite = all(map(math.isfinite, sizes.values()))
        everyones = group.gather((max(sizes.values(), default=0.0), is_finite, updated[:1]))
        for path in (path for *_, paths in everyones for path in paths):
            self._refuse(f"would each change `{shown(path)}` in their backward pass")
        if not all(is_finite for _, is_finite, _ in everyones):
            return None
        floor = max(FLOOR, 3 * self._rounding) * max(largest for largest, *_ in everyones)
        errors = (
            (relative(rest, max(sizes.get(name, 0.0), floor)), name) for name, rest in rests.items()
        )
        worst = max(group.gather(max(errors, default=(0.0, ""))))
        return None if math.isinf(worst[0]) and floor and self._rounding > 1e-2 else worst

    def _make(
        self, weigher: Weigher, which: Sequence[int], **options: Any
    ) -> tuple[Attempt, Outcome]:
        """An attempt on all together, which is number 0, or on some by themselves. It is undone."""
        trials, cutter, outcome = self._trials, self._cutter, None
        options = {"backward": False, "watched": True, "steady": True} | options
        options |= {"draws": self._draws, "which": which, "salt": self._salt}
        while outcome is None:
            every = cutter.joined(self._numbers) if self._is_ours else []
            parts: list[Part | None] = [every[at] for at in which if every]
            attempt = Attempt(parts, cutter.digest, weigher, **options)
            outcome = trials.make(attempt)
        outcome.changed = {path: one.detach().clone() for path, one in outcome.changed.items()}
        trials.undo(but_gradients=True)
        return attempt, outcome

    def _refuse(self, problem: str | None) -> None:
        if problem == _BARE_SUM:
            raise CutError(
                problem,
                hint='divide it by what it sums over, or ask for a sum with `reduction="sum"` in '
                "one of torch's losses. With `per_microbatch=True`, a step gives the mean of the "
                "microbatches' sums",
            )
        if problem is not None:
            noise = ", which may be due to random numbers that differ" if self.is_noisy else ""
            raise CutError(
                f"the batch cannot be cut: its microbatches {problem}{noise}", hint=WAYS_OUT
            )


_BARE_SUM = "`loss` returns a plain `sum()` over the batch, where a mean is expected"


@contextlib.contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, before in modes:
            module.training = before


def rounding(weights: Weights, found: Found) -> float:
    """Half the digits of the coarsest type that a steady attempt has computed in."""
    types = {kind for flag, kind in _COARSE.items() if flag in found}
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
