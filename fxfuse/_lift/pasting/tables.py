"""Finds the expression behind each index table and each Python number of a recording."""

from __future__ import annotations

import ast
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from sympy import Expr

from fxfuse._graph.recording import HostArray
from fxfuse._lift.pasting import variables
from fxfuse._lift.pasting.formulas import Formulas, attempt, items_of, text
from fxfuse._lift.pasting.outline import Counter, Outline, Unmatched, built_in_operands, parsed
from fxfuse._lift.pasting.variables import Variables
from fxfuse._lift.syntax import liveness

_BUILTINS = {"len": len, "min": min, "max": max, "float": float, "int": int}
_ERRORS = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def _text(number: float) -> str:
    return repr(number) if math.isfinite(number) else f"float('{number}')"


def _is_arithmetic(function: ast.expr) -> bool:
    name = ast.unparse(function)
    return name in ("abs", "max", "min", "pow", "round") or name.startswith(("math.", "np."))


class Tables:
    """Evaluates the loop's arithmetic for all lanes at once, on copies of its variables.

    Only operators, subscripts and a few pure calls are evaluated, and none of the user's code.
    """

    def __init__(self, formulas: Formulas, outline: Outline, found: Variables) -> None:
        self._formulas, self._outline, self._variables = formulas, outline, found
        #: The variables whose elements the chosen expressions read.
        self.read: set[str] = set()

    def number(self, wanted: float, volumes: Sequence[Expr]) -> str:
        """The expression for a Python number. One that is not in sight may be a size."""
        found = [
            ast.unparse(node)
            for _, node, value in self._evaluated({}, "'cpu'", False)
            if type(value) is type(wanted) and math.isclose(value, wanted, rel_tol=1e-12)
        ]
        if found:
            first, *others = dict.fromkeys(found)
            self._formulas.conditions |= dict.fromkeys(f"{first} == {other}" for other in others)
            return first
        if self._variables.has_helpers or self._rounded() or not float(wanted).is_integer():
            raise Unmatched
        if wanted in (0, 1):
            return _text(wanted)
        return text(self._formulas.simplified(self._formulas.choose_one(int(wanted), volumes)))

    def _rounded(self) -> list[ast.Call]:
        """The calls that have no spelling, and may give what is at hand by chance."""
        return [
            x
            for x in self._outline.expressions
            if isinstance(x, ast.Call) and ast.unparse(x.func) in ("abs", "max", "min", "round")
        ]

    def pin(self, built_in: Container[float]) -> None:
        """Asserts the numbers that are built into an op, or go into a call with no spelling."""
        found = {node: (shown, x) for node, shown, x in self._evaluated({}, "'cpu'", False)}
        for use in self._outline.expressions:
            if isinstance(use, ast.Call):
                is_opaque = use not in found and _is_arithmetic(use.func)
                given = [*use.args, *(x.value for x in use.keywords)]
            else:
                given = built_in_operands(use)
                is_power = isinstance(use, ast.BinOp) and isinstance(use.op, ast.Pow)
                is_opaque = not is_power and all(
                    x in found or isinstance(x, ast.Constant) for x in given
                )
            for node in [x for each in given for x in getattr(each, "elts", [each]) if x in found]:
                shown, value = found[node]
                is_built_in = type(value) is float and value in built_in
                if type(value) in (int, float) and (is_opaque or is_built_in):
                    if liveness.mentioned([shown]):
                        self._formulas.conditions[f"{ast.unparse(shown)} == {_text(value)}"] = None

    def table(self, wanted: HostArray, lanes: Sequence[Counter], device: str) -> ast.expr:
        """The expression for a table over these lanes, and perhaps over dimensions of its own."""
        if any(x.name in liveness.mentioned(self._rounded()) for x in lanes):
            raise Unmatched
        data = torch.as_tensor(np.array(wanted.data))
        places = {x.name: (x, len(lanes) - 1 - k) for k, x in enumerate(lanes)}
        found = {
            ast.unparse(node): node
            for _, node, value in self._evaluated(places, device, data.is_floating_point())
            if isinstance(value, torch.Tensor)
            and value.shape == data.shape
            and value.is_floating_point() == data.is_floating_point()
            and torch.allclose(value.to(data.dtype), data, rtol=1e-12, atol=0)
        }
        # Of an expression and its parts, the whole is what the loop uses.
        whole = [x for key, x in found.items() if not any(key in k for k in found if k != key)]
        if len(whole) != 1:
            raise Unmatched
        self.read |= {x.id for x in ast.walk(whole[0]) if isinstance(x, ast.Name)}
        return whole[0]

    def _evaluated(
        self, places: Mapping[str, tuple[Counter, int]], device: str, is_float: bool
    ) -> Iterator[tuple[ast.expr, ast.expr, Any]]:
        """Each expression that has a spelling, with that and its value."""
        scope = {**self._variables.values, "torch": torch, "__builtins__": _BUILTINS}
        for node in self._outline.expressions:
            shown, run = (
                attempt(_Spelling(self._formulas, scope, places, x).of, node, is_float)
                for x in (device, "'cpu'")
            )
            if shown is not None:
                code = compile(ast.fix_missing_locations(ast.Expression(run)), "<loop>", "eval")
                try:
                    yield node, shown, eval(code, scope)
                except _ERRORS:
                    continue


