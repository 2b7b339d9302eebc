"""Variables that pass from one iteration to the next, or outlive their loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fxfuse._base.refusals import FirstIterationDiffers, Reason, Refusal
from fxfuse._lanes import axes as ax
from fxfuse._lanes import terms
from fxfuse._lanes.axes import Axis, Ints, Table
from fxfuse._lanes.dependence import AccessMode
from fxfuse._lanes.space import Space
from fxfuse._lanes.terms import Term
from fxfuse._lift.library import folds, sums
from fxfuse._lift.state import branches, extents, fetch, host, lists, memory, values
from fxfuse._lift.state.nest import Nest
from fxfuse._lift.state.values import (
    UNBOUND,
    UNKNOWN,
    Addend,
    Buffer,
    Carried,
    Carry,
    LaneChoice,
    LaneList,
    Position,
    Ragged,
    Value,
    View,
)
from fxfuse._ops.call import Call


class Counter(NamedTuple):
    """A variable's predicted value before and after each iteration, and after the loop.

    A predicted tensor is a stand-in that has only the numbers. That is no loss where it has no
    gradient, or where the loop `only_compares` it.
    """

    before: Value
    after: Value
    final: Value
    stand_ins: tuple[Buffer, ...] = ()
    only_compares: bool = False


def counter(nest: Nest, inner: Space, carry: Carry, start: Value, end: Value) -> Counter | None:
    """Predicts a variable from what one iteration did to it, if it is a Python number."""
    if not sums.is_number(start):
        return None
    if type(end) is Carried and end.carry is carry:
        if any(addend.when for addend in end.addends):
            raise Refusal(Reason.RECURRENCE, carry.name)
        if any(addend.fold for addend in end.addends):
            return None
        if any(type(addend.value) is Term for addend in end.addends):
            return _cursor(nest, inner, start, end.addends) if carry.is_index else None
        return _summed(nest, inner, start, end.addends)
    if not sums.is_number(end):
        return None
    return Counter(previous(inner, start, end), end, last(nest, inner, start, end))


def previous(inner: Space, start: Value, end: Value) -> Value:
    """The host value that each iteration finds, if each leaves `end`."""
    axis, position = inner.axes[-1], inner.levels[-1].counter
    earlier = ax.substitute(
        inner.resolve(end), {axis: Table(np.maximum(np.arange(axis.size) - 1, 0), (axis,))}
    )
    is_later = Table(np.minimum(ax.spread(position, (axis,)), 1), (axis,))
    return host.choose(is_later, [inner.resolve(start), earlier])


def _cursor(nest: Nest, inner: Space, start: Value, addends: Sequence[Addend]) -> Counter | None:
    """An int to which tensors are added, and which is therefore a tensor after the first time."""
    fetched = []
    for addend in addends:
        if type(term := addend.value) is Term:
            if term.shape or term.dtype is not torch.int64:
                return None
            amount = fetch.of_term(nest, term)[0]
            addend = addend._replace(value=ax.scale(amount, -1) if addend.is_negated else amount)
        fetched.append(addend)
    if not sums.are_small_ints(start, fetched):
        return None
    before, after = _summed(nest, inner, start, fetched)[:2]
    return Counter(Position(host.as_ints(before)), Position(host.as_ints(after)), UNKNOWN)


def _summed(nest: Nest, inner: Space, start: Value, addends: Sequence[Addend]) -> Counter:
    if not sums.are_small_ints(start, addends):
        return Counter(*sums.in_sequence(nest.space, inner, start, addends))
    step = sums.int_sum(inner, addends)
    axis, position = inner.axes[-1], inner.levels[-1].counter
    if type(step) is int:
        earlier = ax.scale(position, step)
    else:
        over = ax.union([ax.axes_of(step), (axis,)])
        steps = ax.flat(step, over).reshape(-1, axis.size)
        totals = np.cumsum(steps, axis=1) - steps
        earlier = ax.table(
            totals - totals[:, np.arange(axis.size) - ax.spread(position, (axis,))], over
        )
    before = ax.add(inner.resolve(start), earlier)
    total = sums.int_sum(nest.space, addends)
    return Counter(before, ax.add(before, step), ax.add(nest.space.resolve(start), total))


def check_counter(
    nest: Nest, inner: Space, counter: Counter, name: str, start: Value, end: Value, since: int
) -> None:
    """Refuses unless each iteration left the variable as predicted. So any predictor is safe."""
    mark = nest.mark()
    with nest.at(inner):
        agrees = _agree(nest, end, counter.after)
    nest.rollback(mark)
    if not agrees:
        raise Refusal(Reason.RECURRENCE, name)
    if counter.stand_ins:
        if lacks_gradient(counter, start, end):
            raise Refusal(Reason.RECURRENCE, name)
        # The variable would follow a change of the tensor that it holds, and a stand-in would not.
        if _is_written(nest, (start, end), since, inner):
            raise Refusal(Reason.ALIAS, f"{name} is a view of a tensor that changes")


def begins_with(nest: Nest, inner: Space, counter: Counter, start: Value) -> bool:
    """Whether the first iteration finds `start`, which has been to plain Python and back."""
    mark = nest.mark()
    with nest.at(inner):
        parts = dict(branches.partition(nest, ax.minimum(inner.levels[-1].counter, 1)))
    with nest.at(parts[0]):
        agrees = _agree(nest, start, counter.before)
    nest.rollback(mark)
    return agrees


def lacks_gradient(counter: Counter, start: Value, end: Value) -> bool:
    """Whether a prediction stands in for a tensor whose gradient the loop needs."""
    is_used = bool(counter.stand_ins) and not counter.only_compares
    return is_used and any(map(folds.needs_grad, _leaves((start, end))))


def _agree(nest: Nest, found: Value, predicted: Value) -> bool:
    def compare() -> bool:
        a, b = branches.pick(nest, found), branches.pick(nest, predicted)
        if type(a) is type(b) is Position:
            a, b = a.value, b.value
        if type(b) is View:
            return memory.is_tensor(nest, a) and _hold_the_same(nest, memory.view_of(nest, a), b)
        if type(a) is tuple and type(b) is tuple:
            return len(a) == len(b) and all(map(functools.partial(_agree, nest), a, b))
        return a is b or (values.is_host((a, b)) and are_the_same(nest.space, a, b))

    agrees = host.as_ints(branches.with_splits(nest, compare))
    return ax.bounds(agrees)[0] == 1


def _hold_the_same(nest: Nest, found: View, predicted: View) -> bool:
    kinds = {(view.shape, view.dtype, view.device) for view in (found, predicted)}
    if len(kinds) > 1:
        return False
    first, second = (fetch.item(nest, detached(view)) for view in (found, predicted))
    return are_the_same(nest.space, first, second)


def detached(view: View) -> View:
    """The view's numbers alone. Some of its lanes can then be read without recomputing them."""
    term = view.buffer.term
    if not term.needs_grad:
        return view
    call = Call.elementwise(torch.Tensor.detach, 1)
    buffer = Buffer(terms.apply(call, [term], *term.tensor_type), view.buffer.space)
    return View(buffer, view.entries, view.dims, view.lanes)


