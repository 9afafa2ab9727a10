"""One run of the schedule over some microbatches, and what the ranks found in it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch

from opweave._errors import Error
from opweave.torch._batch import Part
from opweave.torch._crossing import Handover
from opweave.torch._draws import Draws
from opweave.torch._observer import Observer
from opweave.torch._places import Change
from opweave.torch._weighing import Record, Weigher, Weighting

Loss = Callable[[Any, Any], torch.Tensor]


@dataclass(slots=True)
class Attempt:
    """Anything that an attempt does can be undone, so that it may be made again more wisely."""

    parts: list[Part | None]
    digest: int
    weigher: Weigher
    # Whether there are backward passes. Without, gradients may still be on, for the same paths.
    backward: bool
    # Whether every operation is seen, also within the modules. Nothing then runs compiled.
    watched: bool = False
    # Whether chance and batch statistics are taken out. Such an attempt is watched too.
    steady: bool = False
    # Whether it is watched only to see what the forward passes do, and is always undone.
    is_survey: bool = False
    # Whether the copies' microbatches make up one batch, and its rows if so.
    is_shared: bool = False
    rows: int = 0
    # Whether this copy has no rows that count. It runs some all the same, to keep its state.
    is_idle: bool = False
    # Whether each copy has a batch of its own, so that no check has seen two of them together.
    is_own: bool = False
    # If the model's output is wanted in place of the loss: that, on the last stage's rank.
    outputs: list[Any] | None = None
    # In a check: its draws, which of its parts each microbatch is, and what varies its seeds.
    draws: Draws | None = None
    which: Sequence[int] = ()
    salt: int = 0
    # The weights of the loss's terms, if not the estimate, and what they are multiplied by.
    weighting: Weighting | None = None
    sign: float = 1.0
    # In a measurement: what is called when a stage's replay ends, and when its own work does.
    mark: Callable[[], None] | None = None

    # What this rank has found.
    refusal: Error | None = None
    # The units that have to be replayed operation by operation.
    to_open: set[int] = field(default_factory=set)
    # Whether it lacks a weight that was placed by a guess.
    is_misplaced: bool = False
    # Whether a stage went past its end, because the next one's modules were all left out.
    overran: bool = False
    # Whether the stage that has just run will compute some of its blocks again.
    recomputes: bool = False
    # The stages made by hand that were listened to, and so have run nothing compiled.
    eager: set[int] = field(default_factory=set)
    # Whether torch has compiled a new graph for a unit that reads values, as for another way.
    has_compiled: bool = False
    # In a steady attempt: what its routers have done, and the types that it has computed in.
    choices: int = 0
    has_queues: bool = False
    types: set[torch.dtype] = field(default_factory=set)
    # In a check: the statistics that have flowed back into the rows.
    fed_back: list[float] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    # The ways that each microbatch has gone by its values.
    ways: dict[int, set[str]] = field(default_factory=dict)
    # On the last stage's rank: each microbatch's loss, and those that had to go without weights.
    records: dict[int, Record] = field(default_factory=dict)
    missed: list[Record] = field(default_factory=list)
    # There too, once it is over: the weights that the terms should have had.
    exact: Weighting | None = None
    loss: float = math.nan
    metrics: dict[str, float] = field(default_factory=dict)
    # What each copy's gradients are to be multiplied by. Empty if no numbers make them right.
    corrections: list[float] = field(default_factory=list)

    def observer(self, number: int, is_last: bool) -> Observer:
        repeat = None if self.draws is None else partial(self.draws.repeat, self.which[number])
        return Observer(
            self.names,
            self.ways.setdefault(number, set()),
            self.steady,
            is_last,
            repeat,
            self.outputs,
        )

    @property
    def is_spoiled(self) -> bool:
        return self.refusal is not None or bool(self.to_open) or self.is_misplaced


class Splitter(Protocol):
    """Runs one stage of a model on one microbatch. It may change the model only within `with`."""

    stages: int
    # Whether each stage runs the Python of all the stages before it.
    replays: bool

    def __enter__(self) -> None: ...

    def __exit__(self, *raised: object) -> None: ...

    def run(
        self, attempt: Attempt, stage: int, part: Part, received: Handover, observer: Observer
    ) -> tuple[list[torch.Tensor], Any]:
        """Returns the leaves among what was received, and a `Handover` or the loss."""

    def reconsider(self, changes: list[Change], tensors: list[torch.Tensor]) -> set[int]:
        """Is told what has changed in the model. Returns the units to open because of it."""

    def open(self, units: set[int]) -> None: ...
