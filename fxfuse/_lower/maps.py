"""Lowers a call in each lane: by broadcasting, by renumbering its `dim`, under vmap or in turn."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence

import torch
from torch.fx import Node

from fxfuse._base import internals
from fxfuse._graph import ir
from fxfuse._graph.ir import Dim, LaneOp
from fxfuse._lower import custom
from fxfuse._lower.emitter import Emitter
from fxfuse._lower.indexing import Lowered
from fxfuse._ops import lanewise
from fxfuse._ops import table as ops
from fxfuse._ops.call import Call, OperandRef
from fxfuse._ops.lanewise import Lanewise
from fxfuse._ops.properties import Family, Op, Trait
from fxfuse._ops.spellings import Function

_Results = torch.Tensor | tuple[torch.Tensor, ...]
_LOSS_SETTINGS = (
    "weight",
    "size_average",
    "ignore_index",
    "reduce",
    "reduction",
    "label_smoothing",
)


def lower(emit: Emitter, node: Node, lowered: Lowered) -> Node:
    """The ops for a node of the op "map"."""
    call = ir.call(node)
    if isinstance(call.function, Lanewise):
        return _lanewise(emit, node, lowered, call.function)
    rule = _broadcast if call.pointwise or not ir.lanes(node) else _RULES.get(call.op)
    result = (rule and rule(emit, node, lowered)) or _vmapped(emit, node, lowered)
    return result if call.pick is None else emit(operator.getitem, result, call.pick)


def _target(call: Call) -> str | Function:
    return ops.method_name(call.function) or call.function


def _broadcast(emit: Emitter, node: Node, lowered: Lowered) -> Node:
    call, operands = ir.call(node), ir.operands(node)
    values, form = [], ir.type_of(node)
    # The gradient of a clamp between two tensors raises if their masks differ in shape.
    is_expanded = call.op is ops.CLAMP and len(operands) == 3 and form.needs_grad
    for x in operands:
        padding = [Dim(1) for _ in range(form.rank - ir.type_of(x).rank)]
        place = emit.arrange if is_expanded and ir.type_of(x).dtype is form.dtype else emit.align
        values.append(place(lowered(x), ir.dims(x), [*ir.lanes(node), *padding, *ir.own(x)]))
    if _adds_to_a_matmul(node, values):
        product, other = values if values[0].target is torch.mm else values[::-1]
        return emit(torch.addmm, other, *product.args)
    args, kwargs = call.bind(values)
    # A tensor made from nothing may be filled in place later, so it is never shared.
    return (emit if operands else emit.fresh)(_target(call), *args, **kwargs)


def _adds_to_a_matmul(node: Node, values: Sequence[Node]) -> bool:
    call, operands = ir.call(node), ir.operands(node)
    # The deprecated `add(x, alpha, y)` has no keyword either.
    is_plain = call.args == (OperandRef(0), OperandRef(1)) and not call.kwargs
    if call.op is not ops.ADD or not is_plain or len(ir.dims(node)) != 2:
        return False
    at = int(values[0].target is not torch.mm)
    return (
        values[at].target is torch.mm
        and ir.is_op(operands[at], LaneOp.CONTRACT)
        and len(operands[at].users) == 1
        and all(ir.type_of(x).dtype is ir.type_of(node).dtype for x in operands)
        and ir.type_of(node).dtype in (torch.float32, torch.float64)
        and ir.sizes(ir.dims(operands[at])) == ir.sizes(ir.dims(node))
    )


def _in_all_lanes(emit: Emitter, node: Node, x: Node, lowered: Lowered) -> Node:
    return emit.arrange(lowered(x), ir.dims(x), [*ir.lanes(node), *ir.own(x)])


def _along(emit: Emitter, node: Node, lowered: Lowered) -> Node | None:
    """Counted from the end, `dim` means the same with the lanes in front."""
    call, (x, *others) = ir.call(node), ir.operands(node)
    rank, dims = ir.type_of(x).rank, call.dims()
    if others or not rank or dims is None or not call.args:
        return None
    keywords = dict(call.kwargs).keys()
    if call.op in ops.NORMS and len(call.args) == 1 and keywords <= {"dim", "keepdim"}:
        call = call._replace(function=torch.linalg.vector_norm)
    elif not dims and Trait.DEFAULTS_TO_ALL_DIMS in call.op.traits:
        call = call._replace(function=call.op.function)
    elif not dims:
        return None
    call = call.along([d % rank - rank for d in dims or range(rank)])
    args, kwargs = call.bind([_in_all_lanes(emit, node, x, lowered)])
    return emit(_target(call), *args, **kwargs)


def _joined(emit: Emitter, node: Node, lowered: Lowered) -> Node | None:
    call, operands = ir.call(node), ir.operands(node)
    rank, dims = ir.type_of(node).rank, call.dims()
    if not call.args or dims is None or len({ir.type_of(x).rank for x in operands}) > 1:
        return None
    parts = [_in_all_lanes(emit, node, x, lowered) for x in operands]
    return emit(call.function, parts, (dims or [0])[0] % rank - rank)


def _pick(emit: Emitter, node: Node, lowered: Lowered) -> Node | None:
    call, (x, index) = ir.call(node), ir.operands(node)
    if ir.type_of(index).rank:
        return None
    dim, own = (call.dims() or [0])[0], ir.own(x)
    # Not a remainder, because an index that is out of range has to stay so.
    places = emit(
        torch.where,
        emit(operator.lt, lowered(index), 0),
        emit(operator.add, lowered(index), own[dim].size),
        lowered(index),
    )
    places = emit.arrange(
        places, ir.dims(index), [*ir.lanes(node), *own[:dim], Dim(1), *own[dim + 1 :]]
    )
    dim -= len(own)
    return emit(
        "squeeze", emit(torch.gather, _in_all_lanes(emit, node, x, lowered), dim, places), dim
    )


def _looked_up(emit: Emitter, node: Node, lowered: Lowered) -> Node | None:
    """Lanes that index one tensor share a call. vmap would give each a gradient of its size."""
    call, operands = ir.call(node), ir.operands(node)
    if (
        len(operands) != 2
        or not call.args
        or not (dims := call.dims())
        or "sparse_grad" in dict(call.kwargs)
    ):
        return None
    (x, index), own = operands, ir.own(node)
    if call.args[0] != OperandRef(0) or ir.lanes(x) or not ir.own(index) or not own:
        return None
    dim, lanes = dims[0] % len(own), ir.lanes(node)
    at = dim if call.op is ops.GATHER else 0
    groups = [[*lanes, d] if k == at else [d] for k, d in enumerate(ir.own(index))]
    places = emit.group(lowered(index), ir.dims(index), groups)
    found = emit(call.op.function, lowered(x), dim, places)
    order = [*own[:dim], *lanes, *own[dim:]]
    return emit.permute(emit.reshape(found, ir.sizes(order)), order, ir.dims(node))


def _classified(emit: Emitter, node: Node, lowered: Lowered) -> Node | None:
    """A loss with the lanes as its batch. Under vmap it would pin their number in Inductor."""
    call, operands = ir.call(node), ir.operands(node)
    args, kwargs = call.bind(operands)
    given = dict(zip(_LOSS_SETTINGS, args[2:], strict=False)) | kwargs
    if (
        len(operands) != 2
        or args[:2] != list(operands)
        or ir.type_of(operands[1]).dtype is not torch.int64
    ):
        return None
    (scores, labels), reduction = operands, given.pop("reduction", "mean")
    if ir.type_of(scores).rank != ir.type_of(labels).rank + 1 or ir.type_of(labels).rank > 1:
        return None
    if (
        given.get("size_average") is not None
        or given.get("reduce") is not None
        or reduction not in ("mean", "sum", "none")
    ):
        return None
    *rows, classes = ir.own(scores)
    flat = emit.group(lowered(scores), ir.dims(scores), [[*ir.lanes(node), *rows], [classes]])
    wanted = _in_all_lanes(emit, node, labels, lowered)
    each = emit(call.function, flat, emit.reshape(wanted, [-1]), **given, reduction="none")
    each = emit.reshape(each, ir.sizes([*ir.lanes(node), *rows]))
    if reduction == "none":
        return each
    counted = emit(operator.ne, wanted, given.get("ignore_index", -100))
    if rows:
        each, counted = emit("sum", each, -1), emit("sum", counted, -1)
    return each if reduction == "sum" else emit(operator.truediv, each, counted)


def _compared(emit: Emitter, node: Node, lowered: Lowered) -> Node | None:
    """A loss for each element, and then its reduction. vmap's formulas make NaNs of infinities."""
    call, operands = ir.call(node), ir.operands(node)
    args, given = call.bind(operands)
    if (
        len(operands) != 2
        or args != list(operands)
        or given.keys() - {"reduction", "beta", "delta"}
    ):
        return None
    (x, y), reduction = operands, given.pop("reduction", "mean")
    if ir.sizes(ir.own(x)) != ir.sizes(ir.own(y)) or reduction not in ("mean", "sum", "none"):
        return None
    pair = [_in_all_lanes(emit, node, each, lowered) for each in operands]
    losses = emit(call.function, *pair, **given, reduction="none")
    dims = list(range(-ir.type_of(x).rank, 0))
    return emit(reduction, losses, dims) if dims and reduction != "none" else losses


