"""Hands out a real tensor for each lane of a result, each of which can go backward on its own.

A plain `unbind` would not do. After `losses = [f(row) for row in x]`, `losses[0].backward()` would
free the graph that all lanes share, and would send zeros through the other lanes, where an
infinite derivative turns them into NaN and a parameter gets zeros in place of None.

So the batched graph stays hidden behind one node. A backward pass that reaches every lane goes
through that graph. One that reaches only some of them computes just those lanes again.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge

from fxfuse._base import faults, internals
from fxfuse._base.refusals import Reason, Refusal
from fxfuse._lanes import axes as ax
from fxfuse._lanes import terms, unread
from fxfuse._lanes.select import Selector
from fxfuse._lanes.terms import Term
from fxfuse._lower import autograd, plan

Tensor = torch.Tensor
#: For some inputs, by index: the copy that the graph has read, since the loop writes to them.
Copies: TypeAlias = Mapping[int, Tensor]
_Gradients: TypeAlias = Sequence[Tensor | None]


_WATCHED = (
    "an item from a fused loop has a hook or retains its gradient, and misses what comes back "
    "through the loop's other results. From the next call on, the loop runs as written"
)


class Listener(Protocol):
    """Hears how the items are used."""

    def charge_partial_backward(self) -> None:
        """A backward pass has reached only some of them."""

    def note_watched_state(self) -> None:
        """Something looks at the gradient of an item that other results were computed from."""


class Derivation(NamedTuple):
    """A term that holds none of the user's tensors. `leaves` has the indices of those it needs."""

    term: Term
    leaves: Mapping[Term, Sequence[int]]
    #: The indices of all of its tensors, and of those that need a gradient.
    sources: Sequence[int]
    trained: Sequence[int]
    #: Whether it takes steps in order, which cannot be computed again for just some lanes.
    has_steps: bool
    #: Whether all that needs a gradient feeds the steps, and so gets one from any lane.
    feeds_steps: bool


def derivation(term: Term, index_of: Callable[[Tensor], int]) -> Derivation:
    """What `split` has to know about a result that needs a gradient."""
    copies: dict[Term, Term] = {}
    leaves: dict[Term, Sequence[int]] = {}
    sources: dict[int, Tensor] = {}
    for old in _parts(term):
        op = old.op
        if isinstance(op, terms.Input | terms.Members):
            tensors = [op.value] if isinstance(op, terms.Input) else op.tensors
            empty = terms.Members((), op.dim) if type(op) is terms.Members else terms.Placeholder()
            copies[old] = _like(old, empty, ())
            leaves[copies[old]] = indices = list(map(index_of, tensors))
            sources.update(zip(indices, tensors, strict=True))
        elif isinstance(op, terms.State | terms.Share):
            copies[old] = copies[old.args[0]]
        else:
            copies[old] = _copy(old, copies)
    trained = [index for index, tensor in sources.items() if tensor.requires_grad]
    has_steps = any(isinstance(x.op, terms.State | terms.Result) for x in copies)
    fed = {x for old in copies if type(old.op) is terms.Result for x in terms.sources(copies[old])}
    feeds_steps = bool(fed) and all(x in fed for x in leaves if x.needs_grad)
    return Derivation(copies[term], leaves, list(sources), trained, has_steps, feeds_steps)


def _parts(root: Term) -> dict[Term, None]:
    """All that it takes to compute some lanes of a term, each after what it is made from."""
    found: dict[Term, None] = {}

    def add(wanted: Sequence[Term]) -> None:
        for term in terms.reachable(wanted, found):
            if type(term.op) is terms.BySegment:
                add([x.term for x in term.op.operands])
            found[term] = None

    add([root])
    return found


def _copy(term: Term, copies: Mapping[Term, Term]) -> Term:
    if type(op := term.op) is terms.BySegment:
        operands = tuple([x._replace(term=copies[x.term]) for x in op.operands])
        op = dataclasses.replace(op, operands=operands)
    return _like(term, op, [copies[arg] for arg in term.args])


def _like(term: Term, op: terms.TermOp, args: Sequence[Term]) -> Term:
    return Term(op, tuple(args), term.axes, term.shape, term.dtype, term.device, term.needs_grad)


def check(derived: Derivation, objects: Sequence[Tensor]) -> None:
    """Refuses if it would show that one node joins the graphs behind several tensors.

    A backward pass frees all that lies behind the node, even what gets no gradient from it.
    """
    for term, indices in derived.leaves.items():
        if term.needs_grad and len(tensors := [objects[k] for k in indices]) > 1:
            nodes = {internals.root(tensor).grad_fn for tensor in tensors}
            if len(nodes - {None}) > 1 or any(map(internals.is_watched, tensors)):
                raise Refusal(Reason.ESCAPE, "each item comes from a graph of its own")
            if derived.has_steps and any(x.is_leaf and type(x) is Tensor for x in tensors):
                raise Refusal(Reason.ESCAPE, "a step that no item needs would give a gradient")


def _term(derived: Derivation, tensors: Mapping[int, Tensor]) -> Term:
    """Undoes `derivation`."""
    copies, skipping = dict[Term, Term](), functools.cache(_skipping_zeros)
    for old in _parts(derived.term):
        given = [tensors[index] for index in derived.leaves.get(old, ())]
        if type(old.op) is terms.Members:
            copies[old] = _like(old, terms.Members(given, old.op.dim), ())
        elif type(old.op) is terms.Result:
            op = terms.Result(skipping(old.op.loop), old.op.pick)
            copies[old] = _like(old, op, [copies[x] for x in old.args])
        else:
            copies[old] = _like(old, terms.Input(given[0]), ()) if given else _copy(old, copies)
    return copies[derived.term]


