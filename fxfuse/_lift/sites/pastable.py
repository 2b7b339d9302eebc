"""Keeps what it takes to write a fused loop for any sizes, and nothing of the user's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from fxfuse._graph.recording import Recording
from fxfuse._lanes import terms
from fxfuse._lanes.axes import Array
from fxfuse._lift.pasting import function
from fxfuse._lift.pasting.function import Input, LoopSource, Part, Tensor
from fxfuse._lift.pasting.variables import Variables
from fxfuse._lift.sites import makers
from fxfuse._lift.sites.program import Program
from fxfuse._lift.state import sources
from fxfuse._lift.state.read_log import Objects
from fxfuse._lower import plan


def writer(
    source: LoopSource,
    program: Program,
    objects: Objects,
    tables: Sequence[Array],
    found: Variables,
) -> Callable[[], str | None]:
    """A function that writes the code, or gives None if the loop has none."""
    handed_out = [_innermost(export.maker) for export in program.exports]
    is_plain = all(isinstance(x, _RESULTS | makers.Slices) for x in handed_out)
    inputs = [_input(x, objects, tables, found) for x in program.inputs]
    # Whether such a loop can be batched at all depends on its indices.
    is_exchange = any(isinstance(x, Tensor) and x.is_copied for x in inputs) and bool(tables)
    if not is_plain or is_exchange or program.changes.steps or program.remarks:
        return lambda: None
    parts = [Part(program.plan, program.numbers, inputs, program.labels)] if program.plan else []
    parts += [_sliced(x, objects, found) for x in handed_out if isinstance(x, makers.Slices)]
    written = [found.names.get(id(objects.items[k]), "") for k in program.written]
    if not parts or not all(part.plan.work.is_parallel for part in parts):
        return lambda: None
    return functools.partial(function.write, source, found, parts, written)


_RESULTS = makers.Result | makers.Rows | makers.Stacked


def _innermost(maker: makers.Maker) -> makers.Maker:
    while isinstance(maker, makers.ListOf | makers.Permuted | makers.ChannelsLast):
        maker = maker.items
    return maker


def _input(
    source: sources.Source, objects: Objects, tables: Sequence[Array], found: Variables
) -> Input:
    if type(source) is sources.Outside:
        tensor = objects.items[source.source]
        return Tensor(found.names.get(id(tensor)), tensor.device, is_copied=source.is_copied)
    if type(source) is sources.Joined:
        members = [objects.items[k] for k in source.sources]
        name = found.names.get(tuple(map(id, members))) if source.stacks else None
        return Tensor(name, members[0].device, is_stacked=True)
    found_again = sources.provide(source, (), tables)
    if isinstance(found_again, torch.Tensor):
        return Tensor(None, found_again.device)
    return found_again


def _sliced(slices: makers.Slices, objects: Objects, found: Variables) -> Part:
    """The graph that would stack a list of views."""
    tensor = objects.items[slices.source]
    taken = terms.take(terms.tensor(tensor), *slices.access, slices.axes)
    recording = Recording([terms.reshape(taken, slices.shape)])
    given = Tensor(found.names.get(id(tensor)), tensor.device)
    inputs = [
        given if isinstance(x, torch.Tensor) else x for x in map(plan.input_value, recording.inputs)
    ]
    return Part(plan.Plan(recording), recording.numbers, inputs, [("items", len(slices.axes))])
