"""Sums by key: `totals[label] += x` for all iterations becomes one sum for each distinct label."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fxfuse._base.refusals import Reason, Refusal
from fxfuse._lanes import axes as ax
from fxfuse._lanes.axes import Array
from fxfuse._lanes.space import Space
from fxfuse._lanes.terms import Term
from fxfuse._lift.library import sums
from fxfuse._lift.primitives import updates
from fxfuse._lift.state import branches, cells, memory, timeline, values
from fxfuse._lift.state.heap import Cell, Load, Mode, OpenLoop, Question, Store
from fxfuse._lift.state.nest import Mark, Nest
from fxfuse._lift.state.timeline import Supply, Timeline
from fxfuse._lift.state.values import Addend, Buffer, Carried, Value, View


def finish(nest: Nest, loop: OpenLoop, mark: Mark) -> None:
    """Replaces a loop's additions by one load and one store for each cell that they reach."""
    heap, outer, since = nest.heap, nest.space, mark.heap.stores
    adds = {
        k: s.value
        for k, s in enumerate(heap.stores)
        if k >= since and type(s.value) is Carried and s.value.carry in loop.summands
    }
    stores = [heap.stores[k] for k in adds]
    for k in adds:
        heap.stores[k] = heap.stores[k]._replace(value=None, mode=Mode.INSERT)
    if not stores or nest.incomplete:
        return
    if len(stores) < len(loop.summands):
        raise Refusal(Reason.RECURRENCE, "a container is read while it is added to")
    for other in heap.stores[since:]:
        mine = [s for s in stores if timeline.may_meet(heap, s.cell, other.cell)]
        if mine and other.mode is not Mode.INSERT:
            line = Timeline.of(
                mine, Load(other.cell, other.space, other.tick, Question.VALUE), outer
            )
            if (line.end > line.begin).any():
                raise Refusal(Reason.RECURRENCE, "an item is set after it was added to")
    nest.estimate.searches += 3 * len(stores)
    read = {t.view.buffer for t in nest.touches[mark.touches :]}
    space, makers, lanes = _distinct_cells(nest, stores)
    with nest.at(space):
        for k, part in branches.partition(nest, ax.table(makers, space.axes)):
            summand = loop.summands[list(adds.values())[k].carry]
            places = ax.flat(part.resolve(ax.table(lanes, space.axes)), part.axes)
            given = (*stores[k].cell, *summand.operands)
            source = Supply(stores[k].space, given, stores[k].space.axes)
            with nest.at(part):
                found = source.at(part, places, part.axes)
                assert isinstance(found, tuple)
                cell = Cell(found[0], stores[k].cell.name, found[2])
                start = functools.partial(summand.read, *found[3:])
                branches.with_splits(
                    nest, functools.partial(_add, nest, cell, start, stores, outer, read)
                )


def _distinct_cells(nest: Nest, stores: Sequence[Store]) -> tuple[Space, Array, Array]:
    """A lane for each cell, with the store and the lane of it that first adds to that cell."""
    outer, spaces = nest.space, [store.space for store in stores]
    owners = np.concatenate([ax.flat(space.position(outer.axes), space.axes) for space in spaces])
    numbers = np.concatenate(timeline.numbered(stores)) * outer.size + owners
    times = np.concatenate(timeline.moments([(store.space, store.tick) for store in stores]))
    order = np.lexsort((times, owners))
    firsts = order[np.sort(np.unique(numbers[order], return_index=True)[1])]
    counts = ax.table(np.bincount(owners[firsts], minlength=outer.size), outer.axes)
    makers, lanes = timeline.origins(spaces)
    return outer.enter(counts, nest.tick())[0], makers[firsts], lanes[firsts]


def _add(
    nest: Nest,
    cell: Cell,
    read: Callable[[], Value],
    stores: Sequence[Store],
    outer: Space,
    used: set[Buffer],
) -> None:
    start, addends = read(), _addends(nest, cell, stores, outer)
    if type(start) is Carried:
        start.carry.updated |= any(addend.in_place for addend in addends)
        cells.store(nest, cell, Carried(start.carry, (*start.addends, *addends)))
    elif any(addend.in_place for addend in addends) and not sums.is_number(start):
        # The tensor itself changes, which is exact only if the loop has not looked at it.
        view = (
            memory.view_of(
                nest, branches.require_uniform(nest, start) if values.is_host(start) else start
            )
            if memory.is_tensor(nest, start)
            else None
        )
        if view is None or view.buffer in used or not all(a.in_place for a in addends):
            raise Refusal(Reason.RECURRENCE, "an item is read while it is added to")
        updates.update(nest, view, operator.add, sums.add_up(nest, 0, addends))
        cells.store(nest, cell, start)
    else:
        cells.store(nest, cell, sums.add_up(nest, start, addends))


def _addends(nest: Nest, cell: Cell, stores: Sequence[Store], outer: Space) -> list[Addend]:
    """What the loop adds to each lane's cell, in lanes of its own and in the loop's order."""
    pairs = [(s.cell, a) for s in stores if type(s.value) is Carried for a in s.value.addends]
    events = [Store(own, addend.space, addend.tick, None) for own, addend in pairs]
    if not events:
        return []
    line = Timeline.of(events, Load(cell, nest.space, nest.tick(), Question.VALUE), outer)
    lanes = nest.space.axes
    space, position = nest.space.enter(ax.table(line.end - line.begin, lanes), nest.tick())
    places = ax.flat(ax.add(space.resolve(ax.table(line.begin, lanes)), position), space.axes)
    sources, found, tick = ax.table(line.lanes[places], space.axes), [], nest.tick()
    with nest.at(space):
        for k, part in branches.partition(nest, ax.table(line.makers[places], space.axes)):
            addend = pairs[k][1]
            with nest.at(addend.space):
                value = (
                    memory.fresh(nest, addend.value) if type(addend.value) is Term else addend.value
                )
            source = Supply(addend.space, value, addend.space.axes)
            with nest.at(part):
                moved: Any = source.at(part, ax.flat(part.resolve(sources), part.axes), part.axes)
                moved = memory.read(nest, moved) if type(moved) is View else moved
            found.append(addend._replace(space=part, tick=tick, value=moved))
    return found
