"""Runs statements for all lanes at once. Each handler says whether any lane goes on."""

from __future__ import annotations

import ast
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fxfuse._base import packages
from fxfuse._base.refusals import ReadsState, Reason, Refusal, Undecided
from fxfuse._lift.control import contexts, expressions, generators, predication
from fxfuse._lift.control.expressions import evaluate, evaluate_or_carried
from fxfuse._lift.library import arrays, attributes, containers
from fxfuse._lift.primitives import extremes, indexing, operators, updates
from fxfuse._lift.state import branches, host, lists, memory, sequences
from fxfuse._lift.state.frames import Frame
from fxfuse._lift.state.nest import Mark, Nest
from fxfuse._lift.state.values import (
    UNBOUND,
    UNKNOWN,
    Carried,
    LaneList,
    NeedsCarriedValue,
    Value,
    View,
)
from fxfuse._lift.syntax import liveness, rebuilds
from fxfuse._lift.syntax.facts import RESULT


def block(frame: Frame, body: Sequence[ast.stmt], ends_iteration: bool = False) -> bool:
    """Runs statements in order."""
    for k, node in enumerate(body):
        handler = _HANDLERS.get(type(node), _unsupported)
        try:
            if not attempt(frame, node, functools.partial(handler, frame, node)):
                return False
        except Undecided:
            return predication.both_ways(frame, body[k:], block, ends_iteration)
    return True


def attempt(frame: Frame, node: ast.AST, run: Callable[[], bool]) -> bool:
    """Runs one step, again for each group of lanes if they turn out to differ."""
    nest, variables, exits = frame.nest, frame.variables, frame.exits
    mark, frame.space = nest.mark(), nest.space
    outer, nest.statement = nest.statement, node
    nest.estimate.statements += 1
    try:
        nest.check_budget()
        try:
            goes_on = run()
            if len(nest.heap.effects) > mark.heap.effects and nest.heap.arrays:
                arrays.fill(nest, mark)
            return goes_on
        except host.Raised as raised:
            if frame.trying != frame.depth or raised.space.levels != mark.space.levels:
                raise
            if raised.space.size == mark.space.size:
                nest.space = mark.space
                frame.exits += (frame.leave(ast.Raise, raised.error),)
                return False
            key = raised.space.locate_in(mark.space)[0]
        except host.LanesDiverge as split:
            key = branches.accept(split, mark.space)
        except ReadsState as refusal:
            if nest.rehearses and type(refusal) is not Undecided:
                raise NeedsCarriedValue from None
            raise
        nest.rollback(mark)
        frame.variables, frame.exits = variables, exits
        return frame.fork(key, lambda _: attempt(frame, node, run), frame.facts.live_after(node))
    except NeedsCarriedValue:
        if not frame.depth:
            raise
        nest.rollback(mark)
        nest.incomplete = True
        frame.variables = variables | dict.fromkeys(frame.facts.affected(node), UNKNOWN)
        frame.exits = exits
        return True
    except Refusal as refusal:
        if refusal.place is None and not packages.is_platform(frame.function):
            refusal.place = frame.function.__code__.co_filename, getattr(node, "lineno", 0)
        if type(refusal) is Undecided:
            nest.rollback(mark)
            frame.variables, frame.exits = variables, exits
        raise
    finally:
        nest.statement = outer


def assign(frame: Frame, target: ast.expr, value: Value) -> bool:
    """Binds or stores a value."""
    nest = frame.nest
    if isinstance(target, ast.Name):
        frame.store(target.id, value)
    elif isinstance(target, ast.Subscript):
        owner, index = evaluate(frame, target.value), evaluate(frame, target.slice)
        containers.store(nest, owner, index, _stored(nest, value))
    elif isinstance(target, ast.Attribute):
        attributes.store(nest, evaluate(frame, target.value), target.attr, _stored(nest, value))
    elif isinstance(target, ast.Tuple | ast.List):
        items = (
            value
            if type(value) is tuple
            else sequences.unpacked(nest, expressions.known(nest, value))
        )
        for part, item in _matched(frame, target.elts, items):
            assign(frame, part, item)
    return True


