"""Tell of every in-place method, function and setter, with the version that it overwrites."""

import ast
import os
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor

from gradblame.inplace import is_write
from gradblame.instrument import internals
from gradblame.instrument.core import Core
from gradblame.instrument.errors import Errors
from gradblame.instrument.first_runs import FirstRuns
from gradblame.instrument.internals import no_torch_function, overrides_torch_function, storage_of
from gradblame.instrument.storages import Memory
from gradblame.instrument.values import layout_of
from gradblame.source.files import source_file
from gradblame.source.owners import Owner
from gradblame.trace.calls import Call
from gradblame.trace.events.operations import Write

OnError = Callable[[Exception], None]


class Writes:
    """Listens on every step."""

    def __init__(self, core: Core, errors: Errors, first_runs: FirstRuns) -> None:
        self.core, self.errors, self.first_runs = core, errors, first_runs
        self._modules_seen = 0
        self._files_read: set[str] = set()

    def install(self) -> None:
        patches = self.core.patches
        for name in filter(is_write, dir(Tensor)):
            if callable(internals.tensor_attribute(name)):
                patches.spy(Tensor, name, self._method)
        for name in ("real", "imag"):
            patches.spy_on_setter(Tensor, name, self._method)
        for home in internals.FUNCTION_HOMES:
            names = list(vars(torch if home is internals.FORWARDING_HOME else home))
            for name in filter(is_write, names):
                if isinstance(getattr(home, name, None), BuiltinFunctionType):
                    patches.wrap(home, name, self._function)
        self.core.schedule.on_open.append(self.read_new_modules)

    def seen_in_audit(self, tensor: Tensor, name: str, call: Call, version: int) -> None:
        """Those through `torch.ops`, `out=` in a library, or a name that was bound before the watch began."""
        storage = storage_of(tensor)
        if storage is not None:
            memory = self.core.storages.of(storage)
            last, target = memory.last_write, id(internals.base_of(tensor))
            # The line must agree too: a `.data` that is gone may have had this id and this version.
            if last is None or (last.version, last.target, last.call.line) != (version, target, call.line):
                self._emit(tensor, memory, name, call, version)

    def _method(self, tensor: Tensor, name: str, caller: FrameType) -> OnError | None:
        if overrides_torch_function(tensor):
            with no_torch_function():
                on_error = self._log(tensor, name, self.core.calls.at(caller))
        else:
            on_error = self._log(tensor, name, self.core.calls.at(caller))
        self.first_runs.ran(tensor, name, caller)
        return on_error

    def _function(
        self, arguments: tuple[tuple[Any, ...], dict[str, Any]], name: str, caller: FrameType
    ) -> OnError | None:
        args, kwargs = arguments
        target = args[0] if args else kwargs.get("input")
        if not is_write(name):
            target, name = kwargs.get("out"), "out"
        if target is None or caller.f_code.co_filename in internals.STEP_FILES:
            return None
        on_error, call = None, self.core.calls.at(caller)
        with no_torch_function():
            for tensor in target if isinstance(target, list | tuple) else (target,):
                if isinstance(tensor, Tensor):
                    on_error = self._log(tensor, name, call) or on_error
        self.first_runs.ran(target, name, caller)
        return on_error

    def _log(self, tensor: Tensor, name: str, call: Call) -> OnError | None:
        storage = storage_of(tensor)
        if storage is None:
            return None
        base, version = internals.base_of(tensor), internals.version_of(tensor)
        self._emit(tensor, self.core.storages.of(storage), name, call, version)
        if torch.is_grad_enabled():
            is_leaf = base.requires_grad and base.is_leaf
            if is_leaf or version < 0 or (base is not tensor and internals.is_restricted_view(tensor)):
                return lambda error: self.errors.operation_failed(error, [tensor], call, name)
        return None

    def _emit(self, tensor: Tensor, memory: Memory, name: str, call: Call, version: int) -> None:
        core, base = self.core, internals.base_of(tensor)
        fields = (
            name,
            call,
            memory.number,
            id(base),
            version,
            tensor.requires_grad,
            None if base is tensor else layout_of(tensor),
            core.values.id_of(tensor) if memory.first else 0,
            core.leaves.known(tensor),
        )
        core.stamp(self._count, memory, fields)

    def _count(self, ordinal: int, memory: Memory, fields: tuple[Any, ...]) -> None:
        write = memory.last_write = tuple.__new__(Write, (ordinal, self.core.clock.step, *fields))
        self.core.journal.emit(write)

    def read_new_modules(self) -> None:
        """Read the user's files while they are as Python read them, and wrap what they call with `out=`.

        Wrapping all the hundreds of functions that take `out=` would slow every program.
        """
        if len(sys.modules) == self._modules_seen:
            return
        self._modules_seen = len(sys.modules)
        owners = self.core.calls.owners
        modules = [module for name, module in list(sys.modules.items()) if not name.startswith("torch.")]
        files = [vars(module).get("__file__") for module in modules if type(module) is ModuleType]
        for file in files:
            if isinstance(file, str) and file not in self._files_read and file.endswith(".py"):
                self._files_read.add(file)
                # Thousands of modules lie in hundreds of folders, and one answer holds for a whole package.
                if owners.may_hold_users_code(file.rpartition(os.sep)[0]) and owners[file] is Owner.USER:
                    self._read_file(os.path.abspath(file))

    def _read_file(self, file: str) -> None:
        text = source_file(file)
        if any("out=" in line.replace(" ", "") for line in text.lines):
            self.wrap_out_calls(text.tree)

    def wrap_out_calls(self, tree: ast.AST) -> None:
        for call in ast.walk(tree):
            if isinstance(call, ast.Call) and any(keyword.arg == "out" for keyword in call.keywords):
                name = getattr(call.func, "attr", "")
                for home in (torch, torch.linalg, torch.special, torch.fft):
                    if isinstance(vars(home).get(name), BuiltinFunctionType):
                        self.core.patches.wrap(home, name, self._function)
