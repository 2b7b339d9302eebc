"""Lists. An append is noted with its lanes and its time; the items are put in order when read.

A list that stays in the lanes that made it is a `LaneList`. Any other is a real list in each lane,
whose appends and items are stores in the heap.
"""

from __future__ import annotations

import functools
import hashlib
import marshal
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from fxfuse._base.refusals import ReadsState, Reason, Refusal
from fxfuse._deferred import stacked_items
from fxfuse._lanes import axes as ax
from fxfuse._lanes import dependence
from fxfuse._lanes.axes import Array, Axes, Ints, Table
from fxfuse._lanes.space import Space
from fxfuse._lift.state import branches, cells, host, timeline, values
from fxfuse._lift.state.heap import END, ITEM, Cell, OpenLoop, Question, Store
from fxfuse._lift.state.nest import Nest
from fxfuse._lift.state.read_log import NUMBERS
from fxfuse._lift.state.timeline import Timeline
from fxfuse._lift.state.values import (
    Append,
    Carried,
    LaneChoice,
    LaneIterable,
    LaneList,
    Value,
    View,
)
from fxfuse._ops.spellings import Function

#: Fewer views than this are simply captured one by one.
MIN_SPACED = 4


def note_read(nest: Nest, value: Value) -> None:
    """Prepares for lists or dicts to be read through the heap."""
    items = host.distinct(value)
    if nest.read_log.can_replay:
        unkeyed = [x for x in items if _is_left_out(x, nest)]
        nest.read_log.can_replay = all(is_logged(x, nest) for x in unkeyed)
    if stacked_items.exist():
        for item in filter(stacked_items.are_in, items):
            stacked_items.expand(item)


def _is_left_out(value: Any, nest: Nest) -> bool:
    """Whether the value is a list that has items, and the key does not hold them."""
    return type(value) is list and bool(value) and nest.objects.is_unkeyed(value)


def is_logged(value: Value, nest: Nest) -> TypeGuard[list[Any]]:
    """Whether the value is a list of numbers of one type that `look_up` can read."""
    if not nest.read_log.can_replay or type(value) is not list or value not in nest.objects:
        return False
    return len(kinds := set(map(type, value))) == 1 and kinds <= NUMBERS


def _read_again(function: Function, items: list[Any], key: Array | float) -> Array:
    keys = np.asarray(key)
    if keys.dtype.kind == "f" and np.isnan(keys).any():
        # A list finds a NaN by its identity, which an array does not keep.
        raise Refusal(Reason.IRREGULAR)
    return np.array([function(items, key) for key in keys.ravel().tolist()]).reshape(keys.shape)


def look_up(nest: Nest, function: Function, items: list[Any], key: Value) -> Value:
    """function(items, key) for a list of numbers and a numeric key, read through the read log."""
    key = nest.space.resolve(key)
    seen = Table(ax.peek(key), key.axes) if type(key) is Table else key
    result = host.lanewise(nest.space, function, items, seen)
    again = functools.partial(_read_again, function)
    nest.read_log.note(again, nest.object_index(items), [(key, ax.axes_of(key))], result)
    return result


def _digest(objects: Sequence[Any], places: Sequence[int]) -> bytes:
    return hashlib.blake2b(marshal.dumps([objects[k] for k in places], 2)).digest()


def _pin(nest: Nest, owner: Value) -> None:
    """`look_up` follows one list. Where each lane has its own, a replay needs the same numbers."""
    objects = nest.objects
    places = sorted({objects.add(x) for x in host.distinct(owner) if _is_left_out(x, nest)})
    if places:
        before = _digest(objects.items, places)
        nest.read_log.note_step(lambda now, _: np.array(_digest(now, places) == before), True)


def younger_loops(nest: Nest, target: LaneList) -> list[OpenLoop]:
    """The open loops that began after the list was made, from the outermost."""
    return [x for x in nest.heap.loops if len(x.space.levels) > len(target.space.levels)]


def _loop_start(nest: Nest, target: LaneList) -> int | None:
    """When the outermost open loop began that is younger than the list."""
    levels, known = nest.space.levels, len(target.space.levels)
    return levels[known].start if len(levels) > known else None


