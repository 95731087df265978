"""Which operation made this value?"""

from gradblame.analysis.listeners import Context, Listener
from gradblame.trace.calls import Call
from gradblame.trace.events.operations import Operation

GRIDS = ("linspace", "logspace", "arange", "zeros_like", "ones_like", "full_like")
LONGEST_LITERAL = 8
"""More numbers than these, given to `torch.tensor`, were loaded and not typed."""
_STARTS = frozenset({
    "rand", "randn", "normal", "rand_like", "randn_like", "uniform_", "normal_", "zeros", "ones", "full",
    "fill_", "eye", *GRIDS,
})  # fmt: skip
_RESCALING = frozenset({
    "mul", "div", "add", "sub", "mul_", "div_", "to", "float", "view", "reshape", "normalize", "log", "clone",
    "unsqueeze", "repeat", "neg", "double", "__rsub__",
})  # fmt: skip


class Origins(Listener):
    """For the values that are alive and that this audit saw being made."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.made_by: dict[int, Operation] = context.per_value()
        self.fresh: dict[int, None] = context.per_value()
        """Those that come from an initialiser."""
        self.through_data: dict[int, None] = context.per_value()
        """A `.data` or an alias of one, which counts its versions apart."""
        self.first_made: dict[int, int] = context.per_storage()
        """The ordinal of the operation that allocated a storage. This outlives the audit."""
        self.inference: dict[int, tuple[Call, Call | None]] = context.per_storage()
        """Where a storage was made in inference mode, and that mode entered. So does this."""

    def on_operation(self, operation: Operation) -> None:
        name, inputs, outputs = operation.name, operation.inputs, operation.outputs
        if not outputs or name == "grad":
            return
        storages = [value.storage for value in inputs]
        for output in outputs:
            self.made_by.setdefault(output.id, operation)
            if output.storage not in storages:
                self.first_made[output.storage] = operation.ordinal
                if operation.grad_mode == "inference":
                    self.inference[output.storage] = (operation.call, operation.switch)
            elif (name == "data" or inputs[0].id in self.through_data) and output.storage == storages[0]:
                self.through_data[output.id] = None
        is_rescaled = name in _RESCALING and len(inputs) == 1 and inputs[0].id in self.fresh
        is_literal = name == "tensor" and not inputs and outputs[0].size <= LONGEST_LITERAL
        if name in _STARTS or is_rescaled or is_literal:
            self.fresh[outputs[0].id] = None
