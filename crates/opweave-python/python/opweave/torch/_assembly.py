"""Puts together what runs a model's stages, for one split."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from opweave._errors import UsageError
from opweave.torch import _private
from opweave.torch._attempt import Loss, Splitter
from opweave.torch._backups import Backups
from opweave.torch._batch import Part
from opweave.torch._by_hand import ByHand, Chain
from opweave.torch._journal import Journal
from opweave.torch._layout import Layout
from opweave.torch._memory import Levels
from opweave.torch._random import Randomness
from opweave.torch._reach import Reach
from opweave.torch._recomputing import Block, Recomputing
from opweave.torch._schedule import Action
from opweave.torch._splitter import Replaying
from opweave.torch._trials import Trials
from opweave.torch._walk import Scope
from opweave.torch._weights import Weights


@dataclass(frozen=True)
class Training:
    """A model and its loss, as the user has given them."""

    model: nn.Module
    given_loss: Loss | None
    count: Callable[..., Any] | None = None
    per_microbatch: bool = False

    @property
    def loss(self) -> Loss:
        return _own_loss if self.given_loss is None else self.given_loss

    def layout(self, split: list[str]) -> Layout | Chain:
        return self.model if isinstance(self.model, Chain) else Layout(self.model, split)

    def trials(
        self,
        layout: Layout | Chain,
        weights: Weights,
        schedules: tuple[list[Action], list[Action]],
        recomputed: Mapping[str, int],
        levels: Levels | None = None,
    ) -> Trials:
        """`schedules` are for steps and for checks, and `recomputed` has each block's stage."""
        model, loss, replays = self.model, self.given_loss, isinstance(layout, Layout)
        # A loss that is a module is a part of the model. A function's state stays on its rank.
        roots = {"model": model, "model.<loss>" if isinstance(loss, nn.Module) else "loss": loss}
        reach = Reach(roots | (_private.global_hooks() if replays else {}), Scope.of(model))
        journal = Journal(reach, replays, self.per_microbatch)
        randomness = Randomness(weights.device)
        blocks = [Block(model, name, at, reach.scope) for name, at in recomputed.items()]
        splitter: Splitter
        if isinstance(layout, Layout):
            around = {block.module: block.around for block in blocks}
            splitter = Replaying(layout, self.loss, weights, journal, randomness, around)
        else:
            splitter = ByHand(layout, self.loss, weights.device)
        if blocks:
            splitter = Recomputing(splitter, blocks)
        backups = Backups(_private.version if replays else lambda _: 0)
        count = _counter(self.count, model) if self.count else None
        return Trials(*schedules, splitter, weights, journal, backups, randomness, count, levels)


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
    names = list(_private.signature_of(model[0] if isinstance(model, Chain) else model).parameters)

    def counted(part: Part) -> float:
        batch = part.batch
        target = batch.kwargs.get("labels") if batch.target is None else batch.target
        inputs = dict(zip(names, batch.args, strict=False)) | batch.kwargs
        number = float(count(target, inputs) if sees_inputs else count(target))
        if not 0 <= number < math.inf:
            raise UsageError(f"`count` must give numbers from 0 up, but gave {number}")
        return number

    return counted
