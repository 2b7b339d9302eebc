"""Rules for Python's builtin functions."""

from __future__ import annotations

import abc
import dataclasses
import functools
import operator
from collections.abc import Callable
from types import UnionType

import numpy as np
import torch

from fxfuse._base import internals
from fxfuse._base.refusals import Reason, Refusal
from fxfuse._lanes import axes as ax
from fxfuse._lanes import batching, terms
from fxfuse._lanes.terms import Term
from fxfuse._lift.library import attributes, effects, polyfills, pure, sums
from fxfuse._lift.primitives import indexing, indices, masks, operators, plain, tensors
from fxfuse._lift.state import (
    branches,
    decisions,
    extents,
    fetch,
    host,
    lists,
    members,
    memory,
    sequences,
    values,
)
from fxfuse._lift.state.nest import Nest
from fxfuse._lift.state.values import (
    Append,
    Carried,
    Carry,
    Closure,
    Combination,
    Generator,
    LaneChoice,
    LaneIterable,
    LaneList,
    Method,
    NeedsCarriedValue,
    Plain,
    Ragged,
    Value,
    View,
)
from fxfuse._ops import kernels
from fxfuse._ops.spellings import Function

_ABSENT = Plain(object())
_STANDS_FOR: dict[type, type] = {LaneList: list, values.LaneSize: torch.Size}
_OPERATORS = [getattr(operator, name) for name in "add sub mul truediv matmul and_ or_".split()]


def _range(nest: Nest, first: Value, second: Value = _ABSENT, step: Value = 1, /) -> Value:
    bounds = (0, first) if second is _ABSENT else (first, second)
    start, stop = (indices.integer(nest, bound) for bound in bounds)
    step = host.uniform(nest.space, indices.integer(nest, step))
    if type(start) is int and type(stop) is int and step:
        return range(start, stop, step)
    return sequences.of_range(nest, start, stop, step)


def _conversion(target: type) -> Callable[..., Value]:
    def convert(nest: Nest, value: Value = 0, /) -> Value:
        value = value.value if type(value) is values.Position else value
        if memory.is_tensor(nest, value):
            is_exact = target is int and memory.view_of(nest, value).dtype is torch.int64
            if is_exact or nest.rehearses:
                value = nest.interpreter.call(nest, torch.Tensor.item, (value,), {})
            else:
                value = fetch.item(nest, value)
        if type(value) is View:
            return tensors.apply(nest, torch.Tensor.long, (value,), {}) if target is int else value
        if type(value) is values.Position:
            return value
        return (
            value if host.kind(value) == target.__name__[0] else plain.on_host(nest, target, value)
        )

    return convert


def _round(nest: Nest, *args: Value) -> Value:
    return plain.on_host(nest, round, *args)


def _list(nest: Nest, iterable: Value = (), /) -> LaneList:
    if type(iterable) is LaneList and iterable.space is nest.space:
        return LaneList(nest.space, iterable.items, lists.entries(nest, iterable))
    return sequences.as_list(nest, sequences.series(nest, iterable))


def _sum(nest: Nest, iterable: Value, /, start: Value = 0) -> Value:
    if type(iterable) is LaneList and iterable.space is nest.space:
        items, appended = iterable.items, lists.entries(nest, iterable)
    else:
        iterable = made = sequences.as_list(nest, given := sequences.series(nest, iterable))
        given.look_back()
        items, appended = made.items, made.entries
    if not appended and not any(memory.is_tensor(nest, item) for item in (start, *items)):
        return plain.on_host(nest, sum, tuple(items), start)
    total = functools.reduce(functools.partial(operators.binary, nest, operator.add), items, start)
    addends = [addend for entry in appended for addend in _addends(nest, entry)]
    # Python compensates for rounding when it sums floats, in some versions.
    if (
        addends
        and all(type(a.value) is not Term and host.kind(a.number) != "O" for a in addends)
        and not sums.are_small_ints(total, addends)
    ):
        return plain.on_host(nest, sum, iterable, start)
    return sums.add_up(nest, total, addends)


def _addends(nest: Nest, entry: Append) -> tuple[values.Addend, ...]:
    """The items are read now, whenever they were appended."""
    empty = Carried(Carry("sum"))
    with nest.at(entry.space.at_time_of(nest.space)):
        try:
            total = branches.with_splits(
                nest, lambda: operators.carry_on(nest, operator.add, empty, entry.value, False)
            )
        except NeedsCarriedValue:
            raise Refusal(Reason.OPERATION, "a sum of things other than numbers") from None
    assert type(total) is Carried
    return total.addends


