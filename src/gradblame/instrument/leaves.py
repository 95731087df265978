"""Follow parameters and other leaves: where they are made, frozen, thawed and have their gradient set."""

import sys
from types import FrameType, MethodWrapperType
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from gradblame.instrument import internals
from gradblame.instrument.core import Core
from gradblame.instrument.first_runs import FirstRuns
from gradblame.instrument.internals import is_compiling, never_compiled, this_thread
from gradblame.instrument.leaf_numbers import shape_of
from gradblame.instrument.operations import Operations
from gradblame.instrument.optimizers import Optimizers
from gradblame.instrument.own_frames import call_from, without_our_frames
from gradblame.trace.events.leaves import GradientSet, LeafFlagged, LeafMoved

_WATCHED_ATTRIBUTES = frozenset({"grad", "requires_grad", "data"})


class Leaves:
    """Listens on every step."""

    def __init__(
        self, core: Core, operations: Operations, optimizers: Optimizers, first_runs: FirstRuns
    ) -> None:
        self.core, self.operations, self.optimizers, self.first_runs = (
            core,
            operations,
            optimizers,
            first_runs,
        )

    def install(self) -> None:
        core, schedule, optimizers = self.core, self.core.schedule, self.optimizers
        set_attribute = Parameter.__setattr__

        @never_compiled
        def __init__(parameter: Parameter, /, *args: Any, **kwargs: Any) -> None:
            inherited = super(Parameter, parameter).__init__
            if not isinstance(inherited, MethodWrapperType):
                inherited(*args, **kwargs)
            if not is_compiling() and not this_thread.is_unwatched:
                self._made(parameter, args[0] if args else kwargs.get("data"), sys._getframe(1))

        @never_compiled
        def __setattr__(parameter: Parameter, name: str, value: object) -> None:
            # Each `zero_grad` comes here once for each parameter, so the commonest answer comes first.
            if name == "grad" and optimizers.steps and not schedule.is_open:
                if value is None and type(parameter) is Parameter:
                    return set_attribute(parameter, name, None)
            elif name in _WATCHED_ATTRIBUTES and not (is_compiling() or this_thread.is_unwatched):
                self._set(parameter, name, value, sys._getframe(1))
            try:
                super(Parameter, parameter).__setattr__(name, value)
            except Exception as error:
                error.__traceback__ = without_our_frames(error.__traceback__)
                raise

        @never_compiled
        def __call__(kind: type, /, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1)
            try:
                variable = call_from(caller)(type.__call__, (kind, *args), kwargs)
            except Exception as error:
                error.__traceback__ = without_our_frames(error.__traceback__)
                raise
            if isinstance(variable, Tensor) and args:
                self._rewrapped("Variable", variable, args[0], caller)
            return variable

        core.patches.replace(Parameter, "__init__", __init__)
        core.patches.replace(Parameter, "__setattr__", __setattr__)
        core.patches.replace(internals.VARIABLE_CLASS, "__call__", __call__)
        core.patches.spy(Tensor, "requires_grad_", self._flag_method)

    def _made(self, parameter: Parameter, data: object, caller: FrameType) -> None:
        core = self.core
        with core.guard():
            if not internals.is_plain(type(parameter)):
                return
            call = core.calls.at(caller)
            core.leaves.made(parameter, call, core.values.id_of(data) if isinstance(data, Tensor) else 0)
            core.schedule.alert(call.path[:2])
            self.core.journal.tell_if_full()
        self._rewrapped("Parameter", parameter, data, caller)

    def _rewrapped(self, name: str, leaf: Tensor, data: object, caller: FrameType) -> None:
        self.first_runs.ran(leaf, name, caller)
        if isinstance(data, Tensor):
            self.operations.constructed(name, data, leaf, caller)

    def _set(self, parameter: Parameter, name: str, value: object, caller: FrameType) -> None:
        core = self.core
        with core.guard():
            if name == "requires_grad":
                self._flag(parameter, bool(value), caller)
                return
            if name == "grad" and value is None:
                core.clock.cleared()
            if not (leaf := core.leaves.known(parameter)):
                return
            tick, call = core.clock.tick, core.calls.at(caller)
            if name == "data" and isinstance(value, Tensor):
                core.journal.emit(
                    LeafMoved(tick(), leaf, call, core.storages.number_of(value), shape_of(value))
                )
            elif name == "grad" and core.schedule.is_open and (value is None or value is not parameter.grad):
                core.journal.emit(GradientSet(tick(), leaf, call, value is None, core.schedule.is_recording))
            self.core.journal.tell_if_full()

    def _flag_method(self, tensor: Tensor, name: str, caller: FrameType) -> None:
        """The argument is out of sight, so note the change that would matter. Readers check the flag."""
        with self.core.guard():
            if internals.is_plain(type(tensor)):
                self._flag(tensor, not tensor.requires_grad, caller)
        self.first_runs.ran(tensor, name, caller)

    def _flag(self, leaf: Tensor, requires_grad: bool, caller: FrameType) -> None:
        core = self.core
        if not internals.is_plain(type(leaf)) or requires_grad == leaf.requires_grad:
            return
        call, is_parameter = core.calls.at(caller), isinstance(leaf, Parameter)
        number = core.leaves.of(leaf) if is_parameter else 0 if requires_grad else core.leaves.known(leaf)
        if number:
            core.journal.emit(LeafFlagged(core.clock.tick(), number, call, requires_grad))
        elif requires_grad:
            core.leaves.made(leaf, call)
        core.schedule.alert(call.path[:1])
        self.core.journal.tell_if_full()
