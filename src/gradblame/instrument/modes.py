"""Follow `train()` and `eval()`, and remember for each module which call reached it last."""

import functools
import itertools
import sys
import threading
import weakref
from collections import Counter
from types import FrameType
from typing import Any

from torch.nn import Module, Parameter
from torch.nn.modules.batchnorm import _BatchNorm

from gradblame.instrument.backward import Backwards
from gradblame.instrument.core import Core
from gradblame.instrument.internals import is_compiling, module_contents, never_compiled, this_thread
from gradblame.instrument.own_frames import without_our_frames
from gradblame.trace.calls import Call
from gradblame.trace.events.modes import ModeSwitched

EVALUATIONS_AUDITED = 2
"""Of each `eval()` line, once training has begun. The first may be unlike the rest."""
MOST_LINES = 1_000
"""A program that keeps compiling new code must not fill the memory with it."""
MOST_PARTS = 8
"""Modules around one norm layer that have been put in eval mode. Wrappers may be made anew each time."""


class Followed(weakref.ref[Module]):
    """One module."""

    number: int
    switch: ModeSwitched | None = None
    evals: dict[int, ModeSwitched] | None = None
    """For a norm layer: the calls of `eval()` that still hold for it, by the module that each was on."""
    undone: tuple[ModeSwitched, ModeSwitched] | None = None


class _Current(threading.local):
    """The call that this thread is passing on to the children."""

    switch: ModeSwitched | None = None


class Modes:
    """Listens on every step."""

    def __init__(self, core: Core, backwards: Backwards) -> None:
        self.core, self.backwards = core, backwards
        self._followed: dict[int, Followed] = {}
        self._by_number: dict[int, Followed] = {}
        self._numbers, self._current = itertools.count(1), _Current()
        self._evaluations: Counter[Call] = Counter()
        self._in_eval: dict[int, Call] = {}
        """The modules that were put in eval mode since the last backward, and are still in it."""
        self._stayed: set[Call] = set()

    def install(self) -> None:
        core, current, original = self.core, self._current, Module.train

        @functools.wraps(original)
        @never_compiled
        def train(self: Module, mode: bool = True) -> Any:
            if is_compiling():
                return original(self, mode)
            outer, caller = current.switch, sys._getframe().f_back
            if core.is_on and caller and type(mode) is bool and not this_thread.is_unwatched:
                reached(self, mode, caller)
            try:
                return original(self, mode)
            except BaseException as error:
                error.__traceback__ = without_our_frames(error.__traceback__)
                raise
            finally:
                current.switch = outer

        reached = self._reached
        core.patches.replace(Module, "train", train)

    def follow(self, module: Module) -> Followed:
        key = id(module)
        followed = self._followed.get(key)
        if followed is None:
            by_id, by_number = self._followed, self._by_number
            followed = by_id[key] = Followed(module, lambda _: by_number.pop(by_id.pop(key).number))
            followed.number = next(self._numbers)
            by_number[followed.number] = followed
        return followed

    def by_number(self, number: int) -> Module | None:
        followed = self._by_number.get(number)
        return None if followed is None else followed()

    def _reached(self, module: Module, mode: bool, caller: FrameType) -> None:
        try:
            followed, switch = self.follow(module), self._current.switch
            if switch is None or switch.is_training is not mode:
                switch = self._current.switch = self._switch(module, followed.number, mode, caller)
            followed.switch = switch
            if isinstance(module, _BatchNorm):
                self._norm_reached(followed, switch)
        except Exception as fault:
            self.core.fail(fault)

    def _switch(self, module: Module, number: int, mode: bool, caller: FrameType) -> ModeSwitched:
        core, clock = self.core, self.core.clock
        call = core.calls.at(_above_overrides(module, caller))
        switch = ModeSwitched(clock.tick(), clock.forward_step, clock.passes, number, call, mode)
        if mode:
            if self._in_eval.pop(number, None) and not self._in_eval:
                self._stop_waiting()
        elif clock.has_begun and len(self._evaluations) < MOST_LINES:
            if call not in self._stayed and len(self._in_eval) < MOST_LINES:
                self._wait_for_backward(number, call)
            if self._evaluations[call] < EVALUATIONS_AUDITED:
                self._evaluations[call] += 1
                self._audit((call, self._evaluations[call]))
        if core.schedule.is_open:
            core.journal.emit(switch)
            core.journal.tell_if_full()
        return switch

    def _norm_reached(self, norm: Followed, switch: ModeSwitched) -> None:
        evals, norm.evals = norm.evals or {}, None
        if not switch.is_training:
            norm.evals = {**evals, switch.module: switch} if len(evals) < MOST_PARTS else evals
            norm.undone = norm.undone if switch.module not in _parts_in(norm.undone) else None
        elif parts := [earlier for earlier in evals.values() if earlier.module != switch.module]:
            norm.undone = (parts[0], switch)
            self._audit((parts[0].call, switch.call))
        elif switch.module in _parts_in(norm.undone):
            norm.undone = None

    def _wait_for_backward(self, number: int, call: Call) -> None:
        """Listening keeps a pass from being routine."""
        if not self._in_eval:
            self.backwards.before_each = [*self.backwards.before_each, self._backward_begins]
        self._in_eval[number] = call

    def _stop_waiting(self) -> None:
        self.backwards.before_each = [f for f in self.backwards.before_each if f != self._backward_begins]

    def _backward_begins(self, backward: object) -> None:
        """A model that is still in eval mode may be about to train in it."""
        self._stop_waiting()
        while self._in_eval:
            self._stayed.add(call := self._in_eval.popitem()[1])
            self.core.schedule.alert((call, "stays"))

    def _audit(self, key: object) -> None:
        self.core.schedule.alert(key)
        self.core.modes.sync()


def parts_of(module: Module) -> tuple[list[Module], list[Parameter]]:
    """Itself with the modules in it, and their parameters, without running any of the user's code."""
    modules, seen, parameters = [module], {id(module)}, []
    for holder in modules:
        for _, part in module_contents(holder):
            if isinstance(part, Parameter):
                parameters.append(part)
            elif isinstance(part, Module) and id(part) not in seen:
                seen.add(id(part))
                modules.append(part)
    return modules, parameters


def _parts_in(undone: tuple[ModeSwitched, ModeSwitched] | None) -> tuple[int, ...]:
    return (undone[0].module,) if undone else ()


def _above_overrides(module: Module, caller: FrameType) -> FrameType:
    """The line that switched, above `eval` and above a `train` of the module's own class."""
    while caller.f_back is not None and caller.f_code.co_name in ("train", "eval"):
        owner = caller.f_code.co_qualname.rpartition(".")[0]
        if not any(kind.__qualname__ == owner for kind in type(module).__mro__):
            break
        caller = caller.f_back
    return caller
