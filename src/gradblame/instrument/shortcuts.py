"""Find the call of something that the program does on every step, with a look at one frame."""

from sys import _getframe
from threading import get_ident

from gradblame.instrument.calls import Link
from gradblame.instrument.marks import Marks
from gradblame.instrument.node_log import Stretch
from gradblame.source.owners import Owner

MOST_KNOWN = 1_000
"""Recursion can make new callers for ever."""


class Shortcut:
    """The open stretch has the callers of the user's frame, and that frame's instruction gives the rest."""

    def __init__(self, marks: Marks, depth: int) -> None:
        self.marks, self.depth = marks, depth + 1
        """How many frames lie between `link` and the one that it is about."""
        self._reach = self.depth
        """And between `link` and the user's, last time."""
        self._known: dict[tuple[Stretch, int, int], Link] = {}

    def link(self) -> Link:
        log = self.marks.log
        if log is not None and get_ident() == log.thread:
            try:
                frame = _getframe(self._reach)
                if frame.f_code is log.stretch.code:
                    return self._known[log.stretch, frame.f_lasti, self._reach]
            except (KeyError, ValueError):
                pass
        calls, frame, reach = self.marks.calls, _getframe(self.depth), self.depth
        link = calls.link_at(frame)
        if log is not None and get_ident() == log.thread and len(self._known) < MOST_KNOWN:
            while frame.f_back and calls.owners[frame.f_code.co_filename] in (Owner.TORCH, Owner.GRADBLAME):
                frame, reach = frame.f_back, reach + 1
            if frame.f_code is log.stretch.code and calls.above(frame) is log.stretch.above:
                self._reach, self._known[log.stretch, frame.f_lasti, reach] = reach, link
        return link