def _extreme(choose: Function, beats: Function) -> Callable[..., Value]:
    """Python keeps the first of equal items, and the winner alone gets a gradient."""

    def extreme(nest: Nest, first: Value, /, *others: Value, **options: Value) -> Value:
        if options:
            given = (first, *others) if others else first
            return nest.interpreter.call(nest, polyfills.best_by, (choose, given), options)
        items = sequences.series(nest, (first, *others) if others else first)
        items.look_back()
        if ax.bounds(items.count)[0] == 0:
            raise Refusal(Reason.RAISES, "ValueError")
        if not others and memory.is_tensor(nest, first) and len(extents.shape(nest, first)) == 1:
            return _best_element(nest, first, beats)
        if not others and not items.distinct:
            return items.item(_winner(nest, items, beats))
        best = items.item(0)
        for k in range(1, host.uniform(nest.space, items.count)):
            best = branches.with_splits(
                nest, functools.partial(_better, nest, beats, best, items.item(k))
            )
        return best

    return extreme


def _better(nest: Nest, beats: Function, best: Value, other: Value) -> Value:
    test = operators.binary(nest, beats, other, best)
    if (nest.has_unknowns or nest.masks_branches) and type(test) is View:
        if decisions.is_undecided(nest, flag := memory.read(nest, test)):
            if either := memory.either(nest, decisions.flag_of(flag), other, best):
                return either
    wins = nest.space.resolve(operators.truth(nest, test, may_mask=False))
    nest.tests_data |= ax.is_unread(wins) and type(best) is type(other) is View
    if type(wins) is not ax.Table:
        return other if wins else best
    if ax.varies(wins) and (merged := _chosen(nest, wins, best, other)):
        return merged
    options = [values.move(value, nest.space.resolve) for value in (best, other)]
    return branches.narrow(nest, branches.mix(host.as_ints(wins), options))


def _chosen(nest: Nest, wins: ax.Table, best: Value, other: Value) -> Value:
    """The winner by `where`, if the zero gradient that the loser then gets can do no harm."""
    views = [x for x in (best, other) if type(x) is View]
    if (
        nest.choices is None
        or not views
        or not all(type(x) in (View, int, float) for x in (best, other))
    ):
        return None
    if (
        len({(v.shape, v.dtype, v.device) for v in views}) > 1
        or not views[0].dtype.is_floating_point
    ):
        return None
    if not all(batching.is_linear(memory.read(nest, view)) for view in views):
        return None
    flags = memory.fresh(nest, terms.host(wins, torch.bool, views[0].device))
    chosen = tensors.dense(nest, torch.where, flags, other, best)
    merged = memory.fresh(nest, term := memory.read(nest, chosen), views)
    assert type(term.op) is terms.Map
    nest.choices.append(term.op.call)
    if len(views) == 2:
        return merged
    number, is_tensor = (best, wins) if other is views[0] else (other, operators.negation(wins))
    return values.LaneChoice(host.as_ints(is_tensor), (number, merged), True)


def _best_element(nest: Nest, vector: Value, beats: Function) -> Value:
    view, (extent,) = extents.parts(nest, vector)
    nest.estimate.op(nest.space.size * view.shape[0], False)
    if not extents.can_pack(nest, [view]) and (view.dtype.is_floating_point or not extent):
        return _best_of_a_state(nest, vector, beats is operator.gt)
    if extent:
        view = masks.filled(nest, vector, -np.inf if beats is operator.gt else np.inf)
    data, dims = fetch.elements(nest, view)
    lanes = ax.without(ax.axes_of(data), dims)
    rows = ax.flat(data, lanes + dims).reshape(-1, *view.shape)
    places = rows.argmax(1) if beats is operator.gt else rows.argmin(1)
    best = rows[np.arange(len(rows)), places]
    # A NaN wins in NumPy, and the padding may tie with the winner.
    if (rows.dtype.kind != "f" and extent) or not np.isfinite(best).all():
        items = sequences.series(nest, vector)
        return items.item(_winner(nest, items, beats))
    winner = indexing.get(nest, extents.parts(nest, vector)[0], ax.table(places, lanes))
    # Python gets the elements from `unbind`, whose views autograd does not let change.
    extents.parts(nest, winner)[0].locked = True
    return winner


def _best_of_a_state(nest: Nest, vector: Value, is_greatest: bool) -> Value:
    """The host cannot read it yet, so the graph picks the winner."""
    whole = row = extents.parts(nest, vector)[0]
    if type(vector) is Ragged:
        row = masks.filled(
            nest, extents.compact(nest, vector, 0), -np.inf if is_greatest else np.inf
        )
    best = tensors.dense(nest, kernels.best_element, row, is_greatest)
    return memory.fresh(nest, memory.read(nest, best), [whole])


