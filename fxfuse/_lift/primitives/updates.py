"""Everything that changes a tensor in place: stores, augmented assignments and `op_` methods.

Where a variable holds one of several tensors, the lanes of each are taken apart.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from fxfuse._base import cost
from fxfuse._base.refusals import Reason, Refusal
from fxfuse._lanes import axes as ax
from fxfuse._lanes import batching, dependence, terms
from fxfuse._lanes.dependence import AccessMode
from fxfuse._lanes.terms import Term
from fxfuse._lift.primitives import (
    addends,
    constructors,
    indexing,
    masks,
    overlaps,
    ownership,
    tensors,
    zero_gradients,
)
from fxfuse._lift.state import branches, extents, host, memory
from fxfuse._lift.state.nest import Nest
from fxfuse._lift.state.values import Args, Kwargs, Ragged, Value, View
from fxfuse._ops import table as ops
from fxfuse._ops.properties import Effect, Op, Trait
from fxfuse._ops.spellings import Function

_FILLS = (ops.FILL_, ops.ZERO_, ops.COPY_)
_SIGNS: dict[Op, Function] = {ops.ADD: operator.add, ops.SUB: operator.sub}


def _source(nest: Nest, value: Value, target: View) -> Term:
    """A value that is about to be assigned to the target."""
    if not memory.is_tensor(nest, value):
        return constructors.scalar(nest, value, target.dtype, target.device)
    view = memory.view_of(nest, value)
    padded = (1,) * len(view.shape) + target.shape
    if any(size not in (1, fit) for size, fit in zip(view.shape[::-1], padded[::-1], strict=False)):
        raise Refusal(Reason.RAISES, "the shapes of a store do not match")
    return memory.read(nest, view)


def _assign(nest: Nest, target: View, copies: bool, value: Value) -> None:
    if type(host.sample(value)) in (np.float16, np.float32, np.bool_):
        raise Refusal(Reason.RAISES, "TypeError")
    # Through an index tensor, torch converts only numbers.
    if copies and memory.is_tensor(nest, value):
        view = memory.view_of(nest, value)
        if view.dtype is not target.dtype or (view.shape and view.device != target.device):
            raise Refusal(Reason.RAISES, "the dtypes of a store do not match")
    if not copies:
        overlaps.check(nest, target, value)
    memory.write(nest, target, _source(nest, value, target))


def by_element(
    nest: Nest, target: Value, value: Value, write: Callable[[View, Value], None]
) -> None:
    """Writes to a ragged tensor as a loop over its real elements would."""
    if type(target := extents.settled(nest, target)) is not Ragged:
        return write(memory.view_of(nest, target), value)
    if _shares_buffer(nest, target, value):
        if not _lie_apart(nest, target.view, extents.parts(nest, value)[0]):
            raise Refusal(Reason.ALIAS, "a ragged store may overlap its source")
    wanted = extents.shape(nest, target)
    given = extents.shape(nest, value) if memory.is_tensor(nest, value) else ()
    outer = space = nest.space
    shift = len(given) - len(wanted)
    numbers, matched = {}, {}
    for d in [d for d, extent in enumerate(target.extents) if extent]:
        is_repeated = d + shift < 0 or extents.equal(nest, given[d + shift], 1)
        fits = is_repeated or extents.equal(nest, given[d + shift], wanted[d])
        is_empty = not ax.bounds(space.resolve(wanted[d]))[1]
        if is_empty and not given and not _needs_grad(nest, value):
            return None
        if not fits or is_empty:
            return write(memory.view_of(nest, target), value)
        space, numbers[d] = space.enter(wanted[d], nest.tick())
        if not is_repeated:
            matched[d + shift] = numbers[d]
    with nest.at(space), nest.estimate.by_element(outer.size, space.size):
        part = extents.element(nest, value, matched) if matched else value
        return write(memory.view_of(nest, extents.element(nest, target, numbers)), part)


def _shares_buffer(nest: Nest, target: Value, value: Value) -> bool:
    buffer = extents.parts(nest, target)[0].buffer
    return memory.is_tensor(nest, value) and extents.parts(nest, value)[0].buffer is buffer


def _lie_apart(nest: Nest, *views: View) -> bool:
    """Whether two views of one buffer keep to different parts of some dimension."""
    first, second = (map(ax.bounds, memory.access_of(x, nest.space).entries) for x in views)
    return any(a[1] < b[0] or b[1] < a[0] for a, b in zip(first, second, strict=True))


def _blend(nest: Nest, target: Value, value: Value, op: Function | None, exact: bool) -> bool:
    """Assigns `op(target, value)`, or the value, to a padded tensor under a mask, if that pays.

    With `exact`, the dtypes have to match.
    """
    if type(target) is not Ragged:
        return False
    if not memory.is_exclusive(nest, view := target.view) and not extents.is_open(nest, target):
        return False
    if not _is_free(target, value) and not extents.pays_to_pad(nest, target, cost.STORE):
        return False
    if not _is_aligned(nest, target, value):
        return False
    operands: list[Value] | None = [
        extents.parts(nest, value)[0] if type(value) is Ragged else value
    ]
    if op is not None:
        operands = masks.harmless(nest, ops.op_of(op), (target, value), target.extents, view.shape)
    if operands is None:
        return False
    new = operands[0] if op is None else tensors.dense(nest, op, *operands)
    if memory.is_tensor(nest, new):
        kind = memory.view_of(nest, new)
        fits = kind.dtype is view.dtype if exact else torch.can_cast(kind.dtype, view.dtype)
        if not fits or kind.device != view.device:
            return False
    new = memory.fresh(nest, terms.cast(_source(nest, new, view), view.dtype))
    real = masks.real(nest, target.extents, view.shape, view.device)
    blended = memory.read(nest, tensors.dense(nest, torch.where, real, new, view))
    memory.write(nest, memory.plainly(view), blended)
    return True


def _is_free(target: Ragged, value: Value) -> bool:
    """A store into a tensor of the nest copies it anyway, so a mask over it costs no more."""
    is_masked = all(extent.flags for extent in target.extents if extent)
    is_copied = target.view.buffer.outside is None and extents.is_in_place(target)
    return is_masked and is_copied and type(value) is not Ragged and not torch.is_anomaly_enabled()


def _is_aligned(nest: Nest, target: Ragged, value: Value) -> bool:
    """Whether a value broadcasts to the padded target just as it does to the real part."""
    if not memory.is_tensor(nest, value):
        return True
    view, own = extents.parts(nest, value)
    if len(own) > len(target.extents) or view.buffer is target.view.buffer:
        return False
    mine = zip(own[::-1], view.shape[::-1], strict=True)
    theirs = zip(target.extents[::-1], target.view.shape[::-1], strict=True)
    return all(
        other and size == width and extents.is_alike(nest, extent, other)
        if extent
        else size == 1 or (not other and size == width)
        for (extent, size), (other, width) in zip(mine, theirs, strict=False)
    )


def store(nest: Nest, tensor: Value, index: Value, value: Value) -> None:
    """`tensor[index] = value`."""
    tensor, mark = branches.pick(nest, tensor), nest.mark()
    overlaps.check_index(nest, tensor, index)
    if _is_masked_fill(nest, tensor, index, value):
        in_place_call(nest, torch.Tensor.masked_fill_, (tensor, index, value), {})
        return
    if _blend_flattened(nest, tensor, index, value):
        return
    nest.rollback(mark)
    target, copies = indexing.subscript(nest, tensor, index, reads=False)
    if copies and type(target) is Ragged and _needs_grad(nest, value) and _may_repeat(nest, target):
        target = memory.view_of(nest, target)
    while type(value) is Ragged and len(value.extents) > extents.rank(nest, target):
        if value.extents[0] or value.view.shape[0] != 1:
            break
        value = indexing.get(nest, value, 0)
    if type(target) is Ragged and not copies:
        overlaps.check(nest, target, value)
    if not _blend(nest, target, value, None, copies):
        by_element(nest, target, value, lambda view, part: _assign(nest, view, copies, part))


def _is_masked_fill(nest: Nest, tensor: Value, mask: Value, value: Value) -> bool:
    """`x[x < 0] = 0` on a lane's own ragged tensor needs no list of the places."""
    if type(tensor) is not Ragged or type(mask) is not Ragged or mask.dtype is not torch.bool:
        return False
    if type(value) not in (int, float, bool) or not memory.is_own(nest, tensor.view):
        return False
    return extents.same_shape(nest, tensor, mask)


