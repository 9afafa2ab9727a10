"""Chooses a split by the sizes of a model's blocks."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from torch import nn

from opweave.torch._errors import SplitError
from opweave.torch._layout import Layout, has_no_forward

# A list that is this much smaller than the largest is more likely one of heads than of layers.
_MINOR = 0.02
# Beside a language model, such a part runs only for some batches.
_TOWER = re.compile(r"vision|visual|image|audio|speech|video|tower", re.IGNORECASE)


def divide(model: nn.Module, stages: int) -> list[str]:
    """The names of the blocks that begin the later stages, so that the largest is smallest."""
    if stages == 1:
        return []
    blocks = _blocks(model)
    order = {
        name: place for place, (name, _) in enumerate(model.named_modules(remove_duplicate=False))
    }
    starts, sizes = [order[name] for name in blocks], [0] * (len(blocks) + 1)
    parallel = {name: at + 1 for at, names in enumerate(blocks.values()) for name in names}
    seen: set[tuple[int, int]] = set()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        path = name.split(".")
        outer = (".".join(path[:end]) for end in range(len(path)))
        # What lies in no block goes with the one that was declared before it.
        at = next((parallel[one] for one in outer if one in parallel), None)
        at = bisect_left(starts, order[".".join(path[:-1])]) if at is None else at
        if (at, id(parameter)) not in seen:
            seen.add((at, id(parameter)))
            sizes[at] += parameter.numel()
    names = ["", *blocks]
    if not sizes[0] or len(blocks) >= stages:
        # A stage of nothing but embeddings would leave its rank idle.
        names, sizes = names[1:], [sum(sizes[:2]), *sizes[2:]]
    if len(names) < stages:
        raise SplitError(
            f"the model has {len(blocks)} blocks with weights, too few for {stages} stages",
            hint="name the modules that begin each later stage in `split`, or start fewer ranks, "
            "or make copies of the pipeline with `data_parallel`",
        )
    return [names[at] for at in _cuts(sizes, stages)]


def places_to_cut(model: nn.Module) -> tuple[list[str], list[str]]:
    """The blocks, and the largest modules with weights beside them, such as a head."""
    blocks = list(_blocks(model))
    blocks = list({model.get_submodule(name): name for name in reversed(blocks)}.values())[::-1]
    names = {module: name for name, module in model.named_modules()}
    units = Layout(model, blocks).units()
    return blocks, [names[one] for one in units if _size(one) and names[one] not in blocks]


def _blocks(model: nn.Module) -> dict[str, list[str]]:
    """Each block that can begin a stage, with the names of all that runs in its turn."""
    lists = dict(_lists(model, ""))
    if any("language" in name or "text" in name for name in lists):
        lists = {name: one for name, one in lists.items() if not _TOWER.search(name)} or lists
    if not lists:
        return {
            name: [name]
            for name, one in model.named_children()
            if _size(one) and not has_no_forward(one)
        }
    largest = max(map(_size, lists.values()))
    blocks: dict[str, list[str]] = {}
    first: dict[tuple[str, int], list[str]] = {}
    for name, module in lists.items():
        if _size(module) < _MINOR * largest:
            continue
        own = [
            f"{name}.{child}".lstrip(".") for child, one in module.named_children() if _size(one)
        ]
        # Lists side by side, such as `attentions` and `ffns`, are gone through together.
        key = name.rpartition(".")[0], len(own)
        is_side = isinstance(module, nn.ModuleList) and key in first and not _is_own_stack(name)
        if is_side:
            for block, child in zip(first[key], own, strict=True):
                blocks[block].append(child)
        else:
            first[key] = [_first_to_run(model, child) for child in own]
            blocks |= {block: [child] for block, child in zip(first[key], own, strict=True)}
    return blocks


def _lists(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost lists with several blocks."""
    is_list = isinstance(module, nn.Sequential | nn.ModuleList)
    if is_list and sum(bool(_size(child)) for child in module.children()) > 1:
        yield name, module
    else:
        for child, one in module.named_children():
            yield from _lists(one, f"{name}.{child}".lstrip("."))


def _is_own_stack(name: str) -> bool:
    return any(word in name.rpartition(".")[2] for word in ("decoder", "up"))


def _first_to_run(model: nn.Module, name: str) -> str:
    """A block may be a mere list of modules."""
    module = model.get_submodule(name)
    inner = (path for path, one in module.named_modules(prefix=name) if not has_no_forward(one))
    return next(inner, name)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _cuts(sizes: list[int], stages: int) -> list[int]:
    """The least largest stage, and then as even as can be. Ties go to fewer blocks early."""
    ends = list(accumulate(sizes, initial=0))

    def fits(most: int) -> bool:
        at = 0
        for _ in range(stages):
            at = bisect_left(ends, ends[at] + most + 1) - 1
        return at == len(sizes)

    most = bisect_left(range(ends[-1] + 1), True, key=fits)
    best: dict[int, tuple[int, list[int]]] = {0: (0, [])}
    for _ in range(stages):
        found: dict[int, tuple[int, list[int]]] = {}
        for start, (squares, cuts) in best.items():
            for end in range(start + 1, bisect_left(ends, ends[start] + most + 1)):
                option = squares + (ends[end] - ends[start]) ** 2, [*cuts, end]
                found[end] = min(option, found.get(end, option))
        best = found
    return best[len(sizes)][1][:-1]
