"""Finds a formula for each size, offset and stride of a recording."""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import sympy
from sympy import Expr

from fxfuse._base import symbolic
from fxfuse._graph.ir import LaneOp
from fxfuse._graph.recording import Given, Index, Indexed, Step, Structure, Summed
from fxfuse._lift.pasting.formulas import ONE, ZERO, Formulas, Span, attempt, items_of
from fxfuse._lift.pasting.outline import Counter, Outline, Unmatched, built_in_operands
from fxfuse._ops.call import Call, Group, Literal, Template


class Sizes:
    """`found` has the formula for each of the `numbers`, and `counters` that of each lane axis.

    `others` are the sizes of all variables.
    """

    def __init__(
        self, formulas: Formulas, outline: Outline, numbers: Sequence[int], others: Sequence[Expr]
    ) -> None:
        self._formulas, self._outline, self._numbers = formulas, outline, numbers
        self.found: dict[int, Expr] = {}
        self.counters: dict[int, Counter] = {}
        calls = [x for x in outline.expressions if isinstance(x, ast.Call)]
        given = [x for call in calls for x in (*call.args, *(k.value for k in call.keywords))]
        given += [x for node in outline.expressions for x in built_in_operands(node)]
        given += [x for group in given for x in getattr(group, "elts", ())]
        #: The ints that the loop passes to calls.
        self._arguments = formulas.all_of(given)
        self._others = list(others)
        self._squeezes = any(getattr(x.func, "attr", None) == "squeeze" for x in calls)
        #: The floats that are built into ops.
        self.floats: set[float] = set()

    def match_lanes(self, lanes: Sequence[int]) -> None:
        """Finds the loop behind each lane axis, given in the order in which they were made."""
        formulas, counters = self._formulas, self._outline.counters
        counts = {counter: formulas.of(counter.stop) for counter in counters}
        if list(map(formulas.value, counts.values())) == [self._numbers[k] for k in lanes]:
            self.counters = dict(zip(lanes, counters, strict=True))
        for lane in [lane for lane in lanes if lane not in self.counters]:
            fitting = [x for x in counters if formulas.value(counts[x]) == self._numbers[lane]]
            if len(fitting) != 1:
                raise Unmatched
            self.counters[lane] = fitting[0]
        for count in counts.values():
            # What is zipped is usually of one length.
            for first, other in itertools.pairwise(count.args if type(count) is sympy.Min else ()):
                if formulas.value(first) == formulas.value(other):
                    formulas.require(first, other)
        self.found |= {lane: counts[counter] for lane, counter in self.counters.items()}

    def match_steps(self, structure: Structure, shapes: Mapping[int, Sequence[Expr]]) -> None:
        """Follows the sizes through the steps. `shapes` has those of the user's tensors."""
        for step in structure.steps:
            operands = [structure.steps[k] for k in step.arguments]
            if isinstance(step.detail, Given):
                self._input(step, shapes.get(step.detail.number, ()))
            elif isinstance(step.detail, Call):
                self._map(step, step.detail, operands)
            elif isinstance(step.detail, Summed):
                sizes = enumerate(self._full(operands[0]))
                self._set(step, [x for k, x in sizes if k not in step.detail.positions])
            elif step.op is LaneOp.RESHAPE:
                self._set(step, self._regrouped(self._own(operands[0]), step.shape))
            elif isinstance(step.detail, Indexed) and step.op is LaneOp.TAKE:
                self._access(step.detail, operands[0], step)
            elif isinstance(step.detail, Indexed) and step.op is LaneOp.PUT:
                self._access(step.detail, operands[0], operands[1])
                self._set(step, self._full(operands[0]))
            else:
                raise Unmatched
            if self._squeezes:
                # A dimension that stayed would go if its size were 1.
                self._formulas.margins += [size - 2 for size in self._own(step)]

    def _own(self, step: Step) -> list[Expr]:
        return [self.found[k] for k in step.shape]

    def _full(self, step: Step) -> list[Expr]:
        return [self.found[k] for k in (*step.lanes, *step.shape)]

    def _set(self, step: Step, sizes: Sequence[Expr]) -> None:
        """Sets the step's own sizes from the last of these."""
        for slot, size in zip(reversed(step.shape), reversed(sizes), strict=False):
            if self._formulas.value(size) != self._numbers[slot]:
                raise Unmatched
            self.found[slot] = size
        if len(sizes) < len(step.shape):
            raise Unmatched

    def _input(self, step: Step, sizes: Sequence[Expr]) -> None:
        self._set(step, sizes)
        for lane, size in zip(step.lanes, sizes, strict=False):
            self._formulas.require(self.found[lane], size)
        for size in sizes:
            # Such a dimension broadcasts, and a longer one would not.
            if self._formulas.value(size) == 1:
                self._formulas.require(size, ONE)

    def _map(self, step: Step, call: Call, operands: Sequence[Step]) -> None:
        formulas, given = self._formulas, [x for step in operands for x in self._own(step)]
        literals = list(_literals([*call.args, *(x for _, x in call.kwargs)]))
        self.floats.update(x for x in literals if type(x) is float)
        for number in [x for x in literals if type(x) is int]:
            for formula in self._arguments:
                if formulas.value(formula) == number:
                    formulas.require(formula, sympy.Integer(number))
        kinds = [
            ([self._numbers[k] for k in x.shape], x.dtype)
            if not isinstance(x.detail, Given) or x.detail.is_tensor
            else None
            for x in operands
        ]
        try:
            shapes, equal = symbolic.result_shapes(call.tensors, kinds, given)
        except (RuntimeError, TypeError, ValueError):
            raise Unmatched from None
        for pair in equal:
            formulas.identify(*pair)
        self._set(step, shapes[call.pick or 0])

    def _regrouped(self, sizes: Sequence[Expr], slots: Sequence[int]) -> list[Expr]:
        """In a reshape each size is a run of the old ones, an argument, or what is left over."""
        formulas, wanted = self._formulas, [self._numbers[k] for k in slots]
        runs = list(itertools.accumulate(sizes, sympy.Mul, initial=ONE))
        made: list[Expr | None] = []
        for k, number in enumerate(wanted):
            ends = math.prod(wanted[:k]), math.prod(wanted[: k + 1])
            low, high = ([x for x in runs if formulas.value(x) == end] for end in ends)
            if low and high:
                made.append(ONE if number == 1 else sympy.cancel(high[0] / low[0]))
            else:
                made.append(attempt(formulas.choose_one, number, [*self._arguments, ONE]))
        if made.count(None) > 1:
            raise Unmatched
        known = math.prod((x for x in made if x is not None), start=ONE)
        return [runs[-1] // known if x is None else x for x in made]

    def volumes(self, structure: Structure) -> list[Expr]:
        """What a mean may divide by: each step's own sizes, and their product."""
        shapes = [self._own(step) for step in structure.steps if step.shape]
        return [x for shape in shapes for x in (*shape, math.prod(shape))]

    def _access(self, access: Indexed, source: Step, values: Step) -> None:
        for entry, size in zip(access.entries, self._full(source), strict=True):
            if entry.table is None:
                self._entry(entry, size, values)
        for slot in [slot for slot in values.shape if slot not in self.found]:
            options = [ONE] if self._numbers[slot] == 1 else [*self._arguments, *self._others]
            self.found[slot] = self._formulas.choose_one(self._numbers[slot], options)

    def _entry(self, entry: Index, size: Expr, values: Step) -> None:
        """Matches an affine index, with the length of its slice, against the loop's subscripts."""
        dims = [values.shape[k] for k in entry.labels if k < 0]
        slots = [entry.offset, *entry.steps, *dims]
        wanted = [self._numbers[k] for k in slots]
        options = [self._parts(span, entry.labels) for span in self._spans(size)]
        if len(dims) > 1:
            sizes = self._regrouped([size], dims)
            options = [
                [ZERO, *(math.prod(sizes[k + 1 :], start=ONE) for k in range(len(dims))), *sizes]
            ]
        elif wanted == [0] and self._formulas.value(size) == 1:
            options = [[ZERO]]
        elif [self.found.get(k) for k in entry.labels] == [size]:
            options.append([ZERO, ONE])
        chosen = self._formulas.choose(wanted, filter(None, options))
        for slot, formula in zip(slots, chosen, strict=True):
            self.found.setdefault(slot, formula)
        if len(dims) <= 1:
            self._keep_within(size, entry, chosen)

    def _keep_within(self, size: Expr, entry: Index, chosen: Sequence[Expr]) -> None:
        """A slice that passes an end is cut short or wraps, and its formulas would not follow."""
        lengths = [self.found[k] if k >= 0 else chosen[-1] for k in entry.labels]
        low = high = chosen[0]
        for slot, step, length in zip(entry.steps, chosen[1:], lengths, strict=False):
            reach = step * (length - 1)
            low, high = (low + reach, high) if self._numbers[slot] < 0 else (low, high + reach)
        self._formulas.margins += [low, size - 1 - high, *lengths]

    def _parts(self, span: Span, labels: Sequence[int]) -> list[Expr] | None:
        """The span's offset, its step along each label, and its length if it is a slice."""
        if (span.length is None) == any(label < 0 for label in labels):
            return None
        counters = {k: Formulas.counter(self.counters[k].name) for k in labels if k >= 0}
        start = sympy.expand(span.start)
        steps = [start.coeff(counters[k]) if k >= 0 else span.step for k in labels]
        moved = sum(start.coeff(x) * x for x in counters.values())
        return [sympy.expand(start - moved), *steps, *[span.length] * (span.length is not None)]

    def _spans(self, size: Expr) -> Iterator[Span]:
        """What any subscript, or one within a slice, would pick from a dimension of this size."""
        yield Span(ZERO, ONE, size)
        for node in self._outline.expressions:
            if not isinstance(node, ast.Subscript) or _is_shape(node.value):
                continue
            inner = items_of(node.value) if isinstance(node.value, ast.Subscript) else []
            for cut in [ast.Slice(), *(x for x in inner if isinstance(x, ast.Slice))]:
                for item in items_of(node):
                    outer = attempt(self._formulas.span, cut, size)
                    if span := outer and attempt(self._formulas.span, item, outer.length):
                        start = outer.start + outer.step * span.start
                        yield Span(start, outer.step * span.step, span.length)


def _is_shape(node: ast.expr) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "shape"


def _literals(templates: Sequence[Template]) -> Iterator[object]:
    for template in templates:
        if type(template) is Group:
            yield from _literals(template.items)
        elif type(template) is Literal:
            yield template.value