def _blend_flattened(nest: Nest, tensor: Value, index: Value, value: Value) -> bool:
    """Like `_blend`, under a mask of several dimensions, which a flat copy turns into one."""
    if (found := indexing.under_one_mask(nest, tensor, index, reads=False)) is None:
        return False
    part, flat = found
    if not _blend(nest, flat, value, None, True):
        return False
    memory.write(
        nest, memory.plainly(part), terms.reshape(memory.read(nest, flat.view), part.shape)
    )
    return True


def _needs_grad(nest: Nest, value: Value) -> bool:
    return memory.is_tensor(nest, value) and extents.parts(nest, value)[0].buffer.term.needs_grad


def _fits(result: View, target: View) -> bool:
    return result.shape == target.shape and torch.can_cast(result.dtype, target.dtype)


def _added(nest: Nest, target: View, op: Function, amount: Value) -> bool:
    """Makes the update as an addition if it is one. That needs no read, and commutes."""
    if op not in (operator.add, operator.sub) or memory.is_own(nest, memory.current(nest, target)):
        return False
    # If one statement adds and another subtracts, each would overflow a half on its own.
    if target.dtype is torch.float16 and any(
        t.view.buffer is target.buffer and t.kind is AccessMode.ADD for t in nest.touches
    ):
        return False
    mark = nest.mark()
    result = memory.view_of(
        nest, tensors.apply(nest, op, (memory.stand_in(nest, target), amount), {})
    )
    nest.rollback(mark)
    if (
        result.shape != target.shape
        or result.dtype is not target.dtype
        or not target.dtype.is_signed
    ):
        return False
    if op is operator.sub:
        amount = memory.fresh(
            nest, batching.cast_and_negate(_source(nest, amount, target), target.dtype)
        )
    memory.write(nest, target, _source(nest, amount, target), add=True)
    return True


