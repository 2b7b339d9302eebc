"""The state of the walk through a graph: its sources, their groups, and the writes so far."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import Argument

from fxfuse._base import internals
from fxfuse._base.refusals import Refusal
from fxfuse._ops import probe
from fxfuse._ops import table as ops
from fxfuse._ops.call import Constant
from fxfuse._ops.probe import TensorType
from fxfuse._ops.properties import Effect, Family, Op, Trait
from fxfuse._ops.spellings import Function
from fxfuse._reroll import calls, uneven, values
from fxfuse._reroll.calls import Opaque
from fxfuse._reroll.values import (
    Args,
    Join,
    Kwargs,
    Leaf,
    Link,
    Map,
    Patch,
    Pattern,
    Read,
    Source,
    Storage,
    Stores,
    StridedView,
    Sum,
    Unknown,
    Update,
    Value,
)

#: A stack of fewer tensors is an ordinary op.
MIN_PIECES = 8


class _Positions(tuple[int, ...]):
    """A constant index tensor."""


class Reader:
    """`values` has a view for each tensor that is understood."""

    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self.values: dict[Node, Value] = {}
        self.positions: dict[Node, int] = {}
        #: Nodes that can be dropped if nothing uses them.
        self.pure: set[Node] = set()
        #: In-place ops on a tensor that nothing else uses, and the functions that replace them.
        self.replacements: dict[Node, Function] = {}
        self.stores: list[Stores] = []
        #: The memory of each node's operands, and that to which each store writes.
        self.touched: dict[Node, list[Storage]] = {}
        self.targets: dict[Node, Storage] = {}
        #: Writes to any memory that the graph did not make itself, or has passed to unknown code.
        self.shared = Storage(may_be_shared=True)
        self.open: set[Storage] = set()
        self._constants: dict[Source, _Positions] = {}
        self._groups: dict[Hashable, int] = {}
        self._attributes: dict[str, Value] = {}
        self.position = self.barrier = 0
        self._ambient = internals.ambient_state()

    def writes(self, memory: Storage) -> list[list[int]]:
        """The positions at which a memory may change."""
        return [memory.writes, self.shared.writes] if memory.may_be_shared else [memory.writes]

    # Sources

    def group(self, *key: Hashable) -> int:
        """The number of the group with this key."""
        return self._groups.setdefault((self.barrier, *key), len(self._groups))

    def leaf(
        self, node: Node, kind: TensorType, memory: Storage, key: Hashable = None
    ) -> StridedView:
        """A source that is never recomputed. Leaves with one key can be stacked."""
        return StridedView.of(
            Source(Leaf(), node, self.position, kind, memory, self.group(key or node))
        )

    def outside(self, node: Node, kind: TensorType | None) -> Value:
        """An input or an attribute, whose memory the caller may have shared."""
        return (
            Unknown.VALUE
            if kind is None
            else self.leaf(node, kind, Storage(may_be_shared=True), (node.op, kind))
        )

    def attribute(self, node: Node) -> Value:
        """What a `get_attr` node stands for."""
        if (path := str(node.target)) not in self._attributes:
            self._attributes[path] = self.outside(
                node, calls.kind_of(operator.attrgetter(path)(self.module))
            )
        return self._attributes[path]

    def made(
        self, op: Leaf | Map | Join, node: Node | None, kind: TensorType, operands: list[Read]
    ) -> StridedView:
        """A new source, in the group of those that are made alike."""
        patterns = [read.pattern for read in operands]
        manner = op.manner if type(op) is Map else op[0]
        key: Sequence[Hashable] = patterns
        if type(op) is Map and uneven.reduces_rows(op.call, operands):
            key = [self.family(operands[0])]
        group = self.group(type(op).__name__, manner, kind, *key)
        source = Source(op, node, self.position, kind, Storage(), group, operands)
        if uneven.keeps_rows(source):
            alike = [self.family(x) if uneven.has_rows(x, source) else x.pattern for x in operands]
            source.family = self.group("family", op, kind.shape[1:], *kind[1:], *alike)
        return StridedView.of(source)

    def family(self, read: Read) -> Hashable:
        """What reads have in common that can be packed, whatever their first sizes are."""
        if uneven.is_computed(read):
            return read.view.source.family
        return read.pattern[0], read.view.shape[1:], read.view.steps[1:], uneven.row_step(read.view)

    def arguments(self, node: Node) -> tuple[Args, Kwargs]:
        """The values of a node's arguments."""
        args = list(map(self._argument, node.args))
        return args, {name: self._argument(arg) for name, arg in node.kwargs.items()}

    def _argument(self, arg: Argument) -> Value:
        if isinstance(arg, Node):
            return self.value(arg)
        if isinstance(arg, list | tuple):
            items = list(map(self._argument, arg))
            return items if isinstance(arg, list) else tuple(items)
        if isinstance(arg, slice):
            return slice(*map(self._argument, (arg.start, arg.stop, arg.step)))
        return arg if isinstance(arg, Constant) else Unknown.VALUE

    def value(self, node: Node) -> Value:
        """What an earlier node stands for now."""
        value = self.values[node]
        # Across a change of mode, such as `no_grad`, a view is not the same as its source.
        if type(value) is StridedView and self.positions[node] < self.barrier:
            value = self.values[node] = aliasing(self.leaf(node, value.kind, Storage()), value)
            self.positions[node] = self.barrier
        return value

    def read(self, view: StridedView) -> Read:
        """Reads a view at the current node."""
        source, memory = view.source, view.source.memory
        if type(source.op) is Patch and not any(self.writes(memory)):
            made, count = source.op
            if count == len(made.items) and made.base.is_whole and not made.overlaps(view):
                base = source.operands[0]
                if not any(self.writes(base.view.source.memory)):
                    return self.read(view._replace(source=base.view.source))
        if memory.may_be_shared:
            for other in [m for m in self.open if m.may_be_shared and m is not memory]:
                self.close(other)
        if memory.open and (source is not memory.open.base.source or memory.open.overlaps(view)):
            self.close(memory)
        pending = len(memory.open.nodes) if memory.open else 0
        changes = values.written(memory.writes, source.position, self.position) - pending
        # A leaf stands for the tensor as it is, unless it may be made again by its call.
        if memory.may_be_shared and (type(source.op) is not Leaf or source.op.call):
            changes += values.written(self.shared.writes, source.position, self.position)
        if changes and not pending and (snapshot := self._snapshot(source, changes)):
            view, source, changes = view._replace(source=snapshot), snapshot, 0
        group = self.group(source, changes) if changes else source.group
        return Read(view, self.position, not changes, (group, view.shape, view.steps))

    def _snapshot(self, source: Source, changes: int) -> Source | None:
        """A scratch tensor as its few stores have left it, so that it can be batched."""
        memory, stores = source.memory, source.memory.filled
        if memory.may_be_shared or stores is None or stores.base.source is not source:
            return None
        if len(stores.nodes) != changes or type(source.op) is Patch:
            return None
        made = Patch(stores, len(stores.items))
        if memory.snapshot is None or memory.snapshot.op != made:
            whole = stores.base
            base = Read(whole, source.position + 1, True, (source.group, whole.shape, whole.steps))
            group = self.patch_group(made, base)
            memory.snapshot = Source(
                made, source.node, self.position, source.kind, memory, group, [base]
            )
        return memory.snapshot

    def patch_group(self, patch: Patch, base: Read) -> int:
        """The group of a patch. One with many stores is a loop of its own, and stands alone."""
        if patch.length >= MIN_PIECES:
            return self.group(patch)
        return self.group(base.pattern, *[(x.pattern, x.target.offsets) for x in patch.items])

    def close(self, memory: Storage) -> None:
        """Ends a run of stores."""
        if memory.open:
            self.stores.append(memory.open)
            memory.open = None
            self.open.remove(memory)

    def close_all(self) -> None:
        """Ends every run of stores."""
        for memory in list(self.open):
            self.close(memory)

    # Calls

    def constant(self, node: Node, view: StridedView) -> StridedView | None:
        """Remembers the values of an index that the traced code wrote as a list."""
        if view.source in self._constants:
            return view
        held = node.all_input_nodes[0]
        if held.op != "get_attr" or view.kind.dtype is not torch.int64 or len(view.shape) != 1:
            return None
        made = self.leaf(node, view.kind, Storage())
        self._constants[made.source] = _Positions(
            operator.attrgetter(str(held.target))(self.module).tolist()
        )
        return made

    def rows(self, view: StridedView, index: Value) -> list[StridedView] | None:
        """The rows that a constant list picks from the first dimension."""
        if isinstance(index, list | tuple) and len(index) == 1 and type(index[0]) is StridedView:
            is_known = index[0].is_whole and not any(self.writes(index[0].source.memory))
            index = self._constants.get(index[0].source) if is_known else None
        if not isinstance(index, list | _Positions) or set(map(type, index)) != {int}:
            return None
        return [calls.cut(ops.SELECT, view, 0, k) for k in index]

    def map(self, node: Node | None, function: Function, args: Args, kwargs: Kwargs) -> Value:
        """The result of an op that changes nothing."""
        if not calls.is_torch(function):
            raise Opaque
        call, operands = calls.template(function, args, kwargs)
        op = call.op
        # vmap cannot take `torch.tensor(x)`, and a trace makes a constant of `x.new_tensor([1])`.
        if operands and op in ops.FROM_DATA and function is not torch.as_tensor:
            raise Opaque
        if len(operands) >= MIN_PIECES and len({view.kind for view in operands}) == 1:
            if op in (ops.STACK, ops.CAT):
                return self.join(node, op is ops.STACK, operands, op.dim(args, kwargs) or 0)
            if op is ops.VSTACK and (rank := len(operands[0].shape)):
                return self.join(node, rank == 1, operands, 0)
        try:
            # Whether batch norm changes anything depends on a flag, which the probe looks at.
            mutates = op.effect is Effect.MUTATES and op not in ops.BATCH_NORM_KERNELS
            if mutates or Trait.READS_LAYOUT in op.traits:
                raise Opaque
            outcome = probe.outcome(call, tuple([view.kind for view in operands]), self._ambient)
        except Refusal:
            raise Opaque from None
        if outcome.gaps:
            raise Opaque
        if not all(math.prod(kind.shape) for kind in outcome.results[:1]) or outcome.aliases[1:]:
            if operands:
                raise Opaque
            return Unknown.VALUE
        if outcome.aliases == (0,) and Trait.MAY_RETURN_SELF in op.traits:
            if not any(isinstance(x, torch.memory_format) for x in (*args, *kwargs.values())):
                return operands[0]
        reads = list(map(self.read, operands))
        if reads and _cuts_gradient(op, len(reads)):
            reads[-1] = reads[-1]._replace(is_cut=True)
        if outcome.container is not None:
            made = [
                self.made(Map(call._replace(pick=k)), None, kind, reads)
                for k, kind in enumerate(outcome.results)
            ]
        elif op.family is Family.RESHAPE and outcome.results[0].dtype is operands[0].kind.dtype:
            made = [self.made(Map(None), node, outcome.results[0], reads[:1])]
        elif operands:
            made = [self.made(Map(call), node, outcome.results[0], reads)]
        else:
            made = [self.made(Leaf(call), node, outcome.results[0], [])]
        made = [aliasing(view, operands[k]) for view in made for k in outcome.aliases] or made
        if outcome.container is None:
            return made[0]
        return tuple(view if math.prod(view.shape) else Unknown.VALUE for view in made)

    def join(
        self, node: Node | None, stacks: bool, pieces: list[StridedView], dim: Value
    ) -> StridedView:
        """Pieces of one type, stacked or else concatenated."""
        shape = pieces[0].shape
        if type(dim) is not int or not -len(shape) - stacks <= dim < len(shape) + stacks:
            raise Opaque
        dim %= len(shape) + stacks
        size = len(pieces) * (1 if stacks else shape[dim])
        kind = pieces[0].kind._replace(shape=(*shape[:dim], size, *shape[dim + (not stacks) :]))
        return self.made(Join(dim), node, kind, list(map(self.read, pieces)))

    def chain(self, node: Node, views: Sequence[StridedView]) -> StridedView:
        """A sum takes over the pieces of a sum that nothing else uses."""
        if len(views) == 2 and (link := self._link(node, *views) or self._link(node, *views[::-1])):
            return link
        pieces: list[Read] = []
        patterns: set[Pattern] = set()
        for view in views:
            source = view.source
            if type(source.op) is Sum and view.is_whole and _is_partial(source, node, len(views)):
                more, kinds = source.operands, source.op.patterns
                source.op, source.operands = Leaf(), []
            else:
                more = [self.read(view)]
                kinds = {more[0].pattern}
            if len(more) > len(pieces):
                pieces, patterns, more, kinds = more, kinds, pieces, patterns
            pieces += more
            patterns |= kinds
        kind = views[0].kind
        group = self.group(kind, frozenset(patterns) if len(patterns) <= MIN_PIECES else node)
        return StridedView.of(
            Source(Sum(patterns), node, self.position, kind, Storage(), group, pieces)
        )

    def _link(self, node: Node, scaled: StridedView, addend: StridedView) -> StridedView | None:
        """`a * h + b`, if h was made with the same `a`, and a `b` from the same group."""
        factor, state = scaling(scaled.source) if scaled.is_whole else (1.0, None)
        if state is None and _is_partial(scaled.source, node, 2):
            return None
        before = state.view if state else scaled
        source, op = before.source, before.source.op
        if type(op) not in (Link, Sum) or len(source.operands) != 2 or not 0 < abs(factor) <= 1:
            return None
        if not before.is_whole or any(self.writes(source.memory)) or scaled.source.memory.writes:
            return None
        reads = [state or self.read(scaled), self.read(addend)]
        factors = (
            [op.factor]
            if type(op) is Link
            else [scaling(x.view.source)[0] for x in source.operands]
        )
        if factor not in factors or reads[1].pattern not in [x.pattern for x in source.operands]:
            return None
        goes_on = (
            type(op) is Link
            and op.steps[-1] is source
            and source.operands[1].pattern == reads[1].pattern
        )
        steps = op.steps if type(op) is Link and goes_on else []
        group = source.group if goes_on else self.group(factor, *[x.pattern for x in reads])
        link = Link(factor, steps, len(steps) + 1)
        steps.append(Source(link, node, self.position, source.kind, Storage(), group, reads))
        return StridedView.of(steps[-1])

    def settled(self, value: Value) -> Value:
        """An update that was not stored where it came from is an ordinary sum."""
        if type(value) is not Update:
            return value
        self.values[value.node] = total = self.chain(value.node, value[:2])
        return total


def scaling(source: Source) -> tuple[float, Read | None]:
    """The number and the tensor of which a source is the product, or else 1 and None."""
    op = source.op
    if type(op) is Map and op.call and op.call.op is ops.MUL and op.number is not None:
        if source.operands[0].is_original and source.operands[0].view.kind == source.kind:
            return op.number, source.operands[0]
    return 1.0, None


def _cuts_gradient(op: Op, operands: int) -> bool:
    """Whether an op sends no gradient to its last operand, as `x.to(y)` and `full_like(y)` do."""
    if op.family is Family.CONVERSION:
        return operands > 1
    return op is ops.DETACH or op in ops.FULL or Trait.TAKES_A_MODEL in op.traits


def _is_partial(source: Source, user: Node, addends: int) -> bool:
    """Whether a source is a partial sum that only this node uses."""
    is_only_user = source.node is not None and list(source.node.users) == [user]
    return is_only_user and len(user.all_input_nodes) == addends and not source.memory.writes


def aliasing(view: StridedView, original: StridedView) -> StridedView:
    """The view, marked as one that may share the memory of another."""
    view.source.memory, view.source.may_alias = original.source.memory, True
    return view
