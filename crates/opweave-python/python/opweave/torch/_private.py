"""Every private name of torch's that opweave uses, and the releases that they are tested on.

Nothing here is looked up on import, so that `Pipeline.from_stages` works on any release.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn

from opweave._errors import UsageError

OLDEST, NEWEST = (2, 11), (2, 16)

# `Module.__call__` runs this attribute in place of the hooks and `forward`, if it is set.
CALL = "_compiled_call_impl"
# The attribute under which `torch.compile(module)` keeps the module.
COMPILED_CHILD = "_orig_mod"
# The attributes under which a module keeps its children, and its weights.
CHILDREN, WEIGHTS = "_modules", ("_buffers", "_parameters")
# Those that have no bearing on what a call of it computes.
NOT_FOR_CALLS = {
    *("_state_dict_hooks", "_state_dict_pre_hooks", "_non_persistent_buffers_set"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
}
# These nodes run a backward pass of their own, which can be neither cut short nor repeated.
INDIVISIBLE = {"CheckpointFunctionBackward", "CompiledFunctionBackward"}


def check_release() -> None:
    if not OLDEST <= tuple(map(int, torch.__version__.split(".")[:2])) <= NEWEST:
        oldest, newest = (".".join(map(str, one)) for one in (OLDEST, NEWEST))
        raise UsageError(
            f"splitting a model needs torch {oldest} to {newest}, but this is {torch.__version__}",
            hint="install one of those, or make the stages by hand for `Pipeline.from_stages`",
        )


def own_name(name: str) -> str:
    """Without what compiling adds."""
    return name.replace(f"{COMPILED_CHILD}.", "")


def by_own_names(state: Mapping[str, Any]) -> dict[str, Any]:
    return {own_name(key): value for key, value in state.items()}


def uncompiled(model: nn.Module) -> Any:
    return getattr(model, COMPILED_CHILD, model)


def signature_of(module: nn.Module) -> inspect.Signature:
    """Of its own `forward`. That of a compiled module takes anything."""
    return inspect.signature(uncompiled(module).forward)


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """Runs the module's hooks and `forward`."""
    return module._call_impl


def global_hooks() -> dict[str, Any]:
    """Those that run around every module's `forward`, as roots of the model's state."""
    names = ("_global_forward_pre_hooks", "_global_forward_hooks")
    return {f"model.<torch>.{name}": getattr(nn.modules.module, name) for name in names}


def child_names(module: nn.Module) -> list[str]:
    """In order, and with a child that is there twice under both names."""
    return list(module._modules)


def version(tensor: torch.Tensor) -> int:
    """Goes up with each change in place, except through `data`."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, number: int) -> None:
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))


def hooks_of(tensor: torch.Tensor) -> tuple[Any, Any]:
    """The dicts of those that change its gradient, and of those that run once it has one."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def as_subclass(kind: type[torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    return torch.Tensor._make_subclass(kind, tensor)


def no_function_modes() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


