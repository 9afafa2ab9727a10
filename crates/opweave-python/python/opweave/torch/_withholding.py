"""Refuses a forward pass that reads what a backward pass has changed, as through a hook.

Such a change is made on one rank, and between other microbatches' forward passes. That does no harm
to a log. So in a survey, each such slot holds a stand-in on every rank, which raises if it is used.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, NoReturn

from opweave.torch._errors import SplitError
from opweave.torch._journal import root_of, shown
from opweave.torch._places import Change, Content, Encoded, Place
from opweave.torch._reach import Reach

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OTHERS = ("bool", "int", "float", "index", "neg", "abs", "round", "len", "iter", "getitem", "call")


class Withholding:
    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._topics: set[str] = set()
        # This rank's changes that the others have yet to hear of.
        self._news: list[Change] = []
        # How many it has told them of. Each kind of batch needs a survey with those.
        self.told = 0
        self._slots: dict[Hashable, tuple[Place, Any]] = {}
        # Those that this rank changes itself, and whether only once the gradients are whole.
        self._own: dict[Hashable, bool] = {}

    def note(self, changes: Iterable[Change], is_whole: bool) -> None:
        new = [
            change
            for change in changes
            if change.topic not in self._topics and root_of(change) in ("model", "loss")
            if not isinstance(change.place, Encoded) and not self._reach.is_tally(change)
        ]
        self._news += new
        for change in new:
            self._topics.add(change.topic)
            self._slots[change.slot], self._own[change.slot] = change[:2], is_whole

    def tell(self) -> list[Any]:
        """What is new, for `hear` on all ranks. Some keys mean nothing on another."""
        news, self._news = self._news, []
        self.told += len(news)
        return [None if one.name.endswith("*") else [one.place.path, one.key] for one in news]

    def hear(self, told: Iterable[Any]) -> None:
        for path, key in filter(None, told):
            if (place := self._reach.look().by_path.get(path)) is not None:
                self._slots[id(place.holder), key] = place, key

    def withhold(self, is_cut: bool) -> None:
        """Within an attempt that is going to be undone."""
        for slot, (place, key) in self._slots.items():
            # A change that has seen the whole batch is right on its own rank.
            if slot not in self._own or (is_cut and not self._own[slot]):
                value: Any = _Withheld(place.name(key))
                is_item = isinstance(place, Content)
                place.write(key, (*place.read()[None], value) if is_item else value)


class _Withheld:
    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        given = (*args, *(kwargs or {}).values())
        flat = (one for each in given for one in (each if type(each) in (list, tuple) else [each]))
        next((one for one in flat if isinstance(one, cls)), cls("model.state"))._refuse()

    def __format__(self, _: str) -> str:
        return "?"

    def _refuse(self, *_: Any) -> NoReturn:
        raise SplitError(
            f"the forward pass reads `{shown(self._path)}`, which the backward pass changes on one "
            "rank, and for each microbatch",
            hint="change it in the training loop instead, alike on all ranks",
        )


for _name in (*_COMPARISONS, *_ARITHMETIC, *(f"r{one}" for one in _ARITHMETIC), *_OTHERS):
    setattr(_Withheld, f"__{_name}__", _Withheld._refuse)