def _in_front(emit: Emitter, node: Node, lowered: Lowered) -> Node:
    """An op that takes any leading dimensions, if all of its operands have them."""
    given = [_in_all_lanes(emit, node, x, lowered) for x in ir.operands(node)]
    return emit(ir.call(node).function, *given)


def _lanewise(emit: Emitter, node: Node, lowered: Lowered, form: Lanewise) -> Node:
    operands, lanes = ir.operands(node), ir.lanes(node)
    laned = tuple([bool(ir.lanes(x)) for x in operands])
    values = [
        emit.group(lowered(x), ir.dims(x), [lanes, *([dim] for dim in ir.own(x))])
        if ir.lanes(x)
        else lowered(x)
        for x in operands
    ]
    runs, shape = emit(form, laned, *values), ir.sizes(ir.own(node))
    rows = emit(lanewise.joined, runs, ir.call(node).pick, shape, form.pads)
    return rows if len(lanes) == 1 else emit.reshape(rows, ir.sizes(ir.dims(node)))


def _vmapped(emit: Emitter, node: Node, lowered: Lowered) -> Node:
    call, operands, lanes = ir.call(node), ir.operands(node), ir.lanes(node)
    # Lanes that shared one result of a custom Function would each get the gradient of all.
    spread = call.function.results if type(call.function) is custom.Backward else 0
    owned = [lanes if k < spread else ir.lanes(x) for k, x in enumerate(operands)]
    values = [
        emit.arrange(lowered(x), ir.dims(x), [*(lane for lane in lanes if lane in own), *ir.own(x)])
        for x, own in zip(operands, owned, strict=True)
    ]
    levels = tuple(tuple(0 if lane in own else None for own in owned) for lane in lanes)
    return emit(Batched(call._replace(pick=None), levels), *values)


