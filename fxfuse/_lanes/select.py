"""Reads some lanes of a term, with the gradient that eager would give.

If `d = x[i].sqrt()` is used only `if d > 0`, eager never differentiates the other iterations.
Gathering from the full result would send them a zero gradient, and 0 * inf is NaN. So a
differentiable term is recomputed on just the lanes that are read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from fxfuse._base import cost
from fxfuse._base.refusals import Reason, Refusal
from fxfuse._lanes import axes as ax
from fxfuse._lanes import packing, segments, terms
from fxfuse._lanes.axes import Axes, Axis, Ints
from fxfuse._lanes.terms import Access, Segment, Term

Picks = dict[Axis, Ints]
_PER_LANE = (terms.Map, terms.Reshape, terms.Sum)


class Selector:
    """Remembers what it has recomputed, so that shared work stays shared."""

    def __init__(self) -> None:
        self._selected: dict[tuple[Term, Hashable], Term] = {}
        self._recomputed: dict[tuple[Term, Hashable], Term] = {}
        self._distinct: dict[Hashable, tuple[Picks, Picks] | None] = {}
        self._shares = self.has_loads = self.has_states = False
        self._branched: set[Term] = set()
        #: Each open load that stands for some lanes of another.
        self.loads: dict[Term, tuple[Term, Picks]] = {}

    @property
    def recomputations(self) -> int:
        """How many terms have been made again. In a recursion, that can double with each level."""
        return len(self._recomputed)

    def lanes(self, term: Term, picks: Picks) -> Term:
        """The term in the lanes that `picks` gives for some of its axes."""
        picks = {a: picks[a] for a in term.axes if a in picks and not ax.is_counter(picks[a], a)}
        if not picks:
            return term
        key = (term, identity(picks))
        if key not in self._selected:
            self._selected[key] = self._select(term, picks)
        return self._selected[key]

    def share(self, term: Term, picks: Picks) -> Term:
        """Like `lanes`, where other reads are likely to use the remaining lanes. See `settle`."""
        picks = {a: picks[a] for a in term.axes if a in picks}
        if not term.needs_grad or type(term.op) is not terms.Map or not picks or self.has_loads:
            return self.lanes(term, picks)
        if self.has_states and terms.is_open(term):
            return self.lanes(term, picks)
        # A pick that is the same in all lanes gives `read` no axis, so a recomputation has none.
        picks = {axis: _simplified(pick) for axis, pick in picks.items()}
        read = gather(term, picks)
        self._shares = True
        return Term(
            terms.Share(term, picks), (read,), read.axes, term.shape, term.dtype, term.device, True
        )

    def settle(self, results: Sequence[Sequence[Term]]) -> None:
        """Recomputes the shares of each term of which some lane would get no gradient.

        Each result, given by its terms, may go backward without the others.
        """
        while self._shares:
            lacking = {share: op for roots in results for share, op in _lacking(roots)}
            for share, op in lacking.items():
                rebuilt = terms.broadcast(self.lanes(op.whole, op.picks), share.axes, share.shape)
                share.become(terms.Share(op.whole, op.picks, is_recomputed=True), (rebuilt,))
            self._shares = bool(lacking)

    def read(self, term: Term, entries: Sequence[Ints], dims: Axes, also: Axes = ()) -> Term:
        """Like `terms.take`."""
        count = len(term.axes)
        if type(term.op) is terms.Pack:
            return self._read_rows(term, term.op, entries, dims, also)
        if count and type(term.op) is not terms.Input:
            term = self.lanes(term, dict(zip(term.axes, entries, strict=False)))
            entries = [*(axis.counter for axis in term.axes), *entries[count:]]
        return terms.take(term, entries, dims, also)

    def _read_rows(
        self, term: Term, op: terms.Pack, entries: Sequence[Ints], dims: Axes, also: Axes
    ) -> Term:
        """Eager differentiates all rows of a lane that is read, and none of the other lanes'."""
        rows = term.args[0]
        if rows.needs_grad and rows.axes:
            if found := op.packing.narrowed(entries[: len(term.axes)]):
                rows, op = self.lanes(rows, {rows.axes[0]: found[1]}), terms.Pack(found[0], op.dims)
                term = terms.pack(rows, op.packing, op.dims)
        places = [*entries[: len(term.axes)], *(entries[len(term.axes) + d] for d in op.dims)]
        padded = ax.volume(term.axes) * math.prod(term.shape[d] for d in op.dims)
        is_whole = all(type(entry) is not ax.Table for entry in places[len(term.axes) :])
        if is_whole and ax.volume(ax.union(map(ax.axes_of, places))) >= cost.MIN_REPEATS * padded:
            # An inner loop reads each lane many times, so the rows are looked up only once.
            lanes, own, new = terms.whole(term)
            once = terms.take(rows, *op.access(term, [*lanes, *own], new), term.axes)
            return terms.take(terms.stored(once), entries, dims, also)
        return terms.take(rows, *op.access(term, entries, dims), also)

    def _select(self, term: Term, picks: Picks) -> Term:
        op = term.op
        if type(op) is terms.Pack:
            _, entries, dims = terms.whole(term)
            return self.read(term, [*(picks.get(a, a.counter) for a in term.axes), *entries], dims)
        if type(op) is terms.Take:
            old = op.access.dims
            dims = tuple(Axis(dim.size) for dim in old)
            renamed = picks | {was: now.counter for was, now in zip(old, dims, strict=True)}
            entries = [ax.substitute(entry, renamed) for entry in op.access.entries]
            return self.read(term.args[0], entries, dims)
        if type(op) is terms.Share:
            own = {axis: ax.substitute(pick, picks) for axis, pick in op.picks.items()}
            return self.lanes(op.whole, picks | own)
        if type(op) is terms.State and op.is_load:
            axes = ax.union([ax.axes_of(picks.get(a, a.counter)) for a in term.axes])
            made = Term(op, (), axes, term.shape, term.dtype, term.device, term.needs_grad)
            self.loads[made] = term, picks
            return made
        if type(op) is terms.State:
            return self._state(term, op, picks)
        is_one_lane = not any(ax.axes_of(picks.get(axis, axis.counter)) for axis in term.axes)
        if type(op) is terms.HostData and not is_one_lane:
            values = ax.substitute(op.values, picks)
            if isinstance(values, ax.LANES):
                return terms.host(values, term.dtype, term.device)
        if self.has_loads and type(op) in _PER_LANE and terms.is_open(term):
            # A step of a wavefront computes only from its own lanes.
            return self._rebuilt(term, picks)
        if not term.needs_grad or type(op) is terms.Input:
            return gather(term, picks)
        if type(op) is terms.BySegment:
            found = segments.narrowed(term, op, picks[term.axes[0]], self.lanes)
            return gather(found[0], {found[0].axes[0]: found[1]}) if found else gather(term, picks)
        used = self._used(picks)
        if used is None:
            return gather(term, picks)
        inward, outward = used
        key = (term, identity(inward))
        if key not in self._recomputed:
            self._recomputed[key] = self._rebuilt(term, inward)
        return gather(self._recomputed[key], outward)

    def _state(self, term: Term, op: terms.State, picks: Picks) -> Term:
        """A recurrence cannot be recomputed in part, so the lanes must need all of its steps.

        The arms of a branch in its loop read it in turn, and need all steps between them.
        """
        step = term.axes[-1]
        if not term.args:
            self._branched.add(term)
        if op.final is not None and picks.keys() == {step} and picks[step] == step.size - 1:
            return op.final
        if term.needs_grad and term not in self._branched:
            wanted = [picks.get(axis, axis.counter) for axis in term.axes]
            over = ax.union(map(ax.axes_of, wanted))
            owners = ax.flat(ax.ravel(wanted[:-1], ax.sizes(term.axes[:-1])), over)
            finished = np.unique(owners[ax.flat(wanted[-1], over) == step.size - 1])
            if len(finished) < ax.volume(term.axes[:-1]):
                raise Refusal(Reason.RECURRENCE, "its last step is not used")
        return gather(term, picks)

    def _rebuilt(self, term: Term, picks: Picks) -> Term:
        match op := term.op:
            case terms.Map() | terms.Reshape() | terms.Sum():
                return per_lane(term, picks, self.lanes)
            case terms.Members():
                return _members(term, op, picks)
            case terms.Segment():
                return _segment(self, term, op, picks)
            case terms.Concatenate():
                return _concatenate(self, term, picks)
            case terms.Put():
                return _put(self, term, op, picks)
            case terms.Placeholder():
                raise Refusal(Reason.RECURRENCE, "only some steps need a state's gradient")
        raise AssertionError(f"{op} has no gradient, or is read in another way")

    def _used(self, picks: Picks) -> tuple[Picks, Picks] | None:
        """None if every lane is read. Otherwise the distinct lanes, and how to spread them."""
        if (key := identity(picks)) not in self._distinct:
            self._distinct[key] = _distinct(picks)
        return self._distinct[key]


