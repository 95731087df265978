"""A loss or a gradient that is not finite: trace it back, and warn once it has done harm or keeps coming."""

import math
import sys
from dataclasses import replace

from gradblame.analysis.listeners import Context, Rule
from gradblame.analysis.optimizers import Optimizers
from gradblame.analysis.places import place_of
from gradblame.checks.non_finite.diagnosis import Sighting, diagnose
from gradblame.checks.non_finite.findings import step_place, traced
from gradblame.checks.non_finite.history import MOST_LINES, History
from gradblame.checks.non_finite.sources import BadSources, may_be_mask
from gradblame.checks.non_finite.updates import Updates
from gradblame.findings import Finding
from gradblame.trace.calls import Call, Line
from gradblame.trace.events.backward import Backward, BackwardBegins, BackwardEnds, SpoiltGradient
from gradblame.trace.events.optimizers import StepEnds
from gradblame.trace.events.run import AuditBegins, AuditEnds, Failure, Finished
from gradblame.trace.events.updates import LossScaled, ScalerStepEnds
from gradblame.trace.graphs import Graph
from gradblame.trace.needs import ANY_LOSS, AT_ONCE
from gradblame.trace.queries.non_finite import UNSEEN, BadOrigin, LatePass, Risk

REPEATS, REPEATS_WITHIN = 3, 20
"""A program that skips bad steps is warned when so many come within so many steps."""
SCALER_REPEATS = 20
"""GradScaler overflows on purpose, at worst once for each halving of its scale."""
MOST_SEARCHES = 20
"""A program that skips a bad batch now and then must not pay for a search each time."""
MOST_LATE = 256
"""Passes whose numbers are on their way from a device."""
_ABOUT_NUMBERS = ("nan", "finite", "between 0 and 1")
"""What torch's compiled checks of their arguments say."""


