"""Every private API of torch that the instruments use. `tests/places/test_internals.py` checks each claim."""

import contextlib
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.fx.traceback
import torch.utils._device
from torch import Tensor

from gradblame.instrument.heap import live_objects

Node = Any
"""A node of the autograd graph. torch makes a class for each kind at run time."""
_F = TypeVar("_F", bound=Callable[..., Any])
_C: Any = torch._C
_FRAMES: Any = getattr(getattr(_C, "_dynamo", None), "eval_frame", None)

TORCH_FOLDER = os.path.dirname(os.path.abspath(torch.__file__))
STEP_FILES = frozenset(
    os.path.join(TORCH_FOLDER, "optim", name)
    for name in os.listdir(os.path.join(TORCH_FOLDER, "optim"))
    if name not in ("optimizer.py", "lbfgs.py", "swa_utils.py")
)
"""A step of torch's own optimizers counts as one write. `zero_grad` and L-BFGS's probes are left out."""
OPTIMIZER_FILES = STEP_FILES | {os.path.join(TORCH_FOLDER, "optim", "optimizer.py")}
MODULE_PATH = torch.nn.Module.__init__.__code__.co_filename
ENGINE_ENTRY = "_engine_run_backward"
"""`backward` and `grad` both call this attribute of `torch.autograd`, with the same leading arguments."""
DYNAMO_MODULE, DYNAMO_HOOKS = "torch._dynamo.eval_frame", "enter_exit_hooks"
DYNAMO_CONTEXTS = ("OptimizeContext", "RunOnlyContext")
"""Each compiled function has such a context. It calls the context's hooks from a frame that has its `args`
and `kwargs`, before dynamo takes over, and afterwards it calls what they returned."""
LAZY_DEVICES = frozenset({"meta", "xla", "lazy", "ipu"})
"""They hold no values, or a read would split the program that they are compiling. Every other is eager."""
VARIABLE_CLASS: type = type(torch.autograd.Variable)


class Need(NamedTuple):
    """What is lost on a torch that lacks some API."""

    kinds: tuple[str, ...]
    bars_mode: bool = False
    """No function mode may be used."""
    bars_checks: bool = False
    """The checks for these kinds could go wrong, so they must not run."""


_BY_OPERATION = ("graph-cut", "untracked-write", "discarded-result", "non-finite", "wasted-graph")
_BY_STEP = ("stale-gradient", "lost-gradient", "idle-parameter")
_SILENT = (*_BY_OPERATION, *_BY_STEP, "graph-growth")
_FOR_WRITES, _FOR_MODE = Need(("saved-tensor-modified",)), Need(_BY_OPERATION, bars_mode=True)
_FOR_CHECKS = Need(_SILENT, bars_mode=True, bars_checks=True)
_FOR_BACKWARD = Need(("saved-tensor-modified", "graph-freed", *_SILENT), bars_mode=True, bars_checks=True)
NEEDS: dict[str, Need] = {}
MISSING: dict[str, Need] = {}


def _optional(path: str, need: Need, fallback: Any = None) -> Any:
    NEEDS[path] = need
    try:
        return reduce(getattr, path.split(".")[1:], torch)
    except AttributeError:
        MISSING[path] = need
        return fallback


HAS_ENGINE_ENTRY = bool(_optional(f"torch.autograd.{ENGINE_ENTRY}", _FOR_BACKWARD))
HAS_TRACES = bool(_optional("torch.fx.traceback.format_stack", _FOR_BACKWARD))
OPTIMIZER_SETUP = "_patch_step_function"
"""The base class calls this method from `__setstate__`, which is all that an unpickled optimizer runs."""
HAS_OPTIMIZER_SETUP = bool(
    _optional(f"torch.optim.Optimizer.{OPTIMIZER_SETUP}", Need(("idle-parameter",), bars_checks=True))
)
_SCRIPT_NEED = Need((*_FOR_WRITES.kinds, *_BY_OPERATION), bars_mode=True)
_script_table = _optional("torch.jit._builtins._get_builtin_table", _SCRIPT_NEED)
_script_name = _optional("torch.jit._builtins._find_builtin", _SCRIPT_NEED)
MAY_WRAP = bool(_script_table and _script_name)
"""A wrapper that TorchScript is not told of would stop a model from being scripted."""
FORWARDING_HOME = _optional("torch._VF", _FOR_WRITES)
"""It has no names of its own, and hands out the builtins that `torch` has."""
FUNCTION_HOMES: tuple[Any, ...] = tuple(
    filter(None, (torch, torch.nn.functional, _optional("torch._C._nn", _FOR_WRITES), FORWARDING_HOME))
)
"""Modules through which in-place functions are called. Each binds its own names."""

