"""For `--break`: count the passes of the user's lines, and in the second run stop before the guilty one.

An event is seen in the middle of its line, too late to stop. So the first run notes the clock at the start
of each pass, which turns an event's ordinal into the number of a pass. Both runs trace in the same way.
"""

import contextlib
import os
import sys
import threading
from array import array
from bisect import bisect_right
from collections import Counter
from pathlib import Path
from types import FrameType
from typing import Any

from gradblame.findings import Finding, Frame
from gradblame.instrument.internals import never_compiled
from gradblame.session.session import Session, current
from gradblame.settings import INBOX_VARIABLE
from gradblame.stopping import REACHED_SUFFIX, STOP_VARIABLE, STOPS_SUFFIX, Line, Stop

PASSES_KEPT = 20_000
"""For each line and its callers."""
CALLERS_KEPT = 8
"""Enough to tell the calls of one helper apart."""
Lines = tuple[Line, ...]


def attach() -> None:
    session = current()
    assert session is not None
    order = os.environ.get(STOP_VARIABLE)
    tracer = _Passes(session, Stop.decode(order) if order else None)
    if order is None:
        session.listeners.insert(0, _Stops(session, tracer).store)
    tracer.start()


class _Log:
    """The latest passes of one line: the clock at the start of each, and its number among all callers."""

    def __init__(self) -> None:
        self.ordinals, self.overall = array("q"), array("q")
        self.dropped = 0

    def add(self, ordinal: int, overall: int) -> int:
        if len(self.ordinals) == PASSES_KEPT:
            self.dropped += PASSES_KEPT // 2
            del self.ordinals[: PASSES_KEPT // 2], self.overall[: PASSES_KEPT // 2]
        self.ordinals.append(ordinal)
        self.overall.append(overall)
        return self.dropped + len(self.ordinals)

    def index_at(self, ordinal: int) -> int:
        """That of the pass in which the event happened. -1 if it is older than the log."""
        return bisect_right(self.ordinals, ordinal) - 1


class _Passes:
    """Python has room for one tracer, so this one drives the instruments' own too."""

    def __init__(self, session: Session, target: Stop | None) -> None:
        self.session, self.target, self.tracer = session, target, session.instruments.tracer
        self.logs: dict[Lines, _Log] = {}
        self._overall: Counter[Line] = Counter()

    def start(self) -> None:
        if sys.gettrace() is None:
            self.tracer.is_driven = True
            self.session.instruments.core.patches.on_undo(self._stop)
            threading.settrace(self._called)
            sys.settrace(self._called)
            frame: FrameType | None = sys._getframe()
            while frame is not None:
                frame.f_trace = self._called(frame, "call", None)
                frame = frame.f_back

    def _stop(self) -> None:
        threading.settrace(None)
        if sys.gettrace() == self._called:
            sys.settrace(None)
            self.tracer.set_frames(None)

    @never_compiled
    def _called(self, frame: FrameType, event: str, argument: object) -> Any:
        if not self.session.is_on or not self.tracer.is_own(frame):
            return None
        callers: list[Line] = []
        caller = frame.f_back
        while caller is not None and len(callers) < CALLERS_KEPT:
            if self.tracer.is_own(caller):
                callers.append((caller.f_code.co_filename, caller.f_lineno))
            caller = caller.f_back
        return _InFrame(self, tuple(callers)).stepped

    def passed(self, frame: FrameType, event: str, callers: Lines) -> bool:
        """Count the event. True if it is the start of the pass to stop at."""
        self.tracer.stepped(frame, event, None)
        if event != "line":
            return False
        self.session.clock.settle()  # At the same moments in both runs, so that they count alike.
        line, target = (frame.f_code.co_filename, frame.f_lineno), self.target
        if target is not None and line != target.lines[0]:
            return False
        lines = (line, *callers)
        log = self.logs.get(lines) or self.logs.setdefault(lines, _Log())
        self._overall[line] += 1
        count = log.add(self.session.clock.now, self._overall[line])
        return target is not None and (lines, count, self.session.ranks) == (
            target.lines,
            target.count,
            target.ranks,
        )

    def hand_over(self, frame: FrameType) -> Any:
        """Open the debugger. It would wait for the next line, so give it the event of this one."""
        assert self.target is not None
        has_strayed = self.session.clock.now != self.target.ordinal
        with contextlib.suppress(OSError):
            _inbox_file(REACHED_SUFFIX).touch()
        self.session.stop()
        print(self.target.on_arrival, file=sys.stderr, flush=True)
        if has_strayed:
            print(self.target.on_straying, file=sys.stderr, flush=True)
        breakpoint()
        return frame.f_trace(frame, "line", None) if frame.f_trace else None


class _InFrame:
    """The tracer of one frame, which knows the frame's callers."""

    def __init__(self, passes: _Passes, callers: Lines) -> None:
        self.passes, self.callers = passes, callers

    @never_compiled
    def stepped(self, frame: FrameType, event: str, argument: object) -> Any:
        if self.passes.passed(frame, event, self.callers):
            return self.passes.hand_over(frame)
        return self.stepped


class _Stops:
    """Each finding's stop is worked out when it is found, while the latest passes are the ones that count."""

    def __init__(self, session: Session, passes: _Passes) -> None:
        self.session, self.passes = session, passes
        self._stops: dict[object, Stop | None] = {}

    def store(self) -> None:
        findings = self.session.verdicts.findings
        new = [f for f in findings if f.severity != "note" and f.identity not in self._stops]
        if new:
            self._stops |= {finding.identity: self._stop_for(finding) for finding in new}
            text = "\n".join(stop.encode() for stop in self._stops.values() if stop)
            with contextlib.suppress(OSError):
                _inbox_file(".draft").write_text(text, encoding="ascii")
                _inbox_file(".draft").replace(_inbox_file(STOPS_SUFFIX))

    def _stop_for(self, finding: Finding) -> Stop | None:
        site, moment = finding.site("cause"), self.session.verdicts.moments.get(finding.identity)
        if site is None:
            return None
        own = [frame for frame in reversed(site.stack) if frame.own]
        ordinal = moment.first if moment else self.session.clock.now
        logs = {k: log for k, log in list(self.passes.logs.items()) if _is_at(k[0], site.frame, True)}
        logs = {k: log for k, log in logs.items() if log.index_at(ordinal) >= 0}
        logs = {k: log for k, log in logs.items() if all(map(_is_at, k[1:], own[1:]))} or logs
        if not logs:
            return None
        lines, log = max(logs.items(), key=lambda item: item[1].overall[item[1].index_at(ordinal)])
        index = log.index_at(ordinal)
        if moment is not None:
            index += round((log.index_at(moment.last) - index) * moment.share)
        return Stop(
            kind=finding.kind,
            cause=(site.file, site.line),
            lines=lines,
            count=log.dropped + index + 1,
            overall=log.overall[index],
            ordinal=log.ordinals[index],
            is_exact=moment is not None or self._overall_passes(lines[0]) == 1,
            ranks=self.session.ranks,
        )

    def _overall_passes(self, line: Line) -> int:
        return max(log.overall[-1] for lines, log in list(self.passes.logs.items()) if lines[0] == line)


def _is_at(line: Line, frame: Frame, exactly: bool = False) -> bool:
    last = frame.line if exactly else frame.end_line or frame.line
    return frame.line <= line[1] <= last and frame.file in (line[0], os.path.abspath(line[0]))


def _inbox_file(suffix: str) -> Path:
    return Path(os.environ[INBOX_VARIABLE], f"{os.getpid()}{suffix}")