def _overwrite(nest: Nest, target: View, result: Value, operands: Args) -> None:
    result = memory.view_of(nest, result)
    if not _fits(result, target):
        raise Refusal(Reason.RAISES, "an in-place op would change the shape or the dtype")
    value = terms.cast(memory.read(nest, result), target.dtype)
    # A comparison that is stored in a float tensor stays in the graph.
    for operand in operands if result.dtype is torch.bool else ():
        if memory.is_tensor(nest, operand):
            value = zero_gradients.linked(value, memory.read(nest, memory.view_of(nest, operand)))
    memory.write(nest, target, value)


def update(nest: Nest, tensor: Value, op: Function, amount: Value) -> None:
    """`tensor op= amount`."""
    if op is operator.matmul:
        raise Refusal(Reason.OPERATION, "@=")
    tensor = branches.pick(nest, tensor)

    def write(target: View, part: Value) -> None:
        overlaps.check(nest, target, part)
        if not _added(nest, target, op, part):
            _overwrite(nest, target, tensors.apply(nest, op, (target, part), {}), ())

    if type(tensor) is Ragged:
        overlaps.check(nest, tensor, amount)
    if type(tensor) is Ragged and memory.is_own(nest, tensor.view):
        _replace(nest, tensor, tensors.apply(nest, op, (tensor, amount), {}))
    elif not _blend(nest, tensor, amount, op, False):
        target = tensor if type(tensor) is Ragged else memory.view_of(nest, tensor)
        by_element(nest, target, amount, write)


