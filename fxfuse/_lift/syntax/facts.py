"""What the syntax alone tells about a function and its loops."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

from fxfuse._base.refusals import Reason, Refusal
from fxfuse._lift.syntax import consumers, descents, liveness, rebuilds, source
from fxfuse._lift.syntax.consumers import consumed, is_consumer
from fxfuse._lift.syntax.liveness import Liveness, Names, called_name
from fxfuse._lift.syntax.slices import Slice

#: The variable to which the loop form of a comprehension appends.
RESULT = ".result"

Comprehension = ast.ListComp | ast.GeneratorExp


@dataclasses.dataclass
class Loop:
    """`live` variables may be read after the loop. `updated` ones are assigned only by `+=` etc."""

    assigned: Names
    updated: Names
    #: Those that are assigned only on the way to a `break` or a `return`.
    on_exit: Names
    live: Names
    uses_target: bool
    #: Variables that are read only as indices, or to be added to.
    indices: Names
    #: The places whose tensors it replaces with changed copies. See `rebuilds`.
    rebuilt: Mapping[str, ast.expr]
    #: The variables that it only lengthens with `cat`, each with the dimension.
    grown: Mapping[str, int]
    #: The expressions, such as `self.memo`, for containers that it both subscripts and changes.
    tables: Sequence[ast.expr]
    #: The attributes that it both reads and sets, on objects that change between iterations.
    fields: Sequence[str]
    breaks: bool
    returns: bool
    #: Learnt from an attempt: inside a nest, this loop has to run iteration by iteration.
    unroll: bool = False
    #: Also learnt: iterations look up each other's results in the `tables` or the `fields`.
    looks_up: bool = False
    #: And the variables that need a gradient, and so are not worth predicting.
    trained: set[str] = dataclasses.field(default_factory=set)
    #: The slices that have been asked for, each with the facts about its probe.
    slices: dict[Hashable, tuple[Slice, Facts] | None] = dataclasses.field(default_factory=dict)

    @property
    def exits(self) -> bool:
        """Whether an iteration may leave the loop."""
        return self.breaks or self.returns


@dataclasses.dataclass
class Recursion:
    """The `probe` makes a function's recursive calls, and does no more than that takes."""

    probe: Facts
    #: The statements that are only such a call, and so drop its result.
    dropped: frozenset[ast.AST]
    uses_results: bool
    #: Learnt from an attempt: its calls cannot share one set of lanes.
    is_refused: bool = False


