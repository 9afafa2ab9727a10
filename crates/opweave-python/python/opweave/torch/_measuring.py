"""Measures each block of a model as a stage of its own: its times, and the memory that it takes."""

from __future__ import annotations

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from opweave.torch import _transformers
from opweave.torch._assembly import Training
from opweave.torch._attempt import Attempt
from opweave.torch._batch import Cutter
from opweave.torch._by_hand import Chain
from opweave.torch._check import in_mode
from opweave.torch._checkpoint.values import random_state, set_random_state
from opweave.torch._errors import SplitError
from opweave.torch._lending import Lender
from opweave.torch._memory import Tracker, key_of
from opweave.torch._random import TURN
from opweave.torch._rig import Rig, Trace
from opweave.torch._stages import read_header
from opweave.torch._weights import Weight

# The model is gone through so often to time it: more often if it is quick.
_ROUNDS, _SECONDS = range(3, 10), 6.0
TIMES = ("forward", "backward", "input_backward", "weight_backward", "start_time")


@dataclass(slots=True)
class _Crossing:
    """What one stage has given the next."""

    message: Any = None
    # For each of its tensors, whether an earlier block keeps it, and so has counted it.
    is_counted: list[bool] = field(default_factory=list)

    def fresh(self) -> Any:
        """As it arrives from another rank."""
        if self.message is None:
            return None
        digest, header, *tensors = self.message
        dense = torch.contiguous_format
        return digest, header, *(one.detach().clone(memory_format=dense) for one in tensors)


class _Refused(Exception):
    """This stage cannot run between its two cuts."""

    def __init__(self, stage: int, refusal: Exception) -> None:
        self.stage, self.refusal = stage, refusal


def measure_blocks(
    training: Training, cutter: Cutter, device: torch.device, wanted: Sequence[str]
) -> dict[str, Any]:
    """The `blocks` and `tied` of a measurement file. A block begins at each name in `wanted`."""
    model, lender = training.model, Lender(training.model, device)
    with ExitStack() as stack:
        if device.type == "cpu":
            # A GPU's backward pass has a thread of its own, which may need its turn.
            stack.enter_context(TURN)
        stack.enter_context(torch.inference_mode(False))
        stack.callback(set_random_state, random_state(device), device)
        stack.enter_context(_transformers.Caches(model).off())
        stack.enter_context(lender.standing_in())
        if not model.training:
            stack.enter_context(in_mode(model, training=True))
        if isinstance(model, Chain):
            trace, cuts = None, list(wanted)
        else:
            trace = Trace(Rig(training, [], lender, device, {}), cutter, wanted)
            cuts = trace.cuts
        if missing := [name for name in wanted if name not in cuts]:
            raise SplitError(
                f"the model returned without calling `{missing[0]}`",
                hint="name a module that is called as `module(...)` in a forward pass",
            )
        # The stage that was last refused, and the cuts before its end was dropped.
        suspect: tuple[int, list[str]] | None = None
        while True:
            try:
                return _Meter(training, cuts, lender, device, trace, cutter).run()
            except _Refused as refused:
                at, refusal = refused.stage, refused.refusal
            # Either cut may be to blame, and mostly the later one is.
            if suspect and suspect[0] == at:
                cuts, at, suspect = suspect[1], at - 1, None
            elif at < len(cuts) and cuts[at] not in wanted:
                suspect = (at, cuts) if at and cuts[at - 1] not in wanted else None
            else:
                at, suspect = at - 1, None
            if at < 0 or cuts[at] in wanted:
                raise refusal
            cuts = cuts[:at] + cuts[at + 1 :]


