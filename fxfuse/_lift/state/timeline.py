"""Puts the heap's stores in the loop's order, to find the ones that each lane of a load sees.

The statements are captured one after another, each for all lanes. In

    for i in range(n):
        last[key[i]] = x[i]
        y[i] = last[other[i]]

the load in lane i must see the stores of lanes up to i, and none of the later ones.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fxfuse._lanes import axes as ax
from fxfuse._lanes import dependence
from fxfuse._lanes.axes import Array, Axes, Table
from fxfuse._lanes.space import Space
from fxfuse._lift.state import branches, host, values
from fxfuse._lift.state.heap import ITEM, Address, Cell, Heap, Load, Question, Store
from fxfuse._lift.state.values import Value


def ids(heap: Heap, owner: Value) -> list[int]:
    """The id of each object in a host value."""
    if type(owner) is not Table:
        return [id(owner)]
    if owner not in heap.ids:
        heap.ids[owner] = list(map(id, host.distinct(owner)))
    return heap.ids[owner]


def id_set(heap: Heap, owner: Value) -> frozenset[int]:
    """The same as a set."""
    if type(owner) is not Table:
        return frozenset([id(owner)])
    if owner not in heap.id_sets:
        heap.id_sets[owner] = frozenset(ids(heap, owner))
    return heap.id_sets[owner]


def may_meet(heap: Heap, first: Cell, second: Cell, by_key: bool = True) -> bool:
    """False if no lane of one cell can be the same as any lane of the other."""
    if first.name != second.name:
        return False
    if by_key and type(first.key) is type(second.key) is str and first.key != second.key:
        return False
    return first.owner is second.owner or not id_set(heap, first.owner).isdisjoint(
        id_set(heap, second.owner)
    )


def is_same(heap: Heap, space: Space, first: Cell, second: Cell) -> bool:
    """Whether two cells, both valid in the space, are the same in each of its lanes."""
    if first.name != second.name:
        return False
    if first.owner is not second.owner:
        a, b = space.resolve(first.owner), space.resolve(second.owner)
        if ax.axes_of(a) != ax.axes_of(b) or ids(heap, a) != ids(heap, b):
            return False
    if first.key is second.key:
        return True
    a, b = values.move(first.key, space.resolve), values.move(second.key, space.resolve)
    axes = host.axes_in((a, b))
    a, b = host.unpack(a, axes), host.unpack(b, axes)
    # As in a dict, the hashes come first: two tensors with equal values are different keys.
    return list(map(hash, a)) == list(map(hash, b)) and bool(a == b)


def addresses(space: Space, cell: Cell) -> tuple[list[Address], Axes]:
    """The cell in each lane of the returned axes."""
    owner, key = space.resolve(cell.owner), values.move(cell.key, space.resolve)
    axes = ax.union([ax.axes_of(owner), host.axes_in(key)])
    owners, keys = host.unpack(owner, axes), host.unpack(key, axes)
    if cell.name == ITEM and type(owners[0]) is list and min(keys) < 0:
        keys = [k + len(o) * (k < 0) for o, k in zip(owners, keys, strict=True)]
    return [(id(o), cell.name, k) for o, k in zip(owners, keys, strict=True)], axes


def numbered(events: Sequence[Store | Load], by_key: bool = True) -> list[Array]:
    """A number for the cell in each lane of each event. All of the cells have one name."""
    if not by_key or all(event.cell.key is None for event in events):
        return _numbered_by_owner(events)
    if all(
        host.is_ints(x.cell.key) and type(host.sample(x.cell.owner)) is not list for x in events
    ):
        keys = [ax.flat(host.as_ints(x.space.resolve(x.cell.key)), x.space.axes) for x in events]
        ranks, count = _renumbered(keys), sum(map(len, keys))
        pairs = zip(_numbered_by_owner(events), ranks, strict=True)
        return _renumbered([owners * count + key for owners, key in pairs])
    numbers: dict[Address, int] = {}
    found = []
    for event in events:
        listed, axes = addresses(event.space, event.cell)
        data = np.array([numbers.setdefault(address, len(numbers)) for address in listed])
        found.append(ax.flat(ax.table(data, axes), event.space.axes))
    return found


def _numbered_by_owner(events: Sequence[Store | Load]) -> list[Array]:
    found = []
    for event in events:
        owner, space = event.cell.owner, event.space
        own = np.fromiter(map(id, host.distinct(owner)), np.int64)
        found.append(ax.flat(space.resolve(ax.table(own, ax.axes_of(owner))), space.axes))
    return _renumbered(found)


def _renumbered(groups: Sequence[Array]) -> list[Array]:
    """Small numbers that are equal where these are."""
    numbers = np.unique(np.concatenate(groups), return_inverse=True)[1]
    ends = list(itertools.accumulate(map(len, groups)))
    return [numbers[end - len(group) : end] for group, end in zip(groups, ends, strict=True)]


def moments(events: Sequence[tuple[Space, int]]) -> list[Array]:
    """When each lane of each statement runs."""
    pairs = zip(dependence.times(events), events, strict=True)
    return [ax.flat(time, space.axes) for time, (space, _) in pairs]


def origins(spaces: Sequence[Space]) -> tuple[Array, Array]:
    """For all lanes of each space in turn: the number of the space, and that of the lane."""
    sizes = [space.size for space in spaces]
    return np.arange(len(sizes)).repeat(sizes), np.concatenate(list(map(np.arange, sizes)))


class Timeline(NamedTuple):
    """All lanes of some stores, sorted by cell and then by time, as a store and a lane of it.

    Each lane of the load comes after the entries from `begin` up to `end`, which are for its cell.
    """

    stores: Sequence[Store]
    makers: Array
    lanes: Array
    begin: Array
    end: Array

    @staticmethod
    def of(stores: Sequence[Store], load: Load, within: Space | None = None) -> Timeline:
        """With `within`, each lane of that enclosing space has cells of its own."""
        events: list[Store | Load] = [*stores, load]
        cells = np.concatenate(numbered(events, load.question is not Question.KEYS))
        if within is not None and within.axes:
            owners = [ax.flat(e.space.position(within.axes), e.space.axes) for e in events]
            cells = cells * within.size + np.concatenate(owners)
        times = np.concatenate(moments([(event.space, event.tick) for event in events]))
        order = np.lexsort((times, cells))
        count = len(order) - load.space.size
        is_store = order < count
        end = np.empty(load.space.size, np.int64)
        end[order[~is_store] - count] = np.cumsum(is_store)[~is_store]
        order = order[is_store]
        makers, lanes = origins([store.space for store in stores])
        begin = np.searchsorted(cells[order], cells[count:])
        return Timeline(stores, makers[order], lanes[order], begin, end)

    @property
    def latest(self) -> Array:
        """For each lane of the load, the number of the last store before it, or -1."""
        return np.where(self.end > self.begin, self.makers[self.end - 1], -1)

    def value(self, space: Space, places: Array, over: Axes) -> Value:
        """The values of the entries at these places, one for each lane of `over`."""
        sources = [Supply(store.space, store.value, store.space.axes) for store in self.stores]
        return gathered(space, sources, self.makers[places], self.lanes[places], over)


class Supply(NamedTuple):
    """A value of a space, whose lanes are numbered along `axes`."""

    space: Space
    value: Value
    axes: Axes

    def at(self, space: Space, lanes: Array, over: Axes) -> Value:
        """The value from these lanes, one for each lane of `over`."""
        numbers = ax.compress(lanes, over[0]) if len(over) == 1 else ax.table(lanes, over)
        mapping = ax.unravel(numbers, self.axes)
        return values.move(
            self.value, lambda x: space.resolve(ax.substitute(self.space.resolve(x), mapping))
        )


def gathered(
    space: Space, sources: Sequence[Supply], makers: Array, lanes: Array, over: Axes
) -> Value:
    """For each lane of `over`, the value that one of the sources has in one of its lanes."""
    present, selector = np.unique(makers, return_inverse=True)
    options = [
        sources[k].at(space, np.where(makers == k, lanes, 0), over) for k in present.tolist()
    ]
    return options[0] if len(options) == 1 else branches.mix(ax.table(selector, over), options)
