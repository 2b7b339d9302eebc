"""`autograd.grad` and `backward` in a loop's body.

Lanes are independent, so if each has its own copy of a tensor, one backward pass through the sum of
their outputs gives every lane its gradient. `grad` makes that pass during the capture, and
`backward` at the commit.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch

from fxfuse._base import cost, internals
from fxfuse._base.refusals import Reason, Refusal, guarded
from fxfuse._lanes import axes as ax
from fxfuse._lanes import batching, dependence, terms
from fxfuse._lanes.axes import Axes
from fxfuse._lanes.terms import Term
from fxfuse._lift.control import steps
from fxfuse._lift.library import sums
from fxfuse._lift.state import branches, fetch, heap, memory, sequences
from fxfuse._lift.state.nest import Derivative, Nest
from fxfuse._lift.state.values import Buffer, Value, View
from fxfuse._ops import table as ops
from fxfuse._ops.call import Call
from fxfuse._ops.lanewise import Lanewise


def _refusal(detail: str) -> Refusal:
    return Refusal(Reason.CALL, f"a gradient {detail}")


def _views(nest: Nest, given: Value) -> list[View]:
    items = [given] if memory.is_tensor(nest, given) else sequences.unpacked(nest, given)
    if not items or not all(memory.is_tensor(nest, x) for x in items):
        raise Refusal(Reason.RAISES, "TypeError")
    return [memory.view_of(nest, x) for x in items]


def _seeds(nest: Nest, outputs: Sequence[Term], given: Value) -> list[Term]:
    """The gradient with which each output starts."""
    if given is None and all(x.shape.count(1) == len(x.shape) for x in outputs):
        seeds = [batching.filled(1, x.tensor_type) for x in outputs]
    else:
        seeds = [memory.read(nest, view) for view in _views(nest, given)]
    is_valid = [x.tensor_type for x in seeds] == [x.tensor_type for x in outputs]
    if not is_valid or not all(x.needs_grad and x.dtype.is_floating_point for x in outputs):
        raise Refusal(Reason.RAISES, "RuntimeError")
    return seeds


def _trained(needed: Iterable[Term]) -> Iterator[torch.Tensor]:
    """The tensors from outside that get a gradient from these terms."""
    for term in needed:
        if term.needs_grad and isinstance(op := term.op, terms.Input | terms.Members):
            yield from [op.value] if isinstance(op, terms.Input) else op.tensors


def _check_history(needed: Sequence[Term], allowed: Sequence[Term] = ()) -> None:
    """What lies behind a tensor from outside may have hooks, which have to run for each lane."""
    for term in needed:
        for x in _trained([term]):
            if internals.is_watched(x) or (x.grad_fn is not None and term not in allowed):
                raise _refusal("goes through what was computed before the loop")


def _count(nest: Nest, path: Sequence[Term]) -> None:
    nest.estimate.op(nest.space.size * (cost.CALLS_PER_BACKWARD + len(path)), True)


def backward(
    nest: Nest, output: Value, /, gradient: Value = None, retain_graph: Value = None
) -> None:
    """Adding up each lane's gradients is one backward pass through the sum, at the commit."""
    term = memory.passed_on(nest, memory.view_of(nest, output))
    if gradient is not None or nest.open_states or nest.exchanges:
        raise _refusal("with a seed or in a recurrence")
    _seeds(nest, [term], None)
    _check_history(needed := terms.reachable([term]))
    # The loop may hold a gradient under another name, and would not see it grow.
    grads = [x.grad for x in _trained(needed)]
    nest.heap.reserved.update({id(x): x for x in grads if x is not None})
    _count(nest, ())
    total = View(Buffer(sums.lane_sum(term, nest.space, nest.root), nest.root))
    run = functools.partial(torch.Tensor.backward, retain_graph=True)
    nest.heap.effects.append(heap.Effect(run, (total,), nest.root, nest.tick()))


