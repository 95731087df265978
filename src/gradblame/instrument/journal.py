"""Where the instruments put their events, and from where those go to the listeners in batches."""

import threading
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

from gradblame.instrument.internals import unwatched
from gradblame.instrument.readings import Readings
from gradblame.instrument.storages import Storages
from gradblame.trace.events import Event

LONGEST_BATCH = 2_000
"""Events. A program that runs no backward must not pile them up."""
LONGEST_WAIT = 2.0
"""Seconds. A thread that holds the turn for longer may be waiting for us, or be lost in a fork."""


class Scene:
    """The live objects that queries may look at while one batch is judged. It is dropped right after."""

    __slots__ = ("backward", "objects", "traceback", "variables")

    def __init__(self, backward: Any = None, traceback: TracebackType | None = None) -> None:
        self.backward, self.traceback = backward, traceback
        self.variables: Any = None
        self.objects: dict[int, Any] = {}
        """The containers that answers have named, by identity."""


class Journal:
    """Holds events until a backward pass, a step or an error. Listeners hear one thread at a time."""

    def __init__(self, storages: Storages, readings: Readings, on_fault: Callable[[Exception], None]) -> None:
        self.storages, self.readings, self.on_fault = storages, readings, on_fault
        self.deliver: Callable[[Sequence[Event]], None] = lambda events: None
        self.headers: list[Callable[[], list[Event]]] = []
        """Each gives events that go ahead of a batch."""
        self.pending: list[Event] = []
        self.emit = self.pending.append
        self.batches = 0
        """How many have been delivered."""
        self._scene: Scene | None = None
        self._turn = threading.RLock()

    @property
    def scene(self) -> Scene:
        assert self._scene is not None, "a query is answered only while its event is judged"
        return self._scene

    def tell(self, event: Event | None = None, scene: Scene | None = None) -> None:
        """Deliver all that is pending, and then this event. What the listeners do is not recorded."""
        turn = self._turn
        if not turn.acquire(timeout=LONGEST_WAIT):
            turn = self._turn = threading.RLock()
            turn.acquire()
            self._scene = None
        try:
            if self._scene is None:
                with unwatched(self.on_fault):
                    self._deliver(event, scene or Scene())
            elif event is not None:  # From a signal handler or a finaliser, in the middle of a batch.
                self.emit(event)
        finally:
            turn.release()

    def tell_if_full(self) -> None:
        if len(self.pending) > LONGEST_BATCH:
            self.tell()

    def _deliver(self, event: Event | None, scene: Scene) -> None:
        self._scene = scene
        self.batches += 1
        try:
            headers = [header for source in self.headers for header in source()]
            released, events = self.storages.take_released(), self.pending[:]
            del self.pending[: len(events)]
            self.readings.settle()
            self.deliver([*headers, *events, *filter(None, (event, released))])
        finally:
            self._scene = None