@contextmanager
def cpu_allocations(sizes: list[int]) -> Iterator[None]:
    """Adds the bytes that this thread takes and frees within it. torch's newer profiler prints."""
    if torch.autograd._profiler_enabled():
        yield
        return
    kinds = torch._C._profiler
    flags = (False, True, False, False, False)
    config = kinds.ProfilerConfig(kinds.ProfilerState.CPU, *flags, kinds._ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(config)
    try:
        yield
    finally:
        events = (one for thread in torch.autograd._disable_profiler_legacy() for one in thread)
        sizes += (one.cpu_memory_usage() for one in events if one.kind() == "memory_alloc")


def saved_by(node: Any) -> list[torch.Tensor]:
    """The tensors that a node of a graph keeps, without computing a checkpoint again."""
    found: list[torch.Tensor] = []
    kind: Any = type(node)
    for name in _saving_attributes(kind):
        saved = getattr(node, name)
        for one in saved if isinstance(saved, tuple) else (saved,):
            if isinstance(data := getattr(one, "data", None), torch.Tensor):
                found.append(data)
            elif data is not None:
                found += _checkpoint_inputs(one.unpack_hook)
    return found


@cache
def _saving_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _checkpoint_inputs(unpack: Any) -> list[torch.Tensor]:
    cells = getattr(unpack, "__closure__", None) or ()
    frame = next(
        (one.cell_contents for one in cells if hasattr(one.cell_contents, "weak_holders")), None
    )
    if (saver := getattr(frame, "input_saver", None)) is not None:
        # Older releases keep them in a node of their own.
        return saved_by(saver.grad_fn)
    saved = (getattr(one, "data", None) for one in getattr(frame, "saved_args", ()))
    return [one for one in saved if isinstance(one, torch.Tensor)]


def push_mode(mode: Any) -> None:
    torch._C._push_on_torch_function_stack(mode)


def pop_mode() -> Any:
    return torch._C._pop_torch_function_stack()


class Eager:
    """From now until `off`, nothing runs compiled. As `set_stance`, which takes far longer."""

    def __init__(self) -> None:
        self._frames, self._eager = _eager_stance()
        self._before = self._frames._stance
        self.on()

    def on(self) -> None:
        self._frames._stance = self._eager

    def off(self) -> None:
        self._frames._stance = self._before


def is_eager() -> bool:
    return _eager_stance()[0]._stance.stance == "force_eager"


@cache
def _eager_stance() -> tuple[Any, Any]:
    from torch._dynamo import eval_frame

    return eval_frame, eval_frame.DynamoStance("force_eager")


def run_backward(roots: Sequence[Any], gradients: Sequence[torch.Tensor]) -> None:
    """`torch.autograd.backward`, less checks that the engine makes again."""
    torch.autograd.graph._engine_run_backward(
        tuple(roots),
        tuple(gradients),
        False,
        False,
        (),
        allow_unreachable=True,
        accumulate_grad=True,
    )


def holders(tensors: Mapping[int, torch.Tensor], key: int) -> int:
    """How many Python references there are to `tensors[key]`, apart from the mapping's own.

    Weak references cannot tell, because autograd keeps the Python objects of its saved tensors
    alive. Reference counts can, once autograd's share is known.
    """
    alone, autograd = _own_references()
    references = _references(tensors, key) - alone
    return references - autograd if tensors[key]._use_count() > 1 else references


def _references(tensors: Mapping[int, torch.Tensor], key: int) -> int:
    return sys.getrefcount(tensors[key])


@cache
def _own_references() -> tuple[int, int]:
    hooks = _pop_saved_tensor_hooks()
    with torch._C.DisableTorchFunction(), torch.inference_mode(False), torch.enable_grad():
        tensors = {0: torch.ones(1, device="cpu", requires_grad=True)}
        alone = _references(tensors, 0)
        saver = tensors[0].sin()
        saved = _references(tensors, 0)
        del saver
    _push_saved_tensor_hooks(hooks)
    return alone, saved - alone


def checkpoints() -> list[Any]:
    """Something that stands for each activation checkpoint that the current call lies within."""
    hooks = _pop_saved_tensor_hooks()
    _push_saved_tensor_hooks(hooks)
    return [pack for pack, _ in hooks if getattr(pack, "__module__", "").endswith(".checkpoint")]


def _pop_saved_tensor_hooks() -> list[Any]:
    """torch shows only the top of this stack."""
    hooks = []
    while (top := torch._C._autograd._top_saved_tensors_default_hooks(True)) is not None:
        hooks.append(top)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    return hooks


def _push_saved_tensor_hooks(hooks: list[Any]) -> None:
    for pack, unpack in reversed(hooks):
        torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def within_transform() -> bool:
    """Whether this is within `vmap` or another transform of `torch.func`."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def is_transform_code(frame: Any) -> bool:
    return frame.f_globals.get("__name__", "").startswith("torch._functorch")


def untransformed(tensor: torch.Tensor) -> torch.Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def flatten(value: Any) -> tuple[list[Any], str] | None:
    """The parts of an object whose class has told torch its structure, and that structure."""
    tree = torch.utils._pytree
    try:
        parts, structure = tree.tree_flatten(value, is_leaf=lambda inner: inner is not value)
        described = tree.treespec_dumps(structure)
        same = not structure.is_leaf() and tree.treespec_loads(described) == structure
    except Exception:
        return None
    return (parts, described) if same else None


def unflatten(parts: list[Any], structure: str) -> Any:
    tree = torch.utils._pytree
    return tree.tree_unflatten(parts, tree.treespec_loads(structure))


def compiler_of(function: Any) -> Callable[[Any], Any] | None:
    """If `function` came from `torch.compile`: what compiles another with the same settings."""
    code = getattr(function := getattr(function, "__func__", function), "__code__", None)
    if code is None or code.co_name != "compile_wrapper":
        return None
    return function.__closure__[code.co_freevars.index("self")].cell_contents


def compiled_graphs() -> int:
    """How many the compiler has made in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def agree_on_overflow(scaler: Any, anywhere: Callable[[Any, bool], bool]) -> ExitStack:
    """Until the result is closed, `anywhere(optimizer, found_here)` decides on skipping a step."""

    def unscale(optimizer: Any, inverse: Any, found: torch.Tensor, *rest: Any) -> Any:
        by_device = type(scaler)._unscale_grads_(scaler, optimizer, inverse, found, *rest)
        overflowed = anywhere(optimizer, any(map(bool, by_device.values())))
        return {found.device: torch.full_like(found, overflowed)}

    undo = ExitStack()
    scaler._unscale_grads_ = unscale
    undo.callback(vars(scaler).pop, "_unscale_grads_", None)
    return undo


@cache
def before_clipping(check: Callable[[list[torch.Tensor]], None]) -> None:
    """From now on, `check` sees the parameters that torch's `clip_grad_norm_` is about to clip.

    That function looks this name up in each call, however it was imported itself.
    """

    def checked(parameters: list[torch.Tensor], *args: Any, **kwargs: Any) -> None:
        check(parameters)
        torch.nn.utils.clip_grads_with_norm_(parameters, *args, **kwargs)

    torch.nn.utils.clip_grad._clip_grads_with_norm_ = checked
