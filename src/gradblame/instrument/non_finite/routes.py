"""Find the nodes that can spoil a gradient again, in a graph like the last, without walking all of it."""

from typing import NamedTuple

from gradblame.instrument.graphs import Walk, edges_of
from gradblame.instrument.internals import Node
from gradblame.instrument.non_finite.nodes import is_singular
from gradblame.trace.graphs import NO_NODE


class Route(NamedTuple):
    """Shortest paths from a root to its singular nodes. The root has place 0, and each turn the next."""

    root: type
    turns: tuple[tuple[int, int, type], ...]
    """The place to start from, the edge to take, and the class of the node that it leads to."""
    singular: tuple[int, ...]

    def follow(self, root: Node) -> list[Node] | None:
        """None if this graph is unlike that one."""
        if type(root) is not self.root:
            return None
        nodes = [root]
        for place, edge, kind in self.turns:
            edges = edges_of(nodes[place])
            if edge >= len(edges) or type(edges[edge]) is not kind:
                return None
            nodes.append(edges[edge])
        return [nodes[place] for place in self.singular]


def route_through(walk: Walk) -> Route:
    """For a walk from one root."""
    singular = [index for index, node in enumerate(walk.nodes) if is_singular(node)]
    on_the_way = {0}
    for index in singular:
        while index not in on_the_way and index != NO_NODE:
            on_the_way.add(index)
            index = walk.parents[index]
    places = {index: place for place, index in enumerate(sorted(on_the_way))}
    turns = [
        (places[parent], walk.edges[parent].index(index), type(walk.nodes[index]))
        for index in places
        if (parent := walk.parents[index]) != NO_NODE
    ]
    return Route(type(walk.nodes[0]), tuple(turns), tuple(places[index] for index in singular))
