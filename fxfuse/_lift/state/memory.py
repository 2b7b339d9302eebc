"""Reads and writes of tensors. A write makes a new term; real memory waits for the commit."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from fxfuse._base import internals
from fxfuse._base.refusals import Reason, Refusal
from fxfuse._lanes import axes as ax
from fxfuse._lanes import batching, dependence, terms
from fxfuse._lanes.axes import Axis, Ints, Table
from fxfuse._lanes.dependence import AccessMode, Event
from fxfuse._lanes.space import Space
from fxfuse._lanes.terms import Access, Term
from fxfuse._lift.state import branches, decisions, host
from fxfuse._lift.state.nest import Exchange, Nest, Touch
from fxfuse._lift.state.values import Buffer, Extent, LaneChoice, Ragged, Value, View
from fxfuse._ops.call import Call, Literal, OperandRef
from fxfuse._ops.probe import TensorType
from fxfuse._ops.properties import Family

_TENSORS = (View, Ragged, torch.Tensor)
_KIND = operator.attrgetter("__class__", "shape", "dtype", "device", "requires_grad", "layout")
#: No two elements of their results lie in one place.
_ONE_TO_ONE = (Family.RESHAPE, Family.CONVERSION, Family.POINTWISE)
_DETACH = Call.elementwise(torch.Tensor.detach, 1)


def is_tensor(nest: Nest, value: Value) -> bool:
    """Whether the value is a tensor, which from here on it is in all lanes or in none."""
    if issubclass(type(value), _TENSORS):
        return True
    if type(value) is LaneChoice:
        if all(type(option) is View for option in value.options):
            return True
        return is_tensor(nest, branches.pick(nest, value))
    if type(value) is not Table or value.kind != "O":
        return False
    value = nest.space.resolve(value)
    found = {
        issubclass(category, torch.Tensor) for category in set(map(type, host.distinct(value)))
    }
    if len(found) > 1:
        host.split_by(nest.space, value, torch.is_tensor)
    return found.pop()


def fresh(nest: Nest, term: Term, shares: Sequence[View] = ()) -> View:
    """A new tensor in each lane. In eager it might share memory with those in `shares`."""
    buffer = Buffer(term, nest.space)
    for view in [current(nest, view) for view in shares]:
        buffer.sources += ((view.buffer, view.buffer.term), *view.buffer.sources)
    return View(buffer)


def current(nest: Nest, view: View) -> View:
    """The view in the buffer that stands for its own while a loop passes that one on."""
    while view.buffer in nest.forwarded:
        earlier, view = view, nest.forwarded[view.buffer](view, nest.space)
        if view is earlier:
            break
    return view


def alias(nest: Nest, view: View) -> View:
    """A view that was just made. Under `no_grad` it must not lead back to its base."""
    if nest.grad_enabled or not view.buffer.term.needs_grad:
        return view
    return fresh(nest, read(nest, view), [view])


def stand_in(nest: Nest, view: View) -> View:
    """A tensor of the same kind, for learning a result's shape and dtype without a read."""
    return fresh(
        nest, terms.placeholder((), TensorType(view.shape, view.dtype, view.device), False)
    )


def _require_plain(tensor: torch.Tensor) -> None:
    if type(tensor) not in internals.PLAIN_TENSORS or tensor.layout is not torch.strided:
        raise Refusal(Reason.TENSOR, type(tensor).__name__)
    if tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise Refusal(Reason.TENSOR)


def view_of(nest: Nest, value: Value) -> View:
    """Any kind of tensor as a view."""
    if type(value) is View:
        return value
    if type(value) is Ragged:
        return dense(nest, value)
    if type(value) is LaneChoice:
        return _merged_choice(nest, value)
    if type(value) is Table:
        value = nest.space.resolve(value)
        if type(value) is not Table:
            return view_of(nest, value)
        if value not in nest.stacked:
            nest.stacked[value] = _members(nest, value)
        return View((found := nest.stacked[value]).buffer, lanes=found.lanes)
    assert isinstance(value, torch.Tensor)
    buffer = nest.buffers.get(id(value))
    if buffer is None:
        _require_plain(value)
        term = terms.tensor(value)
        buffer = nest.buffers[id(value)] = Buffer(term, nest.root, value)
        nest.leaves[buffer] = term
    return View(buffer)


