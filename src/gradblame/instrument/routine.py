"""The short way through backward passes and steps that are like the last, and that no listener waits for.

Each leaves a note in the backlog. Its event is made from that, and goes to the listeners with a later batch.
"""

import weakref
from collections.abc import Callable, Sequence
from threading import get_ident
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from gradblame.instrument import internals
from gradblame.instrument.backward import Backwards, Spoiler
from gradblame.instrument.calls import Link
from gradblame.instrument.core import Core
from gradblame.instrument.internals import (
    Node,
    dispatch_modes,
    is_backward_compiled,
    item_of,
    never_compiled,
    overrides_torch_function,
    sequence_number,
)
from gradblame.instrument.marks import LateMark, Mark
from gradblame.instrument.non_finite.lookout import Lookout
from gradblame.instrument.optimizers import Optimizers
from gradblame.instrument.own_frames import without_our_frames
from gradblame.instrument.shortcuts import Shortcut
from gradblame.trace.calls import Line
from gradblame.trace.events import Event
from gradblame.trace.events.backward import Backward, BackwardEnds
from gradblame.trace.needs import AT_ONCE

PASSES_IN_A_BATCH = 61
"""A listener's history is never further behind. One step in each batch is sampled, so the number is prime."""
EAGER_AFTER_AUDIT = 8
"""Passes that are counted at once, so that graphs which have just begun to pile up are seen to."""
_new: Callable[..., Any] = tuple.__new__
_BACKWARD_DEFAULTS = tuple(Backward._field_defaults.values())
_END_DEFAULTS = tuple({**BackwardEnds._field_defaults, "has_waited": True}.values())


def _ordinal_in(trace: object) -> int:
    mark = trace if type(trace) is Mark else getattr(trace, "mark", None)
    return mark.ordinal if mark else 0


class _Plan:
    """What makes a pass from one call routine. It holds until the listeners hear more."""

    __slots__ = ("alive", "any_size", "is_direct", "largest", "link", "lookout", "sizes")

    def __init__(self, link: Link, largest: float, alive: int, lookout: Lookout | None) -> None:
        self.link, self.is_direct, self.lookout = link, link.call.is_by_user, lookout
        self.largest, self.alive = largest, alive
        """The largest loss, and the most live steps, with which the listeners can wait."""
        self.sizes: set[int] = set()
        """Of graphs that call for no audit."""
        self.any_size = False