def grad(
    nest: Nest,
    outputs: Value,
    inputs: Value,
    grad_outputs: Value = None,
    retain_graph: Value = None,
    create_graph: Value = False,
    only_inputs: Value = True,
    allow_unused: Value = None,
) -> Value:
    """`torch.autograd.grad`."""
    if nest.open_states or nest.exchanges or not torch.is_grad_enabled():
        raise _refusal("in a recurrence")
    axes, keeps = nest.space.axes, bool(branches.require_uniform(nest, create_graph))
    targets = _views(nest, inputs)
    with nest.with_grad(True):
        roots = [memory.read(nest, view) for view in _views(nest, outputs)]
        seeds, needed = _seeds(nest, roots, grad_outputs), terms.reachable(roots)
        reads = [_reads(nest, view, needed) for view in targets]
        wanted = [terms.broadcast(memory.read(nest, x), axes, x.shape) for x in targets]
    found = [term for each in reads for term in each]
    if any(not set(found).isdisjoint(terms.reachable(term.args)) for term in found):
        raise _refusal("with respect to tensors that are computed from each other")
    if len(set(map(_identity, targets))) < len(targets):
        raise _refusal("with respect to one tensor twice")
    earlier = list(dict.fromkeys(nest.derivatives[x] for x in needed if x in nest.derivatives))
    own = list(map(_own, targets, fetch.evaluate(nest, wanted), itertools.repeat(earlier)))
    copies = {t: terms.tensor(x, axes) for x, each in zip(own, reads, strict=True) for t in each}
    path = [term for term in steps.dependent(roots, found) if term not in copies]
    for term in path:
        copies[term] = _rebuilt(term, [copies.get(x, x) for x in term.args], axes)
    _count(nest, path)
    ends = [terms.broadcast(copies.get(x, x), axes, x.shape) for x in (*roots, *seeds)]
    if any(x in copies for x in terms.reachable(seeds)) and keeps:
        raise _refusal("whose seed depends on its input")
    real = fetch.evaluate(nest, ends)
    ys, weights = real[: len(roots)], real[len(roots) :]
    results = guarded(lambda: torch.autograd.grad(ys, own, weights, True, keeps, allow_unused=True))
    if allow_unused is not True and any(x is None for x in results):
        raise Refusal(Reason.RAISES, "RuntimeError")
    made = [x if x is None else terms.tensor(x, axes) for x in results]
    behind = frozenset(terms.reachable([*roots, *seeds])).union(*(x.needed for x in earlier))
    record = Derivative(dict(zip(map(_identity, targets), own, strict=True)), behind)
    nest.derivatives.update({x: record for x in made if x and x.needs_grad})
    views = [x and memory.fresh(nest, x) for x in made]
    for view in filter(None, views):
        # Autograd may return an expanded tensor, or one tensor for several inputs.
        view.buffer.frozen = True
    return tuple(views)


def _identity(view: View) -> View | Buffer:
    return view.buffer if view.entries is None else view


def _own(target: View, value: torch.Tensor, earlier: Sequence[Derivative]) -> torch.Tensor:
    """The lanes' copies of a tensor. A second derivative has to use those of the first."""
    known = [x.copies.get(_identity(target)) for x in earlier if target.buffer.term in x.needed]
    if any(x is None or x is not known[0] or x.shape != value.shape for x in known):
        raise _refusal("of a gradient with respect to another tensor")
    # An alias, so that no two are computed from each other.
    return value.view_as(value) if not known or known[0] is None else known[0]