@dataclasses.dataclass(frozen=True)
class Batched:
    """A call under one vmap for each lane axis."""

    call: Call
    levels: tuple[tuple[int | None, ...], ...]

    @property
    def __name__(self) -> str:
        return f"vmap_{self.call.name}"

    def __call__(self, *operands: torch.Tensor) -> _Results:
        function: Callable[..., _Results] = self._once
        for in_dims in reversed(self.levels):
            function = functools.partial(internals.vmapped, function, in_dims)
        return function(*operands)

    def _once(self, *operands: torch.Tensor) -> _Results:
        args, kwargs = self.call.bind(operands)
        result = self.call.function(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            return result
        return tuple([x for x in result if x is not None])


_RULES: dict[Op, Callable[[Emitter, Node, Lowered], Node | None]] = {
    **dict.fromkeys(ops.where(Family.REDUCTION) | ops.where(Family.ALONG), _along),
    **dict.fromkeys((ops.STACK, ops.CAT), _joined),
    **dict.fromkeys(ops.CLASSIFICATION_LOSSES, _classified),
    **dict.fromkeys(ops.where(Family.LOSS), _compared),
    **dict.fromkeys((ops.INDEX_SELECT, ops.GATHER), _looked_up),
    ops.PICK: _pick,
    ops.TIES: _in_front,
}
