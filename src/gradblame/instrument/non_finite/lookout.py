"""Look for a bad gradient in routine passes, which no rule hears in time to ask for that."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from gradblame.instrument.backward import LiveBackward, Spoiler
from gradblame.instrument.graphs import Walk
from gradblame.instrument.internals import Node
from gradblame.instrument.non_finite.entries import is_finite
from gradblame.instrument.non_finite.gradient_watch import GradientWatch
from gradblame.instrument.non_finite.nodes import is_singular
from gradblame.instrument.non_finite.routes import Route, route_through
from gradblame.instrument.optimizers import Optimizers

MOST_ROUTES = 16
"""For one line of backward. With more sizes than these, few graphs are like an earlier one."""


class Lookout:
    """For one line of backward whose graph can hide a NaN. It goes by what the audits have shown."""

    def __init__(self, watch: GradientWatch, optimizers: Optimizers) -> None:
        self.watch, self.optimizers = watch, optimizers
        self.is_singular = False
        self._routes: dict[int, Route | None] = {}
        """By the nodes that were made for the pass. None where graphs of one size have differed."""
        self._witnesses: list[Callable[[], Tensor | None]] = []

    def learn(self, backward: LiveBackward, has_singular: bool) -> None:
        self.is_singular |= has_singular
        has_room = backward.size in self._routes or len(self._routes) < MOST_ROUTES
        if self.is_singular and has_room and len(backward.roots) == 1 and backward.walk.nodes:
            route = route_through(backward.walk)
            if self._routes.setdefault(backward.size, route) != route:
                self._routes[backward.size] = None

    def find_witnesses(self, places: Sequence[int]) -> None:
        self._witnesses = list(map(self.optimizers.finder, places))

    def attach(self, root: Node, size: int, spoilers: list[Spoiler]) -> list[Any]:
        """Hooks on the singular nodes. The caller removes them after the pass."""
        route = self._routes.get(size)
        if (nodes := route and route.follow(root)) is None:
            nodes = list(filter(is_singular, Walk([root]).nodes))
        return [node.register_hook(partial(self.watch.ran, spoilers, node)) for node in nodes]

    def looks_sound(self) -> bool:
        return all(is_finite(getattr(find(), "grad", None)) for find in self._witnesses)
