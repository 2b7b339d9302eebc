"""Ends a capture: checks that batching keeps the nest's meaning, and makes its program."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from fxfuse._base import cost, internals
from fxfuse._base.refusals import (
    NO_LOAD,
    Futile,
    Hopeless,
    NeedsLevels,
    Reason,
    Refusal,
    RetryExactly,
)
from fxfuse._deferred import rows
from fxfuse._graph.recording import Recording
from fxfuse._lanes import axes as ax
from fxfuse._lanes import dependence, terms
from fxfuse._lanes.dependence import AccessMode
from fxfuse._lanes.terms import Term
from fxfuse._lift.library import chance
from fxfuse._lift.primitives.zero_gradients import LateStores
from fxfuse._lift.sites import changes, coverage, memories
from fxfuse._lift.sites.exports import Exports
from fxfuse._lift.sites.program import Program
from fxfuse._lift.state import expectations, heap, memory, sources
from fxfuse._lift.state.nest import Nest, Touch
from fxfuse._lift.state.values import Buffer, View
from fxfuse._lower.plan import plan_for


def finish(nest: Nest, exports: Exports) -> Program:
    """The program of a captured nest, unless running it would differ from running the loop."""
    _store_members(nest)
    drawing = chance.log_draws(nest)
    changed_objects = changes.collect(nest, exports.lanes)
    exports.check_rows()
    exports.check_lists()
    data_varies = not nest.expects_replay or nest.estimate.is_one_off
    # A recomputation has to decide as the first run did, whether or not it is replayed.
    is_replayed = (nest.read_log.can_replay and not data_varies) or internals.is_checkpointing()
    weighs_costs, logged = nest.options.weighs_costs, nest.heap.stores
    pairs = len(logged) * (len(logged) + len(nest.heap.loads))
    stored = sum(x.space.size for x in logged)
    nest.estimate.on_the_host(nest.root.effort.calls, stored, pairs, nest.layouts.total)
    gain = nest.estimate.gain(is_replayed) if weighs_costs else math.inf
    if any(x.term.is_open_state for x in nest.exchanges):
        raise Refusal(Reason.DEPENDENCE)
    if gain < 0:
        raise (Futile if nest.estimate.iterations >= cost.MIN_FUTILE else Refusal)(Reason.SMALL)
    _check_order(nest)
    changed = {
        buffer: buffer.outside
        for buffer in nest.buffers.values()
        if buffer.stores and buffer.outside is not None
    }
    by_target, late = list[list[Term]](), LateStores(nest)
    exports.terms[:] = map(late.linked, exports.terms)
    for buffer, tensor in changed.items():
        target = terms.tensor(tensor)
        by_target.append(
            [terms.put(target, at, late.linked(x, buffer), adds) for at, x, adds in buffer.stores]
        )
    stores = [store for own in by_target for store in own]
    flags = list(nest.expected or ())
    if nest.masks_branches:
        listed = [exports.terms[k] for k in exports.split]
        flags += expectations.of_masks(nest, [*exports.terms, *stores], listed)
    expected = range(len(exports.terms), len(exports.terms) + len(flags))
    exports.terms += flags
    if nest.checked:
        needed = set(terms.reachable([*exports.terms, *stores]))
        exports.terms += [term for term in nest.checked if term not in needed]
    nest.selector.settle([*([term] for term in exports.terms), *by_target])
    _check_choices(nest, [*exports.terms, *stores])
    coverage.settle(nest, [*exports.terms, *stores])
    roots, count = nest.kept.used_in([*exports.terms, *stores], True), len(exports.terms)
    plan, recording = None, Recording(roots[:count], roots[count:])
    if (gain := gain - cost.of_a_graph(length := recording.key.length, is_replayed)) < 0:
        raise Refusal(Reason.SMALL)
    if not cost.pays_to_plan(length, gain):
        raise Hopeless(Reason.IRREGULAR, "its graph is nearly as long as the loop")
    if stores or exports.terms:
        plan = plan_for(recording)
        if (gain := gain - nest.estimate.of_calls(plan.calls(recording.numbers, nest.options))) < 0:
            raise Refusal(Reason.SMALL)
    # Reads see a copy, because autograd may have to keep what the writes are about to replace.
    copied = {nest.leaves[buffer] for buffer in changed}
    if is_trained := any(term.needs_grad for term in (*exports.terms, *stores)):
        copied.update(map(nest.leaves.__getitem__, nest.cloned))
        # Eager copies nothing of a tensor that needs no gradient, however large it is.
        extra = [x for x in copied.intersection(recording.inputs) if not x.needs_grad]
        if (gain := gain - sum(cost.of_a_copy(x.full_shape, x.dtype, x.device) for x in extra)) < 0:
            raise Refusal(Reason.SMALL)
    inputs = [sources.of(nest, value, copied) for value in recording.inputs]
    read = [nest.object_index(buffer.outside) for buffer in nest.buffers.values()]
    written = [nest.object_index(tensor) for tensor in changed.values()]
    if changed:
        if not set(map(id, changed.values())).isdisjoint(map(id, nest.untracked_reads)):
            raise Refusal(Reason.ALIAS, "two tensors in the loop share memory")
        read += map(nest.object_index, memories.untracked(nest))
    split = {number: _derivation(nest, exports.terms[number]) for number in exports.split}
    if nest.read_log.can_replay:
        lists = [x for x in nest.untracked_reads if type(x) is list]
        nest.read_log.can_replay = not any(map(nest.objects.is_unkeyed, lists))
    if internals.is_checkpointing():
        # With other data, a guess at costs may have given another graph than this data would.
        nest.read_log.require_same_results()
    is_accelerated = bool(plan and plan.work.is_accelerated)
    return Program(
        plan,
        recording.numbers,
        inputs,
        read,
        written,
        exports.listed,
        exports.last_items,
        split,
        exports.are_bypassed(),
        changed_objects,
        exports.labels,
        nest.estimate.iterations,
        nest.estimate.eager[0],
        gain,
        nest.estimate.affordable_bytes(is_accelerated, is_replayed) if weighs_costs else math.inf,
        list(dict.fromkeys(nest.remarks)),
        list(map(nest.object_index, nest.unversioned)),
        is_trained,
        is_replayed and nest.read_log.can_replay,
        expected,
        drawing,
    )


def _store_members(nest: Nest) -> None:
    """Has the commit copy new contents to the tensors, one in each lane, that were written to."""
    changed = [(b, leaf) for b, leaf in nest.members.values() if b.term is not leaf]
    if not changed:
        return
    if nest.heap.effects or any(b.term.needs_grad or leaf.needs_grad for b, leaf in changed):
        raise Refusal(Reason.ALIAS, "a different tensor is changed in each iteration")
    spans = np.array(list(map(memories.extent, memories.read(nest))))
    starts, ends = np.sort(spans, 0).T
    # In `force[a[i]] += f; force[b[i]] -= f`, one tensor of the list may be in two stacks.
    uses = collections.Counter(map(id, nest.untracked_reads))
    for buffer, leaf in changed:
        assert type(leaf.op) is terms.Members
        writes = [
            t for t in nest.touches if t.view.buffer is buffer and t.kind is not AccessMode.READ
        ]
        lanes = [
            ax.flat(memory.access_of(t.view, t.space).entries[0], t.space.axes) for t in writes
        ]
        axis, picks = ax.subset(places := np.unique(np.concatenate(lanes)), buffer.axes)
        targets = list(map(leaf.op.tensors.__getitem__, places.tolist()))
        low, high = np.array(list(map(memories.extent, targets))).T
        overlaps = np.searchsorted(starts, high) - np.searchsorted(ends, low, "right")
        is_shared = overlaps.max() > 1 or max(uses[id(x)] for x in targets) > 1
        if is_shared or not all(map(internals.accepts_writes, targets)):
            raise Refusal(Reason.ALIAS, "two tensors in the loop share memory")
        whole = terms.broadcast(nest.selector.lanes(buffer.term, picks), (axis,), leaf.shape)
        stacked = View(Buffer(terms.absorb(whole, (axis,)), nest.root))
        copy = functools.partial(internals.copy_rows, targets)
        nest.heap.effects.append(heap.Effect(copy, (stacked,), nest.root, nest.tick()))


def _derivation(nest: Nest, term: Term) -> rows.Derivation | None:
    if not term.needs_grad:
        return None
    # It holds this call's index tables.
    nest.read_log.require_same_results()
    return rows.derivation(term, nest.object_index)


def _check_choices(nest: Nest, roots: Sequence[Term]) -> None:
    """A tensor that only loses in `min` or `max` gets no gradient, but `where` gives zeros."""
    if not nest.choices:
        return
    everything, calls = terms.reachable(roots), set(map(id, nest.choices))
    stops = {
        term
        for term in everything
        if (type(term.op) is terms.Map and id(term.op.call) in calls) or not term.needs_grad
    }
    reached = set(terms.reachable(roots, stops))
    if any(term.needs_grad and not term.args and term not in reached for term in everything):
        raise RetryExactly(Reason.IRREGULAR, "min or max")


def _check_order(nest: Nest) -> None:
    changes.check(nest)
    if arrays := [
        x for x in nest.heap.reserved.values() if isinstance(x, np.ndarray | torch.Tensor)
    ]:
        read = memories.read(nest)
        for array in arrays:
            memories.check_apart(array, read)
    written = {touch.view.buffer for touch in nest.touches if touch.kind is not AccessMode.READ}
    touches: dict[Buffer, list[Touch]] = collections.defaultdict(list)
    for touch in nest.touches:
        if touch.view.buffer in written:
            touches[touch.view.buffer].append(touch)
    accesses = [
        (
            list(map(memory.event_of, found)),
            ax.sizes(buffer.axes) + buffer.term.shape,
        )
        for buffer, found in touches.items()
        if len(found) > 1
    ]
    if wrong := [pair for pair in accesses if not dependence.holds(*pair)]:
        last = max(dependence.last_needed(*pair) for pair in wrong)
        ticks = {x.tick for pair in accesses for x in dependence.exchanging(*pair, last)}
        found = [(t.statement, t.view.buffer) for t in nest.touches if t.tick in ticks]
        loads = {nest.origin(at, buffer): buffer.term.needs_grad for at, buffer in found}
        # If only assignments are out of order, it takes no load for them to yield.
        raise NeedsLevels(loads or {NO_LOAD: False})
