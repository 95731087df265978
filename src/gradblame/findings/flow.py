"""The gradient map: where the gradient of each term of each loss goes, and what becomes of each parameter."""

import sys
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from gradblame.findings.frames import Frame

NOT_FINITE = sys.float_info.max
"""In place of a NaN or an infinity, which JSON cannot hold."""
Outcome = Literal["clean", "other"]
"""Of one test. Another outcome is a fault only if a finding says so."""


class CutLine(NamedTuple):
    """A line at which a term loses its path to some parameters."""

    operation: str
    frame: Frame
    parameters: tuple[str, ...]


class Term(NamedTuple):
    """One of the things that were added to make a loss."""

    text: str
    gradients: Mapping[str, float | None]
    """For each parameter, the L2 norm of the gradient with the term's weight in it, or None for no path."""
    frame: Frame | None = None
    value: float | None = None
    cuts: tuple[CutLine, ...] = ()


class Cosine(NamedTuple):
    """Between the gradients of two terms of one loss, on the weights that they share."""

    first: int
    second: int
    value: float


class Loss(NamedTuple):
    """What one line of the program calls `backward` on."""

    terms: tuple[Term, ...]
    text: str = ""
    frame: Frame | None = None
    step: int = 0
    cosines: tuple[Cosine, ...] = ()


class Weights(NamedTuple):
    """One parameter."""

    name: str
    size: int = 0
    is_frozen: bool = False
    optimizers: tuple[str, ...] = ()
    norm: float | None = None
    update: float | None = None
    """The L2 norm of what one step added. None if that was not measured."""


class Flow(NamedTuple):
    """The whole map. A loss that did not run in `step` is shown as it was when it last did."""

    losses: tuple[Loss, ...] = ()
    parameters: tuple[Weights, ...] = ()
    step: int = 0
    """0 for a live loss."""
    unused_inputs: tuple[str, ...] = ()
    fitting: tuple[float, ...] = ()
    """The losses of copies of the weights that were trained on one batch."""
    tests: Mapping[str, Outcome] = {}
    """Of `samples`, `order` and `functions`, those that could be made."""

    @property
    def terms(self) -> list[Term]:
        return [term for loss in self.losses for term in loss.terms]

    def with_frames(self, moved: Callable[[Frame], Frame]) -> "Flow":
        def term(old: Term) -> Term:
            cuts = tuple(cut._replace(frame=moved(cut.frame)) for cut in old.cuts)
            return old._replace(frame=old.frame and moved(old.frame), cuts=cuts)

        losses = (
            loss._replace(terms=tuple(map(term, loss.terms)), frame=loss.frame and moved(loss.frame))
            for loss in self.losses
        )
        return self._replace(losses=tuple(losses))
