"""Looks at the numbers in a tensor. Nothing here builds a graph or draws a random number."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from gradblame.instrument.checksums import Region, checksum_of_sample, sample_of, small_checksum
from gradblame.instrument.internals import is_readable, item_of
from gradblame.instrument.readings import Readings
from gradblame.trace.events.operations import Statistic

Measured = float | Tensor | None
"""Reading a value on a device makes the host wait. So a statistic gives a tensor of one element, unread."""


def _differs(name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Measured:
    """Whether the result is of another shape, type or device than the first input, or has other values."""
    tensor, result = inputs[0], outputs[0]
    if result is tensor or not is_readable(tensor) or not is_readable(result):
        return False
    if (result.shape, result.dtype, result.device) != (tensor.shape, tensor.dtype, tensor.device):
        return True
    return (result.detach() != tensor.detach()).any()


def _sample(name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Measured:
    if (checksum := small_checksum(outputs[0])) is not None:
        return checksum
    return sample_of(outputs[0], Region.of(outputs[0])) if is_readable(outputs[0]) else None


def _largest_input(name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Measured:
    """The largest entry of the first input."""
    return inputs[0].detach().max() if is_readable(inputs[0]) and inputs[0].is_floating_point() else None


_STATISTICS: dict[Statistic, Callable[[str, Sequence[Tensor], Sequence[Tensor]], Measured]] = {
    "checksum": _sample,
    "differs": _differs,
    "has_twin": lambda name, inputs, outputs: hasattr(Tensor, name + "_"),
    "largest_input": _largest_input,
}
"""A twin is the same operation in place. `finite` is answered by `Value.is_finite` and `Operation.bad`."""


def measure(
    readings: Readings,
    wanted: frozenset[Statistic],
    name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> dict[str, float] | None:
    """What comes from a device is filled in before any listener hears of the operation."""
    measured: dict[str, float] = {}
    is_due = False
    for statistic in wanted if inputs and outputs else ():
        number = _STATISTICS[statistic](name, inputs, outputs) if statistic in _STATISTICS else None
        if isinstance(number, Tensor):
            is_due = True
            readings.ask(number, partial(_receive, measured, statistic))
        elif number is not None:
            measured[statistic] = float(number)
    return measured if measured or is_due else None


def _receive(measured: dict[str, float], statistic: Statistic, values: Tensor) -> None:
    measured[statistic] = float(checksum_of_sample(values) if statistic == "checksum" else item_of(values))
