"""What leaves a nest beside its writes: variables that are read later, and items of lists."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from fxfuse._base import cost, internals
from fxfuse._base.refusals import Reason, Refusal
from fxfuse._deferred import stacked_items
from fxfuse._deferred.stacked_items import StackedItems
from fxfuse._lanes import axes as ax
from fxfuse._lanes import terms
from fxfuse._lanes.axes import Axes
from fxfuse._lanes.terms import Access, Term
from fxfuse._lift.library.ragged import ragged_layout
from fxfuse._lift.sites import makers
from fxfuse._lift.sites.items import Items
from fxfuse._lift.sites.makers import Maker
from fxfuse._lift.state import branches, host, layouts, lists, memory, sequences, values
from fxfuse._lift.state.nest import Nest
from fxfuse._lift.state.values import UNBOUND, Buffer, LaneList, Value, View

#: Stores an object in another: it sets a variable, an item or an attribute, or extends a list.
Deliver: TypeAlias = Callable[[Any, Any], None]


class Export(NamedTuple):
    """`deliver(objects[target], what the maker describes)`."""

    maker: Maker
    deliver: Deliver
    target: int


class LastItem(NamedTuple):
    """The export `variable`, or its `part` if it is a tuple, is the last of the export `items`."""

    items: int
    variable: int
    part: int | None

    def link(self, made: Sequence[Any]) -> None:
        """Lets the stack pass through the variable, as `autograd.grad` or a hook would see."""
        stacked, last = made[self.items], made[self.variable]
        stacked = stacked[0] if stacked_items.are_in(stacked) else stacked
        if type(stacked) is StackedItems:
            stacked.end_with(last if self.part is None else last[self.part])


class Fate(NamedTuple):
    """What the rest of its function does with a list."""

    #: It only appends to it and passes it whole to calls such as `stack`.
    only_consumed: bool = False
    #: It does so just once, before any tensor can be changed.
    consumed_next: bool = False
    #: It reads no item but the last, so the others need not exist.
    last_only: bool = False


class Exports:
    """`terms` are the results that the graph has to return."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self.terms: list[Term] = []
        self.listed: list[Export] = []
        #: For each term: the variable that it is for, and its number of lane axes.
        self.labels: list[tuple[str, int]] = []
        #: The numbers of the results that are handed out as a tensor for each lane.
        self.split: list[int] = []
        #: Whether the nest holds several loops, which could each be lifted on their own.
        self.spans_loops = False
        self.last_items: list[LastItem] = []
        self._stacks: dict[Buffer, int] = {}
        self._new_lists: list[LaneList] = []
        #: The ids of the user's lists that may get a placeholder, or only their last item.
        self._abridged: set[int] = set()
        self._name = ""
        self._claimed: set[Buffer] = set()
        self.lanes = Items(nest, self._rows)

    def _result(self, term: Term) -> int:
        self.terms.append(term)
        self.labels.append((self._name, len(term.axes)))
        return len(self.terms) - 1

    def check_rows(self) -> None:
        """Apart, loops let a gradient pass through the items between them, as a hook would see."""
        trained = {k for k, term in enumerate(self.terms) if term.needs_grad}
        if self.spans_loops and len(trained) > 1 and not trained.isdisjoint(self.split):
            raise Refusal(Reason.ESCAPE, "a list outlives the loops that read it")

    def are_bypassed(self) -> bool:
        """Whether another result is computed from a tensor that leaves, but goes around it."""
        stored = [x for buffer in self.nest.buffers.values() for _, x, _ in buffer.stores]
        trained = sum(term.needs_grad for term in (*self.terms, *stored))
        # A view of one of the user's tensors is not among the terms.
        return any(trained > (buffer.outside is None) for buffer in self.lanes.used)

    def check_paths(self, is_watched: bool) -> None:
        """In eager, a gradient passes through each tensor from which another result is computed.

        Apart, the loops of a region see to that. One loop cannot, and is left if that `is_watched`.
        """
        is_between = self.spans_loops and any(x.space is self.nest.root for x in self.lanes.used)
        if (is_watched or is_between) and self.are_bypassed():
            raise Refusal(Reason.ESCAPE, "another result's gradient passes through it")

    def check_lists(self) -> None:
        """A new list that also leaves within another object would become two.

        And after `self.kept = rows` in the loop, the `Fate` of `rows` misses some of its readers.
        """
        is_doubled = any(made.real is not None for made in self._new_lists)
        if is_doubled or not self._abridged.isdisjoint(self.lanes.leaving):
            raise Refusal(Reason.ESCAPE, "a list is also held by another object")

    def _claim(self, buffer: Buffer, lasts: bool = True) -> bool:
        """Makes sure that no two exports should share memory. True if it may be the user's."""
        related = values.related(buffer)
        own = {b for b in related if b.outside is None and not b.borrowed}
        if lasts:
            if not self._claimed.isdisjoint(own):
                raise Refusal(Reason.ESCAPE, "two results share memory")
            self._claimed |= own
        return any(b.outside is not None or b.borrowed for b in related)

    def variable(self, name: str, value: Value, deliver: Deliver, target: int) -> None:
        """Exports one value to the object with this index."""
        self._name = name
        self.listed.append(Export(self._maker(value), deliver, target))
        for path, part in enumerate(value) if type(value) is tuple else [(None, value)]:
            if type(part) is View and self._is_last_item(part):
                self.last_items.append(
                    LastItem(self._stacks[part.buffer], len(self.listed) - 1, path)
                )

    def _is_last_item(self, view: View) -> bool:
        """Whether a gradient should pass through this tensor on its way from a stacked list."""
        buffer = view.buffer
        if buffer not in self._stacks or view.entries is not None or not buffer.term.needs_grad:
            return False
        lanes = memory.access_of(view, self.nest.space).entries[: len(buffer.axes)]
        return all(x == axis.size - 1 for x, axis in zip(lanes, buffer.axes, strict=True))

    def _maker(self, value: Value) -> Maker:
        nest, value = self.nest, branches.pick(self.nest, value)
        if value is UNBOUND or host.is_constant(value):
            return makers.Constant(value)
        if isinstance(value, tuple) and not values.is_ordinary(value):
            return makers.TupleOf(type(value), [self._maker(item) for item in value])
        if type(value) is values.Position and type(value.value) is View and nest.masks_branches:
            return makers.Number(self._result(memory.read(nest, value.value)))
        if type(value) is LaneList:
            value = lists.reified(nest, value)
        if type(value) is values.Ragged or (type(value) is View and self.lanes.has_left(value)):
            return makers.Only(self.lanes.each(value))
        if type(value) is not View:
            if not values.is_ordinary(value):
                raise Refusal(Reason.ESCAPE, "an iterator or a function outlives the loop")
            if (
                isinstance(value, list | dict | set | tuple | np.ndarray | torch.nn.Module)
                or id(value) in nest.heap.made
            ):
                self.lanes.let_out([value])
            return makers.Existing(nest.object_index(value))
        if value.buffer.outside is not None and value.entries is None:
            return makers.Existing(nest.object_index(value.buffer.outside))
        if self.spans_loops and value.buffer.space is nest.root:
            self.lanes.note_tensor(value)
        if value.buffer.outside is not None:
            source = self.lanes.viewed(value.buffer.outside)
            return makers.ViewOf(source, _for_these_values(memory.access_of(value, nest.space)))
        if self._claim(value.buffer):
            raise Refusal(Reason.ESCAPE, "a result may share memory with an input")
        return self._laid_out(makers.Result(self._result(memory.read(nest, value))), value)

    def _laid_out(self, maker: Maker, view: View) -> Maker:
        order = layouts.unusual_order(self.nest, view)
        return maker if order is None else makers.Permuted(maker, order)

    def items(self, name: str, made: LaneList, target: list[Value], fate: Fate) -> None:
        """Exports what was appended to a real list."""
        if made.entries or made.items:
            maker = self._last(name, made) if fate.last_only else self._appended(name, made, fate)
            self._extend(target, maker, makers.extend, fate)

    def first_items(self, name: str, made: LaneList, target: list[Value], fate: Fate) -> None:
        """Exports what was inserted, one item before the other, at the front of a real list."""
        nest = self.nest
        if made.entries or made.items:
            items = sequences.reversed_items(nest, sequences.series(nest, made))
            maker = self._appended(name, sequences.as_list(nest, items), fate)
            self._extend(target, maker, functools.partial(makers.extend, front=True), fate)

    def _extend(self, target: list[Value], maker: Maker, deliver: Deliver, fate: Fate) -> None:
        if fate.only_consumed or fate.last_only:
            self._abridged.add(id(target))
        self.listed.append(Export(maker, deliver, self.nest.object_index(target)))

    def _last(self, name: str, made: LaneList) -> Maker:
        """A list of all items would send its gradients through the graph in a pass of their own."""
        nest, self._name = self.nest, name
        return self.lanes.each(sequences.reversed_items(nest, sequences.series(nest, made)).item(0))

    def _appended(self, name: str, made: LaneList, fate: Fate) -> Maker:
        nest, self._name = self.nest, name
        if fate.only_consumed and ragged_layout.holds_ragged(made):
            return self._ragged(made, fate.consumed_next)
        space, axes, item, _ = sequences.spread_out(nest, made)
        with nest.at(space):
            if fate.only_consumed and not values.is_host(item):
                with contextlib.suppress(host.LanesDiverge):
                    if memory.is_tensor(nest, item):
                        view = memory.view_of(nest, item)
                        stacked = self._stacked(view, axes, fate.consumed_next)
                        is_last = layouts.is_channels_last(nest, view)
                        return makers.ChannelsLast(stacked) if is_last else stacked
            return self.lanes.each(item, axes)

    def _rows(self, view: View, axes: Axes) -> Maker:
        # Further lanes of a buffer share nothing with those that have left.
        if not self.lanes.has_left(view) and self._claim(view.buffer):
            raise Refusal(Reason.ESCAPE)
        self.lanes.note_tensor(view)
        term = memory.read(self.nest, view)
        if ax.volume(axes) == 1:
            term = self.nest.selector.lanes(term, dict.fromkeys(term.axes, 0))
            return makers.TupleOf(list, [self._laid_out(makers.Result(self._result(term)), view)])
        if not _one_each(self.nest, view):
            raise Refusal(Reason.ESCAPE, "one tensor is appended several times")
        self.split.append(self._result(terms.broadcast(term, axes, term.shape)))
        self.nest.estimate.hand_out(ax.volume(axes), term.needs_grad)
        return self._laid_out(makers.Rows(self.split[-1]), view)

    def _stacked(
        self, view: View, axes: Axes, consumed_next: bool
    ) -> makers.Stacked | makers.Slices:
        nest, buffer = self.nest, view.buffer
        is_borrowed = self._claim(buffer, not consumed_next)
        access = memory.access_of(view, nest.space)
        if buffer.outside is not None and not (consumed_next and _follows_data(access)):
            # `as_strided` spreads a gradient over the elements that lie in one place.
            are_views = not (buffer.term.needs_grad and internals.may_overlap(buffer.outside))
            slices = self._slices(buffer.outside, access, axes, view.shape)
            return slices._replace(are_views=are_views)
        term = terms.broadcast(memory.read(nest, view), axes, view.shape)
        if is_borrowed and not consumed_next:
            raise Refusal(Reason.ESCAPE)
        inner = term.args[0] if type(term.op) is terms.Reshape else term
        if consumed_next and type(inner.op) is terms.Take and not _follows_data(inner.op.access):
            for unchanged, leaf in nest.leaves.items():
                if inner.args[0] is leaf and type(leaf.op) is terms.Input and not unchanged.stores:
                    return self._slices(leaf.op.value, inner.op.access, axes, term.shape)
        if view.entries is None and view.lanes is None and axes == buffer.axes:
            self._stacks[buffer] = len(self.listed)
        return makers.Stacked(self._result(term), axes)

    def new_list(
        self, name: str, made: LaneList, fate: Fate, deliver: Deliver, target: int
    ) -> None:
        """Exports a list that the nest made."""
        self._new_lists.append(made)
        is_empty = not made.entries and not made.items
        items = makers.Constant([]) if is_empty else self._appended(name, made, fate)
        self.listed.append(Export(makers.ListOf(items), deliver, target))

    def _ragged(self, made: LaneList, consumed_next: bool) -> Maker:
        nest, found = self.nest, [*made.items, *(entry.value for entry in made.entries)]
        own = next(value.extents for value in found if type(value) is values.Ragged)
        dim = next(d for d, extent in enumerate(own) if extent)
        lengths = ragged_layout.each_item(
            nest, made, lambda e: e._replace(value=ragged_layout.length(nest, e.value, dim)[1])
        )
        space, axes, length, _ = sequences.spread_out(nest, lengths)
        sizes = host.unpack(space.resolve(length), axes)
        space, axes, item, _ = sequences.spread_out(nest, ragged_layout.slices(nest, made, dim))
        with nest.at(space):
            slices = self._stacked(memory.view_of(nest, item), axes, consumed_next)
        return makers.Uneven(slices, dim, sizes)

    def _slices(
        self, source: torch.Tensor, access: Access, axes: Axes, shape: tuple[int, ...]
    ) -> makers.Slices:
        size, count = math.prod(shape) * source.itemsize, ax.volume(axes)
        for entry in access.entries:
            if type(entry) is ax.Affine and len(entry.axes) > 1 and self.nest.options.weighs_costs:
                if not cost.pays_to_unfold(size, ax.volume(ax.without(entry.axes, axes)), count):
                    raise Refusal(Reason.LARGE)
        return makers.Slices(self.nest.object_index(source), _for_these_values(access), axes, shape)


def _one_each(nest: Nest, view: View) -> bool:
    """Whether every lane has a buffer of its own."""
    lanes = memory.access_of(view, nest.space).entries[: len(view.buffer.axes)]
    numbers = ax.flat(ax.ravel(lanes, ax.sizes(view.buffer.axes)), nest.space.axes)
    return len(np.unique(numbers)) == nest.space.size


def _follows_data(access: Access) -> bool:
    """Whether the graph had better gather these slices, so that a replay can bring others."""
    return any(map(ax.is_unread, access.entries))


def _for_these_values(access: Access) -> Access:
    """A maker keeps the tables of this call, so a replay has to find the same."""
    for entry in access.entries:
        ax.spread(entry, ax.axes_of(entry))
    return access
