"""Follow DataLoaders: each pass over one, and the indices of each batch.

This relies on torch's private iterators. Each takes `loader` in `__init__` and `_reset`, draws a batch's
indices in `_next_index`, and returns the batches in the same order from `_next_data`.
"""

import itertools
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from numbers import Integral
from types import FrameType
from typing import Any

from torch import Tensor
from torch.utils import data
from torch.utils.data import dataloader

from gradblame.instrument import internals
from gradblame.instrument.checksums import Checksum
from gradblame.instrument.core import Core
from gradblame.instrument.frames import frame_variables
from gradblame.instrument.internals import never_compiled
from gradblame.instrument.own_frames import without_our_frames
from gradblame.instrument.surround import After, surround
from gradblame.trace.calls import Call
from gradblame.trace.events.loaders import BatchServed, PassEnds

BASE_ITERATOR = "_BaseDataLoaderIter"
ITERATORS = ("_SingleProcessDataLoaderIter", "_MultiProcessingDataLoaderIter")
BATCHES_KEPT = 16
"""Enough for a step that accumulates, with a framework that fetches ahead."""
MOST_AHEAD = 4_096
"""Batches that workers have been asked for. A subclass may serve them in a way that is not seen."""
ORDER_KEPT = 32
"""Indices. Two shuffles that agree in so many are the same shuffle."""
MOST_TENSORS = 64
"""Of one batch. A list with one tensor for each sample may be long."""
_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


class Pass:
    """One iteration over one loader."""

    def __init__(self, loader: int, epoch: int, call: Call, began: int, source: Any) -> None:
        self.loader, self.epoch, self.call, self.began = loader, epoch, call, began
        self.served = 0
        self.order: tuple[int, ...] = ()
        self.ahead: deque[tuple[int, ...]] = deque(maxlen=MOST_AHEAD)
        self.is_in_order = vars(source).get("in_order", True) or not source.num_workers
        sampler = _innermost_sampler(source)
        self.sampler, self.takes_epoch = type(sampler).__name__, hasattr(type(sampler), "set_epoch")
        self.shuffles = isinstance(sampler, _SHUFFLING) or (
            isinstance(sampler, data.DistributedSampler) and vars(sampler).get("shuffle") is True
        )
        self.length, self.batching = 0, _plain_batching(source)
        self.plain_sampler = id(sampler) if type(sampler) is data.SequentialSampler else None
        self.is_over = False
        self.iterator: Callable[[], Any] = lambda: None


