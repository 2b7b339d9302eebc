"""Gives each write its cheapest form: a reshape, a copy into a view, or a scatter."""

from __future__ import annotations

import torch
from torch.fx import Node

from fxfuse._graph import ir
from fxfuse._graph.ir import Access, IndexExpr, LaneOp
from fxfuse._graph.sizes import Size
from fxfuse._ops.call import Literal
from fxfuse._ops.properties import Family


def sum_of_scattered(node: Node) -> Node | None:
    # sum_i(zeros[i] with [f(i)] = v[i]) -> zeros with [f(i)] += v[i]
    if not ir.is_op(node, LaneOp.SUM) or not ir.is_op(inner := ir.source(node), LaneOp.PUT):
        return None
    store, result = ir.store(inner), ir.type_of(node)
    entries = [x for k, x in enumerate(store.access.entries) if k not in ir.positions(node)]
    if len(inner.users) > 1 or store.commit or not entries or not _is_zeros(store.base):
        return None
    # torch adds up narrow floats in float32, and a scatter would not.
    if result.dtype is None or result.dtype.itemsize < 4:
        return None
    zeros = ir.emit(node.graph, LaneOp.ZEROS, result)
    access = Access(tuple(entries), store.access.labels)
    return ir.put(ir.Store(zeros, store.value, access, add=True), result)


def _is_zeros(node: Node) -> bool:
    while ir.is_op(node, LaneOp.TAKE, LaneOp.RESHAPE):
        node = ir.source(node)
    if not ir.is_op(node, LaneOp.MAP):
        return False
    call = ir.call(node)
    if call.function is torch.full:
        return any(type(fill) is Literal and fill.value == 0 for fill in call.args[1:])
    return call.op.family is Family.FACTORY and call.op.identity == 0


def sum_before_adding(node: Node) -> Node | None:
    # out[f(i)] += v[i, k] -> out[f(i)] += sum_k(v[i, k])
    if not ir.is_op(node, LaneOp.PUT) or not (store := ir.store(node)).add:
        return None
    access = store.access
    used = [dim for entry in access.entries for dim in entry.dims]
    unused = [k for k, label in enumerate(access.labels) if label not in used]
    if not unused:
        return None
    access = Access(access.entries, tuple(label for label in access.labels if label in used))
    summed = store._replace(value=ir.total(store.value, unused), access=access)
    return ir.put(summed, ir.type_of(node))


def affine_put_to_assign(node: Node) -> Node | None:
    # out[a + s*i + j] = v[i, j] -> view(out).copy_(v), if no two (i, j) meet.
    if not ir.is_op(node, LaneOp.PUT) or not (store := ir.store(node)).access.is_affine:
        return None
    if not all(map(_is_made_of_blocks, store.access.entries, ir.sizes(ir.dims(node)))):
        return None
    return ir.put(store, ir.type_of(node), LaneOp.ASSIGN)


def _is_made_of_blocks(entry: IndexExpr, size: Size) -> bool:
    """Whether slices and reshapes can cut these elements out of a dimension, each of them once.

    `y[3 * t : 3 * t + 2]` needs room for the whole of its last block of three. Otherwise only
    `unfold` could cut it, and a traced store through `unfold` zeroes the gaps between the blocks.
    """
    offset = entry.offset + sum(step * (dim.size - 1) for dim, step in entry.steps if step < 0)
    steps = sorted(((max(s, -s), d.size) for d, s in entry.steps), key=lambda pair: pair[0])
    while len(steps) > 1:
        step, count = steps.pop()
        if offset + step * count > size or sum(s * (n - 1) for s, n in steps) >= step:
            return False
        offset, size = 0, step
    return True


def _feeds(source: Node, node: Node) -> bool:
    """Whether a gradient can pass from the node to the source."""
    pending, seen = {node}, set[Node]()
    while pending and source not in pending:
        seen |= pending
        inputs = {x for each in pending for x in each.all_input_nodes} - seen
        pending = {x for x in inputs if ir.type_of(x).needs_grad}
    return bool(pending)


def covering_assign_to_reshape(node: Node) -> Node | None:
    # out[n*i + j] = v[i, j] for all of out -> out = reshape(v), with no read of the old values.
    if not ir.is_op(node, LaneOp.ASSIGN):
        return None
    store, result = ir.store(node), ir.type_of(node)
    value, access = store.value, store.access
    runs = [entry.tiling(dim.size) for entry, dim in zip(access.entries, result.dims, strict=True)]
    if any(run is None for run in runs):
        return None
    order = [dim for run in runs for dim in run or ()]
    order += [label for label in access.labels if label not in order]
    in_place = store.commit or store.add
    if in_place and tuple(order) == access.labels and all(len(run or ()) == 1 for run in runs):
        return None
    # Old values that need a gradient get one of zeros, which a reshape would turn into None.
    if not in_place and ir.type_of(store.base).needs_grad and not _feeds(store.base, value):
        return None
    filled = ir.reshape(ir.arrange(value, access.labels, ir.type_of(value).over(order)), result)
    if not in_place:
        return filled
    whole = store._replace(value=filled, access=Access.whole(result.dims))
    return ir.put(whole, result, LaneOp.ASSIGN)


RULES = (sum_of_scattered, sum_before_adding, affine_put_to_assign, covering_assign_to_reshape)
