"""What does the program's source call this term of its loss?"""

import ast
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from gradblame.analysis.places import place_of
from gradblame.findings import Frame
from gradblame.findings.flow import NOT_FINITE, Cosine, Term
from gradblame.source.syntax import frame_of, node_at, result_name, text_of
from gradblame.trace.calls import Call
from gradblame.trace.events.probe import Angle, MeasuredTerm, Operand

Wording = tuple[str, Frame | None]


def word_operand(operand: Operand, backward: Call | None) -> Wording:
    """As the addition spells it, or else as the line that made it does."""
    added = _frame(operand.added, backward)
    if added and (node := _side(node_at(added), operand)):
        return signed(operand, added, node), frame_of(added, node)
    made = _frame(operand.made, backward)
    text = made and ((operand.route and result_name(made)) or text_of(made, node_at(made)))
    return "-" * operand.is_subtracted + (text or operand.label or "..."), made or added


def signed(operand: Operand, frame: Frame, node: ast.expr) -> str:
    text = text_of(frame, node)
    is_sum = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)
    return text if not operand.is_subtracted else f"-({text})" if is_sum else f"-{text}"


def _frame(call: Call | None, backward: Call | None) -> Frame | None:
    """Where a framework computes the loss, the user's line is only the one that starts the training."""
    if call is None:
        return None
    place = place_of(call)
    if call.own is not None and (backward is None or call.own is not backward.own):
        return place.frame
    return next((f for f in reversed(place.stack) if (f.file, f.line) == call.line), place.frame)


def _side(node: ast.AST | None, operand: Operand) -> ast.expr | None:
    if isinstance(node, ast.AugAssign):
        sides = [node.target, node.value]
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        sides = [node.left, node.right]
    else:
        return None
    position = operand.route[-1]
    # In `number + tensor` the tensor is the first operand. A total often starts as a number.
    if operand.has_number and (isinstance(node, ast.AugAssign) or is_number(sides[0])):
        position ^= not is_number(sides[1])
    elif operand.has_number and not is_number(sides[1]):
        return None
    return sides[position] if position < len(sides) else None


def is_number(node: ast.expr) -> bool:
    calls = (ast.unparse(n.func).rpartition(".")[2] for n in ast.walk(node) if isinstance(n, ast.Call))
    return isinstance(node, ast.Constant) or any(name in ("item", "float") for name in calls)


def term_of(measured: MeasuredTerm, wording: Wording, names: Mapping[int, str]) -> Term:
    text, frame = wording
    count = len(measured.operands)
    return Term(
        text if count == 1 else f"{text} (×{count})",
        {names[leaf]: finite(norm) for leaf, norm in measured.norms.items()},
        frame,
        None if measured.value is None else finite(measured.value),
    )


def told_apart(terms: Sequence[Term]) -> tuple[Term, ...]:
    """A short loop adds several terms under one text."""
    counts, seen = Counter(term.text for term in terms), Counter[str]()
    numbered = []
    for term in terms:
        seen[term.text] += 1
        numbered.append(
            term._replace(text=f"{term.text} #{seen[term.text]}") if counts[term.text] > 1 else term
        )
    return tuple(numbered)


def completed(terms: Iterable[Term], reached: Sequence[str]) -> tuple[Term, ...]:
    """Every parameter that some term reaches is listed under each."""
    return tuple(t._replace(gradients={name: t.gradients.get(name) for name in reached}) for t in terms)


def cosines(angles: Iterable[Angle], kept: Sequence[int]) -> tuple[Cosine, ...]:
    """`kept` has the indices of the measured terms that are shown."""
    return tuple(Cosine(kept.index(a.first), kept.index(a.second), a.cosine) for a in angles)


def finite(number: float) -> float:
    return number if math.isfinite(number) else NOT_FINITE