def _winner(nest: Nest, items: LaneIterable, beats: Function) -> ax.Ints:
    outer = nest.space
    inner, position = outer.enter(items.count, nest.tick())
    with nest.at(inner):
        item = items.item(position)
        scores = inner.resolve(
            fetch.item(nest, item) if memory.is_tensor(nest, item) else host.number(inner, item)
        )
    if not host.are_numbers(scores):
        raise Refusal(Reason.OPERATION, "min or max of things other than numbers of one type")
    lost, gained = inner.difference(outer)
    over = ax.union([ax.axes_of(scores), gained])
    owners = ax.union([ax.without(over, gained), lost])
    keys, owner = ax.flat(scores, over), ax.flat(inner.position(owners), over)
    places = ax.flat(position, over)
    keys = keys.astype(np.int64) if keys.dtype == bool else keys
    keys = -keys if beats is operator.gt else keys
    # NaN sorts last and never wins, except that it cannot be beaten when it comes first.
    order = np.lexsort((keys, ~((keys != keys) & (places == 0)), owner))
    return ax.table(
        places[order[np.searchsorted(owner[order], np.arange(ax.volume(owners)))]], owners
    )


def _partly(nest: Nest, iterable: Value) -> LaneIterable:
    """The items, for a reader that Python would let stop early."""
    items = sequences.series(nest, iterable)
    for check in items.checks:
        check()
    return items


def _next(nest: Nest, iterator: Value, /, *default: Value) -> Value:
    """The first item. Only the lanes that made the iterator can go on to the others."""
    if (
        type(iterator) not in (Generator, LaneIterable)
        or getattr(iterator, "made_in", None) is None
    ):
        raise Refusal(Reason.ITERABLE, "next")
    items = _partly(nest, iterator)
    if type(iterator) is LaneIterable and iterator.made_in is nest.space:
        taken = ax.minimum(items.count, 1)
        nest.change(iterator, "count", ax.subtract(items.count, taken))
        nest.change(iterator, "item", lambda k: items.item(ax.add(k, 1)))
        nest.change(iterator, "spent", False)

    def first(exists: int) -> Value:
        if not exists and not default:
            raise host.Raised(StopIteration, nest.space)
        return items.item(0) if exists else default[0]

    return branches.each(nest, host.on_ints(nest.space, operator.gt, items.count, 0), first)


def _iter(nest: Nest, iterable: Value, /) -> Value:
    return dataclasses.replace(sequences.series(nest, iterable), made_in=nest.space)


def _look_back(nest: Nest, source: Value, /) -> None:
    if type(source) is LaneIterable:
        source.look_back()


def _sorted(nest: Nest, iterable: Value, /, **options: Value) -> Value:
    items = _list(nest, iterable)
    found = [*items.items, *(entry.value for entry in items.entries)]
    if options.get("key") is None and all(host.kind(item) != "O" for item in found):
        return _list(nest, pure.call(nest, sorted, (items,), options))
    return nest.interpreter.call(nest, polyfills.sorted_by, (items,), options)


def _text(function: Function) -> Callable[..., Value]:
    """`str` and its kin. A tensor's text names the op that made it, unless it is one number."""

    def rule(nest: Nest, value: Value = "", /, *rest: Value) -> Value:
        if memory.is_tensor(nest, value):
            is_parameter = isinstance(host.sample(value), torch.nn.Parameter)
            if function is format and not extents.shape(nest, value) and not is_parameter:
                value = fetch.item(nest, value)
            else:
                return host.lanewise(nest.space, function, effects.printable(nest, value), *rest)
        elif isinstance(host.sample(value), type):
            return host.lanewise(nest.space, function, value, *rest)
        return plain.on_host(nest, function, value, *rest)

    return rule


def _callable(nest: Nest, value: Value, /) -> Value:
    value = host.one_type(nest.space, branches.pick(nest, value))
    return type(value) in (Method, Closure) or callable(host.sample(value))


def _setattr(nest: Nest, owner: Value, name: Value, value: Value, /) -> None:
    attributes.store(nest, owner, _name(nest, name), value)


def _binary(op: Function) -> Callable[..., Value]:
    return lambda nest, a, b, /: operators.binary(nest, op, a, b)


def _quantifier(target: Callable[..., bool]) -> Callable[..., Value]:
    def quantify(nest: Nest, iterable: Value, /) -> Value:
        flags = plain.listed(
            nest, _partly(nest, iterable), functools.partial(operators.truth, nest)
        )
        return host.lanewise(nest.space, target, flags)

    return quantify


def _type(nest: Nest, value: Value, /) -> Value:
    if memory.is_tensor(nest, value) and not values.is_host(value):
        if members.may_be_given(nest, value):
            raise Refusal(Reason.SYNTAX, "the class of a tensor that may be a Parameter")
        return torch.Tensor
    value = host.one_type(nest.space, branches.pick(nest, value))
    category = _STANDS_FOR.get(type(value), type(host.sample(value)))
    if category.__module__ == View.__module__:
        raise Refusal(Reason.SYNTAX, "the type of an iterator or a function")
    return category


