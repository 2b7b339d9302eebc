"""Sites: the places in the source where a loop is offered to fxfuse."""

from __future__ import annotations

import ast
import builtins
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import NamedTuple

from fxfuse._base import internals, reports, sessions
from fxfuse._base.refusals import FirstIterationDiffers, Reason, Refusal
from fxfuse._base.sessions import LONG, Session
from fxfuse._lift.control import expressions, predictions, schedules
from fxfuse._lift.control.iterations import Exits
from fxfuse._lift.library import builtin
from fxfuse._lift.pasting.function import LoopSource
from fxfuse._lift.sites import visits
from fxfuse._lift.sites.attempts import Attempts
from fxfuse._lift.sites.exports import Exports, Fate
from fxfuse._lift.sites.verifying import Trial
from fxfuse._lift.sites.visits import Visit
from fxfuse._lift.state import frames, sequences
from fxfuse._lift.state.frames import Frame
from fxfuse._lift.state.nest import Nest
from fxfuse._lift.state.values import UNBOUND, LaneIterable, LaneList, Value, View
from fxfuse._lift.syntax import consumers
from fxfuse._lift.syntax.facts import Comprehension, Facts, chains


class Use(NamedTuple):
    """What becomes of a comprehension. The first two fields are those of a `Fate`.

    `drain` names a builtin that takes it, such as `sum`. It is `alone` if that takes nothing else.
    """

    only_consumed: bool = False
    consumed_next: bool = False
    drain: str | None = None
    alone: bool = False

    @property
    def is_folded(self) -> bool:
        """Whether the nest applies the builtin itself."""
        return self.alone and self.drain in ("sum", "min", "max")


def _left(
    place: reports.SourceLine,
    visit: Visit,
    session: Session,
    refusal: Refusal,
    items: Iterable[Value],
    is_while: bool = False,
) -> Iterable[Value]:
    """The items of a loop that runs as written. A `while` takes one for each of its tests."""
    is_chosen = refusal.reason in (Reason.SMALL, Reason.LARGE)
    is_strict = session.options.strict and not is_chosen and not is_while
    if not is_strict and reports.current.get() is None:
        return items
    expected = 0 if visit.count == sessions.UNKNOWN_COUNT else visit.count or 0
    counted = enumerate(items, 0 if is_while else 1)
    return _watched(place, expected, session, refusal, counted, is_strict)


def _watched(
    place: reports.SourceLine,
    expected: int,
    session: Session,
    refusal: Refusal,
    counted: Iterator[tuple[int, Value]],
    is_strict: bool,
) -> Iterator[Value]:
    count, serial = 0, session.serial
    try:
        for count, item in counted:
            if is_strict and max(count, expected) > LONG:
                file, line = refusal.place or place
                raise RuntimeError(
                    f"fxfuse: strict is set, and the loop at {place[0]}:{place[1]} is left in "
                    f"Python: {file}:{line} {refusal}. Hint: {refusal.reason.hint}."
                )
            yield item
        if refusal.reason is Reason.RAISES and not refusal.is_in_try:
            refusal = _in_hindsight(refusal)
    finally:
        reports.note(place, count, "serial" if session.serial > serial else None, refusal)


def _in_hindsight(raised: Refusal) -> Refusal:
    """The loop as written has ended, so the error came only from running its iterations at once."""
    if raised.detail in ("IndexError", "KeyError", "an index or a key is not there"):
        found = Refusal(Reason.RECURRENCE, "it looks up what earlier iterations stored")
    else:
        found = Refusal(Reason.OPERATION, raised.detail)
    found.place = raised.place
    return found


def _tried(visit: Visit, trial: Trial, items: Iterable[Value]) -> Iterator[Value]:
    """The items that a trial covers."""
    with trial.as_written():
        yield from itertools.islice(items, visit.stop and visit.stop - visit.done)


def assign(cell: frames.AnyCell, value: Value) -> None:
    """Sets or deletes one of the user's variables."""
    cell.cell_contents = value
    if value is UNBOUND:
        del cell.cell_contents


