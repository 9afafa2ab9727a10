"""A microbatch's loss as a formula over its terms.

A *term* is a number that sums up the microbatch: a mean, a sum, a count. What follows the terms is
arithmetic on single numbers, as in `entropy / tokens + 0.1 * penalty`. The batch's loss is the same
arithmetic on the batch's terms, and those can be put together from the microbatches'.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from opweave._errors import UsageError
from opweave.torch._tape import describe

_MEANS, _SUMS = {"mean", "nanmean"}, {"sum", "nansum", "count_nonzero"}
_CASTS = {"to", "float", "half", "bfloat16", "double", "type", "type_as", "cpu", "cuda", "clone"}


class _Like(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def full(self, value: float) -> torch.Tensor:
        # Unlike `torch.full`, this overflows to infinity, as a scaled gradient is meant to.
        gradient = torch.tensor(value, dtype=self.dtype, device=self.device)
        return gradient.view(self.shape) if self.shape else gradient


@dataclass(slots=True)
class Term:
    # `mean`, `sum`, `number` for one of Python's, or `other` for a tensor of unknown origin.
    kind: str
    value: float
    # What a mean is over.
    count: float = 1.0
    # Whether one of torch's loss functions gave it.
    is_loss: bool = False
    # Whether it stems from a router's choice of experts.
    routed: bool = False
    has_gradient: bool = False
    # Where its gradient goes in, and what kind of tensor that is.
    root: tuple[GradientEdge, _Like] | None = None


class _Node(NamedTuple):
    """Within a step's arguments: the result of an earlier step, or a term."""

    at: int


@dataclass(slots=True)
class _Step:
    function: Callable[..., Any]
    name: str
    args: Any
    kwargs: dict[str, Any]
    has_gradient: bool = False


@dataclass(slots=True)
class Formula:
    # The same for formulas that differ only in their terms. It is empty for a loss taken as one.
    shape: str
    terms: list[Term]
    nodes: dict[int, Term | _Step]

    def evaluate(self, values: Sequence[float]) -> tuple[float, list[float]]:
        """The loss if the terms had these values, and its derivative by each."""
        if len(self.nodes) <= 1:
            return values[0], [1.0]
        results: dict[int, Any] = {}
        leaves: list[Any] = []
        with torch.inference_mode(False), torch.enable_grad():
            for at, node in self.nodes.items():
                if isinstance(node, Term):
                    value = values[len(leaves)]
                    if node.kind != "number":
                        value = torch.tensor(value, dtype=torch.float64, device="cpu")
                        value.requires_grad_(node.has_gradient)
                    leaves.append(value)
                    results[at] = value
                else:
                    args, kwargs = _replace((node.args, node.kwargs), lambda one: results[one.at])
                    result = node.function(*args, **kwargs)
                    results[at] = result if node.has_gradient else result.detach()
            loss = results[at]
            if loss.requires_grad:
                loss.backward()
        slopes = (getattr(leaf, "grad", None) for leaf in leaves)
        return loss.item(), [0.0 if slope is None else slope.item() for slope in slopes]


