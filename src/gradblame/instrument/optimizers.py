"""Follow optimizers: where each is built, what it holds, and each step."""

import itertools
import numbers
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradblame.instrument import internals
from gradblame.instrument.calls import Link
from gradblame.instrument.core import Core
from gradblame.instrument.internals import (
    is_capturing,
    is_compiling,
    never_compiled,
    sequence_number,
    this_thread,
    versions_of,
)
from gradblame.instrument.leaf_states import leaf_states
from gradblame.instrument.shortcuts import Shortcut
from gradblame.trace.calls import Call
from gradblame.trace.events import Event
from gradblame.trace.events.optimizers import (
    OptimizerExtended,
    OptimizerFreed,
    OptimizerHolds,
    Rates,
    StepBegins,
    StepEnds,
)
from gradblame.trace.tensors import leaf_set

_LATER_FIELDS = tuple(StepEnds._field_defaults.values())[3:]
"""Those after `rates`."""
_BUILT_IN = frozenset(
    kind for kind in vars(torch.optim).values() if isinstance(kind, type) and kind is not torch.optim.LBFGS
)


def parameters_of(optimizer: object) -> list[Tensor]:
    parameters: list[Tensor] = []
    for group in getattr(optimizer, "param_groups", ()):
        parameters += group["params"]
    return parameters


def rates_of(optimizer: object) -> Rates:
    rates = [group.get("lr") for group in getattr(optimizer, "param_groups", ())]
    return tuple([rate if type(rate) is float else number_in(rate) for rate in rates])


def number_in(setting: object) -> float | None:
    """None if it is no number, or if reading it would make the program wait for a device."""
    if isinstance(setting, Tensor):
        is_number = setting.is_cpu and internals.is_readable(setting) and setting.numel() == 1
        return float(internals.item_of(setting)) if is_number else None
    return float(setting) if isinstance(setting, numbers.Real) else None


def above_constructors(instance: object, caller: FrameType) -> FrameType:
    """That of the line which builds it, above the `__init__` of a class of the user's."""
    constructors = tuple(f"{kind.__qualname__}.__init__" for kind in type(instance).__mro__)
    while caller.f_code.co_qualname in constructors and caller.f_back is not None:
        caller = caller.f_back
    return caller


