"""Losses that are given probabilities for scores, scores for logarithms, or logarithms over another axis."""

import math
from collections.abc import Iterable
from functools import partial

from gradblame.analysis.dataflow import STEPS_KEPT, Dataflow
from gradblame.analysis.listeners import Context, Rule
from gradblame.checks.wrong_activation.findings import Wording
from gradblame.checks.wrong_activation.tracing import (
    LOG_SOFTMAXES,
    MOVING,
    SIGMOIDS,
    SOFTMAXES,
    Source,
    axis_of,
    before_blending,
    class_axis,
    readers_of,
    sources_of,
)
from gradblame.findings import Fact
from gradblame.trace.calls import Call
from gradblame.trace.events.backward import BackwardBegins
from gradblame.trace.events.operations import Operation, Statistic
from gradblame.trace.tensors import Value, shape_text

WANT_SCORES = frozenset({"cross_entropy", "binary_cross_entropy_with_logits"})
WANT_LOGARITHMS = frozenset({"nll_loss", "kl_div", "ctc_loss"})
LARGEST_LOGARITHM = 0.05
"""That of a probability is at most 0, but for rounding in 16 bits."""
MOST_CALLS = 10_000
"""A recursive model reaches its lines by ever new paths."""
_LOSSES = WANT_SCORES | WANT_LOGARITHMS | {"logsumexp"}
_LOGARITHMS = frozenset({"log", "log_", "log1p"})
_WEIGHING = MOVING | {
    "add", "add_", "sub", "sub_", "mul", "mul_", "div", "div_", "sum", "mean", "masked_select", "masked_fill",
}  # fmt: skip
_CATEGORICAL = "torch/distributions/categorical.py"


