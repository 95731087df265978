"""Steps, and the order of events.

A step begins when a backward line runs again after an optimizer has stepped. So a GAN's two backward
passes are one step, and so are accumulated micro-batches. With no optimizer, every repeat is a step.
"""

import itertools
from collections.abc import Callable, Hashable

MOST_SITES = 1_000
"""Backward lines that are remembered. Recursion can make new ones for ever."""
LONGEST_ACCUMULATION = 256
"""Repeats of one backward line after which a step is counted although no optimizer stepped."""


class Clock:
    """Counts steps, and hands out ordinals."""

    __slots__ = (
        "_counter", "_events", "_events_before", "_known", "_sites", "catch_up", "count", "has_begun",
        "has_optimizer", "is_over", "passes", "reserved", "settle", "step", "was_updated",
    )  # fmt: skip

    def __init__(self) -> None:
        self._counter = itertools.count(1)
        self.count, self.reserved = self._counter.__next__, 0
        """Their sum is an ordinal, for a caller that has caught up already."""
        self.catch_up: Callable[[], object] = bool
        """Reserves the ordinals of the nodes that were made unseen since the last event."""
        self.settle: Callable[[], object] = bool
        """Works off the backlog. So does any other look at the clock."""
        self.has_optimizer = False
        self.passes = 0
        """The backward passes that have ended."""
        self.restart()

    def restart(self) -> None:
        self.step = 1
        self.has_begun = False
        self._sites: dict[Hashable, int] = {}
        self._known: set[Hashable] = set()
        self.is_over = self.was_updated = False
        self._events = self._events_before = 0

    def tick(self) -> int:
        """The ordinal of a new event."""
        self.catch_up()
        return self.count() + self.reserved

    def reserve(self, count: int) -> int:
        """The first of so many ordinals."""
        first = self.count() + self.reserved
        if count > 1:
            self.reserved += count - 1
        return first

    @property
    def now(self) -> int:
        """No later event gets a lower ordinal. A counter shows it only in its repr."""
        return int(repr(self._counter)[len("count(") : -1]) + self.reserved

    @property
    def steps_seen(self) -> int:
        return self.step if self.has_begun else 0

    @property
    def forward_step(self) -> int:
        """The step to which an operation that runs now belongs."""
        is_over = self.is_over or (self.has_begun and not self.has_optimizer)
        return self.step + (is_over and self._events >= self._events_before)

    @property
    def looks_finished(self) -> bool:
        """Whether this step has had all the backward passes and updates that the last one had."""
        return self.forward_step > self.step

    def backward(self, site: Hashable) -> bool:
        """Count a backward pass. True if it begins a new step."""
        repeats = self._sites.get(site, 0)
        is_new = repeats > 0 and (self.is_over or not self.has_optimizer or repeats >= LONGEST_ACCUMULATION)
        if site not in self._known and len(self._known) < MOST_SITES:
            # A line that runs for the first time, after a step like the last, begins another phase.
            is_new |= self.step > 1 and self.looks_finished
            self._known.add(site)
        if is_new:
            self.step += 1
            self._sites, self.is_over = {}, False
            self._events_before, self._events = self._events, 0
        self._sites[site] = self._sites.get(site, 0) + 1
        self._events += 1
        self.has_begun = True
        return is_new

    def updated(self) -> None:
        self.is_over = self.was_updated = True
        self._events += 1

    def cleared(self) -> None:
        """Until an optimizer steps for the first time, clearing the gradients ends a step too."""
        if not self.was_updated and self._sites:
            self.is_over = True
