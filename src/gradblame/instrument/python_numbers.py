"""Values that left torch as numbers, lists or arrays, and the later operations that they come back in.

Nothing can be attached to a float. One that comes back as it left is known by its identity. One that Python
has computed with is followed back through the source, and each variable on the way is checked against what
it really holds.
"""

import ast
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module

from gradblame.instrument.arguments import LiveOperation
from gradblame.instrument.calls import path_of
from gradblame.instrument.core import Core
from gradblame.instrument.peeking import UNKNOWN, Peek
from gradblame.source.files import source_file
from gradblame.source.flow import Flow, Read, tests_deciding
from gradblame.source.owners import Owner
from gradblame.source.syntax import node_at
from gradblame.trace.calls import Call, Position

OBJECTS_KEPT = 4_096
"""The numbers of a long episode."""
ITEMS_SEARCHED = 256
"""Of a container. Its numbers come from a few lines, however many they are."""
MOST_FILES = 40
"""Of the user's, through which a value is followed. Each must be parsed."""
ROUNDS_SEARCHED = 8
"""Of a loop in one forward pass. Its lines stay the same, so after these only rounds 16, 32, 64... are."""
_LOOPS = (ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.SetComp)
"""Going through a tensor makes tensors at the span of the whole loop."""
_PLAIN = frozenset({Tensor, int, bool, tuple, type(None)})
_NO_NUMBERS = (str, bytes, type(None), type, ModuleType, FunctionType, BuiltinFunctionType, Module)