def tail_of(nest: Nest, owner: Value) -> LaneList | None:
    """The `LaneList` that takes a list's appends, unless they go to the heap."""
    if type(owner) is LaneList:
        return owner
    if type(owner) is not list or id(owner) in nest.heap.made:
        return None
    if id(owner) not in nest.heap.tails:
        nest.heap.tails[id(owner)] = LaneList(nest.root, (), base=owner)
    return nest.heap.tails[id(owner)]


def append(nest: Nest, owner: Value, value: Value) -> None:
    """`owner.append(value)`."""
    owner = host.one_type(nest.space, branches.pick(nest, owner))
    if type(owner) is Table and len(set(timeline.ids(nest.heap, owner))) == 1:
        owner = host.uniform(nest.space, owner)
    target = tail_of(nest, owner)
    if type(value) is values.Position and type(value.value) is values.View:
        raise ReadsState
    if type(value) is Carried:
        # The loop has to see what becomes of `offsets[-1] + n` before it can know its value.
        value.carry.needed = nest.incomplete = True
    if target is None:
        cells.store(nest, Cell(owner, END), kept(nest, values.settled(value)))
        return
    if target.base is not None:
        nest.lists[id(target.base)] = target, target.base
    _check_growth(nest, target)
    if nest.space is target.space and not target.entries:
        nest.change(target, "items", (*target.items, value))
    else:
        made = Append(nest.space, nest.tick(), kept(nest, value))
        nest.change(target, "entries", (*target.entries, made))


def _check_growth(nest: Nest, target: LaneList) -> None:
    if target.frozen or not nest.space.within(target.space):
        raise Refusal(Reason.IRREGULAR, "a list outlives its branch or iteration")
    start = _loop_start(nest, target)
    if start is not None and target.last_read > start:
        raise Refusal(Reason.RECURRENCE, "a list is read as a whole while it grows")


def prepend(nest: Nest, target: LaneList, value: Value) -> None:
    """`target.insert(0, value)` in a loop, which puts the items in their place when it ends."""
    _check_growth(nest, target)
    loops = younger_loops(nest, target)
    if not loops or target.last_peek > loops[0].start:
        raise Refusal(Reason.RECURRENCE, "a list is read while it grows at the front")
    loops[0].fronted.append(target)
    made = Append(nest.space, nest.tick(), kept(nest, value))
    nest.change(target, "front", (*target.front, made))


def kept(nest: Nest, value: Value) -> Value:
    """A value in a form that other lanes can use: any list in it is a real one."""
    if type(value) is LaneList:
        return reified(nest, value)
    if type(value) is LaneChoice and any(type(x) is LaneList for x in value.options):
        return (
            reified(nest, option)
            if type(option := branches.pick(nest, value)) is LaneList
            else option
        )
    if isinstance(value, tuple) and not values.is_host(value):
        return values.rebuilt(value, [kept(nest, item) for item in value])
    return value


def is_tied(target: LaneList) -> bool:
    """Whether a list cannot be moved to other lanes as it is: it may grow, or a loop filled it."""
    return not target.items or any(entry.space is not target.space for entry in target.entries)


def stored(nest: Nest, owner: Value, value: Value) -> Value:
    """Like `kept`. An object that these very lanes made can hold a list as it is."""
    is_own = type(value) is LaneList and value.space is nest.space and cells.is_made(nest, owner)
    return value if is_own and ax.axes_of(owner) == nest.space.axes else kept(nest, value)


def reified(nest: Nest, target: LaneList) -> Value:
    """Real lists that take the place of this one from now on, with its items in the heap."""
    if target.real is not None:
        return target.real
    loops = younger_loops(nest, target)
    if target.front:
        raise Refusal(Reason.RECURRENCE, "a list is used while it grows at the front")
    if loops and max(target.last_read, target.last_peek) > loops[0].start:
        # The heap has no record of those reads, so the loop has to begin again.
        loops[0].to_reify.append(target)
        nest.change(nest.heap, "has_guessed", True)
    space = target.space if nest.space.within(target.space) else nest.space
    with nest.at(space):
        nest.change(target, "real", real := cells.allocate(nest, list))
        if target.frozen:
            nest.heap.shared.append(real)
        first = [Append(space, 0, kept(nest, item)) for item in target.items]
    nest.heap.stores += [Store(Cell(real, END), *entry) for entry in (*first, *target.entries)]
    return real


