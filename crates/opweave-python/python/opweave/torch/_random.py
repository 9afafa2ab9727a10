"""Random numbers for the stages, apart from the script's.

Each stage draws a different amount for its dropout. From the script's own generator, that would
leave the ranks in different states, and the next shuffle would give each another batch.
"""

from __future__ import annotations

import torch


class OwnRandomness:
    """Within `with`, torch's generators follow from the script's seed, the rank and the step."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            torch.cuda.init()
            self._generators.append(torch.cuda.default_generators[device.index])
        self._rank, self._steps = rank, 0
        self._states: list[torch.Tensor] = []

    def __enter__(self) -> None:
        self._steps += 1
        self._states = [generator.get_state() for generator in self._generators]
        for generator in self._generators:
            seed = hash((generator.initial_seed(), self._rank, self._steps))
            generator.manual_seed(seed % 2**63)

    def __exit__(self, *_: object) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)
