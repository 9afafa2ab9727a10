"""Exchanges between the ranks, outside the schedule. Every rank makes the same calls."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from opweave._errors import Error, PeerError
from opweave._exec import Job
from opweave._graph import Graph
from opweave._runs import InStep

# Large tensors go in pieces, which keeps shared memory small: a container has only 64 MB of it.
PIECE_BYTES = 4 << 20
# On a GPU each piece costs a handshake and a wait, and only its copies need room.
GPU_PIECE_BYTES = 256 << 20


class Group:
    """The ranks of all copies of a pipeline. Those that run the same stages are neighbours."""

    def __init__(self, job: Job, timeout: float | None, copies: int, transport: str) -> None:
        self.job, self.timeout = job, timeout
        self.rank, self.ranks = job.rank, tuple(range(job.world_size))
        self.copies, self.copy = copies, job.rank % copies
        self.ranks_per_copy = job.world_size // copies
        # The rank of the first copy that runs the same stages as this one.
        self.first = self.rank - self.copy
        self.transport = transport
        self._runs: dict[tuple[Any, ...], InStep] = {}
        # What this rank is about to give. As a step's input, it would be copied twice more.
        self._outbox: list[Any] = []

    def gather(self, value: Any) -> list[Any]:
        """Every rank's small `value`."""
        if ("gather",) not in self._runs:
            self._start(("gather",), self._gathering([self.ranks]))
        return list(self._step(("gather",), value))

    def everywhere(self, ranks: Sequence[int]) -> list[int]:
        """These ranks of the first copy, and their like in the others."""
        return [rank + copy for rank in ranks for copy in range(self.copies)]

    def join_copies(self) -> None:
        """After this, the copies of a rank can exchange values without the other ranks."""
        teams = [self.everywhere([first]) for first in self.ranks[:: self.copies]]
        self._start(("copies",), self._gathering(teams))
        graph = Graph(actors=map(str, self.ranks))
        for team in teams:
            for root in team:
                names = {rank: f"{root} to {rank}" for rank in team}
                for rank, name in names.items():
                    graph.task(name, str(rank), self._outbox.pop if rank == root else _nothing)
                graph.output(*(names[rank] for rank in team if rank != root))
                graph.collective(
                    "broadcast", names.values(), root=names[root], transport=self.transport
                )
        self._start(("swap",), graph)

    def gather_copies(self, value: Any) -> list[Any]:
        """The small `value` of this rank in each copy."""
        return list(self._step(("copies",), value))

    def swap_copies(self, tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
        """The tensors of this rank in each other copy, in their order."""
        got = self._step(("swap",), tensors)
        return list(got) if self.copies > 2 else [got]

    @contextmanager
    def together(self, kind: type[Error], doing: str) -> Iterator[None]:
        """Around work of each rank's own. If it fails on one, it fails on all."""
        own: Exception | None = None
        try:
            yield
        except PeerError:
            raise
        except Exception as error:
            own = error
        failures = self.gather(own and (str(own) or repr(own), isinstance(own, kind)))
        if isinstance(own, kind):
            raise own
        for rank, failure in enumerate(failures):
            if failure:
                raise kind(
                    failure[0] if failure[1] else f"rank {rank} {doing}: {failure[0]}"
                ) from own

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
            graph = Graph(actors=map(str, self.ranks))
            graph.output(*(graph.task(str(one), str(one), self._outbox.pop) for one in self.ranks))
            graph.collective(kind, map(str, ranks), transport=transport)
            self._start(key, graph)
        if self.rank not in ranks:
            return
        gives = kind != "broadcast" or self.rank == ranks[0]
        takes = kind != "broadcast" or not gives
        dense = tensor.detach().contiguous()
        room = PIECE_BYTES if transport == "host" else GPU_PIECE_BYTES
        for piece in dense.view(-1).split(room // dense.element_size()):
            given = (piece.cpu() if transport == "host" else piece) if gives else None
            result = self._step(key, given)
            if takes:
                piece.copy_(result)
            del result
        if takes and not tensor.is_contiguous():
            tensor.copy_(dense)

    def _gathering(self, teams: Sequence[Sequence[int]]) -> Graph:
        graph = Graph(actors=map(str, self.ranks))
        for team in teams:
            given = [graph.task(f"give{rank}", str(rank), self._outbox.pop) for rank in team]
            for rank in team:
                graph.output(graph.task(f"get{rank}", str(rank), lambda *got: got, inputs=given))
        return graph

    def _step(self, key: tuple[Any, ...], value: Any) -> Any:
        self._outbox[:] = [value]
        return self._runs[key].step()

    def _start(self, key: tuple[Any, ...], graph: Graph) -> None:
        self._runs[key] = self.job.in_step(graph.plan(), in_flight=2, timeout=self.timeout)


def _nothing() -> None:
    pass
