"""A small number for each leaf, by its `id`, since a tensor may not be weakly referenced."""

from torch import Tensor
from torch.nn import Parameter

from gradblame.instrument.clock import Clock
from gradblame.instrument.journal import Journal
from gradblame.trace.calls import Call
from gradblame.trace.events.leaves import LeafMade
from gradblame.trace.tensors import Shape


def shape_of(tensor: Tensor) -> Shape:
    """Empty for a nested tensor and for a lazy parameter, which have none."""
    try:
        return tuple(tensor.shape)
    except RuntimeError:
        return ()


class LeafNumbers:
    """A leaf at the address of a dead one takes over its number, so the numbers stay as few as the leaves."""

    def __init__(self, clock: Clock, journal: Journal) -> None:
        self.clock, self.journal = clock, journal
        self._by_id: dict[int, tuple[int, type, Shape | None]] = {}

    def known(self, leaf: Tensor) -> int:
        """0 if it has none. Every Parameter is seen being made, and any other leaf is told by its shape."""
        entry = self._by_id.get(id(leaf))
        if (
            entry is None
            or entry[1] is not type(leaf)
            or (entry[2] is not None and entry[2] != shape_of(leaf))
        ):
            return 0
        return entry[0]

    def of(self, leaf: Tensor) -> int:
        return self.known(leaf) or self.made(leaf, None)

    def made(self, leaf: Tensor, call: Call | None, data: int = 0) -> int:
        entry, shape, is_parameter = self._by_id.get(id(leaf)), shape_of(leaf), isinstance(leaf, Parameter)
        number = entry[0] if entry else len(self._by_id) + 1
        self._by_id[id(leaf)] = (number, type(leaf), None if is_parameter else shape)
        storage = self.journal.storages.number_of(leaf)
        self.journal.emit(LeafMade(self.clock.tick(), number, call, shape, is_parameter, storage, data))
        return number
