"""Python's operators, on every kind of value."""

from __future__ import annotations

import enum
import functools
import math
import operator

import numpy as np
import torch

from fxfuse._base.refusals import ReadsState, Reason, Refusal, guarded
from fxfuse._lanes import axes as ax
from fxfuse._lanes import terms
from fxfuse._lanes.axes import Ints, Table
from fxfuse._lanes.terms import Term
from fxfuse._lift.primitives import indices, tensors, updates
from fxfuse._lift.primitives.plain import on_host
from fxfuse._lift.state import (
    branches,
    decisions,
    extents,
    fetch,
    host,
    lists,
    lookup,
    memory,
    sequences,
    values,
)
from fxfuse._lift.state.nest import Nest
from fxfuse._lift.state.values import (
    Addend,
    Carried,
    Host,
    LaneChoice,
    LaneIterable,
    LaneList,
    Method,
    NeedsCarriedValue,
    Plain,
    Position,
    Ragged,
    Value,
    View,
)
from fxfuse._ops.spellings import Function

_NUMBERS = (int, float)
_INTS = (int, ax.Affine)
_BUILT_IN = frozenset(
    {int, float, bool, str, tuple, ax.Affine, View, Ragged, LaneList, torch.Tensor}
)
_SIZED = frozenset({LaneList, LaneIterable, list, set, *host.MAPPINGS})
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}


def binary(nest: Nest, op: Function, a: Value, b: Value, written: tuple[bool, ...] = ()) -> Value:
    """op(a, b). `written` says which of them are constants in the source."""
    if type(a) in _NUMBERS and type(b) in _NUMBERS:
        return Plain(guarded(op, a, b))
    if type(a) not in _INTS or type(b) not in _INTS:
        if type(a) is Position or type(b) is Position:
            return _moved(nest, op, a, b)
        if (overloaded := _overloaded(nest, op, a, b)) is not NotImplemented:
            return overloaded
        if any(type(x) is LaneChoice and x.is_merged for x in (a, b)) and (
            merged := _merged(nest, op, a, b)
        ):
            return merged
        if memory.is_tensor(nest, a) or memory.is_tensor(nest, b):
            return tensors.apply(nest, op, (a, b), {}, written)
        a, b = branches.pick(nest, a), branches.pick(nest, b)
    a, b = nest.space.resolve(a), nest.space.resolve(b)
    if isinstance(a, ax.LANES) or isinstance(b, ax.LANES):
        if (result := host.fast_binary(op, a, b)) is not None:
            return result
    if op in (operator.add, operator.mul) and (both := _sequence(nest, op, a, b)) is not None:
        return both
    return on_host(nest, op, a, b)


def _special(nest: Nest, value: Value, name: str) -> Method | None:
    """The method behind an operator, if the value's class defines it in Python."""
    if type(value) in _BUILT_IN or (type(value) is LaneChoice and value.is_merged):
        return None
    if memory.is_tensor(nest, value):
        return None
    value = host.one_type(nest.space, branches.pick(nest, value))
    return None if isinstance(host.sample(value), enum.Enum) else lookup.special(nest, value, name)


def _overloaded(nest: Nest, op: Function, a: Value, b: Value) -> Value:
    """The result of an operator that one of the user's classes defines, or NotImplemented."""
    if type(a) in _BUILT_IN and type(b) in _BUILT_IN:
        return Plain(NotImplemented)
    name = op.__name__.rstrip("_")
    own = _special(nest, a, f"__{name}__")
    reflected = _special(nest, b, f"__{_MIRRORED.get(name, 'r' + name)}__")
    if (
        own
        and reflected
        and type(host.sample(own.owner)) in type(host.sample(reflected.owner)).__mro__[1:]
    ):
        raise Refusal(Reason.CALL, "an operator between a class and its subclass")
    if own and (result := _call(nest, own, b)) is not NotImplemented:
        return result
    if reflected and (own or type(host.sample(a)) in (int, float, bool, View, torch.Tensor)):
        return _call(nest, reflected, a)
    return Plain(NotImplemented)


