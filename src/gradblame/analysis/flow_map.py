"""Where does the gradient of each term go? This puts the measurements of a probe into the program's words."""

import ast
from typing import NamedTuple

from gradblame.analysis import term_texts
from gradblame.analysis.cuts import OPEN, Cut, Cuts, CutsBehind, merged
from gradblame.analysis.listeners import Context, Listener
from gradblame.analysis.places import place_of
from gradblame.findings.flow import CutLine, Flow, Loss, Outcome, Term, Weights
from gradblame.source import tree
from gradblame.source.syntax import node_at, short_text
from gradblame.trace.events.backward import Backward, BackwardEnds
from gradblame.trace.events.operations import Operation
from gradblame.trace.events.probe import (
    BatchProbed,
    BatchStudied,
    FunctionProbed,
    LossMapped,
    MeasuredTerm,
    NamedParameter,
    Operand,
    UpdatesMeasured,
)
from gradblame.trace.events.run import AuditEnds

ADDITIONS_KEPT = 20_000
"""More than one loss has, also with a term for each step of a long episode."""
_ADDITIONS = frozenset({"add", "add_", "sub", "sub_", "__radd__", "stack"})
_CHOICES = ("discrete", "sample")
"""An action or a label that a network chose is data. Only a term with no path at all is told of it."""
_NAMES = {"first_order": "autograd.grad", "function": "checkpoint"}


class _Addition(NamedTuple):
    """What lies behind each operand of one addition. A Python number comes last."""

    cuts: tuple[CutsBehind | None, ...]
    has_number: bool


