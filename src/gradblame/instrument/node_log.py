"""When and where nodes were made, told by autograd's sequence numbers and with no mark on any node.

A thread numbers its nodes 0, 1, 2, ... as it makes them. So it is enough to note the next number whenever
the program reaches another of the user's lines, and at each event. This follows one thread.
"""

from array import array
from bisect import bisect_right
from collections.abc import Callable
from threading import get_ident
from types import CodeType
from typing import Any

from gradblame.instrument.calls import Link, path_of
from gradblame.instrument.clock import Clock
from gradblame.instrument.internals import sequence_number
from gradblame.source.owners import Owner
from gradblame.trace.calls import NOWHERE, Call, Position

MOST_ENTRIES = 200_000
"""In each of the two logs, together 10 MB. Then the older half goes."""
MOST_PATTERNS = 16
"""For one stretch. A library's own loop makes another number of nodes each time."""
LONG_HOLD = 1_000
"""Steps for which nodes get marks, once the program has done something that the log cannot follow."""


class Stretch:
    """What runs from one point of a user's line, reached by one chain of calls, to the next point."""

    __slots__ = (
        "above", "at_line", "at_offset", "code", "credit", "is_muffled", "line", "next", "patterns", "point",
        "point_code", "usual",
    )  # fmt: skip

    def __init__(self, above: Link, code: CodeType | None, line: int, point: Any) -> None:
        self.above, self.code, self.line, self.point = above, code, line, point
        """With no code, it is the rest of the line that called `above`. A point is kept while it is quiet."""
        self.patterns: dict[int, tuple[Link, ...]] = {}
        """By the number of nodes that it made: where each was made, as marks once showed."""
        self.usual = 0
        """The number of nodes that it made last, if no marks are needed to learn from that."""
        self.next: Stretch = UNTRUSTED
        """The stretch that came after it last time."""
        self.point_code: CodeType | None = None
        self.at_line: int = -1
        self.at_offset: int = -1
        """Where it begins: at the start of a line, or else at an offset."""
        self.credit = 0
        """How many more times it may be entered on trust, as the `next` of another."""
        self.is_muffled: Callable[[], bool] = bool
        """Whether it may go on into lines that no longer tell of themselves."""

    def call_of(self, index: int, count: int, kind: type) -> Call | None:
        """Where the node of this class was made, which came at this index among so many."""
        pattern = self.patterns.get(count)
        if pattern is not None and kind in (pattern[index].kinds or (kind,)):
            return pattern[index].call
        if self.is_muffled() and (pattern is not None or len(self.patterns) < 2):
            return None  # It has never varied, so a muted line may be what is new.
        calls = {link.call for links in self.patterns.values() for link in links if kind in link.kinds}
        if len(calls) == 1:
            return calls.pop()
        own = {call.own for call in calls}
        if len(own) == 1:
            return own.pop()
        if self.is_muffled():
            return None
        return self._whole_line() if pattern is None else pattern[index].call.own

    def _whole_line(self) -> Call | None:
        if self.code is not None:
            file, name = path_of(self.code.co_filename), self.code.co_qualname
            return self.above.calls.call(Position(file, name, self.line, owner=Owner.USER), self.above.call)
        own = self.above.call.own
        if own is None:
            return None
        position = own.position._replace(end_line=None, column=None, end_column=None)
        return self.above.calls.call(position, own.caller or NOWHERE)


UNTRUSTED = Stretch.__new__(Stretch)
"""As the `next` of a stretch, it fits no point."""
UNTRUSTED.at_line = UNTRUSTED.at_offset = -1


