"""Rewrites a function so that each loop is offered to fxfuse first, and each callee likewise.

    for x in xs: ...       ->  for x in SITE.loop(xs, lambda: (its variables)): ...
    while test: ...        ->  for () in SITE.steps(lambda: (...)): if not test: break; ...
    [f(x) for x in xs]     ->  SITE.comprehension(xs, lambda: (...), lambda xs: [f(x) for x in xs])
    f(x)                   ->  RUNTIME.callee(f)(x)
    x[i]                   ->  SERIAL.reading(x)[i]

Each loop then goes behind a gate: `if GATE.is_native(...): <as written> else: <rewritten>`.

A lifted loop sets its variables through the lambda's cells and leaves nothing to iterate over.
The original statements stay in place, with their line numbers, and run in every other case.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias, TypeVar

from fxfuse._base import internals
from fxfuse._deferred import serial
from fxfuse._lift.library import iterators
from fxfuse._lift.sites import regions
from fxfuse._lift.sites.attempts import Attempts
from fxfuse._lift.sites.gates import Gate
from fxfuse._lift.sites.site import ComprehensionSite, LoopSite, Use, WhileSite
from fxfuse._lift.syntax import liveness, source
from fxfuse._lift.syntax.consumers import consumed, is_consumer
from fxfuse._lift.syntax.facts import (
    Comprehension,
    Facts,
    as_endless_for,
    chains,
    facts_of,
)
from fxfuse._lift.syntax.liveness import called_name

Tree = TypeVar("Tree", bound=ast.AST)
Expression = TypeVar("Expression", bound=ast.expr)

#: Their result would hide what is iterated over, so they are put off until the site has looked.
_COMBINERS = frozenset(combiner.__name__ for combiner in iterators.COMBINERS)
_UNMOVABLE = (ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom)
#: No gradient passes through these attributes of a tensor.
_DETACHED = frozenset({"data", "detach", "item", "shape", "size", "tolist"})
#: What rewritten code holds among its constants.
_Embedded: TypeAlias = (
    ModuleType | LoopSite | ComprehensionSite | regions.RegionSite | Gate | frozenset[type]
)
#: No source can spell these names, so they never clash with the user's.
_ITEMS, _RETURNED = ".items", ".returned"
_GENERATED = (".0",), (_ITEMS,)
#: The last constant of all rewritten code.
_MARK = "<rewritten by fxfuse>"
_LOOPS = (ast.For, ast.While, *liveness.COMPREHENSIONS)
#: Python allows 20 nested blocks, and timing a loop takes one.
MAX_TIMED_DEPTH = 4


def rewrite(function: FunctionType, runtime: ModuleType, loops: bool) -> CodeType | None:
    """The rewritten code, or None if the function has no usable source."""
    found, facts, code = source.definition(function), facts_of(function), function.__code__
    if found is None or facts is None:
        return None
    node, originals = _copied(found.node)
    rewriter = _Rewriter(facts, code.co_filename, originals, runtime, loops)
    if isinstance(node, ast.Lambda):
        node.body = rewriter.visit(node.body)
    else:
        node.body = rewriter.body(node)
    compiled = source.compile_like(found._replace(node=node), code)
    if compiled.co_freevars != code.co_freevars:
        return None
    return _embed(compiled.replace(co_name=code.co_name), rewriter.objects)


def rewrite_module(tree: ast.Module, file: str, runtime: ModuleType) -> CodeType:
    """Rewritten top-level code. Its variables are globals, which anything may read at any time."""
    declared = ast.Global(sorted(liveness.assigned(tree.body)))
    node, originals = _copied(tree)
    rewriter = _Rewriter(Facts([declared, *tree.body]), file, originals, runtime, loops=True)
    node.body = rewriter.block(node.body)
    code = compile(ast.fix_missing_locations(node), file, "exec", dont_inherit=True)
    return _embed(code, rewriter.objects)


def is_added(code: CodeType) -> bool:
    """Whether this is the lambda around a comprehension, which the source does not have."""
    return code.co_varnames[:1] == (_ITEMS,)


def is_rewritten(code: CodeType) -> bool:
    """Whether this code, or the code around it, came from `rewrite`."""
    return bool(code.co_consts) and code.co_consts[-1] is _MARK


def _copied(root: Tree) -> tuple[Tree, dict[ast.AST, ast.AST]]:
    """A copy of a tree, and the original of each node in it."""
    originals: dict[ast.AST, ast.AST] = {}
    return liveness.copied(root, originals), originals


def _embed(code: CodeType, objects: dict[str, _Embedded]) -> CodeType:
    """Puts objects in place of their marker constants, leaving the user's globals untouched."""

    def embedded(c: object) -> object:
        # A comprehension takes `.0`, and the lambda around one `.items`. The user's own nested
        # functions must stay as they are, to match their source.
        if type(c) is CodeType and c.co_varnames[:1] in _GENERATED:
            # In a traceback, that lambda stands for the code that holds it.
            return _embed(c.replace(co_name=code.co_name) if is_added(c) else c, objects)
        return objects.get(c, c) if type(c) is str else c

    return code.replace(co_consts=(*map(embedded, code.co_consts), _MARK))


