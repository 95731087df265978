"""Look at leaves and their gradients, before and after each audited backward pass and step."""

from collections.abc import Iterable

from torch import Tensor

from gradblame.instrument.checksums import Checksum
from gradblame.instrument.core import Core
from gradblame.instrument.internals import has_hooks, version_of
from gradblame.instrument.norms import norms
from gradblame.trace.tensors import LeafState


def leaf_states(core: Core, leaves: Iterable[Tensor]) -> tuple[LeafState, ...]:
    """A number that no listener needs is not measured: a norm is then 1, and a checksum None."""
    has_norms, has_checksums = (n in core.needs.numbers for n in ("gradient_norms", "weight_checksums"))
    leaves, readings = list(leaves), core.readings
    gradients = [leaf.grad if leaf.is_leaf or leaf.retains_grad else None for leaf in leaves]
    present = [gradient for gradient in gradients if gradient is not None]
    measured = norms(readings, present) if has_norms else [1.0] * len(present)
    checksums = [Checksum(readings, leaf) if has_checksums else None for leaf in leaves]
    readings.settle()
    sizes = iter(measured)
    states, number_of, storage_of = [], core.leaves.of, core.storages.number_of
    for leaf, gradient, checksum in zip(leaves, gradients, checksums, strict=True):
        size, storage = (None, 0) if gradient is None else (next(sizes), storage_of(gradient))
        flags = (number_of(leaf), leaf.requires_grad, version_of(leaf), has_hooks(leaf))
        states.append(tuple.__new__(LeafState, (*flags, size, storage, checksum and checksum.value)))
    return tuple(states)
