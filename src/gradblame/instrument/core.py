"""What every instrument works with."""

from collections.abc import Callable
from threading import get_ident

from gradblame.instrument.backlog import Backlog
from gradblame.instrument.calls import Calls
from gradblame.instrument.clock import Clock
from gradblame.instrument.internals import TORCH_FOLDER, sequence_number, unwatched
from gradblame.instrument.journal import Journal
from gradblame.instrument.leaf_numbers import LeafNumbers
from gradblame.instrument.marks import Marks
from gradblame.instrument.mode_stack import ModeStack
from gradblame.instrument.patches import Patches
from gradblame.instrument.readings import Readings
from gradblame.instrument.schedule import Schedule
from gradblame.instrument.storages import Storages
from gradblame.instrument.values import Values
from gradblame.settings import Settings
from gradblame.source.owners import Owners
from gradblame.trace.needs import Needs


class Core:
    """The clock, the tables that number things, and the journal. It knows no instrument."""

    def __init__(self, settings: Settings, fail: Callable[[Exception], None]) -> None:
        self.is_on = True
        self.fail = fail
        """For a fault of our own: it turns the whole watch off, and lets the program go on."""
        self.needs = Needs(frozenset(), frozenset(), lambda operation, call: frozenset())
        self.patches = Patches(fail)
        self.clock = Clock()
        self.backlog = Backlog(self.clock, fail)
        self.schedule = Schedule(self.clock, settings.deep_from)
        self.modes = ModeStack(self.schedule)
        self.calls = Calls(Owners(settings.own, TORCH_FOLDER))
        self.marks = Marks(self.clock, self.calls, self.schedule)
        self.storages = Storages()
        self.readings = Readings()
        self.journal = Journal(self.storages, self.readings, fail)
        self.leaves = LeafNumbers(self.clock, self.journal)
        self.values = Values(self.storages, self.leaves)

    def stamp(self, action: Callable[..., None], *args: object) -> None:
        """Call `action` with an ordinal and the arguments. That may be put off, and the clock with it."""
        if self.backlog.has_room and (log := self.marks.log) is not None and log.thread == get_ident():
            self.backlog.add((self._stamped, sequence_number(), action, args))
        else:
            action(self.clock.tick(), *args)
            self.journal.tell_if_full()

    def _stamped(self, number: int, action: Callable[..., None], args: tuple[object, ...]) -> None:
        action(self.marks.tick_at(number), *args)

    def guard(self) -> unwatched:
        """For our own work: it is not recorded, and its faults never reach the program."""
        return unwatched(self.fail)
