"""Runs a model's stages one by one in this process, with only that stage's weights in memory.

It uses the very code of a step, so what it measures has a step's overheads. Every pass is undone.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from opweave._exec import Job
from opweave.torch._assembly import Training
from opweave.torch._attempt import Attempt
from opweave.torch._batch import Cutter
from opweave.torch._dividing import places_to_cut
from opweave.torch._group import Group
from opweave.torch._layout import Layout
from opweave.torch._lending import Lender
from opweave.torch._recomputing import Recomputing
from opweave.torch._weighing import Weigher
from opweave.torch._weights import Weight, Weights, find_weights


class Rig:
    def __init__(
        self,
        training: Training,
        split: list[str],
        lender: Lender,
        device: torch.device,
        recomputed: dict[str, int],
    ) -> None:
        self.layout, self.lender, self.count = training.layout(split), lender, len(split) + 1
        group = Group(Job.alone(), None, 1, "host")
        model, stages_of = training.model, self.layout.stages_of
        self.weights = Weights(
            model, find_weights(model), stages_of, [0] * self.count, group, device
        )
        self.trials = training.trials(self.layout, self.weights, ([], []), recomputed)
        self.trials.backups.leaves_out = self._is_left_out
        self.stages, splitter = self.trials.stages, self.trials.splitter
        self.blocks = splitter.blocks if isinstance(splitter, Recomputing) else []
        for block in self.blocks:
            block.is_on = False

    @contextmanager
    def attempt(self, cutter: Cutter, watched: bool = False, salt: int = 0) -> Iterator[Attempt]:
        """On the first microbatch, within `trials.step`."""
        attempt = Attempt(cutter.cut()[:1], cutter.digest, Weigher("rows"), not watched)
        attempt.watched, attempt.salt = watched, salt
        self.trials.begin(attempt, copies_all=True)
        self.stages.begin(attempt, None)
        try:
            yield attempt
        finally:
            self.stages.begin(None, None)
            self.trials.undo()
            # It would keep a copy of every weight.
            torch.clear_autocast_cache()

    def _is_left_out(self, tensor: torch.Tensor) -> bool:
        """A stand-in need not be set back, but a buffer's change shows only beside a copy."""
        is_watched = self.lender.is_lent(tensor) and not isinstance(tensor, torch.nn.Parameter)
        return self.lender.is_stand_in(tensor) and not is_watched


class Trace:
    """One forward pass of the whole model: where it can be cut, and what uses which weight."""

    def __init__(self, rig: Rig, cutter: Cutter, wanted: Sequence[str]) -> None:
        """`rig` has one stage. `wanted` are further places to cut."""
        model, self._rig = rig.weights.model, rig
        blocks, others = places_to_cut(model)
        self._calls: list[str] = []
        # The numbers of the weights that were used after each number of calls.
        self._uses: dict[int, set[int]] = defaultdict(set)
        names = list(dict.fromkeys((*wanted, *blocks, *others)))
        within = {id(one) for name in names for one in model.get_submodule(name).parameters()}
        # A kernel of the model's own may read these without torch's noticing.
        self._loose = [one for one in model.parameters() if id(one) not in within]
        rig.weights.on_use = self._use
        with ExitStack() as stack:
            for name in names:
                hook = model.get_submodule(name).register_forward_pre_hook(self._hook(name))
                stack.callback(hook.remove)
            stack.callback(rig.lender.take_back)
            stack.enter_context(rig.trials.step(cutter, backward=False))
            with rig.attempt(cutter, watched=True) as attempt:
                rig.lender.lend(self._loose)
                rig.stages.forward(0, 0)
                if attempt.refusal is not None:
                    raise attempt.refusal
        calls = self._calls
        once = {name for name, count in Counter(calls).items() if count == 1}
        last = max((at for at, name in enumerate(calls) if name in blocks), default=-1)
        begun = min((at for at, used in self._uses.items() if used), default=len(calls))
        # Before the last block, another module may be a tower that not every batch needs.
        found = (
            name
            for at, name in enumerate(calls)
            if name in wanted or (name in once and (name in blocks or at > last) and at >= begun)
        )
        self.cuts = list(dict.fromkeys(found))
        # The module that the first stage begins with, if there is one.
        self.first = next((name for name in calls[:1] if name not in self.cuts), "")

    def users(self, rig: Rig) -> dict[Weight, list[int]]:
        """The stages of another rig that use each weight."""
        assert isinstance(rig.layout, Layout)
        starts = [self._calls.index(name) + 1 for name in rig.layout.split]
        found: dict[int, set[int]] = defaultdict(set)
        for calls, numbers in self._uses.items():
            for number in numbers:
                found[number].add(sum(start <= calls for start in starts))
        return {
            weight: sorted(found[number]) or [rig.layout.likely_stage(weight.names[0])]
            for number, weight in enumerate(rig.weights.all)
        }

    def _hook(self, name: str) -> Callable[..., None]:
        def before(module: torch.nn.Module, _: Any) -> None:
            self._calls.append(name)
            self._rig.lender.take_back(but=self._loose)
            self._rig.lender.lend((*module.parameters(), *module.buffers()))

        return before

    def _use(self, tensors: Iterable[torch.Tensor]) -> None:
        numbers = self._rig.weights.numbers
        used = [tensor for tensor in tensors if id(tensor) in numbers]
        self._rig.lender.lend(used)
        self._uses[len(self._calls)].update(numbers[id(tensor)] for tensor in used)