class Loaders:
    """Listens on every step."""

    def __init__(self, core: Core) -> None:
        self.core = core
        self.latest: deque[tuple[Any, ...]] = deque(maxlen=BATCHES_KEPT)
        """The fields of `BatchServed`."""
        self.on_start: list[Callable[[Pass, Any], None]] = []
        self.on_end: list[Callable[[Pass], None]] = []
        """Other instruments. The first hear of a new iterator with its loader, before any worker starts."""
        self._passes: dict[int, Pass] = {}
        self._epochs: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count(1)

    def install(self) -> None:
        if not internals.HAS_LOADER_ITERATORS:
            return
        base, *kinds = (getattr(dataloader, name) for name in (BASE_ITERATOR, *ITERATORS))
        patches = self.core.patches
        for name in ("__init__", "_reset"):
            patches.spy(base, name, self._begins)
        patches.replace(base, "_next_index", self._followed(vars(base)["_next_index"], self._drawn))
        surround(self.core, data.SequentialSampler, "__iter__", self._sampling)
        for kind in kinds:
            patches.replace(kind, "_next_data", self._followed(vars(kind)["_next_data"], self._served))

    def source_of(self, loader: int) -> tuple[Any, Any] | None:
        """The dataset of a pass that is going on, and what collates its samples, if anything does."""
        iterators = (
            current.iterator() for current in list(self._passes.values()) if current.loader == loader
        )
        fields: dict[str, Any] = next((vars(iterator) for iterator in iterators if iterator is not None), {})
        if "_dataset" not in fields:
            return None
        return fields["_dataset"], fields.get("_collate_fn") if fields.get("_auto_collation") else None

    def _followed(
        self, method: Callable[[Any], Any], listener: Callable[[Pass, Any], None]
    ) -> Callable[[Any], Any]:
        core, passes, is_serving = self.core, self._passes, listener == self._served

        @never_compiled
        def call(iterator: Any) -> Any:
            try:
                result = method(iterator)
            except BaseException as error:
                error.__traceback__ = without_our_frames(error.__traceback__)
                if is_serving and (current := passes.get(id(iterator))):
                    self._failed(current, error)
                raise
            if core.is_on and (current := passes.get(id(iterator))):
                try:
                    listener(current, result)
                except Exception as fault:
                    core.fail(fault)
            return result

        return call

    def _begins(self, iterator: Any, name: str, caller: FrameType) -> None:
        core, variables, key = self.core, frame_variables(caller), id(iterator)
        loader = variables.get("loader")
        if variables.get("first_iter") or not isinstance(loader, data.DataLoader):
            return
        if key in self._passes:
            self._end(self._passes[key])
        else:
            weakref.finalize(iterator, lambda: self._end(self._passes.pop(key))).atexit = False
        is_keyed = type(loader).__hash__ is object.__hash__
        number, epoch = (is_keyed and self._epochs.get(loader)) or (next(self._numbers), 0)
        if is_keyed:
            self._epochs[loader] = (number, epoch + 1)
        self._passes[key] = Pass(number, epoch + 1, core.calls.at(caller), core.clock.tick(), loader)
        self._passes[key].iterator = weakref.ref(iterator)
        for listener in self.on_start if name == "__init__" else ():
            listener(self._passes[key], loader)
        core.journal.tell_if_full()

    def _sampling(self, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> After:
        """The sampler asks the dataset for its length. To ask again would run the program's code."""

        def counted(indices: Any) -> None:
            for current in list(self._passes.values()):
                if current.plain_sampler == id(args[0]) and current.batching and not current.served:
                    size, drops_last = current.batching
                    whole, rest = divmod(operator.length_hint(indices), size)
                    current.length = whole + bool(rest and not drops_last)

        return counted

    def _drawn(self, current: Pass, index: Any) -> None:
        current.ahead.append(_integers(index) if current.is_in_order else ())

    def _served(self, current: Pass, batch: object) -> None:
        core, indices = self.core, current.ahead.popleft() if current.ahead else ()
        current.served += 1
        if len(current.order) < ORDER_KEPT:
            current.order = (*current.order, *indices[:ORDER_KEPT])[:ORDER_KEPT]
        place = (current.loader, current.call, current.epoch, current.served, indices)
        if not core.schedule.is_recording or internals.this_thread.is_unwatched:
            core.stamp(self._count, place)
            return
        fields = (core.clock.tick(), core.clock.forward_step, *place)
        with internals.unwatched():
            tensors = _tensors_in(batch)
            values = tuple(map(core.values.of, tensors))
            first = [tensor for tensor in tensors if current.served == 1 and tensor.is_cpu]
            checksums = tuple(Checksum(core.readings, tensor).value for tensor in first)
        core.journal.emit(BatchServed._make((*fields, values, checksums)))
        core.journal.tell_if_full()
        self.latest.append((*fields, values, ()))

    def _count(self, ordinal: int, place: tuple[Any, ...]) -> None:
        self.latest.append((ordinal, self.core.clock.forward_step, *place, (), ()))

    def _failed(self, current: Pass, error: BaseException) -> None:
        """A program may catch the error of one batch, and go on to the next."""
        if isinstance(error, StopIteration):
            self._end(current)
        else:
            current.is_in_order = False
            current.ahead.clear()

    def _end(self, ended: Pass) -> None:
        if self.core.is_on and not ended.is_over:
            ended.is_over = True
            for listener in self.on_end:
                listener(ended)
            what = (ended.served, ended.length, ended.order, ended.sampler, ended.shuffles, ended.takes_epoch)
            self.core.journal.emit(
                PassEnds(self.core.clock.tick(), ended.loader, ended.call, ended.began, *what)
            )


def _integers(index: Any) -> tuple[int, ...]:
    indices = index if type(index) in (list, tuple, range) else (index,)
    kinds = set(map(type, indices))
    if kinds == {int}:
        return tuple(indices)
    return tuple(map(int, indices)) if all(issubclass(kind, Integral) for kind in kinds) else ()


def _innermost_sampler(loader: Any) -> object:
    """Batch samplers wrap a sampler, and frameworks wrap those."""
    sampler = loader
    for _ in range(4):
        attributes = _attributes(sampler)
        inner = [
            attributes[name] for name in ("batch_sampler", "sampler") if attributes.get(name) is not None
        ]
        sampler = inner[0] if inner else sampler
    return sampler


def _plain_batching(loader: Any) -> tuple[int, bool] | None:
    """The size of a batch, and whether a short one is dropped, unless a sampler of the program's decides."""
    batches = vars(loader).get("batch_sampler")
    if batches is None:
        return 1, False
    return (batches.batch_size, batches.drop_last) if type(batches) is data.BatchSampler else None


def _tensors_in(batch: object) -> list[Tensor]:
    """A tokenizer's batch keeps a dict in `data`, as any `UserDict` does."""
    found: list[Tensor] = []
    parts: list[Any] = [batch]
    for part in itertools.islice(parts, 4 * MOST_TENSORS):
        if internals.is_plain(type(part)):
            found.append(part)
        elif not issubclass(type(part), Tensor):
            parts += itertools.islice(_contents(part), MOST_TENSORS)
    return found[:MOST_TENSORS]


def _contents(part: Any) -> Iterable[object]:
    """Without running any method that the program's class overrides."""
    kind = type(part)
    if issubclass(kind, dict):
        return dict.values(part)
    if issubclass(kind, list | tuple):
        return list.__iter__(part) if issubclass(kind, list) else tuple.__iter__(part)
    return () if kind.__module__ == "builtins" else _attributes(part).values()


def _attributes(holder: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(holder, "__dict__"))
    except AttributeError:
        return {}