def _call(nest: Nest, method: Method, *args: Value) -> Value:
    result = branches.narrow(nest, nest.interpreter.call(nest, method, args, {}))
    if type(result) in (Table, LaneChoice):
        found = result.options if type(result) is LaneChoice else host.distinct(result)
        if any(item is NotImplemented for item in found):
            raise Refusal(Reason.IRREGULAR, "NotImplemented")
    return result


def _moved(nest: Nest, op: Function, *operands: Value) -> Position:
    for x in operands:
        if type(x) is Position and type(x.value) is View and op not in (operator.add, operator.sub):
            raise ReadsState
        is_scalar = memory.is_tensor(nest, x) and not (view := memory.view_of(nest, x)).shape
        is_int = view.dtype is torch.int64 if is_scalar else host.kind(x) == "i"
        if op not in (operator.add, operator.sub) or not (is_int or type(x) is Position):
            raise Refusal(Reason.RECURRENCE, "a cursor is used as a number")
    a, b = (indices.integer(nest, x) for x in operands)
    return Position(host.on_ints(nest.space, op, a, b))


def _merged(nest: Nest, op: Function, *operands: Value) -> Value:
    """Arithmetic on what is a number in some lanes, without splitting the lanes."""
    parts = [
        (x.selector, *x.options)
        if type(x) is LaneChoice and x.is_merged
        else (1, None, x)
        if type(x) is View
        else (0, x, x)
        for x in operands
    ]
    flags, numbers, merged = zip(*parts, strict=True)
    if (
        not all(type(x) in (View, int, float) for x in merged)
        or len({x.dtype for x in merged if type(x) is View}) > 1
    ):
        return None
    dtype = next(x.dtype for x in merged if type(x) is View)
    if not all(_holds(dtype, x.options[0]) for x in operands if type(x) is LaneChoice):
        return None
    if given := [x.shape for x in operands if type(x) is View]:
        # A number has no dimensions to add to the result.
        ranks = [len(x.shape) for x in merged if type(x) is View]
        return tensors.apply(nest, op, merged, {}) if max(ranks) == len(given[0]) else None
    if op not in (operator.add, operator.sub, operator.mul):
        return None
    selector = ax.minimum(ax.add(*map(nest.space.resolve, flags)), 1)
    return LaneChoice(selector, (op(*numbers), tensors.apply(nest, op, merged, {})), True)


def _holds(dtype: torch.dtype, number: Value) -> bool:
    """Eager computes with the number itself, where a half would make 0 of 1e-8 and inf of 1e5."""
    limits, size = torch.finfo(dtype), abs(host.sample(number))
    return size in (0, math.inf) or bool(limits.tiny <= size <= limits.max)


def _sequence(nest: Nest, op: Function, a: Value, b: Value) -> Value:
    """Joins or repeats lists and tuples, whatever they hold."""
    if host.is_ints(a):
        a, b = b, a
    if op is operator.mul and not host.is_ints(b):
        return None
    if isinstance(a, tuple) and (op is operator.mul or isinstance(b, tuple)):
        if values.is_ordinary((a, b)):
            return Plain(op(a, b))
        items = op(tuple(a), tuple(b) if isinstance(b, tuple) else host.uniform(nest.space, b))
        is_size = any(isinstance(x, torch.Size | values.LaneSize) for x in (a, b))
        return values.rebuilt(torch.Size() if is_size else (), items)
    parts = [a] if op is operator.mul else [a, b]
    if not all(set(map(type, host.distinct(part))) <= {list, LaneList} for part in parts):
        return None
    found = [sequences.series(nest, part) for part in parts]
    counts = [x.count for x in found if type(x.count) is int]
    if (
        len(counts) == len(found)
        and sum(counts) <= sequences.MAX_LISTED
        and type(b) is not Table
        and type(b) is not ax.Affine
    ):
        rows = [tuple([x.item(k) for k in range(n)]) for x, n in zip(found, counts, strict=True)]
        return LaneList(nest.space, op(rows[0], b if op is operator.mul else rows[1]))
    made = LaneList(nest.space, ())
    if op is operator.mul and host.is_ints(b):
        (once,), times = found, ax.scale(ax.minimum(ax.scale(b, -1), 0), -1)
        total = host.on_ints(nest.space, op, once.count, times)
        period = ax.scale(ax.minimum(ax.scale(once.count, -1), -1), -1)
        found = [
            LaneIterable(
                total,
                lambda k: once.item(
                    0 if period == 1 else host.on_ints(nest.space, operator.mod, k, period)
                ),
            )
        ]
    for items in found:
        sequences.each(nest, items, functools.partial(lists.append, nest, made))
    return made