def are_the_same(space: Space, found: Value, predicted: Value) -> bool:
    """Whether two host values have the same type and bits in every lane."""
    found, predicted = values.move(found, space.resolve), values.move(predicted, space.resolve)
    if type(found) is type(predicted) is ax.Affine:
        return bool(found.offset == predicted.offset and found.steps == predicted.steps)
    over = ax.union([host.axes_in(found), host.axes_in(predicted)])
    if host.are_numbers(found) and host.are_numbers(predicted) and over:
        first, second = ax.flat(found, over), ax.flat(predicted, over)
        return first.dtype == second.dtype != object and first.tobytes() == second.tobytes()
    return all(map(_is_same, host.unpack(found, over), host.unpack(predicted, over)))


def _is_same(a: Value, b: Value) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    # Zeros that are equal may differ in sign, and NaNs that are not may be the same.
    return host.is_constant(a) and (bool(a and a == b) or repr(a) == repr(b))


def _leaves(value: Value) -> list[Value]:
    parts = value.options if type(value) is LaneChoice else value if type(value) is tuple else None
    return [value] if parts is None else [leaf for part in parts for leaf in _leaves(part)]


def counted(nest: Nest, inner: Space, counter: Counter, start: Value, end: Value) -> Value:
    """A predicted variable after the loop. A tensor is the real one, with its gradient."""
    if not counter.stand_ins:
        return counter.final
    return _last_new(
        nest, inner, start, end, lambda x: type(x) is View and x.buffer in counter.stand_ins
    )


def final(nest: Nest, inner: Space, carry: Carry, start: Value, end: Value) -> Value:
    """A variable after the loop, given its value before it and at the end of each iteration."""
    options = end.options if type(end) is LaneChoice else (end,)
    own = [o for o in options if type(o) is Carried and o.carry is carry]
    if end is UNKNOWN or (start is UNKNOWN and own):
        return UNKNOWN
    if type(end) is Carried and own:
        if type(start) is Carried:
            return Carried(start.carry, start.addends + end.addends)
        return folds.fold(nest, start, end.addends)
    foreign = [o for o in options if type(o) is Carried and o.carry is not carry]
    if foreign or any(option.addends for option in own):
        if not nest.incomplete:
            raise Refusal(Reason.RECURRENCE, carry.name)
        return UNKNOWN
    return _last_new(nest, inner, start, end, lambda option: type(option) is Carried)


