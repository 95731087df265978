"""Checksums of a tensor's memory, to tell whether it has changed."""

import math
import zlib
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from gradblame.instrument.internals import is_readable
from gradblame.instrument.raw_memory import bytes_at
from gradblame.instrument.readings import Readings

BLOCK_BYTES = 4_096
MOST_BLOCKS = 16
"""A larger tensor is compared by so many blocks, spread over it."""


class Region(NamedTuple):
    """Which elements of a storage a tensor covers. A transpose covers the same region as its base."""

    dtype: torch.dtype
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Region":
        if tensor.is_contiguous():
            return cls(tensor.dtype, int(tensor.storage_offset()), (tensor.numel(),), (1,))
        axes = sorted(
            (step, n) for step, n in zip(tensor.stride(), tensor.shape, strict=True) if n != 1 and step
        )
        count = 1
        for step, length in axes:
            if step != count:
                return cls(tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())
            count *= length
        return cls(tensor.dtype, int(tensor.storage_offset()), (count,), (1,))

    @property
    def is_dense(self) -> bool:
        return self.stride == (1,)

    def covers(self, other: "Region") -> bool:
        last = other.offset + sum((n - 1) * step for n, step in zip(other.size, other.stride, strict=True))
        is_within = self.is_dense and self.offset <= other.offset and last < self.offset + self.size[0]
        return self.dtype == other.dtype and (self == other or is_within)


class Checksum:
    """Of a tensor's values, or of another region of its storage, as they are now."""

    __slots__ = ("value",)

    def __init__(self, readings: Readings, tensor: Tensor, region: Region | None = None) -> None:
        self.value: int | None = None
        """None if the values cannot be read. Those of a device come with the next `readings.settle()`."""
        if region is None:
            self.value = small_checksum(tensor)
        if self.value is None and is_readable(tensor):
            region = region or Region.of(tensor)
            if tensor.is_cpu and region.is_dense:
                self.value = dense_checksum(tensor.untyped_storage(), region)
            else:
                readings.ask(sample_of(tensor, region), self._receive)

    def _receive(self, sample: Tensor) -> None:
        self.value = checksum_of_sample(sample)

    def differs_from(self, other: "Checksum") -> bool:
        return None not in (self.value, other.value) and self.value != other.value


def small_checksum(tensor: Tensor) -> int | None:
    """What `Checksum` would give, if that is quickly had: the tensor is all of a small storage on the CPU."""
    if type(tensor) not in (Parameter, Tensor) or not tensor.is_cpu:
        return None
    try:
        storage, length = tensor.untyped_storage(), tensor.nbytes
        if 0 < length == storage.nbytes() <= BLOCK_BYTES * MOST_BLOCKS and tensor.is_contiguous():
            return zlib.crc32(bytes_at(address)[:length]) if (address := storage.data_ptr()) else None
    except RuntimeError:
        pass
    return None


def sample_of(tensor: Tensor, region: Region) -> Tensor:
    """A copy of the values that a checksum covers, on the tensor's device."""
    values, count, block = tensor.detach(), math.prod(region.size), BLOCK_BYTES // region.dtype.itemsize
    if count <= block * MOST_BLOCKS:
        part = values.as_strided(region.size, region.stride, region.offset)
    elif region.is_dense:
        part = values.as_strided((MOST_BLOCKS, block), (_gap(region), 1), region.offset)
    else:
        whole = values.as_strided(region.size, region.stride, region.offset).reshape(-1)
        part = whole[:: 1 + count // (block * MOST_BLOCKS)]
    return part.clone(memory_format=torch.contiguous_format)


def checksum_of_sample(sample: Tensor) -> int:
    """For a contiguous tensor on the CPU."""
    return zlib.crc32(bytes_at(sample.data_ptr())[: sample.nbytes])


def _gap(region: Region) -> int:
    """Elements from the start of one block to that of the next."""
    return (region.size[0] - BLOCK_BYTES // region.dtype.itemsize) // (MOST_BLOCKS - 1)


def dense_checksum(storage: UntypedStorage | None, region: Region) -> int | None:
    """For memory on the CPU. It makes no tensor, so a line tracer may call it."""
    start, length = region.offset * region.dtype.itemsize, region.size[0] * region.dtype.itemsize
    if storage is None or start + length > storage.nbytes():
        return None
    memory = bytes_at(storage.data_ptr() + start)
    if length <= BLOCK_BYTES * MOST_BLOCKS:
        return zlib.crc32(memory[:length])
    gap, total = _gap(region) * region.dtype.itemsize, 0
    for block in range(0, gap * MOST_BLOCKS, gap):
        total = zlib.crc32(memory[block : block + BLOCK_BYTES], total)
    return total
