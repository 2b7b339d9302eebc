"""What is left of a captured nest: it runs the graph, and only then writes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fxfuse._base import cost, internals
from fxfuse._base.options import Options
from fxfuse._base.refusals import (
    Oversized,
    Reason,
    Refusal,
    RetryExactly,
    Uncompiled,
    guarded,
)
from fxfuse._deferred import rows, serial
from fxfuse._graph.recording import HostArray
from fxfuse._lanes.axes import Array
from fxfuse._lift.sites import makers, memories
from fxfuse._lift.sites.changes import Changes
from fxfuse._lift.sites.exports import Export, LastItem
from fxfuse._lift.state import sources
from fxfuse._lift.state.sources import Outside, Source
from fxfuse._lower import inductor
from fxfuse._lower.plan import Plan


class Program(NamedTuple):
    """All that is left of a nest after its capture. It knows the user's objects by index."""

    plan: Plan | None
    numbers: Sequence[int]
    inputs: Sequence[Source]
    read: Sequence[int]
    written: Sequence[int]
    exports: Sequence[Export]
    last_items: Sequence[LastItem]
    #: The results that are split into rows, with what it takes to differentiate some of those.
    split: Mapping[int, rows.Derivation | None]
    #: Whether in eager the gradient of another result would pass through such rows.
    bypasses_rows: bool
    changes: Changes
    labels: Sequence[tuple[str, int]]
    iterations: int
    eager_ops: int
    gain: float
    affordable_bytes: float
    remarks: Sequence[str]
    unversioned: Sequence[int]
    is_trained: bool
    is_replayed: bool
    #: The results that are flags, all of which have to be true.
    expected: Sequence[int]
    #: The step of the read log that draws random numbers, unless `changes` sees to the generator.
    drawing: int | None

    @property
    def became(self) -> str:
        """What the report says."""
        return "; ".join([self.plan.became if self.plan else "views", *self.remarks])

    @property
    def ops(self) -> tuple[int, int]:
        """How many tensor ops the loop calls, and how many its graph does."""
        return self.eager_ops, self.plan.ops if self.plan else 0

    @property
    def weight(self) -> int:
        """About how many bytes the program holds."""
        tables = [x.data for x in self.inputs if type(x) is HostArray]
        return sum(
            x.nbytes for x in tables if isinstance(x, np.ndarray)
        ) + 8 * self.iterations * len(self.exports)

    def pieces(self, options: Options) -> float:
        """How many times its results exceed the caches, where eager would keep none of them."""
        if self.plan is None or self.is_trained or not self.is_replayed:
            return 1
        work = self.plan.work
        if work.is_accelerated or not work.is_parallel:
            return 1
        compiles = work.can_compile and work.pays_to_compile(self.numbers)
        size = work.compiled_bytes if compiles and options.inductor != "never" else work.bytes
        return cost.pieces(size(self.numbers), self.gain)

    def check_targets(self, objects: Sequence[torch.Tensor]) -> None:
        """Refuses to write to a tensor that shares memory with another in the loop."""
        for index in self.written:
            if not internals.accepts_writes(objects[index]):
                raise Refusal(Reason.ALIAS, "the tensor is a leaf, or overlaps itself")
            others = [objects[k] for k in self.read if k != index]
            # Views share a version, so a write would spoil another that is saved for backward.
            memories.check_apart(objects[index], others, by_element=not self.is_trained)

    def run(
        self,
        objects: Sequence[Any],
        tables: Sequence[Array],
        options: Options,
        listener: rows.Listener | None = None,
        change: Callable[..., object] = operator.call,
    ) -> Callable[[], None]:
        """Computes everything, and returns a function that makes the changes and cannot refuse.

        `change(function, *args)` makes each of the changes to Python objects.
        """
        self.check_targets(objects)
        for derived in filter(None, self.split.values()):
            rows.check(derived, objects)
        results, write = makers.Results((), {}, {}, []), None
        if self.plan is not None:
            self._check_size(self.plan, options)
            given = list(objects)
            for index in self.written:
                # torch takes a view for a leaf if its base has come to need a gradient since.
                if internals.root(objects[index]) is not objects[index]:
                    given[index] = objects[index][...]
            for index in {k for derived in self.split.values() if derived for k in derived.trained}:
                given[index] = objects[index][...]
            inputs = [sources.provide(source, given, tables) for source in self.inputs]
            overwritten, copied = [], {}
            for k, source in enumerate(self.inputs):
                if type(source) is Outside and source.is_copied:
                    # With no backward pass to come, what is read is all that has to be copied.
                    if self.is_trained or k in self.plan.committed:
                        inputs[k] = copied[source.source] = given[source.source].clone()
                    else:
                        overwritten.append(given[source.source])
            tensors, write = guarded(
                self.plan.run, self.numbers, inputs, options, serial.reading, overwritten
            )
            if not all(tensors[k].all() for k in self.expected):
                raise RetryExactly(Reason.RAISES, "a check fails")
            split = self._rows(tensors, given, copied, listener)
            taken = [x for x in inputs if isinstance(x, torch.Tensor)]
            results = makers.Results(tensors, split, {}, [], taken)
        made = [makers.make(export.maker, results, objects) for export in self.exports]
        for last in self.last_items:
            last.link(made)
        calls = self.changes.calls(results, objects)
        if self.drawing is not None:
            drawn: Any = tables[self.drawing]
            calls.append((drawn.commit, ()))

        def apply() -> None:
            if write is not None:
                write()
                for view in results.views:
                    # If its base has just come to need a gradient, it is a leaf until this is read.
                    _ = view.grad_fn
            if self.bypasses_rows and listener is not None:
                self._listen(results, objects, listener)
            for export, value in zip(self.exports, made, strict=True):
                export.deliver(objects[export.target], value)
            for function, args in calls:
                change(function, *args)

        def unnoticed() -> None:
            with internals.keeping_versions([objects[k] for k in self.unversioned]):
                apply()

        return unnoticed if self.unversioned else apply

    def _listen(
        self, results: makers.Results, objects: Sequence[torch.Tensor], listener: rows.Listener
    ) -> None:
        items = [x for number in self.split for x in results.rows[number]]
        others = [x for k, x in enumerate(results.tensors) if k not in self.split]
        # Each of several lists may be computed from another.
        firsts = [x for number in self.split for x in results.rows[number][:1]]
        others += firsts * (len(firsts) > 1)
        rows.listen_beside(items, [*others, *(objects[k] for k in self.written)], listener)

    def _rows(
        self,
        results: Sequence[torch.Tensor],
        objects: Sequence[torch.Tensor],
        copied: rows.Copies,
        listener: rows.Listener | None,
    ) -> dict[int, Sequence[torch.Tensor]]:
        made = {}
        for number, derived in self.split.items():
            lanes = results[number].flatten(0, self.labels[number][1] - 1)
            made[number] = (
                rows.split(lanes, derived, objects, copied, listener)
                if derived
                else rows.copies(lanes)
            )
        return made

    def _check_size(self, plan: Plan, options: Options) -> None:
        """Refuses a graph that would be slower than the loop, or take too much memory."""
        work, affordable = plan.work, self.affordable_bytes
        if (size := work.bytes(self.numbers)) > affordable:
            affordable += cost.bytes_for(work.spared(self.numbers))
        if size <= (limit := min(affordable, options.max_memory)):
            return
        fits_compiled = work.can_compile and work.compiled_bytes(self.numbers) <= limit
        if fits_compiled and work.pays_to_compile(self.numbers) and options.inductor != "never":
            if plan.compiler.is_ready(options):
                if work.is_accelerated or inductor.has_cpp_compiler():
                    return
            elif not plan.compiler.has_failed and size > affordable:
                raise Uncompiled(Reason.LARGE, "until it is compiled")
        raise Refusal(Reason.LARGE) if size > affordable else Oversized(size / limit)
