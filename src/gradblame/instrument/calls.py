"""Turn frames into calls, at a cost that does not grow with the depth of the stack.

A frame's callers never change, so their link is left in the frame's `f_trace`. There it dies with the frame,
and we need not hold the frame, which would keep its tensors alive. Python reads `f_trace` only while a
tracer is set, and a debugger writes over it.
"""

import itertools
import os
from functools import cache
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR, CO_ITERABLE_COROUTINE
from sys import gettrace
from threading import get_ident
from types import CodeType, FrameType, TracebackType
from typing import Any

from gradblame.instrument.internals import is_in_backward
from gradblame.instrument.own_frames import STAND_IN_NAME
from gradblame.source.owners import Owner, Owners
from gradblame.trace.calls import NOWHERE, Call, Position

MOST_LINKS = 200_000
"""A recursive model reaches its lines by ever new paths. Past so many, 60 MB, the table starts afresh."""
_RESUMABLE = CO_GENERATOR | CO_COROUTINE | CO_ITERABLE_COROUTINE | CO_ASYNC_GENERATOR
"""Such a frame may have other callers each time that it goes on."""


class Link:
    """A chain of frames. To a tracer that finds it in `f_trace` it is as good as None."""

    __slots__ = ("call", "calls", "children", "code", "kinds", "stretches")

    def __init__(self, calls: "Calls", call: Call, code: CodeType | None) -> None:
        self.calls, self.call, self.code = calls, call, code
        self.children: dict[int, Link] = {}
        self.stretches: dict[int, Any] = {}
        """Of the functions that are called from here. `own_lines` keeps them."""
        self.kinds: tuple[type, ...] = ()
        """The classes of the nodes that were seen to be made here."""

    def below(self, code: CodeType, offset: int) -> "Link":
        """Instructions lie inside their code object, so the sum is unique while the link holds that."""
        link = self.children.get(id(code) + offset)
        if link is None:
            link = self.children[id(code) + offset] = self.calls.new_link(self, code, offset)
        return link

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        return None

    def __bool__(self) -> bool:
        return False


class Calls:
    """The table of calls. A call shows the frames that a run without gradblame and without modes has."""

    def __init__(self, owners: Owners) -> None:
        self.owners = owners
        self.root = Link(self, NOWHERE, None)
        self._links = [self.root]
        self._positions: dict[int, tuple[Position, CodeType]] = {}
        self._calls: dict[tuple[Position, Call], Call] = {}
        self.in_backward: dict[int, Link] = {}
        """By thread, the call of each backward pass that is running."""

    def bottom(self) -> Link:
        """What lies below this thread's frames. The engine runs a device's pass in a thread of its own."""
        waiting = self.in_backward.copy()
        if len(waiting) != 1 or get_ident() in waiting or not is_in_backward():
            return self.root
        return waiting.popitem()[1]

    def at(self, frame: FrameType | None) -> Call:
        return self.link_at(frame).call

    def of_traceback(self, traceback: TracebackType | None) -> Call:
        link = self.link_at(traceback.tb_frame.f_back if traceback else None)
        while traceback is not None:
            link, traceback = link.below(traceback.tb_frame.f_code, traceback.tb_lasti), traceback.tb_next
        return link.call

    def above(self, frame: FrameType) -> Link:
        """The link for a frame's callers."""
        frames: list[FrameType] = []
        caller: FrameType | None = frame
        known: Any = None
        while caller is not None and type(known := caller.f_trace) is not Link:
            frames.append(caller)
            caller = caller.f_back
        link: Link = self.bottom() if caller is None else known
        code, may_leave = caller and caller.f_code, gettrace() is None
        while frames:
            if caller is not None and code is not None:
                known = link.children.get(id(code) + caller.f_lasti)
                link = link.below(code, caller.f_lasti) if known is None else known
            caller = frames.pop()
            if (code := caller.f_code).co_flags & _RESUMABLE:
                may_leave = False
            elif may_leave and caller.f_trace is None:
                caller.f_trace = link
        return link

    def new_link(self, above: Link, code: CodeType, offset: int) -> Link:
        if len(self._links) > MOST_LINKS:
            self._start_afresh()
        caller, name = above.call, above.code.co_name if above.code else ""
        if code.co_name == "__torch_function__":
            # A torch function that is written in Python hands itself to the mode, which calls it again.
            is_detour = name == "handle_torch_function" and caller.caller is not None
            call = (caller.caller and caller.caller.caller) or NOWHERE if is_detour else caller
        elif code.co_name == STAND_IN_NAME or self.owners[code.co_filename] is Owner.GRADBLAME:
            call = caller
        else:
            position = self._position(code, offset)
            if position.library == "torch/_dynamo/eval_frame.py" and _calls_compiled_graph(above.code):
                caller = caller.caller or NOWHERE
            call = self.call(position, caller)
        self._links.append(link := Link(self, call, code))
        return link

    def call(self, position: Position, caller: Call) -> Call:
        return self._calls.get((position, caller)) or self._calls.setdefault(
            (position, caller), Call(position, None if caller is NOWHERE else caller)
        )

    def link_at(self, frame: FrameType | None) -> Link:
        if frame is None:
            return self.root
        known, code, offset = frame.f_trace, frame.f_code, frame.f_lasti
        above = known if type(known) is Link else self.above(frame)
        link = above.children.get(id(code) + offset)
        return above.below(code, offset) if link is None else link

    def _position(self, code: CodeType, offset: int) -> Position:
        if known := self._positions.get(id(code) + offset):
            return known[0]
        nowhere, file = (None, None, None, None), code.co_filename
        line, *rest = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None), nowhere)
        position = Position(
            path_of(file),
            code.co_qualname,
            line or code.co_firstlineno,
            rest[0],
            rest[1],
            rest[2],
            self.owners[file],
            self.owners.library_path(file),
        )
        self._positions[id(code) + offset] = (position, code)
        return position

    def _start_afresh(self) -> None:
        links, self._links = self._links, [self.root]
        for link in links:
            link.children, link.stretches = {}, {}
        self._positions, self._calls = {}, {}


@cache
def path_of(file: str) -> str:
    """As of the first time that it is asked for: the program may change its working directory."""
    return file if file.startswith("<") else os.path.abspath(file)


def _calls_compiled_graph(code: CodeType | None) -> bool:
    """Dynamo rewrites a function to call one graph. That call has the line of the `def`, or any other."""
    return code is not None and any(name.startswith("__compiled_fn") for name in code.co_names)