def _stored(nest: Nest, value: Value) -> Value:
    return value if type(value) is Carried else expressions.known(nest, value)


def _matched(
    frame: Frame, targets: list[ast.expr], items: Sequence[Value]
) -> list[tuple[ast.expr, Value]]:
    targets, items = list(targets), list(items)
    for k, target in enumerate(targets):
        if isinstance(target, ast.Starred) and len(items) >= len(targets) - 1:
            end = k + len(items) - len(targets) + 1
            rest = tuple(expressions.known(frame.nest, item) for item in items[k:end])
            targets[k], items[k:end] = target.value, [LaneList(frame.nest.space, rest)]
    if len(items) != len(targets):
        raise Refusal(Reason.RAISES, "ValueError")
    return list(zip(targets, items, strict=True))


def _assign(frame: Frame, node: ast.Assign) -> bool:
    first = node.targets[0]
    if frame.nest.private and _rebuild(frame, node):
        return True
    if (other := frame.facts.meets_itself(node)) is not None and _extreme(frame, node, other):
        return True
    if (rows := frame.facts.transposed(node)) is not None and frame.load("zip") is zip:
        count = len(vars(first)["elts"])
        return assign(frame, first, sequences.columns(frame.nest, evaluate(frame, rows), count))
    if isinstance(first, ast.Subscript) and frame.facts.adds_to_itself(node):
        assert isinstance(node.value, ast.BinOp)
        begun, owner = frame.nest.mark(), evaluate(frame, first.value)
        if memory.is_tensor(frame.nest, owner):
            index, op = evaluate(frame, first.slice), expressions.OPERATORS[type(node.value.op)]
            amount = functools.partial(_operand, frame, node.value.right, begun, frame.nest.mark())
            updates.update_item(frame.nest, owner, index, op, amount, in_place=False)
            return True
    if (
        isinstance(first, ast.Tuple)
        and isinstance(node.value, ast.Tuple)
        and len(node.targets) == 1
    ):
        if not any(
            isinstance(n, ast.Starred | ast.Tuple | ast.List) for n in first.elts + node.value.elts
        ):
            return assign(frame, first, tuple([_bound(frame, node, x) for x in node.value.elts]))
    if isinstance(first, ast.Tuple) and isinstance(node.value, ast.ListComp | ast.GeneratorExp):
        # The items get names of their own, so they had better not be lanes of one buffer.
        frame.facts.loop(frame.facts.as_loop(node.value)).unroll = True
    value = _bound(frame, node, node.value)
    for target in node.targets:
        assign(frame, target, value)
    return True


def _bound(frame: Frame, statement: ast.Assign | ast.AnnAssign, node: ast.expr) -> Value:
    """A value to assign. After `alias = total`, `alias += x` changes both if they are a tensor."""
    value = evaluate_or_carried(frame, node)
    if type(value) is Carried and frame.facts.may_share(statement, node):
        value.carry.is_shared = True
    return value


def _operand(frame: Frame, node: ast.expr, begun: Mark, ended: Mark) -> Value:
    """The rest of an assignment whose target was evaluated between the marks, and only there."""
    value = evaluate(frame, node)
    if generators.is_disturbed(frame.nest, begun, ended):
        raise Refusal(Reason.ALIAS, "an assignment's value moves its target")
    return value


def _rebuild(frame: Frame, node: ast.Assign) -> bool:
    """Makes `a = a.scatter(...)` in place, if `a` is a loop's private copy."""
    if (found := rebuilds.call_in(node)) is None:
        return False
    nest, (place, method, call) = frame.nest, found
    if type(held := frame.variables.get(place)) is not View or held.buffer not in nest.private:
        return False
    nest.change(nest, "rebuilds", (*nest.rebuilds, (held.buffer, nest.space)))
    if method.attr != "clone":
        changing = ast.Attribute(method.value, f"{method.attr}_", ast.Load())
        evaluate(frame, ast.copy_location(ast.Call(changing, call.args, call.keywords), call))
    return True