class _Meter:
    def __init__(
        self,
        training: Training,
        cuts: list[str],
        lender: Lender,
        device: torch.device,
        trace: Trace | None,
        cutter: Cutter,
    ) -> None:
        self._cutter, self._lender, self._device = cutter, lender, device
        first = "0" if trace is None else trace.first
        self._names = [first or "(start)", *cuts]
        whole = {name: stage for stage, name in enumerate([first, *cuts]) if name}
        # One that another stage begins within would be cut in the middle of its checkpoint.
        whole = {n: at for n, at in whole.items() if not any(c.startswith(f"{n}.") for c in cuts)}
        self._rig = rig = Rig(training, cuts, lender, device, whole)
        self._recomputable = {block.stage: block for block in rig.blocks}
        self._users = (
            {one: [int(name.partition(".")[0]) for name in one.names] for one in rig.weights.all}
            if trace is None
            else trace.users(rig)
        )
        self._tensors: dict[int, list[torch.Tensor]] = defaultdict(list)
        for weight, stages in self._users.items():
            for stage in stages:
                self._tensors[stage].append(weight.tensor)

    def run(self) -> dict[str, Any]:
        blocks: list[dict[str, Any]] = [{"name": name} for name in self._names]
        with self._rig.trials.step(self._cutter, backward=True):
            while not self._survey():
                pass
            crossing = _Crossing()
            # Compiled code cannot be tracked. It mostly holds less.
            with torch.compiler.set_stance("force_eager"):
                for stage in self._each_stage():
                    crossing = self._weigh(stage, crossing, blocks[stage])
            rounds: list[list[list[float]]] = []
            start = time.perf_counter()
            while len(rounds) < _ROUNDS[0] or (
                len(rounds) < _ROUNDS[-1] and time.perf_counter() - start < _SECONDS
            ):
                rounds.append(list(self._time_all(len(rounds))))
        for block, times in zip(blocks, zip(*rounds, strict=True), strict=True):
            block |= zip(TIMES, map(statistics.median, zip(*times, strict=True)), strict=True)
        return {"blocks": blocks, "tied": self._add_weights(blocks)}

    def _survey(self) -> bool:
        """Says whether it got through without finding something to look at more closely."""
        rig, crossing = self._rig, _Crossing()
        for stage in self._each_stage():
            with rig.attempt(self._cutter, watched=True) as attempt:
                crossing = _Crossing(rig.stages.forward(stage, 0, crossing.fresh()))
                changes, bulk = rig.trials.journal.changes(), rig.trials.journal.changed_bulk()
                tensors = list(rig.trials.backups.changed().values())
                attempt.to_open |= rig.trials.splitter.reconsider(changes, tensors)
                for block in list(self._recomputable.values()) if changes or tensors else ():
                    if block.reaches(changes, tensors):
                        del self._recomputable[block.stage]
            if attempt.to_open or bulk:
                rig.trials.learn(attempt.to_open, bulk)
                return False
            if attempt.refusal is not None:
                raise _Refused(stage, attempt.refusal)
        return True

    def _weigh(self, stage: int, received: _Crossing, block: dict[str, Any]) -> _Crossing:
        stages = self._rig.stages
        with self._pass(stage) as attempt, Tracker(self._device) as tracker:
            sent, gradients, again = self._forward(stage, received, tracker)
            held = tracker.held
            stages.backward(stage, 0, gradients)
            norms = self._rig.trials.gradients.norms()
        tensors = sent.message[2:] if sent.message else ()
        block["memory"], block["output_size"] = held - again, _bytes(tensors)
        block["working_memory"] = (
            tracker.peak - held + _bytes([one for one in gradients if one is not None])
        )
        # A stage keeps what has arrived, to give it its gradient.
        block["start_memory"] = again + _bytes(self._like_gradients(received.message))
        with self._pass(stage), Tracker(self._device) as tracker:
            gradients = self._forward(stage, received, tracker)[1]
            stages.inputs(stage, 0, gradients)
            block["weight_memory"] = max(tracker.held - held, 0)
        block["recomputable"] = False
        if (recomputed := self._recomputable.get(stage)) and not attempt.overran:
            recomputed.is_on = True
            try:
                with self._pass(stage), Tracker(self._device) as tracker:
                    _, gradients, again = self._forward(stage, received, tracker)
                    block["recomputed_memory"] = tracker.held - again
                    stages.backward(stage, 0, gradients)
                    block["recomputable"] = _agree(norms, self._rig.trials.gradients.norms())
            except (RuntimeError, AssertionError, _Refused):
                # As when it changes its input in place.
                pass
            recomputed.is_on = False
        return sent

    def _forward(
        self, stage: int, received: _Crossing, tracker: Tracker
    ) -> tuple[_Crossing, Any, int]:
        """What it sends, gradients for that, and how much it holds that others have counted."""
        with tracker.paused():
            given = received.fresh()
        pairs = zip(given[2:] if given else (), received.is_counted, strict=True)
        counted = {key_of(tensor) for tensor, is_counted in pairs if is_counted}
        message = self._rig.stages.forward(stage, 0, given)
        again = [key for key, source in tracker.sources.items() if source in counted]
        keys = [key_of(tensor) for tensor in message[2:]] if message else []
        with tracker.paused():
            # A copy, so that only the graph keeps the stage's own.
            sent, message = _Crossing(_Crossing(message).fresh()), None
            gradients = self._gradients(sent.message)
        sent.is_counted = [key in again or tracker.size_of(key) > 0 for key in keys]
        return sent, gradients, sum(map(tracker.size_of, again))

    def _time_all(self, salt: int) -> Iterator[list[float]]:
        """Each stage's `TIMES`."""
        stages, received = self._rig.stages, _Crossing()
        for stage in self._each_stage():
            with self._pass(stage, salt) as attempt:
                given, marks = received.fresh(), [self._now()]
                attempt.mark = lambda marks=marks: marks.append(self._now())
                sent = stages.forward(stage, 0, given)
                marks.append(self._now())
                gradients, start = self._gradients(sent), self._now()
                stages.backward(stage, 0, gradients)
                backward = self._now() - start
            with self._pass(stage, salt):
                stages.forward(stage, 0, received.fresh())
                start = self._now()
                stages.inputs(stage, 0, gradients)
                middle = self._now()
                stages.weights(stage, 0)
                halves = middle - start, self._now() - middle
            # The stage's own work lies between its arrival and its departure.
            own = marks[1 if stage and len(marks) > 2 else 0 :][:2]
            forward, received = own[1] - own[0], _Crossing(sent)
            yield [forward, backward, *halves, marks[-1] - marks[0] - forward]

    def _each_stage(self) -> Iterator[int]:
        for stage in range(self._rig.count):
            self._lender.take_back()
            self._lender.lend(self._tensors[stage])
            yield stage
        self._lender.take_back()

    @contextmanager
    def _pass(self, stage: int, salt: int = 0) -> Iterator[Attempt]:
        """As for any microbatch but the first, there are gradients to add to."""
        with self._rig.attempt(self._cutter, salt=salt) as attempt:
            for tensor in self._tensors[stage]:
                if tensor.requires_grad and self._lender.is_lent(tensor):
                    tensor.grad = torch.zeros_like(tensor)
            try:
                yield attempt
            finally:
                if attempt.refusal is not None:
                    raise _Refused(stage, attempt.refusal)

    def _like_gradients(self, message: Any) -> list[torch.Tensor]:
        if message is None or message[1] is None:
            return []
        pairs = zip(read_header(message[1])[1], message[2:], strict=True)
        return [tensor for label, tensor in pairs if label.wants_gradient]

    def _gradients(self, message: Any) -> list[torch.Tensor | None]:
        """The same for the same shapes. An empty tensor gets none."""
        self._lender.rewind()
        return [
            self._lender.noise(one.detach(), 1e-3) if one.numel() else None
            for one in self._like_gradients(message)
        ]

    def _add_weights(self, blocks: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Returns the ties."""
        by_users: dict[tuple[int, ...], list[Weight]] = defaultdict(list)
        for weight, stages in self._users.items():
            by_users[tuple(sorted(set(stages)))].append(weight)
        tied: list[dict[str, Any]] = []
        for users, weights in by_users.items():
            trained = sum(weight.size for weight in weights if weight.tensor.requires_grad)
            fixed = sum(weight.size for weight in weights) + trained
            amounts = {"fixed_memory": fixed, "gradient_size": trained}
            if len(users) == 1:
                blocks[users[0]] |= amounts
            else:
                tied.append({"blocks": [self._names[stage] for stage in users], **amounts})
        return tied

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()


def _bytes(tensors: Sequence[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _agree(norms: dict[str, float], others: dict[str, float]) -> bool:
    """A GPU adds up in an order that varies."""
    floor = 1e-3 * max(norms.values(), default=0.0)
    return norms.keys() == others.keys() and all(
        math.isclose(norm, others[name], rel_tol=1e-3, abs_tol=floor)
        for name, norm in norms.items()
    )