class NonFinite(Rule):
    """Looks at every loss, and between audits also at the gradients of graphs that can hide a NaN."""

    hears_every_step = True
    numbers = frozenset({"gradient_norms"})

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.sources, self.optimizers = context.use(BadSources), context.use(Optimizers)
        self.history, self.updates = context.use(History), context.use(Updates)
        self._risks: dict[tuple[Line, ...], Risk] = {}
        self._origin: BadOrigin | None = None
        self._pending: Finding | None = None
        self._is_scaled = self._is_done = self._wants_norm = self._scales_next = False
        self._spares_gradients = self._was_stepped_on = False
        """A bad loss whose gradient is finite does no harm to the weights, and no guard has dealt with it."""
        self._bad_steps: list[int] = []
        self._last_good: Backward | None = None
        self._late: dict[int, tuple[Backward, bool]] = {}
        """The passes on a device whose numbers have not arrived, and whether each was scaled."""
        self._audited_from = self._searches = self._skips = 0

    def patience(self, like: BackwardEnds) -> float:
        backward, path = like.backward, like.backward.call.path
        if self._is_done:
            return ANY_LOSS
        if backward.loss is None or self._bad_steps[-1:] >= [backward.step]:
            return AT_ONCE
        return min(self.history.alarms.get(path, ANY_LOSS), ANY_LOSS) if self.history.has_budget else ANY_LOSS

    def on_audit_begins(self, event: AuditBegins) -> None:
        self._audited_from = event.step + bool(self._last_good or self._late)

    def on_audit_ends(self, event: AuditEnds) -> None:
        self._audited_from = 0

    def on_loss_scaled(self, event: LossScaled) -> None:
        self._scales_next = True

    def on_scaler_step_ends(self, event: ScalerStepEnds) -> None:
        self._skips = self._skips + 1 if event.is_skipped else 0
        if self._skips > SCALER_REPEATS and not self._is_done:
            self.keep_auditing("skips")

    def on_backward_begins(self, event: BackwardBegins) -> None:
        backward, loss = event.backward, event.backward.loss
        if self._late:
            self._hear_late(waits=backward.is_audited)
        if self._is_done:
            return
        if loss is not None and not math.isfinite(loss):
            self._origin = self._forward_origin(backward)
        elif backward.is_audited:
            is_thorough = bool(self.sources.latest or self._bad_steps or backward.is_deep)
            if (risk := self.program.watch_gradients(is_thorough)) and len(self._risks) < MOST_LINES:
                self._risks[backward.call.path] = max(risk, self._risks.get(backward.call.path, risk))
        elif loss is None:
            if len(self._late) < MOST_LATE and self.program.keep_evidence():
                self._late[backward.ordinal] = (backward, self._scales_next)
        elif self._risks and self._risks.get(backward.call.path) == "singular":
            self.program.watch_gradients(False)

    def on_backward_ends(self, event: BackwardEnds) -> None:
        backward, loss, path = event.backward, event.backward.loss, event.backward.call.path
        is_scaled, self._scales_next = self._scales_next, False
        if event.has_waited:
            self._last_good = backward
        if self._is_done or event.has_waited:
            return
        if backward.is_audited:
            may_be_bad = backward.is_grad or any(not math.isfinite(s.gradient or 0) for s in event.leaves)
        elif loss is None:
            if backward.ordinal in self._late:
                self.program.send_numbers(self._wants_norm and self.history.may_measure())
            return
        else:
            may_be_bad = bool(self._risks) and path in self._risks and self.program.has_bad_witness()
            if self.history.alarms.get(path, math.inf) < abs(loss) < math.inf and self.history.may_measure():
                self.history.learn(backward, loss, self.program.gradient_norm())
                self.history.alarms[path] = abs(loss)  # Unlike noise, a divergence goes on rising.
        is_finite = loss is None or math.isfinite(loss)
        reached = self.program.bad_gradients() if may_be_bad or event.spoilt or not is_finite else ()
        if is_finite and not reached:
            self._last_good = backward
        elif not backward.is_grad or not is_finite or not self.optimizers.any_was_built:
            self._bad_pass(event, is_finite, is_scaled, reached)

    def on_step_ends(self, event: StepEnds) -> None:
        if self._is_done:
            return
        if self._pending is not None and self._bad_steps[-1] == event.step:
            self._stepped(event, self._pending)
        elif event.is_audited and (spoiler := self.updates.spoiler(event)):
            self._stepped(event, traced(spoiler, event.step, None))
        if self._late:
            self._hear_late(waits=False)

    def on_finished(self, event: Finished) -> None:
        if self._late:
            self._hear_late(waits=True)
        if self._is_done:
            return
        failure, is_last = event.failure, self._bad_steps[-1:] == [event.step]
        if self._pending is None or not is_last or self._is_scaled:
            ending = self._abandoned() if failure is None or "SystemExit" in failure.classes else None
            if ending := ending or (failure and _may_be_refusal(failure) and self._refused(failure)) or None:
                self._warn(ending)
                return
        if self._pending is not None and not self._is_scaled:
            is_harmless = self.optimizers.any_was_built and not is_last and not self._was_stepped_on
            self._warn(replace(self._pending, severity="note") if is_harmless else self._pending)

    def stopped_pass(self, failure: Failure, backward: Backward) -> Finding:
        """Anomaly mode names the first NaN gradient, and passes over all that is only infinite."""
        is_finite, origin = backward.loss is None or math.isfinite(backward.loss), self._origin
        if is_finite:
            origin = self._hidden_origin(self.program.spoilt_gradients(), backward.graph, None)
        if origin is None and failure.node is not None:
            origin = BadOrigin("seen", "", failure.node.call, UNSEEN)
        self._is_done = True
        return replace(self._diagnose(_sighting(backward, origin, is_finite)), severity="error")

    def _stepped(self, event: StepEnds, finding: Finding) -> None:
        self._was_stepped_on |= self._spares_gradients
        if self.program.has_bad_weights(event.optimizer):
            stepped = step_place(event.call).site("related", "stepped")
            is_said = any(site.frame == stepped.frame for site in finding.sites)
            self._warn(finding if is_said else replace(finding, sites=(*finding.sites, stepped)))

    def _hear_late(self, waits: bool) -> None:
        for late in self.program.late_passes(waits):
            if late.ordinal in self._late and not self._is_done:
                self._late_pass(late, *self._late.pop(late.ordinal))
        if self._is_done:
            self._late.clear()
            self.program.late_passes(False)

    def _late_pass(self, late: LatePass, backward: Backward, is_scaled: bool) -> None:
        is_finite = math.isfinite(late.loss)
        self.history.learn(backward, late.loss, late.gradient)
        self._wants_norm = abs(late.loss) > self.history.alarms.get(backward.call.path, math.inf)
        if is_finite and not late.has_bad_gradient:
            self._last_good = backward
            return
        if self._counts(backward, is_finite and is_scaled, late.has_bad_gradient):
            origin = self._search(is_finite, late.ordinal)
            self._pending = self._diagnose(_sighting(backward, origin, is_finite))
        self._settle(is_finite)
        steps = (step for optimizer in self.optimizers for step in optimizer.steps)
        for step in [step for step in steps if step.step == backward.step and step.ordinal > late.ordinal]:
            if self._pending is not None and not self._is_done and not self._is_scaled:
                self._stepped(step, self._pending)

    def _bad_pass(
        self, event: BackwardEnds, is_finite: bool, is_scaled: bool, reached: tuple[int, ...]
    ) -> None:
        backward, leaves = event.backward, tuple(filter(None, reached))
        if self._counts(backward, is_finite and is_scaled, bool(reached)):
            graph = self.program.graph()
            harmed = None if backward.is_grad else leaves
            origin = self._hidden_origin(event.spoilt, graph, harmed) if is_finite else self._origin
            seen = _sighting(backward, origin, is_finite)
            self._pending = self._diagnose(seen._replace(reached=leaves, graph=graph))
        self._settle(is_finite)

    def _counts(self, backward: Backward, is_scaled: bool, has_bad_gradient: bool) -> bool:
        """Count a bad pass. True if it should be diagnosed."""
        step, pending = backward.step, self._pending
        self._is_scaled, self._spares_gradients = is_scaled, not has_bad_gradient
        is_repeat = self._bad_steps[-1:] == [step]
        self._bad_steps = [*(s for s in self._bad_steps if step - REPEATS_WITHIN <= s < step), step]
        if is_scaled and len(self._bad_steps) < SCALER_REPEATS - 1:
            return False
        is_new = not is_repeat and len(self._bad_steps) == 1 and self._searches < MOST_SEARCHES
        return pending is None or pending.site("cause") is None or is_new

    def _settle(self, is_finite: bool) -> None:
        needed = SCALER_REPEATS if self._is_scaled else REPEATS
        if self._pending is not None and (not self._is_scaled or len(self._bad_steps) >= needed - 1):
            self.keep_auditing()
            if len(self._bad_steps) >= needed or not (self.optimizers.any_was_built or is_finite):
                self._warn(self._pending)

    def _forward_origin(self, backward: Backward) -> BadOrigin | None:
        """An audit has seen the operation that made it. For anything else the search knows more."""
        known = (self.sources.of_value.get(output.id) for output in backward.outputs)
        return self._best(next(filter(None, known), None), is_hidden=False)

    def _hidden_origin(
        self, seen: tuple[SpoiltGradient, ...], graph: Graph, harmed: tuple[int, ...] | None
    ) -> BadOrigin | None:
        for spoilt in seen:
            is_harmful = harmed is None or set(harmed) & set(graph.leaves_below([spoilt.node]))
            if is_harmful and (origin := self._gradient_origin(graph, spoilt)):
                return origin
        return self._search(is_hidden=True)

    def _gradient_origin(self, graph: Graph, spoilt: SpoiltGradient) -> BadOrigin | None:
        """The node has spoilt a finite gradient. It is at fault itself, unless it was fed a bad value."""
        node, sources = graph.nodes[spoilt.node], self.sources
        known = [sources.of_node.get(node.ordinal), *(sources.of_storage.get(s) for _, s in spoilt.bad_saved)]
        earlier = next((source for source in known if source is not None and not may_be_mask(source)), None)
        was_fed = any(slot != "result" for slot, _ in spoilt.bad_saved) and not any(known)
        if earlier is not None:
            return self._best(earlier, is_hidden=True)
        if was_fed or node.call is None:
            return None
        return BadOrigin("gradient", node.operation.lower(), node.call, spoilt.values, node.ordinal)

    def _best(self, audited: BadOrigin | None, is_hidden: bool) -> BadOrigin | None:
        if audited is not None and audited.phase == "value":
            return audited
        found = self._search(is_hidden)
        if audited is None or found is None:
            return found or audited
        if found.phase == "seen":
            return audited._replace(is_masked=found.is_masked)
        return found._replace(entry=audited.entry or found.entry, node=found.node or audited.node)

    def _search(self, is_hidden: bool, late: int = 0) -> BadOrigin | None:
        self._searches += 1
        return self.program.bad_origin(is_hidden, late) if self._searches <= 2 * MOST_SEARCHES else None

    def _refused(self, failure: Failure) -> Finding | None:
        """The bad value is still in the frames that raised."""
        latest = self.sources.latest
        origin = self._best(None if latest and may_be_mask(latest) else latest, is_hidden=False)
        is_bound = origin is not None and origin.phase == "input" and origin.values[:3] == ("inf", 1, 1)
        if origin is None or may_be_mask(origin) or is_bound:  # As in `best = inf`.
            return None
        return self._ending(origin, failure.call, failure.ordinal, failure.step)

    def _abandoned(self) -> Finding | None:
        """A script that leaves its loop on a bad loss never hands that loss to backward."""
        past = self.history.backwards.past
        found = self.program.abandoned_loss(past[-1].backward.ordinal) if past else None
        return found and self._ending(*found, sys.maxsize, past[-1].backward.step + 1)

    def _ending(self, origin: BadOrigin, call: Call, ordinal: int, step: int) -> Finding:
        past, site = self.history.backwards.past, place_of(call).site("failure", "refused")
        return self._diagnose(
            Sighting(ordinal, step, site, past[-1].backward.call.path if past else (), origin)
        )

    def _diagnose(self, seen: Sighting) -> Finding:
        return diagnose(self.context, self.updates, seen, self._last_good, self._audited_from)

    def _warn(self, finding: Finding) -> None:
        """Once is enough: after this, everything is NaN."""
        self._is_done = True
        self.report("", lambda: finding)


def _sighting(backward: Backward, origin: BadOrigin | None, is_finite: bool) -> Sighting:
    site = place_of(backward.call).site("failure", "finite_loss" if is_finite else "bad_loss")
    return Sighting(backward.ordinal, backward.step, site, backward.call.path, origin, is_finite)


def _may_be_refusal(failure: Failure) -> bool:
    """Whether the program may have ended of a check of some numbers: its own, a library's or torch's."""
    is_check = (failure.is_explicit and "Exception" in failure.classes) or "SystemExit" in failure.classes
    return is_check or any(words in failure.message.lower() for words in _ABOUT_NUMBERS)


RULES = (NonFinite,)