class Facts:
    """The analyses of one function body."""

    def __init__(self, body: list[ast.stmt]) -> None:
        self.body = body
        self.locals = liveness.assigned(body)
        nodes = list(liveness.walk_scope(body))
        self.globals = frozenset(n for x in nodes if isinstance(x, ast.Global) for n in x.names)
        self.yields = _yields(nodes)
        blocks = [x for x in nodes if isinstance(x, ast.With)]
        self.yields_in_with = self.yields and _yields(liveness.walk_scope(blocks))
        self._live = Liveness(body)
        self.pinned = self._live.pinned
        final = [x for node in nodes for x in getattr(node, "finalbody", ())]
        #: The variables that may still be read after a `return`.
        self.outlives_return = self.pinned | liveness.mentioned(final)
        self._exposed = Liveness(body, consumers.harmless_reads(nodes).__contains__)
        self._read_within = Liveness(body, consumers.reads_of_ends(nodes).__contains__)
        self._following = {
            statement: block[k + 1 :]
            for block in [body, *(getattr(n, f, None) for n in nodes for f in ("body", "orelse"))]
            if isinstance(block, list)
            for k, statement in enumerate(block)
        }
        self._loops: dict[tuple[ast.For, bool], Loop] = {}
        self._updates: dict[ast.Assign, bool] = {}
        self._consumed_next: dict[tuple[str, ast.stmt], bool] = {}
        self._affected: dict[ast.AST, Names] = {}
        self._as_loops: dict[ast.AST, ast.For] = {}
        self._continued: dict[ast.For, ast.For] = {}
        self._as_lists: dict[ast.AST, ast.ListComp] = {}
        self._nested: dict[ast.AST, Facts] = {}
        self._recursions: dict[str, Recursion | None] = {}

    def loop(self, node: ast.For, goes_on: bool = False) -> Loop:
        """The facts about a loop, or about some iterations after which it `goes_on`."""
        if (node, goes_on) not in self._loops:
            bindings = liveness.bindings([node.target, *node.body])
            augmented = {n.target for n in ast.walk(node) if isinstance(n, ast.AugAssign)}
            names = frozenset(name for name, _ in bindings)
            rebound = {name for name, place in bindings if place not in augmented}
            live = names & self._live.after.get(node.body[-1] if goes_on else node, frozenset())
            used = not isinstance(node.target, ast.Name) or node.target.id in (
                live | liveness.mentioned(node.body)
            )
            self._loops[node, goes_on] = Loop(
                names,
                names - rebound,
                names - liveness.assigned([node.target, *_going_on(node.body)]),
                live,
                used,
                names - live - _numbers(node),
                {
                    place: x
                    for place, x in rebuilds.rebuilt_in(node).items()
                    if place not in self.pinned | self.globals
                },
                rebuilds.grown_in(node),
                _tables(node, names),
                fields([node], names),
                liveness.jumps(node.body, (ast.Break,)),
                any(isinstance(n, ast.Return) for n in liveness.walk_scope(node.body)),
            )
        return self._loops[node, goes_on]

    def as_for(self, node: ast.For | ast.While) -> ast.For:
        """Any loop as a `for`. Each part of `while a and b` gets a `break` of its own."""
        if isinstance(node, ast.For):
            return node
        if node not in self._as_loops:
            if liveness.jumps(node.orelse, (ast.Break, ast.Continue)):
                raise Refusal(Reason.SYNTAX, "a jump in the else clause of a while")
            test, after = node.test, self._live.after
            is_and = isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)
            made = as_endless_for(node, vars(test)["values"] if is_and else [test])
            self._as_loops[node], checks = made, made.body[: -len(node.body)]
            after |= dict.fromkeys(checks, after[node.body[-1]] | liveness.assigned([test]))
            for analysis in (self._live, self._exposed, self._read_within):
                analysis.after[made] = analysis.after[node]
        return self._as_loops[node]

    def continued(self, node: ast.For) -> ast.For:
        """A copy of the loop, for some iterations that more will follow."""
        if node not in self._continued:
            originals: dict[Any, Any] = {}
            self._continued[node] = made = liveness.copied(node, originals)
            for after in (self._exposed.after, self._read_within.after):
                after |= {new: after[old] for new, old in originals.items() if old in after}
            live = self._live.after[node] | self._live.after[node.body[-1]]
            reads = ast.Expr(ast.Tuple([ast.Name(name, ast.Load()) for name in live], ast.Load()))
            self._live.after |= Liveness([made, reads]).after
        return self._continued[node]

    def live_after(self, node: ast.AST) -> Names | None:
        """The variables that may be read after a statement, or None if that is not known."""
        return self._live.after.get(node) if isinstance(node, ast.stmt) else None

    def affected(self, node: ast.AST) -> Names:
        """The variables that a node may assign, and the lists to which it may append."""
        if node not in self._affected:
            methods = [n for n in liveness.walk_scope([node]) if isinstance(n, ast.Attribute)]
            grown = [n.value for n in methods if n.attr in ("append", "extend")]
            names = [n.id for n in grown if isinstance(n, ast.Name)]
            self._affected[node] = liveness.assigned([node]).union(names)
        return self._affected[node]

    def adds_to_itself(self, node: ast.Assign) -> bool:
        """Whether a statement is `a[i] = a[i] + ...` or `a[i] = a[i] - ...`."""
        if node not in self._updates:
            (target, *others), value = node.targets, node.value
            self._updates[node] = (
                isinstance(value, ast.BinOp)
                and isinstance(value.op, ast.Add | ast.Sub)
                and not others
                and _can_be_read_once(node)
                and ast.unparse(target) == ast.unparse(value.left)
            )
        return self._updates[node]

    def may_share(self, node: ast.Assign | ast.AnnAssign, part: ast.expr) -> bool:
        """Whether a part of an assignment's value may have two names afterwards."""
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        match targets, part:
            case [_], ast.IfExp(_, body, orelse):
                return self.may_share(node, body) or self.may_share(node, orelse)
            case [ast.Name(target)], ast.Name(name) if name in self.locals:
                live = self.live_after(node)
                return name != target and (live is None or name in live)
        return len(targets) > 1 or not isinstance(part, ast.BinOp)

    def meets_itself(self, node: ast.Assign) -> ast.expr | None:
        """The other argument, if a statement is like `a[i] = torch.maximum(a[i], other)`."""
        match node:
            case ast.Assign(
                [ast.Subscript() as target], ast.Call(ast.Attribute(ast.Name(), name), [a, b], [])
            ):
                if name.startswith(("max", "min")) and _can_be_read_once(node):
                    own = ast.unparse(target)
                    return b if ast.unparse(a) == own else a if ast.unparse(b) == own else None
        return None

    def transposed(self, node: ast.Assign) -> ast.expr | None:
        """The rows of `a, b = zip(*rows)`, if nothing could tell lists from those tuples."""
        match node:
            case ast.Assign([ast.Tuple(names)], ast.Call(ast.Name("zip"), [ast.Starred(rows)], [])):
                are_names = all(isinstance(x, ast.Name) for x in names)
                if are_names and all(self._is_only_joined(vars(x)["id"], node) for x in names):
                    return rows
        return None

    def _is_only_joined(self, name: str, statement: ast.stmt) -> bool:
        """Like `is_only_consumed`. A function of the user's may just have a consumer's name."""
        calls = [x for x in liveness.walk_scope(self.body) if isinstance(x, ast.Call)]
        mine = [x for x in calls if is_consumer(x) and getattr(consumed(x), "id", None) == name]
        homes = {ast.unparse(x.func).partition(".")[0] for x in mine}
        return homes <= {"torch", "len", "sum"} and self.is_only_consumed(name, statement)

    def as_loop(self, node: Comprehension) -> ast.For:
        """A comprehension as loops that append to `RESULT`."""
        if node not in self._as_loops:
            append = ast.Attribute(ast.Name(RESULT, ast.Load()), "append", ast.Load())
            body: ast.stmt = ast.copy_location(ast.Expr(ast.Call(append, [node.elt], [])), node.elt)
            for clause in reversed(node.generators):
                for test in reversed(clause.ifs):
                    body = ast.copy_location(ast.If(test, [body], []), test)
                body = ast.copy_location(ast.For(clause.target, clause.iter, [body], []), node)
            assert isinstance(body, ast.For)
            self._as_loops[node] = body
        return self._as_loops[node]

    def as_list(self, node: ast.DictComp | ast.SetComp) -> ast.ListComp:
        """The list comprehension that gives the members of a set, or the pairs of a dict."""
        if node not in self._as_lists:
            item = (
                node.elt
                if isinstance(node, ast.SetComp)
                else ast.copy_location(ast.Tuple([node.key, node.value], ast.Load()), node)
            )
            made = ast.ListComp(item, node.generators)
            self._as_lists[node] = ast.copy_location(made, node)
        return self._as_lists[node]

    def nested(self, node: source.FunctionNode) -> Facts:
        """The facts about a function that is defined in this one."""
        if node not in self._nested:
            self._nested[node] = Facts(liveness.body_of(node))
        return self._nested[node]

    def recursion(self, name: str) -> Recursion | None:
        """What there is to know if the function, which has this name, seems to call itself."""
        if name not in self._recursions:
            probe = descents.probe(self.body, name)
            dropped = frozenset(descents.dropped(self.body, name))
            uses_results = descents.count(self.body, name) > len(dropped)
            found = Recursion(Facts(probe), dropped, uses_results) if probe else None
            self._recursions[name] = found
        return self._recursions[name]

    def is_only_consumed(self, name: str, statement: ast.stmt) -> bool:
        """Whether, after the statement, this list is only appended to or consumed whole."""
        return name in self.locals and name not in self._exposed.after[statement]

    def needs_last_only(self, name: str, statement: ast.stmt) -> bool:
        """Whether, after the statement, this list is only appended to or read as `items[-1]`."""
        return name in self.locals and name not in self._read_within.after[statement]

    def is_consumed_next(self, name: str, statement: ast.stmt) -> bool:
        """Whether the list is consumed after the statement before any tensor can be changed."""
        if (name, statement) not in self._consumed_next:
            self._consumed_next[name, statement] = consumers.come_next(
                name, self._following.get(statement, ()), self._live.after
            )
        return self._consumed_next[name, statement]