def unary(nest: Nest, op: Function, value: Value) -> Value:
    """op(value)."""
    if memory.is_tensor(nest, value):
        return tensors.apply(nest, op, (value,), {})
    if op is operator.neg and isinstance(value, ax.LANES) and host.kind(value) in "if":
        return ax.scale(value, -1)
    if method := _special(nest, value, f"__{op.__name__}__"):
        return _call(nest, method)
    return on_host(nest, op, value)


def augmented(nest: Nest, op: Function, current: Value, amount: Value) -> Value:
    """The result of `current op= amount`."""
    if type(current) is Carried:
        return carry_on(nest, op, current, amount, in_place=True)
    if memory.is_tensor(nest, current):
        updates.update(nest, current, op, amount)
        return current
    current = branches.pick(nest, current)
    if type(host.sample(current)) in (list, LaneList) and op is operator.add:
        # The sample may come from a lane that is not among the current ones.
        if type(host.sample(own := host.one_type(nest.space, current))) in (list, LaneList):
            sequences.extend(nest, own, amount)
            return current
        current = own
    name = op.__name__.rstrip("_")
    if method := _special(nest, current, f"__i{name}__"):
        return _call(nest, method, amount)
    if _special(nest, current, f"__{name}__") and not hasattr(host.sample(current), f"__i{name}__"):
        return binary(nest, op, current, amount)
    if not all(
        type(item) in host.ATOMS or type(item) in (tuple, Position)
        for item in host.distinct(current)
    ):
        raise Refusal(Reason.EFFECT, "an in-place operator")
    return binary(nest, op, current, amount)


def carry_on(nest: Nest, op: Function, carried: Carried, amount: Value, in_place: bool) -> Carried:
    """Notes an addition to a carried variable. Any other operator needs the variable's value."""
    addend = _addend(nest, op, amount) if op in (operator.add, operator.sub) else None
    if addend is None:
        carried.carry.needed = True
        raise NeedsCarriedValue
    carried.carry.updated |= in_place
    is_negated = op is operator.sub and type(addend) is Term
    noted = Addend(nest.space, nest.tick(), addend, in_place, nest.grad_enabled, is_negated)
    return Carried(carried.carry, (*carried.addends, noted))


def _addend(nest: Nest, op: Function, amount: Value) -> Term | Host:
    """A term to add or subtract, a number to add, or None."""
    if type(amount) is Ragged and len(nest.space.levels) == 1:
        if any(map(ax.varies, extents.shape(nest, amount))):
            # Tensors of different lengths make no sum. In `ids[i] + offset` the offset is needed.
            return None
    if memory.is_tensor(nest, amount):
        view = memory.view_of(nest, amount)
        if op is operator.sub and view.dtype is torch.bool:
            return None
        term = memory.read(nest, view)
        nest.estimate.op(nest.space.size, term.needs_grad)
        return term
    amount = host.one_type(nest.space, branches.pick(nest, amount))
    if not isinstance(host.sample(amount), int | float | np.floating | np.int64):
        return None
    amount = amount if op is operator.add else unary(nest, operator.neg, amount)
    return amount if isinstance(amount, ax.LANES) else Plain(amount)


def _tested(nest: Nest, value: Value) -> Term | None:
    """A tensor, or numbers that came from one, as a term."""
    if memory.is_tensor(nest, value):
        return memory.read(nest, memory.view_of(nest, value))
    if nest.masks_branches and ax.is_unread(value := nest.space.resolve(value)):
        return terms.host(ax.derived(operator.ne, value, 0), torch.bool, torch.device("cpu"))
    return None


