"""Walks once through a graph, and describes each tensor as a view of a source."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Sequence

import torch
from torch.fx import Graph, GraphModule, Node

from fxfuse._ops import table as ops
from fxfuse._ops.probe import TensorType
from fxfuse._ops.properties import Effect, Family, Op, Trait
from fxfuse._ops.spellings import Function
from fxfuse._reroll import calls, stores, values
from fxfuse._reroll.calls import Opaque
from fxfuse._reroll.reader import Reader, aliasing
from fxfuse._reroll.values import (
    Args,
    Kwargs,
    Storage,
    StridedView,
    Unknown,
    Update,
    Value,
)

_ARITHMETIC = frozenset(
    getattr(operator, n) for n in "add sub mul floordiv truediv mod neg".split()
)
_ALONG_ONE_DIM = (ops.SELECT, ops.SLICE, ops.NARROW, ops.SELECT_SCATTER, ops.SLICE_SCATTER)
#: How a size is printed if it is a product of dynamic sizes and a constant.
_PRODUCT = re.compile(r"-?\w+(\*+\w+)*")


def walk(module: GraphModule, graph: Graph, inputs: Sequence[TensorType | None]) -> Reader:
    """`inputs` has the type of each placeholder, or None if that may vary."""
    reader, given = Reader(module), iter(inputs)
    for reader.position, node in enumerate(graph.nodes, 1):
        reader.positions[node] = reader.position
        if node.op == "placeholder":
            reader.values[node] = reader.outside(node, next(given))
        elif node.op == "get_attr":
            reader.values[node] = reader.attribute(node)
            reader.pure.add(node)
        else:
            operands = [reader.values[x] for x in node.all_input_nodes]
            reader.touched[node] = list(values.memories(operands))
            reader.values[node] = _call(reader, node)
    reader.close_all()
    return reader


def _call(reader: Reader, node: Node) -> Value:
    function = calls.function_of(node)
    try:
        if function is None or "out" in node.kwargs:
            raise Opaque
        return _understood(reader, node, function, *reader.arguments(node))
    except Opaque:
        return _opaque(reader, node, function)


def _understood(
    reader: Reader, node: Node, function: Function, args: Args, kwargs: Kwargs
) -> Value:
    if function is torch.ops.aten.where.self and (
        patched := stores.masked_select_scatter(reader, node)
    ):
        return patched
    if args and type(target := args[0]) is StridedView:
        if _moves_with_a_size(node, ops.op_of(function), args, kwargs):
            raise Opaque
        if rule := stores.RULES.get(ops.op_of(function)):
            return rule(reader, node, target, args[1:], kwargs)
        if functional := ops.out_of_place(function):
            return stores.in_place(reader, node, functional, target, args[1:], kwargs)
    value = _pure(reader, node, function, args, kwargs)
    if not _agrees(value, calls.recorded(node)):
        raise Opaque
    reader.pure.add(node)
    return value


def _agrees(found: Value | TensorType, recorded: object) -> bool:
    """Whether what is true of a stand-in for a dynamic size is true of any size.

    With 13 for `n`, `x[:32]` seems to be all of `x`, and `n // 32` to be zero.
    """
    if isinstance(found, StridedView | TensorType) and isinstance(recorded, torch.Tensor):
        return _agrees(found.shape, recorded.shape)
    if isinstance(found, tuple) and isinstance(recorded, tuple | list):
        return len(found) == len(recorded) and all(map(_agrees, found, recorded))
    if type(found) is int and isinstance(recorded, int | torch.SymInt):
        size = str(recorded)
        return str(found) == size if size.isdigit() else bool(_PRODUCT.fullmatch(size))
    return True


def _moves_with_a_size(node: Node, op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Whether the elements that an index picks depend on a dynamic size, unseen by `_agrees`.

    With 13 for `n`, `x[-1]` seems to be apart from `x[2]`. And `x[:32] = 0` seems to fill all of
    `x`, with no result whose traced size would tell otherwise.
    """
    example = calls.recorded(node.all_input_nodes[0])
    shape = example.shape if isinstance(example, torch.Tensor) else ()
    dynamic = [d for d, size in enumerate(shape) if not str(size).isdigit()]
    if not dynamic:
        return False
    if op in (ops.GETITEM, ops.SETITEM):
        parts = [x for x in (args[1] if type(args[1]) is tuple else args[1:2]) if x is not None]
        if ... in parts:
            at = parts.index(...)
            parts[at : at + 1] = [slice(None)] * (len(shape) - len(parts) + 1)
        used = [parts[d] for d in dynamic if d < len(parts)]
        if op is ops.SETITEM and any(type(x) is slice and x != slice(None) for x in used):
            return True
        return _counts_from_the_end(used)
    if op not in _ALONG_ONE_DIM or type(dim := op.dim(args, kwargs) or 0) is not int:
        return False
    places = [*args[(op.dim_at or 0) + 1 :], *(x for name, x in kwargs.items() if name != "dim")]
    return dim % len(shape) in dynamic and _counts_from_the_end(places)


