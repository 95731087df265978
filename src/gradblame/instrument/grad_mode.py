"""Follow the lines that turn gradients off."""

import threading
from types import FrameType
from typing import Literal

import torch
from torch import Tensor

from gradblame.instrument import internals
from gradblame.instrument.core import Core
from gradblame.instrument.first_runs import MOST_LINES, FirstRuns
from gradblame.instrument.frames import frame_variables
from gradblame.instrument.shortcuts import Shortcut
from gradblame.source.owners import Owner
from gradblame.trace.calls import Call


class _Switches(threading.local):
    """The last lines that turned gradients off in this thread."""

    no_grad: Call | None = None
    inference: Call | None = None


class GradMode:
    """Tells whether gradients are on, and if not, why."""

    def __init__(self, core: Core, first_runs: FirstRuns) -> None:
        self.core, self.first_runs = core, first_runs
        self.switches = _Switches()
        self._shortcut = Shortcut(core.marks, 2)
        self._seen: set[Call] = set()

    def install(self) -> None:
        self.core.patches.spy(torch.set_grad_enabled, "__init__", self._switched, internals.OPTIMIZER_FILES)
        self.core.patches.spy(torch.set_grad_enabled, "__enter__", self._chosen)
        self.core.patches.spy(torch.inference_mode, "__enter__", self._inference_entered)

    def now(
        self, call: Call, frame: FrameType | None
    ) -> tuple[Literal["on", "off", "inference", "function", "checkpoint"], Call | None]:
        """As `Operation.grad_mode` and `Operation.switch` have it."""
        if torch.is_inference_mode_enabled():
            return "inference", self.switches.inference
        if torch.is_grad_enabled():
            return "on", None
        if not internals.is_in_function():
            return "off", self.switches.no_grad
        checkpoint = call.through("torch/utils/checkpoint.py", "checkpoint")
        return ("checkpoint", checkpoint) if checkpoint and _is_bare_checkpoint(frame) else ("function", None)

    def _switched(self, switch: object, name: str, caller: FrameType) -> None:
        """The argument is unseen. But if gradients are off later, the last call made while on did it."""
        if torch.is_grad_enabled():
            call = self.switches.no_grad = self._shortcut.link().call
            if call in self._seen and not self.core.schedule.is_open:
                return
            if len(self._seen) < MOST_LINES:
                self._seen.add(call)
            while (
                caller.f_back is not None and self.core.calls.owners[caller.f_code.co_filename] is Owner.TORCH
            ):
                caller = caller.f_back
            self.first_runs.ran(switch, name, caller)

    def _chosen(self, switch: object, name: str, caller: FrameType) -> None:
        """An old line that turns gradients off for the first time is as good as a new one."""
        if not getattr(switch, "mode", True):
            self._alert(self.core.calls.at(caller))

    def _inference_entered(self, switch: object, name: str, caller: FrameType) -> None:
        if getattr(switch, "mode", True) and not torch.is_inference_mode_enabled():
            call = self.switches.inference = self.core.calls.at(caller)
            self._alert(call)

    def _alert(self, call: Call) -> None:
        self.core.schedule.alert(call.path[:2])
        self.core.modes.sync()


def _is_bare_checkpoint(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_qualname != "CheckpointFunction.forward":
        frame = frame.f_back
    if frame is None:
        return False
    arguments = frame_variables(frame).get("args", ())
    return not any(isinstance(argument, Tensor) and argument.requires_grad for argument in arguments)
