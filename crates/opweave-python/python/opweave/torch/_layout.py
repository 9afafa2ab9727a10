"""What the names in `split` say about a model, before it has ever run."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator, Sequence

from torch import nn

from opweave.torch import _private
from opweave.torch._errors import SplitError

_ORDERED = (nn.Sequential, nn.ModuleList)


class Layout:
    """The modules that begin each later stage, and where the others can lie."""

    def __init__(self, model: nn.Module, split: Sequence[str]) -> None:
        self.model = model
        self.stages = len(split) + 1
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._order = {name: place for place, name in enumerate(self._modules)}
        self.split = split = [self._in_full(name) for name in split]
        self._places = {
            name: {child: place for place, child in enumerate(_private.child_names(module))}
            for name, module in self._modules.items()
            if isinstance(module, _ORDERED)
        }
        # The stage that each of these modules begins.
        self.begins: dict[nn.Module, int] = {}
        for stage, name in enumerate(split, start=1):
            module = self._find(name)
            if module in self.begins:
                raise SplitError(f"`{name}` cannot begin two stages")
            if any(self._compare(name, earlier) < 0 for earlier in split[: stage - 1]):
                raise SplitError(
                    f"`{name}` is out of order in `split`",
                    hint="name the modules in the order in which they run",
                )
            self.begins[module] = stage

    def stages_of(self, name: str) -> range:
        """The stages that may use the weight called `name`.

        Only the order within a `Sequential` or `ModuleList` is trusted. The order in which other
        modules were declared says nothing about when they run.
        """
        first, last = 0, self.stages - 1
        for stage, start in enumerate(self.split, start=1):
            if name.startswith(start + "."):
                first = stage
                if not any(later.startswith(start + ".") for later in self.split[stage:]):
                    last = stage
            elif (order := self._compare(name, start)) > 0:
                first = stage
            elif order < 0:
                last = min(last, stage - 1)
        return range(min(first, last), max(first, last) + 1)

    def likely_stage(self, name: str) -> int:
        """Most models declare their modules in the order in which they run."""
        place, stages = self._order[name.rpartition(".")[0]], self.stages_of(name)
        stage = sum(self._order[start] <= place for start in self.split)
        return min(max(stage, stages[0]), stages[-1])

    def units(self, apart: Collection[nn.Module] = ()) -> dict[nn.Module, list[nn.Module]]:
        """The largest modules with no split or one of `apart` within, each with those around it."""
        inner_ones = {*self.begins, *apart}

        def below(*outer: nn.Module) -> Iterator[tuple[nn.Module, list[nn.Module]]]:
            for name, child in outer[-1].named_children():
                inner = (one for one in child.modules() if one is not child)
                is_the_model = name == _private.COMPILED_CHILD and len(outer) == 1
                if is_the_model or has_no_forward(child) or not inner_ones.isdisjoint(inner):
                    yield from below(*outer, child)
                else:
                    yield child, list(outer)

        return dict(below(self.model))

    def earliest(self) -> dict[nn.Module, int]:
        """The first stage that may call each module."""
        found: dict[nn.Module, int] = {}
        for name, module in self._modules.items():
            found[module] = min(self.stages_of(name + ".weight")[0], found.get(module, self.stages))
        return found

    def _in_full(self, name: str) -> str:
        """A module keeps its name when the model is compiled."""
        compiled = f"{_private.COMPILED_CHILD}.{name}"
        return compiled if name and compiled in self._modules else name

    def _find(self, name: str) -> nn.Module:
        if not isinstance(name, str):
            raise SplitError(f"`split` takes the names of modules, not {type(name).__name__}")
        if not name or name not in self._modules:
            known = [known for known in self._modules if known]
            close = [known for known in known if known.endswith("." + name)]
            close += difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean `{close[0]}`?" if close else "see `model.named_modules()`"
            raise SplitError(f"the model has no module `{name}`", hint=hint)
        module = self._modules[name]
        if has_no_forward(module):
            raise SplitError(
                f"`{name}` is a {type(module).__name__}, which never runs",
                hint="name one of the modules within it",
            )
        return module

    def _compare(self, name: str, other: str) -> int:
        """Negative if `name` comes before `other`, positive if after, and 0 if nothing says."""
        ours, theirs = name.split("."), other.split(".")
        for depth, (left, right) in enumerate(zip(ours, theirs, strict=False)):
            if left != right:
                places = self._places.get(".".join(ours[:depth]), {})
                return places[left] - places[right] if left in places and right in places else 0
        return 0


def has_no_forward(module: nn.Module) -> bool:
    return type(module).forward is nn.Module.forward and "forward" not in vars(module)
