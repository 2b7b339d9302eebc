"""What one iteration passes to the next through the heap, or through a list that grows.

A loop's body is first captured as if nothing were passed on. Its loads are then compared with its
stores. A load that missed a store from an earlier iteration teaches one of these, and the body is
captured again:

    self.total = self.total + x     the same cell each time: it is carried like a variable
    h[t] = f(h[t - 1])              a cell at a fixed distance: likewise
    counts[label] += 1              cells that vary, and are only added to: they are summed by key
    if label not in seen: ...       only presence: the iteration that fills each cell is foreseen
    path.append(f(path[-1]))        a list's last items: they are carried like variables

Any other lookup is left to `library/lookups`, in a capture of its own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fxfuse._base.refusals import FirstIterationDiffers, Reason, Refusal
from fxfuse._lanes import axes as ax
from fxfuse._lanes.axes import Ints
from fxfuse._lanes.space import Space
from fxfuse._lift.library import attributes, chance, keyed_sums, list_methods, mappings
from fxfuse._lift.library.lookups import Fields, Items
from fxfuse._lift.state import cells, conflicts, extents, host, lists, peeks, timeline
from fxfuse._lift.state.branches import Variables
from fxfuse._lift.state.frames import Frame
from fxfuse._lift.state.heap import END, ITEM, Cell, Growth, Load, Mode, OpenLoop, Question
from fxfuse._lift.state.nest import Nest
from fxfuse._lift.state.values import UNBOUND, Carried, LaneChoice, LaneList, Value

#: A loop that is still learning after this many passes is left to Python.
MAX_PASSES = 8
#: An inner loop up to this length is better unrolled than made to carry a list's items.
MAX_SHORT = 16
MAX_LACKING = 3


class _Variable(str):
    """The name of a variable that stands for a cell. It equals no other name, however it reads."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


class _Held(NamedTuple):
    """A carried cell: in this iteration and in the next, which are one unless it moves."""

    cell: Cell
    following: Cell