def _replace(nest: Nest, target: Ragged, result: Value) -> None:
    """Stores in a ragged tensor what an op that works in place has made of it."""
    view, own = extents.parts(nest, result)
    is_alike = view.shape == target.view.shape and all(
        extents.is_alike(nest, a, b) if a and b else a is b
        for a, b in zip(own, target.extents, strict=True)
    )
    if is_alike and view.dtype is target.dtype and memory.is_own(nest, target.view):
        whole = view.buffer.term if memory.is_own(nest, view) else memory.read(nest, view)
        return memory.write(nest, target.view, whole)
    if not extents.same_shape(nest, target, result):
        raise Refusal(Reason.RAISES, "an in-place op would change the shape or the dtype")
    return by_element(nest, target, result, partial(_overwrite, nest, operands=()))


def update_item(
    nest: Nest,
    tensor: Value,
    index: Value,
    op: Function,
    amount: Callable[[], Value],
    in_place: bool,
) -> None:
    """`tensor[index] op= amount()`, or the same spelled with `=`."""
    target, copies = indexing.subscript(nest, branches.pick(nest, tensor), index)
    view = extents.parts(nest, target)[0]
    # Element by element, an index that occurs twice would be updated twice.
    if copies and type(target) is Ragged and _may_repeat(nest, target):
        target = memory.view_of(nest, target)
    held = view.buffer.term
    value = amount()
    if copies and view.buffer.term is not held:
        raise Refusal(Reason.ALIAS, "a tensor changes between a read and its store")

    def write(place: View, part: Value) -> None:
        if not _added(nest, place, op, part):
            _assign(nest, place, copies, tensors.apply(nest, op, (place, part), {}))

    if in_place:
        if copies and _shares_buffer(nest, target, value):
            # It is a copy that eager updates, and then stores.
            value = tensors.apply(nest, torch.clone, (value,), {})
        update(nest, target, op, value)
    elif not _blend(nest, target, value, op, copies):
        if type(target) is Ragged and _shares_buffer(nest, target, value):
            # All of `x[1:] - x[:-1]` is computed before any of it is stored.
            value = tensors.apply(nest, torch.clone, (value,), {})
        by_element(nest, target, value, write)


def _may_repeat(nest: Nest, target: Ragged) -> bool:
    """Whether one iteration names a real element twice."""
    counts = {
        d: extent.count for d, extent in enumerate(target.extents) if extent and not extent.flags
    }
    if not counts or not (rows := extents.rows(nest, list(counts.values()))):
        return False
    with nest.at(rows.space):
        row = extents.element(nest, target, dict(zip(counts, rows.numbers, strict=True)))
        entries, dims = memory.access_of(extents.parts(nest, row)[0], rows.space)
    # A lane's rows count as one more dimension of the index, beside the number of that lane.
    entries = (rows.space.position(nest.space.axes), *entries)
    shape = [ax.bounds(entry)[1] + 1 for entry in entries]
    return dependence.repeats_within_a_lane(terms.Access(entries, (rows.axis, *dims)), shape)