class RoutinePasses:
    """Stands in front of `Backwards`, and hands it every pass that is in any way unusual."""

    def __init__(
        self,
        core: Core,
        backwards: Backwards,
        optimizers: Optimizers,
        lookout_for: Callable[[tuple[Line, ...]], Lookout | None],
    ) -> None:
        self.core, self.backwards = core, backwards
        self.optimizers, self.lookout_for = optimizers, lookout_for
        self._shortcut = Shortcut(core.marks, 2)
        self._plans: dict[Link, _Plan] = {}
        self._left = self._eager = 0
        """Passes until the plans run out, and of those that are to be counted at once."""
        self._alive = 0
        self._event: Backward | None = None
        """That of the latest routine pass that has been counted."""

    def install(self) -> None:
        core, backwards, marks, backlog = self.core, self.backwards, self.core.marks, self.core.backlog
        in_full, schedule = getattr(torch.autograd, internals.ENGINE_ENTRY), core.schedule
        engine = backwards.engine

        @never_compiled
        def run_backward(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
            plan, hooks = None, []
            spoilers: list[Spoiler] = []
            if not (schedule.is_open or backwards.before_each) and core.is_on:
                try:
                    plan = self._begin(outputs, args, kwargs)
                    if plan is not None and plan.lookout is not None and plan.lookout.is_singular:
                        size = sequence_number() - backwards.last_node
                        hooks = plan.lookout.attach(outputs[0].grad_fn, size, spoilers)
                except Exception as fault:
                    core.fail(fault)
            filters = None if plan is None or marks.log is None else marks.enter_backward()
            try:
                result = (in_full if plan is None else engine)(outputs, *args, **kwargs)
            except BaseException as error:
                error.__traceback__ = without_our_frames(error.__traceback__)
                if plan is not None:
                    self._hand_over(outputs, args, spoilers, error)
                raise
            finally:
                while hooks:
                    hooks.pop().remove()
                if filters is not None:
                    marks.leave_backward(filters)
            if plan is not None:
                try:
                    is_sound = not spoilers and (plan.lookout is None or plan.lookout.looks_sound())
                    if schedule.is_open or not is_sound:
                        self._hand_over(outputs, args, spoilers, result)
                    else:
                        number = backwards.last_node = sequence_number()
                        self.optimizers.routine_pass = note = (self._count_end, number)
                        backlog.add(note)
                except Exception as fault:
                    core.fail(fault)
            return result

        core.patches.replace(torch.autograd, internals.ENGINE_ENTRY, run_backward)
        core.journal.headers.append(self.forget_plans)
        schedule.on_open.append(self._audit_begins)
        backlog.is_eager = marks.log is None  # Each mark takes its step as it is made.

    def _begin(self, outputs: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Plan | None:
        """None if the pass is not routine. Nothing has been counted then."""
        if len(outputs) != 1 or type(output := outputs[0]) is not Tensor or args[2]:
            return None
        if overrides_torch_function(output) or dispatch_modes() or is_backward_compiled():
            return None
        root: Node = output.grad_fn
        if root is None or not output.is_cpu or output.numel() != 1:
            return None
        marks, link, number = self.core.marks, self._shortcut.link(), sequence_number()
        plan, size = self._plans.get(link), number - self.backwards.last_node
        if plan is None or not self._left or len(marks.live_tokens) > plan.alive:
            plan = self._plan(link, output, not kwargs.get("accumulate_grad"), bool(args[1]))
        if plan is None or get_ident() != self.optimizers.routine_thread:
            return None
        if not (plan.any_size or size in plan.sizes or self._allows(plan, size)):
            return None
        if type(loss := item_of(output)) is not float or not abs(loss) <= plan.largest:
            return None
        self._left -= 1
        if self._eager or marks.recent[0]() is not None:
            self._keep_up()
        if not plan.is_direct and marks.lines is not None:
            marks.lines.split(link)
        if (where := root.metadata.get("traceback_")) is None:
            late = root.metadata["traceback_"] = LateMark()
            where = (weakref.ref(late), root._sequence_nr(), type(root))
        marks.recent.append(where[0] if type(where) is tuple else NoneType)
        self.core.backlog.add(
            (self._count, plan, number, loss, kwargs.get("accumulate_grad"), args[1], where)
        )
        return plan

    def _plan(self, link: Link, output: Tensor, is_grad: bool, retains: bool) -> _Plan | None:
        core, backwards, schedule = self.core, self.backwards, self.core.schedule
        if backwards.ahead_of_each or backwards.after_each:
            return None
        if internals.this_thread.is_unwatched or internals.is_in_backward() or internals.is_transformed():
            return None
        if core.marks.log is not None and core.marks.log.thread != get_ident():
            return None
        if not self._left:
            self.forget_plans()
            if len(core.journal.pending) >= PASSES_IN_A_BATCH:
                core.journal.tell()
        step, path, alive = core.clock.step, link.call.path, len(core.marks.live_tokens)
        if (steps := schedule.routine_steps(path)) <= 0:
            return None
        self._left = min(self._left if self._plans else PASSES_IN_A_BATCH, steps)
        self.optimizers.routine_thread = self.optimizers.routine_thread if self._plans else get_ident()
        like = Backward(0, step, link.call, False, is_grad, retains, False, 0, 0.0)
        largest = core.needs.patience(BackwardEnds(like, alive)) if output.is_floating_point() else AT_ONCE
        plan = self._plans[link] = _Plan(link, largest, alive, self.lookout_for(path))
        plan.any_size = not schedule.minds_sizes(path)
        return plan

    def _allows(self, plan: _Plan, size: int) -> bool:
        if self.core.schedule.knows(plan.link.call.path, size):
            plan.sizes.add(size)
        return size in plan.sizes

    def _keep_up(self) -> None:
        """While graphs may be piling up, the steps that they belong to must be known at once."""
        marks = self.core.marks
        self._eager = self._eager - 1 if marks.recent[0]() is None else PASSES_IN_A_BATCH
        self.core.backlog.is_eager = bool(self._eager) or marks.log is None

    def _count(
        self, plan: _Plan, number: int, loss: float, adds: object, retains: object, where: Any
    ) -> None:
        clock, marks, call = self.core.clock, self.core.marks, plan.link.call
        ordinal = marks.tick_at(number)
        if clock.backward(call.path):
            marks.follow_clock(number)
        root = marks.deliver(*where) if type(where) is tuple else _ordinal_in(where)
        fields = (ordinal, clock.step, call, False, not adds, bool(retains), False, root, loss)
        self._event, self._alive = _new(Backward, fields + _BACKWARD_DEFAULTS), plan.alive

    def _count_end(self, number: int) -> None:
        core, clock = self.core, self.core.clock
        clock.passes += 1
        if self._event is not None:  # Ctrl-C may have cut its counting short.
            core.journal.emit(_new(BackwardEnds, (self._event, self._alive, *_END_DEFAULTS)))
        if clock.is_over or not clock.has_optimizer:
            core.marks.follow_clock(number)

    def _hand_over(
        self, outputs: Sequence[Any], args: tuple[Any, ...], spoilers: list[Spoiler], outcome: Any
    ) -> None:
        """The listeners should hear of it at once after all."""
        self.core.backlog.settle()
        if self._event is not None:
            self.backwards.take_over(outputs, args, self._event, spoilers, outcome)

    def forget_plans(self) -> list[Event]:
        self.core.backlog.settle()
        self._plans, self.optimizers.routine_pass = {}, None
        return []

    def _audit_begins(self) -> None:
        self.forget_plans()
        self._eager = EAGER_AFTER_AUDIT
