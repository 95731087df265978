"""The function mode through which an audit sees each operation."""

import sys
from collections.abc import Callable
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradblame.inplace import FLAG_SETTERS, is_write
from gradblame.instrument import internals, statistics
from gradblame.instrument.arguments import LiveOperation, plain, tensors_in
from gradblame.instrument.core import Core
from gradblame.instrument.errors import Errors
from gradblame.instrument.grad_mode import GradMode
from gradblame.instrument.internals import is_compiling, never_compiled, no_torch_function, this_thread
from gradblame.instrument.journal import LONGEST_BATCH
from gradblame.instrument.marks import Mark
from gradblame.instrument.non_finite import entries
from gradblame.instrument.own_frames import call_from, without_our_frames
from gradblame.instrument.python_numbers import PythonNumbers
from gradblame.instrument.repeats import Repeats
from gradblame.instrument.writes import Writes
from gradblame.trace.calls import Call
from gradblame.trace.events.leaves import GradientSet
from gradblame.trace.events.operations import COMPILED, ESCAPES, GATHERS, BadResult, Operation, Statistic
from gradblame.trace.tensors import Value

MOST_REMEMBERED = 50_000
"""Functions and calls. A program that keeps making new ones must not fill the memory with them."""
_PROPERTIES = frozenset({"data", "grad", "T", "mT", "H", "mH", "real", "imag"})
_SETTERS = frozenset({"data", "grad", "real", "imag", "requires_grad"})
_NOT_OPERATIONS = frozenset({
    "backward", "grad", "__repr__", "__format__", "__deepcopy__", "__reduce_ex__", "_is_all_true",
})  # fmt: skip
_QUESTIONS = frozenset({
    Tensor.dim, Tensor.size, Tensor.numel, Tensor.is_floating_point, Tensor.is_complex,
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")),
})  # fmt: skip
"""They make no tensor and give no warning, and they are common."""
_UNFILLED = frozenset(
    {"empty", "empty_like", "empty_strided", "new_empty", "new", "resize_", "grad", "data="}
)
"""Their results hold whatever was in the memory, or were computed elsewhere."""
_HANDOVER = torch.overrides.handle_torch_function.__code__
_DETOUR_FRAMES = 4
"""What a function mode puts between a function of torch's and its caller."""
_UNHEARD = (torch.optim.__path__[0], torch.distributions.constraints.__file__)
"""A step is one event, and a distribution's checks of its arguments feed nothing."""
_USUAL = frozenset({Tensor, torch.nn.Parameter})
_NO_ARGUMENTS: dict[str, Any] = {}
_REQUIRES_GRAD, _IS_FINITE = attrgetter("requires_grad"), attrgetter("is_finite")


def _are_plain(tensors: list[Tensor]) -> bool:
    return _USUAL.issuperset(map(type, tensors)) or all(map(internals.is_plain, map(type, tensors)))


