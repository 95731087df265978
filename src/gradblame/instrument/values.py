"""Describe tensors as the trace has them."""

import itertools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Parameter

from gradblame.instrument.graphs import leaves_below
from gradblame.instrument.internals import base_of, is_restricted_view, storage_of, version_of
from gradblame.instrument.leaf_numbers import LeafNumbers, shape_of
from gradblame.instrument.marks import mark_of, ordinal_of
from gradblame.instrument.storages import Memory, Storages
from gradblame.trace.tensors import UNMARKED, Layout, LiveTensor, Value

VIEWS_KEPT = 256
"""For each storage. Views of a data set die unseen, while its memory lives on."""
_DTYPES = {
    kind: str(kind).removeprefix("torch.") for kind in vars(torch).values() if type(kind) is torch.dtype
}
_new: Callable[..., Any] = tuple.__new__
"""Three times as quick as a named tuple's own constructor."""


def layout_of(tensor: Tensor) -> Layout | None:
    """Under `torch.jit.trace` a shape is made of tensors, and reading it would be traced."""
    if tensor.is_nested or storage_of(tensor) is None or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return None
    return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


class Values:
    """By storage, then by the tensor's id, since `x` and `x.detach()` share memory and not history."""

    def __init__(self, storages: Storages, leaves: LeafNumbers) -> None:
        self.storages, self.leaves = storages, leaves
        self._memories = storages.memories
        self._next_id = itertools.count(1).__next__

    def id_of(self, tensor: Tensor) -> int:
        """0 if this audit has not met the tensor."""
        memory = self.storages.known(storage_of(tensor))
        if memory is None or memory.first is None:
            return 0
        known = memory.values.get(id(tensor))
        # A custom Function or a hook may hand on a new tensor for the same memory, unseen.
        return known[0].id if known else memory.first.id if tensor.requires_grad else 0

    def of(self, tensor: Tensor) -> Value:
        """Its graph may have changed since it was made, by a write to a view or by a custom Function."""
        storage = storage_of(tensor)
        if storage is None:
            return self._describe(tensor, self._next_id(), 0, True)
        memory, version = self._memories.get(id(storage)) or self.storages.of(storage), version_of(tensor)
        known = memory.values.get(id(tensor))
        if known and known[1] == version and known[0].requires_grad == tensor.requires_grad:
            return known[0]
        old = known[0] if known else memory.first if tensor.requires_grad else None
        value = self._describe(
            tensor, old.id if old else self._next_id(), memory.number, not old or old.is_finite
        )
        self._keep(memory, tensor, value, version)
        return value

    def new(self, tensor: Tensor, is_finite: bool = True) -> Value:
        """For a tensor that has just been made or written."""
        storage = storage_of(tensor)
        if storage is None:
            return self._describe(tensor, self._next_id(), 0, is_finite)
        memory = self.storages.of(storage)
        value = self._describe(tensor, self._next_id(), memory.number, is_finite)
        if memory.first is None:
            memory.first, memory.values[id(tensor)] = value, (value, version_of(tensor))
        else:
            self._replace(memory, tensor, value)
        return value

    def repeat(self, tensor: Tensor, earlier: Value) -> None:
        """Take a new tensor for one that an earlier round of its loop made."""
        if (storage := storage_of(tensor)) is not None:
            memory = self.storages.of(storage)
            self._replace(memory, tensor, _new(Value, (earlier.id, memory.number, *earlier[2:])))

    def _replace(self, memory: Memory, tensor: Tensor, value: Value) -> None:
        if known := memory.values.get(id(tensor)):
            self._release(memory, known[0])
        self._keep(memory, tensor, value, version_of(tensor))

    def _keep(self, memory: Memory, tensor: Tensor, value: Value, version: int) -> None:
        if memory.first is None:
            memory.first = value
        elif len(memory.values) > VIEWS_KEPT:
            for key in list(memory.values)[1:]:
                self._release(memory, memory.values.pop(key)[0])
        memory.values[id(tensor)] = (value, version)

    def _release(self, memory: Memory, value: Value) -> None:
        if memory.first is None or value.id != memory.first.id:
            self.storages.replaced_values.append(value.id)

    def _describe(self, tensor: Tensor, number: int, storage: int, is_finite: bool) -> Value:
        """A view's own node is not read: that may rebuild it."""
        requires_grad = tensor.requires_grad
        is_parameter = type(tensor) is not Tensor and isinstance(tensor, Parameter)
        node = leaves = 0
        leaf = self.leaves.of(tensor) if is_parameter else 0
        if requires_grad:
            base = base_of(tensor)
            if (root := base.grad_fn) is not None:
                mark = mark_of(root)
                node, leaves = mark.ordinal if mark else UNMARKED, leaves_below(root, mark, self.leaves)
            elif base is not tensor and base.requires_grad:
                leaves = 1 << self.leaves.of(base)
            else:
                leaf = leaf or self.leaves.of(tensor)
                leaves = 1 << leaf
        shape, dtype = shape_of(tensor), _DTYPES.get(tensor.dtype) or str(tensor.dtype)
        fields = (number, storage, shape, dtype, requires_grad, node, leaves, leaf, is_parameter, is_finite)
        value: Value = _new(Value, fields)
        return value

    def live(self, tensor: Tensor, has_failed: bool = False) -> LiveTensor:
        base = base_of(tensor)
        view: Literal["", "plain", "restricted", "broken"] = ""
        node = root = base.grad_fn
        if base is not tensor:
            view, node = "restricted" if is_restricted_view(tensor) else "plain", None
            try:
                node = tensor.grad_fn if has_failed else None
            except RuntimeError:
                view = "broken"
        mark, is_parameter = mark_of(node) if node is not None else None, isinstance(base, Parameter)
        return LiveTensor(
            identity=id(tensor),
            base_identity=id(base),
            storage=self.storages.number_of(tensor),
            shape=shape_of(tensor),
            version=version_of(tensor),
            requires_grad=base.requires_grad or tensor.requires_grad,
            value=self.id_of(tensor),
            leaf=self.leaves.of(base) if is_parameter or (base.requires_grad and root is None) else 0,
            is_parameter=is_parameter or isinstance(tensor, Parameter),
            base_node=0 if root is None else ordinal_of(root) or UNMARKED,
            node=mark.ordinal if mark else 0,
            made=mark.call if mark else None,
            view=view,
            layout=layout_of(tensor) if has_failed else None,
        )
