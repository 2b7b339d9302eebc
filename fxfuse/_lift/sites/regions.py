"""Regions: a loop that fills a list, together with the later loops that are its only readers.

On its own the first loop would have to hand out one tensor per iteration. In one nest with its
readers, the list never exists. A call that reads a generator is a region too, since only with its
reader can a generator be lifted. So is a comprehension that makes a dict.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Sequence
from types import FunctionType

from fxfuse._base import packages
from fxfuse._base.refusals import Reason, Refusal
from fxfuse._lift.control import statements
from fxfuse._lift.pasting.function import LoopSource
from fxfuse._lift.sites import site, visits
from fxfuse._lift.sites.attempts import Attempts
from fxfuse._lift.sites.exports import Exports, Fate
from fxfuse._lift.sites.visits import Visit
from fxfuse._lift.state import frames, lookup
from fxfuse._lift.state.frames import Frame
from fxfuse._lift.state.nest import Nest
from fxfuse._lift.state.values import LaneList, Value
from fxfuse._lift.syntax import liveness
from fxfuse._lift.syntax.consumers import is_consumer
from fxfuse._lift.syntax.facts import Facts, chains

MAX_STATEMENTS = 8
_LOOPS = (ast.For, ast.ListComp, ast.GeneratorExp)
_LEAVES = (ast.Break, ast.Continue, ast.Return, ast.Yield, ast.YieldFrom, ast.Await, ast.NamedExpr)


def _new_lists(node: ast.stmt) -> list[str]:
    match node:
        case ast.Assign([ast.Name(name)], ast.ListComp() | ast.List([])):
            return [name]
        case ast.Assign([ast.Tuple(names)], ast.Tuple(values)):
            pairs = zip(names, values, strict=False)
            return [n.id for n, v in pairs if isinstance(n, ast.Name) and isinstance(v, ast.List)]
    return []


def _new_iterator(node: ast.stmt) -> list[str]:
    match node:
        case ast.Assign(
            [ast.Name(name)], ast.GeneratorExp() | ast.Call(ast.Name("zip" | "map" | "enumerate"))
        ):
            return [name]
    return []


def _is_read_by_a_loop(name: str, node: ast.stmt) -> bool:
    loops = [n for n in liveness.walk_scope([node]) if isinstance(n, _LOOPS)]
    inside = [n for loop in loops for n in ast.walk(loop)]
    appends = {n.value for n in inside if isinstance(n, ast.Attribute) and n.attr == "append"}
    return any(isinstance(n, ast.Name) and n.id == name and n not in appends for n in inside)


def _only_reduces(following: Sequence[ast.stmt]) -> bool:
    """Whether the next statement is like `return torch.stack(items).sum(0)`."""
    if not following or not isinstance(following[0], ast.Return | ast.Assign):
        return False
    names = {liveness.called_name(n) for n in ast.walk(following[0]) if isinstance(n, ast.Call)}
    return bool(names & {"sum", "mean"}) and names <= {"stack", "cat", "sum", "mean"}


def length(facts: Facts, block: Sequence[ast.stmt]) -> int:
    """How many of these statements form a region that starts with the first."""
    iterator = _new_iterator(block[0])
    for name in _new_lists(block[0]) or iterator:
        is_used = iterator or not facts.is_only_consumed(name, block[0])
        if name in (facts.live_after(block[0]) or ()) and is_used:
            for count, node in enumerate(block[1:MAX_STATEMENTS], 2):
                if not all(map(can_move, block[:count])):
                    break
                if isinstance(node, ast.Return) or name not in (facts.live_after(node) or ()):
                    if _is_read_by_a_loop(name, node) or (iterator and count == 2):
                        return count + (
                            not isinstance(node, ast.Return) and _only_reduces(block[count:])
                        )
                    break
    return 0


class RegionSite:
    """Some consecutive statements, of which only the last may return."""

    def __init__(self, facts: Facts, body: Sequence[ast.stmt], file: str) -> None:
        self.facts, self.body = facts, body
        first = next((n for x in body for n in ast.walk(x) if isinstance(n, _LOOPS)), body[0])
        self.place = file, first.lineno
        self._attempts = Attempts(
            LoopSource(self.place, body, facts.body), chains(body), self._capture, False
        )

    def region(self, scope: FunctionType) -> list[Value] | None:
        """None if the statements have yet to run. Otherwise what they return, in a list."""
        visit = Visit((None, None), scope)
        if visit.session is None or visit.session.options.verify:
            return None
        return None if self._attempts.lift(visit, visit.session) else visit.result or [None]

    def _capture(self, visit: Visit, nest: Nest, exports: Exports) -> None:
        facts, last, cells = self.facts, self.body[-1], frames.cells_of(visit.scope)
        assigned = liveness.assigned(self.body)
        if not assigned <= cells.keys():
            raise Refusal(Reason.EFFECT, "a global variable")
        exports.spans_loops = True
        before = {name: frames.contents(cells[name]) for name in assigned}
        frame = Frame(nest, facts, visit.scope, assigned, before)
        nest.shadowed = {id(cells[name]): frame for name in assigned}
        if not statements.block(frame, self.body):
            exports.variable("result", frame.exits[0].value, list.append, visits.RESULT)
        if nest.lists:
            raise Refusal(Reason.ESCAPE)
        returns = isinstance(last, ast.Return)
        live = facts.outlives_return if returns else facts.live_after(last) or frozenset()
        results = {name: frame.variables[name] for name in sorted(assigned & live)}
        # The lists go first, since a variable may hold the last item of one.
        for name, value in list(results.items()):
            is_alone = sum(value is other for other in results.values()) == 1
            # What has been stored into a list is known only to the heap.
            if type(value) is LaneList and value.real is None and is_alone:
                only_consumed = not returns and facts.is_only_consumed(name, last)
                fate = Fate(only_consumed, only_consumed and facts.is_consumed_next(name, last))
                exports.new_list(name, value, fate, site.assign, nest.object_index(cells[name]))
                del results[name]
        for name, value in results.items():
            if value is not before[name]:
                exports.variable(name, value, site.assign, nest.object_index(cells[name]))


def can_move(node: ast.expr | ast.stmt) -> bool:
    """Whether an expression, or a statement that may itself be a jump, means the same in a nest."""
    has_leaves = any(isinstance(n, _LEAVES) and n is not node for n in liveness.walk_scope([node]))
    return not has_leaves and "super" not in liveness.mentioned([node])


def lazy_argument(call: ast.Call) -> ast.expr | None:
    """What may be a generator that the call reads, if no comprehension site stands for it."""
    first = call.args[0] if call.args else None
    if not (isinstance(call.func, ast.Name) and call.func.id in liveness.DRAINS):
        if isinstance(first, ast.Call) and is_consumer(call):
            inner = lazy_argument(first)
            return inner if isinstance(inner, ast.Call) else None
        return first if isinstance(first, ast.GeneratorExp) else None
    is_named = isinstance(first, ast.Call) and all(
        isinstance(n, ast.Name | ast.Attribute | ast.Load) for n in ast.walk(first.func)
    )
    return first if is_named else None


class ExpressionSite(RegionSite):
    """An expression around a `lazy` one: a comprehension, or a call of a generator or of `map`."""

    def __init__(self, facts: Facts, node: ast.expr, lazy: ast.expr, file: str) -> None:
        super().__init__(facts, [ast.copy_location(ast.Return(node), node)], file)
        self._callee = chains([lazy.func])[0] if isinstance(lazy, ast.Call) else None

    def region(self, scope: FunctionType) -> list[Value] | None:
        if self._callee is not None:
            name, path = self._callee
            found: object = frames.look_outside(scope, name, {})
            for step in path:
                method = lookup.on_class(type(found).__mro__, step)
                found = method if type(method) is FunctionType else lookup.stored(found, step)
            is_own = type(found) is FunctionType and not packages.is_platform(found)
            if found is not map and not (is_own and inspect.isgeneratorfunction(found)):
                return None
        return super().region(scope)