def _skipping_zeros(loop: terms.Loop) -> terms.Loop:
    """The loop, in which a step that gets only zeros is not differentiated: 0 * inf is NaN."""

    bodies = [
        body._replace(results=tuple(map(terms.unless_zero, body.results))) for body in loop.bodies
    ]
    return terms.Loop(loop.form, tuple(bodies))


def copies(lanes: Tensor) -> Sequence[Tensor]:
    """A tensor with memory of its own for each position along the first dimension."""
    return internals.unbind_copy(lanes)


class _Graph:
    """The hidden graph. Its `inputs` are aliases, so that none is computed from another."""

    def __init__(
        self, lanes: Tensor, derived: Derivation, inputs: Sequence[Tensor], copied: Copies
    ) -> None:
        self.lanes, self.derived = lanes, derived
        self.inputs = {index: copied.get(index, inputs[index]) for index in derived.sources}
        self.edges = [get_gradient_edge(inputs[index]) for index in derived.trained]
        self.versions = self._versions()
        #: The lanes that have not yet had their last backward pass.
        self.open = np.ones(len(lanes), bool)
        #: The tensors that were handed out, if in eager some are computed from others.
        self.items: Sequence[weakref.ref[Tensor]] = ()

    def _versions(self) -> list[int]:
        return [internals.version(x) for x in self.inputs.values() if not x.is_inference()]

    def backward(self, reached: list[int], grads: Sequence[Tensor]) -> _Gradients:
        """The gradient of each trained input, given those of some lanes."""
        lanes, grad = self.lanes, torch.stack(list(grads))
        if len(reached) == len(lanes):
            return self._gradients(lanes, grad)
        places = torch.tensor(reached, device=grad.device)

        def with_zeros() -> _Gradients:
            return self._gradients(lanes, grad.new_zeros(lanes.shape).index_copy(0, places, grad))

        # All steps would have to be taken again, which is of use only if a zero has made a NaN.
        if self.derived.feeds_steps and autograd.are_finite(found := with_zeros()):
            return found
        again = self._recomputed(reached)
        return with_zeros() if again is None else self._gradients(again, grad)

    def _gradients(self, lanes: Tensor, grad: Tensor) -> _Gradients:
        if not lanes.requires_grad:
            return [None] * len(self.edges)
        higher = torch.is_grad_enabled()
        return torch.autograd.grad(lanes, self.edges, grad, True, higher, allow_unused=True)

    def _recomputed(self, reached: list[int]) -> Tensor | None:
        if self._versions() != self.versions:
            return None
        term = _term(self.derived, self.inputs)
        axis, picks = ax.subset(np.array(reached), term.axes)
        try:
            with torch.inference_mode(False), torch.enable_grad():
                chosen = terms.broadcast(Selector().lanes(term, picks), (axis,), term.shape)
                unread.detach_members(unread.trained([chosen]))
                again = plan.evaluate([chosen])[0]
        except Refusal:
            return None
        # A write through NumPy or `.data` leaves the version as it was.
        rounding = torch.finfo(again.dtype).eps ** 0.5
        is_same = torch.allclose(again, self.lanes[reached], rounding, rounding, equal_nan=True)
        return again if is_same else None


def _tell_if_watched(items: Sequence[weakref.ref[Tensor]], listener: Listener) -> None:
    if any((x := item()) is not None and internals.is_watched(x) for item in items):
        faults.warn_once("watched", _WATCHED)
        listener.note_watched_state()


def listen_beside(items: Sequence[Tensor], results: Sequence[Tensor], listener: Listener) -> None:
    """In eager, a backward pass from these results would go through the items."""
    handed_out = list(map(weakref.ref, items))
    for node in {x.grad_fn for x in results if x.grad_fn is not None}:
        node.register_prehook(lambda _: _tell_if_watched(handed_out, listener))


class _Context(torch.autograd.function.FunctionCtx):
    graph: _Graph | None
    listener: Listener | None
    count: int


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, graph: _Graph, listener: Listener | None, *trained: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.graph, ctx.listener, ctx.count = graph, listener, len(trained)
        return tuple(copies(graph.lanes))

    @staticmethod
    def backward(ctx: _Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        given = {k: grad for k, grad in enumerate(grads) if grad is not None}
        if not given:
            return (None,) * (2 + ctx.count)
        if (graph := ctx.graph) is None:
            raise RuntimeError("Trying to backward through the graph a second time")
        if ctx.listener and len(given) < len(grads):
            ctx.listener.charge_partial_backward()
        if ctx.listener:
            _tell_if_watched(graph.items, ctx.listener)
        found = graph.backward(reached := list(given), list(given.values()))
        if not internals.keeps_graph():
            graph.open[reached] = False
            ctx.graph = graph if graph.open.any() else None
        return None, None, *found


_split: Callable[..., Sequence[Tensor]] = _Split.apply


def split(
    lanes: Tensor,
    derived: Derivation,
    inputs: Sequence[Tensor],
    copied: Copies,
    listener: Listener | None,
) -> Sequence[Tensor]:
    """Like `copies`, with gradients."""
    if not lanes.requires_grad:
        return copies(lanes)
    if derived.has_steps and not lanes.detach().sum().isfinite():
        # Zeros would go backward through the steps that a pass does not need, and 0 * NaN is NaN.
        raise Refusal(Reason.ESCAPE, "some steps are not finite")
    graph = _Graph(lanes, derived, inputs, copied)
    items = _split(graph, listener, *[inputs[k] for k in derived.trained])
    graph.items = list(map(weakref.ref, items)) if derived.has_steps else []
    return items
