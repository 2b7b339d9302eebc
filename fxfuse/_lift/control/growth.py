"""A tensor that each iteration reads and then lengthens, as in `ys = cat([ys, f(ys[-1:])])`.

Every version of it is the beginning of the last one. So the loop gets one buffer of the final size,
the variable holds a ragged part of that, and `cat` stores the next rows. What remains is an
exchange through a tensor, which `states` or `levels` solves.
"""

from __future__ import annotations

import torch

from fxfuse._base.refusals import FirstIterationDiffers, Reason, Refusal
from fxfuse._lanes import axes as ax
from fxfuse._lanes.dependence import AccessMode
from fxfuse._lanes.space import Space
from fxfuse._lift.primitives import indexing, indices, tensors, updates
from fxfuse._lift.state import branches, extents, host, memory
from fxfuse._lift.state.nest import Nest
from fxfuse._lift.state.values import (
    Args,
    Extent,
    NeedsCarriedValue,
    Ragged,
    Value,
    View,
)


class Growing:
    """One variable, which gains the same number of rows along `dim` in every iteration."""

    def __init__(self, nest: Nest, inner: Space, name: str, start: Value, dim: int) -> None:
        self._nest, self._inner, self._name = nest, inner, name
        self._start = memory.view_of(nest, start)
        if 0 in self._start.shape or not -len(self._start.shape) <= dim < len(self._start.shape):
            raise self._differs()
        self._dim = dim % len(self._start.shape)
        #: The rows of one iteration, as this pass assumes them and as it finds them.
        self._step, self._found = 0, 1
        #: The lanes and the tick of each `cat`.
        self.appends: tuple[tuple[Space, int], ...] = ()

    def _differs(self) -> Refusal:
        return FirstIterationDiffers(Reason.RECURRENCE, f"{self._name} changes its shape or dtype")

    def prepare(self) -> None:
        """Makes the buffer, unless the last pass had one of the right size."""
        nest, start, d = self._nest, self._start, self._dim
        if self._step == self._found:
            return
        self._step, level = self._found, self._inner.levels[-1]
        shape = (*start.shape[:d], self._step * level.limit, *start.shape[d + 1 :])
        rest = tensors.dense(nest, torch.Tensor.new_zeros, start, shape)
        # It stands for the loop's own `cat`, which is never under `no_grad`.
        with nest.with_grad(True):
            self._whole = tensors.dense(nest, torch.cat, (start, rest), d)
        # The first iteration would see a change to the tensor with which the loop begins.
        nest.change(start.buffer, "frozen", True)
        self._length = ax.add(start.shape[d], ax.scale(level.counter, self._step))
        self.before, self._after = map(self._first, (self._length, self._end))
        nest.change(nest, "growing", {**nest.growing, self.before: self.append})

    @property
    def _end(self) -> ax.Ints:
        return ax.add(self._length, self._step)

    def _first(self, count: ax.Ints) -> Ragged:
        ranks = range(len(self._whole.shape))
        return Ragged(
            self._whole, tuple([Extent(count) if d == self._dim else None for d in ranks])
        )

    def append(self, parts: Args, dim: Value) -> Value:
        """`cat([the variable, *parts], dim)`."""
        nest, whole, d = self._nest, self._whole, self._dim
        new = tensors.dense(nest, torch.cat, tuple(parts), dim) if parts[1:] else parts[0]
        new = memory.view_of(nest, new)
        kinds = {
            (x.shape[:d], x.shape[d + 1 :], len(x.shape), x.dtype, x.device) for x in (new, whole)
        }
        if (
            len(kinds) > 1
            or indices.dimension(nest, dim, len(whole.shape)) != d
            or not new.shape[d]
        ):
            raise self._differs()
        if not nest.grad_enabled or nest.space.levels != self._inner.levels:
            raise Refusal(Reason.RECURRENCE, self._name)
        if new.shape[d] != self._step:
            if self._step != 1:
                raise self._differs()
            self._found = new.shape[d]
            raise NeedsCarriedValue
        lead, rows = [indices.WHOLE] * d, memory.fresh(nest, memory.read(nest, new))
        if self._step == 1:
            # In this form, `states` can pass the row on like a variable.
            updates.store(nest, whole, (*lead, self._length), indexing.get(nest, rows, (*lead, 0)))
        else:
            updates.store(nest, whole, (*lead, slice(self._length, self._end)), rows)
        nest.change(self, "appends", (*self.appends, (nest.space, nest.touches[-1].tick)))
        return self._after

    def learn(self, end: Value, since: int) -> bool:
        """Looks at a pass, which left `end` in the variable. True if it has to be made again."""
        nest, buffer = self._nest, self._whole.buffer
        if self._found != self._step or nest.incomplete:
            return self._found != self._step
        ticks = {tick for _, tick in self.appends}
        writes = [t for t in nest.touches[since:] if t.kind is not AccessMode.READ]
        is_changed = any(t.view.buffer is buffer and t.tick not in ticks for t in writes)
        is_once = sum(space.size for space, _ in self.appends) == self._inner.size
        with nest.at(self._inner):
            is_longer = host.as_ints(branches.with_splits(nest, lambda: self._is_after(end)))
        if is_changed or not is_once or not ax.bounds(is_longer)[0]:
            raise self._differs()
        return False

    def _is_after(self, value: Value) -> bool:
        """A join of branches restates the tensor for its lanes."""
        value = branches.pick(self._nest, value)
        if type(value) is not Ragged or value.view.buffer is not self._whole.buffer:
            return False
        count = extents.shape(self._nest, value)[self._dim]
        return value.view.entries is None and extents.equal(self._nest, count, self._end)

    def final(self) -> View:
        """What the loop leaves in the variable."""
        nest = self._nest
        nest.change(self._whole.buffer, "frozen", True)
        return memory.fresh(nest, memory.passed_on(nest, self._whole), [self._whole])