def _last_new(
    nest: Nest, inner: Space, start: Value, end: Value, is_old: Callable[[Value], bool]
) -> Value:
    """The last value that an iteration assigned, or else `start`."""
    if type(end) is not LaneChoice:
        return start if is_old(end) else last(nest, inner, start, end)
    is_new = np.array([not is_old(option) for option in end.options])
    if is_new.all():
        return last(nest, inner, start, end)
    selector = inner.resolve(end.selector)
    over, options = ax.axes_of(selector), zip(end.options, is_new, strict=True)
    end = LaneChoice(selector, tuple(option if new else UNBOUND for option, new in options))
    return last(nest, inner, start, end, ax.table(is_new[ax.flat(selector, over)], over))


def is_set(start: Value) -> bool:
    """Whether a variable holds a tensor or a number, and so is not None."""
    if type(start) is LaneChoice:
        return all(map(is_set, start.options))
    if type(start) is Carried:
        return start.carry.is_set
    return isinstance(start, View | Ragged | torch.Tensor) or sums.is_number(start)


def is_only_updated(carry: Carry, end: Value) -> bool:
    """Whether the iterations do nothing to a variable but `+=` and `-=`."""
    if type(end) is not Carried or end.carry is not carry:
        return False
    return carry.updated and all(addend.in_place for addend in end.addends)


def check_fold(carry: Carry, start: Value, end: Value, is_live: bool) -> None:
    """Marks variables as needed, unless what the iterations do to this one can wait."""
    carry.needed |= carry.updated and carry.is_shared
    if type(end) is not Carried or end.carry is not carry:
        carry.needed |= carry.is_tested
        # `+=` changes whatever tensor or list an earlier iteration has left in the variable.
        carry.needed |= carry.updated and not all(
            x is UNKNOWN or (x.carry is carry if type(x) is Carried else sums.is_number(x))
            for x in _leaves(end)
        )
        for option in _leaves(end) if is_live else ():
            if type(option) is Carried and (option.addends or option.carry is not carry):
                option.carry.needed = True
    elif type(start) is Carried:
        start.carry.is_tested |= carry.is_tested
    elif not folds.can_fold(start, end.addends):
        carry.needed = True


def need_sources(end: Value) -> None:
    """A state that takes over another variable's old value, as in a delay line, needs that one."""
    for option in _leaves(end):
        if type(option) is Carried:
            option.carry.needed = True


def check_start(nest: Nest, inner: Space, name: str, start: Value, since: int) -> None:
    """A fold reads its start after the loop, and eager does so in the first iteration."""
    if _is_written(nest, start, since, inner):
        raise FirstIterationDiffers(Reason.RECURRENCE, name)


def _is_written(nest: Nest, value: Value, since: int, inner: Space) -> bool:
    """Whether the loop writes to a tensor from before it that the value holds."""
    written = {t.view.buffer for t in nest.touches[since:] if t.kind is not AccessMode.READ}
    tensors = [x for x in _leaves(value) if isinstance(x, View | Ragged | torch.Tensor)]
    buffers = [extents.parts(nest, tensor)[0].buffer for tensor in tensors] if written else []
    return any(buffer in written and not buffer.space.within(inner) for buffer in buffers)


def check_update(carry: Carry, start: Value) -> None:
    """Refuses if `+=` would change the object with which the loop began."""
    for option in start.options if type(start) is LaneChoice else (start,):
        if type(option) is Carried:
            option.carry.updated = True
        elif option is not UNKNOWN and not sums.is_number(option):
            raise Refusal(Reason.RECURRENCE, carry.name)


def last(nest: Nest, inner: Space, start: Value, end: Value, assigned: Ints = True) -> Value:
    """The value from the last iteration in which `assigned` holds, or else `start`."""
    outer, axis = nest.space, inner.axes[-1]
    lost, _ = inner.difference(outer)
    if type(end) is LaneList and any(entry.space is not end.space for entry in end.entries):
        with nest.at(inner):
            end = lists.kept(nest, end)
    latest: Ints = axis.size - 1
    if lost or assigned is not True:
        latest = _last_lanes(inner, axis, lost, assigned)
    over = ax.axes_of(latest)
    found = ax.table(ax.flat(latest, over) >= 0, over)
    mapping = {axis: ax.table(np.maximum(ax.flat(latest, over), 0), over)}
    moved = values.move(end, lambda value: ax.substitute(inner.resolve(value), mapping))
    if np.all(ax.spread(found, over)):
        return branches.narrow(nest, moved)
    return branches.narrow(
        nest, branches.mix(host.as_ints(found), [values.move(start, outer.resolve), moved])
    )


def _last_lanes(inner: Space, axis: Axis, lost: ax.Axes, assigned: Ints) -> Ints:
    over = ax.union([ax.axes_of(assigned), (axis,)])
    owners = ax.union([ax.without(over, (axis,)), lost])
    latest = np.full(ax.volume(owners), -1)
    lanes = np.where(ax.flat(assigned, over), ax.flat(axis.counter, over), -1)
    np.maximum.at(latest, ax.flat(inner.position(owners), over), lanes)
    return ax.table(latest, owners)