def _lacking(roots: Sequence[Term]) -> list[tuple[Term, terms.Share]]:
    """The shares of each term of which the roots do not differentiate every lane."""
    shares: dict[Term, list[tuple[Term, terms.Share]]] = {}
    unseen, seen = [root for root in roots if root.needs_grad], set(roots)
    while unseen:
        term = unseen.pop()
        if type(term.op) is terms.Share and not term.op.is_recomputed:
            shares.setdefault(term.op.whole, []).append((term, term.op))
        unseen += (more := {arg for arg in term.args if arg.needs_grad} - seen)
        seen |= more
    return [share for term, mine in shares.items() if not _cover(term, mine) for share in mine]


def _cover(term: Term, shares: Sequence[tuple[Term, terms.Share]]) -> bool:
    hit = np.zeros(ax.sizes(term.axes), bool)
    for share, op in shares:
        picks = [op.picks.get(axis, axis.counter) for axis in term.axes]
        hit[tuple([ax.spread(pick, share.axes) for pick in picks])] = True
    return bool(hit.all())


def identity(picks: Picks) -> Hashable:
    """A key that is equal for picks of the same lanes."""
    return tuple([(axis, packing.identity(pick)) for axis, pick in picks.items()])


def _distinct(picks: Picks) -> tuple[Picks, Picks] | None:
    old = tuple(picks)
    over = ax.union(map(ax.axes_of, picks.values()))
    if ax.is_one_to_one(list(picks.values()), over):
        return None if ax.volume(over) == ax.volume(old) else (picks, {})
    numbers = ax.flat(ax.ravel(list(picks.values()), ax.sizes(old)), over)
    hit = np.zeros(ax.volume(old), bool)
    hit[numbers] = True
    kept = np.flatnonzero(hit)
    if len(kept) == len(hit):
        return None
    if len(kept) == len(numbers):
        return picks, {}
    axis, inward = ax.subset(kept, old)
    return inward, {axis: ax.table((np.cumsum(hit) - 1)[numbers], over)}


