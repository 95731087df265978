"""Pass over the later rounds of a long loop, so that a step with thousands of them is audited only in part.

The rules must still see what flows into the loss. So a tensor that is passed over takes the value which
the same call gave in the last round that was recorded.
"""

from collections.abc import Hashable

from torch import Tensor

from gradblame.instrument.arguments import LiveOperation
from gradblame.instrument.core import Core
from gradblame.instrument.non_finite.entries import is_finite
from gradblame.trace.calls import Call
from gradblame.trace.events.operations import ESCAPES
from gradblame.trace.tensors import Value

ROUNDS = 256
"""Of one call between two backward passes. More than a batch has samples, or most sequences have steps."""
ROUNDS_AGAIN = 4
"""Are enough for a loop of which an earlier audit has seen more, and has had its say."""
MOST_KEPT = 4_096
"""Calls whose rounds are passed over. A longer list is no loop's body."""
_COUNTED = frozenset({"add", "__add__", "__radd__"})
"""Of single numbers. A report on a running total says how many terms it has."""


class Repeats:
    """Counts the calls of one forward pass."""

    def __init__(self, core: Core) -> None:
        self.core = core
        self._counts: dict[Call, int] = {}
        self._last: dict[Hashable, tuple[tuple[Value, ...], bool]] = {}
        """The results of the round that stands for the later ones, and whether they could be NaN."""
        self._passes, self._saw_bad_value = -1, False
        self._loops: set[Call] = set()
        self._known_loops: frozenset[Call] = frozenset()
        """The calls that have come round in this audit, and those that did in an earlier one."""
        core.schedule.on_close.append(self._audit_ends)

    def recorded(self, live: LiveOperation, values: tuple[Value, ...], is_suspect: bool) -> None:
        core, call = self.core, live.call
        if self._passes != core.clock.passes:
            self._start()
        count = self._counts[call] = self._counts.get(call, 0) + 1
        if count < ROUNDS_AGAIN:
            return
        if count == 2 * ROUNDS_AGAIN and len(self._loops) < MOST_KEPT:
            self._loops.add(call)
        is_enough = count >= ROUNDS or call in self._known_loops
        if is_enough and len(self._last) < MOST_KEPT and not core.schedule.is_deep and not live.writes:
            is_total = live.name in _COUNTED and any(value.size == 1 and value.node for value in values)
            is_handed_on = not {value.id for value in values}.isdisjoint(value.id for value in live.values)
            if not (is_total or is_handed_on or live.name in ESCAPES or _key(live) in self._last):
                self._last[_key(live)] = (values, is_suspect)
                core.storages.shared_values.update(value.id for value in values)

    def saw_bad_value(self) -> None:
        """From now on each operation counts, since any may be the one that passes it on."""
        self._saw_bad_value = True

    def is_repeat(self, live: LiveOperation, outputs: list[Tensor]) -> bool:
        """If so, its results have been given their values, and it needs no event."""
        core, last = self.core, self._last.get(_key(live)) if self._last else None
        if last is None or self._saw_bad_value or self._passes != core.clock.passes:
            return False
        values, is_suspect = last
        if live.writes or len(values) != len(outputs):
            return False
        for tensor, value in zip(outputs, values, strict=True):
            if tensor.requires_grad != value.requires_grad or tensor.is_nested or tensor.shape != value.shape:
                return False
            if is_suspect and tensor.is_cpu and not is_finite(tensor):
                return False
        for tensor, value in zip(outputs, values, strict=True):
            core.values.repeat(tensor, value)
        core.schedule.count(bool(values) and values[0].requires_grad, 0)
        return True

    def _audit_ends(self) -> None:
        self._known_loops = frozenset(self._loops)
        self._start()

    def _start(self) -> None:
        self._counts, self._last = {}, {}
        self._passes, self._saw_bad_value = self.core.clock.passes, False


def _key(live: LiveOperation) -> Hashable:
    """The layers of a `Sequential` share one call, and a round may be fed a tensor that was cut."""
    return (live.call, live.name, *[value.leaves for value in live.values])
