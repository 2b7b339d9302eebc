"""Prints a lowered graph as the PyTorch that a person would write."""

from __future__ import annotations

import ast
import itertools
import keyword
import operator
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch.fx import Graph, Node
from torch.fx.node import Argument, Target

from fxfuse._base import internals
from fxfuse._graph.recording import HostArray
from fxfuse._lower.maps import Batched
from fxfuse._lower.plan import Plan
from fxfuse._lower.stepping import LevelStepper, Stepper
from fxfuse._ops import kernels
from fxfuse._ops import table as ops
from fxfuse._ops.call import Call
from fxfuse._ops.lanewise import Lanewise, joined
from fxfuse._ops.properties import Effect
from fxfuse._ops.spellings import Function

_SYMBOLS = (
    "add + sub - mul * truediv / floordiv // mod % pow ** matmul @ and_ & or_ | xor ^ "
    "lt < le <= gt > ge >= eq == ne !="
)
_INFIX = {
    getattr(operator, name): symbol
    for name, symbol in zip(*[iter(_SYMBOLS.split())] * 2, strict=True)
}
_HOMES = (torch, torch.nn.functional, torch.linalg, torch.special, torch.fft, operator)
MAX_INLINED = 48
_SHORT_TABLE = 16


class Text(str):
    """An expression, as opposed to a string constant."""


