"""Checksums of memory that can be written behind autograd's back, taken whenever a graph might save it."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from gradblame.instrument import internals
from gradblame.instrument.arguments import LiveOperation
from gradblame.instrument.backward import LiveBackward
from gradblame.instrument.checksums import Checksum, Region, dense_checksum
from gradblame.instrument.core import Core
from gradblame.instrument.internals import Node, is_readable, storage_of
from gradblame.instrument.line_tracer import LineTracer
from gradblame.instrument.marks import Mark, mark_of
from gradblame.instrument.operations import Operations
from gradblame.instrument.optimizers import Optimizers, parameters_of
from gradblame.instrument.saved_tensors import SavedTensors
from gradblame.trace.calls import Call, Line
from gradblame.trace.events.operations import HiddenWrite
from gradblame.trace.queries import ChangedValue

SNAPSHOTS_KEPT = 256
"""For each storage: enough for the rows of a buffer that one episode reads."""
_EXPOSURES = frozenset({"data", "numpy", "__array__"})


class _Snapshot(NamedTuple):
    """A part of a storage at one moment."""

    ordinal: int
    region: Region
    checksum: Checksum
    only_for: int = 0
    """After `p.data = ...`, the id of `p`: other tensors on its new memory never held its old values."""


class _Borrowed(NamedTuple):
    """A parameter that a checkpoint will read again in backward, with no check of its version."""

    parameter: Tensor
    checksum: Checksum
    ordinal: int
    call: Call


class _Doubt(NamedTuple):
    """A value that backward will use, and that has changed if its two checksums differ."""

    before: Checksum
    now: Checksum
    describe: Callable[[], ChangedValue | None]


class SavedValues:
    """Tells which of the values that a backward will use have changed since the forward pass."""

    def __init__(self, core: Core, saved: SavedTensors, tracer: LineTracer, operations: Operations) -> None:
        self.core, self.saved, self.tracer, self.operations = core, saved, tracer, operations
        self.lines_to_trace: tuple[Line, ...] = ()
        self._traced: set[object] = set()
        self._has_snapshots = False

    def install(self, optimizers: Optimizers) -> None:
        self.operations.before_writes.append(self._before_write)
        self.operations.after_each.append(self._operation)
        optimizers.before_steps.append(self._before_step)
        self.core.schedule.on_close.append(self._audit_ends)

    def trace(self, lines: tuple[Line, ...]) -> None:
        self.lines_to_trace = lines
        while self._traced:
            self.tracer.forget(self._traced.pop())

    def changed(self, backward: LiveBackward) -> Iterator[ChangedValue]:
        doubts, graph = list[_Doubt](), backward.graph
        for index, node in enumerate(backward.walk.nodes):
            # A leaf's node outlives its step, and so does its mark.
            if graph.nodes[index].leaf or not graph.runs(index) or (mark := mark_of(node)) is None:
                continue
            if internals.is_function_node(node):
                yield from self._attributes(index, node, mark)
            if self._has_snapshots:
                doubts += self._doubted_slots(index, node, mark)
            for borrowed in getattr(mark, "borrowed", ()):
                describe = partial(self._changed_parameter, index, borrowed)
                doubts.append(_Doubt(borrowed.checksum, self._checksum(borrowed.parameter), describe))
        self.core.readings.settle()
        yield from filter(
            None, (doubt.describe() for doubt in doubts if doubt.now.differs_from(doubt.before))
        )

    def _checksum(self, tensor: Tensor, region: Region | None = None) -> Checksum:
        return Checksum(self.core.readings, tensor, region)

    def _changed_parameter(self, index: int, borrowed: _Borrowed) -> ChangedValue:
        tensor = self.core.values.live(borrowed.parameter)
        return ChangedValue(index, "checkpoint", tensor, borrowed.call, borrowed.ordinal, "checkpoint")

    def _changed_slot(
        self, index: int, node: Node, slot: str, tensor: Tensor, call: Call, ordinal: int
    ) -> ChangedValue | None:
        if self.saved.complaint(node, slot):
            return None
        return ChangedValue(index, slot, self.core.values.live(tensor), call, ordinal)

    def _doubted_slots(self, index: int, node: Node, mark: Mark) -> Iterator[_Doubt]:
        for slot, tensor in self.saved.of(node):
            memory = self.core.storages.known(storage_of(tensor))
            if memory is None or not memory.snapshots or not is_readable(tensor):
                continue
            if slot.startswith("running_") and internals.saved_setting(node, "training") is not False:
                continue
            region = Region.of(tensor)
            later = (
                s for s in memory.snapshots if s.ordinal > mark.ordinal and s.only_for in (0, id(tensor))
            )
            first = min((s for s in later if region.covers(s.region)), key=lambda s: s.ordinal, default=None)
            if first is not None and (call := mark.call):
                describe = partial(self._changed_slot, index, node, slot, tensor, call, first.ordinal)
                yield _Doubt(first.checksum, self._checksum(tensor, first.region), describe)

    def _attributes(self, index: int, node: Node, mark: Mark) -> Iterator[ChangedValue]:
        """`ctx.x = x`, in place of `save_for_backward`, keeps the tensor without a check of its version."""
        names = internals.names_in_backward(node)
        for name, value in list(vars(node).items()):
            if name in names and isinstance(value, Tensor) and is_readable(value) and (call := mark.call):
                tensor = self.core.values.live(value)
                yield ChangedValue(index, "tensors", tensor, call, mark.ordinal, "attribute")

    def _audit_ends(self) -> None:
        self._has_snapshots = False
        self.trace(self.lines_to_trace)

    def _before_write(self, live: LiveOperation) -> None:
        if live.name == "data=" and len(live.inputs) == 2:
            self._replaced(live.inputs[0], live.inputs[1], live.call)
        elif live.name == "batch_norm" and _is_training(live):
            for statistic in _statistics(live):
                self._written(statistic, "batch_norm", live.call)

    def _operation(self, live: LiveOperation) -> None:
        if live.name in _EXPOSURES:
            self._take(live.inputs[0])
            if live.name != "data":
                self._trace(live.inputs[0], None)
        elif live.name == "batch_norm" and live.has_graph and not _is_training(live):
            for statistic in _statistics(live):
                self._take(statistic)
        mark = self.operations.newest
        if mark is not None and "torch/utils/checkpoint.py" in live.call.libraries:
            parameters = [tensor for tensor in live.inputs if isinstance(tensor, Parameter)]
            borrowed = [_Borrowed(p, self._checksum(p), live.ordinal, live.call) for p in parameters]
            mark.borrowed = getattr(mark, "borrowed", []) + borrowed
        for tensor in live.inputs if live.has_graph else ():
            storage = storage_of(tensor)
            # Memory that NumPy owns or shares cannot be resized.
            if storage is not None and (not storage.resizable() or self.core.storages.of(storage).snapshots):
                self._take(tensor)
                if not storage.resizable() and not isinstance(tensor, Parameter):
                    self._trace(tensor, live.call)

    def _before_step(self, optimizer: Any, call: Call) -> None:
        """A fused step writes the parameters without telling autograd."""
        if any(group.get("fused") for group in getattr(optimizer, "param_groups", ())):
            for parameter in parameters_of(optimizer):
                self._take(parameter)
                self._written(parameter, "step", call)

    def _take(self, tensor: Tensor) -> None:
        if is_readable(tensor):
            region = Region.of(tensor)
            self._snapshots(tensor).append(
                _Snapshot(self.core.clock.tick(), region, self._checksum(tensor, region))
            )

    def _replaced(self, tensor: Tensor, new: Tensor, call: Call) -> None:
        if not is_readable(tensor) or not is_readable(new) or storage_of(new) is storage_of(tensor):
            return
        if len({(t.shape, t.stride(), t.dtype, t.device) for t in (tensor, new)}) == 1:
            earlier = [s for s in self._snapshots(tensor) if s.only_for == id(tensor)]
            latest = _Snapshot(self.core.clock.tick(), Region.of(new), self._checksum(tensor), id(tensor))
            self._snapshots(new).extend(s._replace(region=latest.region) for s in (*earlier, latest))
            self._written(new, "data", call)

    def _written(self, tensor: Tensor, operation: Literal["data", "batch_norm", "step"], call: Call) -> None:
        memory = self.core.storages.known(storage_of(tensor))
        if memory is not None and memory.snapshots:
            self.core.journal.emit(HiddenWrite(self.core.clock.tick(), operation, call, memory.number))

    def _snapshots(self, tensor: Tensor) -> deque[_Snapshot]:
        memory, self._has_snapshots = self.core.storages.of(tensor.untyped_storage()), True
        snapshots: deque[_Snapshot] = memory.snapshots or deque(maxlen=SNAPSHOTS_KEPT)
        memory.snapshots = snapshots
        return snapshots

    def _trace(self, tensor: Tensor, saved_by: Call | None) -> None:
        """Tracing lines is slow, so without `--deep` it waits until a rule asks for it."""
        core, lines = self.core, self.lines_to_trace
        is_wanted = core.schedule.is_deep or (bool(lines) and (saved_by is None or saved_by.line in lines))
        if is_wanted and is_readable(tensor) and tensor.is_cpu and (region := Region.of(tensor)).is_dense:
            memory = core.storages.of(tensor.untyped_storage())
            self._traced.add(key := (memory.number, region))
            self.tracer.watch(
                key,
                lambda: dense_checksum(memory(), region),
                lambda call: core.journal.emit(HiddenWrite(core.clock.tick(), "numpy", call, memory.number)),
            )


def _is_training(live: LiveOperation) -> bool:
    """`F.batch_norm` and `torch.batch_norm` both take it sixth."""
    return bool(live.kwargs.get("training", len(live.args) > 5 and live.args[5]))


def _statistics(live: LiveOperation) -> list[Tensor]:
    return [t for t in live.inputs[1:] if not t.requires_grad and not isinstance(t, Parameter)]