def _lambda(parameters: list[str], body: ast.expr) -> ast.Lambda:
    arguments = ast.arguments(
        posonlyargs=[],
        args=[ast.arg(name) for name in parameters],
        kwonlyargs=[],
        kw_defaults=[],
        defaults=[],
    )
    return ast.Lambda(args=arguments, body=body)


def _variables(node: ast.expr) -> liveness.Names:
    return liveness.mentioned([node]) - {"super"}


def _only_slices(index: ast.expr) -> bool:
    parts = index.elts if isinstance(index, ast.Tuple) else [index]
    return all(
        isinstance(p, ast.Slice) or (isinstance(p, ast.Constant) and p.value in (None, ...))
        for p in parts
    )


def _scope(names: liveness.Names) -> ast.Lambda:
    return _lambda([], ast.List([ast.Name(name, ast.Load()) for name in sorted(names)], ast.Load()))


def _gated_line(node: ast.AST) -> int | None:
    """The line of the loop that a node runs. A generator expression runs in the call around it."""
    if isinstance(node, ast.Call):
        return next((arg.lineno for arg in node.args if isinstance(arg, ast.GeneratorExp)), None)
    return node.lineno if isinstance(node, _LOOPS) and type(node) is not ast.GeneratorExp else None


def _is_direct(call: ast.Call) -> bool:
    """Whether a call is not of the form `super().f(...)`."""
    return not (isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Call))


def _lists_variables(body: Sequence[ast.stmt]) -> bool:
    """Whether the code would see the variable that a region adds."""
    calls = [node for node in liveness.walk_scope(body) if isinstance(node, ast.Call)]
    names = [call.func.id for call in calls if isinstance(call.func, ast.Name) and not call.args]
    return not {"locals", "vars", "dir"}.isdisjoint(names)