class NodeLog:
    """Two logs by sequence number: one gives a node its ordinal and its step, the other its stretch."""

    def __init__(self, clock: Clock, start: Stretch, hold_marks: Callable[[int], None]) -> None:
        self.clock, self.hold_marks = clock, hold_marks
        self.step = clock.step
        """To which new nodes belong."""
        self.on_pattern: Callable[[tuple[Link, ...]], None] = lambda links: None
        self.stretch = start
        self.marked: dict[int, Link] = {}
        """The nodes of the open stretch that got a mark."""
        self.bounds, self.stretches = array("q"), list[Stretch | None]()
        """Each stretch made the nodes from its bound up to the next. None stands for nodes with marks."""
        self._starts, self._ends, self._ordinals, self._steps = (array("q") for _ in range(4))
        self._has_moved = False
        self._follow_this_thread()

    def _follow_this_thread(self) -> None:
        self.thread = get_ident()
        self.opened_at = self._counted = sequence_number()
        del self.bounds[:], self.stretches[:]

    def follow_training(self) -> None:
        """At a backward in another thread. Only empty logs can move: each thread has its own numbers."""
        if not self._has_moved and not self._starts and not any(self.stretches):
            self._has_moved = True
            self._follow_this_thread()
            self.stretch, self.marked = Stretch(self.stretch.above.calls.root, None, 0, None), {}
        self.hold_marks(2)

    def count_nodes(self) -> None:
        """Give ordinals to the nodes that were made since the last event."""
        self.clock.settle()
        if get_ident() == self.thread:
            self.count_up_to(sequence_number())

    def count_up_to(self, end: int) -> None:
        if end > (start := self._counted):
            self._counted = end
            self._ends.append(end)
            self._ordinals.append(self.clock.reserve(end - start))
            self._steps.append(self.step)
            self._starts.append(start)
            if len(self._starts) > MOST_ENTRIES:
                self._trim(self._starts, self._ends, self._ordinals, self._steps)

    def saw_mark(self, link: Link) -> None:
        """In the followed thread. A leaf's node takes no number, so it comes with that of the one before."""
        self.clock.settle()
        end = sequence_number()
        if end - 1 > self._counted:
            self.count_up_to(end - 1)
        self._counted, self.stretch.usual = end, 0
        if end > self.opened_at and len(self.marked) < MOST_ENTRIES:
            self.marked.setdefault(end - 1, link)

    def close(self, end: int) -> None:
        """The open stretch has ended, and has made nodes."""
        first, stretch, marked = self.opened_at, self.stretch, self.marked
        self.opened_at, count = end, end - first
        if count not in stretch.patterns:
            self._learn(stretch, first, count)
        if count in stretch.patterns:
            stretch.usual = count
        is_marked, self.marked = len(marked) == count, {}
        if not is_marked or (self.stretches and self.stretches[-1] is not None):
            self.stretches.append(None if is_marked else stretch)
            self.bounds.append(first)
        if len(self.bounds) > MOST_ENTRIES:
            self._trim(self.bounds, self.stretches)

    def time_of(self, number: int) -> tuple[int, int] | None:
        """The ordinal and the step of a node that has no mark, and has been counted."""
        index = bisect_right(self._starts, number) - 1
        if index < 0 or number >= self._ends[index]:
            return None
        return self._ordinals[index] + number - self._starts[index], self._steps[index]

    def place_of(self, number: int) -> tuple[Stretch, int, int] | None:
        """Its stretch, its index among the nodes of that, and their number."""
        if number >= self.opened_at:
            return self.stretch, number - self.opened_at, self._counted - self.opened_at
        bounds, index = self.bounds, bisect_right(self.bounds, number) - 1
        if index < 0 or (stretch := self.stretches[index]) is None:
            return None
        end = bounds[index + 1] if index + 1 < len(bounds) else self.opened_at
        return stretch, number - bounds[index], end - bounds[index]

    def _learn(self, stretch: Stretch, first: int, count: int) -> None:
        if stretch.point is not None:
            stretch.point.is_quiet, stretch.point = False, None
        if len(stretch.patterns) >= MOST_PATTERNS:
            return
        if len(self.marked) == count:
            links = stretch.patterns[count] = tuple(self.marked[first + index] for index in range(count))
            self.on_pattern(links)
        else:
            self.hold_marks(2)

    def _trim(self, numbers: "array[int]", *others: Any) -> None:
        """The graphs of the latest steps may yet fail. If they fill the log, marks take over."""
        self.clock.settle()
        cut = len(numbers) // 2
        time = self.time_of(numbers[cut])
        if time is not None and time[1] + 1 >= self.step:
            self.hold_marks(LONG_HOLD)
        else:
            for column in (numbers, *others):
                del column[:cut]
