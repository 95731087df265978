"""Which entries of a tensor are not finite. No temporary is larger than a small part of a large tensor."""

import cmath
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradblame.instrument.internals import LAZY_DEVICES, is_plain, is_readable, item_of
from gradblame.instrument.raw_memory import is_surely_finite
from gradblame.trace.events.operations import BadResult
from gradblame.trace.tensors import BadValues

PART = 1 << 16
MOST_PARTS = 64
"""A tensor is described in parts of at least `PART` entries. Counting takes nine bytes for each entry."""


def holds_numbers(tensor: object) -> bool:
    """Whether it is a tensor that could be NaN, and may be looked at."""
    if not isinstance(tensor, Tensor) or not is_plain(type(tensor)):
        return False
    is_eager = tensor.is_cpu or tensor.device.type not in LAZY_DEVICES
    return is_eager and (tensor.is_floating_point() or tensor.is_complex())


def is_finite(tensor: Tensor | None) -> bool:
    """True also where the values cannot be read. On a device the host waits for the answer."""
    if tensor is None or is_surely_finite(tensor) or not holds_numbers(tensor):
        return True
    try:
        if tensor.numel() == 1 and not tensor.is_sparse:
            return cmath.isfinite(item_of(tensor))
        values = tensor.detach() if tensor.requires_grad else tensor
        # The sum is the quick test. It can overflow by itself.
        if cmath.isfinite(item_of(values.sum())):
            return True
        return all(bool(part.isfinite().all()) for _, part in _parts(_stored(values)))
    except (RuntimeError, OverflowError):
        return True


def describe_bad(result: Tensor, argument: Tensor | None = None) -> BadValues:
    """The NaNs if there are any, and otherwise the infinities."""
    values = _stored(result.detach())
    number, (entries, first) = "NaN", _count(values, is_nan=True)
    if not entries:
        entries, first = _count(values, is_nan=False)
        is_low = not values.is_complex() and entries and item_of(values.max()) != math.inf
        number = "-inf" if is_low else "inf"
    position = () if result.is_sparse else _unravel(first, tuple(values.shape))
    text = ""
    if argument is not None and is_readable(argument) and entries and not result.is_sparse:
        try:
            text = f"{item_of(argument.detach().expand(values.shape)[position]):.7g}"
        except RuntimeError:  # A reduction: no one element of the input belongs to the bad one.
            text = ""
    dtype = str(values.dtype).removeprefix("torch.")
    return BadValues(number, entries, result.numel(), text, position, tuple(result.shape), dtype)


def telling_input(name: str, inputs: Sequence[Tensor]) -> Tensor | None:
    """The input that tells why a result is bad: a divisor, or else the only one."""
    return inputs[-1] if inputs and ("div" in name or len(inputs) == 1) else None


def describe_result(name: str, inputs: Sequence[Tensor], output: Tensor, blames_inputs: bool) -> BadResult:
    values = describe_bad(output, telling_input(name, [tensor for tensor in inputs if tensor is not output]))
    for position, tensor in enumerate(inputs if blames_inputs else ()):
        if tensor is not output and not is_finite(tensor):
            return BadResult(values, position, describe_bad(tensor))
    return BadResult(values)


def _stored(tensor: Tensor) -> Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def _parts(tensor: Tensor, start: int = 0, most: int = 0) -> Iterator[tuple[int, Tensor]]:
    """Views that cover it in order, each with the number of entries before it."""
    most = most or max(PART, tensor.numel() // MOST_PARTS)
    if tensor.numel() <= most:
        yield start, tensor
        return
    row = tensor.numel() // tensor.shape[0]
    rows = max(most // row, 1)
    for index in range(0, tensor.shape[0], rows):
        yield from _parts(tensor[index : index + rows].squeeze(0), start + index * row, most)


def _count(tensor: Tensor, is_nan: bool) -> tuple[int, int]:
    """How many entries are so, and how many others come before the first."""
    entries = first = 0
    for start, part in _parts(tensor):
        bad = part.isnan() if is_nan else part.isinf()
        found = int(item_of(bad.sum()))
        if found and not entries:
            first = start + int(item_of(bad.reshape(-1).to(torch.uint8).argmax()))
        entries += found
    return entries, first


def _unravel(index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    position: list[int] = []
    for size in reversed(shape):
        index, place = divmod(index, size or 1)
        position.append(place)
    return tuple(reversed(position))