def _members(nest: Nest, tensors: Table) -> View:
    """A different tensor from outside in each lane. The distinct ones are stacked once."""
    host.split_by(nest.space, tensors, _KIND)
    items = tensors.data.ravel().tolist()
    distinct = list({id(item): item for item in items}.values())
    if len(distinct) == 1:
        return view_of(nest, distinct[0])
    _require_plain(distinct[0])
    if (key := tuple(map(id, distinct))) not in nest.members:
        nest.stacks(distinct)
        term = terms.members(distinct, Axis(len(distinct)))
        nest.members[key] = Buffer(term, Space(term.axes)), term
    buffer = nest.members[key][0]
    buffer.borrowed, (axis,) = True, buffer.axes
    place = ax.position(tensors.axes)
    if len(distinct) < len(items):
        places = {id(item): k for k, item in enumerate(distinct)}
        place = ax.table(np.array([places[id(item)] for item in items]), tensors.axes)
    return View(buffer, lanes={axis: place})


def _merged_choice(nest: Nest, value: LaneChoice) -> View:
    space, parts = nest.space, branches.partition(nest, value.selector, branches.MAX_OPTIONS)
    if len(parts) == 1:
        return view_of(nest, value.options[parts[0][0]])
    views, pieces, order, done = [], [], np.empty(space.size, np.int64), 0
    for k, part in parts:
        # It is the same tensor, so it keeps its gradient under `no_grad` too.
        with nest.at(part), nest.with_grad(True):
            if not is_tensor(nest, value.options[k]):
                break
            views.append(view := view_of(nest, value.options[k]))
            pieces.append(terms.broadcast(read(nest, view, is_share=True), part.axes, view.shape))
        order[ax.flat(part.position(space.axes), part.axes)] = np.arange(done, done + part.size)
        done += part.size
    # A step of a wavefront cannot join the lanes of several branches.
    is_open = nest.exchanges and not nest.open_states and any(map(terms.is_open, pieces))
    if is_open or done < space.size or len({(v.shape, v.dtype, v.device) for v in views}) > 1:
        return view_of(nest, branches.pick(nest, value))
    joined = terms.concatenate(pieces)
    picks: dict[Axis, Ints] = {joined.axes[0]: ax.table(order, space.axes)}
    merged = fresh(nest, nest.selector.lanes(joined, picks), views)
    merged.buffer.is_new_somewhere = any(
        x.is_new_somewhere or not (x.sources or x.borrowed or x.outside is not None)
        for x in [view.buffer for view in views]
    )
    return merged


def either(nest: Nest, flag: Term, first: Value, second: Value) -> View | None:
    """`first if flag else second`, if those are tensors of one type."""
    if not all(type(x) is not Ragged and is_tensor(nest, x) for x in (first, second)):
        return None
    views = [view_of(nest, x) for x in (first, second)]
    if len({(view.shape, view.dtype, view.device) for view in views}) > 1:
        return None
    with nest.with_grad(True):
        return fresh(nest, decisions.choose(nest, flag, *(read(nest, x) for x in views)), views)


def _lanes(view: View, space: Space) -> dict[Axis, Ints]:
    if view.lanes is None:
        return {axis: space.coordinate(axis) for axis in view.buffer.axes}
    return {axis: space.resolve(view.lanes[axis]) for axis in view.buffer.axes}


def access_of(view: View, space: Space) -> Access:
    """Where the view lies in the buffers of all lanes together."""
    entries, dims = view.explicit()
    lanes = _lanes(view, space).values() if view.buffer.axes else ()
    return Access((*lanes, *map(space.resolve, entries)), dims)


def event_of(touch: Touch) -> Event:
    """A touch as the dependence check takes it."""
    access = access_of(touch.view, touch.space)
    return Event(touch.kind, access, touch.space, touch.tick, touch.constant, touch.yields)


def passed_on(nest: Nest, view: View) -> Term:
    """Like `read`, where eager calls no op, so that the gradient stays under `no_grad` too."""
    with nest.with_grad(True):
        return read(nest, view)