_FOR_RANDOMNESS = Need(("repeated-randomness",))
_LOADER_PARTS = [
    _optional(f"torch.utils.data.dataloader.{path}", Need(("repeated-randomness", "non-finite")))
    for path in (
        "_BaseDataLoaderIter._next_index",
        "_BaseDataLoaderIter._reset",
        "_BaseDataLoaderIter._next_data",
        "_SingleProcessDataLoaderIter",
        "_MultiProcessingDataLoaderIter",
    )
]
HAS_LOADER_ITERATORS = all(_LOADER_PARTS)
BASE_FETCHER: type | None = _optional("torch.utils.data._utils.fetch._BaseDatasetFetcher", _FOR_RANDOMNESS)
SEED_HOOK = "_seed_custom_device"
"""`manual_seed` calls this name of `torch.random` with the seed. It is itself left alone, since dynamo and
TorchScript know it by its identity."""
HAS_SEED_HOOK = bool(_optional(f"torch.random.{SEED_HOOK}", _FOR_RANDOMNESS))

no_torch_function = _optional("torch._C.DisableTorchFunction", _FOR_CHECKS, contextlib.nullcontext)
overrides_torch_function: Callable[[Tensor], bool] = _optional(
    "torch._C._has_torch_function_unary", Need(()), lambda tensor: True
)
any_overrides: Callable[[Sequence[Any]], bool] = _optional(
    "torch._C._has_torch_function", Need(()), lambda tensors: True
)
mode_count: Callable[[], int] = _optional("torch._C._len_torch_function_stack", _FOR_MODE, int)
mode_at: Callable[[int], object] = _optional("torch._C._get_function_stack_at", _FOR_MODE, lambda index: None)
push_mode: Callable[[object], None] = _optional("torch._C._push_on_torch_function_stack", _FOR_MODE)
pop_mode: Callable[[], object] = _optional("torch._C._pop_torch_function_stack", _FOR_MODE)
DEVICE_MODE: type | None = _optional("torch.utils._device.DeviceContext", _FOR_MODE)
"""`set_default_device` enters and leaves one, which then insists on being at the bottom of the stack."""
_graph_task = _optional("torch._C._current_graph_task_id", _FOR_CHECKS, lambda: -1)
_is_forward_mode_on = _optional("torch._C._is_fwd_grad_enabled", _FOR_MODE, lambda: True)
_is_in_functorch = _optional("torch._C._are_functorch_transforms_active", _FOR_CHECKS, bool)
dispatch_modes: Callable[[], int] = _optional("torch._C._len_torch_dispatch_stack", _FOR_CHECKS, int)
_is_tracing = _optional("torch._C._is_tracing", _FOR_CHECKS, bool)
_creation_meta = _optional("torch._C._autograd._get_creation_meta", Need(("view-modified",)))
_FUNCTION_NODE = _optional("torch._C._FunctionBase", _FOR_WRITES, ())
LEAF_NODE = _optional("torch._C._functions.AccumulateGrad", _FOR_CHECKS)
each_norm: Callable[..., Sequence[Tensor]] = _optional(
    "torch._foreach_norm", Need(()), lambda tensors, order=2: [t.norm(order) for t in tensors]
)
sequence_number: Callable[[], int] = _optional("torch._C._autograd._get_sequence_nr", Need(()), int)
"""What this thread's next node will give for `node._sequence_nr()`. A leaf's node takes no number."""
HAS_SEQUENCE_NUMBERS = sequence_number is not int
_VERSION = operator.attrgetter("_version")
item_of: Callable[[Tensor], float] = Tensor.item
"""Bound before any spy is in the way."""
is_compiling: Callable[[], bool] = torch.compiler.is_dynamo_compiling
dynamo_callback: Callable[[], object] = getattr(_FRAMES, "get_eval_frame_callback", bool)
"""Not None or False in code that dynamo has handed back to Python, and whose calls it would compile."""


def cached_by_class(function: _F) -> _F:
    """`functools.cache`, with the function's own signature: mypy does not take a class for hashable."""
    return cast(_F, cache(function))


class _Thread(threading.local):
    """Where this thread is."""

    is_unwatched = False
    is_in_mode = False
    """Our function mode is handling a call, so torch has taken it off the stack and will put it back."""
    compiled_calls = 0
    """How many are under way, one inside the other."""
    is_guest = False
    """It is not the thread that trains, and has our function mode since it builds a graph in an audit."""
    farewell: object = None
    """Dies as the thread ends."""


this_thread = _Thread()


class unwatched:
    """Calls to torch inside are not recorded, and no mode or subclass sees them.

    With `on_fault`, an exception goes to that function and no further.
    """

    __slots__ = ("_before", "_switch", "on_fault")

    def __init__(self, on_fault: Callable[[Exception], None] | None = None) -> None:
        self.on_fault = on_fault

    def __enter__(self) -> None:
        self._before, this_thread.is_unwatched = this_thread.is_unwatched, True
        self._switch = no_torch_function()
        self._switch.__enter__()

    def __exit__(self, kind: object, fault: BaseException | None, traceback: object) -> bool | None:
        self._switch.__exit__(None, None, None)
        this_thread.is_unwatched = self._before
        if fault is None or self.on_fault is None or not isinstance(fault, Exception):
            return None
        self.on_fault(fault)
        return True


