"""Runs consecutive iterations of a loop at once, with a lane for each."""

from __future__ import annotations

import ast
import functools
import itertools
import math
from collections.abc import Hashable, Sequence

import numpy as np
import torch

from fxfuse._base.refusals import FirstIterationDiffers, Hopeless, ReadsState, Reason, Refusal
from fxfuse._lanes import axes as ax
from fxfuse._lanes.axes import Ints
from fxfuse._lanes.space import Space
from fxfuse._lift.control import (
    carried,
    in_place,
    iterations,
    levels,
    predictions,
    rehearsals,
    states,
)
from fxfuse._lift.control.carried import Counter
from fxfuse._lift.control.cell_carries import CellCarries
from fxfuse._lift.control.copies import PrivateCopies
from fxfuse._lift.control.growth import Growing
from fxfuse._lift.control.iterations import Cut, Exits
from fxfuse._lift.library.lookups import Fields, Items
from fxfuse._lift.state import host, memory, values
from fxfuse._lift.state.branches import Variables
from fxfuse._lift.state.frames import Frame
from fxfuse._lift.state.values import (
    UNBOUND,
    UNKNOWN,
    Buffer,
    Carried,
    Carry,
    LaneIterable,
    LaneList,
    NeedsCarriedValue,
    Ragged,
    Value,
    View,
)
from fxfuse._lift.syntax import slices

#: Beyond this, items that differ in kind are given lanes and then grouped.
MAX_DISTINCT = 16
#: Unrolled, a loop whose length differs between lanes would give another graph on each call.
MAX_UNEVEN = 5
#: Each capture follows a number that stands for a state through one more iteration.
MAX_RETYPED = 4