class LoopSite:
    """A `for` statement."""

    def __init__(self, facts: Facts, node: ast.For, file: str) -> None:
        self.facts, self.node, self.place = facts, node, (file, node.lineno)
        source = LoopSource(self.place, [node], facts.body)
        self.attempts = Attempts(source, chains([node.target, *node.body]), self._capture)
        self._iterated = chains([node.iter])
        self._private = consumers.never_shared(node) - facts.pinned - facts.globals
        self._peels = False

    def loop(self, iterable: Value, scope: FunctionType) -> Iterable[Value]:
        """What the statement still has to iterate over."""
        visit = Visit(iterable, scope, self._iterated, self._private)
        if (session := visit.session) is None:
            return visit.rest()
        session.trials.pop(self, None)  # one that an exception cut short
        # A recomputation has to decide as the first run did, whatever has happened since.
        if not self._peels or visit.count is None or internals.is_checkpointing():
            outcome = self.attempts.lift(visit, session)
            if type(outcome) is not FirstIterationDiffers or visit.done:
                return self._remainder(visit, session, outcome, visit.rest)
            self._peels = True
            self.attempts.try_again()
        return self._peeled(visit, session, iter(visit.rest()))

    def _peeled(self, visit: Visit, session: Session, items: Iterator[Value]) -> Iterator[Value]:
        """The first iteration runs as written, so that the others find their variables set."""
        yield from itertools.islice(items, 1)
        visit.done = 1
        if sequences.estimate(visit.iterable) != visit.count:
            yield from items
        else:
            outcome = self.attempts.lift(visit, session)
            yield from self._remainder(
                visit, session, outcome, lambda: itertools.islice(items, visit.done - 1, None)
            )

    def _remainder(
        self,
        visit: Visit,
        session: Session,
        outcome: Refusal | Trial | None,
        rest: Callable[[], Iterable[Value]],
    ) -> Iterable[Value]:
        if outcome is None:
            return () if visit.stop is None else rest()
        if isinstance(outcome, Refusal):
            return _left(self.place, visit, session, outcome, rest(), isinstance(self, WhileSite))
        session.trials[self] = outcome
        return self._verified(visit, outcome, iter(rest()))

    def _verified(self, visit: Visit, trial: Trial, items: Iterator[Value]) -> Iterator[Value]:
        yield from _tried(visit, trial, items)
        self.ended()
        yield from items

    def ended(self) -> None:
        """Compares this loop's trial, if it has one. After a `break`, only the caller can ask."""
        session = sessions.current.get()
        if session and not session.is_verifying and (trial := session.trials.pop(self, None)):
            trial.compare(self.place)

    def _capture(self, visit: Visit, nest: Nest, exports: Exports) -> None:
        facts, node, cells = self.facts, self.node, frames.cells_of(visit.scope)
        loop, goes_on = facts.loop(node), visit.stop is not None
        if not loop.assigned <= cells.keys():
            raise Refusal(Reason.EFFECT, "a global variable")
        before = {name: frames.contents(cells[name]) for name in loop.assigned}
        frame = Frame(nest, facts, visit.scope, loop.assigned, before)
        nest.shadowed = {id(cells[name]): frame for name in loop.assigned}
        nest.heap.heads = {key: LaneList(nest.root, ()) for key in visit.owners}
        self._run(visit, frame, facts.continued(node) if goes_on else node)
        live = loop.assigned & (facts.live_after(node.body[-1]) or set()) if goes_on else loop.live
        results = {name: frame.variables[name] for name in sorted(live | loop.live)}
        kept = {value.buffer for value in results.values() if type(value) is View}

        def fate(name: str, made: LaneList) -> Fate:
            if not name or name in loop.assigned - loop.updated:
                return Fate()
            ends = [node, node.body[-1]] if goes_on else [node]
            only_consumed = all(facts.is_only_consumed(name, end) for end in ends)
            is_over = not goes_on and not node.orelse
            consumed_next = only_consumed and is_over and facts.is_consumed_next(name, node)
            if any(type(x.value) is View and x.value.buffer in kept for x in made.entries):
                # A variable holds one of the items, so that has to be a real tensor.
                only_consumed = consumed_next
            # A trial is compared with the list that the loop as written fills.
            is_whole = only_consumed or nest.options.verify
            last_only = not is_whole and all(facts.needs_last_only(name, x) for x in ends)
            return Fate(only_consumed, consumed_next, last_only)

        for key, (made, target) in nest.lists.items():
            name = visit.owners.get(key, "")
            exports.items(name or "items", made, target, fate(name, made))
        for key, made in nest.heap.heads.items():
            if made.items or made.entries:
                target = frames.contents(cells[name := visit.owners[key]])
                exports.first_items(name, made, target, fate(name, made))
        for name, value in results.items():
            if value is not before[name]:
                exports.variable(name, value, assign, nest.object_index(cells[name]))

    def _run(self, visit: Visit, frame: Frame, node: ast.For) -> None:
        # After a lifted `break` the statement simply ends. Any other exit is Python's to take.
        has_more = visit.stop is not None or self.node.orelse or self.facts.loop(node).returns
        hands_back = [*[Exits] * bool(has_more), *[FirstIterationDiffers] * (not visit.done)]
        schedules.outermost(frame, node, self._items(visit, frame, node), tuple(hands_back))

    def _items(self, visit: Visit, frame: Frame, node: ast.For) -> Value:
        return visit.window