class CellCarries:
    """Each carried cell or item is a variable of the loop, under a name that no user can write."""

    def __init__(self, nest: Nest, inner: Space, lookups: Sequence[Items | Fields]) -> None:
        self.nest, self.outer, self.inner, self._lookups = nest, nest.space, inner, lookups
        self.loop = OpenLoop(inner)
        #: The variables whose value is wanted after the loop.
        self.live: set[str] = set()
        self._cells: dict[str, _Held] = {}
        self._lags: dict[tuple[LaneList, int], str] = {}
        self._missed: list[Load] = []
        #: How many items the earlier iterations have appended to each list, and its first length.
        self._appended: dict[LaneList, Ints] = {}
        self._lengths: dict[LaneList, Ints] = {}
        self._passes = 0
        self._mark = nest.mark()

    def starts(self) -> Variables:
        """Acts on what the last pass taught. Returns the new variables, as the loop finds them."""
        nest, found, since = self.nest, Variables(), len(self.nest.heap.loads)
        for target in self.loop.to_reify:
            lists.reified(nest, target)
        for load in self._missed:
            found |= self._carry(load)
        for target in self._appended:
            self._lengths[target] = peeks.length(nest, target)
            for lag in sorted(self.loop.peeked[target]):
                if (target, lag) not in self._lags:
                    if (lacking := lag - ax.bounds(self._lengths[target])[0]) > 0:
                        # A few iterations in order may fill it. Otherwise a lookup has to serve.
                        is_soon = max(self.loop.peeked[target]) - lag + lacking <= MAX_LACKING
                        kind = FirstIterationDiffers if is_soon else Refusal
                        raise kind(Reason.RECURRENCE, "a list that begins empty is read back")
                    self._lags[target, lag] = name = _Variable("an earlier item of a list")
                    found[name] = peeks.item(nest, target, -lag)
        # These reads are made now, but belong before the loop.
        loads = nest.heap.loads
        loads[since:] = [load._replace(tick=self.loop.start) for load in loads[since:]]
        self._missed, self.loop.to_reify, self._mark = [], [], nest.mark()
        return found

    def _carry(self, load: Load) -> Variables:
        nest, inner = self.nest, self.inner
        cell = conflicts.fixed_cell(load, self.outer, inner)
        first, following = (
            conflicts.moving_cell(load, self.outer, inner) if cell is None else (cell, cell)
        )
        held = _Held(cell or load.cell, following or load.cell)
        if first is not None and any(
            timeline.is_same(nest.heap, inner, held.cell, other.cell)
            for other in self._cells.values()
        ):
            return {}
        start = UNBOUND if first is None else self._read(first)
        if start is UNBOUND:
            self.loop.summed.update(
                (load.cell.name, k) for k in timeline.ids(nest.heap, load.cell.owner)
            )
            return {}
        name = _Variable("an item" if load.cell.name == ITEM else load.cell.name)
        self._cells[name] = held
        if cell is not None:
            self.live.add(name)
        return {name: start}

    def _read(self, cell: Cell) -> Value:
        """What a cell holds, or `UNBOUND` unless it holds something in every lane."""
        nest, (owner, name, key) = self.nest, cell
        if name != ITEM:
            found = attributes.get(nest, owner, name, UNBOUND)
            return UNBOUND if type(found) is LaneChoice and UNBOUND in found.options else found
        if type(host.sample(owner)) is list:
            return list_methods.item(nest, owner, key)
        is_there = mappings.has(nest, owner, key)
        return (
            mappings.item(nest, owner, key)
            if np.all(ax.spread(is_there, ax.axes_of(is_there)))
            else UNBOUND
        )

    @contextlib.contextmanager
    def iteration(self, frame: Frame) -> Iterator[None]:
        """Around one pass: puts the variables into their cells, and takes them out again."""
        nest, loop, starts = self.nest, self.loop, frame.variables
        loop.carried, loop.summands, loop.fronted = {}, {}, []
        for name, held in self._cells.items():
            cells.store(nest, held.cell, start := starts[name], Mode.RESTATE)
            if type(start) is Carried and held.following is held.cell:
                loop.carried[start.carry] = held.cell
        for target, appended in self._appended.items():
            last = {lag: starts[name] for (own, lag), name in self._lags.items() if own is target}
            loop.growths[target] = Growth(
                ax.add(self.inner.resolve(self._lengths[target]), appended), last
            )
        lookups = nest.heap.lookups
        nest.heap.lookups = {**{x.key: x for x in self._lookups}, **lookups}
        nest.heap.loops.append(loop)
        try:
            yield
            with nest.at(self.inner):
                ends = {name: self._read(held.following) for name, held in self._cells.items()}
                ends |= {
                    name: peeks.item(nest, own, -lag) for (own, lag), name in self._lags.items()
                }
            frame.variables = frame.variables | ends
        finally:
            nest.heap.loops.pop()
            nest.heap.lookups = lookups

    def learn(self) -> bool:
        """Looks at the pass that has just ended. True if the body has to be captured again."""
        nest, heap, since = self.nest, self.nest.heap, self._mark.heap
        if any(carry.needed for carry in self.loop.summands):
            is_fixed = any(
                conflicts.fixed_cell(x.load, self.outer, self.inner)
                for x in self.loop.summands.values()
            )
            kind = FirstIterationDiffers if is_fixed else Refusal
            raise kind(Reason.RECURRENCE, "an item or an attribute that earlier iterations set")
        has_learnt = [
            bool(self.loop.to_reify),
            self._learn_cells(),
            self._learn_growth(),
            not heap.loops and chance.is_out_of_order(heap, since.draws),
        ]
        has_learnt[:0] = [lookup.learn() for lookup in self._lookups]
        self._passes += any(has_learnt)
        if self._passes > MAX_PASSES:
            raise Refusal(
                Reason.RANDOM if has_learnt[-1] else Reason.RECURRENCE,
                "each iteration depends on all before it",
            )
        if heap.has_guessed and not any(has_learnt) and not heap.loops and not nest.incomplete:
            raise Refusal(Reason.RAISES, "an index or a key is not there")
        return any(has_learnt)

    def _learn_cells(self) -> bool:
        heap, since, is_foreseen = self.nest.heap, self._mark.heap, False
        stores = heap.stores[since.stores :]
        for load in heap.loads[since.loads :] if stores or self.loop.filled_in else ():
            if load.question is Question.PRESENCE:
                if not self.nest.incomplete and conflicts.is_misjudged(heap, load):
                    self.loop.filled_in |= conflicts.first_fills(heap, stores, load, self.inner)
                    is_foreseen = True
            elif conflicts.has_missed(heap, stores, load, self.outer):
                if load.question is Question.KEYS or load.cell.name == END:
                    raise Refusal(
                        Reason.RECURRENCE, "a container is read as a whole while it grows"
                    )
                if any(
                    (load.cell.name, k) in self.loop.summed
                    for k in timeline.ids(heap, load.cell.owner)
                ):
                    raise Refusal(Reason.RECURRENCE, "a container is read while it is added to")
                self._missed.append(load)
        # What an outer loop carries may be added to in this one only if this one carries it too.
        for store in stores:
            if (
                type(store.value) is Carried
                and store.mode is Mode.SET
                and store.value.carry not in self.loop.carried
            ):
                self._missed.append(Load(store.cell, store.space, store.tick, Question.VALUE))
        return is_foreseen or bool(self._missed)

    def _learn_growth(self) -> bool:
        inner, has_learnt = self.inner, False
        for target, lags in self.loop.peeked.items():
            recent = [entry for entry in target.entries if entry.tick > self.loop.start]
            if not recent and target in self._appended and not self.nest.incomplete:
                # The appends of an earlier pass followed from a stale value.
                has_learnt |= not extents.equal(self.nest, self._appended[target], 0)
                self._appended[target] = 0
            if not recent or target.real is not None:
                continue
            if self.outer.levels and inner.axes[-1].size <= MAX_SHORT:
                raise Refusal(Reason.RECURRENCE, "a list is read while it grows")
            appended, before = (
                conflicts.earlier_lanes(inner, [e.space for e in recent]),
                self._appended.get(target),
            )
            if before is None or not (
                self.nest.incomplete or extents.equal(self.nest, before, appended)
            ):
                self._appended[target], has_learnt = appended, True
            has_learnt |= any((target, lag) not in self._lags for lag in lags)
        return has_learnt

    def finish(self, after: Variables) -> None:
        """Leaves in the cells what the whole loop does."""
        nest, stores, since = self.nest, self.nest.heap.stores, self._mark.heap.stores
        for k in range(since, len(stores)):
            if type(value := stores[k].value) is Carried and value.carry in self.loop.carried:
                stores[k] = stores[k]._replace(mode=Mode.RESTATE)
        if self.loop.summands:
            keyed_sums.finish(nest, self.loop, self._mark)
        for name, held in self._cells.items():
            if name in self.live:
                cells.store(nest, held.cell, after[name])
        for target in self.loop.fronted:
            list_methods.settle_front(nest, target)

    def visible(self, variables: Variables) -> Variables:
        """The variables without those that stand for cells and items."""
        own = {*self._cells, *self._lags.values()}
        return (
            {name: value for name, value in variables.items() if name not in own}
            if own
            else variables
        )