def _extreme(frame: Frame, node: ast.Assign, other: ast.expr) -> bool:
    """Tries `a[i] = torch.maximum(a[i], other)` as an update that commutes."""
    nest, (target,), call = frame.nest, node.targets, node.value
    assert isinstance(target, ast.Subscript) and isinstance(call, ast.Call)
    mark, function, owner = nest.mark(), evaluate(frame, call.func), evaluate(frame, target.value)
    if extremes.is_op(function) and memory.is_tensor(nest, owner):
        index = evaluate(frame, target.slice)
        operand = functools.partial(_operand, frame, other, mark, nest.mark())
        place, copies = indexing.subscript(nest, owner, index)
        if not copies and extremes.update(nest, place, function, operand()):
            return True
    nest.rollback(mark)
    return False


def _annotated(frame: Frame, node: ast.AnnAssign) -> bool:
    return node.value is None or assign(frame, node.target, _bound(frame, node, node.value))


def _augmented(frame: Frame, node: ast.AugAssign) -> bool:
    nest, target, op = frame.nest, node.target, expressions.OPERATORS[type(node.op)]
    amount = functools.partial(evaluate, frame, node.value)
    if isinstance(target, ast.Name):
        current = expressions.variable(frame, target.id)
        return assign(frame, target, operators.augmented(nest, op, current, amount()))
    owner = evaluate(frame, target.value)

    def updated(load: Callable[[], Value]) -> tuple[Value, bool]:
        """The result, and whether the target holds it already. The amount may have replaced it."""
        begun, current = nest.mark(), _stored(nest, load())
        ended, result = nest.mark(), operators.augmented(nest, op, current, amount())
        return result, result is current and not generators.is_disturbed(nest, begun, ended)

    if isinstance(target, ast.Attribute):
        result, is_there = updated(lambda: attributes.get(nest, owner, target.attr))
        if not is_there or not attributes.is_data(nest, owner, target.attr):
            attributes.store(nest, owner, target.attr, result)
        return True
    index = evaluate(frame, target.slice)
    if memory.is_tensor(nest, owner):
        updates.update_item(nest, owner, index, op, amount, in_place=True)
    elif type(host.sample(owner)) is np.ndarray:
        arrays.store(nest, host.one_type(nest.space, owner), index, amount(), op)
    else:
        result, is_there = updated(lambda: containers.item(nest, owner, index))
        if not is_there or not containers.is_built_in(nest, owner):
            containers.store(nest, owner, index, result)
    return True


def _expression(frame: Frame, node: ast.Expr) -> bool:
    nest, value = frame.nest, node.value
    if isinstance(value, ast.Yield | ast.YieldFrom) and RESULT not in frame.variables:
        raise Refusal(Reason.SYNTAX, "yield")
    if isinstance(value, ast.Yield):
        item = evaluate(frame, value.value) if value.value else None
        lists.append(nest, frame.load(RESULT), item)
        nest.change(nest, "yielded", (*nest.yielded, (item, nest.mark())))
    elif isinstance(value, ast.YieldFrom):
        sequences.extend(nest, frame.load(RESULT), evaluate(frame, value.value))
    else:
        evaluate_or_carried(frame, value)
    return True


def _if(frame: Frame, node: ast.If) -> bool:
    if isinstance(node.body[-1], ast.Raise):
        test = expressions.expected(frame, node.test, False)
    else:
        test = expressions.condition(frame, node.test)
    arms = node.orelse, node.body
    return frame.fork(test, lambda k: block(frame, arms[k]), frame.facts.live_after(node))


def _jump(frame: Frame, node: ast.Break | ast.Continue | ast.Return) -> bool:
    returned = getattr(node, "value", None)
    value = None if returned is None else evaluate(frame, returned)
    frame.exits += (frame.leave(type(node), value),)
    return False


