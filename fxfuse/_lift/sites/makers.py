"""Recipes for the real objects that leave a nest.

A recipe holds none of the user's objects, only their indices, so that a program can be kept and
replayed. `make` follows one, given the results of the graph and the objects of this call.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from fxfuse._base import internals
from fxfuse._deferred import stacked_items
from fxfuse._deferred.stacked_items import StackedItems
from fxfuse._lanes import axes as ax
from fxfuse._lanes import terms
from fxfuse._lanes.axes import Axes, Axis
from fxfuse._lanes.terms import Access
from fxfuse._lift.state.values import Value


class Constant(NamedTuple):
    """An immutable value, or the items with which a list is extended."""

    value: Value | list[Value]


class Existing(NamedTuple):
    """One of the user's objects."""

    source: int


class Several(NamedTuple):
    """A list of the user's objects."""

    sources: Sequence[int]


class ViewOf(NamedTuple):
    """A view of one of the user's tensors."""

    source: int
    access: Access


class Result(NamedTuple):
    """One of the graph's results."""

    number: int


class Number(NamedTuple):
    """One of the graph's results, as a Python number."""

    number: int


class TupleOf(NamedTuple):
    """A tuple, which may be a named one."""

    kind: type
    parts: Sequence[Maker]


class Rows(NamedTuple):
    """A tensor for each lane of a result."""

    number: int


class Stacked(NamedTuple):
    """One placeholder for all lanes of a result."""

    number: int
    axes: Axes


class Slices(NamedTuple):
    """One placeholder for a slice in each lane of one of the user's tensors."""

    source: int
    access: Access
    axes: Axes
    shape: tuple[int, ...]
    #: Whether the loop's own items would be views, and not copies.
    are_views: bool = False


class Uneven(NamedTuple):
    """One placeholder for ragged items, whose slices along `dim` are the lanes of `slices`."""

    slices: Stacked | Slices
    dim: int
    sizes: list[int]


class ChannelsLast(NamedTuple):
    """One placeholder for items in that format."""

    items: Stacked | Slices


class Permuted(NamedTuple):
    """A tensor, or each of a list's, with its dimensions in this order in memory."""

    items: Maker
    order: tuple[int, ...]


class ListOf(NamedTuple):
    """A new list, or the items with which a list is extended."""

    items: Maker


class ViewsOf(NamedTuple):
    """A view of one of the user's tensors in each lane."""

    source: int
    access: Access
    axes: Axes


class Zipped(NamedTuple):
    """A tuple in each lane, from a list for each part."""

    kind: type
    parts: Sequence[Maker]


class Picked(NamedTuple):
    """Some items of several lists joined. Recipes that share a list share its items."""

    lists: Sequence[Maker]
    places: list[int]


class Narrowed(NamedTuple):
    """The real part of a padded tensor in each lane."""

    rows: Maker
    shapes: list[tuple[int, ...]]


class Only(NamedTuple):
    """The one item of a list."""

    items: Maker


Maker: TypeAlias = (
    Constant
    | Existing
    | ViewOf
    | Result
    | Number
    | TupleOf
    | Rows
    | Stacked
    | Slices
    | Uneven
    | Several
    | ChannelsLast
    | Permuted
    | ListOf
    | ViewsOf
    | Zipped
    | Picked
    | Narrowed
    | Only
)


class Results(NamedTuple):
    """What a graph returned, and by number the lanes of each result that is handed out as rows."""

    tensors: Sequence[torch.Tensor]
    rows: Mapping[int, Sequence[torch.Tensor]]
    #: The lists that have been made so far, by the id of their recipe.
    lists: dict[int, Sequence[Value]]
    #: The views of the user's tensors that have been made so far.
    views: list[torch.Tensor]
    #: The tensors that the graph took, of which a result may be a view.
    inputs: Sequence[torch.Tensor] = ()