def as_endless_for(node: ast.While, tests: Sequence[ast.expr]) -> ast.For:
    """The loop as a `for` with no variable and no iterable, which ends when a test fails."""
    checks: list[ast.stmt] = [
        ast.copy_location(ast.If(ast.UnaryOp(ast.Not(), t), [*node.orelse, ast.Break()], []), t)
        for t in tests
        if not (isinstance(t, ast.Constant) and t.value)
    ]
    made = ast.For(ast.Tuple([], ast.Store()), ast.Constant(None), checks + node.body, [])
    return ast.fix_missing_locations(ast.copy_location(made, node))


def _yields(nodes: Iterable[ast.AST]) -> bool:
    return any(isinstance(x, ast.Yield | ast.YieldFrom) for x in nodes)


def _can_be_read_once(node: ast.Assign) -> bool:
    """Whether a second evaluation of an assignment's target could do nothing new."""
    calls = {called_name(n) for n in ast.walk(node.targets[0]) if isinstance(n, ast.Call)}
    return calls <= {"int", "item", "len"} and not liveness.assigned([node])


def _going_on(block: Sequence[ast.stmt]) -> Iterator[ast.AST]:
    """The parts of a loop's body after which another iteration may begin."""
    if block and isinstance(block[-1], ast.Break | ast.Return):
        if not liveness.jumps(block, (ast.Continue,)):
            return
    for node in block:
        if isinstance(node, ast.If):
            yield from (node.test, *_going_on(node.body), *_going_on(node.orelse))
        else:
            yield node


