"""A mark for each graph node, with the stack that made it.

In anomaly mode torch asks `torch.fx.traceback.format_stack` for a trace of each new node. We turn the
mode on, answer with a mark, and hide from the program that the mode is on. From Python 3.12 the mode is off
on routine steps, and a node gets its mark from the log of nodes when somebody asks for it.
"""

import contextlib
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, partial
from re import compile as pattern
from threading import get_ident
from types import CodeType, NoneType
from typing import Any

import torch
import torch.fx.traceback

from gradblame.instrument.calls import Calls, Link
from gradblame.instrument.clock import Clock
from gradblame.instrument.internals import (
    ENGINE_ENTRY,
    HAS_SEQUENCE_NUMBERS,
    Node,
    is_in_backward,
    never_compiled,
    unwatched,
)
from gradblame.instrument.node_log import LONG_HOLD, NodeLog, Stretch
from gradblame.instrument.own_lines import OwnLines, free_tool
from gradblame.instrument.patches import Patches
from gradblame.instrument.schedule import Schedule
from gradblame.trace.calls import Call

USUALLY_ALIVE = 3
"""Steps with a live token: this one, the last, and one whose marks the nodes of the leaves keep."""
STEPS_AFTER_GROWTH = 8
"""When more are alive than ever before, all nodes are marked for so long, so that each kept graph counts."""
FIRST_NODE_PERIOD = 7
"""Steps. A loss always holds its step's token. So often the first node does too, on which most rest."""
PASSES_ALIVE = 4
"""A graph that outlives so many backward passes may be kept by mistake."""
_UNMARKED = pattern(r"(?s)\s*Error detected in (.*?)\. No forward pass information")
_ANOMALY_HINT = "Hint: the backtrace further above"
_QUIET = (
    "ignore",
    pattern(r"(?s)\s*(Error detected in|Previous calculation was induced)"),
    UserWarning,
    None,
    0,
)


class StepToken:
    """Shared by the marks of one step, so it lives for as long as any graph of that step does."""

    __slots__ = ("__weakref__", "marks", "step")
    marks: "Marks"
    step: int


class Mark:
    """When and where a node was made."""

    __slots__ = ("__weakref__", "above", "borrowed", "code", "leaves", "offset", "ordinal", "place", "token")
    above: Link | None
    """None for a mark from the log."""
    code: CodeType | None
    offset: int
    place: tuple[Stretch, int, int, type]
    """From the log: the stretch, and what `Stretch.call_of` needs."""
    token: StepToken
    ordinal: int
    leaves: int
    """The set of leaves below the node, once an audit has asked."""
    borrowed: list[Any]
    """What a checkpoint will read again. Set by audits alone."""

    @property
    def link(self) -> Link | None:
        """Worked out only if somebody asks."""
        above = self.above
        return above if above is None or self.code is None else above.below(self.code, self.offset)

    @property
    def call(self) -> Call | None:
        """None where the log leaves the line in doubt."""
        return self.place[0].call_of(*self.place[1:]) if (link := self.link) is None else link.call

    def __iter__(self) -> Iterator[str]:
        """Torch reads a node's trace only when that node has failed, to warn with it."""
        reader = sys._getframe().f_back
        if reader is None or reader.f_code.co_name != "set_stack_trace":
            self.token.marks.node_failed(self)
        return iter(())

    def copy(self) -> list[str]:
        """AOT autograd copies each node's trace while it compiles, and gives it to `set_stack_trace`."""
        return []


class _Trace(list[str]):
    """A real trace, for a program that has turned anomaly mode on itself."""

    mark: Mark

    def __iter__(self) -> Iterator[str]:
        reader, marks = sys._getframe().f_back, self.mark.token.marks
        if reader is None or reader.f_code.co_name == ENGINE_ENTRY:
            marks.failed = marks.failed or self.mark
        return super().__iter__()


