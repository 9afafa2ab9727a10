"""The modules whose calls a splitter takes over."""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from opweave.torch import _private
from opweave.torch._layout import Layout
from opweave.torch._reach import Reach
from opweave.torch._walk import Scope
from opweave.torch._weights import Weight, Weights

Call = Callable[..., Any]
# The modules that are units of their own, each with what goes around it once it is compiled.
Around = Mapping[nn.Module, Callable[[Call], Call]]


class Unit:
    """A module that lies within one stage, or one that begins a stage and holds further ones.

    The first kind is *sealed* by default: it runs at full speed, and a later stage skips it in one
    step. If that would leave something out, it is *open*, and replayed operation by operation.
    """

    def __init__(self, module: nn.Module, number: int, reach: Reach, taken_over: Call) -> None:
        self.module, self.number, self.reach = module, number, reach
        self.name = ""
        # The stage that it begins or 0, and the first that it may lie in.
        self.begins = self.earliest = 0
        self.holds_a_split = self.is_open = self.is_listened_to = self.reads_values = False
        self.weights: list[Weight] = []
        # Whether a stage on this rank has run it, one has skipped it, and the last one runs it.
        self.is_run = self.is_skipped = self.is_last = False
        # How to call it without and with what compiles the model around it.
        self.plain: Call = _private.plain_call(module)
        self.compiled: Call | None = None
        self.outer: list[nn.Module] = []
        self._taken_over, self._own = taken_over, None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._taken_over(self, args, kwargs)

    def take_over(self) -> None:
        self._own = vars(self.module).get(_private.CALL)
        self.plain = self._own or _private.plain_call(self.module)
        vars(self.module)[_private.CALL] = self

    def give_back(self) -> None:
        del vars(self.module)[_private.CALL]
        if self._own is not None:
            vars(self.module)[_private.CALL] = self._own

    def is_compiled(self) -> bool:
        functions = (self._own, *self.reach.look().found.values())
        return self.compiled is not None or any(map(_private.compiler_of, functions))


def units_of(
    layout: Layout, weights: Weights, scope: Scope, taken_over: Call, apart: Around
) -> list[Unit]:
    within, earliest = layout.units(apart), layout.earliest()
    names = {module: name for name, module in layout.model.named_modules()}
    units = []
    for number, module in enumerate(dict.fromkeys([*within, *layout.begins])):
        reach = Reach({"model": module} | _private.global_hooks(), scope)
        unit = Unit(module, number, reach, taken_over)
        unit.name, unit.holds_a_split = names[module], module not in within
        unit.begins, unit.earliest = layout.begins.get(module, 0), earliest[module]
        unit.outer = within.get(module, [])
        if not unit.holds_a_split:
            unit.weights = [weights.all[weights.numbers[id(one)]] for one in module.parameters()]
        units.append(unit)
    return units


def compile_within(units: list[Unit], around: Around) -> None:
    """A graph cannot span ranks. So where a model is compiled whole, its units are instead."""
    codes: dict[str, types.CodeType] = {}
    compilers = {
        module: _private.compiler_of(vars(module).get(_private.CALL))
        or _private.compiler_of(module.forward)
        for module in {module for unit in units for module in unit.outer}
    }
    for unit in units:
        compiler = next(filter(None, map(compilers.get, unit.outer)), None)
        if compiler is None or not unit.weights:
            unit.compiled = None
        elif unit.compiled is None:
            # Each code object has its own few compiled versions. Units that are alike share them.
            call = _caller(_private.plain_call(unit.module))
            call.__code__ = codes.setdefault(repr(unit.module), call.__code__.replace())
            unit.compiled = around.get(unit.module, lambda same: same)(compiler(call))


def _caller(function: Call) -> Call:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return call
