"""A step: as many attempts as it takes to get one that is known to be one process's.

Nearly always that is one. The first step of a kind, and any in which something new happens, is
first *surveyed*: run forward only, with every operation watched, then checked, and undone.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from opweave._errors import TaskError
from opweave.torch import _branches, _copies
from opweave.torch._attempt import Attempt
from opweave.torch._batch import Cutter
from opweave.torch._check import WAYS_OUT, Check
from opweave.torch._coverage import Coverage, Pair
from opweave.torch._errors import CutError
from opweave.torch._trials import Found, Outcome, Trials
from opweave.torch._weighing import Weigher

# Each attempt that does not count has learned something, so a step needs only a few.
_ATTEMPTS = 24
# In so many steps, so many microbatches are checked together, without gradients.
_FIRST_STEPS, WIDE = 3, 4
# How often a check is repeated with other random numbers, for a trait that it has not shown.
_DRAWS = 4


@dataclass(slots=True)
class Kind:
    """What is known of the batches that have the same arguments, in one mode of the model."""

    weigher: Weigher
    coverage: Coverage
    cuts_lists: bool = True
    # The places of the tensors that only happen to have as many rows as the batch.
    uncut: Collection[int] = ()
    is_whole: bool = False
    predicts: bool = False
    is_surveyed: bool = False
    steps: int = 0
    is_noisy: bool = False
    # Whether the last step's terms needed weights that only a forward pass before it could tell.
    looks_ahead: bool = False
    # Whether rows may mix in any step, such as one in which an expert is full.
    may_mix: bool = False


class Steps:
    def __init__(self, trials: Trials, fixed_rule: str | None) -> None:
        self.trials, self.fixed_rule = trials, fixed_rule
        self._kinds: dict[Hashable, Kind] = {}
        self._uncut: dict[Hashable, set[int]] = {}
        # The last batch's arguments, if the model has put something into one of them.
        self.filled: list[Any] = []
        # The same, if it has changed only their microbatches' copies.
        self._outdated: list[Any] = []

    def run(self, cutter: Cutter, backward: bool, predicts: bool = False) -> Outcome:
        if any(one is other for one in cutter.objects for other in self._outdated):
            raise _changed_argument("a list or dict that it was given before")
        with self.trials.step(cutter, backward):
            _, outcome = self.find(cutter, backward, steady=False, predicts=predicts)
            self.trials.keep(outcome, backward)
        has_filled = outcome.found & (Found.CHANGED_INPUT | Found.CHANGED_OBJECT)
        self.filled = cutter.objects if has_filled else []
        self._outdated = cutter.objects if Found.CHANGED_COPY in outcome.found else []
        return outcome

    def find(
        self, cutter: Cutter, backward: bool, steady: bool, predicts: bool = False
    ) -> tuple[Kind, Outcome]:
        """Within `Trials.step`. The attempt that is right is neither kept nor undone."""
        key = backward, steady, predicts, self.trials.weights.model.training, cutter.kind
        try:
            # After an error, nothing that was known of the kind is trusted.
            if kind := self._kinds.pop(key, None):
                outcome = self._attempts(kind, cutter, backward, steady)
            elif predicts:
                kind = self._new_kind(predicts=True)
                outcome = self._attempts(kind, cutter, backward, steady)
            else:
                kind, outcome = self._first_attempts(cutter, backward, steady)
        except TaskError as error:
            if cutter.parts > 1 and not hasattr(error, "__notes__"):
                error.add_note(f"If the model fails only on a part of the batch:\nhint: {WAYS_OUT}")
            raise
        self._kinds[key] = kind
        return kind, outcome

    def _first_attempts(self, cutter: Cutter, backward: bool, steady: bool) -> tuple[Kind, Outcome]:
        # Only trying shows whether a list has an item for each row, or an object is a cache.
        ways: list[dict[str, Any]] = [{}, *[{"cuts_lists": False}] * cutter.has_lists]
        # A mask that was not cut before is not cut now, when its length has come to be the rows'.
        was_whole = cutter.whole_tensors() < (before := self._uncut.get(cutter.outline, set()))
        if any(self.trials.group.gather(was_whole)) if cutter.is_own else was_whole:
            ways.insert(0, {"uncut": before})
        ways += [{"is_whole": True}] * (bool(cutter.objects) and not backward and not cutter.is_own)
        errors = []
        for way in ways if cutter.parts > 1 or cutter.is_own else [{}]:
            kind = self._new_kind(**way)
            try:
                outcome = self._attempts(kind, cutter, backward, steady)
            except (CutError, TaskError) as error:
                errors.append(error)
            else:
                if not kind.is_whole or Found.CHANGED_OBJECT in outcome.found:
                    self._uncut[cutter.outline] = cutter.whole_tensors()
                    return kind, outcome
            self.trials.undo()
        raise errors[0]

    def _new_kind(self, **way: Any) -> Kind:
        weigher = Weigher(self.fixed_rule)
        return Kind(weigher, Coverage(weigher, self.trials.group.copies), **way)

    def _attempts(self, kind: Kind, cutter: Cutter, backward: bool, steady: bool) -> Outcome:
        trials = self.trials
        cutter.cuts_lists, cutter.is_whole = kind.cuts_lists, kind.is_whole or cutter.parts == 1
        cutter.uncut = {
            id(cutter.tensors[place]) for place in kind.uncut if place < len(cutter.tensors)
        }
        surveys, looks_ahead = not kind.is_surveyed, kind.looks_ahead
        weighting, is_estimate = None, True
        checks_widely = (kind.steps < _FIRST_STEPS or kind.may_mix) and not self.fixed_rule
        # The traits that a check of this step could not tell anything about.
        waived: set[Hashable] = set()
        is_new: Callable[..., bool] = partial(self._is_new, kind, cutter, waived)
        for _ in range(_ATTEMPTS + trials.splitter.stages):
            if checks_widely and not surveys:
                self._check_widely(cutter, kind.steps)
                checks_widely = False
            counts = not surveys and not looks_ahead
            parts = cutter.cut()
            is_cut = sum(map(bool, parts)) > 1 or cutter.is_own
            attempt = Attempt(parts, cutter.digest, kind.weigher, backward and counts)
            if kind.predicts:
                attempt.outputs = []
            elif trials.group.copies > 1:
                _copies.deal(attempt, cutter, trials.group)
            attempt.watched, attempt.steady, attempt.is_survey = surveys or steady, steady, surveys
            attempt.weighting = weighting if counts else None
            if (outcome := trials.make(attempt, is_new)) is None:
                continue
            if is_cut and Found.CHANGED_OBJECT in outcome.found and not self.fixed_rule:
                raise _changed_argument("an object among its arguments, such as a cache")
            if counts and Found.NEWS not in outcome.found and outcome.correction is not None:
                kind.looks_ahead, kind.steps = not is_estimate, kind.steps + 1
                return outcome
            trials.undo()
            if surveys:
                is_checked = not is_cut or self.fixed_rule is not None
                kind.is_surveyed = is_checked or self._check(kind, cutter, attempt, waived)
                surveys, weighting, is_estimate = False, None, True
            elif Found.NEWS in outcome.found:
                surveys = True
            else:
                # The estimate is used wherever it does, so that a step's rounding is always alike.
                looks_ahead, is_estimate = False, outcome.correction is not None
                weighting = None if is_estimate else attempt.exact
        raise CutError(
            "the loss takes another form each time that the same batch is run", hint=WAYS_OUT
        )

    def _is_new(
        self, kind: Kind, cutter: Cutter, waived: set[Hashable], attempt: Attempt, outcome: Outcome
    ) -> bool:
        topics = {change.topic for change in outcome.changes}
        switches = self.trials.journal.switches | {"withheld": self.trials.withholding.told}
        is_new = kind.coverage.note(
            attempt.names, topics, set(outcome.changed), switches, *attempt.ways.values()
        )
        if is_new or self.fixed_rule or len(attempt.records) < 2:
            return is_new
        return not waived.issuperset(kind.coverage.traits(attempt.records, cutter))

    def _check(self, kind: Kind, cutter: Cutter, survey: Attempt, waived: set[Hashable]) -> bool:
        """Checks pairs until they have shown all the survey's traits. Says if any could tell."""
        trials, coverage = self.trials, kind.coverage
        is_last, has_told = trials.group.rank == trials.last_rank, False
        tries: Counter[Hashable] = Counter()
        branching = self._branching(coverage, survey)
        for number in itertools.count():
            traits = coverage.traits(survey.records, cutter) if is_last else {}
            trait = next((trait for trait in traits if trait not in waived), None)
            pair = traits.get(trait, None if number else tuple(survey.records)[:2])
            if pair is None and branching:
                pair = branching[0]
            branching = [other for other in branching if other != pair]
            if (pair := trials.group.share(pair, trials.last_rank)) is None:
                break
            could_tell = False
            for copy, numbers in _copies.holders(pair, cutter, trials.group).items():
                check = Check(trials, cutter, kind.weigher, numbers, number, copy)
                could_tell |= check.run()
                kind.is_noisy |= check.is_noisy
                kind.may_mix |= check.may_mix
            has_told |= could_tell
            if is_last:
                tries[trait] += 1
                records = {at: survey.records[at] for at in pair}
                shown = {trait, *coverage.traits(records, cutter)}
                if check.is_by_chance and tries[trait] < _DRAWS and not cutter.is_own:
                    # With other random numbers, such as an empty mask, it may have shown less.
                    own = dict(zip(pair, check.records, strict=False))
                    shown = (
                        {*coverage.traits(own, cutter)} if could_tell and len(own) > 1 else set()
                    )
                waived |= shown
                if could_tell:
                    coverage.cover(shown, records.values())
        return has_told

    def _branching(self, coverage: Coverage, survey: Attempt) -> list[Pair]:
        """On the last stage's rank, the pairs that show the ways which no check has seen."""
        group, seen = self.trials.group, set().union(*survey.ways.values())
        own = {
            number * group.copies + group.copy: ways - coverage.ways
            for number, ways in survey.ways.items()
        }
        coverage.ways |= seen
        everyones = group.gather([(number, sorted(ways)) for number, ways in own.items()])
        if group.rank != self.trials.last_rank or len(survey.records) < 2:
            return []
        return _branches.pairs_to_check(
            itertools.chain.from_iterable(everyones), list(survey.records)
        )

    def _check_widely(self, cutter: Cutter, step: int) -> None:
        """Two microbatches can agree by luck, as on which of their rows are the hardest."""
        present = sum(map(bool, cutter.cut()))
        if cutter.is_own:
            present = self.trials.group.share(present)
        if present > 1:
            numbers = sorted({(step * WIDE + at) % present for at in range(WIDE)})
            # It only adds to the other checks, so it may fail for want of memory or gradients.
            # Autocast is off, whose rounding would hide a small difference.
            precisely = torch.autocast(self.trials.weights.device.type, enabled=False)
            with torch.no_grad(), precisely, contextlib.suppress(TaskError):
                Check(self.trials, cutter, Weigher(None), numbers).run()
            self.trials.undo()


def _changed_argument(what: str) -> CutError:
    return CutError(
        f"the batch cannot be cut: the model changes {what}, "
        "and each microbatch would need its own",
        hint="pass `microbatches=1`",
    )