class FlowMap(Listener):
    """The latest map of each loss."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.cuts = context.use(Cuts)
        self._additions: dict[int, _Addition] = {}
        """By the ordinal of the node."""
        self._losses: dict[int, Loss] = {}
        self._parameters: dict[int, NamedParameter] = {}
        self._updates: dict[int, tuple[float, float]] = {}
        self._tests: dict[str, Outcome] = {}
        self._study = BatchStudied(())

    def flow(self) -> Flow:
        losses = list(self._losses.values())
        paths = {name for loss in losses for term in loss.terms for name in term.gradients}
        parameters = {p.name: self._weights(p, p.name in paths) for p in self._parameters.values()}
        reached = [name for name in parameters if name in paths]
        return Flow(
            tuple(loss._replace(terms=term_texts.completed(loss.terms, reached)) for loss in losses),
            tuple(parameters.values()),
            max((loss.step for loss in losses), default=0),
            self._study.unused_inputs,
            self._study.losses,
            dict(self._tests),
        )

    def on_operation(self, operation: Operation) -> None:
        is_addition = operation.name in _ADDITIONS and operation.has_graph and operation.outputs
        if is_addition and len(self._additions) < ADDITIONS_KEPT:
            cuts = (*(self.cuts.behind.get(v.id) for v in operation.inputs), self.cuts.in_numbers(operation))
            self._additions[operation.outputs[0].node] = _Addition(cuts, len(operation.inputs) == 1)

    def on_backward_ends(self, event: BackwardEnds) -> None:
        if not event.backward.retains and not event.backward.is_grad:
            self._additions.clear()

    def on_audit_ends(self, event: AuditEnds) -> None:
        self._additions.clear()

    def on_loss_mapped(self, event: LossMapped) -> None:
        backward = event.backward
        for parameter in event.parameters:
            self._note(parameter)
        names = {leaf: parameter.name for leaf, parameter in self._parameters.items()}
        terms = {n: term for n, m in enumerate(event.terms) if (term := self._term(m, backward, names))}
        frame = place_of(backward.call).frame
        called = node_at(frame) if backward.call.is_by_user else None
        subject = tree.receiver(called) if tree.called(called) == "backward" else None
        text = short_text(frame, subject) if isinstance(subject, ast.Name | ast.Attribute) else ""
        self._losses[event.loss] = Loss(
            term_texts.told_apart(list(terms.values())),
            "" if text.endswith("autograd") else text,
            frame,
            backward.step,
            term_texts.cosines(event.angles, list(terms)),
        )

    def on_updates_measured(self, event: UpdatesMeasured) -> None:
        """An optimizer that steps only now and then keeps its last figure."""
        for leaf, norms in event.norms.items():
            if norms[1] or leaf not in self._updates:
                self._updates[leaf] = norms

    def on_batch_probed(self, event: BatchProbed) -> None:
        for source in {test.source for test in event.samples}:
            outcomes = {test.outcome for test in event.samples if test.source == source}
            if "unused" not in outcomes:
                self._tested("samples", "apart" in outcomes)
        for order in event.order:
            self._tested("order", not order.reached)

    def on_function_probed(self, event: FunctionProbed) -> None:
        self._tested("functions", event.forward == "smooth" and not event.inputs)

    def on_batch_studied(self, event: BatchStudied) -> None:
        self._study = event

    def _tested(self, test: str, is_clean: bool) -> None:
        """Whether anything else is a fault is for the rules to say."""
        self._tests[test] = "clean" if is_clean and self._tests.get(test) != "other" else "other"

    def _note(self, parameter: NamedParameter) -> None:
        """A parameter keeps its first name, so that all the losses call it the same."""
        known = self._parameters.get(parameter.leaf)
        if known is not None and known.size == parameter.size:
            parameter = parameter._replace(name=known.name)
        self._parameters[parameter.leaf] = parameter

    def _weights(self, parameter: NamedParameter, is_reached: bool) -> Weights:
        """One that is frozen only for another network's loss is not."""
        norms = map(term_texts.finite, self._updates.get(parameter.leaf, ()))
        return Weights(
            parameter.name,
            parameter.size,
            not (parameter.requires_grad or is_reached),
            parameter.optimizers,
            *norms,
        )

    def _term(self, measured: MeasuredTerm, backward: Backward, names: dict[int, str]) -> Term | None:
        """None for a constant that was never computed from a parameter."""
        cuts: CutsBehind | None = None
        for operand in measured.operands:
            cuts = merged(cuts, self._behind(operand, backward))
        if cuts and measured.norms:
            cuts = {cut: leaves for cut, leaves in cuts.items() if cut.how not in _CHOICES}
        lines = _cut_lines(cuts or {}, {leaf: n for leaf, n in names.items() if leaf not in measured.norms})
        first = measured.operands[0]
        if not first.has_graph and not lines:
            return None
        addition = self._additions.get(first.joint)
        first = first._replace(has_number=bool(addition and addition.has_number))
        term = term_texts.term_of(measured, term_texts.word_operand(first, backward.call), names)
        return term._replace(cuts=lines)

    def _behind(self, operand: Operand, backward: Backward) -> CutsBehind | None:
        if not operand.route:
            return self.cuts.of_loss(backward, backward.outputs[0]) if len(backward.outputs) == 1 else None
        cuts = self._additions[operand.joint].cuts if operand.joint in self._additions else ()
        return cuts[operand.route[-1]] if operand.route[-1] < len(cuts) else None


def _cut_lines(cuts: CutsBehind, unreached: dict[int, str]) -> tuple[CutLine, ...]:
    """For each parameter, the cut nearest to the term: removing it could bring the gradient back."""
    lines, left = [], dict(unreached)
    for cut in sorted(cuts, key=lambda cut: (not cuts[cut] & OPEN, -cut.ordinal)):
        if stopped := [left.pop(leaf) for leaf in list(left) if cuts[cut] >> leaf & 1]:
            call = cut.switch if cut.switch and cut.switch.own else cut.call
            lines.append(CutLine(_name_of(cut), place_of(call).frame, tuple(stopped)))
    return tuple(lines)


def _name_of(cut: Cut) -> str:
    is_spelt = cut.how in ("rewrap", "parameter", "scalar", "numpy", "discrete", "weight")
    return cut.operation.strip("_") if is_spelt else _NAMES.get(cut.how, cut.how)
