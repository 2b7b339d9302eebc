"""Recipes for a real object in each lane, from any value of a nest."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from fxfuse._base import internals
from fxfuse._base.refusals import Reason, Refusal
from fxfuse._lanes import axes as ax
from fxfuse._lanes.axes import Array, Axes, Table
from fxfuse._lanes.dependence import AccessMode
from fxfuse._lift.sites import makers
from fxfuse._lift.sites.makers import Maker
from fxfuse._lift.state import branches, cells, extents, host, lists, memory, values
from fxfuse._lift.state.nest import Nest
from fxfuse._lift.state.values import Buffer, LaneChoice, Ragged, Value, View


class Items:
    """`rows` gives the recipe for a new tensor in each of the current lanes."""

    def __init__(self, nest: Nest, rows: Callable[[View, Axes], Maker]) -> None:
        self.nest, self._rows = nest, rows
        #: The ids of all objects that leave the nest.
        self.leaving: set[int] = set()
        #: For each buffer that has left whole: the recipes, and the place in them of each lane.
        self._buffers: dict[Buffer, tuple[list[Maker], Array]] = {}
        #: For each buffer that needs a gradient and leaves: whether the nest computes with it too.
        self._is_used: dict[Buffer, bool] = {}

    @property
    def used(self) -> list[Buffer]:
        """The buffers that need a gradient and leave, and with which the nest computes too."""
        return [buffer for buffer, is_used in self._is_used.items() if is_used]

    def note_tensor(self, view: View) -> None:
        """Notes a tensor that leaves as a new object. To be called before it is read for that."""
        if (buffer := view.buffer).term.needs_grad and buffer not in self._is_used:
            self._is_used[buffer] = any(
                x.view.buffer is buffer and x.kind is AccessMode.READ for x in self.nest.touches
            )

    def has_left(self, view: View) -> bool:
        """Whether this is the whole of a tensor that some recipe makes already."""
        return view.entries is None and view.buffer in self._buffers

    def each(self, value: Value, axes: Axes | None = None) -> Maker:
        """A list with the value in each of the current lanes, or in each lane of `axes`."""
        nest, space = self.nest, self.nest.space
        axes = space.axes if axes is None else axes
        if type(value) is LaneChoice:
            return self._merged(value, axes)
        value = lists.kept(nest, value)
        if values.is_host(value):
            found = host.unpack(values.move(value, space.resolve), axes)
            if host.kind(value) == "O":
                self.let_out(found)
            return makers.Constant(found)
        if isinstance(value, tuple):
            return makers.Zipped(type(value), [self.each(part, axes) for part in value])
        if type(value) is Ragged:
            return self._narrowed(value, axes)
        if type(value) is not View:
            raise Refusal(Reason.ESCAPE, "an iterator or a function outlives the loop")
        if value.buffer.outside is None:
            return self._tensors(value, axes)
        if value.entries is None:
            return self.each(value.buffer.outside, axes)
        self.note_tensor(value)
        nest.read_log.require_same_results()
        return makers.ViewsOf(
            self.viewed(value.buffer.outside), memory.access_of(value, space), axes
        )

    def viewed(self, tensor: torch.Tensor) -> int:
        """The index of a tensor of which views leave. `as_strided` will make them."""
        if tensor.requires_grad and internals.may_overlap(tensor):
            raise Refusal(Reason.ESCAPE, "a view of a tensor that overlaps itself")
        return self.nest.object_index(tensor)

    def let_out(self, objects: Sequence[Value]) -> None:
        """Notes real objects that leave the nest, unless they are not what eager would make."""
        nest = self.nest
        if host.ATOMS.issuperset(map(type, objects)):
            return
        nest.read_log.can_replay = False
        self.let_out([part for item in objects if isinstance(item, tuple) for part in item])
        self.leaving.update(found := set(map(id, objects)))
        inner = [x for item in objects if type(item) is list for x in item[:1]]
        arrays = [x for x in (*objects, *inner) if isinstance(x, np.ndarray)]
        found.update(id(x.base) for x in arrays)
        is_stand_in = not all(x.flags.writeable for x in arrays)
        if not found.isdisjoint(nest.heap.stand_ins):
            raise Refusal(Reason.ESCAPE, "a container of states from an earlier iteration")
        if is_stand_in or not found.isdisjoint(cells.shared_ids(nest)):
            raise Refusal(Reason.ESCAPE, "a container that was computed once for many iterations")

    def _merged(self, value: LaneChoice, axes: Axes) -> Maker:
        nest, parts, places = self.nest, [], []
        for k, part in branches.partition(nest, value.selector, branches.MAX_OPTIONS):
            with nest.at(part):
                parts.append(self.each(value.options[k]))
            places.append(ax.flat(part.position(axes), part.axes))
        return makers.Picked(parts, np.argsort(np.concatenate(places)).tolist())

    def _tensors(self, view: View, axes: Axes) -> Maker:
        """Lanes that hold the same tensor get the same object, even in separate recipes."""
        nest, buffer, space = self.nest, view.buffer, self.nest.space
        if view.entries is not None:
            return self._rows(view, axes)
        lanes = memory.access_of(view, space).entries[: len(buffer.axes)]
        numbers = ax.flat(ax.ravel(lanes, ax.sizes(buffer.axes)), axes)
        parts, places = self._buffers.get(buffer) or ([], np.full(ax.volume(buffer.axes), -1))
        if len(new := np.unique(numbers[places[numbers] < 0])):
            own, first = buffer.space, places.max() + 1
            places[new] = first + np.arange(len(new))
            if len(new) < own.size:
                own = own.where(Table((places >= first).reshape(ax.sizes(own.axes)), own.axes))
            with nest.at(own.at_time_of(space)):
                parts = [*parts, self._rows(View(buffer), own.axes)]
            self._buffers[buffer] = parts, places
        return makers.Picked(parts, places[numbers].tolist())

    def _narrowed(self, value: Ragged, axes: Axes) -> Maker:
        nest = self.nest
        for d, extent in enumerate(value.extents):
            value = extents.compact(nest, value, d) if extent else value
        shapes = host.unpack(extents.shape(nest, value), axes)
        return makers.Narrowed(self._rows(value.view, axes), shapes)
