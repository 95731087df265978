"""A number for each piece of memory, and notes on it that vanish with it.

Tensors themselves are never tagged or weakly referenced: that would break `swap_tensors`.
"""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, UntypedStorage

from gradblame.instrument.internals import storage_of
from gradblame.trace.events.operations import Released, Write
from gradblame.trace.tensors import Value


class Memory(weakref.ref[UntypedStorage]):
    """What the instruments know of one storage."""

    __slots__ = ("first", "key", "last_write", "number", "snapshots", "values")
    key: int
    number: int
    last_write: Write | None
    values: dict[int, tuple[Value, int]]
    """In an audit, by the `id` of a tensor: its value, and the version at which that was described."""
    first: Value | None
    snapshots: Any
    """Set by `saved_values`."""


class Storages:
    """The storages that some event has named."""

    def __init__(self) -> None:
        memories: dict[int, Memory] = {}
        dead: list[Memory] = []
        self._dead, self.memories = dead, memories
        """By the `id` of the storage."""
        self._numbers = itertools.count(1)
        self.replaced_values: list[int] = []
        self.shared_values: set[int] = set()
        """Each stands for the tensors of many rounds of a loop, so it lasts until the audit ends."""

        def died(memory: Memory) -> None:
            memories.pop(memory.key, None)
            dead.append(memory)

        self._died = died

    def __iter__(self) -> Iterator[Memory]:
        return iter(list(self.memories.values()))

    def known(self, storage: UntypedStorage | None) -> Memory | None:
        return self.memories.get(id(storage))

    def of(self, storage: UntypedStorage) -> Memory:
        memory = self.memories.get(id(storage))
        if memory is None:
            memory = Memory(storage, self._died)
            memory.key, memory.number, memory.values = id(storage), next(self._numbers), {}
            memory.last_write = memory.first = memory.snapshots = None
            self.memories[memory.key] = memory
        return memory

    def number_of(self, tensor: Tensor) -> int:
        storage = storage_of(tensor)
        return 0 if storage is None else self.of(storage).number

    def forget_audit(self) -> None:
        self.shared_values.clear()
        for memory in self:
            memory.values, memory.first, memory.snapshots = {}, None, None

    def take_released(self) -> Released | None:
        if not self._dead and not self.replaced_values:
            return None
        dead, values = self._dead[:], self.replaced_values[:]
        del self._dead[: len(dead)], self.replaced_values[: len(values)]
        for memory in dead:
            if memory.first is not None:
                values.append(memory.first.id)
                for value, _ in memory.values.values():
                    if value.id != memory.first.id:
                        values.append(value.id)
        if self.shared_values:
            values = [value for value in values if value not in self.shared_values]
        return Released(tuple([memory.number for memory in dead]), tuple(values))