def read(nest: Nest, view: View, is_share: bool = False) -> Term:
    """What the view holds now, in the current lanes. See `Selector.share` for the flag."""
    view = current(nest, view)
    buffer, space = view.buffer, nest.space
    for source, held in buffer.sources:
        if source.term is not held:
            raise Refusal(Reason.ALIAS, "a tensor changes while a reshape of it is in use")
        # A later iteration of this inner loop would see a write that comes further down.
        if space.levels != buffer.space.levels or view.lanes is not None:
            nest.change(source, "frozen", True)
    is_trained = _exchanges(nest, buffer)
    tick, term = nest.touch(AccessMode.READ, view), buffer.term
    if is_trained is not None:
        # The commit need not check its order.
        nest.touches[-1] = nest.touches[-1]._replace(view=stand_in(nest, view))
        term = open_load(nest, view, tick, is_trained)
    elif view.entries is not None or type(term.op) is terms.Pack:
        lanes = map(_lanes(view, space).__getitem__, term.axes) if term.axes else ()
        entries, dims = view.explicit()
        term = nest.selector.read(term, [*lanes, *map(space.resolve, entries)], dims)
    elif term.axes and (buffer.space is not space or view.lanes is not None):
        term = (nest.selector.share if is_share else nest.selector.lanes)(term, _lanes(view, space))
    if term.needs_grad and not nest.grad_enabled:
        return terms.apply(_DETACH, [term], term.shape, term.dtype, term.device)
    return term


def _exchanges(nest: Nest, buffer: Buffer) -> bool | None:
    """None, unless the load has to be left open. Then whether it needs a gradient."""
    if not nest.exchanging or not nest.space.levels:
        return None
    if nest.decisions:
        # The earlier attempt has not seen the loads with which a store is made conditional.
        own = nest.origin(None, buffer)[1]
        return next((x for (_, its), x in nest.exchanging.items() if its == own), None)
    return nest.exchanging.get(nest.origin(nest.statement, buffer))


def is_exchanged(nest: Nest, buffer: Buffer) -> bool:
    """Whether the current statement's loads from a buffer are left open."""
    return _exchanges(nest, buffer) is not None


def open_load(nest: Nest, view: View, tick: int, is_trained: bool) -> Term:
    """What the view holds in the loop's own order, which `levels` will work out."""
    space, access = nest.space, access_of(view, nest.space)
    for earlier in reversed(nest.exchanges):
        kind, place, lanes, *_ = earlier.event
        if earlier.buffer is view.buffer and kind is not AccessMode.READ:
            if kind is AccessMode.ASSIGN and lanes is space and dependence.is_same(place, access):
                return earlier.term
            break
    needs_grad = is_trained and torch.is_grad_enabled()
    op = terms.State(is_load=True)
    term = Term(op, (), space.axes, view.shape, view.dtype, view.device, needs_grad)
    nest.selector.has_loads = True
    exchange(nest, view, Event(AccessMode.READ, access, space, tick), term)
    return term


def exchange(nest: Nest, view: View, event: Event, term: Term) -> None:
    """Logs an open load, or a store that one may see."""
    made = Exchange(view.buffer, event, term, view.buffer.term)
    nest.change(nest, "exchanges", (*nest.exchanges, made))


def is_own(nest: Nest, view: View) -> bool:
    """Whether this is the whole of a tensor that the current lanes made."""
    whole = view.entries is None and view.lanes is None
    return whole and view.buffer.space is nest.space and view.buffer.outside is None


def plainly(view: View) -> View:
    """The view without entries if it is all of its buffer, so that a write replaces the term."""
    if view.entries is None or view.locked or view.shape != view.buffer.term.shape:
        return view
    is_whole = all(map(ax.is_counter, view.entries, view.dims))
    return View(view.buffer, lanes=view.lanes) if is_whole else view


def has_lanes(view: View) -> bool:
    """Whether different lanes may see different elements."""
    moves = any(ax.without(ax.axes_of(entry), view.dims) for entry in view.entries or ())
    return moves or bool(view.buffer.term.axes)


def is_exclusive(nest: Nest, view: View) -> bool:
    """Whether an index that each of the current lanes has to itself keeps their views apart."""
    entries, dims = access_of(view, nest.space)
    fixed = [entry for entry in entries if set(dims).isdisjoint(ax.axes_of(entry))]
    lanes = nest.space.axes
    if (view.buffer.space is nest.space and view.lanes is None) or ax.is_one_to_one(fixed, lanes):
        return True
    shape = ax.sizes(view.buffer.axes) + view.buffer.term.shape
    places = ax.ravel([x if x in fixed else 0 for x in entries], shape)
    if type(places) is not Table or ax.volume(places.axes) < nest.space.size:
        return False
    return ax.fact(dependence.are_distinct, places)


