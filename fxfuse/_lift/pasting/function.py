"""Puts the function together: its parameters, its conditions, and the printed graphs."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import sympy
import torch
from sympy import Expr
from torch.fx.node import Argument

from fxfuse._base import faults
from fxfuse._base.reports import SourceLine
from fxfuse._graph.recording import Given, HostArray, Indexed, Structure
from fxfuse._lift.pasting import outline, variables
from fxfuse._lift.pasting.formulas import Formulas, attempt, text
from fxfuse._lift.pasting.outline import Counter, Outline, Unmatched
from fxfuse._lift.pasting.sizes import Sizes
from fxfuse._lift.pasting.tables import Tables
from fxfuse._lift.pasting.variables import Variables
from fxfuse._lift.syntax.liveness import called_name
from fxfuse._lower.plan import Plan
from fxfuse._lower.printing import Printer, Text

#: The sizes that these calls are given are found from the graph.
_RESHAPES = ("view", "reshape")


class Tensor(NamedTuple):
    """An input that is a variable, or the stack of one that is a list."""

    name: str | None
    device: torch.device
    is_stacked: bool = False
    is_copied: bool = False


Input: TypeAlias = Tensor | HostArray | float


class Part(NamedTuple):
    """One graph of a loop. `labels` has a name for each result, and its number of lane axes."""

    plan: Plan
    numbers: Sequence[int]
    inputs: Sequence[Input]
    labels: Sequence[tuple[str, int]]


class LoopSource(NamedTuple):
    """The statements of a loop, and those of the function around it."""

    place: SourceLine
    loop: Sequence[ast.stmt]
    function: Sequence[ast.stmt]


def write(
    source: LoopSource, found: Variables, parts: Sequence[Part], written: Sequence[str]
) -> str | None:
    """The function, or None if something in the graphs cannot be said in the user's terms."""
    try:
        return _Writer(source, found).function(parts, written)
    except Unmatched:
        return None
    except Exception as error:  # noqa: BLE001 - the rest of the report is still of use
        faults.survive(error, "code", "a row of the report has no code")
        return None