class LateMark:
    """On the root of a routine pass. It gets the real mark when the backlog is worked off."""

    __slots__ = ("__weakref__", "mark")
    mark: Mark | None

    def __getattr__(self, name: str) -> Any:
        if name == "mark" and _logging is not None:
            _logging.clock.settle()
        return object.__getattribute__(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(getattr(self, "mark", None) or ())


_logging: "Marks | None" = None
"""Those that are installed, if they keep a log."""


def mark_of(node: Node) -> Mark | None:
    """Call this before any other use of a node's metadata, or `graphs.failed_mark` cannot tell the node."""
    metadata = node.metadata
    trace = metadata.get("traceback_")
    if type(trace) is Mark:
        return trace
    if trace is not None or _logging is None:
        return getattr(trace, "mark", None)
    _logging.clock.catch_up()
    mark = _logging.from_log(node._sequence_nr(), type(node))
    if mark is not None:
        metadata["traceback_"] = mark
    return mark


def ordinal_of(node: Node) -> int:
    """0 for a node that was made before the watch began."""
    mark = mark_of(node)
    return mark.ordinal if mark else 0


class _NameOfFailed:
    """In place of a pattern in a filter of warnings. Torch names a failed node that has no mark."""

    name = ""

    def match(self, message: str) -> bool:
        if found := _UNMARKED.match(message):
            self.name = found[1]
        return bool(found)


class Marks:
    """Puts the marks on, and keeps anomaly mode looking as the program has set it."""

    def __init__(self, clock: Clock, calls: Calls, schedule: Schedule) -> None:
        self.clock, self.calls, self.schedule = clock, calls, schedule
        self.live_tokens: dict[int, weakref.ref[StepToken]] = {}
        self.token = self._token_of(clock.step)
        self.live_tokens.clear()  # The nodes of the leaves keep the first step's alive.
        self.recent: deque[Callable[[], object]] = deque([NoneType] * PASSES_ALIVE, PASSES_ALIVE)
        """Weak references to the marks of the latest routine steps, the oldest first."""
        self.listener: Callable[[Mark], None] | None = None
        self.failed: Mark | None = None
        self.wanted = (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
        """Anomaly mode as the program believes it to be: on, and checking for NaN."""
        self.log: NodeLog | None = None
        self.lines: OwnLines | None = None
        self.failed_name = _NameOfFailed()
        self._filter = ("ignore", self.failed_name, UserWarning, None, 0)
        self._marks_all, self._wants_one, self._passes = True, False, 0
        self._held_until, self._most_alive, self._is_undone = 0, USUALLY_ALIVE, False
        self._set_anomaly = torch.set_anomaly_enabled
        self._real_trace: Callable[[], list[str]] = getattr(torch.fx.traceback, "format_stack", list)

    def tick_at(self, number: int) -> int:
        """The ordinal of an event in the backlog, which came when the next node had this number."""
        if self.log is not None:
            self.log.count_up_to(number)
        return self.clock.reserve(1)

    def follow_clock(self, number: int | None = None) -> None:
        """The backlog gives the number that the next node had at the time."""
        if self.token.step < (step := self.clock.forward_step):
            self.token = self._token_of(step)
            if self.log is not None:
                self.log.count_nodes() if number is None else self.log.count_up_to(number)
                self.log.step = step
                if len(self.live_tokens) > self._most_alive:
                    self._most_alive = len(self.live_tokens)
                    self.hold(STEPS_AFTER_GROWTH)
                was_on, self._marks_all = self._marks_all, self.schedule.is_open or step <= self._held_until
                self._wants_one |= step % FIRST_NODE_PERIOD == 0
                if was_on or self._marks_all or self._wants_one:
                    self._apply()

    def hold(self, steps: int = 0) -> None:
        """Mark every node from now on, for so many more steps."""
        self._held_until = max(self._held_until, self.clock.step + steps)
        if not self._marks_all:
            self._marks_all = True
            self._apply()

    def is_step_alive(self, step: int) -> bool:
        return step in self.live_tokens

    def deliver(self, reference: weakref.ref[LateMark], number: int, kind: type) -> int:
        """Give a root its mark, if it is still alive. Returns its ordinal."""
        if (late := reference()) is not None:
            late.mark = self.from_log(number, kind)
        time = None if self.log is None else self.log.time_of(number)
        return time[0] if time else 0

    def from_log(self, number: int, kind: type) -> Mark | None:
        log = self.log
        if log is None or (time := log.time_of(number)) is None or (place := log.place_of(number)) is None:
            return None
        mark = Mark()
        mark.above, mark.place, mark.ordinal = None, (*place, kind), time[0]
        mark.token = self.token if self.token.step == time[1] else self._token_of(time[1])
        return mark

    def enter_backward(self) -> Any:
        """In anomaly mode torch tells which node has failed. Returns what `leave_backward` needs."""
        self._passes += 1
        if not self.wanted[0]:
            self._set_anomaly(True, False)
        filters: Any = warnings.filters
        filters.insert(0, self._filter)
        return filters

    def leave_backward(self, filters: Any) -> None:
        self._passes -= 1
        self._apply()
        if self._filter in filters:
            filters.remove(self._filter)

    def _apply(self) -> None:
        is_wanted, checks_nan = self.wanted
        if (self._marks_all or self._wants_one or self._passes) and not self._is_undone:
            self._set_anomaly(True, is_wanted and checks_nan)
        else:
            self._set_anomaly(is_wanted, checks_nan)

    def _token_of(self, step: int) -> StepToken:
        tokens, reference = self.live_tokens, self.live_tokens.get(step)
        token = None if reference is None else reference()
        if token is None:
            token = StepToken()
            token.marks, token.step = self, step
            tokens[step] = weakref.ref(token, partial(tokens.pop, step))
        return token

    def keep_log(self, patches: Patches, fail: Callable[[Exception], None]) -> None:
        """If this Python can tell of the user's lines cheaply."""
        global _logging
        if (tool := free_tool()) is not None and HAS_SEQUENCE_NUMBERS:
            log = self.log = NodeLog(self.clock, Stretch(self.calls.root, None, 0, None), self.hold)
            self.lines, self.clock.catch_up = OwnLines(self.calls, log, fail), log.count_nodes
            _logging = self
            patches.on_undo(self._forget_log)
            self.schedule.on_open.append(self.hold)
            self.lines.install(tool, patches)

    def _forget_log(self) -> None:
        global _logging
        _logging = self.log = self.lines = None
        self.clock.catch_up = bool

    def _logged(self, log: NodeLog, mark: Mark) -> None:
        if get_ident() == log.thread and (link := mark.link) is not None:
            log.saw_mark(link)
            if self._wants_one:
                self._wants_one = False
                self.recent.append(weakref.ref(mark))
                self._apply()
        elif self.clock.has_begun and not is_in_backward():
            self.hold(LONG_HOLD)

    def install(self, patches: Patches) -> None:
        clock, count, getframe, calls = self.clock, self.clock.count, sys._getframe, self.calls

        @never_compiled
        def format_stack() -> Any:
            mark = Mark()
            try:
                frame = getframe(1)
            except ValueError:  # A thread of the engine's has no frame but this one.
                mark.code, mark.above = None, calls.bottom()
            else:
                mark.code, mark.offset, known = frame.f_code, frame.f_lasti, frame.f_trace
                mark.above = known if type(known) is Link else calls.above(frame)
            if self.log is None:
                mark.ordinal, mark.token = count(), self.token
            else:
                self._logged(self.log, mark)
                mark.ordinal, mark.token = count() + clock.reserved, self.token
            if self.listener is not None:
                self.listener(mark)
            return self._with_real_trace(mark) if self.wanted[0] else mark

        def set_anomaly_enabled(enabled: bool, check_nan: bool = True) -> None:
            self._set_anomaly(enabled, check_nan)  # Bad arguments raise what they always do.
            self.wanted = (enabled, check_nan)
            self._apply()

        patches.replace(torch.fx.traceback, "format_stack", format_stack)
        patches.replace(torch, "set_anomaly_enabled", set_anomaly_enabled)
        patches.replace(torch, "is_anomaly_enabled", lambda: self.wanted[0])
        patches.replace(torch, "is_anomaly_check_nan_enabled", lambda: self.wanted[1])
        patches.on_undo(self._let_go)
        set_anomaly_enabled(*self.wanted)

    def _let_go(self) -> None:
        """A backward that is under way must not turn the mode on again."""
        self._is_undone = True
        self._apply()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Anomaly mode as the program has it. The compiled autograd of torch 2.4 refuses to run in it."""
        self._set_anomaly(*self.wanted)
        try:
            yield
        finally:
            self._apply()

    def _with_real_trace(self, mark: Mark) -> _Trace:
        lines = self._real_trace()
        trace = _Trace(line for line in lines if "gradblame stand-in" not in line and _FOLDER not in line)
        trace.mark = mark
        return trace

    def node_failed(self, mark: Mark) -> None:
        """Under `create_graph` the node's parents are read after it, so the first call counts."""
        self.failed = self.failed or mark
        # `warnings.filterwarnings` would make the program repeat the warnings that it has shown already.
        filters: Any = warnings.filters
        if _QUIET not in filters:
            filters.insert(0, _QUIET)

    def hide_anomaly_mode(self, error: BaseException) -> Mark | None:
        """After a failure: leave the error as it would be without us, and return the mark that failed."""
        failed, self.failed = self.failed, None
        filters: Any = warnings.filters
        with contextlib.suppress(ValueError):
            filters.remove(_QUIET)
        message = error.args[0] if error.args else None
        if not self.wanted[0] and isinstance(message, str) and _ANOMALY_HINT in message:
            before, _, after = message.partition(_ANOMALY_HINT)
            error.args = (before + _plain_hint(self._set_anomaly) + after.partition("Good luck!")[2],)
            self._apply()
        return failed


_FOLDER = __file__.rpartition("marks.py")[0]


@cache
def _plain_hint(set_anomaly: Callable[[bool, bool], None]) -> str:
    """The hint's words differ by version, so provoke the error once with anomaly mode off."""
    set_anomaly(False, True)
    try:
        with unwatched(), torch.enable_grad(), torch.autograd.graph.disable_saved_tensors_hooks(""):
            result = torch.zeros((), device="cpu", requires_grad=True).exp()
            node: Node = result.grad_fn
            result.detach().zero_()
            node(result.detach())
    except RuntimeError as error:
        if "Hint:" in str(error):
            return "Hint:" + str(error).partition("Hint:")[2].partition("\n")[0]
    finally:
        set_anomaly(True, False)
    return "Hint: enable anomaly detection to find the operation that failed to compute its gradient."