def _assert(frame: Frame, node: ast.Assert) -> bool:
    if __debug__:
        parts = branches.partition(frame.nest, expressions.expected(frame, node.test, True))
        for holds, space in parts:
            if not holds:
                raise (
                    host.Raised(AssertionError, space)
                    if node.msg is None
                    else Refusal(Reason.RAISES, "AssertionError")
                )
    return True


def _delete(frame: Frame, node: ast.Delete) -> bool:
    for target in node.targets:
        if isinstance(target, ast.Name):
            evaluate(frame, target)
            frame.store(target.id, UNBOUND)
        elif isinstance(target, ast.Subscript):
            containers.delete(
                frame.nest, evaluate(frame, target.value), evaluate(frame, target.slice)
            )
        else:
            raise Refusal(Reason.EFFECT, "del")
    return True


def _with(frame: Frame, node: ast.With) -> bool:
    return contexts.run_with(frame, node, block, assign)


def _try(frame: Frame, node: ast.Try) -> bool:
    return contexts.run_try(frame, node, block)


def _import(frame: Frame, node: ast.Import | ast.ImportFrom) -> bool:
    """Only a module that is loaded already can be imported without running anything."""
    for alias in node.names:
        name = node.module if isinstance(node, ast.ImportFrom) else alias.name
        if getattr(node, "level", 0) or name is None or sys.modules.get(name) is None:
            raise Refusal(Reason.SYNTAX, "import")
        found: Value = sys.modules[name if alias.asname else name.partition(".")[0]]
        if isinstance(node, ast.ImportFrom):
            found = attributes.get(frame.nest, sys.modules[name], alias.name)
        frame.store(liveness.imported_name(alias), found)
    return True


def _define(frame: Frame, node: ast.FunctionDef) -> bool:
    decorators = [evaluate(frame, decorator) for decorator in node.decorator_list]
    made: Value = expressions.closure(frame, node)
    for decorator in reversed(decorators):
        made = frame.nest.interpreter.call(frame.nest, decorator, (made,), {})
    frame.store(node.name, made)
    return True


def _raise(frame: Frame, node: ast.Raise) -> bool:
    made = node.exc
    error = made and evaluate(frame, made.func if isinstance(made, ast.Call) else made)
    is_built_in = isinstance(error, type) and error.__module__ == "builtins"
    if node.cause or not (is_built_in and isinstance(error, type) and issubclass(error, Exception)):
        raise Refusal(Reason.RAISES, "raise")
    if error is NotImplementedError and packages.of(frame.function) == "fxfuse":
        # A polyfill gives up. Eager raises nothing, so the user's `except` must not see this.
        raise Refusal(Reason.RAISES, error.__name__)
    for argument in made.args if isinstance(made, ast.Call) else ():
        evaluate(frame, argument)
    raise host.Raised(error, frame.nest.space)


def _unsupported(frame: Frame, node: ast.stmt) -> bool:
    changes_state = isinstance(node, ast.Global | ast.Nonlocal)
    raise Refusal(Reason.EFFECT if changes_state else Reason.SYNTAX, type(node).__name__.lower())


_HANDLERS: dict[type, Callable[[Frame, Any], bool]] = {
    ast.Assign: _assign,
    ast.AnnAssign: _annotated,
    ast.AugAssign: _augmented,
    ast.Expr: _expression,
    ast.If: _if,
    ast.For: lambda frame, node: frame.nest.interpreter.loop(
        frame, node, evaluate(frame, node.iter)
    ),
    ast.While: lambda frame, node: frame.nest.interpreter.loop(frame, node, None),
    ast.With: _with,
    ast.Try: _try,
    ast.Import: _import,
    ast.ImportFrom: _import,
    ast.Assert: _assert,
    ast.Delete: _delete,
    ast.FunctionDef: _define,
    ast.Raise: _raise,
    ast.Pass: lambda frame, node: True,
    **dict.fromkeys((ast.Break, ast.Continue, ast.Return), _jump),
}
