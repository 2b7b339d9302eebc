"""Integer formulas in a loop's counters and variables, and the conditions under which they hold.

A formula is found for a number by its value on one call. Where several have that value, one is
taken, and the function asserts that they are equal.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
from sympy import Expr
from sympy.printing.str import StrPrinter

from fxfuse._lift.pasting import variables
from fxfuse._lift.pasting.outline import Unmatched

_OPERATORS: dict[type, Callable[[Expr, Expr], Expr]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
ZERO, ONE = sympy.Integer(0), sympy.Integer(1)


class Span(NamedTuple):
    """The places that an index or a slice picks. An index has no `length`."""

    start: Expr
    step: Expr
    length: Expr | None


class _Python(StrPrinter):  # type: ignore[misc]
    def _print_floor(self, formula: Expr) -> str:
        top, bottom = sympy.together(formula.args[0]).as_numer_denom()
        return f"(({self._print(top)}) // ({self._print(bottom)}))"

    def _print_Mod(self, formula: Expr) -> str:
        return "(({}) % ({}))".format(*map(self._print, formula.args))

    def _print_Min(self, formula: Expr) -> str:
        return f"min({self.stringify(formula.args, ', ')})"

    def _print_Max(self, formula: Expr) -> str:
        return f"max({self.stringify(formula.args, ', ')})"


def text(formula: Expr) -> str:
    """A formula as Python."""
    return str(_Python().doprint(formula))


class Formulas:
    """`values` are the variables as `Variables` keeps them."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._examples: dict[Expr, Expr] = {}
        #: Each group of sizes that are equal has one that stands for the others.
        self._same: dict[Expr, Expr] = {}
        self.conditions: dict[str, None] = {}
        #: The conditions under which a place such as `-k` counts from the end, and lies within.
        self.signs: dict[str, None] = {}
        #: Formulas that must not be negative, such as the room that is left after a slice.
        self.margins: list[Expr] = []

    def _symbol(self, name: str, value: int) -> Expr:
        symbol = sympy.Symbol(name, integer=True)
        self._examples[symbol] = sympy.Integer(value)
        return symbol

    @staticmethod
    def counter(name: str) -> Expr:
        """A formula that has no single value."""
        return sympy.Symbol(name, integer=True)

    def value(self, formula: Expr) -> int | None:
        """The value on this call, or None if it depends on a counter."""
        found = formula.xreplace(self._examples)
        return int(found) if found.is_Integer else None

    def _first(self, formula: Expr) -> int:
        """The value in the first iteration."""
        found = formula.xreplace(self._examples)
        return int(found.xreplace(dict.fromkeys(found.free_symbols, ZERO)))

    def shape(self, name: str) -> list[Expr]:
        """The sizes of a variable."""
        return [self._symbol(*size) for size in variables.sizes_of(name, self._values[name])]

    def _shape_of(self, node: ast.expr) -> list[Expr]:
        if isinstance(node, ast.Name) and node.id in self._values:
            return self.shape(node.id)
        if not isinstance(node, ast.Subscript):
            raise Unmatched
        shape, items = self._shape_of(node.value), items_of(node)
        if len(items) > len(shape) or any(_is_filler(item) for item in items):
            raise Unmatched
        cut = [self.span(x, n) for x, n in zip(items, shape, strict=False) if type(x) is ast.Slice]
        return [span.length for span in cut] + shape[len(items) :]

    def _size(self, node: ast.expr, dim: ast.expr) -> Expr:
        shape, at = self._shape_of(node), self.of(dim)
        if not at.is_Integer or not -len(shape) <= at < len(shape):
            raise Unmatched
        return shape[at]

    def of(self, node: ast.expr) -> Expr:
        """The formula for an expression that gives an int."""
        match node:
            case ast.Constant(int(number)):
                return sympy.Integer(number)
            case ast.Name(name) if name.startswith("#"):
                return self.counter(name)
            case ast.Name(name) if type(self._values.get(name)) is int:
                return self._symbol(name, self._values[name])
            case ast.UnaryOp(ast.USub(), operand):
                return -self.of(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self.of(left), self.of(right))
            case ast.Call(ast.Name("min" | "max" as name), [_, *_] as parts, []):
                return (sympy.Min if name == "min" else sympy.Max)(*map(self.of, parts))
            case ast.Call(ast.Name("len"), [tensor]):
                return self._size(tensor, ast.Constant(0))
            case ast.Call(ast.Attribute(tensor, "numel"), []):
                return math.prod(self._shape_of(tensor), start=ONE)
            case (
                ast.Call(ast.Attribute(tensor, "size"), [dim])
                | ast.Subscript(ast.Attribute(tensor, "shape"), dim)
                | ast.Subscript(ast.Call(ast.Attribute(tensor, "size"), []), dim)
            ):
                return self._size(tensor, dim)
        raise Unmatched

    def all_of(self, nodes: Iterable[ast.expr]) -> list[Expr]:
        """The formulas for those of the expressions that have one."""
        return [x for node in nodes if (x := attempt(self.of, node)) is not None]

    def span(self, item: ast.expr, size: Expr) -> Span:
        """What an item of a subscript picks from a dimension."""

        def place(node: ast.expr) -> Expr:
            found = self.of(node)
            if self._first(found) >= 0:
                return found
            if not found.is_Integer and self.value(found) is not None:
                self.signs[f"{text(found)} < 0"] = None
                if (room := self.value(found + size)) is not None and room >= 0:
                    self.signs[f"{text(-found)} <= {text(size)}"] = None
            return found + size

        if not isinstance(item, ast.Slice):
            return Span(place(item), ZERO, None)
        start, step = place(item.lower) if item.lower else ZERO, self.of(item.step or _1)
        stop = place(item.upper) if item.upper else size
        if self._first(stop) > self._first(size):
            stop = sympy.Min(stop, size)
        return Span(start, step, sympy.expand(stop - start + step - 1) // step)

    def simplified(self, formula: Expr) -> Expr:
        """The formula with one symbol for each group of equal sizes."""
        return sympy.expand(formula.xreplace(self._same))

    def identify(self, first: Expr, second: Expr) -> None:
        """Notes that two formulas are equal, as torch itself requires."""
        pair = sorted(map(self.simplified, (first, second)), key=lambda x: (len(str(x)), str(x)))
        for kept, dropped in (pair, pair[::-1]):
            if dropped.is_Symbol and dropped not in kept.free_symbols:
                self._same = {k: x.xreplace({dropped: kept}) for k, x in self._same.items()}
                self._same[dropped] = kept
                return

    def require(self, first: Expr, second: Expr) -> None:
        """Has the function assert that two formulas are equal."""
        first, second = self.simplified(first), self.simplified(second)
        if first != second:
            if (
                (common := sympy.gcd(first, second)) != 1
                and self.value(common)
                and 0 not in (first, second)
            ):
                first, second = sympy.cancel(first / common), sympy.cancel(second / common)
            first, second = (second, first) if first.is_Integer else (first, second)
            if f"{text(second)} == {text(first)}" not in self.conditions:
                self.conditions[f"{text(first)} == {text(second)}"] = None
            self.identify(first, second)

    def bounds(self) -> Iterator[str]:
        """A condition for each margin that could be negative at other sizes."""
        for margin in map(self.simplified, self.margins):
            # Sizes count as positive here, and the user's ints as anything.
            sizes = [x for x in margin.free_symbols if type(self._values.get(x.name)) is not int]
            positive = {x: sympy.Dummy(integer=True, positive=True) for x in sizes}
            value = self.value(margin)
            if value is not None and value >= 0 and not margin.xreplace(positive).is_nonnegative:
                terms = sympy.Add.make_args(margin)
                less = -sum((x for x in terms if x.could_extract_minus_sign()), ZERO)
                yield f"{text(margin + less)} >= {text(less)}"

    def choose(self, wanted: Sequence[int], options: Iterable[Sequence[Expr]]) -> Sequence[Expr]:
        """Formulas for several numbers at once, from the options that have their values."""
        found = [x for x in options if list(map(self.value, x)) == list(wanted)]
        if not found:
            raise Unmatched
        for other in found[1:]:
            for pair in zip(found[0], other, strict=True):
                self.require(*pair)
        return found[0]

    def choose_one(self, wanted: int, options: Iterable[Expr]) -> Expr:
        """Like `choose`, for one number."""
        return self.choose([wanted], ([x] for x in options))[0]


_1 = ast.Constant(1)


def _is_filler(item: ast.expr) -> bool:
    return isinstance(item, ast.Constant) and item.value in (None, ...)


def items_of(node: ast.Subscript) -> list[ast.expr]:
    """What stands between the commas of a subscript."""
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def attempt(function: Callable[..., Any], *args: object) -> Any:
    """The result of a call, or None if it finds no match."""
    try:
        return function(*args)
    except Unmatched:
        return None
