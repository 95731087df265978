"""Hand each event to the analyses and the rules. One that fails is turned off, and the others go on."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from typing import Any, TypeVar, cast

from gradblame import kinds
from gradblame.analysis.backwards import Backwards
from gradblame.analysis.cuts import Cuts
from gradblame.analysis.listeners import Listener, Moment, Rule
from gradblame.findings import Finding
from gradblame.judge.verdicts import Identity, Verdicts
from gradblame.trace.calls import Call
from gradblame.trace.events import EVENTS, Event
from gradblame.trace.events.backward import BackwardEnds
from gradblame.trace.events.operations import Operation, Released, Statistic
from gradblame.trace.events.run import AuditEnds, Failure
from gradblame.trace.needs import ANY_LOSS, Needs
from gradblame.trace.queries import LiveProgram

LAST_RESORT = "unexplained"
"""The kind that is asked about an error when no other has an answer."""
ERRORS_KEPT = 64
"""An error passes the instruments one after another, so only the latest few can come again."""
_HISTORIES = (Backwards, Cuts)
"""With the analyses that these use. A kind's `error.py` needs them, and is loaded only with its error."""
_L = TypeVar("_L", bound=Listener)
Handler = Callable[[Any], None]


@cache
def _heard_by(listener: Hashable, prefix: str) -> list[tuple[str, type]]:
    return [(name, EVENTS[name.removeprefix(prefix)]) for name in dir(listener) if name.startswith(prefix)]