class _Rewriter(ast.NodeTransformer):
    def __init__(
        self,
        facts: Facts,
        file: str,
        originals: dict[ast.AST, Any],
        runtime: ModuleType,
        loops: bool,
    ) -> None:
        self.facts, self.file, self.originals, self.loops = facts, file, originals, loops
        self.runtime = runtime
        self.has_regions = loops and not _lists_variables(facts.body)
        self.objects: dict[str, _Embedded] = {}
        self.uses: dict[ast.AST, Use] = {}
        self.attempts: dict[ast.AST, Attempts] = {}
        self.offered: set[ast.AST] = set()
        self.untouched: set[ast.AST] = set()
        self.depth = 0

    def _constant(self, value: _Embedded) -> ast.Constant:
        marker = f"<fxfuse {id(value):x}>"
        self.objects[marker] = value
        return ast.Constant(marker)

    def _invoke(self, owner: _Embedded, method: str, args: list[ast.expr], at: ast.AST) -> ast.Call:
        function = ast.Attribute(value=self._constant(owner), attr=method, ctx=ast.Load())
        return ast.copy_location(ast.Call(func=function, args=args, keywords=[]), at)

    def visit(self, node: ast.AST) -> Any:
        """Rewrites a node, and puts a loop behind a gate."""
        line = _gated_line(node) if self.loops and node in self.originals else None
        if line is None:
            return super().visit(node)
        self.depth += 1
        made = super().visit(node)
        self.depth -= 1
        original = self.originals[node]
        if isinstance(original, ast.stmt):
            return self._gated([original], made if isinstance(made, list) else [made], line)
        tried = self.attempts.get(original)
        gate = Gate(
            (self.file, line), chains([original]), is_timed=True, adds_frames=True, attempts=tried
        )
        test = self._invoke(gate, "is_native", [_scope(_variables(original))], original)
        either = ast.copy_location(ast.IfExp(test=test, body=original, orelse=made), original)
        return self._invoke(gate, "leave", [either], original)

    def _gated(self, given: list[ast.stmt], made: list[ast.stmt], line: int | None) -> ast.stmt:
        """Either form of some statements. Without a line, they are no loop that is reported."""
        first, nodes = given[0], list(liveness.walk_scope(given))
        if any(isinstance(node, ast.Global | ast.Nonlocal) for node in nodes):
            # Python takes a declaration only before the first use of its names.
            return ast.copy_location(ast.If(test=ast.Constant(True), body=made, orelse=[]), first)
        suspends = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes)
        is_timed = line is not None and self.depth < MAX_TIMED_DEPTH and not suspends
        place = None if line is None else (self.file, line)
        tried = self.attempts.get(first) if is_timed and len(given) == 1 else None
        gate = Gate(place, chains(given), is_timed=is_timed, adds_frames=False, attempts=tried)
        scope = _scope(liveness.mentioned(given) - {"super"})
        test = self._invoke(gate, "is_native", [scope], first)
        either = ast.copy_location(ast.If(test=test, body=given, orelse=made), first)
        if not is_timed:
            return either
        leave = ast.copy_location(
            ast.Expr(self._invoke(gate, "leave", [ast.Constant(None)], first)), first
        )
        timed = ast.Try(body=[either], handlers=[], orelse=[], finalbody=[leave])
        return ast.copy_location(timed, first)

    def body(self, function: ast.FunctionDef) -> list[ast.stmt]:
        """Rewrites a function's statements. A recursion is a loop too, and gets a gate."""
        given = [self.originals[node] for node in function.body]
        calls = [node for node in liveness.walk_scope(given) if isinstance(node, ast.Call)]
        made = self.block(function.body)
        recurs = self.loops and function.name in map(called_name, filter(_is_direct, calls))
        return [self._gated(given, made, None)] if recurs else made

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """Rewrites statements, and offers each region among them as a whole."""
        given, made = [self.originals[node] for node in body], list[ast.stmt]()
        while body:
            count = regions.length(self.facts, given) if self.has_regions else 0
            self.depth += bool(count)
            mine: list[ast.stmt] = [self.visit(node) for node in body[: count or 1]]
            self.depth -= bool(count)
            made += [self._region(given[:count], mine)] if count else mine
            body, given = body[len(mine) :], given[len(mine) :]
        return made

    def _region(self, given: list[ast.stmt], rewritten: list[ast.stmt]) -> ast.stmt:
        site, scope = (
            regions.RegionSite(self.facts, given, self.file),
            _scope(liveness.mentioned(given)),
        )
        tried = ast.NamedExpr(
            target=ast.Name(_RETURNED, ast.Store()),
            value=self._invoke(site, "region", [scope], given[0]),
        )
        value = ast.Subscript(
            value=ast.Name(_RETURNED, ast.Load()), slice=ast.Constant(0), ctx=ast.Load()
        )
        done = ast.Return(value) if isinstance(given[-1], ast.Return) else ast.Pass()
        made = ast.copy_location(ast.If(test=tried, body=[done], orelse=rewritten), given[0])
        return self._gated(given, [made], site.place[1])

    def generic_visit(self, node: ast.AST) -> ast.AST:
        blocks = {
            f: getattr(node, f)
            for f in ("body", "orelse")
            if isinstance(node, ast.stmt) and getattr(node, f, None)
        }
        vars(node).update({field: [] for field in blocks})
        super().generic_visit(node)
        vars(node).update({field: self.block(body) for field, body in blocks.items()})
        return node

    def _leave(self, node: ast.AST) -> ast.AST:
        """A nested function is rewritten when it is called, so that none escapes rewritten."""
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_Lambda = visit_ClassDef = _leave
    visit_TypeAlias = _leave

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        """At the top level, an annotation is kept as a value or as text."""
        node.value = node.value and self.visit(node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        original = self.originals.get(node)
        return self._offered(node, original and regions.lazy_argument(original), self._call)

    def visit_DictComp(self, node: ast.DictComp) -> ast.expr:
        return self._offered(node, self.originals.get(node), self._counted)

    def _offered(
        self, node: Expression, lazy: ast.expr | None, rewrite: Callable[[Expression], ast.expr]
    ) -> ast.expr:
        """Offers an expression as a whole, unless one around it stands for the same loop."""
        if not self.loops or lazy is None or lazy in self.offered:
            return rewrite(node)
        if not regions.can_move(original := self.originals[node]):
            return rewrite(node)
        self.offered.add(lazy)
        site = regions.ExpressionSite(self.facts, original, lazy, self.file)
        tried = self._invoke(site, "region", [_scope(_variables(original))], node)
        either = ast.BoolOp(ast.Or(), [tried, ast.List([rewrite(node)], ast.Load())])
        return ast.copy_location(ast.Subscript(either, ast.Constant(0), ast.Load()), node)

    def _call(self, node: ast.Call) -> ast.Call:
        consumes = is_consumer(node)
        if node.args and isinstance(node.args[0], Comprehension):
            others = [n for arg in [*node.args[1:], *node.keywords] for n in ast.walk(arg)]
            consumed_next = not any(isinstance(n, ast.Call) for n in others)
            drains = isinstance(node.func, ast.Name) and node.func.id in liveness.DRAINS
            drain = called_name(node) if drains else None
            self.uses[node.args[0]] = Use(
                only_consumed=consumes,
                consumed_next=consumes and consumed_next,
                drain=drain,
                alone=not others,
            )
        first = node.args[0] if consumes else None
        name = consumed(node) if consumes else None
        self.generic_visit(node)
        if isinstance(first, ast.Name):
            node.func = self._invoke(self.runtime, "consumer_of", [node.func, first], node)
        elif isinstance(node.func, ast.Attribute) and node.func.attr == "reverse":
            node.func = self._invoke(self.runtime, "reverser", [node.func], node)
        else:
            if first and name and name is not first:
                node.args[0] = self._rewrapped(self.originals[first], name)
            is_offered = isinstance(first, Comprehension) or name is not first
            method = "consumer" if is_offered else "callee"
            node.func = self._invoke(self.runtime, method, [node.func], node)
        return node

    def _rewrapped(self, wrapper: ast.expr, name: ast.expr) -> ast.Call:
        """`tuple(items)` or `items[::-1]`, for a list that may hold placeholders."""
        if isinstance(wrapper, ast.Call):
            return self._invoke(self.runtime, "converted", [wrapper.func, name], wrapper)
        return self._invoke(self.runtime, "backwards", [name], wrapper)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if len(node.targets) == 1 and isinstance(node.targets[0], ast.Name):
            name, original = node.targets[0].id, self.originals[node]
            if self.facts.is_only_consumed(name, original):
                self.uses[node.value] = Use(
                    only_consumed=True, consumed_next=self.facts.is_consumed_next(name, original)
                )
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr in _DETACHED:
            self.untouched.add(node.value)
        return self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        """Offers indexing to serial mode. Only a tensor pays for a call where a name is indexed."""
        is_store, owner = isinstance(node.ctx, ast.Store), node.value
        if isinstance(owner, ast.Subscript) and (is_store or node in self.untouched):
            self.untouched.add(owner)
        is_fixed = not liveness.mentioned([node.slice]) or isinstance(node.ctx, ast.Del)
        self.generic_visit(node)
        if is_fixed or not self.loops or node in self.untouched:
            return node
        stand_in = "writing" if is_store else "slicing" if _only_slices(node.slice) else "reading"
        node.value = self._invoke(serial, stand_in, [node.value], owner)
        if isinstance(owner, ast.Name):
            kind = ast.Attribute(value=owner, attr="__class__", ctx=ast.Load())
            test = ast.Compare(
                left=kind, ops=[ast.In()], comparators=[self._constant(internals.PLAIN_TENSORS)]
            )
            node.value = ast.copy_location(
                ast.IfExp(test=test, body=node.value, orelse=owner), owner
            )
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if not isinstance(node.op, ast.Add):
            self.untouched.add(node.target)
        return self.generic_visit(node)

    def _iterable(self, node: ast.expr) -> Any:
        if not isinstance(node, ast.Call) or called_name(node) not in _COMBINERS:
            return self.visit(node)
        node.args = [self._iterable(arg) for arg in node.args]
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        node.func = self._invoke(self.runtime, "combiner", [self.visit(node.func)], node)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        if not self.loops:
            return self.generic_visit(node)
        site = LoopSite(self.facts, self.originals[node], self.file)
        self.attempts[site.node] = site.attempts
        names = liveness.mentioned([node.target, *node.body]) | _variables(node.iter)
        scope = self._scope_of(site, names)
        iterable, node.iter = self._iterable(node.iter), ast.Constant(None)
        self.generic_visit(node)
        node.iter = self._invoke(site, "loop", [iterable, scope], iterable)
        return self._with_end(site, node)

    def _scope_of(self, site: LoopSite, names: liveness.Names) -> ast.Lambda:
        scope = _scope(names)
        if assigned := sorted(self.facts.loop(site.node).assigned & self.facts.globals):
            # They have no cells, so `frames.cells_of` has to be told.
            scope.args.args = [ast.arg(f"global {name}") for name in assigned]
            scope.args.defaults = [ast.Constant(name) for name in assigned]
        return scope

    def _with_end(self, site: LoopSite, node: ast.For) -> ast.stmt:
        if not self.facts.loop(site.node).breaks:
            return node
        ended = ast.copy_location(ast.Expr(self._invoke(site, "ended", [], node.iter)), node.iter)
        return ast.copy_location(
            ast.If(test=ast.Constant(True), body=[node, ended], orelse=[]), node
        )

    def visit_While(self, node: ast.While) -> ast.AST:
        if not self.loops:
            return self.generic_visit(node)
        original, names = self.originals[node], liveness.mentioned([node])
        self.generic_visit(node)
        if liveness.jumps(original.orelse, (ast.Break, ast.Continue)):
            place: list[ast.expr] = [ast.Constant(self.file), ast.Constant(node.lineno)]
            noted = self._invoke(self.runtime, "before_while", place, node)
            return ast.copy_location(ast.If(test=noted, body=[node], orelse=[]), node)
        site = WhileSite(self.facts, self.facts.as_for(original), self.file)
        self.attempts[original] = site.attempts
        made = as_endless_for(node, [node.test])
        made.iter = self._invoke(site, "steps", [self._scope_of(site, names)], node.test)
        return self._with_end(site, made)

    def _counted(self, node: Comprehension | ast.SetComp | ast.DictComp) -> ast.expr:
        self.generic_visit(node)
        if self.loops and not node.generators[0].is_async:
            first = node.generators[0]
            first.iter = self._invoke(self.runtime, "counted", [first.iter], first.iter)
        return node

    visit_SetComp = _counted

    def _comprehension(self, node: Comprehension) -> ast.AST:
        use, names = self.uses.get(node, Use()), liveness.mentioned([node])
        unmovable = "super" in names or any(isinstance(n, _UNMOVABLE) for n in ast.walk(node))
        lazy = isinstance(node, ast.GeneratorExp) and use.drain is None
        if not self.loops or unmovable or lazy or any(c.is_async for c in node.generators):
            return self._counted(node)
        site = ComprehensionSite(self.facts, self.originals[node], self.file, use)
        self.attempts[site.node] = site.attempts
        first = node.generators[0]
        iterable, first.iter = self._iterable(first.iter), ast.Name(_ITEMS, ast.Load())
        self.generic_visit(node)
        scope = _scope(names.union([use.drain] if use.drain else []))
        return self._invoke(site, "comprehension", [iterable, scope, _lambda([_ITEMS], node)], node)

    visit_ListComp = visit_GeneratorExp = _comprehension