def _reads(nest: Nest, view: View, needed: Sequence[Term]) -> list[Term]:
    """The terms that stand for this very tensor, and not for a copy or another view of its base."""
    buffer, term = view.buffer, view.buffer.term
    if not term.needs_grad or view.lanes is not None or nest.leaves.get(buffer, term) is not term:
        raise _refusal("with respect to a tensor that has changed, or needs none")
    if buffer.outside is not None and view.entries is None:
        _check_history(needed, [term, *nest.derivatives])
        behind = [x for y in needed if y in nest.derivatives for x in nest.derivatives[y].needed]
        if any(x is buffer.outside for x in _trained({*needed, *behind} - {term})):
            raise _refusal("with respect to a tensor that is also read from a list")
        return [term] if term in needed else []
    if buffer.outside is not None:
        takes = [x for x in needed if term in x.args]
        access, mine = (
            memory.access_of(view, nest.space),
            [touch for touch in nest.touches if touch.view.buffer is buffer],
        )
        is_alone = all(touch.view is view for touch in mine) and all(
            type(x.op) is terms.Take and dependence.is_same(x.op.access, access) for x in takes
        )
        if is_alone:
            return takes
    elif memory.is_own(nest, view) and type(op := term.op) is terms.Map:
        is_leaf = buffer.borrowed and buffer.frozen
        is_made = buffer.maker is not None and _has_made(*buffer.maker[:2], op, term)
        # A branch computes its lanes of a term again, from the same call.
        twins = [x for x in needed if type(x.op) is terms.Map and x.op.call is op.call]
        if (is_leaf or is_made) and twins in ([], [term]):
            return twins
    raise _refusal("with respect to a view or a copy")


def _has_made(call: Call, operands: Sequence[object], op: terms.Map, term: Term) -> bool:
    """Whether a call has computed the term. One that only copies has passed on its operand's."""
    is_copy = any(type(x) is View and x.buffer.term is term for x in operands)
    return call.function is op.call.function and not is_copy


def _rebuilt(term: Term, args: Sequence[Term], lanes: Axes) -> Term:
    """The term on other arguments, of which some may have gained the lanes."""
    op, source = term.op, args[0]
    if isinstance(op, terms.Share | terms.State | terms.BySegment):
        raise _refusal("through a branch, a recurrence or ragged rows")
    if _mixes(term, lanes):
        raise _refusal("through what another iteration has computed")
    if all(new.axes == old.axes for new, old in zip(args, term.args, strict=True)):
        return Term(op, tuple(args), term.axes, *term.tensor_type, term.needs_grad)
    if set(lanes).issuperset(term.axes) and set(lanes).issuperset(term.args[0].axes):
        if type(op) is terms.Map and _takes_any_lanes(op):
            return terms.apply(op.call, args, *term.tensor_type)
        if type(op) is terms.Reshape:
            return terms.reshape(source, term.shape)
        count = len(term.args[0].axes)
        if type(op) is terms.Sum and min(op.positions) >= count:
            return terms.total(source, dims=[k - count for k in op.positions])
        if type(op) is terms.Take and all(map(ax.is_counter, op.access.entries, term.args[0].axes)):
            entries = [*(axis.counter for axis in source.axes), *op.access.entries[count:]]
            return terms.take(source, entries, op.access.dims, term.axes)
    raise _refusal("of a shared tensor, through a branch, an inner loop or an unusual op")


def _mixes(term: Term, lanes: Axes) -> bool:
    """Whether one of these lanes may get its value from another."""
    op, own = term.op, term.args[0].axes
    if type(op) is terms.Put:
        return not set(lanes).issubset(term.axes)
    if type(op) is terms.Sum:
        return any(axis in lanes for k, axis in enumerate(own) if k in op.positions)
    if type(op) is terms.Take:
        pairs = zip(op.access.entries, own, strict=False)
        return any(a in lanes and a in term.axes and not ax.is_counter(x, a) for x, a in pairs)
    return False


def _takes_any_lanes(op: terms.Map) -> bool:
    is_special = type(op.call.function) is Lanewise or op.call.op in _NEEDS_SHARED_WEIGHTS
    return op.call.op.is_listed and not is_special


_NEEDS_SHARED_WEIGHTS = {ops.EMBEDDING, ops.TABLE_LOOKUP, *ops.RECURRENT_LAYERS}
