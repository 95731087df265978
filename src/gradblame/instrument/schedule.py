"""Which steps are audited. It follows counts and never the clock, so that a run's findings repeat."""

from collections import Counter
from collections.abc import Callable, Hashable

from gradblame.instrument.clock import Clock

FIRST_STEPS = 3
"""As many as most rules need to believe a fault."""
FIRST_STEPS_IF_CHEAP = 32
CHEAP_WORK = 4_000
"""Until so much is done, the first audit has cost a fraction of a second, and it goes on."""
ELEMENTS_PER_OPERATION = 5_000
"""Work is counted in operations. So many entries of their results are as dear as one, and so is a leaf."""
GAP_SHARE = 5
"""The gap between two audits is the number of steps so far, divided by this."""
NARROWEST_GAP, WIDEST_GAP = 12, 1_000
"""Steps. The first bounds the cost, and the second how long a late fault can go unseen."""
ALLOWANCE, SPARING_GAP = 6_000, 200
"""After so much work, half a second's worth, each gap doubles the run, up to this width."""
OPERATIONS_PER_STEP = 100_000
"""A few seconds of auditing."""
IDLE_OPERATIONS = 3_000
"""After so many operations in a row without a graph, the audit rests until a graph is built."""
GLANCE = 100
"""Operations without a graph that are audited after a new line, of which nothing else is known."""
SIZES_THAT_VARY = 4
"""For one backward line. A new size then means nothing, and is not worth an audit beyond the allowance."""
STEPS_PER_SUSPICION = 40
"""More than any rule needs for its proof."""
MOST_ALERTS = 2_000
"""A program that does something new all the time is not audited all the time."""


class Schedule:
    """Opens and closes audits."""

    def __init__(self, clock: Clock, deep_from: int | None) -> None:
        self.clock, self.deep_from = clock, deep_from
        self.on_open: list[Callable[[], None]] = []
        self.on_close: list[Callable[[], None]] = []
        self.is_open = False
        self.is_recording = False
        """Open, and neither resting nor barred from using a function mode."""
        self.may_record = self._may_open = True
        self.restart()

    def restart(self) -> None:
        self.opened_at = self.audited_steps = self.operations = self.elements = self.leaves = 0
        self._last_counted = self._idle = self._spent = self._next = self._last_new_shape = 0
        self._until = FIRST_STEPS
        self._alerts: set[Hashable] = set()
        self._extensions: Counter[Hashable] = Counter()
        self._sizes: Counter[Hashable] = Counter()

    @property
    def is_deep(self) -> bool:
        """True from one step before `deep_from`, since a step's forward pass comes before its backward."""
        return self.deep_from is not None and self.clock.step + 1 >= self.deep_from

    @property
    def _work(self) -> int:
        return self.operations + self.leaves + self.elements // ELEMENTS_PER_OPERATION

    def open(self, until: int) -> None:
        self._until = max(self._until, until)
        if not self.is_open and self._may_open:
            self.is_open, self.opened_at, self._spent = True, self.clock.step, 0
            for listener in self.on_open:
                listener()
        self.resume()

    def resume(self) -> None:
        self._idle = 0
        self.is_recording = self.is_open and self.may_record and self._spent < OPERATIONS_PER_STEP

    def stop(self) -> None:
        self._may_open = self.is_open = self.is_recording = False

    def alert(self, key: Hashable = None) -> None:
        """Something happens for the first time. With a key, that is checked here.

        Part of the forward pass may be over, so the next step is audited too.
        """
        if key not in self._alerts and len(self._alerts) < MOST_ALERTS:
            self._alerts.add(key if key is not None else len(self._alerts))
            self.open(self.clock.forward_step + 1)

    def glance(self) -> None:
        """Some line runs for the first time. Most have nothing to do with training."""
        idle = self._idle if self.is_open else IDLE_OPERATIONS
        self.open(self.clock.forward_step + 1)
        self._idle = min(idle, IDLE_OPERATIONS - GLANCE)

    def suspect(self, key: Hashable) -> None:
        """Audit the next step too. A suspicion that is never confirmed runs out."""
        if self._until <= self.clock.step and self._extensions[key] < STEPS_PER_SUSPICION:
            self._extensions[key] += 1
            self.open(self.clock.step + 1)

    def saw_graph(self, site: Hashable, size: int) -> None:
        """A new backward line is audited at once. So is a graph of a new size, unless sizes keep changing."""
        step = self.clock.step
        self.alert(site)
        if (site, size) not in self._alerts and len(self._alerts) < MOST_ALERTS:
            if self.minds_sizes(site, 0):
                self._last_new_shape = step
                self.alert((site, size))
            elif self.is_open and len(self._alerts) < MOST_ALERTS // 2:
                self._alerts.add((site, size))
            self._sizes[site] += (site, size) in self._alerts
        self.count_step()

    def count_step(self) -> None:
        """As audited, if its forward pass was."""
        step = self.clock.step
        if self.is_open and self._last_counted != step and (self.opened_at < step or step == 1):
            self._last_counted = step
            self.audited_steps += 1

    def routine_steps(self, site: Hashable) -> int:
        """How many steps may begin before an audit is due, or `minds_sizes` has another answer."""
        step, end = self.clock.step, self._next
        if site not in self._alerts and len(self._alerts) < MOST_ALERTS:
            return 0
        if self.deep_from is not None:
            end = min(end, self.deep_from - 1)
        if not self._sizes_vary(site) and (blind_until := self._blind_until(step + 1)) > step:
            end = min(end, blind_until + 1)
        return end - step - 1

    def knows(self, site: Hashable, size: int) -> bool:
        return (site, size) in self._alerts

    def minds_sizes(self, site: Hashable, steps_ahead: int = 1) -> bool:
        """Whether a graph of a new size would be audited."""
        step = self.clock.step + steps_ahead
        return (
            len(self._alerts) < MOST_ALERTS and not self._sizes_vary(site) and step > self._blind_until(step)
        )

    def _sizes_vary(self, site: Hashable) -> bool:
        return self._work > ALLOWANCE and self._sizes[site] >= SIZES_THAT_VARY

    def _blind_until(self, step: int) -> int:
        return self._last_new_shape + max(8, step // 10)

    def count(self, makes_graph: bool, elements: int) -> None:
        self.operations += 1
        self.elements += elements
        self._spent += 1
        self._idle = 0 if makes_graph else self._idle + 1
        if self._spent >= OPERATIONS_PER_STEP or (self._idle > IDLE_OPERATIONS and not self.is_deep):
            self.is_recording = False

    def begin_step(self) -> None:
        self._spent = 0
        if self.is_deep or (not self.is_open and self.clock.step >= self._next):
            self.open(self.clock.step + 1)
        elif self.is_open and self.clock.step > self._until:
            self._end_if_done()

    def after_backward(self) -> None:
        if self.is_open:
            self.resume()
            if not self.clock.has_optimizer:
                self.after_update()

    def after_update(self) -> None:
        if self.is_open and self.clock.step >= self._until and self.clock.looks_finished:
            self._end_if_done()

    def _end_if_done(self) -> None:
        step = self.clock.step
        if self.is_deep or (step < FIRST_STEPS_IF_CHEAP and self._work < CHEAP_WORK):
            self._until = max(self._until, step)
        else:
            sparing = min(step, SPARING_GAP) if self._work > ALLOWANCE else 0
            self._next = step + min(max(step // GAP_SHARE, sparing, NARROWEST_GAP), WIDEST_GAP)
            self._close()

    def _close(self) -> None:
        was_open, self.is_open, self.is_recording = self.is_open, False, False
        for listener in self.on_close if was_open else ():
            listener()