def write(nest: Nest, view: View, value: Term, add: bool = False) -> None:
    """Assigns or adds a value that broadcasts to the view."""
    view = view if view.buffer.frozen else current(nest, view)
    buffer, space = view.buffer, nest.space
    is_locked = view.locked and (value.needs_grad or buffer.term.needs_grad)
    if buffer.frozen or is_locked:
        raise Refusal(Reason.ALIAS)
    if buffer in nest.states:
        # Its loop sees to the tensor for which it stands.
        nest.change(buffer, "sources", ())
    if buffer.sources:
        _take_over(nest, buffer)
    _check_grad_mode(nest, buffer, value)
    if value.dtype.is_complex and not view.dtype.is_complex:
        raise Refusal(Reason.OPERATION, "a complex value stored as a real one")
    value = batching.to_device(terms.cast(value, view.dtype), view.device)
    if nest.assumed or nest.decisions:
        nothing = -0.0 if value.is_differentiable else 0
        old = batching.filled(nothing, value.tensor_type) if add else read(nest, view)
        value = decisions.stored(
            nest, buffer, *(terms.broadcast(x, x.axes, view.shape) for x in (value, old))
        )
    size = math.prod(buffer.term.shape) * view.dtype.itemsize
    nest.estimate.op(
        space.size,
        value.needs_grad or buffer.term.needs_grad,
        size,
        math.prod(view.shape) * view.dtype.itemsize,
    )
    # A tensor that is overwritten with constants still hands zeros to what it was made from.
    if is_own(nest, view) and not add and (value.needs_grad or not buffer.term.needs_grad):
        nest.change(buffer, "term", terms.broadcast(value, value.axes, view.shape))
        return
    if 0 in view.shape:
        raise Refusal(Reason.OPERATION, "a write to an empty slice")
    if add and (is_trained := _exchanges(nest, buffer)) is not None:
        operands = [open_load(nest, view, nest.tick(), is_trained), value]
        call = Call.elementwise(torch.add, 2)
        value, add = terms.apply(call, operands, view.shape, view.dtype, view.device), False
    kind = AccessMode.ADD if add else AccessMode.ASSIGN
    tick = nest.touch(kind, view, None if add else batching.constant_in(value))
    access, shape = access_of(view, space), ax.sizes(buffer.axes) + buffer.term.shape
    if dependence.repeats_within_a_lane(access, shape):
        raise Refusal(Reason.DEPENDENCE, "one index holds an element twice")
    value = terms.broadcast(value, space.axes, view.shape)
    event = Event(kind, access, space, tick)
    if nest.exchanging:
        exchange(nest, view, event, value)
    if not add and (kept := dependence.surviving(event, _rivals(nest, buffer), shape)):
        if not len(kept[1]):
            if value.needs_grad and not buffer.term.needs_grad:
                raise Refusal(Reason.DEPENDENCE)
            return
        access, value = _last_writes(access, value, *kept)
    base = terms.broadcast(buffer.term, buffer.axes, buffer.term.shape)
    put = terms.put_rows if type(base.op) is terms.Pack else terms.put
    nest.change(buffer, "term", put(base, access, value, add))
    if buffer.outside is not None:
        nest.change(buffer, "stores", (*buffer.stores, (access, value, add)))


def _rivals(nest: Nest, buffer: Buffer) -> list[Event]:
    """The assignments to which the latest one yields, once a capture has found disorder."""
    if not nest.exchanging:
        return []
    *earlier, latest = nest.touches
    nest.touches[-1] = latest._replace(yields=True)
    return [event_of(x) for x in earlier if x.view.buffer is buffer and x.kind is latest.kind]


def _check_grad_mode(nest: Nest, buffer: Buffer, value: Term) -> None:
    """A write under `no_grad` replaces values and keeps their gradients, which no term can do.

    The write that gives the gradient may come further down, and have run in an earlier iteration.
    """
    loop = next((level.start for level in nest.space.levels[len(buffer.space.levels) :]), None)
    if nest.grad_enabled:
        is_mixed = value.needs_grad and loop is not None and loop == buffer.unrecorded
    else:
        is_mixed = buffer.term.needs_grad
        nest.change(buffer, "unrecorded", loop)
    if is_mixed:
        raise Refusal(Reason.ALIAS, "a write under no_grad")


