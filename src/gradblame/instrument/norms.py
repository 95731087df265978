"""The L2 norms of many tensors, with a few kernels for all of them."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from gradblame.instrument.internals import each_norm, is_readable, item_of
from gradblame.instrument.readings import Readings


def norms(readings: Readings, tensors: Sequence[Tensor]) -> list[float]:
    """The list is filled in by the next `readings.settle()`.

    A norm is 0 only if every entry is, and finite if every entry is. It is 1 where the values cannot be read.
    """
    sizes = [1.0] * len(tensors)
    alike: dict[tuple[torch.device | None, torch.dtype], dict[int, Tensor]] = {}
    for index, tensor in enumerate(tensors):
        values = tensor.coalesce().values() if tensor.is_sparse else tensor
        if is_readable(values):
            alike.setdefault((None if values.is_cpu else values.device, values.dtype), {})[index] = (
                values.detach() if values.requires_grad else values
            )
        elif tensor.is_sparse or not tensor.numel():
            sizes[index] = 0.0
    for (device, _), group in alike.items():
        members = list(group.values())
        if device is None:
            for (index, values), size in zip(group.items(), map(item_of, each_norm(members)), strict=True):
                sizes[index] = size if _is_sound(size) else item_of(values.abs().max())
        else:
            both = torch.stack([*each_norm(members), *each_norm(members, math.inf)])
            readings.ask(both, partial(_receive, sizes, list(group)))
    return sizes


def _is_sound(size: float) -> bool:
    """The squares can underflow, and their sum can overflow. Then the largest entry stands in."""
    return size != 0 and size != math.inf


def _receive(sizes: list[float], indices: list[int], both: Tensor) -> None:
    for index, size, largest in zip(indices, *both.view(2, -1).tolist(), strict=True):
        sizes[index] = size if _is_sound(size) else largest