def _counts_from_the_end(index: Value) -> bool:
    if type(index) is slice:
        return _counts_from_the_end([index.start, index.stop])
    if type(index) is list:
        return any(map(_counts_from_the_end, index))
    return type(index) is int and index < 0


def _pure(reader: Reader, node: Node, function: Function, args: Args, kwargs: Kwargs) -> Value:
    op, first = ops.op_of(function), args[0] if args else None
    if op is ops.BROADCAST:
        return _broadcast(first if isinstance(first, list | tuple) else args)
    if type(first) is not StridedView:
        if (folded := _folded(node, function, args)) is not None:
            return folded
    elif function is getattr:
        return _query(ops.op_of(getattr(torch.Tensor, str(args[1]), None)), first, ())
    elif op.family is Family.QUERY:
        return _query(op, first, [*args[1:], *kwargs.values()])
    elif op is ops.ASSERT_METADATA:
        return None
    elif op in (ops.LIFT_FRESH, ops.DETACH_) and (found := reader.constant(node, first)):
        return found
    elif op in (ops.GETITEM, ops.INDEX) and (rows := reader.rows(first, args[1])):
        return reader.join(node, True, rows, 0)
    elif views := calls.viewed(function, first, args[1:], kwargs):
        return views
    if op is ops.ADD and len(args) == 2 and not kwargs and (total := _sum(reader, node, args)):
        return total
    return reader.map(node, function, args, kwargs)


def _broadcast(given: Args) -> Value:
    views = [x for x in given if type(x) is StridedView]
    if len(views) < len(given):
        raise Opaque
    shape = list(torch.broadcast_shapes(*[x.shape for x in views]))
    made = [calls.viewed(torch.Tensor.expand, x, [shape], {}) for x in views]
    if None in made:
        raise Opaque
    return tuple(made)


_FACTS: dict[Op, Callable[[TensorType], Value]] = {
    ops.SIZE: lambda kind: torch.Size(kind.shape),
    ops.DIM: lambda kind: len(kind.shape),
    ops.NUMEL: lambda kind: math.prod(kind.shape),
    ops.op_of(torch.Tensor.dtype): lambda kind: kind.dtype,
    ops.op_of(torch.Tensor.device): lambda kind: kind.device,
}


def _query(op: Op, view: StridedView, args: Args) -> Value:
    """An attribute of a tensor, or a fact such as `size(dim)`."""
    rank = len(view.shape)
    if Trait.PERMUTES in op.traits and rank == 2:
        return calls.viewed(torch.t, view, [], {})
    if op in _FACTS and not args:
        return _FACTS[op](view.kind)
    if op is ops.SIZE and type(dim := args[0]) is int and -rank <= dim < rank:
        return view.shape[dim]
    raise Opaque


