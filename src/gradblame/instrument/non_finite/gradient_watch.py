"""Look at the gradients of one backward pass: at each node that can spoil one, or at a few parameters."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from gradblame.instrument.backward import LiveBackward, Spoiler
from gradblame.instrument.graphs import Walk, operation_of
from gradblame.instrument.internals import Node, is_function_node, leaf_of, unwatched
from gradblame.instrument.marks import mark_of, ordinal_of
from gradblame.instrument.non_finite.entries import describe_bad, holds_numbers, is_finite
from gradblame.instrument.non_finite.nodes import is_singular
from gradblame.instrument.non_finite.search import MOVES, argument_of
from gradblame.instrument.raw_memory import is_surely_finite
from gradblame.instrument.saved_tensors import SavedTensors
from gradblame.instrument.storages import Storages
from gradblame.trace.graphs import NO_NODE
from gradblame.trace.queries.non_finite import UNSEEN, BadOrigin

WITNESSES = 3
"""A bad gradient reaches every parameter below its node, so a few deep ones stand for all."""
_PASS_THROUGH = MOVES | {"Add", "Sub", "Sum", "Mean"}


class GradientWatch:
    """Hooks that see whether a node spoils a finite gradient. They read values, so they are for the CPU."""

    def __init__(
        self, saved: SavedTensors, storages: Storages, on_fault: Callable[[Exception], None]
    ) -> None:
        self.saved, self.storages, self.on_fault = saved, storages, on_fault

    def attach(self, backward: LiveBackward, every_node: bool) -> None:
        for node in backward.walk.nodes:
            if is_singular(node) or (every_node and operation_of(node) not in _PASS_THROUGH):
                backward.hooks.append(node.register_hook(partial(self.ran, backward.spoilers, node)))

    def ran(
        self,
        spoilers: list[Spoiler],
        node: Node,
        made: Sequence[Tensor | None],
        given: Sequence[Tensor | None],
    ) -> None:
        if all(gradient is None or is_surely_finite(gradient) for gradient in made):
            return
        with unwatched(self.on_fault):
            pairs = zip(made, node.next_functions, strict=False)
            bad = next((gradient for gradient, (edge, _) in pairs if edge and not is_finite(gradient)), None)
            if bad is not None and all(map(is_finite, given)):
                tensors = list(self.saved.of(node))
                saved = [(slot, self.storages.number_of(v)) for slot, v in tensors if not is_finite(v)]
                values = describe_bad(bad, argument_of(operation_of(node), dict(tensors)))
                spoilers.append(Spoiler(node, values, tuple(saved)))


def only_suspect(walk: Walk) -> BadOrigin | None:
    """After a pass in which no hook saw the gradient go bad: the one line that is left, if only one is."""
    is_sound = {index for index, leaf in enumerate(map(leaf_of, walk.nodes)) if _has_sound_gradient(leaf)}
    for index in sorted(range(len(walk.nodes)), key=lambda index: ordinal_of(walk.nodes[index])):
        if walk.edges[index] and all(edge in is_sound or edge == NO_NODE for edge in walk.edges[index]):
            is_sound.add(index)
    suspects = {}
    for index, node in enumerate(walk.nodes):
        mark, operation = mark_of(node), operation_of(node)
        is_suspect = index not in is_sound and (operation == "Exp" or is_function_node(node))
        if is_suspect and mark is not None and (call := mark.call) is not None:
            origin = BadOrigin("gradient", operation.lower(), call, UNSEEN, mark.ordinal)
            suspects[call.line] = origin
    return next(iter(suspects.values())) if len(suspects) == 1 else None


def _has_sound_gradient(leaf: Tensor | None) -> bool:
    return leaf is not None and is_finite(leaf.grad)


def choose_witnesses(walk: Walk, parameters: Sequence[Tensor]) -> list[int]:
    """Positions among the optimizers' parameters: small ones, from the first layer to the later ones."""
    places = {id(parameter): place for place, parameter in enumerate(parameters)}
    found = [
        (ordinal_of(walk.nodes[walk.parents[index]]), leaf.numel(), places[id(leaf)])
        for index, leaf in enumerate(map(leaf_of, walk.nodes))
        if leaf is not None and id(leaf) in places and holds_numbers(leaf)
    ]
    found.sort()
    share = -(-len(found) // WITNESSES) or 1
    # Of two neighbours, one is mostly a bias.
    pairs = (found[start : start + 2] for start in range(0, len(found), share))
    return list(dict.fromkeys(min(pair, key=lambda entry: entry[1])[2] for pair in pairs))
