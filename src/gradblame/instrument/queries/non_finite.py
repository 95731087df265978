"""Answers about NaN and infinity."""

import math
import sys
import weakref
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradblame.instrument.backward import LiveBackward
from gradblame.instrument.frames import frame_variables
from gradblame.instrument.graphs import Walk
from gradblame.instrument.internals import base_of, is_readable, item_of
from gradblame.instrument.marks import mark_of
from gradblame.instrument.non_finite.entries import describe_bad, holds_numbers, is_finite
from gradblame.instrument.non_finite.gradient_watch import GradientWatch, choose_witnesses, only_suspect
from gradblame.instrument.non_finite.late import Evidence, LateNumbers, Stopped
from gradblame.instrument.non_finite.lookout import Lookout
from gradblame.instrument.non_finite.nodes import TELLING, has_singular, may_hide, see
from gradblame.instrument.norms import norms
from gradblame.instrument.optimizers import Optimizers
from gradblame.instrument.queries.loaders import LoaderAnswers
from gradblame.instrument.saved_tensors import SavedTensors
from gradblame.source.owners import Owner
from gradblame.trace.calls import Call, Line
from gradblame.trace.events.backward import SpoiltGradient
from gradblame.trace.events.loaders import BatchServed
from gradblame.trace.queries.non_finite import BadOrigin, BadWeights, LatePass, Risk

FRAMES_SEARCHED = 8
"""From the line that raised up to the user's, through the wrappers of a module and a distribution."""
MOST_SITES = 1_000
"""Lines of backward. Recursion can make new ones for ever."""
LARGEST_KEPT_GRAPH = 5_000
"""Nodes. On a device a graph is walked on every step, and a larger one would take milliseconds."""
_MEANS = ("exp_avg", "momentum_buffer", "square_avg", "sum")
"""What torch's optimizers call their running mean of the gradient, or of its square."""


