"""Tries to lift one loop, and remembers how that went."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence

from fxfuse._base import cost, faults, internals, interpreter, reports, sessions
from fxfuse._base.options import Options
from fxfuse._base.refusals import (
    FirstIterationDiffers,
    Futile,
    Hopeless,
    NeedsLevels,
    Origin,
    Oversized,
    Reason,
    Refusal,
    RetryExactly,
    Uncompiled,
)
from fxfuse._base.sessions import Session
from fxfuse._lanes import axes as ax
from fxfuse._lanes.axes import Array
from fxfuse._lift.control import calls, schedules
from fxfuse._lift.control.iterations import Exits
from fxfuse._lift.library.in_steps import running
from fxfuse._lift.library.ragged import ragged_calls
from fxfuse._lift.pasting.function import LoopSource
from fxfuse._lift.pasting.variables import Variables
from fxfuse._lift.sites import commit, listing, pastable, replay
from fxfuse._lift.sites.descriptions import Key
from fxfuse._lift.sites.exports import Exports
from fxfuse._lift.sites.masking import Masking
from fxfuse._lift.sites.program import Program
from fxfuse._lift.sites.verifying import Trial
from fxfuse._lift.sites.visits import Visit
from fxfuse._lift.state import frames, host
from fxfuse._lift.state.nest import Nest
from fxfuse._lift.state.read_log import Objects, ReadLog
from fxfuse._lift.state.values import NeedsCarriedValue
from fxfuse._lift.syntax import facts

#: One capture finds the loads that need levels, and a second may find that they need gradients.
MAX_RETRIES = 2
#: A loop that keeps being refused is tried again after at most this many visits.
MAX_WAIT = 1024
#: Sizes and code seldom change, so a loop that is refused for these reasons waits at least so long.
_LASTING, MIN_WAIT = (Reason.SMALL, Reason.LARGE, Reason.RANDOM, Reason.SYNTAX, Reason.CALL), 32
#: A loop that was small in so many visits, and never fused, has its length seen once in as many.
#: It is a prime, so that no rhythm of the program can hide the long visits.
SMALL_VISITS = 7
#: A loop that only compiled code would speed up is waited for in this many calls in a row.
MAX_UNCOMPILED = 2
#: A loop is cut to fit the caches only if each chunk keeps this many iterations.
MIN_CHUNK = 16

#: Runs the loop in the nest, and says what has to leave it.
Capture = Callable[[Visit, Nest, Exports], None]
Chains = Sequence[tuple[str, Sequence[str]]]


class _Interpreter:
    call = staticmethod(calls.call)
    interpret = staticmethod(calls.interpret)
    loop = staticmethod(schedules.run)
    ragged = staticmethod(ragged_calls.apply)
    in_steps = staticmethod(running.apply)


_INTERPRETER = _Interpreter()


class Attempts:
    """`chains` are the variables and attributes that the loop mentions."""

    def __init__(
        self, source: LoopSource, chains: Chains, capture: Capture, can_be_cut: bool = True
    ) -> None:
        self._source, self._place, self._chains = source, source.place, chains
        self._capture, self._can_be_cut = capture, can_be_cut
        self._masking = Masking()
        self._programs, self._budget = replay.ProgramCache(), cost.RecompileBudget()
        #: The last refusal, which holds only for the options under which it was made.
        self._refusal: Refusal | None = None
        self._options: Options | None = None
        self._is_exact = False
        self._watches_states = facts.watches_gradients(source.function)
        self._exchanging: dict[Origin, bool] = {}
        self._refused_count = self._wait = self._patience = 0
        #: How many visits have been passed over, or None if the loop has ever been fused.
        self._passed: int | None = 0
        #: The numbers of the latest calls, if they have been refused for want of compiled code.
        self._uncompiled: set[int] = set()

    def lift(self, visit: Visit, session: Session) -> Refusal | Trial | None:
        """Runs what is left of the loop as one graph, or as several if memory is short.

        If that is refused, `visit.done` iterations have run, and the others have had no effect.
        The same holds if it is not refused, but finds that an iteration leaves the loop.
        A call that verifies gets a trial of the iterations up to `visit.stop` instead.
        """
        if visit.count is None:
            return Refusal(Reason.ITERABLE)
        if session.options != self._options:
            self._options, self._wait = session.options, 0
        if refusal := self._known_refusal(visit.count):
            return refusal
        self._start_afresh()
        size, retries = visit.count, 0
        while True:
            stop = min(visit.done + size, visit.exit or visit.count)
            visit.stop = stop if stop < visit.count else None
            try:
                program, outcome = self._attempt(visit, session)
            except RetryExactly:
                self._is_exact, self._programs = True, replay.ProgramCache()
                continue
            except NeedsLevels as raised:
                if retries == MAX_RETRIES or raised.touches.items() <= self._exchanging.items():
                    self._exchanging = {}
                    return self._remember(raised, visit.count)
                self._exchanging, retries = self._exchanging | raised.touches, retries + 1
                continue
            except Exits as raised:
                visit.exit = visit.done + ax.bounds(raised.count)[0]
                if visit.exit >= visit.count:
                    # The count was only an estimate, and too low.
                    visit.exit = None
                    return self._remember(Refusal(Reason.ITERABLE), visit.count)
                if visit.exit < visit.done + 2:
                    return self._remember(Refusal(Reason.SMALL), visit.count)
                continue
            except Refusal as raised:
                faults.pass_interrupt(raised)
                if type(raised) is Uncompiled and len(self._uncompiled) <= MAX_UNCOMPILED:
                    self._uncompiled.add(session.number)
                size = math.floor(0.9 * size / raised.factor) if type(raised) is Oversized else 0
                if size < 2 or not self._can_be_cut:
                    return self._remember(raised, visit.count)
                continue
            plan = program.plan if session.options.weighs_costs else None
            if plan is None or self._budget.covers(plan, program.gain):
                self._patience = 0
            else:
                self._patience = max(self._patience, MIN_WAIT)
                self._remember(Refusal(Reason.IRREGULAR, "its graph keeps changing"), visit.count)
            session.served += 1
            self._passed = None
            self._uncompiled.clear()
            session.iterations += max(0, program.iterations - visit.count)
            reports.note(self._place, program.iterations, program.became, None, program.ops)
            if isinstance(outcome, Trial):
                return outcome
            outcome()
            if visit.stop is None:
                visit.end()
                return None
            visit.done = visit.stop
            if visit.done == visit.exit:
                return None
            retries = 0
            self._start_afresh()

    def _start_afresh(self) -> None:
        """A recomputation has to decide as the first run did, whatever others have taught since."""
        if internals.is_checkpointing():
            self._exchanging = {}

    def charge_partial_backward(self) -> None:
        """Hears that a backward pass has reached only some of the items that the loop made."""
        self._budget.charge_partial_backward()

    def note_watched_state(self) -> None:
        """Hears that the gradient of such an item is watched, and misses that of later ones."""
        self._watches_states = True
        self._programs.forget()

    def try_again(self) -> None:
        """Forgets the last refusal."""
        self._wait = 0

    def waiting(self, options: Options) -> Refusal | None:
        """Passes over a visit unseen, if that is likely to meet the last refusal."""
        refusal = self._refusal
        if options != self._options or refusal is None:
            return None
        if refusal.reason is Reason.SMALL and type(refusal) is not Futile:
            rounds, place = divmod(self._passed or 0, SMALL_VISITS)
            # A report gives the trip count, so it has to see it.
            if not (rounds and place) or reports.current.get() is not None:
                return None
        return refusal if self._known_refusal(0) is refusal else None

    def _known_refusal(self, count: int) -> Refusal | None:
        # A recomputation has to decide as the first run did, whatever has happened since.
        if self._wait and count < 2 * self._refused_count and not internals.is_checkpointing():
            self._wait -= 1
            if self._passed is not None:
                self._passed += 1
            return self._refusal
        return Refusal(Reason.MODE) if internals.is_intercepted() else None

    def _remember(self, raised: Refusal, count: int) -> Refusal:
        # A copy, because a traceback would keep the user's tensors alive.
        kind = type(raised) if type(raised) in (FirstIterationDiffers, Futile) else Refusal
        self._refusal = refusal = raised.restated(kind)
        self._refused_count = count
        if type(raised) is Uncompiled and len(self._uncompiled) <= MAX_UNCOMPILED:
            self._patience = 0
        elif type(raised) is Hopeless:
            self._patience = MAX_WAIT
        elif raised.reason in _LASTING:
            self._patience = max(self._patience, MIN_WAIT)
        self._wait, self._patience = self._patience, min(4 * self._patience + 1, MAX_WAIT)
        return refusal

    @interpreter.without_collecting()
    def _attempt(
        self, visit: Visit, session: Session
    ) -> tuple[Program, Callable[[], None] | Trial]:
        try:
            return self._attempt_once(visit, session)
        except Refusal as refusal:
            faults.pass_interrupt(refusal)
            if not self._masking.gives_up(refusal):
                raise
        self._programs.forget()
        try:
            return self._attempt_once(visit, session)
        finally:
            if self._masking.is_on:
                self._programs.forget()

    def _attempt_once(
        self, visit: Visit, session: Session
    ) -> tuple[Program, Callable[[], None] | Trial]:
        try:
            start, objects = time.perf_counter(), visit.objects()
            key = self._programs.key(visit.values(self._chains), objects, session.options)
            try:
                if recalled := self._programs.recall(key, objects, session.number):
                    self._masking.note_replay()
                program, tables = recalled or interpreter.with_room(
                    self._captured, visit, key, objects, session
                )
            finally:
                reports.add_time("capture_seconds", start)
            if self._can_be_cut and session.options.weighs_costs:
                count = (visit.stop or visit.count or 0) - visit.done
                if 1 < (pieces := program.pieces(session.options)) < count / MIN_CHUNK:
                    raise Oversized(pieces)
            outcome = (
                Trial(program, objects, tables, session)
                if session.verifies
                else program.run(objects.items, tables, session.options, self)
            )
            reports.note_code(
                self._place, functools.partial(self._code, visit, program, objects, tables)
            )
            return program, outcome
        except (Refusal, internals.StopRecomputation):
            raise
        except host.LanesDiverge:
            raise Refusal(Reason.IRREGULAR, "the items of a list") from None
        except (NeedsCarriedValue, RecursionError):
            raise Refusal(Reason.RECURRENCE) from None
        except Exception as error:  # noqa: BLE001 - the loop still runs as written
            file, line = self._place
            faults.survive(error, "lift", f"the loop at {file}:{line} runs as written")
            raise Refusal(Reason.INTERNAL) from None

    def _captured(
        self, visit: Visit, key: Key | None, objects: Objects, session: Session
    ) -> tuple[Program, Sequence[Array]]:
        nest = Nest(_INTERPRETER, objects, ReadLog(can_replay=key is not None), session.options)
        nest.exchanging, exports = self._exchanging, Exports(nest)
        if self._is_exact:
            nest.choices = nest.expected = None
        elif key is not None:
            nest.masks_branches = self._masking.applies(self._programs.has_missed, session.number)
        # A recomputation has to decide as the first run did, whatever has happened since.
        is_steady = nest.masks_branches or internals.is_checkpointing()
        nest.expects_replay = is_steady or self._programs.is_hopeful
        try:
            self._capture(visit, nest, exports)
        finally:
            nest.shadowed.clear()
            session.iterations += nest.reads_data * sessions.UNKNOWN_COUNT
        if key is not None and not self._programs.pays_for_key(nest.estimate):
            key, nest.read_log.can_replay = None, False
        program = commit.finish(nest, exports)
        if self._watches_states and any(x and x.has_steps for x in program.split.values()):
            raise Refusal(Reason.ESCAPE, "the gradient of a state may be watched")
        exports.check_paths(self._watches_states)
        self._masking.weigh(nest, program)
        if key is not None:
            self._programs.keep(key, nest.read_log, program)
        return program, nest.read_log.results()

    def _code(
        self, visit: Visit, program: Program, objects: Objects, tables: Sequence[Array]
    ) -> reports.Writers:
        chains = [*visit.iterated, *self._chains]
        found = [(n, frames.look_outside(visit.scope, n, {}), path) for n, path in chains]
        listed = listing.writer(self._place, program, objects, tables, listing.names_of(found))
        general = pastable.writer(self._source, program, objects, tables, Variables(found))
        return reports.Writers(listed, general)