def _isinstance(nest: Nest, value: Value, classes: Value, /) -> Value:
    if classes is torch.Tensor:
        return memory.is_tensor(nest, value)
    classes = branches.require_uniform(nest, classes)
    if memory.is_tensor(nest, value) and not values.is_host(value):
        answer, as_parameter = _for_both_classes(nest, value, classes)
        if answer is as_parameter:
            return answer
    elif not _depends_on_the_type(classes) and values.is_host(value := branches.pick(nest, value)):
        return host.lanewise(nest.space, isinstance, value, classes)
    return host.lanewise(nest.space, issubclass, _type(nest, value), classes)


def _for_both_classes(nest: Nest, tensor: Value, classes: Value) -> list[Value]:
    """What `isinstance` says of a plain tensor like this one, and of such a Parameter."""
    if _depends_on_the_type(classes):
        return [
            host.lanewise(nest.space, issubclass, kind, classes)
            for kind in (torch.Tensor, torch.nn.Parameter)
        ]
    view = extents.parts(nest, tensor)[0]
    like = torch.empty(0, dtype=view.dtype, device=view.device)
    samples = like, torch.nn.Parameter(like, requires_grad=False)
    return [host.lanewise(nest.space, isinstance, x, classes) for x in samples]


def _depends_on_the_type(classes: Value) -> bool:
    """False for a class such as `torch.FloatTensor`, which looks at the object itself."""
    if isinstance(classes, tuple | UnionType):
        return all(map(_depends_on_the_type, getattr(classes, "__args__", classes)))
    return type(classes) in (type, abc.ABCMeta, type(torch.Tensor))


def _name(nest: Nest, name: Value) -> str:
    if type(name := branches.require_uniform(nest, name)) is not str:
        raise Refusal(Reason.RAISES, "TypeError")
    return name


def _getattr(nest: Nest, owner: Value, name: Value, /, *default: Value) -> Value:
    name = nest.space.resolve(name)
    if type(name) is ax.Table and isinstance(owner, torch.nn.Module):
        # Every lane reads every name here, which a property would notice.
        names = host.distinct(name)
        if all(type(each) is str and attributes.is_inert(owner, each) for each in names):
            found = [attributes.get(nest, owner, each, *default) for each in names]
            if all(map(values.is_ordinary, found)):
                return host.pack(found, name.axes)
    return attributes.get(nest, owner, _name(nest, name), *default)


def _hasattr(nest: Nest, owner: Value, name: Value, /) -> Value:
    found = attributes.get(nest, owner, _name(nest, name), _ABSENT)
    if type(found) is LaneChoice:
        found = branches.pick(nest, found)
    return (
        host.lanewise(nest.space, operator.is_not, found, _ABSENT)
        if values.is_host(found)
        else True
    )


def _super(nest: Nest, start: Value, instance: Value, /) -> Value:
    return values.Super(branches.require_uniform(nest, start), host.one_type(nest.space, instance))


RULES: dict[Function, Callable[..., Value]] = {
    range: _range,
    int: _conversion(int),
    float: _conversion(float),
    round: _round,
    list: _list,
    sum: _sum,
    min: _extreme(min, operator.lt),
    max: _extreme(max, operator.gt),
    any: _quantifier(any),
    all: _quantifier(all),
    type: _type,
    isinstance: _isinstance,
    getattr: _getattr,
    setattr: _setattr,
    next: _next,
    iter: _iter,
    sorted: _sorted,
    callable: _callable,
    issubclass: lambda nest, a, b, /: host.lanewise(nest.space, issubclass, a, b),
    **{function: _text(function) for function in (str, repr, ascii, format)},
    **{op: _binary(op) for op in _OPERATORS},
    internals.is_all_true: lambda nest, x, /: tensors.apply(nest, torch.all, (x,), {}),
    internals.is_any_true: lambda nest, x, /: tensors.apply(nest, torch.any, (x,), {}),
    hasattr: _hasattr,
    polyfills.is_iterator: lambda nest, x, /: type(x) in (Generator, LaneIterable, Combination),
    polyfills.look_back: _look_back,
    super: _super,
    len: lambda nest, value, /: sequences.length(nest, value),
    bool: lambda nest, value, /: operators.truth(nest, value),
    abs: lambda nest, value, /: operators.unary(nest, operator.abs, value),
    pow: lambda nest, base, power, /: operators.binary(nest, operator.pow, base, power),
    tuple: lambda nest, iterable=(), /: tuple(sequences.unpacked(nest, iterable)),
    slice: lambda nest, first, /, *rest: slice(first, *rest[:2]),
    torch.is_tensor: lambda nest, value, /: memory.is_tensor(nest, value),
    torch.is_grad_enabled: lambda nest: nest.grad_enabled and torch.is_grad_enabled(),
}
