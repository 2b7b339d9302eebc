"""Tensors that every iteration reads and changes in place, as in `velocity += g; x += velocity`.

Each iteration gets a tensor of its own, to which all accesses are forwarded, whatever name or view
they go through. That tensor starts as a state or as a prediction. The last one is written back.
"""

from __future__ import annotations

from collections.abc import Sequence

from fxfuse._base.refusals import Reason, Refusal
from fxfuse._lanes import axes as ax
from fxfuse._lanes import dependence
from fxfuse._lanes.dependence import AccessMode, Event
from fxfuse._lanes.space import Space
from fxfuse._lift.control import carried
from fxfuse._lift.state import memory
from fxfuse._lift.state.nest import Nest, Touch
from fxfuse._lift.state.values import Buffer, Value, View


def find(touches: Sequence[Touch], inner: Space) -> list[Buffer]:
    """The buffers from before a loop in which each iteration writes what another needs."""
    step, found = inner.axes[-1], []
    for buffer in dict.fromkeys(t.view.buffer for t in touches if t.kind is not AccessMode.READ):
        mine = [t for t in touches if t.view.buffer is buffer]
        if len(mine) < 2 or buffer.space.within(inner) or not inner.within(buffer.space):
            continue
        events = list(map(memory.event_of, mine))
        if all(_is_fixed(event, step) for event in events if event.kind is not AccessMode.READ):
            if not dependence.holds(events, ax.sizes(buffer.axes) + buffer.term.shape):
                found.append(buffer)
    return found


def _is_fixed(event: Event, step: ax.Axis) -> bool:
    moves = ax.union(map(ax.axes_of, event.access.entries))
    return set(moves).isdisjoint(ax.axes_of(event.space.coordinate(step)))


def snapshot(nest: Nest, buffer: Buffer) -> View:
    """What the buffer holds now."""
    return memory.fresh(nest, memory.read(nest, View(buffer)))


class Held:
    """One buffer during one capture of a loop's body. Each iteration finds `before` in it."""

    def __init__(self, nest: Nest, inner: Space, buffer: Buffer, before: Value) -> None:
        self.nest, self.inner, self.buffer, self.before = nest, inner, buffer, before
        with nest.at(inner):
            self.view = memory.fresh(nest, memory.passed_on(nest, memory.view_of(nest, before)))
        nest.change(nest, "forwarded", nest.forwarded | {buffer: self})

    def __call__(self, view: View, space: Space) -> View:
        """The same elements, in the iteration's own tensor."""
        if view.lanes is not None:
            raise Refusal(Reason.DEPENDENCE)
        return View(self.view.buffer, view.entries, view.dims, None, view.locked)

    def release(self) -> None:
        """Ends the forwarding."""
        others = {key: to for key, to in self.nest.forwarded.items() if key is not self.buffer}
        self.nest.change(self.nest, "forwarded", others)

    def write_back(self, after: Value) -> None:
        """Leaves in the buffer what the last iteration made of it."""
        nest, whole = self.nest, View(self.buffer)
        last = memory.view_of(nest, carried.last(nest, self.inner, whole, after))
        memory.write(nest, whole, memory.passed_on(nest, last))
