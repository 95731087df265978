"""Calls that keep running the model with gradients on, where no backward ever follows."""

from collections import Counter

from gradblame.analysis.listeners import Context, Rule
from gradblame.analysis.optimizers import Optimizers
from gradblame.analysis.places import place_of
from gradblame.findings import Finding
from gradblame.trace.calls import Call, Position
from gradblame.trace.events.backward import BackwardEnds
from gradblame.trace.events.operations import Operation
from gradblame.trace.events.optimizers import StepEnds
from gradblame.trace.events.run import AuditEnds, Finished

KIND = "wasted-graph"
FEWEST_GRAPHS = 3
"""One or two may be a look at the model."""
SMALLEST_WASTE = 1_000_000
"""Bytes in one graph. Less is not worth the reader's time."""
MOST_CALLS = 20_000
"""Recursion can make new ones for ever."""


class _Tally:
    """The operations of one call that had a graph."""

    def __init__(self) -> None:
        self.runs = self.size = self.leaves = self.longest_run = 0
        self.has_parameter = self.is_number = False

    def add(self, other: "_Tally") -> None:
        self.runs, self.size, self.leaves = (
            self.runs + other.runs,
            self.size + other.size,
            self.leaves | other.leaves,
        )
        self.longest_run = max(self.longest_run, other.runs)
        self.has_parameter, self.is_number = (
            self.has_parameter or other.has_parameter,
            self.is_number or other.is_number,
        )


class WastedGraphs(Rule):
    """Names the outermost of the user's calls below which nothing trained, so `no_grad` there is safe."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.optimizers = context.use(Optimizers)
        self._useful: set[Call] = set()
        self._useful_positions: set[Position] = set()
        self._trained = 0
        self._since_step: dict[Call, _Tally] = {}
        self._unused: dict[Call, _Tally] = {}
        """Those that a step has followed, and no backward."""

    def on_operation(self, operation: Operation) -> None:
        call = operation.call
        if operation.has_graph and call not in self._useful and len(self._since_step) < MOST_CALLS:
            tally = self._since_step.get(call) or self._since_step.setdefault(call, _Tally())
            output = operation.outputs[0]
            tally.runs += 1
            tally.leaves |= output.leaves
            tally.has_parameter |= any(value.is_parameter for value in operation.inputs)
            tally.is_number |= output.size == 1 and any(value.size > 1 for value in operation.inputs)
            if all(value.storage != output.storage for value in operation.inputs):
                tally.size += output.nbytes

    def on_backward_ends(self, event: BackwardEnds) -> None:
        self._trained |= event.with_gradient
        for node in event.backward.graph.nodes if len(self._useful) < MOST_CALLS else ():
            for call in node.call or ():
                if call in self._useful:
                    break
                self._useful.add(call)
                self._useful_positions.add(call.position)

    def on_step_ends(self, event: StepEnds) -> None:
        for call, tally in self._since_step.items():
            if call not in self._useful and len(self._unused) < MOST_CALLS:
                self._unused.setdefault(call, _Tally()).add(tally)
        self._since_step = {}

    def on_audit_ends(self, event: AuditEnds) -> None:
        """Their backward may come unseen."""
        self._since_step = {}

    def on_finished(self, event: Finished) -> None:
        if event.failure is not None or not self._useful:
            return
        for call, tally in self._since_step.items():
            self._unused.setdefault(call, _Tally()).add(tally)
        by_caller: dict[Call, list[_Tally]] = {}
        for call, tally in self._unused.items():
            if caller := self._caller(call):
                by_caller.setdefault(caller, []).append(tally)
        # A loss that is computed once in each step, and is not used, may lack its backward.
        lacking = 0
        for tally in (tally for tallies in by_caller.values() for tally in tallies):
            lacking |= tally.leaves if tally.is_number and tally.longest_run < FEWEST_GRAPHS else 0
        for caller, tallies in by_caller.items():
            self._judge(caller, tallies, self.optimizers.held & (lacking | ~self._trained), event.step)
        self._since_step, self._unused = {}, {}

    def _caller(self, call: Call) -> Call | None:
        unused = [above for above in call if above.is_direct and above.position not in self._useful_positions]
        return unused[-1] if unused else None

    def _judge(self, caller: Call, tallies: list[_Tally], may_need_gradient: int, step: int) -> None:
        layers = [tally for tally in tallies if tally.has_parameter]
        if not layers or any(tally.leaves & may_need_gradient for tally in layers):
            return
        graphs = Counter(tally.runs for tally in layers).most_common(1)[0][0]
        size = sum(tally.size for tally in tallies) // graphs
        if graphs >= FEWEST_GRAPHS and size >= SMALLEST_WASTE:
            site, facts = (
                place_of(caller).site("cause", "built", whole_call=1),
                {"graphs": graphs, "bytes": size},
            )
            finding = Finding(KIND, "note", "unused", (site,), facts, ("unused",), ("no_grad",), step)
            self.report(caller.position, lambda: finding)


RULES = (WastedGraphs,)