class _Writer:
    def __init__(self, source: LoopSource, found: Variables) -> None:
        self._place, self._values = source.place, found.values
        self._aliases = found.aliases
        self._formulas = Formulas(found.values)
        defined = self._definitions(source)
        self._outline = Outline(source.loop, found.values, defined)
        self._tables = Tables(self._formulas, self._outline, found)
        self._roots = sorted({re.split(r"\W", name)[0] for name in found.values.keys() - defined})
        self._printer = Printer(f"loop_at_line_{source.place[1]}", self._roots)
        self._sizes: dict[Expr, Text] = {}
        self._lifted: set[Counter] = set()

    def _definitions(self, source: LoopSource) -> dict[str, ast.expr]:
        """After `n = len(x)`, the function needs `x` alone."""
        holding: dict[str, ast.expr] = {}
        for name, node in outline.definitions(source.function, source.loop).items():
            node = Outline.written_out(node, self._values, holding)
            formula = attempt(self._formulas.of, node)
            value = (
                getattr(node, "value", None) if formula is None else self._formulas.value(formula)
            )
            if type(value) is type(self._values.get(name, ...)) and value == self._values[name]:
                holding[name] = node
        return holding

    def function(self, parts: Sequence[Part], written: Sequence[str]) -> str:
        printer = self._printer
        matched = [self._match(part) for part in parts]
        results = [
            x for part, sizes in zip(parts, matched, strict=True) for x in self._print(part, sizes)
        ]
        printer.line(f"return {', '.join(results or written)}")
        if any(line != "import torch" for line in printer.outside):
            raise Unmatched
        self._pin(parts)
        self._tables.pin({x for sizes in matched for x in sizes.floats})
        self._formulas.conditions |= self._formulas.signs | dict.fromkeys(self._formulas.bounds())
        conditions = [
            f"    assert {ast.unparse(outline.parsed(x))}" for x in self._formulas.conditions
        ]
        body = "\n".join([*conditions, *printer.lines])
        used = {x.id for x in ast.walk(ast.parse(f"def f():\n{body}")) if isinstance(x, ast.Name)}
        parameters = ", ".join(name for name in self._roots if name in used)
        about = f"The loop at {os.path.basename(self._place[0])}:{self._place[1]}."
        heading = f"def {printer.function}({parameters}):\n    {_docstring(about)}"
        return f"import torch\n\n\n{heading}\n{body}\n"

    def _match(self, part: Part) -> Sizes:
        formulas, structure = self._formulas, part.plan.structure
        others = [size for name in self._values for size in formulas.shape(name)]
        sizes = Sizes(formulas, self._outline, part.numbers, others)
        sizes.match_lanes(part.plan.lanes)
        tensors = {k: x.name for k, x in enumerate(part.inputs) if isinstance(x, Tensor)}
        if None in tensors.values():
            raise Unmatched
        sizes.match_steps(structure, {k: formulas.shape(str(name)) for k, name in tensors.items()})
        self._lifted |= set(sizes.counters.values())
        scope = {"n": sizes.found}
        for guard in sorted(part.plan.guards, key=len):
            match outline.parsed(guard):
                case ast.Compare(left, [ast.Eq()], [right]):
                    sides = (sympy.sympify(eval(ast.unparse(x), scope)) for x in (left, right))
                    formulas.require(*sides)
        return sizes

    def _print(self, part: Part, sizes: Sizes) -> list[str]:
        printer, plan = self._printer, part.plan
        inputs = [self._input(part, sizes, k) for k in range(len(part.inputs))]
        numbers = [sizes.found[k] for k in range(len(part.numbers))]

        def spelled(arguments: Sequence[Argument | Expr]) -> list[Argument]:
            return [self._size(x) if isinstance(x, Expr) else x for x in arguments]

        return printer.plan(
            plan,
            part.labels,
            spelled(plan.arguments(numbers, inputs)),
            lambda outputs: spelled(plan.commit_arguments(numbers, inputs, outputs)),
        )

    def _size(self, formula: Expr) -> Argument:
        formula = self._formulas.simplified(formula)
        if formula.is_Integer or formula.is_Symbol:
            return int(formula) if formula.is_Integer else Text(text(formula))
        if formula not in self._sizes:
            self._sizes[formula] = self._printer.bind("size", text(formula))
        return self._sizes[formula]

    def _input(self, part: Part, sizes: Sizes, number: int) -> Argument:
        given, printer = part.inputs[number], self._printer
        if isinstance(given, Tensor):
            name = Text(given.name)
            name = (
                printer.bind(f"stacked_{name}", f"torch.stack({name})")
                if given.is_stacked
                else name
            )
            return printer.bind(f"old_{name}", f"{name}.clone()") if given.is_copied else name
        if not isinstance(given, HostArray):
            return Text(f"({self._tables.number(given, sizes.volumes(part.plan.structure))})")
        labels, is_index = _labels(part.plan.structure, number)
        tensors = [x for x in part.inputs if isinstance(x, Tensor) and not x.is_stacked]
        devices = [f"{x.name}.device" for x in tensors if x.device == given.device]
        device = devices[0] if devices else repr(str(given.device))
        node = self._tables.table(given, [sizes.counters[k] for k in labels if k >= 0], device)
        code = ast.unparse(node)
        if not is_index:
            is_cast = given.dtype is not torch.float64 or np.array(given.data).dtype.kind != "f"
            return printer.bind("values", f"({code}).to({given.dtype})" if is_cast else code)
        name = Text(code) if code.isidentifier() else printer.bind("places", code)
        # A negative index counts from the end in the loop, and would not in the graph.
        printer.line(f"assert {name}.min() >= 0")
        return name

    def _pin(self, parts: Sequence[Part]) -> None:
        """What the loop depends on and the graph does not mention has to stay as it is."""
        formulas = self._formulas
        for counter in self._outline.counters:
            if counter not in self._lifted:
                count = formulas.of(counter.stop)
                if (value := formulas.value(count)) is None:
                    raise Unmatched
                formulas.require(count, sympy.Integer(value))
        said = "\n".join([*formulas.conditions, *self._printer.lines])
        nodes = self._outline.expressions + [
            y for x in self._outline.counters for y in ast.walk(x.stop)
        ]
        for name in dict.fromkeys(x.id for x in nodes if isinstance(x, ast.Name)):
            value = self._values.get(name)
            if type(value) in (int, float) and not re.search(
                rf"(?<![\w.]){re.escape(name)}\b", said
            ):
                formulas.conditions[f"{name} == {self._printer.text(value)}"] = None
        inputs = {x.name for part in parts for x in part.inputs if isinstance(x, Tensor)}
        for alias, name in self._aliases.items():
            if name in inputs:
                formulas.conditions[f"{alias} is {name}"] = None
        indices = [y for x in nodes if isinstance(x, ast.Subscript) for y in ast.walk(x.slice)]
        for node in nodes:
            if isinstance(node, ast.Call) and called_name(node) not in _RESHAPES:
                given = [*node.args, *(x.value for x in node.keywords)]
                if any(map(self._is_hidden_size, given)):
                    raise Unmatched
            if isinstance(node, ast.BinOp) and type(node.op) is ast.Pow:
                if self._is_hidden_size(node.left):
                    raise Unmatched
            if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name):
                name = node.value.id
                is_unused = name not in self._tables.read and (
                    name not in inputs or node in indices
                )
                if variables.is_data(self._values.get(name)) and is_unused:
                    raise Unmatched

    def _is_hidden_size(self, node: ast.expr) -> bool:
        """Whether it is arithmetic on the size of a temporary, which an op would keep as it was."""
        match node:
            case ast.UnaryOp(_, operand):
                return self._is_hidden_size(operand)
            case ast.Tuple(parts) | ast.List(parts):
                return any(map(self._is_hidden_size, parts))
            case ast.BinOp(left, _, right):
                unknown = [x for x in (left, right) if attempt(self._formulas.of, x) is None]
                return bool(unknown) and all(map(self._is_hidden_size, unknown))
            case (
                ast.Call(ast.Name("len") | ast.Attribute(_, "numel"))
                | ast.Call(ast.Attribute(_, "size"), [_])
                | ast.Subscript(ast.Attribute(_, "shape"))
            ):
                return attempt(self._formulas.of, node) is None
        return False


def _docstring(about: str) -> str:
    return ast.unparse(ast.Module([ast.Expr(ast.Constant(about))], []))


def _labels(structure: Structure, number: int) -> tuple[Sequence[int], bool]:
    """The labels of a host array's dimensions, and whether it is an index table."""
    for step in structure.steps:
        if isinstance(step.detail, Given) and step.detail.number == number:
            return step.lanes, False
        for entry in step.detail.entries if isinstance(step.detail, Indexed) else ():
            if entry.table == number:
                return entry.labels, True
    raise Unmatched