def has_closure(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Of a step hook's arguments. With a closure the gradients come into being during the step."""
    return any(map(callable, (*args[1:], *kwargs.values())))


def _parameter_at(optimizer: weakref.ref[Any], group: int, index: int) -> Tensor | None:
    try:
        return optimizer().param_groups[group]["params"][index]  # type: ignore[no-any-return, union-attr]
    except (AttributeError, LookupError):
        return None


class _Followed(weakref.ref[Any]):
    """One optimizer."""

    number: int
    held: list[int]
    """The identities of its parameters, as the trace last had them."""
    thread: int
    """That which built it, or stepped it last."""
    passes_seen = 0
    routine_pass: object = None
    """That which its last routine step followed."""


class Optimizers:
    """Listens on every step."""

    def __init__(self, core: Core) -> None:
        self.core = core
        self.on_extended: list[Callable[[], None]] = []
        self.before_steps: list[Callable[[Any, Call], None]] = []
        """Other instruments, in an audit."""
        self.steps = 0
        """Of all optimizers together."""
        self.routine_pass: object = None
        self.routine_thread = 0
        """Set while the last backward pass waits for its batch. A step in that thread may wait with it."""
        self._shortcut = Shortcut(core.marks, 2)
        self._followed: dict[int, _Followed] = {}
        self._numbers = itertools.count(1)
        self._may_have_changed = False

    def install(self) -> None:
        patches = self.core.patches
        patches.spy(torch.optim.Optimizer, "add_param_group", self._extended)
        if internals.HAS_OPTIMIZER_SETUP:
            patches.spy(torch.optim.Optimizer, internals.OPTIMIZER_SETUP, self._unpickled)
        patches.on_undo(internals.on_optimizer_step(self._before, self._after))
        self.core.journal.headers.append(self._changes)

    def number_of(self, optimizer: object) -> int:
        followed = self._followed.get(id(optimizer))
        return followed.number if followed else 0

    def instance(self, number: int) -> object:
        return next((f() for f in list(self._followed.values()) if f.number == number), None)

    def alive(self) -> list[Any]:
        return [optimizer for f in list(self._followed.values()) if (optimizer := f()) is not None]

    def behind(self, wrapper: object) -> int:
        """The number of an optimizer, or of the one whose groups a framework's wrapper shows as its own."""
        if number := self.number_of(wrapper):
            return number
        groups, followed = getattr(wrapper, "param_groups", ()), list(self._followed.values())
        return next((f.number for f in followed if getattr(f(), "param_groups", None) is groups), 0)

    def parameters(self, number: int = 0) -> list[Tensor]:
        """Of one optimizer, or of all."""
        followed = [f for f in list(self._followed.values()) if number in (0, f.number)]
        return [parameter for optimizer in followed for parameter in parameters_of(optimizer())]

    def finder(self, place: int) -> Callable[[], Tensor | None]:
        """For the parameter at this place among all. It holds none, and is quicker than listing them."""
        for followed in list(self._followed.values()):
            for number, group in enumerate(getattr(followed(), "param_groups", ())):
                if place < len(group["params"]):
                    return partial(_parameter_at, followed, number, place)
                place -= len(group["params"])
        return lambda: None

    def parameters_of_thread(self) -> list[Tensor]:
        """torch may crash if `.grad` is read while another thread is clearing it."""
        followed = [f for f in list(self._followed.values()) if f.thread == threading.get_ident()]
        return [parameter for optimizer in followed for parameter in parameters_of(optimizer())]

    def _follow(self, optimizer: object, call: Call, is_extended: bool = False) -> _Followed:
        core, key = self.core, id(optimizer)
        followed = self._followed.get(key)
        if followed is None:
            table, emit = self._followed, core.journal.emit
            followed = table[key] = _Followed(
                optimizer, lambda _: emit(OptimizerFreed(table.pop(key).number))
            )
            followed.number, followed.held, is_extended = next(self._numbers), [], True
        followed.thread = threading.get_ident()
        if is_extended:
            core.journal.emit(OptimizerExtended(core.clock.tick(), followed.number, call))
            core.clock.has_optimizer = self._may_have_changed = True
        return followed

    def _changes(self) -> list[Event]:
        """`param_groups` can be edited unseen, so each batch of an audit, and each error, looks again."""
        core = self.core
        if not (self._may_have_changed or core.schedule.is_open or core.journal.scene.traceback):
            return []
        events: list[Event] = []
        self._may_have_changed = False
        for followed in list(self._followed.values()):
            optimizer = followed()
            parameters = parameters_of(optimizer)
            self._may_have_changed |= not parameters
            if (held := list(map(id, parameters))) != followed.held:
                followed.held, leaves = held, tuple(map(core.leaves.of, parameters))
                sizes = tuple(len(group["params"]) for group in getattr(optimizer, "param_groups", ()))
                events.append(OptimizerHolds(followed.number, type(optimizer).__name__, leaves, sizes))
        return events

    def _is_audited(self) -> bool:
        """A dispatch mode of the program's would see us measure."""
        return self.core.schedule.is_open and not internals.is_transformed()

    def _extended(self, optimizer: object, name: str, caller: FrameType) -> None:
        call = self.core.calls.at(above_constructors(optimizer, caller))
        self._follow(optimizer, call, is_extended=True)
        self.core.schedule.alert(call.path[:2])
        for listener in self.on_extended:
            listener()

    def _unpickled(self, optimizer: object, name: str, caller: FrameType) -> None:
        if caller.f_code.co_name == "__setstate__":
            self._follow(optimizer, self.core.calls.at(caller))

    @never_compiled
    def _before(self, optimizer: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        core = self.core
        if is_compiling():
            return
        lines = core.marks.lines
        # With no closure, torch's own step does nothing that the spies on writes want to hear of.
        if lines is not None and len(args) == 1 and not kwargs and type(optimizer) in _BUILT_IN:
            lines.rest(core.patches.needless)
        if not core.schedule.is_open or this_thread.is_unwatched or not self._is_audited():
            return
        with core.guard():
            call = core.calls.at(sys._getframe(1))
            number, leaves = self._follow(optimizer, call).number, leaf_states(core, parameters_of(optimizer))
            for listener in self.before_steps:
                listener(optimizer, call)
            core.journal.tell(
                StepBegins(core.clock.tick(), core.clock.step, number, call, leaves, rates_of(optimizer))
            )
        if not has_closure(args, kwargs) and type(optimizer).__module__.startswith("torch.optim."):
            core.modes.leave()

    def _after_routine(self, optimizer: Any) -> bool:
        """The short way, for the first step after a routine pass. False if this is not one."""
        followed = self._followed.get(id(optimizer))
        if followed is None or followed.routine_pass is self.routine_pass:
            return False
        try:
            parameters, rates = [], []
            for group in getattr(optimizer, "param_groups", ()):
                if type(rate := group.get("lr")) is not float or not rate:
                    return False
                parameters += group["params"]
                rates.append(rate)
            followed.routine_pass, self.steps = self.routine_pass, self.steps + 1
            link, versions = self._shortcut.link(), versions_of(parameters)
            self.core.backlog.add((self._count, followed, sequence_number(), link, versions, rates))
        except Exception as fault:
            self.core.fail(fault)
        return True

    def _count(
        self, followed: _Followed, number: int, link: Link, versions: list[int], rates: list[float]
    ) -> None:
        core, clock = self.core, self.core.clock
        followed.passes_seen, ordinal = clock.passes, core.marks.tick_at(number)
        if followed() is not None:
            fields = (ordinal, clock.step, followed.number, link.call, False, tuple(versions), (), 0)
            core.journal.emit(tuple.__new__(StepEnds, (*fields, tuple(rates), *_LATER_FIELDS)))
        clock.updated()
        core.marks.follow_clock(number)

    @never_compiled
    def _after(self, optimizer: object, args: object, kwargs: object) -> None:
        if is_compiling():
            return
        core, clock = self.core, self.core.clock
        if core.marks.lines is not None:
            core.marks.lines.wake()
        if this_thread.is_unwatched:
            return
        is_after_routine = self.routine_pass is not None and self.routine_thread == threading.get_ident()
        if (is_after_routine and self._after_routine(optimizer)) or is_capturing():
            return
        with core.guard():
            call = core.calls.at(sys._getframe(1))
            followed, parameters = self._follow(optimizer, call), parameters_of(optimizer)
            # Gradients from `torch.func` arrive with no backward pass that we see.
            if followed.passes_seen == clock.passes:
                if clock.backward(followed.number):
                    core.schedule.begin_step()
                core.schedule.count_step()
            followed.passes_seen = clock.passes
            versions = tuple(versions_of(parameters))
            event = StepEnds(
                clock.tick(),
                clock.step,
                followed.number,
                call,
                self._is_audited(),
                versions,
                (),
                0,
                rates_of(optimizer),
            )
            self.steps += 1
            if event.is_audited:
                state = getattr(optimizer, "state", {})
                with_state = leaf_set(core.leaves.of(p) for p in parameters if state.get(p))
                event = event._replace(leaves=leaf_states(core, parameters), with_state=with_state)
            core.journal.tell(event)
            clock.updated()
            core.schedule.after_update()
            core.marks.follow_clock()
        core.modes.sync()