def gather(term: Term, picks: Picks) -> Term:
    """Some lanes of the term, with no recomputation."""
    lanes, entries, dims = terms.whole(term)
    lanes = [picks.get(axis, lane) for axis, lane in zip(term.axes, lanes, strict=True)]
    lanes = [_simplified(lane) for lane in lanes]
    return terms.take(term, lanes + entries, dims)


def _simplified(pick: Ints) -> Ints:
    if type(pick) is ax.Table and len(pick.axes) == 1 and not ax.is_unread(pick):
        return ax.compress(pick.data, pick.axes[0])
    return pick


def per_lane(term: Term, picks: Picks, lanes: Callable[[Term, Picks], Term]) -> Term:
    """A map, a reshape or a sum, made from some `lanes` of its arguments."""
    op, args = term.op, [lanes(arg, picks) for arg in term.args]
    if type(op) is terms.Map:
        return terms.apply(op.call, args, *term.tensor_type)
    if type(op) is not terms.Sum:
        return terms.reshape(args[0], term.shape)
    source, count = args[0], len(term.args[0].axes)
    over = tuple(term.args[0].axes[k] for k in op.positions if k < count)
    source = terms.broadcast(source, ax.union([source.axes, over]), source.shape)
    return terms.total(source, over, [k - count for k in op.positions if k >= count])


def _members(term: Term, op: terms.Members, picks: Picks) -> Term:
    pick = picks[term.axes[0]]
    over = ax.axes_of(pick)
    chosen = [op.tensors[k] for k in ax.flat(pick, over).tolist()]
    axis = Axis(len(chosen))
    return gather(terms.members(chosen, axis), {axis: ax.position(over)})