class _Spelling:
    """`places` gives each counter the number of dimensions that follow its own."""

    def __init__(
        self,
        formulas: Formulas,
        values: Mapping[str, Any],
        places: Mapping[str, tuple[Counter, int]],
        device: str,
    ) -> None:
        self._formulas, self._values, self._places, self._device = formulas, values, places, device

    def _formula(self, formula: Expr) -> ast.expr:
        """Variables such as `self.k` are single names again."""
        return Outline.written_out(parsed(text(self._formulas.simplified(formula))), self._values)

    def _count(self, name: str) -> Expr:
        return self._formulas.of(self._places[name][0].stop)

    def of(self, node: ast.expr, is_float: bool = False) -> ast.expr:
        formula = attempt(self._formulas.of, node)
        if formula is not None and self._formulas.value(formula) is not None:
            return self._formula(formula)
        match node:
            case ast.Constant(float()):
                return node
            case ast.Attribute(ast.Name("math" | "np" | "torch"), "pi" | "e" as name):
                return ast.Constant(getattr(math, name))
            case ast.Name(name) if name in self._places:
                dtype = "dtype=torch.float64, " * is_float
                index = f"[:{', None' * self._places[name][1]}]" * bool(self._places[name][1])
                code = f"torch.arange(COUNT, {dtype}device={self._device}){index}"
                return parsed(code, COUNT=self._formula(self._count(name)))
            case ast.Name(name) if type(self._values.get(name)) is float:
                return node
            case ast.Name() | ast.Subscript():
                return self._read(node, is_float)
            case ast.UnaryOp(ast.USub() as op, operand):
                return ast.UnaryOp(op, self.of(operand, is_float))
            case ast.BinOp(left, op, right):
                return ast.BinOp(self.of(left, is_float), op, self.of(right, is_float))
            case ast.Call(ast.Attribute(ast.Name("math" | "np"), name), [x], []):
                if name == "sqrt":
                    return parsed("x ** 0.5", x=self.of(x, is_float))
                if hasattr(math, name):
                    code = f"torch.{name}(torch.as_tensor(x, dtype=torch.float64))"
                    code = code if self._places else f"float({code})"
                    return parsed(code, x=self.of(x, is_float))
            case ast.Call(ast.Attribute(ast.Name("math"), "log"), [x, base], []):
                return self.of(parsed("math.log(x) / math.log(b)", x=x, b=base), is_float)
            case ast.Call(ast.Name("int" | "float" as name), [x], []) if not self._places:
                return parsed(f"{name}(x)", x=self.of(x))
            case ast.Call(ast.Name("int"), [x], []) | ast.Call(ast.Attribute(x, "item"), [], []):
                return self.of(x)
        raise Unmatched

    def _read(self, node: ast.expr, is_float: bool) -> ast.expr:
        """`a[i][j]` for all lanes, where `a` holds numbers."""
        items: list[ast.expr] = []
        while isinstance(node, ast.Subscript):
            own = items_of(node)
            if items and any(isinstance(x, ast.Slice) for x in own):
                raise Unmatched
            node, items = node.value, [*own, *items]
        if not isinstance(node, ast.Name) or not variables.is_data(self._values.get(node.id)):
            raise Unmatched
        sizes = self._formulas.shape(node.id)
        if not isinstance(self._values[node.id], torch.Tensor):
            dtype = "dtype=torch.float64, " * is_float
            node = parsed(f"torch.tensor(DATA, {dtype}device={self._device})", DATA=node)
        index = self._index(items, sizes)
        while index and ast.unparse(index[-1]) == ":":
            index.pop()
        joined = index[0] if len(index) == 1 else ast.Tuple(index, ast.Load())
        return ast.Subscript(node, joined, ast.Load()) if index else node

    def _index(self, items: Sequence[ast.expr], sizes: Sequence[Expr]) -> list[ast.expr]:
        """Counters that stand alone and in order need no gather."""
        names = [x.id for x in items if isinstance(x, ast.Name) and x.id in self._places]
        uses = sum(
            isinstance(x, ast.Name) and x.id in self._places for y in items for x in ast.walk(y)
        )
        is_plain = names == list(self._places) and uses == len(names)
        index: list[ast.expr] = []
        for item, size in zip(items, sizes, strict=False):
            if isinstance(item, ast.Slice):
                bounds = (x and self.of(x) for x in (item.lower, item.upper, item.step))
                index.append(ast.Slice(*bounds))
            elif is_plain and isinstance(item, ast.Name) and item.id in names:
                count = self._count(item.id)
                index.append(
                    ast.Slice(
                        None,
                        None
                        if self._formulas.simplified(count - size) == 0
                        else self._formula(count),
                    )
                )
            else:
                index.append(self.of(item))
        return index
