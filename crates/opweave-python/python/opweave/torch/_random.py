"""Random numbers for the stages, apart from the script's.

Each stage draws a different amount for its dropout. From the script's own generator, that would
leave the ranks in different states, and the next shuffle would give each another batch. So the
stages' seeds come from that generator, which then moves on alike on all ranks. Saving its state
saves theirs.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

# Ranks that are threads share torch's generators and the compiler's stance, so they take turns.
TURN = threading.RLock()


class Randomness:
    def __init__(self, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            torch.cuda.init()
            self._generators.append(torch.cuda.default_generators[device.index])
        self._seeder, self._seed = torch.Generator(), 0
        self._seeded: list[torch.Tensor] = []
        # Whether a stage has drawn in this attempt, and in any.
        self.drew = self._draws = False
        self._is_seeding = True

    def begin_step(self, salt: int) -> None:
        with TURN:
            self._seeder.set_state(torch.get_rng_state())
        self._seed = _draw(self._seeder) ^ salt

    def move_on(self) -> None:
        """After a step that drew something, so that the next draws something else."""
        with TURN:
            _draw(torch.default_generator)

    def begin_attempt(self, watched: bool) -> None:
        """Seeding takes time, so a model that has never drawn goes without until it does."""
        self._is_seeding, self.drew = watched or self._draws, False
        if not self._is_seeding:
            with TURN:
                self._seeded = [generator.get_state() for generator in self._generators]

    def has_begun_to_draw(self) -> bool:
        """At the end of an attempt, which then has to be made again."""
        with TURN:
            if self._is_seeding or not self.has_drawn():
                return False
            for generator, state in zip(self._generators, self._seeded, strict=True):
                generator.set_state(state)
        return True

    def of(self, stage: int, microbatch: int, salt: int = 0) -> AbstractContextManager[Any]:
        """Within it, draws depend on neither the schedule nor how often the step is run."""
        seed = hash((self._seed, stage, microbatch, salt)) % 2**63
        return self._seeded_with(seed) if self._is_seeding else TURN

    @contextmanager
    def _seeded_with(self, seed: int) -> Iterator[None]:
        with TURN:
            states = [generator.get_state() for generator in self._generators]
            self._seeded = [one.manual_seed(seed).get_state() for one in self._generators]
            try:
                yield
            finally:
                self.drew = self.drew or self.has_drawn()
                for generator, state in zip(self._generators, states, strict=True):
                    generator.set_state(state)

    def has_drawn(self) -> bool:
        pairs = zip(self._generators, self._seeded, strict=True)
        found = not all(torch.equal(generator.get_state(), state) for generator, state in pairs)
        self._draws |= found
        return found


def _draw(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))
