"""Reads one of Transformers' models, each rank only its own weights."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from opweave._errors import UsageError
from opweave.torch import _private, _released
from opweave.torch._errors import CheckpointError
from opweave.torch._plain import filled
from opweave.torch._random import TURN
from opweave.torch._weights import Weight, Weights

# A rank reads its share in about so many parts, since each is in memory twice for a moment.
_PARTS, _LEAST_BYTES = 10, 16 << 20
# The arguments that say where a model's files are.
_WHERE = ("cache_dir", "local_files_only", "token", "revision", "subfolder")


class Source:
    """A model's files. Transformers reads them, and is shown only the weights that are wanted."""

    def __init__(self, name: str, model_class: Any, adapter: Any, options: dict[str, Any]) -> None:
        import transformers

        where = {key: options[key] for key in _WHERE if key in options}
        self._stored = None
        if transformers.utils.find_adapter_config_file(name, **where):
            if adapter is not None:
                raise UsageError(f"{name} is an adapter itself, so `adapter` cannot be given")
            adapter = name
        if isinstance(adapter, str | os.PathLike):
            import peft

            self._stored = os.fspath(adapter), where if adapter == name else {}
            config = peft.PeftConfig.from_pretrained(self._stored[0], **self._stored[1])
            if adapter == name:
                name, options = (
                    config.base_model_name_or_path,
                    _without(options, "revision", "subfolder"),
                )
                options |= {"revision": config.revision} if config.revision else {}
            adapter, config.inference_mode = config, False
        elif adapter is not None and getattr(adapter, "peft_type", None) != "LORA":
            raise UsageError(
                "`adapter` takes a `LoraConfig`, or the name of a saved adapter",
                hint="for another kind, pass `Pipeline` the model that `get_peft_model` gives",
            )
        config = transformers.AutoConfig.from_pretrained(name, **_without(options, "dtype"))
        if getattr(config, "quantization_config", None) or "quantization_config" in options:
            raise UsageError(f"{name} is quantized, and its weights cannot be read rank by rank")
        # Kernels are chosen by the device that the weights are on, and they are on none yet.
        self._name, self._options = name, options | {"use_kernels": False}
        self._class = _class_for(config, model_class, adapter, options)
        self.model = base = self._empty_model()
        # An adapter renames the modules that it wraps.
        keys: dict[int, list[str]] = defaultdict(list)
        self._tensors = base.state_dict(keep_vars=True)
        for key, tensor in self._tensors.items():
            keys[id(tensor)].append(key)
        self._keys = dict(keys)
        if adapter is not None:
            import peft

            self.model = peft.get_peft_model(base, adapter)

    def fill(self, weights: Weights) -> None:
        """Leaves as unloaded what the files do not have, such as a new head."""
        keys = self._keys_of(weights)
        # `torch.Tensor(size)` is on the CPU even in a model that is made on the meta device.
        weights.unloaded.update(filter(weights.holds, keys))
        own = [weight for weight in weights.all if weight in weights.unloaded]
        with weights.group.together(CheckpointError, f"cannot read {self._name}"):
            room = max(sum(weight.size for weight in own) // _PARTS, _LEAST_BYTES)
            for part in _in_parts(own, keys, room):
                # An embedding can be most of a rank's share.
                turns = min(-(-max(weight.size for weight in part) // room), _PARTS)
                for turn in range(turns):
                    part = part and self._fill(weights, part, turn, turns)
            if self._stored is not None:
                self._fill_adapter(weights, *self._stored)

    def _keys_of(self, weights: Weights) -> dict[Weight, list[str]]:
        found = {
            one: self._keys[id(one.tensor)] for one in weights.all if id(one.tensor) in self._keys
        }
        by_name = {key: keys for keys in self._keys.values() for key in keys}
        for weight in weights.all:
            # An adapter's own copy of a head starts as the head.
            name = re.sub(r"^base_model\.model\.|modules_to_save\.\w+\.", "", weight.names[0])
            if "modules_to_save" in weight.names[0] and name in by_name:
                found[weight] = by_name[name]
        return found

    def _fill(
        self, weights: Weights, part: dict[Weight, list[str]], turn: int, turns: int
    ) -> dict[Weight, list[str]]:
        """Copies one of so many slices of each weight. Returns those that need the next."""
        model, missing = self._read([key for keys in part.values() for key in keys])
        state, left, taken = model.state_dict(), {}, set()
        for weight, keys in part.items():
            for key in [key for key in keys if key not in missing][:1]:
                given, own = state[key], weight.tensor.detach()
                is_free = given.untyped_storage().resizable() and key not in taken
                if is_free and _layout(given) == _layout(own):
                    # Not mapped from a file, but converted: there is no need to have it twice.
                    weight.tensor.data = given
                    taken.add(key)
                else:
                    pair = (torch.atleast_1d(one).tensor_split(turns)[turn] for one in (own, given))
                    next(pair).copy_(next(pair))
                    if turn + 1 < turns:
                        left[weight] = keys
                        continue
                weights.unloaded.discard(weight)
        return left

    def _fill_adapter(self, weights: Weights, name: str, where: dict[str, Any]) -> None:
        import peft

        stored = peft.load_peft_weights(name, device="cpu", **where)
        for key, weight in adapter_weights(weights).items():
            if key not in stored or stored[key].shape != weight.shape:
                raise CheckpointError(f"the adapter {name} does not fit the model at `{key}`")
            if weights.holds(weight):
                weight.tensor.detach().copy_(stored[key])
                weights.unloaded.discard(weight)

    def _empty_model(self) -> Any:
        """Tied as Transformers would tie it, which depends on the files too."""
        model, _ = self._read(())
        if ties := model.all_tied_weights_keys:
            # In their own type, they are only mapped, and read only if the files have both.
            twin, missing = self._read([*ties, *ties.values()], dtype="auto")
            state = twin.state_dict()
            for key, source in list(ties.items()):
                if missing.isdisjoint((key, source)) and not torch.equal(state[key], state[source]):
                    del ties[key]
            model.tie_weights(recompute_mapping=False)
        plan = model._get_dtype_plan(model.dtype)
        for path, tensor in model.named_parameters():
            for dtype in (plan[one] for one in plan if re.search(one.replace("*", ".*"), path)):
                tensor.data = tensor.data.to(dtype)
        return model

    def _read(self, keys: Collection[str], **options: Any) -> tuple[Any, set[str]]:
        """A model in which only these have values and nothing is tied, and those that it lacks."""
        kind, wanted, missing = self._class, set(keys), set()

        def state_dict(model: nn.Module, *args: Any, **kwargs: Any) -> dict[str, Any]:
            whole = kind.state_dict(model, *args, **kwargs)
            return {key: value for key, value in whole.items() if key in wanted}

        def tie_weights(model: Any, missing_keys: set[str] | None = None, **_: Any) -> None:
            if missing_keys:
                missing.update(missing_keys)
                for pair in map(set, model.all_tied_weights_keys.items()):
                    # One of a pair is enough, and is no cause for a warning.
                    missing_keys -= pair if not pair <= missing else set()

        members = {"state_dict": state_dict, "tie_weights": tie_weights}
        others = {"_keys_to_ignore_on_load_unexpected": [""], "__module__": kind.__module__}
        narrow: Any = type(kind.__name__, (kind,), members | others)
        options = self._options | options | {"output_loading_info": True}
        with TURN, torch.random.fork_rng([]), no_progress_bars():
            model, report = narrow.from_pretrained(self._name, **options)
        # The files are here now.
        self._options |= {"local_files_only": True, "force_download": False}
        model.__class__ = kind
        return model, missing.union(key for key, *_ in report["mismatched_keys"])


def adapter_weights(weights: Weights) -> dict[str, Weight]:
    """By the keys of an adapter's file."""
    import peft

    model = _private.uncompiled(weights.model)
    state, by_key = weights.in_state_dict()
    known = {id(state[key]): weight for key, weight in by_key.items()}
    with _released.unguarded():
        chosen = peft.get_peft_model_state_dict(model, _private.by_own_names(state))
    return {key: known[id(tensor)] for key, tensor in chosen.items()}


def _class_for(config: Any, given: Any, adapter: Any, options: dict[str, Any]) -> Any:
    import transformers

    tasks = {"SEQ_CLS": "SequenceClassification", "TOKEN_CLS": "TokenClassification"}
    if given is None and (task := tasks.get(getattr(adapter, "task_type", None) or "")):
        given = getattr(transformers, f"AutoModelFor{task}")
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    kind = given or next(filter(None, named), transformers.AutoModelForCausalLM)
    if issubclass(kind, transformers.PreTrainedModel):
        return kind
    with torch.device("meta"):
        return type(kind.from_config(config, trust_remote_code=options.get("trust_remote_code")))


def _in_parts(
    own: list[Weight], keys: dict[Weight, list[str]], room: int
) -> Iterator[dict[Weight, list[str]]]:
    """A block stays together, since one tensor of a file may become several of its weights."""
    blocks: dict[str, list[Weight]] = defaultdict(list)
    for weight in (weight for weight in own if weight in keys):
        key = keys[weight][0]
        blocks[
            found[0] if (found := re.match(r".*?\.\d+\.", key)) else key.rpartition(".")[0]
        ].append(weight)
    for part in filled(blocks.values(), lambda block: sum(one.size for one in block), room):
        yield {weight: keys[weight] for block in part for weight in block}


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.dtype, tensor.stride(), tensor.untyped_storage().nbytes()


def _without(options: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in keys}


@contextmanager
def no_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    was_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            logging.enable_progress_bar()
