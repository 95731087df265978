"""Stand between `backward` or `autograd.grad` and the engine."""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from threading import get_ident
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradblame.instrument import internals
from gradblame.instrument.core import Core
from gradblame.instrument.errors import Errors
from gradblame.instrument.function_nodes import forget_parent
from gradblame.instrument.graphs import Walk, failed_mark
from gradblame.instrument.internals import Node, never_compiled, this_thread
from gradblame.instrument.journal import Scene
from gradblame.instrument.leaf_numbers import LeafNumbers
from gradblame.instrument.leaf_states import leaf_states
from gradblame.instrument.marks import mark_of, ordinal_of
from gradblame.instrument.optimizers import Optimizers
from gradblame.instrument.own_frames import without_our_frames
from gradblame.instrument.python_numbers import PythonNumbers
from gradblame.instrument.readings import Readings
from gradblame.trace.events.backward import Backward, BackwardBegins, BackwardEnds, SpoiltGradient
from gradblame.trace.graphs import Graph
from gradblame.trace.tensors import BadValues, leaf_set


class Spoiler(NamedTuple):
    """A node that has spoilt a finite gradient, with the other fields of a `SpoiltGradient`."""

    node: Node
    values: BadValues
    bad_saved: tuple[tuple[str, int], ...]


class LiveBackward:
    """One pass with its tensors and nodes. It does not outlive the pass."""

    event: Backward
    is_grad: bool
    size = 0
    """The nodes that this thread has made since the last pass."""

    def __init__(self, outputs: Sequence[Any], args: tuple[Any, ...], leaves: LeafNumbers) -> None:
        self.outputs: list[Tensor] = [output for output in outputs if isinstance(output, Tensor)]
        self.roots: list[Node] = [o.grad_fn if isinstance(o, Tensor) else o.node for o in outputs]
        self.seeds: Sequence[Tensor | None] = args[0] or ()
        self.inputs: Sequence[Any] = args[3] or ()
        self.gradients: Sequence[Tensor | None] = ()
        """What `autograd.grad` returned."""
        self.hooks: list[Any] = []
        self.spoilers: list[Spoiler] = []
        self._leaves = leaves

    @cached_property
    def walk(self) -> Walk:
        return Walk(self.roots)

    @cached_property
    def graph(self) -> Graph:
        graph, walk = self.walk.describe(self._leaves), self.walk
        if not self.inputs:
            return graph
        ids = {id(target) for target in self.inputs}
        ends = [target.grad_fn if isinstance(target, Tensor) else target.node for target in self.inputs]
        ends += [node for node in walk.nodes if id(internals.leaf_of(node)) in ids]
        return graph._replace(running=frozenset(graph.above(walk.index[n] for n in ends if n in walk.index)))

    @cached_property
    def targets(self) -> list[Tensor]:
        """The leaves whose `.grad` this pass adds to."""
        if self.is_grad:
            return []
        ids = {id(target) for target in self.inputs}
        return [leaf for leaf in self.walk.leaves() if leaf.requires_grad and (not ids or id(leaf) in ids)]

    @property
    def spoilt(self) -> tuple[SpoiltGradient, ...]:
        return tuple(SpoiltGradient(self.walk.index[s.node], s.values, s.bad_saved) for s in self.spoilers)

    def remove_hooks(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()


class Backwards:
    """Listens on every step. On a tiny step, each line of the unaudited path shows in the cost."""

    def __init__(self, core: Core, errors: Errors, numbers: PythonNumbers, optimizers: Optimizers) -> None:
        self.core, self.errors, self.numbers, self.optimizers = core, errors, numbers, optimizers
        self.ahead_of_each: list[Callable[[LiveBackward], None]] = []
        """For passes of our own, which must not meet the hooks that the rules ask for."""
        self.before_each: list[Callable[[LiveBackward], None]] = []
        self.after_each: list[Callable[[LiveBackward], None]] = []
        """Other instruments, which need the tensors themselves."""
        self.last_node = 0
        """Autograd's sequence number after the last pass."""
        self.engine: Callable[..., Any] = getattr(torch.autograd, internals.ENGINE_ENTRY, bool)

    def install(self) -> None:
        core, engine = self.core, self.engine

        @never_compiled
        def run_backward(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
            is_watched = core.is_on and not this_thread.is_unwatched and not internals.is_transformed()
            live = self._before(outputs, args, kwargs, sys._getframe(1)) if is_watched else None
            filters = None if live is None or core.marks.log is None else core.marks.enter_backward()
            try:
                if internals.is_backward_compiled() and core.is_on:
                    with core.marks.paused():
                        result = engine(outputs, *args, **kwargs)
                else:
                    result = engine(outputs, *args, **kwargs)
            except BaseException as error:
                error.__traceback__ = without_our_frames(error.__traceback__)
                self._failed(error, live)
                raise
            finally:
                if filters is not None:
                    core.marks.leave_backward(filters)
            # A reentrant checkpoint runs a backward of its own, which belongs to the outer one.
            if live is not None and not internals.is_in_backward():
                live.gradients = result or ()
                self._after(live)
            return result

        core.patches.replace(torch.autograd, internals.ENGINE_ENTRY, run_backward)

    def _before(
        self, outputs: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType
    ) -> LiveBackward | None:
        core, clock, schedule = self.core, self.core.clock, self.core.schedule
        with core.guard():
            link, ordinal, is_nested = core.calls.link_at(caller), clock.tick(), internals.is_in_backward()
            call, size = link.call, internals.sequence_number() - self.last_node
            if not is_nested:
                core.calls.in_backward[get_ident()] = link
                if core.marks.lines is not None:
                    core.marks.lines.split(link)
                if clock.backward(call.path):
                    schedule.begin_step()
                    core.marks.follow_clock()
                schedule.saw_graph(call.path, size)
            live, is_audited = LiveBackward(outputs, args, core.leaves), schedule.is_open and not is_nested
            root = max([ordinal_of(root) for root in live.roots if root is not None], default=0)
            live.size = size
            is_grad = live.is_grad = not kwargs.get("accumulate_grad")
            terms = _loss(live, core.readings if is_audited else None)
            leaves = leaf_states(core, live.targets) if is_audited else ()
            loss = sum(terms) if terms else None
            live.event = Backward(
                ordinal, clock.step, call, is_audited, is_grad, bool(args[1]), bool(args[2]), root, loss
            )
            if is_audited:
                live.event = self._in_full(live)
            if not is_nested:
                for listener in self.ahead_of_each:
                    listener(live)
                core.journal.tell(BackwardBegins(live.event, leaves), Scene(live))
                for listener in self.before_each:
                    listener(live)
            return live
        return None

    def _in_full(self, live: LiveBackward) -> Backward:
        core = self.core
        outputs = [output for output in live.outputs if internals.is_plain(type(output))]
        inputs = [tensor for tensor in live.inputs if internals.is_plain(type(tensor))]
        leaves = set(map(id, live.walk.leaves())) if inputs else set()
        unreached = [
            n for n, t in enumerate(inputs) if id(t) not in leaves and t.grad_fn not in live.walk.index
        ]
        return live.event._replace(
            escapes=self.numbers.in_tensors(live.event.call, outputs),
            graph=live.graph,
            outputs=tuple(map(core.values.of, outputs)),
            inputs=tuple(map(core.values.of, inputs)),
            unreached=tuple(unreached),
            targets=tuple(map(core.leaves.of, live.targets)),
            sees_operations=core.schedule.may_record,
            is_deep=core.schedule.is_deep,
        )

    def _after(self, live: LiveBackward) -> None:
        core, backward = self.core, live.event
        with core.guard():
            core.calls.in_backward.pop(get_ident(), None)
            live.remove_hooks()
            if backward.creates_graph and not core.marks.wanted[0]:
                _forget_parents(live)
            event = BackwardEnds(backward, len(core.marks.live_tokens), spoilt=live.spoilt)
            if backward.is_audited:
                event = self._with_gradients(event, live)
            core.clock.passes += 1
            core.journal.tell(event, Scene(live))
            for listener in self.after_each:
                listener(live)
            core.modes.follow_thread()
            self.last_node = internals.sequence_number()
            core.schedule.after_backward()
            core.marks.follow_clock()
        core.modes.sync()

    def _with_gradients(self, event: BackwardEnds, live: LiveBackward) -> BackwardEnds:
        core, held = self.core, self.optimizers.parameters_of_thread()
        core.schedule.leaves += len(live.targets)
        returned = [g for g in live.gradients if g is not None and internals.is_plain(type(g))]
        fed = (leaf for leaf in (*held, *live.targets) if leaf.is_leaf and leaf.grad is not None)
        return event._replace(
            leaves=leaf_states(core, live.targets),
            trainable=leaf_set(core.leaves.of(leaf) for leaf in held if leaf.requires_grad),
            with_gradient=leaf_set(map(core.leaves.of, fed)),
            returned=tuple(map(core.values.new, returned)),
        )

    def take_over(
        self,
        outputs: Sequence[Any],
        args: tuple[Any, ...],
        event: Backward,
        spoilers: list[Spoiler],
        outcome: Any,
    ) -> None:
        """For a pass that began as routine, and has ended with an error or with doubtful gradients."""
        with self.core.guard():
            live = LiveBackward(outputs, args, self.core.leaves)
            live.event, live.is_grad, live.spoilers = event, event.is_grad, spoilers
            if isinstance(outcome, BaseException):
                self._failed(outcome, live)
            else:
                live.gradients = outcome or ()
                self._after(live)

    def _failed(self, error: BaseException, live: LiveBackward | None) -> None:
        with self.core.guard():
            if not internals.is_in_backward():
                self.core.calls.in_backward.pop(get_ident(), None)
            mark = self.core.marks.hide_anomaly_mode(error)
            name, self.core.marks.failed_name.name = self.core.marks.failed_name.name, ""
            if live is not None:
                mark = mark or (failed_mark(live.roots, name) if name else None)
                live.remove_hooks()
                if isinstance(error, Exception):
                    event = live.event if live.event.is_audited else self._in_full(live)
                    self.errors.backward_failed(error, event, mark, live)


def _loss(live: LiveBackward, readings: Readings | None) -> list[float]:
    """The value of each output, or none. Those on a device are asked of `readings`, if there are any."""
    for output in live.outputs:
        is_number = internals.is_plain(type(output)) and output.numel() == 1 and output.is_floating_point()
        if not is_number or not (output.is_cpu or (readings and internals.is_readable(output))):
            return []
    terms: list[float] = []
    for output in live.outputs:
        if readings is None or output.is_cpu:
            terms.append(internals.item_of(output))
        else:
            readings.ask(output, lambda value: terms.append(internals.item_of(value)))
    return terms


def _forget_parents(live: LiveBackward) -> None:
    gradients = live.gradients or [leaf.grad for leaf in live.targets]
    for node in Walk(gradient.grad_fn for gradient in gradients if gradient is not None).nodes:
        mark_of(node)
        forget_parent(node)