class Printer:
    """Collects the lines of one function, and the definitions that belong outside it."""

    def __init__(self, function: str, taken: Sequence[str] = ()) -> None:
        self.function = function
        self.lines: list[str] = []
        self.outside: dict[str, None] = {}
        self._taken: set[str] = {"torch", "operator", "len", "min", "max", "int", "float", *taken}
        self._depth = 1

    def name(self, wish: str) -> Text:
        """An unused variable."""
        wish = re.sub(r"\W+", "_", wish).strip("_") or "value"
        wish = f"_{wish}" if wish[0].isdigit() else wish
        names = itertools.chain([wish], (f"{wish}{k}" for k in itertools.count(2)))
        self._taken.add(
            found := next(n for n in names if n not in self._taken and not keyword.iskeyword(n))
        )
        return Text(found)

    def line(self, code: str) -> None:
        """Adds a statement, without needless brackets."""
        self.lines.append(
            "    " * self._depth + (code if code.endswith(":") else ast.unparse(ast.parse(code)))
        )

    def bind(self, wish: str, code: str) -> Text:
        """Assigns an expression to a new variable."""
        self.line(f"{(name := self.name(wish))} = {code}")
        return name

    def table(self, array: HostArray) -> Text:
        """A tensor of the indices or numbers that this call used."""
        data, options = np.asarray(array.data), f"dtype={array.dtype}, device={str(array.device)!r}"
        if array.dtype is torch.int64 and np.array_equal(data, np.arange(data.size)):
            return self.bind("counter", f"torch.arange({data.size}, {options})")
        code = f"torch.tensor({self.text(data.tolist())}, {options})"
        if data.size <= _SHORT_TABLE:
            return self.bind("table", code)
        name = self.name(f"{self.function}_table".upper())
        self.outside[f"{name} = {code}"] = None
        return name

    def text(self, value: Argument) -> str:
        """A constant, or a structure of expressions."""
        if isinstance(value, Text):
            return value
        if isinstance(value, list | tuple):
            items = ", ".join(map(self.text, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * bool(value)})"
        if isinstance(value, slice):
            bounds = [value.start, value.stop, *[value.step] * (value.step is not None)]
            return ":".join("" if bound is None else self.text(bound) for bound in bounds)
        if type(value) is float and not np.isfinite(value):
            return f"float('{value}')"
        return repr(str(value) if isinstance(value, torch.device) else value)

    def plan(
        self,
        plan: Plan,
        labels: Sequence[tuple[str, int]],
        arguments: Sequence[Argument],
        commit_arguments: Callable[[Sequence[Argument]], Sequence[Argument]],
    ) -> list[str]:
        """Prints both stages. A label is a result's name and its number of lane axes."""
        names = [self.name(label) for label, _ in labels]
        outputs = self.graph(plan.compute.graph, arguments)
        for name, (_, lanes), output in zip(names, labels, outputs, strict=False):
            self.line(f"{name} = {output}{f'.flatten(0, {lanes - 1})' * (lanes > 1)}")
        updates = [self.bind("update", Text(x)) for x in outputs[len(names) :]]
        self.graph(plan.commit.graph, commit_arguments([*names, *updates]))
        return list(names)

    def graph(self, graph: Graph, arguments: Sequence[Argument]) -> list[Argument]:
        """Prints a graph's statements, and returns an expression for each output."""
        known: dict[Node, Argument] = dict(
            zip(graph.find_nodes(op="placeholder"), arguments, strict=True)
        )
        inlined: dict[Node, None] = {}
        for node in graph.nodes:
            if node.op not in ("call_function", "call_method"):
                continue
            name = node.target if isinstance(node.target, str) else node.target.__name__
            method = getattr(torch.Tensor, name, None) if node.op == "call_method" else node.target
            mutates = ops.op_of(method).effect is Effect.MUTATES
            for used in node.all_input_nodes:
                inlined.pop(used, None)
            if mutates:
                known |= {x: self.bind(x.name, self.text(known[x])) for x in inlined}
                inlined.clear()
            code = self._call(
                node.target, *torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
            )
            if not node.users:
                self.line(code)
            elif len(node.users) == 1 and len(code) <= MAX_INLINED and not mutates:
                known[node], inlined[node] = Text(code), None
            else:
                known[node] = self.bind(name, code)
        outputs = torch.fx.map_arg(graph.output_node().args[0], known.get)
        assert isinstance(outputs, tuple)
        return list(outputs)

    def _call(
        self, target: Target, args: Sequence[Argument], kwargs: Mapping[str, Argument]
    ) -> str:
        if type(target) is Stepper:
            return self._steps(target, args)
        if type(target) is LevelStepper:
            return self._levels(target, args)
        if type(target) is Lanewise:
            return self._lanewise(target, *args)
        if target is joined:
            return self._joined(*args)
        if target is operator.getitem:
            index = args[1] if type(args[1]) is tuple else [args[1]]
            return f"{args[0]}[{', '.join(map(self.text, index))}]"
        if target in _INFIX:
            return f"(({self.text(args[0])}) {_INFIX[target]} ({self.text(args[1])}))"
        if target is operator.neg:
            return f"(-{args[0]})"
        given = [*map(self.text, args), *(f"{name}={self.text(x)}" for name, x in kwargs.items())]
        if isinstance(target, str):
            return f"{given[0]}.{target}({', '.join(given[1:])})"
        return f"{self._function(target)}({', '.join(given)})"

    def _function(self, target: Function) -> str:
        if type(target) is Batched:
            code = self._lambda(target.call, len(target.levels[0]))
            for in_dims in reversed(target.levels):
                code = f"torch.vmap({code}, {in_dims})"
            return code
        target = torch.index_select if target is kernels.gathered else target
        name = target.__name__
        for home, short in itertools.product(_HOMES, (name, name.partition("_")[2])):
            if getattr(home, short, None) is target:
                self.outside[f"import {home.__name__.partition('.')[0]}"] = None
                return f"{home.__name__}.{short}"
        if getattr(torch.Tensor, name, None) is target:
            return f"torch.Tensor.{name}"
        if isinstance(target, internals.OpOverload):
            return f"torch.ops.{target}"
        self.outside[f"import {target.__module__}"] = None
        return f"{target.__module__}.{name}"

    def _lanewise(self, form: Lanewise, laned: Argument, *operands: Argument) -> str:
        """Prints a call for each lane, also where lanes of one size are really run together."""
        assert isinstance(laned, tuple)
        names = [self.name("a") if k else x for k, x in zip(laned, operands, strict=True)]
        given = [Text(f"{x}.item()") if k in form.numbers else x for k, x in enumerate(names)]
        for k, dim, size in form.cuts:
            given[k] = Text(f"{given[k]}.narrow({dim}, 0, {given[size]})")
        code = self._call(form.call.function, *form.call.bind(given))
        for kind, dtype in form.autocast:
            code = f"torch.autocast({kind!r}, {dtype})(lambda: {code})()"
        if not any(laned):
            return f"[{code}]"
        targets, sources = (
            ", ".join(map(str, itertools.compress(row, laned))) for row in (names, operands)
        )
        return f"[{code} for {targets}, in zip({sources})]"

    def _joined(self, runs: Argument, pick: Argument, shape: Argument, pads: Argument) -> str:
        rows = f"r if torch.is_tensor(r) else [x for x in r if x is not None][{pick}]"
        rows = f"[{rows} for r in {runs}]"
        if pads:
            gaps = f"[k for m, n in zip({self.text(shape)}, r.shape) for k in (m - n, 0)][::-1]"
            rows = f"[torch.nn.functional.pad(r, {gaps}) for r in {rows}]"
        return f"torch.stack({rows})"

    def _lambda(self, call: Call, count: int) -> str:
        names = [Text(f"a{k}") for k in range(count)]
        return f"lambda {', '.join(names)}: {self._call(call.function, *call.bind(names))}"

    def _named(self, stem: str, given: Sequence[Argument]) -> list[Argument]:
        return [x if str(x).isidentifier() else self.bind(stem, self.text(x)) for x in given]

    def _levels(self, levels: LevelStepper, given: Sequence[Argument]) -> str:
        operands, (wirings, written) = self._named("operand", given), levels.form
        tables = [self.bind("table", f"{x}.clone()") for x in operands[:written]]
        done, kind = self.bind("done", str([0] * len(wirings))), self.name("kind")
        self.line(f"for {kind} in {operands[written]}.tolist():")
        operands[:written] = tables
        for k, (step, (reads, _, writes)) in enumerate(zip(levels.steps, wirings, strict=True)):
            self.line(f"    if {kind} == {k}:")
            self._depth += 2
            ports = [f"{operands[x]}[{operands[at]}[{done}[{k}]]]" for x, at in (*reads, *writes)]
            inputs = [self.bind("rows", ports[wanted]) for wanted in step.wanted]
            constants = [operands[at] for at in step.constants]
            results = self.graph(step.module.graph, [*inputs, *constants])
            for port, result in zip(ports[len(reads) :], results, strict=True):
                self.line(f"{port} = {result}")
            self._depth -= 2
        self._depth += 1
        self.line(f"{done}[{kind}] += 1")
        self._depth -= 1
        return f"[{', '.join(map(str, tables))}]"

    def _steps(self, stepper: Stepper, given: Sequence[Argument]) -> str:
        operands, form, step = self._named("operand", given), stepper.form, stepper.step
        starts, sliced = operands[: form.carries], operands[form.carries : form.varying(0)]
        histories = [self.bind("states", f"[{start}]") for start in starts]
        rows = [self.name(f"{x}_t") for x in sliced]
        self.line(f"for {', '.join(rows)}, in zip({', '.join(map(str, sliced))}):")
        self._depth += 1
        inputs = [*(self.bind("state", f"{history}[-1]") for history in histories), *rows]
        taken = [*(inputs[k] for k in step.wanted), *(operands[k] for k in step.constants)]
        for history, new in zip(histories, self.graph(step.module.graph, taken), strict=True):
            self.line(f"{history}.append({new})")
        self._depth -= 1
        parts = ("torch.stack({}[:-1])", "torch.stack({}[1:])", "{}[-1]")
        return f"({', '.join(part.format(history) for history in histories for part in parts)})"
