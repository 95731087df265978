"""All the instruments, put together: installed as one, and undone as one."""

import ast
import os
from collections.abc import Callable, Sequence

import torch

from gradblame.instrument import internals
from gradblame.instrument.activations import Activations
from gradblame.instrument.backward import Backwards
from gradblame.instrument.checkpoints import Checkpoints
from gradblame.instrument.clips import Clips
from gradblame.instrument.compiler import CompiledCalls
from gradblame.instrument.core import Core
from gradblame.instrument.errors import Errors
from gradblame.instrument.first_runs import FirstRuns
from gradblame.instrument.grad_mode import GradMode
from gradblame.instrument.layers import Layers
from gradblame.instrument.leaves import Leaves
from gradblame.instrument.line_tracer import LineTracer
from gradblame.instrument.loaders import Loaders
from gradblame.instrument.modes import Modes
from gradblame.instrument.operations import Operations
from gradblame.instrument.optimizers import Optimizers
from gradblame.instrument.own_frames import clean_tracebacks, forget_stand_ins
from gradblame.instrument.python_numbers import PythonNumbers
from gradblame.instrument.queries.program import RunningProgram
from gradblame.instrument.replicas import Replicas
from gradblame.instrument.routine import RoutinePasses
from gradblame.instrument.saved_tensors import SavedTensors
from gradblame.instrument.saved_values import SavedValues
from gradblame.instrument.scalers import Scalers
from gradblame.instrument.schedule import FIRST_STEPS
from gradblame.instrument.schedulers import Schedulers
from gradblame.instrument.seeding import Seeding
from gradblame.instrument.state_dicts import StateDicts
from gradblame.instrument.workers import Workers
from gradblame.instrument.writes import Writes
from gradblame.settings import Settings
from gradblame.trace.events import Event
from gradblame.trace.events.run import AuditBegins, AuditEnds, CellBegins
from gradblame.trace.needs import Needs

TORCH_VERSION = str(torch.__version__)


class Instruments:
    """Observes one process."""

    def __init__(self, settings: Settings, fail: Callable[[Exception], None]) -> None:
        core = self.core = Core(settings, fail)
        self._first_runs, self._numbers = FirstRuns(core), PythonNumbers(core)
        self._grad_mode = GradMode(core, self._first_runs)
        self._errors = Errors(core, self._grad_mode)
        self._writes = Writes(core, self._errors, self._first_runs)
        self.operations = Operations(core, self._errors, self._writes, self._grad_mode, self._numbers)
        self.optimizers = Optimizers(core)
        self.backwards = Backwards(core, self._errors, self._numbers, self.optimizers)
        self.tracer = LineTracer(core.calls)
        self._saved_values = SavedValues(core, SavedTensors(), self.tracer, self.operations)
        self.program = RunningProgram(core, self.optimizers, self._numbers, self._saved_values)
        self._routine = RoutinePasses(core, self.backwards, self.optimizers, self.program.lookout_for)
        self.program.loaders = Loaders(core)
        self.program.modes, self.program.replicas = Modes(core, self.backwards), Replicas(core)

    def install(
        self,
        needs: Needs,
        deliver: Callable[[Sequence[Event]], None],
        notice: Callable[[str], None],
        on_fault: Callable[[str, Exception], None],
    ) -> None:
        """`on_fault` hears of a part that cannot be installed, and that the rest can do without."""
        core, schedule = self.core, self.core.schedule
        core.needs, core.journal.deliver = needs, deliver
        schedule.may_record = not any(need.bars_mode for need in internals.MISSING.values())
        with core.guard():
            schedule.on_open.append(lambda: core.journal.emit(AuditBegins(core.clock.step)))
            schedule.on_close.append(self._audit_ends)
            if internals.HAS_TRACES:
                core.marks.install(core.patches)
            if schedule.may_record:
                self.operations.install()
            for instrument in (
                self._first_runs,
                self._grad_mode,
                self._numbers,
                self._writes,
                self.optimizers,
                self.program.loaders,
                self.program.replicas,
                Activations(core, self.operations),
                Checkpoints(core),
                Clips(core),
                StateDicts(core),
                Schedulers(core, self.optimizers),
                Scalers(core, self.optimizers),
            ):
                instrument.install()
            self._follow_modes_and_seeds()
            Leaves(core, self.operations, self.optimizers, self._first_runs).install()
            self.optimizers.on_extended.append(self._writes.read_new_modules)
            self._saved_values.saved.install(core.patches)
            if "saved_checksums" in needs.numbers:
                self._saved_values.install(self.optimizers)
            if internals.HAS_ENGINE_ENTRY:
                self.backwards.install()
                self._routine.install()
            CompiledCalls(core, self.operations, self.optimizers).install(notice, on_fault)
            schedule.open(1)
        core.modes.sync()

    def _follow_modes_and_seeds(self) -> None:
        core, seeding = self.core, Seeding(self.core)
        self.program.modes.install()
        Layers(core, self.program.modes, self._first_runs).install(self.operations)
        seeding.install(self.operations)
        Workers(core, seeding).install(self.program.loaders)

    def undo(self) -> None:
        """Leave torch as it was."""
        core = self.core
        core.is_on, core.journal.deliver = False, lambda events: None
        core.schedule.stop()
        self.tracer.stop()
        core.patches.undo()
        forget_stand_ins()

    def uncaught(self, error: BaseException) -> None:
        with self.core.guard():
            clean_tracebacks(error)
            if self.core.is_on:
                self._errors.uncaught(error)

    def finished(self, error: BaseException | None) -> None:
        with self.core.guard():
            self._errors.finished(error)

    def begin_cell(self, earlier_runs: Sequence[range], is_new_audit: bool) -> None:
        """Its first steps are audited."""
        core = self.core
        with core.guard():
            self._numbers.forget_source()
            if is_new_audit and core.schedule.is_open:
                self._audit_ends()
                core.journal.emit(AuditBegins(core.clock.step))
            core.journal.emit(CellBegins(tuple((run.start, run.stop) for run in earlier_runs)))
            core.schedule.open(core.clock.step + FIRST_STEPS)
        core.modes.sync()

    def read_source(self, tree: ast.AST) -> None:
        """For code that is in no module's file."""
        with self.core.guard():
            self._writes.wrap_out_calls(tree)

    def restart(self) -> None:
        """In a forked child, which starts with its parent's steps."""
        self.core.backlog.restart()
        self._routine.forget_plans()
        self.core.readings.forget()
        self.core.clock.restart()
        self.optimizers.steps = 0
        self.core.schedule.restart()
        self.core.schedule.is_recording = False

    def _audit_ends(self) -> None:
        self.core.journal.tell(AuditEnds(self.core.clock.step))
        self.core.storages.forget_audit()


def rank() -> tuple[int, ...]:
    """Of this process, if it has one."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return (torch.distributed.get_rank(),)
    number = os.environ.get("RANK", "")
    return (int(number),) if number.isdecimal() else ()