class _Mode(TorchFunctionMode):
    """Shows each call to `Operations`, and makes it as if from the program's own line."""

    def __init__(self, operations: "Operations") -> None:
        self.operations = operations

    @never_compiled
    def __torch_function__(
        self, function: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if is_compiling():
            return function(*args, **(kwargs or {}))
        if len(args) == 1 and type(args[0]) is Tensor and not kwargs:
            try:
                if function in _QUESTIONS:
                    return function(args[0])
            except (
                RuntimeError,
                TypeError,
            ):  # A nested tensor has no shape, and a callable may have no hash.
                pass
        operations, kwargs = self.operations, kwargs or _NO_ARGUMENTS
        try:
            caller = sys._getframe(1)
        except ValueError:  # A hook that is a builtin, in a thread of the engine's.
            return function(*args, **kwargs)
        if caller.f_code is _HANDOVER:
            caller = caller.f_back.f_back or caller  # type: ignore[union-attr]
            if kwargs.get("_stacklevel", 0) > 3:  # The softmax family warns from above its caller.
                kwargs = {**kwargs, "_stacklevel": kwargs["_stacklevel"] + _DETOUR_FRAMES}
        was_in_mode, this_thread.is_in_mode = this_thread.is_in_mode, True
        try:
            live = None
            if operations.schedule.is_recording:
                live = operations.before(function, args, kwargs, caller)
            elif this_thread.is_guest:
                operations.core.modes.leave_soon()
            try:
                result = call_from(caller)(function, args, kwargs)
            except Exception as error:
                error.__traceback__ = without_our_frames(error.__traceback__)
                operations.failed(error, (*args, *kwargs.values()), caller)
                raise
            if live is not None:
                operations.after(live, result)
            return result
        finally:
            this_thread.is_in_mode = was_in_mode


class Operations:
    """Turns each call of an audit into an event."""

    def __init__(
        self, core: Core, errors: Errors, writes: Writes, grad_mode: GradMode, numbers: PythonNumbers
    ) -> None:
        self.core, self.schedule = core, core.schedule
        self.errors, self.writes, self.grad_mode, self.numbers = errors, writes, grad_mode, numbers
        self.before_writes: list[Callable[[LiveOperation], None]] = []
        self.after_each: list[Callable[[LiveOperation], None]] = []
        """Other instruments, which need the tensors themselves."""
        self.newest: Mark | None = None
        """That of the newest node, whichever operation made it."""
        self._repeats = Repeats(core)
        self._names: dict[object, tuple[str, bool]] = {}
        self._statistics: dict[tuple[str, Call], frozenset[Statistic]] = {}

    def install(self) -> None:
        self.core.modes.install(_Mode(self), self.core.patches)
        self.schedule.on_open.append(self._audit_begins)
        self.schedule.on_close.append(self._audit_ends)

    def _audit_begins(self) -> None:
        self.core.marks.listener = self._node_made

    def _audit_ends(self) -> None:
        self.core.marks.listener = self.newest = None

    def _node_made(self, mark: Mark) -> None:
        self.newest = mark
        if not self.schedule.is_recording:
            self.schedule.resume()
            self.core.modes.sync()
        if mark.code is not None or mark.above is not self.core.calls.root:
            self.core.modes.join()

    def failed(self, error: Exception, arguments: tuple[Any, ...], caller: FrameType) -> None:
        self.errors.operation_failed(error, tensors_in(arguments), self.core.calls.at(caller))

    def constructed(self, name: str, data: Tensor, result: Tensor, caller: FrameType) -> None:
        """For constructors that torch shows to no mode."""
        if self.schedule.is_recording:
            self.after(LiveOperation(name, (data,), _NO_ARGUMENTS, caller, False), result)

    def before(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType
    ) -> LiveOperation | None:
        try:
            name, writes = self._names.get(function) or self._name(function)
            if name == "grad=":
                self._gradient_set(args[0], args[1], caller)
                return None
            if name == "requires_grad=":
                self._flag_set(args[0], args[1], caller)
                return None
            if not name or caller.f_code.co_filename.startswith(_UNHEARD):
                return None
            writes = writes or "out" in kwargs or kwargs.get("inplace") is True
            live = LiveOperation(name, args, kwargs, caller, writes)
            live.function = function
            if writes or name == "batch_norm":
                with internals.unwatched():
                    if not self._prepare(live):
                        return None
                    live.versions = [internals.version_of(tensor) for tensor in live.inputs]
                    for listener in self.before_writes:
                        listener(live)
            return live
        except Exception as fault:
            self.core.fail(fault)
            return None

    def after(self, live: LiveOperation, result: object) -> None:
        if isinstance(result, Tensor):
            outputs = [result]
        elif isinstance(result, tuple | list) and live.name != "tolist":
            outputs = tensors_in(result)
        else:
            outputs = tensors_in(live.args[:1]) if live.writes or live.name in GATHERS else []
        if not outputs and live.name not in ESCAPES and live.name not in ("grad", COMPILED):
            return
        was_unwatched, this_thread.is_unwatched = this_thread.is_unwatched, True
        try:
            with no_torch_function():
                is_ready = not was_unwatched and (live.ordinal or self._prepare(live))
                if is_ready and _are_plain(outputs) and not self._repeats.is_repeat(live, outputs):
                    self._emit(live, outputs, result)
        except Exception as fault:
            self.core.fail(fault)
        finally:
            this_thread.is_unwatched = was_unwatched

    def _name(self, function: Any) -> tuple[str, bool]:
        """The operation's name, empty if it is no operation, and whether it may change a tensor."""
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            attribute = getattr(function.__self__, "__name__", "")
            is_wanted = attribute in (_PROPERTIES if name == "__get__" else _SETTERS)
            entry = (attribute + "=" * (name == "__set__") if is_wanted else "", name == "__set__")
        else:
            writes = is_write(name) or name in FLAG_SETTERS or internals.is_raw_operator(function)
            entry = ("" if name in _NOT_OPERATIONS else name, writes)
        if len(self._names) < MOST_REMEMBERED:
            self._names[function] = entry
        return entry

    def _gradient_set(self, leaf: Tensor, gradient: Tensor | None, caller: FrameType) -> None:
        """That of a Parameter has been seen by its `__setattr__`."""
        core = self.core
        with internals.unwatched():
            number = 0 if isinstance(leaf, torch.nn.Parameter) else core.leaves.known(leaf)
            if number and leaf.is_leaf and (gradient is None or gradient is not leaf.grad):
                call = core.calls.at(caller)
                core.journal.emit(GradientSet(core.clock.tick(), number, call, gradient is None, True))

    def _flag_set(self, tensor: Tensor, flag: object, caller: FrameType) -> None:
        """It makes a leaf, as `requires_grad_()` does. A Parameter's `__setattr__` has seen its own."""
        with internals.unwatched():
            if flag is True and type(tensor) is Tensor and not tensor.requires_grad:
                self.core.leaves.made(tensor, self.core.calls.at(caller))

    def _prepare(self, live: LiveOperation) -> bool:
        if internals.is_transformed() or internals.is_in_backward():
            return False
        core, kwargs = self.core, live.kwargs
        inputs = live.inputs = tensors_in((*live.args, *kwargs.values()) if kwargs else live.args)
        if not _are_plain(inputs):
            return False
        live.call = core.calls.link_at(live.caller).call
        live.escapes, live.adopted = self.numbers.entering(live)
        live.values = tuple(map(core.values.of, inputs))
        live.ordinal = core.clock.tick()
        return True

    def _emit(self, live: LiveOperation, outputs: list[Tensor], result: object) -> None:
        core, name, call, kwargs = self.core, live.name, live.call, live.kwargs
        for tensor, version in zip(live.inputs, live.versions, strict=False) if live.versions else ():
            if internals.version_of(tensor) != version:
                self.writes.seen_in_audit(tensor, "out" if "out" in kwargs else name, call, version)
        if "requires_grad" in kwargs and outputs and outputs[0].requires_grad and outputs[0].is_leaf:
            core.leaves.made(outputs[0], call)
        wanted = self._wanted(name, call, bool(outputs))
        is_measured = len(wanted) > (is_suspect := "finite" in wanted)
        values, bad = self._results(live, outputs, is_suspect)
        grad_mode, switch = self.grad_mode.now(call, live.caller)
        live.has_graph = grad_mode == "on" and any(map(_REQUIRES_GRAD, values))
        fields = (
            live.ordinal,
            core.clock.forward_step,
            name,
            call,
            live.values,
            values,
            tuple(map(plain, live.args)),
            {key: plain(value) for key, value in kwargs.items()} if kwargs else _NO_ARGUMENTS,
            live.writes,
            live.has_graph,
            grad_mode,
            switch,
            live.escapes,
            live.adopted,
            statistics.measure(core.readings, wanted, name, live.inputs, outputs) if is_measured else None,
            bad,
        )
        core.journal.emit(tuple.__new__(Operation, fields))
        self._repeats.recorded(live, values, is_suspect)
        if name in ESCAPES:
            self.numbers.left(live, result)
        live.outputs = outputs
        for listener in self.after_each:
            listener(live)
        self.schedule.count(live.has_graph, values[0].size if values else 0)
        if len(core.journal.pending) > LONGEST_BATCH:
            core.journal.tell()

    def _wanted(self, name: str, call: Call, makes_tensor: bool) -> frozenset[Statistic]:
        wanted = self._statistics.get((name, call))
        if wanted is None:
            if len(self._statistics) > MOST_REMEMBERED:
                self._statistics.clear()
            wanted = self._statistics[name, call] = self.core.needs.statistics(name, call)
            if makes_tensor:
                self.numbers.made_tensor(call)
        return wanted

    def _results(
        self, live: LiveOperation, outputs: list[Tensor], is_suspect: bool
    ) -> tuple[tuple[Value, ...], BadResult | None]:
        """What is made from a bad value is always looked at. On a device nothing is: the host would wait."""
        values, bad = [], None
        has_bad_input = not all(map(_IS_FINITE, live.values))
        looks = (is_suspect or has_bad_input) and live.name not in _UNFILLED
        for output in outputs:
            # `x.to(device)` and `x.contiguous()` may return `x` itself, which was not made here.
            if live.name == "grad" or (not live.writes and id(output) in map(id, live.inputs)):
                values.append(self.core.values.of(output))
                continue
            is_finite = not (looks and output.is_cpu) or entries.is_finite(output)
            if not is_finite and bad is None:
                self._repeats.saw_bad_value()
                bad = entries.describe_result(live.name, live.inputs, output, not has_bad_input)
            values.append(self.core.values.new(output, is_finite))
        return tuple(values), bad