class PythonNumbers:
    """Tells which escapes, each known by the ordinal of its operation, feed an expression."""

    def __init__(self, core: Core) -> None:
        self.core = core
        self._constants: dict[int, tuple[frozenset[int], CodeType]] = {}
        self._tensor_spans: set[tuple[str, int | None, int | None, int | None]] = set()
        self._objects: dict[int, tuple[Callable[[], object], int]] = {}
        self._searched: dict[Call, tuple[int, int, tuple[int, ...]]] = {}
        """After how many backward passes a call was last met, how often since, and what fed it."""
        self.forget_source()

    def install(self) -> None:
        self.core.schedule.on_close.append(self._audit_ends)

    def forget_source(self) -> None:
        self._flow, self._owners_seen = Flow(), 0
        self._nodes: dict[Position, ast.AST | None] = {}
        self._latest: dict[ast.AST, int] = {}
        """By the expression that escaped."""

    def left(self, live: LiveOperation, result: object) -> None:
        if (node := self._node(live.call)) is not None:
            self._latest[node] = live.ordinal
        if len(self._objects) >= OBJECTS_KEPT:
            self._objects = dict(list(self._objects.items())[OBJECTS_KEPT // 2 :])
        if type(result) is float:
            self._objects[id(result)] = (lambda: result, live.ordinal)
        elif _is_array(result):  # It holds the tensor's memory.
            self._objects[id(result)] = (weakref.ref(result), live.ordinal)

    def made_tensor(self, call: Call) -> None:
        """What such an expression carries is followed in the tensor, and not in the source."""
        if call.own is not None and call.is_by_user:
            at = call.own.position
            self._tensor_spans.add((at.file, at.column, at.end_line, at.end_column))

    def entering(self, live: LiveOperation) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """`Operation.escapes` and `Operation.adopted`."""
        if not self._latest:
            return (), ()
        numbers = [value for value in live.args if type(value) not in _PLAIN and _holds_numbers(value)]
        if numbers:
            constants = self._constants_of(live.caller.f_code)
            numbers = [value for value in numbers if id(value) not in constants]
        adopted = tuple([index for index, tensor in enumerate(live.inputs) if self._is_unseen(tensor)])
        known = tuple(map(self._escape_that_is, numbers))
        if not adopted and all(known):
            return known, ()
        found = self._feeding(live.call)
        return (found, adopted) if found else ((), ())

    def in_tensors(self, call: Call, tensors: Sequence[Tensor]) -> tuple[int, ...]:
        return self._feeding(call) if self._latest and any(map(self._is_unseen, tensors)) else ()

    def in_expression(self, call: Call) -> tuple[int, ...]:
        return self._feeding(call) if self._latest else ()

    def decide(self, call: Call) -> bool:
        """Whether a tensor, or a number out of one, is in a test that can skip one of the user's lines."""
        for own in (above for above in call if above.is_direct):
            text, node = source_file(own.position.file), self._node(own)
            for test in tests_deciding(node) if node else ():
                if any(self._search(Read(text, test), None)):
                    return True
        return False

    def _audit_ends(self) -> None:
        self._latest.clear()
        self._objects.clear()
        self._searched.clear()

    def _is_unseen(self, tensor: Tensor) -> bool:
        return type(tensor) is Tensor and not self.core.values.id_of(tensor) and tensor.grad_fn is None

    def _escape_that_is(self, value: object) -> int:
        reference, ordinal = self._objects.get(id(value), (None, 0))
        return ordinal if reference is not None and reference() is value else 0

    def _feeding(self, call: Call) -> tuple[int, ...]:
        node = self._node(call)
        start = node.value if isinstance(node, ast.AugAssign | ast.Assign) else node
        if call.own is None or not isinstance(start, ast.expr):
            return ()
        read = Read(source_file(call.own.position.file), start)
        if self._flow_from(read).reach(read).isdisjoint(self._latest):
            return ()
        passes, count, found = self._searched.get(call, (-1, 0, ()))
        count = count + 1 if passes == self.core.clock.passes else 1
        if count <= ROUNDS_SEARCHED or not count & (count - 1):
            found = tuple(self._search(read, node)[0])
        self._searched[call] = (self.core.clock.passes, count, found)
        return found

    def _search(self, start: Read, root: ast.AST | None) -> tuple[dict[int, None], list[ast.AST]]:
        """The escapes behind an expression, and its parts that are tensors."""
        found: dict[int, None] = {}
        tensors: list[ast.AST] = []
        peek = Peek()

        def look(read: Read) -> Read | None:
            node = read.node
            if node in self._latest and node is not root:
                # Had the number come here as it left, its identity would have shown that.
                if read.keys or not read.is_exact:
                    found[self._latest[node]] = None
                return None
            span = (read.text.path, node.col_offset, node.end_lineno, node.end_col_offset)
            value = peek.value(read.text, node)
            if value is UNKNOWN:
                is_tensor = node is not root and span in self._tensor_spans and not isinstance(node, _LOOPS)
            else:
                is_tensor = isinstance(value, Tensor) and not self._is_unseen(value)
            if is_tensor:
                tensors.append(node)
                return None
            if ordinal := self._escape_that_is(value):
                found[ordinal] = None
                return None
            if not read.keys:
                found.update(dict.fromkeys(filter(None, map(self._escape_that_is, _items(value)))))
            if isinstance(value, _NO_NUMBERS):
                return None
            return read._replace(is_exact=True) if type(value) is float and not read.keys else read

        self._flow_from(start).trace_back(start, look)
        return found, tensors

    def _node(self, call: Call) -> ast.AST | None:
        """The user's expression, unless a library other than NumPy stands between: that is not followed."""
        if call.own is None or not (call.is_by_user or call.position.library.startswith("numpy/")):
            return None
        position = call.own.position
        if position not in self._nodes:
            self._nodes[position] = node_at(position.frame())
        return self._nodes[position]

    def _flow_from(self, start: Read) -> Flow:
        owners = self.core.calls.owners
        if len(owners) != self._owners_seen:
            self._owners_seen = len(owners)
            for file in [file for file, owner in list(owners.items()) if owner is Owner.USER][:MOST_FILES]:
                self._flow.include(source_file(path_of(file)))
        self._flow.include(start.text)
        return self._flow

    def _constants_of(self, code: CodeType) -> frozenset[int]:
        if id(code) not in self._constants:
            self._constants[id(code)] = (frozenset(map(id, code.co_consts)), code)
        return self._constants[id(code)][0]


def _is_array(value: object) -> bool:
    return type(value).__module__ == "numpy"


def _holds_numbers(value: Any) -> bool:
    if type(value) is list:
        return bool(value) and not (isinstance(value[0], Tensor) and isinstance(value[-1], Tensor))
    return type(value) is float or _is_array(value)


def _items(value: Any) -> list[object]:
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple, deque) else ()
    return list(itertools.islice(items, ITEMS_SEARCHED))
