"""Read a CPU tensor's bytes without a call to any kernel, which for a small tensor costs far more."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from gradblame.instrument.internals import overrides_torch_function

LARGEST_SCANNED = 8_192
"""Bytes. From here on a sum is as quick."""
bytes_at: Callable[[int], Any] = (ctypes.c_char * sys.maxsize).from_address
"""Slices of the result are `bytes`. Nothing checks their bounds."""
_WIDTHS = {torch.float32: 4, torch.float64: 8, torch.bfloat16: 2} if sys.byteorder == "little" else {}
"""In these, the last byte of a NaN or an infinity is 0x7F or 0xFF. So is that of a huge number."""


def is_surely_finite(tensor: Tensor) -> bool:
    """Of its whole storage. False leaves the question open. No mode or subclass sees this."""
    if overrides_torch_function(tensor):
        return False
    if (
        type(tensor) not in (Tensor, Parameter)
        or not tensor.is_cpu
        or not (width := _WIDTHS.get(tensor.dtype))
    ):
        return False
    try:
        storage = tensor.untyped_storage()
        length = storage.nbytes()
        if length > LARGEST_SCANNED or not (address := storage.data_ptr()):
            return False
    except RuntimeError:  # A sparse tensor has no storage, and one under `vmap` no address.
        return False
    last_bytes = bytes_at(address)[width - 1 : length : width]
    return 0x7F not in last_bytes and 0xFF not in last_bytes
