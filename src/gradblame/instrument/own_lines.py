"""Hear the user's own lines through `sys.monitoring`, which Python has from 3.12 on.

A *point* is the start of a line, an arm of a conditional or a round of a loop within a line, or a return.
At each, the log of nodes begins another stretch. A point that is reached for the first time is an alarm,
and so is a line that follows another for the first time.
"""

import atexit
import dis
import sys
import threading
from collections.abc import Callable, Sequence
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, Literal

from gradblame.instrument.calls import Calls, Link, path_of
from gradblame.instrument.internals import is_in_backward, never_compiled, sequence_number
from gradblame.instrument.node_log import UNTRUSTED, NodeLog, Stretch
from gradblame.instrument.own_frames import STAND_IN_NAME
from gradblame.instrument.patches import MethodSpy, Patches, RestingSpy
from gradblame.source.owners import Owner
from gradblame.trace.calls import Line

MONITORING: Any = getattr(sys, "monitoring", None)
TOOLS = (4, 3)
"""Python sets the other places aside for debuggers, coverage, profilers and optimisers."""
QUIET_RUNS, QUIET_RUNS_PER_STEP = 200, 8
"""A point that has run so often and never made a node is muted, or plain Python would run much slower."""
CREDIT = 100
"""Runs of a point on trust. Then its frame is looked at, its runs are counted and the log is trimmed."""
MOST_POINTS = 200_000
"""A program that keeps compiling new code must not fill the memory with it."""
Form = Literal["line", "resume", "branch", "jump", "return"]
_EVENTS: dict[str, Form] = {
    "LINE": "line", "PY_RESUME": "resume", "BRANCH": "branch", "JUMP": "jump", "PY_RETURN": "return",
    "PY_YIELD": "return",
}  # fmt: skip


class _Point:
    """One point, whoever has called its function."""

    __slots__ = ("code", "is_quiet", "line", "runs")

    def __init__(self, code: CodeType, line: int) -> None:
        self.code, self.line, self.runs, self.is_quiet = code, line, 0, True


class _Visitor(threading.local):
    """Whether this thread has run a line of the user's before."""

    is_known = False


def free_tool() -> int | None:
    return next((tool for tool in TOOLS if MONITORING.get_tool(tool) is None), None) if MONITORING else None