def entries(nest: Nest, target: LaneList) -> tuple[Append, ...]:
    """Reads a list as a whole: its appends, which follow its `items`."""
    start = _loop_start(nest, target)
    if target.front or (start is not None and target.entries and target.entries[-1].tick > start):
        raise Refusal(Reason.RECURRENCE, "a list is read as a whole while it grows")
    nest.change(target, "last_read", nest.tick())
    return target.entries


def series(nest: Nest, target: LaneList) -> LaneIterable:
    """The items of a list. As in Python, each is read only when its turn comes."""
    appended, count = entries(nest, target), len(target.items)
    found = ordered(nest, target.space, target.items, appended)

    def item(k: Ints) -> Value:
        if target.real is not None:
            return values.settled(of_real(nest, target.real).item(k))
        nest.change(target, "last_peek", nest.tick())
        check()
        return (found if appended else of_items(nest, target.items)).item(k)

    def check() -> None:
        grew = target.real is not None and any(
            store.tick > read for store in cells.stores_to(nest, Cell(target.real, END))
        )
        if grew or target.entries is not appended or len(target.items) != count:
            raise Refusal(Reason.RECURRENCE, "a list changes its length while it is iterated over")

    read = target.last_read
    return LaneIterable(found.count, item, distinct=found.distinct, checks=(check,))


def ordered(
    nest: Nest, space: Space, items: Sequence[Value], appended: Sequence[Append]
) -> LaneIterable:
    """Some items, followed by what was appended within each lane of the space."""
    if not appended:
        return of_items(nest, items)
    order = _Order.of(space, [*(Append(space, 0, item) for item in items), *appended])
    return LaneIterable(nest.space.resolve(order.counts), lambda k: order.item(nest.space, k))


def of_real(nest: Nest, owner: Value) -> LaneIterable:
    """The items of real lists, with what the heap has done to them. One may be `Carried`."""
    note_read(nest, owner)
    asked, space = cells.ask(nest, Cell(owner, END), Question.VALUE), nest.space
    count = host.as_ints(host.lanewise(space, len, owner))
    found = LaneIterable(count, functools.partial(_real_item, nest, owner))
    if stores := cells.stores_to(nest, asked.cell):
        found = chained(nest, found, appended_items(nest, Timeline.of(stores, asked), space))

    def item(k: Ints) -> Value:
        return cells.load(nest, Cell(owner, ITEM, k), lambda: found.item(nest.space.resolve(k)))

    def check() -> None:
        if len(cells.stores_to(nest, asked.cell)) > len(stores):
            raise Refusal(Reason.RECURRENCE, "a list changes its length while it is iterated over")

    return LaneIterable(found.count, item, checks=(check,))


def appended_items(nest: Nest, line: Timeline, space: Space) -> LaneIterable:
    """For each lane of a load in this space, the values of all the stores before it."""
    begin, counts = ax.table(line.begin, space.axes), line.end - line.begin

    def item(k: Ints) -> Value:
        places = ax.add(nest.space.resolve(begin), k)
        return line.value(nest.space, ax.flat(places, over := ax.axes_of(places)), over)

    is_even = counts.min() == counts.max()
    return LaneIterable(int(counts[0]) if is_even else ax.table(counts, space.axes), item)


def _real_item(nest: Nest, owner: Value, position: Ints) -> Value:
    if is_logged(owner, nest):
        return look_up(nest, operator.getitem, owner, position)
    if nest.read_log.can_replay:
        _pin(nest, owner)
    return host.lanewise(nest.space, operator.getitem, owner, position)