def truth(nest: Nest, value: Value, may_mask: bool = True) -> Ints:
    """`bool(value)`. Unless it `may_mask`, a test of data is made now."""
    if type(value) is bool or value is None:
        return bool(value)
    if type(value) is Position and type(value.value) is View:
        value = value.value
    if (nest.has_unknowns or nest.masks_branches) and (term := _tested(nest, value)):
        if decisions.is_undecided(nest, term) and (may_mask or nest.is_unsolved(term)):
            return decisions.assume(nest, term)
    value = fetch.item(nest, value) if memory.is_tensor(nest, value) else branches.pick(nest, value)
    value = nest.space.resolve(value)
    if isinstance(value, ax.LANES) and host.kind(value) != "O":
        nest.tests_data |= may_mask and ax.is_unread(value)
        return value if host.kind(value) == "b" else ax.derived(operator.ne, value, 0)
    if type(value) is LaneIterable and value.made_in is not None:
        return True
    categories = set(map(type, host.distinct(value)))
    if not categories <= host.ATOMS:
        if method := _special(nest, value, "__bool__"):
            return truth(nest, _call(nest, method))
        if not categories.isdisjoint(_SIZED) or _special(nest, value, "__len__"):
            return truth(nest, sequences.length(nest, value))
    if isinstance(value, tuple):
        return bool(value)
    if not any(hasattr(c, "__bool__") or hasattr(c, "__len__") for c in categories):
        return True
    return host.as_flags(on_host(nest, bool, value))


def negation(flags: Value) -> Ints:
    """`not flags`, for bools."""
    return ax.derived(np.logical_not, flags) if type(flags) is Table else not flags


def identical(nest: Nest, a: Value, b: Value) -> Value:
    """`a is b`. Only `a` may be `Carried`."""
    if type(a) is Carried:
        if b is None and a.carry.is_set:
            a.carry.is_tested = True
            return False
        a.carry.needed = True
        raise NeedsCarriedValue
    for value, other in ((a, b), (b, a)):
        if (other is None or type(other) is bool) and _is_never_singleton(nest, value):
            return False
    a, b = branches.pick(nest, a), branches.pick(nest, b)
    if not values.is_host((a, b)):
        if a is b and type(a) in (View, Ragged, LaneList):
            return True
        if any(type(x) is object for x in (a, b)):
            # A bare object, such as a marker for a missing argument, is none of the nest's values.
            return False
        if memory.is_tensor(nest, a) and memory.is_tensor(nest, b):
            if _are_apart(nest, extents.parts(nest, a)[0], extents.parts(nest, b)[0]):
                return False
        raise Refusal(Reason.SYNTAX, "`is` on values made in the loop")
    if nest.heap.stand_ins and not (host.is_constant(a) or host.is_constant(b)):
        if any(id(host.sample(x)) in nest.heap.stand_ins for x in (a, b)):
            raise Refusal(Reason.SYNTAX, "`is` on values made in the loop")
    if all(any(map(_is_keyed_by_value, host.distinct(x))) for x in (a, b)):
        # A replay's key has what these objects hold, and not which of them are one.
        nest.read_log.can_replay = False
    if host.kind(a) == host.kind(b) in "if" and host.axes_in((a, b)):
        raise Refusal(Reason.SYNTAX, "`is` on numbers")
    return host.lanewise(nest.space, operator.is_, a, b)


def _is_keyed_by_value(item: object) -> bool:
    kinds = (dict, list, set, tuple, str, int, float, complex, range, np.number)
    return isinstance(item, kinds) and type(item) is not bool


def _are_apart(nest: Nest, a: View, b: View) -> bool:
    """Whether two views are surely different objects in eager."""
    if a is not b and a in nest.new_views and b in nest.new_views:
        return True
    ours, theirs = (set(values.related(x.buffer)) for x in (a, b))
    is_known = not nest.open_states and not any(x.borrowed for x in ours | theirs)
    return is_known and ours.isdisjoint(theirs)


def _is_never_singleton(nest: Nest, value: Value) -> bool:
    if type(value) is values.LaneChoice and all(type(option) is View for option in value.options):
        return True
    value = branches.pick(nest, value)
    return host.kind(value) in "if" or not values.is_host(value)