class OwnLines:
    """Keeps the log's open stretch in step with the program."""

    def __init__(self, calls: Calls, log: NodeLog, fail: Callable[[Exception], None]) -> None:
        self.calls, self.log, self.fail = calls, log, fail
        self.on_first_run: Callable[[], None] = lambda: None
        self._codes: dict[int, CodeType] = {}
        self._points: dict[int, _Point] = {}
        self._edges: set[tuple[int, int, int]] = set()
        self._arms: dict[int, set[int]] = {}
        """For each conditional within a line, where it has led."""
        self._muted: dict[Line, list[CodeType]] = {}
        self._muffled: set[int] = set()
        """The codes that have a muted point."""
        self._busy_lines: set[Line] = set()
        self._busy_functions: set[tuple[str, str]] = set()
        """These have made nodes."""
        self._visitor = _Visitor()
        self._resting: Sequence[MethodSpy] = ()
        self._cut = (UNTRUSTED, UNTRUSTED)
        """While spies rest, no point is entered on trust. This is the stretch and its `next`."""
        log.on_pattern = self._learnt

    def install(self, tool: int, patches: Patches) -> None:
        events, self._tool = MONITORING.events, tool
        self._events = sum(getattr(events, name) for name in _EVENTS)
        MONITORING.use_tool_id(tool, "gradblame")
        patches.on_undo(self._undo)
        atexit.register(self._undo)  # Python goes on calling back while it clears our modules.
        for name, form in _EVENTS.items():
            MONITORING.register_callback(tool, getattr(events, name), self._trusting(form))
        MONITORING.register_callback(tool, events.PY_START, self._started)
        MONITORING.set_events(tool, events.PY_START)
        MONITORING.restart_events()  # An earlier watch of this process has heard of each function already.
        for top in sys._current_frames().values():
            frame: FrameType | None = top
            while frame is not None:
                self._started(frame.f_code, 0)
                frame = frame.f_back

    def split(self, link: Link) -> None:
        """At a backward. A library's loop may run none of the user's lines from one step to the next."""
        log = self.log
        if get_ident() != log.thread:
            log.follow_training()
            return
        if (number := sequence_number()) != log.opened_at:
            log.close(number)
        log.stretch = link.stretches.get(0) or self._rest_of_line(link, 0, None, sys._getframe(1))

    def rest(self, spies: Sequence[MethodSpy]) -> None:
        """Until `wake`, or until the next of the user's lines in any thread."""
        stretch = self.log.stretch
        if spies and not self._resting:
            self._resting, self._cut, stretch.next = spies, (stretch, stretch.next), UNTRUSTED
        for spy in spies:
            spy.__class__ = RestingSpy

    def wake(self) -> None:
        spies, self._resting = self._resting, ()
        if spies:
            self._cut[0].next = self._cut[1]
        for spy in spies:
            spy.__class__ = MethodSpy

    def _undo(self) -> None:
        atexit.unregister(self._undo)
        if not self._events:
            return
        self._events = 0
        self.log.hold_marks(sys.maxsize // 2)
        MONITORING.set_events(self._tool, 0)
        for code in self._codes.values():
            MONITORING.set_local_events(self._tool, code, 0)
        for name in (*_EVENTS, "PY_START"):
            MONITORING.register_callback(self._tool, getattr(MONITORING.events, name), None)
        MONITORING.free_tool_id(self._tool)

    @never_compiled
    def _started(self, code: CodeType, offset: int) -> object:
        try:
            if self._is_own(code) and id(code) not in self._codes:
                if len(self._points) < MOST_POINTS:
                    self._codes[id(code)] = code
                    _make_room_for_debugger(self._tool, code)
                    MONITORING.set_local_events(self._tool, code, self._events)
                else:
                    self.log.hold_marks(sys.maxsize // 2)
        except RecursionError:
            return None
        except Exception as fault:
            self.fail(fault)
        return MONITORING.DISABLE

    def _is_own(self, code: CodeType) -> bool:
        return self.calls.owners[code.co_filename] is Owner.USER and code.co_name != STAND_IN_NAME

    def _trusting(self, form: Form) -> Callable[..., object]:
        """Most points follow the same point as last time, and then need no look at their frame.

        A stretch stands for its callers too, so this holds for a call and a return as it does for a line.
        """
        log, in_full = self.log, self._callback(form)
        add_bound, add_stretch = log.bounds.append, log.stretches.append
        is_line, is_jump, shift = form == "line", form in ("branch", "jump"), int(form == "return")

        @never_compiled
        def reached(code: CodeType, source: int, target: Any = None) -> object:
            before = log.stretch
            stretch = before.next
            if is_line:
                is_next = stretch.at_line == source
            else:
                is_next = stretch.at_offset == (target if is_jump else source + shift)
            if is_next and stretch.point_code is code and stretch.credit and get_ident() == log.thread:
                if (number := sequence_number()) != (first := log.opened_at):
                    if number - first != before.usual:
                        return in_full(code, source, target)
                    add_stretch(before)
                    add_bound(first)
                    log.opened_at = number
                stretch.credit -= 1
                log.stretch = stretch
                return None
            return in_full(code, source, target)

        return reached

    def _callback(self, form: Form) -> Callable[[CodeType, int, Any], object]:
        log, calls, getframe, disable = self.log, self.calls, sys._getframe, MONITORING.DISABLE
        is_jump, shift = form in ("branch", "jump"), form == "return"

        @never_compiled
        def reached(code: CodeType, source: int, target: Any) -> object:
            try:
                if self._resting:
                    self.wake()
                frame = getframe(2)
                above: Any = frame.f_trace
                if type(above) is not Link:
                    above = calls.above(frame)
                # Instructions lie at even offsets, which leaves the odd ones for what follows a return.
                key = id(code) + (target if is_jump else frame.f_lasti + shift)
                stretch = above.stretches.get(key)
                if stretch is None:
                    if is_jump and not self._is_within_line(form, code, source, target):
                        return disable
                    stretch = self._new_stretch(form, above, key, frame)
                before = log.stretch
                if get_ident() == log.thread:
                    if (number := sequence_number()) != log.opened_at:
                        log.close(number)
                    if form == "line" and before.next is not stretch and before.above is above:
                        self._followed(before, stretch)
                    log.stretch = before.next = stretch
                else:
                    self._in_other_thread()
                runs, stretch.credit = CREDIT + 1 - stretch.credit, CREDIT
                if (point := stretch.point) is not None and point.is_quiet:
                    point.runs += runs
                    if point.runs > QUIET_RUNS + QUIET_RUNS_PER_STEP * log.step and self._is_hot(point):
                        return disable if self._mute(form, point, source, before) else None
            except RecursionError:  # The program is about to have its own.
                pass
            except Exception as fault:
                self.fail(fault)
            return None

        return reached

    def _followed(self, before: Stretch, stretch: Stretch) -> None:
        """A line that stops running, such as a `zero_grad` under an `if`, shows in no other way."""
        if (
            before.code is stretch.code
            and (edge := (id(stretch.code), before.line, stretch.line)) not in self._edges
        ):
            self._edges.add(edge)
            self.on_first_run()

    def _is_hot(self, point: _Point) -> bool:
        """By the clock: the log's step lags while there is a backlog."""
        return point.runs > QUIET_RUNS + QUIET_RUNS_PER_STEP * self.log.clock.forward_step

    def _is_within_line(self, form: Form, code: CodeType, source: int, target: int) -> bool:
        """Any other jump leads to the start of a line, which is a point anyway."""
        if form == "jump":
            return target < source and _line_at(code, target) == _line_at(code, source)
        instructions, following = code.co_code, source + 2
        if not dis.opname[instructions[source]].startswith("POP_JUMP"):
            return False
        while dis.opname[instructions[following]] == "CACHE":
            following += 2
        if _line_at(code, following) != _line_at(code, source):
            return False
        self._arms.setdefault(id(code) + source, set()).add(target)
        return True

    def _new_stretch(self, form: Form, above: Link, key: int, frame: FrameType) -> Stretch:
        """Its nodes get marks, from which it learns its pattern."""
        code, point = frame.f_code, self._points.get(key)
        if point is None:
            line = frame.f_lineno if form == "line" else _line_at(code, key - id(code))
            point = self._points[key] = _Point(code, line)
            if form in ("line", "branch"):
                self.on_first_run()
        self.log.hold_marks(1)
        if form == "return":
            stretch = self._rest_of_line(above, key, point, frame.f_back)
        else:
            stretch = above.stretches[key] = Stretch(above, code, point.line, point)
            stretch.is_muffled = lambda: id(code) in self._muffled
        stretch.point_code, stretch.credit = code, CREDIT
        if form == "line":
            stretch.at_line = point.line
        else:
            stretch.at_offset = key - id(code)
        return stretch

    def _rest_of_line(self, above: Link, key: int, point: _Point | None, frame: FrameType | None) -> Stretch:
        while frame is not None and not self._is_own(frame.f_code):
            frame = frame.f_back
        home = id(frame.f_code) if frame else 0
        stretch = above.stretches[key] = Stretch(above, None, 0, point)
        stretch.is_muffled = lambda: home in self._muffled
        return stretch

    def _in_other_thread(self) -> None:
        """Its numbers would be taken for those of the followed thread, so its nodes need marks."""
        if (sequence_number() or not self._visitor.is_known) and not is_in_backward():
            self._visitor.is_known = True
            self.log.hold_marks(2)

    def _mute(self, form: Form, point: _Point, source: int, before: Stretch) -> bool:
        code, point.runs = point.code, 0
        file = path_of(code.co_filename)
        if (file, point.line) in self._busy_lines and form != "return":
            point.is_quiet = False
            return False
        if form == "return" and before.code is code:
            return False
        # Python mutes both arms at once, and the other one may yet cut a graph.
        is_half_seen = form == "branch" and len(self._arms.get(id(code) + source, ())) < 2
        if is_half_seen and (file, code.co_qualname) in self._busy_functions:
            return False
        self._muffled.add(id(code))
        codes = self._muted.setdefault((file, point.line), [])
        if not any(code is known for known in codes):
            codes.append(code)
        return True

    def _learnt(self, links: tuple[Link, ...]) -> None:
        """A muted line that makes nodes after all must be heard again."""
        for own in {link.call.own for link in links}:
            for call in own or ():
                if call.is_direct and call.line not in self._busy_lines:
                    self._busy_lines.add(call.line)
                    self._busy_functions.add((call.position.file, call.position.function))
                    for code in self._muted.pop(call.line, ()):
                        MONITORING.set_local_events(self._tool, code, 0)
                        MONITORING.set_local_events(self._tool, code, self._events)


def _make_room_for_debugger(tool: int, code: CodeType) -> None:
    """Python 3.13's pdb would stop one line late.

    It asks for instructions and then for lines. Where that makes it the second tool of one event, Python
    forgets the first wish, unless the code has had two tools before.
    """
    if sys.version_info[:2] == (3, 13) and (spare := free_tool()) is not None:
        try:
            MONITORING.use_tool_id(spare, "gradblame")
        except ValueError:  # Another thread has just taken it.
            return
        try:
            for wishes in (MONITORING.events.INSTRUCTION, 0):
                for each in (tool, spare):
                    MONITORING.set_local_events(each, code, wishes)
        finally:
            MONITORING.free_tool_id(spare)


def _line_at(code: CodeType, offset: int) -> int:
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return line or code.co_firstlineno
