"""Placeholders that stand in a real list for all the tensors that a nest appended.

After `for i in range(n): rows.append(x[i] * 2)`, the list `rows` holds one `StackedItems` in place
of n tensors, and `torch.stack(rows)` only has to return its rows. A list gets one only if the rest
of its function does nothing with it but append to it and pass it to calls such as `stack`.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, final

import torch

from fxfuse._base import internals, sessions
from fxfuse._lanes import axes as ax
from fxfuse._lanes import terms
from fxfuse._lanes.axes import Axes
from fxfuse._lanes.terms import Term
from fxfuse._lower import plan
from fxfuse._ops import table as ops
from fxfuse._ops.spellings import Function


@final
class StackedItems:
    """The lanes of a term, in order. Views of the user's tensors are not read until needed."""

    def __init__(self, term: Term, axes: Axes) -> None:
        self.term, self.axes, self.shape = term, axes, term.shape
        #: If the lanes are slices of ragged items: the ragged dimension, and each item's length.
        self.uneven: tuple[int, list[int]] | None = None
        self.is_channels_last = False
        #: If the items are views of one of the user's tensors: what makes those.
        self.views: Callable[[], Sequence[torch.Tensor]] | None = None
        self.session = sessions.current.get()
        self._modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def __len__(self) -> int:
        return len(self.uneven[1]) if self.uneven else ax.volume(self.axes)

    def backwards(self) -> StackedItems:
        """The same items from the last. As the views that they may be, they are not read yet."""
        last = {axis: ax.subtract(axis.size - 1, axis.counter) for axis in self.axes}
        _, entries, dims = terms.whole(self.term)
        turned = copy.copy(self)
        lanes = [last.get(axis, axis.counter) for axis in self.term.axes]
        turned.term = terms.take(self.term, lanes + entries, dims, self.axes)
        if (views := self.views) is not None:
            turned.views = lambda: views()[::-1]
        return turned

    def tensors(self, only_read: bool) -> Sequence[torch.Tensor]:
        """The items as the loop would have made them, whatever the grad mode is by now."""
        with torch.inference_mode(self._modes[0]), torch.set_grad_enabled(self._modes[1]):
            if self.views is not None and not only_read:
                return self.views()
            if self.uneven:
                dim, sizes = self.uneven
                parts = self.joined(dim, False).split_with_sizes(sizes, dim)
            else:
                parts = self.joined(0, True).unbind()
            if self.is_channels_last:
                return list(map(_channels_last, parts))
            return parts if only_read else [part.clone() for part in parts]

    def end_with(self, last: torch.Tensor) -> None:
        """Takes the last item from a tensor that has the same values."""
        assert type(self.term.op) is terms.Input
        rows = self.term.op.value
        flat = rows.reshape(ax.volume(self.axes), *self.shape).select_scatter(last, 0, -1)
        self.term = terms.tensor(flat.view(rows.shape), self.axes)

    def joined(self, dim: int, stacks: bool) -> torch.Tensor:
        """The items stacked or concatenated. The result may share memory."""
        if type(self.term.op) is not terms.Input:
            return plan.evaluate([terms.joined(self.term, self.axes, dim, stacks)])[0]
        rows = self.term.op.value.reshape(ax.volume(self.axes), *self.shape).movedim(0, dim)
        return rows if stacks else rows.flatten(dim, dim + 1)


Items: TypeAlias = list[StackedItems | torch.Tensor]

#: By the id of the list. A list cannot be referred to weakly, but its placeholder dies with it.
_holders: weakref.WeakValueDictionary[int, StackedItems] = weakref.WeakValueDictionary()


def add(items: Items, stacked: StackedItems, at: int) -> None:
    """Inserts a placeholder into a list."""
    items.insert(at, stacked)
    _holders[id(items)] = stacked


def exist() -> bool:
    """Whether any list holds a placeholder."""
    return bool(_holders)


def exist_in(session: sessions.Session) -> bool:
    """Whether one was made in this session. Those of others are only waiting to be collected."""
    return bool(_holders) and any(held.session is session for held in _holders.values())


def are_in(items: Any) -> bool:
    """Whether this is a list with a placeholder in it."""
    return type(items) is list and id(items) in _holders


def expanded(items: Items, only_read: bool) -> list[torch.Tensor]:
    """A list with no placeholders. Items that are `only_read` at once may be parts of one copy."""
    return [x for y in items for x in (y.tensors(only_read) if type(y) is StackedItems else [y])]


def expand(items: Items) -> None:
    """Replaces each placeholder by the tensors for which it stands."""
    items[:] = expanded(items, only_read=False)
    _holders.pop(id(items), None)


