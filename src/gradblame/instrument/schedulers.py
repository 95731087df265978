"""Follow the schedulers of learning rates: where each is built, and each step."""

from types import FrameType
from typing import Any

from torch.optim import lr_scheduler

from gradblame.instrument.core import Core
from gradblame.instrument.optimizers import Optimizers, above_constructors, rates_of
from gradblame.instrument.surround import After, surround
from gradblame.trace.events.updates import SchedulerMade, SchedulerStepped


class Schedulers:
    """Listens on every step, to torch's classes and to those that inherit from them."""

    def __init__(self, core: Core, optimizers: Optimizers) -> None:
        self.core, self.optimizers = core, optimizers

    def install(self) -> None:
        for kind in set(filter(_is_scheduler, vars(lr_scheduler).values())):
            for name, before in (("__init__", self._building), ("step", self._stepping)):
                if name in vars(kind):
                    surround(self.core, kind, name, before)

    def _building(self, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> After:
        if _is_nested(caller):
            return None
        core, scheduler = self.core, args[0]
        before = rates_of(args[1] if len(args) > 1 else kwargs.get("optimizer"))

        def built(result: object) -> None:
            optimizer, name = vars(scheduler).get("optimizer"), type(scheduler).__name__
            call, number = (
                core.calls.at(above_constructors(scheduler, caller)),
                self.optimizers.behind(optimizer),
            )
            after = rates_of(optimizer)
            core.journal.emit(
                SchedulerMade(core.clock.tick(), id(scheduler), number, call, name, before, after)
            )

        # A chain of schedulers is given no optimizer, and sets no rate.
        return built if before else None

    def _stepping(self, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> After:
        if _is_nested(caller):
            return None
        core, optimizer = self.core, vars(args[0]).get("optimizer")
        before, has_argument = rates_of(optimizer), any(a is not None for a in (*args[1:], *kwargs.values()))

        def stepped(result: object) -> None:
            call, number = core.calls.at(caller), self.optimizers.behind(optimizer)
            core.stamp(self._count, id(args[0]), number, call, before, rates_of(optimizer), has_argument)

        return stepped

    def _count(self, ordinal: int, *fields: Any) -> None:
        self.core.journal.emit(SchedulerStepped(ordinal, self.core.clock.step, *fields))


def _is_scheduler(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, lr_scheduler.LRScheduler)


def _is_nested(caller: FrameType) -> bool:
    """A scheduler steps itself when it is built, perhaps through a `step` of the user's class."""
    above = caller.f_back if caller.f_code.co_name == "step" else None
    return any(frame and frame.f_code.co_filename == lr_scheduler.__file__ for frame in (caller, above))