class Judge:
    """The `Context` of all listeners."""

    def __init__(
        self,
        program: LiveProgram,
        verdicts: Verdicts,
        on_fault: Callable[[str, Exception], None],
        checks: Iterable[str] = kinds.KINDS,
    ) -> None:
        self.program, self.verdicts, self.on_fault, self.checks = program, verdicts, on_fault, tuple(checks)
        self._listeners: dict[type[Listener], Listener] = {}
        self._kinds: dict[type[Listener], str] = {}
        self._needed_by: dict[type[Listener], set[type[Listener]]] = {}
        self._building: list[type[Listener]] = []
        self._tables: dict[type[Listener], list[tuple[bool, dict[int, Any]]]] = {}
        self._handlers: dict[tuple[type, bool], list[Handler]] = {}
        """By the event's class, and by whether it is audited."""
        self._reported: dict[Hashable, Identity | None] = {}
        self._explained: list[int] = []
        self._moment: Moment | None = None
        self._is_renewing = False
        for analysis in _HISTORIES:
            self.use(analysis)
        self.renew_rules()

    @property
    def needs(self) -> Needs:
        numbers = frozenset(number for listener in self._listeners.values() for number in listener.numbers)
        return Needs(
            frozenset(event for event, _ in self._handlers), numbers, self._statistics, self._patience
        )

    def renew_rules(self) -> None:
        """Start each rule afresh. The analyses keep their history."""
        for rule in list(self._kinds):
            self._remove(rule)
        self._is_renewing = True
        try:
            for kind in (kind for kind in self.checks if kind not in self.verdicts.ignore):
                for rule in getattr(kinds.load(kind, "rule"), "RULES", ()):
                    self._kinds[rule] = kind
                    self.use(rule)
        finally:
            self._is_renewing = False
            self._subscribe()

    def testimonies(self) -> dict[str, object]:
        """By kind. A fault between processes shows only when the parent compares these."""
        found = {}
        for rule, kind in list(self._kinds.items()):
            try:
                if (testimony := cast(Rule, self._listeners[rule]).testimony()) is not None:
                    found[kind] = testimony
            except Exception as fault:
                self._turn_off(rule, fault)
        return found

    def forget_findings(self) -> None:
        self.verdicts.found.clear()
        self._reported.clear()

    def hear(self, events: Sequence[Event]) -> None:
        for event in events:
            kind = type(event)
            is_audited = kind is Operation or getattr(event, "is_audited", True)
            for handler in self._handlers.get((kind, is_audited), ()):
                try:
                    handler(event)
                except Exception as fault:
                    self._turn_off(type(cast(Any, handler).__self__), fault)
            if kind is Released or kind is AuditEnds:
                self._release(cast(Released | AuditEnds, event))
            elif kind is Failure:
                self._explain(cast(Failure, event))

    def use(self, analysis: type[_L]) -> _L:
        self._needed_by.setdefault(analysis, set()).update(self._building[-1:])
        if analysis not in self._listeners:
            self._building.append(analysis)
            try:
                self._listeners[analysis] = analysis(self)
            finally:
                self._building.pop()
            if not self._building and not self._is_renewing:
                self._subscribe()
        return cast(_L, self._listeners[analysis])

    def per_value(self) -> dict[int, Any]:
        return self._table(is_by_value=True)

    def per_storage(self) -> dict[int, Any]:
        return self._table(is_by_value=False)

    def report(self, key: Hashable, diagnose: Callable[[], Finding | None]) -> None:
        if key in self._reported:
            if identity := self._reported[key]:
                self.verdicts.repeat(identity)
            return
        finding = diagnose()
        self._reported[key] = finding.identity if finding else None
        if finding is not None:
            self.verdicts.add(finding)

    def has_reported(self, key: Hashable) -> bool:
        return key in self._reported

    def happened_at(self, moment: Moment) -> None:
        self._moment = moment

    def _explain(self, failure: Failure) -> None:
        if any(error in self._explained for error in failure.errors):
            return
        known = kinds.recognise(failure.message)
        is_due = known is not None and (failure.is_uncaught or not known[1].is_provoked)
        asked = [(known[0], known[1].story)] if known and is_due else []
        if failure.is_uncaught:
            asked += [(kind, "") for kind in (*kinds.hearing_any_error(), LAST_RESORT)]
        for kind, story in asked:
            node = failure.node.call if failure.node else None
            key = (kind, story, failure.call.path, node and node.path, failure.backward is None)
            self.report(key, lambda: self._ask(kind, story, failure))  # noqa: B023
            if self._reported[key]:
                self._explained = [*self._explained[-ERRORS_KEPT:], failure.errors[0]]
                return
            del self._reported[key]

    def _ask(self, kind: str, story: str, failure: Failure) -> Finding | None:
        try:
            module = kinds.load(kind, "error") if kind in self.checks else None
            self._moment = None
            finding: Finding | None = module.explain(failure, story, self) if module else None
        except Exception as fault:
            self.on_fault(kind, fault)
            return None
        if finding is not None and self._moment is not None:
            self.verdicts.moments.setdefault(finding.identity, self._moment)
        return finding

    def _statistics(self, operation: str, call: Call) -> frozenset[Statistic]:
        wanted: set[Statistic] = set()
        for listener in list(self._listeners.values()):
            try:
                wanted.update(listener.statistics(operation, call))
            except Exception as fault:
                self._turn_off(type(listener), fault)
        return frozenset(wanted)

    def _patience(self, like: BackwardEnds) -> float:
        least = ANY_LOSS
        for listener in [listener for listener in self._listeners.values() if listener.hears_every_step]:
            try:
                least = min(least, listener.patience(like))
            except Exception as fault:
                self._turn_off(type(listener), fault)
        return least

    def _table(self, is_by_value: bool) -> dict[int, Any]:
        table: dict[int, Any] = {}
        self._tables.setdefault(self._building[-1], []).append((is_by_value, table))
        return table

    def _release(self, event: Released | AuditEnds) -> None:
        for tables in self._tables.values():
            for is_by_value, table in tables:
                if not table:
                    continue
                if isinstance(event, Released):
                    for key in table.keys() & (event.values if is_by_value else event.storages):
                        del table[key]
                elif is_by_value:
                    table.clear()

    def _subscribe(self) -> None:
        handlers: dict[tuple[type, bool], list[Handler]] = {}
        for prefix in ("on_", "after_"):
            for listener in self._listeners.values():
                for name, event in _heard_by(cast(Hashable, type(listener)), prefix):
                    for is_audited in (True, False) if listener.hears_every_step else (True,):
                        handlers.setdefault((event, is_audited), []).append(getattr(listener, name))
        self._handlers = handlers

    def _turn_off(self, failed: type[Listener], fault: Exception) -> None:
        """With all that use it: they would judge from a history that has stopped."""
        off = [failed] if failed in self._listeners else []
        for listener in off:
            off += [user for user in self._needed_by.get(listener, ()) if user not in off]
        for kind in dict.fromkeys(self._kinds[rule] for rule in off if rule in self._kinds):
            self.on_fault(kind, fault)
        if any(analysis in off for analysis in _HISTORIES):
            self.checks = ()
        for listener in off:
            self._remove(listener)

    def _remove(self, listener: type[Listener]) -> None:
        for table in (self._listeners, self._kinds, self._tables):
            table.pop(listener, None)
        self._subscribe()