class LossInputs(Rule):
    """One look settles each case, and is taken when a backward shows that the loss trains something."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.dataflow, self.wording = context.use(Dataflow), Wording(context)
        self._suspects: dict[Call, Operation] = {}
        self._first_steps: dict[Call, int] = {}

    def statistics(self, operation: str, call: Call) -> Iterable[Statistic]:
        return ("largest_input",) if operation in WANT_LOGARITHMS else ()

    def on_operation(self, operation: Operation) -> None:
        if operation.name in _LOSSES and operation.has_graph and len(self._suspects) < MOST_CALLS:
            call = operation.call
            if operation.name != "logsumexp" or call.position.library == _CATEGORICAL:
                self._suspects[call] = operation
                if len(self._first_steps) < MOST_CALLS:
                    self._first_steps.setdefault(call, operation.step)

    def on_backward_begins(self, event: BackwardBegins) -> None:
        backward = event.backward
        if not self._suspects or not backward.targets:
            return
        nodes = {node.ordinal for node in backward.graph.nodes}
        for call, loss in list(self._suspects.items()):
            if loss.outputs[0].node in nodes:
                del self._suspects[call]
                self._judge(loss)
                self._first_steps.pop(call, None)
            elif loss.step < backward.step - STEPS_KEPT:
                del self._suspects[call]

    def _judge(self, loss: Operation) -> None:
        given = loss.inputs[0]
        found = sources_of(self.dataflow, given, _classes_of(loss) if given.shape else None)
        if loss.name not in WANT_LOGARITHMS:
            self._judge_scores(loss, found)
        elif _all_in(found, LOG_SOFTMAXES):
            self._judge_scores(loss, self._behind(found[0]))
            self._judge_axis(loss, found[0])
        elif _all_in(found, _LOGARITHMS):
            if _all_in(earlier := self._behind(found[0]), SOFTMAXES):
                self._judge_axis(loss, earlier[0])
        else:
            self._judge_logarithms(loss, found)

    def _behind(self, source: Source) -> list[Source]:
        return sources_of(self.dataflow, source.operation.inputs[0], source.axis)

    def _judge_scores(self, loss: Operation, nearest: list[Source]) -> None:
        found = before_blending(self.dataflow, nearest)
        facts: dict[str, Fact] = {} if found is nearest else {"is_blended": 1}
        if not _all_in(found, SOFTMAXES | SIGMOIDS) or not found[0].operation.has_graph:
            return
        activation, given = found[0].operation, loss.inputs[0]
        if loss.name == "binary_cross_entropy_with_logits":
            self._found("squashed_twice", activation, loss, **facts)
            return
        classes = given.shape[class_axis(given) if loss.name in ("cross_entropy", "nll_loss") else -1]
        best = math.e / (math.e + classes - 1)  # From 1 for the right class, and 0 for each of the others.
        if classes > 1:
            self._found("normalised_twice", activation, loss, classes=classes, best=f"{best:.2g}", **facts)

    def _judge_axis(self, loss: Operation, source: Source) -> None:
        """Two axes of one length are those of a table of similarities, which may be normalised either way."""
        shape, axis = source.operation.inputs[0].shape, axis_of(source.operation)
        if loss.name == "kl_div" or axis is None or source.axis is None:
            return
        if shape[axis] != shape[source.axis] and shape[source.axis] > 1:
            right = -1 if source.axis == len(shape) - 1 > 1 else source.axis
            facts: dict[str, Fact] = {"shape": shape_text(shape), "axis": axis, "right_axis": right}
            self._found("other_axis", source.operation, loss, classes=shape[source.axis], **facts)

    def _judge_logarithms(self, loss: Operation, found: list[Source]) -> None:
        largest = (loss.measured or {}).get("largest_input", 0.0)
        are_probabilities = _all_in(found, SOFTMAXES | SIGMOIDS)
        if not (are_probabilities or largest > LARGEST_LOGARITHM) or self._only_picks(loss, found):
            return
        if not are_probabilities and self._are_scaled_logarithms(loss.inputs[0]):
            return
        facts: dict[str, Fact] = {"largest": f"{largest:.3g}"}
        if are_probabilities:
            self._found("probabilities", found[0].operation, loss, **facts)
            return
        axis = self._axis_of_target(loss.inputs[1]) if loss.name == "kl_div" else _classes_of(loss)
        self._found("scores", None, loss, **facts, **({} if axis is None else {"right_axis": axis}))

    def _are_scaled_logarithms(self, given: Value) -> bool:
        """A negative reward or a margin lifts a log-probability above 0."""
        earlier = self.dataflow.upstream([given], lambda o: o.name in _WEIGHING and o.has_graph)
        return any(o.name in LOG_SOFTMAXES | _LOGARITHMS and o.has_graph for o in earlier)

    def _only_picks(self, loss: Operation, found: list[Source]) -> bool:
        """`nll_loss` also serves to pick each target's entry, for a formula of the program's own."""
        if loss.name != "nll_loss":
            return False
        later = [
            o for o in self.dataflow.downstream(loss.outputs) if o.has_graph and self.dataflow.feeds_loss(o)
        ]
        picked = {value.id for operation in (loss, *later) for value in operation.outputs}
        if any(o.name not in _WEIGHING or ("sub" in o.name and o.inputs[0].id not in picked) for o in later):
            return True
        readers = (reader for source in found for reader in readers_of(self.dataflow, source.operation))
        return any(r.name in ("logsumexp", "exp") and self.dataflow.feeds_loss(r) for r in readers)

    def _axis_of_target(self, target: Value) -> int | None:
        maker = self.dataflow.maker(target)
        while maker is not None and maker.name in ("detach", "data"):
            maker = self.dataflow.maker(maker.inputs[0])
        if maker is not None and maker.name in SOFTMAXES | LOG_SOFTMAXES:
            return axis_of(maker)
        return -1 if len(target.shape) <= 2 and not (maker and maker.name == "linear") else None

    def _found(self, story: str, activation: Operation | None, loss: Operation, **facts: Fact) -> None:
        step = self._first_steps.get(loss.call, loss.step)
        self.report((story, loss.call), partial(self.wording.finding, story, step, activation, loss, **facts))


def _classes_of(loss: Operation) -> int:
    given = loss.inputs[0]
    return len(given.shape) - 1 if loss.name == "ctc_loss" else class_axis(given)


def _all_in(found: list[Source], names: frozenset[str]) -> bool:
    return bool(found) and all(source.operation.name in names for source in found)