def chained(nest: Nest, first: LaneIterable, second: LaneIterable) -> LaneIterable:
    """The items of one iterable, and then those of another."""
    if ax.bounds(first.count) == (0, 0):
        return second
    if ax.bounds(second.count) == (0, 0):
        return first

    def item(k: Ints) -> Value:
        beyond = ax.subtract(nest.space.resolve(k), nest.space.resolve(first.count))

        def part(is_second: int) -> Value:
            resolve = nest.space.resolve
            return second.item(resolve(beyond)) if is_second else first.item(resolve(k))

        return branches.each(nest, host.on_ints(nest.space, operator.ge, beyond, 0), part)

    count = ax.add(nest.space.resolve(first.count), nest.space.resolve(second.count))
    return LaneIterable(count, item, checks=first.checks + second.checks)


class _Order(NamedTuple):
    """All items, sorted by owner and then by time: the entry and the lane that made each."""

    entries: Sequence[Append]
    gained: Sequence[Axes]
    counts: Ints
    firsts: Ints
    makers: Array
    lanes: Array

    @staticmethod
    def of(space: Space, entries: Sequence[Append]) -> _Order:
        differences = [entry.space.difference(space) for entry in entries]
        owners = ax.union(lost for lost, _ in differences)
        moments = dependence.times([(e.space, e.tick) for e in entries], len(space.levels))
        columns = []
        for k, (entry, (lost, gained), moment) in enumerate(
            zip(entries, differences, moments, strict=True)
        ):
            over = ax.without(owners, lost) + gained
            parts = entry.space.position(owners), moment, k, ax.position(gained)
            columns.append([ax.flat(part, over) for part in parts])
        owner, time, makers, lanes = (
            np.concatenate(column) for column in zip(*columns, strict=True)
        )
        order = np.lexsort((time, owner))
        counts = np.bincount(owner, minlength=ax.volume(owners))
        firsts = ax.table(np.cumsum(counts) - counts, owners)
        gains = [gained for _, gained in differences]
        return _Order(entries, gains, ax.table(counts, owners), firsts, makers[order], lanes[order])

    def item(self, space: Space, position: Ints) -> Value:
        slots = ax.add(space.resolve(self.firsts), position)
        over = ax.axes_of(slots)
        sources = [
            timeline.Supply(entry.space, entry.value, gained)
            for entry, gained in zip(self.entries, self.gained, strict=True)
        ]
        places = ax.flat(slots, over)
        return timeline.gathered(space, sources, self.makers[places], self.lanes[places], over)


def of_items(nest: Nest, items: Sequence[Value]) -> LaneIterable:
    """Values of the nest, in order."""
    if len(items) >= MIN_SPACED and (spaced := _evenly_spaced(nest, items)):
        return spaced

    def item(k: Ints) -> Value:
        if type(k) is int:
            return items[k]
        return branches.mix(k, [values.move(value, nest.space.resolve) for value in items])

    return LaneIterable(len(items), item, distinct=True)


def _evenly_spaced(nest: Nest, items: Sequence[Value]) -> LaneIterable | None:
    """What `unbind` or `split` returned, as one view whose place depends on the item's number."""
    views = [x for x in items if type(x) is View and x.entries is not None and x.lanes is None]
    if len(views) < len(items) or len({(x.buffer, x.shape, x.locked) for x in views}) > 1:
        return None
    first, offsets = views[0], []
    for view in views:
        corner = {a: b.counter for a, b in zip(view.dims, first.dims, strict=True)}
        pairs = zip(view.explicit()[0], first.explicit()[0], strict=True)
        offsets.append([ax.subtract(ax.substitute(a, corner), b) for a, b in pairs])
        if not all(type(x) is int for x in offsets[-1]):
            return None
    steps = np.diff(np.array(offsets, np.int64), axis=0)
    if (steps != steps[0]).any():
        return None

    def item(k: Ints) -> Value:
        if type(k) is int:
            return items[k]
        pairs = zip(first.explicit()[0], steps[0].tolist(), strict=True)
        entries = [ax.add(nest.space.resolve(x), ax.scale(k, step)) for x, step in pairs]
        return View(first.buffer, tuple(entries), first.dims, None, first.locked)

    return LaneIterable(len(items), item)