def never_compiled(function: _F) -> _F:
    """Keep dynamo out of a function, and out of what it calls, when compiled code calls it eagerly."""
    _skip(function.__code__)
    return function


def _skip(code: CodeType) -> None:
    if hasattr(_FRAMES, "set_code_exec_strategy"):
        skip = _FRAMES._FrameAction.SKIP
        _FRAMES.set_code_exec_strategy(code, _FRAMES._FrameExecStrategy(skip, skip))
    elif hasattr(_FRAMES, "skip_code"):
        _FRAMES.skip_code(code)


@cache
def never_compile_package(package: str) -> None:
    """A finaliser can run anywhere, and before torch 2.7 `never_compiled` does not reach what is called."""
    functions = live_objects(FunctionType)
    codes = [f.__code__ for f in functions if str(f.__globals__.get("__name__")).startswith(f"{package}.")]
    for code in codes:
        _skip(code)
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def script_like(wrapper: object, original: object) -> Callable[[], object]:
    """TorchScript knows builtins by `id`. Have it take the wrapper for the original. Returns the undo."""
    table, name = _script_table(), _script_name(original)
    if name is not None:
        table[id(wrapper)] = name
    return lambda: table.pop(id(wrapper), None)


def has_dynamo_hooks(dynamo: object) -> bool:
    contexts: list[Any] = [getattr(dynamo, name, None) for name in DYNAMO_CONTEXTS]
    return all(contexts) and DYNAMO_HOOKS in contexts[0].__base__.__init__.__code__.co_names


def is_backward_compiled() -> bool:
    return getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)


def is_in_backward() -> bool:
    return bool(_graph_task() != -1)


def is_in_function() -> bool:
    """Whether a custom Function's `forward` is running: it alone turns forward-mode gradients off."""
    return not _is_forward_mode_on() and not torch.is_inference_mode_enabled()


def is_transformed() -> bool:
    """Under `torch.func`, a tracer or a dispatch mode, tensors are not what they seem."""
    return bool(_is_in_functorch() or dispatch_modes() or _is_tracing() or is_capturing())


def is_capturing() -> bool:
    """Reading a value while a CUDA graph is being captured would end the capture with an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def stream_of(device: torch.device) -> Any:
    """This thread's current stream. None on a device that has none."""
    current = getattr(getattr(torch, device.type, None), "current_stream", None)
    return current(device) if current else None


@cached_by_class
def is_plain(kind: type) -> bool:
    """Whether tensors of this class hold their own data, unlike FakeTensor or DTensor."""
    is_lazy = issubclass(kind, torch.nn.parameter.UninitializedTensorMixin)  # type: ignore[attr-defined]
    return issubclass(kind, Tensor) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__ and not is_lazy


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """The same object for as long as the memory lives. Sparse, mkldnn and vmap tensors have none."""
    try:
        return tensor.untyped_storage() if type(tensor) is Tensor or is_plain(type(tensor)) else None
    except RuntimeError:
        return None


def is_readable(tensor: Tensor) -> bool:
    is_ordinary = is_plain(type(tensor)) and tensor.layout is torch.strided and not tensor.is_nested
    return (
        is_ordinary
        and (tensor.is_cpu or tensor.device.type not in LAZY_DEVICES)
        and not tensor.is_quantized
        and tensor.numel() > 0
        and storage_of(tensor) is not None
    )


def version_of(tensor: Tensor) -> int:
    """How often autograd has seen it written. -1 for an inference tensor, which keeps no count."""
    return -1 if tensor.is_inference() else tensor._version


def versions_of(tensors: list[Tensor]) -> list[int]:
    """No mode or subclass sees this."""
    try:
        if not any_overrides(tensors):
            return list(map(_VERSION, tensors))
    except RuntimeError:
        pass
    with no_torch_function():
        return [version_of(tensor) for tensor in tensors]


def base_of(tensor: Tensor) -> Tensor:
    base = tensor._base
    return tensor if base is None else base


def is_restricted_view(tensor: Tensor) -> bool:
    """A view that autograd may refuse to write: one of several, or made under no_grad or in a Function."""
    try:
        return bool(_creation_meta and tensor._base is not None and _creation_meta(tensor).value != 0)
    except RuntimeError:
        return False


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or getattr(tensor, "_post_accumulate_grad_hooks", None))


def is_function_node(node: Node) -> bool:
    return isinstance(node, _FUNCTION_NODE)


