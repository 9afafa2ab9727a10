"""Python's values as JSON, with their tensors apart. Reading them runs no code of a file's."""

from __future__ import annotations

import base64
import collections
import hashlib
import math
import pathlib
import random
import sys
from collections.abc import Callable, Collection
from typing import Any

import torch

from opweave._errors import UsageError

_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_DICTS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}


def write(value: Any, put: Callable[[torch.Tensor, str], str], path: str) -> Any:
    """`put` gets each tensor with its path, and returns the key that it is stored under."""
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind is float:
        return {"float": repr(value)}
    if isinstance(value, torch.Tensor):
        return {"tensor": put(value.detach(), path)}
    if kind is list or kind in _SEQUENCES.values():
        items = [write(item, put, f"{path}/{at}") for at, item in enumerate(value)]
        return items if kind is list else {kind.__name__: items}
    if kind in _DICTS.values():
        pairs = [[write(k, put, path), write(v, put, f"{path}/{k}")] for k, v in value.items()]
        return {kind.__name__: pairs}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, pathlib.PosixPath):
        return {"path": str(value)}
    if kind is torch.dtype:
        return {"dtype": str(value).removeprefix("torch.")}
    if kind.__module__ == "numpy" and hasattr(value, "dtype") and value.dtype.kind in "biufcSU":
        data = write(value.tobytes(), put, path)
        return {"numpy": [value.dtype.str, value.shape, kind.__name__ == "ndarray", data]}
    raise UsageError(
        f"`{path}` is of type {kind.__name__}, which a checkpoint cannot hold",
        hint="use tensors, arrays, numbers and strings, in lists, tuples and dicts",
    )


def read(written: Any, get: Callable[[str], torch.Tensor]) -> Any:
    if type(written) is list:
        return [read(item, get) for item in written]
    if type(written) is not dict:
        return written
    [(kind, content)] = written.items()
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](read(content, get))
    if kind in _DICTS:
        return _DICTS[kind](dict(read(content, get)))
    if kind == "numpy":
        import numpy

        dtype, shape, is_array, data = read(content, get)
        array = numpy.frombuffer(data, dtype).reshape(shape).copy()
        return array if is_array else array[()]
    readers: dict[str, Callable[[str], Any]] = {
        "tensor": get,
        "float": float,
        "bytes": base64.b64decode,
        "path": pathlib.Path,
        "dtype": lambda name: {str(one): one for one in _dtypes()}[f"torch.{name}"],
    }
    return readers[kind](content)


def by_content(tensor: torch.Tensor) -> str:
    """A key under which equal tensors are stored once, whichever ranks have them."""
    digest = hashlib.sha256(repr((tensor.dtype, tensor.shape)).encode())
    digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    return f"value/{digest.hexdigest()[:32]}"


def random_state(device: torch.device) -> dict[str, Any]:
    state = {"torch": torch.get_rng_state(), "python": random.getstate()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state(legacy=False)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
    if (numpy := sys.modules.get("numpy")) and "numpy" in state:
        numpy.random.set_state(state["numpy"])


def set_apart(generators: Collection[str], salt: int) -> None:
    """Seeds these of `random_state`'s generators anew, each from its own next number."""
    if "torch" in generators:
        torch.default_generator.manual_seed(int(torch.randint(2**62, (), device="cpu")) + salt)
    if "cuda" in generators and torch.cuda.is_initialized():
        torch.cuda.manual_seed(int(torch.randint(2**62, (), device="cuda")) + salt)
    if "python" in generators:
        random.seed(random.getrandbits(62) + salt)
    if "numpy" in generators and (numpy := sys.modules.get("numpy")):
        numpy.random.seed([numpy.random.randint(2**31), salt])


def state_of(stateful: Any) -> Any:
    if isinstance(stateful, torch.Generator):
        return stateful.get_state()
    if not hasattr(stateful, "state_dict") or not hasattr(stateful, "load_state_dict"):
        raise UsageError(
            f"an object of type {type(stateful).__name__} has no state to save or load",
            hint="give it `state_dict` and `load_state_dict`. Plain values go by keyword, as in "
            "`pipe.save(folder, optimizer, step=step)`",
        )
    return stateful.state_dict()


def set_state(stateful: Any, state: Any) -> None:
    is_generator = isinstance(stateful, torch.Generator)
    (stateful.set_state if is_generator else stateful.load_state_dict)(state)


def _dtypes() -> list[torch.dtype]:
    return [one for one in vars(torch).values() if isinstance(one, torch.dtype)]
