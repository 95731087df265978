"""Bookkeeping that is put off until somebody looks at the clock.

Between two of torch's operations our code has left the processor's caches, and runs many times slower than
it does in a loop. So a routine pass or step only leaves a note, and many notes are worked off together.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from gradblame.instrument.clock import Clock
from gradblame.instrument.journal import LONGEST_WAIT

MOST_NOTES = 1_000
"""A program that runs no backward must not pile them up."""
Note = tuple[Any, ...]
"""A function, and its arguments."""


class _Behind(Clock):
    """The class of the clock while notes are waiting. Whatever is asked of it, they are worked off first."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        object.__getattribute__(self, "settle")()
        return object.__getattribute__(self, name)


class Backlog:
    """The notes, in the order of what they tell of."""

    def __init__(self, clock: Clock, fail: Callable[[Exception], None]) -> None:
        self.clock, self.fail = clock, fail
        self.is_eager = False
        """Each note is worked off at once."""
        self._notes: deque[Note] = deque()
        self.restart()
        clock.settle = self.settle

    def restart(self) -> None:
        """In a forked child, which may have been left with the turn of a thread that it does not have."""
        self._turn, self._is_settling = threading.RLock(), False

    @property
    def has_room(self) -> bool:
        """Notes are waiting, and one more can wait with them."""
        return 0 < len(self._notes) < MOST_NOTES and not self._is_settling

    def add(self, note: Note) -> None:
        if self.is_eager and not self._notes:
            note[0](*note[1:])
            return
        self._notes.append(note)
        if self.is_eager:
            self.settle()
        elif type(self.clock) is Clock:
            self.clock.__class__ = _Behind

    def settle(self) -> None:
        notes, turn = self._notes, self._turn
        if not (notes or self._is_settling) or not turn.acquire(timeout=LONGEST_WAIT):
            return
        was_settling, self._is_settling = self._is_settling, True
        try:
            if not was_settling:
                self.clock.__class__ = Clock
                while notes:
                    note = notes.popleft()
                    note[0](*note[1:])
        except RecursionError:  # The program is about to have its own.
            pass
        except Exception as fault:
            notes.clear()
            self.fail(fault)
        finally:
            self._is_settling = was_settling
            turn.release()