def _folded(node: Node, function: Function, args: Args) -> Value:
    """Arithmetic on sizes, or an item of several results."""
    if (
        function is operator.getitem
        and isinstance(args[0], tuple)
        and isinstance(args[1], int | slice)
    ):
        item: Value = args[0][args[1]]
        if type(item) is StridedView and item.source.node is None:
            item.source.node, picks = node, node.all_input_nodes[0].users
            # An item that is picked twice is no temporary, whichever pick is changed in place.
            item.source.may_alias |= sum(x.args == node.args for x in picks) > 1
        return item
    is_on_numbers = all(type(arg) in (int, float) for arg in args) and all(args[1:])
    return function(*args) if function in _ARITHMETIC and is_on_numbers else None


def _sum(reader: Reader, node: Node, args: Args) -> StridedView | Update | None:
    views = [arg for arg in args if type(arg) is StridedView]
    others = [arg for arg in args if type(arg) is not StridedView]
    if len({view.kind for view in views}) != 1 or not views[0].kind.dtype.is_floating_point:
        return None
    if others and (type(others[0]) not in (int, float) or others[0] != 0):
        return None
    if not others and stores.is_stored_at_once(node):
        return Update(views[0], views[1], node)
    return reader.chain(node, views)


def _opaque(reader: Reader, node: Node, function: Function | None) -> Value:
    """A node that stays. Unless seen to be harmless, it may change or return any input."""
    op, operands = (
        ops.op_of(function),
        [reader.settled(reader.value(x)) for x in node.all_input_nodes],
    )
    parts = [x for value in operands for x in (value if type(value) is tuple else [value])]
    views = [x for x in parts if type(x) is StridedView]
    kind, is_apart = _tried(reader, node, function)
    if not _agrees(kind, calls.recorded(node)):
        kind = None
    kind = kind or calls.kind_of(calls.recorded(node))
    for view in views:
        reader.close(view.source.memory)
        reader.read(view)
    if kind and (
        is_apart or (op in ops.DRAWS and op.effect is Effect.RANDOM and "out" not in node.kwargs)
    ):
        # It stays where it is, and its result can be stacked with those of its kind.
        made = reader.leaf(node, kind, Storage(), (op, kind))
        return aliasing(made, views[0]) if views and _is_dropout_layer(reader, node) else made
    reader.close_all()
    if node.op != "output":
        reader.shared.writes.append(reader.position)
        for view in views:
            view.source.memory.exposed = reader.position
    for view in views:
        view.source.memory.may_be_shared = True
    if op.effect is Effect.MUTATES and op is not ops.SETITEM and node.all_input_nodes:
        if type(changed := operands[0]) is StridedView:
            memory = changed.source.memory
            memory.relaid = min(memory.relaid, reader.position)
        reader.values[node.all_input_nodes[0]] = Unknown.VALUE
    # What ends a block, such as `inference_mode`, takes what began it, which is no tensor.
    has_tensor = views or any(torch.is_tensor(calls.recorded(x)) for x in node.all_input_nodes)
    is_switch = not node.all_input_nodes or not (has_tensor or calls.is_torch(function))
    if is_switch or op in ops.GRAD_SWITCHES:
        reader.barrier = reader.position
    return Unknown.VALUE if kind is None else reader.leaf(node, kind, Storage(may_be_shared=True))


def _is_dropout_layer(reader: Reader, node: Node) -> bool:
    """Such a layer returns its operand itself after a later call of `eval()`."""
    layer = reader.module.get_submodule(str(node.target)) if node.op == "call_module" else None
    return type(layer).__module__ == torch.nn.Dropout.__module__


def _tried(reader: Reader, node: Node, function: Function | None) -> tuple[TensorType | None, bool]:
    """The type of a call's result, and whether the call leaves its operands alone."""
    has_state = ops.op_of(function) in ops.RUNNING_NORMS | ops.BATCH_NORM_KERNELS
    if node.op == "call_module":
        layer = reader.module.get_submodule(str(node.target))
        function, has_state = calls.without_data(layer), bool(list(layer.buffers()))
    elif not calls.is_torch(function):
        function = None
    if function is None:
        return None, False
    try:
        call, operands = calls.template(function, *reader.arguments(node))
    except Opaque:
        return None, False
    kind, is_apart = calls.shape_only(call, tuple([view.kind for view in operands]))
    return kind, is_apart and not has_state