def names_in_backward(node: Node) -> tuple[str, ...]:
    """The attributes and globals that a custom Function's backward mentions."""
    function = getattr(getattr(type(node), "_forward_cls", None), "backward", None)
    function = getattr(function, "__wrapped__", function)
    return tuple(getattr(getattr(function, "__code__", None), "co_names", ()))


def leaf_of(node: Node) -> Tensor | None:
    return node.variable if type(node) is LEAF_NODE else None


@cached_by_class
def saved_slots(kind: type) -> tuple[str, ...]:
    """What nodes of this class save: `self`, `other`, `result`, `weight`. A Function has `tensors`."""
    return tuple(name.removeprefix("_raw_saved_") for name in dir(kind) if name.startswith("_raw_saved_"))


def peek_saved(node: Node, slot: str) -> list[Tensor] | None:
    """The saved tensors, unchecked. None where torch is too old to show them.

    A value that a hook has packed is left out, since unpacking it may rerun a checkpoint.
    """
    try:
        raw = getattr(node, "_raw_saved_" + slot)
    except RuntimeError:  # A list of tensors that backward has freed.
        return []
    entries = [entry for entry in (raw if isinstance(raw, tuple) else (raw,)) if entry is not None]
    if entries and not hasattr(entries[0], "unpack_hook"):
        return None
    values = [entry.data for entry in entries if entry.unpack_hook is None]
    return [value for value in values if isinstance(value, Tensor)]


def unpack_saved(node: Node, slot: str) -> list[Tensor]:
    """The saved tensors as backward would get them. Raises what backward would raise."""
    value = node.saved_tensors if is_function_node(node) else getattr(node, "_saved_" + slot)
    return [entry for entry in (value if isinstance(value, tuple) else (value,)) if isinstance(entry, Tensor)]


def seize_stale(node: Node, slot: str, complaint: str) -> list[Tensor]:
    """The tensors of a slot that can only raise `complaint`, where `peek_saved` cannot show them.

    A pack hook is handed the tensor unchecked. It cannot be removed, and it turns the version check
    off, so the unpack hook raises in that check's place.
    """

    def refuse(packed: object) -> Tensor:
        raise RuntimeError(complaint)

    key = f"gradblame_{slot}"
    if key not in node.metadata:
        seized: list[Tensor] = []
        node.metadata[key] = seized
        raw = getattr(node, "_raw_saved_" + slot)
        for entry in raw if isinstance(raw, tuple) else (raw,):
            with contextlib.suppress(RuntimeError, AttributeError):  # A slot may hold None.
                entry.register_hooks(seized.append, refuse)
    return list(node.metadata[key])


def saved_setting(node: Node, name: str) -> object:
    """A saved argument that is no tensor, such as `exponent` or `training`."""
    return None if name in saved_slots(type(node)) else getattr(node, "_saved_" + name, None)


def module_contents(module: torch.nn.Module) -> Iterator[tuple[str, object]]:
    """Parameters, buffers and submodules by name, without running any of the user's code."""
    attributes = vars(module)
    for table in ("_parameters", "_buffers", "_modules"):
        if isinstance(attributes.get(table), dict):
            yield from list(attributes[table].items())


def tensor_attribute(name: str) -> Any:
    """The descriptor behind a method or property of tensors, or None."""
    return next((vars(kind)[name] for kind in Tensor.__mro__ if name in vars(kind)), None)


def is_raw_operator(function: object) -> bool:
    """An operator called through `torch.ops`, whose name does not tell what it writes."""
    return isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def on_optimizer_step(before: Callable[..., None], after: Callable[..., None]) -> Callable[[], None]:
    """Hooks for every optimizer. `torch.optim` hides the module that offers them. Returns the undo."""
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    handles = (register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after))

    def undo() -> None:
        for handle in handles:
            handle.remove()

    return undo


def reduced_parameters(wrapper: object) -> list[tuple[str, Tensor]]:
    """What a DistributedDataParallel averages, in the order of the indices in its errors."""
    if not isinstance(wrapper, torch.nn.parallel.DistributedDataParallel):
        return []
    ignored = getattr(wrapper, "parameters_to_ignore", ())
    return [(n, p) for n, p in wrapper.module.named_parameters() if p.requires_grad and n not in ignored]


def broadcast_buffers(wrapper: object) -> list[tuple[str, Tensor]]:
    """What a DistributedDataParallel overwrites, from C++, in each forward pass. Later versions hide that."""
    if not isinstance(wrapper, torch.nn.parallel.DistributedDataParallel) or not wrapper.broadcast_buffers:
        return []
    names = getattr(getattr(getattr(wrapper, "_sync_buffers", None), "__code__", None), "co_names", None)
    is_counted = names is not None and "_unsafe_preserve_version_counter" not in names
    return list(wrapper.module.named_buffers()) if is_counted else []