class Terms:
    """Follows the operations of the last stage."""

    def __init__(self, routing: Container[torch.Tensor] | None) -> None:
        self._routing = routing
        self.nodes: list[Term | _Step] = []
        # For each call of a loss over classes, how many labels it counted.
        self.labels: list[float] = []
        self._followed: dict[int, tuple[int, torch.Tensor, Any]] = {}
        # Python's numbers that were taken straight from a tensor, with that tensor.
        self._items: dict[int, tuple[float, torch.Tensor]] = {}

    def call(
        self, function: Any, name: str, args: Any, kwargs: Any, tensors: list[torch.Tensor]
    ) -> Any:
        is_loss = name.endswith(("_loss", "kl_div")) or "cross_entropy" in name
        if self._followed and tensors and not is_loss:
            known = [self._find(tensor) is not None for tensor in tensors]
            if name in _CASTS and known[0]:
                return self._cast(function(*args, **kwargs), tensors[0])
            if name == "register_hook":
                self._followed.pop(id(tensors[0]), None)
            elif any(known) and all(k or not t.dim() for k, t in zip(known, tensors, strict=True)):
                return self._step(function, name, args, kwargs)
        result = function(*args, **kwargs)
        if is_loss or name in _MEANS or name in _SUMS:
            # Within `vmap` or a tracer, a tensor has no value to be read.
            with suppress(RuntimeError):
                self._note(name, is_loss, result, tensors, kwargs)
        return result

    def _note(
        self, name: str, is_loss: bool, result: Any, tensors: list[torch.Tensor], kwargs: Any
    ) -> None:
        if is_loss and isinstance(result, torch.Tensor):
            count = self._count_loss(name, tensors, kwargs)
            if not result.dim():
                kind = "sum" if kwargs.get("reduction") == "sum" else "mean"
                self._term(kind, result, count).is_loss = True
        elif name in _MEANS and not result.dim():
            count = tensors[0].numel() - (int(tensors[0].isnan().sum()) if "nan" in name else 0)
            self._term("mean", result, count)
        elif name in _SUMS and not result.dim():
            self._term("sum", result)

    def forget_from(self, first: int) -> None:
        del self.nodes[first:]
        self._followed = {key: one for key, one in self._followed.items() if one[0] < first}

    def of_metric(self, name: str, value: Any) -> tuple[Formula, Formula]:
        _, value = self._items.get(id(value), (None, value))
        if isinstance(value, numbers.Real):
            term = Term("number", float(value))
            return (whole := Formula("", [term], {0: term})), whole
        if not isinstance(value, torch.Tensor) or value.numel() != 1:
            raise UsageError(f"the metric `{name}` must be one number, or a tensor with one")
        return self.formulas(value)

    def formulas(self, loss: Any) -> tuple[Formula, Formula]:
        """The loss in its terms, and taken as one."""
        loss = checked_loss(loss)
        last = self._find(loss)
        if last is not None and isinstance(term := self.nodes[last], Term):
            one = Term("other", term.value, has_gradient=term.has_gradient, root=term.root)
        else:
            one = _term("other", loss)
        whole = Formula("", [one], {0: one})
        if last is None:
            return whole, whole
        if isinstance(only := self.nodes[last], Term):
            return Formula(f"{only.kind}{only.has_gradient:d}", [only], {last: only}), whole
        needed = {last}
        for at in range(last, -1, -1):
            if at in needed and isinstance(node := self.nodes[at], _Step):
                _replace((node.args, node.kwargs), lambda one: needed.add(one.at))
        nodes = {at: self.nodes[at] for at in sorted(needed)}
        places = {at: f"#{place}" for place, at in enumerate(nodes)}
        shape = [
            f"{node.kind}{node.has_gradient:d}"
            if isinstance(node, Term)
            else node.name
            + describe(_replace((node.args, node.kwargs), lambda one: places[one.at]), str)
            for node in nodes.values()
        ]
        terms = [node for node in nodes.values() if isinstance(node, Term)]
        return Formula(" ".join(shape), terms, nodes), whole

    def _count_loss(self, name: str, tensors: list[torch.Tensor], kwargs: Any) -> float:
        """What the mean of one of torch's losses is over, or a fixed multiple of that."""
        labels = next((one for one in tensors if not one.is_floating_point()), None)
        weight = kwargs.get("weight")
        if labels is not None and (name == "nll_loss" or name.endswith("cross_entropy")):
            ignored = kwargs.get("ignore_index")
            counted = labels != (-100 if ignored is None else ignored)
            total = (
                counted.count_nonzero() if weight is None else weight[labels[counted].long()].sum()
            )
            self.labels.append(float(total.item()))
            return self.labels[-1]
        shape = tensors[0].shape
        if name == "ctc_loss" or kwargs.get("reduction") == "batchmean":
            return shape[name == "ctc_loss"] if len(shape) > 1 else 1
        if weight is not None and name in ("mse_loss", "l1_loss"):
            return float(weight.sum())
        return max(tensor.numel() for tensor in tensors[:2])

    def _cast(self, result: Any, tensor: torch.Tensor) -> Any:
        """Formulas are worked out in double precision on the CPU, whatever the loss asks for."""
        is_new = isinstance(result, torch.Tensor) and result is not tensor
        if is_new and (result.is_floating_point() or not tensor.is_floating_point()):
            step = _Step(torch.Tensor.double, "cast", (_Node(self._index(tensor)),), {})
            self._follow(step, result)
        return result

    def _step(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        def node(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return _Node(self._index(value))
            if type(value) in (int, float):
                self.nodes.append(Term("number", value))
                return _Node(len(self.nodes) - 1)
            return type(value)(map(node, value)) if type(value) in (tuple, list) else value

        step = _Step(function, name, node(args), {key: node(one) for key, one in kwargs.items()})
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            if args and result is args[0]:
                # Working out the formula must not change a term in place.
                step.function = lambda first, *rest, **more: function(first.clone(), *rest, **more)
            self._follow(step, result)
        elif type(result) is float and name in ("item", "__float__"):
            self._items[id(result)] = result, args[0]
        return result

    def _index(self, tensor: torch.Tensor) -> int:
        if self._find(tensor) is None:
            self._term("other", tensor)
        return self._followed[id(tensor)][0]

    def _find(self, tensor: torch.Tensor) -> int | None:
        """An autograd function of the user's may have put its own gradient behind a result."""
        followed = self._followed.get(id(tensor))
        return followed[0] if followed and followed[2] is tensor.grad_fn else None

    def _term(self, kind: str, tensor: torch.Tensor, count: float = 1.0) -> Term:
        term = _term(kind, tensor, count)
        term.routed = self._routing is not None and tensor in self._routing
        self._follow(term, tensor)
        return term

    def _follow(self, node: Term | _Step, tensor: torch.Tensor) -> None:
        node.has_gradient = tensor.requires_grad
        self._followed[id(tensor)] = len(self.nodes), tensor, tensor.grad_fn
        self.nodes.append(node)


def checked_loss(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        what = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(type(loss))
        raise UsageError(f"`loss` must return a tensor with one element, but gave {what}")
    return loss


def _term(kind: str, tensor: torch.Tensor, count: float = 1.0) -> Term:
    term = Term(kind, float(tensor.item().real), count, has_gradient=tensor.requires_grad)
    if term.has_gradient:
        term.root = get_gradient_edge(tensor), _Like(tensor.shape, tensor.dtype, tensor.device)
    return term


def _replace(value: Any, function: Callable[[_Node], Any]) -> Any:
    if type(value) is _Node:
        return function(value)
    if type(value) is dict:
        return {key: _replace(item, function) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_replace(item, function) for item in value)
    return value