def _is_fill(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Whether a method with these arguments just assigns to the whole tensor."""
    return op in _FILLS and len(args) == (op is not ops.ZERO_) and not kwargs


def _addition(functional: Function | None, args: Args, kwargs: Kwargs) -> Function | None:
    """The operator, if a method with these arguments is `+=` or `-=`."""
    return _SIGNS.get(ops.op_of(functional)) if len(args) == 1 and not kwargs else None


def _in_place_on_ragged(
    nest: Nest, op: Op, functional: Function | None, target: Ragged, args: Args, kwargs: Kwargs
) -> bool:
    if op in _FILLS:
        value = args[0] if args else 0
        rank = extents.rank(nest, value) if memory.is_tensor(nest, value) else 0
        if not _is_fill(op, args, kwargs) or rank > len(target.extents) * (op is ops.COPY_):
            return False
        if not _blend(nest, target, value, None, False):
            by_element(nest, target, value, lambda view, part: _assign(nest, view, False, part))
        return True
    if sign := _addition(functional, args, kwargs):
        update(nest, target, sign, args[0])
        return True
    result = functional and tensors.apply(nest, functional, (target, *args), kwargs)
    if result is not None and result is not target:
        _replace(nest, target, result)
    return result is not None


def in_place_call(nest: Nest, function: Function, args: Args, kwargs: Kwargs) -> Value:
    """Runs a call that changes its first argument. Returns None for any other call."""
    op, code = ops.op_of(function), getattr(function, "__code__", None)
    functional: Function | None = function
    if code is not None and "inplace" in code.co_varnames[: code.co_argcount]:
        at = code.co_varnames.index("inplace")
        flag = args[at] if len(args) > at else kwargs.get("inplace", False)
        if not branches.require_uniform(nest, flag):
            return None
        named = dict(zip(code.co_varnames[at:], args[at:], strict=False))
        args, kwargs = args[:at], kwargs | named | {"inplace": False}
    elif op.effect is Effect.MUTATES:
        functional = ops.out_of_place(function) or ops.on_a_copy(function)
        if nest.ambient.autocast and functional and ops.op_of(functional) in ops.SCALED_PRODUCTS:
            # Autocast would narrow the product, but leaves an op alone that works in place.
            functional = ops.on_a_copy(function)
    else:
        return None
    if not args or not memory.is_tensor(nest, args[0]):
        raise Refusal(Reason.OPERATION, op.name)
    tensor = extents.settled(nest, branches.pick(nest, args[0]))
    for operand in (*args[1:], *kwargs.values()):
        overlaps.check(nest, tensor, extents.settled(nest, operand))
    if type(tensor) is Ragged and (
        _in_place_on_ragged(nest, op, functional, tensor, args[1:], kwargs)
    ):
        return args[0]
    target = memory.view_of(nest, branches.pick(nest, args[0]))
    if sign := _addition(functional, args[1:], kwargs):
        update(nest, target, sign, args[1])
    elif _is_fill(op, args[1:], kwargs):
        value = _source(nest, args[-1] if args[1:] else 0, target)
        if len(value.shape) > len(target.shape) * (op is ops.COPY_):
            raise Refusal(Reason.RAISES, "RuntimeError")
        if memory.is_own(nest, own := memory.current(nest, target)) and nest.grad_enabled:
            value = zero_gradients.linked(terms.cast(value, own.dtype), own.buffer.term)
        memory.write(nest, target, value)
    elif functional is None:
        # The probe names the effect, if it is more than the store.
        tensors.apply(nest, function, args, kwargs)
        raise Refusal(Reason.OPERATION, op.name)
    elif (addend := addends.of(nest, functional, target, args[1:], kwargs)) is not None:
        update(nest, target, operator.add, addend)
    elif (result := tensors.apply(nest, functional, (target, *args[1:]), kwargs)) is not target:
        if Trait.COMPARES not in ops.op_of(functional).traits and _needs_grad(nest, target):
            if memory.view_of(nest, result).dtype is torch.bool:
                # Autograd does not see `logical_not_`, and passes gradients as if it had not run.
                raise Refusal(Reason.OPERATION, f"{op.name} on a tensor that needs a gradient")
        if memory.view_of(nest, result).shape != target.shape and (real := ops.on_a_copy(function)):
            # Most ops raise here, but a few give their operand the shape of the result.
            result = tensors.apply(nest, real, (target, *args[1:]), kwargs)
            return ownership.become(nest, target, result, op.name)
        _overwrite(nest, target, result, args)
    return target
