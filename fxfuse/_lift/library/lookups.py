"""Items and attributes through which iterations look up the tensors that earlier ones have stored.

In `pose.append(pose[parent[k]] @ local[k])`, or in `node.h = f(node.parent.h)`, the tensor may come
from any earlier iteration. So each such cell is given a row of an imaginary tensor. A store is
logged for its row too, and a load is left open. That is an exchange, which `levels` solves.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fxfuse._base import internals
from fxfuse._base.refusals import NO_LOAD, Reason, Refusal
from fxfuse._lanes import axes as ax
from fxfuse._lanes import batching, terms
from fxfuse._lanes.axes import Array, Axis, Ints
from fxfuse._lanes.dependence import AccessMode, Event
from fxfuse._lanes.terms import Term
from fxfuse._lift.library import mappings
from fxfuse._lift.primitives import indices
from fxfuse._lift.state import branches, cells, host, lists, lookup, memory, peeks, timeline, values
from fxfuse._lift.state.heap import ITEM, Cell
from fxfuse._lift.state.nest import Nest
from fxfuse._lift.state.values import Buffer, Value, View
from fxfuse._ops.probe import TensorType

#: More rows than any nest has cells. Only those that are used take memory.
_CAPACITY = 1 << 24
_UNEVEN = "the items of a container"


class Kind(NamedTuple):
    """The type of a tensor, or of a tuple of them."""

    is_tuple: bool
    types: tuple[TensorType, ...]


def _parts(item: Any) -> Sequence[Any]:
    return item if type(item) is tuple else [item]


def _kind(item: Any) -> Kind | None:
    parts = _parts(item)
    if not parts or not all(type(x) is View or type(x) in internals.PLAIN_TENSORS for x in parts):
        return None
    types = [TensorType(tuple(x.shape), x.dtype, x.device) for x in parts]
    return Kind(type(item) is tuple, tuple(types))


class Lookup:
    """Some cells that hold one `kind` of value. A subclass says which cells those are."""

    def __init__(self, nest: Nest, kind: Kind | None = None) -> None:
        self.nest, self.kind = nest, kind
        #: The row for each key, and for each row the item that was there before the nest.
        self._rows: dict[Any, int] = {}
        self._firsts: list[Any] = [None]
        self._tables: dict[Kind, list[Buffer]] = {}
        #: How many stores have been logged, and the kind of one that did not fit.
        self.stores = 0
        self._misfit: Kind | None = None
        self._has_changed_kind = False

    @property
    def tables(self) -> list[Buffer]:
        """The imaginary tensors."""
        return [table for own in self._tables.values() for table in own]

    def numbered(self, keys: Sequence[Any], items: Sequence[Any], axes: ax.Axes) -> Ints:
        """The rows for some keys, one in each lane. Each has its item from before the nest."""
        for key, item in zip(keys, items, strict=True):
            if self._rows.setdefault(key, len(self._firsts)) == len(self._firsts):
                self._firsts.append(item)
        if len(self._firsts) > _CAPACITY:
            raise Refusal(Reason.DEPENDENCE, "too many elements to compare")
        return ax.table(np.array(list(map(self._rows.__getitem__, keys))), axes)

    def _places(self, rows: Ints) -> list[View]:
        nest, kind = self.nest, self.kind
        assert kind is not None
        if kind not in self._tables:
            whole = [x._replace(shape=(_CAPACITY, *x.shape)) for x in kind.types]
            self._tables[kind] = [Buffer(terms.placeholder((), x, False), nest.root) for x in whole]
            for k, table in enumerate(self._tables[kind]):
                nest.first_rows[table] = functools.partial(self._first_rows, kind, k)
        # From here on, every store to a tensor is logged.
        nest.change(nest, "exchanging", {**nest.exchanging, NO_LOAD: False})
        dims = [tuple(map(Axis, x.shape)) for x in kind.types]
        pairs = zip(self._tables[kind], dims, strict=True)
        return [View(x, (rows, *(dim.counter for dim in own)), own) for x, own in pairs]

    def read(self, rows: Ints, unchanged: Callable[[], Value]) -> Value:
        """What these rows hold. A tensor of another kind is none that the loop has stored."""
        listed = ax.flat(rows, axes := ax.axes_of(rows)).tolist()
        kinds = [_kind(self._firsts[row]) for row in listed]
        if (kind := self.kind or next(filter(None, kinds), None)) is None:
            return unchanged()
        self.kind, is_open = kind, ax.table(np.array([x in (None, kind) for x in kinds]), axes)
        return branches.each(self.nest, is_open, lambda k: self.open(rows) if k else unchanged())

    def open(self, rows: Ints) -> Value:
        """A load that is left open."""
        nest, found = self.nest, list[Value]()
        for place in self._places(nest.space.resolve(rows)):
            term = memory.open_load(nest, place, nest.tick(), place.buffer.term.is_differentiable)
            found.append(item := memory.fresh(nest, term))
            # It is only a copy of the item.
            item.buffer.frozen = item.buffer.borrowed = True
        return tuple(found) if self.kind and self.kind.is_tuple else found[0]

    def write(self, rows: Ints, value: Value) -> bool:
        """Logs a store, unless the value is of another kind."""
        nest, value = self.nest, values.settled(branches.pick(self.nest, value))
        views = [memory.view_of(nest, x) if memory.is_tensor(nest, x) else x for x in _parts(value)]
        kind = _kind(tuple(views) if type(value) is tuple else views[0])
        self.kind = self.kind or kind
        if kind is None or kind != self.kind:
            self._misfit = kind
            return False
        nest.change(self, "stores", self.stores + 1)
        for place, view in zip(self._places(rows), views, strict=True):
            assert type(view) is View
            nest.change(view.buffer, "frozen", True)
            term = terms.broadcast(memory.passed_on(nest, view), nest.space.axes, view.shape)
            access = memory.access_of(place, nest.space)
            event = Event(AccessMode.ASSIGN, access, nest.space, nest.tick())
            memory.exchange(nest, place, event, term)
        return True

    def learn(self) -> bool:
        """True if the pass that has ended took the wrong item for a model of those stored."""
        if self._misfit is None or self._has_changed_kind:
            return False
        self.kind, self._has_changed_kind = self._misfit, True
        return True

    def _changes(self) -> int:
        """How many statements of the nest have changed the cells."""
        return self.stores

    def _first_rows(self, kind: Kind, part: int, rows: Array) -> Term:
        """One part of the items that are read before the nest stores any. Row 0 is a filler."""
        if self._changes() != self.stores:
            raise Refusal(Reason.RECURRENCE, "a container also changes in another way")
        items = [self._firsts[row] for row in rows[1:].tolist()]
        if any(_kind(item) != kind for item in items):
            raise Refusal(Reason.IRREGULAR, _UNEVEN)
        pieces = [batching.filled_lanes(1, kind.types[part])]
        if tensors := [_parts(item)[part] for item in items]:
            self.nest.stacks(tensors)
            pieces.append(terms.members(tensors, Axis(len(tensors))))
            pieces[-1].needs_grad = any(terms.tensor(x).needs_grad for x in tensors)
        joined = terms.concatenate(pieces)
        return terms.absorb(joined, joined.axes)


class Items(Lookup):
    """The items of one of the user's lists or dicts."""

    def __init__(self, nest: Nest, owner: Any, kind: Kind) -> None:
        super().__init__(nest, kind)
        self.owner, self.key = owner, id(owner)

    @staticmethod
    def of(nest: Nest, owner: Any) -> Items | None:
        """None unless the container is real and holds a tensor."""
        if type(owner) not in (list, dict) or id(owner) in nest.heap.made:
            return None
        lists.note_read(nest, owner)
        items = list(owner.values()) if type(owner) is dict else owner
        kind = next(filter(None, map(_kind, reversed(items))), None)
        return kind and Items(nest, owner, kind)

    def rows(self, index: Value) -> Ints:
        """The row of `owner[index]` in each lane."""
        nest, owner = self.nest, self.owner
        if type(owner) is dict:
            key = mappings.key_of(nest, index)
        elif ax.bounds(key := indices.integer(nest, index))[0] < 0:
            key = peeks.from_the_front(nest, key, peeks.length(nest, owner))
        key = values.move(key, nest.space.resolve)
        keys = host.unpack(key, axes := host.axes_in(key))
        if type(owner) is dict:
            return self.numbered(keys, list(map(owner.get, keys)), axes)
        return self.numbered(keys, [owner[k] if 0 <= k < len(owner) else None for k in keys], axes)

    def append(self, value: Value) -> None:
        """Logs the store of an item that is about to be appended."""
        self.write(self.rows(peeks.length(self.nest, self.owner)), value)

    def _changes(self) -> int:
        tail, cell = self.nest.heap.tails.get(self.key), Cell(self.owner, ITEM)
        appends = len(tail.items + tail.entries) if tail else 0
        return len(cells.stores_to(self.nest, cell, by_key=False, inserts=True)) + appends


class Fields(Lookup):
    """The attributes with one name, of any objects."""

    def __init__(self, nest: Nest, name: str) -> None:
        super().__init__(nest)
        self.key = name

    def rows(self, owner: Value) -> Ints:
        """The row of the attribute in each lane."""
        owner = self.nest.space.resolve(owner)
        owners = host.unpack(owner, axes := ax.axes_of(owner))
        items = [lookup.stored(x, self.key) for x in owners]
        return self.numbered(list(map(id, owners)), items, axes)

    def _changes(self) -> int:
        heap = self.nest.heap
        cells = [store.cell for store in heap.stores if store.cell.name == self.key]
        return sum(not self._rows.keys().isdisjoint(timeline.ids(heap, x.owner)) for x in cells)
