"""Exchanges between the ranks, outside the schedule. Every rank makes the same calls."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import torch

from opweave._exec import Job
from opweave._graph import Graph
from opweave._runs import InStep

# Large tensors go in pieces, which keeps shared memory small: a container has only 64 MB of it.
_PIECE_BYTES = 4 << 20


class Group:
    def __init__(self, job: Job, timeout: float | None) -> None:
        self.job, self.timeout = job, timeout
        self.rank, self.ranks = job.rank, tuple(range(job.world_size))
        self._runs: dict[tuple[Any, ...], InStep] = {}
        # What this rank is about to give. As a step's input, it would be copied twice more.
        self._outbox: list[Any] = []

    def gather(self, value: Any) -> list[Any]:
        """Every rank's small `value`."""
        if ("gather",) not in self._runs:
            graph, outbox = Graph(actors=map(str, self.ranks)), self._outbox
            given = [graph.task(f"give{rank}", str(rank), outbox.pop) for rank in self.ranks]
            for rank in self.ranks:
                graph.output(graph.task(f"get{rank}", str(rank), lambda *got: got, inputs=given))
            self._start(("gather",), graph)
        self._outbox[:] = [value]
        return list(self._runs["gather",].step())

    def share(self, value: Any, source: int = 0) -> Any:
        """The small `value` of rank `source`."""
        return self.gather(value if self.rank == source else None)[source]

    def send(self, value: Any, ranks: Sequence[int]) -> Any:
        """The first rank's `value`, on the other `ranks`: anything that `torch.load` takes."""
        data = io.BytesIO()
        if self.rank == ranks[0]:
            torch.save(value, data)
        size = self.share(data.tell(), ranks[0])
        buffer = (
            data.getbuffer() if self.rank == ranks[0] else bytearray(size * (self.rank in ranks))
        )
        tensor = torch.frombuffer(buffer, dtype=torch.uint8) if buffer else None
        self.broadcast(tensor, size, ranks)
        if self.rank not in ranks[1:]:
            return value
        return torch.load(io.BytesIO(buffer), map_location="cpu", weights_only=True)

    def broadcast(self, tensor: torch.Tensor | None, size: int, ranks: Sequence[int]) -> None:
        """Copies the first rank's `tensor`, of `size` bytes, into those of the other `ranks`."""
        self._in_pieces("broadcast", "host", tensor, size, tuple(ranks))

    def add_up(
        self, tensor: torch.Tensor | None, size: int, ranks: Sequence[int], transport: str
    ) -> None:
        """Replaces each of these ranks' `tensor`, of `size` bytes, with the sum of all."""
        self._in_pieces("all-reduce", transport, tensor, size, tuple(ranks))

    def close(self) -> None:
        for run in self._runs.values():
            run.close()

    @torch.no_grad()
    def _in_pieces(
        self, kind: str, transport: str, tensor: Any, size: int, ranks: tuple[int, ...]
    ) -> None:
        if len(ranks) == 1 or size == 0:
            return
        key = (kind, transport, ranks)
        if key not in self._runs:
            graph, outbox = Graph(actors=map(str, self.ranks)), self._outbox
            graph.output(*(graph.task(str(rank), str(rank), outbox.pop) for rank in self.ranks))
            graph.collective(kind, map(str, ranks), transport=transport)
            self._start(key, graph)
        if self.rank not in ranks:
            return
        gives = kind != "broadcast" or self.rank == ranks[0]
        takes = kind != "broadcast" or not gives
        dense = tensor.detach().contiguous()
        for piece in dense.view(-1).split(_PIECE_BYTES // dense.element_size()):
            self._outbox[:] = [(piece.cpu() if transport == "host" else piece) if gives else None]
            result = self._runs[key].step()
            if takes:
                piece.copy_(result)
        if takes and not tensor.is_contiguous():
            tensor.copy_(dense)

    def _start(self, key: tuple[Any, ...], graph: Graph) -> None:
        self._runs[key] = self.job.in_step(graph.plan(), in_flight=2, timeout=self.timeout)