def turn_around(items: Items) -> None:
    """Reverses the tensors within each placeholder, for a list that is about to be reversed."""
    if are_in(items) and any(type(x) is StackedItems and x.uneven for x in items):
        expand(items)
    for k, item in enumerate(items if are_in(items) else ()):
        if type(item) is StackedItems:
            items[k] = _holders[id(items)] = item.backwards()


def backwards(items: Items) -> Items:
    """`items[::-1]`."""
    made = list(items)
    _holders[id(made)] = _holders[id(items)]
    turn_around(made)
    made.reverse()
    return made


def consume(target: Function, items: Items, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`target(items, ...)`, or NotImplemented if the call has to see each tensor."""
    stacked = [item for item in items if type(item) is StackedItems]
    uneven = [item.uneven[0] for item in stacked if item.uneven]
    if target is len and not args and not kwargs:
        return len(items) - len(stacked) + sum(map(len, stacked))
    if target is sum and not uneven and _adds_in_one_dtype(items, *args, *kwargs.values()):
        return sum([_total(x) if type(x) is StackedItems else x for x in items], *args, **kwargs)
    op = ops.op_of(target) if type(target).__hash__ is not None else None
    if op in ops.FROM_DATA:
        return NotImplemented if args or uneven else _numbers(target, items, **kwargs)
    dim, *others = (*args, *kwargs.values()) or (0,)
    stacks, rank = op is ops.STACK, len(stacked[0].shape)
    if op not in (ops.STACK, ops.CAT) or others or not kwargs.keys() <= {"dim", "axis"}:
        return NotImplemented
    if type(dim) is not int or not -rank - stacks <= dim < rank + stacks:
        return NotImplemented
    if not all(isinstance(item, StackedItems | torch.Tensor) for item in items):
        return NotImplemented
    if stacks and (uneven or len({item.shape for item in items}) > 1):
        return NotImplemented
    if any(dim % rank != along for along in uneven):
        return NotImplemented
    if not any(item.is_channels_last for item in stacked):
        return _join(items, dim % (rank + stacks), stacks)
    if stacks or len(items) > 1:
        return NotImplemented
    return _channels_last(_join(items, dim % rank, stacks))


def _numbers(target: Function, items: Items, **settings: Any) -> Any:
    """`torch.tensor(items)`, which reads each item as one number."""
    parts = [x.term if type(x) is StackedItems else x for x in items]
    if not all(isinstance(x, Term | torch.Tensor) and not x.shape for x in parts):
        return NotImplemented
    dtype, *others = {x.dtype for x in parts}
    if others or len({x.device for x in parts}) > 1 or settings.get("requires_grad"):
        return NotImplemented
    like = target([torch.zeros((), dtype=dtype)], **settings)
    if like.dtype is not dtype and (dtype.is_complex or not like.is_floating_point()):
        return NotImplemented
    return _join(items, 0, True).detach().to(like, copy=True)


def _channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.clone(memory_format=torch.channels_last if x.dim() == 4 else torch.channels_last_3d)


def _adds_in_one_dtype(items: Items, *start: object) -> bool:
    """Otherwise the running total would decide where a value wraps or is rounded."""
    parts = [x.term if type(x) is StackedItems else x for x in (*items, *start)]
    dtypes = {getattr(x, "dtype", torch.int64) for x in parts if type(x) not in (int, float)}
    if not all(type(x) is torch.dtype for x in dtypes):
        return False
    is_wide = dtypes == {torch.int64} or all(x.is_floating_point for x in dtypes)
    has_float = any(type(x) is float for x in parts)
    is_plain = not has_float and (not start or type(start[0]) is int)
    return len(dtypes) == 1 and (is_wide or is_plain)


def _total(stacked: StackedItems) -> torch.Tensor:
    rows = stacked.joined(0, True)
    return rows.sum(0, dtype=torch.int64 if rows.dtype is torch.bool else rows.dtype)


def _join(items: Items, dim: int, stacks: bool) -> torch.Tensor:
    if len(items) == 1 and type(items[0]) is StackedItems:
        return _join_one(items[0], dim, stacks)
    parts = [
        x.joined(dim, stacks) if isinstance(x, StackedItems) else x.unsqueeze(dim) if stacks else x
        for x in items
    ]
    return torch.cat(parts, dim).contiguous()


def _join_one(stacked: StackedItems, dim: int, stacks: bool) -> torch.Tensor:
    term, result = stacked.term, stacked.joined(dim, stacks)
    while term.args:
        term = term.args[0]
    assert type(term.op) is terms.Input
    if internals.shares_storage(result, term.op.value) or not result.is_contiguous():
        result = result.clone(memory_format=torch.contiguous_format)
    return result
