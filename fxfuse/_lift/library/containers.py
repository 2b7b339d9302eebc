"""Subscripts, membership and methods of anything but tensors: sends each to its kind's rules."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from fxfuse._base.refusals import Reason, Refusal, guarded
from fxfuse._lanes import axes as ax
from fxfuse._lift.library import (
    arrays,
    attributes,
    effects,
    invoke,
    list_methods,
    lookups,
    mappings,
    polyfills,
    pure,
)
from fxfuse._lift.primitives import indexing, indices, operators, plain, tensors, updates
from fxfuse._lift.state import (
    branches,
    cells,
    fetch,
    host,
    lists,
    lookup,
    memory,
    peeks,
    sequences,
    values,
)
from fxfuse._lift.state.nest import Nest
from fxfuse._lift.state.values import Args, Kwargs, LaneList, Plain, Value

_MODULE_DICTS = (nn.ModuleDict, nn.ParameterDict)


def _settled(nest: Nest, owner: Value) -> tuple[Value, type]:
    """The container, which from here on has one type, and that type."""
    owner = host.one_type(nest.space, branches.pick(nest, owner))
    return owner, list if type(owner) is LaneList else type(host.sample(owner))


def _lookup(nest: Nest, owner: Value) -> lookups.Items | None:
    found = nest.heap.lookups.get(id(owner))
    return found if type(found) is lookups.Items else None


def is_built_in(nest: Nest, owner: Value) -> bool:
    """Whether storing into a container the item that it holds would do nothing."""
    return _settled(nest, owner)[1] in (list, *host.MAPPINGS)


def item(nest: Nest, owner: Value, index: Value) -> Value:
    """`owner[index]`, which may be `Carried`."""
    if memory.is_tensor(nest, owner):
        return indexing.get(nest, owner, sequences.current(nest, index))
    owner, category = _settled(nest, owner)
    if (table := _lookup(nest, owner)) and type(index) is not slice:
        return table.read(table.rows(index), lambda: _item(nest, owner, category, index))
    return _item(nest, owner, category, index)


def _item(nest: Nest, owner: Value, category: type, index: Value) -> Value:
    if category in host.MAPPINGS:
        return mappings.item(nest, owner, index)
    if category in _MODULE_DICTS:
        return host.lanewise(nest.space, operator.getitem, owner, plain.plain(nest, index))
    if category is np.ndarray:
        return _of_array(nest, owner, index)
    if not sequences.is_sequence(host.sample(owner)):
        return _special(nest, owner, "__getitem__", index)
    if type(index) is slice:
        return list_methods.sliced(nest, owner, index)
    if category is list:
        return list_methods.item(nest, owner, index)
    position = indices.integer(nest, index)
    if type(position) is ax.Table and issubclass(category, torch.nn.Module):
        # A list of modules takes microseconds to find an item.
        owner = host.lanewise(nest.space, tuple, owner)
    if type(owner) is values.LaneSize and type(position) is int:
        # As in `rows.shape[0]`, where the other sizes need not be listed for each lane.
        return nest.space.resolve(guarded(owner.__getitem__, position))
    if values.is_host(owner):
        return host.lanewise(nest.space, operator.getitem, owner, position)
    items = sequences.series(nest, owner)
    position = peeks.from_the_front(nest, position, items.count)
    if ax.bounds(position)[0] < 0 or ax.bounds(ax.subtract(items.count, position))[0] < 1:
        raise Refusal(Reason.RAISES, "IndexError")
    return items.item(position)


def _of_array(nest: Nest, owner: Value, index: Value) -> Value:
    def part(nest: Nest, tensor: Value) -> Value:
        view = memory.view_of(nest, tensor)
        is_number = not view.shape and view.dtype is torch.int64
        return fetch.item(nest, view) if is_number else plain.real_tensors(nest, view)

    found = host.lanewise(nest.space, operator.getitem, owner, plain.plain(nest, index, part))
    if host.sample(owner).dtype == object and not all(map(host.is_constant, host.distinct(found))):
        raise Refusal(Reason.CALL, "an array of objects")
    if arrays.is_own_view(nest, found):
        return found
    nest.untracked_reads += host.distinct(owner)
    return cells.computed(nest, found)


def _special(nest: Nest, owner: Value, name: str, *args: Value) -> Value:
    method = lookup.special(nest, owner, name)
    if method is None:
        reason = Reason.CALL if name == "__getitem__" else Reason.EFFECT
        raise Refusal(reason, f"{type(host.sample(owner)).__name__}.{name}")
    return nest.interpreter.call(nest, method, args, {})


def store(nest: Nest, owner: Value, index: Value, value: Value) -> None:
    """`owner[index] = value`, where the value may be `Carried`."""
    if memory.is_tensor(nest, owner):
        return updates.store(nest, owner, sequences.current(nest, index), values.settled(value))
    owner, category = _settled(nest, owner)
    if (table := _lookup(nest, owner)) and type(index) is not slice:
        table.write(table.rows(index), value)
    if category is list:
        return list_methods.store(nest, owner, index, value)
    if category in host.MAPPINGS:
        return mappings.store(nest, owner, index, value)
    if category is np.ndarray:
        return arrays.store(nest, owner, index, values.settled(value))
    _special(nest, owner, "__setitem__", index, values.settled(value))
    return None


def delete(nest: Nest, owner: Value, index: Value) -> None:
    """`del owner[index]`."""
    owner, category = _settled(nest, owner)
    if category is list and type(index) is not slice:
        method(nest, owner, "pop", (index,), {})
    elif category in host.MAPPINGS and category is not collections.Counter:
        mappings.delete(nest, owner, index)
    else:
        raise Refusal(Reason.EFFECT, "del")


def contains(nest: Nest, owner: Value, member: Value) -> Value:
    """`member in owner`."""
    if memory.is_tensor(nest, owner):
        equal = operators.binary(nest, operator.eq, owner, member)
        return operators.truth(nest, tensors.apply(nest, torch.any, (equal,), {}))
    for namespace, holder in nest.heap.namespaces:
        if owner is namespace and type(name := branches.require_uniform(nest, member)) is str:
            return attributes.holds(nest, holder, name)
    owner, category = _settled(nest, owner)
    if sequences.is_view(owner) and (found := sequences.mapping_of(nest, owner))[1] == "keys":
        owner, category = _settled(nest, found[0])
    if category in (*host.MAPPINGS, set, frozenset):
        return mappings.has(nest, owner, member)
    if category in _MODULE_DICTS:
        return host.lanewise(nest.space, operator.contains, owner, plain.plain(nest, member))
    if lookup.special(nest, owner, "__contains__"):
        return operators.truth(nest, _special(nest, owner, "__contains__", member))
    owner = sequences.current(nest, owner)
    is_logged = lists.is_logged(owner, nest)
    if memory.is_tensor(nest, member):
        owner = (
            owner
            if is_logged
            else plain.plain(nest, plain.drained(nest, owner), plain.real_tensors)
        )
        # Only between ints does a tensor compare exactly as its value does.
        are_ints = host.lanewise(nest.space, lambda items: set(map(type, items)) <= {int}, owner)
        if memory.view_of(nest, member).dtype is not torch.int64 or not host.uniform(
            nest.space, are_ints
        ):
            member = plain.real_tensors(nest, member)
            nest.untracked_reads += host.distinct(owner)
            return host.lanewise(nest.space, operator.contains, owner, member)
        nest.estimate.op(nest.space.size * len(host.sample(owner)), False)
        member = fetch.item(nest, member)
    if is_logged and type(owner) is list and host.kind(member) != "O":
        nest.logged_lists.append(owner)
        return lists.look_up(nest, operator.contains, owner, member)
    return plain.on_host(nest, operator.contains, plain.drained(nest, owner), member)


def method(nest: Nest, owner: Value, name: str, args: Args, kwargs: Kwargs) -> Value:
    """Calls a method of a built-in type."""
    owner, category = _settled(nest, owner)
    if isinstance(owner, tuple) and name == "_replace" and not args:
        return Plain(guarded(operator.methodcaller(name, **kwargs), owner))
    if (table := _lookup(nest, owner)) and name == "append" and len(args) == 1:
        table.append(args[0])
    rules = _RULES.get(category, {})
    if name in rules:
        return invoke.apply_rule(rules[name], nest, (owner, *args), kwargs)
    if polyfill := polyfills.METHODS.get((category, name)):
        return nest.interpreter.call(nest, polyfill, (owner, *args), kwargs)
    if effects.is_growth(category, name) and not kwargs:
        effects.grow(nest, owner, name, args)
        return None
    if not pure.is_method(category, name):
        raise Refusal(Reason.EFFECT, f"{category.__name__}.{name}")
    return pure.call(nest, getattr(category, name), (owner, *args), kwargs)


_RULES: dict[type, dict[str, Callable[..., Value]]] = {
    list: list_methods.RULES,
    set: mappings.SET_RULES,
    **dict.fromkeys(host.MAPPINGS, mappings.DICT_RULES),
}