def make(maker: Maker, results: Results, objects: Sequence[Any]) -> Any:
    """The object that a recipe describes."""
    match maker:
        case Result(number):
            # A result of the graph may be a view, or be kept for the backward pass.
            return results.tensors[number].clone(memory_format=torch.contiguous_format)
        case Stacked(number, axes):
            rows = results.tensors[number]
            is_shared = any(internals.shares_storage(rows, x) for x in results.inputs)
            return StackedItems(terms.tensor(rows.clone() if is_shared else rows, axes), axes)
        case Slices(source, access, axes, shape, are_views):
            # An alias keeps the present memory and grad mode, as the loop's own views would.
            alias = objects[source][...] if torch.is_grad_enabled() else objects[source].detach()
            taken = terms.take(terms.tensor(alias), *access, axes)
            stacked = StackedItems(terms.reshape(taken, shape), axes)
            stacked.views = functools.partial(_views, alias, access, axes) if are_views else None
            return stacked
        case Uneven(slices, dim, sizes):
            stacked = make(slices, results, objects)
            stacked.uneven = dim, sizes
            stacked.views = stacked.views and functools.partial(stacked.views, (dim, sizes))
            return stacked
        case ChannelsLast(items):
            stacked = make(items, results, objects)
            stacked.is_channels_last = True
            return stacked
        case Permuted(items, order):
            made = make(items, results, objects)
            is_one = isinstance(made, torch.Tensor)
            return _laid_out(made, order) if is_one else [_laid_out(x, order) for x in made]
        case Number(number):
            return results.tensors[number].item()
        case Constant(value):
            return value
        case Existing(source):
            return objects[source]
        case Several(sources):
            return list(map(objects.__getitem__, sources))
        case ViewOf(source, access):
            return make(ViewsOf(source, access, ()), results, objects)[0]
        case TupleOf(kind, parts):
            return getattr(kind, "_make", kind)([make(part, results, objects) for part in parts])
        case Rows(number):
            return results.rows[number]
        case ListOf(items):
            extend(made := list[Value](), make(items, results, objects))
            return made
        case Zipped(kind, parts):
            columns = [make(part, results, objects) for part in parts]
            return list(map(getattr(kind, "_make", kind), zip(*columns, strict=True)))
        case Picked(lists, places):
            for part in lists:
                if id(part) not in results.lists:
                    results.lists[id(part)] = make(part, results, objects)
            joined = [item for part in lists for item in results.lists[id(part)]]
            return list(map(joined.__getitem__, places))
        case Narrowed(padded, shapes):
            pairs = zip(make(padded, results, objects), shapes, strict=True)
            return [row[tuple(map(slice, shape))].clone() for row, shape in pairs]
        case ViewsOf(source, access, axes):
            results.views.extend(views := _views(objects[source], access, axes))
            return views
        case Only(items):
            return make(items, results, objects)[0]


def extend(target: list[Any], items: StackedItems | Sequence[Value], front: bool = False) -> None:
    """Extends a real list by some items, or by the placeholder for them."""
    at = 0 if front else len(target)
    if isinstance(items, StackedItems):
        stacked_items.add(target, items, at)
    else:
        target[at:at] = items


def _laid_out(x: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _views(
    tensor: torch.Tensor, access: Access, axes: Axes, uneven: tuple[int, list[int]] | None = None
) -> list[torch.Tensor]:
    """A view for each lane, or for each of the `uneven` runs of lanes along a dimension."""

    def address(*ones: Axis) -> ax.Ints:
        corner: dict[Axis, ax.Ints] = {
            dim: int(dim in ones and dim.size > 1) for dim in access.dims
        }
        total: ax.Ints = int(tensor.storage_offset())
        for entry, stride in zip(access.entries, tensor.stride(), strict=True):
            total = ax.add(total, ax.scale(ax.substitute(entry, corner), stride))
        return total

    first, sizes = address(), ax.sizes(access.dims)
    strides = [ax.bounds(ax.subtract(address(dim), first))[0] for dim in access.dims]
    offsets = ax.flat(first, axes).tolist()
    if uneven is None:
        return [tensor.as_strided(sizes, strides, offset) for offset in offsets]
    (dim, counts), found = uneven, []
    for count, end in zip(counts, itertools.accumulate(counts), strict=True):
        run = offsets[end - count : end] or offsets[:1]
        strides[dim] = run[1] - run[0] if count > 1 else 0
        found.append(tensor.as_strided((*sizes[:dim], count, *sizes[dim + 1 :]), strides, run[0]))
    return found