def _numbers(loop: ast.For) -> Names:
    """The variables that `+=` changes, and that the loop also reads other than to compute an index.

    A tensor that is changed in place must not get a second name.
    """
    nodes = list(ast.walk(loop))
    harmless = {n for p in nodes if isinstance(p, ast.Subscript) for n in ast.walk(p.slice)}
    harmless |= {n for p in nodes if isinstance(p, ast.BinOp) for n in (p.left, p.right)}
    updated = liveness.assigned(n.target for n in nodes if isinstance(n, ast.AugAssign))
    reads = [n for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]
    return updated.intersection(n.id for n in reads if n not in harmless)


def _tables(loop: ast.For, assigned: Names) -> list[ast.expr]:
    read, changed = set(), {}
    for node in ast.walk(loop):
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            read.add(ast.dump(node.value))
        elif isinstance(node, ast.Subscript) or (
            isinstance(node, ast.Attribute) and node.attr == "append"
        ):
            parts = ast.walk(node.value)
            if all(isinstance(x, ast.Name | ast.Attribute | ast.Load) for x in parts):
                changed[ast.dump(node.value)] = node.value
    return [x for k, x in changed.items() if k in read and not liveness.mentioned([x]) & assigned]


def fields(block: Sequence[ast.AST], varying: Names) -> list[str]:
    """The attributes that are read, and also set on an object that one of these variables gives."""
    nodes = [x for root in block for x in ast.walk(root) if isinstance(x, ast.Attribute)]
    read = {x.attr for x in nodes if isinstance(x.ctx, ast.Load)}
    stored = [x for x in nodes if isinstance(x.ctx, ast.Store) and x.attr in read]
    return sorted({x.attr for x in stored if liveness.mentioned([x.value]) & varying})


def watches_gradients(body: Sequence[ast.stmt]) -> bool:
    """Whether a function may look at the gradient of a tensor that is no leaf."""
    calls = [x for statement in body for x in ast.walk(statement) if isinstance(x, ast.Call)]
    return any(called_name(x) in ("grad", "register_hook", "retain_grad") for x in calls)


def chains(nodes: Sequence[ast.AST]) -> list[tuple[str, tuple[str, ...]]]:
    """Every name that the nodes mention, with each chain of attributes that is read from it.

    The name is empty for a chain that starts at another expression.
    """
    found, pending = set(), list(nodes)
    while pending:
        node = pending.pop()
        names: list[str] = []
        while isinstance(node, ast.Attribute):
            names.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name) or names:
            found.add((getattr(node, "id", ""), tuple(names)))
        pending += ast.iter_child_nodes(node)
    return sorted(found)


def _analyse(function: FunctionType) -> Facts | None:
    found = source.definition(function)
    return None if found is None else Facts(liveness.body_of(found.node))


#: None if the function has no usable source.
facts_of: source.CodeCache[Facts | None] = source.CodeCache(_analyse)
