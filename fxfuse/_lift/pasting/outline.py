"""The expressions of a loop, each written out in terms of counters and of outer variables.

In `for i, row in enumerate(x): j = i + 1; out[j] = row`, the store is `out[#0 + 1] = x[#0]`, and
the counter `#0` runs up to `len(x)`. Each variable is one `Name`, also if it reads `self.k`.
"""

from __future__ import annotations

import ast
import contextlib
import copy
from collections.abc import Container, Sequence
from typing import NamedTuple

from fxfuse._lift.syntax import liveness
from fxfuse._lift.syntax.liveness import called_name

_BRANCHES = (ast.If, ast.IfExp, ast.While, ast.Try, ast.Match, ast.Break, ast.BoolOp, ast.Lambda)
_UNKNOWN = ast.Constant(...)


class Unmatched(Exception):
    """Something in the graph cannot be traced back to the loop's source."""


class Counter(NamedTuple):
    """It runs from 0 up to `stop`."""

    name: str
    stop: ast.expr


def parsed(text: str, **parts: ast.expr) -> ast.expr:
    """An expression, with these trees in place of some names."""

    class Fill(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return parts.get(node.id, node)

    made: ast.expr = Fill().visit(ast.parse(text, mode="eval").body)
    return made


class Outline(ast.NodeTransformer):
    """`known` are the outer variables. `defined` has expressions that some of them stand for."""

    def __init__(
        self, body: Sequence[ast.stmt], known: Container[str], defined: dict[str, ast.expr]
    ) -> None:
        self._known, self._locals = known, dict(defined)
        self.counters: list[Counter] = []
        self._roots: list[ast.expr] = []
        for statement in copy.deepcopy(list(body)):
            self.visit(statement)
        self.expressions = [
            node for root in self._roots for node in ast.walk(root) if isinstance(node, ast.expr)
        ]

    @staticmethod
    def written_out(
        node: ast.expr, known: Container[str], defined: dict[str, ast.expr] | None = None
    ) -> ast.expr:
        """One expression in the same form, or an unknown one."""
        with contextlib.suppress(Unmatched):
            return Outline([ast.Expr(node)], known, defined or {}).expressions[0]
        return _UNKNOWN

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, _BRANCHES):
            raise Unmatched
        node = super().generic_visit(node)
        if isinstance(node, ast.stmt):
            self._roots += [x for x in ast.iter_child_nodes(node) if isinstance(x, ast.expr)]
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._locals.get(node.id, node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if (text := ast.unparse(node)) in self._known:
            return ast.Name(text, ast.Load())
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> None:
        self._roots.append(value := self.visit(node.value))
        for target in node.targets:
            self._bind(target, value)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.visit(
            ast.Assign([node.target], ast.BinOp(copy.deepcopy(node.target), node.op, node.value))
        )

    def _bind(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Name):
            self._locals[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            for k, part in enumerate(target.elts):
                self._bind(part, item_of(value, k))
        else:
            self._roots.append(self.visit(target))

    def visit_For(self, node: ast.For) -> None:
        self._enter(node.target, node.iter)
        for statement in node.body:
            self.visit(statement)
        self._locals |= dict.fromkeys(liveness.assigned([node]), _UNKNOWN)

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> ast.expr:
        outer = dict(self._locals)
        for clause in node.generators:
            if clause.ifs:
                raise Unmatched
            self._enter(clause.target, clause.iter)
        self._roots.append(self.visit(node.elt))
        self._locals = outer
        return _UNKNOWN

    visit_GeneratorExp = visit_ListComp

    def _enter(self, target: ast.expr, iterable: ast.expr) -> None:
        name = f"#{len(self.counters)}"
        count, item = _iterated(self.visit(iterable), ast.Name(name, ast.Load()))
        self.counters.append(Counter(name, count))
        self._roots.append(item)
        self._bind(target, item)


def item_of(value: ast.expr, k: int) -> ast.expr:
    """`value[k]`."""
    if isinstance(value, ast.Tuple) and k < len(value.elts):
        return value.elts[k]
    return parsed(f"x[{k}]", x=value)


def built_in_operands(node: ast.expr) -> list[ast.expr]:
    """The operands of an operator whose values may leave no number of their own in the graph."""
    match node:
        case ast.Compare(left, _, others):
            return [left, *others]
        case (
            ast.UnaryOp(ast.Not(), operand)
            | ast.BinOp(ast.List() | ast.Tuple(), ast.Mult(), operand)
            | ast.BinOp(operand, ast.Mult(), ast.List() | ast.Tuple())
            | ast.BinOp(_, ast.Pow(), operand)
        ):
            return [operand]
    return []


def _iterated(iterable: ast.expr, at: ast.expr) -> tuple[ast.expr, ast.expr]:
    """The length of an iterable, and its item at a position."""
    match iterable:
        case ast.Call(ast.Name("range"), [stop]):
            return stop, at
        case ast.Call(ast.Name("range"), [start, stop, *rest]):
            parts = {"a": start, "b": stop, "s": (rest or [ast.Constant(1)])[0], "i": at}
            return parsed("-((a - b) // s)", **parts), parsed("a + s * i", **parts)
        case ast.Call(ast.Name("enumerate"), [inner, *rest], keywords):
            count, item = _iterated(inner, at)
            starts = [*rest, *(keyword.value for keyword in keywords)]
            number = parsed("a + i", a=starts[0], i=at) if starts else at
            return count, ast.Tuple([number, item], ast.Load())
        case ast.Call(ast.Name("zip"), parts):
            counts, items = zip(*(_iterated(part, at) for part in parts), strict=True)
            return ast.Call(parsed("min"), list(counts), []), ast.Tuple(list(items), ast.Load())
        case ast.Call(ast.Name("reversed"), [inner]):
            count = _iterated(inner, at)[0]
            return _iterated(inner, parsed("n - 1 - i", n=count, i=at))
        case ast.Call(ast.Attribute(inner, "tolist" | "unbind"), [] | [ast.Constant(0)], []):
            return _iterated(inner, at)
    return parsed("len(x)", x=iterable), parsed("x[i]", x=iterable, i=at)


def definitions(function: Sequence[ast.stmt], loop: Sequence[ast.stmt]) -> dict[str, ast.expr]:
    """Variables that were last set to a size, or to the number with which a total begins."""
    found: dict[str, ast.expr] = {}
    assigns = [x for x in liveness.walk_scope(function) if isinstance(x, ast.Assign)]
    for node in sorted((x for x in assigns if x.lineno < loop[0].lineno), key=lambda x: x.lineno):
        for target in node.targets:
            if isinstance(target, ast.Tuple):
                pairs = [(x, item_of(node.value, k)) for k, x in enumerate(target.elts)]
            else:
                pairs = [(target, node.value)]
            found |= {x.id: value for x, value in pairs if isinstance(x, ast.Name)}
    totals = liveness.assigned(loop)
    return {
        name: value
        for name, value in found.items()
        if (isinstance(value, ast.Constant) if name in totals else _is_size(value))
    }


def _is_size(value: ast.expr) -> bool:
    return any(
        (isinstance(x, ast.Attribute) and x.attr == "shape")
        or (isinstance(x, ast.Call) and called_name(x) in ("len", "size", "numel"))
        for x in ast.walk(value)
    )
