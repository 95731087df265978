"""Walks over a live autograd graph. None recurses deeply, and each visits a node once."""

import re
import threading
from collections.abc import Iterable

from torch import Tensor

from gradblame.instrument.internals import LEAF_NODE, Node, cached_by_class, leaf_of
from gradblame.instrument.leaf_numbers import LeafNumbers
from gradblame.instrument.marks import Mark, mark_of
from gradblame.trace import graphs
from gradblame.trace.graphs import NO_NODE

_BREAK_KEY = "gradblame_break"
BREAK_MASK = 63
"""One node in 64 gets a break. A run of 2,000 without one, too long for a small stack, then never comes."""


class _Freeing(threading.local):
    """The nodes that this thread has yet to let go of. None while it is freeing none."""

    queue: list[list[Node]] | None = None


class _Break:
    """Ends a recursion of destructors.

    torch frees a chain of nodes in a loop, but recurses through those that Python has seen, and a long chain
    then overflows the C stack. This holds a node's children for just as long as the node does, and lets go
    of them from the outermost break.
    """

    __slots__ = ("nodes",)
    freeing = _Freeing()

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes

    def __del__(self) -> None:
        freeing, queue = self.freeing, self.freeing.queue
        if queue is not None:
            queue.append(self.nodes)
            return
        queue = freeing.queue = [self.nodes]
        try:
            while queue:
                queue.pop().clear()
        finally:
            freeing.queue = None


def edges_of(node: Node) -> list[Node | None]:
    """The way to read `next_functions`: whoever goes deep into a graph must leave breaks in it."""
    edges = [child for child, _ in node.next_functions]
    # Addresses follow a pattern, and so do graphs. The product scatters them.
    if edges and not id(node) * 0x9E3779B1 >> 24 & BREAK_MASK:
        mark_of(node)
        if _BREAK_KEY not in node.metadata:
            node.metadata[_BREAK_KEY] = _Break(edges[:])
    return edges


def children(node: Node) -> list[Node]:
    return [child for child in edges_of(node) if child is not None]


def failed_mark(roots: Iterable[Node], name: str) -> Mark | None:
    """For a failed node that had no mark: torch gives only its name, but has looked into its metadata.

    That dictionary is made on first use, and every node that we have looked into has a mark. Python gives a
    new dictionary the address of the one that it freed last, which tells a new one from an old one.
    """
    nodes = [root for root in roots if root is not None]
    seen, found = set(nodes), []
    for node in nodes:
        if node.name() == name:
            is_old = id({}) != id(node.metadata) and "traceback_" not in node.metadata
            if (mark := mark_of(node)) is not None and is_old:
                found.append(mark)
        below = [child for child in children(node) if child not in seen]
        seen.update(below)
        nodes += dict.fromkeys(below)
    return found[0] if len(found) == 1 else None


def operation_of(node: Node) -> str:
    """`NativeBatchNormBackward0` gives `NativeBatchNorm`."""
    return _names(type(node))[1]


@cached_by_class
def _names(kind: type) -> tuple[str, str]:
    return kind.__name__, re.sub(r"Backward\d*$", "", kind.__name__)


def leaves_below(root: Node, mark: Mark | None, numbers: LeafNumbers, depth: int = 8) -> int:
    """As a set of bits. Each node's answer stays on its mark, so a long chain is walked once."""
    if mark is None:
        return _walk_to_leaves(root, numbers)
    if (bits := getattr(mark, "leaves", None)) is None:
        bits = 0
        for child in edges_of(root):
            if child is None:
                continue
            if type(child) is LEAF_NODE:
                bits |= 1 << numbers.of(child.variable)
            else:
                earlier = mark_of(child)
                if (below := getattr(earlier, "leaves", None)) is None:
                    below = leaves_below(child, earlier if depth else None, numbers, depth - 1)
                bits |= below
        mark.leaves = bits
    return bits


def _walk_to_leaves(root: Node, numbers: LeafNumbers) -> int:
    done: dict[Node, int] = {}
    pending = [root]
    while pending:
        node = pending[-1]
        leaf = leaf_of(node)
        mark = mark_of(node) if leaf is None else None
        bits = getattr(mark, "leaves", None) if leaf is None else 1 << numbers.of(leaf)
        if bits is None:
            below = children(node)
            missing = [child for child in below if child not in done]
            if missing:
                pending += missing
                continue
            bits = 0
            for child in below:
                bits |= done[child]
            if mark is not None:
                mark.leaves = bits
        done[pending.pop()] = bits
    return done[root]


class Walk:
    """Everything below some roots, breadth first. It keeps them alive, so it must not outlive the event."""

    def __init__(self, roots: Iterable[Node]) -> None:
        self.nodes: list[Node] = list(dict.fromkeys(root for root in roots if root is not None))
        self.index = {node: index for index, node in enumerate(self.nodes)}
        self.parents = [NO_NODE] * len(self.nodes)
        self.edges: list[tuple[int, ...]] = []
        nodes, index = self.nodes, self.index
        for number, node in enumerate(nodes):
            edges = []
            for child in edges_of(node):
                place = NO_NODE if child is None else index.setdefault(child, len(nodes))
                if place == len(nodes):
                    nodes.append(child)
                    self.parents.append(number)
                edges.append(place)
            self.edges.append(tuple(edges))

    def leaves(self) -> list[Tensor]:
        return [node.variable for node in self.nodes if type(node) is LEAF_NODE]

    def describe(self, numbers: LeafNumbers) -> graphs.Graph:
        nodes = []
        for node, edges, parent in zip(self.nodes, self.edges, self.parents, strict=True):
            kind, mark, call, ordinal, step = type(node), mark_of(node), None, 0, 0
            leaf = numbers.of(node.variable) if kind is LEAF_NODE else 0
            if mark is not None:
                link, ordinal, step = mark.link, mark.ordinal, mark.token.step
                call = mark.call if link is None else link.call
                if link is not None and not leaf and kind not in link.kinds:
                    link.kinds += (kind,)
            fields = (*_names(kind), ordinal, edges, parent, leaf, call, step)
            nodes.append(tuple.__new__(graphs.Node, fields))
        return graphs.Graph(tuple(nodes))
