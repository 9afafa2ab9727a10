"""A model that is laid out over the ranks, with what runs it; and laying it out anew."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch.optim import Optimizer

from opweave.torch import _regrouping
from opweave.torch._arrangement import Arrangement, Arranger
from opweave.torch._assembly import Training
from opweave.torch._by_hand import Chain
from opweave.torch._layout import Layout
from opweave.torch._memory import Levels
from opweave.torch._optimizers import Optimizers
from opweave.torch._steps import Steps
from opweave.torch._weights import Weight, Weights


class Arranged:
    """`weights` and `optimizers` last. The rest is replaced with the arrangement."""

    def __init__(
        self,
        training: Training,
        arranger: Arranger,
        given: Layout | Chain | None,
        found: list[Weight],
        on_meta: Collection[int],
        device: torch.device,
        record: bool,
    ) -> None:
        """`given` is the layout of the user's own split, and `found` are the model's weights."""
        self._training, self._arranger, self._record = training, arranger, record
        group, arrangement = arranger.group, arranger.choose(training.model)
        self.layout = training.layout(arrangement.split) if given is None else given
        self._order(arrangement)
        weights = self.weights = Weights(
            training.model, found, self.layout.stages_of, self._rank_of, group, device
        )
        if group.copies > 1:
            group.join_copies()
        if isinstance(self.layout, Layout):
            # Within a limit, there is no room for the weights that a rank only might need.
            guessed = range(len(found)) if arranger.is_tight else on_meta
            weights.guess(guessed, self.layout.likely_stage)
        weights.distribute(on_meta)
        self.optimizers = Optimizers(weights)
        self._assemble()

    def go_back_to(self, saved: Any, optimizers: list[Optimizer], others_may_exist: bool) -> None:
        """Before the first step, takes the split and order that a checkpoint's run had."""
        kept = self._arranger.kept(saved)
        if kept is None or kept == self.arrangement:
            return
        # An optimizer that is not here would go on with the weights that its rank had.
        regroup = _regrouping.prepare(self.weights, optimizers, others_may_exist)
        if regroup is None:
            return
        layout = self.layout = self._training.layout(kept.split)
        self._order(kept)
        likely_stage = layout.likely_stage if isinstance(layout, Layout) else None
        self.weights.rearrange(layout.stages_of, self._rank_of, likely_stage)
        regroup()
        self.optimizers.note_shares()
        self.trials.close_runs()
        self._assemble()

    def make_room(self) -> None:
        """Before a step, for earlier gradients: they are held apart until its own are right."""
        arranger = self._arranger
        if arranger.accumulates or not arranger.is_tight:
            return
        weights = (one.tensor for one in self.weights.all if one.is_parameter)
        if any(arranger.group.gather(any(one.grad is not None for one in weights))):
            before = self.arrangement.recomputed
            self._order(arranger.for_accumulating(self.arrangement))
            if self.arrangement.recomputed != before:
                self.trials.close_runs()
                self._assemble()

    def _order(self, arrangement: Arrangement) -> None:
        group = self._arranger.group
        self.arrangement = arrangement
        self._passes = arrangement.passes(group, self._arranger.microbatches)
        first = {(one.stage, one.rank) for one in self._passes[0] if not one.rank % group.copies}
        self._rank_of = [rank for _, rank in sorted(first)]

    def _assemble(self) -> None:
        training = self._training
        levels = Levels(self.weights, self.optimizers.states) if self._record else None
        self.trials = training.trials(
            self.layout, self.weights, self._passes, self.arrangement.recomputed, levels
        )
        rule = ("count" if training.count else "rows") if training.per_microbatch else None
        self.steps = Steps(self.trials, rule)