class Lifted:
    """Runs the body as if no iteration needed an earlier one, and again once counters are known."""

    def __init__(
        self,
        frame: Frame,
        node: ast.For,
        items: LaneIterable,
        goes_on: bool,
        lookups: Sequence[Items | Fields] = (),
    ) -> None:
        """If the loop `goes_on`, more iterations follow these."""
        loop = frame.facts.loop(node, goes_on)
        self.frame, self.nest = frame, frame.nest
        self.node, self.loop, self.items = node, loop, items
        self._copies = PrivateCopies(frame, loop.rebuilt)
        self.before, self.outer = frame.variables | self._copies.views, frame.nest.space
        self.inner, self.position = self.outer.enter(items.count, self.nest.tick())
        self.carries = {
            name: Carry(name, name in loop.indices, is_set=carried.is_set(self.before.get(name)))
            for name in sorted(loop.assigned - loop.on_exit - self._copies.views.keys())
            if not (name in loop.updated and _changes_in_place(self.before.get(name)))
        }
        self.cells = CellCarries(self.nest, self.inner, lookups)
        self._since = len(self.nest.touches)
        self.counters: dict[str, Counter] = {}
        #: The variables and buffers through which tensors pass from one iteration to the next.
        self.states: list[str] = []
        self.rows: list[states.Rows] = []
        self._growing: dict[str, Growing] = {}
        #: The buffers that are changed in place, each with its prediction unless it is a state.
        self.buffers: dict[Buffer, Counter | None] = {}
        #: Those of them that no pass has found to need a gradient, as running statistics.
        self._untrained: set[Buffer] = set()
        self._held: list[in_place.Held] = []
        #: Variables that the loop could assign, but is taken only to update in place.
        self._updated: list[str] = []
        self._opened = states.States(self.nest, self.inner)
        self._starts: Variables = {}
        self._trained = set(loop.trained) if torch.is_grad_enabled() else set()
        self._numbers: dict[str, states.Numbers] = {}
        self._retyped, self._mark = 0, self.nest.mark()
        #: The states' values in each iteration, if a rehearsal has found them.
        self._foreseen: dict[Hashable, torch.Tensor] = {}

    def run(self) -> None:
        """Sets the variables to what the iterations leave in them."""
        nest, known = self.nest, len(self.nest.partitions)
        was_incomplete, private = nest.incomplete, nest.private
        nest.private = private | {view.buffer for view in self._copies.views.values()}
        try:
            self._finish(self._captured())
        except FirstIterationDiffers as refusal:
            if count := self._first_phase(list(nest.partitions.values())[known:]):
                raise Cut(count, refusal.reason, refusal.detail) from None
            raise
        finally:
            nest.private = private
            if self._foreseen:
                nest.foreseen = {}
            if not nest.heap.loops:
                nest.heap.foreseen = {}
        self._copies.put_back()
        nest.incomplete |= was_incomplete

    def _captured(self) -> Variables:
        """Like `_run_body`, after a rehearsal if Python reads a state."""
        nest = self.nest
        nest.estimate.iterations = max(nest.estimate.iterations, self.inner.size)
        self._predict_updates()
        try:
            return self._run_body()
        except Refusal as refusal:
            is_number = nest.has_positions and type(refusal) is Refusal
            if not (self._opened.terms and (is_number or isinstance(refusal, ReadsState))):
                raise
            reason = refusal.restated()
        nest.rollback(self._mark)
        counters, nest.rehearses = dict(self.counters), True
        try:
            self._solve(self._run_body())
            self._foreseen = rehearsals.results(nest, self._opened.terms)
        except Refusal as refusal:
            raise refusal if isinstance(refusal, Hopeless | Cut) else reason from None
        finally:
            self.counters, nest.rehearses = counters, False
        nest.rollback(self._mark)
        return self._run_body()

    def _run_body(self) -> Variables:
        """The variables at the end of each iteration."""
        nest = self.nest
        while True:
            if starts := self.cells.starts():
                self.before = self.before | starts
                self.carries |= {
                    name: Carry(name, is_set=carried.is_set(start))
                    for name, start in starts.items()
                }
            for growing in self._growing.values():
                growing.prepare()
            grown = {name: growing.before for name, growing in self._growing.items()}
            self._mark = mark = nest.mark()
            nest.incomplete = False
            self._opened = opened = states.States(nest, self.inner)
            self._starts = {name: opened.open(name, self.before[name]) for name in self.states}
            for rows in self.rows:
                opened.forward(rows)
            self._held = [self._hold(*pair) for pair in self.buffers.items()]
            if self._foreseen:
                rehearsals.tell(nest, opened.terms, self._foreseen)
            mixed = {name: x.beside(self._starts[name]) for name, x in self._numbers.items()}
            ends = self._pass(self._starts | mixed | grown)
            if not (
                self.cells.learn()
                or any(x.learn(ends[name], mark.touches) for name, x in self._growing.items())
                or self._drop_stand_ins(ends)
                or self._find_counters(ends)
                or self._find_rows(mark.touches)
                or self._find_buffers(mark.touches)
                or self._find_trained()
                or self._find_numbers(ends)
            ):
                return ends
            nest.rollback(mark)

    def _hold(self, buffer: Buffer, counter: Counter | None) -> in_place.Held:
        nest = self.nest
        is_trained = buffer not in self._untrained
        before = (
            counter.before
            if counter
            else self._opened.open(buffer, in_place.snapshot(nest, buffer), is_trained)
        )
        return in_place.Held(nest, self.inner, buffer, before)

    def _release(self, held: in_place.Held) -> Value:
        """What each iteration leaves in a buffer."""
        counter = self.buffers[held.buffer]
        if counter is None:
            return self._opened.close("a tensor that is changed in place", held.before, held.view)
        carried.check_counter(self.nest, self.inner, counter, "a counter", None, held.view, 0)
        return held.view

    def _first_phase(self, partitions: Sequence[Sequence[tuple[int, Space]]]) -> int:
        """How many iterations pass before a test such as `t < warm_up` changes its mind, or 0."""
        starts = []
        for parts in partitions:
            if parts[0][1].within(self.inner):
                spans = sorted(ax.bounds(part.resolve(self.position)) for _, part in parts)
                starts += [low for (_, high), (low, _) in itertools.pairwise(spans) if high < low]
        return min(starts) if starts and min(starts) > 1 else 0

    def _before_exits(self, leaving: Sequence[Space]) -> Ints:
        """How many iterations run to their end in each enclosing lane."""
        lanes = self.outer.axes
        counts = ax.flat(self.outer.resolve(self.items.count), lanes).copy()
        for space in leaving:
            owners, places = space.position(lanes), space.resolve(self.position)
            np.minimum.at(counts, ax.flat(owners, space.axes), ax.flat(places, space.axes))
        return ax.table(counts, lanes)

    def _solve(self, ends: Variables) -> tuple[Variables, list[Value]]:
        """Computes the states. Returns them as each iteration leaves its variables and buffers."""
        lasting = set(values.buffers(tuple(self._kept(ends, "")))) if self._held else set()
        for held in self._held:
            held.release()
            if held.view.buffer.frozen or held.view.buffer in lasting:
                raise Refusal(Reason.ALIAS, "an alias of a changing tensor outlasts its iteration")
        ends = ends | {
            name: self._opened.close(name, x, ends[name], functools.partial(self._kept, ends, name))
            for name, x in self._starts.items()
        }
        afters = [self._release(held) for held in self._held]
        self._opened.solve()
        return ends, afters

    def _kept(self, ends: Variables, name: str) -> list[Value]:
        """All that an iteration leaves behind, but for one variable."""
        heap, since = self.nest.heap, self._mark.heap
        wanted = [n for n in ends if n != name and (self._is_live(n) or n in self.states)]
        kept = [ends[n] for n in wanted] + [x.args for x in heap.effects[since.effects :]]
        kept += [store.value for store in heap.stores[since.stores :]]
        return kept + [x for x, _, _ in self.nest.changed(self._mark) if type(x) is LaneList]

    def _finish(self, ends: Variables) -> None:
        nest, frame = self.nest, self.frame
        if nest.incomplete:
            for held in self._held:
                held.release()
        else:
            if changed := [name for name in self._updated if ends[name] is not self.before[name]]:
                raise Refusal(Reason.RECURRENCE, changed[0])
            ends, afters = self._solve(ends)
            if self._foreseen:
                rehearsals.check(nest)
            if not self.outer.levels and nest.exchanges:
                levels.solve_exchanges(nest)
            for held, each in zip(self._held, afters, strict=True):
                held.write_back(each)
        if nest.incomplete and not frame.depth:
            raise NeedsCarriedValue
        after = {name: self._after(name, ends.get(name, UNBOUND)) for name in self.carries}
        if nest.incomplete:
            after |= {name: UNKNOWN for name, value in ends.items() if value is UNKNOWN}
        self.cells.finish(self.before | after)
        frame.variables = self.cells.visible(self.before | after)

    def _pass(self, tensors: Variables) -> Variables:
        nest, frame, exits = self.nest, self.frame, self.frame.exits
        starts = {name: Carried(carry) for name, carry in self.carries.items()}
        frame.variables = (
            self.before | starts | {n: c.before for n, c in self.counters.items()} | tensors
        )
        nest.space, opened = self.inner, len(nest.carries)
        nest.carries += map(self.carries.__getitem__, self._unknown())
        is_serial = bool(self.states or self.rows) or None in self.buffers.values()
        nest.open_states += is_serial
        nest.open_exits += self.loop.exits
        # The winner of `max` has to be told from the stand-in for an earlier one.
        choices, stands_in = nest.choices, any(c.stand_ins for c in self.counters.values())
        nest.choices = None if stands_in else choices
        frame.depth += 1
        try:
            enter = functools.partial(iterations.bind, frame, self.node, self.items, self.position)
            with self.cells.iteration(frame):
                iterations.run(frame, self.node, enter)
        except Refusal:
            # What went wrong may lie in iterations that are never reached.
            if all(e.kind is ast.Continue for e in frame.exits[len(exits) :]):
                raise
        finally:
            frame.depth -= 1
            nest.open_states -= is_serial
            nest.open_exits -= self.loop.exits
            nest.choices = choices
            del nest.carries[opened:]
            leaving, frame.exits = frame.exits[len(exits) :], exits
        if spaces := [e.space for e in leaving if e.kind is not ast.Continue]:
            raise Exits(self._before_exits(spaces), Reason.SYNTAX, "break or return")
        nest.space = self.outer
        return frame.variables

    def _is_live(self, name: str) -> bool:
        return name in self.loop.live or name in self.cells.live

    def _unknown(self) -> list[str]:
        known = (self.counters, self.states, self._growing)
        return [name for name in self.carries if not any(name in names for names in known)]

    def _drop_stand_ins(self, ends: Variables) -> bool:
        """A predicted tensor has only the numbers. One that needs a gradient has to be a state."""
        names = [
            name
            for name, counter in self.counters.items()
            if carried.lacks_gradient(counter, self.before.get(name), ends.get(name))
        ]
        if names and all(x.stand_ins for x in self.counters.values()):
            self.loop.trained.update(names)
        for name in names:
            del self.counters[name]
        self._trained.update(names)
        return bool(names)

    def _find_rows(self, since: int) -> bool:
        if self.outer.levels or self.rows or self.nest.incomplete or self.nest.exchanges:
            return False
        own = [growing.before.view.buffer for growing in self._growing.values()]
        self.rows = states.find_rows(self.nest.touches[since:], self.inner.axes[-1], own)
        return bool(self.rows)

    def _find_buffers(self, since: int) -> bool:
        found = [] if self.nest.incomplete else in_place.find(self.nest.touches[since:], self.inner)
        if found := [buffer for buffer in found if buffer not in self.buffers]:
            self._check_can_step("a tensor that is changed in place")
        self.buffers |= dict.fromkeys(found)
        self._untrained |= {buffer for buffer in found if not buffer.term.needs_grad}
        return bool(found)

    def _find_trained(self) -> bool:
        """In `x += v; v += w`, `x` needs a gradient only once `v` has become a state that does."""
        found = self._untrained & {x.buffer for x in self._held if x.view.buffer.term.needs_grad}
        self._untrained -= found
        return bool(found)

    def _find_numbers(self, ends: Variables) -> bool:
        """Learns in which iterations a state is a Python number."""
        nest, inner, has_learnt = self.nest, self.inner, False
        for name in () if nest.incomplete else self.states:
            mark, known = nest.mark(), self._numbers.get(name)
            with nest.at(inner):
                left = states.parted(nest, ends[name])[0]
            nest.rollback(mark)
            found = left and states.Numbers(
                host.as_ints(carried.previous(inner, 1, left.is_tensor)),
                carried.previous(inner, host.sample(left.values), left.values),
            )
            if found is None:
                has_learnt |= self._numbers.pop(name, None) is not None
            elif known is None or not all(map(carried.are_the_same, [inner] * 2, known, found)):
                self._numbers[name], has_learnt = found, True
        self._retyped += has_learnt
        if self._retyped > MAX_RETYPED:
            raise Refusal(Reason.RECURRENCE, "it stays a Python number for several iterations")
        return has_learnt

    def _check_can_step(self, name: str, may_be_ragged: bool = False) -> None:
        """A short inner loop is better unrolled, and one within a recurrence has to be."""
        nest, is_even = self.nest, self.inner.is_rectangular_in(self.outer)
        is_short = ax.bounds(self.position)[1] < (MAX_DISTINCT if is_even else MAX_UNEVEN)
        if not (may_be_ragged or is_even) or (self.outer.levels and is_short) or nest.open_states:
            raise Refusal(Reason.RECURRENCE, name)

    def _states_among(self, names: list[str]) -> list[str]:
        return [name for name in names if states.is_state(self.nest, self.before.get(name))]

    def _find_states(self, needed: list[str]) -> None:
        found = self._states_among(needed)
        if grown := [name for name in found if self._can_grow(name)]:
            for name in grown:
                start, dim = self.before[name], self.loop.grown[name]
                self._growing[name] = Growing(self.nest, self.inner, name, start, dim)
            return
        if not found and any(self.carries[name].updated for name in needed):
            # `+=` will change the tensor with which the first iteration begins the total. That may
            # be a view of another, which only the nest can keep track of.
            raise Cut(0, Reason.RECURRENCE, needed[0])
        if found:
            self._check_can_step(needed[0], may_be_ragged=True)
        else:
            raise FirstIterationDiffers(Reason.RECURRENCE, needed[0])
        self.states += found

    def _can_grow(self, name: str) -> bool:
        is_tensor = isinstance(self.before.get(name), View | torch.Tensor)
        is_even = self.inner.is_rectangular_in(self.outer)
        return name in self.loop.grown and is_tensor and is_even and not self.nest.open_states

    def _find_counters(self, ends: Variables) -> bool:
        """Works out variables that an iteration needed. False if there is no more to learn."""
        for name in self._unknown():
            carry, start = self.carries[name], self.before.get(name)
            if _changes_in_place(start) and carried.is_only_updated(carry, ends.get(name)):
                self._updated.append(self.carries.pop(name).name)
                return True
            carried.check_fold(carry, start, ends.get(name), self._is_live(name))
        for name in self.states:
            carried.need_sources(ends.get(name))
        needed = [name for name in self._unknown() if self.carries[name].needed]
        count = len(self.counters)
        for name in needed:
            start = self.before.get(name, UNBOUND)
            if type(start) is Carried:
                start.carry.needed = True
            elif found := carried.counter(
                self.nest, self.inner, self.carries[name], start, ends.get(name)
            ):
                self.counters[name] = found
        if len(self.counters) > count:
            return True
        if needed and not any(carry.needed for carry in self.nest.carries):
            if not self._predict(needed):
                if self.nest.rehearses and not self._states_among(needed):
                    return False
                self._find_states(needed)
            return True
        return False

    def _predict(self, needed: list[str]) -> bool:
        """Runs, in plain Python, the statements that feed one of these variables."""
        for name in [name for name in needed if name not in self._trained]:
            found = self._predictions(name)
            known = found.keys() - self._trained
            self.counters |= {each: found[each] for each in self._unknown() if each in known}
            if name in found:
                return True
        return False

    def _predict_updates(self) -> None:
        """Predicts each tensor such as `k` in `k += 1`, if Python looks at its value."""
        nest = self.nest
        updated = self.loop.updated - self.loop.on_exit - self.carries.keys()
        for name in sorted(updated & slices.deciding(self.node)):
            start = self.before[name]
            if isinstance(start, View | torch.Tensor) and math.prod(start.shape) == 1:
                view = memory.view_of(nest, start)
                if view.buffer.term.needs_grad:
                    continue
                counter = self._predictions(name).get(name) if view.entries is None else None
                if counter and type(counter.before) is View and view.lanes is None:
                    self.buffers[view.buffer] = counter

    def _predictions(self, name: str) -> dict[str, Counter]:
        frame, known = self.frame, frozenset(self.counters)
        frame.variables = self.before
        found = predictions.predict(frame, self.node, self.items, self.inner, name, known)
        if not isinstance(found, dict):
            raise Exits(found, Reason.SYNTAX, "break or return")
        return {
            each: counter
            for each, counter in found.items()
            if carried.begins_with(self.nest, self.inner, counter, self.before.get(each, UNBOUND))
        }

    def _after(self, name: str, end: Value) -> Value:
        start, counter = self.before.get(name, UNBOUND), self.counters.get(name)
        if name in self._growing:
            return self._growing[name].final()
        if counter is None:
            carry = self.carries[name]
            if carry.updated and name not in self.states:
                carried.check_update(carry, start)
            if self._is_live(name) and type(end) is Carried and end.addends:
                carried.check_start(self.nest, self.inner, name, start, self._since)
            return (
                carried.final(self.nest, self.inner, carry, start, end)
                if self._is_live(name)
                else UNBOUND
            )
        if not self.nest.incomplete:
            carried.check_counter(self.nest, self.inner, counter, name, start, end, self._since)
        if not self._is_live(name):
            return UNBOUND
        return carried.counted(self.nest, self.inner, counter, start, end)


def _changes_in_place(value: Value) -> bool:
    """Whether `+=` leaves the variable as it is in every lane."""
    kinds = (View, Ragged, torch.Tensor, LaneList, list)
    return all(isinstance(item, kinds) for item in host.distinct(value))