class WhileSite(LoopSite):
    """A `while` statement, as an endless `for` whose test is a `break`.

    The nest runs the iterations that are predicted to reach their end, and Python goes on.
    """

    def steps(self, scope: FunctionType) -> Iterator[tuple[()]]:
        """An item for each time that Python has to evaluate the test."""
        for _ in self.loop(range(sessions.UNKNOWN_COUNT), scope):
            yield ()
        yield from itertools.repeat(())

    def _items(self, visit: Visit, frame: Frame, node: ast.For) -> Value:
        if visit.stop is None:
            raise Exits(predictions.trip_count(frame, node), Reason.SYNTAX, "while")
        return LaneIterable(visit.stop - visit.done, schedules.ENDLESS.item)


class ComprehensionSite:
    """A list comprehension, or a generator expression that is read to its end at once."""

    def __init__(self, facts: Facts, node: Comprehension, file: str, use: Use) -> None:
        self.facts, self.node, self.use, self.place = facts, node, use, (file, node.lineno)
        mentioned = chains([node]) + ([(use.drain, ())] if use.drain else [])
        # The least of several parts would differ if one of them began with a NaN.
        source = LoopSource(self.place, [ast.copy_location(ast.Expr(node), node)], facts.body)
        self.attempts = Attempts(source, mentioned, self._capture, use.drain not in ("min", "max"))

    def comprehension(
        self,
        iterable: Value,
        scope: FunctionType,
        original: Callable[[Iterable[Value]], Iterable[Value]],
    ) -> Iterable[Value]:
        """The items, or a shorter list with which the call around it gives the same result."""
        visit = Visit(iterable, scope)
        if (session := visit.session) is None:
            return original(visit.rest())
        if (outcome := self.attempts.lift(visit, session)) is None:
            return visit.result
        if isinstance(outcome, Trial):
            items: Iterable[Value] = iter(visit.rest())
            found = list(original(_tried(visit, outcome, items)))
            visit.result += (
                [vars(builtins)[str(self.use.drain)](found)] if self.use.is_folded else found
            )
            outcome.compare(self.place)
        else:
            items = _left(self.place, visit, session, outcome, visit.rest())
            if not visit.done:
                return original(items)
        visit.result += original(items)
        return visit.result

    def _capture(self, visit: Visit, nest: Nest, exports: Exports) -> None:
        use, frame = self.use, Frame(nest, self.facts, visit.scope, frozenset(), {})
        drain = vars(builtins)[use.drain or "list"]
        if use.drain and frame.load(use.drain) is not drain:
            raise Refusal(Reason.CALL, use.drain)
        if isinstance(self.node, ast.GeneratorExp) and not (use.alone or use.consumed_next):
            raise Refusal(Reason.ITERABLE, "a generator")
        made = expressions.comprehension(frame, self.node, visit.window)
        if use.is_folded:
            exports.variable("result", builtin.RULES[drain](nest, made), list.append, visits.RESULT)
        else:
            fate = Fate(use.only_consumed, use.consumed_next and visit.stop is None)
            exports.items("items", made, visit.result, fate)
        for made, target in nest.lists.values():
            exports.items("items", made, target, Fate())