def _take_over(nest: Nest, buffer: Buffer) -> None:
    """Lets `b = a.view(-1)` be written to, at the price that `a` cannot be used any more."""
    sources, levels = {source for source, _ in buffer.sources}, nest.space.levels
    if buffer.maker is not None and buffer.maker[0].op.family not in _ONE_TO_ONE:
        raise Refusal(Reason.ALIAS)
    for source, held in buffer.sources:
        is_foreign = source.outside is not None or source.borrowed or source.frozen
        # A tensor that is larger than its source has some of its elements in one place.
        repeats = math.prod(buffer.term.shape) > math.prod(held.shape)
        if is_foreign or repeats or source.space is not buffer.space or source.term is not held:
            raise Refusal(Reason.ALIAS)
    # An earlier statement of an inner loop would see this write in its next iteration.
    since = levels[len(buffer.space.levels) :][:1]
    for touch in itertools.takewhile(
        lambda t: since and t.tick > since[0].start, nest.touches[::-1]
    ):
        other = touch.view.buffer
        if other is not buffer and not sources.isdisjoint([other, *dict(other.sources)]):
            raise Refusal(Reason.ALIAS)
    for source in sources:
        retire(nest, source)
    nest.change(buffer, "sources", ())


def retire(nest: Nest, buffer: Buffer) -> None:
    """From here on, a read of the buffer or of a reshape of it is refused."""
    held = buffer.term
    nest.change(buffer, "term", terms.placeholder(held.axes, held.tensor_type, held.needs_grad))
    nest.change(buffer, "sources", ((buffer, held),))


def _last_writes(
    access: Access, value: Term, over: ax.Axes, lanes: ax.Array
) -> tuple[Access, Term]:
    """Drops what is overwritten. As in eager, that gets a zero gradient."""
    axis, mapping = ax.subset(lanes, over)
    dims = ax.without(access.dims, over)
    picks = [mapping.get(a, a.counter) for a in value.axes + access.dims]
    entries = tuple([ax.substitute(entry, mapping) for entry in access.entries])
    return Access(entries, dims), terms.take(value, picks, dims, (axis,))


def positions(nest: Nest, extent: Extent, numbers: Ints) -> Ints:
    """The places of the real elements with these numbers. One beyond them is arbitrary."""
    if extent.flags is None:
        return ax.add(nest.space.resolve(extent.start), numbers)
    _, starts, places = extent.flags.selection.listing
    slots = ax.add(nest.space.resolve(extent.flags.of(starts)), numbers)
    over = ax.axes_of(slots)
    return ax.table(places.take(ax.flat(slots, over), mode="clip"), over) if len(places) else 0


def picked(nest: Nest, view: View, picks: Mapping[int, tuple[Ints, Axis]]) -> View:
    """The view with some dimensions replaced by an index and the axis over which that runs."""
    dims = [picks[d][1] if d in picks else Axis(size) for d, size in enumerate(view.shape)]
    entries = [picks[d][0] if d in picks else dim.counter for d, dim in enumerate(dims)]
    return view.select(entries, dims, nest.space)


def dense(nest: Nest, value: Ragged) -> View:
    """The real part, whose shape from here on is the same in every lane."""
    picks, empty = dict[int, tuple[Ints, Axis]](), []
    for d, extent in enumerate(value.extents):
        if extent is not None:
            if (dim := Axis(host.uniform(nest.space, extent.count))).size:
                picks[d] = positions(nest, extent, dim.counter), dim
            else:
                picks[d] = 0, Axis(1)
                empty.append(d)
    view = picked(nest, value.view, picks)
    if not empty:
        return view
    # No axis is empty. So one element is read, which as in eager gets a gradient of zero.
    term = read(nest, view)
    for d in empty:
        call = Call(torch.narrow, (OperandRef(0), *map(Literal.of, (d, 0, 0))))
        shape = (*term.shape[:d], 0, *term.shape[d + 1 :])
        term = terms.apply(call, [term], shape, term.dtype, term.device)
    emptied = fresh(nest, term)
    emptied.buffer.frozen = True
    return emptied