def _segment(selector: Selector, term: Term, op: terms.Segment, picks: Picks) -> Term:
    owners, over, into = op.owners, op.over, op.into
    source = term.args[0]
    if not picks.keys().isdisjoint(into):
        wanted = ax.ravel([picks.get(axis, axis.counter) for axis in into], ax.sizes(into))
        others = {axis: pick for axis, pick in picks.items() if axis not in into}
        new = ax.axes_of(wanted)
        if others and not set(new).isdisjoint(ax.union(map(ax.axes_of, others.values()))):
            raise Refusal(Reason.IRREGULAR, "a branch cuts across a ragged sum")
        kept, ranks = np.unique(ax.flat(wanted, new), return_inverse=True)
        numbers = ax.flat(owners, over)
        lanes = np.flatnonzero(np.isin(numbers, kept))
        if not len(lanes):
            raise Refusal(Reason.IRREGULAR, "a ragged sum is read only where it is empty")
        axis, inward = ax.subset(lanes, over)
        target = Axis(len(kept))
        inner = Segment(
            ax.table(np.searchsorted(kept, numbers[lanes]), (axis,)), (axis,), (target,)
        )
        summed = _resummed(selector.lanes(source, others | inward), inner)
        return gather(summed, {target: ax.table(ranks, new)})
    return _resummed(selector.lanes(source, picks), op)


def _resummed(source: Term, op: Segment) -> Term:
    source = terms.broadcast(source, ax.union([source.axes, op.over]), source.shape)
    return terms.segment_sum(source, op)


def _concatenate(selector: Selector, term: Term, picks: Picks) -> Term:
    pick = picks[term.axes[0]]
    over = ax.axes_of(pick)
    numbers = ax.flat(pick, over)
    parts, order, start, done = [], np.empty(len(numbers), np.int64), 0, 0
    for part in term.args:
        end = start + ax.volume(part.axes)
        mine = np.flatnonzero((numbers >= start) & (numbers < end))
        if len(mine):
            axis, inward = ax.subset(numbers[mine] - start, part.axes)
            parts.append(terms.broadcast(selector.lanes(part, inward), (axis,), part.shape))
            order[mine] = np.arange(done, done + len(mine))
        start, done = end, done + len(mine)
    joined = terms.concatenate(parts)
    return gather(joined, {joined.axes[0]: ax.table(order, over)})


def _put(selector: Selector, term: Term, op: terms.Put, picks: Picks) -> Term:
    access, (base, value) = op.access, term.args
    own = dict(zip(base.axes, access.entries, strict=False))
    if not all(ax.is_counter(own[axis], axis) for axis in picks):
        return _put_in_part(selector, term, op, picks)
    new = ax.union(map(ax.axes_of, picks.values()))
    axes = ax.union([ax.without(base.axes, tuple(picks)), new])
    entries = [axis.counter if axis in new else own[axis] for axis in axes]
    entries += [ax.substitute(entry, picks) for entry in access.entries[len(base.axes) :]]
    lanes = ax.union([ax.without(value.axes, tuple(picks)), new])
    base = terms.broadcast(selector.lanes(base, picks), axes, base.shape)
    value = terms.broadcast(selector.lanes(value, picks), lanes, value.shape)
    return terms.put(base, Access(tuple(entries), access.dims), value, op.accumulate)


def _put_in_part(selector: Selector, term: Term, op: terms.Put, picks: Picks) -> Term:
    """Keeps the stores that go to the lanes which are picked, none of which is picked twice."""
    (entries, dims), (base, value) = op.access, term.args
    owners = ax.ravel(entries[: len(base.axes)], ax.sizes(base.axes))
    if not set(dims).isdisjoint(ax.axes_of(owners)):
        raise Refusal(Reason.IRREGULAR, "a branch reads a tensor that another branch filled")
    wanted = ax.ravel([picks.get(axis, axis.counter) for axis in base.axes], ax.sizes(base.axes))
    new, ranks = ax.axes_of(wanted), np.full(ax.volume(base.axes), -1)
    ranks[ax.flat(wanted, new)] = np.arange(ax.volume(new))
    base = terms.broadcast(selector.lanes(base, picks), new, base.shape)
    places = ranks[ax.flat(owners, value.axes)]
    if not len(kept := np.flatnonzero(places >= 0)):
        return base
    axis, inward = ax.subset(kept, value.axes)
    lanes = ax.unravel(ax.table(places[kept], (axis,)), new)
    own = [ax.substitute(entry, inward) for entry in entries[len(term.axes) :]]
    value = terms.broadcast(selector.lanes(value, inward), (axis,), value.shape)
    return terms.put(base, Access((*lanes.values(), *own), dims), value, op.accumulate)