class NonFiniteAnswers(LoaderAnswers):
    """`trace.queries.non_finite` describes each query."""

    optimizers: Optimizers
    saved: SavedTensors

    @cached_property
    def _gradient_watch(self) -> GradientWatch:
        return GradientWatch(self.saved, self.core.storages, self.core.fail)

    @cached_property
    def _late(self) -> LateNumbers:
        return LateNumbers()

    @cached_property
    def _evidence(self) -> weakref.WeakKeyDictionary[LiveBackward, Evidence]:
        return weakref.WeakKeyDictionary()

    @cached_property
    def _learnt(self) -> dict[tuple[Line, ...], tuple[list[int], int]]:
        """From the last audit of each line of backward: its witnesses, and the size of its graph."""
        return {}

    @cached_property
    def _lookouts(self) -> dict[tuple[Line, ...], Lookout]:
        return {}

    def watch_gradients(self, every_node: bool) -> Risk:
        backward, nodes = self._backward, self._backward.walk.nodes
        if all(output.is_cpu for output in backward.outputs):
            self._gradient_watch.attach(backward, every_node)
        else:
            self._evidence[backward] = self._gather(backward, walks=True)
        if not backward.event.is_audited:
            return "singular"
        if len(self._learnt) < MOST_SITES:
            witnesses = choose_witnesses(backward.walk, self.optimizers.parameters())
            self._learnt[backward.event.call.path] = (witnesses, len(nodes))
        risk: Risk = (
            "singular" if has_singular(backward.walk) else "hiding" if any(map(may_hide, nodes)) else ""
        )
        path = backward.event.call.path
        if risk and path not in self._lookouts and len(self._lookouts) < MOST_SITES:
            self._lookouts[path] = Lookout(self._gradient_watch, self.optimizers)
        if lookout := self._lookouts.get(path):
            lookout.learn(backward, risk == "singular")
        return risk

    def lookout_for(self, path: tuple[Line, ...]) -> Lookout | None:
        if lookout := self._lookouts.get(path):
            lookout.find_witnesses(self._learnt.get(path, ((), 0))[0])
        return lookout

    def has_bad_witness(self) -> bool:
        return not all(map(is_finite, self._witnesses(self._backward.event.call.path)))

    def bad_gradients(self) -> tuple[int, ...]:
        backward, leaves = self._backward, self.core.leaves
        pairs = [
            *zip(backward.inputs, backward.gradients, strict=False),
            *((p, p.grad) for p in backward.targets),
        ]
        pairs = [(tensor, gradient) for tensor, gradient in pairs if isinstance(tensor, Tensor)]
        sizes = self._norms([gradient for _, gradient in pairs])
        bad = [tensor for (tensor, _), size in zip(pairs, sizes, strict=True) if not math.isfinite(size)]
        return tuple(leaves.of(tensor) if tensor.is_leaf else 0 for tensor in bad)

    def gradient_norm(self) -> float:
        return math.hypot(*self._norms([leaf.grad for leaf in self._backward.targets]))

    def has_bad_weights(self, optimizer: int) -> bool:
        return not all(map(math.isfinite, self._norms(self.optimizers.parameters(optimizer))))

    def bad_weights(self) -> BadWeights | None:
        core, backward = self.core, self.core.journal.scene.backward
        leaves = [*self.optimizers.parameters(), *(backward.walk.leaves() if backward else ())]
        bad = [leaf for leaf in {id(leaf): leaf for leaf in leaves}.values() if not is_finite(leaf)]
        if not bad:
            return None
        numbers, storages = tuple(map(core.leaves.of, bad)), tuple(map(core.storages.number_of, bad))
        found = BadWeights(numbers, storages, describe_bad(bad[0]))
        for optimizer in self.optimizers.alive():
            for group in optimizer.param_groups:
                if any(parameter is bad[0] for parameter in group["params"]):
                    state: dict[str, Any] = dict.get(optimizer.state, bad[0], {})
                    mean = next((state[key] for key in _MEANS if holds_numbers(state.get(key))), None)
                    return found._replace(
                        optimizer=self.optimizers.number_of(optimizer),
                        saw_finite_gradients=None if mean is None else is_finite(mean),
                        lost_epsilon=_lost_epsilon(group.get("eps"), bad[0].dtype),
                    )
        return found

    def keep_evidence(self) -> bool:
        backward = self._backward
        loss = backward.outputs[0] if len(backward.outputs) == 1 else None
        if loss is None or loss.is_cpu or loss.numel() != 1 or not is_readable(loss) or loss.is_complex():
            return False
        size = self._learnt.get(backward.event.call.path, ((), 0))[1]
        self._evidence[backward] = self._gather(backward, walks=size <= LARGEST_KEPT_GRAPH)
        return True

    def send_numbers(self, with_norm: bool) -> None:
        backward = self._backward
        loss, evidence = backward.outputs[0], self._evidence.pop(backward)
        witnesses, measured = (
            [g for g in gradients if g is not None and is_readable(g) and g.device == loss.device]
            for gradients in (
                self._witnesses(backward.event.call.path),
                [leaf.grad for leaf in backward.targets] if with_norm else [],
            )
        )
        witnesses = [gradient for gradient in witnesses if not gradient.is_complex()]
        self._late.send(backward.event.ordinal, evidence, loss, witnesses, measured)

    def late_passes(self, waits: bool) -> tuple[LatePass, ...]:
        return tuple(self._late.arrived(waits))

    def bad_origin(self, is_hidden: bool, late: int) -> BadOrigin | None:
        # Late, so that a run with no NaN does not wait for them to load.
        from gradblame.instrument.non_finite.batches import Batch
        from gradblame.instrument.non_finite.origins import find_origin
        from gradblame.instrument.non_finite.replay import Replay

        backward = self.core.journal.scene.backward
        kept = self._late.evidence.get(late) if late else backward and self._evidence.get(backward)
        if late and kept is None:
            return None
        if backward is None and not late:
            nodes = see(Walk(base_of(tensor).grad_fn for tensor in self._bad_locals()), self.saved)
        else:
            nodes = kept.nodes() if kept else {} if is_hidden else see(backward.walk, self.saved)
        served = kept.batches if kept and late else self.served_batches()
        sources = ((batch, self.loaders.source_of(batch.loader)) for batch in served)
        batches = [Batch(batch.call, batch.indices, *source) for batch, source in sources if source]
        replay = Replay(self.core.calls.owners, batches, is_hidden, bool(late))
        frames = kept.frames() if kept and late else self._own_frames()
        origin = _with_sample(find_origin(nodes, frames, replay, is_whole=kept is None), served)
        return origin or (only_suspect(backward.walk) if is_hidden and not late else None)

    def spoilt_gradients(self) -> tuple[SpoiltGradient, ...]:
        return self._backward.spoilt

    def abandoned_loss(self, after: int) -> tuple[BadOrigin, Call] | None:
        script = vars(sys.modules["__main__"]) if "__main__" in sys.modules else {}
        for name, loss in list(script.items()):
            is_loss = holds_numbers(loss) and loss.numel() == 1 and base_of(loss).grad_fn is not None
            mark = mark_of(base_of(loss).grad_fn) if is_loss else None
            if mark is None or mark.ordinal < after or mark.call is None or is_finite(loss):
                continue
            from gradblame.instrument.non_finite.origins import find_origin, guard_after
            from gradblame.instrument.non_finite.replay import Replay

            if guard := guard_after(mark.call, name):
                nodes = see(Walk([base_of(loss).grad_fn]), self.saved)
                replay = Replay(self.core.calls.owners, (), looks_everywhere=False, is_late=False)
                origin = find_origin(nodes, [Stopped(guard, dict(script), script)], replay, is_whole=True)
                return origin and (origin, guard)
        return None

    def _gather(self, backward: LiveBackward, walks: bool) -> Evidence:
        nodes = see(backward.walk, self.saved, TELLING) if walks else {}
        return Evidence(nodes, self._own_frames(), self.served_batches())

    def _own_frames(self) -> list[Stopped]:
        calls, traceback = self.core.calls, self.core.journal.scene.traceback
        own = [f for f in self._frames if calls.owners[f.f_code.co_filename] is Owner.USER]
        if traceback is None:
            places = list(map(calls.at, own))
        else:  # A frame that has been left stands at its last handler, and no longer at the error.
            places = [call for call in calls.of_traceback(traceback) if call.is_direct]
        return [Stopped(call, frame_variables(f), f.f_globals) for f, call in zip(own, places, strict=False)]

    def _bad_locals(self) -> list[Tensor]:
        scopes = map(frame_variables, self._frames[:FRAMES_SEARCHED])
        return [v for scope in scopes for v in scope.values() if holds_numbers(v) and not is_finite(v)]

    def _witnesses(self, path: tuple[Line, ...]) -> list[Tensor | None]:
        places = self._learnt.get(path, ((), 0))[0]
        parameters = self.optimizers.parameters() if places else []
        return [parameters[place].grad for place in places if place < len(parameters)]

    def _norms(self, tensors: list[Any]) -> list[float]:
        """In one transfer. 0 for what holds no numbers."""
        places = [place for place, tensor in enumerate(tensors) if holds_numbers(tensor)]
        sizes = norms(self.core.readings, [tensors[place] for place in places])
        self.core.readings.settle()
        by_place = dict(zip(places, sizes, strict=True))
        return [by_place.get(place, 0.0) for place in range(len(tensors))]


def _lost_epsilon(epsilon: object, dtype: torch.dtype) -> float | None:
    if not isinstance(epsilon, int | float) or item_of(torch.tensor(epsilon, dtype=dtype, device="cpu")):
        return None
    return float(epsilon)


def _with_sample(origin: BadOrigin | None, served: Any) -> BadOrigin | None:
    """Data that came in where a loader serves has a row for each index."""
    own = origin.call.own if origin and origin.call else None
    if origin is None or own is None or origin.phase != "input" or origin.sample is not None:
        return origin
    batch: BatchServed | None = next(
        (b for b in reversed(served) if b.call.own and b.call.own.line == own.line), None
    )
    values = origin.values
    if batch is None or not values.position or values.shape[0] != len(batch.indices):
        return origin
    return origin._replace(sample=batch.indices[values.position[0]])
