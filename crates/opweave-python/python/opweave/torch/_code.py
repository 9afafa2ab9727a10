"""What a function's code names."""

from __future__ import annotations

import dis
import types
from functools import cache
from itertools import pairwise
from typing import NamedTuple


class Names(NamedTuple):
    # Of its module.
    variables: list[str]
    attributes: set[str]
    # Those on the left of `+=`, its like or `.append`, and those that it reads anywhere else.
    updated: set[str]
    read: set[str]


@cache
def names_in(code: types.CodeType) -> Names:
    """With those of the functions that are defined within it."""
    instructions = list(dis.get_instructions(code))
    # All of such a statement's left side starts where the statement does.
    updates = {
        _start(one) for one in instructions if one.opname == "BINARY_OP" and "=" in one.argrepr
    }
    names = Names([], set(code.co_names), set(), set())
    for one, after in pairwise(instructions):
        if one.opname.endswith("_GLOBAL"):
            names.variables.append(one.argval)
        if one.opname.startswith("LOAD_") and one.opname != "LOAD_CLOSURE":
            if isinstance(one.argval, str):
                is_update = _start(one) in updates or after.argval in ("append", "extend")
                (names.updated if is_update else names.read).add(one.argval)
            elif isinstance(one.argval, types.CodeType):
                inner = names_in(one.argval)
                names.variables.extend(inner.variables)
                for ours, theirs in zip(names[1:], inner[1:], strict=True):
                    ours.update(theirs)
    return names


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None] | None:
    where = instruction.positions
    return (where.lineno, where.col_offset) if where else None
