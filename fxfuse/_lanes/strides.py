"""Learns what a view op does from the strides of its result, so that none needs its own rule."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from fxfuse._base import internals
from fxfuse._lanes.axes import Affine, Axes, Ints
from fxfuse._ops.call import Call


class Layout(NamedTuple):
    """For each dimension of the source: an offset, and a step along each dimension of the view."""

    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    steps: tuple[tuple[int, ...], ...]

    def entries(self, dims: Axes) -> list[Ints]:
        """The index into the source, over an axis for each dimension of the view."""
        found: list[Ints] = []
        for offset, steps in zip(self.offsets, self.steps, strict=True):
            used = {dim: step for dim, step in zip(dims, steps, strict=True) if step}
            found.append(Affine(offset, used) if used else offset)
        return found


@functools.lru_cache(maxsize=8192)
def layouts(call: Call, shapes: tuple[tuple[int, ...], ...]) -> Layout | list[Layout] | None:
    """None unless the call views its first operand whatever that one's strides are."""
    # A gap after every dimension makes a stride spell out its steps, and stops any merging.
    # The elements have gaps too, since `ravel` copies a vector that has those.
    radices = [size + 1 for size in shapes[0]]
    places = [2 * math.prod(radices[k + 1 :]) for k in range(len(radices))]
    try:
        source = torch.empty_strided(shapes[0], places, device="meta")
        args, kwargs = call.bind([source, *(torch.empty(s, device="meta") for s in shapes[1:])])
        returned = call.function(*args, **kwargs)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None
    views = returned if isinstance(returned, tuple | list) else [returned]
    if not all(
        internals.shares_storage(v, source) and v.dtype is source.dtype and v.numel() for v in views
    ):
        return None
    found = []
    for view in views:
        strides = [
            stride * (size > 1) for size, stride in zip(view.shape, view.stride(), strict=True)
        ]
        digits = list(zip(places, radices, strict=True))
        offsets = tuple(view.storage_offset() // place % radix for place, radix in digits)
        steps = tuple(
            tuple(stride // place % radix for stride in strides) for place, radix in digits
        )
        found.append(Layout(tuple(view.shape), offsets, steps))
    return found if views is returned else found[0]
