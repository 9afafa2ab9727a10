"""A stage's backward pass: whole, or as the inputs' gradients now and the weights' later."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.utils import checkpoint

from opweave.torch import _private

Gradients = Sequence[torch.Tensor | None]


class Backward:
    """The graph of one microbatch in one stage, from `leaves` and the weights to `outputs`."""

    def __init__(
        self,
        leaves: list[torch.Tensor],
        outputs: list[torch.Tensor | GradientEdge],
        run: Callable[..., None] = torch.autograd.backward,
        is_divisible: bool = True,
    ) -> None:
        self._run, self._is_divisible = run, is_divisible
        self._saved: dict[int, int] | None = None
        self._leaves = leaves
        self._outputs = _edges(outputs)
        self._gradients: list[torch.Tensor] = []
        # The nodes where a weight's gradient branches off, with those weights.
        self._forks: dict[Node, list[torch.Tensor]] | None = None
        self._arrived: dict[Node, Gradients] = {}

    def whole(self, gradients: Gradients) -> Gradients:
        """Adds to the weights' gradients, and returns those of the leaves."""
        self._take(gradients)
        return self._run_whole()

    def inputs(self, gradients: Gradients) -> Gradients:
        """Returns the leaves' gradients, and leaves as much as it can to `weights`."""
        self._take(gradients)
        if not self._leaves or not self._outputs:
            return [None] * len(self._leaves)
        order = _children_first([output.node for output in self._outputs])
        if not self._is_divisible or any(node.name() in _private.INDIVISIBLE for node in order):
            return self._run_whole()
        self._forks, at_once = self._divide(order)
        hooks = [fork.register_prehook(partial(self._keep, fork)) for fork in self._forks]
        try:
            wanted = _edges(self._leaves + at_once)
            torch.autograd.backward(self._outputs, self._gradients, True, inputs=wanted)
        finally:
            for hook in hooks:
                hook.remove()
        return [leaf.grad for leaf in self._leaves]

    def weights(self) -> None:
        """Finishes what `inputs` has left."""
        if self._forks is None:
            self._run_whole()
            return
        # Within a group, a checkpoint is computed again once, and not once for each fork.
        with checkpoint.GraphExecGroup():
            for fork, arrived in self._arrived.items():
                self._go_on_from(fork, arrived, self._forks[fork])

    def kept(self, sizes: Callable[[Iterable[torch.Tensor]], dict[int, int]]) -> dict[int, int]:
        """The `sizes` of the tensors that it holds now."""
        if self._saved is None:
            nodes = _children_first([output.node for output in self._outputs])
            self._saved = sizes(one for node in nodes for one in _private.saved_by(node))
        arrived = (one for each in self._arrived.values() for one in each if one is not None)
        return self._saved | sizes((*self._leaves, *arrived)) if self._outputs else {}

    def _go_on_from(self, fork: Node, arrived: Gradients, weights: list[torch.Tensor]) -> None:
        given = {place: one for place, one in enumerate(arrived) if one is not None}
        if given:
            # Hooks on the fork's outputs run again, but have had their say already.
            hook = fork.register_prehook(lambda _: arrived)
            try:
                edges = [GradientEdge(fork, place) for place in given]
                torch.autograd.backward(edges, list(given.values()), True, inputs=_edges(weights))
            finally:
                hook.remove()

    def _take(self, gradients: Gradients) -> None:
        """An output that later stages did not use has no gradient."""
        pairs = list(zip(self._outputs, gradients, strict=True))
        self._outputs = [output for output, gradient in pairs if gradient is not None]
        self._gradients = [gradient for _, gradient in pairs if gradient is not None]

    def _run_whole(self) -> Gradients:
        if self._outputs:
            self._run(self._outputs, self._gradients)
        self._outputs = []
        return [leaf.grad for leaf in self._leaves]

    def _keep(self, fork: Node, arrived: Gradients) -> None:
        self._arrived[fork] = arrived

    def _divide(self, order: list[Node]) -> tuple[dict[Node, list[torch.Tensor]], list[Any]]:
        """The forks with the weights that can wait, and the weights that cannot.

        A weight can wait if all of its gradient comes through one fork. Starting again from one of
        several would also run the way down to the others, and count their shares twice.
        """
        on_the_way = {get_gradient_edge(leaf).node for leaf in self._leaves}
        for node in order:
            if any(child in on_the_way for child, _ in node.next_functions):
                on_the_way.add(node)
        # For each node off the way to the leaves: the one fork above it, or None.
        above: dict[Node, Node | None] = {output.node: None for output in self._outputs}
        forks: dict[Node, list[torch.Tensor]] = {}
        at_once: list[torch.Tensor] = []
        for node in reversed(order):
            if node in on_the_way:
                # A Function written in Python works out all its gradients whenever it runs.
                fork = None if isinstance(node, BackwardCFunction) else node
            else:
                fork = above[node]
                if hasattr(node, "variable"):
                    (at_once if fork is None else forks.setdefault(fork, [])).append(node.variable)
            for child, _ in node.next_functions:
                if child is not None and above.setdefault(child, fork) is not fork:
                    above[child] = None
        return forks, at_once


def _edges(tensors: Sequence[torch.Tensor | GradientEdge]) -> list[GradientEdge]:
    """Given a tensor, torch would take the caller's modes off for the backward pass."""
    return [get_gradient_edge(one) if isinstance(one, torch.Tensor) else one for one in tensors]


def _children_first(roots: list[Node]) -> list[Node]:
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in roots]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((child, False) for child, _ in node.next_functions if child is not None)
    return order
